"""Subclasses of `ndarray`, such as quantities and masked arrays.

An instance stays what it is, and the tape knows its entries by their memory. The class's own Python is followed. This
module covers what it inherits: NumPy makes the call, and the same call on the bare entries gives the gradient.
"""

import functools
import operator
from collections.abc import Callable
from types import MethodDescriptorType
from typing import Any

import numpy as np

from diffmagic.capture.packages.following import is_near
from diffmagic.core import device
from diffmagic.core.adoption import adopt, bare
from diffmagic.core.nests import nested_items, nested_map, plain, rebuild
from diffmagic.core.op import asarray
from diffmagic.core.packages import is_array_subclass, is_followed
from diffmagic.core.values import is_active, is_array
from diffmagic.dispatch.effects import at_end, known_memory, silenced, unfollowed, untraced
from diffmagic.dispatch.formulas import agree, holding, tie
from diffmagic.dispatch.registry import identify, resolve, words
from diffmagic.dispatch.routing import dispatch
from diffmagic.dispatch.traits import is_pure, library

_BINARY = words("add and floordiv lshift matmul mod mul or pow rshift sub truediv xor")
_OPERATORS = {f"__{side}{name}__" for side in ("", "r", "i") for name in _BINARY}
_OPERATORS |= {f"__{name}__" for name in words("abs divmod eq ge gt invert le lt ne neg pos rdivmod")}
_CONVERSIONS = words("__bool__ __complex__ __float__ __int__")
_METHODS = {f"__{name}__" for name in words("contains copy deepcopy getitem iter setitem")} | _CONVERSIONS
_METHODS |= {name for name, each in vars(np.ndarray).items() if name[0] != "_" and type(each) is MethodDescriptorType}
_WRITING = words("__setitem__ fill partition put resize sort") | {f"__i{name}__" for name in _BINARY}
_VIEWING = words("__array_finalize__ __len__ __setattr__ __delattr__ __getattribute__ setflags")
_WRITERS = (np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask)


def prepare(kind: type) -> None:
    """For this run, have the methods that a class inherits dispatched, even if code without hooks calls them."""
    if not issubclass(kind, np.ndarray):
        return
    names = _METHODS | (_OPERATORS if kind.__array_ufunc__ is np.ndarray.__array_ufunc__ else set())
    for name in [name for name in names if getattr(kind, name) is getattr(np.ndarray, name)]:
        at_end(functools.partial(delattr, kind, name))
        setattr(kind, name, _inheriting(name))


@functools.cache
def _inheriting(name: str) -> Callable[..., Any]:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(np.ndarray, name).__get__(self)
        if not is_near((self, args, kwargs), passive=name in _WRITING):
            return method(*plain(args), **plain(kwargs))
        return getattr(entries(self), name)() if name in _CONVERSIONS else dispatch(method, args, kwargs)

    call.__name__ = name
    return call


def entries(value: Any) -> Any:
    """A nest, with the traced entries of each array that a package's object stands for."""
    return nested_map(lambda x: asarray(x) if is_followed(type(x)) and hasattr(type(x), "__array__") else x, value)


def arguments(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], convert: Callable[[Any], Any]
) -> tuple[Any, Any]:
    """Converted arguments. A solver's tuple is for the user's function, and stays as it is."""
    rule = resolve(identify(func)[0])
    solver = rule is not None and rule.always and any(callable(arg) for arg in (*args, *kwargs.values()))

    def each(value: Any) -> Any:
        return value if solver and (type(value) is tuple or callable(value)) else convert(value)

    return tuple(map(each, args)), {name: each(value) for name, value in kwargs.items()}


def writes(func: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call may write into an argument, which the tape has to see even if no parameter is near."""
    method = isinstance(identify(func)[1], np.ndarray)
    return kwargs.get("out") is not None or (func.__name__ in _WRITING if method else func in _WRITERS)


def inherited(method: Any, array: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A method of `ndarray`, on an instance of a subclass."""
    name = method.__name__
    args = args[:1] if name.endswith("pow__") and args[1:] == (None,) else args
    if name in _CONVERSIONS:
        return dispatch(float, (entries(array),), {}) if name == "__float__" else getattr(entries(array), name)()
    if name == "__iter__":
        return (array[i] for i in range(len(array)))
    if name in _VIEWING:
        return method(*args, **kwargs)
    if name == "__array_wrap__":
        return _with_gradient(entries(args[0]), untraced(method, *args, **kwargs))

    def on_bare(array: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = getattr(array, name)
        return dispatch(np.asarray, (array, *args), kwargs) if name == "__array__" else found(*args, **kwargs)

    if name in _WRITING:
        result = on_bare(entries(array), *entries(args), **entries(kwargs))
        return array if name.startswith("__i") else result
    if name in ("item", "tolist", "tobytes"):
        return on_bare(entries(array), *args, **kwargs)
    return _call(method, lambda: on_bare(entries(array), *entries(args), **entries(kwargs)), args, kwargs, array)


def on_entries(func: Any, own: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A function of NumPy or SciPy, with an instance among its arguments."""
    rule, (bare_args, bare_kwargs) = resolve(identify(func)[0]), arguments(func, args, kwargs, entries)
    if all(map(operator.is_, (*args, *kwargs.values()), (*bare_args, *bare_kwargs.values()))):
        return NotImplemented
    once = rule is not None and rule.always and not (library(func) == "numpy" and is_pure(func, kwargs))
    if once or func in (*_WRITERS, np.broadcast) or getattr(func, "__name__", "") == "at":
        return dispatch(func, bare_args, bare_kwargs)
    return _call(own, lambda: dispatch(func, bare_args, bare_kwargs), args, kwargs)


def _call(func: Any, formula: Callable[[], Any], args: Any, kwargs: dict[str, Any], holder: object = None) -> Any:
    if (out := kwargs.get("out")) is not None:
        formula()
        return out[0] if type(out) is tuple and len(out) == 1 else out
    value = untraced(func, *args, **kwargs)
    if _is_view(value):
        return _with_gradient(None, value)
    with silenced():
        if _agree(found := entries(formula()), value):
            return _with_gradient(found, value)
    return unfollowed(func, args, kwargs, "it treats this class unlike a plain array", holder)


def _is_view(value: Any) -> bool:
    return isinstance(value, np.ndarray) and known_memory(bare(value)) is not None


def _shown(formula: Any, value: Any) -> Any:
    """A masked array may hold anything under its mask."""
    if not isinstance(value, np.ma.MaskedArray) or np.shape(formula) != value.shape:
        return formula
    hidden = np.ma.getmaskarray(value) & (plain(formula) != bare(value))
    return np.where(hidden, bare(value), formula) if hidden.any() else formula


def _agree(formula: Any, value: Any) -> bool:
    if isinstance(value, tuple | list):
        return isinstance(formula, tuple | list) and len(formula) == len(value) and all(map(_agree, formula, value))
    if not is_active(formula):
        return not any(map(is_active, nested_items(formula)))
    return agree(plain(untraced(_shown, formula, value)), bare(value))


def _with_gradient(formula: Any, value: Any) -> Any:
    """NumPy's own result, whose entries have the gradient of `formula` unless the tape knows them already."""
    if isinstance(value, tuple | list) and isinstance(formula, tuple | list):
        parts = list(map(_with_gradient, formula, value))
        return parts if type(value) is list else rebuild(value, parts)
    if not is_array_subclass(type(value)):
        return adopt(value) if _is_view(value) or not is_active(formula) else tie(formula, value)
    if _is_view(value) or not (is_active(formula) and is_array(bare(value)) and device.writeable(value)):
        return holding(adopt(bare(value)), value)
    return holding(tie(_shown(formula, value), bare(value).copy()), value)
