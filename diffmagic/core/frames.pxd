cimport cython

from diffmagic.core cimport machine


@cython.final
cdef class Locator:
    cdef public object base
    cdef object _root, _code
    cdef Py_ssize_t _root_start, _start, _end
    cdef list _callers, _contexts, _bounds
    cdef dict _known, _latest

    cpdef Py_ssize_t position(self) except -1
    @cython.locals(known=tuple)
    cdef bint _has_same_callers(self, object innermost) except -1
    @cython.locals(callers=list, called_at=Py_ssize_t, k=Py_ssize_t, count=Py_ssize_t, start=Py_ssize_t, at=Py_ssize_t)
    cdef Py_ssize_t _enter(self, object innermost) except -1
    @cython.locals(latest=tuple)
    cdef object _start_of(self, object code, Py_ssize_t called_at)
