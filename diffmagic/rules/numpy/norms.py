"""Norms of vectors and matrices."""

from typing import Any

import numpy as np

from diffmagic.core.nests import plain
from diffmagic.core.op import Op, Unsupported, asarray, constant, is_live
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import defines, expands, implements
from diffmagic.rules.numpy.reductions import axes_of, unreduce


def _length_rule(g: Any, out: Any, x: Any, axis: Any, keepdims: bool) -> Any:
    return unreduce(g / out, np.shape(x), axis) * (np.conj(x) if np.iscomplexobj(plain(x)) else x)


def _length(x: Any, axis: Any, keepdims: bool) -> Any:
    return np.linalg.norm(x, None, axis, keepdims)


_LENGTH = Op("norm", _length, [_length_rule], cusp=True)


@implements(np.linalg.norm, replayable=True)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x, axis = asarray(x), constant(axis)
    axes = axes_of(axis, np.ndim(x))
    if (
        ord is None
        or (ord in ("fro", "f") and len(axes) == 2)
        or (type(ord) in (int, float) and ord == 2 and len(axes) == 1)
    ):
        return _LENGTH(x, axis=axis, keepdims=keepdims)
    value = np.linalg.norm(plain(x), plain(ord), axis, keepdims)
    if len(axes) == 1:
        return tie(vector_norm(x, axis=axes, keepdims=keepdims, ord=ord), value)
    return tie(np.reshape(matrix_norm(np.moveaxis(x, axes, (-2, -1)), ord=ord), np.shape(value)), value)


@expands(np.linalg.norm)
def _root_of_squares(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = asarray(x)
    if ord is not None or np.result_type(x).kind != "f":
        raise Unsupported
    return np.sqrt(np.sum(x * x, axis, keepdims=keepdims))


@defines(np.linalg.vector_norm, replayable=True)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    sizes, order = np.abs(x), plain(ord) if is_live(ord) else constant(ord)
    if order == 0:
        return np.count_nonzero(sizes, axis, keepdims=keepdims) * 1.0
    if order in (np.inf, -np.inf):
        return (np.max if order > 0 else np.min)(sizes, axis, keepdims=keepdims)
    powers = np.sum(sizes**ord, axis, keepdims=keepdims)
    zero = powers <= 0  # as for the usual norm, the convention there is a zero slope
    return np.where(zero, np.sum(sizes, axis, keepdims=keepdims), np.where(zero, 1, powers) ** (1 / ord))


@defines(np.linalg.matrix_norm, replayable=True)
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    x, ord = asarray(x), constant(ord)
    if ord in ("fro", "f"):
        size = _LENGTH(x, axis=(-2, -1), keepdims=False)
    elif ord == "nuc":
        size = np.sum(np.linalg.svd(x, compute_uv=False), -1)
    else:
        spread = np.linalg.svd(x, compute_uv=False) if abs(ord) == 2 else np.sum(np.abs(x), -2 if abs(ord) == 1 else -1)
        size = (np.max if ord > 0 else np.min)(spread, -1)
    return np.reshape(size, (*np.shape(size), 1, 1)) if keepdims else size
