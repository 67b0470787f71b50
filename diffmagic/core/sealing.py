"""Sealing rows: they drop all that can be computed again, and no longer depend on the run's memory.

What is left of a step is its pattern and its constants. Steps that are alike in both, as in the turns of a loop, share
one object, so a sealed row takes little more than its columns.
"""

import functools
import weakref
from typing import Any

import numpy as np
import xxhash

from diffmagic.core import device, machine
from diffmagic.core.device import MODULES
from diffmagic.core.forms import Key, Kind, Value, form_of
from diffmagic.core.history import History, Overwrite, compact
from diffmagic.core.layout import Layout
from diffmagic.core.op import DECIDE, PICK, READ, WRITE, is_large, size_of
from diffmagic.core.tape import Step, Tape, Write

_MOST_VARIANTS = 64  # sets of constants that are remembered for one pattern
_STEP_BYTES = 250
_MODULES, _ndarray = MODULES, np.ndarray
_EXACT = frozenset([int, str, bytes, type(None), type(Ellipsis), range])
_RUNNABLE = (Kind.SMOOTH, Kind.FLAT, Kind.STOP)


class Decided:
    """Stands for an index that the run computed. It is the value that went into the decision `distance` rows before."""

    def __init__(self, distance: int) -> None:
        self.distance = distance


class Sealer:
    """A sealed step has None for each argument with a parent. It has its result only if it is `kept`.

    A sealed write has the `args` (path, key, the constant that it wrote or None).
    """

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.bytes = 0  # of all that sealed rows keep, but for their columns
        self.farthest = 0  # the most rows between a decision and a step that takes it as an index
        self.bases: dict[int, list[Value]] = {}  # for a write into part of a memory of constants: those
        self.numbers: dict[int, Value] = {}  # the results that are numbers, but not doubles
        self._histories: weakref.WeakValueDictionary[int, History] = weakref.WeakValueDictionary()
        self._constant: dict[int, History] = {}  # those that steps look into
        self._patterns: dict[Any, tuple[Step, dict[Any, Step]]] = {}
        self._decided: dict[int, int] = {}  # by the id of an index: the row of its decision

    def history(self, array: Value) -> History:
        owner = device.owner(array)
        found = self._histories.get(id(owner))
        if found is None:
            found = self._histories[id(owner)] = History(owner)
        return found

    def detach(self) -> None:
        """Give the sealed steps copies of all the arrays that they share with the user."""
        for history in self._constant.values():
            history.extend([])
        self._constant = {}

    def seal(self) -> None:
        """All the rows so far."""
        tape = self.tape
        table, start, end = tape.table, tape.sealed_slots, len(tape.table)
        steps = [step for step in table[start:] if type(step) is Step]
        for step in steps:
            self._strip(step)
        self._preserve(steps)
        for slot in range(start, end):
            if type(table[slot]) is Step:
                table[slot] = self._shared(table[slot])
            else:
                table[slot] = _stand_in(table[slot].shape)
        tape.sealed, tape.sealed_slots, self._decided = tape.size, end, {}

    def _strip(self, step: Step) -> None:
        """Leave only constants in its arguments."""
        op, index = step.op, step.index
        if step.form is None:
            step.form = form_of(step.out, step.like)
        if op is WRITE:
            step.kept = step.options is None  # a parameter inside a block
            step.args = [step.args[0], self._key(step.args[1], index), None if step.kept else step.options.value]
        elif op is READ:
            step.args = [step.args[0], self._key(step.args[1], index)]
        elif op is DECIDE and step.root is not None:
            self._decided[id(step.root)], step.indexes = index, True
        elif op is not PICK and (op.kind not in _RUNNABLE or op.once or len(step.args) != step.count):
            step.kept = not (step.args and op.kind in (Kind.NOISE, Kind.DRAW))  # those can be drawn again
        if self.tape.policy.compiling and (op.forward is np.equal or op.forward is np.not_equal):
            step.kept = True
        if not op.structural and op.kind in _RUNNABLE and len(step.args) == step.count and not step.foreign:
            step.args = [step.args[k] if step.parent(k) < 0 else None for k in range(step.count)]
        step.args = [*step.args, step.out if step.kept else None]

    def _key(self, key: Key, index: int) -> Key:
        if not self._decided:
            return key
        if type(key) is tuple:
            return tuple([self._key(part, index) for part in key])
        if id(key) not in self._decided:
            return key
        self.farthest = max(self.farthest, index - self._decided[id(key)])
        return Decided(index - self._decided[id(key)])

    def _preserve(self, steps: list[Step]) -> None:
        """Give a copy to each step whose constants have been overwritten since."""
        logs, touched = self._writes(), []
        for owner, log in logs.values():
            for row, base in log[1]:
                self.bases[row] = [base]
                touched.append(self.history(owner))
                touched[-1].constants.append((row, self.bases[row], 0))
        for step in steps if logs else ():
            for k in range(len(step.args)):
                if type(step.args[k]) in _MODULES and (found := logs.get(id(device.owner(step.args[k])))):
                    row = step.index + (k == len(step.args) - 1)  # the last is its result
                    if found[1][0][-1][0] >= row:
                        touched.append(self.history(found[0]))
                        touched[-1].constants.append((row, step.args, k))
        for key, (_, log) in logs.items():
            if (history := self._histories.get(key)) is not None:
                self.bytes += history.extend(log[0])
                if self._constant.pop(key, None) is not None:  # an address no longer tells a constant
                    for _, variants in self._patterns.values():
                        variants.clear()

    def _writes(self) -> dict[int, tuple[Value, tuple[list[Overwrite], list[tuple[int, Value]]]]]:
        """For each block of memory: its new writes; and those that need the constants around them, with the root."""
        tape, logs, flats = self.tape, dict[int, Any](), {}
        for index in range(tape.sealed, tape.size):
            if tape.is_write(index):
                root = tape.table[tape.slots[index]]
                if id(root) not in flats:
                    flats[id(root)] = root.reshape(-1)
                write = index, flats[id(root)], int(tape.constants[index]), machine.float64(tape.values[index])
                based = tape.lefts[index] < 0
            elif tape.is_general(index) and tape.step(index).op is WRITE and tape.step(index).options is not None:
                step = tape.step(index)
                record, root = step.options, step.out
                write = index, record.target, record.key, record.old
                based = root is not None and step.parent(0) < 0 and not record.whole
            else:
                continue
            owner = device.owner(write[1])
            if id(owner) not in logs:
                logs[id(owner)] = owner, ([], [])
            logs[id(owner)][1][0].append(write)
            if based and not tape.is_passive(index):
                logs[id(owner)][1][1].append((index, root))
        return logs

    def _shared(self, step: Step) -> Step:
        """What takes the step's place in the table."""
        tape, op, index, args, options = self.tape, step.op, step.index, step.args, step.options
        is_number = step.out is not None and step.like is not None and type(step.out) not in _MODULES
        if is_number and not tape.has_number(index) and op is not WRITE:
            self.numbers[index] = step.out
            self.bytes += 100
        if op is WRITE and options is not None:
            won = options.won if options.won is None or not _has_decided(args[1]) else ...
            described: Any = options.add, options.whole, key_of(won)
            options = Write(None, None, None, None, options.add, won)
            options.whole = step.options.whole
        else:
            described = None if options is None else key_of(options)
        name = op if op.key is None else key_of(op.key)
        pattern = name, described, step.form, step.count, step.kept, step.indexes, tape.positions[index]
        if pattern not in self._patterns:
            self.bytes += _STEP_BYTES + size_of((op.moves, options))
            self._patterns[pattern] = step.sealed(op, options, None, len(self._patterns)), {}
        first, variants = self._patterns[pattern]
        key = tuple([None if arg is None else self._constant_key(arg) for arg in args]), step.distances()
        shared = variants.get(key)
        if shared is None:
            if len(variants) >= _MOST_VARIANTS:
                variants.clear()
            self._keep(args, index)  # type: ignore[arg-type]
            shared = variants[key] = step.sealed(first.op, first.options, args, first.pattern)
        if op.kind is not Kind.SMOOTH or op.numeric:  # `events` still has the step itself
            step.op, step.root, step.args = shared.op, None, shared.args[:-1]
            step.out = step.out if step.kept or step.form is None or not step.form[1] else None
            self.bytes += _STEP_BYTES
        return shared

    def _constant_key(self, value: Value) -> Any:
        """A long array is known by its place, unless it is new and may be just a copy of an earlier one."""
        if type(value) in _MODULES and is_large(value) and (value.base is not None or id(value) in self._constant):
            return device.address(value), value.shape, value.strides, value.dtype
        return key_of(value)

    def _keep(self, args: list[Value], index: int) -> None:
        self.bytes += _STEP_BYTES
        for k, value in enumerate(args):
            if type(value) not in _MODULES:
                self.bytes += size_of(value) if type(value) is tuple else 0
            elif type(value) is _ndarray and not is_large(value):
                args[k] = compact(value.copy("K"))
                self.bytes += value.nbytes
            else:
                history = self.history(value)
                history.constants.append((index + (k == len(args) - 1), args, k))
                if id(history.owner) not in self._constant and id(history.owner) not in self.tape.workspace.owners:
                    self.bytes += history.owner.nbytes
                self._constant[id(history.owner)] = history


def _has_decided(key: Key) -> bool:
    return Decided in map(type, key if type(key) is tuple else [key])


@functools.lru_cache(256)
def _stand_in(shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(0.0, shape)


def key_of(value: Any) -> Any:
    """Something hashable, which is equal for values that are interchangeable."""
    kind = type(value)
    if kind in _EXACT:
        return value
    if kind is float:
        return kind, value or str(value)
    if kind is tuple or kind is list:
        return kind, *[key_of(part) for part in value]
    if kind is slice:
        return kind, key_of(value.start), key_of(value.stop), key_of(value.step)
    if kind is _ndarray and value.dtype != object:
        return kind, value.shape, value.dtype, digest(value)
    if kind in _MODULES:
        return kind, device.address(value), value.shape, value.strides, value.dtype
    if isinstance(value, dict):
        return dict, *[(name, key_of(part)) for name, part in value.items()]
    if kind is Layout:
        return kind, value.root, value.offset, value.shape, value.strides, value.part
    if kind is functools.partial:
        return kind, key_of(value.func), key_of(value.args), key_of(value.keywords)
    if kind is Decided:
        return kind, value.distance
    if kind is bool or kind is complex or isinstance(value, np.generic):
        return kind, value or str(value)
    return (kind, value) if kind.__hash__ is not None and not isinstance(value, tuple) else (kind, id(value))


def digest(array: np.ndarray) -> int:
    """128 bits that stand for a host array's entries."""
    return xxhash.xxh3_128_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
