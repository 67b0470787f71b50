"""The steps whose result changes where a moving value crosses a threshold: comparisons, signs and roundings."""

import math
from typing import Any, NamedTuple

import numpy as np

from diffmagic.core import device
from diffmagic.core.backward import Backward
from diffmagic.core.buffers import Buffer
from diffmagic.core.forms import Kind, Value
from diffmagic.core.op import DECIDE, READ, WRITE
from diffmagic.core.tape import Step

LOOSEST = 1e-2  # the largest bound that may be a tolerance
CLOSENESS = (np.isclose, np.allclose, math.isclose)
_HEIGHTS = {np.greater: 1, np.greater_equal: 1, np.less: -1, np.less_equal: -1, np.sign: 2, np.heaviside: 1}
_TO_WHOLE = (np.floor, np.ceil, np.rint, np.trunc, np.fix, math.floor, math.ceil, math.trunc, int)
_SIGNS = {np.add: 1, np.subtract: -1}
_WRAP_ROWS, _RANK_ROWS = 12, 60  # the most that it takes to wrap a value around, and to find a quantile


def call_of(step: Step) -> tuple[Any, list[Any], dict[str, Any]]:
    """The function of a flat step, and the arguments that it had. Arrays among those may be stand-ins."""
    if type(step.op.key) is tuple and callable(step.op.key[0]):
        function, (args, keywords) = step.op.key
        return function, list(args), keywords
    return step.op.forward, list(step.args), step.options or {}


def moves(step: Step) -> bool:
    return step.op.kind is Kind.FLAT and any(step.tape.is_live(step.parent(k)) for k in range(step.count))


def height(step: Step) -> int:
    """How much a comparison's result rises as its `margin` rises through zero. It is 0 for any other step."""
    return _HEIGHTS.get(step.op.forward, 0) if type(step.op.forward) is np.ufunc else 0


def has_tolerance(step: Step) -> bool:
    """Whether it tests for closeness, or compares with a small constant."""
    bounds = [x for k, x in enumerate(step.args[: step.count]) if step.parent(k) < 0 and np.isscalar(x)]
    return call_of(step)[0] in CLOSENESS or (bool(height(step)) and any(0 < np.real(x) <= LOOSEST for x in bounds))


def sides(step: Step) -> list[tuple[int, int]]:
    """The rows in a comparison's margin, each with its sign."""
    return [(step.parent(0), 1), *([] if step.op.forward in (np.sign, np.heaviside) else [(step.parent(1), -1)])]


def margin(step: Step) -> Value:
    x, y = step.args[0], step.args[1] if len(sides(step)) > 1 else 0
    return x if np.isscalar(y) and y == 0 and np.shape(x) == step.like[0] else np.subtract(x, y, dtype=float)


class Rounding(NamedTuple):
    """It changes whenever its argument has moved by `step`. On the whole, it has that `slope`."""

    step: float
    slope: float = 1.0


def rounding(step: Step) -> Rounding | None:
    function, args, keywords = call_of(step)
    if any(function is each for each in (round, np.round, np.around)):
        digits = keywords.get("decimals", args[1] if len(args) > 1 else 0)
        return Rounding(10.0 ** -int(digits or 0)) if isinstance(digits, int | np.integer | None) else None
    if function is np.floor_divide:
        fixed = step.parent(1) < 0 and np.isscalar(args[1]) and args[1]
        return Rounding(abs(float(args[1])), 1 / float(args[1])) if fixed else None
    casts = "dtype" in keywords and np.dtype(keywords["dtype"]).kind in "iu"
    return Rounding(1.0) if casts or any(function is each for each in _TO_WHOLE) else None


def is_ranked(step: Step) -> bool:
    """Whether entries are compared with one of their own quantiles: a mean of one or two of them, after a sort."""
    tape, (entries, bound) = step.tape, sorted([step.parent(0), step.parent(1) if step.count > 1 else -1])
    if not (tape.is_live(entries) and tape.is_live(bound)) or math.prod(tape.like_at(bound)[0]) != 1:
        return False
    if tape.step(entries).op is READ:
        entries = tape.step(entries).parent(0)
    last = tape.step(bound)
    if bound - entries > _RANK_ROWS or (last.op is READ and last.parent(0) == entries):
        return False
    sweep = Backward(tape, entries + 1, bound + 1)
    sweep.run([(last, last.like[2].ones(last.like[0])[()])])
    parts = sweep.take(entries)
    parts = parts.array if type(parts) is Buffer else parts
    return parts is not None and bool(np.count_nonzero(parts) <= 2 and abs(np.sum(parts) - 1) < 1e-6)


def wraps(step: Step) -> bool:
    """Whether a comparison or a rounding only serves to take whole periods off a value, as `%` does."""
    return _shifts_by_a_period(step) if height(step) else _leaves_a_fraction(step)


def _following(step: Step) -> list[Step]:
    return list(step.tape.steps(step.index + 1, min(step.index + _WRAP_ROWS, step.tape.size)))


def _leaves_a_fraction(step: Step) -> bool:
    """Whether a rounding is taken from what was rounded."""
    tape, before, after = step.tape, {step.parent(0)}, {step.index}
    for _ in range(3):
        before |= {each.parent(k) for each in map(tape.step, before - {-1}) for k in range(each.count)}
    for later in _following(step):
        parents = {later.parent(k) for k in range(later.count)} - {-1}
        if parents & after:
            if later.op.forward in _SIGNS and set() < parents - after <= before:
                return True
            after.add(later.index)
        if later.op is READ and parents <= before:
            before.add(later.index)
    return False


def _shifts_by_a_period(step: Step) -> bool:
    """For `x[x > L] -= L`, in any spelling. The box reaches from 0 to L, or from -L / 2 to L / 2."""
    if len(sides(step)) < 2 or np.size(step.args[1]) != 1 or (found := _masked_shift(step)) is None:
        return False
    (shift, last), wall = found, abs(device.number(step.args[1]))
    drop = -shift * height(step)  # as an entry rises through the wall
    if drop <= 0 or (wall and not any(math.isclose(drop, k * wall, rel_tol=1e-6) for k in (1, 2))):
        return False
    return not any(
        np.any(step.tape.column(side)[last + 1 : step.tape.size] == step.index) for side in ("lefts", "rights")
    )


def _masked_shift(step: Step) -> tuple[float, int] | None:
    """If all that a mask does at first is to add one number to the compared entries: that, and the row of the sum."""
    tape, mask, compared = step.tape, step.index, step.parent(0)
    shifts = {compared: 0.0}  # the rows that hold the compared entries plus a number
    scaled = {mask: 1.0}  # those that hold the mask times a number
    if compared >= 0 and tape.step(compared).op is READ:
        shifts[tape.step(compared).parent(0)] = 0.0
    shifts.pop(-1, None)
    for later in _following(step):
        op, row, parents = later.op, later.index, [later.parent(k) for k in range(later.count)]
        numbers = [float(np.real(x)) for x in later.args if np.isscalar(x)] if op.elementwise else []
        if op is READ and parents[0] in shifts:
            shifts[row] = shifts[parents[0]]
        elif op is WRITE and parents[1] in shifts:
            if tape.workspace.selections.get(row) == mask:
                return (shifts[parents[1]], row) if shifts.get(parents[0]) == 0 else None
            shifts[row] = shifts[parents[1]]
        elif op.forward is np.where and parents[1] in shifts and parents[2] in shifts:
            if parents[0] == mask:
                return shifts[parents[1]] - shifts[parents[2]], row
            shifts[row] = min(shifts[parents[1]], shifts[parents[2]], key=abs)  # the wrap at the other wall
        elif op.forward in _SIGNS and parents[0] in shifts and parents[1] in scaled:
            return _SIGNS[op.forward] * scaled[parents[1]], row
        elif op.forward in _SIGNS and parents[0] in shifts and numbers:
            shifts[row] = shifts[parents[0]] + _SIGNS[op.forward] * numbers[0]
        elif op.forward is np.multiply and mask in parents and numbers:
            scaled[row] = numbers[0]
        elif op is not DECIDE and scaled.keys() & parents:
            break
    return None
