"""Sums, extremes and other reductions, their running forms, and the methods of ufuncs."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from diffmagic.core.blocks import LONG, by_rows
from diffmagic.core.buffers import spread
from diffmagic.core.device import module_of
from diffmagic.core.op import Op, Unsupported, asarray, constant, is_live
from diffmagic.dispatch.registry import defines, implements
from diffmagic.dispatch.routing import traced


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    """The axes that a reduction covers."""
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim,)
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(constant(axis), ndim) if ndim else ()


def unreduce(value: Any, shape: tuple[int, ...], axis: Any) -> Any:
    """A reduction's result or gradient, with the reduced axes back at length 1."""
    if axis is None or not shape:
        return value
    axes = axes_of(axis, len(shape))
    kept = tuple([1 if i in axes else n for i, n in enumerate(shape)])
    return value.reshape(kept) if type(value) is np.ndarray else np.reshape(value, kept)


def _sum_rule(g: Any, out: Any, x: Any, *, shape: Any, axis: Any, where: Any = None, **_: Any) -> Any:
    g = spread(unreduce(g, shape, axis), shape)
    return g if where is None else np.where(where, g, 0)


def _mean_rule(g: Any, out: Any, x: Any, *, shape: Any, axis: Any, where: Any = None, **_: Any) -> Any:
    if where is None:
        return _sum_rule(g / math.prod(shape[i] for i in axes_of(axis, len(shape))), 0, 0, shape=shape, axis=axis)
    counts = np.sum(np.broadcast_to(where, shape), axis, keepdims=True)
    return np.where(where, unreduce(g, shape, axis) / counts, 0)


def _winners(out: Any, x: Any, shape: Any, axis: Any, where: Any) -> tuple[Any, Any]:
    out = unreduce(out, shape, axis)
    chosen = (x == out) | ((x != x) & (out != out))
    chosen = chosen if where is None else chosen & where
    return chosen, np.sum(chosen, axis, float, keepdims=True)


def _extreme_rule(g: Any, out: Any, x: Any, *, shape: Any, axis: Any, where: Any = None, **_: Any) -> Any:
    chosen, counts = _winners(out, x, shape, axis, where)
    return np.where(chosen, unreduce(g, shape, axis) / np.maximum(counts, 1), 0)


def _extreme_tie(g: Any, out: Any, x: Any, *, shape: Any, axis: Any, where: Any = None, **_: Any) -> Any:
    return (_winners(out, x, shape, axis, where)[1] > 1) & (unreduce(g, shape, axis) != 0 if np.ndim(g) else g != 0)


def _linear_push(func: Any) -> Any:
    def push(tangents: Any, out: Any, args: Any, *, shape: Any, axis: Any, where: Any = None, **rest: Any) -> Any:
        options = {"keepdims": rest.get("keepdims", False)} | ({} if where is None else {"where": where})
        return func(tangents[0], tuple(1 + i for i in axes_of(axis, len(shape))), **options)

    return push


def _reduction(funcs: tuple[Any, ...], names: str, rule: Any, tie: Any = None) -> None:
    func, keywords = funcs[0], names.split()

    def forward(x: Any, *, shape: tuple[int, ...], **options: Any) -> Any:
        long = type(x) is np.ndarray and x.size >= LONG and x.flags.c_contiguous and "where" not in options
        if long and options["axis"] in (-1, x.ndim - 1) and x.ndim > 1:
            return by_rows(lambda rows: func(rows, **options), [x])
        return func(x, **options)

    op = Op(func.__name__, forward, [rule], tie=tie, replayable=True, push=None if tie else _linear_push(func))

    @implements(*funcs, replayable=True)
    def reduce(a: Any, *args: Any, **options: Any) -> Any:
        options = {"axis": None, **dict(zip(keywords, args, strict=False)), **options}
        options.pop("out", None)
        if options.get("where") is True:
            del options["where"]
        if "initial" in options and is_live(options["initial"]):
            initial, options["initial"] = options["initial"], _NEUTRAL[func][1]
            return _NEUTRAL[func][0](reduce(a, **options), initial)
        if options.get("dtype") is not None and np.dtype(options["dtype"]).kind not in "fc":
            a = asarray(a).astype(options["dtype"])
        a = asarray(a)
        return op(a, shape=getattr(a, "shape", ()), **options)


_NEUTRAL = {np.sum: (np.add, 0), np.max: (np.maximum, -np.inf), np.min: (np.minimum, np.inf)}
_reduction((np.sum,), "axis dtype out keepdims initial where", _sum_rule)
_reduction((np.mean,), "axis dtype out keepdims", _mean_rule)
_reduction((np.max, np.amax), "axis out keepdims initial where", _extreme_rule, _extreme_tie)
_reduction((np.min, np.amin), "axis out keepdims initial where", _extreme_rule, _extreme_tie)


def last_axis(a: Any, axis: Any) -> tuple[Any, tuple[int, ...]]:
    """`a` with the axes of a reduction merged into its last one, and the result's shape under `keepdims`."""
    shape = np.shape(a)
    axes = axes_of(axis, len(shape))
    others = [i for i in range(len(shape)) if i not in axes]
    merged = np.reshape(
        np.transpose(a, (*others, *axes)), (*(shape[i] for i in others), math.prod(shape[i] for i in axes))
    )
    return merged, tuple(1 if i in axes else n for i, n in enumerate(shape))


def _fold(ufunc: Any, a: Any, axis: Any, keepdims: bool) -> Any:
    """Reduce with an associative ufunc, by halves. With no division, a zero in a product is no special case."""
    a, kept = last_axis(a, axis)
    if a.shape[-1] == 0:
        return None
    while (n := a.shape[-1]) > 1:
        pairs = ufunc(a[..., : n // 2], a[..., n // 2 : n - n % 2])
        a = np.concatenate([pairs, a[..., -1:]], -1) if n % 2 else pairs
    return np.reshape(a, kept) if keepdims else a[..., 0]


def _scan(ufunc: Any, a: Any, axis: Any) -> Any:
    """Accumulate with an associative ufunc, by doubling."""
    a = np.moveaxis(np.ravel(a) if axis is None else asarray(a), axis or 0, 0)
    reach = 1
    while reach < len(a):
        a = np.concatenate([a[:reach], ufunc(a[:-reach], a[reach:])])
        reach *= 2
    return np.moveaxis(a, 0, axis or 0)


@defines(np.prod, replayable=True)
def prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = 1,
    where: Any = True,
) -> Any:
    product = _fold(np.multiply, asarray(a) if where is True else np.where(where, a, 1), axis, keepdims)
    return None if product is None else product * initial


@defines(np.var, replayable=True)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Any:
    a = asarray(a)
    count = math.prod(np.shape(a)[i] for i in axes_of(axis, np.ndim(a)))
    if where is not True:
        count, a = np.sum(np.broadcast_to(where, a.shape), axis, keepdims=keepdims), np.where(where, a, 0)
    if mean is None:
        mean = np.sum(a, axis, keepdims=True) / (count if where is True else unreduce(count, a.shape, axis))
    spread = a - mean if where is True else np.where(where, a - mean, 0)
    squares = np.real(spread * np.conj(spread)) if np.iscomplexobj(spread) else spread**2
    return np.sum(squares, axis, keepdims=keepdims) / (count - (ddof if correction is None else correction))


@defines(np.std, replayable=True)
def std(a: Any, *args: Any, **kwargs: Any) -> Any:
    return np.sqrt(var(a, *args, **kwargs))


@defines(np.ptp, replayable=True)
def ptp(a: Any, axis: Any = None, out: None = None, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


_CUMSUM = Op(
    "cumsum",
    np.cumsum,
    [lambda g, out, x, axis, dtype: np.flip(np.cumsum(np.flip(g, axis), axis), axis)],
    replayable=True,
    push=lambda tangents, out, args, axis, dtype: np.cumsum(tangents[0], axis + (axis >= 0)),
)


@implements(np.cumsum, replayable=True)
def cumsum(a: Any, axis: Any = None, dtype: Any = None, out: None = None) -> Any:
    a = asarray(a) if dtype is None or np.dtype(dtype).kind in "fc" else asarray(a).astype(dtype)
    return _CUMSUM(np.ravel(a) if axis is None else a, axis=axis or 0, dtype=dtype)


@defines(np.cumprod, replayable=True)
def cumprod(a: Any, axis: Any = None, dtype: Any = None, out: None = None) -> Any:
    return _scan(np.multiply, a, axis)


def _cumulative(func: Any, running: Any, neutral: float) -> None:
    @defines(func, replayable=True)
    def cumulative(x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False) -> Any:
        result = running(x, axis, dtype)
        widths = [(int(i == (axis or 0) % result.ndim), 0) for i in range(result.ndim)]
        return np.pad(result, widths, constant_values=neutral) if include_initial else result


_cumulative(getattr(np, "cumulative_sum", None), cumsum, 0.0)
_cumulative(getattr(np, "cumulative_prod", None), cumprod, 1.0)


@defines(np.diff, replayable=True)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = np.moveaxis(asarray(a), axis, 0)
    if a.dtype == bool:
        raise Unsupported
    edges = [
        end
        if end is None
        else np.moveaxis(asarray(end), axis, 0)
        if np.ndim(end)
        else end + module_of(a).zeros((1, *a.shape[1:]), a.dtype)
        for end in (prepend, append)
    ]
    if n and any(edge is not None for edge in edges):
        a = np.concatenate([part for part in (edges[0], a, edges[1]) if part is not None])
    for _ in range(constant(n)):
        a = a[1:] - a[:-1]
    return np.moveaxis(a, 0, axis)


@defines(np.trace, replayable=True)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: None = None) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1)


_NAMED: dict[Any, Any] = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}
_ASSOCIATIVE = (np.multiply, np.maximum, np.minimum, np.fmax, np.fmin, np.logaddexp, np.logaddexp2, np.hypot)


@defines(np.ufunc.reduce, replayable=True)
def reduce(
    ufunc: Any, array: Any, axis: Any = 0, dtype: Any = None, out: None = None, keepdims: bool = False, **rest: Any
) -> Any:
    if ufunc in _NAMED:
        return _NAMED[ufunc](asarray(array), axis, keepdims=keepdims, **rest)
    if rest:
        raise Unsupported
    if ufunc in _ASSOCIATIVE:
        return _fold(ufunc, asarray(array), axis, keepdims)
    rows, kept = last_axis(asarray(array), axis)
    total = accumulate(ufunc, rows, -1)[..., -1]
    return np.reshape(total, kept) if keepdims else total


@defines(np.ufunc.accumulate, replayable=True)
def accumulate(ufunc: Any, array: Any, axis: int = 0, dtype: Any = None, out: None = None) -> Any:
    if ufunc is np.add:
        return cumsum(array, axis)
    if ufunc in _ASSOCIATIVE:
        return _scan(ufunc, array, axis)
    rows = list(np.moveaxis(asarray(array), axis, 0))
    for i in range(1, len(rows)):
        rows[i] = ufunc(rows[i - 1], rows[i])
    return np.stack(rows, axis)


@defines(np.ufunc.reduceat, replayable=True)
def reduceat(ufunc: Any, array: Any, indices: Any, axis: int = 0, dtype: Any = None, out: None = None) -> Any:
    rows = np.moveaxis(asarray(array), axis, 0)
    starts = [int(start) for start in constant(indices)]
    ends = [max(end, start + 1) for start, end in zip(starts, [*starts[1:], len(rows)], strict=True)]
    return np.stack([reduce(ufunc, rows[start:end]) for start, end in zip(starts, ends, strict=True)], axis)


@implements(np.ufunc.outer, replayable=True)
def outer(ufunc: Any, a: Any, b: Any, /, **kwargs: Any) -> Any:
    a, b = (x if module_of(x) is not np else traced(np.asarray)(x) for x in (a, b))
    return ufunc(np.reshape(a, a.shape + (1,) * b.ndim), b, **kwargs)
