cimport cython

from diffmagic.core.nests cimport is_flat
from diffmagic.core.tape cimport Tape, current_tape
from diffmagic.core.values cimport Array, Scalar, arithmetic, as_float, is_traced
from diffmagic.dispatch.routing cimport dispatch

cdef dict _MODULES, _SCALAR_LIKES, _ROUTES
cdef frozenset _CONTAINERS, _SELF_INDEXING, _PLAIN_ATTRIBUTES, _ROUTED
cdef object _Function, _Method, _Builtin, _Module, _FOLLOWED

@cython.locals(constants=tuple)
cpdef object call(object func)
cpdef object attribute(object holder, object name)


@cython.final
cdef class Call:
    cdef object _func, _general, _recognise
    cdef int _code
    cdef Py_ssize_t _count
    cdef bint _on_numbers
