"""Running sealed rows again, without the user's code."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diffmagic.core import device, machine
from diffmagic.core.buffers import Buffer
from diffmagic.core.device import MODULES
from diffmagic.core.forms import Key, Kind, Value, blank
from diffmagic.core.history import Version
from diffmagic.core.indexing import entries, is_basic, store, winners
from diffmagic.core.interrupts import uninterrupted
from diffmagic.core.layout import Layout
from diffmagic.core.nests import plain
from diffmagic.core.op import DECIDE, PICK, READ, WRITE, fresh, is_large
from diffmagic.core.randomness import Bookmark
from diffmagic.core.sealing import Decided, Sealer
from diffmagic.core.tape import READ_CODE, WRITE_CODE, Step, Write
from diffmagic.core.thrift import EXACT, combined
from diffmagic.core.values import copied

NOTHING, FOR_RULES, EVERYTHING = range(3)  # which values the steps get back
_READ, _WRITE, _MODULES, _ndarray = READ_CODE, WRITE_CODE, MODULES, np.ndarray


class Missing(Exception):
    """The state that it started from lacks a value."""


class Recomputation:
    """Goes forward from a `state`: the arrays that later rows use, by the rows that made them. It changes none of them.

    `last` has each row's last use. Numbers aren't computed again, since the tape has them.
    """

    def __init__(self, sealer: Sealer, last: Any, state: Mapping[int, Value]) -> None:
        self.sealer, self.tape, self._last = sealer, sealer.tape, last
        self.values = dict(state)
        self.owned: set[int] = set()  # the rows whose arrays may be written to
        self._saved: set[int] = set()  # the ids of the arrays that steps look into, whose writes need undoing
        self._decided: dict[int, Value] = {}
        self._slots: dict[int, int] = {}
        self._keep = NOTHING

    def state(self) -> dict[int, Value]:
        self.owned.clear()
        return {row: self.value(row) if type(x) is Buffer else x for row, x in self.values.items()}

    def run(self, first: int, last: int, keep: int) -> None:
        """With `keep`, steps that have their values take the sealed ones' places, as they would be after `last`."""
        tape, self._keep = self.tape, keep
        for index in range(first, last):
            code = tape.codes[tape.check(index)]
            if code == 0:
                machine.check_signals()
                step = tape.step(index)
                self.visit(step)
                if keep:
                    tape.table[tape.slots[index]] = step
                for k in range(step.count):
                    self.release(index, step.parent(k))
                self.release(index, index)
            elif code >= _READ:
                if code == _WRITE:
                    self._write_entry(index)
                self.release(index, tape.lefts[index])
                self.release(index, index)

    def release(self, index: int, row: int) -> int:
        if row >= 0 and self._last[row] <= index:
            self.values.pop(row, None)
            self.owned.discard(row)
            if self.tape.is_view(row):
                self.release(index, self.tape.lefts[row])
        return 0

    def value(self, row: int) -> Value:
        found = self.values.get(row)
        if found is None:
            step = self.tape.step(row)
            if step.op is READ and step.args[1] is None:
                return self.read(step)
            found = self.sealer.numbers.get(row, step.out)
            if found is None or (step.op is WRITE and not step.kept):
                raise Missing
        elif type(found) is Version:
            if found.is_logged():
                self.owned.add(row)
            found = self.values[row] = found.value()
        return found.array if type(found) is Buffer else found

    def visit(self, step: Step) -> None:
        """Give a sealed step its values."""
        op, index = step.op, step.index
        if op is WRITE:
            return self._write(step)
        known = step.kept or step.out is not None or index in self.sealer.numbers
        out = self.sealer.numbers.get(index, step.out)
        if op is DECIDE:
            return self.decide(step)
        if op is READ:
            step.args = step.args[0], self.key(step.args[1], index)
        reads = -1 if self._keep == EVERYTHING else 0
        if self._keep == FOR_RULES and op.kind is Kind.SMOOTH and not op.structural and self.tape.is_live(index):
            reads = op.reads_of(step) | 1 << 30
        needed = not known and (reads & 1 or self._last[index] > index or (reads and step.like is None))
        if op.structural:
            if needed:
                out = self.read(step) if op is READ else self.value(step.parent(0))[step.args[0]] if op is PICK else out
        elif len(step.args) != step.count or op.kind is Kind.DRAW:
            out = drawn_again(step) if needed and op.kind in (Kind.NOISE, Kind.DRAW) else out
        elif needed or reads:
            args = [self._argument(step, k) for k in range(step.count)]
            step.args = [self._retained(args[k], reads >> min(k + 1, 29) & 1) for k in range(step.count)]
            if needed and step.options is None and op.code and op.forward in EXACT and _has_long(args):
                out = combined(op.forward, args[0], args[1], self._spent(step))
            elif needed:
                out = op.forward(*args) if step.options is None else op.forward(*args, **step.options)
        if needed:
            self.values[index] = out
            if op is not READ or not (step.args[1] is None or is_basic(step.args[1])):
                self._own(index, out, op is PICK)
        step.out = out if known else self._retained(out, reads & 1)
        return None

    def _spent(self, step: Step) -> Value:
        """An argument that nothing will read again, and that has the form of the result; or None."""
        for k in range(step.count):
            row = step.parent(k)
            if row in self.owned and self._last[row] <= step.index:
                array = self.values[row]
                fits = machine.is_doubles(array) and machine.has_form(array, step.like[0], step.like[1])
                if fits and id(device.owner(array)) not in self._saved:
                    return array
        return None

    def decide(self, step: Step) -> None:
        """A step that follows closely may take the value as its index."""
        if step.indexes:
            self._decided = {row: x for row, x in self._decided.items() if row >= step.index - self.sealer.farthest}
            self._decided[step.index] = copied(plain(self.value(step.parent(0))))

    def with_winners(self, record: Write, target: Value, key: Key) -> Write:
        return Write(None, key, None, None, record.add, winners(plain(target), key, 0)[1])

    def _own(self, row: int, value: Value, shared: bool) -> None:
        if not shared and type(value) in _MODULES and value.base is None and device.writeable(value):
            self.owned.add(row)

    def _argument(self, step: Step, k: int) -> Value:
        return step.args[k] if step.args[k] is not None or step.parent(k) < 0 else self.value(step.parent(k))

    def _retained(self, value: Value, is_read: int) -> Value:
        if type(value) not in _MODULES or not self._keep:
            return value
        if not is_read and is_large(value):
            return None
        self._saved.add(id(device.owner(value)))
        return value

    def key(self, key: Key, index: int) -> Key:
        if type(key) is tuple:
            return tuple([self.key(part, index) for part in key]) if Decided in map(type, key) else key
        return self._decided[index - key.distance] if type(key) is Decided else key

    def at(self, row: int, path: Any) -> Value:
        array = self.value(row)
        if not (path and type(path[0]) is Layout):
            for key in path:
                array = array[key]
            return array
        if type(self.values.get(row)) is not Buffer:
            self.values[row] = Buffer(array)
        return self.values[row].at(path, (array.shape, array.dtype, device.module_of(array)))[0]

    def read(self, step: Step) -> Value:
        found, key = self.at(step.parent(0), step.args[0]), step.args[1]
        return found if key is None else entries(found, key)

    def writable(self, index: int, before: int, doubles: bool) -> Value:
        """Give a write's row an array of its own, with the entries from before it."""
        array = self.sealer.bases[index][0] if before < 0 else self.value(before)
        if before in self.owned and self._last[before] <= index and (not doubles or machine.is_doubles(array)):
            self.values[index] = self.values.pop(before)
        else:
            array = self.values[index] = fresh(array.copy("K" if before >= 0 and not doubles else "C"))
        self.owned.add(index)
        return array

    def _write_entry(self, index: int) -> int:
        tape = self.tape
        if tape.is_passive(index):
            return 0
        array = self.writable(index, tape.lefts[index], True)
        machine.store(array, int(tape.constants[index]), tape.values[tape.check(tape.rights[index])])
        if self._keep:  # the sweeps undo the write in the array at its slot
            if id(array) not in self._slots:
                self._slots[id(array)] = len(tape.table)
                tape.table.append(array)
            tape.slots[index] = self._slots[id(array)]
        return 0

    def _write(self, step: Step) -> None:
        (path, key, value), index, record = step.args, step.index, step.options
        key = self.key(key, index)
        step.args = path, key
        if step.kept or self.tape.is_passive(index):
            return
        value, won = value if step.parent(1) < 0 else self.value(step.parent(1)), record.won
        step.options = made = Write(None, key, None, None, record.add, won)
        if record.whole and not path and key is ... and _is_like(value, step.form):
            self.values[index] = value
            if step.parent(1) in self.owned and self._last[step.parent(1)] <= index:
                self.owned.add(index)
            self.owned.discard(step.parent(1))
        else:
            if record.whole:
                self.values[index] = blank(step.form)  # type: ignore[arg-type]
                self.owned.add(index)
            else:
                self.writable(index, step.parent(0), False)
            target = self.at(index, path)
            if won is not None:
                value, made.won = winners(target, key, value)
            if self._keep and (id(device.owner(target)) in self._saved or index in self.tape.workspace.selections):
                made.target, made.old = target[...], entries(target, key)
            store(target, key, value, record.add)
        if self._keep == EVERYTHING:
            step.out = self._retained(self.value(index), True)


def _has_long(args: list[Value]) -> bool:
    return (type(args[0]) is _ndarray and is_large(args[0])) or (type(args[1]) is _ndarray and is_large(args[1]))


def _is_like(value: Value, form: Any) -> bool:
    return type(value) is form[0] and (value.shape, value.dtype, None) == form[1:] and machine.owns_data(value)


def drawn_again(step: Step) -> Value:
    """From the state that its generator had then."""
    with uninterrupted():
        onwards = Bookmark(step.args[0].generators)
        try:
            step.args[0]()
            return step.op.forward()
        finally:
            onwards()
