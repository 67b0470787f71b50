"""Which calls of pandas can be recorded for replay, and what a replay must find unchanged in a table.

A recording keeps whatever pandas does with a shadow. That holds at other values if pandas goes only by labels,
constants and the places of NaNs, which `choices.missing` guards.
"""

import pickle
from typing import Any

import pandas as pd

from diffmagic import compat
from diffmagic.adapters.pandas import sharing
from diffmagic.adapters.pandas.choices import unrecordable
from diffmagic.adapters.pandas.holders import is_held, moves_in
from diffmagic.adapters.pandas.numbering import columns
from diffmagic.adapters.pandas.reductions import REDUCERS
from diffmagic.core.nests import Counterpart, nested_items, plain
from diffmagic.core.positions import USER_FILES
from diffmagic.core.values import is_array
from diffmagic.dispatch.registry import words
from diffmagic.dispatch.traits import is_repeatable

# Methods that can be recorded if only their own object holds traced values. An argument might serve as a key.
_OF_VALUES = frozenset(REDUCERS) | words("""
    T __copy__ __deepcopy__ __delitem__ __getitem__ __iter__ __round__ abs add_prefix add_suffix bfill copy count
    cumcount cummax cummin cumprod cumsum diff drop droplevel dropna expanding ffill first get_group groupby head isna
    isnull item items iterrows itertuples last ngroup notna notnull nth pct_change pop rename rename_axis resample
    reset_index rolling round select_dtypes size sort_index squeeze tail take to_dict to_frame to_list to_numpy tolist
    transpose values
""")
# Those whose arguments may be traced too.
_WITH_VALUES = words("""
    add agg aggregate apply assign clip corr cov div divide dot eq ewm fillna ge gt insert le lt mask mod mul multiply
    ne pipe pow radd rdiv rmod rmul rpow rsub rtruediv shift sub subtract transform truediv where
""")
_UNREPEATABLE = words("eval query sample")  # they draw, or read variables that only their text names
_JOINING = (pd.Series, pd.DataFrame, pd.concat)
_BUILT_IN = (abs, len, max, min, round, sum)
_INERT = words("boolean bytes complex date datetime decimal empty floating integer mixed-integer-float string time")


def check_method(name: str, receiver: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (
        name in _UNREPEATABLE
        or not _are_repeatable((args, kwargs))
        or not _ignores_values(name, receiver, args, kwargs)
    ):
        unrecordable(f"pandas's {name.strip('_')} can't be recorded")


def _ignores_values(name: str, receiver: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    given = moves_in((args, kwargs))
    if name == "map":  # a dict or a Series looks the entries up
        return not is_held(receiver) or any(map(callable, (*args, *kwargs.values())))
    if not (given or is_held(receiver)):
        return True
    if name == "__setitem__":
        key, table = args[0], plain(receiver)
        whole_column = table.ndim == 2 and type(key) is str and key not in table.index
        return not moves_in(key) and (whole_column or not sharing.watchers(table))
    return not kwargs.get("inplace") and (name in _WITH_VALUES or (name in _OF_VALUES and not given))


def check_update(table: Any) -> None:
    """Arrays that share a column learn of a write by comparing its entries before and after."""
    if sharing.watchers(plain(table)):
        unrecordable("a write to a column that an array shares can't be recorded")


def check_function(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not _are_repeatable((args, kwargs)) or (func not in _JOINING and moves_in((args, kwargs))):
        unrecordable(f"pandas's {func.__name__} can't be recorded")


def _are_repeatable(arguments: Any) -> bool:
    """Whether each function among them is one that the run follows, or that only computes."""
    for item in nested_items(arguments):
        if callable(item) and not isinstance(item, Counterpart | type):
            followed = hasattr(item, "__code__") and USER_FILES[item.__code__.co_filename]
            if not (followed or is_repeatable(item) or any(item is each for each in _BUILT_IN)):
                return False
    return True


def contents(value: Any) -> tuple[Any, ...] | None:
    """All that a table holds, as atoms and arrays of numbers. None if changes to it can't be seen."""
    if type(value) not in (pd.Series, pd.DataFrame):
        return None
    stores = [compat.stored(column) for column in columns(value)]
    extras = value.attrs, {name: part for name, part in vars(value).items() if not name.startswith("_")}
    if nested_items(extras) or any(map(_holds_objects, (*stores, *value.axes))):
        return None
    others = [None if is_array(store) else store for store in stores]
    name = value.name if value.ndim == 1 else None
    described = pickle.dumps((value.axes, name, extras, value.flags.allows_duplicate_labels, others))
    return described, *filter(is_array, stores)


def _holds_objects(store: Any) -> bool:
    """An object in a cell may have state and methods that no walk reaches."""
    if isinstance(store, pd.MultiIndex):
        return any(map(_holds_objects, store.levels))
    if isinstance(store.dtype, pd.CategoricalDtype):
        return _holds_objects(store.dtype.categories)
    return store.dtype == object and pd.api.types.infer_dtype(store) not in _INERT
