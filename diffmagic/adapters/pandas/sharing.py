"""Arrays that share their memory with a column."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from diffmagic import compat
from diffmagic.core.adoption import adopt
from diffmagic.core.indexing import setitem
from diffmagic.core.tape import open_tape
from diffmagic.core.values import Array, Memory, Scalar, is_array, subview, view
from diffmagic.dispatch.effects import escaped, known_memory, steps_in

_lent: weakref.WeakKeyDictionary[Memory, Any] = weakref.WeakKeyDictionary()  # a traced copy, and the view it stands for


def blocks(table: Any) -> list[Any]:
    """The arrays of numbers in which a plain Series or DataFrame keeps its entries."""
    return list(filter(is_array, compat.blocks(table)))


def known(table: Any) -> list[Memory]:
    """The memories of traced arrays that a plain Series or DataFrame looks into."""
    return [memory for memory in map(known_memory, blocks(table)) if memory is not None]


def shares(table: Any, array: Any) -> bool:
    return issubclass(type(table), pd.Series | pd.DataFrame) and any(
        np.may_share_memory(array, block) for block in blocks(table)
    )


def constant(array: Any, table: Any) -> Any:
    """An array of constants from a plain table. If the table still reads it, traced values can't be written to it."""
    traced = adopt(array)
    if type(traced) is Array and shares(table, array):
        traced._memory.foreign = True
    return traced


def lent(real: Any, copy: Any) -> Any:
    """What to give for `real`, a view of a column: a traced copy, which follows the column and can't be written to."""
    if real.base is None:
        return copy
    _lent[copy._memory] = real
    shown = copy._value.view()
    shown.flags.writeable = False
    return subview(copy, shown)


def watchers(table: Any) -> list[tuple[Memory, Any]]:
    """Each traced memory that a write to a plain table may change, and where the table has its entries."""
    copies = [pair for pair in _lent.items() if shares(table, pair[1])]
    return [(memory, memory.root) for memory in known(table)] + copies


@contextlib.contextmanager
def writing(table: Any, value: Any, sources: Any) -> Iterator[None]:
    """While pandas writes `value` into a plain table: show the tape what that does to the arrays that share it."""
    watched = watchers(table)
    before = [seen.copy() for _, seen in watched]
    yield
    for (memory, seen), old in zip(watched, before, strict=True):
        changed = (seen != old) & ((seen == seen) | (old == old))
        if changed.any():
            new = value if type(value) is Scalar else escaped(seen[changed], "a write to a column", steps_in(sources))
            memory.root[...], foreign, memory.foreign = old, memory.foreign, False
            try:
                setitem(view(open_tape(), memory, memory.root, ()), changed, new)
            finally:
                memory.foreign = foreign
