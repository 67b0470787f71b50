"""`--device`: copies of the run's arrays on the other side, with views still views, and the way back."""

from types import ModuleType
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.adoption import adopt, same_entries
from diffmagic.core.forms import Value
from diffmagic.core.layout import Layout
from diffmagic.core.op import moved
from diffmagic.core.tape import Tape
from diffmagic.core.values import Memory
from diffmagic.model.findings import DiffmagicError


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

    def block_of(self, array: Value) -> Value:
        """The block that stands for an array's memory in the run: its copy's, if it has been copied."""
        copy = self._copies.get(id(array)) or self._copies.get(id(device.owner(array)))
        return device.owner(array if copy is None else copy[1])

    def has_copied(self, array: Value) -> bool:
        return self.block_of(array) is not device.owner(array)

    def has_written(self, array: Value) -> bool:
        return id(self.block_of(array)) in self._written

    def fetched(self, tape: Tape, array: Value) -> Value:
        """During a visit to the host: a traced copy of what the run holds for an array, if that moves or is newer."""
        memory = memory_of(tape, array)
        moves = memory is not None and tape.is_live(memory.row)
        if not (self.has_copied(array) and (moves or self.has_written(array))):
            return None
        return moved(adopt(self(array)), device.module_of(array))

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


def memory_of(tape: Tape, array: Value) -> Memory | None:
    """The traced memory that a plain array, or the run's copy of it, looks into."""
    relocation = tape.policy.relocation
    memory: Memory | None = tape.workspace.owners.get(
        id(device.owner(array) if relocation is None else relocation.block_of(array))
    )
    return memory


def require_host(tape: Tape, kind: type) -> None:
    """An instance of a subclass of `ndarray` is known by its memory, which can only be the host's."""
    if tape.policy.relocation is not None and tape.policy.relocation.module is not np:
        message = (
            f"A {kind.__name__} lives on the host, so --device gpu can't follow it. Drop --device gpu, "
            "or give the cell plain arrays, as from a quantity's .value or a masked array's .filled()."
        )
        tape.refuse(DiffmagicError(message))
