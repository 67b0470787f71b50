cimport cython

from diffmagic.core cimport machine, scalars
from diffmagic.core.nests cimport is_flat, nested_items, nested_map, plain
from diffmagic.core.tape cimport Step, Tape, current_tape
from diffmagic.core.values cimport Array, Memory, Scalar, arithmetic, is_active, is_array, wrap_row

cdef dict _MODULES, _SCALAR_LIKES
cdef object _SMOOTH, _FLAT, _ndarray, _numpy
cdef tuple _OPERATORS
cdef double _LONG
cdef int _POWER


@cython.final
cdef class Op:
    cdef readonly object name, forward, joint, kind, tie, root, moves, outer, choose, push, key
    cdef readonly tuple rules
    cdef readonly bint elementwise, cusp, numeric, replayable, structural, once, switch
    cdef public bint host_only
    cdef readonly int code
    cdef int _kind
    cdef list _reads

    @cython.locals(op=Op, step=Step, parent=Py_ssize_t, latest=Py_ssize_t, entries=double, array=Array, reads=long, operands=list, values=list, parents=list, live=bint)
    cpdef object run(self, object forward, object args, object options=*)
    @cython.locals(array=Array, memory=Memory, values=list, i=Py_ssize_t, reads=long, is_read=long)
    cdef long save(self, Tape tape, Step step, list operands) except? -1
    @cython.locals(i=Py_ssize_t)
    cdef bint _may_switch(self, Tape tape, Step step) except -1
    cdef object _by_machine(self, object forward, list values)
    cdef bint _is_long(self, object forward, list values) except -1
    @cython.locals(reads=long, i=Py_ssize_t)
    cpdef long reads_of(self, Step step) except? -1


@cython.locals(known=tuple)
cdef object _like(Tape tape, object out, Py_ssize_t row)
@cython.locals(least=Py_ssize_t)
cpdef bint is_large(object array) except -1
@cython.locals(least=Py_ssize_t)
cpdef bint is_bulky(object value) except -1
cdef drop_result(Step step)
cdef bint _is_settled(object options) except -1
cpdef object size_of(object value)
cpdef object fresh(object value)
@cython.locals(scalar=Scalar, array=Array, row=Py_ssize_t)
cpdef Py_ssize_t row_of(object value, Tape tape) except -2
@cython.locals(step=Step)
cpdef Py_ssize_t read(Array array, Py_ssize_t source, object key, object out) except -1
cpdef Py_ssize_t source(Array array) except -2
@cython.locals(row=Py_ssize_t)
cpdef Step step_of(object value)
