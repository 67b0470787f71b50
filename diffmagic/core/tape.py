"""The tape: one record for each step of a run, in order."""

import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from types import FrameType
from typing import Any, NoReturn

import numpy as np
from autograd.tracer import Node

from diffmagic.core.device import MODULES, free_memory
from diffmagic.core.positions import USER_FILES, Context, spans
from diffmagic.core.threads import in_turn, state
from diffmagic.model.findings import DiffmagicError, Finding, Span


class Kind(Enum):
    """What a step does to a gradient."""

    SMOOTH = auto()  # passes it on, by a rule
    LEAF = auto()  # collects it: a parameter
    FLAT = auto()  # has none to pass: a comparison, a rounding, an index
    STOP = auto()  # cuts it on purpose
    ESCAPE = auto()  # loses it: the value went where it can't be followed
    NOISE = auto()  # a continuous random draw
    DRAW = auto()  # a discrete random draw
    MARK = auto()  # only watches
    SHARED = auto()  # only notes that a thread outside the run read the value
    HOST = auto()  # only notes that a call left the GPU


_SMOOTH = Kind.SMOOTH  # looking a member up is slow


@dataclass
class Limits:
    """How far a run may grow before it is refused."""

    steps: int = 10_000_000
    tape_bytes: int = 8 * 2**30
    depth: int = 200
    jacobian: int = 100_000_000
    numeric: int = 2_000
    outcomes: int = 4_096


LIMITS = Limits()
_SURELY_FREE = 2**27  # bytes that a run may take without asking the machine

# The shape, dtype and array module of a value's gradient.
Like = tuple[tuple[int, ...], np.dtype, Any]
FLOAT64 = np.dtype(float)
REAL: Like = ((), FLOAT64, np)
SCALAR_LIKES: dict[type, Like] = dict.fromkeys([bool, int, float, np.bool_, np.float64], REAL)
SCALAR_LIKES |= {np.dtype(code).type: REAL for code in np.typecodes["AllInteger"]}
SCALAR_LIKES |= {np.dtype(code).type: ((), np.dtype(code), np) for code in "efgFDG"}
SCALAR_LIKES[complex] = SCALAR_LIKES[np.complex128]


def like(value: Any) -> Any:
    """The `Like` of a plain number or array, and None for anything else."""
    module = MODULES.get(type(value))
    if module is None:
        return SCALAR_LIKES.get(type(value))
    dtype = value.dtype
    return value.shape, dtype if dtype.kind in "fc" else FLOAT64, module


class Step(Node):
    """One operation as it happened.

    `parents` has the step that made each of `args`, or None for a constant. A step is `live` if a gradient
    that reached it could go on to a parameter. Large values that no rule reads are dropped from `args` and `out`.
    """

    __slots__ = ("args", "context", "grad", "like", "live", "offset", "op", "options", "out", "parents")
    op: Any
    args: Sequence[Any]
    parents: Sequence["Step | None"]
    options: Any
    out: Any
    like: Like
    live: bool
    grad: Any
    context: Context | None
    offset: int

    __init__ = object.__init__

    def spans(self) -> tuple[Span, ...]:
        return spans(self.context, self.offset)


class Tape:
    """The steps of one run, and what the run has learnt about memory and foreign objects."""

    def __init__(self, base: FrameType | None = None) -> None:
        self.steps: list[Step] = []
        self.events: list[Step] = []  # the steps that aren't smooth, so that diagnosis needn't search
        self.decisions: list[Step] = []  # steps whose result left the tape to steer the program
        self.loose: list[Step] = []  # escapes whose result can't be watched
        self.marked: dict[Any, tuple[Any, Step]] = {}  # foreign objects, files and digits made from traced values
        self.owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.pinned: set[Any] = set()
        self.backups: list[tuple[Any, Any]] | None = None  # if a list: arrays as they were before the run wrote
        self.cleanups: list[Any] = []  # called when the run ends
        self.sampler: Any = None  # an estimator that takes charge of discrete draws
        self.device: Any = None  # with --device: the module of the run's arrays
        self.relocation: Any = None  # and what copies arrays there
        self.reacher: Any = None  # from the layer above: it puts what the run newly reaches on the tape
        self.compiling = False  # the run is to be replayed, so what a replay couldn't repeat must be refused
        self.texts: list[tuple[str, Step]] = []  # while compiling: text made from traced values, and not yet shown
        self.in_rules = False  # its backward pass has begun, where comparing two numbers decides nothing yet
        # For each generator that the run made or seeded: whether it is new, with a fixed seed.
        self.seeded: list[bool] = []
        self.running = True
        self.threads: dict[int, dict[str, Any]] = {}  # the state of each other thread that has joined the run
        self.queued = False  # the run has put something in a queue, which any thread may take
        self.overheard: dict[Step | None, bool] = {}  # values that other threads read, and whether they shipped them
        self.refusal: DiffmagicError | None = None  # it ends the run, even if the cell catches it
        self.allowance = min(LIMITS.tape_bytes, _SURELY_FREE)  # the bytes at which to look at the limit again
        self.bytes = 0
        self.frame: FrameType | None = None
        self.context: Context | None = None
        self.base = base
        self._contexts: dict[FrameType, Context] = {}

    def add(
        self,
        op: Any,
        args: Sequence[Any],
        parents: Sequence[Step | None],
        out: Any,
        live: bool,
        options: Any = None,
    ) -> Step:
        """Record a step at the user's current position."""
        step = Step()
        step.op, step.args, step.parents, step.options = op, args, parents, options
        step.out, step.live, step.grad = out, live, None
        step.like = (out.shape, FLOAT64, np) if type(out) is np.ndarray and out.dtype is FLOAT64 else like(out)
        self._append(step)
        if op.kind is not _SMOOTH or op.numeric:
            self.events.append(step)
        if len(self.steps) > LIMITS.steps or self.bytes > self.allowance:
            self.check_size()
        return step

    @in_turn
    def _append(self, step: Step) -> None:
        step.offset = self.locate(sys._getframe(3))
        step.context = self.context
        self.steps.append(step)

    def locate(self, frame: FrameType | None) -> int:
        """Make `context` that of the nearest user's frame, and return the offset in it."""
        known = self.frame
        while frame is not None and frame is not self.base:
            if frame is known:
                return frame.f_lasti
            if USER_FILES[frame.f_code.co_filename]:
                self.frame, self.context = frame, self._enter(frame)
                return frame.f_lasti
            frame = frame.f_back
        self.frame = self.context = None
        return 0

    def _enter(self, innermost: FrameType) -> Context | None:
        contexts, new = self._contexts, []
        frame: FrameType | None = innermost
        while frame is not None and frame is not self.base and frame not in contexts:
            if USER_FILES[frame.f_code.co_filename]:
                new.append(frame)
            frame = frame.f_back
        while contexts and next(reversed(contexts)) is not frame:
            contexts.popitem()
        context = contexts.get(frame) if frame else None
        for callee in reversed(new):
            contexts[callee] = context = Context(callee.f_code, context, frame.f_lasti if frame else 0)
            frame = callee
        return context

    @in_turn
    def here(self) -> tuple[Span, ...]:
        offset = self.locate(sys._getframe(1))
        return spans(self.context, offset)

    def refuse(self, error: DiffmagicError) -> NoReturn:
        self.refusal = self.refusal or error
        raise error

    def check_size(self) -> None:
        """Refuse a run that has outgrown a limit, or is about to outgrow the machine."""
        hint = "check that the loop ends; if it does, raise the limit with %config DiffMagics.{} = ..."
        if len(self.steps) > LIMITS.steps:
            size, hint = f"{LIMITS.steps:,} steps", hint.format("max_steps")
        elif self.bytes > LIMITS.tape_bytes:
            size, hint = f"{LIMITS.tape_bytes / 2**30:.3g} GiB of saved values", hint.format("max_tape_bytes")
        elif free_memory() < 2 * _SURELY_FREE:
            size = f"{self.bytes / 2**30:.3g} GiB of saved values, and the machine has no more memory"
            hint = "check that the loop ends; if it does, free some memory, or split the data with --over"
        else:
            self.allowance = min(LIMITS.tape_bytes, self.bytes + _SURELY_FREE)
            return
        message = f"the recording grew past {size}"
        self.refuse(DiffmagicError(Finding("limit", "error", (), message, hint, "still running here", self.here())))

    def finish(self) -> None:
        """End the forward run, and let go of the user's frames."""
        self.running = False
        self.frame = self.base = self.reacher = None
        self._contexts.clear()

    def release(self) -> None:
        """Free the records. A traced value that outlives the run keeps the tape itself alive."""
        for step in self.steps:
            step.parents = ()
        for records in (self.steps, self.events, self.decisions, self.loose, self.marked, self.pinned):
            records.clear()


class using:
    """Record on `tape`. With None, traced values act as their plain values.

    It is no generator, because one that an interrupt has left open would set the tape when it is collected.
    """

    __slots__ = ("_before", "_tape")

    def __init__(self, tape: Tape | None) -> None:
        self._tape = tape

    def __enter__(self) -> None:
        self._before, state.tape = state.tape, self._tape

    def __exit__(self, *_: object) -> None:
        state.tape = self._before


def ancestors(steps: Iterable[Step | None], through: Callable[[Step], bool] = bool) -> set[Step]:
    """The steps and all that they were computed from, going on only from those that `through` accepts."""
    pending = [step for step in steps if step is not None]
    seen = set(pending)
    while pending:
        step = pending.pop()
        for parent in step.parents if through(step) else ():
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return seen
