"""Where a view lies in its memory, in a form that can be laid over that memory's gradient."""

import copy
import functools
from typing import Any

from diffmagic.core import device, machine
from diffmagic.core.forms import Value
from diffmagic.core.values import Array, view


@functools.lru_cache(1024)
def _entry_strides(shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> tuple[int, ...]:
    return tuple([stride // size if n > 1 else 0 for stride, n in zip(strides, shape, strict=True)])


@functools.lru_cache(1024)
def _arrangement(shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> tuple[tuple[Any, ...], int]:
    """The offset, shape and strides of an array in a flat buffer that just holds it; and that buffer's length."""
    strides = _entry_strides(shape, strides, size)
    reaches = [stride * (n - 1) for stride, n in zip(strides, shape, strict=True)]
    return (-sum([reach for reach in reaches if reach < 0]), shape, strides), 1 + sum(map(abs, reaches))


@functools.lru_cache(1024)
def _repeats(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    reach = 0
    for stride, n in sorted(zip(map(abs, strides), shape, strict=True)):
        if n > 1 and stride <= reach:
            return 0 not in shape
        reach += stride * (n - 1)
    return False


class Layout:
    """An offset and strides, in entries, into a flat buffer that is arranged like the memory's root.

    `part` is "real" or "imag" for such a view of complex memory.
    """

    def __init__(self, array: Value, root: Value) -> None:
        size = root.itemsize
        self.root, self.length = _arrangement(root.shape, root.strides, size)
        self.in_c_order = machine.is_doubles(root)  # so an adjoint of doubles in C order is laid out already
        entries, rest = divmod(machine.address(array) - machine.address(root), size)
        self.offset = self.root[0] + entries if array.size else 0
        self.shape = array.shape
        self.strides = _entry_strides(array.shape, array.strides, size) if array.size else (0,) * array.ndim
        self.part = None if array.dtype == root.dtype else "imag" if rest else "real"

    def over(self, flat: Value) -> Value:
        """The view's place in `flat`, which may be traced."""
        return lay(flat, self.offset, self.shape, self.strides, self.part)

    def stacked(self, count: int) -> "Layout":
        """The same view of each of `count` such memories, which lie one after another along a new first axis."""
        made, (offset, shape, strides) = copy.copy(self), self.root
        made.root, made.length = (offset, (count, *shape), (self.length, *strides)), count * self.length
        made.shape, made.strides = (count, *self.shape), (self.length if all(self.shape) else 0, *self.strides)
        return made

    def repeats(self) -> bool:
        """Whether the view may show an entry twice, as a broadcast or a sliding window does."""
        return _repeats(self.shape, self.strides)


def lay(flat: Value, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], part: str | None = None) -> Value:
    traced = type(flat) is Array
    laid = device.strided(flat._value if traced else flat, offset, shape, strides)
    if part:
        laid = getattr(laid, part)
    return view(flat._tape, flat._memory, laid) if traced else laid


def path_of(array: Array) -> tuple[Any, ...]:
    """The way from the root to `array`: perhaps a `Layout`, then basic indices."""
    if array._path is None:
        array._path = (Layout(array._value, array._memory.root),)
    return array._path
