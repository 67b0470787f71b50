"""Comparisons of a continuous draw with thresholds, which make a discrete draw of it.

Each comparison confines the draw's quantile to one side of a threshold. The run's probability is the product of
the widths that are left, and its gradient comes from the thresholds that bound them.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import special

from diffmagic.core.buffers import Buffer
from diffmagic.core.forms import Kind
from diffmagic.core.op import COPY, READ
from diffmagic.core.tape import Step
from diffmagic.dispatch.formulas import CAST

_SIDES = {np.less: True, np.less_equal: True, np.greater: False, np.greater_equal: False}
_SEARCHES = ("searchsorted", "digitize")
# Of a family: its distribution function, its density and the inverse of the first.
FAMILIES: dict[str, tuple[Callable[[Any], Any], ...]] = {
    "uniform": (lambda t: np.clip(t, 0, 1), lambda t: 1.0 * ((t >= 0) & (t <= 1)), lambda u: u),
    "normal": (special.ndtr, lambda t: np.exp(-t * t / 2) / math.sqrt(2 * math.pi), special.ndtri),
}


@dataclass
class Image:
    """A value that is `scale * draw + shift`, or the logarithm of that. `entries` numbers the draw's entries."""

    noise: Step
    entries: Any
    scale: Any = 1.0
    shift: Any = 0.0
    logarithm: bool = False


@dataclass
class Cut:
    """One entry of a draw, found on one side of a threshold. `slope` is that of the quantile by the threshold."""

    noise: Step
    entry: int
    quantile: float
    below: bool
    threshold: Step | None
    index: tuple[int, ...]
    slope: float


@dataclass
class Thresholds:
    """Is shown each step of a run in order."""

    quantiles: dict[Step, Any]  # of each draw that can be followed
    images: dict[Step, Image] = field(default_factory=dict)
    cuts: dict[Step, list[Cut]] = field(default_factory=dict)  # by comparison
    used: set[Step] = field(default_factory=set)  # draws whose value went on to anything but a comparison

    def visit(self, step: Step) -> None:
        if step in self.quantiles:
            self.images[step] = Image(step, np.arange(math.prod(step.like[0])).reshape(step.like[0]))
            return
        found = [(i, self.images[p]) for i, p in enumerate(step.parents) if p is not None and p in self.images]
        if not found or step.op.kind is Kind.MARK or step.op.name == "text":
            return
        side, image = found[0]
        if len(found) == 1 and step.op.kind is Kind.FLAT and self._compare(step, side, image):
            return
        alone = len(found) == 1 and not step.live and step.op.kind is Kind.SMOOTH
        moved = _transformed(step, side, image) if alone else None
        if moved is None:
            self.used.update(image.noise for _, image in found)
        else:
            self.images[step] = moved

    def _compare(self, step: Step, side: int, image: Image) -> bool:
        if len(step.args) != 2 or not (step.op.forward in _SIDES or step.op.name in _SEARCHES):
            return False
        parent, threshold = step.parents[1 - side], step.args[1 - side]
        threshold = np.asarray(parent.out if threshold is None and parent else threshold, float)
        extra = (..., None) if step.op.name in _SEARCHES else ...
        entries, scale, shift = (np.asarray(part)[extra] for part in (image.entries, image.scale, image.shift))
        level = np.exp(threshold) if image.logarithm else threshold
        cdf, density, _ = FAMILIES[image.noise.op.name]
        point = (level - shift) / scale
        slope = density(point) * (level if image.logarithm else 1) / scale
        places = np.arange(threshold.size).reshape(threshold.shape)
        own = np.ravel(self.quantiles[image.noise])
        self.cuts[step] = [
            Cut(
                image.noise, int(e), float(q), bool(own[e] < q), parent, np.unravel_index(at, threshold.shape), float(s)
            )
            for e, q, s, at in np.broadcast(entries, cdf(point), slope, places)
        ]
        return True

    def bounds(self) -> Iterator[tuple[Cut | None, Cut | None]]:
        """For each entry that was compared, the nearest cut below it and the nearest above."""
        nearest: dict[tuple[Step, int], list[Cut | None]] = {}
        for cuts in self.cuts.values():
            for cut in cuts:
                pair = nearest.setdefault((cut.noise, cut.entry), [None, None])
                old = pair[cut.below]
                if old is None or (cut.quantile < old.quantile if cut.below else cut.quantile > old.quantile):
                    pair[cut.below] = cut
        return ((low, high) for low, high in nearest.values())


def _transformed(step: Step, side: int, image: Image) -> Image | None:
    if step.op is READ:
        path, key = step.args
        memory: Any = step.parents[0]

        def read(part: Any) -> Any:
            found = Buffer(np.broadcast_to(part, memory.like[0]) * 1.0).at(path, memory.like)[0]
            return found if key is None else found[key]

        return Image(
            image.noise, read(image.entries).astype(int), read(image.scale), read(image.shift), image.logarithm
        )
    if step.op is CAST or step.op is COPY:
        return image
    name, other = step.op.name, step.args[1 - side] if len(step.args) == 2 else None
    if image.logarithm:
        return None
    if name == "log":
        return Image(image.noise, image.entries, image.scale, image.shift, True)
    if name in ("add", "subtract"):
        sign = -1 if name == "subtract" and side == 1 else 1
        scale, shift = sign * image.scale, sign * image.shift + (-other if name == "subtract" and side == 0 else other)  # type: ignore[operator]
    elif name in ("multiply", "negative") or (name == "divide" and side == 0):
        factor = -1 if name == "negative" else other if name == "multiply" else 1 / other  # type: ignore[operator]
        scale, shift = image.scale * factor, image.shift * factor
    else:
        return None
    return (
        Image(image.noise, np.broadcast_to(image.entries, step.like[0]), scale, shift) if np.all(scale != 0) else None
    )
