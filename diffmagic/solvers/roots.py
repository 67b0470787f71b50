"""Judging a solver's answer, and giving it the derivatives of the exact solution.

Every test compares two quantities of one unknown, so that none depends on the problem's units.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from diffmagic.core.nests import plain
from diffmagic.core.op import Unsupported
from diffmagic.core.tape import open_tape
from diffmagic.dispatch.effects import Function
from diffmagic.dispatch.formulas import tie
from diffmagic.solvers.implicit import corrected, linearise, sensitivity

_MOST_STEPS = 4
# Shares of an unknown's size:
_EXACT = 1e-9  # a Newton step that isn't worth taking
_NOISE = 1e-3  # one that may be left for good, as when the equations hold another solver
NEAR = 1e-2  # how far an answer may lie from the exact solution
NEAR_ANYWAY = 1e-5  # the same, where the solver says that it failed, as it often does when rounding stops it
_UNSOLVED = (
    "it stopped at a point that doesn't solve the equations\n"
    "tighten the solver's tolerances, or choose units in which the problem's numbers are near 1"
)


class Newton:
    """`residual` near the constant `x`, and the step from there to its root. `separate` entries don't interact."""

    def __init__(self, residual: Function, x: Any, separate: bool = False) -> None:
        self.residual, self.x, self._start = residual, x, open_tape().size
        self._first, jacobian = linearise(residual, x, np.ones((1, np.size(x))) if separate else None)
        if np.size(self._first) != np.size(x):
            raise Unsupported("there are more equations than unknowns")
        try:
            self._inverse = 1 / jacobian[0] if separate or np.ndim(x) == 0 else np.linalg.inv(jacobian)
        except np.linalg.LinAlgError:
            self._inverse = jacobian * np.nan
        if not np.all(np.isfinite(self._inverse)):
            raise Unsupported("the slope at its solution is singular, or can't be followed")
        self.step = self._solve(plain(self._first))
        self.sizes = np.abs(np.ravel(x))
        if self._inverse.ndim == 2:  # an unknown that is a difference of others is as large as they are
            self.sizes = abs(self._inverse) @ (abs(jacobian) @ self.sizes)

    def _solve(self, r: Any) -> Any:
        inverse = self._inverse
        if np.ndim(self.x) == 0:
            return inverse[0] * (r if np.ndim(r) == 0 else np.ravel(r)[0])
        return np.reshape(inverse * np.ravel(r) if inverse.ndim == 1 else inverse @ np.ravel(r), np.shape(self.x))

    def reach(self, i: int) -> float:
        """How far unknown `i` moves when what the equations read moves by its own size."""
        row = self._inverse[i] if self._inverse.ndim == 2 else self._inverse * (np.arange(len(self._inverse)) == i)
        return sensitivity(self._start, [(self._first, row.reshape(np.shape(self._first)))])

    def root(self) -> Any:
        """`x`, moving as the root does."""
        return corrected(self.residual, self.x, self._first, self._solve)


@contextlib.contextmanager
def unconverged(failure: str) -> Iterator[None]:
    """If the solver has complained, that is the reason for whatever goes wrong."""
    try:
        yield
    except Unsupported as reason:
        raise Unsupported(f"it didn't converge: {failure}" if failure else str(reason)) from None


def follow_root(residual: Function, x: Any, failure: str = "", separate: bool = False) -> Any:
    """`x`, with the derivatives of the root of `residual` beside it. `failure` is the solver's complaint, if any."""
    with unconverged(failure):
        return tie(exact_root(residual, x, NEAR_ANYWAY if failure else NEAR, x, separate), x)


def exact_root(residual: Function, x: Any, share: float, start: Any, separate: bool = False, least: Any = 0) -> Any:
    """The moving root that is found from `start`.

    The solver's answer `x` must be within a `share` of its size, which is taken to be at `least` so large.
    """
    newton = Newton(residual, start, separate)
    for _ in range(_MOST_STEPS):
        if np.all(np.abs(np.ravel(newton.step)) <= _EXACT * newton.sizes):
            break
        newton = Newton(residual, newton.x - newton.step, separate)
    _require_near(x, newton, share, least)
    return newton.root()


def _require_near(x: Any, newton: Newton, share: float, least: Any) -> None:
    gaps = np.ravel(np.abs(x - newton.x + newton.step))
    needed = np.maximum(gaps / share, np.ravel(np.abs(newton.step)) / _NOISE)  # the size that would excuse them
    sizes = np.minimum(newton.sizes, 10 * np.max(np.abs(newton.x)))  # a narrow valley is no excuse for any distance
    for i in np.flatnonzero(~(needed <= np.maximum(sizes, least))).tolist():
        reach = newton.reach(i)
        # An unknown that is zero whatever the parameters are has no size, and no gradient to get wrong.
        still = abs(np.ravel(newton.x)[i]) + abs(np.ravel(newton.step)[i]) + 1e4 * reach <= NEAR * gaps[i]
        if not (needed[i] <= reach or still):
            raise Unsupported(_UNSOLVED)
