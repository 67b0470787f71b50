"""Traced steps for stiff ODEs: collocation at the six Radau points, which damps fast modes."""

from typing import Any

import numpy as np
from numpy.polynomial import legendre, polynomial
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import splu

from diffmagic.core.nests import plain
from diffmagic.core.op import COPY, Op, fresh
from diffmagic.core.tape import using
from diffmagic.dispatch.effects import Function
from diffmagic.solvers.implicit import corrected
from diffmagic.solvers.jacobians import Blocks, SparseJacobians
from diffmagic.solvers.stages import TERMS, TimeStep, combination, slopes_at

# The unknowns are the changes of state at the points.
_POINTS = (np.sort(legendre.legroots([0, 0, 0, 0, 0, -1, 1]).real) + 1) / 2
_FIT = np.pad(np.linalg.inv(np.vander(_POINTS, 7, increasing=True)[:, 1:]), ((1, TERMS - 7), (0, 0)))
_COLLOCATE = np.linalg.inv(np.vander(_POINTS, 6, increasing=True) @ polynomial.polyder(_FIT)[:6])
_DAMPING = 0.2
_MOST_DENSE = 150  # equations

# A step's rows are its first state, the six changes and its error.
_ENDS = np.array([[1.0, 0, 0, 0, 0, 0, 1, 0], [0, 0, 0, 0, 0, 0, 0, 1], [0] * 8])
_POWERS = np.column_stack([np.eye(TERMS)[0], _FIT, np.zeros(TERMS)])


class _Factors:
    """Of the identity, less weights[i, j] times the Jacobian j in each block (i, j). One Jacobian may stand for all."""

    def __init__(self, weights: Any, jacobians: Blocks) -> None:
        self.size = size = len(weights) * jacobians.size
        corners = np.arange(0, size, jacobians.size)[:, None]
        rows, columns = corners[:, None] + jacobians.rows, corners + jacobians.columns
        entries = -weights[:, :, None] * jacobians.entries
        self._sparse = None
        if size > _MOST_DENSE:
            diagonal = np.arange(size)
            places = [np.append(np.broadcast_to(index, entries.shape), diagonal) for index in (rows, columns)]
            self._sparse = splu(sparse.csc_array((np.append(entries, np.ones(size)), tuple(places)), (size, size)))
            return
        matrix = np.eye(size)
        matrix[rows, columns] += entries
        self._lu, self._pivots, singular = lapack.dgetrf(matrix)
        if singular:
            raise ZeroDivisionError("the step's equations are singular")

    def solve(self, columns: Any, transposed: bool = False) -> Any:
        if self._sparse is None:
            return lapack.dgetrs(self._lu, self._pivots, columns, transposed)[0]
        return self._sparse.solve(columns, "T" if transposed else "N")

    def __call__(self, r: Any) -> Any:
        return _LINEAR(r, factors=self, transposed=False)


def _solved(r: Any, factors: _Factors, transposed: bool) -> Any:
    """`r` is one right-hand side in any shape, or has a leading axis of them."""
    return factors.solve(r.reshape(-1, factors.size).T, transposed).T.reshape(r.shape).copy()


_LINEAR: Op = Op(
    "an implicit step",
    _solved,
    [lambda g, out, r, factors, transposed: _LINEAR(g, factors=factors, transposed=not transposed)],
    push=lambda tangents, out, args, **options: _LINEAR(tangents[0], **options),
)


class Collocation:
    """The steps of one solution of y' = f(t, y), for `size` unknowns."""

    def __init__(self, f: Function, plain_f: Function, size: int) -> None:
        self.f, self._plain_f, self.size = f, plain_f, size
        self._jacobians = SparseJacobians(size)
        self._known: dict[float, Blocks] = {}  # the Jacobians at the two ends of the latest step

    def _jacobian(self, t: float, y: Any) -> Blocks:
        return self._jacobians(lambda states: slopes_at(self.f, [t], states), y[None])[1]

    def decay(self, t: float, y: Any, h: float) -> float:
        """By how many factors of e the fastest mode decays in the time `h`, which may be negative."""
        _, rows, columns, (entries,) = self._jacobian(t, y)
        if self.size > 200:  # eigenvalues would cost more than the steps, and in diffusion the diagonal is near enough
            return float(-2 * np.min(h * entries[rows == columns], initial=0))
        matrix = np.zeros((self.size, self.size))
        matrix[rows, columns] = h * entries
        return float(-np.min(np.linalg.eigvals(matrix).real))

    def step(self, t: float, after: float, before: TimeStep, scale: Any) -> TimeStep | None:
        """The step that follows `before`. None if Newton's method doesn't converge."""
        h, y = after - t, before.state()
        times, weights = (t + h * _POINTS).tolist(), h * _COLLOCATE
        initial = self._known.get(t) or self._jacobian(t, plain(y))
        self._known = {t: initial}
        with using(None):
            z = self._newton(times, plain(y), weights, _Factors(weights, initial), scale)
        if z is None:
            return None
        slopes, jacobians = self._jacobians(lambda z: slopes_at(self.f, times, y + z), z)
        self._known[after] = jacobians._replace(entries=jacobians.entries[-1:])

        def residual(z: Any) -> Any:
            return z - combination(weights, slopes_at(self.f, times, y + z))

        z = corrected(residual, z, z - combination(weights, slopes), _Factors(weights, jacobians))
        # The error is the defect at the start of the step. Fast modes forget theirs, which the filter reflects.
        defect = slopes_at(self.f, [t], COPY(y)[None]) * (_DAMPING * h) - combination(_DAMPING * _FIT[1:2], z)
        rows = fresh(np.zeros((8, self.size)))
        rows[0], rows[1:7], rows[7:] = y, z, _Factors(np.array([[_DAMPING * h]]), initial)(defect)
        return TimeStep(rows, _ENDS, None, _POWERS)

    def _newton(self, times: list[float], y: Any, weights: Any, factors: _Factors, scale: Any) -> Any:
        z, before = np.zeros((6, self.size)), np.inf
        for _ in range(25):
            change = factors.solve((z - weights.dot(slopes_at(self._plain_f, times, y + z))).ravel()).reshape(z.shape)
            z, size = z - change, (abs(change) / (scale + 1e-12 * abs(z))).max()
            if not 1e-3 < size < before:
                break
            before = size
        return z if size < 0.1 else None
