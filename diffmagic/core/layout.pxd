cimport cython

from diffmagic.core cimport machine
from diffmagic.core.values cimport Array, view


@cython.final
cdef class Layout:
    cdef public object in_c_order, length, offset, part, root, shape, strides
