cimport cython

from diffmagic.core cimport machine, scalars
from diffmagic.core.buffers cimport Buffer
from diffmagic.core.graph cimport last_uses
from diffmagic.core.indexing cimport is_basic, setitem
from diffmagic.core.nests cimport plain
from diffmagic.core.op cimport Op, fresh
from diffmagic.core.rewinding cimport Rewind
from diffmagic.core.tape cimport Step, Tape, current_tape

cdef int _LIVE, _READ, _WRITE, _MOST_COMPARED
cdef object _SMOOTH, _REAL
cdef tuple _ALL


@cython.final
cdef class Forward:
    cdef readonly Tape tape
    cdef readonly Py_ssize_t count, start, end
    cdef readonly bint finite
    cdef bint _native
    cdef dict _tangents, _owned
    cdef int[::1] _last, _offsets
    cdef double[::1] _numbers
    cdef Py_ssize_t _used, _free

    @cython.locals(index=Py_ssize_t, code=int)
    cpdef sweep(self, Py_ssize_t first, Py_ssize_t last, Rewind rewind)
    @cython.locals(left=Py_ssize_t, right=Py_ssize_t, a=Py_ssize_t, b=Py_ssize_t, at=Py_ssize_t, d=Py_ssize_t, x=double, y=double, p=double, q=double, u=double, v=double)
    cdef bint _bare(self, Py_ssize_t index, int code) except -1
    @cython.locals(entry=Py_ssize_t, size=Py_ssize_t, at=Py_ssize_t, d=Py_ssize_t)
    cdef bint _entry(self, Py_ssize_t index, bint write, Py_ssize_t memory, Py_ssize_t written) except -1
    cdef Py_ssize_t _offset_of(self, Py_ssize_t row) except -2
    @cython.locals(at=Py_ssize_t)
    cdef Py_ssize_t _allot(self, Py_ssize_t row) except -1
    @cython.locals(d=Py_ssize_t)
    cdef Py_ssize_t _store(self, Py_ssize_t at, object tangent) except -1
    @cython.locals(at=Py_ssize_t)
    cdef int _release(self, Py_ssize_t index, Py_ssize_t row) except -1
    cpdef object of(self, Py_ssize_t row)
    @cython.locals(row=Py_ssize_t)
    cpdef prepare(self, object seeds, object outputs)
    cdef _set(self, Py_ssize_t row, object tangent)
    cdef bint _moves(self, Py_ssize_t row) except -1
    @cython.locals(k=Py_ssize_t, op=Op, moves=bint)
    cpdef visit(self, Step step)
    cdef bint _is_spare(self, Buffer buffer, Py_ssize_t row, Py_ssize_t index) except -1
