"""The methods that likelihoods are usually made of: one step in a run, and steps that can be fused in a recording."""

import functools
from typing import Any, NamedTuple

import numpy as np
import scipy.special as sp
from scipy import stats

from diffmagic.core.nests import plain
from diffmagic.core.op import Op, Unsupported, decide, is_live
from diffmagic.dispatch.effects import any_active
from diffmagic.rules.numpy.elementwise import LOG2
from diffmagic.rules.scipy._special_pieces import Formula
from diffmagic.rules.scipy._stats_tables import LOG_DENSITIES
from diffmagic.rules.scipy.special import ratio


def _positive(*shapes: Any) -> Any:
    return functools.reduce(np.logical_and, [shape > 0 for shape in shapes], True)


def _is_chance(p: Any) -> Any:
    return (p >= 0) & (p <= 1)


def _is_whole(k: Any) -> Any:
    return np.floor(k) >= k


class Family(NamedTuple):
    """A standard form. Each formula takes the variate and the shapes, but for `valid`, which takes only the shapes."""

    # Of the log-density, by the variate and by each shape. A count has None. Without any, it isn't taken in one step.
    slopes: tuple[Formula | None, ...] = ()
    valid: Formula = _positive
    within: Formula | None = None  # whether the variate is in the support, if that isn't `a <= z <= b`


def _t_by_df(z: Any, df: Any) -> Any:
    u = z * z / df
    return (sp.psi((df + 1) / 2) - sp.psi(df / 2) - 1 / df - np.log1p(u) + (1 + 1 / df) * u / (1 + u)) / 2


FAMILIES = {
    "beta": Family(
        (
            lambda z, a, b: ratio(a - 1, z) - ratio(b - 1, 1 - z),
            lambda z, a, b: np.log(z) + (sp.psi(a + b) - sp.psi(a)),
            lambda z, a, b: np.log1p(-z) + (sp.psi(a + b) - sp.psi(b)),
        )
    ),
    "cauchy": Family((lambda z: -2 * z / (1 + z * z),)),
    "chi2": Family((lambda z, df: ratio(df / 2 - 1, z) - 0.5, lambda z, df: (np.log(z) - (LOG2 + sp.psi(df / 2))) / 2)),
    "expon": Family((lambda z: -1.0,)),
    "gamma": Family((lambda z, a: ratio(a - 1, z) - 1, lambda z, a: np.log(z) - sp.psi(a))),
    "gumbel_l": Family((lambda z: -np.expm1(z),)),
    "gumbel_r": Family((lambda z: np.expm1(-z),)),
    "halfcauchy": Family((lambda z: -2 * z / (1 + z * z),)),
    "halfnorm": Family((lambda z: -z,)),
    "invgamma": Family(
        (lambda z, a: (1 / z - (a + 1)) / z, lambda z, a: -sp.psi(a) - np.log(z)), within=lambda z, a: z > 0
    ),
    "laplace": Family(),  # its formula reports the corner
    "logistic": Family((lambda z: -np.tanh(z / 2),)),
    "lognorm": Family(
        (lambda z, s: (-1 - np.log(z) / (s * s)) / z, lambda z, s: ((np.log(z) / s) ** 2 - 1) / s),
        within=lambda z, s: z > 0,
    ),
    "norm": Family((lambda z: -z,)),
    "rayleigh": Family((lambda z: 1 / z - z,)),
    "t": Family((lambda z, df: -(1 + 1 / df) * z / (1 + z * z / df), _t_by_df)),
    "uniform": Family(),
    "weibull_min": Family((lambda z, c: ratio(c - 1 - c * z**c, z), lambda z, c: 1 / c + np.log(z) * (1 - z**c))),
    "bernoulli": Family((None, lambda k, p: ratio(k, p) - ratio(1 - k, 1 - p)), _is_chance),
    "binom": Family(
        (None, None, lambda k, n, p: ratio(k, p) - ratio(n - k, 1 - p)),
        lambda n, p: (n >= 0) & _is_whole(n) & _is_chance(p),
        lambda k, n, p: (k >= 0) & (k <= n),
    ),
    "geom": Family((None, lambda k, p: 1 / p - ratio(k - 1, 1 - p)), lambda p: (p > 0) & (p <= 1)),
    "nbinom": Family(
        (None, lambda k, n, p: sp.psi(n + k) - sp.psi(n) + np.log(p), lambda k, n, p: n / p - ratio(k, 1 - p)),
        lambda n, p: (n > 0) & (p > 0) & (p <= 1),
    ),
    "poisson": Family((None, lambda k, mu: ratio(k, mu) - 1), lambda mu: mu >= 0),
}


def is_usual(dist: Any) -> bool:
    """Whether a distribution has a family here, and wasn't made with settings of its own."""
    own: Any = getattr(stats, dist.name) if dist.name in FAMILIES else None
    return type(dist) is type(own) and (dist.a, dist.b) == (own.a, own.b) and bool(np.isnan(dist.badvalue))


def in_one_step(name: str, method: str, value: Any, x: Any, loc: Any, scale: Any, *shapes: Any) -> Any:
    """SciPy's `value`, traced. It must show that all shapes are valid, and all of `x` is in the support."""
    dist, least = getattr(stats, name), -np.inf if method.startswith("log") else 0
    if not (FAMILIES[name].slopes and value.size and least < value.min() and value.max() < np.inf):
        raise Unsupported
    result = _op(name, method).run(lambda *_: value, (x, loc, scale, *shapes))
    if np.isfinite(dist.a) and any_active((x, loc, scale) if np.isfinite(dist.b) else (x, loc)):
        z = (x - loc) / scale
        decide((z <= dist.a) | (z >= dist.b))  # the density may jump at these ends
    return result


@functools.cache
def _op(name: str, method: str) -> Op:
    dist, (by_z, *by_shapes) = getattr(stats, name), FAMILIES[name].slopes

    def forward(x: Any, loc: Any, scale: Any, *shapes: Any) -> Any:
        return getattr(dist, method)(x, *shapes, loc, *(() if by_z is None else (scale,)))

    def rule(slope: Formula | None) -> Formula | None:
        if slope is None:
            return None
        if method.startswith("log"):
            return lambda g, out, x, loc, scale, *shapes: g * slope((x - loc) / scale, scale, *shapes)
        return lambda g, out, x, loc, scale, *shapes: g * (out * slope((x - loc) / scale, scale, *shapes))

    slopes: list[Formula | None] = [None, None, None]
    if by_z is not None:
        slopes = [
            lambda z, scale, *shapes: by_z(z, *shapes) / scale,
            lambda z, scale, *shapes: by_z(z, *shapes) / -scale,
            lambda z, scale, *shapes: (1 + z * by_z(z, *shapes)) / -scale,
        ]
    slopes += [each and (lambda z, scale, *shapes, each=each: each(z, *shapes)) for each in by_shapes]
    return Op(f"{name}.{method}", forward, list(map(rule, slopes)), elementwise=True)


def _require_doubles(discrete: bool, z: Any, *others: Any) -> None:
    if any(np.result_type(plain(each)) != np.float64 for each in (z, *others)) or (discrete and is_live(z)):
        raise Unsupported


def without_branches(name: str, method: str, x: Any, loc: Any, scale: Any, *shapes: Any) -> Any:
    """The method at any values: outside the support it gives no density, and NaN for invalid arguments."""
    dist, family = getattr(stats, name), FAMILIES[name]
    discrete = isinstance(dist, stats.rv_discrete)
    z = x - loc if discrete else (x - loc) / scale
    _require_doubles(discrete, z, scale, *shapes)
    tests = [_is_whole(z)] if discrete else []
    if family.within is not None:
        tests.append(family.within(z, *shapes))
    else:
        tests += [
            test(z, end) for test, end in ((np.greater_equal, dist.a), (np.less_equal, dist.b)) if np.isfinite(end)
        ]
    if tests:  # a variate from inside keeps the others' NaNs out of the gradient
        inside = functools.reduce(np.logical_and, tests)
        found = LOG_DENSITIES[name](np.where(inside, z, dist.a if discrete else 0.5), *shapes)
        found = np.where(inside, found, np.where(np.isnan(z), np.nan, -np.inf))
    else:
        found = LOG_DENSITIES[name](z, *shapes)
    found = np.where(family.valid(*shapes) & (scale > 0), found if discrete else found - np.log(scale), np.nan)[()]
    return found if method.startswith("log") else np.exp(found)


def tail_without_branches(name: str, method: str, standard: Formula, x: Any, loc: Any, scale: Any, *shapes: Any) -> Any:
    """The same for `cdf` and its like, given their `standard` form inside the support."""
    dist = getattr(stats, name)
    discrete = isinstance(dist, stats.rv_discrete)
    z = x - loc if discrete else (x - loc) / scale
    _require_doubles(discrete, z, scale, *shapes)
    if discrete:
        before, after = z < dist.a, z >= (shapes[0] if name == "binom" else dist.b)
    else:
        before, after = z <= dist.a, z >= dist.b
        moving = {0.0: is_live((x, loc)), 1.0: is_live(z)}  # a scale doesn't move the end at zero
        if any(moving.get(end) and decide(np.any(z == end)) for end in (dist.a, dist.b)):
            raise Unsupported  # the slope at an end depends on the density there
    outside = before | after
    if discrete:
        found = standard(np.floor(np.where(outside, dist.a, z)), *shapes)
    else:  # an infinite variate would put 0 * inf in the scale's gradient
        found = standard(np.where(outside, 0.5, (np.where(outside, 0.0, x) - loc) / scale), *shapes)
    none, whole = (-np.inf, 0.0) if method.startswith("log") else (0.0, 1.0)
    ends = np.where(after, whole, none) if method.endswith("cdf") else np.where(after, none, whole)
    found = np.where(outside, ends, found)
    valid = FAMILIES[name].valid(*shapes) & (np.logical_not(np.isnan(z)) if discrete else scale > 0)
    if discrete and method == "logcdf":
        valid = valid | after  # there SciPy gives zero whatever the shapes are
    return np.where(valid, found, np.nan)[()]
