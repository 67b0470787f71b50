"""The counterpart of `array.flat`."""

import functools
import operator
from typing import Any

import numpy as np

from diffmagic.core.adoption import Proxy
from diffmagic.core.device import module_of
from diffmagic.core.forms import Key, Value
from diffmagic.core.indexing import getitem, setitem
from diffmagic.core.nests import plain
from diffmagic.core.op import decide
from diffmagic.dispatch.routing import dispatch


class Flat(Proxy):
    """It is an iterator, which any subscript sends back to its start, and also a sequence of all the entries."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, array: Value) -> None:
        self.base, self.index = array, 0

    @property
    def _original(self) -> Any:
        return self.base._value.flat

    @property
    def coords(self) -> tuple[int, ...]:
        rest, found = self.index, []
        for length in self.base.shape[:0:-1]:
            rest, place = divmod(rest, length or 1)
            found.append(place)
        return (rest, *found[::-1])[: self.base.ndim]

    def _parts(self) -> Any:
        return self.base

    def copy(self) -> Any:
        return self.base.flatten()

    _array = copy

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.copy(), dtype)

    def _index(self, key: Key) -> Any:
        size, module, self.index = len(self), module_of(self.base), 0
        single = isinstance(key, int | np.integer)
        flat = range(size)[key] if single else module.arange(size)[decide(key) if type(key) is not list else key]
        return (np if single else module).unravel_index(flat, self.base.shape)

    def __len__(self) -> int:
        return int(self.base._value.size)

    def __getitem__(self, key: Key) -> Any:
        return getitem(self.base, self._index(key))

    def __setitem__(self, key: Key, value: Value) -> None:
        index = self._index(key)
        repeated = dispatch(np.resize, (value, np.shape(index[0])), {}) if np.ndim(plain(value)) else value
        setitem(self.base, index, repeated)

    def __iter__(self) -> "Flat":
        return self

    def __next__(self) -> Any:
        if self.index >= len(self):
            raise StopIteration
        entry = getitem(self.base, self.coords)
        self.index += 1
        return entry

    def _compared(self, compare: Any, other: Any) -> Any:
        return compare(self.copy(), other.copy() if type(other) is Flat else other)


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Flat, f"__{_name}__", functools.partialmethod(Flat._compared, getattr(operator, _name)))
