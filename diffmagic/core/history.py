"""Earlier contents of an array, which are worked out from the log of its writes until a copy would be smaller."""

import bisect
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.buffers import Buffer
from diffmagic.core.forms import Key, Value
from diffmagic.core.indexing import is_basic
from diffmagic.core.layout import Layout
from diffmagic.core.op import is_large

Overwrite = tuple[int, Value, Key, Value]  # a row, the view and the key that it wrote to, and what was there
_ENTRY_BYTES = 200
_ROW = operator.itemgetter(0)


class History:
    """Of the block of memory that `owner` fills. It must be told each write."""

    def __init__(self, owner: Value) -> None:
        self.owner, self.bytes = owner, 0
        self.log: list[Overwrite] = []
        self.versions: weakref.WeakSet[Version] = weakref.WeakSet()
        self.constants: list[tuple[int, Any, Any]] = []  # a row, and the list and the index where it keeps a view

    def extend(self, writes: list[Overwrite]) -> int:
        """Constants get copies of what they were. Returns the bytes of those."""
        self.log += writes
        wanted, self.constants, size = sorted(self.constants, key=_ROW, reverse=True), [], 0
        views = [(row, holder[k]) for row, holder, k in wanted]
        for (_, holder, k), copy in zip(wanted, self.as_before(views), strict=True):
            holder[k] = compact(copy)
            size += 0 if holder[k] is not copy else copy.nbytes
        versions = sorted(self.versions, key=lambda version: -version.row)
        self.bytes += sum(_ENTRY_BYTES + old.nbytes for *_, old in writes)
        if self.bytes > len(versions) * self.owner.nbytes:
            for version, copy in zip(versions, self.as_before([(v.row, v.view) for v in versions]), strict=True):
                version.view, version.history = copy, None
            self.log, self.bytes, self.versions = [], 0, weakref.WeakSet()
        return size

    def as_before(self, wanted: Sequence[tuple[int, Value]]) -> Iterator[Value]:
        """Copies of some views as they were before some rows, which come from the latest to the earliest."""
        owner, end, copies = self.owner, len(self.log), dict[Any, Any]()
        buffer = Buffer(owner.copy("K") if wanted else None)

        def place(view: Value) -> Value:
            like = owner.shape, owner.dtype, device.module_of(owner)
            return buffer.array if view is owner else buffer.at([Layout(view, owner)], like)[0]

        for number, (row, view) in enumerate(wanted, 1):
            start = bisect.bisect_left(self.log, row, hi=end, key=_ROW)
            for _, target, key, old in reversed(_firsts(self.log[start:end])):
                place(target)[key], copies = old, {}
            end, key = start, (device.address(view), view.shape, view.strides, view.dtype)
            if key not in copies:
                copies[key] = place(view) if number == len(wanted) and view is owner else place(view).copy("K")
            yield copies[key]


def _firsts(writes: list[Overwrite]) -> list[Overwrite]:
    """Without those to a large slice that an earlier one wrote to, since undoing that one covers them."""
    found, seen = [], set()
    for write in writes:
        _, target, key, old = write
        if type(old) is np.ndarray and is_large(old) and is_basic(key):
            region = target[key]
            place = device.address(region), region.shape, region.strides, region.dtype
            if place in seen:
                continue
            seen.add(place)
        found.append(write)
    return found


class Version:
    """What a view held before `row`."""

    def __init__(self, history: History, view: Value, row: int) -> None:
        self.history: History | None = history
        self.view, self.row = view, row
        history.versions.add(self)

    def is_logged(self) -> bool:
        """Whether it has been overwritten, so that only the log knows it."""
        return self.history is not None and bool(self.history.log) and self.history.log[-1][0] >= self.row

    def value(self) -> Value:
        if self.history is None or not self.is_logged():
            return self.view
        return next(self.history.as_before([(self.row, self.view)]))

    @property
    def nbytes(self) -> int:
        if self.history is None or not self.is_logged():
            return int(self.view.nbytes)
        return self.history.bytes // len(self.history.versions)


def compact(array: Value) -> Value:
    """A blank array, as that of `np.zeros` is, takes no memory."""
    module = device.module_of(array)
    if array.size < 64 or array.dtype.kind != "f" or array.any() or module.signbit(array).any():
        return array
    return module.broadcast_to(module.zeros((), array.dtype), array.shape)
