"""`--device gpu`: a visit to the host, for code that takes only NumPy's arrays but reads the cell's variables."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from diffmagic.capture.packages.search import Tracers
from diffmagic.capture.state.walk import Walk
from diffmagic.core import device
from diffmagic.core.indexing import setitem
from diffmagic.core.nests import plain
from diffmagic.core.op import moved
from diffmagic.core.tape import open_tape
from diffmagic.core.values import Array
from diffmagic.dispatch.effects import is_sent_to_gpu, unplaced
from diffmagic.model.findings import DiffmagicError


class _Visit(Walk):
    def __init__(self) -> None:
        super().__init__()
        self._tracers = Tracers()

    def opens(self, value: object) -> bool:
        return self._tracers.may_be_in(value)


class _Fetch(_Visit):
    """Puts a copy on the host in the place of each array on the device."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: dict[int, tuple[Array, Any]] = {}
        self.versions: dict[int, int] = {}

    def convert(self, value: Any) -> Any:
        if type(value) is not Array or device.module_of(value) is np:
            return value
        if id(value) not in self.copies:
            copy = moved(value, np)
            self.copies[id(value)] = value, copy if copy.ndim else copy[()]
            self.versions[id(value)] = copy._memory.version
        return self.copies[id(value)][1]

    def write_back(self, name: str) -> None:
        arrays = [(array, copy) for array, copy in self.copies.values() if type(copy) is Array]
        for array, copy in arrays:
            same = copy._memory.version == self.versions[id(array)]
            if same and np.array_equal(device.to_host(plain(array)), plain(copy), equal_nan=True):
                continue
            if any(other is not array and device.overlap(plain(other), plain(array)) for other, _ in arrays):
                message = (
                    f"{name} runs on the host, and writes to an array of which it also has another view. "
                    "Its copies there can't share their entries, so drop --device gpu."
                )
                open_tape().refuse(DiffmagicError(message))
            open_tape().policy.relocation.note_write(plain(array))
            setitem(array, ..., moved(copy, device.module_of(array)))


class _Return(_Visit):
    def __init__(self, fetch: _Fetch) -> None:
        super().__init__()
        self._originals = {id(new): old for old, new in (*fetch.copies.values(), *fetch.tuples.values())}

    def _visit(self, value: Any) -> Any:
        return self._originals[id(value)] if id(value) in self._originals else super()._visit(value)


@contextlib.contextmanager
def on_host(name: str, *roots: Any) -> Iterator[list[Any]]:
    """For the block, all that `roots` reach is on the host.

    It gets them as a list. A result that it appends has the device's arrays again afterwards, in place of their copies.
    """
    values = list(roots)
    if not is_sent_to_gpu():
        yield values
        return
    fetch = _Fetch()
    try:
        with unplaced():
            fetch.reach(values)
            yield values
    finally:
        back = _Return(fetch)
        for namespace, names in fetch.scopes.values():
            back.reach_names(namespace, tuple(names))
        back.reach(list(fetch.seen.values()))
        fetch.write_back(name)
