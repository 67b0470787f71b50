"""Making device arrays from traced values, and bringing them to the host. The gradient travels the other way."""

from typing import Any

import cupy
import numpy as np

from diffmagic.core.device import module_of
from diffmagic.core.indexing import setitem
from diffmagic.core.nests import nested_map, plain
from diffmagic.core.op import Unsupported, constant, fresh
from diffmagic.core.values import Array, is_traced, subview
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.protocols import imitate
from diffmagic.dispatch.registry import implements, method
from diffmagic.dispatch.routing import dispatch
from diffmagic.rules.numpy.creation import converted
from diffmagic.rules.numpy.moves import move

imitate(Array, [cupy.ndarray])


def _conversion(func: Any, name: str) -> None:
    @implements(func, replayable=True)
    def convert(*args: Any, **kwargs: Any) -> Any:
        source, rest = (args[0], args[1:]) if args else (kwargs.pop(name), ())
        return converted(source, func(plain(source), *constant(rest), **constant(kwargs)))


for _name in ("asarray", "asanyarray", "ascontiguousarray", "asfortranarray", "asarray_chkfinite", "require"):
    _conversion(getattr(cupy, _name), "a")
_conversion(cupy.array, "obj")


@implements(cupy.asnumpy, always=True, replayable=True)
def asnumpy(a: Any, stream: Any = None, order: str = "C", out: Any = None, *, blocking: bool = True) -> Any:
    result = converted(a, cupy.asnumpy(plain(a), stream, order))
    if out is None:
        return result
    setitem(out, ..., result)
    return out


@implements(method("get"), always=True, replayable=True)
def get(a: Any, *args: Any, **kwargs: Any) -> Any:
    return asnumpy(a, *args, **kwargs)


@implements(method("set"), always=True, replayable=True)
def set_(a: Any, arr: Any, stream: Any = None) -> None:
    uploaded = cupy.empty(a.shape, a.dtype)
    uploaded.set(plain(arr), stream)
    setitem(a, ..., tie(arr, uploaded))


@implements(cupy.full, replayable=True)
def full(shape: Any, fill_value: Any, *args: Any, **kwargs: Any) -> Any:
    result = fresh(cupy.full(constant(shape), plain(fill_value), *args, **kwargs))
    result[...] = fill_value  # as a write, so that truncation is refused
    return result


def _from_numbers(func: Any, on_host: Any) -> None:
    @implements(func, replayable=True)
    def make(*args: Any, **kwargs: Any) -> Any:
        numbers = nested_map(lambda x: x if module_of(x) is np else x.item(), (args, kwargs))
        return tie(dispatch(on_host, *numbers), func(*plain(args), **plain(kwargs)))


_from_numbers(cupy.arange, np.arange)
_from_numbers(cupy.fft.fftfreq, np.fft.fftfreq)
_from_numbers(cupy.fft.rfftfreq, np.fft.rfftfreq)


@implements(cupy.fromfunction, always=True, replayable=True)
def fromfunction(*args: Any, **kwargs: Any) -> Any:
    return dispatch(cupy.asarray, (dispatch(np.fromfunction, args, kwargs),), {})


def _window(func: Any) -> None:
    @implements(func, always=True, replayable=True)
    def window(x: Any, *args: Any, **kwargs: Any) -> Any:
        if type(x) is not Array or module_of(x) is np:
            raise Unsupported
        found = func(plain(x), *constant(args), **constant(kwargs))
        if any(stride % found.itemsize for stride in found.strides):
            raise Unsupported("its strides aren't whole entries")
        return subview(x, found)


for _name in ("as_strided", "sliding_window_view"):
    _window(getattr(cupy.lib.stride_tricks, _name, None))


@implements(type(cupy.r_).__getitem__, replayable=True)
def _joiner(joiner: Any, key: Any) -> Any:
    """`cupy.r_[...]` and `cupy.c_[...]`."""

    def concatenate(*parts: Any) -> Any:
        return joiner[parts]

    parts = key if type(key) is tuple else (key,)
    if not any(is_traced(part) and module_of(part) is not np for part in parts):
        return tie(
            dispatch(np.r_.__getitem__ if joiner is cupy.r_ else np.c_.__getitem__, (key,), {}), joiner[plain(key)]
        )
    return move(concatenate, parts, {}, ["*"])
