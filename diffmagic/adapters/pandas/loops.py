"""Loops that began over a table of constants, whose later entries may be overwritten with traced values on the way."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from diffmagic import compat
from diffmagic.adapters.pandas.holders import alias, is_held, paired_item, shadow_of
from diffmagic.adapters.pandas.numbering import columns
from diffmagic.core.nests import plain
from diffmagic.core.tape import current_tape, open_tape


class _Loop:
    """The array that a loop reads from, and its shadow once a table with traced values has written there."""

    def __init__(self, array: Any) -> None:
        self.array, self.tape = array, open_tape()
        self.shadow: Any = None
        _open.add(self)

    def item(self, i: int, real: Any) -> Any:
        if self.shadow is None:
            return real
        if self.shadow.ndim == 1:
            return paired_item(self.tape, real, self.shadow[i])
        return real[0], paired_item(
            self.tape, real[1], pd.Series(self.shadow[i], real[1].index, name=real[0], copy=True)
        )

    def follow(self, column: Any, shadow: Any) -> None:
        """Take the shadows of those entries that lie in `column`, which are found by their addresses."""
        offsets = np.tensordot(self.array.strides, np.indices(self.array.shape), 1)
        rows, rest = np.divmod(offsets + (self.array.ctypes.data - column.ctypes.data), column.strides[0])
        inside = (rest == 0) & (rows >= 0) & (rows < len(column))
        if self.shadow is None:
            self.shadow = self.array.astype(np.result_type(self.array, shadow))
        self.shadow[inside] = shadow[rows[inside]]


_open: weakref.WeakSet[_Loop] = weakref.WeakSet()


def watched(items: Iterator[Any], array: Any) -> Iterator[Any]:
    """`items`, which pandas takes one by one from `array`."""
    if current_tape() is None or type(array) is not np.ndarray or array.dtype.kind not in "fcO":
        return items
    return map(_Loop(array).item, itertools.count(), items)


def iterrows(table: Any) -> Iterator[Any]:
    """pandas's generator goes back to its table for each row, so it gets one that can't become a holder."""
    if is_held(table):
        yield from table.iterrows()
    else:
        yield from watched(alias(table).iterrows(), table.values if compat.is_one_block(table) else None)


def note_write(table: Any) -> None:
    """A holder has been changed in place."""
    if not _open:
        return
    for column, shadow in zip(columns(plain(table)), columns(shadow_of(table)), strict=True):
        stored = compat.stored(column)
        for loop in _open:
            if type(stored) is np.ndarray and np.may_share_memory(loop.array, stored):
                loop.follow(stored, shadow.to_numpy())
