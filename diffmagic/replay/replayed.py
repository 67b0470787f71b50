"""An objective that replays a recording while that holds, and otherwise runs the cell."""

import importlib.util
import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diffmagic.capture.parameters import Parameters
from diffmagic.capture.programs import Cell
from diffmagic.capture.repeats import silenced
from diffmagic.core.leaves import argument
from diffmagic.core.op import step_of
from diffmagic.core.positions import spans
from diffmagic.core.randomness import get_state, set_state
from diffmagic.core.tape import Tape
from diffmagic.core.values import is_array, plain
from diffmagic.core.whole import NotReplayable
from diffmagic.diagnose.analysis import squared_norms
from diffmagic.evaluate import Run, finished
from diffmagic.findings import DiffmagicError, Finding, merged
from diffmagic.objective import Objective
from diffmagic.paths import Path
from diffmagic.replay.freshness import Surroundings
from diffmagic.replay.lowering import Stale
from diffmagic.replay.nodes import Recorded, Translation
from diffmagic.replay.program import Program
from diffmagic.results import Details, Gradients

_MOST_MISSES = 3  # recordings in a row that were never replayed
_RETRY_AFTER = 50  # runs
_MOST_RECORDINGS = 4  # for batches of different shapes
_WORTH = 1.0, 10  # to record unasked, eager runs must have taken this many seconds, and numbered this many


def available() -> bool:
    return importlib.util.find_spec("numba") is not None


def require_numba() -> None:
    if not available():
        raise DiffmagicError("Compiling needs Numba. Install it with: pip install numba")


@dataclass
class _Recording:
    program: Any
    inputs: list[str]  # the leaves that it takes
    names: list[str]  # and those whose gradients it gives, after the value
    known: Surroundings
    redraws: bool
    findings: Sequence[Finding] = ()
    skipped: dict[str, str] = field(default_factory=dict)


class Replayed(Objective):
    """With `unasked`, as in a fit, it records only once that seems to pay, and doesn't say when it can't."""

    def __init__(self, cell: Cell, declared: Sequence[Path] | None, device: str | None = None, unasked: bool = False):
        super().__init__(cell, declared, device)
        require_numba()
        self._unasked, self._spent, self._runs, self._misses = unasked, 0.0, 0, 0
        self._recordings: dict[Any, _Recording] = {}
        self._refusal: Finding | None = None
        self._waited = 0  # runs since the refusal

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recordings": {}}

    def gradients(self, real: bool = False, as_jacobian: bool = False) -> Gradients:
        if real:
            return super().gradients(real, as_jacobian)
        if as_jacobian:
            return self._noted(super().gradients(real, as_jacobian), _note("a Jacobian isn't replayed", ()))
        self._waited += 1
        if self._waited > _RETRY_AFTER and self._misses > _MOST_MISSES:  # the cell may have settled
            self._refusal, self._misses = None, _MOST_MISSES
        if self._refusal is not None:
            return self._noted(super().gradients(), self._refusal)
        if self._unasked and (self._spent < _WORTH[0] or self._runs < _WORTH[1]):
            began, found = time.perf_counter(), super().gradients()
            self._spent, self._runs = self._spent + time.perf_counter() - began, self._runs + 1
            return found
        with self.exclusive():
            return self._replay_or_record()

    def _noted(self, gradients: Gradients, note: Finding) -> Gradients:
        return gradients if self._unasked else gradients._with([note])

    def _batch(self) -> dict[str, Any]:
        """The names of `--over` that a recording can take as inputs."""
        values = {name: self.cell.namespace[name] for name in self.inputs}
        return {
            name: value
            for name, value in values.items()
            if type(value) in (np.ndarray, float, np.float64) and np.result_type(value).kind == "f"
        }

    def _replay_or_record(self) -> Gradients:
        parameters, batch, eager = self.parameters(), self._batch(), None
        key = (self.cell.finish, *((name, np.shape(v), np.result_type(v)) for name, v in batch.items()))
        recording, blame = self._recordings.get(key), None
        try:
            trusted = recording is not None and self.steady and len(batch) == len(self.inputs)
            now = recording.known if recording and trusted else Surroundings(self.cell, parameters, tuple(batch))
            if recording is not None and (trusted or recording.known.matches(now)):
                try:
                    return self._replay_or_diagnose(recording, parameters, batch, now.generators)
                except Stale as stale:
                    blame = stale.args[0]
            self._misses += recording is not None
            if self._misses > _MOST_MISSES:
                why = "it takes another way each time" if blame else "what it reads changes each time"
                raise NotReplayable(why, spans(*blame) if blame else ())
            states = list(map(get_state, now.generators))
            eager = super().gradients()
            self._record(key, eager, batch, now.generators, states)
            return eager
        except NotReplayable as reason:
            self._refusal, self._recordings, self._waited = _note(*reason.args), {}, 0
            return self._noted(super().gradients() if eager is None else eager, self._refusal)

    def _replay_or_diagnose(
        self, recording: _Recording, parameters: Parameters, batch: dict[str, Any], generators: list[Any]
    ) -> Gradients:
        states, found = list(map(get_state, generators)) if recording.redraws else [], None
        try:
            found = self._replay(recording, parameters, batch)
        finally:
            if found is None:
                _rewind(generators, states)
        self._misses = 0
        return super().gradients() if found is None else found  # the usual run explains a zero or a NaN

    def _replay(self, recording: _Recording, parameters: Parameters, batch: dict[str, Any]) -> Gradients | None:
        """None if the result needs a diagnosis."""
        values = parameters.values()
        try:
            value, *gradients = recording.program([*map(values.get, recording.inputs), *batch.values()])
        except (ArithmeticError, ValueError, np.linalg.LinAlgError):
            return None
        sizes = dict(zip(recording.names, squared_norms(gradients), strict=True))
        findings = merged(recording.findings, (), [name for name, size in sizes.items() if size])
        zero = {name for finding in findings if finding.kind == "zero" for name in finding.params}
        if not all(np.isfinite(size) and (size or name in zero) for name, size in sizes.items()):
            return None
        if not np.isfinite(value).all():
            return None
        found = {
            name: np.conj(g) if np.iscomplexobj(g) else g for name, g in zip(recording.names, gradients, strict=True)
        }
        values = {name: leaf for name, leaf in values.items() if name not in recording.skipped}
        entries = {name: finished(found.get(name), leaf) for name, leaf in values.items()}
        details = Details(values, parameters.tree, recording.skipped)
        return Gradients(entries, value.copy() if is_array(value) else value, findings, details)

    def _record(
        self, key: Any, eager: Gradients, batch: dict[str, Any], generators: list[Any], states: list[Any]
    ) -> None:
        """Record the run that gave `eager`, from the same random numbers, and check the program against it."""
        for finding in eager.findings:
            if finding.kind in ("escaped", "sampled", "nonfinite") or (finding.kind, finding.severity) == (
                "kink",
                "warning",
            ):
                raise NotReplayable(f"its gradient needs a diagnosis ({finding.kind})", finding._spans)
        after = list(map(get_state, generators))
        try:
            _rewind(generators, states)
            with silenced():
                recording = self._trace(batch, pickle.dumps(after) != pickle.dumps(states))
            recording.skipped = eager._details.skipped
            recording.findings = [finding for finding in eager.findings if finding.kind != "kink"]
            _rewind(generators, states)
            try:
                again = self._replay(recording, self.parameters(), batch)
            except Stale:
                again = None
        finally:
            _rewind(generators, after)
        if (
            again is None
            or not all(_close(again[name], eager[name]) for name in eager)
            or not _close(again.value, eager.value)
        ):
            raise NotReplayable(
                "its gradient needs the checks that remove a harmless NaN"
                if again is None
                else "its recording gave other numbers",
                (),
            )
        if len(self._recordings) >= _MOST_RECORDINGS:
            self._recordings.clear()
            self._misses += 1
        self._recordings[key] = recording

    def _trace(self, batch: dict[str, Any], redraw: bool) -> _Recording:
        if self.device == "gpu":
            raise NotReplayable("its arrays are on the GPU", ())
        steps, outputs, lengths = [], {}, []

        def before(tape: Tape) -> None:
            tape.compiling = True
            for name, value in batch.items():
                step, self.cell.namespace[name] = argument(name, value)
                step.live = False
                steps.append(step)

        def after(run: Run) -> None:
            if not all(run.tape.seeded) or (redraw and run.tape.seeded):
                raise NotReplayable("it seeds a shared generator, or makes one without a seed", ())
            seeds = [(run.step, np.ones(*run.step.like[:2])[()])] if run.step is not None and run.step.live else []
            lengths.append(len(run.tape.steps))
            found = Recorded(run.tape).run(seeds)
            results = {"": run.result} | {name: found[leaf] for name, leaf in run.leaves.items() if leaf in found}
            outputs.update({name: (step_of(value), plain(value)) for name, value in results.items()})

        with self.run(before=before, after=after) as run:
            nodes = Translation(run.tape, redraw, *lengths)
            ends = [nodes.constant(value) if step is None else nodes.of[step] for step, value in outputs.values()]
            program = Program(nodes.nodes, [nodes.of[step] for step in (*run.leaves.values(), *steps)], ends)
        known = Surroundings(self.cell, self.parameters(), tuple(batch))
        known.keep()
        return _Recording(program, list(run.leaves), list(outputs)[1:], known, redraw)


def _note(why: str, where: Any) -> Finding:
    hint = "the gradient is right, at the usual speed"
    return Finding("eager", "note", (), "the cell can't be replayed, so it ran as usual", hint, why, where)


def _rewind(generators: list[Any], states: list[Any]) -> None:
    for generator, state in zip(generators, states, strict=False):
        set_state(generator, state)


def _close(a: Any, b: Any) -> bool:
    if a is None or b is None:
        return a is b
    eps = np.finfo(np.result_type(a, 1.0)).eps
    return bool(np.all(abs(np.subtract(a, b, dtype=complex)) <= eps**0.4 * (np.max(np.abs(b), initial=0) + eps**0.5)))
