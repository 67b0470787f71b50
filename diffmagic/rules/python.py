"""Python's own number functions: `float`, `complex`, `math`, `cmath` and `statistics`."""

import cmath
import importlib
import math
import statistics
from typing import Any

import numpy as np

from diffmagic.core.nests import plain
from diffmagic.core.op import Unsupported, asarray
from diffmagic.core.values import is_traced
from diffmagic.dispatch.escapes import leak
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import amend, defines, flat, implements, load_families, method, op_of
from diffmagic.dispatch.routing import traced
from diffmagic.rules.numpy import elementwise  # noqa: F401  (its ufuncs serve for math's functions)
from diffmagic.rules.numpy.creation import converted

_SAME_NAME = "sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan sinh cosh tanh fabs degrees radians fmod copysign"
_UFUNCS = {name: name for name in _SAME_NAME.split()} | {"pow": "power", "ldexp": "ldexp", "atan2": "arctan2"}
_UFUNCS |= {name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")}


def _scalar(x: Any) -> Any:
    return np.reshape(x, ())[()] if hasattr(plain(x), "__len__") else x


def _as_ufunc(func: Any, ufunc: Any, complex_only: bool) -> None:
    @implements(func, replayable=True)
    def call(*args: Any) -> Any:
        value = func(*plain(args))
        args = tuple(_scalar(arg) + 0j if complex_only else _scalar(arg) for arg in args)
        return op_of(ufunc).run(lambda *_: value, args)


for _name, _ufunc in _UFUNCS.items():
    for _module in (math, cmath):
        if hasattr(_module, _name):
            _as_ufunc(getattr(_module, _name), getattr(np, _ufunc), _module is cmath)
    amend(getattr(math, _name), on_doubles=getattr(np, _ufunc))
amend(math.log, on_doubles=np.log)


def _as_special(func: Any, name: str) -> None:
    @defines(func, replayable=True)
    def call(x: Any) -> Any:
        special = importlib.import_module("scipy.special")
        load_families()
        return traced(getattr(special, name))(_scalar(x))


for _func, _name in ((math.erf, "erf"), (math.erfc, "erfc"), (math.gamma, "gamma"), (math.lgamma, "gammaln")):
    _as_special(_func, _name)

flat(math.floor, math.ceil, math.trunc, math.isnan, math.isinf, math.isfinite, math.isclose, math.isqrt, math.gcd)
flat(math.factorial, math.comb, math.perm, math.lcm, cmath.isnan, cmath.isinf, cmath.isfinite, cmath.isclose)


@implements(float, replayable=True)
def float_(x: Any) -> Any:
    if not is_traced(x):
        raise Unsupported
    return x if type(x._value) is float else converted(x, float(x._value))


@implements(complex, replayable=True)
def complex_(real: Any = 0, imag: Any = 0) -> Any:
    return tie(_scalar(real) + 1j * _scalar(imag), complex(plain(real), plain(imag)))


@defines(math.log, replayable=True)
def log(x: Any, base: Any = None) -> Any:
    return np.log(_scalar(x)) if base is None else np.log(_scalar(x)) / np.log(_scalar(base))


@defines(cmath.log, replayable=True)
def complex_log(x: Any, base: Any = None) -> Any:
    return log(x + 0j, base if base is None else base + 0j)


def _of_iterables(func: Any, formula: Any, count: int = 1) -> None:
    """The iterables may be generators, whose items are only known once they have run."""

    @implements(func, always=True, replayable=True)
    def call(*args: Any, **kwargs: Any) -> Any:
        lists = [list(arg) for arg in args[:count]]
        value = func(*plain(lists), *plain(args[count:]), **plain(kwargs))
        if not any(is_traced(item) for items in (*lists, args[count:], kwargs.values()) for item in items):
            return value
        return tie(formula(*lists, *args[count:], **kwargs), value)


_of_iterables(math.fsum, sum)
_of_iterables(math.prod, math.prod)
_of_iterables(math.dist, lambda p, q: np.linalg.norm(asarray(p) - asarray(q)), 2)
_of_iterables(getattr(math, "sumprod", None), lambda p, q: asarray(p) @ asarray(q), 2)
_of_iterables(statistics.mean, lambda data: np.mean(asarray(data)))
_of_iterables(statistics.fmean, lambda data, weights=None: np.average(asarray(data), weights=weights))
_of_iterables(statistics.median, lambda data: np.median(asarray(data)))
_of_iterables(statistics.variance, lambda data, xbar=None: np.var(asarray(data), ddof=1, mean=xbar))
_of_iterables(statistics.pvariance, lambda data, mu=None: np.var(asarray(data), mean=mu))
_of_iterables(statistics.stdev, lambda data, xbar=None: np.std(asarray(data), ddof=1, mean=xbar))
_of_iterables(statistics.pstdev, lambda data, mu=None: np.std(asarray(data), mean=mu))


@defines(math.hypot, replayable=True)
def hypot(*coordinates: Any) -> Any:
    return np.linalg.norm(asarray(coordinates))


@defines(math.modf, replayable=True)
def modf(x: Any) -> Any:
    return np.modf(x)


@defines(math.frexp)
def frexp(x: Any) -> Any:
    return np.frexp(x)[0], None


@defines(math.remainder, replayable=True)
def remainder(x: Any, y: Any) -> Any:
    return x - y * np.rint(x / y)


@defines(cmath.phase, replayable=True)
def phase(z: Any) -> Any:
    return np.angle(z)


@defines(cmath.polar, replayable=True)
def polar(z: Any) -> Any:
    return abs(z), np.angle(z)


@defines(cmath.rect, replayable=True)
def rect(r: Any, phi: Any) -> Any:
    return r * np.exp(1j * phi)


def _exact_form(name: str) -> None:
    @implements(method(name), replayable=True)
    def call(x: Any) -> Any:
        return getattr(leak(x, name), name)()  # whole numbers or text, from which the value can be rebuilt


_exact_form("as_integer_ratio")
_exact_form("hex")
