"""Switches of a callback: where one of its tests changes its answer, and how that place moves."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from diffmagic.core.forms import Kind
from diffmagic.core.graph import demote
from diffmagic.core.leaves import argument
from diffmagic.core.nests import plain
from diffmagic.core.op import COPY, Unsupported, is_live
from diffmagic.core.tape import Step, open_tape
from diffmagic.dispatch.effects import Function
from diffmagic.solvers.callbacks import Solve
from diffmagic.solvers.implicit import history, sensitivity
from diffmagic.solvers.margins import answer, margin
from diffmagic.solvers.roots import Newton
from diffmagic.solvers.stretches import tests

OFF_DOMAIN = (ArithmeticError, ValueError, RuntimeError, AssertionError)  # a model may raise these beside its solution
NARROW = 1e-3  # the width of a bracket, as a share of the reach within which no other switch is expected
_BISECTIONS = 60
_OFF_CENTRE = 0.4903  # a point just on a threshold may have the answer of one side and the value of the other
_VARIES = np.array(np.inf)  # the answer of a test that changes within an inner integral
_SMALLEST_JUMP = 1e-6
_MOST_JUMPS = 2000
_JUMP = "its callback jumps at a point that moves, and {}"

Test = tuple[tuple[int, int], int]  # an instruction, and how many times the call had been there before


class Reading(NamedTuple):
    """One call of a callback: its plain value, and the step and the answer of each test of a moving value."""

    value: Any
    steps: dict[Test, Step]
    answers: dict[Test, Any]

    def changes(self, other: "Reading") -> list[Test]:
        theirs = other.answers
        return [test for test, mine in self.answers.items() if test in theirs and _differ(mine, theirs[test])]


_INNER: ContextVar[list[tuple[range, Reading]] | None] = ContextVar("integrals within a call", default=None)


def _differ(one: Any, other: Any) -> bool:
    return bool(one != other) if np.ndim(one) == np.ndim(other) == 0 else not np.array_equal(one, other)


def read(func: Function, *args: Any, kinks: bool = False) -> tuple[Any, Reading]:
    """Call the function, and note its tests. With `kinks`, functions such as `max` count as tests."""
    tape = open_tape()
    inner: list[tuple[range, Reading]] = []
    start, token = tape.size, _INNER.set(inner)
    try:
        result = func(*args)
    finally:
        _INNER.reset(token)
    made, value = tests(start, kinks), np.array(plain(result), complex)
    if not made:
        return result, Reading(value, {}, {})
    found = [(step, answer(step)) for step in made if not any(step.index in rows for rows, _ in inner)]
    for _, summary in {rows.start: (rows, summary) for rows, summary in inner}.values():
        found += zip(summary.steps.values(), summary.answers.values(), strict=True)
    visits, steps, answers = Counter[Any](), {}, {}
    for step, given in found:
        place = step.place
        steps[place, visits[place]], answers[place, visits[place]] = step, given
        visits[place] += 1
    # Calls at points that lie close together are no search, though one call may hold one.
    tape.workspace.afresh.update({tape.positions[step.index]: step.index for step in reversed(made)}.values())
    return result, Reading(value, steps, answers)


def abandon(start: int, end: int) -> None:
    """The calls between two rows have no part in the result, so their tests are no search."""
    open_tape().workspace.afresh.update(step.index for step in tests(start) if step.index < end)


def is_jump(before: Any, after: Any, scale: Any) -> bool:
    return bool(np.any(abs(after - before) > _SMALLEST_JUMP * scale))


class Switch(NamedTuple):
    """Two close places between which a test changes. The callback `jumps` there, or else it may have a kink."""

    low: float
    high: float
    jumps: bool
    test: Step


Losses = list[tuple[Switch, str]]  # switches whose terms are missing, each with the reason


def reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"beside that point it raised {error!r}"


def lost_jumps(solve: Solve, losses: Losses) -> Any:
    """A zero that stands for the terms that jumps which can't be followed add to the gradient."""
    jumps = [(switch, why) for switch, why in losses if switch.jumps][:50]
    sources = [parent for switch, _ in jumps for parent in switch.test.parents if parent is not None]
    return solve.lost(0.0, _JUMP.format(jumps[0][1]), sources) if any(step.live for step in sources) else 0.0


class Switches:
    """Finds where a callback switches because a test of a moving value changes its answer.

    That adds a term to the derivatives of an integral which tracing the callback doesn't see: to the first derivative
    at a jump, and to the second at a kink.
    """

    def __init__(self, func: Function, kinks: bool = False) -> None:
        self.func, self._kinks = func, kinks
        self.seen: dict[float, Reading] = {}
        self.scale: Any = 0.0  # of the function's values

    def __call__(self, place: float, *args: Any) -> Any:
        """Call the function, noting its tests under `place`."""
        result, self.seen[place] = read(self.func, *args, kinks=self._kinks)
        return result

    def summarise(self, start: int, places: Sequence[float]) -> None:
        """For an integral within a callback, let one of each test stand for all those from `start` on."""
        if (inner := _INNER.get()) is not None:
            summary = Reading(None, {}, {})
            for reading in map(self.seen.__getitem__, places):
                for test, given in reading.answers.items():
                    summary.steps.setdefault(test, reading.steps[test])
                    if _differ(summary.answers.setdefault(test, given), given):
                        summary.answers[test] = _VARIES
            inner.append((range(start, open_tape().size), summary))

    def between(self, places: Sequence[float], arguments: Function) -> list[Switch]:
        """The switches between neighbours among `places`. A kink is only bracketed, and a jump is closed in on."""
        found: list[Switch] = []
        if not any(self.seen[place].steps for place in places):
            return found
        self.scale = np.max(np.nan_to_num(np.abs([self.seen[place].value for place in places]), posinf=0), axis=0)
        pending = [(a, b, 0) for a, b in itertools.pairwise(places)]
        while pending and len(found) < _MOST_JUMPS:
            a, b, depth = pending.pop()
            left, right = self.seen[a], self.seen[b]
            changed, middle = [left.steps[test] for test in left.changes(right)], a + _OFF_CENTRE * (b - a)
            if not changed:
                continue
            if depth and not is_jump(left.value, right.value, self.scale):
                # The pieces of an interpolant, which a lookup chooses, are too many to follow.
                found += [
                    Switch(a, b, False, step) for step in changed if step.op.switch or step.op.kind is Kind.SMOOTH
                ][:1]
            elif depth == _BISECTIONS or abs(b - a) <= 1e-13 * abs(middle):
                found.append(Switch(a, b, True, changed[0]))
            else:
                self(middle, *arguments(middle))
                pending += [(a, middle, depth + 1), (middle, b, depth + 1)]
        if pending:
            raise Unsupported("its callback switches too often")
        return found


def bisected(at: Callable[[float], Reading], low: float, high: float, width: Function) -> tuple[float, float]:
    """A bracket of a change of the readings between two places, which is no wider than `width(high)`."""
    first = at(low)
    while abs(high - low) > width(high) and (middle := (low + high) / 2) not in (low, high):
        low, high = (low, middle) if first.changes(at(middle)) else (middle, high)
    return low, high


class Shift:
    """How a switch moves. `call(side, d)` gives the callback's value at `d` from the side 0 or 1 of its bracket.

    `reach` leads from side 0 towards side 1, and is far wider than the bracket.
    """

    def __init__(self, call: Function, reach: float, kinks: bool = False) -> None:
        self._read, start = functools.partial(read, call, kinks=kinks), open_tape().size
        # Tests beyond the one that changed count too: they may decide the same thing at a place that moves otherwise.
        left, right = self._at_zero(0, -reach), self._at_zero(1, reach)
        causes = [(0, *cause) for cause in left]
        causes += [(1, *cause) for cause, gap in right.items() if gap * left.get(cause, gap) >= 0]
        if not causes:
            raise Unsupported("the test that decides it has no threshold to follow")
        try:
            roots = [self._root(*cause) for cause in causes]
        except Unsupported:
            raise Unsupported("what it compares only touches the threshold") from None
        if np.any(open_tape().column("kinds")[start:] == Kind.ESCAPE) and any(
            step.index >= start and step.op.kind is Kind.ESCAPE for step in history(roots)
        ):
            raise Unsupported("what it does with its arguments there can't be followed")
        self.value = roots[0]  # zero, but moving
        if len(roots) > 1 and not all(move_alike(self.value, root) for root in roots[1:]):
            raise Unsupported("two of its switches coincide, and move apart")

    def _margins(self, side: int, d: float) -> dict[Test, Any]:
        """With a leaf for `d`, so that tests of the time or the place alone are seen too."""
        tape = open_tape()
        start = tape.size
        try:
            steps = self._read(side, COPY(argument("unknown", np.float64(d))[1]))[1].steps
            return {test: plain(found) for test in steps if (found := margin(steps[test])) is not None}
        finally:
            demote(tape, start)

    def _at_zero(self, side: int, away: float) -> dict[tuple[Test, int], float]:
        """The margins that vanish in the bracket, by test and entry."""
        here, there = self._margins(side, 0.0), self._margins(side, away)
        pairs = [(test, here[test], there[test]) for test in here if len(there.get(test, ())) == len(here[test]) > 0]
        return {(test, int(i)): a[i] for test, a, b in pairs for i in np.flatnonzero(abs(a) < 20 * NARROW * abs(b - a))}

    def _root(self, side: int, test: Test, entry: int) -> Any:
        def residual(d: Any) -> Any:
            step = self._read(side, d)[1].steps.get(test)
            value = 0.0 * d if step is None else margin(step)[entry]
            return value - plain(value)

        return Newton(residual, np.float64(0)).root()


def is_still(value: Any) -> bool:
    """Whether a number has no gradient."""
    return _gradient_size(value) == 0


def _gradient_size(value: Any) -> float:
    if not is_live(value):
        return 0.0
    weights = 2 + np.cos(np.arange(np.size(value))).reshape(np.shape(value))[()]
    return sensitivity(open_tape().size, [(value, weights)], history(value))


def move_alike(one: Any, other: Any) -> bool:
    return _gradient_size(one - other) <= 1e-5 * _gradient_size(one)
