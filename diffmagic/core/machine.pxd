cpdef object get(object variable)
cpdef object frame()
cpdef object caller(object frame)
cpdef object code_of(object frame)
cpdef Py_ssize_t instruction(object frame) except -1
cpdef int check_signals() except -1
cpdef object untracked(object container)
cpdef object float64(double number)
cpdef Py_ssize_t size(object array) except -1
cpdef Py_ssize_t nbytes(object array) except -1
cpdef bint owns_data(object array) noexcept
cpdef Py_ssize_t address(object array) except? -1
cpdef bint has_form(object array, tuple shape, object dtype) except -1
cpdef bint is_doubles(object array) noexcept
cpdef bint is_writeable(object array) noexcept
cpdef Py_ssize_t entry_number(object view, object root, object key) except -2
cpdef double load(object root, Py_ssize_t number) except? -1
cpdef int store(object root, Py_ssize_t number, double value) except -1
cpdef bint add_at_view(object total, object root, object view, object addend) except -1
cpdef object take_at_view(object total, object root, object view, bint clear)
cpdef object combine(int code, object a, object b)
cpdef bint is_inexact(object array) noexcept
cpdef double divide(double x, double y) noexcept
cpdef double power(double x, double y) noexcept
cpdef double sqrt(double x) noexcept
cpdef double exp(double x) noexcept
cpdef double log(double x) noexcept
cpdef double log1p(double x) noexcept
cpdef double sin(double x) noexcept
cpdef double cos(double x) noexcept
cpdef double tan(double x) noexcept
cpdef double atan(double x) noexcept
cpdef double tanh(double x) noexcept
