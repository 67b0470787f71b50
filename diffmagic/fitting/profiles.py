"""Intervals by profile likelihood: how far one entry can go before the best loss of the others has risen too much."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize, special

from diffmagic.fitting import methods
from diffmagic.fitting.assessment import Assessment
from diffmagic.fitting.data import Data
from diffmagic.fitting.plan import Plan
from diffmagic.fitting.problem import Problem, held
from diffmagic.model import paths
from diffmagic.model.findings import DiffmagicError, listed
from diffmagic.model.labelled import labelled
from diffmagic.run.repeats import silenced

_DOUBLINGS = 16


class Profiles:
    """Called with a path and a level. It leaves the notebook's variables as it finds them."""

    def __init__(self, problem: Problem, plan: Plan, found: Assessment, data: Data) -> None:
        self._objective, self._plan, self._found, self._data = problem.objective, plan, found, data
        self._best, self._layout, self._sign = problem.best, problem.layout, problem.sign
        self._ends = problem.low, problem.high

    def __call__(self, path: str, level: float) -> tuple[Any, Any]:
        plan, found, layout = self._plan, self._found, self._layout
        if found.covariance is None or plan.robust or plan.constraints:
            raise DiffmagicError(
                "A profile needs a likelihood: residuals, or a loss with --errors, and no --robust or --subject-to."
            )
        name = paths.spell(paths.parse(path))
        if name in layout.spans:
            entries, shape = range(layout.size)[layout.spans[name]], np.shape(layout.values[name])
        elif name in (labels := layout.labels()):
            entries, shape = range(labels.index(name), labels.index(name) + 1), ()
        else:
            raise DiffmagicError(f"{path} was not fitted. The fitted entries are {listed(labels, 8)}.")
        with held(self._objective), silenced():
            self._objective.cell.finish = self._data.finish
            ends = np.array([self._of_entry(entry, level) for entry in entries])
        if len(ends) > math.prod(shape):
            ends = ends[::2] + 1j * ends[1::2]
        name = next((leaf for leaf in layout.spans if leaf == name), name)  # it may carry labels
        low, high = (labelled(name, each.reshape(shape) if shape else each.item()) for each in ends.T)
        return low, high

    def _of_entry(self, entry: int, level: float) -> tuple[float, float]:
        found, objective = self._found, self._objective
        rise, least = special.chdtri(1, 1 - level), self._sign * found.value
        if found.dof is not None and self._plan.noise is None:
            rise = special.fdtri(1, found.dof, level)
        width = math.sqrt(abs(rise * found.covariance[entry, entry]))  # type: ignore[index]
        rise *= 0.5 if found.dof is None else found.variance
        if not rise > 0:
            raise DiffmagicError("The fit is exact, so its residuals show no noise from which to make an interval.")
        problem = Problem(objective, objective.parameters(), list(self._layout.spans), (), self._sign, lambda _: None)
        problem.low, problem.high = (each.copy() for each in self._ends)
        size = max(abs(self._best[entry]), problem.scales[entry])
        try:
            objective.hold(False)  # a recording may be out of date
            if problem.layout.spans != self._layout.spans or not abs(problem.loss(self._best) - least) <= 1e-3 * rise:
                raise DiffmagicError("The cell gives another loss than it did, so its data have changed. Fit it again.")
            objective.hold(True)
            return _profile(
                problem,
                functools.partial(methods.lbfgs, problem, None)
                if found.dof is None
                else functools.partial(methods.least_squares, problem, self._data.count, None),
                self._best,
                entry,
                width if 0 < width < 10 * size else size / 4,
                least + rise,
            )
        finally:
            problem.assignment.reclaim()


def _profile(
    problem: Problem, minimise: Callable[[], object], best: np.ndarray, entry: int, width: float, ceiling: float
) -> tuple[float, float]:
    """The values of an `entry` at which that loss reaches `ceiling`, or else its bounds. `width` is a first guess."""
    low, high = problem.low[entry], problem.high[entry]
    solved = {best[entry]: best}

    @functools.cache
    def excess(value: float) -> float:
        x = solved[min(solved, key=lambda known: abs(known - value))].copy()
        x[entry] = problem.low[entry] = problem.high[entry] = value
        problem.x0, problem.best, problem.best_loss, problem.history = x, x, problem.loss(x), []
        if not math.isfinite(problem.best_loss):
            return abs(ceiling) + 1
        if (problem.low < problem.high).any():
            minimise()
        solved[value] = problem.best
        return problem.best_loss - ceiling

    def end(sign: int) -> float:
        inside = float(best[entry])
        for doubling in range(_DOUBLINGS):
            value = float(np.clip(best[entry] + sign * width * 2**doubling, low, high))
            if excess(value) > 0:
                return float(optimize.brentq(excess, inside, value, xtol=1e-6 * abs(value - inside)))
            if value in (low, high):
                break
            inside = value
        return float(high if sign > 0 else low)

    return end(-1), end(1)
