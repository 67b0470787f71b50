"""Making arrays from traced values, and converting between types."""

import math
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.adoption import bare, same_entries
from diffmagic.core.forms import Kind
from diffmagic.core.indexing import getitem
from diffmagic.core.machine import has_form
from diffmagic.core.nests import nested_items, plain
from diffmagic.core.op import Op, Unsupported, asarray, constant, decide, fresh, is_live
from diffmagic.core.packages import is_array_subclass
from diffmagic.core.values import Array, is_active, is_array, is_traced, subview
from diffmagic.dispatch.formulas import holding, tie
from diffmagic.dispatch.registry import defines, implements, method

_TRUNCATE = Op(
    "a cast to whole numbers",
    lambda x, dtype: device.module_of(x).asarray(x).astype(dtype),
    kind=Kind.FLAT,
    switch=True,
)
LENGTH = Op("arange", lambda steps: max(math.ceil(steps), 0), kind=Kind.FLAT, switch=True)


def converted(source: Any, result: Any) -> Any:
    """`result`, which a conversion made from the plain form of `source`, traced."""
    if is_array_subclass(type(result)):
        return holding(converted(source, bare(result)), result)
    if type(source) is Array and is_array(result) and device.owner(result) is device.owner(source._value):
        if not same_entries(source._memory.root, result):
            raise Unsupported("it reads the bytes as another type")
        return subview(source, result)
    if type(source) is Array and type(result) is np.ndarray and has_form(source._value, result.shape, result.dtype):
        return tie(source, result, exact=True)
    if is_array(result) or (np.isscalar(result) and not isinstance(result, str | bytes)):
        source, dtype = asarray(source), np.result_type(result)
        if np.shape(source) != np.shape(result):
            source = np.broadcast_to(source, np.shape(result)) if np.ndim(result) else np.reshape(source, ())
        if dtype.kind == "b" or (dtype.kind in "iu" and np.result_type(source).kind in "fc"):
            return _TRUNCATE.run(lambda *_, **__: result, (source,), {"dtype": dtype})
        return tie(source, result, exact=True)
    if type(result) is np.ndarray and result.dtype == object:
        return _objects(source, result)
    raise Unsupported


def _objects(source: Any, result: Any) -> Any:
    """An object array holds the traced values themselves."""
    source = tolist(source) if type(source) is Array else source
    for index in np.ndindex(result.shape):
        item = source
        for i in index:
            item = item[i]
        result[index] = item
    return result


def _conversion(func: Any, name: str) -> None:
    @implements(func, replayable=True)
    def convert(*args: Any, **kwargs: Any) -> Any:
        source, rest = (args[0], args[1:]) if args else (kwargs.pop(name), ())
        if type(source) is np.ndarray and source.dtype == object:
            kwargs = kwargs if rest or "dtype" in kwargs or func is np.float64 else kwargs | {"dtype": object}
            source = source.tolist()
        return converted(source, func(plain(source), *map(constant, rest), **(kwargs and constant(kwargs))))


_func: Any
for _func in (
    np.asarray,
    np.asanyarray,
    np.ascontiguousarray,
    np.asfortranarray,
    np.asarray_chkfinite,
    np.copy,
    np.require,
):
    _conversion(_func, "a")
_conversion(np.array, "object")
for _func in (getattr(np, "astype", None), method("astype"), method("copy"), method("view")):
    _conversion(_func, "x")
for _code in np.typecodes["AllFloat"] + np.typecodes["AllInteger"] + "?":
    _conversion(np.dtype(_code).type, "value")


@implements(method("item"), replayable=True)
def item(a: Any, *index: Any) -> Any:
    value = plain(a).item(*constant(index))
    if is_array(plain(a)):
        index = index[0] if len(index) == 1 and type(index[0]) is tuple else index
        a = getitem(a, index) if len(index) > 1 else a.flat[index[0] if index else 0] if a.ndim else a[()]
    return converted(a, value)


@implements(method("tolist"), replayable=True)
def tolist(a: Any) -> Any:
    return [tolist(part) for part in a] if np.ndim(a) else item(a) if is_traced(a) else a.item()


@implements(np.fromiter, always=True, replayable=True)
def fromiter(iter: Any, dtype: Any, count: int = -1) -> Any:
    items = [value for value, _ in zip(iter, range(count), strict=False)] if count >= 0 else list(iter)
    result = np.fromiter(plain(items), dtype, count)
    return converted(items, result) if any(map(is_active, nested_items(items))) else fresh(result)


@implements(np.full, replayable=True)
def full(shape: Any, fill_value: Any, *args: Any, **kwargs: Any) -> Any:
    return _filled(np.full(constant(shape), plain(fill_value), *args, **plain(kwargs)), fill_value)


@implements(np.full_like, replayable=True)
def full_like(a: Any, fill_value: Any, *args: Any, **kwargs: Any) -> Any:
    return _filled(np.full_like(plain(a), plain(fill_value), *args, **constant(kwargs)), fill_value)


def _filled(result: Any, value: Any) -> Any:
    result = fresh(result)
    result[...] = value  # as a write, so that truncation is refused
    return result


@defines(np.linspace, replayable=True)
def linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: int = 0
) -> Any:
    num, start, stop = constant(num), asarray(start), asarray(stop)
    if dtype is not None and np.dtype(dtype).kind not in "fc":
        raise Unsupported
    step = (stop - start) / max(num - bool(endpoint), 1)
    counts = device.module_of(start, stop).arange(num).reshape((-1,) + (1,) * np.ndim(step))
    points = np.moveaxis(start + counts * step, 0, axis)
    return (points, step) if retstep else points


@defines(np.logspace, replayable=True)
def logspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None, axis: int = 0
) -> Any:
    if np.ndim(base):
        raise Unsupported
    return base ** linspace(start, stop, num, endpoint, False, dtype, axis)


@defines(np.geomspace, replayable=True)
def geomspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0) -> Any:
    start, stop = asarray(start), asarray(stop)
    return np.moveaxis(start * np.exp(linspace(0, np.log(stop / start), num, endpoint, False, dtype)), 0, axis)


@implements(np.arange)
def arange(*bounds: Any, **kwargs: Any) -> Any:
    if is_live(kwargs) or len(bounds) > 3:
        raise Unsupported
    result = np.arange(*plain(bounds), **plain(kwargs))
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, kwargs.get("step", 1))[:3]
    if is_live(bounds) and np.result_type(result).kind == "f":
        LENGTH((stop - start) / step)
    else:
        decide(stop)  # it only sets the length
    return tie(start + step * np.arange(len(result)), result)
