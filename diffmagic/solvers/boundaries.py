"""Boundary value problems. Cubic collocation is repeated on finer meshes until its derivatives settle.

A mesh that suits a solution need not suit its derivatives: those may oscillate where the solution is flat.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from diffmagic.core.nests import plain
from diffmagic.core.op import COPY, Op, Unsupported
from diffmagic.core.tape import Step, open_tape, using
from diffmagic.dispatch.effects import Function
from diffmagic.solvers.implicit import Tangents, corrected, linearise
from diffmagic.solvers.jacobians import full_jacobians
from diffmagic.solvers.stretches import tests

_MOST_STEPS, _MOST_HALVINGS, _MOST_ENTRIES = 8, 10, 2**21
# Shares of the size of an entry of the state, or of its derivative:
_EXACT = 1e-10  # a Newton step that isn't worth taking
_FINEST, _COARSEST = 1e-7, 1e-3  # the range of the change that halving the mesh may make; the error is 15 times less
_SMALLEST_JUMP = 1e-6
_SINGULAR = "its solution is not isolated, or the slopes of its equations can't be followed"
_UNSOLVED = "its solution is far from the exact one\ntighten `tol`, or choose units in which the solution is near 1"

_SOLVE: Op = Op(
    "the collocation equations",
    lambda r, lu, trans: lu.solve(np.asarray(r, float), trans),
    [lambda g, out, r, lu, trans: _SOLVE(g, lu=lu, trans="N" if trans == "T" else "T")],
)


class Equations(NamedTuple):
    """y' = slopes(x, y, p), with a column for each x, and conditions(y at the start, y at the end, p) = 0."""

    slopes: Function
    conditions: Function


class Solution(NamedTuple):
    x: Any
    y: Any
    p: Any


def _halved(nodes: Any, middles: Any) -> Any:
    """The two in turns, along their last axis."""
    count = np.shape(nodes)[-1]
    places = np.arange(2 * count - 1)
    return np.concatenate([nodes, middles], -1)[..., places // 2 + count * (places % 2)]


def _sizes(y: Any, p: Any) -> Any:
    """The size of each entry of the state, and of `p`. One that is zero but for rounding borrows from the others."""
    sizes = np.concatenate([np.max(abs(y), 1), abs(p)])
    return sizes + 1e-5 * np.max(sizes)


def _gaps(one: Solution, other: Solution) -> Any:
    return np.concatenate([np.max(abs(one.y - other.y), 1), abs(one.p - other.p)])


class _Collocation:
    """The equations on one mesh, which may move. The unknowns are the state at one node after another, and then `p`."""

    def __init__(self, equations: Equations, x: Any, size: int) -> None:
        self._equations, self.x, self._size = equations, x, size
        self._h = x[1:] - x[:-1]
        self.middles = x[:-1] + self._h / 2

    def split(self, z: Any) -> Solution:
        end = self._size * len(self.x)
        return Solution(self.x, np.transpose(np.reshape(z[:end], (-1, self._size))), z[end:])

    def between(self, y: Any, p: Any) -> tuple[Any, Any]:
        """The slopes at the nodes, and the states halfway between them."""
        f = self._equations.slopes(self.x, y, p)
        return f, (y[:, 1:] + y[:, :-1]) / 2 - self._h / 8 * (f[:, 1:] - f[:, :-1])

    def residual(self, z: Any) -> Any:
        _, y, p = self.split(z)
        f, halfway = self.between(y, p)
        simpson = self._h / 6 * (f[:, :-1] + 4 * self._equations.slopes(self.middles, halfway, p) + f[:, 1:])
        mismatch = np.ravel(np.transpose(y[:, 1:] - y[:, :-1] - simpson))
        return np.concatenate([mismatch, self._equations.conditions(y[:, 0], y[:, -1], p)])

    def _slopes_jacobians(self, x: Any, y: Any, p: Any) -> Any:
        """At each point, the derivatives of the slopes of the state and `p` by both. `p` has slope zero."""
        n, still = self._size, np.zeros((len(x), len(p)))

        def slopes(rows: Any) -> Any:
            return np.hstack([np.transpose(self._equations.slopes(x, np.transpose(rows[:, :n]), rows[0, n:])), still])

        return full_jacobians(slopes, np.hstack([y.T, still + p]))[1]

    def _jacobian(self, z: Any) -> Any:
        (x, y, p), n = plain(self.split(z)), self._size
        nodes = self._slopes_jacobians(x, y, p)
        middles = self._slopes_jacobians(plain(self.middles), plain(self.between(y, p)[1]), p)
        h, unit = np.diff(x)[:, None, None], np.eye(n + len(p))
        left, right = (
            (sign * unit - h / 6 * (ends + middles @ (2 * unit - sign * h / 2 * ends)))[:, :n]
            for sign, ends in ((-1, nodes[:-1]), (1, nodes[1:]))
        )
        blocks = np.concatenate([left[..., :n], right[..., :n], left[..., n:] + right[..., n:]], 2)
        of_p = y.size + np.arange(len(p))
        columns = np.hstack([n * np.arange(len(h))[:, None] + np.arange(2 * n), np.tile(of_p, (len(h), 1))])
        outer = np.concatenate([np.arange(n), y.size - n + np.arange(n), of_p])
        ends = linearise(lambda v: self._equations.conditions(v[:n], v[n : 2 * n], v[2 * n :]), z[outer])[1]
        columns = np.concatenate([np.repeat(columns, n, 0), np.tile(outer, (len(ends), 1))])
        entries = np.concatenate([blocks.ravel(), ends.ravel()])
        return sparse.csr_array((entries, columns.ravel(), len(outer) * np.arange(len(z) + 1)), (len(z), len(z)))

    def solved(self, y: Any, p: Any, sizes: Any) -> Solution:
        """The moving solution, by Newton's steps from a guess."""
        z = np.concatenate([y.T.ravel(), p])
        probe = np.random.default_rng(0).uniform(1, 2, len(z))
        for _ in range(_MOST_STEPS):
            matrix, (first, (pulled,)) = self._jacobian(z), linearise(self.residual, z, probe[None])
            if not np.all(abs(probe @ matrix - pulled) <= 1e-8 * (probe @ abs(matrix))):
                raise Unsupported("its function mixes the columns, or has no finite slope")
            try:
                lu = splu(matrix.tocsc())
            except RuntimeError:
                raise Unsupported(_SINGULAR) from None
            step = lu.solve(plain(first))
            change = _sizes(*self.split(step)[1:])
            if np.all(change <= _EXACT * sizes):
                break
            z = z - step
        else:
            if not np.all(change <= _FINEST * sizes):
                raise Unsupported(_UNSOLVED)
            z = z + step
        return self.split(corrected(self.residual, z, first, lambda r: _SOLVE(r, lu=lu, trans="N")))


def follow_boundary_problem(equations: Equations, found: Solution, tolerance: float, share: float) -> Solution:
    """The moving solution, on a mesh that halves that of `found` once or more.

    `found` has a solver's plain answer, which must be right to a `share` of its size, on a mesh that may move.
    """
    (x, y, p), tape, tangents = found, open_tape(), Tangents()
    sizes, coarse, error = _sizes(y, p), None, np.inf
    for _ in range(_MOST_HALVINGS):
        start = tape.size
        mesh = _Collocation(equations, found.x, len(y))
        while len(mesh.x) < len(x):  # from the given mesh each time, so that its nodes move in the same way
            mesh = _Collocation(equations, _halved(mesh.x, mesh.middles), len(y))
        solution = mesh.solved(y, p, sizes)
        states = _halved(solution.y, mesh.between(solution.y, solution.p)[1])
        moves = tangents.push(start, COPY(np.concatenate([np.ravel(states), solution.p])))
        fine = Solution(None, moves[: np.size(states)].reshape(np.shape(states)), moves[np.size(states) :])
        if coarse is not None:
            gaps = _gaps(coarse, fine._replace(y=fine.y[:, ::2]))
            error = np.max(gaps / (_sizes(fine.y, fine.p) + 1e-6 * sizes + 1e-300))
            if error <= np.clip(tolerance, _FINEST, _COARSEST) or np.size(states) * len(sizes) > _MOST_ENTRIES:
                break
        coarse, (x, y, p) = fine, plain((_halved(mesh.x, mesh.middles), states, solution.p))
    exact = Solution(None, plain(solution.y)[:, :: (len(solution.x) - 1) // (len(found.x) - 1)], plain(solution.p))
    vanishing = _sizes(exact.y, exact.p) <= _FINEST * sizes  # then the solver's answer is all error, however small
    if not np.all((_gaps(exact, found) <= share * sizes) | (vanishing & (sizes <= tolerance))):
        raise Unsupported(_UNSOLVED)
    if not error <= _COARSEST:
        raise Unsupported("its derivatives don't settle as the mesh is refined")
    return solution


def moving_jumps(slopes: Function, x: Any, states: Function) -> list[Step]:
    """The moving values that `slopes(x, y)` compares, if it jumps along the solution. `states` gives that, plain."""
    start = open_tape().size
    scale = np.max(abs(plain(slopes(x, states(x)))), 1)[:, None, None] + 1e-300
    compared = [parent for step in tests(start) for parent in step.parents if parent is not None]
    if not compared:
        return []
    left, width = plain(x)[:-1], np.diff(plain(x))
    with using(None):
        for _ in range(16):  # go into the quarter of each interval whose change is least like the others
            points = np.ravel(left[:, None] + width[:, None] * np.linspace(0, 1, 5))
            changes = np.diff(np.reshape(plain(slopes(points, plain(states(points)))), (len(scale), -1, 5))) / scale
            odd = np.max(abs(changes - np.median(changes, 2, keepdims=True)), 0)
            left, width = left + np.argmax(odd, 1) * width / 4, width / 4
    return compared if np.max(odd) > _SMALLEST_JUMP else []
