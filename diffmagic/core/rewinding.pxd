cimport cython

from diffmagic.core cimport machine
from diffmagic.core.indexing cimport entries
from diffmagic.core.tape cimport Step, Tape, Write


@cython.final
cdef class Rewind:
    cdef readonly Tape tape
    cdef list _undone

    @cython.locals(index=Py_ssize_t, entry=Py_ssize_t, step=Step, record=Write)
    cpdef int back(self, Py_ssize_t start, Py_ssize_t end, bint unread=*) except -1
    @cython.locals(index=Py_ssize_t, record=Write)
    cpdef int forth(self, Py_ssize_t row) except -1
