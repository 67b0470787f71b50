"""The warnings about where a fit ended."""

import numpy as np

from diffmagic.core.positions import raised_at
from diffmagic.fitting.problem import Problem
from diffmagic.model.findings import DiffmagicError, Finding, listed
from diffmagic.run.flattening import entry_name

Marks = dict[str, dict[str, np.ndarray]]  # for a kind of finding and a leaf, the entries that it is about

_WORDS = {
    "bound": (
        "the fit ended with {} on a bound",
        "the best value may lie beyond it: widen --bounds if that makes sense; standard errors don't hold there",
        "",
    ),
    "undetermined": (
        "the data can't determine {}",
        "fix one of them by taking it out of the parameters, or add data that tells them apart",
        "some change of these doesn't raise the loss",
    ),
}


def marks(problem: Problem, undetermined: np.ndarray) -> Marks:
    near = 1e-8 * np.minimum(problem.scales, problem.high - problem.low)
    bound = (problem.best <= problem.low + near) | (problem.best >= problem.high - near)
    bound &= ~(undetermined & (problem.best == problem.x0))  # nothing pushed it there
    layout, shown = problem.layout, problem.layout.shown()
    return {"bound": layout.marked(bound & shown), "undetermined": layout.marked(undetermined & shown)}


def about_entries(marks: Marks, harmless: bool) -> list[Finding]:
    """With `harmless`, what is undetermined is only a symmetry, such as the shift of a softmax."""
    found = []
    for kind, masks in marks.items():
        names = []
        for name, mask in masks.items():
            names += [name] if mask.all() else [entry_name(name, tuple(index)) for index in np.argwhere(mask)]
        message, hint, label = _WORDS[kind]
        severity = "warning"
        if harmless and kind == "undetermined":
            severity, hint = (
                "note",
                "other values would do as well; where it can, the fit keeps its start in that direction",
            )
        found += [Finding(kind, severity, tuple(masks), message.format(listed(names, 6)), hint, label)] * bool(names)
    return found


def left_out(residuals: np.ndarray) -> list[Finding]:
    count = int(np.isnan(residuals).sum())
    message = f"{count:,} of {residuals.size:,} residuals were left out"
    label = "their data are NaN, masked or without weight, so they are no degrees of freedom"
    return [Finding("missing", "note", (), message, "they are NaN in the result's .residuals", label)] * bool(count)


def idle_errors(residuals: np.ndarray) -> Finding:
    """For `--errors` on an array. Entries of one sign look like the terms of a likelihood."""
    terms = bool(np.nanmin(residuals) > 0 or np.nanmax(residuals) < 0)
    hint = "if the entries are terms of a negative log-likelihood, put np.sum around them; otherwise drop --errors"
    label = "the standard errors are those of least squares; for residuals that are weighted already, add --noise 1"
    return Finding("suspect", "warning" if terms else "note", (), "--errors has no effect on an array", hint, label)


def no_errors(error: DiffmagicError) -> Finding:
    why, spans = (error.finding.message, error.finding._spans) if error.finding else (str(error), ())
    hint = "the fitted values don't depend on them: drop --errors to do without"
    return Finding("undetermined", "warning", (), "there are no standard errors", hint, why, spans)


def unconverged(problem: Problem, trouble: str, kept: bool) -> Finding:
    hint = (
        "the best values so far were kept: " * kept + "run the cell again, with more --steps, --bounds or another start"
    )
    if -np.inf < problem.best_loss < -1e6 * (abs(problem.history[0]) + 1 if problem.history else 1):
        turn = "drop" if problem.sign < 0 else "add"
        hint = f"the loss seems to have no optimum: check its sign, {turn} --maximize, or add --bounds"
    failure = problem.failure if "finite" in trouble else None
    label = trouble + (f": {type(failure).__name__}: {failure}" if failure else "")
    spans = raised_at(failure) if failure else ()
    return Finding("unconverged", "warning", tuple(problem.layout.spans), "the fit didn't converge", hint, label, spans)
