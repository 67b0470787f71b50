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

cdef extern from "<fenv.h>":
    int fetestexcept(int)
    int feclearexcept(int)
    const int _TROUBLE "(FE_DIVBYZERO | FE_INVALID | FE_OVERFLOW | FE_UNDERFLOW)"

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


cdef struct Grid:  # a short array of up to two axes
    char* data
    Py_ssize_t rows, columns, down, across


cdef bint _grid(object array, Grid* grid) except -1:
    if type(array) is not _ndarray or cnp.PyArray_TYPE(<cnp.ndarray>array) != cnp.NPY_DOUBLE:
        return False
    cdef cnp.ndarray known = <cnp.ndarray>array
    cdef int axes = cnp.PyArray_NDIM(known)
    if not (0 < axes <= 2 and cnp.PyArray_ISBEHAVED_RO(known) and 0 < size(array) <= 4096):
        return False
    grid.data = <char*>cnp.PyArray_DATA(known)
    grid.rows, grid.down = cnp.PyArray_DIM(known, 0) if axes == 2 else 1, cnp.PyArray_STRIDE(known, 0)
    grid.columns, grid.across = cnp.PyArray_DIM(known, axes - 1), cnp.PyArray_STRIDE(known, axes - 1)
    return True


cdef bint _grid_in(object total, object root, object view, Grid* grid) except -1:
    """The view's place in `total`, if all of it lies inside."""
    if not (is_doubles(total) and is_writeable(total) and is_doubles(root) and _grid(view, grid)):
        return False
    cdef Py_ssize_t offset = address(view) - address(root)
    cdef Py_ssize_t down = (grid.rows - 1) * grid.down, across = (grid.columns - 1) * grid.across
    if offset + min(down, 0) + min(across, 0) < 0 or offset + max(down, 0) + max(across, 0) >= nbytes(total):
        return False
    grid.data = <char*>address(total) + offset
    return cnp.PyArray_SAMESHAPE(<cnp.ndarray>total, <cnp.ndarray>root)


cpdef bint add_at_view(object total, object root, object view, object addend) except -1:
    cdef Grid to, more
    cdef Py_ssize_t i, j
    if not (_grid_in(total, root, view, &to) and _grid(addend, &more)):
        return False
    if to.rows != more.rows or to.columns != more.columns or 0 <= more.data - <char*>address(total) < nbytes(total):
        return False
    for i in range(to.rows):
        for j in range(to.columns):
            (<double*>(to.data + i * to.down + j * to.across))[0] += (
                <double*>(more.data + i * more.down + j * more.across)
            )[0]
    return True


cpdef object take_at_view(object total, object root, object view, bint clear):
    cdef Grid at
    cdef Py_ssize_t i, j
    cdef double* entry
    if not _grid_in(total, root, view, &at):
        return None
    taken = cnp.PyArray_EMPTY(cnp.PyArray_NDIM(<cnp.ndarray>view), cnp.PyArray_DIMS(<cnp.ndarray>view), cnp.NPY_DOUBLE, 0)
    cdef double* copy = <double*>address(taken)
    for i in range(at.rows):
        for j in range(at.columns):
            entry = <double*>(at.data + i * at.down + j * at.across)
            copy[i * at.columns + j] = entry[0]
            if clear:
                entry[0] = 0
    return taken


cdef bint _operand(object value, Grid* grid, double* number) except -1:
    if type(value) is not float and type(value) is not _float64 and not (type(value) is int and -9999 < value < 9999):
        return _grid(value, grid) and (grid.rows == 1 or grid.down >= grid.across * grid.columns > 0)
    number[0] = value
    grid.data, grid.rows, grid.columns, grid.down, grid.across = <char*>number, 0, 0, 0, 0
    return True


cpdef object combine(int code, object a, object b):
    cdef Grid x, y
    cdef double first, second
    cdef Py_ssize_t i, j
    if not (_operand(a, &x, &first) and _operand(b, &y, &second)) or not (x.rows or y.rows):
        return None
    if x.rows and y.rows and not cnp.PyArray_SAMESHAPE(<cnp.ndarray>a, <cnp.ndarray>b):
        return None
    cdef cnp.ndarray form = <cnp.ndarray>(a if x.rows else b)
    cdef Py_ssize_t rows = max(x.rows, y.rows), columns = max(x.columns, y.columns)
    if rows * columns > 512:  # NumPy's vector instructions win
        return None
    made = cnp.PyArray_EMPTY(cnp.PyArray_NDIM(form), cnp.PyArray_DIMS(form), cnp.NPY_DOUBLE, 0)
    cdef double* out = <double*>address(made)
    if fetestexcept(_TROUBLE):
        feclearexcept(_TROUBLE)
    for i in range(rows):
        for j in range(columns):
            first_entry = (<double*>(x.data + i * x.down + j * x.across))[0]
            second_entry = (<double*>(y.data + i * y.down + j * y.across))[0]
            out[i * columns + j] = (
                first_entry + second_entry if code == 1 else first_entry - second_entry if code == 2
                else first_entry * second_entry if code == 3 else first_entry / second_entry
            )
    return None if fetestexcept(_TROUBLE) else made


cpdef bint is_inexact(object array) noexcept:
    return type(array) is _ndarray and (cnp.PyArray_ISFLOAT(<cnp.ndarray>array) or cnp.PyArray_ISCOMPLEX(<cnp.ndarray>array))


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
