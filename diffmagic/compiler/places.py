"""Where a program keeps its values: blocks of memory that have no address yet, and strided places in them."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from diffmagic.core.forms import Form
from diffmagic.core.layout import Layout, lay
from diffmagic.dispatch.whole import NotReplayable

Shape = tuple[int, ...]


class Block:
    __slots__ = ("address", "last", "lasting", "read", "size", "stored", "written")

    def __init__(self, size: int, address: int = -1) -> None:
        self.size, self.address = size, address  # in bytes
        self.last = -1  # the position of the last loop or call that uses it
        self.lasting = address >= 0  # it is filled before the procedure runs, or read after it
        self.stored = self.lasting  # something reads it from memory, so it can't stay in registers
        self.read: Any = None  # the latest groups of statements to read and to write it
        self.written: Any = None


class Shift:
    """How many bytes a place is moved by in each turn. Equal ones are the same object."""

    __slots__ = ("distances",)

    def __init__(self, distances: np.ndarray) -> None:
        self.distances = distances


class Place(NamedTuple):
    """Like an array. The offset and the strides count bytes, and `kind` is the dtype's character."""

    block: Block
    offset: int
    shape: Shape
    strides: Shape
    kind: str
    shift: tuple[Shift, ...] = ()

    def at(self, offset: int, shape: Shape = (), strides: Shape = ()) -> "Place":
        """Other entries of the same block, counted from this place's first."""
        return Place(self.block, self.offset + offset, shape, strides, self.kind, self.shift)

    def indexed(self, key: Any) -> "Place":
        """The place of `array[key]`, for a basic index that NumPy has accepted."""
        if type(key) is int and len(self.shape) == 1:
            return self.at(key % self.shape[0] * self.strides[0])
        keys = list(key) if type(key) is tuple else [key]
        rest = [slice(None)] * (len(self.shape) - sum(each is not None and each is not ... for each in keys))
        at = next((i for i, each in enumerate(keys) if each is ...), len(keys))
        keys[at : at + 1] = rest
        offset, shape, strides, axes = 0, [], [], zip(self.shape, self.strides, strict=True)
        for each in keys:
            n, stride = (1, 0) if each is None else next(axes)
            if each is None or type(each) is slice:
                taken = range(n)[each or slice(None)]
                offset += stride * taken.start if taken else 0
                shape.append(len(taken))
                strides.append(stride * taken.step)
            else:
                offset += operator.index(each) % n * stride
        return self.at(offset, tuple(shape), tuple(strides))

    def followed(self, path: Sequence[Any]) -> "Place":
        """The place of a view, given the path to it from the array that is kept here."""
        place = self
        for key in path:
            place = place._laid(key) if type(key) is Layout else place.indexed(key)
        return place

    def _laid(self, view: Layout) -> "Place":
        size, kind = ITEM_SIZES[self.kind], self.kind
        ours = tuple(stride // size if n > 1 else 0 for stride, n in zip(self.strides, self.shape, strict=True))
        start, strides = (view.offset - view.root[0], view.strides) if ours == view.root[2] else _relaid(view, ours)
        laid = self.at(start * size + size // 2 * (view.part == "imag"), view.shape, tuple(s * size for s in strides))
        return laid._replace(kind=kind.lower()) if view.part else laid

    def spread(self, shape: Shape) -> "Place":
        """Broadcast to `shape`, and without the axes of length 1."""
        if self.shape == shape and 1 not in shape:
            return self
        return self.at(0, *_spread(self.shape, self.strides, shape))

    def offsets(self, key: Any) -> np.ndarray:
        """For any index, how far each entry of `array[key]` is from the first entry of the array."""
        grids = np.ix_(*(np.arange(n) * stride for n, stride in zip(self.shape, self.strides, strict=True)))
        return np.asarray(sum(np.broadcast_to(grid, self.shape)[key] for grid in grids), np.int64)

    def apart(self, other: "Place") -> bool:
        """Whether two places in one block surely have no entry in common."""
        size = ITEM_SIZES[self.kind]
        if self.kind != other.kind or self.shift != other.shift:
            return False
        step = math.gcd(*self.strides, *other.strides)
        if step and size <= (self.offset - other.offset) % step <= step - size:
            return True
        (low, high), (other_low, other_high) = self.ends(), other.ends()
        return high + size <= other_low or other_high + size <= low

    def ends(self) -> tuple[int, int]:
        """The offsets of the first and the last entry in memory."""
        reaches = [stride * (n - 1) for stride, n in zip(self.strides, self.shape, strict=True)]
        return self.offset + sum(r for r in reaches if r < 0), self.offset + sum(r for r in reaches if r > 0)


ITEM_SIZES = {kind: np.dtype(kind).itemsize for kind in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}


def fresh(shape: Shape, kind: str = "d", order: Shape | None = None) -> Place:
    """A place in a block of its own. `order` has the axes from the slowest to the fastest, if not in C order."""
    size, strides = packed(shape, ITEM_SIZES[kind], order) if shape else (ITEM_SIZES[kind], ())
    return Place(Block(size), 0, shape, strides, kind)


@functools.lru_cache(1024)
def packed(shape: Shape, size: int, order: Shape | None) -> tuple[int, Shape]:
    """The bytes and the strides of an array with no gaps."""
    strides = [0] * len(shape)
    for axis in reversed(order or range(len(shape))):
        strides[axis], size = size, size * max(shape[axis], 1)
    return size, tuple(strides)


def is_packed(place: Place, form: Form) -> bool:
    """Whether a place is laid out as an array of this form with no gaps."""
    strides = packed(form.shape, form.dtype.itemsize, form.order)[1]
    axes = zip(place.strides, strides, form.shape, strict=True)
    return place.kind == form.dtype.char and (place.strides == strides or all(a == b or n == 1 for a, b, n in axes))


@functools.lru_cache(1024)
def _spread(own: Shape, strides: Shape, shape: Shape) -> tuple[Shape, Shape]:
    padded = [0] * len(shape) + [stride if n > 1 else 0 for stride, n in zip(strides, own, strict=True)]
    kept = [(n, stride) for n, stride in zip(shape, padded[len(own) :], strict=True) if n != 1]
    return tuple(n for n, _ in kept), tuple(stride for _, stride in kept)


def _relaid(view: Layout, ours: Shape) -> tuple[int, Shape]:
    """A view's offset and strides, in entries, in an array that is arranged differently from the one it was made of."""
    shape = view.root[1]
    places = np.zeros(view.length, np.intp)
    lay(places, *view.root)[...] = sum(s * i for s, i in zip(ours, np.indices(shape, sparse=True), strict=True))
    found = lay(places, view.offset, view.shape, view.strides)
    if not found.size:
        return 0, view.strides
    offset = int(found.flat[0])
    strides = tuple(int(found.take(1, axis).flat[0]) - offset if n > 1 else 0 for axis, n in enumerate(view.shape))
    regular = offset + sum(s * i for s, i in zip(strides, np.indices(view.shape, sparse=True), strict=True))
    if not np.array_equal(found, regular):
        raise NotReplayable("it reshapes an array with gaps", ())
    return offset, strides
