"""Frozen distributions. Each method becomes the same method of the unfrozen one, with the parameters as keywords."""

import functools
import inspect
from typing import Any

import numpy as np
from scipy import stats

from diffmagic import compat
from diffmagic.core.adoption import Proxy, adopt
from diffmagic.core.nests import nested_items, nested_map, plain
from diffmagic.core.op import Unsupported, asarray
from diffmagic.core.positions import is_user_class
from diffmagic.core.values import is_traced
from diffmagic.dispatch.effects import any_active, require
from diffmagic.dispatch.formulas import agree, tie
from diffmagic.dispatch.registry import implements
from diffmagic.dispatch.routing import dispatch
from diffmagic.rules.numpy._arrays import bound, signature

_BUILTIN = {type(dist) for dist in vars(stats).values() if isinstance(dist, stats.rv_continuous | stats.rv_discrete)}
_METHODS = """
    pdf logpdf pmf logpmf cdf logcdf sf logsf ppf isf rvs
    mean median mode var std cov entropy interval moment stats support
""".split()  # noqa: SIM905
_OPTIONS = ("allow_singular", "maxpts", "abseps", "releps")  # only some methods take them


def is_builtin(dist: Any) -> bool:
    """Whether a distribution is one of SciPy's own, and so depends on nothing but the arguments of its methods."""
    return type(dist) in _BUILTIN


def is_known(dist: Any) -> bool:
    """Whether it is that, or else a subclass whose source the rules can follow."""
    return is_builtin(dist) or is_user_class(type(dist))


def parameter_names(dist: Any) -> list[str]:
    shapes = (dist.shapes or "").replace(",", " ").split()
    return [*shapes, "loc"] if isinstance(dist, stats.rv_discrete) else [*shapes, "loc", "scale"]


def _unfrozen(frozen: Any, dist: Any, parameters: dict[str, Any], method: str, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(list(bound(getattr(type(frozen), method), (frozen, *args), kwargs).arguments.items())[1:])
    taken = signature(getattr(type(dist), method)).parameters
    parameters = {name: value for name, value in parameters.items() if name in taken or name not in _OPTIONS}
    return dispatch(getattr(dist, method), (), given | parameters)


class Frozen(Proxy):
    """A frozen distribution with traced parameters."""

    def __init__(self, frozen: Any, dist: Any, parameters: dict[str, Any], **attributes: Any) -> None:
        vars(self).update(attributes, _original=frozen, _dist=dist, _parameters=parameters)

    def _parts(self) -> Any:
        return self._parameters

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._original, name)
        if name in ("dist", "dim", "random_state"):
            return found
        if inspect.ismethod(found):
            if name in _METHODS and self._dist is not None:
                return functools.partial(_unfrozen, self._original, self._dist, self._parameters, name)
            return lambda *args, **kwargs: dispatch(found.__func__, (self, *args), kwargs)
        if name in self._parameters and not hasattr(self._original, "args"):
            given = asarray(self._parameters[name])
            if agree(plain(given), found):
                return tie(given, np.copy(found)[()] if isinstance(found, np.ndarray) else found)
        return dispatch(getattr, (self, name), {})

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "random_state":
            raise AttributeError(f"diffmagic can't follow a change to .{name} of a frozen distribution: make a new one")
        self._original.random_state = plain(value)


def _keywords(dist: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(parameter_names(dist), args, strict=False)) | kwargs


@implements(stats.rv_continuous.__call__, stats.rv_continuous.freeze, always=True, replayable=True)
def freeze(dist: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Arrays that are still constant count too: a frozen distribution sees later writes to them."""
    if not is_known(dist) or not any(map(is_traced, nested_items((args, kwargs)))):
        raise Unsupported
    frozen = dist.freeze(*plain(args), **plain(kwargs))
    return Frozen(frozen, frozen.dist, _keywords(dist, args, kwargs), args=args, kwds=kwargs)


def _of_plain(method: str, frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A method of SciPy's own frozen distribution, whose arrays or whose subclass may hold parameters."""
    if type(frozen) is Frozen or not is_known(frozen.dist):
        raise Unsupported
    parameters = nested_map(adopt, _keywords(frozen.dist, frozen.args, frozen.kwds))
    moving = any_active((args, kwargs, parameters)) or not is_builtin(frozen.dist)
    if method != "rvs" and not moving:
        raise Unsupported
    return _unfrozen(frozen, frozen.dist, parameters, method, *args, **kwargs)


for _cls in (type(stats.norm()), type(stats.poisson(1))):
    for _method in _METHODS:
        implements(getattr(_cls, _method, None), always=True, replayable=True)(functools.partial(_of_plain, _method))


def _multivariate(name: str, names: str, copied: str = "") -> None:
    """`copied` is a parameter that freezing uses up, so that later writes to it change nothing."""
    dist = getattr(stats, name)

    @implements(type(dist).__call__)
    def freeze(dist: Any, /, *args: Any, **kwargs: Any) -> Any:
        require(compat.FROZEN)
        frozen = dist(*plain(args), **plain(kwargs))
        parameters = dict(list(signature(type(dist).__call__).bind(dist, *args, **kwargs).arguments.items())[1:])
        parameters.pop("seed", None)
        parameters |= parameters.pop("kwds", {})
        if not set(parameters) <= set(names.split()):
            raise Unsupported("a frozen distribution with these options has no rule")
        if isinstance(parameters.get(copied), np.ndarray | list):
            parameters[copied] = np.copy(asarray(parameters[copied]))
        return Frozen(frozen, compat.unfrozen(frozen), parameters)


_multivariate("multivariate_normal", "mean cov allow_singular maxpts abseps releps", "cov")
_multivariate("multivariate_t", "loc shape df", "shape")
_multivariate("dirichlet", "alpha")
_multivariate("multinomial", "n p", "p")
_multivariate("dirichlet_multinomial", "alpha n")
_multivariate("wishart", "df scale", "scale")
_multivariate("invwishart", "df scale", "scale")
