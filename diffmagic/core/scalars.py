"""The operations on doubles that the tape holds as bare rows: all the mathematics that the core knows.

Each has the value that Python gives, and the derivative that its ufunc's rule gives. A unary one ignores `y`.
"""

from typing import Any

import numpy as np

from diffmagic.core import machine

_UFUNCS = """
    add subtract multiply divide power maximum minimum negative positive absolute fabs square
    sqrt exp log log1p sin cos tan arctan tanh less less_equal greater greater_equal equal not_equal
"""
CODES: dict[Any, int] = {getattr(np, name): code for code, name in enumerate(_UFUNCS.split(), 1)}
ADD, SUBTRACT, MULTIPLY, DIVIDE, POWER, MAXIMUM, MINIMUM, NEGATIVE, POSITIVE, ABSOLUTE, FABS, SQUARE = range(1, 13)
SQRT, EXP, LOG, LOG1P, SIN, COS, TAN, ATAN, TANH = range(13, 22)
LESS, LESS_EQUAL, GREATER, GREATER_EQUAL, EQUAL, NOT_EQUAL = range(22, 28)
_NAN = np.nan


def is_comparison(code: int) -> bool:
    return LESS <= code <= NOT_EQUAL


def is_unary(code: int) -> bool:
    return NEGATIVE <= code <= TANH


def _value(code: int, x: float, y: float) -> float:
    if code <= POWER:
        if code <= SUBTRACT:
            return x + y if code == ADD else x - y
        return x * y if code == MULTIPLY else machine.divide(x, y) if code == DIVIDE else machine.power(x, y)
    if code >= LESS:
        if code <= LESS_EQUAL:
            return x < y if code == LESS else x <= y
        return x > y if code == GREATER else x >= y if code == GREATER_EQUAL else (x == y) == (code == EQUAL)
    if code <= MINIMUM:
        return y if (y > x if code == MAXIMUM else y < x) else x
    if code <= SQUARE:
        return -x if code == NEGATIVE else x if code == POSITIVE else x * x if code == SQUARE else abs(x)
    if code <= LOG:
        return machine.sqrt(x) if code == SQRT else machine.exp(x) if code == EXP else machine.log(x)
    if code <= COS:
        return machine.log1p(x) if code == LOG1P else machine.sin(x) if code == SIN else machine.cos(x)
    return machine.tan(x) if code == TAN else machine.atan(x) if code == ATAN else machine.tanh(x)


def usual_value(code: int, x: float, y: float) -> float:
    """The value, or NaN unless Python and NumPy are sure to give it without an error or a warning."""
    out = _value(code, x, y)
    if code >= LESS or MAXIMUM <= code <= MINIMUM:
        return out if x == x and y == y else _NAN
    if 2.3e-308 <= abs(out) <= 1.7e308:
        return out
    exact = code <= SUBTRACT or x == 0 or (code == MULTIPLY and y == 0) or (code == LOG and x == 1)
    return out if out == 0 and exact else _NAN  # any other zero may be an underflow


def pull(code: int, second: bool, g: float, out: float, x: float, y: float) -> float:
    """The adjoint of the first or the `second` operand, given that of the result."""
    if code <= MULTIPLY:
        return g * (x if second else y) if code == MULTIPLY else -g if second and code == SUBTRACT else g
    if code == DIVIDE:
        return -machine.divide(g * out, y) if second else machine.divide(g, y)
    if code == POWER:
        if second:
            return g * out * machine.log(1.0 if x == 0 and out == 0 else x)
        return g * (2 * x) if y == 2 else g * 0.0 if y == 0 else g * y * machine.power(x, y - 1)
    if code <= MINIMUM:
        return 0.0 if (y if second else x) != out and out == out else g * 0.5 if x == y else g
    if code <= POSITIVE:
        return -g if code == NEGATIVE else g
    if code <= SQUARE:
        return g * (2 * x) if code == SQUARE else g if x > 0 else -g if x < 0 else g * x
    if code == EXP:
        return g * out
    if code <= LOG1P:
        return machine.divide(g, 2 * out if code == SQRT else x if code == LOG else 1 + x)
    if code <= COS:
        return g * machine.cos(x) if code == SIN else -(g * machine.sin(x))
    return g * (1 + out * out) if code == TAN else g / (1 + x * x) if code == ATAN else g * (1 - out * out)


def is_tie(code: int, x: float, y: float) -> bool:
    """Whether a convention decides the derivative."""
    return x == y if MAXIMUM <= code <= MINIMUM else x == 0 and ABSOLUTE <= code <= FABS
