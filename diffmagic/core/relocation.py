"""`--device`: copies of the run's arrays on the other side, with views still views, and the way back."""

from types import ModuleType
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.adoption import same_entries
from diffmagic.core.forms import Value
from diffmagic.core.layout import Layout


class Relocation:
    def __init__(self, module: ModuleType) -> None:
        self.module = module
        self.home: Any = None  # where the arrays came from, once one has
        self._copies: dict[int, tuple[Any, Any]] = {}  # by the original: it, and its copy
        self._originals: dict[int, Any] = {}  # by the copy
        self._blocks: dict[int, tuple[Any, Any]] = {}  # by a copy's owner: the original block, and its copy
        self._written: dict[int, tuple[Any, Any]] = {}

    def __call__(self, array: Value) -> Value:
        if id(array) not in self._copies:
            self.home = device.module_of(array)
            root = device.owner(array)
            if not ((root.flags.c_contiguous or root.flags.f_contiguous) and same_entries(root, array) and root.size):
                root = array
            if root is array:
                copy = device.transfer(array, self.module)
                self._blocks[id(device.owner(copy))] = array, copy
            else:
                block = self(root)
                copy = Layout(array, root).over((block if root.flags.c_contiguous else block.T).reshape(-1))
            self._copies[id(array)], self._originals[id(copy)] = (array, copy), array
        return self._copies[id(array)][1]

    def note_write(self, copy: object) -> None:
        key = id(device.owner(copy))
        if key in self._blocks:
            self._written[key] = self._blocks[key]

    def discard_writes(self) -> None:
        self._written.clear()

    def write_back(self) -> None:
        for array, copy in self._written.values():
            array[...] = device.transfer(copy, device.module_of(array))

    def back(self, value: Value) -> Value:
        """What the notebook gets in place of an array of the run."""
        if id(value) in self._originals:
            return self._originals[id(value)]
        if type(value) not in device.MODULES or device.module_of(value) is not self.module:
            return value
        if self.home is None and self.module is np:
            return value
        moved = device.transfer(value, self.home or np)
        self._originals[id(value)] = moved = moved[()] if self.module is not np else moved
        self._copies[id(moved)] = moved, value
        return moved
