"""The steps whose result changes where a moving value crosses a threshold: comparisons, signs and roundings."""

import math
from typing import Any, NamedTuple

import numpy as np

from diffmagic.core.forms import Kind, Value
from diffmagic.core.tape import Step

LOOSEST = 1e-2  # the largest bound that may be a tolerance
CLOSENESS = (np.isclose, np.allclose, math.isclose)
_HEIGHTS = {np.greater: 1, np.greater_equal: 1, np.less: -1, np.less_equal: -1, np.sign: 2, np.heaviside: 1}
_TO_WHOLE = (np.floor, np.ceil, np.rint, np.trunc, np.fix, math.floor, math.ceil, math.trunc, int)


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
