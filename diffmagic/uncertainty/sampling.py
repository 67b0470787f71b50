"""`--samples`: the cell on normal draws of its inputs, beside the linear model on the same draws.

Sharing the draws takes most of the noise out of the comparison, and all of it for a linear cell.
"""

from collections.abc import Callable

import numpy as np

from diffmagic.model.findings import Finding
from diffmagic.model.uncertainty import Budget, Sampled
from diffmagic.uncertainty.trials import Trials, rounding
from diffmagic.uncertainty.verdicts import UNREPEATABLE, entries_named

_SPREAD, _SHIFT = 0.1, 0.2  # what may differ in the standard deviation and in the mean, as parts of the linear error
_STRAYS = 0.03  # the share of runs that may miss the linear model by more than that error
_GROSS = 1.5  # a ratio of standard deviations that needs no test: a heavy tail would defeat one
_NOISE = 2  # standard errors of each comparison


class _Moments:
    """The running mean and variance of each entry, by Welford's updates, over the runs where it is `valid`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count, self.mean, self._squares = np.zeros(shape[-1]), np.zeros(shape), np.zeros(shape)

    def add(self, values: np.ndarray, valid: np.ndarray) -> None:
        self.count += valid
        gap = np.where(valid, values - self.mean, 0)
        self.mean += gap / np.maximum(self.count, 1)
        self._squares += gap * gap * (1 - 1 / np.maximum(self.count, 1))

    def deviation(self) -> np.ndarray:
        return np.where(self.count > 1, np.sqrt(self._squares / (self.count - 1)), np.nan)


def sample(
    trials: Trials,
    budget: Budget,
    jacobian: np.ndarray,
    eps: float,
    runs: int,
    seed: int | None,
    report: Callable[[str, int, int], None],
) -> tuple[Sampled | None, list[Finding]]:
    inputs, rng, known = trials.inputs, np.random.default_rng(seed), np.isfinite(budget.stderr)
    slopes, floor = np.nan_to_num(jacobian, posinf=0, neginf=0), rounding(budget, eps)
    unit = np.maximum(np.where(known, budget.stderr, 0), 10 * floor)
    exact = unit == 0
    unit[exact] = 1
    moments = _Moments((5, unit.size))
    with trials.session():
        if not trials.repeats(budget, floor):
            return None, [_unrepeatable(trials.failure)]
        for done in range(runs):
            report("sample", done, runs)
            move = inputs.move(rng.standard_normal(inputs.layout.size))
            real, linear = trials.change(move, budget) / unit, slopes @ move / unit
            miss = real - linear
            moments.add(np.array([real, linear, miss, real**2 - linear**2, abs(miss) > ~exact]), np.isfinite(real))
    deviation = moments.deviation()
    mean = np.where(moments.count > 0, budget.value + unit * moments.mean[0], np.nan)
    unsampled = np.any(jacobian[:, inputs.undetermined] != 0, axis=1)
    sampled = Sampled(runs, np.where(unsampled, np.nan, mean), np.where(unsampled, np.nan, unit * deviation[0]))
    found = []
    if (failed := known & (moments.count < runs)).any():
        found.append(_failures(budget, failed, runs - int(moments.count[failed].min()), runs, trials.failure))
    if (differs := known & (_disagrees(moments) | (exact & (moments.mean[4] > 0)))).any():
        found.append(_disagreement(budget, sampled, differs))
    return sampled, found


def _disagrees(moments: _Moments) -> np.ndarray:
    """All is in units of the linear error."""
    deviation = moments.deviation()
    _, _, shift, _, strays = moments.mean
    noise = _NOISE * deviation / np.sqrt(moments.count)
    excess = deviation[0] ** 2 - deviation[1] ** 2
    return np.any(
        [
            abs(shift) - noise[2] > _SHIFT,
            excess - noise[3] > (1 + _SPREAD) ** 2 - 1,
            excess + noise[3] < (1 - _SPREAD) ** 2 - 1,
            strays - noise[4] > _STRAYS,
            deviation[0] > _GROSS * np.maximum(deviation[1], 1),
        ],
        axis=0,
    )


def _disagreement(budget: Budget, sampled: Sampled, entries: np.ndarray) -> Finding:
    gaps = abs(sampled.deviation - budget.stderr) + abs(sampled.mean - budget.value)
    worst = np.arange(entries.size) == np.argmax(np.where(entries, np.nan_to_num(gaps), -1))
    label = (
        f"{entries_named(budget, worst)} is {sampled.mean[worst][0]:.6g} ± {sampled.deviation[worst][0]:.3g} over "
        f"{sampled.runs:,} samples, and {budget.value[worst][0]:.6g} ± {budget.stderr[worst][0]:.3g} by its slopes"
    )
    hint = (
        "the cell is not linear over the range of its inputs: quote the sampled figures, or end the cell in a "
        "quantity that is nearer to linear, such as a logarithm"
    )
    message = f"sampling disagrees with the linear error of {entries_named(budget, entries)}"
    return Finding("nonlinear", "warning", (), message, hint, label)


def _failures(budget: Budget, entries: np.ndarray, count: int, runs: int, failure: str) -> Finding:
    message = f"{count:,} of {runs:,} samples gave no finite value for {entries_named(budget, entries)}"
    label = f"they are left out of the sampled figures{f'; the first raised {failure}' if failure else ''}"
    hint = "normal draws of the inputs leave the cell's domain: check the sigmas, or make a logarithm the input"
    return Finding("nonlinear", "warning", (), message, hint, label)


def _unrepeatable(failure: str) -> Finding:
    message = "no samples were taken, since the cell gives another result when it is run again"
    return Finding("mismatch", "warning", (), message, UNREPEATABLE, failure and f"it raised {failure}")
