"""Pandas objects that hold traced values: each is a real object with the plain values, beside its shadow.

A Series or a DataFrame changes class for the rest of the run when it comes to hold a traced value, so that every
reference to it sees that. Their behaviour is in `behaviour`.

A computed table of doubles starts with the traced array of its entries instead, and gets a shadow only if pandas has
to move them.
"""

import functools
import math
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import typing as kinds_of

from diffmagic import compat
from diffmagic.adapters.pandas import numbering, sharing
from diffmagic.adapters.pandas.choices import is_recording, missing, unrecordable
from diffmagic.adapters.pandas.numbering import all_entries, dtypes, is_moving, number, numbers_in, resolve
from diffmagic.core.adoption import adopt
from diffmagic.core.forms import SCALAR_LIKES
from diffmagic.core.nests import Counterpart, nested_items, nested_map, plain, rebuild
from diffmagic.core.op import Unsupported, decide, fresh
from diffmagic.core.tape import Tape, current_tape, open_tape
from diffmagic.core.values import is_active, is_array, is_traced
from diffmagic.dispatch.effects import at_end, once_a_run
from diffmagic.dispatch.escapes import leak
from diffmagic.dispatch.formulas import agree, tie

TABLES = (pd.Series, pd.DataFrame)
WINDOWS = (kinds_of.Rolling, kinds_of.Expanding, kinds_of.ExponentialMovingWindow, kinds_of.Window)
GROUPS = (kinds_of.SeriesGroupBy, kinds_of.DataFrameGroupBy, kinds_of.Resampler)
_set_class = vars(object)["__class__"].__set__


class Pair:
    """What a holder stands for. `array` is its traced entries, for as long as it has no shadow."""

    def __init__(self, holder: weakref.ref[Any], real: Any, shadow: Any, array: Any) -> None:
        self.tape, self.holder, self.real, self.array, self._shadow = open_tape(), holder, real, array, shadow
        self._sources = None if array is None else [array]

    @property
    def shadow(self) -> Any:
        if self.array is not None:  # a write to the shadow, or to a view of it, would leave the array behind
            self._shadow, self.array = numbering.shadow_with(self.real, number(self.array, own=True)), None
        return self._shadow

    def sources(self) -> list[Any]:
        """The traced values in a table. One that is given others gets a new pair."""
        if self._sources is None:
            self._sources = numbering.sources(self._shadow)
        return self._sources


PAIRS: dict[int, Pair] = {}  # by the holder's id, as its attributes are the real object's


class Holder(Counterpart):
    def _plain(self) -> Any:
        pair = PAIRS[id(self)]
        return _release(self) if isinstance(self, Table) and not pair.tape.running else pair.real

    def _parts(self) -> Any:
        pair = PAIRS[id(self)]
        if pair.tape is not current_tape():
            return []
        if isinstance(self, Table):
            return pair.sources()
        decay = vars(pair.shadow).get("traced_decay")
        return numbering.sources(pair.shadow.obj) + ([] if decay is None else [decay])


class Table(Holder):
    """A Series or a DataFrame."""


class Series(pd.Series, Table):
    pass


class DataFrame(pd.DataFrame, Table):
    pass


class Grouped(Holder):
    """What `groupby`, `resample`, `rolling` and their like give."""


@once_a_run
def _tables() -> weakref.WeakValueDictionary[int, Any]:
    tables: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
    at_end(lambda: list(map(_release, list(tables.values()))))
    return tables


def _register(holder: Any, real: Any, shadow: Any, array: Any = None) -> Any:
    if is_recording() and type(shadow) in TABLES and dtypes(real) != dtypes(shadow):
        unrecordable("traced columns that aren't float64 can't be recorded")  # pandas may choose a dtype by the values
    key = id(holder)
    PAIRS[key] = Pair(weakref.ref(holder, lambda _: PAIRS.pop(key, None)), real, shadow, array)
    _tables()[key] = holder
    return holder


def _release(table: Any) -> Any:
    if isinstance(table, Table):
        _set_class(table, type(PAIRS.pop(id(table)).real))
    return table


def alias(value: Any, cls: type | None = None) -> Any:
    """Another object with the very same attributes."""
    other: Any = object.__new__(cls or type(value))
    object.__setattr__(other, "__dict__", object.__getattribute__(value, "__dict__"))
    return other


def hold(real: Any, shadow: Any = None, array: Any = None) -> Any:
    """A new holder. With the real object as its own shadow, it holds only constants.

    In place of a shadow it may have an array that nothing else can write to, whose NaNs pass no gradient on.
    """
    if not isinstance(real, TABLES):
        return _register(Grouped(), real, shadow)
    if type(real) not in TABLES:
        raise Unsupported("subclasses of Series and DataFrame can't hold traced values")
    return _register(alias(real, Series if real.ndim == 1 else DataFrame), real, shadow, array)


def promote(table: Any, shadow: Any) -> None:
    """Give a Series or a DataFrame a new shadow, in place."""
    real = plain(table) if isinstance(table, Table) else alias(table)
    if (frame := compat.caching_frame(real)) is not None:
        compat.forget_columns(plain(frame))
    _set_class(table, Series if real.ndim == 1 else DataFrame)
    _register(table, real, shadow)


def is_held(value: Any) -> bool:
    """Whether `value` is a holder on the present tape."""
    return issubclass(type(value), Holder) and PAIRS[id(value)].tape is current_tape()


def moves_in(values: Any) -> bool:
    """Whether anything in a nest needs a shadow. Most calls show it without a search of any holder's entries."""
    if type(values) is tuple and any(map(is_held, values)):
        return True
    return any(is_held(item) or is_moving(item) for item in nested_items(values))


def traced_entries(table: Any) -> Any:
    """The entries of a Series or a DataFrame as a plain or traced array, which must not be written to."""
    if not is_held(table):
        return numbering.entries(plain(table))
    pair = PAIRS[id(table)]
    return resolve(pair.shadow) if pair.array is None else pair.array


def shadow_of(value: Any) -> Any:
    """The shadow of anything, or of all in a nest."""
    return nested_map(_shadow_item, value)


def _shadow_item(value: Any) -> Any:
    if is_held(value):
        return PAIRS[id(value)].shadow
    if type(value) in TABLES and numbering.precision(value) != np.float64:
        return numbering.widened(value)
    return number(value) if is_moving(value) else decide(value) if is_traced(value) else plain(value)


def steering(value: Any) -> Any:
    """The plain form of a key or a mask, noting that it steers the program."""
    return nested_map(_steering_item, value)


def _steering_item(value: Any) -> Any:
    for part in value._parts() if is_held(value) else [value]:
        decide(part)
    return plain(value)


def same_labels(a: Any, b: Any) -> bool:
    return a.ndim == b.ndim and all(x is y or x.equals(y) for x, y in zip(a.axes, b.axes, strict=True))


def paired(real: Any, shadow: Any) -> Any:
    """What an operation gave for real objects, traced by what it gave for their shadows."""
    if isinstance(real, TABLES):
        if not isinstance(shadow, TABLES) or not same_labels(real, shadow):
            raise Unsupported("its labels depend on traced values")
        return hold(real, shadow) if _has_numbers(real, shadow) else real
    if isinstance(real, GROUPS + WINDOWS):
        return hold(real, shadow) if numbers_in(shadow.obj).size else real
    if type(real) in SCALAR_LIKES:
        if type(shadow) not in SCALAR_LIKES:
            raise Unsupported
        return settled(resolve(shadow), real)
    if isinstance(real, np.ndarray):
        if real.shape != np.shape(shadow):
            raise Unsupported
        if not _has_numbers(real, shadow):
            return adopt(real, foreign=real.base is not None)
        if is_array(real):
            return sharing.lent(real, settled(resolve(shadow), real))
        if real.dtype != object:
            unrecordable(f"a conversion of traced entries to {real.dtype} can't be recorded")
        cells = np.empty(real.shape, object)
        for place in np.ndindex(real.shape):
            cells[place] = paired(real[place], shadow[place])
        return cells
    if isinstance(real, list | tuple | dict):
        if type(shadow) is not type(real) and not isinstance(real, tuple) or len(real) != len(shadow):  # noqa: RUF021
            raise Unsupported
        if isinstance(real, dict):
            return dict(zip(real, map(paired, real.values(), shadow.values()), strict=True))
        items = list(map(paired, real, shadow))
        return items if isinstance(real, list) else rebuild(real, items)
    if isinstance(real, Iterator):
        return map(functools.partial(paired_item, open_tape()), real, shadow)
    if isinstance(real, pd.api.extensions.ExtensionArray | pd.Index) and numbers_in(np.asarray(shadow)).size:
        raise Unsupported
    return real


def paired_item(tape: Tape, real: Any, shadow: Any) -> Any:
    """A loop is under way, so it is too late to decline the call. It may outlast the run."""
    try:
        return paired(real, shadow) if tape is current_tape() else real
    except Unsupported:
        for source in numbering.sources(pd.Series([shadow], dtype=object)):
            leak(source, "a loop over a pandas object")
        return real


def _has_numbers(real: Any, shadow: Any) -> bool:
    if numbers_in(shadow).size:
        return True
    if real is not shadow and not agree(all_entries(shadow), all_entries(real)):
        raise Unsupported  # the numbers were computed with, and are gone
    return False


def settled(formula: Any, value: Any, precision: Any = np.float64) -> Any:
    """A plain number or array, with the gradient of a formula that must agree with it to that `precision`."""
    raw = plain(formula)
    if type(raw) is type(value) and type(value) in SCALAR_LIKES and raw == value:
        return formula
    if not (is_array(value) and np.array_equal(raw, value)) and not agree(raw, _narrowed(value, precision)):
        raise Unsupported
    return tie(formula, value) if is_active(formula) else fresh(value)


def _narrowed(value: Any, precision: Any) -> Any:
    if precision == np.float64:
        return value
    return value.astype(np.result_type(precision, 1j) if np.iscomplexobj(value) else precision)


def labelled(value: Any, formula: Any) -> Any:
    """A result of any type, traced by a formula for its entries."""
    if not isinstance(value, TABLES):
        if isinstance(value, float) and math.isnan(value):  # the formula needn't say so
            unrecordable("a reduction that gives NaN can't be recorded")
        return settled(formula, value)
    if is_active(formula) and not is_moving(formula):
        decide(formula)
        return value
    found = numbering.entries(value)
    array = settled(formula, found.view(), numbering.precision(value))  # a view is copied, so pandas keeps its own
    if not is_active(array):
        return value
    if (gaps := np.isnan(found)).any():
        missing(formula)
        array = np.where(gaps, np.nan, array)
    if numbering.is_doubles(value):
        return hold(value, array=array)
    return hold(value, numbering.shadow_with(value, number(array, own=True)))


def realised(shadow: Any) -> Any:
    """The traced value that a piece of a shadow stands for."""
    if isinstance(shadow, float):
        found = resolve(shadow)
        return settled(found, type(shadow)(plain(found)))
    if isinstance(shadow, np.ndarray):
        return paired(numbering.present(shadow), shadow)
    if not isinstance(shadow, TABLES):
        return shadow
    real = shadow.copy()  # pandas uses one object for every row
    for i, column in enumerate(numbering.columns(shadow)):
        if numbering.is_number(numbering.entries(column)).any():
            real = numbering.with_column(real, i, numbering.present(column.to_numpy()))
    if "name" in vars(shadow):  # the key of a group
        vars(real)["name"] = vars(shadow)["name"]
    return paired(real, shadow.copy())


def array_of(value: Any) -> Any:
    """The entries of a Series or a DataFrame without their labels, as NumPy would take them."""
    if not isinstance(value, (*TABLES, pd.Index, pd.api.extensions.ExtensionArray)):
        return value
    real = np.asarray(plain(value))
    if not is_held(value):
        return real
    if (array := PAIRS[id(value)].array) is None:
        return paired(real, np.asarray(shadow_of(value)))
    if is_recording():
        missing(array)  # a function may skip the NaNs of a table, and not those of an array
    return sharing.lent(real, settled(array, real))
