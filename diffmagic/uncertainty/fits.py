"""What `--from` takes from a fit."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.model.findings import DiffmagicError, Finding, joined
from diffmagic.model.results import Fit
from diffmagic.uncertainty.expressions import evaluated

# These leave an entry without a variance, which is reported only if the result depends on it.
_ABOUT_ENTRIES = ("undetermined", "unused", "discrete", "integer")


def named(text: str, namespace: dict[str, Any]) -> Fit:
    fit = evaluated(text, namespace, "The fit of --from")
    if not isinstance(fit, Fit):
        raise DiffmagicError(f"--from needs the result of %%fit, and {text} is a {type(fit).__name__}.")
    if fit.covariance is None:
        raise DiffmagicError(
            f"{text} has no covariance. Fit a cell that ends in an array of residuals, or add --errors to the fit of "
            "a negative log-likelihood."
        )
    return fit


def determined(fit: Fit) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which entries have a variance; and their standard errors and correlations."""
    covariance = np.asarray(fit.covariance, float)
    known = np.isfinite(np.diag(covariance)) & (np.diag(covariance) >= 0)
    known &= np.isfinite(covariance[:, known]).all(1)
    covariance = covariance[np.ix_(known, known)]
    deviations = np.sqrt(np.diag(covariance))
    units = np.where(deviations > 0, deviations, 1)
    return known, deviations, covariance / units / units[:, None]


def doubts(fit: Fit, text: str, moved: Sequence[str]) -> list[Finding]:
    """Why the fit's covariance may not be that of the notebook's values. Those `moved` have changed since."""
    found = []
    if moved:
        message = (
            f"{joined(moved)} {'are' if moved[1:] else 'is'} no longer as {text} left {'them' if moved[1:] else 'it'}"
        )
        label = "the result is for the present values, and the covariance for the fitted ones"
        hint = f"run the fit again, or put its values back, as in {moved[0]} = {text}.params[{moved[0]!r}]"
        found.append(Finding("mismatch", "warning", tuple(moved), message, hint, label))
    for finding in fit.findings:
        if finding.severity == "warning" and finding.kind not in _ABOUT_ENTRIES:
            message = f"the covariance of {text} is in doubt: {finding.message}"
            found.append(Finding(finding.kind, "warning", (), message, f"see {text}.findings, and fit again"))
    return found
