"""The functions of `machine.py`, through the C interfaces of Python and NumPy. That module describes them."""

from cpython.contextvars cimport get_value
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject, PyTypeObject
from libc cimport math

cimport numpy as cnp

import numpy as np

cdef extern from "Python.h":
    ctypedef struct PyFrameObject
    PyFrameObject* PyEval_GetFrame()
    PyFrameObject* PyFrame_GetBack(PyFrameObject*)
    object PyFrame_GetCode "(PyObject*)PyFrame_GetCode"(PyFrameObject*)
    object PyType_GenericAlloc(PyTypeObject*, Py_ssize_t)
    int PyFrame_GetLasti(PyFrameObject*)
    Py_ssize_t PyNumber_AsSsize_t(object, PyObject*) except? -1
    void PyObject_GC_UnTrack(void*)
    void Py_DECREF(PyObject*)
    ctypedef struct PyFloatObject:
        double ob_fval

cdef extern from "numpy/arrayobject.h":
    void* dtype_of "PyArray_DESCR"(cnp.ndarray)

cnp.import_array()
COMPILED = True
cdef type _ndarray = np.ndarray, _float64 = np.float64, _integer = np.intp


cpdef object get(object variable):
    return get_value(variable)


cpdef object frame():
    cdef PyObject* found = <PyObject*>PyEval_GetFrame()
    return <object>found if found else None


cpdef object caller(object frame):
    cdef PyObject* found = <PyObject*>PyFrame_GetBack(<PyFrameObject*>frame)
    if not found:
        return None
    result = <object>found
    Py_DECREF(found)
    return result


cpdef object code_of(object frame):
    return PyFrame_GetCode(<PyFrameObject*>frame)


cpdef Py_ssize_t instruction(object frame) except -1:
    return max(PyFrame_GetLasti(<PyFrameObject*>frame), 0) >> 1


cpdef int check_signals() except -1:
    return PyErr_CheckSignals()


cpdef object untracked(object container):
    if type(container) is list or type(container) is tuple:
        PyObject_GC_UnTrack(<void*>container)
        for part in (<tuple>container) if type(container) is tuple else ():
            untracked(part)
    return container


cpdef object float64(double number):
    made = PyType_GenericAlloc(<PyTypeObject*>_float64, 0)
    (<PyFloatObject*>made).ob_fval = number  # it derives from float
    return made


cpdef Py_ssize_t size(object array) except -1:
    cdef Py_ssize_t total = 1
    if type(array) is not _ndarray:
        return getattr(array, "size", 1)
    for axis in range(cnp.PyArray_NDIM(<cnp.ndarray>array)):
        total *= cnp.PyArray_DIM(<cnp.ndarray>array, axis)
    return total


cpdef Py_ssize_t nbytes(object array) except -1:
    return size(array) * cnp.PyArray_ITEMSIZE(<cnp.ndarray>array) if type(array) is _ndarray else array.nbytes


cpdef bint owns_data(object array) noexcept:
    return type(array) is _ndarray and cnp.PyArray_BASE(<cnp.ndarray>array) == NULL


cpdef Py_ssize_t address(object array) except? -1:
    return <Py_ssize_t>cnp.PyArray_DATA(<cnp.ndarray>array) if cnp.PyArray_Check(array) else array.data.ptr


cpdef bint has_form(object array, tuple shape, object dtype) except -1:
    if type(array) is not _ndarray or dtype_of(<cnp.ndarray>array) != <void*>dtype:
        return False
    if cnp.PyArray_NDIM(<cnp.ndarray>array) != len(shape):
        return False
    for axis in range(len(shape)):
        if cnp.PyArray_DIM(<cnp.ndarray>array, axis) != <Py_ssize_t>shape[axis]:
            return False
    return True


cpdef bint is_doubles(object array) noexcept:
    if type(array) is not _ndarray or cnp.PyArray_TYPE(<cnp.ndarray>array) != cnp.NPY_DOUBLE:
        return False
    return cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>array)


cpdef bint is_writeable(object array) noexcept:
    return type(array) is _ndarray and cnp.PyArray_ISWRITEABLE(<cnp.ndarray>array)


cpdef Py_ssize_t entry_number(object view, object root, object key) except -2:
    cdef Py_ssize_t offset, index, length, count = len(<tuple>key) if type(key) is tuple else 1
    if type(view) is not _ndarray or cnp.PyArray_NDIM(<cnp.ndarray>view) != count or not is_doubles(root):
        return -1
    if dtype_of(<cnp.ndarray>view) != dtype_of(<cnp.ndarray>root):
        return -1
    offset = address(view) - address(root)
    for axis in range(count):
        part = (<tuple>key)[axis] if type(key) is tuple else key
        if type(part) is not int and type(part) is not _integer:
            return -1
        index, length = PyNumber_AsSsize_t(part, NULL), cnp.PyArray_DIM(<cnp.ndarray>view, axis)
        if not -length <= index < length:
            return -1
        offset += (index + length if index < 0 else index) * cnp.PyArray_STRIDE(<cnp.ndarray>view, axis)
    return offset >> 3 if offset >= 0 and not offset & 7 else -1


cdef double* _entry(object root, Py_ssize_t number) except NULL:
    if not is_doubles(root) or not 0 <= number < size(root):
        raise IndexError("the array has changed its size or its type")
    return <double*>cnp.PyArray_DATA(<cnp.ndarray>root) + number


cpdef double load(object root, Py_ssize_t number) except? -1:
    return _entry(root, number)[0]


cpdef int store(object root, Py_ssize_t number, double value) except -1:
    _entry(root, number)[0] = value
    return 0


cpdef bint add_short(object target, object addend) except -1:
    if not (is_doubles(target) and is_doubles(addend) and is_writeable(target)) or size(target) > 1024:
        return False
    cdef Py_ssize_t count = size(target), gap = address(target) - address(addend)
    if not cnp.PyArray_SAMESHAPE(<cnp.ndarray>target, <cnp.ndarray>addend) or -8 * count < gap < 8 * count:
        return False
    cdef double* total = <double*>address(target)
    cdef double* more = <double*>address(addend)
    for i in range(count):
        total[i] += more[i]
    return True


cpdef double divide(double x, double y) noexcept: return x / y
cpdef double power(double x, double y) noexcept: return math.pow(x, y)
cpdef double sqrt(double x) noexcept: return math.sqrt(x)
cpdef double exp(double x) noexcept: return math.exp(x)
cpdef double log(double x) noexcept: return math.log(x)
cpdef double log1p(double x) noexcept: return math.log1p(x)
cpdef double sin(double x) noexcept: return math.sin(x)
cpdef double cos(double x) noexcept: return math.cos(x)
cpdef double tan(double x) noexcept: return math.tan(x)
cpdef double atan(double x) noexcept: return math.atan(x)
cpdef double tanh(double x) noexcept: return math.tanh(x)
