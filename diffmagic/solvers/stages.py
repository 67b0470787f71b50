"""What the steps of an ODE solver share: their stages are the rows of one array, and all else is a weighted sum."""

from typing import Any, NamedTuple

import numpy as np

from diffmagic.core.op import Op, asarray, fresh
from diffmagic.core.values import Scalar
from diffmagic.dispatch.effects import Function

TERMS = 8  # of the polynomial that stands for the solution within a step
_NUMBERS = frozenset([Scalar, float, int, np.float64])


class TimeStep(NamedTuple):
    """A step's traced `rows`, and the plain weights of the sums of them that matter."""

    rows: Any
    ends: Any  # the new state, its estimated error, and a coarser estimate or zeros
    slope: int | None  # the row that has the slope at the new state
    powers: Any  # the polynomial's coefficients, or None

    def state(self) -> Any:
        return combination(self.ends[0], self.rows)


def _spread(g: Any, out: Any, weights: Any, rows: Any) -> Any:
    left, right = (weights[:, None], g[None]) if weights.ndim == 1 else (weights.T, g)
    return left.dot(right) if type(g) is np.ndarray else left @ right  # on short rows, `dot` is twice as quick


_COMBINATION = Op(
    "a step of the solver",
    np.ndarray.dot,
    [None, _spread],
    push=lambda tangents, out, args: args[0] @ tangents[1],
    replayable=True,
)


def combination(weights: Any, rows: Any) -> Any:
    """`weights @ rows`, for constant weights."""
    return _COMBINATION.run(_COMBINATION.forward, (weights, rows))


def put(rows: Any, i: int, slope: Any, size: int) -> None:
    """Write what the user's function gave into a row of `size` entries. Numbers go in one by one, as bare rows."""
    if type(slope) in (list, tuple) and len(slope) == size and _NUMBERS.issuperset(map(type, slope)):
        for j, entry in enumerate(slope):
            rows[i, j] = entry
    else:
        slope = asarray(slope)
        rows[i] = slope if getattr(slope, "ndim", 0) <= 1 else np.ravel(slope)


def slopes_at(f: Function, times: list[float], states: Any) -> Any:
    """A row of slopes for each time, and row of `states`. `f` may write to those."""
    slopes = fresh(np.zeros(states.shape, states.dtype))
    size = states.shape[1]
    for i, time in enumerate(times):
        put(slopes, i, f(time, states[i]), size)
    return slopes
