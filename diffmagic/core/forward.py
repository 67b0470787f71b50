"""The forward sweep: from the first step to the last, with tangents along many directions at once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diffmagic.core import device, machine, scalars
from diffmagic.core.buffers import Buffer
from diffmagic.core.forms import REAL, Key, Kind, Value
from diffmagic.core.graph import last_uses
from diffmagic.core.indexing import is_basic, setitem
from diffmagic.core.interrupts import interruptibly, uninterrupted
from diffmagic.core.layout import Layout
from diffmagic.core.nests import plain
from diffmagic.core.op import LEAF, PICK, READ, WRITE, fresh
from diffmagic.core.rewinding import Rewind
from diffmagic.core.tangents import conformed, pushed
from diffmagic.core.tape import LIVE, READ_CODE, WRITE_CODE, Step, Tape, current_tape

_LIVE, _READ, _WRITE, _SMOOTH, _REAL, _ALL = LIVE, READ_CODE, WRITE_CODE, Kind.SMOOTH, REAL, (slice(None),)
_MOST_COMPARED = 8


class Forward:
    """One sweep over the rows from `start` to `end`. A tangent has a leading axis of `count` directions.

    A tangent is freed after its last use. With `finite`, whatever isn't finite is dropped where it arises.
    """

    def __init__(self, tape: Tape, count: int, start: int = 0, end: int | None = None, finite: bool = False) -> None:
        self.tape, self.count, self.finite = tape, count, finite
        self.end = tape.size if end is None else min(end, tape.size)
        self.start = min(max(start, 0), self.end)
        self._native = current_tape() is None
        self._tangents: dict[int, Value] = {}
        self._owned: dict[int, Value] = {}  # by their ids: the buffers that writes may change
        self._last: Any = memoryview(last_uses(tape, self.start, self.end))  # type: ignore[arg-type]
        # The tangent of a double lies in `_numbers`, at its row's offset. That is -1 for one that doesn't.
        self._offsets: memoryview = memoryview(np.full(self.end - self.start, -1, np.int32))  # type: ignore[arg-type]
        self._numbers: Any = memoryview(np.empty(0))  # type: ignore[arg-type]
        self._used, self._free = 0, -1  # a free offset holds the next one

    def run(self, seeds: Mapping[int, Value], outputs: Sequence[int]) -> list[Value]:
        """From the tangents of some rows, those of others. One that nothing reached is None."""
        self.prepare(seeds, outputs)
        with np.errstate(all="ignore"):
            for first, last in self.tape.pieces(self.start, self.end, False):
                rewind = Rewind(self.tape)
                try:
                    rewind.back(first, last, False)
                    interruptibly(self.sweep, first, last, rewind)
                finally:
                    with uninterrupted():
                        rewind.forth(last)
        return [self.of(row) for row in outputs]

    def prepare(self, seeds: Mapping[int, Value], outputs: Sequence[int]) -> None:
        for row in outputs:
            while self.start <= row < self.end:  # with the memory that it may look into
                self._last[row - self.start] = self.end
                row = self.tape.lefts[row] if self.tape.step(row).op is READ else -1
        for row, tangent in seeds.items():
            self._set(self.tape.check(row), conformed(tangent, self.tape.like_at(row), self.count))

    def sweep(self, first: int, last: int, rewind: Rewind) -> None:
        tape = self.tape
        for index in range(max(first, self.start), min(last, self.end)):
            if not index & 0xFFF:
                machine.check_signals()
            code = tape.codes[tape.check(index)]
            if code == 0:
                machine.check_signals()
                rewind.forth(index - 1)
                self.visit(tape.step(index))
            elif self._native and self._bare(index, code):
                self._release(index, tape.lefts[index])
                self._release(index, tape.rights[index])
                self._release(index, index)
            else:
                self.visit(tape.step(index))

    def _bare(self, index: int, code: int) -> bool:
        """Take a bare row without any object, if its operands allow it."""
        tape, count = self.tape, self.count
        left, right = tape.lefts[index], tape.rights[index]
        if not tape.flags[index] & _LIVE or self._offsets[index - self.start] >= 0:
            return True
        if code >= _READ:
            return self._entry(index, code == _WRITE, left, right)
        a, b = self._offset_of(left), self._offset_of(right)
        if a < 0 and b < 0:
            return True
        x = tape.constants[index] if left < 0 else tape.values[left]
        y = tape.constants[index] if right < 0 else tape.values[right]
        p = 0.0 if a < 0 else scalars.pull(code, False, 1.0, tape.values[index], x, y)
        q = 0.0 if b < 0 else scalars.pull(code, True, 1.0, tape.values[index], x, y)
        at = self._allot(index)
        for d in range(count):
            u = 0.0 if a < 0 else p * self._numbers[a + d]
            v = 0.0 if b < 0 else q * self._numbers[b + d]
            self._numbers[at + d] = u + v if not self.finite else (u if u - u == 0 else 0) + (v if v - v == 0 else 0)
        return True

    def _entry(self, index: int, write: bool, memory: int, written: int) -> bool:
        found, entry = self._tangents.get(memory), int(self.tape.constants[index])
        if found is None and not (write and self._offset_of(written) >= 0):
            return True
        if write and not (type(found) is Buffer and self._is_spare(found, memory, index)):
            return False
        array = found.array if type(found) is Buffer else found
        if not machine.is_doubles(array):
            return False
        size = machine.size(array) // self.count
        at = self._offset_of(written) if write else self._allot(index)
        for d in range(self.count):
            if write:
                machine.store(array, d * size + entry, 0.0 if at < 0 else self._numbers[at + d])
            else:
                self._numbers[at + d] = machine.load(array, d * size + entry)
        if write:
            self._tangents[index] = self._tangents.pop(memory)
        return True

    def _offset_of(self, row: int) -> int:
        if row >= self.start:
            return self._offsets[row - self.start]
        if row < 0 or row not in self._tangents:
            return -1
        found = self._tangents[row]  # from before the sweep's start, where rows have no offsets
        if type(found) is not int:
            at = self._store(self._allot(-1), found)
            self._tangents[row] = found = at
        return int(found)

    def _allot(self, row: int) -> int:
        at = self._free
        if at >= 0:
            self._free = int(self._numbers[at])
        else:
            at, self._used = self._used, self._used + self.count
            if self._used > len(self._numbers):
                self._numbers = memoryview(np.resize(self._numbers, 2 * self._used))  # type: ignore[arg-type]
        if row >= self.start:
            self._offsets[row - self.start] = at
        return at

    def _store(self, at: int, tangent: Value) -> int:
        tangent = np.ascontiguousarray(tangent)
        for d in range(self.count):
            self._numbers[at + d] = machine.load(tangent, d)
        return at

    def _release(self, index: int, row: int) -> int:
        if row < self.start or self._last[row - self.start] > index:
            return 0
        at = self._offsets[row - self.start]
        if at >= 0:
            self._numbers[at], self._offsets[row - self.start] = self._free, -1
            self._free = at
        elif self._tangents and (self.tape.codes[row] == 0 or self.tape.codes[row] == _WRITE):
            found = self._tangents.pop(row, None)
            if type(found) is Buffer:
                self._owned.pop(id(found), None)
            if self.tape.is_view(row):
                self._release(index, self.tape.lefts[row])
        return 0

    def of(self, row: int) -> Value:
        """A row's tangent, or None."""
        found = self._offsets[row - self.start] if self.start <= row < self.end else -1
        tangent = self._tangents.get(row) if found < 0 else int(found)
        if type(tangent) is int:
            return np.array(self._numbers[tangent : tangent + self.count])
        return tangent.array if type(tangent) is Buffer else tangent

    def _set(self, row: int, tangent: Value) -> None:
        if tangent is None:
            return
        if self._native and row >= self.start and row < self.end and self.tape.like_at(row) is _REAL:
            self._store(self._allot(row), tangent)
        else:
            self._tangents[row] = tangent

    def _moves(self, row: int) -> bool:
        return row in self._tangents or (row >= self.start and self._offsets[row - self.start] >= 0)

    def visit(self, step: Step) -> None:
        """Give a step its tangent. Its values must be as they were at the time."""
        index, moves = step.index, False
        for k in range(step.count):
            moves = moves or self._moves(step.parent(k))
        if moves and self.tape.is_live(index) and not self._moves(index):
            op = step.op
            if op is WRITE:
                self._write(step)
            elif op is READ:
                self._set(index, self._read(step))
            elif op is PICK or op is LEAF:
                found = self.of(step.parent(0))
                self._set(index, found if op is LEAF else found[step.args[0]])
            elif op.kind is _SMOOTH:
                self._set(index, self._pushed(step))
        for k in range(step.count):
            self._release(index, step.parent(k))
        self._release(index, index)

    def _pushed(self, step: Step) -> Value:
        found = pushed(step, [self.of(step.parent(k)) for k in range(step.count)], self.count)
        if type(found) is tuple:
            return tuple([self._settled(part) for part in found])
        return self._settled(found)

    def _settled(self, tangent: Value) -> Value:
        """A rule may hand on the very array that it was given, which a later write mustn't reach."""
        if tangent is None:
            return None
        if self.finite:
            return np.where(np.isfinite(tangent), tangent, 0)
        return self._detached(tangent)

    def _detached(self, tangent: Value) -> Value:
        if len(self._owned) > _MOST_COMPARED:
            return tangent.copy()
        for buffer in self._owned.values():
            if device.owner(plain(buffer.array)) is device.owner(plain(tangent)):
                return tangent.copy()
        return tangent

    def _read(self, step: Step) -> Value:
        (path, key), memory = step.args, step.parent(0)
        found = self._tangents.get(memory)
        if type(found) is not Buffer:
            found = Buffer(self.of(memory))
            if path and type(path[0]) is Layout and memory in self._tangents:
                self._tangents[memory] = found  # so that it is laid out only once
        target = self._at(found, path, memory)
        if key is None:
            return conformed(target, step.like, self.count)
        if is_basic(key):
            return conformed(target[_after(key)].copy(), step.like, self.count)
        return conformed(np.moveaxis(np.moveaxis(target, 0, -1)[_before(key)], -1, 0), step.like, self.count)

    def _at(self, buffer: Buffer, path: Sequence[Any], row: int) -> Value:
        shape, dtype, module = self.tape.like_at(row)
        stacked = [key.stacked(self.count) if type(key) is Layout else _after(key) for key in path]
        return buffer.at(stacked, ((self.count, *shape), dtype, module))[0]

    def _is_spare(self, buffer: Buffer, row: int, index: int) -> bool:
        return id(buffer) in self._owned and row >= self.start and self._last[row - self.start] <= index

    def _write(self, step: Step) -> None:
        (path, key), before, record, count = step.args, step.parent(0), step.options, self.count
        value, (shape, dtype, module) = self.of(step.parent(1)), step.like
        found = self._tangents.get(before)
        if before < 0 and not path and key is ... and value.shape[1:] == shape:
            return self._set(step.index, self._detached(conformed(value, step.like, count)))
        if type(found) is Buffer and self._is_spare(found, before, step.index):
            buffer = self._tangents.pop(before)
        else:
            buffer = Buffer(fresh(module.zeros((count, *shape), dtype)))
            if self._moves(before):
                buffer.array[...] = self.of(before)
            self._owned[id(buffer)] = buffer
        self._tangents[step.index], add = buffer, record is not None and record.add
        if value is None and add:
            return None
        target = self._at(buffer, path, step.index)
        if value is not None:
            value = conformed(value, (value.shape[1:], target.dtype, module), count)
        if is_basic(key):
            target = target[_after(key)]
            return setitem(target, ..., 0 if value is None else _with_axes(value, target.ndim), add)
        if value is not None:
            value = np.moveaxis(value, 0, -1)
            if record.won is not None:  # only one of the values for an entry stays there
                setitem(np.moveaxis(target, 0, -1), _before(key), 0)
                value, add = np.where(record.won[..., None], value, 0), True
        return setitem(np.moveaxis(target, 0, -1), _before(key), 0 if value is None else value, add)


def _after(key: Key) -> Key:
    """A basic index for the axes after the first."""
    return _ALL + key if type(key) is tuple else (_ALL[0], key)


def _before(key: Key) -> Key:
    """Any index for the axes before the last, which NumPy then leaves in its place."""
    return key + _ALL if type(key) is tuple else (key, _ALL[0])


def _with_axes(tangent: Value, ndim: int) -> Value:
    """With axes of length 1 added or removed after the first."""
    extra = ndim - tangent.ndim
    return tangent[_ALL + ((None,) * extra if extra >= 0 else (0,) * -extra)] if extra else tangent
