"""A cell with its declared parameters: the thing that can be evaluated and differentiated again and again."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from diffmagic.capture.programs import Cell
from diffmagic.capture.state.assign import assigned
from diffmagic.capture.state.parameters import Parameters
from diffmagic.capture.state.snapshot import Snapshot
from diffmagic.capture.state.walk import Walk
from diffmagic.core import limits
from diffmagic.core.device import contract, module_of
from diffmagic.core.forms import Value
from diffmagic.core.nests import plain
from diffmagic.core.op import asarray, step_of
from diffmagic.diagnose.analysis import Analysis
from diffmagic.diagnose.graph import Graph
from diffmagic.diagnose.hessians import SECOND_ORDER, hessian_product
from diffmagic.diagnose.jacobian import jacobian, require_room
from diffmagic.model.findings import DiffmagicError, Finding
from diffmagic.model.paths import Path
from diffmagic.model.results import Gradients, Progress
from diffmagic.run.evaluate import Run, gradients_of, pull_all, require_scalar, traced_run
from diffmagic.run.flattening import Flattening
from diffmagic.run.recording import turn


class _Rows(Analysis):
    """Reports each pass for a row of a Hessian."""

    def __init__(self, graph: Graph, value: object, objective: "Objective") -> None:
        super().__init__(graph, value, set())
        self._objective, self._done = objective, 0

    def pull(self, seed: Value) -> dict[str, Any]:
        self._done += 1
        self._objective.report("Hessian row", self._done, np.size(self.value))
        return super().pull(seed)


class Objective:
    """Runs the cell once for each answer. Subclasses run it over batches or samples, or replay it.

    Only a `real` run leaves its mark on the notebook. Any other is taken back, but for its random draws.
    """

    estimated = False  # the gradient is an estimate, with a standard error
    inputs: tuple[str, ...] = ()  # names that are bound anew for each batch
    stream = 0  # the number of that batch
    checking = False  # the next real run is to be checked
    steady = False  # the caller vouches that only the parameters change between runs
    meter: Callable[[Progress], None] | None = None

    def __init__(self, cell: Cell, declared: Sequence[Path] | None, device: str | None = None) -> None:
        self.cell, self.declared, self.device = cell, declared, device
        self.skipped: dict[str, str] = {}  # leaves that a run has shown to be working storage

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        """A span in which no other thread sees the parameters at trial values."""
        return turn()

    def hold(self, steady: bool) -> None:
        self.steady = steady

    def report(self, label: str, done: int, total: int | None) -> None:
        if self.meter is not None:
            self.meter(Progress(label, done, total))

    def walk(self, walk: Walk) -> None:
        """Lead `walk` to all that an answer reads."""
        self.cell.walk(walk)

    def single(self) -> "Objective":
        """The objective of one batch."""
        return self

    def parameters(self, afresh: bool = False) -> Parameters:
        """Without the leaves that the latest run showed to be working storage, unless `afresh`."""
        namespace = self.cell.namespace
        if self.declared is not None:
            found = Parameters(namespace, self.declared)
        else:
            found = Parameters(
                namespace, [(name,) for name in self.cell.inputs() if name not in self.inputs], automatic=True
            )
        for leaf in [leaf for leaf in found.leaves if leaf.name in self.skipped and not afresh]:
            found.skip(leaf, self.skipped[leaf.name])
        if not found.leaves:
            raise DiffmagicError(
                "There are no parameters: the cell reads no float variable from an earlier cell. "
                "Define the parameters there, and name them with %params."
            )
        return found

    @contextlib.contextmanager
    def run(self, real: bool = False, parameters: Parameters | None = None, **hooks: Any) -> Iterator[Run]:
        """One traced run, which can be differentiated inside the block."""
        with turn():
            parameters, snapshot = parameters or self.parameters(), Snapshot()
            if not real:
                self.cell.walk(snapshot)
            try:
                with traced_run(self.cell, parameters, not real, self.device, **hooks) as run:
                    run.tape.policy.progress = None if self.inputs else self.report
                    yield run
                if not self.inputs:  # one batch doesn't speak for the others
                    self.skipped |= run.storage
            finally:
                snapshot.restore()

    def gradients(self, real: bool = False, as_jacobian: bool = False) -> Gradients:
        with self.differentiated(real, as_jacobian) as (_, gradients):
            return gradients

    @contextlib.contextmanager
    def differentiated(self, real: bool, as_jacobian: bool, **hooks: Any) -> Iterator[tuple[Run, Gradients]]:
        afresh = bool(self.skipped) and not self.steady  # other values may take another branch
        with self.run(real, self.parameters(afresh), **hooks) as run:
            yield run, gradients_of(run, as_jacobian, self.cell, real and self.checking)
        self.skipped = run.storage if afresh else self.skipped

    def gradients_at(self, parameters: Parameters, given: Mapping[str, Any], as_jacobian: bool = False) -> Gradients:
        """The gradients with some leaves at other values. The caller is `exclusive`."""
        with assigned(self.cell, parameters, given):
            return self.gradients(as_jacobian=as_jacobian)

    def at_once(self, given: Callable[[Parameters], Mapping[str, Any]], as_jacobian: bool) -> Gradients | None:
        """The same as `gradients_at`, if there is a way that needs no preparation, nor `exclusive`."""
        return None

    def value(self) -> Any:
        return self.one_value()

    def one_value(self) -> Any:
        """The result of a single run."""
        with self.run(parameters=Parameters(self.cell.namespace, [])) as run:
            return run.value()

    def untraced(self) -> Any:
        """The result of a plain run, which is not taken back."""
        return self.cell.run(traced=False)

    def second(self, direction: Value = None) -> tuple[np.ndarray, list[Finding]]:
        """The Hessian in the flat layout, or its product with a flat `direction`; and the findings."""
        found: dict[str, Any] = {}

        def first(run: Run) -> None:
            require_scalar(plain(run.result), "since a Hessian is that of a scalar")
            if run.tape.sealed or 3 * run.tape.bytes > limits.budget():  # there is no room to trace the sweep
                return
            with run.tape.held():
                analysis = run.analysis()
                gradients = pull_all(analysis, False)
                found["findings"] = analysis.conclude(gradients)
                found["layout"] = layout = Flattening(run.parameters.values())
                flat = layout.join(gradients, traced=True)
                if direction is not None:
                    flat = contract(flat, module_of(flat).asarray(layout.check(direction)), 1)
                found["value"] = flat
                found["step"] = step_of(asarray(found["value"]))

        with self.run(after=first) as run:
            if not found:
                return self._by_products(run, direction)
            analysis = _Rows(Graph(run.tape, 0, run.leaves, found["step"]), plain(found["value"]), self)
            rows = {name: np.conj(block) for name, block in jacobian(analysis).items()}
            findings = [x for x in analysis.conclude(rows) if x.kind in SECOND_ORDER]
            matrix = found["layout"].join(rows, np.shape(plain(found["value"])))
        return matrix, list(dict.fromkeys(found["findings"] + findings))

    def _by_products(self, run: Run, direction: Value) -> tuple[np.ndarray, list[Finding]]:
        analysis, layout = run.analysis(), Flattening(run.parameters.values())
        if direction is None:
            require_room(layout.size, layout.size)
        directions = np.eye(layout.size) if direction is None else [layout.check(direction)]
        gradients = pull_all(analysis, False)
        analysis.spectra.warn_of_second_order()
        findings, rows = analysis.conclude(gradients), []
        for each in directions:
            product, more = hessian_product(analysis.graph, layout.split(each))
            rows.append(np.where(np.isfinite(layout.join(gradients)), layout.join(product), np.nan))
            findings += more
        return np.array(rows) if direction is None else rows[0], list(dict.fromkeys(findings))
