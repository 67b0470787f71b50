"""One result's gradients and the findings about their values."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from diffmagic.capture.code.relevance import counts_turns, only_checks
from diffmagic.core import device
from diffmagic.core.backward import Backward
from diffmagic.core.nests import plain
from diffmagic.core.tape import Step, current_tape, using
from diffmagic.diagnose import accuracy, connection
from diffmagic.diagnose import report as words
from diffmagic.diagnose.careful import (
    Careful,
    Finite,
    Reach,
    Vanishing,
    finite,
    is_complex,
    weights,
)
from diffmagic.diagnose.fragile import fragile_decisions
from diffmagic.diagnose.graph import Graph
from diffmagic.diagnose.growth import runaway
from diffmagic.diagnose.jumps import Jumps, moving_counts
from diffmagic.diagnose.recompute import filled, within
from diffmagic.diagnose.report import Report
from diffmagic.diagnose.spectra import Spectra, nan_wording
from diffmagic.model.findings import Finding
from diffmagic.rules.sides import is_one_sided


def squared_norms(arrays: list[Any]) -> list[float]:
    """One pass over each array and one transfer tell both whether it is zero and whether it is finite."""
    return device.fetch([_squared_norm(plain(array)) for array in arrays])


def _squared_norm(x: Any) -> Any:
    if isinstance(x, float):
        return float(x) * float(x)
    if device.module_of(x) is not np:  # `vdot` would load cuBLAS, which the cell may not need
        return np.square(abs(x) if x.dtype.kind == "c" else x).sum()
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
        self.earlier: Sequence[Finding] = ()  # about what earlier cells computed from the parameters
        self.jumps: Jumps | None = None
        self._weighed: dict[str, Any] | None = None  # the gradients from the sweep that weighed the masks
        self.spectra = Spectra(
            graph, self.report, lambda other, seeds: Analysis(other, 0.0, set()).pull_from(seeds, False)
        )
        self._span = (graph.tape, graph.start, graph.end)
        self._finite_value = finite(value)

    def pull(self, seed: Any) -> dict[str, Any]:
        """The gradient of each leaf that has one, in autograd's convention."""
        result = self.graph.result
        if result is None or not (result.live or self.jumps):
            return {}
        sweep = None
        if np.size(self.value) == 1 and not self.estimated and current_tape() is None and self._weighed is None:
            self.jumps = self.jumps or Jumps(self.graph)  # the same sweep can weigh the masks
            sweep = self.jumps.sweep
        found = self.pull_from([(result, seed)] if result.live or sweep else [], sweep=sweep)
        self._weighed = found if sweep else self._weighed
        return found

    def pull_from(
        self, seeds: list[tuple[Step, Any]], mend: bool = True, sweep: Backward | None = None
    ) -> dict[str, Any]:
        if not seeds:
            return {}
        sweep, size = sweep or Backward(*self._span), self.graph.tape.size
        sweep.ties, sweep.marks = [], self.marks
        found = self.graph.by_name(sweep.run(seeds))
        self.graph.tape.workspace.traced_sweeps += [range(size, self.graph.tape.size)] * sweep.traced
        if sweep.ties:
            by_position = defaultdict(list)
            flags = device.fetch([plain(flag) for _, flag in sweep.ties])
            tied = [row for (row, _), flag in zip(sweep.ties, flags, strict=True) if flag]
            found = (mend and self.spectra.gradients(seeds, tied)) or found
            for row in tied:
                by_position[self.graph.tape.positions[row]].append(row)
            for rows in by_position.values():
                steps = list(map(self.graph.tape.step, rows))
                wording = words.ONE_SIDED if is_one_sided(steps[0].op) else words.TIE
                self.report.add(wording, self.graph.moving(steps), steps[0])
        if np.isfinite(sum(squared_norms(list(found.values())))) or finite(list(found.values())):
            return found
        return self._pull_carefully(seeds, found)

    def _pull_carefully(self, seeds: list[tuple[Step, Any]], naive: dict[str, Any]) -> dict[str, Any]:
        """Three kinds of sweep go over each piece: what can matter, the gradient, and what each NaN would spoil."""
        graph = self.graph
        with using(None):
            reach = Reach(*self._span)
            reach.seed((step, plain(g)) for step, g in seeds)
        sweep = Careful(*self._span, reach)
        sweep.marks = self.marks
        sweep.seed(seeds)
        probes: dict[Any, tuple[Backward, int, list[int]]] = {}  # each with a row to blame, and the rows that it seeds
        for first, last in filled(*self._span):
            with using(None):
                reach.over(first, last)
            sweep.over(first, last)
            with using(None):
                for step, parent, born, g in sweep.born:
                    if not step.op.cusp:
                        # Under a root, an infinite slope does no harm where the inner value is stationary.
                        key = step.place, step.op, step.op.root is not None and step.op.root(*step.args)
                        if key not in probes:
                            probes[key] = (Finite if key[2] else Reach)(*self._span), step.index, []
                        probes[key][0].seed([(parent, weights(born, is_complex(parent)))])
                        probes[key][2].append(parent.index)
                    elif sweep.traced or np.any((g != 0) & (step.out == 0)):
                        self.report.add(words.CUSP, graph.moving([parent]), step)
                sweep.born.clear()
                for probe, _, _ in probes.values():
                    probe.over(first, last)
        found = graph.by_name(sweep.leaves)
        for (_, _, mild), (probe, row, rows) in probes.items():
            spoilt = {name: g != 0 for name, g in graph.by_name(probe.leaves).items() if np.any(g)}
            for name, mask in spoilt.items():
                before = plain(naive[name])
                found[name] = np.where(mask, np.where(np.isfinite(before), np.nan, before), found[name])[()]
            if self._finite_value:
                self.report.add(nan_wording(graph.tape.step(row)), spoilt, graph.tape.step(row))
            if mild and not spoilt:
                self.report.add(words.CUSP, graph.moving(map(graph.tape.step, rows)), graph.tape.step(row))
        overflowed = [name for name, g in found.items() if not finite(g) and not self.report.covers(name, "nonfinite")]
        if self._finite_value:
            self.report.add(words.NAN_SLOPE._replace(label="its sum overflows"), overflowed)
        return found

    def conclude(self, gradients: dict[str, Any], present: Collection[str] = (), jumps: bool = True) -> list[Finding]:
        """The findings, given the final gradient of each leaf that has one. Those `present` have one by other means."""
        graph, report = self.graph, self.report
        with using(None), np.errstate(all="ignore"):
            accuracy.differences(graph, report)
            connection.lost_paths(graph, report, self.estimated)
            absent = [name for name in graph.leaves if name not in gradients and name not in present]
            connection.missing(graph, report, absent, self.whole, self.by_place, self.idle)
            if not self._finite_value:
                self._blame_value(list(gradients) or list(graph.leaves))
            fragile_decisions(graph, report, list(gradients), lambda x: only_checks(*x.position) or self.idle(x))
            moving_counts(graph, report, gradients, lambda step: counts_turns(*step.position))
            square, *norms = squared_norms([self.value, *gradients.values()])
            if self._finite_value and not self.estimated:
                runaway(graph, report, square**0.5, dict(zip(gradients, norms, strict=True)), self._any_seed)
                # A first derivative that is flat between its jumps has all of the second in those.
                names = [*gradients, *(absent if graph.tape.workspace.traced_sweeps else ())] if jumps else []
                self._report_jumps([name for name in names if not report.covers(name, "escaped", "sampled")])
                report.withdraw("discrete", [name for name in absent if report.covers(name, "jump")])
            zero = [name for name, norm in zip(gradients, norms, strict=True) if norm == 0 and name not in present]
            zero = [name for name in zero if np.size(plain(gradients[name])) and not np.any(plain(gradients[name]))]
            zero = [name for name in zero if not report.covers(name, "escaped", "sampled", "nonfinite", "jump")]
            earlier = connection.held_constant(self.earlier, report, graph.leaves, absent)
            if unexplained := set(zero).difference(
                *(x.params for x in earlier if x.kind == "upstream" and x.severity == "warning")
            ):
                self._blame_zero(unexplained)
        return earlier + report.findings()

    def _any_seed(self) -> Any:
        shape, dtype, module = self.graph.result.like  # type: ignore[union-attr]
        return (
            module.ones(shape, dtype) if math.prod(shape) == 1 else 2 + np.log2(weights(module.ones(shape, bool))) / 5
        ).astype(dtype)[()]

    def _report_jumps(self, names: list[str]) -> None:
        if not names or self.graph.result is None:
            return
        if self._weighed is None:
            self.jumps = self.jumps or Jumps(self.graph)
            if self.jumps.sweep is None:
                return
            self._weighed = self.graph.by_name(self.jumps.sweep.run([(self.graph.result, self._any_seed())]))
        self.jumps.report(self.report, self._weighed, names)  # type: ignore[union-attr]

    def _probe(self, mask: Any) -> list[tuple[Step, Any]]:
        result = self.graph.result
        return [] if result is None or not result.live else [(result, weights(mask))]

    def _blame_zero(self, names: set[str]) -> None:
        everything = device.module_of(self.value).ones(np.shape(self.value), bool)
        tape, sweep = self.graph.tape, Vanishing(*self._span, self.graph.leads_to(names))
        sweep.run(self._probe(everything))
        for row, parent in sweep.ends:
            blamed = names.intersection(self.graph.moving([tape.step(parent)]))
            self.report.add(words.ZERO, blamed, tape.step(row))
            names -= blamed
        self.report.add(words.CANCELLED, names)

    def _blame_value(self, names: list[str]) -> None:
        """Find the first step whose NaN or infinity goes on into the result."""
        tape, reach = self.graph.tape, Reach(*self._span)
        culprits: list[tuple[int, bool, bool]] = []  # a row, whether its arguments had one, and whether it has a NaN

        def visit(step: Step) -> None:
            if step in reach.outputs and not finite(step.out):
                several = isinstance(step.out, tuple | list)
                if several or np.any(~np.isfinite(step.out) & reach.outputs[step]):
                    inherited = not finite(step.args)
                    if inherited and step.op.elementwise and not several:  # one entry's NaN doesn't excuse another's
                        born = ~np.isfinite(step.out) & reach.outputs[step]
                        for arg in step.args:
                            born = born & np.isfinite(arg)
                        inherited = not np.any(born)
                    culprits.append((step.index, inherited, not several and bool(np.isnan(step.out).any())))

        reach.seed(self._probe(~np.isfinite(self.value)))
        for first, last in filled(*self._span):
            reach.over(first, last)
            within(tape, first, last, visit)
        culprits.sort()
        nans, born = [c for c in culprits if c[2]], [c for c in culprits if not c[1]]
        # An infinity may be harmless where a NaN never is, so blame one only if no NaN came from finite values.
        blamed = [c for c in nans[:1] if not c[1]] or born or nans or culprits
        step = tape.step(blamed[0][0]) if blamed else self.graph.result
        self.report.add(words.NAN_VALUE if blamed and not blamed[0][1] else words.NAN_DATA, names, step)
