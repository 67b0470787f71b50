"""One result's gradients and the findings about their values."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.backward import Backward
from diffmagic.core.forms import Kind
from diffmagic.core.nests import plain
from diffmagic.core.tape import Step, using
from diffmagic.diagnose import connection
from diffmagic.diagnose import report as words
from diffmagic.diagnose.careful import (
    Careful,
    Finite,
    OneSided,
    Reach,
    Shaken,
    Vanishing,
    finite,
    is_complex,
    untraced,
    weights,
)
from diffmagic.diagnose.graph import TINY, Graph
from diffmagic.diagnose.recompute import revisit
from diffmagic.diagnose.report import Report
from diffmagic.model.findings import Finding

_EQUALITIES = (np.equal, np.not_equal, bool)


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
    return all(isinstance(arg, int | float) for arg in step.args) and step.args[0] == 0 and 0 < step.args[1] <= TINY


def _equal_entries(step: Step) -> Any:
    if _is_tiny_zero(step):
        return np.True_
    if step.op.forward in _EQUALITIES:
        return step.out if step.op.forward is np.equal else np.logical_not(step.out)
    parent: Any = step.parents[0]
    return np.equal(parent.out if step.args[0] is None else step.args[0], 0)


def squared_norms(arrays: list[Any]) -> list[float]:
    """One pass over each array and one transfer tell both whether it is zero and whether it is finite."""
    return device.fetch([_squared_norm(plain(array)) for array in arrays])


def _squared_norm(x: Any) -> Any:
    if isinstance(x, float):
        return float(x) * float(x)
    x = x.ravel("K") if type(x) is np.ndarray else x
    if type(x) is np.ndarray and x.dtype.kind == "f" and 8192 < x.size < 2**21:  # waking BLAS's threads takes longer
        return np.einsum("i,i", x, x)
    return np.vdot(x, x).real


class Analysis:
    """Takes gradients of `graph.result` for any seeds, and gathers what there is to say about them."""

    def __init__(self, graph: Graph, value: Any, whole: set[str]) -> None:
        self.graph, self.value, self.whole = graph, value, whole
        self.report = Report(graph.leaves)
        self.marks: Callable[[Step, Any], None] | None = None
        self.estimated = False  # an estimator answers for the draws
        self.idle: Callable[[Step], bool] = lambda step: False  # the result can't depend on the step's statement
        self.by_place: set[str] = set()  # the numbers that are followed only where a caller's container holds them
        self._span = (graph.tape, graph.start, graph.end)
        self._restored = False
        self._finite_value = finite(value)

    def pull(self, seed: Any) -> dict[str, Any]:
        """The gradient of each leaf that has one, in autograd's convention."""
        result = self.graph.result
        return self.pull_from([] if result is None or not result.live else [(result, seed)])

    def pull_from(self, seeds: list[tuple[Step, Any]]) -> dict[str, Any]:
        if not seeds:
            return {}
        sweep = Backward(*self._span)
        sweep.ties, sweep.marks = [], self.marks
        found = self._by_name(sweep.run(seeds))
        if sweep.ties:
            by_position = defaultdict(list)
            for (row, _), tied in zip(sweep.ties, device.fetch([plain(flag) for _, flag in sweep.ties]), strict=True):
                if tied:
                    by_position[self.graph.tape.positions[row]].append(row)
            for rows in by_position.values():
                steps = list(map(self.graph.tape.step, rows))
                self.report.add(words.TIE, self.graph.moving(steps), steps[0])
        if np.isfinite(sum(squared_norms(list(found.values())))) or finite(list(found.values())):
            return found
        return self._pull_carefully(seeds, found)

    def _by_name(self, gradients: dict[Step, Any]) -> dict[str, Any]:
        return {name: gradients[leaf] for name, leaf in self.graph.leaves.items() if leaf in gradients}

    def _restore(self) -> None:
        if not self._restored:
            revisit(self.graph.tape)
            self._restored = True

    def _pull_carefully(self, seeds: list[tuple[Step, Any]], naive: dict[str, Any]) -> dict[str, Any]:
        self._restore()
        sweep = Careful(*self._span, untraced(Reach, *self._span, [(step, plain(g)) for step, g in seeds]))
        sweep.marks = self.marks
        found = self._by_name(sweep.run(seeds))
        by_place = defaultdict(list)
        for step, parent, born, g in sweep.born:
            if not step.op.cusp:
                by_place[step.place, step.op].append((step, parent, born))
            elif sweep.traced or np.any((g != 0) & (step.out == 0)):
                self.report.add(words.CUSP, self.graph.moving([parent]), step)
        for births in by_place.values():
            step = births[0][0]
            probes = [(parent, weights(born, is_complex(parent))) for _, parent, born in births]
            # Under a root, an infinite slope does no harm where the inner value is stationary.
            mild = step.op.root is not None and all(step.op.root(*each.args) for each, _, _ in births)
            spoilt = self._by_name(untraced(Finite if mild else Reach, *self._span, probes).leaves)
            spoilt = {name: g != 0 for name, g in spoilt.items() if np.any(g)}
            for name, mask in spoilt.items():
                before = plain(naive[name])
                found[name] = np.where(mask, np.where(np.isfinite(before), np.nan, before), found[name])[()]
            if self._finite_value:
                self.report.add(words.NAN_SLOPE, spoilt, step)
            if mild and not spoilt:
                self.report.add(words.CUSP, self.graph.moving(parent for _, parent, _ in births), step)
        overflowed = [name for name, g in found.items() if not finite(g) and not self.report.covers(name, "nonfinite")]
        if self._finite_value:
            self.report.add(words.NAN_SLOPE._replace(label="its sum overflows"), overflowed)
        return found

    def conclude(self, gradients: dict[str, Any], present: Collection[str] = ()) -> list[Finding]:
        """The findings, given the final gradient of each leaf that has one. Those `present` have one by other means."""
        graph, report = self.graph, self.report
        with using(None), np.errstate(all="ignore"):
            connection.lost_paths(graph, report, self.estimated)
            absent = [name for name in graph.leaves if name not in gradients and name not in present]
            connection.missing(graph, report, absent, self.whole, self.by_place, self.idle)
            if not self._finite_value:
                self._blame_value(list(gradients) or list(graph.leaves))
            self._special_cases(set(gradients))
            connection.searches(graph, report, set(gradients))
            norms = squared_norms(list(gradients.values()))
            zero = [name for name, norm in zip(gradients, norms, strict=True) if norm == 0 and name not in present]
            zero = [name for name in zero if np.size(plain(gradients[name])) and not np.any(plain(gradients[name]))]
            zero = [name for name in zero if not report.covers(name, "escaped", "sampled", "nonfinite")]
            if zero:
                self._blame_zero(set(zero))
        return report.findings()

    def _probe(self, mask: Any) -> list[tuple[Step, Any]]:
        result = self.graph.result
        return [] if result is None or not result.live else [(result, weights(mask))]

    def _blame_zero(self, names: set[str]) -> None:
        everything = device.module_of(self.value).ones(np.shape(self.value), bool)
        for step, parent in untraced(Vanishing, *self._span, self._probe(everything), self.graph.leads_to(names)).ends:
            blamed = names.intersection(self.graph.moving([parent]))
            self.report.add(words.ZERO, blamed, step)
            names -= blamed
        self.report.add(words.CANCELLED, names)

    def _blame_value(self, names: list[str]) -> None:
        """Find the first step whose NaN or infinity goes on into the result."""
        self._restore()
        reached = untraced(Reach, *self._span, self._probe(~np.isfinite(self.value))).outputs
        culprits: list[tuple[Step, bool]] = []

        def visit(step: Step) -> None:
            if step in reached and not finite(step.out):
                several = isinstance(step.out, tuple | list)
                if several or np.any(~np.isfinite(step.out) & reached[step]):
                    culprits.append((step, not finite(step.args)))

        revisit(self.graph.tape, visit)
        nans = [c for c in culprits if not isinstance(c[0].out, tuple | list) and np.isnan(c[0].out).any()]
        born = [c for c in culprits if not c[1]]
        # An infinity may be harmless where a NaN never is, so blame one only if no NaN came from finite values.
        step, inherited = next(
            iter([c for c in nans[:1] if not c[1]] or born[:1] or nans or culprits), (self.graph.result, True)
        )
        self.report.add(words.NAN_DATA if inherited else words.NAN_VALUE, names, step)

    def _special_cases(self, names: set[str]) -> None:
        """Report each `==` that held for a value that moves with a parameter."""
        tests = [s for s in self.graph.events if s.op.kind is Kind.FLAT and any(p and p.live for p in s.parents)]
        tests = [
            step for step in tests if step.op.forward in _EQUALITIES or _tests_for_zero(step) or _is_tiny_zero(step)
        ]
        if any(step.op.forward not in _EQUALITIES and step.args[0] is None for step in tests):
            self._restore()
        masks = list(map(_equal_entries, tests))
        by_place = defaultdict(list)
        for step, mask, held in zip(tests, masks, device.fetch([np.any(mask) for mask in masks]), strict=True):
            if held and step in self.graph.steering:
                by_place[step.place].append((step, weights(mask)))
        for group in by_place.values():
            slopes, sizes = self._slope_of_gap(group, OneSided)
            moved = [name for name in names if np.sum(abs(slopes.get(name, 0.0))) > 1e-6 * sizes.get(name, 0.0)]
            if moved:  # a slope that is only what is left of a cancellation, as when Newton's method has converged
                shaken = self._slope_of_gap(group, Shaken)[0]
                moved = [n for n in moved if np.sum(abs(slopes[n])) > 0.1 * np.sum(abs(shaken[n] - slopes[n]))]
            step = group[0][0]
            self.report.add(words.TIE if step.op.name == "sign" else words.SPECIAL_CASE, moved, step)

    def _slope_of_gap(self, tests: list[tuple[Step, Any]], sweep: type[Backward]) -> tuple[dict[str, Any], ...]:
        """For each leaf, the slope of the difference between the sides of some tests, and the sides' own size."""
        slopes: dict[str, Any] = {}
        sizes: dict[str, Any] = {}
        for side, sign in enumerate((1, -1)):
            pairs = [(step.parents[side], seed) for step, seed in tests if side < len(step.parents)]
            seeds = [(parent, seed) for parent, seed in pairs if parent is not None and parent.live]
            for name, g in (self._by_name(untraced(sweep, *self._span, seeds).leaves) if seeds else {}).items():
                slopes[name], sizes[name] = slopes.get(name, 0.0) + sign * g, sizes.get(name, 0.0) + np.sum(abs(g))
        return slopes, sizes
