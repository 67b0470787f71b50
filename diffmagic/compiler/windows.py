"""The entries that a read or a write touches, as byte offsets into a packed array."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from diffmagic.compiler.places import ITEM_SIZES, Place, Shape, Shift, fresh
from diffmagic.core import device
from diffmagic.core.forms import Form, Key
from diffmagic.core.indexing import is_basic
from diffmagic.core.layout import repeats
from diffmagic.core.nests import nested_map


class Window(NamedTuple):
    """Entry `i` lies at `offset + i @ strides`, plus its entry of `offsets` if there are any. Those are broadcast."""

    offset: int
    shape: Shape
    strides: Shape
    kind: str
    shift: tuple[Shift, ...] = ()
    offsets: Any = None  # an array; or a place, if they differ from turn to turn
    repeats: bool = False  # it may touch an entry twice
    imaginary: bool = False

    def on(self, array: Place) -> Place:
        return Place(array.block, array.offset + self.offset, *self[1:4], array.shift + self.shift)

    def all_offsets(self, offsets: Any = 0) -> Any:
        """Of each entry, given the array of `offsets`."""
        grids = np.ix_(*(np.arange(n) * stride for n, stride in zip(self.shape, self.strides, strict=True)))
        return sum(map(device.module_of(offsets).asarray, grids), offsets + self.offset)


def window(form: Form, key: Key = None, path: Sequence[Any] = ()) -> Window:
    """That of `view[key]`, or without a key of the view, where `path` leads from an array of this form to the view."""
    place = fresh(form.shape, form.dtype.char, form.order).followed(path)
    imaginary = bool(path) and getattr(path[0], "part", None) == "imag"
    if key is not None and not is_basic(key):
        offsets = place.offset + place.offsets(nested_map(device.to_host, key))
        return at_offsets(offsets, place.kind)._replace(imaginary=imaginary)
    place = place if key is None else place.indexed(key)
    twice = bool(path) and overlaps(place.shape, place.strides, place.kind)
    return Window(place.offset, place.shape, place.strides, place.kind, (), None, twice, imaginary)


def at_offsets(offsets: np.ndarray, kind: str) -> Window:
    """An axis along which they rise evenly needs only a stride."""
    shape, strides, flat = offsets.shape, [0] * offsets.ndim, offsets.ravel()
    for axis in range(offsets.ndim):
        if shape[axis] > 2 or (offsets.ndim > 1 and offsets.size):  # any two are even, yet the next two may differ
            steps = np.diff(offsets, axis=axis)
            if steps.size and steps.flat[0] == steps.flat[-1] and (steps == steps.flat[0]).all():
                strides[axis], offsets = int(steps.flat[0]), offsets.take([0], axis)
    if offsets.size <= 1:
        even = tuple(strides)
        return Window(int(offsets.sum()), shape, even, kind, repeats=overlaps(shape, even, kind))
    twice = not ((flat[1:] > flat[:-1]).all() or np.diff(np.sort(flat)).all())
    return Window(0, shape, tuple(strides), kind, (), offsets, twice)


def overlaps(shape: Shape, strides: Shape, kind: str) -> bool:
    return repeats(shape, tuple([stride // ITEM_SIZES[kind] for stride in strides]))
