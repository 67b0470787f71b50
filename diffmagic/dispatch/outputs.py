"""The `out` argument of NumPy's functions, as a write that the tape can undo."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.core.device import MODULES
from diffmagic.core.forms import Function, Value
from diffmagic.core.indexing import setitem
from diffmagic.core.nests import plain
from diffmagic.core.op import asarray


@functools.cache
def _out_position(func: Function) -> int | None:
    try:
        parameters = list(inspect.signature(func).parameters.values())
    except (TypeError, ValueError):
        return None
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return positional.index("out") if "out" in positional else None


def without_out(
    func: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any], Any]:
    """Take the `out` argument from a call to one of NumPy's functions."""
    if not hasattr(func, "_implementation") and not isinstance(getattr(func, "__self__", None), np.ufunc):
        return args, kwargs, None
    if "out" in kwargs:
        kwargs = dict(kwargs)
        out = kwargs.pop("out")
        return args, kwargs, out[0] if type(out) is tuple else out
    at = _out_position(func) if len(args) > 2 and hasattr(func, "_implementation") else None
    if at is not None and len(args) > at:
        return (*args[:at], None, *args[at + 1 :]), kwargs, args[at]
    return args, kwargs, None


def into(out: Value, result: Value) -> Value:
    if np.shape(plain(result)) != out.shape:
        raise ValueError(f"output array has shape {out.shape}, but the result has shape {np.shape(plain(result))}")
    setitem(out, ..., result)
    return out


def store(ufunc: Any, out: Value, result: Value, casting: Any = "same_kind", where: Any = True) -> Value:
    """Write a ufunc's result to `out`, refusing what NumPy would refuse."""
    raw = plain(result)
    dtype, shape = (raw.dtype, raw.shape) if type(raw) in MODULES else (np.result_type(raw), np.shape(raw))
    if dtype != out.dtype and not np.can_cast(dtype, out.dtype, casting):
        raise TypeError(
            f"Cannot cast ufunc {ufunc.__name__!r} output from {dtype!r} to {out.dtype!r} with casting rule {casting!r}"
        )
    if shape != out.shape and np.broadcast_shapes(shape, out.shape) != out.shape:
        raise ValueError(f"non-broadcastable output operand with shape {out.shape} doesn't match the shape {shape}")
    if where is True:
        setitem(out, ..., result)
    else:
        mask = np.broadcast_to(asarray(where), out.shape)
        setitem(out, mask, np.broadcast_to(result, out.shape)[mask])
    return out
