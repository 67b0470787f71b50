"""Keeping track of which entries of a memory belong to parameters."""

import numpy as np

from diffmagic.core import device
from diffmagic.core.forms import Value
from diffmagic.core.tape import Step
from diffmagic.core.values import Array


class Guard:
    """Protects the entries of a parameter. A `tentative` parameter is given up at the first write instead."""

    __slots__ = ("array", "leaf", "name", "tentative", "traced", "written")

    def __init__(self, name: str, array: Value, leaf: Step, tentative: bool) -> None:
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

    def near(self, array: Value) -> list[Guard]:
        """Those whose range of addresses meets that of `array`."""
        if len(self.by_array) == 1:
            shares = device.module_of(array).may_share_memory
            return [guard for guard in self.by_array.values() if shares(guard.array, array)]
        if self._index is None:
            guards = list(self.by_array.values())
            self._index = guards, np.transpose([device.extent(guard.array) for guard in guards]).copy()
        (guards, (starts, ends)), (start, end) = self._index, device.extent(array)
        return [guards[i] for i in np.flatnonzero((starts < end) & (ends > start))]
