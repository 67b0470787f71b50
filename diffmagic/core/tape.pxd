cimport cython

from diffmagic.core cimport machine, scalars
from diffmagic.core.frames cimport Locator

cdef int _LIVE, _DECIDES, _TYPE_SHIFT, _CONSTANT_SHIFT, _FLOAT, _NUMPY, _INT, _LESS, _READ, _WRITE, _FLAT
cdef object _TAPE, _float64, _int64
cdef list OPS


@cython.final
cdef class Policy:
    cdef public object device, relocation, sampler
    cdef public bint compiling, in_rules
    cdef public list seeded


@cython.final
cdef class Write:
    cdef public object target, key, old, value, won, memory, view
    cdef public bint add


@cython.final
cdef class Step:
    cdef readonly Tape tape
    cdef readonly Py_ssize_t index, count
    cdef public object op, args, out, options, like, root
    cdef list _more

    cpdef Py_ssize_t parent(self, Py_ssize_t k) except -2


@cython.final
cdef class Tape:
    cdef readonly Py_ssize_t size
    cdef public Py_ssize_t bytes
    cdef Py_ssize_t _room, _allowance
    cdef readonly unsigned char[::1] codes, kinds, flags
    cdef readonly int[::1] lefts, rights, positions, slots
    cdef readonly double[::1] values, constants
    cdef readonly list table, events
    cdef readonly Locator locator
    cdef readonly Policy policy
    cdef readonly object escapes, workspace
    cdef public object latest_like
    cdef public bint running, shared
    cdef object __weakref__

    @cython.locals(index=Py_ssize_t, position=Py_ssize_t)
    cpdef Py_ssize_t row(self, int code, Py_ssize_t left, Py_ssize_t right, double value, int number_type, double constant, int constant_type) except -1
    cpdef Py_ssize_t entry_row(self, bint write, Py_ssize_t version, Py_ssize_t written, double value, Py_ssize_t slot, Py_ssize_t number) except -1
    @cython.locals(step=Step, left=Py_ssize_t, right=Py_ssize_t, index=Py_ssize_t)
    cpdef Step record(self, object op, int kind, object args, list parents, object out, object like, bint live)
    cpdef int set_number(self, Py_ssize_t index, double value, int number_type) except -1
    cpdef bint is_live(self, Py_ssize_t index) noexcept
    cpdef bint is_general(self, Py_ssize_t index) noexcept
    cpdef bint is_write(self, Py_ssize_t index) noexcept
    @cython.locals(step=Step)
    cpdef bint is_view(self, Py_ssize_t index) except -1
    cpdef Py_ssize_t check(self, Py_ssize_t index) except -1
    @cython.locals(step=Step)
    cpdef object like_at(self, Py_ssize_t index)
    @cython.locals(step=Step, code=int, parent=Py_ssize_t)
    cpdef Step step(self, Py_ssize_t index)
    cdef object _argument(self, Py_ssize_t index, Py_ssize_t parent)
    cpdef bint waits(self) except -1


cpdef int type_of_number(object value) except -1
cpdef object boxed(double number, int number_type)
@cython.locals(tape=Tape)
cpdef Tape current_tape()
cpdef Tape open_tape()
