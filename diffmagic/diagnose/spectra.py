"""Gradients through repeated and nearly repeated eigenvalues and singular values.

The rules divide by the gaps between the values. Where that fails, the gradient is taken with the values moved apart,
and extrapolated back. If two ways of moving them lead to one limit, the loss is smooth and that is its gradient.
"""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.backward import Backward
from diffmagic.core.forms import Value
from diffmagic.core.forward import Forward
from diffmagic.core.nests import plain
from diffmagic.core.op import Unsupported
from diffmagic.core.tape import Step, using
from diffmagic.diagnose.careful import Reach, finite
from diffmagic.diagnose.graph import Graph
from diffmagic.diagnose.recompute import filled
from diffmagic.diagnose.report import NAN_SLOPE, Report, Wording
from diffmagic.diagnose.splitting import Move, Original, Rerun
from diffmagic.dispatch.bridge import boxes
from diffmagic.model.findings import DiffmagicError
from diffmagic.rules.numpy import _crowding as crowding
from diffmagic.rules.numpy._arrays import adjoint
from diffmagic.rules.numpy.decompositions import DECOMPOSITIONS, GUARDS

_TOGETHER = (
    "treat the whole group alike, as a sum over its values, a projector on all its vectors or a function of the matrix "
    "does"
)
_NO_VECTORS = "use a function that needs no vectors, such as scipy.linalg.expm, sqrtm or polar"
UNEQUAL = Wording(
    "kink",
    "warning",
    "the gradient for {names} is unreliable",
    "{op} has equal or nearly equal values, and the gradient changes with the way they split",
    _TOGETHER,
)
UNDETERMINED = NAN_SLOPE._replace(
    label="{op} aren't determined, and the gradient depends on the choice",
    hint=f"{_TOGETHER}; inside another gradient, {_NO_VECTORS}",
)
ARBITRARY = NAN_SLOPE._replace(
    label="the matrix doesn't determine what is used of {op}, such as a phase or a vector that completes a basis",
    hint="use only what it does determine, such as a projector or an absolute value, or a function of the whole matrix",
)
SECOND = Wording(
    "kink",
    "warning",
    "the second derivatives for {names} are unreliable",
    "they divide twice by the gap between equal or nearly equal values",
    _NO_VECTORS,
)

Seeds = list[tuple[Step, Any]]
Gradients = dict[str, Any]
Measure = Callable[[Rerun], dict[Any, Value]]
_SIDES = ((True, 1.0), (False, 1.6))  # with unequal steps, a gradient that grows without bound has two "limits"


def nan_wording(step: Step) -> Wording:
    return UNDETERMINED if step.op in GUARDS else ARBITRARY if step.op in DECOMPOSITIONS else NAN_SLOPE


class _Fault(Enum):
    ZERO = auto()  # a singular value of zero has an adjoint
    CROSSING = auto()  # equal values have different adjoints
    DIGITS = auto()  # a gap magnifies rounding
    GUARDED = auto()  # some vectors are undetermined
    USED = auto()  # and those have an adjoint


class _Survey(Backward):
    """Finds the decompositions whose rules can't be trusted with the adjoints that reach them."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.tape, graph.start, graph.end)
        self.precision = 0.0
        self._flags: list[tuple[_Fault, int, Value]] = []

    def faults(self, seeds: Seeds) -> dict[_Fault, set[int]]:
        """The rows that have each. One transfer tells them all."""
        self.run([(step, plain(g)) for step, g in seeds])
        found: dict[_Fault, set[int]] = {fault: set() for fault in _Fault}
        for (fault, row, _), raised in zip(self._flags, device.fetch([x for *_, x in self._flags]), strict=True):
            if raised:
                found[fault].add(row)
        return found

    def pull(self, step: Step, g: Any, wanted: list[int]) -> Sequence[Any]:
        if step.op in GUARDS:
            self._flags.append((_Fault.GUARDED, step.index, np.any(step.args[1])))
            self._flags.append((_Fault.USED, step.index, np.any(step.args[1] & (g != 0))))
            return [g]
        parts = super().pull(step, g, wanted)
        if step.op in DECOMPOSITIONS:
            self._flags += [(fault, step.index, flag) for fault, flag in self._look(step, g, parts[0])]
        return parts

    def _look(self, step: Step, g: Any, pulled: Value) -> Iterator[tuple[_Fault, Value]]:
        singular, out = step.op.name == "svd", step.out
        if type(g) is not tuple:
            g, out = (None, g, None), (None, out, None)
        values, g_values = out[singular], g[singular]
        self.precision = max(self.precision, crowding.precision(values))
        yield _Fault.ZERO, singular and crowding.at_zero(g_values, values)
        yield _Fault.CROSSING, crowding.at_crossing(g_values, values)
        for side in [g[0], None if g[2] is None else adjoint(g[2])] if singular else [g[1]]:
            yield _Fault.DIGITS, side is not None and values.size and _loses_digits(values, side, pulled, singular)


def _loses_digits(values: Value, g: Value, pulled: Value, singular: bool) -> Value:
    """Whether a gap magnifies the rounding in the vectors, or in their adjoint `g`, until it shows in `pulled`."""
    eps, sizes = crowding.precision(values), np.linalg.norm(g, axis=-2)[..., : values.shape[-1], None]
    gaps, largest = np.abs(crowding.gaps(values)), np.max(np.abs(values), -1, keepdims=True)[..., None]
    own = np.abs(values)[..., None] if singular and g.shape[-2] > values.shape[-1] else np.inf  # its gap to zero
    gaps = np.where(device.module_of(g).eye(values.shape[-1], dtype=bool), own, gaps)
    narrow = (gaps <= eps**crowding.NARROW * largest) & (gaps > eps**crowding.ROUNDING * largest) & (sizes > 0)
    result = np.linalg.norm(pulled, axis=(-2, -1), keepdims=True)
    magnified = eps * sizes > eps**0.5 * result * gaps
    blurred = (gaps <= eps**crowding.BLURRED * largest) & (sizes > eps**0.25 * result * gaps)
    return np.any(narrow & (magnified | blurred))


class Spectra:
    """Mends the gradients of one graph. `pull` is the usual way to take them on another."""

    def __init__(self, graph: Graph, report: Report, pull: Callable[[Graph, Seeds], Gradients]) -> None:
        self._graph, self._report, self._pull = graph, report, pull
        self.mended: list[Step] = []  # the steps for which the latest gradient was a limit
        self.vectors = False  # some gradient was that because of vectors
        self._original: Original | None = None
        self._reruns: dict[Move, Rerun] = {}
        self._attempt = 0.0, False
        self._pulls = 0
        weakref.finalize(self, _release, self._reruns)

    def gradients(self, seeds: Seeds, tied: list[int]) -> Gradients | None:
        """None if the usual ones stand. Takes out of `tied` the rows that it answers for."""
        graph, self.mended = self._graph, []
        steps = [
            step for step in map(graph.tape.step, tied) if step.op in DECOMPOSITIONS or step.op is crowding.DIVISOR
        ]
        if not steps:
            return None
        rows = {step.index for step in steps}
        tied[:] = [row for row in tied if row not in rows]
        if second := [step for step in steps if step.op is crowding.DIVISOR]:
            self._warn(SECOND, second)
            return None
        survey = _Survey(graph)
        with using(None):
            faults = survey.faults(seeds)
            guarded = bool(faults[_Fault.USED]) or self._reaches(seeds, faults[_Fault.GUARDED])
        found, unsure = None, faults[_Fault.CROSSING] | faults[_Fault.DIGITS]
        if (unsure or guarded) and not graph.tape.running:
            self._pulls += 1
            with contextlib.suppress(ArithmeticError, TypeError, ValueError, Unsupported, DiffmagicError):
                found = self._limit(seeds, survey.precision)
        if found is not None:
            self.mended, self.vectors = steps, self.vectors or guarded or bool(faults[_Fault.DIGITS])
        elif not guarded:  # a guard's NaN has its own warning
            self._warn(UNEQUAL, [graph.tape.step(row) for row in sorted(unsure)])
        tied += sorted(faults[_Fault.ZERO])
        return found

    def tangents(self, directions: Mapping[str, Any], rows: Sequence[int]) -> list[Value]:
        """Along the moves that gave the latest gradient, whose seeds were at `rows`."""

        def pushed(rerun: Rerun) -> dict[int, Value]:
            seeds = {rerun.graph.leaves[name].index: np.expand_dims(x, 0) for name, x in directions.items()}
            ends = {row: end.index for row, end in rerun.ends.items() if end is not None}
            with boxes():  # the gradient was finite, so a NaN is harmless
                found = Forward(rerun.graph.tape, 1, finite=True).run(seeds, list(ends.values()))
            return {row: x for row, x in zip(ends, found, strict=True) if x is not None}

        one, other = (self._extrapolated(pushed, *self._attempt, *side)[0] for side in _SIDES)
        return [(one[row] + other[row]) / 2 if row in one else None for row in rows]

    def warn_of_second_order(self) -> None:
        if self.vectors:
            self._warn(SECOND, self.mended)

    def _warn(self, wording: Wording, steps: list[Step]) -> None:
        for step in steps:
            self._report.add(wording, self._graph.moving([step]), step)

    def _reaches(self, seeds: Seeds, guards: Collection[int]) -> bool:
        """Whether undetermined vectors matter nearby, though their adjoint is zero here."""
        if not guards:
            return False
        span = self._graph.tape, self._graph.start, self._graph.end
        reach, found = Reach(*span), False
        reach.seed((step, plain(g)) for step, g in seeds)
        for first, last in filled(*span):
            reach.over(first, last)
            found = found or any(np.any(x.args[1] & mask) for x, mask in reach.outputs.items() if x.index in guards)
        return found

    def _limit(self, seeds: Seeds, eps: float) -> Gradients | None:
        rows = {step.index for step, _ in seeds}
        if self._original is None or self._original.rows != rows:
            _release(self._reruns)
            self._original = Original(self._graph, rows)
        original = self._original

        def pulled(rerun: Rerun) -> dict[Any, Value]:
            ends = [(end, g) for step, g in seeds if (end := rerun.ends[step.index]) is not None]
            return {**self._pull(rerun.graph, ends), None: weighed(rerun.values)}

        def weighed(values: dict[int, Value]) -> Value:
            return sum(np.sum(np.where(g == 0, 0, g * values[step.index])) for step, g in seeds)

        size, passed = eps**0.375, []
        for attempt in ((size, False), (size / 30, False), (size, True)):
            if found := self._common_limit(pulled, attempt, weighed(original.values), eps):
                passed.append((*found, attempt))
            if passed and (passed[0][0] <= eps**0.5 or attempt[0] < size):  # or else a smaller move may do better
                break
        if not passed:
            return None
        _, gradients, self._attempt = min(passed, key=lambda each: each[0])
        return gradients

    def _common_limit(
        self, pulled: Measure, attempt: tuple[float, bool], value: Value, eps: float
    ) -> tuple[float, Gradients] | None:
        """The relative difference between the two sides' limits, and their mean. The result's must be `value`."""
        (one, change), (other, _) = (self._extrapolated(pulled, *attempt, *side) for side in _SIDES)
        if not finite([*one.values(), *other.values()]):
            return None
        apart = {name: _size(g - other[name]) for name, g in one.items() if name is not None}
        terms = _size(value) + max(_size(one[name]) * self._size(name) for name in apart)
        excess: dict[Any, float] = {
            name: gap
            - eps**0.4 * _size(one[name])
            - eps**0.25 * _size(change[name])
            - eps**0.55 * terms / max(self._size(name), 1)
            for name, gap in apart.items()
        }
        excess[None] = max(_size(x[None] - value) for x in (one, other)) - 4 * _size(change[None]) - eps**0.4 * terms
        if max(excess.values()) > 0:  # a gradient of zero may be all rounding
            shaken = self._measured(pulled, Move(*attempt, up=True, shaken=True))
            excess = {key: x - 4 * _size(shaken[key] - (one[key] - change[key])) for key, x in excess.items()}
        if not all(x <= 0 for x in excess.values()):
            return None
        worst = max(gap / (_size(one[name]) or 1) for name, gap in apart.items())
        return worst, {name: (one[name] + other[name]) / 2 for name in apart}

    def _size(self, name: str) -> float:
        return _size(self._graph.tape.step(self._graph.leaves[name].index).out)

    def _extrapolated(
        self, measure: Measure, size: float, local: bool, up: bool, stretch: float
    ) -> tuple[dict[Any, Value], dict[Any, Value]]:
        """What `measure` tends to as the move shrinks, and how much that differs from the nearest measurement."""
        near, far = (self._measured(measure, Move(k * size * stretch, local, up)) for k in (1, 2))
        with np.errstate(all="ignore"):
            return {key: 2 * x - far[key] for key, x in near.items()}, {key: x - far[key] for key, x in near.items()}

    def _measured(self, measure: Measure, move: Move) -> dict[Any, Value]:
        """One gradient holds one rerun at a time. The rows of a Jacobian share them, unless they are long."""
        assert self._original is not None
        if move not in self._reruns:
            self._reruns[move] = self._original.rerun(move)
        rerun = self._reruns[move]
        try:
            with np.errstate(all="ignore"):
                return measure(rerun)
        finally:
            if self._pulls < 2 or rerun.graph.tape.policy.lean:
                self._reruns.pop(move).graph.tape.release()


def _size(x: Value) -> float:
    return float(np.max(np.abs(device.to_host(x)), initial=0))


def _release(reruns: dict[Move, Rerun]) -> None:
    while reruns:
        reruns.popitem()[1].graph.tape.release()
