"""From what a fit has found to the `Fit` that the user gets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from diffmagic.capture.state.parameters import Parameters
from diffmagic.fitting import verdicts
from diffmagic.fitting.assessment import Assessment
from diffmagic.fitting.data import Data
from diffmagic.fitting.plan import Plan
from diffmagic.fitting.problem import Problem
from diffmagic.fitting.profiles import Profiles
from diffmagic.model.findings import Finding, merged
from diffmagic.model.labelled import as_change
from diffmagic.model.results import ByPath, Fit

_NAMES = {"lsq": "least squares", "lbfgs": "L-BFGS", "adam": "Adam", "constrained": "constrained search"}


@dataclass
class Report:
    problem: Problem
    plan: Plan
    data: Data
    found: Assessment
    parameters: Parameters
    method: str
    stepwise: bool  # each step saw only a sample of the loss
    start: dict[str, Any]
    values: dict[str, Any]
    findings: list[Finding]  # about the start
    announced: tuple[Finding, ...]
    notes: list[str]
    slacks: Sequence[tuple[str, ...]]
    curve: Sequence[tuple[int, float]]  # of the validation loss

    def _headline(self, trouble: str | None) -> tuple[float, str]:
        """The loss at the fitted values, or what is known of it after an interrupt; and the table's title."""
        problem, value = self.problem, self.found.value
        shape = self.data.first.shape if self.data.finish.kept is None else (self.data.count,)
        what = f"sum of {'×'.join(map(str, shape))} squares" if self.data.first.size != 1 else "loss"
        what = f"{self.plan.robust} loss of {self.data.count:,} residuals" if self.plan.robust else what
        if math.isnan(value) and problem.history:
            value = problem.history[-1] if self.stepwise else problem.sign * problem.best_loss
            what += (" of the last batch" if problem.by_batch else " in the last step") * self.stepwise
        error = f" ± {self.found.value_error:.2g}" if self.found.value_error else ""
        outcome = "converged" if trouble is None else "stopped"
        steps = max(len(problem.history) - (self.method != "adam"), 0)  # the others also record their start
        return (
            value,
            f"{what} = {value:.6g}{error}  ({_NAMES[self.method]} {outcome} after {steps:,} step{'s' * (steps != 1)})",
        )

    def result(self, trouble: str | None, kept: bool) -> Fit:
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
        unmet = any(finding.kind == "unconverged" for finding in findings)
        findings += [verdicts.unconverged(problem, trouble, kept)] if trouble and not unmet else []
        residuals = None if found.residuals is None else self.data.spread(found.residuals)
        findings += verdicts.left_out(self.data.spread(np.zeros(self.data.count)) if residuals is None else residuals)
        if residuals is not None and self.plan.errors:
            findings.append(verdicts.idle_errors(residuals))
        if found.dof and found.chi2 is not None and self.plan.noise is not None and not self.plan.robust:
            chance = special.chdtrc(found.dof, found.chi2)
            found.notes.append(f"χ² = {found.chi2:.4g} for {found.dof:,} degrees of freedom (p = {chance:.2g})")
        value, summary = self._headline(trouble)
        tree, skipped = self.parameters.tree, self.parameters.skipped
        return Fit(
            ByPath(self.values, tree, skipped),
            ByPath(stderr, tree, skipped, as_change),
            correlation,
            value,
            problem.history,
            trouble is None,
            tuple(findings),
            self.start,
            summary,
            problem.layout.labels() if correlation is not None else [],
            marks,
            self.notes + found.notes,
            found.covariance,
            residuals,
            found.dof,
            found.chi2,
            found.aic,
            found.bic,
            1.0 if self.plan.noise is not None else math.sqrt(found.variance),
            self.slacks,
            self.curve,
            _announced=self.announced,
            _undo=problem.assignment.reclaim,
            _interval=Profiles(problem, self.plan, found, self.data),
        )
