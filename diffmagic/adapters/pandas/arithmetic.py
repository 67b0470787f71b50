"""Operators, ufuncs and NumPy's other functions on Series and DataFrames, with pandas's alignment."""

import operator
from typing import Any

import numpy as np
import pandas as pd

from diffmagic import compat
from diffmagic.adapters.pandas.calls import TABLE_RULES, Call
from diffmagic.adapters.pandas.choices import missing
from diffmagic.adapters.pandas.holders import TABLES, hold, labelled, same_labels, shadow_of, traced_entries
from diffmagic.adapters.pandas.numbering import columns, entries, is_doubles, precision, resolve
from diffmagic.core.forms import SCALAR_LIKES, like
from diffmagic.core.nests import nested_items, plain
from diffmagic.core.op import Op, Unsupported, asarray, constant, is_live
from diffmagic.core.tape import open_tape
from diffmagic.core.values import is_active, is_array, is_traced
from diffmagic.dispatch.formulas import agree, tie
from diffmagic.dispatch.protocols import OPERATORS
from diffmagic.dispatch.registry import RULES
from diffmagic.dispatch.routing import dispatch

_SYNONYMS = {"div": "truediv", "divide": "truediv", "multiply": "mul", "subtract": "sub"}
_OWN_ZERO_DIVISION = (np.floor_divide, np.remainder)  # pandas gives floats where NumPy gives whole numbers
_REFLECTED = "radd rsub rmul rdiv rtruediv rpow rmod rfloordiv"


def aligned(operand: Any, result: Any, axis: Any = None, level: Any = None) -> Any:
    """The entries of an operand that meet each entry of `result`, in an array that broadcasts to it.

    They are rounded as pandas rounds them for a float32 result, or a small difference would come out otherwise.
    """
    found = _meeting(operand, result, axis, level)
    if isinstance(result, TABLES) and (dtype := precision(result)) != np.float64:
        narrow = all(column.dtype.kind == "f" and precision(column) == dtype for column in columns(result))
        if narrow and np.result_type(plain(found)) == np.float64:
            return tie(found, np.array(plain(found), dtype)[()])
    return found


def _meeting(operand: Any, result: Any, axis: Any, level: Any = None) -> Any:
    along_rows = result.ndim == 2 and axis in (0, "index", "rows")
    if not isinstance(operand, TABLES):
        operand = asarray(operand)
        return operand[:, None] if along_rows and np.ndim(operand) == 1 else operand
    if same_labels(plain(operand), result):
        return traced_entries(operand)
    shadow = shadow_of(operand)
    if shadow.ndim < result.ndim and shadow.index.equals(result.axes[not along_rows]):
        return _meeting(resolve(shadow), result, axis)
    zeros = type(result)(0.0, *result.axes)
    shadow = zeros.add(shadow, axis=int(result.ndim == 2 and not along_rows), level=level)
    return resolve(shadow if same_labels(shadow, result) else shadow.reindex_like(zeros))


def elementwise(call: Call, /, *operands: Any) -> Any:
    """An operator or a ufunc."""
    value, ufunc = call.value, OPERATORS.get(call.func, call.func)
    if isinstance(value, pd.Index) and value.dtype.kind == "f":
        raise Unsupported("an Index can't hold traced values: compute with its .values")
    op = RULES[ufunc].op if ufunc in RULES and ufunc not in _OWN_ZERO_DIVISION else None
    usual = op is not None and op.elementwise and None not in op.rules and open_tape().policy.device is None
    if op is not None and usual and type(value) in TABLES and is_doubles(value):
        arrays = [_in_place(operand, value) for operand in operands]
        if not any(array is None for array in arrays):
            return _one_step(op, arrays, value)
    return labelled(value, dispatch(ufunc, [aligned(operand, value) for operand in operands], {}))


def _in_place(operand: Any, result: Any) -> Any:
    """The entries of an operand, if pandas has handed them to NumPy as they are. Otherwise None."""
    if is_traced(operand) or type(operand) in SCALAR_LIKES or is_array(operand):
        return operand
    real = plain(operand)
    if type(real) not in TABLES or not same_labels(real, result):
        return None
    if real is operand and real.ndim == 1:
        return stored if is_array(stored := compat.stored(real)) else None
    if not is_doubles(real):
        return None
    array, now = traced_entries(operand), entries(real)
    # Code that isn't followed may have written to the table.
    return array if (plain(array) == now).all() or np.array_equal(plain(array), now, equal_nan=True) else None


def _one_step(op: Op, arrays: list[Any], value: Any) -> Any:
    """`value` as the result of `op`, which needn't be computed again."""
    found = entries(value)
    array = op.run(lambda *_: found.copy(), arrays)
    if not is_active(array):
        return value
    if np.isnan(found).any():  # masking the operands keeps the gaps' 0 * NaN out of their adjoints
        gaps = missing(array)
        array = op.run(lambda *_: found.copy(), [np.where(gaps, np.nan, x) if is_live(x) else x for x in arrays])
    return hold(value, array=array)


@TABLE_RULES(f"add sub mul truediv pow mod floordiv lt le gt ge eq ne {_REFLECTED} {' '.join(_SYNONYMS)}")
def named(call: Call, table: Any, other: Any, *args: Any, **options: Any) -> Any:
    names = ("level", "fill_value", "axis") if table.ndim == 1 else ("axis", "level", "fill_value")
    options = dict(zip(names, args, strict=False)) | options
    fill = options.pop("fill_value", None)
    operands = [aligned(operand, call.value, **options) for operand in (table, other)]
    if fill is not None:
        operands = [np.where(missing(x), fill, x) for x in operands]
    name = call.name
    if name in _REFLECTED.split():
        name, operands = name[1:], operands[::-1]
    return labelled(call.value, getattr(operator, _SYNONYMS.get(name, name))(*operands))


@TABLE_RULES("abs")
def absolute(call: Call, table: Any) -> Any:
    return labelled(call.value, abs(aligned(table, call.value)))


@TABLE_RULES("round __round__")
def rounded(call: Call, table: Any, decimals: Any = 0, out: None = None) -> Any:
    return labelled(call.value, np.round(aligned(table, call.value), operator.index(constant(decimals))))


@TABLE_RULES("clip")
def clip(call: Call, table: Any, lower: Any = None, upper: Any = None, *, axis: Any = None, out: None = None) -> Any:
    x = aligned(table, call.value)
    if all(bound is not None and np.ndim(plain(bound)) == 0 for bound in (lower, upper)) and lower > upper:
        lower, upper = upper, lower  # as pandas does
    for bound, choose, absent in ((lower, np.maximum, -np.inf), (upper, np.minimum, np.inf)):
        if bound is not None:
            bound = aligned(bound, call.value, axis)
            gaps = missing(bound)
            x = choose(x, np.where(gaps, absent, bound) if gaps.any() else bound)
    return labelled(call.value, x)


@TABLE_RULES("dot")
def dot(call: Call, a: Any, other: Any) -> Any:
    if isinstance(a, TABLES) and isinstance(other, TABLES) and not a.axes[-1].equals(other.index):
        other = resolve(shadow_of(other).reindex(a.axes[-1]))
    a, other = (traced_entries(x) if isinstance(x, TABLES) else asarray(x) for x in (a, other))
    return labelled(call.value, a @ other)


@TABLE_RULES("diff pct_change")
def change(call: Call, table: Any, periods: Any = 1, axis: Any = 0, fill_method: None = None) -> Any:
    now, before = resolve(shadow_of(table)), resolve(shadow_of(table).shift(constant(periods), axis=axis))
    gaps = np.isnan(plain(now)) | np.isnan(plain(before))
    now, before = np.where(gaps, 1, now), np.where(gaps, 1, before)
    return labelled(call.value, now - before if call.name == "diff" else now / before - 1)


@TABLE_RULES("interpolate")
def interpolate(call: Call, table: Any, method: str = "linear", **options: Any) -> Any:
    """Each entry lies between its neighbours as its position, interpolated in the same way, lies between theirs."""
    if method not in ("linear", "time", "index", "values", "nearest") or options.get("axis", 0) not in (0, "index"):
        raise Unsupported
    shadow = shadow_of(table)
    rows = (shadow * 0).add(np.arange(len(shadow)), axis=0)
    share = (rows.interpolate(method, **options) - rows.ffill()) / (rows.bfill() - rows.ffill())
    left, right = resolve(shadow.ffill().bfill()), resolve(shadow.bfill().ffill())
    return labelled(call.value, left + share.fillna(0).to_numpy() * (right - left))


def by_arrays(call: Call, result: Any) -> Any:
    """What a function of NumPy or SciPy gave for the bare entries, if that is what it gives for pandas objects."""
    value = call.value
    if isinstance(value, TABLES):
        return labelled(value, result)
    parts = list(nested_items(value))
    if any(isinstance(part, (*TABLES, pd.Index)) for part in parts):
        raise Unsupported("its result has labels")
    if all(like(part) is not None for part in parts) and value is not None and not agree(plain(result), value):
        raise Unsupported("it treats pandas objects differently from arrays")
    return result
