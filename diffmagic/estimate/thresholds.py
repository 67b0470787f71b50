"""Comparisons of a continuous draw with thresholds, which make a discrete draw of it.

Each comparison confines the draw's quantile to one side of a threshold. The run's probability is the product of
the widths that are left, and its gradient comes from the thresholds that bound them.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from diffmagic.core.buffers import Buffer
from diffmagic.core.device import to_host
from diffmagic.core.forms import Kind
from diffmagic.core.nests import nested_map
from diffmagic.core.op import COPY, MOVE, READ
from diffmagic.core.tape import Step
from diffmagic.dispatch.formulas import CAST

_SIDES = {np.less: True, np.less_equal: True, np.greater: False, np.greater_equal: False}
_SEARCHES = ("searchsorted", "digitize")
# Of a family: its distribution function, its density and the inverse of the first.
FAMILIES: dict[str, tuple[Callable[[Any], Any], ...]] = {
    "uniform": (
        lambda t: np.minimum(np.maximum(t, 0.0), 1.0),
        lambda t: ((t >= 0) & (t <= 1)).astype(float),
        lambda u: u,
    ),
    "normal": (special.ndtr, lambda t: np.exp(-t * t / 2) / math.sqrt(2 * math.pi), special.ndtri),
}


@dataclass(slots=True)
class Image:
    """A value that is `scale * draw + shift`, or the logarithm of that. `entries` numbers the draw's entries."""

    noise: Step
    entries: Any
    scale: Any = 1.0
    shift: Any = 0.0
    logarithm: bool = False


class Cuts(NamedTuple):
    """What one comparison does to a draw. The last four are all numbers, or all flat arrays of one length."""

    noise: Step
    threshold: Step | None
    entries: Any  # of the draw
    places: Any  # in the threshold
    quantiles: Any  # of the threshold
    slopes: Any  # of the quantile by the threshold

    def each(self) -> Iterator[tuple[int, int, float, float]]:
        return zip(*(np.ravel(column).tolist() for column in self[2:]), strict=True)


@dataclass
class Thresholds:
    """Is shown each step of a run in order."""

    quantiles: dict[Step, Any]  # of each draw that can be followed
    images: dict[Step, Image] = field(default_factory=dict)
    cuts: dict[Step, Cuts] = field(default_factory=dict)  # by comparison
    used: set[Step] = field(default_factory=set)  # draws whose value went on to anything but a comparison

    def visit(self, step: Step) -> None:
        if step in self.quantiles:
            shape = step.like[0]
            self.images[step] = Image(step, np.arange(math.prod(shape)).reshape(shape) if shape else 0)
            return
        if self.images.keys().isdisjoint(parents := step.parents):
            return
        if step.op.kind is Kind.MARK or step.op.name == "text":
            return
        found = [(i, self.images[p]) for i, p in enumerate(parents) if p is not None and p in self.images]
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
        threshold = np.asarray(to_host(parent.out if threshold is None and parent else threshold), float)[()]
        entries, scale, shift = image.entries, image.scale, image.shift
        if step.op.name in _SEARCHES:
            entries, scale, shift = (np.asarray(part)[..., None] for part in (entries, scale, shift))
        level = np.exp(threshold) if image.logarithm else threshold
        cdf, density, _ = FAMILIES[image.noise.op.name]
        point = (level - shift) / scale
        slope = density(point) * (level if image.logarithm else 1) / scale
        if not isinstance(point, np.ndarray) and not isinstance(entries, np.ndarray):
            self.cuts[step] = Cuts(image.noise, parent, entries, 0, cdf(point), slope)
        else:
            places = np.arange(threshold.size).reshape(threshold.shape)
            columns = np.broadcast_arrays(entries, places, cdf(point), slope)
            self.cuts[step] = Cuts(image.noise, parent, *map(np.ravel, columns))
        return True

    def settle(self) -> None:
        """After the last step: forget the comparisons that are empty, or whose draw was used in other ways."""
        self.cuts = {s: cuts for s, cuts in self.cuts.items() if cuts.noise not in self.used and cuts.quantiles.size}

    def score(self) -> tuple[list[tuple[Step, Any]], float]:
        """The gradient of the log-probability at each threshold's step, and that log-probability."""
        if not self.cuts:
            return [], 0.0
        draws, thresholds, *columns = zip(*self.cuts.values(), strict=True)
        entries, places, quantiles, slopes = (np.concatenate(column, axis=None) for column in columns)
        counts = [each.size for each in columns[2]]
        first_entry, _ = _end_to_end(draws)
        first_place, room = _end_to_end(step for step in thresholds if step is not None and step.live)
        entries += np.repeat([first_entry[step] for step in draws], counts)
        places += np.repeat([first_place.get(step, room) for step in thresholds], counts)
        own = np.concatenate([self.quantiles[step] for step in first_entry], axis=None)
        below = own[entries] < quantiles
        nearest = _least_of_each(2 * entries + below, np.where(below, quantiles, -quantiles))
        entries, places, quantiles, slopes, below = (x[nearest] for x in (entries, places, quantiles, slopes, below))
        widths = np.ones(own.size)
        widths[entries[below]] = quantiles[below]
        widths[entries[~below]] -= quantiles[~below]
        with np.errstate(all="ignore"):
            pulled = np.bincount(places, np.where(below, slopes, -slopes) / widths[entries], room)
            log_probability = float(np.log(widths).sum())
        bounding = np.bincount(places, minlength=room)
        seeds = []
        for step, first in first_place.items():
            shape, dtype, module = step.like
            span = slice(first, first + math.prod(shape))
            if not shape and bounding[first]:
                seeds.append((step, module.asarray(pulled[first], dtype)[()]))
            elif shape and bounding[span].any():
                seeds.append((step, module.array(pulled[span].reshape(shape), dtype)))
        return seeds, log_probability


def _end_to_end(steps: Iterable[Step]) -> tuple[dict[Step, int], int]:
    """Where the entries of each step start if all are in one array, and its length."""
    starts, length = {}, 0
    for step in dict.fromkeys(steps):
        starts[step], length = length, length + math.prod(step.like[0])
    return starts, length


def _least_of_each(groups: Any, values: Any) -> Any:
    """The position of the least value in each group. Of equal ones, that is the first."""
    order = np.lexsort((values, groups))
    return order[np.diff(groups[order], prepend=-1) != 0]


def _transformed(step: Step, side: int, image: Image) -> Image | None:
    if step.op is READ:
        path, key = step.args
        memory: Any = step.parents[0]
        shape, dtype, _ = memory.like

        def read(part: Any) -> Any:
            found = Buffer(np.broadcast_to(part, shape) * 1.0).at(path, (shape, dtype, np))[0]
            return found if key is None else found[nested_map(to_host, key)]

        return Image(
            image.noise, read(image.entries).astype(int), read(image.scale), read(image.shift), image.logarithm
        )
    if step.op in (CAST, COPY, MOVE):
        return image
    name, other = step.op.name, to_host(step.args[1 - side]) if len(step.args) == 2 else None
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
