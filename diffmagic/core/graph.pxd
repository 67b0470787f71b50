cimport cython

from diffmagic.core cimport machine
from diffmagic.core.tape cimport Step, Tape


@cython.locals(marks="unsigned char[::1]", index=Py_ssize_t, k=Py_ssize_t)
cdef object _follow(Tape tape, object chosen, bint only_live, int barrier)
@cython.locals(bits=list, index=Py_ssize_t, k=Py_ssize_t)
cpdef list dependence(Tape tape, Py_ssize_t start, Py_ssize_t end, list leaves, unsigned int through)
@cython.locals(index=Py_ssize_t, k=Py_ssize_t, live=bint)
cpdef demote(Tape tape, Py_ssize_t start, Py_ssize_t keep=*)
@cython.locals(marks="unsigned char[::1]", index=Py_ssize_t, k=Py_ssize_t)
cpdef object descendants(Tape tape, list steps, Py_ssize_t end)
@cython.locals(marks="unsigned char[::1]", index=Py_ssize_t, k=Py_ssize_t)
cpdef object lifeless_descendants(Tape tape, list rows, Py_ssize_t end)
@cython.locals(index=Py_ssize_t, k=Py_ssize_t)
cpdef object operands(Tape tape)
cdef Py_ssize_t _count(Tape tape, Py_ssize_t index) except -1
cdef Py_ssize_t _parent(Tape tape, Py_ssize_t index, Py_ssize_t k) except -2
@cython.locals(last="int[::1]", index=Py_ssize_t, until=Py_ssize_t, k=Py_ssize_t, parent=Py_ssize_t)
cpdef object last_uses(Tape tape, Py_ssize_t start, Py_ssize_t end)
