"""What can be said of a fit's best point: its loss, its flat directions and its covariance."""

import contextlib
import math

import numpy as np

from diffmagic.batches import Batched
from diffmagic.capture.state.snapshot import Snapshot
from diffmagic.core import device
from diffmagic.core.randomness import Bookmark
from diffmagic.estimate import Smooth
from diffmagic.estimate.estimator import Estimator
from diffmagic.fitting import errors, flat, verdicts
from diffmagic.fitting.problem import Problem
from diffmagic.model.findings import DiffmagicError, Finding
from diffmagic.run.flattening import Flattening
from diffmagic.run.objective import Objective

_REPEATS = 50
_FEWEST_RUNS, _MOST_RUNS = 16, 1000  # for the mean of a random loss


def one_value(objective: Objective) -> np.ndarray:
    return np.asarray(device.to_host(objective.one_value()), float)


def varies(objective: Objective, first: np.ndarray) -> bool:
    """Whether the loss is random. Two runs of a cell that draws may agree by chance, so that gets more."""
    reached = Snapshot()
    objective.cell.walk(reached)
    before = Bookmark(reached.generators)
    for _ in range(_REPEATS):
        if not np.array_equal(first, one_value(objective), equal_nan=True):
            return True
        if not before.differs(Bookmark(reached.generators)):
            break
    return False


class Assessment:
    """Filled in part by part, so that an interrupt leaves what is known so far."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._objective = problem, problem.objective
        self.value, self.value_error = math.nan, 0.0
        self.residuals: np.ndarray | None = None
        self.covariance: np.ndarray | None = None
        self.open = np.zeros(problem.layout.size, bool)  # the entries that got no value, or no standard error
        self.symmetric = self.open.copy()  # those that can move together without changing the loss
        self.findings: list[Finding] = []
        self.notes: list[str] = []

    def of_residuals(self, count: int) -> None:
        problem = self._problem
        with contextlib.suppress(FloatingPointError):
            flat.settle_residuals(problem, problem.jacobian(problem.best))
        self.residuals = problem.residuals(problem.best, count)
        self.value = float(self.residuals @ self.residuals)
        with contextlib.suppress(FloatingPointError):
            self.covariance, self.open = errors.from_jacobian(problem.jacobian(problem.best), self.value, problem.eps)

    def settle(self, random: bool) -> None:
        if not self._problem.history:
            return
        if isinstance(self._objective, Smooth):
            self.open = flat.settle_smoothed(self._problem, self._objective)
        elif not isinstance(self._objective.single(), Smooth):
            self.open, self.symmetric = flat.settle(self._problem, random)

    def of_loss(self, random: bool) -> None:
        """The parameters are at their fitted values."""
        objective = self._objective
        if isinstance(single := objective.single(), Smooth):
            widths = single.described(objective.parameters())
            self.notes.append(f"these values suit the loss smoothed with {widths}; a smaller --sigma comes closer")
        losses = self._losses() if random and not isinstance(objective, Batched) else [device.number(objective.value())]
        self.value = losses[0]
        if np.ptp(losses) > 0:
            self.value, self.value_error = float(np.mean(losses)), float(np.std(losses, ddof=1) / len(losses) ** 0.5)
            self.notes.append(f"the loss is the mean of {len(losses):,} runs at the fitted values")

    def _losses(self) -> list[float]:
        """A quarter as many as the fit took."""
        objective = self._objective
        runs = len(self._problem.history) * (objective.samples if isinstance(objective, Estimator) else 1)
        count = min(max(runs // 4, _FEWEST_RUNS), _MOST_RUNS)
        if isinstance(objective, Estimator):
            return objective.losses(count)
        return [device.number(objective.value()) for _ in range(count)]

    def of_likelihood(self) -> None:
        problem, objective = self._problem, self._objective
        try:
            hessian, findings = objective.second()
        except DiffmagicError as error:  # the fit itself is sound
            self.findings.append(verdicts.no_errors(error))
            return
        self.findings += [finding for finding in findings if finding.kind in ("nonfinite", "kink")]
        spans = Flattening(objective.parameters().values()).spans
        free = np.concatenate([np.arange(spans[name].start, spans[name].stop) for name in problem.layout.spans])
        hessian = problem.sign * hessian[np.ix_(free, free)]
        if np.isfinite(hessian).all():
            self.covariance, open_ = errors.from_hessian(hessian, problem.eps)
            self.open = self.open | open_
