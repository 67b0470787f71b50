"""One fit from start to finish."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffmagic.batches import Batched
from diffmagic.bounds import Bounds
from diffmagic.capture.repeats import silenced
from diffmagic.core import device
from diffmagic.core.positions import raised_at
from diffmagic.core.values import copied
from diffmagic.estimate import Smooth
from diffmagic.estimate.estimator import Estimator
from diffmagic.evaluate import as_result
from diffmagic.findings import DiffmagicError, Finding, listed, merged
from diffmagic.fit import errors, methods
from diffmagic.fit.problem import Problem
from diffmagic.flattening import Flattening
from diffmagic.objective import Objective
from diffmagic.results import ByPath, Fit
from diffmagic.workers import Meter, Repeated

_NAMES = {"lsq": "least squares", "lbfgs": "L-BFGS", "adam": "Adam"}
_ADAM_STEPS, _ESTIMATED_STEPS = 1000, 200


@dataclass
class Plan:
    """The flags of a fit. `announce` is told the warnings about the starting point, before the first step."""

    announce: Callable[[tuple[Finding, ...]], None]
    method: str | None = None
    steps: int | None = None
    rate: float | None = None
    maximize: bool = False
    errors: bool = False
    bounds: Bounds = ()


def _sum_of_squares(residuals: Any) -> Any:
    return np.sum(as_result(residuals) ** 2)


def run_fit(objective: Objective, plan: Plan, meter: Meter) -> tuple[Fit, KeyboardInterrupt | None]:
    """Fit, and leave the best values in the parameters. An interrupt ends the fit early, and is returned."""
    if isinstance(objective, Repeated):
        objective.meter = None
    objective.hold(True)
    try:
        with objective.exclusive():
            job = _Job(objective, plan, meter)
            try:
                return job.run()
            except BaseException:
                job.problem.assignment.undo()
                raise
    finally:
        objective.hold(False)
        objective.cell.finish = None


class _Job:
    def __init__(self, objective: Objective, plan: Plan, meter: Meter) -> None:
        self.objective, self.plan = objective, plan
        self.single = objective.single()
        with silenced():
            first, again = (np.asarray(device.to_host(objective.one_value()), float) for _ in range(2))
        self.count, self.shape = first.size, first.shape
        self.noisy = objective.estimated or not (
            isinstance(self.single, Estimator) or np.array_equal(first, again, equal_nan=True)
        )
        self.method = self._method(first.size != 1)
        if first.size != 1 and self.method != "lsq":
            if plan.errors:
                raise DiffmagicError(
                    "Only --method lsq gives standard errors for residuals, and it takes neither --over nor an "
                    "estimator. With those, end the cell in a negative log-likelihood: np.sum(residuals**2) / "
                    "(2 * sigma**2)."
                )
            objective.cell.finish = _sum_of_squares
        with silenced():
            start = objective.gradients(as_jacobian=self.method == "lsq")
        self.findings = [finding for finding in start.findings if finding.kind not in ("noisy", "kink", "zero")]
        free = [name for name, gradient in start.items() if gradient is not None]
        fatal = [f for f in start.findings if f.kind == "nonfinite" or (f.severity == "warning" and not free)]
        if fatal or not free:
            raise DiffmagicError((fatal or list(start.findings))[0])
        if not any(np.any(start[name]) for name in free):
            self.findings += [finding for finding in start.findings if finding.kind == "zero"]
        self.announced = tuple(finding for finding in self.findings if finding.severity == "warning")
        plan.announce(self.announced)
        self.parameters = objective.parameters()
        self.start = {name: copied(value) for name, value in self.parameters.values().items()}
        self.problem = Problem(objective, self.parameters, free, plan.bounds, -1 if plan.maximize else 1, meter)

    def _method(self, residuals: bool) -> str:
        plan, direct = self.plan, not isinstance(self.objective, Repeated)
        if residuals and plan.maximize:
            raise DiffmagicError("--maximize needs a scalar cell. An array is taken as residuals, to be made small.")
        if plan.method == "lsq" and (plan.maximize or not direct):
            raise DiffmagicError("--method lsq doesn't go with --maximize, --over or an estimator. Use lbfgs or adam.")
        if plan.method == "lsq" and not residuals:
            raise DiffmagicError("--method lsq needs a cell that ends in an array of residuals, not in one number.")
        if plan.method:
            return plan.method
        return "adam" if self.noisy or plan.rate else "lsq" if residuals and direct else "lbfgs"

    def run(self) -> tuple[Fit, KeyboardInterrupt | None]:
        problem, interrupt, spread = self.problem, None, None
        try:
            with silenced():
                trouble = self._optimise()
        except KeyboardInterrupt as caught:
            interrupt, trouble = caught, "it was interrupted"
        if trouble and problem.failure is not None and np.array_equal(problem.best, problem.x0):
            raise problem.failure
        values = problem.layout.split(problem.best)
        problem.assignment.set(self.single.rounded(values) if isinstance(self.single, Smooth) else values)
        value = problem.history[-1] if problem.history else np.nan
        if interrupt is None:
            with silenced():
                value, residuals, spread = self._assess()
            if not isinstance(self.objective, Batched):
                self._final_run()
        findings = merged([*self.findings, *problem.findings], (), ()) + self._verdicts(trouble, spread)
        return self._result(float(value), trouble, findings, spread, None if interrupt else residuals), interrupt

    def _optimise(self) -> str | None:
        problem, plan = self.problem, self.plan
        if self.method == "lsq":
            return methods.least_squares(problem, self.count, plan.steps)
        if self.method == "lbfgs":
            return methods.lbfgs(problem, plan.steps)
        steps = plan.steps or (_ESTIMATED_STEPS if isinstance(self.single, Estimator) else _ADAM_STEPS)
        if isinstance(self.objective, Batched):
            with contextlib.closing(self.objective.one_by_one()) as batches:
                return methods.adam(problem, steps, plan.rate, True, functools.partial(next, batches))
        return methods.adam(problem, steps, plan.rate, self.noisy)

    def _assess(self) -> tuple[Any, Any, tuple[np.ndarray, np.ndarray] | None]:
        """The loss at the fitted values, the residuals if there are any, and the covariance if it is wanted."""
        problem, objective = self.problem, self.objective
        if self.method == "lsq":
            residuals = problem.residuals(problem.best, self.count)
            squares = float(residuals @ residuals)
            with contextlib.suppress(FloatingPointError):
                return squares, residuals, errors.from_jacobian(problem.jacobian(problem.best), squares, problem.eps)
            return squares, residuals, None
        exact = isinstance(objective, Smooth) and not self._draws()
        value = device.number(objective.one_value() if exact else objective.value())
        if not self.plan.errors:
            return value, None, None
        hessian, findings = objective.second()
        self.findings += [finding for finding in findings if finding.kind in ("nonfinite", "kink")]
        spans = Flattening(objective.parameters().values()).spans
        free = np.concatenate([np.arange(spans[name].start, spans[name].stop) for name in problem.layout.spans])
        hessian = problem.sign * hessian[np.ix_(free, free)]
        return value, None, errors.from_hessian(hessian, problem.eps) if np.isfinite(hessian).all() else None

    def _draws(self) -> bool:
        return bool(self.objective.one_value() != self.objective.one_value())

    def _final_run(self) -> None:
        """The cell's own run, at the fitted values, so that its prints and variables are those of the fit."""
        if self.objective.device is None:
            self.objective.untraced()
        else:
            with self.objective.run(real=True):
                pass

    def _verdicts(self, trouble: str | None, spread: tuple[np.ndarray, np.ndarray] | None) -> list[Finding]:
        problem, found = self.problem, []

        def names(flags: np.ndarray) -> tuple[str, ...]:
            return tuple(name for name, span in problem.layout.spans.items() if flags[span].any())

        near = 1e-8 * np.minimum(problem.scales, problem.high - problem.low)
        if bound := names((problem.best <= problem.low + near) | (problem.best >= problem.high - near)):
            hint = (
                "the best value may lie beyond it: widen --bounds if that makes sense; standard errors don't hold there"
            )
            found.append(Finding("bound", "warning", bound, f"the fit ended with {listed(bound)} on a bound", hint))
        if spread is not None and (open_ := names(spread[1])):
            label = "some change of these doesn't raise the loss"
            hint = "fix one of them by taking it out of the parameters, or add data that tells them apart"
            found.append(
                Finding("undetermined", "warning", open_, f"the data can't determine {listed(open_)}", hint, label)
            )
        if trouble:
            hint = "the best values so far were kept: run the cell again, with more --steps, --bounds or another start"
            if problem.best_loss < -1e6 * (abs(problem.history[0]) + 1 if problem.history else 1):
                turn = "drop" if self.plan.maximize else "add"
                hint = f"the loss seems to have no optimum: check its sign, {turn} --maximize, or add --bounds"
            failure = problem.failure if "finite" in trouble else None
            label = trouble + (f": {type(failure).__name__}: {failure}" if failure else "")
            spans = raised_at(failure) if failure else ()
            found.append(
                Finding(
                    "unconverged", "warning", tuple(problem.layout.spans), "the fit didn't converge", hint, label, spans
                )
            )
        return found

    def _result(self, value: float, trouble: str | None, findings: list[Finding], spread: Any, residuals: Any) -> Fit:
        problem, stderr, correlation = self.problem, dict.fromkeys(self.start), None
        if spread is not None:
            with np.errstate(all="ignore"):
                deviations = np.sqrt(np.diag(spread[0]))
                stderr |= problem.layout.split(deviations, real=True)
                correlation = spread[0] / np.outer(deviations, deviations)
        values = problem.layout.split(problem.best)
        values = self.start | (self.single.rounded(values) if isinstance(self.single, Smooth) else values)
        what = f"sum of {'×'.join(map(str, self.shape))} squares" if self.count != 1 else "loss"
        outcome = "converged" if trouble is None else "stopped"
        steps = max(len(problem.history) - (self.method != "adam"), 0)  # the others also record their start
        summary = f"{what} = {value:.6g}  ({_NAMES[self.method]} {outcome} after {steps:,} steps)"
        tree, skipped = self.parameters.tree, self.parameters.skipped
        return Fit(
            ByPath(values, tree, skipped),
            ByPath(stderr, tree, skipped),
            correlation,
            value,
            problem.history,
            trouble is None,
            tuple(findings),
            self.start,
            summary,
            problem.layout.labels() if correlation is not None else [],
            residuals,
            problem.assignment.undo,
            self.announced,
        )
