"""The tape: one row for each step of a run, in order, stored in columns.

| Column | Arithmetic on doubles | One entry read or written | Any other step |
|---|---|---|---|
| `codes` | from `scalars` | `_READ` or `_WRITE` | 0 |
| `lefts`, `rights` | the operands' rows | the memory's version, the value's row | the first two parents |
| `values` | the result | the entry, or what it replaced | the result, if it is a double |
| `constants` | the operand without a row | the entry's number | |
| `slots` | | the array's place in `table` | its `Step`'s place in `table` |

A constant has the row -1. A row is *live* if an adjoint that reached it could go on to a parameter.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import cython
import numpy as np

from diffmagic.core import limits, machine, scalars
from diffmagic.core.forms import FLOAT64, REAL, Form, Key, Kind, Like, Value
from diffmagic.core.forms import like as like_of
from diffmagic.core.frames import Locator
from diffmagic.core.positions import Context, spans
from diffmagic.core.records import Escapes, Workspace
from diffmagic.core.threads import state, with_turn
from diffmagic.model.findings import DiffmagicError, Finding, Span

if TYPE_CHECKING:
    from diffmagic.core.op import Op
    from diffmagic.core.values import Memory

_LIVE, _DECIDES, _TYPE_SHIFT, _CONSTANT_SHIFT, _PASSIVE = 1, 2, 2, 4, 64  # the bits of `flags`
_FLOAT, _NUMPY, _INT = 1, 2, 3  # the types that a double in a column can stand for
_LESS, _READ, _WRITE, _FLAT = scalars.CODES[np.less], 62, 63, Kind.FLAT
LIVE, READ_CODE, WRITE_CODE = _LIVE, _READ, _WRITE  # a compiled module's own constants are private to it
ROW_BYTES, _STEP_BYTES = 35, 400
_TAPE: ContextVar["Tape | None"] = ContextVar("tape", default=None)
_float64, _int64 = np.float64, np.int64
OPS: list[Any] = [None] * 64  # the operation that each code stands for


def declare(op: "Op", code: int) -> None:
    OPS[code] = op


def declare_entries(read: "Op", write: "Op") -> None:
    OPS[_READ], OPS[_WRITE] = read, write


def type_of_number(value: object) -> int:
    """Which type a double would stand for, or 0 if it can't hold `value` exactly."""
    kind = type(value)
    if kind is float:
        return _FLOAT
    if kind is _float64:
        return _NUMPY
    if (kind is int or kind is bool or kind is _int64) and -1e15 < value < 1e15:  # type: ignore[operator]
        return _NUMPY if kind is _int64 else _INT
    return 0


def boxed(number: float, number_type: int) -> Value:
    if number_type == _NUMPY:
        return machine.float64(number)
    if number_type == _INT:
        return int(number)
    return number


class Policy:
    """How a run is recorded."""

    def __init__(self) -> None:
        self.device: ModuleType | None = None  # with --device: the module of the run's arrays
        self.relocation: Any = None  # and what copies arrays there
        self.sampler: Any = None  # an estimator that takes charge of draws
        self.compiling = False  # the tape is to be compiled, so decisions keep their values
        self.replay_only = False  # the run serves nothing else
        self.lean = False  # the run is long, so work that no parameter touches is recorded too, to be computed again
        self.progress: Callable[[str, int, int], None] | None = None  # is told how far a long sweep has come
        self.seeded: list[bool] = []  # for each generator that it made or seeded: whether it is new, with a fixed seed

    def departs(self) -> bool:
        """Where a replay needs other steps than the usual: whether to take those, or else to give up compiling."""
        self.compiling = self.compiling and self.replay_only
        return self.compiling


@cython.no_gc
@cython.cclass
class Write:
    """What a write replaced. Its step has `args` (path, key) and `parents` (the memory before, the value)."""

    def __init__(
        self, target: Value, key: Key, old: Value, value: Value = None, add: bool = False, won: Value = None
    ) -> None:
        self.target, self.key, self.old, self.value, self.add = target, key, old, value, add
        self.view: Value = None  # `target[key]`, if that is a view with as many axes as the value
        self.memory: Memory | None = None  # if it is known
        self.whole = False  # it replaced every entry of the memory
        self.won = won  # where an index appears twice: the entries of the value that survive


@cython.no_gc
@cython.cclass
class Step:
    """One row as an object. That of a bare row is made when it is asked for, so compare steps with `==`.

    Large values that no rule reads are dropped from `args` and `out`. So are all that can be computed again, once the
    row is sealed.
    """

    tape: "Tape"
    index: int
    count: int  # of its parents
    op: "Op"
    args: Sequence[Value]
    out: Value
    options: Any
    like: Like
    root: Value  # for a read of a view that is kept: its memory, which tells where it lies
    form: Form | None  # of its result, once that has been dropped
    kept: bool  # its result can't be computed again
    foreign: bool  # its arguments aren't what their rows made, since other code can write to them
    indexes: bool  # for a decision: a later step has its value as an index
    pattern: int  # once it is sealed: the same for steps that differ only in their constants and parents
    _more: list[int]  # how far back its parents after the second are. It is 0 for a constant

    def __eq__(self, other: object) -> bool:
        return type(other) is Step and other.index == self.index and other.tape is self.tape

    def __hash__(self) -> int:
        return self.index

    def parent(self, k: int) -> int:
        """The row that made argument `k`."""
        self.tape.check(self.index)
        if k < 2:
            return self.tape.lefts[self.index] if k == 0 else self.tape.rights[self.index]
        return self.index - self._more[k - 2] if self._more[k - 2] else -1

    def distances(self) -> tuple[int, ...]:
        return tuple(self._more) if self.count > 2 else ()

    def sealed(self, op: "Op", options: object, args: Any, pattern: int) -> "Step":
        """What stands in the table for this step and those like it. The last of `args` is the result."""
        made = self.alike(-1)
        made.op, made.options, made.args, made.pattern = op, options, args, pattern
        return made

    def alike(self, index: int) -> "Step":
        made = _new_step(self.tape, index, self.op, self.like)
        made.options, made.count, made.form, made.pattern = self.options, self.count, self.form, self.pattern
        made.kept, made.foreign, made.indexes = self.kept, self.foreign, self.indexes
        if self.count > 2:
            made._more = self._more
        return made

    @property
    def parents(self) -> list["Step | None"]:
        """The step that made each argument, or None for a constant."""
        return [None if self.parent(k) < 0 else self.tape.step(self.parent(k)) for k in range(self.count)]

    @property
    def live(self) -> bool:
        return self.tape.is_live(self.index)

    @live.setter
    def live(self, live: bool) -> None:
        index = self.tape.check(self.index)
        self.tape.flags[index] = self.tape.flags[index] & ~_LIVE | (_LIVE if live else 0)

    @property
    def decides(self) -> bool:
        """Whether its result left the tape to steer the program."""
        return bool(self.tape.flags[self.tape.check(self.index)] & _DECIDES)

    def mark_decision(self) -> None:
        self.tape.flags[self.tape.check(self.index)] |= _DECIDES

    @property
    def position(self) -> tuple[Context | None, int]:
        """The call of the user's code in which it was taken, and the offset in that code."""
        return self.tape.locator.decode(self.tape.positions[self.tape.check(self.index)])

    @property
    def place(self) -> tuple[int, int]:
        """The same for all steps of one instruction, whatever called it."""
        context, offset = self.position
        return id(context and context.code), offset

    def spans(self) -> tuple[Span, ...]:
        return spans(*self.position)


def _new_step(tape: "Tape", index: int, op: "Op", like: Like) -> Step:
    step = Step.__new__(Step)
    step.tape, step.index, step.op, step.like, step.pattern = tape, index, op, like, -1
    step.options = step.root = step.form = step.out = None
    step.kept = step.foreign = step.indexes = False
    return step


class Tape:
    """The steps of one run. Frames from `base` outwards are not the run's."""

    codes: memoryview
    kinds: memoryview
    flags: memoryview
    lefts: memoryview
    rights: memoryview
    positions: memoryview
    slots: memoryview
    values: "memoryview[float]"
    constants: "memoryview[float]"

    def __init__(self, base: FrameType | None = None) -> None:
        self.size = self.bytes = self._room = 0  # its rows, the bytes that they keep, and the rows until a check
        self._allowance = min(limits.LIMITS.tape_bytes, limits.SURELY_FREE)
        self.table: list[Any] = []
        self.events: list[Step] = []  # the steps in `table` that aren't smooth or exact, for diagnosis
        self.locator, self.policy, self.escapes, self.workspace = Locator(base), Policy(), Escapes(), Workspace()
        self.latest_like: Any = None
        self.checkpoints: Any = None  # if it is kept within a budget
        self.sealed = self.sealed_slots = 0  # how many rows, and entries of `table`, have dropped their values
        self.due, self.holds, self.was_held = sys.maxsize, 0, False  # the bytes at which its present piece ends
        self.filled = 0  # the rows before this have their dropped values back
        self.memories: list[Any] | None = None  # weak references, once it is sealed
        self.running = True
        self.switching = False  # a moving value has met a threshold, so steps keep what a mask's adjoint needs
        self.shared = False  # other threads have joined the run
        self._resize(0)

    def _resize(self, capacity: int) -> None:
        """One column at a time, so that the tape is never held twice."""
        column = functools.partial(self._grown, capacity)
        self.codes, self.kinds, self.flags = column("codes", "B"), column("kinds", "B"), column("flags", "B")
        self.lefts, self.rights = column("lefts", "i"), column("rights", "i")
        self.positions, self.slots = column("positions", "i"), column("slots", "i")
        self.values = column("values", "d")
        self.constants = column("constants", "d")

    def _grown(self, capacity: int, name: str, letter: str) -> Any:
        column = np.empty(capacity, letter)
        if self.size:
            column[: self.size] = self.column(name)
        return column.data

    def column(self, name: str) -> np.ndarray:
        return np.asarray(getattr(self, name))[: self.size]

    def make_room(self) -> None:
        """Refuse a run that has outgrown a limit or the machine. Otherwise allow it to grow for a while."""
        if found := limits.excess(self.size + 1, self.bytes, self.bytes + self.size * ROW_BYTES):
            message = f"the recording grew past {found[0]}"
            finding = Finding("limit", "error", (), message, found[1], "still running here", self.here())
            self.refuse(DiffmagicError(finding))
        if self.size >= len(self.constants):  # the last column to grow, in case that was interrupted
            growth = 8 if self.size < 2**17 else 1.25 if self.size < 2**20 else 4  # spare room costs less than copies
            self._resize(min(max(int(growth * self.size), 2048), limits.most_steps()))
        self._room = min(len(self.constants), self.size + 2**20, limits.most_steps())
        self._allowance = min(limits.LIMITS.tape_bytes, self.bytes + limits.SURELY_FREE)

    def row(
        self, code: int, left: int, right: int, value: float, number_type: int, constant: float, constant_type: int
    ) -> int:
        """Append a row at the user's present position."""
        position = self.locator.position()
        while self.size >= self._room:
            self.make_room()
        index = self.size
        if left >= index or right >= index:
            self.check(max(left, right))
        flags = number_type << _TYPE_SHIFT | constant_type << _CONSTANT_SHIFT
        if _LESS <= code < _READ:
            self.kinds[index], self.flags[index] = _FLAT, flags | _DECIDES
        else:
            live = (self.flags[left] if left >= 0 else 0) | (self.flags[right] if right >= 0 else 0)
            self.kinds[index], self.flags[index] = 0, flags | live & _LIVE
        self.codes[index], self.lefts[index], self.rights[index] = code, left, right
        self.values[index], self.constants[index], self.positions[index] = value, constant, position
        self.size = index + 1
        return index

    def entry_row(self, write: bool, version: int, written: int, value: float, slot: int, number: int) -> int:
        index = self.row(_WRITE if write else _READ, version, written, value, _NUMPY, number, 0)
        self.slots[index] = slot
        return index

    def record(
        self, op: "Op", kind: int, args: Sequence[Value], parents: list[int], out: Value, like: Like, live: bool
    ) -> Step:
        """Append a step that isn't a bare row."""
        self.bytes += _STEP_BYTES
        if self.bytes > self._allowance:
            self.make_room()
        left, right = parents[0] if parents else -1, parents[1] if len(parents) > 1 else -1
        index = self.row(0, left, right, 0.0, 0, 0.0, 0)
        step = _new_step(self, index, op, like)
        step.args, step.out, step.count = machine.untracked(args), out, len(parents)
        if step.count > 2:
            step._more = [0 if parent < 0 else index - parent for parent in parents[2:]]
        self.slots[index], self.kinds[index], self.flags[index] = len(self.table), kind, live
        self.table.append(step)
        if kind:
            self.events.append(step)
        return step

    def add(
        self,
        op: "Op",
        args: Sequence[Value],
        parents: Sequence[Step | None],
        out: Value,
        live: bool,
        options: object = None,
    ) -> Step:
        """`record`, for callers that hold steps."""
        if self.waits():
            return with_turn(self.add, op, args, parents, out, live, options)
        rows = [-1 if parent is None or parent.tape is not self else self.check(parent.index) for parent in parents]
        step = self.record(op, op.kind, args, rows, out, like_of(out), live)
        step.options = options
        return step

    def set_number(self, index: int, value: float, number_type: int) -> int:
        """Let bare rows take a step's result as an operand."""
        if self.is_general(index):
            self.values[index] = value
            self.flags[index] = self.flags[index] & (_LIVE | _DECIDES) | number_type << _TYPE_SHIFT
        return 0

    def has_number(self, index: int) -> bool:
        return self.flags[self.check(index)] >> _TYPE_SHIFT & 3 != 0

    def mark_passive(self, index: int) -> int:
        self.flags[self.check(index)] |= _PASSIVE
        return 0

    def is_passive(self, index: int) -> bool:
        """Whether a write only changed constants, and is there just to be undone."""
        return self.flags[self.check(index)] & _PASSIVE != 0

    def is_live(self, index: int) -> bool:
        return 0 <= index < self.size and self.flags[index] & _LIVE != 0

    def is_general(self, index: int) -> bool:
        return 0 <= index < self.size and self.codes[index] == 0

    def is_write(self, index: int) -> bool:
        return 0 <= index < self.size and self.codes[index] == _WRITE

    def is_view(self, index: int) -> bool:
        """Whether a row's result looks into the memory of its parent."""
        if not self.is_general(index):
            return False
        step: Step = self.table[self.slots[index]]
        return step.op is OPS[_READ] and step.args[1] is None

    def can_undo(self, index: int) -> bool:
        """Whether a row is a bare write to an array that steps look into. Sealed steps have their own constants."""
        return self.is_write(index) and not (index < self.sealed and self.flags[index] & _PASSIVE)

    def like_at(self, index: int) -> Like:
        if self.is_general(index):
            step: Step = self.table[self.slots[index]]
            return step.like
        return (self.table[self.slots[index]].shape, FLOAT64, np) if self.is_write(index) else REAL

    def check(self, index: int) -> int:
        if not 0 <= index < self.size:
            raise IndexError("the step's tape has been released")
        return index

    def step(self, index: int) -> Step:
        if self.is_general(index):
            step: Step = self.table[self.slots[index]]
            return step if step.index == index else self._unsealed(step, index)
        code = self.codes[self.check(index)]
        step = _new_step(self, index, OPS[code], REAL)
        step.out = boxed(self.values[index], self.flags[index] >> _TYPE_SHIFT & 3)
        if code >= _READ:
            root = self.table[self.slots[index]]
            number = int(self.constants[index])
            key = number if root.ndim == 1 else tuple(map(int, np.unravel_index(number, root.shape)))
            step.args, step.count = ((), key), 1
            if code == _WRITE:
                step.options, step.out, step.like, step.count = Write(root, key, step.out), root, self.like_at(index), 2
            return step
        step.count = step.op.forward.nin  # type: ignore[attr-defined]
        step.args = [self._argument(index, step.parent(k)) for k in range(step.count)]
        if scalars.is_comparison(code):
            step.out = step.out != 0
        return step

    def _unsealed(self, shared: Step, index: int) -> Step:
        step = shared.alike(index)
        step.args, step.out = shared.args[:-1], shared.args[-1]
        if self.has_number(index):
            step.out = boxed(self.values[index], self.flags[index] >> _TYPE_SHIFT & 3)
        return step

    def _argument(self, index: int, parent: int) -> Value:
        flags = self.flags[index] >> _CONSTANT_SHIFT if parent < 0 else self.flags[parent] >> _TYPE_SHIFT
        return boxed(self.constants[index] if parent < 0 else self.values[parent], flags & 3)

    def steps(self, start: int = 0, end: int | None = None) -> list[Step]:
        return [self.step(index) for index in range(start, self.size if end is None else end)]

    def general(self) -> list[Step]:
        """The steps that aren't bare rows. Sealed ones have no index."""
        return [step for step in self.table if type(step) is Step]

    def flat(self, start: int, end: int) -> list[Step]:
        """The comparisons, roundings and the like, bare rows included."""
        return list(map(self.step, (start + np.flatnonzero(self.column("kinds")[start:end] == _FLAT)).tolist()))

    def decisions(self) -> np.ndarray:
        """Which rows steered the program."""
        return self.column("flags") & _DECIDES != 0

    def pieces(self, start: int, end: int, backward: bool, everything: bool = False) -> Iterable[tuple[int, int]]:
        """Cuts some rows into ranges, in the order of a sweep. Each has its values until the next is asked for.

        Those are the values that its rules read. With `everything`, a sealed range has the others too.
        """
        if not self.sealed or (self.running and start >= self.sealed):
            return [(start, end)]
        if self.running:
            raise DiffmagicError(
                "A gradient inside the run needs values that have been dropped to save memory. "
                "Raise the budget with %config DiffMagics.tape_budget = ..."
            )
        found: Iterable[tuple[int, int]] = self.checkpoints.pieces(start, end, backward, everything)
        return found

    def between_steps(self) -> int:
        """Called where no step is half taken."""
        if self.bytes > self.due:
            self.was_held = self.was_held or self.holds > 0
            if not self.holds:
                self.checkpoints.tend()
        return 0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """No values are dropped during the block."""
        self.holds += 1
        try:
            yield
        finally:
            self.holds -= 1

    def waits(self) -> bool:
        """Whether this thread must take its turn before it adds a step."""
        return self.shared and state.step_lock is not None

    def here(self) -> tuple[Span, ...]:
        return with_turn(self.here) if self.waits() else spans(*self.locator.decode(self.locator.position()))

    def refuse(self, error: DiffmagicError) -> NoReturn:
        self.workspace.refusal = self.workspace.refusal or error
        raise error

    def finish(self) -> None:
        """End the forward run, and let go of the user's frames."""
        self.running = False
        self.workspace.capture = None  # type: ignore[assignment]
        self.locator.forget_frames()

    def release(self) -> None:
        """Free the steps. A traced value that outlives the run keeps the tape itself alive."""
        self.finish()
        self.size = self._room = self.sealed = 0
        self.checkpoints = self.memories = self.policy.progress = None
        self._resize(0)
        self.table, self.events, self.escapes = [], [], Escapes()
        self.workspace, self.policy.sampler = Workspace(), None  # the collector can't see a cycle through a scalar


def current_tape() -> Tape | None:
    """The tape that this thread is writing. Values of any other tape act as plain ones."""
    tape: Tape | None = machine.get(_TAPE)
    return tape if tape is not None and tape.running else None


def open_tape() -> Tape:
    """The same, for code that runs only while there is one."""
    tape = current_tape()
    if tape is None:
        raise RuntimeError("no run is being recorded")
    return tape


class using:
    """Record on `tape`. With None, traced values act as their plain values.

    It is no generator, because one that an interrupt has left open would set the tape when it is collected.
    """

    def __init__(self, tape: Tape | None) -> None:
        self._tape = tape

    def __enter__(self) -> None:
        self._before = _TAPE.get()
        _TAPE.set(self._tape)

    def __exit__(self, *_: object) -> None:
        _TAPE.set(self._before)
