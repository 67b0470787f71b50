"""Changing a Series or a DataFrame in place."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from diffmagic import compat
from diffmagic.adapters.pandas import loops, sharing
from diffmagic.adapters.pandas.calls import Call, quietly
from diffmagic.adapters.pandas.holders import PAIRS, TABLES, is_held, paired, promote, shadow_of
from diffmagic.adapters.pandas.numbering import columns, entries, is_number, number, widened, with_column
from diffmagic.core.nests import plain
from diffmagic.dispatch.effects import escaped, steps_in

NAMES = frozenset(["__delitem__", "__setattr__", "__setitem__", "insert", "isetitem", "pop", "update"])
_BEFORE_3 = int(pd.__version__.partition(".")[0]) < 3
# Without copy-on-write, tables may be views of each other. These are the ones that the run has seen.
SEEN: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def has_views() -> bool:
    return _BEFORE_3 and pd.options.mode.copy_on_write is not True


def write(call: Call, table: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make the same write to the shadow."""
    shadow = shadow_of(table) if is_held(table) else plain(table).copy()
    narrow = any(block.dtype.kind == "f" and block.itemsize < 8 for block in sharing.blocks(shadow))
    if narrow and not (shadow.ndim == 2 and args and type(args[0]) is str and args[0] not in shadow.index):
        shadow = widened(shadow)  # the write is to entries, not of a whole column
    shadow_args, shadow_kwargs = shadow_of((args, kwargs))
    _write_real(call, table, args[-1] if call.name == "__setitem__" else None)
    with quietly():
        taken = call.func(shadow, *shadow_args, **shadow_kwargs)
        promote(table, shadow)
        _mark_views(table)
        return paired(call.value, taken)


def overwrite(result: Any) -> Callable[..., Any]:
    """The rule for a call that turns its table into `result`."""

    def rule(call: Call, table: Any, /, *args: Any, **kwargs: Any) -> Any:
        shadow = shadow_of(result).copy()
        _write_real(call, table, None)
        real = plain(table)
        with quietly():
            promote(
                table,
                shadow if shadow.index.equals(real.index) and shadow.shape == real.shape else shadow.reindex_like(real),
            )
            _mark_views(table)
        return None if call.value is None else table

    return rule


def _write_real(call: Call, table: Any, value: Any) -> None:
    call.target = table
    with sharing.writing(plain(table), value, (call.args, call.kwargs)):
        call.value  # noqa: B018


def _mark_views(table: Any) -> None:
    """Loops and other tables that show the written entries have values that their shadows know nothing of."""
    loops.note_write(table)
    if not has_views():
        return
    real = plain(table)
    others = [*SEEN.values(), *(pair.holder() for pair in list(PAIRS.values()) if isinstance(pair.real, TABLES))]
    others = [other for other in others if other is not table and _overlap(sharing.blocks(real), plain(other))]
    if others:
        both = zip(columns(real), columns(shadow_of(table)), strict=True)
        written = [column.to_numpy() for column, shadow in both if is_number(entries(shadow)).any()]
        for other in others:
            for i, column in enumerate(columns(plain(other))):
                if _overlap(written, column):
                    sources, hint = steps_in((table, other)), "use df.loc[rows, column] = ..."
                    numbers = number(escaped(entries(column).copy(), "a write through a view", sources, hint), own=True)
                    promote(other, with_column(shadow_of(other).copy(), i, numbers))


def _overlap(arrays: list[Any], table: Any) -> bool:
    return any(np.shares_memory(array, block) for array in arrays for block in sharing.blocks(table))


def save(table: Any) -> Callable[[], None]:
    """What puts a table back as it is now, in the same memory: a parameter may be a view of a column."""
    shallow = table.copy(deep=False)
    contents = [(block, block.copy()) for block in sharing.blocks(table) if has_views() and block.flags.writeable]

    def restore() -> None:
        for block, before in contents:
            block[...] = before
        compat.become(table, shallow)

    return restore
