"""NumPy's functions and methods that change an array in place. Each becomes a write that the tape can undo."""

from typing import Any

import numpy as np

from diffmagic.core.device import module_of
from diffmagic.core.indexing import setitem, settle
from diffmagic.core.nests import plain
from diffmagic.core.op import Unsupported, asarray, constant
from diffmagic.core.values import is_array, is_traced
from diffmagic.dispatch.effects import refuse_write
from diffmagic.dispatch.outputs import store
from diffmagic.dispatch.registry import implements, method
from diffmagic.dispatch.routing import dispatch


def _placing(func: Any, target_name: str, position: int, name: str) -> None:
    """Declare that `func` puts the entries of its argument at `position` into its first argument."""

    @implements(func, always=True, replayable=True)
    def place(*args: Any, **kwargs: Any) -> None:
        target = args[0] if args else kwargs.pop(target_name)
        if not is_array(plain(target)):
            raise Unsupported
        rest = list(args[1:])
        holder, key = (rest, position - 1) if len(args) > position else (kwargs, name)
        values = asarray(holder[key])  # type: ignore[index]
        module = module_of(target)
        numbers = module.arange(1, np.size(values) + 1).reshape(np.shape(values))
        holder[key] = numbers if numbers.ndim else 1  # type: ignore[index]
        landed = module.zeros(target.shape, np.intp)
        func(landed, *constant(rest), **constant(kwargs))
        if module is not np and numbers.size:  # finding the places would wait for the device
            entries = np.ravel(values)[landed - 1] if numbers.ndim else values
            return setitem(target, ..., np.where(landed > 0, entries, target))
        index = module.nonzero(landed)
        setitem(target, index, np.ravel(values)[landed[index] - 1] if numbers.ndim else values)
        return None


_placing(np.put, "a", 2, "v")
_placing(np.place, "arr", 2, "vals")
_placing(np.putmask, "a", 2, "values")
_placing(np.fill_diagonal, "a", 1, "val")
_placing(np.put_along_axis, "arr", 2, "values")


@implements(np.copyto, always=True, replayable=True)
def copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    if not is_array(plain(dst)):
        raise Unsupported
    src = asarray(src)
    if casting == "unsafe" and dst.dtype.kind in "biu" and is_traced(src):  # the cut is meant
        src = dispatch(np.asarray, (src, dst.dtype), {})
    weak = type(plain(src)) in (bool, int, float, complex) and np.result_type(plain(src), dst.dtype) == dst.dtype
    store(np.copyto, dst, src, "unsafe" if weak else casting, where)


@implements(method("fill"), always=True, replayable=True)
def fill(a: Any, value: Any) -> None:
    setitem(a, ..., value)


@implements(method("sort"), always=True, replayable=True)
def sort(a: Any, *args: Any, **kwargs: Any) -> None:
    setitem(a, ..., np.sort(a, *args, **kwargs))


@implements(method("partition"), always=True, replayable=True)
def partition(a: Any, *args: Any, **kwargs: Any) -> None:
    setitem(a, ..., np.partition(a, *args, **kwargs))


@implements(np.ufunc.at, always=True, replayable=True)
def at(ufunc: Any, a: Any, indices: Any, b: Any = None) -> None:
    if not is_array(plain(a)):
        raise Unsupported
    if ufunc is np.add or ufunc is np.subtract:
        return setitem(a, indices, asarray(b) if ufunc is np.add else -asarray(b), add=True)
    # In rounds: the first visit to each entry, then the second, and so on.
    module = module_of(a)
    places = module.arange(a.size).reshape(a.shape)[settle(indices)]
    operands = [] if b is None else [np.ravel(np.broadcast_to(asarray(b), np.shape(places)))]
    places = module.ravel(places)
    pending = module.arange(places.size)
    while pending.size:
        first = module.unique(places[pending], return_index=True)[1]
        now = pending[first]
        index = module.unravel_index(places[now], a.shape)
        setitem(a, index, ufunc(a[index], *(operand[now] for operand in operands)))
        pending = module.delete(pending, first)
    return None


@implements(method("resize"), always=True, replayable=True)
def resize(a: Any, *args: Any, **kwargs: Any) -> None:
    hint = "make a new array: np.resize(a, shape) repeats the entries, and np.pad adds zeros"
    refuse_write("an array can't be resized in place", hint, "it moves the array's memory")
