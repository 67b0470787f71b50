"""What the estimators share: the cell's one real run, streams of random numbers, and putting the answer together."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diffmagic.capture.state.parameters import Parameters
from diffmagic.capture.state.snapshot import Snapshot
from diffmagic.core import device
from diffmagic.core.limits import LIMITS
from diffmagic.core.randomness import SHARED, Bookmark, reseed, substituted
from diffmagic.model.findings import DiffmagicError, Finding, listed, merged
from diffmagic.model.results import Details, Gradients, Progress
from diffmagic.run.evaluate import as_result
from diffmagic.run.flattening import Flattening
from diffmagic.run.recording import turn
from diffmagic.run.repeats import Start, silenced
from diffmagic.run.workers import Repeated, run_for_real

_CHUNKS = 64  # the samples are summed in these, so that the total doesn't depend on who ran which


@dataclass
class Estimate:
    """Flat results. The errors are None where the answer is exact."""

    title: str
    value: float
    gradient: np.ndarray
    reached: set[str]
    findings: list[Finding] = field(default_factory=list)
    value_error: float | None = None
    error: np.ndarray | None = None


class Estimator(Repeated):
    estimated = True
    samples = 1000
    seed: int | None = None
    _calls = 0
    _pinned: int | None = None  # a seed for all estimates

    def estimate(self, parameters: Parameters) -> Estimate:
        raise NotImplementedError

    def gradients(self, real: bool = False, as_jacobian: bool = False) -> Gradients:
        answer = self._jacobian if as_jacobian else self._gradients
        if not real:
            return answer()
        start = Start(self.cell)
        watched = super().gradients(real, as_jacobian) if self.cell.watching else None
        if watched is None:
            self.first_run()
        with start.revisited():
            found = answer()
        if watched is not None:
            found._details.lines, found._details.probes = watched._details.lines, watched._details.probes
            found._details.title += "; the lines show one run, without the estimator"
        return found

    def first_run(self) -> None:
        """The run that prints, and that leaves its variables. It also shows which leaves are only state."""
        with self.run(real=True):
            pass

    def value(self) -> Any:
        return self._gradients().value

    def losses(self, count: int) -> list[float]:
        """The losses of plain runs, each with its own random numbers."""
        entropy = self.entropy()
        return [x for part in self.workers.map(_losses, self, [(entropy, c) for c in self.chunks(count)]) for x in part]

    def second(self, direction: Any = None) -> Any:
        raise DiffmagicError("There are no second derivatives of an estimate.")

    def entropy(self) -> int:
        """A seed for one estimate. With `--seed` it is always the same, but for the steps of a fit."""
        if self._pinned is not None:
            return self._pinned
        self._calls += self.steady
        sequence = np.random.SeedSequence(self.seed, spawn_key=(self._calls, self.stream))
        return int(sequence.generate_state(1, np.uint64)[0])

    def chunks(self, count: int) -> list[range]:
        size = max(-(-count // _CHUNKS), min(count, 8))
        return [range(at, min(at + size, count)) for at in range(0, count, size)]

    @contextlib.contextmanager
    def streams(self) -> Iterator[Any]:
        """A silent span, and a function that gives the cell's generators the stream of one sample."""
        with turn(), silenced():
            snapshot = Snapshot()
            self.cell.walk(snapshot)
            if snapshot.iterators:
                raise DiffmagicError(
                    f"The cell reads a {type(snapshot.iterators[0]).__name__}, which can't be rewound for each run of "
                    "an estimate. Put its items in a list."
                )
            rewind = Bookmark(snapshot.generators)

            def stream(entropy: int, index: int) -> None:
                # Which libraries a process has imported mustn't change the seeds of the other generators.
                for i, generator in enumerate(sorted(snapshot.generators, key=lambda each: each in SHARED)):
                    reseed(generator, np.random.SeedSequence(entropy, spawn_key=(index, i)))
                seed_substitutes(np.random.SeedSequence(entropy, spawn_key=(index,)))

            try:
                with substituted(snapshot.unreadable) as seed_substitutes:
                    yield stream
            finally:
                rewind()

    def _jacobian(self) -> Gradients:
        """An estimate for each entry of the result."""
        with silenced():
            shape = np.shape(self.one_value())
        size, entries = math.prod(shape), Flattening(self.parameters().values()).size
        if not 0 < size * entries <= LIMITS.jacobian:
            raise DiffmagicError(
                f"The Jacobian would have {size:,} × {entries:,} entries, and an estimate needs between 1 and "
                f"{LIMITS.jacobian:,}. Sum the result, or declare fewer parameters."
            )
        if not shape:
            return self._gradients()
        rows, meter, self.meter = list[Gradients](), self.meter, None
        finish = self.cell.finish
        try:
            for index in np.ndindex(shape):
                if meter is not None:
                    meter(Progress("Jacobian row", len(rows) + 1, size))
                self.cell.finish = functools.partial(_entry, index, finish)
                rows.append(self._gradients())
        finally:
            self.cell.finish, self.meter = finish, meter

        def stacked(parts: list[Any]) -> Any:
            some = next((part for part in parts if part is not None), None)
            if some is None:
                return None
            whole = device.module_of(some).asarray([0 * some if part is None else part for part in parts])
            return whole.reshape(shape + np.shape(some))

        found = {name: stacked([row._entries[name] for row in rows]) for name in rows[0]}
        stderr = {name: stacked([row.stderr._entries[name] for row in rows]) for name in found}
        present = [name for name, block in found.items() if block is not None]
        findings = [finding for row in rows for finding in row.findings if finding.kind != "noisy"]
        findings = merged(findings, present, [name for name in present if found[name].any()])
        details = dataclasses.replace(rows[0]._details, title=f"Jacobian, {rows[0]._details.title}", value_stderr=None)
        return Gradients(found, stacked([row.value for row in rows]), findings, details, stderr)

    def _gradients(self) -> Gradients:
        parameters = self.parameters()
        found = self.estimate(parameters)
        layout = Flattening(parameters.values())
        entries = {k: g if k in found.reached else None for k, g in layout.split(found.gradient).items()}
        nonzero = [name for name, span in layout.spans.items() if found.gradient[span].any()]
        findings, stderr = merged(found.findings, found.reached, nonzero), None
        if found.error is not None:
            stderr = {k: e if k in found.reached else None for k, e in layout.split(found.error, real=True).items()}
            noisy = [name for name, span in layout.spans.items() if _is_noise(found.gradient[span], found.error[span])]
            if noisy and not self.steady:
                message = f"the estimate for {listed(noisy)} can't be told from zero"
                hint = f"four times the samples halve the error: try --samples {4 * self.samples}"
                findings.append(
                    Finding("noisy", "note", tuple(noisy), message, hint, "it is within two standard errors")
                )
        details = Details(parameters.values(), parameters.tree, parameters.skipped, found.title, units=self.cell.units)
        return Gradients(
            entries, found.value, findings, dataclasses.replace(details, value_stderr=found.value_error), stderr
        )


def _losses(objective: Estimator, item: tuple[int, range]) -> list[float]:
    losses = []
    with objective.streams() as stream:
        start = Start(objective.cell)
        for index in item[1]:
            stream(item[0], index)
            try:
                losses.append(device.number(as_result(run_for_real(objective))))
            finally:
                start.rewind(draws=False)
    return losses


def _entry(index: tuple[int, ...], finish: Any, result: Any) -> Any:
    return as_result(result if finish is None else finish(result))[index]


def _is_noise(mean: np.ndarray, error: np.ndarray) -> bool:
    """Whether the entries' squared scores are no more than two standard deviations above their mean under chance."""
    scores = (mean[error > 0] / error[error > 0]) ** 2
    return bool(
        scores.size and not mean[error == 0].any() and scores.sum() < scores.size + 2 * np.sqrt(2 * scores.size)
    )
