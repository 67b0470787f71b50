"""Giving parameters other values, in such a way that their aliases follow."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from diffmagic import compat
from diffmagic.capture.programs import Program
from diffmagic.capture.state.parameters import Leaf, Parameters
from diffmagic.capture.state.walk import Walk
from diffmagic.core import device
from diffmagic.core.interrupts import uninterrupted
from diffmagic.core.values import is_array
from diffmagic.model import tree
from diffmagic.model.findings import DiffmagicError
from diffmagic.model.labelled import labelled, labels_at
from diffmagic.model.labels import Dimensions, Masked, Table, is_table


class Assignment:
    """Sets leaves, and can set them back. A float array is written in place, and any other leaf is rebound.

    A Series or a DataFrame stays the same object, but gets new memory: pandas may share the old with its copies.
    """

    def __init__(self, program: Program, parameters: Parameters) -> None:
        self._program, self._namespace = program, parameters.namespace
        self._leaves = {leaf.name: leaf for leaf in parameters.leaves}
        self._now, self._tree = parameters.values(), parameters.tree
        self._objects = {leaf.name: leaf.labelled for leaf in parameters.leaves if leaf.labelled is not None}
        self._entries: dict[str, Any] = {}  # of the arrays that were written in place, from before
        self._tables: dict[str, Any] = {}  # the same for tables

    def set(self, values: Mapping[str, Any]) -> None:
        arrays = [leaf.value for leaf in self._leaves.values() if is_array(leaf.value)]
        owners = {id(device.owner(array)) for array in arrays}
        values = {k: v.copy() if is_array(v) and id(device.owner(v)) in owners else v for k, v in values.items()}
        with uninterrupted():
            for name, value in values.items():
                leaf = self._leaves[name]
                _require_shape(leaf, value)
                if is_table(leaf.labelled):
                    self._refill(leaf, value)
                    continue
                if _fits(leaf.value, value):
                    if name not in self._entries:
                        self._entries[name] = leaf.value.copy()
                    leaf.value[...] = device.module_of(leaf.value).asarray(value) if is_array(value) else value
                    value = leaf.value
                self._rebind(leaf, value)

    def _refill(self, leaf: Leaf, entries: Any) -> None:
        if leaf.name not in self._tables:
            self._tables[leaf.name] = leaf.labelled.copy(deep=False)
        compat.become(leaf.labelled, labelled(leaf.name, np.asarray(device.to_host(entries))))

    def _rebind(self, leaf: Leaf, value: object) -> None:
        old = self._now[leaf.name]
        if value is old:
            return
        before, after = old, value
        if leaf.labelled is not None:
            before, after = (
                self._objects[leaf.name],
                leaf.labelled if value is leaf.value else labelled(leaf.name, value),
            )
        if is_array(old) or leaf.labelled is not None:
            self._program.walk(_Substitution(leaf.name, old, before, before))
            self._program.walk(_Substitution(leaf.name, old, before, after))
        for path in (leaf.path, *leaf.aliases):
            tree.replace(self._namespace, path, after)
        self._objects[leaf.name] = after
        self._now[leaf.name] = value

    def undo(self) -> None:
        with uninterrupted():
            for name, entries in self._entries.items():
                self._leaves[name].value[...] = entries
            for name, table in self._tables.items():
                compat.become(self._leaves[name].labelled, table)
            for leaf in self._leaves.values():
                self._rebind(leaf, leaf.value)

    def reclaim(self, names: Collection[str] | None = None) -> None:
        """Undo, and also put back whatever other code has rebound on the way to these leaves, or to all."""
        with uninterrupted():
            self.undo()
            stored: dict[int, dict[Any, Any]] = {}
            for leaf in (leaf for leaf in self._leaves.values() if names is None or leaf.name in names):
                for path in (leaf.path, *leaf.aliases):
                    holder, node = self._namespace, self._tree
                    for key in path:
                        if (child := node.child(key)) is None or is_array(holder):
                            break
                        if id(holder) not in stored:
                            stored[id(holder)] = dict(tree.slots(holder))
                        if stored[id(holder)].get(tree.hashable(key), child.value) is not child.value:
                            tree.put(holder, key, child.value)
                        holder, node = child.value, child


def _require_shape(leaf: Leaf, value: Any) -> None:
    if isinstance(labels_at(leaf.name), Table | Dimensions | Masked) and np.shape(value) != np.shape(leaf.value):
        raise DiffmagicError(
            f"{leaf.name} has labels for the shape {np.shape(leaf.value)}, but its new value has {np.shape(value)}."
        )


def _fits(target: Any, value: Any) -> bool:
    if not is_array(target) or not device.writeable(target) or target.shape != np.shape(value):
        return False
    kinds = np.result_type(value).kind, target.dtype.kind
    return kinds[1] == "c" or (kinds[1] == "f" and kinds[0] != "c") or np.can_cast(np.result_type(value), target.dtype)


class _Substitution(Walk):
    """Puts an array or a labelled object in the place of another, wherever that is reached.

    `entries` are the old one's. With the old one for the new, it only checks that it can.
    """

    def __init__(self, name: str, entries: object, old: object, new: object) -> None:
        super().__init__()
        self._name, self._entries, self._old, self._new = name, entries, old, new

    def _visit(self, value: Any) -> Any:
        return self._new if value is self._old else super()._visit(value)

    def convert(self, value: object) -> Any:
        if is_array(value) and is_array(self._entries) and device.overlap(value, self._entries):
            raise DiffmagicError(
                f"The new value of {self._name} doesn't fit into its array, and the cell also reads a view of that "
                f"array. Make {self._name} a writable float array of the same shape, and make the view again."
            )
        return value


@contextlib.contextmanager
def assigned(program: Program, parameters: Parameters, values: Mapping[str, Any]) -> Iterator[None]:
    assignment = Assignment(program, parameters)
    try:
        assignment.set(values)
        yield
    finally:
        assignment.undo()
