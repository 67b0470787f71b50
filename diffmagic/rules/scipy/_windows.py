"""Sliding a window of weights over an array, and the ways to continue an array past its ends."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import fft, ndimage

from diffmagic.core.op import Op, Unsupported, constant
from diffmagic.rules.scipy._formulas import padded

_DIRECT = 100  # up to this many products an entry, sums cost no more than transforms, and keep zeros exact
_SMALL = 1_000_000


def _slide(x: Any, weights: Any) -> Any:
    """out[i] = sum of x[i + j] * weights[j], wherever the window lies inside `x`."""
    shape = [n - m + 1 for n, m in zip(x.shape, weights.shape, strict=True)]
    dtype, work = np.result_type(x, weights), math.prod(shape) * weights.size
    x = x.astype(dtype, copy=False)
    if work > max(_DIRECT * x.size, _SMALL) and np.isfinite(x).all() and np.isfinite(weights).all():
        sizes, real = [fft.next_fast_len(n, True) for n in x.shape], dtype.kind != "c"
        forth, back = (fft.rfftn, fft.irfftn) if real else (fft.fftn, fft.ifftn)
        whole = back(forth(x, sizes) * forth(np.flip(weights), sizes), sizes)
        return whole[tuple(slice(m - 1, n) for n, m in zip(x.shape, weights.shape, strict=True))].copy()
    if weights.size <= _DIRECT < math.prod(shape) and np.all((weights == 0) | (abs(weights) > 1e-15)):
        whole = ndimage.correlate(x, np.conj(weights), mode="constant")  # it would skip smaller weights
        return whole[tuple(slice(m // 2, m // 2 + n) for n, m in zip(shape, weights.shape, strict=True))].copy()
    places, offsets = list(range(x.ndim)), list(range(x.ndim, 2 * x.ndim))
    windows = np.lib.stride_tricks.sliding_window_view(x, weights.shape)
    return np.einsum(windows, places + offsets, weights, offsets, places)


def convolved(x: Any, weights: Any) -> Any:
    """The full convolution of two arrays with the same number of axes."""
    if weights.size > x.size:
        x, weights = weights, x
    for axis, m in enumerate(weights.shape):
        x = padded(x, m - 1, m - 1, axis)
    return slide(x, np.flip(weights))


slide: Op = Op(
    "correlate", _slide, [lambda g, out, x, weights: convolved(g, weights), lambda g, out, x, weights: slide(x, g)]
)


def folded(index: Any, n: int, mode: str) -> Any:
    """The places in an axis of length `n` that stand for places beyond it. The modes are those of `ndimage`."""
    if mode in ("wrap", "grid-wrap"):
        return index % n
    if mode in ("reflect", "grid-mirror"):
        index = index % (2 * n)
        return np.minimum(index, 2 * n - 1 - index)
    if mode == "mirror":
        index = index % max(2 * n - 2, 1)
        return np.minimum(index, 2 * n - 2 - index)
    if mode == "nearest":
        return np.clip(index, 0, n - 1)
    raise Unsupported(f"its rule doesn't cover the mode {mode!r}")


def extended(x: Any, widths: Sequence[tuple[int, int]], mode: str, fill: Any) -> Any:
    """`x` with more entries before and after each axis."""
    for axis, (before, after) in enumerate(widths):
        if mode in ("constant", "grid-constant"):
            x = padded(x, before, after, axis, fill)
        elif before or after:
            n = x.shape[axis]
            ends = [folded(places, n, mode) for places in (np.arange(-before, 0), np.arange(n, n + after))]
            first, last = (x[(slice(None),) * axis + (end,)] for end in ends)
            x = np.concatenate([first, x, last], axis)
    return x


def selected(func: Callable[[Any], Any], x: Any, fill: Any) -> Any:
    """The result of a filter that picks entries by their order. `func` runs on ranks, among which `fill` has zero."""
    entries = np.concatenate([np.ravel(x), np.reshape(fill, 1)])
    order = constant(np.argsort(entries, kind="stable"))
    ranks = np.empty(len(order))
    ranks[order] = np.arange(len(order))
    picked = func(np.reshape(ranks[:-1] - ranks[-1], x.shape)) + ranks[-1]
    return entries[order[picked.astype(int)]]
