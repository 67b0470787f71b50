cimport cython

from diffmagic.core cimport machine, scalars
from diffmagic.core.buffers cimport Buffer
from diffmagic.core.indexing cimport entries, is_basic, setitem
from diffmagic.core.nests cimport plain
from diffmagic.core.op cimport Op, fresh
from diffmagic.core.tape cimport Step, Tape, Write, current_tape
from diffmagic.core.values cimport Array, wrap_row

cdef int _NUMBER, _OBJECT, _DEFERRED, _UNDONE, _MULTIPLY, _LONG, _LIVE, _READ, _WRITE
cdef dict _MODULES
cdef object _float64, _ndarray, _SMOOTH, _REAL


cdef class Backward:
    cdef readonly Tape tape
    cdef readonly Py_ssize_t start, end, first, last
    cdef readonly bint traced
    cdef public dict leaves, adjoints
    cdef public object ties, marks
    cdef bint _direct
    cdef double[::1] _numbers
    cdef unsigned char[::1] _states
    cdef dict _undone, _outers
    cdef Py_ssize_t _lowest

    @cython.locals(index=Py_ssize_t)
    cpdef sweep(self)
    @cython.locals(index=Py_ssize_t)
    cdef _redo(self)
    @cython.locals(g=double, x=double, y=double, left=Py_ssize_t, right=Py_ssize_t, code=int)
    cdef int _arithmetic(self, Py_ssize_t index) except -1
    cdef int _add(self, Py_ssize_t index, double g) except -1
    @cython.locals(buffer=Buffer, entry=Py_ssize_t)
    cdef bint _unread_entry(self, Py_ssize_t index) except -1
    @cython.locals(buffer=Buffer, entry=Py_ssize_t, before=Py_ssize_t, written=Py_ssize_t)
    cdef int _unwrite_entry(self, Py_ssize_t index) except -1
    cpdef object take(self, Py_ssize_t index)
    @cython.locals(op=Op, buffer=Buffer, owned=bint, k=Py_ssize_t, wanted=list)
    cpdef visit(self, Step step)
    @cython.locals(op=Op, k=Py_ssize_t, parent=Py_ssize_t, defers=bint)
    cdef _pull_directly(self, Step step, object g, bint owned)
    @cython.locals(buffer=Buffer, shape=tuple)
    cpdef bint give(self, Py_ssize_t index, object g, Step giver=*, bint owned=*) except -1
    cdef _structural(self, Step step, object g)
    cdef _defer(self, Py_ssize_t index, object factors)
    cdef _settle(self, Py_ssize_t index)
    cdef _set(self, Py_ssize_t index, object g)
    cdef object _fitted(self, Py_ssize_t index, object g, object like, Step giver)
    @cython.locals(record=Write)
    cdef _undo(self, Step step)
    cdef _put(self, Write record, object values)
    @cython.locals(buffer=Buffer)
    cdef Buffer _own(self, object g, object like, object path)
    @cython.locals(buffer=Buffer, memory=Py_ssize_t)
    cdef _unread(self, Step step, object g)
    @cython.locals(buffer=Buffer, record=Write, before=Py_ssize_t, value=Py_ssize_t, moving=bint, kept=bint)
    cdef _unwrite(self, Step step, object g)
