"""What followed code has changed: so that a failed call can be taken back, and no tracer is left behind."""

import sys
from collections import deque
from typing import Any

from diffmagic.core import device
from diffmagic.core.indexing import setitem
from diffmagic.core.op import step_of
from diffmagic.core.randomness import Bookmark, shared_generators
from diffmagic.core.tape import Step
from diffmagic.core.values import Array
from diffmagic.model import tree

_MOST_BYTES = 2**26  # of arrays that are copied for one call
_FEWEST = 32


class Holders:
    """Objects by their identity, each with a note. One that nothing else refers to is let go before long."""

    def __init__(self) -> None:
        self.entries: dict[int, tuple[Any, Any]] = {}
        self._limit = _FEWEST

    def add(self, holder: object, note: object = None) -> None:
        if len(self.entries) >= self._limit:
            self.prune()
        self.entries[id(holder)] = holder, note

    def prune(self) -> None:
        self.entries[0] = object(), None  # it shows the count of an object that is only held here
        counts = {key: sys.getrefcount(entry[0]) for key, entry in list(self.entries.items())}
        self.entries = {key: self.entries[key] for key, count in counts.items() if count > counts[0]}
        self._limit = 2 * len(self.entries) + _FEWEST


class Journal:
    """The state from before one call, of all that the call has changed so far."""

    def __init__(self) -> None:
        self.holders = Holders()
        self.complete = True
        self.overwritten: list[Step] = []  # what the changed arrays had held
        self._arrays: dict[int, tuple[Array, Any]] = {}
        self._bytes = 0
        self._generators = {id(each): Bookmark([each]) for each in shared_generators()}

    def holder(self, holder: Any) -> None:
        if id(holder) not in self.holders.entries:
            base = next((base for base in (dict, list, set, deque) if isinstance(holder, base)), None)
            self.holders.add(holder, tree.slots(holder) if base is None else base(holder))

    def array(self, array: Array) -> None:
        if id(array._memory) in self._arrays and self._arrays[id(array._memory)][0]._value is array._value:
            return
        self._bytes += array._value.nbytes + 1000
        if self._bytes > _MOST_BYTES:
            self.complete = False
            self._arrays.clear()
        elif device.writeable(array._value):
            key = id(array._memory) if id(array._memory) not in self._arrays else -len(self._arrays)
            self._arrays[key] = array, array._value.copy()
            self.overwritten += filter(None, [step_of(array)])

    def generator(self, generator: object) -> None:
        if id(generator) not in self._generators:
            self._generators[id(generator)] = Bookmark([generator])

    def has_changed(self, value: object) -> bool:
        return id(value) in self.holders.entries or (type(value) is Array and id(value._memory) in self._arrays)

    def take_back(self) -> None:
        for array, before in reversed(self._arrays.values()):
            if array._value.tobytes() != before.tobytes():
                setitem(array, ..., before)
        for rewind in self._generators.values():
            rewind()
        for holder, before in self.holders.entries.values():
            if isinstance(holder, dict | list | set | deque):
                if isinstance(holder, dict):  # a module's variables must not be missing even for a moment
                    for key in holder.keys() - before.keys():
                        del holder[key]
                else:
                    holder.clear()
                (holder.extend if isinstance(holder, list | deque) else holder.update)(before)
                continue
            for key in {key for key, _ in tree.slots(holder)} - {key for key, _ in before}:
                object.__delattr__(holder, key.name)
            for key, value in before:
                if key.name in tree.own_dict(holder) or not hasattr(type(holder), key.name):
                    tree.own_dict(holder)[key.name] = value
                else:
                    tree.put(holder, key, value)
