"""Taking an ODE's steps up to a switch of its function, and across it.

If the switch comes later by d, the state after it changes by d times the slope before less the slope after.
"""

from typing import Any, NamedTuple

import numpy as np

from diffmagic.core.nests import plain
from diffmagic.core.op import COPY, Unsupported, asarray, fresh, is_live
from diffmagic.core.values import wrap
from diffmagic.dispatch.effects import Function
from diffmagic.dispatch.formulas import tie
from diffmagic.solvers.margins import margin
from diffmagic.solvers.stages import TERMS, TimeStep, slopes_at
from diffmagic.solvers.switches import NARROW, Reading, Shift, bisected, is_jump, is_still, move_alike, read

_REACH = 1e-6  # the share of an ordinary step over which the solution counts as straight
_MOST_MISSES = 20
MEMORY = "its value depends on its earlier calls; end each phase with a terminal event instead"


class Corner(NamedTuple):
    """A switch that comes later by `shift`, where the slope falls by `drop`. `sign` is the direction of time."""

    shift: Any
    drop: Any
    sign: float

    def term(self, t: Any) -> Any:
        """What it adds to the state at its own time `t`. That has a kink, unless the two move together."""
        lead = t - plain(t)
        if move_alike(self.shift, lead):
            return 0.0
        return self.sign * np.minimum(self.sign * (self.shift - lead), 0.0) * self.drop


class Crossings:
    """Watches the calls of y' = f(t, y) in one step after another. `sizes` are those of its slopes."""

    def __init__(self, f: Function, t0: float, sizes: Any) -> None:
        self._f, self._t0, self._sizes = f, t0, sizes
        self._calls: list[tuple[float, Any, Reading]] = []
        self._misses = 0  # switches that were crossed without their term
        self.is_second_order = True
        self.corners: dict[float, Corner] = {}  # by the end of the step across each jump
        self.stride = 0.0  # the size of the steps before the next switch was sighted, or else zero

    def __call__(self, t: float, y: Any) -> Any:
        """`f`, for a step's stages."""
        state = plain(y).copy()
        result, reading = read(self._f, t, y)
        self._calls.append((t, state, reading._replace(value=np.ravel(reading.value))))
        return result

    def _call(self, t: Any, y: Any) -> Any:
        return slopes_at(self._f, [t], COPY(y)[None])[0]

    def _slope(self, t: Any, y: Any) -> Any:
        return read(self._call, t, y)[0]

    def _reading(self, t: float, y: Any, moving: Any) -> Reading:
        """At a plain state that is given the gradient of `moving`, so that the same tests are seen."""
        return read(self._call, t, tie(moving, np.array(y)))[1]

    def begin(self, t: float, before: TimeStep) -> None:
        """Start an attempt at a step."""
        self._t, self._y, self._calls = t, before.state(), []
        self._mode = read(self._call, t, self._y)[1]

    def sighted(self, after: float, step: TimeStep | None) -> bool:
        """Whether a test changed during the attempt. The first stage where one did lies beyond the switch."""
        if step is not None:
            self(after, step.state())
        known = self._mode._replace(answers=dict(self._mode.answers))
        for t, y, reading in self._calls:
            if t != self._t and known.changes(reading):
                self._beyond, self._moving = (t, y), self._y if step is None else step.state()
                self.stride = self.stride or abs(after - self._t)
                self._reach = _REACH * max(self.stride, 1e-3 * abs(t - self._t0), 1e-5 * abs(t))
                if is_jump(self._mode.value, self._on_chord(self._t).value, self._sizes):
                    raise Unsupported(MEMORY)
                return True
            known = known._replace(answers=reading.answers | known.answers)
        return False

    def _chord(self, t: float) -> Any:
        far, y = self._beyond[0], plain(self._y)
        return y + (t - self._t) / (far - self._t) * (self._beyond[1] - y)

    def _on_chord(self, t: float) -> Reading:
        return self._reading(t, self._chord(t), self._moving)

    def approach(self) -> float | None:
        """The size of a step that should stop just short of the switch, or None if that is within reach."""
        t, far = self._t, self._beyond[0]
        if abs(far - t) <= 3 * self._reach:
            return None
        near, _ = bisected(self._on_chord, t, far, lambda high: max(0.01 * abs(high - t), self._reach / 2))
        return 0.98 * abs(near - t) if abs(near - t) > self._reach else 2 * self._reach

    def cross(self, end: float, tolerance: Any) -> list[tuple[TimeStep, float]]:
        """A straight step up to the switch and one across it, with the times at which they end."""
        t, sign = self._t, np.sign(self._beyond[0] - self._t)
        pad = NARROW * self._reach
        low, high = bisected(self._on_chord, t, self._beyond[0], lambda _: pad)
        low, high = float(low - sign * pad), float(high + sign * pad)
        y, steps = self._y, []
        if sign * (low - t) > 0:
            rows = _rows(y, self._slope(t, y))
            steps.append((_step(rows, [1, low - t], np.diag([1, low - t])), low))
            y = tie(steps[0][0].state(), self._chord(low))
        else:
            low = t
        sides = [(low, y), (high, tie(y, self._chord(high)))]
        before, after = (self._slope(*side) for side in sides)
        d = self._shift(sides, plain(before), plain(after), sign * self._reach, tolerance)
        state = self._advance(*sides[0], d)
        state = self._advance(high + d, tie(state, plain(sides[1][1])), -d)
        last = high if sign * (end - high) > 0 else end
        # Within the step, the solution goes on as before. What the switch adds to that is its `Corner`.
        back = 0.0 if low == self._t0 else sign * self._reach
        earlier = plain(self._slope(low - back, fresh(plain(y) - back * plain(before))))
        rows = _rows(state, y, before, (plain(before) - earlier) / (back or 1))
        powers = np.diag([1, 1, last - low, (last - low) ** 2 / 2])[1:]
        self.stride = 0.0
        if is_jump(plain(before), plain(after), self._sizes):
            self.corners[last] = Corner(d, before - after, sign)
        return [*steps, (_step(rows, [1, 0, 0, 0], powers), last)]

    def _advance(self, t: Any, y: Any, d: Any) -> Any:
        """The state after a time `d` that is zero but moves, by the midpoint rule."""
        return y + d * self._slope(t + d / 2, y + d / 2 * self._slope(t, y)) if is_live(d) else y

    def _shift(self, sides: list[tuple[float, Any]], before: Any, after: Any, reach: float, tolerance: Any) -> Any:
        """How much later the switch comes: zero, but moving."""
        jumps = is_jump(before, after, self._sizes)
        (low, y), (high, beyond) = sides
        left, right = (self._reading(t, plain(state), self._moving) for t, state in sides)
        changed = left.changes(right)
        onward = self._reading(high + reach, plain(beyond) + reach * after, self._moving)
        if jumps and changed and not left.changes(onward):
            raise Unsupported("the solution slides along the switch; make the switch gradual, as with np.tanh")

        def call(side: int, d: Any) -> Any:
            state = self._advance(low, y, d - plain(d))
            return self._call(sides[side][0] + d, tie(state, plain(sides[side][1]) + plain(d) * before))

        try:
            if low == self._t0:
                raise Unsupported("that is where it starts")
            shift = Shift(call, reach)
            if any(self._grazes(low, plain(y), before, reach, tolerance, left, test) for test in changed):
                raise Unsupported("the solution only grazes the threshold")
            return shift.value
        except Unsupported:
            self._misses += 1
            if self._misses > _MOST_MISSES:
                raise
            operands = [_operands(self._mode.steps[test]) for test in changed if test in self._mode.steps]
            if not all(is_still(x) for each in operands for x in each):
                self.is_second_order = False
                if jumps:
                    raise
            return 0.0

    def _grazes(self, t: float, y: Any, slope: Any, reach: float, tolerance: Any, here: Reading, test: Any) -> bool:
        """Whether a margin's rate changes by much within the time by which the state's error blurs the switch."""

        def margins(when: float, state: Any) -> Any:
            step = self._reading(when, state, self._moving).steps.get(test)
            return np.nan if step is None else plain(margin(step))

        if margin(here.steps[test]) is None:
            return False
        now = margins(t, y)
        change = now - margins(t - reach, y - reach * slope)
        i = np.argmax(abs(change) / (abs(now) + NARROW * abs(change) + 1e-300))
        errors = [tolerance * np.cos(np.arange(len(y)) * turn) for turn in (0, 2)]
        blur = max(abs(np.nan_to_num(margins(t, y - np.sign(slope.real) * error) - now)[i]) for error in errors)
        back = reach * 100 * blur / (abs(change[i]) + 1e-300)
        if abs(back) <= abs(reach):
            return False
        back = np.copysign(min(abs(back), abs(t - self._t0)), reach)
        middle = plain(self._slope(t - back / 2, fresh(y - back / 2 * slope)))
        found = (now - margins(t - back, y - back * middle))[i]
        return bool(abs(found / (change[i] * back / reach) - 1) > 0.5)


def _operands(step: Any) -> list[Any]:
    """The moving values that a test reads. What one of them held may be unknown, and then ones stand for it."""
    parents = [parent for parent in step.parents if parent is not None and parent.live]
    return [asarray(wrap(step.tape, np.ones(*parent.like[:2])[()], parent)) for parent in parents]


def _rows(*states: Any) -> Any:
    rows = fresh(np.zeros((len(states), len(states[0])), states[0].dtype))
    for i, state in enumerate(states):
        rows[i] = state
    return rows


def _step(rows: Any, end: list[float], powers: Any) -> TimeStep:
    """One that has no error."""
    ends = np.pad(np.array([end], float), ((0, 2), (0, 0)))
    return TimeStep(rows, ends, None, np.pad(powers, ((0, TERMS - len(powers)), (0, 0))))
