"""Arithmetic, and NumPy's functions of one entry at a time."""

import functools
import math
from typing import Any

import numpy as np

from diffmagic.core.forms import Kind
from diffmagic.core.nests import plain
from diffmagic.core.op import Op, Unsupported, asarray, constant, decide, fresh, is_live
from diffmagic.core.values import is_active, is_array, is_traced, subview
from diffmagic.dispatch import registry
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import defines, implements, method

LOG2, LOG10, DEGREE = math.log(2), math.log(10), math.pi / 180
elementwise = functools.partial(registry.elementwise, replayable=True)


def _always(*args: Any) -> bool:
    return True


def _base_rule(g: Any, out: Any, x: Any, y: Any) -> Any:
    if type(g) is not np.float64 and isinstance(x, float) and np.iscomplexobj(plain(g)):
        x = x + 0j  # Python's power of a negative number
    if type(y) is int or type(y) is float:
        return g * (2 * x) if y == 2 else g if y == 1 else g * 0 if y == 0 else g * y * np.power(x, y - 1.0)
    return g * y * np.power(x, y - 1.0 + (y == 0))


def _exponent_rule(g: Any, out: Any, x: Any, y: Any) -> Any:
    base = x + (x == 0) * (out == 0)  # 0 ** y stays 0 as a positive y moves
    return g * out * np.log(base + 0j if np.iscomplexobj(plain(out)) else base * 1.0)


def _abs_rule(g: Any, out: Any, x: Any) -> Any:
    return g * np.conj(x) / out if np.iscomplexobj(plain(x)) else g * np.sign(x)


def _sign_rule(g: Any, out: Any, x: Any) -> Any:
    return (g - np.real(g * out) * np.conj(out)) / np.abs(x)


def _cosine(x: Any, by_result: Any) -> Any:
    """The root of 1 - x². On a branch cut only the result knows its sign; at ±1 only x knows that it is zero."""
    return by_result if np.iscomplexobj(plain(x)) else np.sqrt((1 - x) * (1 + x))


def _share(g: Any, chosen: Any, other: Any) -> Any:
    """The gradient of one of two candidates: all of it if only that was chosen, and half in a tie."""
    return np.where(chosen, np.where(other, g * 0.5, g), 0)


def _unless(lost: Any, g: Any, tied: Any) -> Any:
    return np.where(lost, 0, np.where(tied, g * 0.5, g))


elementwise(np.add, lambda g, out, x, y: g, lambda g, out, x, y: g)
elementwise(np.subtract, lambda g, out, x, y: g, lambda g, out, x, y: -g)
elementwise(np.multiply, lambda g, out, x, y: g * y, lambda g, out, x, y: g * x)
elementwise(np.divide, lambda g, out, x, y: g / y, lambda g, out, x, y: -(g * out / y))
for _power in (np.power, np.float_power):
    elementwise(_power, _base_rule, _exponent_rule, root=lambda x, y: bool(np.all(np.real(y) >= 0.5)))
elementwise(np.remainder, lambda g, out, x, y: g, lambda g, out, x, y: -g * np.floor_divide(x, y))
elementwise(np.fmod, lambda g, out, x, y: g, lambda g, out, x, y: -g * np.rint((x - out) / y))
elementwise(np.negative, lambda g, out, x: -g)
elementwise(np.positive, lambda g, out, x: g)
elementwise(np.conjugate, lambda g, out, x: np.conj(g))
elementwise(np.reciprocal, lambda g, out, x: -g * out * out)
elementwise(np.square, lambda g, out, x: g * (2 * x))
elementwise(np.sqrt, lambda g, out, x: g / (2 * out), root=_always)
elementwise(np.cbrt, lambda g, out, x: g / (3 * out * out))
for _abs in (np.absolute, np.fabs):
    elementwise(_abs, _abs_rule, tie=lambda g, out, x: (x == 0) & (g != 0), cusp=True)
elementwise(np.exp, lambda g, out, x: g * out)
elementwise(np.exp2, lambda g, out, x: g * out * LOG2)
elementwise(np.expm1, lambda g, out, x: g * np.exp(x))
elementwise(np.log, lambda g, out, x: g / x)
elementwise(np.log2, lambda g, out, x: g / (x * LOG2))
elementwise(np.log10, lambda g, out, x: g / (x * LOG10))
elementwise(np.log1p, lambda g, out, x: g / (1 + x))
elementwise(np.sin, lambda g, out, x: g * np.cos(x))
elementwise(np.cos, lambda g, out, x: -(g * np.sin(x)))
elementwise(np.tan, lambda g, out, x: g * (1 + out * out))
elementwise(np.arcsin, lambda g, out, x: g / _cosine(x, np.cos(out)), root=_always)
elementwise(np.arccos, lambda g, out, x: -g / _cosine(x, np.sin(out)), root=_always)
elementwise(np.arctan, lambda g, out, x: g / (1 + x * x))
elementwise(np.sinh, lambda g, out, x: g * np.cosh(x))
elementwise(np.cosh, lambda g, out, x: g * np.sinh(x))
elementwise(np.tanh, lambda g, out, x: g * (1 - out * out))
elementwise(np.arcsinh, lambda g, out, x: g / np.cosh(out))
elementwise(np.arccosh, lambda g, out, x: g / np.sinh(out), root=_always)
elementwise(np.arctanh, lambda g, out, x: g / (1 - x * x))
for _to_radians, _to_degrees in ((np.deg2rad, np.rad2deg), (np.radians, np.degrees)):
    elementwise(_to_radians, lambda g, out, x: g * DEGREE)
    elementwise(_to_degrees, lambda g, out, x: g / DEGREE)
elementwise(np.arctan2, lambda g, out, y, x: g * x / (x * x + y * y), lambda g, out, y, x: -g * y / (x * x + y * y))
elementwise(np.hypot, lambda g, out, x, y: g * x / out, lambda g, out, x, y: g * y / out, cusp=True)
elementwise(np.logaddexp, lambda g, out, x, y: g * np.exp(x - out), lambda g, out, x, y: g * np.exp(y - out))
elementwise(np.logaddexp2, lambda g, out, x, y: g * np.exp2(x - out), lambda g, out, x, y: g * np.exp2(y - out))
elementwise(np.copysign, lambda g, out, x, y: g * np.sign(x) * np.sign(out), lambda g, out, x, y: g * 0)
elementwise(np.ldexp, lambda g, out, x, n: np.ldexp(g, n), lambda g, out, x, n: g * out * LOG2)
elementwise(np.nextafter, lambda g, out, x, y: g, lambda g, out, x, y: g * 0)
for _choice, _loses in ((np.maximum, np.less), (np.minimum, np.greater)):
    elementwise(  # by an order and not by equality, so that the jump of the slope has a margin
        _choice,
        lambda g, out, x, y, *, loses=_loses: _unless(loses(x, y), g, x == y),
        lambda g, out, x, y, *, loses=_loses: _unless(loses(y, x), g, x == y),
        tie=lambda g, out, x, y: (x == y) & (g != 0),
    )
for _lenient in (np.fmax, np.fmin):
    elementwise(
        _lenient,
        lambda g, out, x, y: _share(g, (x == out) | (out != out), y == out),
        lambda g, out, x, y: _share(g, (y == out) | (out != out), x == out),
        tie=lambda g, out, x, y: (x == y) & (g != 0),
    )

_REAL_SIGN = Op("sign", np.sign, kind=Kind.FLAT, elementwise=True, switch=True)
_COMPLEX_SIGN = Op("sign", np.sign, [_sign_rule], elementwise=True)
_STEP = Op("heaviside", np.heaviside, kind=Kind.FLAT, elementwise=True, switch=True)
WHERE = Op(
    "where",
    np.where,
    [None, lambda g, out, c, x, y: np.where(c, g, 0), lambda g, out, c, x, y: np.where(c, 0, g)],
    elementwise=True,
    replayable=True,
)
_REAL = Op("real", lambda x: np.real(x) + 0, [lambda g, out, x: g], elementwise=True)
_IMAG = Op("imag", lambda x: np.imag(x) + 0, [lambda g, out, x: -1j * g], elementwise=True)
_CLIP = Op(
    "clip",
    np.clip,
    [
        lambda g, out, x, low, high: _unless((x < low) | (x > high) | (low > high), g, (x == low) | (x == high)),
        lambda g, out, x, low, high: _share(g, (out == low) & (low < high), x == low),
        lambda g, out, x, low, high: _share(g, out == high, x == high),
    ],
    elementwise=True,
    replayable=True,
    tie=lambda g, out, x, low, high: ((x == low) | (x == high)) & (g != 0),
)
_NONZERO = Op("where", np.nonzero, kind=Kind.FLAT)


@implements(np.sign, replayable=True)
def sign(x: Any) -> Any:
    return (_COMPLEX_SIGN if np.iscomplexobj(plain(x)) else _REAL_SIGN)(x)


@implements(np.heaviside)
def heaviside(x: Any, at_zero: Any) -> Any:
    return np.where(np.equal(plain(x), 0), at_zero, _STEP(x, plain(at_zero))) if is_live(at_zero) else _STEP(x, at_zero)


@implements(np.where, replayable=True)
def where(condition: Any, *branches: Any) -> Any:
    condition = asarray(condition)
    if not branches:
        return _NONZERO(condition)
    if len(branches) != 2 or any(isinstance(branch, str) or branch is None for branch in branches):
        raise Unsupported
    return WHERE(condition != 0 if is_live(condition) else condition, *branches)


def _part(func: Any, op: Op) -> None:
    @implements(func, replayable=True)
    def part(val: Any) -> Any:
        val = asarray(val)
        found = func(plain(val))
        if not is_array(found):
            if func is np.real and not np.iscomplexobj(plain(val)):
                return val
            return op.run(func, (val,)) if np.iscomplexobj(plain(val)) else found
        return subview(val, found) if func is np.real or np.iscomplexobj(plain(val)) else fresh(found)


_part(np.real, _REAL)
_part(np.imag, _IMAG)


@implements(method("conj"), method("conjugate"), replayable=True)
def conjugate(x: Any) -> Any:
    return np.conjugate(x) if np.iscomplexobj(plain(x)) else x


@implements(np.clip, method("clip"), replayable=True)
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: None = None, *, min: Any = None, max: Any = None) -> Any:
    a, low, high = asarray(a), a_min if min is None else min, a_max if max is None else max
    if low is None or high is None:
        return np.maximum(a, low) if low is not None else np.minimum(a, high) if high is not None else np.copy(a)
    return _CLIP(a, low, high) if out is None else np.positive(_CLIP(a, low, high), out=out)


@defines(np.angle, replayable=True)
def angle(z: Any, deg: bool = False) -> Any:
    radians = np.arctan2(np.imag(z), np.real(z))
    return radians / DEGREE if deg else radians


@implements(np.real_if_close)
def real_if_close(a: Any, tol: float = 100) -> Any:
    a = asarray(a)
    if np.iscomplexobj(np.real_if_close(plain(a), tol)):
        return a
    real = np.real(a)
    if np.iscomplexobj(plain(a)):
        # A special case if the dropped part could move. The real part sets the scale below which that is rounding.
        decide(real + np.imag(a) == real + np.imag(plain(a)))
    return real


@defines(np.sinc, replayable=True)
def sinc(x: Any) -> Any:
    y = np.pi * asarray(x)
    small = np.abs(y) < 0.1  # the quotient's derivatives cancel there, so use the series
    safe, z = np.where(small, 1, y), y * y
    return np.where(small, 1 - z / 6 * (1 - z / 20 * (1 - z / 42 * (1 - z / 72 * (1 - z / 110)))), np.sin(safe) / safe)


@implements(np.nan_to_num, always=True, replayable=True)
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x, (posinf, neginf) = asarray(x), constant((posinf, neginf))
    value = np.nan_to_num(plain(x), True, *plain((nan, posinf, neginf)))
    if np.iscomplexobj(value) and is_active(x):
        parts = [nan_to_num(part(x), True, nan, posinf, neginf) for part in (np.real, np.imag)]
        value = tie(parts[0] + 1j * parts[1], value)
    elif is_active(x) or is_active(nan):
        high, low = np.nan_to_num(np.array([np.inf, -np.inf], np.result_type(value, 1.0)), True, 0, posinf, neginf)
        value = tie(np.where(np.isfinite(x), x, np.where(np.isnan(x), nan, np.where(x > 0, high, low))), value)
    if copy or np.isscalar(x):
        return value if is_traced(value) else fresh(value)
    x[...] = value
    return x


@defines(np.modf, replayable=True)
def modf(x: Any) -> Any:
    return x - np.trunc(x), np.trunc(x)


@defines(np.frexp)
def frexp(x: Any) -> Any:
    return np.ldexp(x, -np.frexp(plain(x))[1]), None


@implements(np.divmod, replayable=True)
def divmod_(x: Any, y: Any) -> Any:
    return np.floor_divide(x, y), np.remainder(x, y)
