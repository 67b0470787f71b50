"""Entry numbers: floats that stand for traced entries, so that pandas itself can move them around.

A *shadow* is a pandas object like a real one, with the number of each traced entry in place of its value. Constants
and NaNs stay as they are, so keys, masks and missing values mean the same in both.
"""

import contextlib
from typing import Any

import numpy as np
import pandas as pd

from diffmagic import compat
from diffmagic.adapters.pandas.choices import missing
from diffmagic.core.forms import Value
from diffmagic.core.nests import plain
from diffmagic.core.op import asarray, is_live
from diffmagic.core.values import is_active, is_array
from diffmagic.dispatch.effects import once_a_run

# A number is _FIRST + (source * _SPAN + place) * _UNIT: exact in a float, and far beyond any measured quantity.
_BITS = 28
_FIRST, _UNIT, _SPAN = 2.0**900, 2.0**848, 2**_BITS
_sources = once_a_run(list[Value])


def is_moving(value: Any) -> bool:
    """Whether `value` needs numbers. A traced mask or index has no gradient, so pandas can have it as it is."""
    return is_active(value) and (np.result_type(value._value).kind in "fc" or is_live(value))


def number(value: Any, own: bool = False) -> Any:
    """Numbers for what a traced array or scalar holds now. With `own`, nothing else can write to it."""
    raw = plain(value)
    first = _FIRST + len(_sources()) * _SPAN * _UNIT
    if np.ndim(raw) == 0:
        _sources().append(value[()] if isinstance(raw, np.ndarray) else value)
        return np.nan if missing(value) else first
    _sources().append(np.ravel(value if own else np.copy(value)))
    numbers = np.arange(raw.size, dtype=float).reshape(raw.shape)
    numbers *= _UNIT
    numbers += first
    numbers[missing(value)] = np.nan
    return numbers


def is_number(entries: Any) -> Any:
    return (entries.real >= _FIRST) & (entries.real < 2 * _FIRST)


def _places(numbers: Any) -> tuple[Any, Any]:
    counts = ((numbers.real - _FIRST) / _UNIT).astype(np.int64)
    return counts >> _BITS, counts & (_SPAN - 1)


def sources(shadow: Any) -> list[Any]:
    """The traced values that a shadow refers to."""
    which = _places(numbers_in(shadow))[0]
    changes = which[1:][which[1:] != which[:-1]]  # neighbours mostly have the same source
    return [_sources()[k] for k in sorted({*which[:1].tolist(), *changes.tolist()})]


def numbers_in(shadow: Any) -> Any:
    """All the numbers in a shadow or an array, in any order."""
    found = [np.empty(0)]
    for block in [shadow] if isinstance(shadow, np.ndarray) else compat.blocks(shadow):
        if not is_array(block):
            if not _may_hold_numbers(block) and block.dtype.kind not in "fc":
                continue
            block = all_entries(block if isinstance(block, np.ndarray) else pd.Series(block))
        if block.dtype.char in "dgDG":  # narrower floats have no room for a number
            found.append(block.real[is_number(block)])
    return np.concatenate(found)


def resolve(shadow: Any) -> Any:
    """The traced array or scalar that a shadow's entries stand for. It may be a view, and must not be written to."""
    if isinstance(shadow, float | complex):
        if not is_number(shadow):
            return shadow
        k, place = divmod(int((shadow.real - _FIRST) / _UNIT), _SPAN)
        source = _sources()[k]
        return source[place] if isinstance(source, np.ndarray) else source
    found = entries(shadow)
    flat = found.ravel()
    numbered = is_number(flat)
    if not numbered.any():
        return found
    which, places = _places(flat[numbered])
    source = _sources()[which[0]]
    if len(which) == flat.size and isinstance(source, np.ndarray) and (which == which[0]).all():  # the usual case
        return _take(source, places) if found.ndim == 1 else _take(source, places).reshape(found.shape)
    order = np.argsort(which, kind="stable")
    edges = np.flatnonzero(np.diff(which[order])) + 1
    parts, scalars = [], []
    positions, scalar_positions = [], []
    for run, at in zip(np.split(order, edges), np.split(np.flatnonzero(numbered)[order], edges), strict=True):
        source = _sources()[which[run[0]]]
        if isinstance(source, np.ndarray):
            parts.append(_take(source, places[run]))
            positions.append(at)
        else:
            scalars += [source] * len(run)
            scalar_positions.append(at)
    parts += [asarray(scalars)] if scalars else []
    parts += [] if numbered.all() else [flat[~numbered]]
    if len(parts) > 1 or scalars:
        came_from = np.concatenate([*positions, *scalar_positions, np.flatnonzero(~numbered)])
        parts = [_take(np.concatenate(parts), np.argsort(came_from, kind="stable"))]
    return parts[0] if found.ndim == 1 else parts[0].reshape(found.shape)


def present(shadow: Any) -> Any:
    """The plain values that an array of a shadow's entries stands for."""
    values, found = shadow.copy(), entries(shadow)
    numbered = is_number(found)
    which, places = _places(found[numbered])
    new = np.empty(len(which))
    for k in np.unique(which):
        new[which == k] = np.ravel(plain(_sources()[k]))[places[which == k]]
    values[numbered] = new
    return values


def _take(source: Any, places: Any) -> Any:
    if (places[1:] - places[:-1] != 1).any():
        return source[places]
    return source if len(places) == len(source) else source[places[0] : places[-1] + 1]


def columns(table: Any) -> list[Any]:
    """The columns of a DataFrame by position. A Series is its own one column."""
    return [table] if table.ndim == 1 else [column for _, column in table.items()]


def dtypes(table: Any) -> list[Any]:
    return [table.dtype] if table.ndim == 1 else list(table.dtypes)


def kinds(table: Any) -> list[str]:
    return [dtype.kind for dtype in dtypes(table)]


def is_doubles(table: Any) -> bool:
    """Whether all the columns of a plain table are NumPy's float64."""
    blocks = compat.blocks(table)
    return bool(blocks) and all(type(block) is np.ndarray and block.dtype == np.float64 for block in blocks)


def entries(value: Any) -> Any:
    """A Series, a DataFrame or an array as an array of floats, with NaN for whatever isn't a number."""
    if type(value) is pd.Series and is_array(stored := compat.stored(value)):
        value = stored.view()
    elif isinstance(value, pd.Series | pd.DataFrame):
        found = set(kinds(value))
        if found <= set("fciub"):
            dtype = complex if "c" in found else float
            with contextlib.suppress(TypeError, ValueError):
                return value.to_numpy(dtype)
            return value.to_numpy(dtype, na_value=np.nan)
        if value.ndim == 2:
            return np.stack([entries(column) for column in columns(value)], 1)
        if not _may_hold_numbers(value):
            return np.full(value.shape, np.nan)
    value = np.asarray(value)
    if value.dtype.kind in "fciub":
        return value.astype(complex if value.dtype.kind == "c" else float, copy=False)
    cells = [cell if isinstance(cell, int | float | complex | np.number | np.bool_) else np.nan for cell in value.flat]
    return entries(np.array(cells).reshape(value.shape))


def _may_hold_numbers(column: Any) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype):  # mapping categories to traced values gives new categories
        return column.dtype.categories.dtype.kind in "fc" or _may_hold_numbers(column.dtype.categories)
    cells = column.ravel() if isinstance(column, np.ndarray) else column
    return column.dtype == object and pd.api.types.infer_dtype(cells) != "string"


def all_entries(value: Any) -> Any:
    """Like `entries`, but flat, and with those of the arrays and lists that cells hold."""
    found = [entries(value).ravel()]
    if not isinstance(value, np.ndarray) and "O" in kinds(value):
        cells = (cell for column in columns(value) if _may_hold_numbers(column) for cell in column.to_numpy())
    else:
        cells = (cell for cell in value.flat) if getattr(value, "dtype", None) == np.dtype(object) else iter(())  # type: ignore[assignment]
    for cell in cells:
        if isinstance(cell, np.ndarray | pd.Series | pd.DataFrame):
            found.append(all_entries(cell))
        elif isinstance(cell, list | tuple | dict):
            found.append(all_entries(pd.Series(list(cell.values() if isinstance(cell, dict) else cell), dtype=object)))
    return found[0] if len(found) == 1 else np.concatenate(found)


def precision(table: Any) -> Any:
    """The dtype of the narrowest real or complex column, or float64."""
    others = {block.dtype for block in compat.blocks(table) if block.dtype != np.float64}
    found = [np.finfo(getattr(dtype, "numpy_dtype", dtype.type)).dtype for dtype in others if dtype.kind in "fc"]
    return min([np.dtype(float), *found])


def widened(table: Any) -> Any:
    """A copy whose real columns can take numbers."""
    copy = table.copy()
    for i, dtype in enumerate(dtypes(table)):
        if dtype.kind == "f" and dtype != np.float64:
            copy = with_column(copy, i, entries(columns(table)[i]))
    return copy


def with_column(table: Any, position: int, values: Any) -> Any:
    """`table`, which may be changed in place, with other values in one column."""
    if table.ndim == 1:
        return pd.Series(values, table.index, name=table.name, copy=True)
    table.isetitem(position, np.array(values))
    return table


def shadow_with(table: Any, numbers: Any, only: str = "fciuO") -> Any:
    """A shadow of `table` from numbers for all its entries. Only columns of some kinds take them."""
    found = kinds(table)
    if table.ndim == 2 and all(kind in only and kind != "O" for kind in found):
        return pd.DataFrame(numbers, table.index, table.columns)
    shadow = table if table.ndim == 1 and found[0] in only and found[0] != "O" else widened(table)
    for i, (column, new) in enumerate(zip(columns(table), np.atleast_2d(numbers.T), strict=True)):
        if found[i] in only and found[i] != "O":
            shadow = with_column(shadow, i, new)
        elif _may_hold_numbers(column):
            shadow = with_column(shadow, i, np.where(np.isnan(new), column.to_numpy(), new))
    return shadow
