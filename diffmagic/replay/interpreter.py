"""One Numba function that runs any program of scalars and short arrays over an arena. It is compiled once, to disk.

A scalar instruction is (code, out, a, b). An array instruction is (ARRAY + code, rows, columns) and then an offset
and two strides for each of out, a, b and c.
"""

import math
from typing import Any

import numba
import numpy as np

from diffmagic.replay.codes import ARRAY, GUARD, MULTIPLY_ADD

_inlined = numba.njit(inline="always", error_model="numpy")
_u = np.uint64  # an unsigned index needs no check for wrapping around


@numba.njit(cache=True, error_model="numpy")
def _rare(code: int, a: float, b: float, c: float) -> float:
    """In the order of `CODES`."""
    if code < 19:
        if code == 6:
            return b if a != 0 else c
        if code == 7:
            return np.sqrt(a)
        if code == 8:
            return a * a
        if code == 9:
            return math.exp(a)
        if code == 10:
            return math.log(a)
        if code == 11:
            return math.sin(a)
        if code == 12:
            return math.cos(a)
        if code == 13:
            return math.tanh(a)
        if code == 14:
            return math.pow(a, b)
        if code == 15:
            return abs(a)
        if code == 16:
            return 1.0 if a > 0 else -1.0 if a < 0 else a
        return a if a != a or (a > b if code == 17 else a < b) else b
    if code < 27:
        truths = (a < b, a <= b, a > b, a >= b, a == b, a != b, a * b != 0, a + b != 0)
        return 1.0 if truths[code - 19] else 0.0
    if code == 27:
        return math.log1p(a)
    if code == 28:
        return math.expm1(a)
    if code == 29:
        return math.tan(a)
    if code == 30:
        return math.atan(a)
    if code == 31:
        return math.atan2(a, b)
    if code == 32:
        return math.sinh(a)
    return math.cosh(a) if code == 33 else np.floor(a)


@_inlined
def _common(code: int, a: float, b: float) -> float:
    if code == 3:
        return a * b
    if code == 1:
        return a + b
    if code == 2:
        return a - b
    if code == 4:
        return a / b
    return -a if code == 5 else a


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
        if code == 3:
            _row(3, x, n, o, so, a, sa, b, sb)
        elif code == 1:
            _row(1, x, n, o, so, a, sa, b, sb)
        elif code == 2:
            _row(2, x, n, o, so, a, sa, b, sb)
        elif code == 4:
            _row(4, x, n, o, so, a, sa, b, sb)
        elif code == 0:
            _row(0, x, n, o, so, a, sa, b, sb)
        elif code == 5:
            _row(5, x, n, o, so, a, sa, b, sb)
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
        if code <= 5:
            x[_u(p[_u(at + 1)])] = _common(code, a, b)
        elif code != GUARD:
            x[_u(p[_u(at + 1)])] = _rare(code, a, b, 0.0)
        elif a != b:
            return at
        at += 4
    return -1
