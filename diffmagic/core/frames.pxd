cimport cython

from diffmagic.core cimport machine


@cython.final
cdef class Locator:
    cdef public object base
    cdef object _frame, _user
    cdef Py_ssize_t _start, _end
    cdef list _frames, _starts, _contexts, _bounds
    cdef dict _known, _latest

    cpdef Py_ssize_t position(self) except -1
    cdef object _users(self, object frame)
    @cython.locals(depth=Py_ssize_t)
    cdef Py_ssize_t _depth(self, object frame) except -2
    @cython.locals(new=list, called_at=Py_ssize_t, k=Py_ssize_t, depth=Py_ssize_t)
    cdef int _enter(self, object innermost) except -1
    @cython.locals(latest=tuple)
    cdef object _start_of(self, object code, Py_ssize_t called_at)
