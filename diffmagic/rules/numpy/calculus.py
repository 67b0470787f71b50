"""Functions known by their samples: slopes, areas, interpolation and convolution."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.core.device import module_of
from diffmagic.core.nests import plain
from diffmagic.core.op import Op, asarray, constant, decide, is_live
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import defines, implements, load_families
from diffmagic.dispatch.routing import traced
from diffmagic.rules.numpy._arrays import conj
from diffmagic.rules.numpy.moves import scatter
from diffmagic.rules.numpy.reductions import axes_of
from diffmagic.solvers.corners import note_lookup


def _slopes(f: Any, spacing: Any, edge_order: int) -> Any:
    """Along the first axis: the slope of the parabola through each sample and its neighbours."""
    even = np.ndim(spacing) == 0
    widths = spacing if even else np.reshape(spacing[1:] - spacing[:-1], (-1,) + (1,) * (f.ndim - 1))
    before, after, first, last = (widths,) * 4 if even else (widths[:-1], widths[1:], widths[:1], widths[-1:])
    chords = (f[1:] - f[:-1]) / widths
    bends = (chords[1:] - chords[:-1]) / (before + after)
    start, end = chords[:1], chords[-1:]
    if edge_order == 2:
        start, end = start - first * bends[:1], end + last * bends[-1:]
    return np.concatenate([start, chords[:-1] + before * bends, end])


@defines(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = asarray(f)
    axes = axes_of(axis, f.ndim)
    spacings = varargs if len(varargs) == len(axes) else (varargs or (1.0,)) * len(axes)
    slopes = [
        np.moveaxis(_slopes(np.moveaxis(f, axis, 0), asarray(spacing), edge_order), 0, axis)
        for axis, spacing in zip(axes, spacings, strict=True)
    ]
    return slopes[0] if len(slopes) == 1 else slopes


@defines(np.trapezoid, vars(np).get("trapz"))
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = asarray(y)
    axis = axes_of(axis, y.ndim)[0] - y.ndim
    behind = (slice(None),) * (-1 - axis)
    if x is not None:
        x = asarray(x)
        dx = np.reshape(x[1:] - x[:-1], (-1,) + (1,) * len(behind)) if x.ndim == 1 else np.diff(x, axis=axis)
    return np.sum(dx * (y[..., 1:, *behind] + y[..., :-1, *behind]), axis) / 2


@defines(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    parts = (to_begin, np.diff(np.ravel(asarray(ary))), to_end)
    return np.concatenate([np.ravel(asarray(part)) for part in parts if part is not None])


@defines(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Any:
    p = asarray(p)
    turns = np.rint((np.unwrap(plain(p), plain(discont), axis, period=plain(period)) - p) / period)
    return p + turns * period


def _interp_rule(g: Any, out: Any, args: Any, wanted: Sequence[int]) -> list[Any]:
    """At a knot, the slope is the mean of those on its two sides."""
    x, knots, heights = args
    count, totals = len(knots), [0, 0, 0]
    side: Any
    for side in ("right",) if list(wanted) == [2] else ("right", "left"):
        place = decide(np.searchsorted(knots, x, side))
        low, high = np.maximum(place - 1, 0), np.minimum(place, count - 1)
        width = np.where(low == high, 1, knots[high] - knots[low])
        share = np.where(low == high, 0, x - knots[low]) / width
        pull = g * (heights[high] - heights[low]) / (2 * width)
        totals[0] = totals[0] + pull
        for i, weight in ((1, -pull), (2, g)):
            if i in wanted and (i == 1 or side == "right"):
                totals[i] = totals[i] + scatter(weight * (1 - share), low, count) + scatter(weight * share, high, count)
    return [totals[i] for i in wanted]


def _on_knot(g: Any, out: Any, x: Any, knots: Any, heights: Any) -> Any:
    return (np.searchsorted(knots, x, "left") != np.searchsorted(knots, x, "right")) & (g != 0)


_INTERP = Op("interp", np.interp, joint=_interp_rule, tie=_on_knot)
_INTERP_AT_FIXED_POINTS = Op("interp", np.interp, joint=_interp_rule)


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    op = _INTERP if is_live((x, xp, period)) else _INTERP_AT_FIXED_POINTS
    x, xp, fp = asarray(x), asarray(xp), asarray(fp)
    note_lookup(xp, x)
    if left is None and right is None and period is None:
        return op(x, xp, fp)
    value = np.interp(*plain((x, xp, fp, left, right, period)))
    if period is not None:
        period = abs(period)
        order = decide(np.argsort(xp % period))
        xp, fp = xp[order] % period, fp[order]
        xp, fp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period]), np.concatenate([fp[-1:], fp, fp[:1]])
        return tie(op(x % period, xp, fp), value)
    inside = op(x, xp, fp)
    inside = inside if left is None else np.where(x < xp[0], left, inside)
    return tie(inside if right is None else np.where(x > xp[-1], right, inside), value)


def _convolve_rule(g: Any, other: Any, length: int) -> Any:
    """The gradient of an operand of this length. Each mode keeps the middle of the full result."""
    missing = length + len(other) - 1 - len(g)
    if len(g) == length - len(other) + 1:
        return np.convolve(g, other[::-1])
    if len(g) == len(other) - length + 1:
        return np.convolve(other[::-1], g, "valid")
    ends = [module_of(g).zeros(n, g.dtype) for n in (missing // 2, missing - missing // 2)]
    return np.convolve(np.concatenate([ends[0], g, ends[1]]), other[::-1], "valid")


_CONVOLVE = Op(
    "convolve",
    lambda a, v, mode, lengths: np.convolve(a, v, mode),
    [
        lambda g, out, a, v, mode, lengths: _convolve_rule(g, v, lengths[0]),
        lambda g, out, a, v, mode, lengths: _convolve_rule(g, a, lengths[1]),
    ],
)


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    a, v = np.atleast_1d(asarray(a)), np.atleast_1d(asarray(v))
    return _CONVOLVE(a, v, mode=mode, lengths=(len(a), len(v)))


@defines(np.correlate)
def correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    a, v = asarray(a), conj(asarray(v))
    return convolve(a, v[::-1], mode) if len(a) >= len(v) else convolve(v, a[::-1], mode)[::-1]


@defines(np.i0)
def i0(x: Any) -> Any:
    special = importlib.import_module("scipy.special")
    load_families()
    return traced(special.i0)(asarray(x))


@defines(np.kaiser)
def kaiser(M: Any, beta: Any) -> Any:
    count = constant(M)
    return i0(beta * np.sqrt(1 - np.linspace(-1, 1, count) ** 2 * (count > 1))) / i0(beta)
