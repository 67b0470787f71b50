cimport cython

from diffmagic.core cimport machine
from diffmagic.core.values cimport Array, Scalar, is_traced

@cython.locals(unfinished=dict, new=list)
cpdef object nested_map(object convert, object value)
cdef object _nested_parts(object value)
cpdef bint is_flat(object parts) except -1
@cython.locals(pending=list, found=list, seen=set)
cpdef list nested_items(object value)
cpdef object plain(object value)
