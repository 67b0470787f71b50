"""Random draws from `np.random`, `Generator` and `random`. The numbers drawn are always those of the plain run.

A continuous draw is a formula of its arguments and of standard noise, so it has a gradient. Any other draw
with a moving argument is recorded as a draw, which an estimator can take charge of.
"""

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from diffmagic.core.indexing import setitem
from diffmagic.core.nests import nested_map, plain
from diffmagic.core.op import asarray, constant, decide, fresh, is_live, snapshot
from diffmagic.core.randomness import get_state, set_state
from diffmagic.core.values import is_active, is_array, is_traced
from diffmagic.dispatch.effects import draw, noise, note_seeding, sampler
from diffmagic.dispatch.formulas import agree, tie
from diffmagic.dispatch.registry import implements

_NUMPY = (np.random.Generator, np.random.RandomState)
Formula = Callable[..., Any]  # of the noise and the draw's arguments

# name: the standard draw that uses the same random numbers, the arguments with their defaults, and the formula
CONTINUOUS: dict[str, tuple[str, dict[str, Any], Formula]] = {
    "normal": ("normal", {"loc": 0.0, "scale": 1.0}, lambda z, loc, scale: loc + scale * z),
    "laplace": ("laplace", {"loc": 0.0, "scale": 1.0}, lambda z, loc, scale: loc + scale * z),
    "logistic": ("logistic", {"loc": 0.0, "scale": 1.0}, lambda z, loc, scale: loc + scale * z),
    "gumbel": ("gumbel", {"loc": 0.0, "scale": 1.0}, lambda z, loc, scale: loc + scale * z),
    "lognormal": ("normal", {"mean": 0.0, "sigma": 1.0}, lambda z, mean, sigma: np.exp(mean + sigma * z)),
    "uniform": ("uniform", {"low": 0.0, "high": 1.0}, lambda u, low, high: low + (high - low) * u),
    "exponential": ("exponential", {"scale": 1.0}, lambda e, scale: scale * e),
    "rayleigh": ("rayleigh", {"scale": 1.0}, lambda r, scale: scale * r),
    "weibull": ("exponential", {"a": None}, lambda e, a: e ** (1 / a)),
    "pareto": ("exponential", {"a": None}, lambda e, a: np.expm1(e / a)),
    "power": ("exponential", {"a": None}, lambda e, a: (-np.expm1(-e)) ** (1 / a)),
}
_PYTHON: dict[str, tuple[str, tuple[float, ...], dict[str, Any], Formula]] = {
    "gauss": ("gauss", (0.0, 1.0), {"mu": 0.0, "sigma": 1.0}, lambda z, mu, sigma: mu + sigma * z),
    "normalvariate": ("normalvariate", (0.0, 1.0), {"mu": 0.0, "sigma": 1.0}, lambda z, mu, sigma: mu + sigma * z),
    "lognormvariate": ("normalvariate", (0.0, 1.0), {"mu": 0, "sigma": 1}, lambda z, mu, sigma: np.exp(mu + sigma * z)),
    "uniform": ("random", (), {"a": None, "b": None}, lambda u, a, b: a + (b - a) * u),
    "expovariate": ("expovariate", (1.0,), {"lambd": 1.0}, lambda e, lambd: e / lambd),
    "paretovariate": ("paretovariate", (1.0,), {"alpha": None}, lambda p, alpha: p ** (1 / alpha)),
    "weibullvariate": (
        "expovariate",
        (1.0,),
        {"alpha": None, "beta": None},
        lambda e, alpha, beta: alpha * e ** (1 / beta),
    ),
}
_NOT_DRAWS = ("seed", "get_state", "set_state", "getstate", "setstate", "spawn", "bit_generator")


def _along_path(rng: Any, name: str, call: Callable[[], Any], standard: Any, formula: Any, arguments: Any) -> Any:
    """Draw the real value, then the same random numbers again as standard noise. `standard(shape)` samples it."""
    before = get_state(rng)
    value = call()
    after = get_state(rng)
    set_state(rng, before)
    try:
        family, sample = standard(np.shape(value))
        path = formula(noise(family, sample, generator=rng))
    finally:
        set_state(rng, after)
    if sampler() is not None and sampler().forcing:
        return path
    return tie(path, value) if agree(plain(path), value) else draw(name, lambda: value, *arguments)


def _later(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
    """A call with the arguments as they are now. A replay makes it again."""
    return functools.partial(func, *snapshot(args), **snapshot(kwargs))


def _bind(defaults: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    given = dict(zip(defaults, args, strict=False))
    return {key: asarray(given.get(key, kwargs.get(key, default))) for key, default in defaults.items()}


def _numpy_draw(name: str, rng: Any, /, *args: Any, **kwargs: Any) -> Any:
    out = kwargs.pop("out", None)
    if out is not None:
        setitem(out, ..., _numpy_draw(name, rng, *args, **kwargs | {"size": out.shape}))
        return out

    call = _later(getattr(rng, name), args, kwargs)
    if name in CONTINUOUS:
        standard, defaults, formula = CONTINUOUS[name]
        arguments = _bind(defaults, args, kwargs)
        constant((args[len(defaults) :], kwargs.get("size")))
        if not any(map(is_active, arguments.values())) and all(
            np.ndim(plain(v)) == 0 and v == defaults[k] for k, v in arguments.items()
        ):
            return noise(name, call, generator=rng)

        def sampling(shape: Any) -> Any:
            return standard, functools.partial(getattr(rng, standard), size=shape or None)

        return _along_path(rng, name, call, sampling, lambda z: formula(z, **arguments), list(arguments.values()))
    if name == "gamma" and not is_live(args[:1] or kwargs.get("shape")):
        arguments = _bind({"shape": None, "scale": 1.0}, args, kwargs)
        shape, _ = constant((arguments["shape"], (args[2:], kwargs.get("size"))))

        def gamma(size: Any) -> Any:
            return name, functools.partial(rng.standard_gamma, shape, size or None)

        return _along_path(rng, name, call, gamma, lambda g: arguments["scale"] * g, list(arguments.values()))
    if name in DISCRETE or is_live((args, kwargs)):
        names = DISCRETE.get(name) or SHAPED.get(name)
        known = [] if names is None else [(dict(zip(names, args, strict=False)) | kwargs).get(key) for key in names]
        return draw(name, call, *known, generator=rng) if names else draw(f"{name} draw", call, args, kwargs)
    nested_map(decide, (args, kwargs))
    return noise(name, call, generator=rng)


# The arguments of the draws that an estimator may know.
DISCRETE = {
    "binomial": ("n", "p", "size"),
    "poisson": ("lam", "size"),
    "geometric": ("p", "size"),
    "multinomial": ("n", "pvals", "size"),
    "negative_binomial": ("n", "p", "size"),
    "integers": ("low", "high", "size", "dtype", "endpoint"),
    "randint": ("low", "high", "size"),
}
DISCRETE |= dict.fromkeys(["hypergeometric", "multivariate_hypergeometric", "zipf", "logseries", "random_integers"], ())
SHAPED = {"gamma": ("shape", "scale"), "standard_gamma": ("shape",), "beta": ("a", "b"), "dirichlet": ("alpha",)}


def _each_class(name: str) -> list[Any]:
    return [getattr(cls, name, None) for cls in _NUMPY]


for _cls in _NUMPY:
    for _name, _method in vars(_cls).items():
        if callable(_method) and _name[0] != "_" and _name not in (*_NOT_DRAWS, "bytes"):
            implements(_method, always=True, replayable=True)(functools.partial(_numpy_draw, _name))
for _name in ("sample", "ranf"):
    implements(getattr(np.random, _name), always=True, replayable=True)(
        functools.partial(_numpy_draw, "random_sample", np.random)
    )


@implements(*_each_class("multivariate_normal"), always=True, replayable=True)
def multivariate_normal(rng: Any, mean: Any, cov: Any, *args: Any, **kwargs: Any) -> Any:
    mean, cov, how = asarray(mean), asarray(cov), kwargs.get("method", "svd")

    def formula(z: Any) -> Any:
        if how == "cholesky":
            return mean + z @ np.linalg.cholesky(cov).T
        if how == "eigh":
            sizes, axes = np.linalg.eigh(cov)
            return mean + z @ (axes * np.sqrt(abs(sizes))).T
        axes, sizes, rows = np.linalg.svd(cov)
        return mean + (z * np.sqrt(sizes)) @ (axes.T if isinstance(rng, np.random.Generator) else rows)

    def call() -> Any:
        return rng.multivariate_normal(plain(mean), plain(cov), *constant(args), **constant(kwargs))

    def standard(shape: Any) -> Any:
        return "normal", functools.partial(rng.standard_normal, shape)

    return _along_path(rng, "multivariate_normal draw", call, standard, formula, [mean, cov])


@implements(*_each_class("choice"), always=True, replayable=True)
def choice(
    rng: Any, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0, **kwargs: Any
) -> Any:
    options = asarray(a) if np.ndim(plain(a)) else None
    count, size = decide(a) if options is None else np.shape(options)[axis], constant(size)
    p = p if p is None else asarray(p)
    index = draw(
        "choice", _later(rng.choice, (count, size, replace, p), kwargs), count, p, size, replace, generator=rng
    )
    if options is None:
        return index
    if is_array(plain(options)):
        return (options if is_traced(options) else fresh(options))[(slice(None),) * (axis % options.ndim) + (index,)]
    return options.take(decide(index), axis)


@implements(*_each_class("permutation"), always=True, replayable=True)
def permutation(rng: Any, x: Any, axis: int = 0) -> Any:
    count = decide(x) if np.ndim(plain(x)) == 0 else np.shape(plain(x))[axis]
    order = draw("permutation", lambda: rng.permutation(count), count)
    return order if np.ndim(plain(x)) == 0 else np.take(asarray(x), order, axis)


@implements(*_each_class("shuffle"), random.Random.shuffle, always=True, replayable=True)
def shuffle(rng: Any, x: Any, axis: int = 0) -> None:
    count = np.shape(x)[axis] if axis else len(x)

    def sample() -> Any:
        order = list(range(count))
        rng.shuffle(order)
        return np.array(order, np.intp)

    order = draw("permutation", sample, count)
    if is_array(plain(x)) if is_traced(x) or isinstance(x, np.ndarray) else False:
        setitem(x, ..., np.take(x, order, axis))
    else:
        items = [x[i].copy() if isinstance(x, np.ndarray) and x.ndim > 1 else x[i] for i in decide(order)]
        for i, item in enumerate(items):
            x[i] = item


@implements(np.random.Generator.permuted, always=True, replayable=True)
def permuted(rng: Any, x: Any, *, axis: Any = None, out: Any = None) -> Any:
    x = asarray(x)
    numbers = np.arange(x.size).reshape(x.shape)
    result = np.ravel(x)[draw("permuted draw", lambda: rng.permuted(numbers, axis=axis))]
    return result if out is None else np.positive(result, out=out)


def _python_draw(name: str, rng: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = _later(getattr(rng, name), args, kwargs)
    if name in ("randint", "randrange") and not kwargs:
        values = range(decide(args[0]), decide(args[1]) + 1) if name == "randint" else range(*map(decide, args))
        index = draw("choice", lambda: values.index(call()), len(values), None, None, True)
        return values.start + values.step * index
    if name not in _PYTHON or isinstance(rng, random.SystemRandom):
        if is_live((args, kwargs)) or name in _WHOLE:
            return draw(f"{name} draw", call, args, kwargs)
        nested_map(decide, (args, kwargs))
        return noise(name, call, generator=rng)
    standard, fixed, defaults, formula = _PYTHON[name]
    arguments = _bind(defaults, args, kwargs)

    def sampling(shape: Any) -> Any:
        return standard, functools.partial(getattr(rng, standard), *fixed)

    return _along_path(rng, name, call, sampling, lambda z: formula(z, **arguments), list(arguments.values()))


_WHOLE = ("getrandbits", "binomialvariate", "randint", "randrange")
for _name in (*_PYTHON, *_WHOLE, "betavariate", "gammavariate", "random", "triangular", "vonmisesvariate"):
    _method = getattr(random.Random, _name, None)
    implements(_method, always=True, replayable=True)(functools.partial(_python_draw, _name))


@implements(random.Random.choices, always=True, replayable=True)
def choices(rng: Any, population: Any, weights: Any = None, *, cum_weights: Any = None, k: int = 1) -> Any:
    count, k = len(population), decide(k)
    weights = weights if weights is None else list(weights)
    p = weights if weights is None else asarray(weights)
    if weights is None and cum_weights is not None:
        p = np.diff(asarray(list(cum_weights)), prepend=0)
    call = _later(rng.choices, (range(count), weights), {"cum_weights": cum_weights, "k": k})
    chosen = draw("choice", lambda: np.array(call(), np.intp), count, p, k, True)
    return [population[i] for i in decide(chosen).tolist()]


@implements(random.Random.choice, always=True, replayable=True)
def _python_choice(rng: Any, seq: Any) -> Any:
    return seq[draw("choice", functools.partial(rng.choice, range(len(seq))), len(seq), None, None, True)]


@implements(random.Random.sample, always=True, replayable=True)
def sample(rng: Any, population: Any, k: int, *, counts: Any = None) -> Any:
    call = _later(rng.sample, (range(len(population)), decide(k)), {"counts": constant(counts)})
    name = "choice" if counts is None else "sample draw"
    order = draw(name, lambda: np.array(call(), np.intp), len(population), None, decide(k), False)
    return [population[i] for i in decide(order).tolist()]


def seeding(func: Any, is_method: bool, is_global: bool = False) -> None:
    """An estimator has to know when the cell fixes its own random numbers. A generator made without a seed
    takes one from the sample's stream, so that the estimate can be repeated."""

    @implements(func, always=True, replayable=True)
    def seed(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = constant(args), constant(kwargs)
        given = [value for value in (*args[is_method:], *kwargs.values()) if value is not None]
        note_seeding(bool(given) and not is_method and not is_global)
        if sampler() is not None and not given:
            return func(*args[:is_method], int(np.random.randint(2**32, dtype=np.uint32)))
        if sampler() is not None and isinstance(given[0], int | np.integer):
            sampler().seeded()
        return func(*args, **kwargs)


_func: Any
for _func in (np.random.default_rng, np.random.RandomState, random.Random):
    seeding(_func, False)
seeding(np.random.seed, False, is_global=True)
for _func in (np.random.RandomState.seed, random.Random.seed):
    seeding(_func, True)
