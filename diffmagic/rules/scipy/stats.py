"""scipy.stats' distributions of one variable: `loc`, `scale` and the support around a standard form, and draws."""

import contextlib
import functools
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
from scipy import stats

from diffmagic.core.nests import plain
from diffmagic.core.op import Op, Unsupported, asarray, constant, decide, is_live
from diffmagic.core.positions import USER_FILES
from diffmagic.core.values import is_active
from diffmagic.dispatch.effects import draw, noise, silenced, untraced
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.numeric import numeric_op
from diffmagic.dispatch.registry import defines, expands, flat, implements
from diffmagic.dispatch.routing import callback, dispatch, traced
from diffmagic.rules.scipy import _stats_likelihoods as likelihoods
from diffmagic.rules.scipy import _stats_multivariate, _stats_samples  # noqa: F401  (they register their rules)
from diffmagic.rules.scipy._following import follows_scipy
from diffmagic.rules.scipy._formulas import checked
from diffmagic.rules.scipy._special_pieces import Formula, only
from diffmagic.rules.scipy._stats_frozen import is_builtin, is_known, parameter_names
from diffmagic.rules.scipy._stats_tables import FORMULAS, LOG_DENSITIES, MOMENTS, WARPS

follows_scipy("stats._stats_py", "stats._morestats", "stats._entropy", "stats._axis_nan_policy", "_lib._util")
follows_scipy("stats._correlation", "stats._mannwhitneyu", "stats._quantile", "stats._stats_mstats_common")
follows_scipy("stats._mstats_basic")

_DENSITIES = ("pdf", "logpdf", "pmf", "logpmf")
_TAILS = ("cdf", "sf", "logcdf", "logsf")
_LOGS = ("logpdf", "logpmf", "logcdf", "logsf")
_QUANTILES = ("ppf", "isf")


def _real(value: Any) -> Any:
    """`value` in NumPy's floats, which neither wrap around nor raise at a division by zero."""
    if type(value) is float:
        return np.float64(value)
    value = asarray(value)
    dtype = getattr(plain(value), "dtype", None)
    return value if dtype is not None and dtype.kind == "f" else np.add(value, 0.0)


def _bind(dist: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, list[Any]]:
    """The location, the scale and the shapes."""
    if not is_known(dist):
        raise Unsupported("the distribution isn't one of SciPy's own")
    names = parameter_names(dist)
    given = {"loc": 0.0, "scale": 1.0, **dict(zip(names, args, strict=False)), **kwargs}
    shapes = [_real(given.get(name, np.nan)) for name in names if name not in ("loc", "scale")]
    return _real(given["loc"]), _real(given["scale"]), shapes


def _integral_rule(g: Any, out: Any, args: Any, wanted: Any, *, dist: Any, method: str) -> Any:
    """The slope of a distribution function is the density, and that of its inverse is the reciprocal."""
    log_density = traced(dist.logpdf)(out if method in _QUANTILES else args[0], *args[1:])
    slope = np.exp(-log_density if method in _QUANTILES else log_density - out if method in _LOGS else log_density)
    return [-g * slope if method in ("sf", "logsf", "isf") else g * slope]


@functools.lru_cache(256)
def _integral(dist: Any, method: str) -> Op:
    rule = partial(_integral_rule, dist=dist, method=method)
    return Op(f"{dist.name}.{method}", getattr(dist, method), joint=rule, elementwise=True, replayable=True)


def _standard(dist: Any, method: str, z: Any, *shapes: Any) -> Any:
    """A method of the standard form. What the tables lack gets finite differences, at one cost for all entries."""
    if not is_builtin(dist):
        return _overridden(dist, method, z, *shapes)
    name, exponential = dist.name, method.removeprefix("log")
    if (name, method) in FORMULAS:
        return FORMULAS[name, method](z, *shapes)
    if method in _DENSITIES and name in LOG_DENSITIES:
        log_density = LOG_DENSITIES[name](z, *shapes)
        return np.exp(log_density) if method == exponential else log_density
    if isinstance(dist, stats.rv_discrete):
        if (name, exponential) in FORMULAS:
            return np.log(FORMULAS[name, exponential](z, *shapes))
    elif name in WARPS:
        base, there, back = getattr(stats, WARPS[name][0]), *WARPS[name][1:]
        if method in _QUANTILES:
            return back(_standard(base, method, z), *shapes)
        return _standard(base, method, there(z, *shapes))
    elif method not in _DENSITIES and not is_live(shapes):
        return _integral(dist, method)(z, *shapes)
    return _by_differences(dist, method)(z, *shapes)


def _overridden(dist: Any, method: str, z: Any, *shapes: Any) -> Any:
    """A method of the standard form in the user's subclass, or what SciPy derives from another by a formula."""
    function = getattr(type(dist), f"_{method}")
    if USER_FILES[function.__code__.co_filename]:
        arrays = np.broadcast_arrays(z, *shapes)
        flat = [np.ravel(array).copy() for array in arrays]
        found = np.broadcast_to(asarray(callback(function)(dist, *flat)), flat[0].shape)
        return np.reshape(found, arrays[0].shape)[()]
    if any(function is getattr(base, f"_{method}", None) for base in (stats.rv_continuous, stats.rv_discrete)):
        if method in _LOGS:
            return np.log(_overridden(dist, method.removeprefix("log"), z, *shapes))
        if method == "sf":
            return 1 - _overridden(dist, "cdf", z, *shapes)
        if method == "isf":
            return _overridden(dist, "ppf", 1 - z, *shapes)
    raise Unsupported(f"SciPy works it out numerically for this subclass; give the class a _{method} method")


def _untraced(method: Any, *args: Any) -> Any:
    """A subclass's methods may read a parameter even if their arguments are plain."""
    return plain(untraced(method, *args))


@functools.lru_cache(256)
def _by_differences(dist: Any, method: str) -> Op:
    return numeric_op(f"{dist.name}.{method}", getattr(dist, method), True)


@functools.cache
def _filling(name: str) -> Op:
    """A sum with the distribution's name, which takes the blame for an infinity in the option `rest`."""
    return Op(name, lambda inside, rest: inside + rest, [lambda g, out, inside, rest: g], elementwise=True)


def _within(outside: Any, dist: Any, method: str, formula: Formula, args: Any, standard_args: Any) -> Any:
    """`formula(*args)`, but for the entries outside the support, whose values are constant."""
    rest = np.where(outside, _untraced(getattr(dist, method), *map(decide, standard_args)), 0)
    return _filling(f"{dist.name}.{method}")(only(~outside, formula, *args), rest=rest)


def _continuous(method: str, dist: Any, /, x: Any, *args: Any, **kwargs: Any) -> Any:
    def formula(x: Any, loc: Any, scale: Any, *shapes: Any) -> Any:
        return _standard(dist, method, (x - loc) / scale, *shapes)

    loc, scale, shapes = _bind(dist, args, kwargs)
    x = _real(x)
    z = (x - loc) / scale
    low, high = _untraced(dist.support, *shapes)  # NaN if the shapes are invalid
    outside = decide((z <= low) | (z >= high)) | np.isnan(low)
    if outside.any():
        # Where the density ends in a step, the inner slope is used.
        edge = outside & np.isfinite(_untraced(dist.logpdf, z, *shapes))
        if edge.any() and dist.name not in LOG_DENSITIES:
            raise Unsupported("a value lies at the end of the support")
        result = _within(outside & ~edge, dist, method, formula, (x, loc, scale, *shapes), (z, *shapes))
    else:
        result = _standard(dist, method, z, *shapes)
    return result / scale if method == "pdf" else result - np.log(scale) if method == "logpdf" else result


def _discrete(method: str, dist: Any, /, k: Any, *args: Any, **kwargs: Any) -> Any:
    loc, _, shapes = _bind(dist, args, kwargs)
    k = _real(k) - loc
    whole = np.floor(k)
    low, high = _untraced(dist.support, *shapes)
    beyond = (whole > high) | (whole < k) if method in _DENSITIES else whole >= high
    outside = decide((whole < low) | beyond) | np.isnan(low)
    if outside.any():
        return _within(outside, dist, method, partial(_standard, dist, method), (whole, *shapes), (k, *shapes))
    return _standard(dist, method, whole, *shapes)


def _quantile(method: str, dist: Any, /, q: Any, *args: Any, **kwargs: Any) -> Any:
    loc, scale, shapes = _bind(dist, args, kwargs)
    return loc + scale * _standard(dist, method, _real(q), *shapes)


def _interval(dist: Any, /, confidence: Any, *args: Any, **kwargs: Any) -> Any:
    return tuple(traced(dist.ppf)((1 + sign * _real(confidence)) / 2, *args, **kwargs) for sign in (-1, 1))


def _summary(method: str, dist: Any, /, *args: Any, **kwargs: Any) -> Any:
    if method == "median":
        return traced(dist.ppf)(0.5, *args, **kwargs)
    if method == "std":
        return np.sqrt(_summary("var", dist, *args, **kwargs))
    if not is_builtin(dist):
        raise Unsupported("the moments of a subclass have no rule; integrate its density with quad")
    loc, scale, shapes = _bind(dist, args, kwargs)
    if not is_live(shapes):
        standard = getattr(dist, method)(*constant(shapes))
    elif dist.name in MOMENTS and method != "entropy":
        standard = MOMENTS[dist.name][method == "var"](*shapes)
    else:
        standard = _by_differences(dist, method)(*shapes)
    if method == "mean":
        return loc + scale * standard
    return (standard * scale**2 if method == "var" else standard + np.log(scale)) + 0 * loc


def _stats(dist: Any, /, *args: Any, moments: str = "mv", **kwargs: Any) -> Any:
    if set(moments) - set("mv"):
        raise Unsupported
    found = tuple(_summary(method, dist, *args, **kwargs) for method in ("mean", "var") if method[0] in moments)
    return found if len(found) > 1 else found[0]


def _twin(function: Any) -> Any:
    """Another function that does the same, and can have a rule of its own."""
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@functools.cache
def _usual(name: str, method: str, formula: Formula) -> Any:
    """A method of one of the usual families, as a function with a rule and an expansion."""
    dist = getattr(stats, name)
    function = _twin(getattr(dist, method))

    def operands(*args: Any, **kwargs: Any) -> list[Any]:
        x = args[0] if args else kwargs.pop("k" if isinstance(dist, stats.rv_discrete) else "x")
        loc, scale, shapes = _bind(dist, args[1:], kwargs)
        return [_real(x), loc, scale, *shapes]

    @implements(function)
    def rule(*args: Any, **kwargs: Any) -> Any:
        value = untraced(function, *args, **kwargs)
        if method in _DENSITIES:
            with contextlib.suppress(Unsupported):
                return likelihoods.in_one_step(name, method, value, *operands(*args, **kwargs))
        with silenced():
            return checked(formula(method, dist, *args, **kwargs), value)

    @expands(function)
    def expansion(*args: Any, **kwargs: Any) -> Any:
        given = operands(*args, **kwargs)
        if method in _DENSITIES:
            return likelihoods.without_branches(name, method, *given)
        return likelihoods.tail_without_branches(name, method, partial(_standard, dist, method), *given)

    return function


def _of_variate(family: Any, method: str, formula: Formula) -> None:
    general = _twin(getattr(family, method))
    defines(general)(partial(formula, method))

    @implements(getattr(family, method), always=True, replayable=True)  # a subclass's methods may read a parameter
    def route(dist: Any, /, *args: Any, **kwargs: Any) -> Any:
        usual = is_builtin(dist) and likelihoods.is_usual(dist)
        return dispatch(_usual(dist.name, method, formula) if usual else MethodType(general, dist), args, kwargs)


for _family, _formula, _density in ((stats.rv_continuous, _continuous, "pdf"), (stats.rv_discrete, _discrete, "pmf")):
    for _method in (_density, f"log{_density}", *_TAILS):
        _of_variate(_family, _method, _formula)
for _method in _QUANTILES:
    defines(getattr(stats.rv_continuous, _method))(partial(_quantile, _method))
    flat(getattr(stats.rv_discrete, _method))
for _family in (stats.rv_continuous, stats.rv_discrete):
    for _method in ("mean", "var", "std", "median", "entropy"):
        defines(getattr(_family, _method))(partial(_summary, _method))
    defines(_family.interval)(_interval)
    defines(_family.stats)(_stats)


def _unchecked(method: str, dist: Any, /, z: Any, *shapes: Any) -> Any:
    """The methods that a subclass would define. Packages call them to save the checks of the arguments."""
    if not is_builtin(dist):
        raise Unsupported
    return _standard(dist, method, _real(z), *map(_real, shapes))


for _class in {type(dist) for dist in vars(stats).values() if isinstance(dist, stats.rv_continuous)}:
    for _method in ("pdf", "logpdf", *_TAILS, *_QUANTILES):
        defines(vars(_class).get(f"_{_method}"))(partial(_unchecked, _method))

# The same draws under NumPy's names, by which an estimator knows them, and their arguments before the size.
_DRAWS: dict[str, tuple[str, Formula]] = {
    "bernoulli": ("binomial", lambda p: (1, p)),
    "binom": ("binomial", lambda n, p: (n, p)),
    "geom": ("geometric", lambda p: (p,)),
    "nbinom": ("negative_binomial", lambda n, p: (n, p)),
    "poisson": ("poisson", lambda mu: (mu,)),
}
_NOISES = {"norm": "normal", "expon": "exponential", "gumbel_r": "gumbel"}


def _is(value: Any, number: int) -> bool:
    return not is_active(value) and np.ndim(value) == 0 and bool(value == number)


@implements(stats.rv_discrete.rvs, always=True)
def discrete_draw(dist: Any, /, *args: Any, **kwargs: Any) -> Any:
    def sample() -> Any:
        return dist.rvs(*plain(args), **plain(kwargs))

    names = parameter_names(dist)
    given = dict(zip([*names, "size"], args, strict=False)) | kwargs
    if not is_builtin(dist) or dist.name not in _DRAWS or not _is(given.get("loc", 0), 0):
        return draw(f"{dist.name} draw", sample, dist, args, kwargs)
    name, arguments = _DRAWS[dist.name]
    return draw(name, sample, *arguments(*map(given.get, names[:-1])), given.get("size"))


@implements(stats.rv_continuous.rvs, always=True)
def continuous_draw(dist: Any, /, *args: Any, **kwargs: Any) -> Any:
    def sample() -> Any:
        return dist.rvs(*plain(args), **plain(kwargs))

    if not is_builtin(dist):
        raise Unsupported("a subclass's draws have no rule; apply its ppf to uniform draws")
    loc, scale, shapes = _bind(dist, args, kwargs)
    if is_live(shapes) and dist.name not in WARPS:
        if dist.name == "gamma" and _is(loc, 0):
            return draw("gamma", sample, *shapes, scale)
        if dist.name == "beta" and _is(loc, 0) and _is(scale, 1):
            return draw("beta", sample, *shapes)
        return draw(f"{dist.name} draw", sample, loc, scale, shapes)
    value = sample()
    base, there, back = WARPS[dist.name] if is_live(shapes) else (dist.name, None, None)
    fixed = [] if there else constant(shapes)
    again = partial(getattr(stats, base).rvs, *fixed, size=np.shape(value), random_state=_generator(dist, kwargs))
    if not there and _is(loc, 0) and _is(scale, 1):
        return noise(_NOISES.get(base, base), again, value)
    with np.errstate(all="ignore"):  # with no scale, SciPy draws nothing, and the slope in it is NaN
        z = (value - plain(loc)) / plain(scale)
        z = noise(_NOISES.get(base, base), again, there(z, *plain(shapes)) if there else z)
        return tie(loc + scale * (back(z, *shapes) if back else z), value)


def _generator(dist: Any, kwargs: dict[str, Any]) -> Any:
    given = constant(kwargs.get("random_state"))
    return dist.random_state if given is None else given
