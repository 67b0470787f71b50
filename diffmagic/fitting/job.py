"""One fit from start to finish."""

import contextlib
from typing import Any

import numpy as np

from diffmagic.batches import Batched
from diffmagic.batches.state import State
from diffmagic.compiler.replayed import Replayed
from diffmagic.core.interrupts import uninterrupted
from diffmagic.core.limits import LIMITS
from diffmagic.core.values import copied
from diffmagic.estimate import Smooth
from diffmagic.estimate.estimator import Estimator
from diffmagic.fitting import errors, methods
from diffmagic.fitting.aliases import other_names
from diffmagic.fitting.assessment import Assessment
from diffmagic.fitting.constrained import Constrained
from diffmagic.fitting.constraints import Constraints
from diffmagic.fitting.data import look_at
from diffmagic.fitting.level import Tail
from diffmagic.fitting.plan import Plan
from diffmagic.fitting.problem import Problem, held
from diffmagic.fitting.report import Report
from diffmagic.fitting.residuals import Residuals
from diffmagic.fitting.saddles import leave_saddle
from diffmagic.fitting.suspects import suspects
from diffmagic.fitting.unsmoothed import finish_exactly
from diffmagic.fitting.validation import Validation
from diffmagic.model.findings import DiffmagicError, Finding, listed
from diffmagic.model.results import Fit
from diffmagic.run.objective import Objective
from diffmagic.run.repeats import silenced
from diffmagic.run.variation import one_value, varies
from diffmagic.run.workers import Meter, Repeated, run_for_real

_ADAM_STEPS, _ESTIMATED_STEPS = 1000, 200


def run_fit(objective: Objective, plan: Plan, meter: Meter) -> tuple[Fit, KeyboardInterrupt | None]:
    """Fit, and leave the best values in the parameters. An interrupt ends the fit early, and is returned."""
    with held(objective):
        job = _Job(objective, plan, meter)
        try:
            return job.run()
        except BaseException:
            job.problem.assignment.reclaim()
            raise


class _Job:
    def __init__(self, objective: Objective, plan: Plan, meter: Meter) -> None:
        self.objective, self.plan, self.meter = objective, plan, meter
        self.single = objective.single()
        with silenced():
            self.data = data = look_at(objective, plan)
            first = data.first if data.finish.kept is None and plan.noise is None else one_value(objective)
            self.random = objective.estimated or (not isinstance(self.single, Estimator) and varies(objective, first))
        self.zeros, residuals = np.ravel(first) == 0, data.first.size != 1
        self.method = self._method(residuals)
        self.findings: list[Finding] = []
        if not isinstance(objective, Batched | Smooth):  # a smoothed cell need not be traceable
            with silenced():
                objective.cell.finish = Residuals()
                self.findings += suspects(objective, plan.errors)
                objective.cell.finish = data.finish
        if residuals and self.method != "lsq":
            if plan.errors and self.method != "constrained":
                raise DiffmagicError(
                    "Only --method lsq gives standard errors for residuals, and it takes neither --over nor an "
                    "estimator. With those, end the cell in a negative log-likelihood: np.sum(residuals**2) / "
                    "(2 * sigma**2)."
                )
            objective.cell.finish = data.summed()
        with silenced():
            start = objective.gradients(as_jacobian=self.method == "lsq")
        self.findings += [finding for finding in start.findings if finding.kind not in ("noisy", "kink", "zero")]
        free = [name for name, gradient in start.items() if gradient is not None]
        fatal = [f for f in start.findings if f.kind == "nonfinite" or (f.severity == "warning" and not free)]
        if fatal or not free:
            raise DiffmagicError((fatal or list(start.findings))[0])
        level = not any(np.any(start._entries[name]) for name in free)
        self.stuck = [finding for finding in start.findings if finding.kind == "zero" and level]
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
        self.problem.latest = (self.problem.given, start) if self.method == "lsq" else None
        self.notes = other_names(objective.cell, self.parameters, free, self.single.inputs)
        self.found, self.problem.robust = Assessment(self.problem), plan.robust
        if outside := self.problem.layout.marked(self.problem.given != self.problem.x0):
            self.notes.append(f"{listed(list(outside))} began outside --bounds, so the fit started at the nearest end")
        if plan.robust and plan.noise is None:
            self.notes.append("--robust takes residuals beyond 1 for large; give their usual size with --noise")
        self.constraints: Constraints | None = None
        self.validation: Validation | None = None
        self.slacks: list[tuple[str, ...]] = []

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
        if plan.constraints:
            if plan.method or plan.rate or self.random or not direct:
                raise DiffmagicError(
                    "--subject-to has its own optimiser, which needs the same loss in every run. So it doesn't go with "
                    "--method, --lr, --over, an estimator or a cell that draws. Add a penalty to the loss instead."
                )
            return "constrained"
        if plan.method:
            return plan.method
        return (
            "adam"
            if self.random or plan.rate or plan.epochs or plan.validate
            else "lsq"
            if residuals and direct
            else "lbfgs"
        )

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
            if self.validation and self.validation.best:
                problem.best = self.validation.best[1]
            self._keep_best()
            if self.found.covariance is None and (self.plan.errors or self.method == "lsq"):
                self.notes.append("interrupted before the standard errors were ready")
        return self._report().result(trouble, kept=interrupt is not None or not self.plan.strict), interrupt

    def _best(self) -> dict[str, Any]:
        values = self.problem.layout.split(self.problem.best)
        return self.single.rounded(values) if isinstance(self.single, Smooth) else values

    def _keep_best(self) -> None:
        with uninterrupted():
            self.problem.assignment.reclaim(self.problem.layout.spans)
            self.problem.assignment.set(self._best())

    def _optimise(self) -> str | None:
        problem, plan, objective = self.problem, self.plan, self.objective
        self.constraints = Constraints(problem, plan.constraints) if plan.constraints else None
        self.validation = Validation(problem, plan.validate, self.batches) if plan.validate else None
        if self.method == "lsq":
            trouble = methods.least_squares(problem, self.data.count, plan.steps)
            doubtful = trouble is None and not plan.robust and self._is_degenerate()
            if doubtful and leave_saddle(problem, problem.slope_of_squares):
                return methods.least_squares(problem, self.data.count, plan.steps)
            return trouble
        if self.constraints:
            self.solver = Constrained(problem, self.constraints, plan.steps)
            return self.solver.run()
        if self.method == "lbfgs":
            if isinstance(objective, Batched) and self.state.changes:
                problem.after_step = lambda: self._carry(objective)
            trouble = methods.lbfgs(problem, plan.steps)
            return trouble or ("the loss is random, which misleads L-BFGS: use --method adam" if self.random else None)
        steps = plan.steps or (_ESTIMATED_STEPS if isinstance(self.single, Estimator) else _ADAM_STEPS)
        tail = Tail(plan.epochs * self.batches if plan.epochs else steps, self.batches, self.random)
        if not isinstance(objective, Batched):
            return methods.adam(problem, tail, plan.rate, self.random)
        problem.by_batch, problem.after_step = True, self._after_batch
        with contextlib.closing(objective.one_by_one(self.state.changes)) as batches:
            trouble = methods.adam(problem, tail, plan.rate, True, lambda: next(batches)())
        if self.validation:
            self.notes.append(self.validation.keep_best())
        return None if self.validation and self.validation.stopped_early() else trouble

    def _after_batch(self) -> None:
        if self.validation:
            self.validation.after_step()
        if self.state.changes:
            self.problem.assignment.reclaim(self.problem.layout.spans)

    def _is_degenerate(self) -> bool:
        """Least squares comes to rest on a saddle only where its Jacobian nearly lacks a direction."""
        try:
            return errors.from_jacobian(self.problem.jacobian(self.problem.best), 1e-8).rank < self.problem.layout.size
        except FloatingPointError:
            return False

    def _carry(self, objective: Batched) -> None:
        """The passes that L-BFGS asks for are trials, so each of its steps is followed by one that counts."""
        objective.carry(self._keep_best)
        self._keep_best()

    def _assess(self) -> None:
        found, known, objective = self.found, self.plan.noise is not None, self.objective
        if isinstance(objective, Replayed) and objective.has_recordings():  # replays don't look for jumps
            self.problem.move(self.problem.best)
            self.problem.keep_findings(Objective.gradients(objective, as_jacobian=self.method == "lsq"))
        if self.method == "lsq":
            found.of_residuals(self.zeros, known)
            return
        if self.constraints:
            self._assess_constrained(self.constraints)
            return
        found.settle(self.random)
        if isinstance(self.objective, Smooth):
            self.notes += finish_exactly(self.problem, self.objective)
        self._keep_best()
        self.found.of_loss(self.random)
        if self.plan.errors:
            self.objective.meter = self.meter
            self.found.of_likelihood()

    def _assess_constrained(self, constraints: Constraints) -> None:
        found, best, multipliers = self.found, self.problem.best, self.solver.multipliers()[0]
        self.slacks = constraints.described(best, multipliers)
        found.findings += constraints.unmet(best)
        found.held = constraints.at(best)[1][constraints.active(best)]
        self._keep_best()
        found.of_loss(False)
        if self.data.first.size != 1 and self.data.count * best.size <= LIMITS.jacobian:
            self.objective.cell.finish = self.data.finish
            found.of_residuals(self.zeros, self.plan.noise is not None)
        elif self.plan.errors:
            found.of_likelihood(lambda: constraints.curvature(multipliers))

    def _report(self) -> Report:
        values = self.start
        if self.state.changes:  # a leaf without a gradient may be part of it
            now = self.objective.parameters().values()
            values = {name: copied(now.get(name, value)) for name, value in values.items()}
        stepwise = self.method == "adam" and (self.random or self.problem.by_batch)
        curve = self.validation.curve if self.validation else ()
        parts = self.problem, self.plan, self.data, self.found, self.parameters
        stuck = self.stuck if np.array_equal(self.problem.best, self.problem.x0) else []
        remarks = self.findings + stuck, self.announced, self.notes, self.slacks, curve
        return Report(*parts, self.method, stepwise, self.start, values | self._best(), *remarks)
