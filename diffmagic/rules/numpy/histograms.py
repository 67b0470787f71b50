"""Counts and totals by bin."""

import math
from typing import Any

import numpy as np

from diffmagic.core.forms import Kind
from diffmagic.core.nests import plain
from diffmagic.core.op import Op, asarray, constant, decide
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import implements
from diffmagic.rules.numpy.creation import linspace
from diffmagic.rules.numpy.moves import scatter

_COUNT = Op("bincount", lambda x, length: np.bincount(x, None, length), kind=Kind.FLAT)


def _totals(places: Any, weights: Any, length: int) -> Any:
    return _COUNT(places, length=length) if weights is None else scatter(asarray(weights), decide(places), length)


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Any:
    value = np.bincount(plain(x), plain(weights), constant(minlength))
    return tie(_totals(asarray(x).astype(np.intp), weights, len(value)), value)


def _edges(sample: Any, bins: Any, limits: Any, found: Any) -> Any:
    """The edges that NumPy has `found`, as a function of whatever set them."""
    if np.ndim(plain(bins)):
        return asarray(bins)
    decide(bins)
    if limits is None and not sample.size:
        return found
    low, high = (np.min(sample), np.max(sample)) if limits is None else limits
    return linspace(low, high, len(found))


def _histogram(columns: Any, bins: Any, limits: Any, density: Any, weights: Any, counts: Any, found: Any) -> Any:
    """The counts and the edges, traced. Each axis has one more bin, at its end, for what falls outside."""
    limits = [None] * len(columns) if limits is None else limits
    edges = [tie(_edges(*each), each[-1]) for each in zip(columns, bins, limits, found, strict=True)]
    places = 0
    for column, edge in zip(columns, edges, strict=True):
        places = places * len(edge) + (np.searchsorted(edge, column, "right") - 1 - (column == edge[-1])) % len(edge)
    shape = [len(edge) for edge in edges]
    totals = _totals(places, weights, math.prod(shape)).reshape(shape)[(slice(-1),) * len(shape)]
    if density:
        totals = totals / np.sum(totals)
        for axis, edge in enumerate(edges):
            totals = totals / np.reshape(np.diff(edge), (-1,) + (1,) * (len(edges) - 1 - axis))
    return tie(totals, counts), edges


@implements(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    found = np.histogram_bin_edges(*plain((a, bins, range, weights)))
    return tie(_edges(np.ravel(asarray(a)), bins, range, found), found)


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    counts, found = np.histogram(*plain((a, bins, range, density, weights)))
    weights = weights if weights is None else np.ravel(asarray(weights))
    counts, edges = _histogram([np.ravel(asarray(a))], [bins], [range], density, weights, counts, [found])
    return counts, edges[0]


@implements(np.histogramdd)
def histogramdd(sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    counts, found = np.histogramdd(plain(sample), plain(bins), plain(range), density=density, weights=plain(weights))
    columns = asarray(sample).T if getattr(sample, "ndim", 0) == 2 else np.atleast_2d(asarray(sample))
    bins = bins if np.iterable(plain(bins)) else [bins] * len(columns)
    return _histogram(list(columns), bins, range, density, weights, counts, found)


@implements(np.histogram2d)
def histogram2d(x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    shared = np.iterable(plain(bins)) and len(bins) > 2
    counts, edges = histogramdd([x, y], [bins, bins] if shared else bins, range, density, weights)
    return counts, *edges
