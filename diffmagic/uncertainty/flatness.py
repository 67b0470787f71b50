"""Errors that are too small because a slope is zero, as at a maximum. A few trials tell those from constants."""

from collections.abc import Collection

import numpy as np

from diffmagic.model.findings import Finding, joined
from diffmagic.model.uncertainty import Budget
from diffmagic.uncertainty.trials import Trials, rounding
from diffmagic.uncertainty.verdicts import SAMPLE, UNREPEATABLE, entries_named

_NO_SLOPE = 1e-15  # what rounding leaves of a zero, as in sin(pi)
_NO_SHARE = 1e-20
_MATTERS = 0.5  # of the linear error


def flat_spots(
    trials: Trials, budget: Budget, jacobian: np.ndarray, followed: Collection[str], eps: float
) -> list[Finding]:
    """`followed` are the uncertain inputs that have a gradient."""
    suspects, floor = _suspects(budget, jacobian, followed, eps), rounding(budget, eps)
    if not suspects:
        return []
    if not trials.possible:
        return [_untried(budget, suspects, "reads an iterator", "make the iterator a list in an earlier cell")]
    found, rng, inputs = [], np.random.default_rng(0), trials.inputs
    with trials.session():
        if not trials.repeats(budget, floor):
            return [_untried(budget, suspects, "gives another result in each run", UNREPEATABLE)]
        for names, entries in suspects.items():
            chosen = np.zeros(inputs.layout.size, bool)
            for name in names:
                chosen[inputs.layout.spans[name]] = True
            first, second = (
                chosen * inputs.move(rng.choice([-1, 1], chosen.size) * rng.uniform(0.8, 1.2, chosen.size))
                for _ in range(2)
            )
            changes = np.array([abs(trials.change(move, budget)) for move in (first, -first, second)])
            change = np.fmax.reduce(changes)
            moves = entries & ~(changes <= _MATTERS * budget.stderr + floor).all(0)
            if moves.any():  # rounding inside the cell shows as much in a tiny move, and curvature doesn't
                moves &= ~(change <= 30 * np.fmin(*(abs(trials.change(1e-4 * x, budget)) for x in (first, -first))))
            if moves.any():
                found.append(_finding(budget, names, moves, change))
    return found


def _suspects(
    budget: Budget, jacobian: np.ndarray, followed: Collection[str], eps: float
) -> dict[tuple[str, ...], np.ndarray]:
    """Sets of inputs, each with the entries of the result that have no slope by them."""
    known = np.isfinite(budget.stderr)
    flat = known & ((budget.stderr <= eps * abs(budget.value)) | np.all(abs(jacobian) <= _NO_SLOPE, axis=1))
    found = {tuple(followed): flat} if flat.any() and followed else {}
    for output in budget.outputs:
        rest = (known & ~flat)[output.span]
        idle = tuple(name for name in followed if np.all(budget.shares[name][output.span][rest] <= _NO_SHARE))
        if idle and rest.any():
            found.setdefault(idle, np.zeros(known.size, bool))[output.span] |= rest
    return found


def _untried(budget: Budget, suspects: dict[tuple[str, ...], np.ndarray], why: str, hint: str) -> Finding:
    names = tuple(dict.fromkeys(name for names in suspects for name in names))
    message = f"the error of {entries_named(budget, np.logical_or.reduce(list(suspects.values())))} may be too small"
    label = f"its slope by {joined(names)} is zero, and a cell that {why} can't be tried at other values"
    return Finding("nonlinear", "warning", names, message, hint, label)


def _finding(budget: Budget, names: tuple[str, ...], entries: np.ndarray, change: np.ndarray) -> Finding:
    message = f"the error of {entries_named(budget, entries)} is too small: its slope by {joined(names)} is zero"
    largest = np.fmax.reduce(change[entries])
    effect = f"changes it by {largest:.2g}" if np.isfinite(largest) else "makes it fail or not finite"
    return Finding("nonlinear", "warning", names, message, SAMPLE, f"yet a move of about one sigma {effect}")
