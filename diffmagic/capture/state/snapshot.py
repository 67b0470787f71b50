"""Remembering the state that a cell can reach, so that a run can be taken back."""

import contextlib
import functools
import io
import operator
from collections import deque
from collections.abc import Iterator
from types import CellType
from typing import Any

from diffmagic.capture.packages.search import is_small
from diffmagic.capture.state.walk import Walk
from diffmagic.core import device
from diffmagic.core.adoption import ADAPTERS, bare
from diffmagic.core.interrupts import uninterrupted
from diffmagic.core.packages import is_array_subclass, is_followed
from diffmagic.core.randomness import SUBSTITUTES, is_generator, shared_generators
from diffmagic.core.values import is_array
from diffmagic.dispatch.registry import load_families
from diffmagic.model import tree

_ABSENT = object()
_MOST_OBJECTS = 10_000
_RESOURCES = ("_io", "_thread", "socket", "sqlite3", "threading")
_CACHED = type(functools.lru_cache(len))


class Snapshot(Walk):
    """Names, containers and attributes are always remembered; the entries of arrays only with `arrays`."""

    def __init__(self, arrays: bool = False) -> None:
        super().__init__()
        load_families()
        self._saved: dict[int, tuple[Any, Any]] = {}
        self.generators: list[Any] = shared_generators()
        self.unreadable: list[Any] = []  # generators that can only be reseeded
        self.iterators: list[Any] = []  # these can't be put back
        self._copy_arrays = arrays
        self._caches: list[Any] = []
        self._arrays: dict[int, tuple[Any, Any]] = {}
        self._holders: list[tuple[Any, Any, list[tuple[Any, Any]]]] = []
        self._names_before: dict[tuple[int, str], Any] = {}

    def convert(self, value: Any) -> Any:
        if self._copy_arrays and is_array(value) and device.writeable(value) and id(value) not in self._arrays:
            self._arrays[id(value)] = value, value.copy()
        elif (save := ADAPTERS[type(value)].save) and id(value) not in self._saved:
            self._saved[id(value)] = value, save(value)
        return value

    def opens(self, value: object) -> bool:
        """A registry is too large to keep, and an object with a lock or a file has a life of its own."""
        shared = any(type(part).__module__ in _RESOURCES for _, part in tree.slots(value))
        return is_followed(type(value)) and not shared and is_small(value, _MOST_OBJECTS)

    def holder(self, holder: object) -> None:
        if type(holder) is CellType:
            self._holders.append((holder, holder.cell_contents, []))
            return
        items = (
            dict(holder)
            if isinstance(holder, dict)
            else list(holder)
            if isinstance(holder, list | deque | set)
            else None
        )
        exact = type(holder) in (list, dict, set)
        self._holders.append(
            (holder, items, [] if exact else [s for s in tree.slots(holder) if type(s[0]) is tree.Attr])
        )

    def other(self, value: object) -> None:
        if isinstance(value, set):
            self.holder(value)
        elif is_array_subclass(type(value)):
            self.convert(bare(value))
        elif ADAPTERS[type(value)].save:
            self.convert(value)
        elif type(value) is _CACHED:
            self._caches.append(value)
            value.cache_clear()  # its results may come from other values of the parameters
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.iterators.append(value)
        elif is_generator(value) and all(value is not known for known in self.generators):
            self.generators.append(value)
        elif type(value) in SUBSTITUTES and value not in self.unreadable:
            self.unreadable.append(value)

    def reach_replaced(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        """Also remember values that the code replaces unread. An iterator among them can't be used up."""
        count = len(self.iterators)
        self.reach_names(namespace, names)
        del self.iterators[count:]

    def arrays(self) -> list[Any]:
        return [array for array, _ in self._arrays.values()]

    def _names(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        for name in names:
            self._names_before.setdefault((id(namespace), name), namespace.get(name, _ABSENT))
        super()._names(namespace, names)

    def restore(self) -> None:
        with uninterrupted():
            for array, before in self._arrays.values():
                if not (array == before).all():  # a write might go to disk
                    array[...] = before
            for cache in self._caches:
                cache.cache_clear()
            for _, put_back in self._saved.values():
                put_back()
            for (scope, name), value in self._names_before.items():
                namespace = self.scopes[scope][0]
                if value is _ABSENT:
                    namespace.pop(name, None)
                else:
                    namespace[name] = value
            for holder, items, attributes in self._holders:
                _refill(holder, items, attributes)

    def changes(self) -> Iterator[tuple[Any, Any, Any]]:
        """Each holder, key and value that differs from what was remembered. A list that changed has the key None."""
        for (scope, name), value in self._names_before.items():
            namespace = self.scopes[scope][0]
            if namespace.get(name, value) is not value:
                yield namespace, name, namespace[name]
        for holder, items, attributes in self._holders:
            if type(holder) is CellType:
                if holder.cell_contents is not items:
                    yield holder, tree.Attr("cell_contents"), holder.cell_contents
            elif type(holder) is list:
                if len(holder) != len(items) or any(map(operator.is_not, holder, items)):
                    yield holder, None, list(holder)
            else:
                before = dict(attributes) | (items if type(items) is dict else {})
                yield from ((holder, k, v) for k, v in tree.slots(holder) if before.get(k, _ABSENT) is not v)


def _refill(holder: Any, items: Any, attributes: list[tuple[Any, Any]]) -> None:
    if type(holder) is CellType:
        holder.cell_contents = items
        return
    if items is not None:
        now, before = (
            (holder, items) if type(items) is list else ([*holder, *holder.values()], [*items, *items.values()])
        )
        if len(now) != len(before) or any(map(operator.is_not, now, before)):
            holder.clear()
            (holder.extend if isinstance(holder, list | deque) else holder.update)(items)
    own = tree.own_dict(holder)
    if own is not holder:
        for name in set(own) - {key.name for key, _ in attributes}:
            del own[name]
    for key, value in attributes:
        with contextlib.suppress(AttributeError):
            tree.put(holder, key, value)
            continue
        own[key.name] = value  # the run deleted it
