"""The backward sweep: from the last step to the first, undoing writes so that each rule sees the values it saved."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from diffmagic.core import machine, scalars
from diffmagic.core.blocks import LONG, by_rows, chain_from, pull_chain
from diffmagic.core.buffers import Buffer, distinct, fit, takes_device_gradient
from diffmagic.core.device import MODULES, cupy_loaded, module_of
from diffmagic.core.forms import REAL, Kind, Like, Value
from diffmagic.core.indexing import entries, is_basic, log_overwrite, setitem
from diffmagic.core.interrupts import interruptibly, uninterrupted
from diffmagic.core.layout import Layout
from diffmagic.core.nests import plain
from diffmagic.core.op import PICK, READ, WRITE, fresh, moved, picks
from diffmagic.core.tape import LIVE, READ_CODE, WRITE_CODE, Step, Tape, Write, current_tape
from diffmagic.core.thrift import BUFFER
from diffmagic.core.values import Array, copied, wrap_row

# A row's adjoint has parts in `_numbers`, in `adjoints` and in `_outers`; and its write has been undone.
_NUMBER, _OBJECT, _DEFERRED, _UNDONE = 1, 2, 4, 8
_LONG, _MOST_DEFERRED, _MULTIPLY = LONG, 256, scalars.CODES[np.multiply]
_LIVE, _READ, _WRITE = LIVE, READ_CODE, WRITE_CODE
_sum = np.add.reduce
_MODULES, _float64, _ndarray, _SMOOTH, _REAL = MODULES, np.float64, np.ndarray, Kind.SMOOTH, REAL


class Backward:
    """One sweep over the rows from `start` to `end`.

    While `tape` itself is being recorded, the sweep is traced too, which gives higher derivatives.
    Subclasses override `pull` to watch or correct rules.
    """

    def __init__(self, tape: Tape, start: int = 0, end: int | None = None) -> None:
        self.tape, self.end = tape, tape.size if end is None else min(end, tape.size)
        self.start = min(max(start, 0), self.end)
        self.traced = current_tape() is tape
        self.leaves: dict[Step, Value] = {}
        self.adjoints: dict[int, Value] = {}  # by row. When the sweep is done, those that reached earlier rows are left
        self.ties: list[tuple[int, Value]] | None = (
            None  # if a list: rows that may have met a tie, and whether they did
        )
        self.marks: Callable[[Step, Value], None] | None = None  # is told each mark, and the gradient there
        self._direct = not self.traced and type(self).pull is Backward.pull
        self._numbers: memoryview[float] = memoryview(np.empty(self.end - self.start))  # type: ignore[arg-type]
        self._states = memoryview(np.zeros(self.end - self.start, np.uint8))  # type: ignore[arg-type]
        self._undone: dict[int, Value] = {}  # what writes other than bare rows had written
        self.first, self.last = self.start, self.end  # the piece that it is at
        self._lowest = self.end
        self._outers: dict[int, list[tuple[Value, Value]]] = {}

    def run(self, seeds: Iterable[tuple[Step, Value]]) -> dict[Step, Value]:
        """Send each seed back from its step. Returns the adjoint of every leaf that one reached."""
        self.seed(seeds)
        for first, last in self.tape.pieces(self.start, self.end, True):
            self.over(first, last)
        return self.leaves

    def seed(self, seeds: Iterable[tuple[Step, Value]]) -> None:
        with np.errstate(all="ignore"):
            for step, g in seeds:
                self.give(self.tape.check(step.index), g)

    def over(self, first: int, last: int) -> None:
        """Go back over the next of the tape's `pieces`."""
        self.first, self._lowest = max(first, self.start), min(last, self.end)
        self.last, self.tape.holds = self._lowest, self.tape.holds + 1
        try:
            with np.errstate(all="ignore"):
                np.setbufsize(BUFFER)  # until the block ends
                interruptibly(self.sweep)
        finally:
            self.tape.holds -= 1
            if self._undone or self._lowest < self.last:
                with uninterrupted():
                    self._redo()

    def sweep(self) -> None:
        tape = self.tape
        for index in range(self.last - 1, self.first - 1, -1):
            if not index & 0xFFF:
                machine.check_signals()
            if index >= tape.size:
                tape.check(index)
            state = self._states[index - self.start]
            code = tape.codes[index]
            if code == 0:
                machine.check_signals()
                self.visit(tape.step(index))
            elif code == _WRITE and not self.traced:
                if tape.can_undo(index):
                    self._unwrite_entry(index)
            elif state == _NUMBER and code < _READ:
                self._arithmetic(index)
            elif code == _WRITE or (state and not (state == _NUMBER and self._unread_entry(index))):
                self.visit(tape.step(index))

    def _redo(self) -> None:
        tape = self.tape
        while self._undone and next(reversed(self._undone)) < self.start:
            earlier, values = self._undone.popitem()
            self._put(tape.step(earlier).options, values)
        for index in range(self._lowest, self.last):
            if self._states[index - self.start] & _UNDONE and tape.is_write(index) and not self.traced:
                root = tape.table[tape.slots[index]]
                machine.store(root, int(tape.constants[index]), self._numbers[index - self.start])
            elif self._states[index - self.start] & _UNDONE:
                self._put(tape.step(index).options, self._undone.pop(index))

    def _arithmetic(self, index: int) -> int:
        tape = self.tape
        code, left, right, g = (
            tape.codes[index],
            tape.lefts[index],
            tape.rights[index],
            self._numbers[index - self.start],
        )
        x = tape.constants[index] if left < 0 else tape.values[left]
        y = tape.constants[index] if right < 0 else tape.values[right]
        if left >= 0 and tape.flags[left] & _LIVE:
            self._add(left, scalars.pull(code, False, g, tape.values[index], x, y))
        if right >= 0 and tape.flags[right] & _LIVE:
            self._add(right, scalars.pull(code, True, g, tape.values[index], x, y))
        if x * (x - y) == 0 and g != 0 and self.ties is not None and scalars.is_tie(code, x, y):
            self.ties.append((index, True))
        return 0

    def _add(self, index: int, g: float) -> int:
        """Add to the adjoint of a row whose result is a double."""
        if not self.start <= index < self.end:
            return self.give(index, machine.float64(g))
        index -= self.start
        self._numbers[index] = self._numbers[index] + g if self._states[index] & _NUMBER else g
        self._states[index] |= _NUMBER
        return 0

    def _unread_entry(self, index: int) -> bool:
        found = self.adjoints.get(self.tape.lefts[index])
        if type(found) is not Buffer:
            return False
        buffer, entry = found, int(self.tape.constants[index])
        if not machine.is_doubles(buffer.array):
            return False
        machine.store(buffer.array, entry, machine.load(buffer.array, entry) + self._numbers[index - self.start])
        return True

    def _unwrite_entry(self, index: int) -> int:
        tape = self.tape
        root, entry = tape.table[tape.slots[index]], int(tape.constants[index])
        g = self.take(index)
        self._numbers[index - self.start], self._lowest = machine.load(root, entry), index
        self._states[index - self.start] = _UNDONE
        machine.store(root, entry, tape.values[index])
        before, written = tape.lefts[index], tape.rights[index]
        if type(g) is Buffer and self._direct and machine.is_doubles(g.array):
            buffer = g
            if tape.is_live(written):
                self._add(written, machine.load(buffer.array, entry))
            machine.store(buffer.array, entry, 0.0)
            if tape.is_live(before):
                self.give(before, buffer)
        elif g is not None:
            self._unwrite(tape.step(index), g)
        return 0

    def take(self, index: int) -> Value:
        """Remove a row's adjoint, and return it. It is None if none has reached the row."""
        if not self.start <= index < self.end:
            return self.adjoints.pop(index, None)
        if self._states[index - self.start] & _DEFERRED:
            self._settle(index)
        state = self._states[index - self.start]
        self._states[index - self.start] = 0
        g = self.adjoints.pop(index) if state & _OBJECT else None
        if not state & _NUMBER:
            return g
        number = machine.float64(self._numbers[index - self.start])
        return number if g is None else g + number

    def visit(self, step: Step) -> None:
        """Pass a step's adjoint on to its parents."""
        op, g = step.op, self.take(step.index)
        owned = type(g) is Buffer
        if op is WRITE:
            self._undo(step)
            return None if g is None else self._unwrite(step, g)
        if owned:
            buffer = g
            g = buffer.array
        if op.structural:
            return self._structural(step, g)
        if g is None or op.kind is not _SMOOTH:
            return None
        if self._direct and type(g) is _ndarray and machine.size(g) >= _LONG and self._chain(step, g):
            return None
        if op.tie is not None and self.ties is not None:
            # A zero adjoint makes a corner harmless, but not to the derivative of that adjoint.
            tied = op.tie(1.0 if self.traced else plain(g), step.out, *step.args, **(step.options or {}))
            self.ties.append((step.index, np.any(tied)))
        if self._direct and step.options is None and op.joint is None:
            return self._pull_directly(step, g, owned)
        wanted = [k for k in range(step.count) if self.tape.is_live(step.parent(k))]
        for which, part in zip(wanted, self.pull(step, g, wanted), strict=True):
            self.give(step.parent(which), part, step)
        return None

    def _chain(self, last: Step, g: Value) -> bool:
        """Run the rules of a chain of long elementwise steps block by block, if `last` ends one."""
        chain = chain_from(last, self.first) if current_tape() is None else []
        if chain:
            given = {step.index: self.take(step.index) for step in chain} | {last.index: g}
            arrays = {row: x.array if type(x) is Buffer else x for row, x in given.items() if x is not None}
            found, ties = pull_chain(chain, arrays)
            for row, part in found.items():
                self.give(row, part, last, machine.owns_data(part))
            if self.ties is not None:
                self.ties += [(row, True) for row in sorted(ties, reverse=True)]
        return bool(chain)

    def _defer(self, index: int, factors: tuple[Value, Value]) -> None:
        """Outer products that go to one row are summed as one matrix product."""
        pending = self._outers.setdefault(index, [])
        pending.append((factors[0].copy(), factors[1].copy()))  # a write may be undone in the meantime
        self._states[index - self.start] |= _DEFERRED
        if len(pending) == _MOST_DEFERRED:
            self._settle(index)

    def _settle(self, index: int) -> None:
        columns, rows = map(np.array, zip(*self._outers.pop(index), strict=True))
        self._states[index - self.start] &= ~_DEFERRED
        alone = len(rows) == 1 and columns.size * rows.size >= _LONG
        total = by_rows(np.multiply, (columns.T, rows), np.multiply) if alone else np.dot(columns.T, rows)
        self.give(index, total, None, True)

    def _pull_directly(self, step: Step, g: Value, owned: bool) -> None:
        """One rule at a time. A rule is linear in `g`, so it gives `g`, a view of it, or a new array."""
        op = step.op
        for k in range(step.count):
            parent = step.parent(k)
            if not self.tape.is_live(parent):
                continue
            defers = op.outer is not None and type(g) is _ndarray and parent >= self.start and current_tape() is None
            factors = op.outer(k, g, *step.args) if defers else None  # type: ignore[misc]
            if factors is not None:
                self._defer(parent, factors)
            else:
                part = machine.combine(op.code, g, step.args[1 - k]) if op.code == _MULTIPLY else None
                part = op.rules[k](g, step.out, *step.args) if part is None else part  # type: ignore[misc]
                last = k + 1 == step.count or (k + 2 == step.count and not self.tape.is_live(step.parent(k + 1)))
                new = part is not g and machine.owns_data(part)
                if self.give(parent, part, step, new or (part is g and owned and last)) and not new:
                    owned = False

    def pull(self, step: Step, g: Value, wanted: list[int]) -> Sequence[Value]:
        """The adjoints of a smooth step's arguments."""
        out, args = self.saved(step)
        return step.op.pull(g, out, args, wanted, step.options)

    def saved(self, step: Step) -> tuple[Value, Sequence[Value]]:
        """The result and the arguments of a step, traced if the sweep is."""
        if not self.traced:
            return step.out, step.args
        args = [None if x is None else wrap_row(self.tape, x, step.parent(k)) for k, x in enumerate(step.args)]
        if isinstance(step.out, (tuple, list)):
            return picks(self.tape, step), args
        return None if step.out is None else wrap_row(self.tape, step.out, step.index), args

    def give(self, index: int, g: Value, giver: Step | None = None, owned: bool = False) -> bool:
        """Add to a row's adjoint. If `g` is `owned`, it may be changed later. Returns whether `g` itself is kept."""
        if g is None:
            return False
        inside = self.start <= index < self.end
        before = self.adjoints.get(index) if not inside or self._states[index - self.start] & _OBJECT else None
        if type(g) is Buffer and before is not None:
            g = g.array
        if type(g) is not Buffer:
            like = self.tape.like_at(index)
            shape = like[0]
            if not shape or like[2] is not np or not machine.has_form(g, shape, like[1]):
                g, owned = self._fitted(index, g, like, giver), False
                if like is _REAL and inside and self._direct and type(g) is _float64:
                    return bool(self._add(index, g))
            if type(before) is Buffer:
                buffer = before
                if type(buffer.array) is Array:
                    setitem(buffer.array, ..., g, True)
                elif not machine.add_at_view(buffer.array, buffer.array, buffer.array, g):
                    buffer.array += g
                return False
            if before is not None and owned and type(before) is _ndarray:
                if not machine.add_at_view(g, g, g, before):
                    g += before
            elif before is not None:
                g = before + g
                owned = bool(shape) and (current_tape() is None or type(g) is Array)
            g = Buffer(g) if owned and (current_tape() is None or type(g) is Array) else g
        self._set(index, g)
        return True

    def _fitted(self, index: int, g: Value, like: Like, giver: Step | None) -> Value:
        if like is _REAL and type(plain(g)) is _float64:
            return g
        if like is _REAL and machine.is_doubles(g):
            return _sum(g, None)
        raw = plain(g)
        if _MODULES.get(type(raw)) is not like[2] or raw.shape != like[0] or raw.dtype != like[1]:
            g = fit(g, like, giver)
            if cupy_loaded() and module_of(g) is not like[2] and not takes_device_gradient(self.tape.step(index)):
                g = moved(g, like[2])
        if like[2] is np and not like[0] and cupy_loaded() and type(plain(g)) is _ndarray:
            g = g[()]  # CuPy adds a NumPy scalar to its arrays, but not an array without axes
        return g

    def _structural(self, step: Step, g: Value) -> None:
        if g is None:
            if step.op.kind is Kind.MARK and self.marks is not None:
                self.marks(step, self._peek(step))
        elif step.op is READ:
            self._unread(step, g)
        elif step.op is PICK:
            parts = list(self.take(step.parent(0)) or [None] * step.args[1])
            parts[step.args[0]] = g if parts[step.args[0]] is None else parts[step.args[0]] + g
            self._set(step.parent(0), tuple(parts))
        else:
            self.leaves[step] = g
            if self.tape.is_live(step.parent(0)):  # the argument of an inner gradient, seen from outside
                self.give(step.parent(0), g)

    def _set(self, index: int, g: Value) -> None:
        self.adjoints[index] = g
        if self.start <= index < self.end:
            self._states[index - self.start] |= _OBJECT

    def _undo(self, step: Step) -> None:
        record = step.options
        if record is None or record.old is None:
            return
        if record.memory is None or record.memory.read or not self._direct:
            self._undone[step.index] = entries(record.target, record.key)
            if self.start <= step.index < self.end:
                self._lowest = step.index
                self._states[step.index - self.start] = _UNDONE
            self._put(record, record.old)

    def _put(self, record: Write, values: Value) -> None:
        if self.traced:
            log_overwrite(self.tape, record.target, record.key)
        record.target[record.key] = values

    def _own(self, g: Value, like: Like, path: Sequence[Any]) -> Buffer:
        if type(g) is Buffer:
            return g
        if path and type(path[0]) is Layout and not path[0].in_c_order:
            return Buffer(g)  # laying it out makes the copy
        buffer = Buffer(fresh((like[2].zeros if g is None else like[2].empty)(like[0], like[1])))
        if g is not None:
            buffer.array[...] = g
        return buffer

    def _unread(self, step: Step, g: Value) -> None:
        (path, key), memory = step.args, step.parent(0)
        like, found = self.tape.like_at(memory), self.adjoints.get(memory)
        if type(found) is not Buffer:
            found = self._own(self.take(memory), like, path)
            self._set(memory, found)
        buffer = found
        if step.root is not None and machine.add_at_view(buffer.array, step.root, step.out, g):
            return
        target, layout = buffer.at(path, like)
        if layout is not None:
            if layout.part == "imag":
                g = -g
            if layout.repeats():
                target, key, g = distinct(buffer.flat, target, path, key, g)
        if type(target) is Array or not (key is None or is_basic(key)):
            setitem(target, ... if key is None else key, g, True)
        elif key is None:
            target += g
        else:
            target[key] += g

    def _unwrite(self, step: Step, g: Value) -> None:
        (path, key), before, value, record = step.args, step.parent(0), step.parent(1), step.options
        moving, kept = self.tape.is_live(value), self.tape.is_live(before)
        if moving and kept and type(g) is Buffer and record is not None and record.view is not None:
            part = machine.take_at_view(g.array, step.out, record.view, not record.add)
            if part is not None:
                self.give(value, part, step, True)
                self.give(before, g)
                return
        if not path and not kept and is_basic(key):  # nothing else will look at the adjoint
            target, layout = g.array if type(g) is Buffer else g, None
            if np.ndim(plain(target)) == 0:
                key = None
        else:
            g = buffer = self._own(g, step.like, path)
            target, layout = buffer.at(path, step.like)
        if moving:
            part, owned = target if key is None else target[key], False
            if kept and is_basic(key) and type(plain(part)) in _MODULES:
                part, owned = part.copy(), True
            if record is not None and record.won is not None:
                part = np.where(record.won, part, 0)
            if layout is not None and layout.part == "imag":
                part = -part
            missing = len(self.tape.like_at(value)[0]) - getattr(part, "ndim", 0)  # `a[0] = b` takes leading axes of 1
            self.give(value, np.reshape(part, (1,) * missing + np.shape(part)) if missing > 0 else part, step, owned)
        if kept:
            if record is None or not record.add:
                target[key] = 0
            self.give(before, g)

    def _peek(self, mark: Step) -> Value:
        """The gradient that has reached a mark's value from the steps after it."""
        watched, path = mark.parent(0), mark.args[0]
        g = None if watched < 0 else self.take(watched)
        if g is None:
            return None
        if path:
            g = self._own(g, self.tape.like_at(watched), path)
        self._set(watched, g)
        g = plain(g.at(path, self.tape.like_at(watched))[0] if type(g) is Buffer else g)
        return np.conj(g) if np.iscomplexobj(g) else copied(g)
