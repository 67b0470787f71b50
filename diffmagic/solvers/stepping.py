"""A traced solution of an ODE: Runge-Kutta steps whose error control covers the solution's derivatives too."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import legendre, polynomial
from scipy import sparse
from scipy.integrate import DOP853, RK23, RK45
from scipy.sparse.linalg import splu

from diffmagic.core.nests import plain
from diffmagic.core.op import COPY, Op, Unsupported, asarray, fresh, step_of
from diffmagic.core.tape import Step, current_tape, open_tape, using
from diffmagic.dispatch.effects import Function
from diffmagic.solvers.implicit import SparseJacobians, Tangents, corrected, sensitivity
from diffmagic.solvers.switches import Switches

_STRIDE = 24  # a step passes at most this many of SciPy's times, so that no brief pulse that SciPy found is missed
_LEEWAY = 30  # by which the estimated error of the derivatives may exceed the tolerance: the estimates are cautious
_ROUNDING = 1e-14  # an entry that is this share of the largest may be nothing but rounding
_TERMS = 8  # of the polynomial that stands for the solution within a step


class _Method(NamedTuple):
    """An explicit method, as weights of its slopes. Only the polynomial needs those after the first `needed`."""

    stages: Any
    times: Any
    needed: int
    ends: Any
    powers: Any


def _eighth_order() -> _Method:
    stages = np.zeros((16, 16))
    stages[:12, :12], stages[12, :12], stages[13:] = DOP853.A, DOP853.B, DOP853.A_EXTRA
    first, last = np.eye(16)[[0, 12]]
    factors = [stages[12], first - stages[12], 2 * stages[12] - first - last, *DOP853.D]
    powers = np.zeros((_TERMS, 16))
    basis: Any = np.ones(1)
    for i, factor in enumerate(factors):  # they multiply x, x (1 - x), x^2 (1 - x) and so on
        basis = polynomial.polymul(basis, [1, -1] if i % 2 else [0, 1])
        powers[: len(basis)] += np.outer(basis, factor)
    ends = np.vstack([stages[12], np.pad([DOP853.E5, DOP853.E3], ((0, 0), (0, 3)))])
    return _Method(stages, np.concatenate([DOP853.C, [1.0], DOP853.C_EXTRA]), 12, ends, powers)


def _lower_order(method: Any) -> _Method:
    n = len(method.E)
    stages, powers = np.zeros((n, n)), np.zeros((_TERMS, n))
    stages[:-1, : method.A.shape[1]], stages[-1, :-1] = method.A, method.B
    powers[1 : 1 + method.P.shape[1]] = method.P.T
    return _Method(stages, np.append(method.C, 1.0), n, np.array([stages[-1], method.E, np.zeros(n)]), powers)


METHODS = {"DOP853": _eighth_order(), "RK45": _lower_order(RK45), "RK23": _lower_order(RK23)}
_FIRST_ROW = np.array([[1.0], [0.0], [0.0]])

# Collocation at the six Radau points, which damps fast modes. The unknowns are the changes of state at the points.
_RADAU = (np.sort(legendre.legroots([0, 0, 0, 0, 0, -1, 1]).real) + 1) / 2
_FIT = np.pad(np.linalg.inv(np.vander(_RADAU, 7, increasing=True)[:, 1:]), ((1, _TERMS - 7), (0, 0)))
_COLLOCATE = np.linalg.inv(np.vander(_RADAU, 6, increasing=True) @ polynomial.polyder(_FIT)[:6])
_DAMPING = 0.2

_LINEAR: Op = Op(
    "an implicit step",
    lambda r, lu, trans: lu.solve(np.ravel(r), trans).reshape(r.shape),
    [lambda g, out, r, lu, trans: _LINEAR(g, lu=lu, trans="T" if trans == "N" else "N")],
)


class _Step(NamedTuple):
    ends: Any  # rows: the new state, its estimated error, and a coarser estimate or zeros
    terms: Function  # gives the polynomial's coefficients, less the state at the start


def _explicit(f: Function, t: float, y: Any, h: float, method: _Method) -> _Step:
    slopes, weights = fresh(np.zeros((len(method.times), len(y)), y.dtype)), h * method.stages

    def run(stages: range) -> None:
        for i in stages:
            slopes[i] = f(t + h * method.times[i], y + weights[i] @ slopes)

    def terms() -> Any:
        run(range(method.needed, len(weights)))
        return (h * method.powers) @ slopes

    run(range(method.needed))
    return _Step((h * method.ends) @ slopes + _FIRST_ROW * y, terms)


def _implicit(f: Function, t: float, y: Any, h: float, scale: Any, jacobians: SparseJacobians) -> _Step | None:
    """None if Newton's method doesn't converge."""
    times, start, n = t + h * _RADAU, plain(y), len(y)

    def residual(z: Any) -> Any:
        return z - (h * _COLLOCATE) @ asarray([f(time, y + part) for time, part in zip(times, z, strict=True)])

    def factor(weights: Any, blocks: list[Any]) -> Any:
        """The factors of the identity, less h weights[i, j] blocks[j] in each block (i, j)."""
        row, column, data = (np.concatenate([getattr(b, name) for b in blocks]) for name in ("row", "col", "data"))
        j, diagonal = np.repeat(np.arange(len(blocks)), [b.nnz for b in blocks]), np.arange(len(blocks) * n)
        rows, columns = np.arange(len(blocks))[:, None] * n + row, np.tile(j * n + column, len(blocks))
        values = np.append(-h * weights[:, j] * data, np.ones(len(diagonal)))
        return splu(sparse.csc_array((values, (np.append(rows, diagonal), np.append(columns, diagonal)))))

    def jacobian(time: float, point: Any) -> Any:
        return jacobians(lambda x: f(time, x), point)

    initial = jacobian(t, start)
    z, lu, before = np.zeros((6, n)), factor(_COLLOCATE, [initial] * 6), np.inf
    with using(None):
        for _ in range(25):
            change = _LINEAR(residual(z), lu=lu, trans="N")
            z, size = z - change, np.max(abs(change) / (scale + 1e-12 * abs(z)))
            if not 1e-3 < size < before:
                break
            before = size
    if not size < 0.1:
        return None
    lu = factor(_COLLOCATE, [jacobian(time, start + part) for time, part in zip(times, z, strict=True)])
    z = corrected(residual, z, residual(z), lambda r: _LINEAR(r, lu=lu, trans="N"))
    terms = _FIT @ z
    # The error is the defect at the start of the step. Fast modes forget theirs, which the filter reflects.
    defect = _DAMPING * (h * f(t, COPY(y)) - terms[1])
    error = _LINEAR(defect, lu=factor(np.array([[_DAMPING]]), [initial]), trans="N")
    return _Step(asarray([y + z[-1], error, np.zeros(n)]), lambda: terms)


def _error(ends: Any, scale: Any) -> float:
    """The two estimates as one, of the method's own order. One is the tolerance."""
    fine, coarse = np.max(abs(ends[1:]) / scale, axis=1)
    return float(fine and fine**2 / math.hypot(fine, 0.1 * coarse))


class Trajectory:
    """The solution of y' = f(t, y) from `y0` over the plain `span`. `tried` has the times where SciPy called `f`.

    Steps are first sized for the state alone. If a backward pass then shows that this was too coarse for the
    derivatives, as it is at an equilibrium, they are taken again while carrying a derivative along.
    """

    def __init__(
        self, f: Function, span: tuple[float, float], y0: Any, tried: Any, tolerances: Any, stiff: bool
    ) -> None:
        self.f, self.span, self.y0 = Switches(f), span, y0
        self.sign = 1.0 if span[1] >= span[0] else -1.0
        self.tried = np.unique(self.sign * np.asarray(tried, float))
        rtol, atol = tolerances
        self.rtol = np.clip(rtol, 1e-11, 1e-6)
        self.atol = np.maximum(atol * self.rtol / np.maximum(rtol, 1e-14), 1e-300)
        self.may_be_stiff = stiff and y0.dtype.kind != "c"
        self._jacobians = SparseJacobians(len(y0))
        self._signs = np.random.default_rng(0)

    def solve(self, wanted: Any | None, sizes: Any) -> None:
        """Take the steps. The solution is then known at the times `wanted`, or with None, at any time.

        `sizes` says how large each entry gets. The caller's `atol` may be far too coarse for that.
        """
        sizes = np.maximum(sizes, abs(plain(self.y0)))
        self.atol = np.minimum(self.atol, np.maximum(self.rtol * sizes, _ROUNDING * np.max(sizes) + 1e-100))
        self._wanted = None if wanted is None else np.sort(self.sign * wanted)
        start = open_tape().size
        self._march(None)
        error, allowed = sensitivity(start, self._errors) / _LEEWAY, math.sqrt(len(self._errors) * len(self.y0))
        if error > allowed and error > allowed + sensitivity(start, self._sizes):
            self._march(Tangents())

    def repeat(self, mesh: list[float], method: str) -> None:
        """Replace the solution by the one that SciPy's own steps give."""
        self._begin()
        for t, after in itertools.pairwise(mesh):
            self._accept(_explicit(self._slope, t, self.states[-1], after - t, METHODS[method]), after)

    def _slope(self, t: float, y: Any) -> Any:
        return self.f.func(t, y) if t != self.times[-1] or current_tape() is None else self.f(t, t, y)

    def _begin(self) -> None:
        self.times, self.states = [self.span[0]], [COPY(self.y0)]
        self.terms: list[Any] = []
        # Weights that sum each step's error, and the error that its state would be allowed, in units of the tolerance.
        self._errors: list[tuple[Any, Any]] = []
        self._sizes: list[tuple[Any, Any]] = []

    def _accept(self, step: _Step, after: float) -> None:
        ends, y = plain(step.ends), COPY(step.ends[0])
        scale = self.atol + self.rtol * np.maximum(abs(plain(self.states[-1])), abs(ends[0])) + 1e-300
        fine, mix = np.max(abs(ends[1]) / scale), self._signs.choice([-1, 1], len(y)) / scale
        caution = _error(ends, scale) / fine if fine > 1e-3 else 1
        self._errors.append((step.ends, np.outer([0, caution, 0], mix)))
        self._sizes.append((y, self.rtol * mix))
        stretch = self.sign * np.array([self.times[-1], after])
        low, high = (0, 1) if self._wanted is None else np.searchsorted(self._wanted, stretch, "right")
        self.terms.append(step.terms() if high > low or not self.terms else None)
        self.times.append(after)
        self.states.append(y)

    def _march(self, tangents: Tangents | None) -> None:
        self._begin()
        end, stiff = self.span[1], False
        h, reach = abs(end - self.span[0]), np.zeros(len(self.y0))
        for attempt in range(2000 + 2 * len(self.tried)):
            t, y, start = self.times[-1], self.states[-1], open_tape().size
            if t == end:
                return
            if h < 1e-30 * abs(end - t):
                break
            ahead = np.searchsorted(self.tried, self.sign * t, "right") + _STRIDE
            if ahead < len(self.tried):
                h = min(h, self.tried[ahead] - self.sign * t)
            after = end if 1.001 * h >= abs(end - t) else t + self.sign * h
            h = abs(after - t)
            if self.may_be_stiff and not stiff and attempt % 25 == 24 and abs(end - t) > 150 * h:
                stiff = h * self._fastest(t, plain(y)) > 1
            step = self._try(t, y, after - t, stiff)
            if step is None:
                h /= 4
                continue
            ends = plain(step.ends)
            scale = self.atol + self.rtol * np.maximum(abs(plain(y)), abs(ends[0]))
            error = _error(ends, scale)
            shortest = h < 1e-13 * abs(t) and np.isfinite(error)  # at a jump, no step is short enough
            if tangents is not None and (error <= 1 or shortest):
                moved = tangents.push(start, step.ends)
                allowed = scale + self.rtol * np.maximum(reach, abs(moved[0]) + 1e-3 * np.max(abs(moved[0])))
                error = max(error, _error(moved, 3 * allowed))
            if error <= 1 or shortest:
                self._accept(step, after)
                if tangents is not None:
                    tangents.known[step_of(self.states[-1])], reach = moved[0], np.maximum(reach, abs(moved[0]))
            h *= np.clip(0.8 * (error + 1e-12) ** -0.125, 0.2, 5) if np.isfinite(error) else 0.25
        raise Unsupported("following the solution's derivatives takes too many steps")

    def _try(self, t: float, y: Any, h: float, stiff: bool) -> _Step | None:
        try:
            if stiff:
                return _implicit(self._slope, t, y, h, self.atol + self.rtol * abs(plain(y)), self._jacobians)
            return _explicit(self._slope, t, y, h, METHODS["DOP853"])
        except (ArithmeticError, ValueError, RuntimeError, AssertionError):  # a long step may leave the model's domain
            return None

    def _fastest(self, t: float, y: Any) -> float:
        """The rate of the fastest decay."""
        jacobian = self._jacobians(lambda x: self.f.func(t, x), y)
        if len(y) > 200:  # eigenvalues would cost more than the steps, and in diffusion the diagonal is near enough
            return float(-2 * np.min(jacobian.diagonal()))
        return float(-np.min(np.linalg.eigvals(jacobian.toarray()).real))

    def __call__(self, t: Any) -> Any:
        """The state at a time, or a column for each of several. They may be traced."""
        flat = np.ravel(t)
        if not self.terms:
            columns = self.states[0][:, None] * np.ones(len(flat))
        else:
            times = np.array(self.times)
            steps = np.clip(np.searchsorted(self.sign * times, self.sign * plain(flat)) - 1, 0, len(self.terms) - 1)
            used, which = np.unique(steps, return_inverse=True)
            x = ((flat - times[steps]) / np.diff(times)[steps])[:, None]
            terms, change = asarray([self.terms[i] for i in used]), 0
            for power in range(_TERMS - 1, 0, -1):
                change = (change + terms[:, power][which]) * x
            columns = np.transpose(asarray([self.states[i] for i in used])[which] + change)
        return columns if np.ndim(t) else columns[:, 0]

    def jumps(self) -> list[Step]:
        """The moving values that place a jump of `f`."""

        def arguments(t: float) -> tuple[float, Any]:
            i = int(np.clip(np.searchsorted(self.sign * np.array(self.times), self.sign * t), 1, len(self.terms)))
            x = (t - self.times[i - 1]) / (self.times[i] - self.times[i - 1])
            return t, (1 - x) * self.states[i - 1] + x * self.states[i]

        if not any(tests for tests, _ in self.f.seen.values()):
            return []
        for t, y in zip(self.times, self.states, strict=True):
            self.f(t, t, COPY(y))
        return self.f.jumps(self.times, arguments)
