"""The share of the gradient that lies in jumps, where many entries pass a threshold as the parameters move.

For a mask, it is the change in the loss when an entry switches, times the density of entries at the threshold, times
the slope of their margin. A kernel over the nearest entries gives the first two, and a sweep from there the third.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.backward import Backward
from diffmagic.core.forms import Value
from diffmagic.core.tape import Step
from diffmagic.diagnose import report as words
from diffmagic.diagnose.careful import Finite, finite
from diffmagic.diagnose.graph import Graph
from diffmagic.diagnose.report import Report
from diffmagic.diagnose.switching import Switches, Switching
from diffmagic.diagnose.thresholds import height, is_ranked, margin, moves, rounding, sides, wraps

FEWEST = 50  # entries of a mask. With fewer, the slope between the jumps is the answer
_MOST_VISITS = 16  # of one place that are looked at for a warning
_MATTERS = 0.01  # of the gradient
_FINE = 0.01  # a rounding is fine if its entries take a step between them when they move by this share
_MANY_STEPS = 20
_WIDTH = 2.0  # of the kernel, in standard deviations of the margins, over the cube root of their number
_VANISHING = 0.4  # a change that goes with a higher power of the distance vanishes, as a square root does
_NEAREST = 4  # entries, by which two comparisons are known to have the same threshold
_PLAINLY = 6  # standard errors, past which the entries' changes agree so well that no trial is needed
_TRIALS, _MORE_TRIALS = 6, 24  # sweeps for a rough standard error, and for a better one
_DOUBTFUL = 0.5, 4  # how many times over a share may stand out, for the rough one not to settle it


@dataclass
class Near:
    """Some entries of a step, by their flat `index`. A rounding has all of its entries, and no `distance`."""

    step: Step
    index: np.ndarray
    distance: np.ndarray  # the margin, in widths of the kernel
    change: np.ndarray  # in the loss, if the entry switched
    kernel: Any
    contrast: np.ndarray | None = None  # weights for half the difference between the two sides' estimates

    @property
    def weights(self) -> np.ndarray:
        """Each entry's part in the share."""
        return self.change * self.kernel

    def swapping(self) -> "Near":
        """What is left of the change if, for each entry that crosses, another crosses the other way."""
        change = self.change.copy()
        for side in (self.distance < 0, self.distance > 0):
            if total := self.kernel[side].sum():
                change[side] -= self.weights[side].sum() / total
        return replace(self, change=change, contrast=None)


class Signs:
    """Random signs for a standard error. Entries in the same position, as those of one path are, agree."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self._drawn = rng, dict[int, np.ndarray]()

    def of(self, step: Step) -> np.ndarray:
        if (size := math.prod(step.like[0])) not in self._drawn:
            bits = np.unpackbits(np.frombuffer(self._rng.bytes(size // 8 + 1), np.uint8), count=size)
            self._drawn[size] = 2 * bits.view(np.int8) - 1
        return self._drawn[size]

    def weights(self, near: Near) -> np.ndarray:
        return near.weights * self.of(near.step)[near.index]


class Jumps:
    """With `all_visits`, as for an estimate, no turn of a loop is left out."""

    def __init__(self, graph: Graph, all_visits: bool = False) -> None:
        self._graph, self.places = graph, _places(graph)
        self._strides = {key: 1 if all_visits else -(-len(x) // _MOST_VISITS) for key, x in self.places.items()}
        self._keys = {x.index: key for key, steps in self.places.items() for x in steps[:: -self._strides[key]]}
        self.near: dict[Any, list[Near]] = defaultdict(list)
        self.reached: dict[Any, bool] = defaultdict(bool)  # whether switching an entry would change the loss
        self.totals: list[tuple[Step, Value]] | None = [] if all_visits else None
        self.sweep: Switching | None = None
        if self._keys:
            self.switches = Switches(graph.tape, graph.start, graph.end, map(graph.tape.step, self._keys))
            self.sweep = Switching(self.switches, self._arrive, self._total if all_visits else None)

    def _total(self, step: Step, g: Value) -> None:
        size = math.prod(self._graph.tape.like_at(step.parent(0))[0])
        if g is not None and size >= FEWEST and self.totals is not None:
            self.totals.append((self._graph.tape.step(step.parent(0)), g / (size if step.op.name == "mean" else 1)))

    def _arrive(self, step: Step, g: Value) -> None:
        key, g = self._keys[step.index], np.real(g)
        self.reached[key] = True
        if (steps := rounding(step)) is None:
            near = _near(step, g * height(step), step.index in self.switches.partial)
        elif step.index not in self.switches.lost and _FINE * np.sum(abs(step.args[0])) >= steps.step:
            change = np.nan_to_num(np.ravel(device.to_host(g)) * steps.slope, posinf=0, neginf=0)
            near = Near(step, np.arange(change.size), np.zeros(0), change, 1.0)
        else:
            near = None
        if near is not None:
            near.kernel = near.kernel * self._strides[key]
            self.near[key].append(near)

    def discontinuous(self) -> Iterator[list[Near]]:
        """The thresholds at which the change doesn't vanish. Those of `x < 1` and `x >= 1` are one."""
        thresholds = defaultdict[Any, list[Near]](list)
        for key, group in self.near.items():
            if not group[0].distance.size:
                thresholds[key] = group
            elif any(_stays(group, side) for side in (0, 1, -1)):
                first, ranked = group[0], is_ranked(group[0].step)
                nearest = first.index[np.argsort(abs(first.distance))[:_NEAREST]]
                thresholds[first.step.like[0], *nearest] += [x.swapping() if ranked else x for x in group]
        return iter(thresholds.values())

    def share(self, group: Sequence[Near], weights: Callable[[Near], Any], more: Sequence[Any] = ()) -> dict[str, Any]:
        """What some `weights` on the entries' margins come to for each leaf, in autograd's convention."""
        graph, seeds = self._graph, list(more)
        for near in group:
            shape, _, module = near.step.like
            seed = np.zeros(math.prod(shape))
            seed[near.index] = weights(near)
            rows = sides(near.step) if near.distance.size else [(near.step.parent(0), 1)]
            given = module.asarray(seed.reshape(shape))[()]
            seeds += [(graph.tape.step(row), sign * given) for row, sign in rows if graph.tape.is_live(row)]
        found = graph.by_name(Backward(graph.tape, graph.start, graph.end).run(seeds))
        if not finite(list(found.values())):
            found = graph.by_name(Finite(graph.tape, graph.start, graph.end).run(seeds))
        return found

    def report(self, report: Report, gradients: dict[str, Any], names: Collection[str]) -> None:
        """Warn where the share stands out from its own noise, and matters beside the `gradients` of the same seed."""
        for group in self.discontinuous():
            share, sampled = self.share(group, lambda near: near.weights), bool(group[0].distance.size)
            moved = {x: share[x] for x in names if _norm(share.get(x, 0.0)) > _MATTERS * _norm(gradients.get(x, 0.0))}
            blame = self._above_noise(group, moved) if sampled and moved else list(moved)
            report.add(words.JUMP if sampled else words.ROUNDED, blame, blamed(group[-1].step))

    def _above_noise(self, group: list[Near], shares: dict[str, Any]) -> list[str]:
        weights = np.concatenate([near.weights for near in group])
        crossing = _on_both_sides(group[0].distance)  # otherwise they may only trade places, as at `d <= d.min()`
        if crossing and weights.sum() ** 2 > _PLAINLY**2 * (weights @ weights):
            return list(shares)
        rng, squares = np.random.default_rng(0), {name: list[float]() for name in shares}
        for count in (_TRIALS, _MORE_TRIALS):
            for trial in (self.share(group, Signs(rng).weights) for _ in range(count)):
                for name, so_far in squares.items():
                    so_far.append(_norm(trial[name]) ** 2)
            ratios = {name: _prominence(shares[name], squares[name]) for name in shares}
            if not _DOUBTFUL[0] < max(ratios.values()) < _DOUBTFUL[1]:
                break
        return [name for name, ratio in ratios.items() if ratio > 1]


def _places(graph: Graph) -> dict[Any, list[Step]]:
    """The visits to each comparison of many entries and to each rounding, but for those that wrap a value around."""
    places = defaultdict(list)
    for step in filter(moves, graph.flat_steps) if graph.tape.switching else ():
        size = math.prod(step.like[0]) if step.like else 0
        if (height(step) and size >= FEWEST) or (rounding(step) and not step.decides and not wraps(step)):
            places[step.place, step.op.name].append(step)
    return {key: steps for key, steps in places.items() if not (height(steps[0]) and wraps(steps[0]))}


def _norm(x: Any) -> float:
    return float(np.sqrt(np.sum(np.abs(x) ** 2)))


def _prominence(share: Any, squares: list[float]) -> float:
    """A share's square, over the level that noise seldom reaches. Noise averages out over the entries of an array."""
    level = (1 + 7 / math.sqrt(min(np.size(share), 25))) * float(np.mean(squares))
    return _norm(share) ** 2 / level if level else math.inf


def _window(margins: Value) -> tuple[np.ndarray, np.ndarray, float]:
    """The index and the margin of the entries in the kernel, and its width."""
    sample = np.asarray(device.to_host(margins[:: margins.size // 1009 | 1]), float)
    sample = np.sort(sample[np.isfinite(sample) & (sample != 0)])
    width = 0.0
    if sample.size >= 4:
        spread = (sample[3 * sample.size // 4] - sample[sample.size // 4]) / 1.35 or np.std(sample)
        width = _WIDTH * spread * margins.size ** (-1 / 3)
    index = np.flatnonzero((margins < width) & (margins > -width))
    index, inside = np.asarray(device.to_host(index)), np.asarray(device.to_host(margins[index]), float)
    sizes, most = abs(inside[inside != 0]), int(_WIDTH * margins.size ** (2 / 3))
    if sizes.size > most:  # they crowd here more than at a normal peak, so their density changes on a finer scale
        width = np.partition(sizes, most)[most]
    return index[abs(inside) < width], inside[abs(inside) < width], width


def _on_both_sides(margins: np.ndarray) -> bool:
    return bool(margins.size and margins.min() < 0 < margins.max())


def _near(step: Step, change: Value, partial: bool) -> Near | None:
    index, margins, width = _window(np.ravel(margin(step)))
    resting = 2 * np.count_nonzero(margins) < margins.size  # with many ties, entries come to rest at the threshold
    change = np.asarray(device.to_host(np.ravel(change)[index]), float)
    kept = (margins != 0) & np.isfinite(change)
    if not kept.any() or not (resting or _on_both_sides(margins)):
        return None
    index, distance, change = index[kept], margins[kept] / width, change[kept]
    edge = (2 - 3 * abs(distance)) / width  # each side alone is right to the first order
    if partial or not _on_both_sides(distance):
        return Near(step, index, distance, change, edge if partial else 2 * edge)
    return Near(step, index, distance, change, 0.75 * (1 - distance**2) / width, change * edge * np.sign(distance))


def _stays(group: list[Near], side: int) -> bool:
    """Whether the change clearly shrinks more slowly than the distance, by a line through their logarithms.

    `side` is the sign of the distances to take, or 0 for all.
    """
    x = y = np.zeros(0)
    for near in group:
        chosen = (near.change != 0) & (near.distance * side >= 0)
        if chosen.sum() > 1:
            logs = np.log(abs(near.distance[chosen])), np.log(abs(near.change[chosen]))
            x, y = (np.append(so_far, each - each.mean()) for so_far, each in zip((x, y), logs, strict=True))
    if (len(x) < 2 * len(group) + 4 and len(x) < FEWEST) or not x @ x > 1e-9:
        return False
    slope = x @ y / (x @ x)
    error = math.sqrt(np.mean((y - slope * x) ** 2) / (x @ x))
    return bool(slope < _VANISHING and slope + 3 * error < 1)


def blamed(step: Step) -> Step:
    """For a mask that a rule made while a gradient was traced, the step that has the rule."""
    tape, row = step.tape, step.parent(0)
    earlier = np.flatnonzero((tape.column("lefts")[: step.index] == row) & (tape.column("kinds")[: step.index] == 0))
    own = [each for each in map(tape.step, earlier.tolist()) if each.op.tie is not None]
    return own[0] if own and row >= 0 and any(step.index in rows for rows in tape.workspace.traced_sweeps) else step


def moving_counts(graph: Graph, report: Report, names: Collection[str], is_count: Callable[[Step], bool]) -> None:
    """Report a number of steps that moves. Each of them is a jump, and there are many."""
    seen = set()
    for step in graph.flat_steps:
        if step.decides and step.place not in seen and moves(step) and (step.op.switch or rounding(step)):
            seen.add(step.place)
            many = isinstance(step.out, int) and step.out >= _MANY_STEPS
            if many and (step.op.name == "arange" or is_count(step)):
                report.add(words.COUNTED, set(names).intersection(graph.moving(step.parents)), step)
