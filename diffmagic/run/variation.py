"""Whether a cell's result changes from run to run, by more than a device's rounding."""

from typing import Any

import numpy as np

from diffmagic.capture.state.assign import assigned
from diffmagic.capture.state.snapshot import Snapshot
from diffmagic.core import device
from diffmagic.core.randomness import Bookmark, Tally
from diffmagic.run.flattening import Flattening
from diffmagic.run.objective import Objective

_REPEATS = 50
_ROUNDING = 1e-5  # of a long sum of singles, which a result in doubles may rest on
_NUDGE = 5e-3


def one_value(objective: Objective) -> np.ndarray:
    return np.asarray(device.to_host(objective.one_value()), float)


def varies(objective: Objective, first: np.ndarray) -> bool:
    """Whether the result is random. Two runs of a cell that draws may agree by chance, so that gets more."""
    reached = Snapshot()
    objective.cell.walk(reached)
    for _ in range(_REPEATS):
        before, draws = Bookmark(reached.generators), Tally.on_device
        again = one_value(objective)
        advanced = before.differs(Bookmark(reached.generators))
        exact = advanced or not device.cupy_loaded()
        if not np.array_equal(first, again, equal_nan=True) and (exact or not _is_rounding(objective, first, again)):
            return True
        if not advanced and draws == Tally.on_device:
            break
    return False


def _gap(a: np.ndarray, b: np.ndarray) -> Any:
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.max(abs(a[~same] - b[~same]), initial=0)


def alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two results are equal, but for the last digits if a device may have made them."""
    share = _ROUNDING if device.cupy_loaded() else 0
    return a.shape == b.shape and bool(_gap(a, b) <= share * np.max(abs(a), initial=0, where=np.isfinite(a)))


def _is_rounding(objective: Objective, first: np.ndarray, again: np.ndarray) -> bool:
    """A device adds in any order. Where terms cancel, their size shows in what a small move of the parameters does."""
    if alike(first, again):
        return True
    if first.shape != again.shape:
        return False
    parameters = objective.parameters()
    layout = Flattening(parameters.values())
    x = layout.join(layout.values)
    way = layout.scales() * np.random.default_rng(0).uniform(0.5, 1, x.size)
    try:
        with assigned(objective.cell, parameters, layout.split(x + _NUDGE * way)):
            return bool(_gap(first, again) <= _ROUNDING / _NUDGE * _gap(first, one_value(objective)))
    except Exception:  # the cell may not run there
        return False
