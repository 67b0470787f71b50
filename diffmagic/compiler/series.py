"""The common functions on vectors, to within a few units in the last place. C's library takes one number a call.

Each reduces its argument to a short interval, where a Taylor series is exact to rounding.
"""

import math
import struct
from fractions import Fraction
from typing import Any

_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest whole number in the lowest bits


def _split(digits: str, count: int) -> list[float]:
    """A constant as a sum of doubles. All but the last have 32 bits, so that small multiples of them are exact."""
    rest, parts = Fraction(digits), []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(rest)[1] - 32)
        parts.append(float(rest // unit * unit))
        rest %= unit
    return [*parts, float(rest)]


_LOG_2 = _split("0.6931471805599453094172321214581765680755", 2)
_HALF_PI = _split("1.57079632679489661923132169163975144209858469968755", 3)
_ONE, _ROOT_HALF = struct.unpack("2q", struct.pack("2d", 1.0, math.sqrt(0.5)))


def _polynomial(to: Any, x: str, coefficients: list[float]) -> Any:
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = to.call("fmuladd", total, x, coefficient)
    return total


def _rounded(to: Any, x: str, factor: float) -> Any:
    return to.binary("-", to.call("fmuladd", x, factor, _ROUNDER), _ROUNDER)


def _reduced(to: Any, x: str, period: list[float]) -> tuple[str, str]:
    """k and r in x = k * period + r."""
    k = _rounded(to, x, 1 / sum(period))
    for part in period:
        x = to.call("fmuladd", k, -part, x)
    return k, x


def _two_to(to: Any, k: str) -> Any:
    return to.bits(to.binary("+", k, _ROUNDER + 1023), ("shl", 52))


def _expm1_parts(to: Any, x: str) -> tuple[str, str]:
    """k and m in exp(x) = 2 ** k * (1 + m)."""
    k, r = _reduced(to, x, _LOG_2)
    tail = _polynomial(to, r, [1 / math.factorial(n) for n in range(2, 14)])
    return k, to.call("fmuladd", to.binary("*", r, r), tail, r)


def _at_most(to: Any, x: str, high: float) -> Any:
    return to.choose(to.compare(">", x, high), high, x)


def _exp(to: Any, x: str) -> Any:
    k, m = _expm1_parts(to, _at_most(to, to.choose(to.compare("<", x, -746.0), -746.0, x), 710.0))
    half = _rounded(to, k, 0.5)  # 2 ** k itself may be out of range
    first = _two_to(to, half)
    return to.binary("*", to.call("fmuladd", m, first, first), _two_to(to, to.binary("-", k, half)))


def _tanh(to: Any, x: str) -> Any:
    k, m = _expm1_parts(to, _at_most(to, to.binary("*", to.call("fabs", x), 2.0), 40.0))
    scale = _two_to(to, k)
    e = to.call("fmuladd", m, scale, to.binary("-", scale, 1.0))  # exp(2|x|) - 1
    return to.call("copysign", to.binary("/", e, to.binary("+", e, 2.0)), x)


def _log(to: Any, x: str) -> Any:
    """With x = 2 ** k * m and s = (m - 1) / (m + 1), log(m) is 2 * (s + s**3 / 3 + ...)."""
    shift = ("add", _ONE - _ROOT_HALF)  # m is between the roots of 1/2 and 2
    k = to.binary("-", to.bits(x, shift, ("lshr", 52), ("or", 1075 << 52)), 2.0**52 + 1023)
    m = to.bits(x, shift, ("and", 2**52 - 1), ("add", _ROOT_HALF))
    s = to.binary("/", to.binary("-", m, 1.0), to.binary("+", m, 1.0))
    value = to.binary("*", s, _polynomial(to, to.binary("*", s, s), [2 / n for n in range(1, 23, 2)]))
    value = to.call("fmuladd", k, _LOG_2[0], to.call("fmuladd", k, _LOG_2[1], value))
    finite = to.choose(to.compare("<", x, math.inf), x, 0.0)
    return to.within(to.compare(">", finite, 1e-307), value, "log", x)


def _log1p(to: Any, x: str) -> Any:
    """log(u) for u = 1 + x, plus the slope times what rounding took off u."""
    u = to.binary("+", x, 1.0)
    lost = to.binary("/", to.binary("-", x, to.binary("-", u, 1.0)), u)
    return to.binary("+", _log(to, u), to.choose(to.compare("==", lost, lost), lost, 0.0))


def _wave(name: str, lead: int) -> Any:
    """The sine, `lead` quarter turns ahead."""

    def wave(to: Any, x: str) -> Any:
        k, r = _reduced(to, x, _HALF_PI)
        square = to.binary("*", r, r)
        odd, even = ([(-1) ** (n // 2) / math.factorial(n) for n in range(first, 18, 2)] for first in (1, 0))
        sine, cosine = to.binary("*", r, _polynomial(to, square, odd)), _polynomial(to, square, even)
        quarter = to.binary("+", k, _ROUNDER + lead)
        is_odd, is_past_half = (to.compare("!=", to.bits(quarter, ("and", bit), ("shl", 60)), 0.0) for bit in (1, 2))
        value = to.choose(is_odd, cosine, sine)
        value = to.choose(is_past_half, to.binary("-", -0.0, value), value)
        return to.within(to.compare("<", to.call("fabs", x), 1e6), value, name, x)

    return wave


SERIES = {"exp": _exp, "tanh": _tanh, "log": _log, "log1p": _log1p, "sin": _wave("sin", 0), "cos": _wave("cos", 1)}
