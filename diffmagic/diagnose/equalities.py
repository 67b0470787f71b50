"""Tests of equality that held for a value that moves, so that the program took a special case."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.backward import Backward
from diffmagic.core.forms import Kind
from diffmagic.core.tape import Step
from diffmagic.diagnose import report as words
from diffmagic.diagnose.careful import OneSided, Shaken, weights
from diffmagic.diagnose.graph import TINY, Graph
from diffmagic.diagnose.recompute import filled
from diffmagic.diagnose.report import Report

_EQUALITIES = (np.equal, np.not_equal, bool)


def special_cases(graph: Graph, report: Report, names: Collection[str]) -> None:
    tests = [s for s in graph.events if s.op.kind is Kind.FLAT and any(p and p.live for p in s.parents)]
    tests = [step for step in tests if step.op.forward in _EQUALITIES or _tests_for_zero(step) or _is_tiny_zero(step)]
    by_place = defaultdict(list)
    for _, _, masks in _with_masks(graph, tests, False) if tests else ():
        for (step, _), held in zip(masks, device.fetch([np.any(mask) for _, mask in masks]), strict=True):
            if held and step in graph.steering:
                by_place[step.place].append(step)
    for group in by_place.values():
        group.sort(key=lambda step: step.index)
        slopes, sizes = _slope_of_gap(graph, group, OneSided)
        moved = [name for name in names if np.sum(abs(slopes.get(name, 0.0))) > 1e-6 * sizes.get(name, 0.0)]
        if moved:  # a slope that is only what is left of a cancellation, as when Newton's method has converged
            shaken = _slope_of_gap(graph, group, Shaken)[0]
            moved = [n for n in moved if np.sum(abs(slopes[n])) > 0.1 * np.sum(abs(shaken[n] - slopes[n]))]
        report.add(words.TIE if group[0].op.name == "sign" else words.SPECIAL_CASE, moved, group[0])


def _tests_for_zero(step: Step) -> bool:
    """Whether a step's result would change if an entry that is zero moved."""
    if len(step.args) != 1 or step.parents[0] is None:
        return False
    if step.op.name in ("any", "all"):
        return type(step.out) is np.bool_ and not step.out
    return (
        step.op.name in ("nonzero", "flatnonzero", "argwhere", "where", "sign")
        or (step.options or {}).get("dtype") == np.bool_
    )


def _is_tiny_zero(step: Step) -> bool:
    """Whether a step is `x < 1e-12` or the like for a number that is exactly zero, which stands for `x == 0`."""
    if not step.op.name.startswith(("less", "greater")) or step.like[0] or step.parents[1] is not None:
        return False
    left = step.parents[0].out if step.args[0] is None and step.parents[0] is not None else step.args[0]
    return all(isinstance(arg, int | float) for arg in (left, step.args[1])) and left == 0 and 0 < step.args[1] <= TINY


def _equal_entries(step: Step) -> Any:
    if _is_tiny_zero(step):
        return np.True_
    if step.op.forward in _EQUALITIES:
        return step.out if step.op.forward is np.equal else np.logical_not(step.out)
    parent: Any = step.parents[0]
    return np.equal(parent.out if step.args[0] is None else step.args[0], 0)


def _with_masks(graph: Graph, tests: list[Step], all_pieces: bool) -> Iterator[tuple[int, int, list[tuple[Step, Any]]]]:
    """Backward over the tape's pieces: the rows of each, and its tests with the entries for which they held."""
    tape, rows = graph.tape, np.array([step.index for step in tests])
    start, end = graph.start if all_pieces else int(rows[0]), int(rows[-1]) + 1
    if all(step.out is not None and (step.op.forward in _EQUALITIES or step.args[0] is not None) for step in tests):
        pieces: Any = tape.pieces(start, graph.end, True) if all_pieces else [(start, end)]
        valued = tests
    else:
        pieces, valued = filled(tape, start, graph.end), []
    for first, last in pieces:
        chosen = range(*np.searchsorted(rows, [first, last]))
        yield first, last, [(tests[i], _equal_entries(valued[i] if valued else tape.step(rows[i]))) for i in chosen]


def _slope_of_gap(graph: Graph, tests: list[Step], kind: type[Backward]) -> tuple[dict[str, Any], dict[str, Any]]:
    """For each leaf, the slope of the difference between the sides of some tests, and the sides' own size."""
    sweeps: dict[int, Backward] = {}
    for first, last, masks in _with_masks(graph, tests, True):
        for step, mask in masks:
            for side, parent in enumerate(step.parents[:2]):
                if parent is not None and parent.live:
                    if side not in sweeps:
                        sweeps[side] = kind(graph.tape, graph.start, graph.end)
                    sweeps[side].seed([(parent, weights(mask))])
        for sweep in sweeps.values():
            sweep.over(first, last)
    slopes: dict[str, Any] = {}
    sizes: dict[str, Any] = {}
    for side, sweep in sweeps.items():
        for name, g in graph.by_name(sweep.leaves).items():
            slopes[name], sizes[name] = slopes.get(name, 0.0) + (-1) ** side * g, sizes.get(name, 0.0) + np.sum(abs(g))
    return slopes, sizes
