from diffmagic.core cimport machine

cdef int ADD, SUBTRACT, MULTIPLY, DIVIDE, POWER, MAXIMUM, MINIMUM, NEGATIVE, POSITIVE, ABSOLUTE, FABS, SQUARE
cdef int SQRT, EXP, LOG, LOG1P, SIN, COS, TAN, ATAN, TANH, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL, EQUAL, NOT_EQUAL
cdef double _NAN

cpdef bint is_comparison(int code) noexcept
cpdef bint is_unary(int code) noexcept
cdef double _value(int code, double x, double y) noexcept
cpdef double usual_value(int code, double x, double y) noexcept
cpdef double pull(int code, bint second, double g, double out, double x, double y) noexcept
cpdef bint is_tie(int code, double x, double y) noexcept
