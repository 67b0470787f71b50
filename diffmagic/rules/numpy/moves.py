"""Functions that only move entries. One rule serves them all: run the function on entry numbers, and scatter back."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.device import module_of
from diffmagic.core.indexing import setitem
from diffmagic.core.layout import Layout
from diffmagic.core.lifting import key_of_call, lift
from diffmagic.core.nests import nested_items, plain, rebuild
from diffmagic.core.op import Op, Unsupported, asarray, assembled, constant, decide, fresh, moved
from diffmagic.core.values import Array, is_active, is_array, is_traced, subview
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import defines, implements, method, name_of
from diffmagic.dispatch.routing import traced
from diffmagic.rules.numpy.creation import linspace


def scatter(g: Any, numbers: Any, size: int) -> Any:
    """A flat array of `size` entries, with each entry of `g` added at its number."""
    total = fresh(module_of(g, numbers).zeros(size, np.result_type(g)))
    setitem(total, np.ravel(numbers), np.ravel(g), add=True)  # NumPy is quick with flat indices only
    return total


class _Numbering:
    """Gives each entry of the active values a number from 1 up, and every constant 0."""

    def __init__(self, module: Any) -> None:
        self.module, self.size = module, 1
        self.places: dict[int, tuple[int, tuple[int, ...]]] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype == object:
            raise Unsupported
        if isinstance(value, list | tuple):
            return [self(part) for part in value] if isinstance(value, list) else tuple(map(self, value))
        raw = plain(value)
        shape = np.shape(raw)
        if not is_active(value):
            return self.module.zeros(shape, np.intp) if shape else 0
        first = self.places.setdefault(id(value), (self.size, shape))[0]
        self.size = max(self.size, first + math.prod(shape))
        if not is_array(raw):
            return np.intp(first)
        numbers = self.module.empty_like(raw, np.intp)  # the same order in memory, for order="K"
        numbers[...] = self.module.arange(first, first + raw.size).reshape(shape)
        return numbers


def _is_loose(value: Any) -> bool:
    """Whether `value` is a number or a list, which has no memory for a view to look into."""
    return not is_array(value._value if is_traced(value) else value)


def move(func: Any, args: Sequence[Any], kwargs: dict[str, Any], names: Sequence[str | None]) -> Any:
    """Call `func`, whose arguments at the places and under the keywords of `names` hold the entries that it moves."""
    result = None
    if args and type(args[0]) is Array and names[0] and not nested_items((args[1:], kwargs)):
        result = func(args[0]._value, *args[1:], **kwargs)
        if type(result) is np.ndarray and device.owner(result) is device.owner(args[0]._value):
            return subview(args[0], result)
    holds = [name is not None for name in names] if names != ["*"] else [True] * len(args)
    holds += [False] * (len(args) - len(holds))
    args = [arg.tolist() if type(arg) is np.ndarray and arg.dtype == object else arg for arg in args]
    args = [arg if held else constant(arg) for arg, held in zip(args, holds, strict=False)]
    kwargs = {key: value if key in names else constant(value) for key, value in kwargs.items()}
    result = func(*plain(args), **plain(kwargs)) if result is None else result
    parts = list(result) if isinstance(result, tuple | list) else [result]
    loose = [arg for arg, held in zip(args, holds, strict=False) if held and _is_loose(arg)]
    loose += [value for key, value in kwargs.items() if key in names and _is_loose(value)]
    if loose and any(is_array(part) and part.base is not None and Layout(part, part).repeats() for part in parts):
        # NumPy has made an array for itself, and repeats its entries. Writes and gradients must meet in that one.
        arrays = {id(value): traced(np.array)(value) for value in loose}
        given = {key: arrays.get(id(value), value) for key, value in kwargs.items()}
        return move(func, [arrays.get(id(arg), arg) for arg in args], given, names)
    owners = {id(device.owner(x._value)): x for x in nested_items((args, kwargs)) if type(x) is Array}
    views = [owners.get(id(device.owner(part))) if is_array(part) else None for part in parts]
    if not all(view is not None for view in views):
        if any(np.result_type(part).kind not in "fciub" for part in parts):
            raise Unsupported
        function, inputs = lift(func, args, kwargs)
        number = _Numbering(module_of(*inputs))
        numbered = func(
            *(number(arg) if held else arg for arg, held in zip(args, holds, strict=False)),
            **{key: number(value) if key in names else value for key, value in kwargs.items() if key not in _CASTS},
        )
        places = [number.places.pop(id(x), None) for x in inputs]  # a value given twice has one place
    for i, (part, view) in enumerate(zip(parts, views, strict=True)):
        if view is not None:
            parts[i] = subview(view, part)
        else:
            several = isinstance(result, tuple | list)
            forward = (lambda *x, i=i: function(*x)[i]) if several else function
            key = key_of_call(function), i, places, list(map(np.shape, inputs))
            op = _gather(name_of(func), forward, numbered[i] if several else numbered, places, number.size, key)
            parts[i] = op.run(lambda *_, part=part: part, inputs)
    return parts if type(result) is list else rebuild(result, parts) if isinstance(result, tuple) else parts[0]


_CASTS = ("dtype", "casting")


def _gather(name: str, forward: Any, numbers: Any, places: list[Any], size: int, key: object) -> Op:
    def rule(g: Any, out: Any, args: Any, wanted: Sequence[int]) -> list[Any]:
        flat = scatter(g, module_of(g).asarray(numbers).astype(np.intp, copy=False), size)
        return [None if places[i] is None else _part(flat, *places[i]) for i in wanted]

    def push(tangents: Any, out: Any, args: Any) -> Any:
        moving = [(place, t) for place, t in zip(places, tangents, strict=True) if t is not None and place is not None]
        if not moving:
            return None
        module, count = module_of(*tangents), len(moving[0][1])
        flat = fresh(module.zeros((count, size), np.result_type(*(t.dtype for _, t in moving))))
        for (first, shape), t in moving:
            flat[:, first : first + math.prod(shape)] = moved(t, module).reshape(count, math.prod(shape))
        return flat[:, module.asarray(numbers).astype(np.intp, copy=False)]

    return Op(name, forward, joint=rule, replayable=True, moves=(numbers, places), push=push, key=(key, numbers))


def _part(flat: Any, first: int, shape: tuple[int, ...]) -> Any:
    return flat[first : first + math.prod(shape)].reshape(shape) if shape else flat[first]


def moves(func: Any, *names: str | None) -> None:
    """Declare that `func` only moves the entries of some arguments. `names` has None for each other leading one."""
    implements(func, replayable=True)(lambda *args, **kwargs: move(func, args, kwargs, list(names)))


_FIRST_ARGUMENT = {
    "a": "reshape ravel transpose swapaxes moveaxis rollaxis squeeze expand_dims repeat resize diagonal",
    "m": "flip fliplr flipud rot90 tril triu",
    "ary": "split array_split hsplit vsplit dsplit",
    "x": "unstack matrix_transpose",
    "v": "diag diagflat",
    "arr": "delete",
    "tup": "row_stack vstack hstack dstack column_stack",
    "arrays": "block",
    "array": "broadcast_to",
    "A": "tile",
    "*": "atleast_1d atleast_2d atleast_3d broadcast_arrays meshgrid",
}
for _name, _functions in _FIRST_ARGUMENT.items():
    for _function in _functions.split():
        moves(getattr(np, _function, None), _name)
_func: Any
for _func in (np.linalg.diagonal, np.linalg.matrix_transpose, np.fft.fftshift, np.fft.ifftshift):
    moves(_func, "x")
for _func in (np.lib.stride_tricks.sliding_window_view, *map(method, ("reshape", "transpose", "flatten", "compress"))):
    moves(_func, "x")
moves(np.append, "arr", "values")
moves(np.insert, "arr", None, "values")
moves(np.compress, None, "a")
moves(np.extract, None, "arr")
moves(np.choose, None, "choices")
moves(np.select, None, "choicelist", "default")


@implements(np.take, replayable=True)
def take(a: Any, indices: Any, axis: Any = None, out: None = None, mode: str = "raise") -> Any:
    """As an index, which costs in proportion to what is taken."""
    if not (_is_host_array(a) and mode == "raise" and (axis is not None or a.ndim == 1 or a.flags.c_contiguous)):
        return move(np.take, (a, indices, axis), {} if mode == "raise" else {"mode": mode}, ["a"])  # CuPy has none
    indices, axis = constant(indices), constant(axis)
    value, a = np.take(plain(a), indices, axis), np.reshape(a, -1) if axis is None else a
    return tie(a[(slice(None),) * ((axis or 0) % a.ndim) + (np.asarray(indices, np.intp),)], value)


def _is_host_array(value: Any) -> bool:
    return type(value) is Array and value._value.ndim > 0 and module_of(value) is np


@implements(np.take_along_axis, replayable=True)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    if not _is_host_array(arr) or axis is None:
        return move(np.take_along_axis, (arr, indices, axis), {}, ["arr"])
    indices, axis = constant(indices), constant(axis)
    value, key = (
        np.take_along_axis(plain(arr), indices, axis),
        list(np.indices(arr.shape[:axis] + (1,) + arr.shape[axis:][1:], sparse=True)),
    )
    key[axis] = indices
    return tie(arr[tuple(key)], value)


@implements(np.trim_zeros)
def trim_zeros(filt: Any, *args: Any, **kwargs: Any) -> Any:
    entries, result = asarray(filt), np.trim_zeros(plain(filt), *args, **kwargs)
    kept = plain(entries) != 0
    np.trim_zeros(kept, *args, **kwargs)[...] = True
    decide(entries[~kept] == 0)  # so that dropping an entry that could move is reported as a special case
    if type(filt) is Array:
        return subview(filt, result)
    if kept.ndim != 1 or not isinstance(filt, list | tuple):
        raise Unsupported
    return type(filt)(itertools.compress(filt, kept))


def _split_rule(g: Any, out: Any, args: Any, wanted: Sequence[int], axis: int, ends: list[int]) -> list[Any]:
    return [g[(slice(None),) * axis + (slice(ends[i], ends[i + 1]),)] for i in wanted]


def _joined_tangent(tangents: Any, out: Any, args: Any, axis: int, ends: list[int]) -> Any:
    some = next(t for t in tangents if t is not None)
    shapes = ((*some.shape[: axis + 1], b - a, *some.shape[axis + 2 :]) for a, b in itertools.pairwise(ends))
    zeros = module_of(some).zeros
    parts = [zeros(shape, some.dtype) if t is None else t for t, shape in zip(tangents, shapes, strict=True)]
    return np.concatenate(parts, axis + 1)


_JOIN = Op(
    "concatenate",
    lambda *parts, axis, ends: np.concatenate(parts, axis),
    joint=_split_rule,
    replayable=True,
    push=_joined_tangent,
)


@implements(np.concatenate, replayable=True)
def concatenate(arrays: Any, axis: Any = 0, out: None = None, **kwargs: Any) -> Any:
    if axis is None or kwargs or not isinstance(arrays, list | tuple):
        return move(np.concatenate, (arrays, axis), kwargs, ["arrays"])
    parts, axis = [asarray(part) for part in arrays], constant(axis)
    result = np.concatenate(plain(parts), axis)
    ends = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    return _JOIN.run(lambda *_, **__: result, parts, {"axis": axis % result.ndim, "ends": ends})


@implements(np.stack, replayable=True)
def stack(arrays: Any, axis: Any = 0, out: None = None, **kwargs: Any) -> Any:
    if kwargs or not isinstance(arrays, list | tuple):
        return move(np.stack, (arrays, axis), kwargs, ["arrays"])
    parts, axis = [asarray(part) for part in arrays], constant(axis)
    result = np.stack(plain(parts), axis)
    return assembled(result, parts, [(slice(None),) * (axis % result.ndim) + (i,) for i in range(len(parts))])


def _rolled_tangent(tangents: Any, out: Any, args: Any, shift: Any, axis: Any) -> Any:
    (t,) = tangents
    if axis is None:
        return np.roll(t.reshape(len(t), math.prod(t.shape[1:])), shift, 1).reshape(t.shape)
    return np.roll(t, shift, tuple(int(i + (i >= 0)) for i in np.ravel(axis)))


_ROLL = Op(
    "roll",
    np.roll,
    [lambda g, out, a, shift, axis: np.roll(g, np.negative(shift).tolist(), axis)],
    replayable=True,
    push=_rolled_tangent,
)


@implements(np.roll, replayable=True)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    return _ROLL(asarray(a), shift=np.asarray(device.to_host(constant(shift)), np.intp).tolist(), axis=axis)


@implements(np.pad, replayable=True)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Any:
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric") or kwargs.get("reflect_type") == "odd":
        return traced(_computed_pad)(array, pad_width, mode, **kwargs)
    return move(np.pad, (asarray(array), pad_width, mode), kwargs, ["array", None, None, None, "constant_values"])


def _computed_pad(array: Any, pad_width: Any, mode: Any, **kwargs: Any) -> Any:
    return np.pad(array, pad_width, mode, **kwargs)


_computed_pad.__name__, _computed_pad.__module__ = "pad", "numpy"


@defines(_computed_pad, replayable=True)
def _pad_by_formula(array: Any, pad_width: Any, mode: Any, **kwargs: Any) -> Any:
    """The modes whose new entries are computed, one axis after another as NumPy does."""
    array = asarray(array)
    statistic: Any = {"mean": np.mean, "maximum": np.max, "minimum": np.min, "median": np.median}.get(mode)
    if set(kwargs) - {"end_values"} or np.ndim(kwargs.get("end_values", 0)) or not (statistic or mode == "linear_ramp"):
        raise Unsupported
    for axis, widths in enumerate(np.broadcast_to(constant(pad_width), (array.ndim, 2))):
        sides = []
        for width, at in zip(map(int, widths), (0, -1), strict=True):
            if statistic:
                sides.append(np.repeat(statistic(array, axis, keepdims=True), width, axis))
            else:
                ramp = linspace(kwargs.get("end_values", 0), np.take(array, at, axis), width, False, axis=axis)
                sides.append(np.flip(ramp, axis) if at else ramp)
        array = np.concatenate([sides[0], array, sides[1]], axis)
    return array


@implements(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, order: None = None, *, stable: Any = None, **direction: Any) -> Any:
    np.sort((), kind=kind, stable=stable)  # NumPy checks these
    a = asarray(a) if axis is not None else np.ravel(asarray(a))
    axis = -1 if axis is None else axis
    return np.take_along_axis(a, np.argsort(a, axis, kind=None if direction else "stable", **direction), axis)


@implements(np.partition)
def partition(a: Any, kth: Any, axis: Any = -1, kind: str = "introselect", order: None = None) -> Any:
    a = asarray(a) if axis is not None else np.ravel(asarray(a))
    axis = -1 if axis is None else axis
    ranks = np.argsort(np.argsort(np.partition(plain(a), constant(kth), axis), axis, kind="stable"), axis)
    return np.take_along_axis(sort(a, axis), ranks, axis)


@implements(type(np.r_).__getitem__, replayable=True)
def _joiner(joiner: Any, key: Any) -> Any:
    """`np.r_[...]` and `np.c_[...]`."""
    parts = []
    for part in key if type(key) is tuple else (key,):
        if isinstance(part, slice) and any(map(is_traced, (part.start, part.stop, part.step))):
            if isinstance(part.step, complex):
                part = traced(np.linspace)(part.start or 0, part.stop, int(abs(part.step)))
            else:
                part = traced(np.arange)(*(0 if part.start is None else part.start, part.stop, part.step or 1))
        parts.append(np.r_[part] if isinstance(part, slice) else part)
    directive = parts[:1] if isinstance(parts[0], str) else []

    def concatenate(*arrays: Any) -> Any:
        return joiner[(*directive, *arrays)]

    return move(concatenate, parts[len(directive) :], {}, ["*"])
