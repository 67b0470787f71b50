"""An objective that replays a recording while that holds, and otherwise runs the cell."""

import contextlib
import importlib.util
import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffmagic.capture.programs import Cell
from diffmagic.capture.state.parameters import Parameters, number_kind
from diffmagic.compiler.freshness import Surroundings
from diffmagic.compiler.lowering import Stale
from diffmagic.compiler.recordings import Answer, Recording
from diffmagic.core import device
from diffmagic.core.forms import like
from diffmagic.core.positions import spans
from diffmagic.core.randomness import Bookmark
from diffmagic.core.values import copied, is_array
from diffmagic.diagnose.analysis import squared_norms
from diffmagic.diagnose.careful import finite
from diffmagic.dispatch.whole import NotReplayable
from diffmagic.model.findings import DiffmagicError, Finding, merged
from diffmagic.model.paths import Path
from diffmagic.model.results import Details, Gradients
from diffmagic.model.tree import Tree
from diffmagic.run.evaluate import finished
from diffmagic.run.objective import Objective
from diffmagic.run.recording import uncollected
from diffmagic.run.repeats import silenced

_MOST_MISSES = 3  # recordings in a row that were never replayed
_RETRY_AFTER = 50  # runs
_MOST_RECORDINGS = 8  # for different answers, and for batches of different shapes
# To record unasked, eager runs must have taken about as long as recording will.
_WORTH_SECONDS, _WORTH_RUNS = 1.0, {"value": 50, "gradients": 10, "jacobian": 4}


def available() -> bool:
    return importlib.util.find_spec("numba") is not None


def require_numba() -> None:
    if not available():
        raise DiffmagicError("Compiling needs Numba. Install it with: pip install numba")


@dataclass
class _Kept:
    recording: Recording
    known: Surroundings
    findings: Sequence[Finding]
    details: Details
    kind: type  # of the value


class Replayed(Objective):
    """With `unasked`, as in a fit, it records only once that seems to pay, and doesn't say when it can't."""

    def __init__(self, cell: Cell, declared: Sequence[Path] | None, device: str | None = None, unasked: bool = False):
        super().__init__(cell, declared, device)
        require_numba()
        self._unasked, self._misses = unasked, 0
        self._times: dict[Answer, list[float]] = defaultdict(list)  # of the eager runs before recording
        self._kept: dict[Any, _Kept] = {}
        self._refusals: dict[Answer, Finding] = {}
        self._waited = 0  # runs since the latest refusal

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}

    def gradients(self, real: bool = False, as_jacobian: bool = False) -> Gradients:
        if real:
            return super().gradients(real, as_jacobian)
        return self._answer("jacobian" if as_jacobian else "gradients")

    def value(self) -> Any:
        return self._answer("value").value

    def gradients_at(self, parameters: Parameters, given: Mapping[str, Any], as_jacobian: bool = False) -> Gradients:
        """A replay takes the values as they are, which saves copying them into the parameters and back."""
        values = parameters.values()
        key, _ = self._key("jacobian" if as_jacobian else "gradients")
        usual = not self.inputs and not self.skipped
        if key in self._kept and usual and all(_alike(values[name], new) for name, new in given.items()):
            with contextlib.suppress(Stale, NotReplayable):
                now = Surroundings(self.cell, parameters, ())
                if self._kept[key].known.matches(now):
                    found = self._replay(self._kept[key], parameters, {**values, **given}, {}, now.generators)
                    if found is not None:
                        return found
        return super().gradients_at(parameters, given, as_jacobian)

    def _eager(self, answer: Answer) -> Gradients:
        if answer == "value":
            return Gradients({}, super().value(), [], Details({}, Tree(None), {}))
        return super().gradients(as_jacobian=answer == "jacobian")

    def _answer(self, answer: Answer) -> Gradients:
        self._waited += 1
        if self._waited > _RETRY_AFTER and self._misses > _MOST_MISSES:  # the cell may have settled
            self._refusals, self._misses = {}, _MOST_MISSES
        if answer in self._refusals:
            return self._noted(self._eager(answer), self._refusals[answer])
        times = self._times[answer]
        if self._unasked and (len(times) < _WORTH_RUNS[answer] or sum(times) < _WORTH_SECONDS):
            began, found = time.perf_counter(), self._eager(answer)
            times.append(time.perf_counter() - began)
            return found
        with self.exclusive():
            return self._replay_or_record(answer)

    def _noted(self, gradients: Gradients, note: Finding) -> Gradients:
        return gradients if self._unasked else gradients._with([note])

    def _key(self, answer: Answer) -> tuple[Any, dict[str, Any]]:
        """What tells one recording from another, and the names of `--over` that it can take as inputs."""
        values = {name: self.cell.namespace[name] for name in self.inputs}
        batch = {name: value for name, value in values.items() if number_kind(value) == "f"}
        return (
            answer,
            self.cell.finish,
            *((name, type(v), like(v), getattr(v, "strides", ())) for name, v in batch.items()),
        ), batch

    def _replay_or_record(self, answer: Answer) -> Gradients:
        parameters, (key, batch), eager = self.parameters(), self._key(answer), None
        kept, blame = self._kept.get(key), None
        try:
            trusted = kept is not None and self.steady and len(batch) == len(self.inputs)
            now = kept.known if kept and trusted else Surroundings(self.cell, parameters, tuple(batch))
            if kept is not None and (trusted or kept.known.matches(now)):
                try:
                    found = self._replay(kept, parameters, parameters.values(), batch, now.generators)
                    return self._eager(answer) if found is None else found  # the usual run explains a zero or a NaN
                except Stale as stale:
                    blame = stale.args[0]
            self._misses += kept is not None
            if self._misses > _MOST_MISSES:
                why = "it takes another way each time" if blame else "what it reads changes each time"
                raise NotReplayable(why, spans(*blame) if blame else ())
            rewind = Bookmark(now.generators)
            eager = self._eager(answer)
            self._record(key, eager, batch, rewind)
            return eager
        except NotReplayable as reason:
            self._refusals[answer], self._waited = _note(*reason.args), 0
            self._kept = {key: kept for key, kept in self._kept.items() if key[0] != answer}
            return self._noted(self._eager(answer) if eager is None else eager, self._refusals[answer])

    def _replay(
        self, kept: _Kept, parameters: Parameters, values: dict[str, Any], batch: dict[str, Any], generators: list[Any]
    ) -> Gradients | None:
        """None if the result needs a diagnosis. Only a replay that gives a result moves the random generators."""
        rewind, found = Bookmark(generators if kept.recording.redraws else []), None
        try:
            with contextlib.suppress(ArithmeticError, ValueError, np.linalg.LinAlgError):
                found = _result(kept, parameters, values, *kept.recording(values, batch, rewind))
        finally:
            if found is None:
                rewind()
        self._misses = 0
        return found

    def _record(self, key: Any, eager: Gradients, batch: dict[str, Any], rewind: Bookmark) -> None:
        """Record the run that gave `eager`, from the same random numbers, and check the program against it."""
        if not finite([eager.value]) or any(finding.kind == "nonfinite" for finding in eager.findings):
            return  # other values may do
        for finding in eager.findings:
            if finding.kind in ("escaped", "sampled", "kink") and finding.severity == "warning":
                raise NotReplayable(f"its gradient needs a diagnosis ({finding.kind})", finding._spans)
        onwards, misses, again = Bookmark(rewind.generators), self._misses, None
        try:
            rewind()
            with silenced(), uncollected():
                try:
                    recording = Recording(self, key[0], batch, onwards.differs(rewind))
                except Exception as error:  # the eager run has shown that the cell itself is sound
                    raise NotReplayable(f"recording it failed ({type(error).__name__}: {error})", ()) from None
            parameters = self.parameters()
            known = Surroundings(self.cell, parameters, tuple(batch))
            known.keep()
            findings = [finding for finding in eager.findings if finding.kind != "kink"]
            kept = _Kept(recording, known, findings, eager._details, type(eager.value))
            rewind()
            with contextlib.suppress(Stale):
                again = self._replay(kept, parameters, parameters.values(), batch, rewind.generators)
            hidden = Bookmark(rewind.generators).differs(onwards)
        finally:
            onwards()
            self._misses = misses
        if again is None:
            raise NotReplayable("its gradient needs the checks that remove a harmless NaN", ())
        if hidden:
            raise NotReplayable("a library function draws random numbers for it", ())
        if not _agree(again, eager, recording.eps):
            raise NotReplayable("its recording gave other numbers", ())
        if len(self._kept) >= _MOST_RECORDINGS:
            self._kept.clear()
            self._misses += 1
        self._kept[key] = kept


def _result(
    kept: _Kept, parameters: Parameters, values: dict[str, Any], value: Any, found: dict[str, Any]
) -> Gradients | None:
    size, *rest = squared_norms([value, *found.values()])
    sizes = dict(zip(found, rest, strict=True))
    findings = merged(kept.findings, (), [name for name, size in sizes.items() if size]) if kept.findings else []
    zero = {name for finding in findings if finding.kind == "zero" for name in finding.params}
    if not (math.isfinite(size) and all(math.isfinite(x) and (x or name in zero) for name, x in sizes.items())):
        return None
    found = {name: np.conj(g) if np.iscomplexobj(g) else g for name, g in found.items()}
    values = {name: values[name] for name in kept.details.values}
    entries = {name: finished(found.get(name), leaf) for name, leaf in values.items()}
    if type(value) is not kept.kind:  # --device has moved it
        value = device.transfer(value, device.MODULES.get(kept.kind, np))
        value = value if kept.kind in device.MODULES else kept.kind(value[()])
    details = Details(values, parameters.tree, kept.details.skipped, kept.details.title)
    return Gradients(entries, copied(value), findings, details)


def _alike(old: Any, new: Any) -> bool:
    return type(old) is type(new) and (not is_array(old) or (old.shape, old.dtype) == (new.shape, new.dtype))


def _note(why: str, where: Any) -> Finding:
    hint = "the gradient is right, at the usual speed"
    return Finding("eager", "note", (), "the cell can't be replayed, so it ran as usual", hint, why, where)


def _agree(got: Gradients, want: Gradients, eps: float) -> bool:
    """Up to rounding. A gradient that cancels, as at an optimum, has the rounding of its terms."""

    def size(x: Any) -> float:
        return 0.0 if x is None else float(np.max(np.abs(device.to_host(x)), initial=0))

    def close(a: Any, b: Any, terms: float) -> bool:
        if a is None or b is None:
            return a is b
        difference = np.subtract(device.to_host(a), device.to_host(b), dtype=complex)
        return bool(size(difference) <= eps**0.4 * size(b) + eps**0.7 * (terms + 1))

    loss, largest = size(want.value), max(map(size, want.values()), default=0)
    return close(got.value, want.value, 0) and all(
        close(got[name], want[name], largest + loss / (size(want._details.values[name]) or 1)) for name in want
    )
