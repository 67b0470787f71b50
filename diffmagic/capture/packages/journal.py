"""What followed code has changed: so that a failed call can be taken back, and no tracer is left behind."""

import gc
import sys
from collections import OrderedDict, deque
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
        self.follows_all = False  # also the inner calls that no traced value enters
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


def _base(holder: object) -> Any:
    """The built-in container that a holder is, if any. A subclass's own methods must not run here."""
    return next((base for base in (OrderedDict, dict, list, set, deque) if issubclass(type(holder), base)), None)


def _contents(holder: Any) -> tuple[list[Any], dict[str, Any]]:
    """A holder's items, and its attributes by their names."""
    if type(holder) is CellType:
        return gc.get_referents(holder), {}  # it may be empty
    if isinstance(holder, type):
        return [], dict(vars(holder))
    base = _base(holder)
    items = [] if base is None else list(base.items(holder) if issubclass(base, dict) else base.__iter__(holder))
    slots = [] if type(holder) is base else tree.slots(holder)
    return items, {key.name: value for key, value in slots if type(key) is tree.Attr}


def _refill(holder: Any, before: tuple[list[Any], dict[str, Any]]) -> None:
    (items, attributes), base = before, _base(holder)
    if type(holder) is CellType:
        holder.cell_contents = items[0] if items else None
    elif base is not None and issubclass(base, dict):  # a module's variables must not be missing even for a moment
        for key in set(dict.keys(holder)) - {key for key, _ in items}:
            base.__delitem__(holder, key)
        for key, value in items:
            base.__setitem__(holder, key, value)
    elif base is not None:
        base.clear(holder)
        (set.update if base is set else base.extend)(holder, items)
    now, own = _contents(holder)[1], tree.own_dict(holder)
    kind: Any = type if isinstance(holder, type) else object
    for name in now.keys() - attributes.keys():
        own.pop(name) if name in own else kind.__delattr__(holder, name)
    for name in [name for name, value in attributes.items() if name not in now or now[name] is not value]:
        if kind is object and type(getattr(type(holder), name, None)) is not MemberDescriptorType:
            own[name] = attributes[name]
        else:
            kind.__setattr__(holder, name, attributes[name])
