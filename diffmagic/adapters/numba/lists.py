"""Numba's typed list, when a run makes one."""

from collections.abc import MutableSequence
from typing import Any

import numba.typed

from diffmagic.core.adoption import Proxy, adopt, expose
from diffmagic.core.forms import Value
from diffmagic.core.nests import nested_items, nested_map, plain
from diffmagic.core.op import asarray, decide
from diffmagic.core.values import Array, Scalar
from diffmagic.dispatch.formulas import tie


class TypedList(Proxy, MutableSequence[Value]):
    """Each change goes to Numba's list, which casts it or refuses it, and to the traced `items`."""

    def __init__(self, original: Any, items: list[Value]) -> None:
        self._original = original
        self.hold(items)

    def hold(self, items: list[Value]) -> None:
        """Take `items` for what Numba's list has. Both then look into the same arrays."""
        self.items = list(map(_as_stored, items, self._original))
        for place, item in enumerate(self.items):
            if nested_items(plain(item)):
                self._original[place] = plain(item)

    def _parts(self) -> list[Value]:
        return self.items

    def _array(self) -> Value:
        return asarray(self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __eq__(self, other: object) -> bool:
        return self.items == (other.items if type(other) is TypedList else other)

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.items))}]"

    def __getitem__(self, key: Any) -> Any:
        return TypedList(self._original[key], self.items[key]) if type(key) is slice else self.items[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._original[plain(key)] = plain(value)
        stored = self._original[plain(key)]
        self.items[key] = list(map(_as_stored, value, stored)) if type(key) is slice else _as_stored(value, stored)

    def __delitem__(self, key: Any) -> None:
        del self._original[plain(key)], self.items[key]

    def insert(self, index: int, value: Value) -> None:
        place = len(range(len(self))[:index])
        self._original.insert(place, plain(value))
        self.items.insert(place, _as_stored(value, self._original[place]))

    def append(self, value: Value) -> None:
        self._original.append(plain(value))
        self.items.append(_as_stored(value, self._original[-1]))

    def copy(self) -> "TypedList":
        return TypedList(self._original.copy(), self.items)

    def sort(self, key: Any = None, reverse: bool = False) -> None:
        for place, item in enumerate(sorted(self.items, key=key, reverse=reverse)):
            self[place] = item


def followable(value: Any) -> Any:
    """A list that compiled code has made, in the form that can take in moving values."""
    return TypedList(value, list(value)) if type(value) is numba.typed.List else value


def _as_stored(item: Value, stored: Any) -> Value:
    if type(item) is Scalar:
        return tie(item, stored) if isinstance(stored, float | complex) else (decide(item), stored)[1]
    return stored if isinstance(item, int | float) else nested_map(_shared, item)


def _shared(item: Value) -> Value:
    item = followable(adopt(item))
    if type(item) is Array:
        expose(item)
    return item
