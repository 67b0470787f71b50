cimport cython

from diffmagic.core cimport machine
from diffmagic.core.nests cimport plain
from diffmagic.core.op cimport fresh, is_bulky, is_large, read, row_of, source
from diffmagic.core.tape cimport Step, Tape, Write, current_tape, type_of_number
from diffmagic.core.values cimport Array, Memory, Scalar, is_active, number, view, wrap_row

cdef set _BASIC
cdef dict _MODULES
cdef int _NUMPY, _POSITIVE

cpdef bint is_basic(object key) except -1
@cython.locals(cut=slice)
cdef bint _is_basic_part(object part) except -1
cpdef object entries(object target, object key)
cdef Py_ssize_t _entry(Array array, object key) except -2
@cython.locals(entry=Py_ssize_t, row=Py_ssize_t, path=tuple)
cpdef object getitem(Array array, object key)
@cython.locals(scalar=Scalar, written=Py_ssize_t, entry=Py_ssize_t, new=double, active=bint)
cdef bint _write_entry(Array array, object key, object value) except -1
cpdef object setitem(object destination, object key, object value, bint add=*)
@cython.locals(before=Py_ssize_t, shared=bint, whole=bint, active=bint, record=Write)
cdef object _write(Array array, object key, object value, bint add)
cpdef object store(object target, object key, object value, bint add)
