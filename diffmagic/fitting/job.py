"""One fit from start to finish."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffmagic.batches import Batched
from diffmagic.batches.state import State
from diffmagic.core.interrupts import uninterrupted
from diffmagic.core.values import copied
from diffmagic.estimate import Smooth
from diffmagic.estimate.estimator import Estimator
from diffmagic.fitting import methods, verdicts
from diffmagic.fitting.aliases import other_names
from diffmagic.fitting.assessment import Assessment, one_value, varies
from diffmagic.fitting.level import Tail
from diffmagic.fitting.problem import Problem
from diffmagic.model.findings import DiffmagicError, Finding, merged
from diffmagic.model.results import ByPath, Fit
from diffmagic.run.bounds import Bounds
from diffmagic.run.evaluate import as_result
from diffmagic.run.objective import Objective
from diffmagic.run.repeats import silenced
from diffmagic.run.workers import Meter, Repeated, run_for_real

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
    strict: bool = False  # a warning will undo the fit


def _sum_of_squares(residuals: Any) -> Any:
    return np.sum(as_result(residuals) ** 2)


def run_fit(objective: Objective, plan: Plan, meter: Meter) -> tuple[Fit, KeyboardInterrupt | None]:
    """Fit, and leave the best values in the parameters. An interrupt ends the fit early, and is returned."""
    objective.meter = None
    objective.hold(True)
    try:
        with objective.exclusive():
            job = _Job(objective, plan, meter)
            try:
                return job.run()
            except BaseException:
                job.problem.assignment.reclaim()
                raise
    finally:
        objective.hold(False)
        objective.cell.finish = objective.meter = None


class _Job:
    def __init__(self, objective: Objective, plan: Plan, meter: Meter) -> None:
        self.objective, self.plan, self.meter = objective, plan, meter
        self.single = objective.single()
        with silenced():
            first = one_value(objective)
            self.random = objective.estimated or (not isinstance(self.single, Estimator) and varies(objective, first))
        self.count, self.shape = first.size, first.shape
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
        self.state, self.batches = State(), 1
        if isinstance(objective, Batched):
            with silenced():
                self.state, self.batches = objective.state(free)
            self._allow_for_state()
        self.announced = tuple(finding for finding in self.findings if finding.severity == "warning")
        plan.announce(self.announced)
        self.parameters = objective.parameters()
        self.start = {name: copied(value) for name, value in self.parameters.values().items()}
        self.problem = Problem(objective, self.parameters, free, plan.bounds, -1 if plan.maximize else 1, meter)
        self.problem.latest = (self.problem.x0, start) if self.method == "lsq" else None
        self.notes = other_names(objective.cell, self.parameters, free, self.single.inputs)
        self.found = Assessment(self.problem)

    def _allow_for_state(self) -> None:
        if self.state.matters and self.plan.method == "lbfgs":
            raise DiffmagicError(
                "The loss depends on what earlier batches leave behind, and L-BFGS needs one that depends on the "
                "parameters alone. Use --method adam, or reset that state at the top of the cell."
            )
        if self.state.matters:
            self.method = "adam"
        if self.state.changes:  # a recording or a worker's copy of the cell goes out of date
            self.objective.steady, self.single.steady = False, isinstance(self.single, Estimator)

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
        return "adam" if self.random or plan.rate else "lsq" if residuals and direct else "lbfgs"

    def run(self) -> tuple[Fit, KeyboardInterrupt | None]:
        problem, interrupt = self.problem, None
        trouble: str | None = "it was interrupted"
        try:
            with silenced():
                trouble = self._optimise()
                if trouble and problem.failure is not None and np.array_equal(problem.best, problem.x0):
                    raise problem.failure
                self._assess()
            self._keep_best()
            if not isinstance(self.objective, Batched):
                run_for_real(self.objective)  # so that the cell's prints and variables are those of the fit
        except KeyboardInterrupt as caught:
            interrupt = caught
            self._keep_best()
            if self.found.covariance is None and (self.plan.errors or self.method == "lsq"):
                self.notes.append("interrupted before the standard errors were ready")
        return self._result(trouble, kept=interrupt is not None or not self.plan.strict), interrupt

    def _best(self) -> dict[str, Any]:
        values = self.problem.layout.split(self.problem.best)
        return self.single.rounded(values) if isinstance(self.single, Smooth) else values

    def _keep_best(self) -> None:
        with uninterrupted():
            self.problem.assignment.reclaim(self.problem.layout.spans)
            self.problem.assignment.set(self._best())

    def _optimise(self) -> str | None:
        problem, plan, objective = self.problem, self.plan, self.objective
        if self.method == "lsq":
            return methods.least_squares(problem, self.count, plan.steps)
        if self.method == "lbfgs":
            if isinstance(objective, Batched) and self.state.changes:
                problem.after_step = lambda: self._carry(objective)
            trouble = methods.lbfgs(problem, plan.steps)
            return trouble or ("the loss is random, which misleads L-BFGS: use --method adam" if self.random else None)
        steps = plan.steps or (_ESTIMATED_STEPS if isinstance(self.single, Estimator) else _ADAM_STEPS)
        tail = Tail(steps, self.batches, self.random)
        if not isinstance(objective, Batched):
            return methods.adam(problem, tail, plan.rate, self.random)
        problem.by_batch = True
        if self.state.changes:
            problem.after_step = lambda: problem.assignment.reclaim(problem.layout.spans)
        with contextlib.closing(objective.one_by_one(self.state.changes)) as batches:
            return methods.adam(problem, tail, plan.rate, True, lambda: next(batches)())

    def _carry(self, objective: Batched) -> None:
        """The passes that L-BFGS asks for are trials, so each of its steps is followed by one that counts."""
        objective.carry(self._keep_best)
        self._keep_best()

    def _assess(self) -> None:
        if self.method == "lsq":
            self.found.of_residuals(self.count)
            return
        self.found.settle(self.random)
        self._keep_best()
        self.found.of_loss(self.random)
        if self.plan.errors:
            self.objective.meter = self.meter
            self.found.of_likelihood()

    def _stepwise(self) -> bool:
        """Whether each step saw only a sample of the loss."""
        return self.method == "adam" and (self.random or self.problem.by_batch)

    def _headline(self, trouble: str | None) -> tuple[float, str]:
        """The loss at the fitted values, or what is known of it after an interrupt; and the table's title."""
        problem, value = self.problem, self.found.value
        what = f"sum of {'×'.join(map(str, self.shape))} squares" if self.count != 1 else "loss"
        if math.isnan(value) and problem.history:
            value = problem.history[-1] if self._stepwise() else problem.sign * problem.best_loss
            what += (" of the last batch" if problem.by_batch else " in the last step") * self._stepwise()
        error = f" ± {self.found.value_error:.2g}" if self.found.value_error else ""
        outcome = "converged" if trouble is None else "stopped"
        steps = max(len(problem.history) - (self.method != "adam"), 0)  # the others also record their start
        return (
            value,
            f"{what} = {value:.6g}{error}  ({_NAMES[self.method]} {outcome} after {steps:,} step{'s' * (steps != 1)})",
        )

    def _result(self, trouble: str | None, kept: bool) -> Fit:
        problem, stderr, correlation = self.problem, dict.fromkeys(self.start), None
        found = self.found
        if found.covariance is not None:
            with np.errstate(all="ignore"):
                deviations = np.sqrt(np.diag(found.covariance))
                stderr |= problem.layout.split(deviations, real=True)
                correlation = found.covariance / np.outer(deviations, deviations)
        marks = verdicts.marks(problem, found.open | found.symmetric)
        findings = merged([*self.findings, *found.findings, *problem.findings], (), ())
        findings += verdicts.about_entries(marks, harmless=not found.open.any())
        findings += [verdicts.unconverged(problem, trouble, kept)] if trouble else []
        values = self.start
        if self.state.changes:  # a leaf without a gradient may be part of it
            now = self.objective.parameters().values()
            values = {name: copied(now.get(name, value)) for name, value in values.items()}
        value, summary = self._headline(trouble)
        tree, skipped = self.parameters.tree, self.parameters.skipped
        return Fit(
            ByPath(values | self._best(), tree, skipped),
            ByPath(stderr, tree, skipped),
            correlation,
            value,
            problem.history,
            trouble is None,
            tuple(findings),
            self.start,
            summary,
            problem.layout.labels() if correlation is not None else [],
            found.residuals,
            problem.assignment.reclaim,
            self.announced,
            marks,
            self.notes + found.notes,
        )
