"""Reductions and their running forms, which skip missing values."""

from typing import Any

import numpy as np

from diffmagic.adapters.pandas.calls import TABLE_RULES, Call
from diffmagic.adapters.pandas.choices import missing
from diffmagic.adapters.pandas.holders import labelled, shadow_of, traced_entries
from diffmagic.adapters.pandas.numbering import resolve
from diffmagic.core.nests import plain
from diffmagic.core.op import Unsupported, constant


def _filled(x: Any, valid: Any, filler: float) -> Any:
    return x if valid.all() else np.where(valid, x, filler)


def _mean(x: Any, valid: Any) -> Any:
    return np.sum(_filled(x, valid, 0), 0) / np.maximum(valid.sum(0), 1)


def _var(x: Any, valid: Any, ddof: int = 1) -> Any:
    return np.sum(_filled(x - _mean(x, valid), valid, 0) ** 2, 0) / np.maximum(valid.sum(0) - ddof, 1)


def _quantile(x: Any, valid: Any, q: Any = 0.5, interpolation: str = "linear") -> Any:
    if interpolation != "linear":
        raise Unsupported
    q = constant(q)
    if np.ndim(q):
        return np.stack([_quantile(x, valid, each) for each in q])
    place = q * np.maximum(valid.sum(0, keepdims=True) - 1, 0)
    ordered = np.sort(_filled(x, valid, np.inf), 0)
    low, high = (np.take_along_axis(ordered, side(place).astype(np.intp), 0)[0] for side in (np.floor, np.ceil))
    return low + (place % 1)[0] * (high - low)


# Each reduces the first axis, counting only the valid entries.
REDUCERS: dict[str, Any] = {
    "sum": lambda x, valid, min_count=0: np.sum(_filled(x, valid, 0), 0),
    "prod": lambda x, valid, min_count=0: np.prod(_filled(x, valid, 1), 0),
    "min": lambda x, valid: np.min(_filled(x, valid, np.inf), 0),
    "max": lambda x, valid: np.max(_filled(x, valid, -np.inf), 0),
    "mean": _mean,
    "var": _var,
    "std": lambda x, valid, ddof=1: np.sqrt(_var(x, valid, ddof)),
    "sem": lambda x, valid, ddof=1: np.sqrt(_var(x, valid, ddof) / np.maximum(valid.sum(0), 1)),
    "median": lambda x, valid: _quantile(x, valid),
    "quantile": _quantile,
}
_RUNNING = {
    "cumsum": (np.add, 0),
    "cumprod": (np.multiply, 1),
    "cummax": (np.fmax, -np.inf),
    "cummin": (np.fmin, np.inf),
}


@TABLE_RULES(" ".join(REDUCERS))
def reduce(call: Call, table: Any, /, *args: Any, **options: Any) -> Any:
    names = ("q", "axis" if table.ndim == 2 else "interpolation") if call.name == "quantile" else ("axis", "skipna")
    if len(args) > len(names):
        raise Unsupported
    options = dict(zip(names, args, strict=False)) | options
    options = {name: option for name, option in options.items() if option is not None}
    axis, skipna = options.pop("axis", 0), options.pop("skipna", True)
    if options.pop("numeric_only", False) and table.ndim == 2:
        x = resolve(shadow_of(table).select_dtypes(["number", "bool"]))
    else:
        x = traced_entries(table)
    x = x if x.ndim == 1 else np.ravel(x) if np.ndim(call.value) == 0 else x.T if axis in (1, "columns") else x
    valid = ~missing(x) | (not skipna)
    return labelled(call.value, REDUCERS[call.name](x, valid, **options))


@TABLE_RULES(" ".join(_RUNNING))
def running(call: Call, table: Any, axis: Any = 0, skipna: bool = True, dtype: None = None, out: None = None) -> Any:
    ufunc, neutral = _RUNNING[call.name]
    x = traced_entries(table)
    return labelled(call.value, ufunc.accumulate(_filled(x, ~missing(x), neutral), int(axis in (1, "columns"))))


@TABLE_RULES("cov corr")
def covariance(call: Call, table: Any, other: Any = None, *, method: str = "pearson", ddof: int = 1) -> Any:
    """Each pair of columns uses the rows that both have."""
    if method != "pearson":
        raise Unsupported
    if table.ndim == 1:
        x, y = map(resolve, shadow_of(table).align(shadow_of(other), join="inner"))
    else:
        both = resolve(shadow_of(table))
        x, y = np.broadcast_arrays(both[:, :, None], both[:, None, :])
    valid = ~np.isnan(plain(x) + plain(y))
    x, y = (_filled(each - _mean(each, valid), valid, 0) for each in (x, y))
    scale = valid.sum(0) - ddof if call.name == "cov" else np.sqrt(np.sum(x * x, 0) * np.sum(y * y, 0))
    return labelled(call.value, np.sum(x * y, 0) / scale)
