cimport cython

from diffmagic.core cimport machine
from diffmagic.core.indexing cimport getitem, setitem
from diffmagic.core.op cimport Op
from diffmagic.core.tape cimport Tape, current_tape
from diffmagic.core.values cimport Array, Scalar, is_array, is_traced

cdef dict _SCALAR_LIKES

cpdef bint is_operand(object value) except -1
cdef int _notice(object value) except -1


@cython.final
cdef class Operator:
    cdef readonly object func, ufunc, name, reflected
    cdef readonly bint swapped
    cdef bint _unary
    cdef Op _op

    cpdef object apply(self, object mine, object other)


@cython.final
cdef class Entries:
    cdef Array _array
    cdef Py_ssize_t _next, _length
