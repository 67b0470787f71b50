cimport cython

from diffmagic.core cimport machine, scalars
from diffmagic.core.frames cimport Locator

cdef int _LIVE, _DECIDES, _TYPE_SHIFT, _CONSTANT_SHIFT, _PASSIVE, _FLOAT, _NUMPY, _INT, _LESS, _READ, _WRITE, _FLAT
cdef object _TAPE, _float64, _int64


@cython.final
cdef class Policy:
    cdef public object device, relocation, sampler, progress
    cdef public bint compiling, replay_only, lean
    cdef public list seeded


@cython.final
cdef class Write:
    cdef public object target, key, old, value, won, memory, view
    cdef public bint add, whole


@cython.final
cdef class Step:
    cdef readonly Tape tape
    cdef readonly Py_ssize_t index, count
    cdef public object op, args, out, options, like, root, form
    cdef public bint kept, foreign, indexes
    cdef readonly Py_ssize_t pattern
    cdef list _more

    cpdef Py_ssize_t parent(self, Py_ssize_t k) except -2
    cpdef tuple distances(self)
    @cython.locals(made=Step)
    cpdef Step sealed(self, object op, object options, object args, Py_ssize_t pattern)
    @cython.locals(made=Step)
    cdef Step alike(self, Py_ssize_t index)


@cython.final
cdef class Tape:
    cdef readonly Py_ssize_t size
    cdef public Py_ssize_t bytes, sealed, sealed_slots, due, holds, filled
    cdef Py_ssize_t _room, _allowance
    cdef readonly unsigned char[::1] codes, kinds, flags
    cdef readonly int[::1] lefts, rights, positions, slots
    cdef readonly double[::1] values, constants
    cdef readonly list table, events
    cdef readonly Locator locator
    cdef readonly Policy policy
    cdef readonly object escapes, workspace
    cdef public object latest_like, checkpoints
    cdef public list memories
    cdef public bint running, shared, was_held, switching
    cdef object __weakref__

    @cython.locals(index=Py_ssize_t, position=Py_ssize_t)
    cpdef Py_ssize_t row(self, int code, Py_ssize_t left, Py_ssize_t right, double value, int number_type, double constant, int constant_type) except -1
    cpdef Py_ssize_t entry_row(self, bint write, Py_ssize_t version, Py_ssize_t written, double value, Py_ssize_t slot, Py_ssize_t number) except -1
    @cython.locals(step=Step, left=Py_ssize_t, right=Py_ssize_t, index=Py_ssize_t)
    cpdef Step record(self, object op, int kind, object args, list parents, object out, object like, bint live)
    cpdef int set_number(self, Py_ssize_t index, double value, int number_type) except -1
    cpdef bint has_number(self, Py_ssize_t index) except -1
    cpdef int mark_passive(self, Py_ssize_t index) except -1
    cpdef bint is_passive(self, Py_ssize_t index) except -1
    cpdef int between_steps(self) except -1
    @cython.locals(step=Step)
    cdef Step _unsealed(self, Step shared, Py_ssize_t index)
    cpdef bint is_live(self, Py_ssize_t index) noexcept
    cpdef bint is_general(self, Py_ssize_t index) noexcept
    cpdef bint can_undo(self, Py_ssize_t index) noexcept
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


@cython.locals(step=Step)
cdef Step _new_step(Tape tape, Py_ssize_t index, object op, object like)
cpdef int type_of_number(object value) except -1
cpdef object boxed(double number, int number_type)
@cython.locals(tape=Tape)
cpdef Tape current_tape()
cpdef Tape open_tape()
