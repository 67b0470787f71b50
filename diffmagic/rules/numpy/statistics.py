"""Averages, quantiles and covariances, and the reductions that skip NaN."""

from typing import Any

import numpy as np

from diffmagic.core.device import module_of
from diffmagic.core.nests import plain
from diffmagic.core.op import Unsupported, asarray, constant, decide, is_live, moved
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import defines, implements
from diffmagic.rules.numpy._arrays import adjoint
from diffmagic.rules.numpy.reductions import axes_of, last_axis, var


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
