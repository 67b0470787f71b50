"""A traced solution of an ODE: Runge-Kutta steps whose error control covers the solution's derivatives too."""

import bisect
import contextlib
import itertools
import math
from typing import Any

import numpy as np

from diffmagic.core.nests import plain
from diffmagic.core.op import COPY, Unsupported, asarray
from diffmagic.core.tape import open_tape
from diffmagic.dispatch.effects import Function
from diffmagic.solvers.collocation import Collocation
from diffmagic.solvers.columns import may_broadcast
from diffmagic.solvers.corners import note_lookup
from diffmagic.solvers.explicit import METHODS, Method, explicit_step, plain_step
from diffmagic.solvers.implicit import Tangents, right_to_order, sensitivity
from diffmagic.solvers.saltation import MEMORY, Corner, Crossings
from diffmagic.solvers.shooting import traced_rows
from diffmagic.solvers.stages import TERMS, TimeStep, combination, slopes_at
from diffmagic.solvers.stretches import tests
from diffmagic.solvers.switches import OFF_DOMAIN, Losses, Switch, Switches, abandon, is_jump, reason

_STRIDE = 24  # a step passes at most this many of SciPy's times, so that no brief pulse that SciPy found is missed
_LEEWAY = 30  # by which the estimated error of the derivatives may exceed the tolerance: the estimates are cautious
_ROUNDING = 1e-14  # an entry that is this share of the largest may be nothing but rounding


def _errors(ends: Any, scale: Any) -> tuple[float, float]:
    """The two estimates as one, of the method's own order, and the finer of them. One is the tolerance."""
    fine, coarse = (abs(ends[1:]) / scale).max(axis=1).tolist()
    return fine and fine * (fine / math.hypot(fine, 0.1 * coarse)), fine


class Trajectory:
    """The solution of y' = f(t, y) from `y0` over the plain `span`. `tried` has the times where SciPy called `f`.

    Steps are first sized for the state alone. If a backward pass then shows that this was too coarse for the
    derivatives, as it is at an equilibrium, they are taken again while carrying a derivative along.

    Where `f` broadcasts, the first steps are taken with `plain_f`, and then traced all at once. Where it turns out
    to switch, they are taken again, up to each switch and across it.
    """

    def __init__(
        self,
        f: Function,
        plain_f: Function,
        span: tuple[float, float],
        y0: Any,
        tried: Any,
        tolerances: Any,
        stiff: bool,
    ) -> None:
        self.f, self._plain_f, self.span, self.y0 = f, plain_f, span, y0
        self.sign = 1.0 if span[1] >= span[0] else -1.0
        self.tried = np.unique(self.sign * np.asarray(tried, float)).tolist()
        rtol, atol = tolerances
        self.rtol = np.clip(rtol, 1e-11, 1e-6)
        self.atol = np.maximum(atol * self.rtol / np.maximum(rtol, 1e-14), 1e-300)
        self._stiff = stiff and y0.dtype.kind != "c"
        self._slopes: Any = None  # their sizes, while switches are looked out for
        self.corners: dict[float, Corner] = {}  # the jumps of `f` that the steps go across
        self.losses: Losses = []
        self._crossings: Any = None
        self.terms: Any = None

    def solve(self, wanted: Any | None, sizes: Any) -> None:
        """Take the steps. The solution is then known at the times `wanted`, or with None, at any time.

        `sizes` says how large each entry gets. The caller's `atol` may be far too coarse for that.
        """
        sizes = np.maximum(sizes, abs(plain(self.y0)))
        self.atol = np.minimum(self.atol, np.maximum(self.rtol * sizes, _ROUNDING * np.max(sizes) + 1e-100))
        self._wanted = None if wanted is None else np.sort(self.sign * wanted).tolist()
        self._at_once = self.span[0] != self.span[1] and may_broadcast(self.f, self.span[0], self.y0)
        start = open_tape().size
        self._march_finely()
        if switches := self._switches():
            self._cross(switches, start)

    def _cross(self, switches: list[Switch], start: int) -> None:
        """Take the steps again, with the terms of the switches. If that fails, the present steps stay."""
        present, end, jumps = dict(vars(self)), open_tape().size, any(switch.jumps for switch in switches)
        try:
            self._march_finely()
            if jumps and not self._crossings.corners:
                raise Unsupported("the solution only grazes the threshold")
            abandon(start, end)
            self.corners, is_second_order = self._crossings.corners, self._crossings.is_second_order
        except (Unsupported, *OFF_DOMAIN) as error:
            vars(self).update(present)
            self.losses, is_second_order = [(switch, reason(error)) for switch in switches], jumps
        self._slopes = None
        if not is_second_order:
            self.terms = right_to_order(self.terms, 1)

    def _march_finely(self) -> None:
        self._follow(self._march, METHODS["DOP853"])
        if not self._suits_derivatives():
            self._at_once = False
            self._follow(lambda: self._march(Tangents()), METHODS["DOP853"])

    def _follow(self, take_steps: Function, method: Method) -> None:
        """Take the steps, and give them their traced `terms`: the coefficients of a polynomial for each."""
        self._start = open_tape().size
        if self._at_once:
            with contextlib.suppress(Unsupported):
                take_steps()
                rows = np.array([step.rows for step in self.steps[1:]])
                self._rows = traced_rows(self.f, self.y0, self.times, rows, method)
                self.terms = np.array([step.powers for step in self.steps[1:]]) @ self._rows
                return
        self._at_once, self._start = False, open_tape().size
        take_steps()
        unused, steps = np.zeros((TERMS, len(self.y0))), self.steps[1:] or self.steps
        self.terms = asarray([unused if step.powers is None else combination(step.powers, step.rows) for step in steps])

    def _suits_derivatives(self) -> bool:
        """Compares the derivative of the steps' errors with what the states' derivatives allow, in tolerances."""
        signs = np.random.default_rng(0).choice([-1, 1], (len(self._scales), len(self.y0)))
        mixes, allowed = signs / np.reshape(self._scales, signs.shape), math.sqrt(signs.size)
        error = self._sensitivity(1, np.array(self._cautions)[:, None] * mixes) / _LEEWAY
        return not (error > allowed and error > allowed + self._sensitivity(0, self.rtol * mixes))

    def _sensitivity(self, end: int, mixes: Any) -> float:
        """That of one of each step's `ends`, with a row of `mixes` for the weights of its entries."""
        steps = self.steps[1:]
        if self._at_once:
            ends = np.array([step.ends[end] for step in steps])
            return sensitivity(self._start, [(self._rows, ends[:, :, None] * mixes[:, None])])
        pairs = zip(steps, mixes, strict=True)
        return sensitivity(self._start, [(step.rows, step.ends[end, :, None].dot(mix[None])) for step, mix in pairs])

    def repeat(self, mesh: list[float], method: str) -> None:
        """Replace the solution by the one that SciPy's own steps give."""

        def take_steps() -> None:
            self._begin()
            for t, after in itertools.pairwise(mesh):
                step = self._explicit(self.f, t, after, METHODS[method], True)
                self._accept(step, after, step.ends[0].dot(plain(step.rows)))

        self._follow(take_steps, METHODS[method])

    def _explicit(self, f: Function, t: float, after: float, method: Method, dense: bool) -> TimeStep:
        if self._at_once:
            return plain_step(self._plain_f, t, after - t, self.steps[-1], method)
        return explicit_step(f, t, after - t, self.steps[-1], method, dense)

    def _begin(self) -> None:
        """The first of the `steps` has no length. The `states` are plain."""
        self.times: list[float] = []
        self.states: list[Any] = []
        self.steps: list[TimeStep] = []
        self._scales: list[Any] = []  # each step's tolerance
        self._cautions: list[float] = []  # and the share of its finer estimate that counts as its error
        rows = plain(self.y0)[None] if self._at_once else COPY(self.y0[None])
        first = TimeStep(rows, np.eye(3, 1), None, np.eye(TERMS, 1))
        self._accept(first, self.span[0], plain(self.y0).copy())

    def _accept(self, step: TimeStep, after: float, state: Any) -> None:
        self.steps.append(step)
        self.times.append(after)
        self.states.append(state)

    def _is_wanted(self, t: float, after: float) -> bool:
        if self._wanted is None or len(self.steps) == 1:
            return True
        return bisect.bisect(self._wanted, self.sign * after) > bisect.bisect(self._wanted, self.sign * t)

    def _march(self, tangents: Tangents | None = None) -> None:
        self._begin()
        tape, end, stiff = open_tape(), self.span[1], None
        h, growth, reach = abs(end - self.span[0]), 5.0, np.zeros(len(self.y0))
        crossings = self._crossings = None if self._slopes is None else Crossings(self.f, self.span[0], self._slopes)
        f = crossings or self.f
        collocation = Collocation(f, self._plain_f, len(self.y0)) if self._stiff else None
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
            if collocation and not stiff and attempt % 25 == 24 and abs(end - t) > 150 * h:
                stiff = collocation if collocation.decay(t, y, after - t) > 1 else None
                if stiff and self._at_once:
                    raise Unsupported("implicit steps are traced one by one")
            if crossings:
                crossings.begin(t, self.steps[-1])
            try:
                if stiff:
                    step = stiff.step(t, after, self.steps[-1], self.atol + self.rtol * abs(y))
                else:
                    step = self._explicit(f, t, after, METHODS["DOP853"], self._is_wanted(t, after))
            except OFF_DOMAIN:  # a long step may leave the model's domain
                step = None
            if crossings and crossings.sighted(after, step):
                h = crossings.approach() or self._step_across(crossings, tangents, start)
                continue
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

    def _step_across(self, crossings: Crossings, tangents: Tangents | None, start: int) -> float:
        """Returns the size for the step after the switch."""
        h, scale = crossings.stride, self.atol + self.rtol * abs(self.states[-1])
        for step, after in crossings.cross(self.span[1], scale):
            self._accept(step, after, step.ends[0].dot(plain(step.rows)))
            self._scales.append(scale)
            self._cautions.append(1)
            if tangents is not None:
                tangents.push(start, step.rows)
        return h

    def __call__(self, t: Any, fixed: Any = ...) -> Any:
        """The state at a time, or a column for each of several. They may be traced.

        Those at `fixed` are the user's. Any other that falls on a switch, as SciPy's own may, counts as before it.
        """
        flat, times = np.ravel(t), np.array(self.times)
        note_lookup(times, t)
        steps = np.minimum(np.maximum(np.searchsorted(self.sign * times, self.sign * plain(flat)), 1), len(times) - 1)
        x = (flat - times[steps - 1]) / np.append(1.0, np.diff(times))[steps]
        columns = np.transpose((x[:, None, None] ** np.arange(TERMS) @ self.terms[steps - 1])[:, 0])
        for i in np.arange(len(steps))[fixed].tolist() if self.corners else ():
            if corner := self.corners.get(self.times[steps[i]]):
                columns[:, i] = columns[:, i] + corner.term(flat[i])
        return columns if np.ndim(t) else columns[:, 0]

    def _switches(self) -> list[Switch]:
        """Those of `f` between the steps' ends."""
        if self._at_once or not tests(self._start):
            return []
        states = [step.state() for step in self.steps]

        def arguments(t: float) -> tuple[list[float], Any]:
            i = int(np.clip(np.searchsorted(self.sign * np.array(self.times), self.sign * t), 1, len(states) - 1))
            x = (t - self.times[i - 1]) / (self.times[i] - self.times[i - 1])
            return [t], ((1 - x) * states[i - 1] + x * states[i])[None]

        watched = Switches(lambda times, y: slopes_at(self.f, times, y))
        for t, y in zip(self.times, states, strict=True):
            watched(t, [t], COPY(y)[None])
        found = watched.between(self.times, arguments)
        if self._remembers(watched):
            steps = [step for reading in watched.seen.values() for step in reading.steps.values()]
            self.losses = [(Switch(*self.span, True, step), MEMORY) for step in steps]
            return []
        self._slopes = np.ravel(watched.scale) if found else None
        return found

    def _remembers(self, watched: Switches) -> bool:
        """Whether `f` has other values than it had during the steps, as a thermostat that keeps its own state does."""
        pairs = [(t, step) for t, step in zip(self.times, self.steps, strict=True) if step.slope is not None]
        changes = [is_jump(plain(step.rows)[step.slope], watched.seen[t].value, watched.scale) for t, step in pairs]
        return sum(changes) > max(2, len(changes) // 50)  # just at a jump, rounding may decide
