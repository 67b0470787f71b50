cimport cython

from diffmagic.core cimport machine
from diffmagic.core.buffers cimport Buffer
from diffmagic.core.indexing cimport entries, is_basic, store
from diffmagic.core.op cimport Op, is_large
from diffmagic.core.sealing cimport Sealer
from diffmagic.core.tape cimport Step, Tape, Write

cdef int _READ, _WRITE
cdef dict _MODULES
cdef object _ndarray


cdef class Recomputation:
    cdef readonly Sealer sealer
    cdef readonly Tape tape
    cdef int[::1] _last
    cdef readonly dict values
    cdef readonly set owned
    cdef dict _decided, _slots
    cdef set _saved
    cdef int _keep

    @cython.locals(index=Py_ssize_t, k=Py_ssize_t, step=Step, code=int)
    cpdef run(self, Py_ssize_t first, Py_ssize_t last, int keep)
    cpdef int release(self, Py_ssize_t index, Py_ssize_t row) except -1
    @cython.locals(step=Step)
    cpdef object value(self, Py_ssize_t row)
    @cython.locals(op=Op, k=Py_ssize_t, reads=long, needed=bint, known=bint, index=Py_ssize_t)
    cdef visit(self, Step step)
    @cython.locals(k=Py_ssize_t, row=Py_ssize_t)
    cdef object _spent(self, Step step)
    cdef _own(self, Py_ssize_t row, object value, bint shared)
    cdef object _argument(self, Step step, Py_ssize_t k)
    cdef object _retained(self, object value, long is_read)
    cpdef object at(self, Py_ssize_t row, object path)
    cpdef object read(self, Step step)
    cpdef object writable(self, Py_ssize_t index, Py_ssize_t before, bint doubles)
    cdef int _write_entry(self, Py_ssize_t index) except -1
    @cython.locals(record=Write, made=Write, index=Py_ssize_t)
    cdef _write(self, Step step)


cdef bint _has_long(list args) except -1
