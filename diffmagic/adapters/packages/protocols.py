"""NumPy's protocols for wrapped arrays, carried out here so that the package's side of each is followed."""

import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from diffmagic import compat
from diffmagic.adapters.packages import subclasses
from diffmagic.capture.packages.runs import this_run
from diffmagic.capture.packages.search import enters
from diffmagic.core.nests import nested_items, nested_map, plain, rebuild
from diffmagic.core.op import asarray
from diffmagic.core.packages import is_array_subclass, is_followed
from diffmagic.core.relocation import require_host
from diffmagic.core.tape import open_tape
from diffmagic.core.values import is_traced
from diffmagic.dispatch.effects import silenced, untraced
from diffmagic.dispatch.numeric import is_candidate
from diffmagic.dispatch.protocols import OPERATORS
from diffmagic.dispatch.registry import home, identify, resolve
from diffmagic.dispatch.routing import callback, dispatch
from diffmagic.dispatch.traits import library

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_PROTOCOLS = ("__array__", "__array_function__", "__array_ufunc__", "__float__")
_NUMERICAL = ("numpy.fft", "numpy.linalg")
_ON_NUMBERS = ("math", "cmath", "builtins")


def intercept(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    receiver, tape = identify(func)[1], open_tape()
    objects = [item for item in nested_items((receiver, args, kwargs)) if is_followed(type(item))]
    for item in objects:
        tape.workspace.capture.prepare(type(item))
    if any(func is each for each in OPERATORS) and len(args) == 2 and any(map(is_traced, args)):
        return _operate(func, *args)
    if not enters(tape, (receiver, args, kwargs), this_run().large, False) and not subclasses.writes(func, kwargs):
        return NotImplemented
    for kind in filter(is_array_subclass, map(type, objects)):
        require_host(tape, kind)
    if is_array_subclass(type(receiver)) and func.__name__ == "__array_function__":  # its override calls ndarray's
        result = _function(args[0], tuple(args[2]), dict(args[3]))
        return dispatch(args[0], args[2], args[3]) if result is NotImplemented else result
    if is_array_subclass(type(receiver)) and func.__name__ == "__array_ufunc__":
        if _overriding([each for each in args[2:] if is_followed(type(each))], "__array_ufunc__"):
            return NotImplemented
        return dispatch(args[0] if args[1] == "__call__" else getattr(args[0], args[1]), args[2:], kwargs)
    if is_array_subclass(type(receiver)):
        return subclasses.inherited(func, receiver, args, kwargs)
    objects = [item for item in objects if any(hasattr(type(item), name) for name in _PROTOCOLS)]
    if not objects or (library(func) not in ("numpy", "scipy", "math", "cmath") and func not in (float, complex)):
        return NotImplemented
    if library(func) in _ON_NUMBERS:
        return _on_converted(func, args, kwargs, lambda item: _number(item, func is complex or home(func) == "cmath"))
    ufunc = receiver if isinstance(receiver, np.ufunc) else func
    if isinstance(ufunc, np.ufunc):
        return _ufunc(ufunc, "__call__" if ufunc is func else func.__name__, args, kwargs, objects)
    if type(func) is type(np.sum) and compat.DISPATCH.holds:
        kinds = tuple({type(item): None for item in objects if hasattr(type(item), "__array_function__")})
        for item in _overriding(objects, "__array_function__"):
            result = callback(item.__array_function__)(func, kinds, args, kwargs)
            if result is not NotImplemented:
                return result
        return _function(func, args, kwargs)
    if type(func) is FunctionType and library(func) == "numpy" and resolve(func) is None:
        return tape.workspace.capture.follow(func)(*args, **kwargs)
    return _on_arrays(func, args, kwargs)


def _function(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One of NumPy's functions that no argument overrides. Where that minds an argument's class, it is followed."""
    own = compat.undispatched(func)
    if type(own) is FunctionType:
        module, names = own.__globals__["__name__"], own.__code__.co_names
        if module.endswith("fromnumeric"):  # those call their first argument's method of the same name
            minds = any(is_followed(type(first)) for first in args[:1])
        else:
            keeps = ("asanyarray" in names or "asarray" not in names) and not module.startswith(_NUMERICAL)
            minds = keeps and any(is_array_subclass(type(item)) for item in nested_items((args, kwargs)))
        if minds:
            return open_tape().workspace.capture.follow(own)(*args, **kwargs)
    return _on_arrays(func, args, kwargs, own)


def _overriding(objects: list[Any], protocol: str) -> list[Any]:
    """One object of each class that has its own method for a protocol, subclasses first."""
    default = getattr(np.ndarray, protocol)
    found = {
        type(item): item for item in reversed(objects) if getattr(type(item), protocol, default) not in (default, None)
    }
    order = list(reversed(found.values()))
    return sorted(order, key=lambda item: -sum(isinstance(item, type(other)) for other in order))


def _operate(func: Any, left: Any, right: Any) -> Any:
    """An operator between a tracer and a package's object, as Python and NumPy would settle it."""
    name, kind, raw = func.__name__.strip("_"), type(right), plain(left)
    reflected = f"__{_MIRRORED[name]}__" if name in _MIRRORED else f"__r{name}__"
    if is_traced(left) and getattr(kind, reflected, None) is not getattr(np.ndarray, reflected, None):
        declines = getattr(kind, "__array_ufunc__", False) is None
        outranks = not hasattr(kind, "__array_ufunc__") and (
            getattr(right, "__array_priority__", -1) > 0 or not np.ndim(raw)
        )
        if hasattr(kind, reflected) and (
            not hasattr(raw, "dtype") or isinstance(right, np.ndarray) or declines or outranks
        ):
            result = callback(getattr(right, reflected))(left)
            if result is not NotImplemented:
                return result
    other = right if is_traced(left) else left
    if hasattr(type(other), "__array__") or getattr(type(other), "__array_ufunc__", None):
        return dispatch(OPERATORS[func], (left, right), {})
    return NotImplemented


def _ufunc(ufunc: np.ufunc, how: str, args: tuple[Any, ...], kwargs: dict[str, Any], objects: list[Any]) -> Any:
    if how == "__call__" and len(args) > ufunc.nin:
        args, kwargs = args[: ufunc.nin], kwargs | {"out": args[ufunc.nin :]}
    kwargs = dict(kwargs)
    outs = out if type(out := kwargs.pop("out", None)) is tuple else (out,)
    kwargs |= {"out": outs} if any(each is not None for each in outs) else {}
    direct = [item for item in (*args, *outs) if any(item is each for each in objects)]
    for item in _overriding(direct, "__array_ufunc__"):
        result = callback(item.__array_ufunc__)(ufunc, how, *args, **kwargs)
        if result is not NotImplemented:
            return result
    return _on_arrays(ufunc if how == "__call__" else getattr(ufunc, how), args, kwargs)


def _on_arrays(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], own: Any = None) -> Any:
    """A call that reads each object as an array. `own` makes the call without asking the arguments first."""
    if any(is_array_subclass(type(item)) for item in nested_items((args, kwargs))):
        return subclasses.on_entries(func, own or func, args, kwargs)
    result = _on_converted(func, args, kwargs, lambda item: asarray(item) if hasattr(type(item), "__array__") else item)
    wrappers = [
        item for item in nested_items(args) if is_followed(type(item)) and hasattr(type(item), "__array_wrap__")
    ]
    if result is NotImplemented or not (wrappers and is_candidate(func, args, kwargs)):
        return result
    with silenced():  # only the call itself can tell whether it gives its results an argument's class
        return _wrapped_like(result, untraced(own or func, *args, **kwargs), wrappers)


def _wrapped_like(result: Any, value: Any, wrappers: list[Any]) -> Any:
    if isinstance(value, tuple):
        return rebuild(result, [_wrapped_like(a, b, wrappers) for a, b in zip(result, value, strict=True)])
    wrapper = next((item for item in wrappers if type(item) is type(value) and np.ndim(item) == np.ndim(result)), None)
    return result if wrapper is None else callback(wrapper.__array_wrap__)(result)


def _on_converted(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], convert: Callable[[Any], Any]) -> Any:
    def converted(value: Any) -> Any:
        return nested_map(lambda item: convert(item) if is_followed(type(item)) else item, value)

    new = subclasses.arguments(func, args, kwargs, converted)
    same = all(map(operator.is_, (*new[0], *new[1].values()), (*args, *kwargs.values())))
    return NotImplemented if same else dispatch(func, *new)


def _number(item: Any, whole: bool) -> Any:
    """What `float` makes of an object, or with `whole`, what `complex` does."""
    name = "__complex__" if whole and hasattr(type(item), "__complex__") else "__float__"
    return callback(getattr(item, name))() if hasattr(type(item), name) else item
