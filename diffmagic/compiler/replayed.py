"""An objective that replays a recording while that holds, and otherwise runs the cell."""

import contextlib
import importlib.util
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diffmagic.capture.programs import Cell
from diffmagic.capture.state.parameters import Parameters, number_kind
from diffmagic.compiler.freshness import Surroundings
from diffmagic.compiler.glance import Glance
from diffmagic.compiler.lowering import Stale
from diffmagic.compiler.outcomes import Outcome, agree, nudged, require_plain
from diffmagic.compiler.prospects import Prospects
from diffmagic.compiler.recordings import Answer, Recording, turns_of
from diffmagic.core import device, limits
from diffmagic.core.forms import like
from diffmagic.core.interrupts import interruptibly
from diffmagic.core.leaves import argument
from diffmagic.core.positions import spans
from diffmagic.core.randomness import Bookmark
from diffmagic.core.tape import Step, Tape, current_tape
from diffmagic.core.threads import state
from diffmagic.core.values import Array, is_array
from diffmagic.dispatch.whole import NotReplayable
from diffmagic.model.findings import DiffmagicError, Finding
from diffmagic.model.paths import Path
from diffmagic.model.results import Details, Gradients
from diffmagic.model.tree import Tree
from diffmagic.run.evaluate import Run
from diffmagic.run.objective import Objective
from diffmagic.run.recording import uncollected
from diffmagic.run.repeats import silenced

_MOST_MISSES = 3  # runs in a row for which no recording would have held
_RETRY_AFTER = 50  # runs
_MOST_RECORDINGS = 8  # for different answers, and for batches of different shapes
_TRIALS = 3  # replays in which an unasked recording must beat the eager runs


def available() -> bool:
    return importlib.util.find_spec("llvmlite") is not None


def require_llvm() -> None:
    if not available():
        raise DiffmagicError("Compiling needs llvmlite, which Numba brings too. Install it with: pip install llvmlite")


@dataclass
class _Kept:
    recording: Recording
    known: Surroundings
    outcome: Outcome
    glance: Glance | None = None
    times: list[float] = field(default_factory=list)

    def replay(
        self, parameters: Parameters, values: Any, batch: dict[str, Any], generators: list[Any], report: Any
    ) -> Gradients | None:
        """Without `values`, only the value at the parameters' own. None if the result needs a diagnosis.

        Only a replay that gives a result moves the random generators.
        """
        start, found = Bookmark(generators if self.recording.redraws else []), None
        try:
            with contextlib.suppress(ArithmeticError, ValueError, np.linalg.LinAlgError):
                if values is None:
                    values = parameters.values()
                    found = self.outcome.at(parameters, values, self.recording.value(values, start, report), {})
                else:
                    found = self.outcome.at(parameters, values, *self.recording(values, batch, start, report))
        finally:
            if found is None:
                start()
        return found


@dataclass
class _Attempt:
    """An eager run that is to be compiled."""

    answer: Answer
    batch: dict[str, Any]
    now: Surroundings
    start: Bookmark
    promising: bool = True
    recording: Recording | None = None


class Replayed(Objective):
    """With `unasked`, as in a fit, it records only once that seems to pay, and doesn't say when it can't."""

    def __init__(self, cell: Cell, declared: Sequence[Path] | None, device: str | None = None, unasked: bool = False):
        super().__init__(cell, declared, device)
        require_llvm()
        self._unasked, self._misses = unasked, 0
        self._prospects = {answer: Prospects(not unasked) for answer in ("value", "gradients", "jacobian")}
        self._kept: dict[Any, _Kept] = {}
        self._refusals: dict[Answer, Finding] = {}
        self._waited = 0  # runs since the latest refusal
        self._blame: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}, "_blame": None}

    def has_recordings(self) -> bool:
        return bool(self._kept)

    def gradients(self, real: bool = False, as_jacobian: bool = False) -> Gradients:
        answer: Answer = "jacobian" if as_jacobian else "gradients"
        return self._eager(answer, real=True) if real else self._answer(answer)

    def value(self) -> Any:
        """In a fit, a recording of the derivatives serves for the value too, rather than wait for another."""
        for answer in ("jacobian", "gradients") if self._unasked and self.steady and not self.inputs else ():
            if (kept := self._kept.get((answer, self.cell.finish))) is not None:
                with self.exclusive(), contextlib.suppress(Stale):
                    found = kept.replay(self.parameters(), None, {}, kept.known.generators, self.report)
                    if found is not None:
                        return found.value
        return self._answer("value").value

    def gradients_at(self, parameters: Parameters, given: Mapping[str, Any], as_jacobian: bool = False) -> Gradients:
        """A replay takes the values as they are, which saves copying them into the parameters and back."""
        found = self.replayed_at(parameters, given, as_jacobian)
        return super().gradients_at(parameters, given, as_jacobian) if found is None else found

    def replayed_at(self, parameters: Parameters, given: Mapping[str, Any], as_jacobian: bool) -> Gradients | None:
        """None unless a recording holds."""
        values, key = parameters.values(), ("jacobian" if as_jacobian else "gradients", self.cell.finish)
        kept, usual = self._kept.get(key), not self.inputs and not self.skipped
        if kept is not None and usual and all(_alike(values[name], new) for name, new in given.items()):
            with contextlib.suppress(Stale, NotReplayable):
                now = kept.known if self.steady else Surroundings(self.cell, parameters, ())
                if now is kept.known or kept.known.matches(now):
                    found = self._replay(key, parameters, {**values, **given}, {}, now.generators)
                    if now is not kept.known and not kept.recording.has_calls:
                        kept.glance = Glance(now, parameters, self.cell.namespace)
                    return found
        return None

    def at_once(self, given: Callable[[Parameters], Mapping[str, Any]], as_jacobian: bool) -> Gradients | None:
        key = "jacobian" if as_jacobian else "gradients", self.cell.finish
        if key not in self._kept or self.skipped or current_tape() is not None:
            return None
        return state.run_lock.attempt(self._at_a_glance, key, given)

    def _at_a_glance(self, key: Any, given: Callable[[Parameters], Mapping[str, Any]]) -> Gradients | None:
        kept = self._kept.get(key)
        glance, found = kept and kept.glance, None
        if kept and glance and glance.complete and glance.holds(kept.known):
            values = {**glance.values, **given(glance.parameters)}
            if all(map(_alike, glance.values.values(), values.values())):
                with contextlib.suppress(Stale):
                    found = self._replay(key, glance.parameters, values, {}, [])
        return found

    def _eager(self, answer: Answer, attempt: _Attempt | None = None, real: bool = False) -> Gradients:
        began, prospects = time.perf_counter(), self._prospects[answer]
        own = attempt is not None and answer != "value" and not attempt.batch  # its tape has all that a replay needs

        def before(tape: Tape) -> None:
            tape.policy.compiling = own

        if answer == "value":
            with self.run(parameters=Parameters(self.cell.namespace, [])) as run:
                prospects.note(run.tape, time.perf_counter() - began)
                return Gradients({}, run.value(), [], Details({}, Tree(None), {}))
        with self.differentiated(real, answer == "jacobian", before=before) as (run, found):
            promising = answer not in self._refusals and prospects.note(run.tape, time.perf_counter() - began)
            if prospects.wavered is not None:
                self._blame = run.tape.locator.decode(prospects.wavered)
            if attempt is not None:
                attempt.promising = promising
                with self._giving_up(answer, attempt):
                    attempt.promising = promising and require_plain(found)
                    if attempt.promising and run.tape.policy.compiling:
                        self._compile(attempt, run, {})
        return found

    def _answer(self, answer: Answer) -> Gradients:
        self._waited += 1
        if self._waited > _RETRY_AFTER and self._misses > _MOST_MISSES:  # the cell may have settled
            self._refusals, self._misses = {}, _MOST_MISSES
        found = None
        with self.exclusive():
            if answer not in self._refusals:
                with self._giving_up(answer):
                    found = self._replay_or_record(answer)
            found = self._eager(answer) if found is None else found
        return found if self._unasked or answer not in self._refusals else found._with([self._refusals[answer]])

    @contextlib.contextmanager
    def _giving_up(self, answer: Answer, attempt: _Attempt | None = None) -> Iterator[None]:
        try:
            yield
        except NotReplayable as reason:
            self._refusals[answer], self._waited = _note(*reason.args), 0
            self._kept = {key: kept for key, kept in self._kept.items() if key[0] != answer}
            if attempt is not None:
                attempt.promising = False

    def _replay_or_record(self, answer: Answer) -> Gradients | None:
        """None asks for the usual run, which also explains a zero or a NaN."""
        values = {name: self.cell.namespace[name] for name in self.inputs}
        batch = {name: value for name, value in values.items() if number_kind(value) == "f"}
        key = (
            answer,
            self.cell.finish,
            *((name, type(v), like(v), getattr(v, "strides", ())) for name, v in batch.items()),
        )
        kept, prospects = self._kept.get(key), self._prospects[answer]
        if kept is None and not prospects.is_due():
            return None
        parameters, trusted = self.parameters(), kept is not None and self.steady and len(batch) == len(self.inputs)
        now = kept.known if kept and trusted else Surroundings(self.cell, parameters, tuple(batch))
        if kept is not None:
            try:
                self._blame = None
                if trusted or kept.known.matches(now):
                    return self._replay(key, parameters, parameters.values(), batch, now.generators)
            except Stale as stale:
                self._blame = stale.args[0]
            if kept.recording.bytes > limits.budget() // 8:  # the eager run needs the room
                del self._kept[key]
        self._misses += kept is not None or prospects.wavered is not None
        if self._misses > _MOST_MISSES:
            why = "it takes another way each time" if self._blame else "what it reads changes each time"
            raise NotReplayable(why, spans(*self._blame) if self._blame else ())
        if not prospects.is_due():
            return None
        attempt, kept = _Attempt(answer, batch, now, Bookmark(now.generators)), None
        eager = self._eager(answer, attempt)
        with self._giving_up(answer):
            if attempt.promising and require_plain(eager):
                self._record(key, attempt, eager)
        return eager

    def _replay(
        self, key: Any, parameters: Parameters, values: dict[str, Any], batch: dict[str, Any], generators: list[Any]
    ) -> Gradients | None:
        kept, began = self._kept[key], time.perf_counter()
        found = kept.replay(parameters, values, batch, generators, _unreported if self.inputs else self.report)
        self._misses = 0
        if self._unasked and len(kept.times) < _TRIALS:
            kept.times.append(time.perf_counter() - began)
            if len(kept.times) == _TRIALS and min(kept.times) > self._prospects[key[0]].quickest:
                with self._giving_up(key[0]):
                    raise NotReplayable("its replay is no quicker", ())
        return found

    def _compile(self, attempt: _Attempt, run: Run, batch: dict[str, Step]) -> None:
        """Before the run's writes are taken back."""
        redraw, watched = Bookmark(attempt.start.generators).differs(attempt.start), attempt.now.owners()
        watched -= {id(device.owner(array)) for array, _ in run.tape.workspace.backups or ()}
        with uncollected(), _failing():
            turns = interruptibly(turns_of, run, attempt.answer, redraw)
            affordable = self._prospects[attempt.answer].affords(run.tape, turns.length)
            attempt.promising = affordable and not turns.rows.moves_whole_numbers()
            if attempt.promising:
                attempt.recording = interruptibly(Recording, run, turns, attempt.answer, batch, watched)

    def _run_again(self, attempt: _Attempt) -> None:
        """For a cell whose usual steps can't be replayed: once more, in silence, from the same random numbers."""
        batch: dict[str, Step] = {}

        def before(tape: Tape) -> None:
            tape.policy.compiling = tape.policy.replay_only = True
            for name, value in attempt.batch.items():
                batch[name], traced = argument(name, value)
                batch[name].live, self.cell.namespace[name] = False, traced
                if type(traced) is Array:
                    traced._memory.guards = None  # it is no parameter, so the cell may write to it

        attempt.start()
        with silenced(), _failing(), self.run(before=before) as run:
            if not run.tape.policy.compiling:
                raise NotReplayable("its constants and decisions would take more than tape_budget", ())
            self._compile(attempt, run, batch)

    def _record(self, key: Any, attempt: _Attempt, eager: Gradients) -> None:
        """Keep a recording of the run that gave `eager`, if it gives the same."""
        start, onwards = attempt.start, Bookmark(attempt.start.generators)
        try:
            if attempt.recording is None:
                self._run_again(attempt)
            if attempt.recording is None:
                return
            parameters = self.parameters()
            known = Surroundings(self.cell, parameters, tuple(attempt.batch))
            known.keep()
            if len(self._kept) >= _MOST_RECORDINGS:
                self._kept.clear()
                self._misses += 1
            kept, eps = _Kept(attempt.recording, known, Outcome(eager)), attempt.recording.eps

            def trial(values: dict[str, Any]) -> Gradients | None:
                start()
                with contextlib.suppress(Stale), _failing():
                    return kept.replay(parameters, values, attempt.batch, start.generators, self.report)
                return None

            again = trial(parameters.values())
            if again is None:
                raise NotReplayable("its gradient needs the checks that remove a harmless NaN", ())
            if Bookmark(start.generators).differs(onwards):
                raise NotReplayable("a library function draws random numbers for it", ())
            if not (agree(again, eager, eps) or agree(again, eager, eps, trial(nudged(parameters.values(), eps)))):
                raise NotReplayable("its recording gave other numbers", ())
            self._kept[key] = kept
        finally:
            onwards()


@contextlib.contextmanager
def _failing() -> Iterator[None]:
    """The eager run has shown that the cell itself is sound."""
    try:
        yield
    except Stale:
        raise
    except Exception as error:
        raise NotReplayable(f"recording it failed ({type(error).__name__}: {error})", ()) from error


def _unreported(*_: object) -> None:
    pass


def _alike(old: Any, new: Any) -> bool:
    return type(old) is type(new) and (not is_array(old) or (old.shape, old.dtype) == (new.shape, new.dtype))


def _note(why: str, where: Any) -> Finding:
    hint = "the gradient is right, at the usual speed"
    return Finding("eager", "note", (), "the cell can't be replayed, so it ran as usual", hint, why, where)
