"""A program's memory: one arena, and long arrays that are used where they lie.

An address is a region's number in its high bits and an offset in its low ones. Region 0 is the arena.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from diffmagic.compiler.places import ITEM_SIZES, Block, Place, packed
from diffmagic.core import device
from diffmagic.core.forms import form_of

REGION_BITS = 48
LINE = 64  # bytes: arrays start on a cache line
LONG = 2**16  # bytes of an array that is worth a region of its own
_CONTROL = 256  # bytes at the start of the arena, through which threads share out a loop
_MOST_REGIONS = 2**14


class Memory:
    """`watched` has the ids of the owners of memory that is checked before each replay, and so needs no copy."""

    def __init__(self, module: Any, watched: Collection[int] = ()) -> None:
        self.module, self.size, self._watched = module, _CONTROL, watched
        self.regions: list[Any] = [None]  # flat arrays. One that is None is given anew in each run
        self._constants: dict[Any, tuple[Place, Any]] = {}
        self._owners: dict[int, tuple[int, Any]] = {}
        self._pending: list[tuple[Place, Any]] = []

    def reserve(self, size: int) -> int:
        address = self.size + -self.size % (8 if size <= 8 else 32 if size < LINE else LINE)
        self.size = address + size
        return address

    def region(self, flat: Any = None) -> int:
        self.regions.append(flat)
        return len(self.regions) - 1 << REGION_BITS

    def constant(self, value: Any) -> Place:
        """A place that holds a number or an array."""
        key = id(value) if type(value) in device.MODULES else (type(value), value, not value and repr(value))
        if key not in self._constants:
            array = value if type(value) in device.MODULES else np.asarray(value)
            self._constants[key] = self._in_place(array) or self._copied(array), value
        return self._constants[key][0]

    def _in_place(self, array: Any) -> Place | None:
        owner = device.owner(array)
        if array.nbytes < LONG // 8 or owner.nbytes < LONG or owner.dtype != array.dtype or not array.dtype.isnative:
            return None
        offset, size = device.address(array) - device.address(owner), array.itemsize
        if any(n % size for n in (offset, *array.strides)) or len(self.regions) >= _MOST_REGIONS:
            return None
        if id(owner) not in self._owners:
            if not (owner.flags.c_contiguous or owner.flags.f_contiguous):
                return None
            flat = (owner if owner.flags.c_contiguous else owner.T).reshape(-1)
            if device.module_of(flat) is not self.module or self.module is not np or id(owner) not in self._watched:
                flat = self.module.array(flat)
            self._owners[id(owner)] = self.region(flat), owner
        return Place(Block(0, self._owners[id(owner)][0] + offset), 0, array.shape, array.strides, array.dtype.char)

    def _copied(self, array: Any) -> Place:
        """One that was broadcast is stored once."""
        once = array[tuple([slice(None if stride else 1) for stride in array.strides])] if 0 in array.strides else array
        order = None if once.flags.c_contiguous else form_of(once).order  # type: ignore[union-attr]
        size, strides = packed(once.shape, array.itemsize, order)
        place = Place(Block(size, self.reserve(size)), 0, once.shape, strides, array.dtype.char)
        self._pending.append((place, once))
        if once is array:
            return place
        return place.at(0, array.shape, tuple([a if b else 0 for a, b in zip(strides, array.strides, strict=True)]))

    def open(self) -> None:
        """Allocate the arena, once all is reserved, and fill in the constants."""
        size = self.size + -self.size % LINE
        spacious = self.module.zeros(size + LINE, np.uint8)
        self.regions[0] = self.arena = spacious[-device.address(spacious) % LINE :][:size]
        for place, value in self._pending:
            assign(self.array(place, place.block.address), value)
        self._pending, self._constants, self._owners = [], {}, {}

    def array(self, place: Place, address: int) -> Any:
        """The array at a place whose first entry has this address."""
        size, (region, offset) = ITEM_SIZES[place.kind], divmod(0 if 0 in place.shape else address, 1 << REGION_BITS)
        flat = self.regions[region].view(place.kind)
        return device.strided(flat, offset // size, place.shape, tuple([stride // size for stride in place.strides]))


def assign(out: Any, value: Any) -> None:
    """`out[...] = value`, on whichever devices they are."""
    if type(out) is np.ndarray:
        out[...] = device.to_host(value)
    else:
        out[...] = value if np.isscalar(value) else device.module_of(out).asarray(value)
