"""What the findings about a Jacobian mean for the errors that come from it."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from diffmagic.model.findings import Finding, joined, listed
from diffmagic.model.uncertainty import Budget
from diffmagic.uncertainty.inputs import Inputs

SAMPLE = "to measure the spread without slopes, add --samples 1000"
UNREPEATABLE = "if it makes a random generator, give that a seed; read files and clocks in an earlier cell"
_LOSSES = ("discrete", "integer", "stopped", "escaped", "sampled", "upstream", "jump")
_REMEDIES = {  # in place of an estimator, which this magic doesn't take
    "sampled": "replace the draw by its expected value, or by a formula in draws that don't depend on the inputs",
    "integer": "if it is exact, take it out of the inputs; if not, use round(...) of it, and add --samples 1000",
}


def about_slopes(
    findings: Iterable[Finding], inputs: Inputs, uncertain: Collection[str]
) -> tuple[list[Finding], list[str]]:
    """The findings that bear on the errors, in their terms; and the inputs whose effect is not all in them."""
    kept, incomplete = [], dict[str, None]()
    findings = list(findings)
    unused = {name for finding in findings if finding.kind == "unused" for name in finding.params}
    for finding in findings:
        names = tuple(name for name in finding.params if name in uncertain)
        if (finding.params and not names) or finding.kind == "zero":  # a zero slope is tried out instead
            continue
        message, hint, label = (
            x.replace("the loss", "the result") for x in (finding.message, finding.hint, finding._label)
        )
        severity = finding.severity
        if finding.kind == "unused":
            asked = inputs.spelled.intersection(names) or unused.issuperset(uncertain)
            message, severity = f"no part of the error comes from {listed(names)}", severity if asked else "note"
            hint = hint.replace("the parameters", "the inputs") if asked else ""
        elif finding.kind in _LOSSES and (severity == "warning" or finding.kind == "stopped"):
            message, severity = f"the error leaves out some or all of the effect of {listed(names)}", "warning"
            incomplete |= dict.fromkeys(names)
        if "--estimator" in hint:
            hint = _REMEDIES.get(finding.kind, SAMPLE)
        kept.append(replace(finding, severity=severity, params=names, message=message, hint=hint, _label=label))
    return kept, list(incomplete)


def undetermined(budget: Budget, jacobian: np.ndarray, inputs: Inputs) -> list[Finding]:
    reached = (jacobian != 0) & inputs.undetermined
    if not reached.any():
        return []
    names = tuple(inputs.layout.marked(reached.any(0)))
    labels = [label for label, used in zip(inputs.layout.labels(), reached.any(0), strict=True) if used]
    message = f"the error of {entries_named(budget, reached.any(1))} is unknown"
    hint = f"fit only what the data determine; or if you know the uncertainty from elsewhere, add {names[0]}=SIGMA"
    return [Finding("undetermined", "warning", names, message, hint, f"the fit left {joined(labels)} undetermined")]


def not_finite(budget: Budget) -> list[Finding]:
    """For a NaN that no other finding explains."""
    entries = np.isnan(budget.stderr)
    message = f"{entries_named(budget, entries)} has no finite value or slope, and so no error"
    return [Finding("nonfinite", "warning", (), message, "drop or fill the missing entries")] if entries.any() else []


def entries_named(budget: Budget, entries: np.ndarray) -> str:
    names = []
    for output in budget.outputs:
        at = np.flatnonzero(entries[output.span])
        if len(at) == 1:
            names.append(output.entry(at[0]))
        elif len(at):
            names.append(f"{len(at):,} entries of {output.name}")
    return joined(names)
