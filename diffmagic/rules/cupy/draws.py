"""Random draws on the device.

The state of a `RandomState` can't be saved, so a draw can't be made twice. One with a moving argument is made as
CuPy makes it: standard noise from the same random numbers, and then the formula.
"""

import functools
import inspect
from typing import Any

import cupy
import numpy as np

from diffmagic.core.indexing import setitem
from diffmagic.core.nests import nested_map, plain
from diffmagic.core.op import constant, decide, is_live
from diffmagic.core.randomness import Tally
from diffmagic.dispatch.effects import any_active, draw, noise
from diffmagic.dispatch.registry import implements
from diffmagic.dispatch.routing import traced
from diffmagic.rules.numpy.draws import CONTINUOUS, DISCRETE, SHAPED, seeding

_FORMULAS = CONTINUOUS | {"gamma": ("standard_gamma", {"shape": None, "scale": 1.0}, lambda g, shape, scale: scale * g)}
_NOT_NEGATIVE = ("exponential", "rayleigh", "weibull", "power")  # CuPy checks their argument
_NOT_DRAWS = ("seed", "bytes", "default_rng", "get_random_state", "set_random_state", "reset_states")
_on_device = traced(cupy.asarray)


def _along_path(rng: Any, name: str, given: dict[str, Any]) -> Any:
    standard, defaults, formula = _FORMULAS[name]
    arguments = {key: given.get(key, default) for key, default in defaults.items()}
    if name in _NOT_NEGATIVE and any(np.any(np.less(plain(_on_device(x)), 0)) for x in arguments.values()):
        return getattr(rng, name)(**plain(given))
    arguments = {key: x if np.isscalar(x) else _on_device(x) for key, x in arguments.items()}
    options = {key: constant(value) for key, value in given.items() if key not in defaults}
    if options.get("size") is None:
        options["size"] = np.broadcast_shapes(*map(np.shape, plain(list(arguments.values()))))
    fixed = [constant(arguments["shape"])] if name == "gamma" else [1.0] if standard == "exponential" else []
    if name == "pareto":  # CuPy takes the logarithm of a uniform draw, as its exponential does
        standard, fixed = "standard_exponential", []
    sample = noise(standard, functools.partial(getattr(rng, standard), *fixed, **options))
    return formula(sample, **arguments).astype(sample.dtype, copy=False)


def _multivariate_normal(rng: Any, mean: Any, cov: Any, size: Any = None, dtype: Any = float, **_: Any) -> Any:
    mean, cov = _on_device(mean, dtype), _on_device(cov, dtype)
    shape = (*(() if size is None else np.atleast_1d(constant(size)).tolist()), len(mean))
    return mean + noise("normal", lambda: rng.standard_normal(shape, dtype=dtype)) @ np.linalg.cholesky(cov).T


def _choice(rng: Any, a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Any:
    whole, size = isinstance(a, int), constant(size)
    count = decide(a) if whole else len(a)

    def sample() -> Any:  # without replacement, CuPy draws otherwise from an array than from a count
        return rng.choice(count if whole else cupy.arange(count), size, replace, plain(p))

    index = draw("choice", sample, count, p, size, replace)
    return index if whole else _on_device(a)[index]


def _permutation(rng: Any, a: Any) -> Any:
    count = decide(a) if isinstance(a, int) else len(a)
    order = draw("permutation", lambda: rng.permutation(count), count)
    return order if isinstance(a, int) else _on_device(a)[order]


def _shuffle(rng: Any, a: Any) -> None:
    setitem(a, ..., _permutation(rng, a))


_OWN: dict[str, Any] = {"choice": _choice, "permutation": _permutation, "shuffle": _shuffle}


def _draw(name: str, rng: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`rng` is a generator, or the module `cupy.random`."""
    func = getattr(rng, name)
    Tally.on_device += 1
    if name in _OWN:
        return _OWN[name](rng, *args, **kwargs)
    if kwargs.get("out") is not None:
        out = kwargs.pop("out")
        setitem(out, ..., _draw(name, rng, *args, **kwargs | {"size": out.shape}))
        return out

    def call() -> Any:
        return func(*plain(args), **plain(kwargs))

    if name not in DISCRETE and not any_active((args, kwargs)):
        return noise(name if name not in _FORMULAS or _is_standard(name, args, kwargs) else f"{name} draw", call)
    given = dict(inspect.signature(func).bind(*args, **kwargs).arguments)
    own_kernel = name == "power" and isinstance(rng, cupy.random.Generator)
    if name in _FORMULAS and not own_kernel and not is_live(given.get("shape")):
        return _along_path(rng, name, given)
    if name == "multivariate_normal" and given.get("method", "cholesky") == "cholesky":
        return _multivariate_normal(rng, **given)
    if name in DISCRETE or is_live(given):
        names = DISCRETE.get(name) or SHAPED.get(name)
        return draw(name, call, *map(given.get, names)) if names else draw(f"{name} draw", call, given)
    nested_map(decide, given)
    return noise(f"{name} draw", call)


def _is_standard(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return not args and not set(kwargs) & set(_FORMULAS[name][1])


for _cls in (cupy.random.RandomState, cupy.random.Generator):
    for _name, _method in vars(_cls).items():
        if callable(_method) and _name[0] != "_" and _name not in _NOT_DRAWS:
            implements(_method, always=True)(functools.partial(_draw, _name))
for _name, _func in vars(cupy.random).items():
    if inspect.isfunction(_func) and _name[0] != "_" and _name not in _NOT_DRAWS:
        implements(_func, always=True)(functools.partial(_draw, _name, cupy.random))
seeding(cupy.random.default_rng, False)
seeding(cupy.random.RandomState, False)
seeding(cupy.random.RandomState.seed, True)
seeding(cupy.random.seed, False, is_global=True)
