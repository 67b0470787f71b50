"""Traced values, and the memory that arrays share. Their behaviour as numbers is in `protocols`."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from autograd.tracer import Box

from diffmagic.core import device
from diffmagic.core.device import MODULES
from diffmagic.core.tape import SCALAR_LIKES, Step, Tape, state
from diffmagic.core.threads import in_turn

# Versions that no memory has: nothing has looked at the array yet, or its step has yet to be worked out.
UNREAD, STALE = -1, -2


class Traced(Box):
    """Stands for a number or an array during a run. On any other tape, or none, it acts as its plain value."""

    __slots__ = ("_step", "_tape")
    _value: Any
    _step: Any
    _tape: Tape

    __init__ = object.__init__
    # isinstance, abstract base classes and `match` see the plain type.
    __class__ = property(lambda self: _apparent_type(self))


def _apparent_type(value: Traced) -> type:
    plain, sent = value._value, value._tape.device
    if sent is None or sent is np or type(plain) not in MODULES:
        return type(plain)
    return np.ndarray if plain.ndim else plain.dtype.type  # a NumPy cell that was sent to the GPU


class Scalar(Traced):
    """A Python or NumPy number that was computed on the tape."""

    __slots__ = ()


class Array(Traced):
    """A view into a `Memory`. It is *passive* while that holds only constants, and wrapped so that writes are seen.

    `_path` leads from the memory's root to this view, or is None until it is needed. `_step` is what the view held
    at `_version` of the memory.
    """

    __slots__ = ("_memory", "_path", "_version")
    _memory: "Memory"
    _path: tuple[Any, ...] | None
    _version: int


class Memory:
    """One block of entries. `step` made its present contents, and is None if they are constants."""

    __slots__ = ("__weakref__", "counted", "foreign", "fresh", "guards", "root", "step", "used", "version")

    def __init__(self, root: Any, step: Step | None) -> None:
        self.root = root
        self.step = step
        self.version = 0
        self.used = step is not None  # a step refers to these entries, so overwriting them must be logged
        self.fresh = True  # made by this run, or already backed up
        self.foreign = False  # other code may read or write it unseen
        self.guards: Guards | None = None
        self.counted = step is not None and step.out is root  # towards the tape's size

    def count(self, tape: Tape) -> None:
        """Note that the tape keeps this memory alive."""
        if not self.counted:
            self.counted = True
            tape.bytes += self.root.nbytes


class Guard:
    """Protects the entries of a parameter. A `tentative` parameter is given up at the first write instead."""

    __slots__ = ("array", "leaf", "name", "tentative", "traced", "written")

    def __init__(self, name: str, array: Any, leaf: Step, tentative: bool) -> None:
        self.name, self.array, self.leaf, self.tentative = name, array, leaf, tentative
        self.written = False
        self.traced: Array | None = None  # the parameter in a memory of its own, if it is part of a larger block


class Guards:
    """The parameters in one memory. There may be thousands, as when each row of an array is one."""

    def __init__(self, *guards: Guard) -> None:
        self.by_array = {id(guard.array): guard for guard in guards}
        self._index: tuple[list[Guard], np.ndarray] | None = None

    def add(self, guard: Guard) -> None:
        self.by_array[id(guard.array)], self._index = guard, None

    def near(self, array: Any) -> list[Guard]:
        """Those whose range of addresses meets that of `array`."""
        if len(self.by_array) == 1:
            shares = device.module_of(array).may_share_memory
            return [guard for guard in self.by_array.values() if shares(guard.array, array)]
        if self._index is None:
            guards = list(self.by_array.values())
            self._index = guards, np.transpose([device.extent(guard.array) for guard in guards]).copy()
        (guards, (starts, ends)), (start, end) = self._index, device.extent(array)
        return [guards[i] for i in np.flatnonzero((starts < end) & (ends > start))]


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


# Library types whose instances are wrapped on sight, as arrays are, and the function that wraps each.
ADOPTERS: dict[type, Callable[[Any], Any]] = {}
# For such a type that can be changed in place: given an instance, the function that puts it back as it is now.
SAVERS: dict[type, Callable[[Any], Callable[[], None]]] = {}
ATOMS = frozenset([*SCALAR_LIKES, str, bytes, type(None), range, type(Ellipsis), type, np.str_])


def is_array(value: Any) -> bool:
    """Whether `value` is a plain array of numbers."""
    return type(value) in MODULES and value.dtype.kind in "fciub"


def copied(value: Any) -> Any:
    """A copy of a plain array, and anything else as it is."""
    return value.copy() if type(value) in MODULES else value


def view(tape: Tape, memory: Memory, value: Any, path: tuple[Any, ...] | None = None) -> Array:
    array = Array()
    array._value, array._tape, array._memory, array._path, array._version = value, tape, memory, path, UNREAD
    return array


def subview(array: Array, value: Any) -> Array:
    """`value`, a plain view that was made from `array`, traced."""
    if value is array._value:
        return array
    if array._version == UNREAD:
        array._version = STALE
    return view(array._tape, array._memory, value)


def wrap(tape: Tape, value: Any, step: Step | None) -> Any:
    """A new result as a traced value. Constant scalars can't be written to, so they stay plain."""
    if type(value) in MODULES:
        array = Array()
        array._value, array._tape, array._memory = value, tape, Memory(value, step)
        array._path, array._version, array._step = (), 0, step
        return array
    if step is None:
        return value
    scalar = Scalar()
    scalar._value, scalar._tape, scalar._step = value, tape, step
    return scalar


@in_turn
def adopt(value: Any, foreign: bool = False) -> Any:
    """Wrap an array that comes from outside, joining any memory that the run already knows."""
    tape, kind = state.tape, type(value)
    if tape is None:
        return value
    if kind not in MODULES:
        if kind is Array or kind is Scalar:
            return value if value._tape is tape else adopt(value._value)
        return ADOPTERS[kind](value) if kind in ADOPTERS else value
    if value.dtype.kind not in "fciub" or any(stride % value.itemsize for stride in value.strides):
        return value
    if tape.device is not None and MODULES[kind] is not tape.device:
        value = tape.relocation(value)
    root = device.owner(value)
    if not same_entries(root, value):  # a field of a record array, or reinterpreted bytes
        root, foreign = value, True
    memory = tape.owners.get(id(root))
    if memory is None:
        memory = tape.owners[id(root)] = Memory(root, None)
        memory.fresh, memory.foreign = False, foreign
    if memory.guards and (guard := memory.guards.by_array.get(id(value))) and guard.traced is not None:
        return guard.traced
    return view(tape, memory, value, () if value is memory.root else None)


def same_entries(root: Any, value: Any) -> bool:
    """Whether a view's entries are entries of `root`, or their real or imaginary parts."""
    if root.dtype == value.dtype:
        return type(root) in MODULES
    size = root.itemsize
    whole = all(stride % size == 0 or n == 1 for stride, n in zip(value.strides, value.shape, strict=True))
    return bool(root.dtype.kind == "c" and value.dtype == root.real.dtype and whole)


def expose(array: Array) -> Any:
    """The plain array, for code that may keep it. If it comes back, `adopt` will know its memory."""
    tape, memory = array._tape, array._memory
    tape.owners.setdefault(id(device.owner(memory.root)), memory)
    if memory.used:
        tape.pinned.add(memory)
    return array._value


def rebuild(original: Any, items: list[Any]) -> Any:
    """A tuple of the same type as `original`, with other items."""
    if type(original) is tuple:
        return tuple(items)
    made = tuple.__new__(type(original), items)
    if hasattr(original, "__dict__"):
        made.__dict__.update(original.__dict__)
    return made


def nested_map(convert: Callable[[Any], Any], value: Any) -> Any:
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
            elif id(item) in unfinished or ATOMS.issuperset(map(type, parts)):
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
    if kind is list or issubclass(kind, tuple):
        return value
    return value.values() if kind is dict else (value.start, value.stop, value.step) if kind is slice else None


def _refilled(nest: Any, parts: list[Any]) -> Any:
    kind = type(nest)
    if kind is dict:
        return dict(zip(nest, parts, strict=True))
    return parts if kind is list else slice(*parts) if kind is slice else rebuild(nest, parts)


def nested_items(value: Any) -> Iterator[Any]:
    """All but the atoms in such a nest, looking into counterparts and object arrays too."""
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        kind = type(item)
        if kind is Array or kind is Scalar:
            yield item
        elif kind in ATOMS:
            continue
        elif kind is list or kind is dict or issubclass(kind, tuple):
            inner = item.values() if kind is dict else item
            if id(item) not in seen and not ATOMS.issuperset(map(type, inner)):
                seen.add(id(item))
                pending.extend(reversed(inner))
        elif kind is slice:
            pending += [item.start, item.stop, item.step]
        else:
            yield item
            if issubclass(kind, Counterpart):
                pending.append(item._parts())
            elif kind is np.ndarray and item.dtype == object:
                pending.extend(item.flat)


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
    return value if kind in ATOMS else nested_map(_plain_item, value)


def is_traced(value: Any) -> bool:
    return type(value) is Array or type(value) is Scalar


def is_active(value: Any) -> bool:
    """Whether `value` is a traced number or array that was computed on the present tape."""
    if type(value) is Scalar:
        return value._tape is state.tape
    return type(value) is Array and value._tape is state.tape and value._memory.step is not None
