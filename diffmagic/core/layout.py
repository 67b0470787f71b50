"""Where a view lies in its memory, in a form that can be laid over that memory's gradient."""

import math
from typing import Any

from diffmagic.core import device
from diffmagic.core.values import Array, view


def _entry_strides(array: Any, size: int) -> tuple[int, ...]:
    return tuple([stride // size if n > 1 else 0 for stride, n in zip(array.strides, array.shape, strict=True)])


class Layout:
    """An offset and strides, in entries, into a flat buffer that is arranged like the memory's root.

    `part` is "real" or "imag" for such a view of complex memory.
    """

    __slots__ = ("length", "offset", "part", "root", "shape", "strides")

    def __init__(self, array: Any, root: Any) -> None:
        size = root.itemsize
        root_strides = _entry_strides(root, size)
        reaches = [stride * (n - 1) for stride, n in zip(root_strides, root.shape, strict=True)]
        start = -sum(reach for reach in reaches if reach < 0)
        self.root = (start, root.shape, root_strides)
        self.length = 1 + sum(map(abs, reaches))
        entries, rest = divmod(device.address(array) - device.address(root), size)
        self.offset = start + entries if array.size else 0
        self.shape = array.shape
        self.strides = _entry_strides(array, size) if array.size else (0,) * array.ndim
        self.part = None if array.dtype == root.dtype else "imag" if rest else "real"

    def over(self, flat: Any) -> Any:
        """The view's place in `flat`, which may be traced."""
        return lay(flat, self.offset, self.shape, self.strides, self.part)

    def repeats(self) -> bool:
        """Whether the view may show an entry twice, as a broadcast or a sliding window does."""
        if math.prod(self.shape) == 0:
            return False
        reach = 0
        for stride, n in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if n > 1 and stride <= reach:
                return True
            reach += stride * (n - 1)
        return False


def lay(flat: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], part: str | None = None) -> Any:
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
