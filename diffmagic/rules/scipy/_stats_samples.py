"""scipy.stats' statistics of samples, and the simplest of its tests."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special as sp
from scipy import stats

from diffmagic.core.nests import plain
from diffmagic.core.op import Unsupported, asarray, constant
from diffmagic.dispatch.effects import untraced
from diffmagic.dispatch.registry import defines, flat, implements
from diffmagic.rules.numpy._arrays import bound, signature
from diffmagic.rules.numpy.reductions import axes_of
from diffmagic.rules.scipy._formulas import checked
from diffmagic.rules.scipy._special_pieces import Formula


class Sample:
    """Values to be averaged along an axis, which is kept. Those that `nan_policy` omits are replaced by ones."""

    def __init__(self, values: Any, axis: Any, nan_policy: str = "propagate") -> None:
        self.values, self.axis = np.atleast_1d(asarray(values)), constant(axis)
        self.kept: Any = None
        self.n: Any = np.prod([self.values.shape[i] for i in axes_of(self.axis, self.values.ndim)], dtype=float)
        if nan_policy == "omit":
            self.kept = ~np.isnan(self.values)
            self.values, self.n = np.where(self.kept, self.values, 1), np.sum(self.kept, self.axis, keepdims=True)

    def average(self, terms: Any, weights: Any = None) -> Any:
        if weights is not None:
            weights = np.broadcast_to(asarray(weights), self.values.shape)
            return self.average(terms * weights) / self.average(weights)
        return np.sum(terms if self.kept is None else np.where(self.kept, terms, 0), self.axis, keepdims=True) / self.n

    def mean(self) -> Any:
        return self.average(self.values)

    def moment(self, order: Any, center: Any = None) -> Any:
        return self.average((self.values - (self.mean() if center is None else center)) ** order)

    def var(self, ddof: Any) -> Any:
        return self.moment(2) * self.n / (self.n - ddof)


def _reduces(func: Any, samples: int = 1) -> Callable[[Formula], Formula]:
    """The formula takes a `Sample` for each of the first arguments, and the function's own options by name.

    It gives the result, or a result object's items and a dictionary of its other attributes.
    """

    def register(formula: Formula) -> Formula:
        @implements(func)
        def call(*args: Any, **kwargs: Any) -> Any:
            value = untraced(func, *args, **kwargs)
            public = {name: value for name, value in kwargs.items() if name[0] != "_"}  # SciPy's own calls add others
            options = bound(func, args, public).arguments
            axis, nan_policy = options.pop("axis", 0), options.pop("nan_policy", "propagate")
            keepdims = options.pop("keepdims", False)
            data = [options.pop(name) for name in list(options)[:samples]]
            for name in set(options) - set(signature(formula).parameters):
                if options.pop(name) is not signature(func).parameters[name].default:
                    raise Unsupported(f"its rule doesn't cover {name}=")

            def shaped(part: Any) -> Any:
                return part if keepdims else np.squeeze(part, constant(axis))

            with np.errstate(all="ignore"):
                found = formula(*(each if each is None else Sample(each, axis, nan_policy) for each in data), **options)
            if not isinstance(value, tuple):
                return checked(shaped(found), value)
            result = checked([shaped(part) for part in found[0]], value)
            for name, part in found[1].items():
                vars(result)[name] = checked(shaped(part), getattr(value, name))
            return result

        return formula

    return register


flat(stats.rankdata)
_reduces(stats.gmean)(lambda a, dtype, weights: np.exp(a.average(np.log(a.values), weights)))
_reduces(stats.hmean)(lambda a, dtype, weights: 1 / a.average(1 / a.values, weights))
_reduces(stats.pmean)(lambda a, p, dtype, weights: a.average(a.values**p, weights) ** np.divide(1, p))
_reduces(stats.sem)(lambda a, ddof: np.sqrt(a.var(ddof) / a.n))
_reduces(stats.variation)(lambda a, ddof: np.sqrt(a.var(ddof)) / a.mean())


@_reduces(stats.moment)
def moment(a: Sample, order: Any, center: Any) -> Any:
    if np.ndim(plain(order)):
        raise Unsupported
    return a.moment(constant(order), center)


@_reduces(stats.skew)
def skew(a: Sample, bias: bool) -> Any:
    biased = a.moment(3) / a.moment(2) ** 1.5
    return biased if bias else biased * np.sqrt(a.n * (a.n - 1)) / (a.n - 2)


@_reduces(stats.kurtosis)
def kurtosis(a: Sample, fisher: bool, bias: bool) -> Any:
    excess, n = a.moment(4) / a.moment(2) ** 2 - 3, a.n
    if not bias:
        excess = ((n + 1) * excess + 6) * (n - 1) / ((n - 2) * (n - 3))
    return excess if fisher else excess + 3


@_reduces(stats.circmean)
def circmean(a: Sample, high: Any, low: Any) -> Any:
    unit = (high - low) / (2 * np.pi)
    angles = (a.values - low) / unit
    return np.arctan2(a.average(np.sin(angles)), a.average(np.cos(angles))) % (2 * np.pi) * unit + low


@_reduces(stats.entropy, 2)
def entropy(pk: Sample, qk: Sample | None, base: Any) -> Any:
    # Normalising afterwards keeps the infinite slope at an empty bin from spreading to the others.
    if qk is None:
        total = pk.average(sp.entr(pk.values)) / pk.mean() + np.log(pk.mean() * pk.n)
    else:
        total = pk.average(sp.rel_entr(pk.values, qk.values)) / pk.mean() + np.log(qk.mean() / pk.mean())
    return total if base is None else total / np.log(base)


@defines(stats.zmap)
def zmap(scores: Any, compare: Any, axis: Any = 0, ddof: Any = 0, nan_policy: str = "propagate") -> Any:
    sample = Sample(compare, axis, nan_policy)
    return (asarray(scores) - sample.mean()) / np.sqrt(sample.var(ddof))


defines(stats.zscore)(lambda a, *args, **kwargs: zmap(a, a, *args, **kwargs))


@defines(stats.boxcox)
def boxcox(x: Any, lmbda: Any = None) -> Any:
    if lmbda is None:
        raise Unsupported
    return sp.boxcox(asarray(x), lmbda)


@defines(stats.trim_mean)
def trim_mean(a: Any, proportiontocut: Any, axis: Any = 0) -> Any:
    ordered = np.moveaxis(np.sort(asarray(a), axis), axis or 0, 0)
    cut = int(proportiontocut * len(ordered))
    return np.mean(ordered[cut : len(ordered) - cut], 0)


def _in_units(spread: Any, scale: Any, normal: float) -> Any:
    return spread / (normal if isinstance(scale, str) else scale)


@defines(stats.iqr)
def iqr(x: Any, axis: Any = None, rng: Any = (25, 75), scale: Any = 1.0) -> Any:
    low, high = (np.percentile(asarray(x), end, axis) for end in sorted(rng))
    return _in_units(high - low, scale, 2 * sp.ndtri(0.75))


@defines(stats.median_abs_deviation)
def median_abs_deviation(x: Any, axis: Any = 0, *, scale: Any = 1.0) -> Any:
    offsets = asarray(x) - np.median(asarray(x), axis, keepdims=True)
    return _in_units(np.median(np.where(offsets < 0, -offsets, offsets), axis), scale, sp.ndtri(0.75))


def _p_value(t: Any, df: Any, alternative: str) -> Any:
    if alternative == "two-sided":
        return 2 * sp.stdtr(df, -np.abs(t))
    return sp.stdtr(df, t if alternative == "less" else -t)


@_reduces(stats.linregress, 2)
def linregress(x: Sample, y: Sample | None, alternative: str) -> Any:
    if y is None:
        raise Unsupported
    covariance = x.average((x.values - x.mean()) * (y.values - y.mean()))
    r, slope = covariance / np.sqrt(x.moment(2) * y.moment(2)), covariance / x.moment(2)
    p = _p_value(r * np.sqrt((x.n - 2) / np.abs(1 - r**2)), x.n - 2, alternative)
    intercept = y.mean() - slope * x.mean()
    error = np.sqrt(x.average((y.values - intercept - slope * x.values) ** 2) / x.moment(2) / (x.n - 2))
    return (slope, intercept, r, p, error), {"intercept_stderr": error * np.sqrt(x.moment(2, 0))}


@_reduces(stats.chisquare, 2)
def chisquare(f_obs: Sample, f_exp: Sample | None, ddof: Any, sum_check: bool = True) -> Any:
    expected = f_obs.mean() if f_exp is None else f_exp.values
    statistic = f_obs.n * f_obs.average((f_obs.values - expected) ** 2 / expected)
    return (statistic, sp.chdtrc(f_obs.n - 1 - ddof, statistic)), {}


@defines(stats.describe)
def describe(a: Any, axis: Any = 0, ddof: Any = 1, bias: bool = True) -> Any:
    sample = Sample(a, axis)
    moments = sample.mean(), sample.var(ddof), skew(sample, bias), kurtosis(sample, True, bias)
    extremes = np.min(sample.values, axis), np.max(sample.values, axis)
    return None, extremes, *(np.squeeze(each, axis) for each in moments)
