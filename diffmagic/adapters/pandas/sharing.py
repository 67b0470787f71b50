"""Arrays that share their memory with a column."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.adoption import adopt
from diffmagic.core.indexing import setitem
from diffmagic.core.nests import nested_items
from diffmagic.core.op import step_of
from diffmagic.core.tape import open_tape
from diffmagic.core.values import Array, Memory, Scalar, is_array, subview, view, wrap
from diffmagic.dispatch.escapes import escape

_lent: weakref.WeakKeyDictionary[Memory, Any] = weakref.WeakKeyDictionary()  # a traced copy, and the view it stands for


def blocks(table: Any) -> list[Any]:
    """The arrays of numbers in which a plain Series or DataFrame keeps its entries."""
    return [block.values for block in table._mgr.blocks if is_array(block.values)]


def known(table: Any) -> list[Memory]:
    """The memories of traced arrays that a plain Series or DataFrame looks into."""
    found = (open_tape().workspace.owners.get(id(device.owner(block))) for block in blocks(table))
    return [memory for memory in found if memory is not None]


def shares(table: Any, array: Any) -> bool:
    return hasattr(type(table), "_from_mgr") and any(np.may_share_memory(array, block) for block in blocks(table))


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


@contextlib.contextmanager
def writing(table: Any, value: Any, sources: Any) -> Iterator[None]:
    """While pandas writes `value` into a plain table: show the tape what that does to the arrays that share it."""
    tape = open_tape()
    watched = [(memory, memory.root) for memory in known(table)]
    watched += [pair for pair in _lent.items() if shares(table, pair[1])]
    before = [seen.copy() for _, seen in watched]
    yield
    for (memory, seen), old in zip(watched, before, strict=True):
        changed = (seen != old) & ((seen == seen) | (old == old))
        if changed.any():
            new, steps = seen[changed], [step for step in map(step_of, nested_items(sources)) if step is not None]
            if type(value) is not Scalar:
                new = wrap(tape, new, escape(tape, "a write to a column", steps, new) if steps else None)
            memory.root[...], foreign, memory.foreign = old, memory.foreign, False
            try:
                setitem(view(tape, memory, memory.root, ()), changed, value if type(value) is Scalar else new)
            finally:
                memory.foreign = foreign
