"""Traced values inside lists, tuples, dicts, slices and libraries' objects."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from diffmagic.core import machine
from diffmagic.core.forms import SCALAR_LIKES
from diffmagic.core.values import Array, Scalar, is_traced

ATOMS = frozenset([*SCALAR_LIKES, str, bytes, type(None), range, type(Ellipsis), type, np.str_])


class Counterpart:
    """Stands for a library's object that holds traced values: a spline, a sparse matrix, a frozen distribution."""

    def _plain(self) -> Any:
        """The library's own object, with the present values."""
        raise NotImplementedError

    def _parts(self) -> Any:
        """The traced values inside, in any nest of lists, tuples and dicts."""
        raise NotImplementedError

    def _array(self) -> Any:
        """The object as NumPy would read it, as a plain or traced array."""
        return np.asarray(self)


def rebuild(original: Any, items: list[Any]) -> Any:
    """A tuple of the same type as `original`, with other items."""
    if type(original) is tuple:
        return tuple(items)
    made = tuple.__new__(type(original), items)
    if hasattr(original, "__dict__"):
        made.__dict__.update(original.__dict__)
    return made


def nested_map(convert: Callable[[Any], Any], value: object) -> Any:
    """Apply `convert` to all but the atoms in a nest of lists, tuples, dicts and slices. Unchanged parts are kept."""
    unfinished: dict[int, tuple[Any, Any, Iterator[Any], list[Any]]] = {}  # a stack, since nests may be deep or cyclic
    nest, old = None, (value,)
    rest: Iterator[Any] = iter(old)
    new: list[Any] = []
    while True:
        for item in rest:
            kind = type(item)
            if kind in ATOMS:
                new.append(item)
            elif kind is Array or kind is Scalar or (parts := _nested_parts(item)) is None:
                new.append(convert(item))
            elif id(item) in unfinished or is_flat(parts):
                new.append(item)
            else:
                unfinished[id(item)] = nest, old, rest, new
                nest, old, rest, new = item, parts, iter(parts), []
                break
        else:
            if not unfinished:
                return new[0]
            done = _refilled(nest, new) if any(map(operator.is_not, old, new)) else nest
            nest, old, rest, new = unfinished.popitem()[1]
            new.append(done)


def _nested_parts(value: Any) -> Any:
    kind = type(value)
    if kind is list or kind is tuple:
        return value
    if issubclass(kind, tuple):  # its own methods must not run here
        return list(tuple.__iter__(value))
    return value.values() if kind is dict else (value.start, value.stop, value.step) if kind is slice else None


def _refilled(nest: Any, parts: list[Any]) -> Any:
    kind = type(nest)
    if kind is dict:
        return dict(zip(nest, parts, strict=True))
    return parts if kind is list else slice(*parts) if kind is slice else rebuild(nest, parts)


def is_flat(parts: Any) -> bool:
    """Whether a collection holds nothing but atoms."""
    for part in parts:  # noqa: SIM110  (a generator would be slow to compile)
        if type(part) not in ATOMS:
            return False
    return True


def nested_items(value: Any) -> list[Any]:
    """All but the atoms in such a nest, looking into counterparts and object arrays too."""
    pending, seen, found = [value], set(), []
    while pending:
        item = pending.pop()
        kind = type(item)
        if kind is Array or kind is Scalar:
            found.append(item)
        elif kind in ATOMS:
            continue
        elif kind is list or kind is dict or issubclass(kind, tuple):
            inner = item if kind is list or kind is tuple else _nested_parts(item)
            if id(item) not in seen and not is_flat(inner):
                seen.add(id(item))
                pending.extend(reversed(inner))
        elif kind is slice:
            pending += [item.start, item.stop, item.step]
        else:
            found.append(item)
            if issubclass(kind, Counterpart):
                pending.append(item._parts())
            elif kind is np.ndarray and item.dtype == object:
                pending.extend(item.flat)
    return found


def _plain_item(value: Any) -> Any:
    kind = type(value)
    if kind is Array or kind is Scalar:
        return value._value
    if kind is np.ndarray and value.dtype == object and any(map(is_traced, value.flat)):
        value = value.copy()
        for index, item in np.ndenumerate(value):
            value[index] = plain(item)
    return value._plain() if issubclass(kind, Counterpart) else value


def plain(value: Any) -> Any:
    """`value` with every traced value in it replaced by what it stands for. Nothing is recorded."""
    kind = type(value)
    if kind is Array or kind is Scalar:
        return value._value
    return value if kind in ATOMS or machine.is_inexact(value) else nested_map(_plain_item, value)
