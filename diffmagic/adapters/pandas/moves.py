"""Operations that only move entries. They run on the shadows too, and leave nothing on the tape."""

import dataclasses
from collections import deque
from collections.abc import ItemsView, Iterator, ValuesView
from typing import Any

import numpy as np
import pandas as pd

from diffmagic.adapters.pandas.calls import GROUP_RULES, TABLE_RULES, Call
from diffmagic.adapters.pandas.holders import hold, is_held, paired, shadow_of, steering
from diffmagic.adapters.pandas.numbering import columns, entries, is_number, kinds, shadow_with, widened, with_column
from diffmagic.core.adoption import adopt, bare
from diffmagic.core.nests import plain
from diffmagic.core.op import Unsupported, is_live
from diffmagic.core.packages import is_array_subclass
from diffmagic.core.values import is_traced


@TABLE_RULES(
    """
    T __copy__ __deepcopy__ __getitem__ __iter__ add_prefix add_suffix align asfreq asof at_time between_time bfill
    combine_first copy drop droplevel dropna explode ffill fillna filter get head infer_objects item items iterrows
    itertuples join mask melt merge pivot reindex reindex_like rename rename_axis reorder_levels repeat reset_index
    select_dtypes set_axis set_index shift sort_index squeeze stack swaplevel tail take to_dict to_frame to_list
    to_period to_timestamp tolist transpose truncate tz_convert tz_localize unstack values where xs
    """
)
def move(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    return paired(call.value, call.on(shadow_of))


def construct(call: Call, /, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    """Constructors, and the functions of pandas that join or reshape tables."""
    return paired(call.value, call.func(*shadow_of(args), **shadow_of(kwargs)))


def as_nest(value: Any) -> Any:
    """A constructor's data in lists and dicts, where traced values can be found."""
    if isinstance(value, Iterator | deque | ValuesView | ItemsView):
        value = list(value)
    elif type(value) is np.ndarray and value.dtype == object and any(map(is_traced, value.flat)):
        value = value.tolist()
    elif is_array_subclass(type(value)) and not np.ma.isMaskedArray(value) and is_live(adopt(bare(value))):
        value = adopt(bare(value))
    if isinstance(value, dict):
        return {key: as_nest(item) if isinstance(item, dict | deque) else item for key, item in value.items()}
    if type(value) is list and value and dataclasses.is_dataclass(value[0]):
        rows = [{field.name: getattr(row, field.name) for field in dataclasses.fields(row)} for row in value]
        return rows if plain(rows) is not rows else value
    return value


@TABLE_RULES("to_numpy")
def to_numpy(call: Call, table: Any, dtype: Any = None, copy: bool = False, *args: Any, **kwargs: Any) -> Any:
    if call.value.dtype.kind in "iub" and "f" in kinds(table):
        return flat(call, table)
    return paired(call.value, shadow_of(table).to_numpy(None, False, *shadow_of(args), **shadow_of(kwargs)))


@TABLE_RULES("astype convert_dtypes")
def astype(call: Call, table: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Text keeps its numbers, in case it is parsed back."""
    shadow = widened(call.value)
    for i, (old, before, after) in enumerate(zip(columns(shadow_of(table)), kinds(table), kinds(shadow), strict=True)):
        if after == "b" or (after in "iu" and before not in "iu"):
            steering(table)
        elif is_number(entries(old)).any():
            shadow = with_column(shadow, i, old.to_numpy())
    return paired(call.value, shadow)


@TABLE_RULES("replace")
def replace(call: Call, table: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_held(table):
        return move(call)
    if shadow_of((args, kwargs)) != plain((args, kwargs)):
        raise Unsupported
    new = entries(call.value)
    kept = np.where(entries(plain(table)) == new, entries(shadow_of(table)), new)
    return paired(call.value, shadow_with(call.value, kept, "f"))


@TABLE_RULES("sort_values nlargest nsmallest drop_duplicates query sample")
def choose_rows(call: Call, table: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The values choose the rows, so the shadow takes the same ones."""
    real, shadow, value = steering(table), shadow_of(table), call.value
    steering((args, kwargs))
    if real.index.is_unique and not kwargs.get("ignore_index"):
        rows = real.index.get_indexer(value.index)
    elif call.name != "sample":
        options = {key: option for key, option in plain(kwargs).items() if key != "ignore_index"}
        rows = call.func(real.reset_index(drop=True), *plain(args), **options).index
    else:
        raise Unsupported("its rows can't be told apart")
    shadow = shadow.take(rows).set_axis(value.index)
    return paired(value, shadow if shadow.ndim == 1 or shadow.columns.equals(value.columns) else shadow[value.columns])


@TABLE_RULES("all any argmax argmin argsort between duplicated equals idxmax idxmin isin nunique rank")
@GROUP_RULES("all any idxmax idxmin nunique rank")
def flat(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    steering((args, kwargs))
    return call.value


@TABLE_RULES("count first_valid_index isna isnull last_valid_index memory_usage notna notnull")
@GROUP_RULES("count cumcount ngroup size")
def without_values(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    return call.value


def as_holder(table: Any) -> Any:
    """`table` as a holder, so that its methods take traced arguments without the call hook."""
    return hold(table, table) if type(table) in (pd.Series, pd.DataFrame) else table
