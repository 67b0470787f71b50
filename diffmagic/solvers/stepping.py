"""A traced solution of an ODE: Runge-Kutta steps whose error control covers the solution's derivatives too."""

import bisect
import itertools
import math
from typing import Any

import numpy as np

from diffmagic.core.nests import plain
from diffmagic.core.op import COPY, Unsupported, asarray
from diffmagic.core.tape import Step, open_tape
from diffmagic.dispatch.effects import Function
from diffmagic.solvers.collocation import Collocation
from diffmagic.solvers.corners import note_lookup
from diffmagic.solvers.explicit import METHODS, explicit_step
from diffmagic.solvers.implicit import Tangents, sensitivity
from diffmagic.solvers.stages import TERMS, TimeStep, combination, slopes_at
from diffmagic.solvers.stretches import tests
from diffmagic.solvers.switches import Switches

_STRIDE = 24  # a step passes at most this many of SciPy's times, so that no brief pulse that SciPy found is missed
_LEEWAY = 30  # by which the estimated error of the derivatives may exceed the tolerance: the estimates are cautious
_ROUNDING = 1e-14  # an entry that is this share of the largest may be nothing but rounding
_OFF_DOMAIN = (ArithmeticError, ValueError, RuntimeError, AssertionError)  # a long step may leave the model's domain


def _errors(ends: Any, scale: Any) -> tuple[float, float]:
    """The two estimates as one, of the method's own order, and the finer of them. One is the tolerance."""
    fine, coarse = (abs(ends[1:]) / scale).max(axis=1).tolist()
    return fine and fine * (fine / math.hypot(fine, 0.1 * coarse)), fine


class Trajectory:
    """The solution of y' = f(t, y) from `y0` over the plain `span`. `tried` has the times where SciPy called `f`.

    Steps are first sized for the state alone. If a backward pass then shows that this was too coarse for the
    derivatives, as it is at an equilibrium, they are taken again while carrying a derivative along.
    """

    def __init__(
        self, f: Function, span: tuple[float, float], y0: Any, tried: Any, tolerances: Any, stiff: bool
    ) -> None:
        self.f, self.span, self.y0 = f, span, y0
        self.sign = 1.0 if span[1] >= span[0] else -1.0
        self.tried = np.unique(self.sign * np.asarray(tried, float)).tolist()
        rtol, atol = tolerances
        self.rtol = np.clip(rtol, 1e-11, 1e-6)
        self.atol = np.maximum(atol * self.rtol / np.maximum(rtol, 1e-14), 1e-300)
        self._collocation = Collocation(f, len(y0)) if stiff and y0.dtype.kind != "c" else None

    def solve(self, wanted: Any | None, sizes: Any) -> None:
        """Take the steps. The solution is then known at the times `wanted`, or with None, at any time.

        `sizes` says how large each entry gets. The caller's `atol` may be far too coarse for that.
        """
        sizes = np.maximum(sizes, abs(plain(self.y0)))
        self.atol = np.minimum(self.atol, np.maximum(self.rtol * sizes, _ROUNDING * np.max(sizes) + 1e-100))
        self._wanted = None if wanted is None else np.sort(self.sign * wanted).tolist()
        self._start = open_tape().size
        self._march(None)
        if not self._suits_derivatives():
            self._march(Tangents())

    def _suits_derivatives(self) -> bool:
        """Compares the derivative of the steps' errors with what the states' derivatives allow, in tolerances."""
        signs = np.random.default_rng(0).choice([-1, 1], (len(self._scales), len(self.y0)))
        steps = list(zip(self.steps[1:], self._cautions, signs / np.reshape(self._scales, signs.shape), strict=True))
        errors = [(step.rows, step.ends[1, :, None].dot(caution * mix[None])) for step, caution, mix in steps]
        error, allowed = sensitivity(self._start, errors) / _LEEWAY, math.sqrt(signs.size)
        if not error > allowed:
            return True
        sizes = [(step.rows, step.ends[0, :, None].dot(self.rtol * mix[None])) for step, _, mix in steps]
        return not error > allowed + sensitivity(self._start, sizes)

    def repeat(self, mesh: list[float], method: str) -> None:
        """Replace the solution by the one that SciPy's own steps give."""
        self._begin()
        for t, after in itertools.pairwise(mesh):
            step = explicit_step(self.f, t, after - t, self.steps[-1], METHODS[method], True)
            self._accept(step, after, step.ends[0].dot(plain(step.rows)))

    def _begin(self) -> None:
        """The first of the `steps` has no length. The `states` are plain."""
        self.times: list[float] = []
        self.states: list[Any] = []
        self.steps: list[TimeStep] = []
        self._polynomials: list[Any] = []
        self._scales: list[Any] = []  # each step's tolerance
        self._cautions: list[float] = []  # and the share of its finer estimate that counts as its error
        first = TimeStep(COPY(self.y0[None]), np.eye(3, 1), None, np.eye(TERMS, 1))
        self._accept(first, self.span[0], plain(self.y0).copy())

    def _accept(self, step: TimeStep, after: float, state: Any) -> None:
        self.steps.append(step)
        self.times.append(after)
        self.states.append(state)
        self._polynomials.append(None if step.powers is None else combination(step.powers, step.rows))

    def _is_wanted(self, t: float, after: float) -> bool:
        if self._wanted is None or len(self.steps) == 1:
            return True
        return bisect.bisect(self._wanted, self.sign * after) > bisect.bisect(self._wanted, self.sign * t)

    def _march(self, tangents: Tangents | None) -> None:
        self._begin()
        tape, end, stiff = open_tape(), self.span[1], None
        h, growth, reach = abs(end - self.span[0]), 5.0, np.zeros(len(self.y0))
        for attempt in range(2000 + 2 * len(self.tried)):
            t, y, start = self.times[-1], self.states[-1], tape.size
            if t == end:
                return
            if h < 1e-30 * abs(end - t):
                break
            ahead = bisect.bisect(self.tried, self.sign * t) + _STRIDE
            if ahead < len(self.tried):
                h = min(h, self.tried[ahead] - self.sign * t)
            after = end if 1.001 * h >= abs(end - t) else t + self.sign * h
            h = abs(after - t)
            if self._collocation and not stiff and attempt % 25 == 24 and abs(end - t) > 150 * h:
                stiff = self._collocation if self._collocation.decay(t, y, after - t) > 1 else None
            try:
                if stiff:
                    step = stiff.step(t, after, self.steps[-1], self.atol + self.rtol * abs(y))
                else:
                    dense = self._is_wanted(t, after)
                    step = explicit_step(self.f, t, after - t, self.steps[-1], METHODS["DOP853"], dense)
            except _OFF_DOMAIN:
                step = None
            if step is None:
                h /= 4
                continue
            ends = step.ends.dot(plain(step.rows))
            scale = self.atol + self.rtol * np.maximum(abs(y), abs(ends[0]))
            error, fine = _errors(ends, scale)
            caution = error / fine if fine > 1e-3 else 1
            shortest = h < 1e-13 * abs(t) and math.isfinite(error)  # at a jump, no step is short enough
            if tangents is not None and (error <= 1 or shortest):
                moved = step.ends.dot(tangents.push(start, step.rows))
                allowed = scale + self.rtol * np.maximum(reach, abs(moved[0]) + 1e-3 * np.max(abs(moved[0])))
                error = max(error, _errors(moved, 3 * allowed)[0])
            if error <= 1 or shortest:
                self._accept(step, after, ends[0])
                self._scales.append(scale)
                self._cautions.append(caution)
                if tangents is not None:
                    reach = np.maximum(reach, abs(moved[0]))
            # At the limit of stability, the error gives no warning. So steps grow slowly after one has failed.
            growth = min(growth**2, 5) if error <= 1 or shortest else 1.05
            h *= min(max(0.8 * (error + 1e-12) ** -0.125, 0.2), growth) if math.isfinite(error) else 0.25
        raise Unsupported("following the solution's derivatives takes too many steps")

    def __call__(self, t: Any) -> Any:
        """The state at a time, or a column for each of several. They may be traced."""
        flat, times = np.ravel(t), np.array(self.times)
        note_lookup(times, t)
        steps = np.minimum(np.maximum(np.searchsorted(self.sign * times, self.sign * plain(flat)), 1), len(times) - 1)
        used, which = np.unique(steps, return_inverse=True)
        x = (flat - times[steps - 1]) / np.append(1.0, np.diff(times))[steps]
        terms = asarray([self._polynomials[i] for i in used.tolist()])
        columns = np.transpose((x[:, None, None] ** np.arange(TERMS) @ terms[which])[:, 0])
        return columns if np.ndim(t) else columns[:, 0]

    def jumps(self) -> list[Step]:
        """The moving values that place a jump of `f`."""
        if not tests(self._start):
            return []
        states = [step.state() for step in self.steps]

        def arguments(t: float) -> tuple[list[float], Any]:
            i = int(np.clip(np.searchsorted(self.sign * np.array(self.times), self.sign * t), 1, len(states) - 1))
            x = (t - self.times[i - 1]) / (self.times[i] - self.times[i - 1])
            return [t], ((1 - x) * states[i - 1] + x * states[i])[None]

        watched = Switches(lambda times, y: slopes_at(self.f, times, y))
        for t, y in zip(self.times, states, strict=True):
            watched(t, [t], COPY(y)[None])
        return watched.jumps(self.times, arguments)
