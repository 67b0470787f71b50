cimport cython

from diffmagic.core.nests cimport nested_items, plain
from diffmagic.core.op cimport Op
from diffmagic.core.tape cimport Tape, current_tape
from diffmagic.core.values cimport Array, Scalar, is_active, is_traced

cdef dict _MODULES, _SCALAR_LIKES

cpdef object dispatch(object func, object args, object kwargs)
@cython.locals(op=Op, odd=list, active=bint)
cdef object _route(Tape tape, object func, object args, object kwargs)
cdef bint _are_operands(object args) except -1
