"""Decisions that the tiniest move of a parameter, either way, would flip. Their branch's slope is not the function's.

There is one test: how far the compared value moves with the parameters, against the room that it has. What differs is
how the decisions that may fail it are found, since the test takes a sweep.
"""

import bisect
import dis
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from diffmagic.core import device
from diffmagic.core.backward import Backward
from diffmagic.core.lifting import Hole
from diffmagic.core.scalars import CODES
from diffmagic.core.tape import Step
from diffmagic.diagnose import report as words
from diffmagic.diagnose.careful import MOVE, OneSided, Shaken, weights
from diffmagic.diagnose.graph import Graph
from diffmagic.diagnose.recompute import as_they_were
from diffmagic.diagnose.report import Report, Wording
from diffmagic.diagnose.thresholds import call_of, height, moves, sides

_LOOSEST = 1e-2  # the largest bound that may be a tolerance
_SHRUNK = 1e-3  # what is left of a margin that has been closed in on, or of a residual that has converged
_RUN, _EARLIER = 4, 16  # a search has that many close calls in a row, beside its margin that many turns before
_MOST_VISITS = 64  # of one place, that are tested
_EQUALITIES = (np.equal, np.not_equal, bool)
_CLOSENESS = (np.isclose, np.allclose, math.isclose)
_UP = (np.ceil, math.ceil)
_ZERO_TESTS = (np.nonzero, np.flatnonzero, np.argwhere, np.sign)


class Suspect(NamedTuple):
    """For the entries in `mask`: the signed sum of the `sides` flips the decision once it has moved by `room`."""

    step: Step
    wording: Wording
    sides: Sequence[tuple[int, int]]
    mask: Any = True
    room: Any = 0.0


def fragile_decisions(graph: Graph, report: Report, names: Collection[str], ignored: Callable[[Step], bool]) -> None:
    by_place = defaultdict(list)
    for suspect in (*_of_numbers(graph), *_of_steps(graph)) if names else ():
        by_place[suspect.step.place, suspect.wording].append(suspect)
    for (_, wording), group in by_place.items():
        group = sorted(group, key=lambda each: each.step.index)[:_MOST_VISITS]
        if wording is not words.TIE and group[0].step not in graph.computing and ignored(group[0].step):
            continue
        slopes, sizes = _slopes(graph, group, OneSided)
        room = sum(float(np.nansum(weights(each.mask) * each.room)) for each in group)
        moved = [name for name in names if np.sum(abs(slopes.get(name, 0.0))) > 1e-6 * sizes.get(name, 0.0)]
        moved = [name for name in moved if MOVE * np.sum(abs(slopes[name]) * graph.scale(name)) > room]
        if moved and any(each.step in graph.steering for each in group):
            shaken = _slopes(graph, group, Shaken)[0]  # a slope may be only what is left of a cancellation
            moved = [n for n in moved if np.sum(abs(slopes[n])) > 0.1 * np.sum(abs(shaken[n] - slopes[n]))]
            report.add(wording, moved, group[0].step)


def _slopes(graph: Graph, group: list[Suspect], kind: type[Backward]) -> tuple[dict[str, Any], dict[str, Any]]:
    """For each leaf, the slope of what some decisions compare, and the size of the sides' own slopes."""
    tape, slopes, sizes = graph.tape, dict[str, Any](), dict[str, Any]()
    cuts = tape.checkpoints.cuts if tape.sealed and not tape.running else [graph.end]
    end = min(cuts[min(bisect.bisect(cuts, group[-1].step.index), len(cuts) - 1)], graph.end)
    for sign in (1, -1):
        rows = [(row, each.mask) for each in group for row, own in each.sides if own == sign and tape.is_live(row)]
        seeds = [(tape.step(row), weights(mask)) for row, mask in rows]
        for name, g in graph.by_name(kind(tape, graph.start, end).run(seeds) if seeds else {}).items():
            slopes[name], sizes[name] = slopes.get(name, 0.0) + sign * g, sizes.get(name, 0.0) + np.sum(abs(g))
    return slopes, sizes


def _of_numbers(graph: Graph) -> Iterator[Suspect]:
    """Among the comparisons that are bare rows."""
    tape, rows = graph.tape, graph.moving_comparisons
    column = tape.column
    places = column("positions")[rows]
    for place in np.unique(places):
        here = rows[places == place]
        parents = column("lefts")[here], column("rights")[here]
        x, y = (np.where(side < 0, column("constants")[here], column("values")[side]) for side in parents)
        equality = column("codes")[here] >= CODES[np.equal]
        for row in here[equality & (x == y)][:_MOST_VISITS].tolist():
            yield Suspect(step := tape.step(row), words.SPECIAL_CASE, sides(step))
        if equality.all() or not _is_written(tape.step(int(here[0]))):
            continue
        for k, (value, bound) in enumerate([(x, y), (y, x)]):
            within = (value >= 0) & (value < bound) & (bound <= _LOOSEST) & (column("flags")[parents[k]] & 1 > 0)
            if (within := within & (parents[k] >= 0)).any():
                for i, room in _unconverged(value, bound, within):
                    wording = words.SHORTCUT if value[i] == 0 else words.CONVERGED
                    yield Suspect(tape.step(int(here[i])), wording, [(int(parents[k][i]), 1)], True, room)
        gaps = abs(x - y)
        close = gaps < _SHRUNK * np.r_[np.full(_EARLIER, gaps[:2].max()), gaps][: len(gaps)]
        close[close] = ~np.isin(here[close], list(tape.workspace.afresh))
        if (end := _end_of_run(close)) is not None and not _is_converging(x[: end + 1], y[: end + 1]):
            yield Suspect(step := tape.step(int(here[end])), words.SEARCH, sides(step), True, gaps[end])


def _is_written(step: Step) -> bool:
    """Whether a comparison is written in the user's code or in a package. A rule knows its own tolerances."""
    context, offset = step.position
    return context is not None and dis.opname[context.code.co_code[offset]] == "COMPARE_OP"


def _unconverged(values: np.ndarray, bounds: np.ndarray, within: np.ndarray) -> Iterator[tuple[int, float]]:
    """The visits at which a value is within its tolerance without having shrunk to it, or is exactly zero."""
    largest = np.maximum.accumulate(np.nan_to_num(abs(values)))
    unshrunk, zero = within & (_SHRUNK * largest < bounds), within & (values == 0)
    for i in np.flatnonzero(unshrunk)[:1] if unshrunk.any() else np.flatnonzero(zero)[:_RUN]:
        yield int(i), max(bounds[i], MOVE * _LOOSEST * largest[i])


def _is_converging(x: np.ndarray, y: np.ndarray) -> bool:
    """Whether the last visits have a residual that falls towards a tolerance. A search goes back and forth instead."""
    x, y = x[-_EARLIER:], y[-_EARLIER:]
    return any(
        0 < bound[0] <= _LOOSEST and np.all(bound == bound[0]) and value[-1] >= 0 and np.all(value[:-1] > bound[0])
        for value, bound in [(x, y), (y, x)]
    )


def _end_of_run(close: np.ndarray) -> int | None:
    """Of the first run of close calls."""
    found = np.flatnonzero(close)
    starts = [
        first for first, last in zip(found.tolist(), found[_RUN - 1 :].tolist(), strict=False) if last - first < _RUN
    ]
    return starts[0] + int(np.append(close[starts[0] :][: 2 * _EARLIER], False).argmin()) - 1 if starts else None


def _of_steps(graph: Graph) -> list[Suspect]:
    """Among the other decisions. Their arguments are looked at as they were, and for arrays only in some turns."""
    visits: dict[Any, list[Step]] = defaultdict(list)
    for step in filter(moves, graph.flat_steps):
        visits[step.place, call_of(step)[0], step.count].append(step)
    rounds_up, rounded = any(function in _UP for _, function, _ in visits), list[Any]()
    looks: dict[int, Callable[[Step], Iterator[Suspect]]] = {}
    found: list[Suspect] = []
    for (_, function, _), steps in visits.items():
        rows = [step.index for step in steps]
        if function is np.array_equal:
            found += [suspect for step in steps if step.out for suspect in _equal(step)]
        elif function in _EQUALITIES:
            found += [suspect for step in steps if step.out is not None for suspect in _equal(step)]
            looks |= {step.index: _equal for step in steps if step.out is None}
        elif function in _ZERO_TESTS or call_of(steps[0])[2].get("dtype") == np.bool_:
            looks |= dict.fromkeys(rows, _zero)
        elif function in (np.any, np.all):
            looks |= {step.index: _zero for step in steps if type(step.out) is np.bool_ and not step.out}
        elif function in _CLOSENESS:
            looks |= {row: functools.partial(_close, row == rows[0]) for row in rows[:_RUN]}
        elif rounds_up and function in (*_UP, np.floor, math.floor):
            looks |= dict.fromkeys(rows[:_MOST_VISITS], functools.partial(_whole, rounded))
        elif height(steps[0]) and _is_written(steps[0]):
            looks |= dict.fromkeys((comparing := _Comparing(steps)).rows, comparing)
    found = _held(found)
    for batch in as_they_were(graph.tape, sorted(looks), lambda step: list(looks[step.index](step))):
        found += _held([each for suspects in batch for each in suspects])
    return found


def _held(suspects: list[Suspect]) -> list[Suspect]:
    """Those with any entries, up to a number for each place."""
    counts, found = Counter[Any](), []
    for each, held in zip(suspects, device.fetch([np.any(each.mask) for each in suspects]), strict=True):
        counts[each.step.place] += bool(held)
        found += [each] if held and counts[each.step.place] <= _MOST_VISITS else []
    return found


def _equal(step: Step) -> Iterator[Suspect]:
    held = step.out if call_of(step)[0] in (np.equal, np.array_equal) else np.logical_not(step.out)
    if call_of(step)[0] is np.array_equal:
        held = np.full(next(parent.like[0] for parent in step.parents if parent is not None), held)
    yield Suspect(step, words.SPECIAL_CASE, [(step.parent(k), 1 - 2 * k) for k in range(step.count)], held)


def _zero(step: Step) -> Iterator[Suspect]:
    if step.count == 1:
        wording = words.TIE if step.op.forward is np.sign else words.SPECIAL_CASE
        yield Suspect(step, wording, [(step.parent(0), 1)], np.equal(step.args[0], 0))


def _whole(earlier: list[Any], step: Step) -> Iterator[Suspect]:
    """Rounding down holds only upward from a whole number, and rounding up only downward."""
    up, x = call_of(step)[0] in _UP, np.asarray(device.to_host(step.args[0]))
    if any(way != up and np.array_equal(x, other) for way, other in earlier):
        yield Suspect(step, words.WHOLE_NUMBER, [(step.parent(0), 1)], np.equal(step.args[0], np.floor(step.args[0])))
    earlier[:] = [*earlier[-_EARLIER:], (up, x.copy())]


def _close(is_first: bool, step: Step) -> Iterator[Suspect]:
    """For `isclose` and its relatives. After their first turn, they test a convergence unless the gap is zero."""
    function, args, keywords = call_of(step)
    given = dict(zip(("a", "b", "rtol", "atol"), args, strict=False)) | keywords
    rows = {name: step.parent(x.index) for name, x in given.items() if type(x) is Hole}
    given |= {name: step.args[given[name].index] for name in rows}
    if any(isinstance(given[name], list | tuple) for name in "ab"):
        return
    if function is math.isclose:
        room = max(given.get("rel_tol", 1e-9) * abs(given["b"]), given.get("abs_tol", 0))
    else:
        room = given.get("atol", 1e-8) + given.get("rtol", 1e-5) * abs(given["b"])
    gap = abs(given["a"] - given["b"])
    held = (gap <= room) & bool(step.out) if np.ndim(step.out) == 0 else gap <= _SHRUNK * room
    exact = not np.any(np.where(held, gap, 0))
    if is_first or exact:
        both = [(rows.get("a", -1), 1), (rows.get("b", -1), -1)]
        yield Suspect(step, words.SHORTCUT if exact else words.CONVERGED, both, held, np.where(held, room, 0))


class _Comparing:
    """Looks at some turns of one comparison of arrays: the first for a tolerance, and later ones for a search."""

    def __init__(self, steps: list[Step]) -> None:
        alike = [step.index for step in steps if step.like[0] == steps[0].like[0]]
        alike[1:] = [row for row in alike[1:] if row not in steps[0].tape.workspace.afresh]
        self._ends = {
            alike[min(len(alike) - 1, n)] for n in (_EARLIER + _RUN, 2 * _EARLIER + _RUN) if len(alike) > 3 * _RUN
        }
        late = {row for end in self._ends for row in alike[alike.index(end) - _RUN + 1 :][:_RUN]}
        bounds = [x for k, x in enumerate(steps[0].args) if steps[0].parent(k) < 0 and np.isscalar(x)]
        self._has_tolerance = all(0 < np.real(bound) <= _LOOSEST for bound in bounds)
        self._first, self._close = alike[0], list[Any]()
        self._gap: Any = None
        self.rows = [self._first, *late] if late or self._has_tolerance else []

    def __call__(self, step: Step) -> Iterator[Suspect]:
        x, y = step.args
        if step.index != self._first:
            gap = abs(x * 1.0 - y)
            self._close = [*self._close[1 - _RUN :], gap < _SHRUNK * self._gap]
            if step.index in self._ends:
                close = np.all(np.stack(self._close), 0)
                yield Suspect(step, words.SEARCH, sides(step), close & (4 * np.sum(close) >= close.size), gap)
            return
        self._gap = abs(x * 1.0 - y) if self._ends else None
        for k, (value, bound) in enumerate([(x, y), (y, x)] if self._has_tolerance else []):
            if step.tape.is_live(step.parent(k)):
                within = (value >= 0) & (value < bound) & (bound <= _LOOSEST)
                held = within & (np.all(within) | (value <= _SHRUNK * bound))
                yield Suspect(step, words.SHORTCUT, [(step.parent(k), 1)], held, np.where(held, bound, 0))
