"""One `%%uncertainty` from start to finish."""

from typing import Any

import numpy as np

from diffmagic.model.findings import DiffmagicError
from diffmagic.model.labelled import as_change, as_slope
from diffmagic.model.results import Gradients
from diffmagic.model.uncertainty import Uncertainty
from diffmagic.run.objective import Objective
from diffmagic.uncertainty import verdicts
from diffmagic.uncertainty.flatness import flat_spots
from diffmagic.uncertainty.inputs import Inputs
from diffmagic.uncertainty.linear import budget_of
from diffmagic.uncertainty.outputs import Outputs, on_host
from diffmagic.uncertainty.sampling import sample
from diffmagic.uncertainty.trials import Trials


def propagate(objective: Objective, inputs: Inputs, samples: int | None = None, seed: int | None = None) -> Uncertainty:
    """Run the cell once for real, and find its result's errors. Any further runs are silent, and taken back."""
    with objective.exclusive():
        trials = Trials(objective.cell, inputs)
        if samples and not trials.possible:
            raise DiffmagicError(
                "--samples runs the cell many times, but it reads an iterator, whose items can't be put back. "
                "Make that a list in an earlier cell."
            )
        outputs, slopes = _differentiated(objective)
        value, layout = on_host(slopes.value), inputs.layout
        jacobian = layout.join(slopes, value.shape)
        uncertain = list(layout.marked(inputs.sigma > 0))
        eps = max(outputs.eps, *(float(np.finfo(np.result_type(x, 1.0)).eps) for x in layout.values.values()))
        with np.errstate(all="ignore"):
            budget = budget_of(outputs.parts, value, jacobian, inputs)
            findings, budget.incomplete = verdicts.about_slopes(slopes.findings, inputs, uncertain)
            if all(finding.kind != "nonfinite" for finding in findings):
                findings += verdicts.not_finite(budget)
            findings += [*inputs.findings, *verdicts.undetermined(budget, jacobian, inputs)]
            if samples:
                budget.sampled, more = sample(trials, budget, jacobian, eps, samples, seed, objective.report)
                findings += more
            if budget.sampled is None:
                followed = [x for x in uncertain if slopes.get(x) is not None and x not in budget.incomplete]
                findings += flat_spots(trials, budget, jacobian, followed, eps)
    budget.shares |= dict.fromkeys(budget.incomplete, np.full(value.shape, np.nan))
    shares = {name: outputs.build(share, as_slope(None)) for name, share in budget.shares.items()}
    findings.sort(key=lambda finding: finding.severity != "warning")
    return Uncertainty(
        outputs.build(value, None), outputs.build(budget.stderr, as_change), shares, tuple(findings), budget
    )


def _differentiated(objective: Objective) -> tuple[Outputs, Gradients]:
    """The real run: the structure of its result, and the Jacobians of that as one vector."""
    seen: list[Outputs] = []

    def flattened(result: Any) -> Any:
        seen.append(Outputs(result))
        return seen[-1].flat

    objective.cell.finish = flattened
    try:
        slopes = objective.gradients(real=True, as_jacobian=True)
    finally:
        objective.cell.finish = None
    return seen[-1], slopes
