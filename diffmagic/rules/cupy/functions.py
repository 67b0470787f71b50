"""CuPy's functions and ufuncs, each sent to the function of the same name in NumPy or SciPy."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import cupy
import cupyx.scipy.special
import numpy as np

from diffmagic.core.device import module_of
from diffmagic.core.nests import nested_items, plain
from diffmagic.core.op import Unsupported
from diffmagic.core.values import is_active
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.mirrors import rebound
from diffmagic.dispatch.registry import implements, method, resolve
from diffmagic.dispatch.routing import dispatch

# For each of CuPy's functions, what gives the host's. SciPy's special functions are only imported when one is used.
_ON_HOST: dict[Any, Callable[[], Any]] = {}


def _through(func: Any, on_host: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `on_host` in place of `func`. Given device arrays, NumPy hands the plain call back to CuPy."""
    if inspect.isfunction(func):
        args, kwargs = rebound(func, on_host, args, kwargs)
    if module_of(*nested_items((args, kwargs))) is not np:
        return dispatch(on_host, args, kwargs)
    value = func(*plain(args), **plain(kwargs))  # from numbers alone, CuPy still makes a device array
    return tie(dispatch(on_host, args, kwargs), value)


def _enter(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    items = list(nested_items((args, kwargs)))
    if not any(map(is_active, items)):  # it may still write to an array, or call back
        handler = None if isinstance(func, cupy.ufunc) else resolve(_ON_HOST[func]())
        if handler is None or not handler.always or module_of(*items) is np:
            raise Unsupported
    return _through(func, _ON_HOST[func](), args, kwargs)


def _link(func: Any, on_host: Callable[[], Any]) -> None:
    if func not in _ON_HOST:
        _ON_HOST[func] = on_host
        implements(func, always=True, replayable=True)(functools.partial(_enter, func))


def _special(name: str) -> Any:
    return getattr(importlib.import_module("scipy.special"), name)


def _link_modules() -> None:
    for ours, theirs in ((cupy, np), (cupy.linalg, np.linalg), (cupy.fft, np.fft)):
        for name, on_host in vars(theirs).items():
            func = vars(ours).get(name, on_host)
            # The others, such as `zeros` and `array`, would make their result on the host.
            if func is not on_host and isinstance(on_host, np.ufunc | type(np.sum)):
                _link(func, functools.partial(getattr, theirs, name))
    for name, func in vars(cupyx.scipy.special).items():
        if name[0] != "_" and name not in _GONE and (isinstance(func, cupy.ufunc) or inspect.isfunction(func)):
            _link(func, functools.partial(_special, name))
    if hasattr(cupy, "trapz"):
        _link(cupy.trapz, lambda: np.trapezoid)


_GONE = ("btdtr", "btdtri", "sph_harm", "sph_harm_y")  # not in every version of SciPy
_link_modules()


def _ufunc_method(name: str) -> None:
    @implements(getattr(cupy.ufunc, name), always=name == "at", replayable=True)
    def call(ufunc: Any, /, *args: Any, **kwargs: Any) -> Any:
        on_host = getattr(_ON_HOST[ufunc](), name, None) if ufunc in _ON_HOST else None
        if on_host is None:
            raise Unsupported
        if name == "reduceat" and len(args) > 1:  # NumPy won't hand a list to CuPy
            args = (args[0], dispatch(cupy.asarray, args[1:2], {}), *args[2:])
        return _through(getattr(ufunc, name), on_host, args, kwargs)


for _name in ("reduce", "accumulate", "reduceat", "outer", "at"):
    _ufunc_method(_name)


def _scatter(name: str, ufunc: Any) -> None:
    @implements(getattr(cupyx, name), method(name), always=True, replayable=True)
    def scatter(a: Any, slices: Any, value: Any) -> None:
        if module_of(a) is np:
            raise Unsupported
        dispatch(ufunc.at, (a, slices, value), {})


_scatter("scatter_add", np.add)
_scatter("scatter_max", np.maximum)
_scatter("scatter_min", np.minimum)


@implements(cupyx.rsqrt, replayable=True)
def rsqrt(x: Any) -> Any:
    return tie(x**-0.5, cupyx.rsqrt(plain(x)))


@implements(cupy.get_array_module, always=True, replayable=True)
def get_array_module(*args: Any) -> Any:
    return cupy.get_array_module(*plain(args))
