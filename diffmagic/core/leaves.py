"""Putting parameters on the tape."""

from typing import Any

import numpy as np

from diffmagic.core.adoption import adopt as adopt_array
from diffmagic.core.blocks import LONG, by_rows
from diffmagic.core.device import MODULES
from diffmagic.core.forms import Value
from diffmagic.core.guards import Guard, Guards
from diffmagic.core.layout import Layout, path_of
from diffmagic.core.nests import plain
from diffmagic.core.op import LEAF, WRITE, step_of
from diffmagic.core.tape import Step, open_tape
from diffmagic.core.values import Array, wrap
from diffmagic.model.findings import DiffmagicError


def argument(name: str, value: Value) -> tuple[Step, Any]:
    """A leaf with a copy of `value`, so that only what is handed the copy depends on it. Returns both."""
    tape, raw = open_tape(), plain(value)
    array = type(raw) in MODULES
    if array:
        long = type(raw) is np.ndarray and raw.size >= LONG and raw.dtype == float and raw.flags.c_contiguous
        raw = by_rows(np.positive, [raw], np.positive) if long else raw.copy("K")
    leaf = tape.add(LEAF, (name,), (step_of(value),), raw, True)
    traced = wrap(tape, raw, leaf)
    if array:
        traced._memory.guards = Guards(Guard(name, raw, leaf, False))
    return leaf, traced


def resident(name: str, array: Value, tentative: bool = False) -> Guard:
    """A leaf for an array where it lives, so that every alias and view of it depends on the leaf."""
    tape = open_tape()
    traced = adopt_array(array)
    if type(traced) is not Array or Layout(array, array).repeats():
        raise DiffmagicError(
            f"{name} is a broadcast or packed view, so its entries can't move one by one. Declare a copy: "
            f"{name} = {name}.copy()"
        )
    memory, array = traced._memory, traced._value
    guard = Guard(name, array, tape.add(LEAF, (name,), (), array, True), tentative)
    memory.guards = memory.guards or Guards()
    memory.guards.add(guard)
    memory.used = True
    tape.workspace.pinned.add(memory)
    if array is memory.root:
        memory.row = guard.leaf.index
        return guard
    before, memory.mixed = None if memory.row < 0 else tape.step(memory.row), True
    memory.row = tape.add(WRITE, (path_of(traced), ...), (before, guard.leaf), memory.root, True).index
    if not tentative:  # it never changes, so it needn't share the block's history
        guard.traced = wrap(tape, array, guard.leaf)
        guard.traced._memory.guards = Guards(guard)
    return guard
