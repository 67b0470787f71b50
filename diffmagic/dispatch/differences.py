"""The slope of a function by central differences, at a step that suits its noise, and how far off that may be."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from diffmagic.core.forms import Value

STEP = 1e-5
_LADDER = (1e-8, 1e-7, 1e-6, STEP, 1e-4, 1e-3, 1e-2)
_RATIO = 2.17  # of the far step to the near one. With a whole number, rounded results would often agree by chance
_GOOD, _POOR, _USELESS = 1e-7, 1e-4, 0.3  # errors, as parts of the slope

Moved = Callable[[Any], Any]  # the function's result, given how far to move its input


class Slope(NamedTuple):
    value: Value
    error: Value
    noise: Value  # in the function's results
    height: Value  # their size
    flat: Value  # they were all the same

    def unless(self, better: Value, other: "Slope") -> "Slope":
        return Slope(*(np.where(better, new, old) for new, old in zip(other, self, strict=True)))


@dataclass
class Accuracy:
    """The worst that some differences have met."""

    error: float | None = None  # as a part of the largest slope for that argument
    noise: float = 0.0  # as a part of the result
    poor: bool = False

    def include(self, other: "Accuracy") -> None:
        self.error = max((x for x in (self.error, other.error) if x is not None), default=None)
        self.noise, self.poor = max(self.noise, other.noise), self.poor or other.poor


def derivative(moved: Moved, size: Value, together: bool, doubted: bool) -> Slope:
    """The slope at zero, or NaN where there is none to be seen, as at a jump.

    Steps are relative to `size`, unless those drown in rounding and absolute ones do better. With `together`, the
    results are judged by the largest slope among them. A `doubted` function may be a staircase, as a search is.
    """
    relative, absolute = np.where(size > 0, size, 1.0), np.maximum(size, 1.0)

    def magnitude(slope: Slope) -> Value:
        return _largest(slope.value) if together else abs(slope.value)

    def settled(slope: Slope) -> bool:
        negligible = 1e-9 * slope.height / absolute * (abs(slope.value) <= slope.error if doubted else 1)
        return bool(np.all((slope.error <= _GOOD * magnitude(slope) + negligible) | ~np.isfinite(slope.height)))

    best = _at(moved, STEP * relative)
    stepped: Any = False
    if doubted and np.any(best.flat):
        here, wide = moved(STEP * relative), _LADDER[-1] * relative
        stepped = best.flat & (np.real((moved(wide) - here) * np.conj(here - moved(-wide))) > 0)
        best = best._replace(error=np.where(stepped, np.inf, best.error))
    if not settled(best) and np.any(relative < absolute):
        other = _at(moved, STEP * absolute)
        best = best.unless(_improves(other, best, stepped), other)
    if not settled(best):
        best = _climbed(moved, relative, stepped)
    if not settled(best) and np.any(relative < absolute / 10):
        other = _climbed(moved, absolute, stepped)
        best = best.unless(_improves(other, best, stepped), other)
    seen = best.error <= _USELESS * magnitude(best) + 1e-9 * best.height / absolute
    return best._replace(value=np.where(seen, best.value, np.nan)[()])


def _at(moved: Moved, h: Value) -> Slope:
    ahead, behind, beyond = moved(h), moved(-h), moved(_RATIO * h)
    near, far = (ahead - behind) / (2 * h), (beyond - moved(-_RATIO * h)) / (2 * _RATIO * h)
    height = np.fmin(abs(ahead), abs(behind))
    error = np.nan_to_num(abs(near - far) + 1e-15 * height / h, nan=np.inf, posinf=np.inf)
    flat = (ahead == behind) & (ahead == beyond)
    return Slope(near + (near - far) / (_RATIO**2 - 1), error, np.zeros_like(error), height, flat)


def _improves(new: Slope, old: Slope, stepped: Value) -> Value:
    """A wide step may pass over all that happens, so it must also agree with the narrower one."""
    return (new.error < old.error) & ~(abs(new.value - old.value) > 10 * old.error) & ~(new.flat & stepped)


def _climbed(moved: Moved, scale: Value, stepped: Value) -> Slope:
    """The best of a ladder of steps. The two narrowest that show any change tell the noise."""
    rungs = [(step * scale, _at(moved, step * scale)) for step in _LADDER]
    noise = heard = np.zeros_like(rungs[0][1].error)
    for h, slope in rungs:
        tells = ~slope.flat & np.isfinite(slope.error) & (heard < 2)
        noise, heard = np.where(tells, np.maximum(noise, 2 * slope.error * h), noise), heard + tells
    stepped = stepped | ~rungs[_LADDER.index(STEP)][1].flat
    noise = np.where(stepped, noise, 0)
    best, *wider = (
        slope._replace(error=np.where(slope.flat & stepped, np.inf, slope.error + noise / h), noise=noise)
        for h, slope in rungs
    )
    for slope in wider:
        best = best.unless(_improves(slope, best, stepped), slope)
    return best


def judged(slope: Slope, size: Value) -> Accuracy:
    """For all the slopes by one argument, whose entries have this `size`."""
    seen = np.isfinite(slope.value)
    error, largest = float(_largest(slope.error * seen)), float(_largest(slope.value))
    negligible = 1e-9 * slope.height / np.maximum(size, 1.0)
    span = _largest(slope.height + abs(slope.value) * size)
    poor = bool(np.any(seen & (slope.error > _POOR * largest + negligible)))
    noise = float(_largest(slope.noise * seen) / span) if span else 0.0
    return Accuracy(min(error / largest, 1) if largest > error or (poor and largest) else None, noise, poor)


def _largest(x: Value) -> Value:
    return np.max(np.where(np.isfinite(x), abs(x), 0)) if np.size(x) else 0.0
