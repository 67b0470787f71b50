"""Averages, quantiles, covariances and histograms, and the reductions that skip NaN."""

import math
from typing import Any

import numpy as np

from diffmagic.core.device import module_of
from diffmagic.core.dispatch import tie
from diffmagic.core.op import Op, Unsupported, asarray, constant, decide, is_live, moved
from diffmagic.core.registry import defines, implements
from diffmagic.core.tape import Kind
from diffmagic.core.values import plain
from diffmagic.rules.creation import linspace
from diffmagic.rules.decompositions import adjoint
from diffmagic.rules.moves import scatter
from diffmagic.rules.reductions import axes_of, last_axis, var


def _skipping(func: Any, reduction: Any, neutral: float) -> None:
    @defines(func)
    def skip(a: Any, *args: Any, **kwargs: Any) -> Any:
        a = asarray(a)
        return reduction(np.where(np.isnan(a), neutral, a), *args, **kwargs)


for _name, _neutral in {"sum": 0, "prod": 1, "cumsum": 0, "cumprod": 1, "max": -np.inf, "min": np.inf}.items():
    _skipping(getattr(np, f"nan{_name}"), getattr(np, _name), _neutral)


@defines(np.nanmean)
def nanmean(
    a: Any, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False, *, where: Any = True
) -> Any:
    a = asarray(a)
    known = ~np.isnan(a) & where
    return np.sum(np.where(known, a, 0), axis, keepdims=keepdims) / np.sum(known, axis, keepdims=keepdims)


@defines(np.nanvar)
def nanvar(a: Any, *args: Any, where: Any = True, **kwargs: Any) -> Any:
    return var(a, *args, where=~np.isnan(asarray(a)) & where, **kwargs)


@defines(np.nanstd)
def nanstd(a: Any, *args: Any, **kwargs: Any) -> Any:
    return np.sqrt(nanvar(a, *args, **kwargs))


@defines(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    a = asarray(a)
    if weights is None:
        mean = np.mean(a, axis, keepdims=keepdims)
        return (mean, None) if returned else mean
    weights, shape = asarray(weights), np.shape(a)
    if np.shape(weights) != shape:
        axes = axes_of(axis, len(shape))
        weights = np.reshape(weights, np.shape(weights) + (1,) * (len(shape) - len(axes)))
        weights = np.moveaxis(weights, range(len(axes)), axes)
    total = np.sum(weights, axis, keepdims=keepdims)
    mean = np.sum(a * weights, axis, keepdims=keepdims) / total
    return (mean, np.broadcast_to(total, np.shape(mean))) if returned else mean


def _ranks(q: Any, counts: Any, method: Any) -> Any:
    """Where each quantile lies among the sorted entries, as a fractional index."""
    if method == "linear":
        return q * (counts - 1)
    q, counts = constant(q), decide(counts)
    ranks = module_of(counts).zeros(np.broadcast_shapes(counts.shape, q.shape))
    for count in np.unique(counts).tolist():
        ranks = np.where(counts == count, np.quantile(module_of(counts).arange(1.0 * count), q, method=method), ranks)
    return ranks


def _quantiles(a: Any, q: Any, axis: Any, method: Any, skip: bool, value: Any) -> Any:
    rows = last_axis(asarray(a), axis)[0]
    if not rows.size:
        return tie(None, value)
    module, q = module_of(rows), np.ravel(asarray(q))
    q = moved(q, module) if q.size > 1 else moved(q[0], module)[None]  # one number needs no transfer
    counts = np.sum(~np.isnan(rows), -1, keepdims=True) if skip else module.full((*rows.shape[:-1], 1), rows.shape[-1])
    counts = np.maximum(counts, 1)
    if method == "inverted_cdf":  # with weights or without, each result is one of the entries
        found = np.moveaxis(np.reshape(value, (len(q), *rows.shape[:-1])), 0, -1)
        ranks, q = np.sum(rows[..., None, :] < found[..., None], -1), decide(q)
    else:
        ranks = _ranks(q, counts, method)
    low = np.floor(ranks)
    if is_live(q):  # the slope is that of the stretch to the right, except at the end
        low = np.maximum(np.minimum(low, counts - 2), 0)
    high = np.minimum(low + 1, counts - 1) if is_live(q) else np.ceil(ranks)
    order = decide(np.argsort(rows, -1, kind="stable"))
    below, above = (
        np.take_along_axis(rows, np.take_along_axis(order, decide(rank).astype(np.intp), -1), -1)
        for rank in (low, high)
    )
    between = below * (1 - (ranks - low)) + above * (ranks - low)
    return tie(np.reshape(np.moveaxis(between, -1, 0), np.shape(value)), value)


def _quantile(func: Any, whole: float, skip: bool) -> None:
    """`overwrite_input` only permits NumPy to spoil the array, so it isn't passed on."""

    @implements(func)
    def quantile(
        a: Any,
        q: Any,
        axis: Any = None,
        out: None = None,
        overwrite_input: bool = False,
        method: Any = "linear",
        keepdims: bool = False,
        weights: Any = None,
    ) -> Any:
        extra = {} if weights is None else {"weights": decide(asarray(weights))}
        value = func(plain(a), plain(q), constant(axis), method=method, keepdims=keepdims, **extra)
        return _quantiles(a, asarray(q) / whole, axis, method, skip, value)


def _median(func: Any, skip: bool) -> None:
    @implements(func)
    def median(
        a: Any, axis: Any = None, out: None = None, overwrite_input: bool = False, keepdims: bool = False
    ) -> Any:
        return _quantiles(a, 0.5, axis, "linear", skip, func(plain(a), constant(axis), keepdims=keepdims))


for _prefix in ("", "nan"):
    _quantile(getattr(np, f"{_prefix}quantile"), 1, bool(_prefix))
    _quantile(getattr(np, f"{_prefix}percentile"), 100, bool(_prefix))
    _median(getattr(np, f"{_prefix}median"), bool(_prefix))


@defines(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    blocks = [asarray(block) for block in (m, y) if block is not None]
    if not rowvar and any(np.ndim(block) == 2 and len(block) == 1 for block in blocks):
        raise Unsupported("NumPy's versions differ on what a single row means here")
    rows = np.concatenate([np.atleast_2d(block if rowvar else np.transpose(block)) for block in blocks])
    ones = module_of(rows).ones(rows.shape[1], np.finfo(np.result_type(rows.dtype, np.float32)).dtype)
    reliability = ones if aweights is None else asarray(aweights)
    weights = reliability if fweights is None else reliability * constant(asarray(fweights))
    total = np.sum(weights)
    spread = rows - (rows @ weights / total)[:, None]
    freedom = total - (int(not bias) if ddof is None else ddof) * (weights @ reliability) / total
    return np.squeeze((spread * weights) @ adjoint(spread) / freedom)


@defines(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = cov(x, y, rowvar)
    if not covariance.ndim:
        return covariance * 0 + 1
    spread = np.sqrt(np.real(np.diagonal(covariance)))
    return covariance / spread[:, None] / spread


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
