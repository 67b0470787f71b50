"""B-splines, as formulas in their knots, their coefficients and the points where they are evaluated."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from diffmagic.core.forms import Kind
from diffmagic.core.nests import plain
from diffmagic.core.op import Op, constant
from diffmagic.rules.numpy.moves import scatter
from diffmagic.rules.scipy._formulas import along, array, padded
from diffmagic.rules.scipy._systems import banded
from diffmagic.solvers.corners import note_lookup


class Taps(NamedTuple):
    """The coefficients that each point uses, and their weights. Both have one column for each point."""

    index: Any
    weights: Any


_INTERVAL = Op("a choice of interval", lambda edges, x: np.searchsorted(edges[1:-1], x, "right"), kind=Kind.FLAT)


def interval(edges: Any, x: Any) -> Any:
    """Which interval each point is in. The first and the last reach outwards without end."""
    note_lookup(edges, x)
    return constant(_INTERVAL(edges, x))


def basis(t: Any, k: int, x: Any, nu: int = 0, spans: Any = None) -> Taps:
    """Derivative `nu` of the B-splines of degree `k` that aren't zero at the points `x`, by de Boor's recurrence."""
    spans = k + interval(t[k : len(t) - k], x) if spans is None else spans
    weights = np.full((1, len(x)), float(nu <= k))
    for degree in range(1, k + 1):
        ahead = spans + np.arange(1, degree + 1)[:, None]
        low, high = t[ahead - degree], t[ahead]
        share = weights / (high - low)
        rising = degree * share if degree > k - nu else (x - low) * share
        weights = padded(-rising if degree > k - nu else weights - rising, 0, 1, 0) + padded(rising, 1, 0, 0)
    return Taps(spans + np.arange(-k, 1)[:, None], weights)


def combine(values: Any, taps: Sequence[Taps]) -> Any:
    """The weighted sum for each point, given the taps for each leading axis of `values`."""
    count = len(taps)
    picked = values[tuple(np.expand_dims(tap.index, tuple(range(1, count - i))) for i, tap in enumerate(taps))]
    for i, tap in enumerate(taps):
        shape = (len(tap.index), *[1] * (count - i - 1), tap.index.shape[1], *[1] * (values.ndim - count))
        picked = np.sum(picked * np.reshape(tap.weights, shape), 0)
    return picked


def across(values: Any, taps: Taps, axis: int) -> Any:
    """The same for just one axis, which keeps its place."""
    return np.moveaxis(combine(np.moveaxis(values, axis, 0), [taps]), 0, axis)


def moving_knots(t: Any, x: Any) -> Any:
    """Knots that a library has put at the points `x` or halfway between them, as a formula in `x`."""
    t, points = plain((t, x))  # which points a knot lies between depends only on the degree
    return (x[np.searchsorted(points, t, "right") - 1] + x[np.searchsorted(points, t)]) / 2


def collocate(rows: Sequence[Taps], targets: Any) -> Any:
    """The coefficients that give `targets`. Each column of the taps is one equation, in order from left to right."""
    columns, weights = (np.concatenate(parts, 1) for parts in zip(*rows, strict=True))
    n = columns.shape[1]
    offsets = np.arange(n) - columns
    below, above = int(offsets.max()), int(-offsets.min())
    bands = scatter(weights, (above + offsets) * n + columns, (below + above + 1) * n)
    return banded(np.reshape(bands, (-1, n)), targets, below, above)


def differentiated(t: Any, c: Any, k: int, nu: int) -> tuple[Any, Any, int]:
    """The knots, coefficients and degree of derivative `nu`, or of an integral if that is negative.

    The coefficients are padded to the number of knots, as FITPACK's are.
    """
    for _ in range(abs(nu)):
        n = len(t) - k - 1
        if nu > 0:
            c = padded(k * (c[1:n] - c[: n - 1]) / along(t[k + 1 : -1] - t[1:n], 0, c.ndim), 0, k, 0)
            t, k = t[1:-1], k - 1
        else:
            c = np.cumsum(padded(c[:n] * along(t[k + 1 :] - t[:n], 0, c.ndim) / (k + 1), 1, k + 2, 0), 0)
            t, k = np.concatenate([t[:1], t, t[-1:]]), k + 1
    return t, c, k


def evaluated(curve: Callable[[Any], Any], x: Any, ends: tuple[Any, Any], extrapolate: Any, axis: int) -> Any:
    """A curve of a vector of points, at points of any shape. Their axes come at `axis` of the result."""
    x, (low, high) = array(x), ends
    points = x[None] if x.ndim == 0 else np.ravel(x)
    y = curve(low + (points - low) % (high - low) if extrapolate == "periodic" else points)
    if not extrapolate:
        y = np.where(along((points >= low) & (points <= high), 0, y.ndim), y, np.nan)
    if x.ndim == 0:
        return y[0]
    y = np.moveaxis(y, 0, axis)
    return np.reshape(y, y.shape[:axis] + x.shape + y.shape[axis + 1 :])


def through(x: Any, y: Any, t: Any, k: int, left: Any = (), right: Any = ()) -> Any:
    """The coefficients of the spline through points. `left` and `right` list derivatives at the ends, with values."""
    rows = [*(basis(t, k, x[:1], nu) for nu, _ in left), basis(t, k, x), *(basis(t, k, x[-1:], nu) for nu, _ in right)]
    given = [[array(slope) + np.zeros((1, *y.shape[1:])) for _, slope in end] for end in (left, right)]
    return collocate(rows, np.concatenate([*given[0], y, *given[1]]))


def linear_taps(edges: Any, points: Any) -> Taps:
    index = interval(edges, points) + np.arange(2)[:, None]
    low, high = edges[index]
    share = (points - low) / (high - low)
    return Taps(index, np.stack([1 - share, share]))


def step_entries(edges: Any, points: Any, kind: str) -> Any:
    """The entry that a piecewise constant interpolator takes at each point."""
    borders = {"previous": edges[1:], "next": edges[:-1]}.get(kind, (edges[1:] + edges[:-1]) / 2)
    return constant(np.searchsorted(borders, points, "right" if kind in ("previous", "nearest-up") else "left"))
