"""What can be said of a fit's best point: its loss, its flat directions and its covariance."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from diffmagic.batches import Batched
from diffmagic.core import device
from diffmagic.estimate import Smooth
from diffmagic.estimate.estimator import Estimator
from diffmagic.fitting import errors, flat, verdicts
from diffmagic.fitting.problem import Problem
from diffmagic.fitting.residuals import ROBUST
from diffmagic.model.findings import DiffmagicError, Finding
from diffmagic.run.flattening import Flattening
from diffmagic.run.variation import one_value

_MOST_PLATEAUS = 10
_FEWEST_RUNS, _MOST_RUNS = 16, 1000  # for the mean of a random loss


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
        self.held: np.ndarray | None = None  # the slopes of the constraints that bind
        self.variance = math.nan  # of a residual
        self.dof: int | None = None
        self.chi2: float | None = None
        self.aic: float | None = None
        self.bic: float | None = None

    def of_residuals(self, weightless: np.ndarray, known: bool) -> None:
        """`weightless` marks those that were zero at the start. If the noise is `known`, it is 1."""
        problem = self._problem
        with contextlib.suppress(FloatingPointError):
            if self.held is None:
                flat.settle_residuals(problem, problem.jacobian(problem.best))
        problem.move(best := problem.best)
        self.residuals = residuals = np.ravel(one_value(self._objective))  # a replay rounds otherwise
        self.value = problem.cost(residuals)
        try:
            jacobian = problem.jacobian(best)
        except FloatingPointError:
            return
        weightless = weightless & (residuals == 0) & ~jacobian.any(1)
        residuals = self._less_rounding(residuals, jacobian)
        self.residuals, squares = np.where(weightless, np.nan, residuals), residuals[~weightless] ** 2
        covariance, self.open, rank = errors.from_jacobian(jacobian, problem.eps, self.held)
        count, chi2 = squares.size, float(squares.sum())
        self.dof, self.chi2 = count - rank, chi2
        self.variance = 1.0 if known else chi2 / self.dof if self.dof > 0 else math.nan
        with np.errstate(all="ignore"):
            if problem.robust:  # Huber's asymptotic covariance
                _, pull, bend = (part(squares) for part in ROBUST[problem.robust])
                self.variance = np.sum(squares * pull**2) / np.float64(self.dof) / np.mean(bend) ** 2
            elif count:
                misfit = chi2 if known else count * float(np.log(chi2 / count))
                self.aic, self.bic = misfit + 2 * rank, misfit + math.log(count) * rank
            self.covariance = covariance * self.variance
        self._find_plateaus(self.variance)

    def _less_rounding(self, residuals: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
        """Near the model's own rounding, the best point is also the luckiest. So take the mean of points beside it."""
        problem, rng = self._problem, np.random.default_rng(0)
        rounding = problem.eps * np.linalg.norm(abs(jacobian) @ abs(problem.best))
        if not 20 * rounding < np.linalg.norm(residuals) < 2000 * rounding or problem.eps > 1e-15:
            return residuals
        found = []
        for shares in rng.uniform(-1000, 1000, (_FEWEST_RUNS, problem.best.size)):
            problem.move(x := np.clip(problem.best * (1 + problem.eps * shares), problem.low, problem.high))
            found.append(np.ravel(one_value(self._objective)) - jacobian @ (x - problem.best))
        return np.asarray(np.mean(found, 0))

    def _find_plateaus(self, rise: float) -> None:
        """A move of one standard error should raise the loss by `rise`. A huge error may be the edge of a plateau."""
        problem, covariance = self._problem, self.covariance
        assert covariance is not None
        with np.errstate(all="ignore"):
            deviations = np.sqrt(np.diag(covariance))
        here = None
        for i in np.flatnonzero(np.isfinite(deviations) & (deviations > 3 * abs(problem.best)))[:_MOST_PLATEAUS]:
            here = problem.loss(problem.best) if here is None else here
            way, rises = np.nan_to_num(covariance[i]) / deviations[i], []
            for x in (problem.best + way, problem.best - way):
                if np.all((problem.low <= x) & (x <= problem.high)):
                    rises.append((problem.loss(x) - here) / rise)
            far = deviations[i] > 1000 * max(abs(problem.best[i]), problem.scales[i])
            if rise > 1e3 * problem.eps * abs(here) and abs(here) > problem.eps * abs(next(iter(problem.history), 0)):
                self.open[i] |= any(x < 0.05 for x in rises) or (far and not any(x < 20 for x in rises))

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

    def of_likelihood(self, curvature: Callable[[], Any] = lambda: 0.0) -> None:
        """`curvature` gives what the constraints add to the Hessian."""
        problem, objective = self._problem, self._objective
        try:
            hessian, findings = objective.second()
            hessian = problem.sign * hessian + curvature()
        except DiffmagicError as error:  # the fit itself is sound
            self.findings.append(verdicts.no_errors(error))
            return
        self.findings += [finding for finding in findings if finding.kind in ("nonfinite", "kink")]
        spans = Flattening(objective.parameters().values()).spans
        free = np.concatenate([np.arange(spans[name].start, spans[name].stop) for name in problem.layout.spans])
        hessian = hessian[np.ix_(free, free)]
        if np.isfinite(hessian).all():
            self.covariance, open_, rank = errors.from_hessian(hessian, problem.eps, self.held)
            self.open, self.aic = self.open | open_, 2 * (problem.sign * self.value + rank)
            self._find_plateaus(0.5)
