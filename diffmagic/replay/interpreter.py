"""One Numba function that runs any program of scalars and short arrays over an arena. It is compiled once, to disk.

A scalar instruction is (code, out, a, b). An array instruction is (ARRAY + code, rows, columns) and then an offset
and two strides for each of out, a, b and c.
"""

import math
from typing import Any

import numba
import numpy as np

from diffmagic.replay.codes import ARRAY, CODE, CODES, GUARD, MULTIPLY_ADD

_COMMON = [CODES[name] for name in ("copy", "add", "subtract", "multiply", "divide", "negative")]
_COPY, _ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _NEGATIVE = _COMMON
_LAST_COMMON = max(_COMMON)
_inlined = numba.njit(inline="always", error_model="numpy")
_u = np.uint64  # an unsigned index needs no check for wrapping around


@numba.njit(cache=True, error_model="numpy")
def _rare(code: int, a: float, b: float, c: float) -> float:
    if code == CODE.where:
        return b if a != 0 else c
    if code == CODE.sqrt:
        return np.sqrt(a)
    if code == CODE.square:
        return a * a
    if code == CODE.exp:
        return math.exp(a)
    if code == CODE.log:
        return math.log(a)
    if code == CODE.sin:
        return math.sin(a)
    if code == CODE.cos:
        return math.cos(a)
    if code == CODE.tanh:
        return math.tanh(a)
    if code == CODE.power:
        return math.pow(a, b)
    if code == CODE.absolute:
        return abs(a)
    if code == CODE.sign:
        return np.sign(a)
    if code == CODE.maximum:
        return a if a != a or a > b else b
    if code == CODE.minimum:
        return a if a != a or a < b else b
    if code == CODE.less:
        return 1.0 if a < b else 0.0
    if code == CODE.less_equal:
        return 1.0 if a <= b else 0.0
    if code == CODE.greater:
        return 1.0 if a > b else 0.0
    if code == CODE.greater_equal:
        return 1.0 if a >= b else 0.0
    if code == CODE.equal:
        return 1.0 if a == b else 0.0
    if code == CODE.not_equal:
        return 1.0 if a != b else 0.0
    if code == CODE.bitwise_and:
        return a * b
    if code == CODE.bitwise_or:
        return max(a, b)
    if code == CODE.log1p:
        return math.log1p(a)
    if code == CODE.expm1:
        return math.expm1(a)
    if code == CODE.tan:
        return math.tan(a)
    if code == CODE.arctan:
        return math.atan(a)
    if code == CODE.arctan2:
        return math.atan2(a, b)
    if code == CODE.sinh:
        return math.sinh(a)
    if code == CODE.cosh:
        return math.cosh(a)
    return np.floor(a)


@_inlined
def _common(code: int, a: float, b: float) -> float:
    if code == _MULTIPLY:
        return a * b
    if code == _ADD:
        return a + b
    if code == _SUBTRACT:
        return a - b
    if code == _DIVIDE:
        return a / b
    return -a if code == _NEGATIVE else a


@_inlined
def _row(code: int, x: Any, n: int, o: int, so: int, a: int, sa: int, b: int, sb: int) -> None:
    """With a constant `code`, the loops over adjacent entries become vector instructions."""
    if so == 1 and sa == 1 and sb == 1 and o == a:
        for k in range(n):
            x[_u(o + k)] = _common(code, x[_u(o + k)], x[_u(b + k)])
    elif so == 1 and sa == 1 and sb == 1:
        for k in range(n):
            x[_u(o + k)] = _common(code, x[_u(a + k)], x[_u(b + k)])
    elif so == 1 and sa == 1 and sb == 0:
        fixed = x[_u(b)]
        for k in range(n):
            x[_u(o + k)] = _common(code, x[_u(a + k)], fixed)
    elif so == 1 and sa == 0 and sb == 1:
        fixed = x[_u(a)]
        for k in range(n):
            x[_u(o + k)] = _common(code, fixed, x[_u(b + k)])
    else:
        for k in range(n):
            x[_u(o + k * so)] = _common(code, x[_u(a + k * sa)], x[_u(b + k * sb)])


@numba.njit(cache=True, error_model="numpy")
def _array(x: Any, p: Any, at: int) -> None:
    code, n, so, sa, sb, sc = p[at] - ARRAY, p[at + 2], p[at + 5], p[at + 8], p[at + 11], p[at + 14]
    for i in range(p[at + 1]):
        o, a, b = p[at + 3] + i * p[at + 4], p[at + 6] + i * p[at + 7], p[at + 9] + i * p[at + 10]
        if code == _MULTIPLY:
            _row(_MULTIPLY, x, n, o, so, a, sa, b, sb)
        elif code == _ADD:
            _row(_ADD, x, n, o, so, a, sa, b, sb)
        elif code == _SUBTRACT:
            _row(_SUBTRACT, x, n, o, so, a, sa, b, sb)
        elif code == _DIVIDE:
            _row(_DIVIDE, x, n, o, so, a, sa, b, sb)
        elif code == _COPY:
            _row(_COPY, x, n, o, so, a, sa, b, sb)
        elif code == _NEGATIVE:
            _row(_NEGATIVE, x, n, o, so, a, sa, b, sb)
        elif code == MULTIPLY_ADD and so == 0:
            total = 0.0
            for k in range(n):
                total += x[_u(a + k * sa)] * x[_u(b + k * sb)]
            x[_u(o)] += total
        elif code == MULTIPLY_ADD:
            for k in range(n):
                x[_u(o + k * so)] += x[_u(a + k * sa)] * x[_u(b + k * sb)]
        else:
            c = p[at + 12] + i * p[at + 13]
            for k in range(n):
                x[_u(o + k * so)] = _rare(code, x[_u(a + k * sa)], x[_u(b + k * sb)], x[_u(c + k * sc)])


@numba.njit("int64(float64[::1], int32[::1])", cache=True, nogil=True, error_model="numpy")
def run(x: Any, p: Any) -> int:
    """Returns the position of a guard that failed, or -1."""
    at = 0
    while at < len(p):
        code = p[_u(at)]
        if code >= ARRAY:
            _array(x, p, at)
            at += 15
            continue
        a, b = x[_u(p[_u(at + 2)])], x[_u(p[_u(at + 3)])]
        if code <= _LAST_COMMON:
            x[_u(p[_u(at + 1)])] = _common(code, a, b)
        elif code != GUARD:
            x[_u(p[_u(at + 1)])] = _rare(code, a, b, 0.0)
        elif a != b:
            return at
        at += 4
    return -1
