"""Containers: looking into them, changing them, and a picture of one that can be filled with other leaves."""

import copy
import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterator
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from diffmagic.model.labelled import labelled
from diffmagic.model.labels import is_dataset
from diffmagic.model.paths import Attr, Key, Path

SEQUENCES = (list, tuple, deque)


def slots(holder: Any) -> list[tuple[Key, Any]]:
    """The items and the attributes that a container or an object stores. No user code runs."""
    kind: Any = type(holder)
    found: list[tuple[Key, Any]] = []
    if issubclass(kind, dict):
        found += zip(list(dict.keys(holder)), list(dict.values(holder)), strict=False)  # a collection may change it
    elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
        found += zip(map(Attr, kind._fields), tuple.__iter__(holder), strict=False)
    elif base := next((base for base in SEQUENCES if issubclass(kind, base)), None):
        found += enumerate(base.__iter__(holder))
    attributes = own_dict(holder)
    if attributes is not holder:
        found += [(Attr(name), value) for name, value in attributes.items()]
    for key, member in _members(kind):
        try:
            found.append((key, member.__get__(holder)))
        except AttributeError:
            continue
    return found


@functools.lru_cache(256)
def _members(kind: type) -> list[tuple[Attr, Any]]:
    slotted = [vars(cls) for cls in kind.__mro__ if "__slots__" in vars(cls)]
    return [(Attr(name), each) for own in slotted for name, each in own.items() if type(each) is MemberDescriptorType]


def own_dict(holder: Any) -> dict[str, Any]:
    try:
        attributes = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def get(holder: Any, key: Key) -> Any:
    return getattr(holder, key.name) if isinstance(key, Attr) else holder[key]


def put(holder: Any, key: Key, value: Any) -> Any:
    """Store `value` past any guard of the holder's class. Returns the holder, or for a tuple its replacement."""
    kind = type(holder)
    if issubclass(kind, tuple) and not (isinstance(key, Attr) and key.name in own_dict(holder)):
        items = list(holder)
        items[getattr(kind, "_fields", ()).index(key.name) if isinstance(key, Attr) else key] = value
        made = tuple.__new__(kind, items)
        own_dict(made).update(own_dict(holder))
        return made
    if isinstance(holder, type) and isinstance(key, Attr):
        type.__setattr__(holder, key.name, value)
    elif not isinstance(key, Attr):
        base: Any = next((base for base in (dict, list, deque) if issubclass(kind, base)), kind)
        base.__setitem__(holder, key, value)
    elif key.name in own_dict(holder):
        own_dict(holder)[key.name] = value
    elif type(getattr(kind, key.name, None)) is MemberDescriptorType:
        object.__setattr__(holder, key.name, value)
    elif isinstance(holder, dict) and key.name in holder:  # a dict whose keys read as attributes
        dict.__setitem__(holder, key.name, value)
    else:
        owner = next((cls for cls in kind.__mro__ if key.name in vars(cls)), None)
        if owner is None or hasattr(vars(owner)[key.name], "__get__"):
            raise AttributeError(f"{key.name} is computed, not stored")
        type.__setattr__(owner, key.name, value)
    return holder


def replace(root: Any, path: Path, value: Any) -> tuple[Any, Key, Any, Any]:
    """Store `value` at `path`, rebuilding tuples on the way. Returns the changed holder, key, old and new value."""
    holders = [root]
    for key in path[:-1]:
        holders.append(get(holders[-1], key))
    for holder, key in zip(reversed(holders), reversed(path), strict=True):
        old, changed = get(holder, key), put(holder, key, value)
        if changed is holder:
            return holder, key, old, value
        value = changed
    raise TypeError("the root is immutable")


@dataclasses.dataclass(eq=False)
class Tree:
    """A value as it was when its parameters were collected. Only the way to a leaf has children."""

    value: Any
    leaf: str | None = None
    children: dict[Any, "Tree"] = dataclasses.field(default_factory=dict)
    keys: dict[Any, Key] = dataclasses.field(default_factory=dict)  # the keys of `children`, as they were written
    length: int = 0

    def __post_init__(self) -> None:
        self.length = len(self.value) if isinstance(self.value, SEQUENCES) else 0

    def canonical(self, key: Key) -> Key:
        """The one spelling of a key that has several."""
        if isinstance(key, Attr) and is_dataset(self.value) and key.name in self.value.variables:
            return key.name
        if type(key) is int and -self.length <= key < self.length:
            fields = getattr(type(self.value), "_fields", None)
            return Attr(fields[key]) if fields else key % self.length
        return key

    def child(self, key: Key) -> "Tree | None":
        return self.children.get(hashable(self.canonical(key)))

    def find(self, path: Path) -> "Tree | None":
        node: Tree | None = self
        for key in path:
            node = node and node.child(key)
        return node

    def nodes(self) -> Iterator["Tree"]:
        pending, seen = [self], set()
        while pending:
            node = pending.pop()
            if node not in seen:
                seen.add(node)
                yield node
                pending += reversed(node.children.values())

    def build(
        self,
        leaf: Callable[[str], Any],
        keep: bool = False,
        dress: Callable[[str, Any], Any] = labelled,
        made: dict["Tree", Any] | None = None,
    ) -> Any:
        """The same structure with `leaf(path)` at each leaf. What is no parameter becomes None, unless `keep`.

        `dress` gives each its labels.
        """
        if self.leaf is not None:
            return dress(self.leaf, leaf(self.leaf))
        made = {} if made is None else made
        if self in made:
            return made[self]
        if is_dataset(self.value):
            return self._dataset({key: child.build(leaf, keep, dress) for key, child in self.children.items()}, keep)
        if hasattr(self.value, "dtype") and not any(isinstance(key, Attr) for key in self.children):
            return self._array(leaf, keep)
        made[self] = shell = copy.copy(self.value) if keep else self._blank()
        for key, child in self.children.items():
            value = child.build(leaf, keep, dress, made)
            if type(shell) is SimpleNamespace and isinstance(key, Attr):
                setattr(shell, key.name, value)
            else:
                made[self] = shell = put(shell, key, value)
        return shell

    def _dataset(self, parts: dict[Any, Any], keep: bool) -> Any:
        """A dict, if some part is missing or has other dimensions, as a Jacobian has."""
        if not all(hasattr(part, "dims") for part in parts.values()):
            return parts
        return self.value.assign(parts) if keep else type(self.value)(parts)

    def _array(self, leaf: Callable[[str], Any], keep: bool) -> Any:
        """An array of which parts are leaves. The other entries are zero, unless `keep`; a part that is None is NaN."""
        whole = self.value * 1.0
        if not keep:
            whole[...] = 0
        for key, child in self.children.items():
            part = child.build(leaf, keep)
            if getattr(part, "ndim", 0) > child.value.ndim:  # a Jacobian's, which has more axes
                raise KeyError(f"only parts of this array are parameters, so ask for one of them: {child.leaf}")
            whole[self.keys[key]] = float("nan") if part is None else part
        return whole

    def _blank(self) -> Any:
        value, attributes = self.value, all(isinstance(key, Attr) for key in self.children)
        if isinstance(value, tuple):
            return tuple.__new__(type(value), [None] * self.length)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            blank = object.__new__(type(value))
            for each in dataclasses.fields(value):
                object.__setattr__(blank, each.name, None)
            for key in self.children:
                object.__setattr__(blank, key.name, None)
            return blank
        if attributes and not isinstance(value, (dict, *SEQUENCES)):
            return SimpleNamespace()
        if isinstance(value, SEQUENCES) and not any(isinstance(key, Attr) for key in self.children):
            return [None] * self.length
        return _Mixed(dict.fromkeys(self.children)) if any(isinstance(key, Attr) for key in self.children) else {}


class _Mixed(dict[Any, Any]):
    """The structure of a container that has both items and attributes."""

    def __init__(self, keys: dict[Any, Any]) -> None:
        super().__init__({key: None for key in keys if not isinstance(key, Attr)})
        vars(self).update({key.name: None for key in keys if isinstance(key, Attr)})


def hashable(key: Key) -> Any:
    """A key with its slices spelled out, since Python 3.11 can't hash them."""
    if type(key) is tuple:
        return tuple(map(hashable, key))
    return ("slice", key.start, key.stop, key.step) if isinstance(key, slice) else key
