"""Putting each leaf on the tape in its place, and telling afterwards which of them were only working storage."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffmagic.capture.state.parameters import Leaf, Parameters
from diffmagic.capture.state.swap import Swap
from diffmagic.core import device
from diffmagic.core.adoption import ADAPTERS, adopt
from diffmagic.core.graph import operands
from diffmagic.core.guards import Guard
from diffmagic.core.leaves import argument, resident
from diffmagic.core.nests import plain
from diffmagic.core.packages import is_array_subclass
from diffmagic.core.relocation import require_host
from diffmagic.core.tape import Step, Tape, open_tape
from diffmagic.core.values import UNREAD, Array, is_array, view
from diffmagic.model import tree
from diffmagic.model.findings import DiffmagicError
from diffmagic.model.labelled import labels_at
from diffmagic.model.labels import Table, entries_of, layers
from diffmagic.model.paths import Path


@dataclass
class _Installed:
    step: Step
    traced: Any  # what was put at the leaf's own path, if anything
    guard: Guard | None = None


def install(leaf: Leaf, parameters: Parameters, swap: Swap) -> _Installed:
    if leaf.labelled is not None:
        return _inside(leaf, swap, parameters.automatic)
    if not is_array(leaf.value):
        installed = _Installed(*argument(leaf.name, leaf.value))
    else:
        guard = resident(leaf.name, leaf.value, parameters.automatic)
        installed = _Installed(guard.leaf, None, guard)
        if leaf.named or len(leaf.path) == 1:
            return installed  # the walk finds it by its memory
        shared = adopt(leaf.value)  # a wrapper of its own tells whether the array is read at this path
        installed.traced = view(shared._tape, shared._memory, shared._value, shared._path)
    try:
        swap.place(parameters.namespace, leaf.path, installed.traced)
        if _at(parameters, leaf.path) is not installed.traced:
            raise AttributeError("it is computed, not stored")
    except (AttributeError, TypeError, ValueError) as error:
        if installed.guard is None:
            raise DiffmagicError(
                f"{leaf.name} can't be a parameter: {error}. Declare the variable or attribute that holds the number."
            ) from None
        installed.traced = None
    return installed


def _inside(leaf: Leaf, swap: Swap, tentative: bool) -> _Installed:
    """A labelled object stays where it is, so that all its names follow. Only its entries go on the tape."""
    if (trace := ADAPTERS[type(leaf.labelled)].trace) is not None:
        step, entries = argument(leaf.name, leaf.value)
        trace(leaf.labelled, entries)
        return _Installed(step, None)
    for kind in filter(is_array_subclass, map(type, layers(leaf.labelled))):
        require_host(open_tape(), kind)
    swap.reach(leaf.labelled)
    if is_array(leaf.value):
        guard = resident(leaf.name, leaf.value, tentative)
        return _Installed(guard.leaf, None, guard)
    installed, holder = _Installed(*argument(leaf.name, leaf.value)), layers(leaf.labelled)[-2]
    key = next((key for key, item in tree.slots(holder) if item is leaf.value), None)
    if key is None:
        raise DiffmagicError(f"{leaf.name} can't be a parameter: its number is computed, not stored.")
    swap.place(holder, (key,), installed.traced)
    return installed


def _at(parameters: Parameters, path: Path) -> Any:
    value: Any = parameters.namespace
    with contextlib.suppress(LookupError, AttributeError, TypeError):
        for key in path:
            value = tree.get(value, key)
        return value
    return None


def drop_state(parameters: Parameters, installed: dict[Leaf, _Installed], tape: Tape, result: Step | None) -> None:
    """Skip the leaves that the run has shown to be working storage."""
    consumed: np.ndarray | None = None
    for leaf, each in installed.items():
        if each.guard is not None and each.guard.written:
            parameters.skip(leaf, "the cell writes to it")
        elif each.traced is not None and leaf.labelled is None and not leaf.named and len(leaf.path) > 1:
            if _at(parameters, leaf.path) is each.traced:
                continue
            if each.guard is not None:
                kept = any(plain(_at(parameters, path)) is leaf.value for path in leaf.aliases if len(path) == 1)
                read = each.traced._version != UNREAD or kept or _moved(parameters, leaf)
            else:
                consumed = operands(tape) if consumed is None else consumed
                read = consumed[each.step.index] or each.step == result
            if not read:
                parameters.skip(leaf, "state: the cell replaces it before reading it")


def rebound(parameters: Parameters, installed: dict[Leaf, _Installed]) -> list[Leaf]:
    """The leaves at whose paths the run has left something else."""

    def kept(leaf: Leaf) -> bool:
        now = _at(parameters, leaf.path)
        if isinstance(labels_at(leaf.name), Table):
            return now is leaf.labelled and _has_entries(plain(now), leaf.value)
        if leaf.labelled is not None:
            now = entries_of(now)
            if is_array(leaf.value):
                homes = leaf.value, getattr(installed[leaf].guard, "array", leaf.value)  # `--device` makes a copy
                return is_array(plain(now)) and any(not x.size or device.overlap(plain(now), x) for x in homes)
        if not is_array(leaf.value):
            return now is installed[leaf].traced
        return plain(now) is leaf.value or (type(now) is Array and _shows(now, installed[leaf].guard))

    return [leaf for leaf in parameters.leaves if not kept(leaf) and not _is_entry(parameters, leaf)]


def _has_entries(table: Any, entries: np.ndarray) -> bool:
    return bool(table.shape == entries.shape and np.all((table.to_numpy() == entries) | np.isnan(entries)))


def _shows(array: Array, guard: Guard | None) -> bool:
    return guard is not None and array._value is guard.array


def _is_entry(parameters: Parameters, leaf: Leaf) -> bool:
    """Whether a leaf is part of an array, which is made anew each time that it is looked up."""
    node = parameters.tree.find(leaf.path[:-1])
    return node is not None and is_array(node.value)


def _moved(parameters: Parameters, leaf: Leaf) -> bool:
    """Whether the leaf's container is gone altogether, as when its name is rebound."""
    node = parameters.tree.find(leaf.path[:-1])
    holder = _at(parameters, leaf.path[:-1])
    return node is not None and holder is not node.value and not isinstance(holder, tuple)
