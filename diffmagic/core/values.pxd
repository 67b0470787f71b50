cimport cython

from diffmagic.core cimport machine, scalars
from diffmagic.core.tape cimport Step, Tape, boxed, current_tape, type_of_number

cdef int _ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _POWER, _NEGATIVE, _ABSOLUTE, _FLOAT, _NUMPY, _INT
cdef int _LESS, _LESS_EQUAL, _GREATER, _GREATER_EQUAL, _EQUAL, _NOT_EQUAL
cdef dict _MODULES
cdef object _int64, _numpy_true, _numpy_false


@cython.final
cdef class Scalar:
    cdef readonly Tape _tape
    cdef readonly Py_ssize_t _row
    cdef double _number
    cdef int _type
    cdef object _boxed

    cpdef object _unboxed(self)


@cython.final
cdef class Memory:
    cdef readonly object root
    cdef public Py_ssize_t row, version, slot
    cdef public bint used, read, fresh, foreign, counted, mixed
    cdef public object guards
    cdef object __weakref__

    cpdef int count(self, Tape tape) except -1


@cython.final
cdef class Array:
    cdef readonly Tape _tape
    cdef readonly Memory _memory
    cdef public object _value, _path
    cdef public Py_ssize_t _version, _row


@cython.locals(scalar=Scalar)
cpdef Scalar number(Tape tape, Py_ssize_t row, double value, int number_type)
@cython.locals(tape=Tape, scalar=Scalar, x=double, y=double, out=double, left=Py_ssize_t, right=Py_ssize_t, row=Py_ssize_t, x_type=int, y_type=int, out_type=int, whole=bint, unary=bint)
cpdef object arithmetic(int code, object a, object b, bint by_math=*, object function=*)
cdef object _or_general(object result, str name, Scalar scalar, object other)
cpdef Scalar as_float(Scalar scalar)
@cython.locals(memory=Memory)
cpdef Memory new_memory(object root, Py_ssize_t row)
@cython.locals(array=Array)
cpdef Array view(Tape tape, Memory memory, object value, object path=*)
@cython.locals(array=Array, scalar=Scalar, number_type=int)
cpdef object wrap_row(Tape tape, object value, Py_ssize_t row)
cpdef Array subview(Array array, object value)
cpdef object wrap(Tape tape, object value, Step step)
cpdef bint is_array(object value) except -1
cpdef bint is_traced(object value) noexcept
@cython.locals(scalar=Scalar, array=Array)
cpdef bint is_active(object value) except -1
