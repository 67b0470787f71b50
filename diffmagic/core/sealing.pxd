cimport cython

from diffmagic.core cimport machine
from diffmagic.core.layout cimport Layout
from diffmagic.core.op cimport Op, is_large, size_of
from diffmagic.core.tape cimport Step, Tape, Write

cdef dict _MODULES
cdef object _ndarray
cdef frozenset _EXACT
cdef tuple _RUNNABLE
cdef Py_ssize_t _MOST_VARIANTS, _STEP_BYTES


@cython.final
cdef class Sealer:
    cdef readonly Tape tape
    cdef readonly Py_ssize_t bytes, farthest
    cdef readonly dict bases, numbers
    cdef object _histories
    cdef dict _constant, _patterns, _decided

    @cython.locals(op=Op, k=Py_ssize_t)
    cdef _strip(self, Step step)
    @cython.locals(step=Step, k=Py_ssize_t)
    cdef _preserve(self, list steps)
    @cython.locals(index=Py_ssize_t, step=Step, record=Write)
    cdef dict _writes(self)
    @cython.locals(op=Op, first=Step, shared=Step, variants=dict, args=list)
    cdef Step _shared(self, Step step)
    cdef object _constant_key(self, object value)


cpdef object key_of(object value)
