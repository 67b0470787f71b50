"""What followed code has changed: so that a failed call can be taken back, and no tracer is left behind."""

import gc
import sys
from collections import deque
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MemberDescriptorType
from typing import Any

from diffmagic.core import device
from diffmagic.core.indexing import setitem
from diffmagic.core.nests import nested_items
from diffmagic.core.op import step_of
from diffmagic.core.randomness import Bookmark, shared_generators
from diffmagic.core.tape import Step
from diffmagic.core.values import Array, Memory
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
        """The entry at key 0 shows the reference count of an object that is held only here."""
        self.entries[0] = object(), None
        counts = {key: sys.getrefcount(entry[0]) for key, entry in list(self.entries.items())}
        self.entries = {key: self.entries[key] for key, count in counts.items() if count > counts[0]}
        self._limit = 2 * len(self.entries) + _FEWEST


class Journal:
    """The state from before one call, of all that the call has changed so far."""

    def __init__(self) -> None:
        self.holders = Holders()
        self.complete = True  # it can all be taken back
        self.overwritten: list[Step] = []  # what the changed arrays had held
        self.memories: set[Memory] = set()  # those from outside the run that it has written to
        self.callbacks: dict[CodeType, Callable[[], None]] = {}  # for each of the user's, what restores its state
        self._views: dict[int, tuple[Array, Any]] = {}  # each with a copy, in the order of their first changes
        self._bytes = 0
        self._generators: dict[int, Callable[[], None]] = {id(each): Bookmark([each]) for each in shared_generators()}

    def holder(self, holder: Any) -> None:
        if id(holder) not in self.holders.entries:
            self.holders.add(holder, _contents(holder))

    def array(self, array: Array) -> None:
        if id(array._value) in self._views or not device.writeable(array._value):
            return
        self._bytes += array._value.nbytes + 1000
        if self._bytes > _MOST_BYTES:
            self.complete = False
            self._views.clear()
        else:
            self._views[id(array._value)] = array, array._value.copy()
            self.overwritten += filter(None, [step_of(array)])

    def closure(self, func: Any) -> None:
        for cell in func.__closure__ or () if type(func) is FunctionType else ():
            self.holder(cell)

    def generator(self, generator: object) -> None:
        if id(generator) not in self._generators:
            self._generators[id(generator)] = Bookmark([generator])

    def has_changed(self, value: object) -> bool:
        if type(value) is Array:
            return not self.complete or any(array._memory is value._memory for array, _ in self._views.values())
        return id(value) in self.holders.entries

    def stored(self) -> list[Step]:
        """The moving values that the call has put in holders."""
        steps = []
        for holder, before in self.holders.entries.values():
            old = set(map(id, nested_items(before)))
            steps += [step_of(item) for item in nested_items(_contents(holder)) if id(item) not in old]
        return [step for step in steps if step is not None and step.live]

    def take_back(self) -> None:
        for array, before in reversed(self._views.values()):
            if array._value.tobytes() != before.tobytes():
                setitem(array, ..., before)
        for rewind in (*reversed(self.callbacks.values()), *self._generators.values()):
            rewind()
        for holder, before in self.holders.entries.values():
            _refill(holder, before)


def _contents(holder: Any) -> Any:
    """A container's items, or an object's attributes by their names."""
    if type(holder) is CellType:
        return tuple(gc.get_referents(holder))  # it may be empty
    if isinstance(holder, list | set | deque):
        return list(holder)
    if isinstance(holder, dict | type):
        return dict(holder if isinstance(holder, dict) else vars(holder))
    return {key.name: value for key, value in tree.slots(holder) if type(key) is tree.Attr}


def _refill(holder: Any, before: Any) -> None:
    if type(before) is tuple:
        holder.cell_contents = before[0] if before else None
        return
    if type(before) is list:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(before)
        return
    now, own = _contents(holder), holder if isinstance(holder, dict) else tree.own_dict(holder)
    base: Any = type if isinstance(holder, type) else object
    for key in now.keys() - before.keys():
        own.pop(key) if key in own else base.__delattr__(holder, key)
    for key in [key for key, value in before.items() if key not in now or now[key] is not value]:
        if own is holder or (base is object and type(getattr(type(holder), key, None)) is not MemberDescriptorType):
            own[key] = before[key]
        else:
            base.__setattr__(holder, key, before[key])
