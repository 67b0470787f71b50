"""`solve_bvp`."""

import copy
from functools import partial
from typing import Any

import numpy as np
from scipy import integrate

from diffmagic.core.adoption import Proxy
from diffmagic.core.nests import plain
from diffmagic.core.op import COPY, Unsupported, asarray, fresh
from diffmagic.dispatch.effects import unfollowed, untraced
from diffmagic.dispatch.foreign import answering
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.routing import callback, traced
from diffmagic.solvers.boundaries import Equations, Solution, follow_boundary_problem, moving_jumps
from diffmagic.solvers.callbacks import Solve, solver
from diffmagic.solvers.roots import NEAR, NEAR_ANYWAY, unconverged

_JUMP = "its function jumps at a point that moves\nsmooth the jump, or solve for the two sides as one larger system"


class _Curve(Proxy):
    """SciPy's piecewise polynomial, which gives every value, and a finer one that gives the gradients."""

    def __init__(self, solve: Solve, original: Any, fine: Any, nodes: Any, missing: Any) -> None:
        self._solve, self._original, self._fine, self._nodes, self._missing = solve, original, fine, nodes, missing

    def __deepcopy__(self, memo: Any = None) -> "_Curve":
        return _Curve(self._solve, copy.deepcopy(self._original), self._fine, self._nodes, self._missing)

    __copy__ = __deepcopy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._original.__reduce_ex__(protocol)

    def _parts(self) -> Any:
        return self._fine, self._missing

    def _method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        value = untraced(getattr(self._original, name), *args, **kwargs)
        if not self._solve.is_current():
            return value
        formula = traced(getattr(type(self._original), name))(self._fine, *args, **kwargs)
        if type(value) is type(self._original):
            return _Curve(self._solve, value, formula, self._nodes, self._missing)
        return self._solve.attach(formula + self._missing, value, "")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method("__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("derivative", "antiderivative", "integrate"):
            return partial(self._method, name)
        found, why = getattr(self._original, name), f"`.sol.{name}` has no rule"
        if name == "x" and self._solve.is_current():
            return tie(self._nodes, found.copy())
        if callable(found):
            return lambda *args, **kwargs: unfollowed(found, args, kwargs, why, self._parts())
        if not isinstance(found, np.ndarray):
            return found
        return unfollowed(answering(integrate.solve_bvp, found.copy()), (self,), {}, why)


def _own(x: Any) -> Any:
    """A copy that a callback may write to."""
    return fresh(x.copy()) if type(x) is np.ndarray else COPY(x)


def _equations(solve: Solve, start: Any, unknown: bool) -> Equations:
    """`start` is the interval's, where the singular term `S @ y / (x - start)` has its pole."""
    fun, bc = callback(solve["fun"]), callback(solve["bc"])

    def call(func: Any, a: Any, b: Any, p: Any) -> Any:
        return 1.0 * asarray(func(*map(_own, (a, b, p) if unknown else (a, b))))

    def singular(x: Any, y: Any, p: Any) -> Any:
        f, s, pole = call(fun, x, y, p), asarray(solve["S"]), plain(x) == plain(start)
        limit = np.linalg.pinv(np.eye(len(s)) - s) @ f[:, :1]
        return np.where(pole, limit, f + s @ y / np.where(pole, 1.0, x - start))

    return Equations(partial(call, fun) if solve["S"] is None else singular, partial(call, bc))


def _nodes(given: Any, x: Any) -> Any:
    """The final mesh `x`. SciPy adds nodes at fixed shares of the given intervals, so they move with those."""
    edges = plain(given)
    piece = np.minimum(np.searchsorted(edges, x, "right"), len(edges) - 1) - 1
    share, moves = (x - edges[piece]) / np.diff(edges)[piece], given - edges
    return x + moves[piece] * (1 - share) + moves[piece + 1] * share


@solver(integrate.solve_bvp, "fun", "bc")
def solve_bvp(solve: Solve, result: Any) -> Any:
    from scipy.interpolate import CubicHermiteSpline  # SciPy has just imported it too

    x = _nodes(1.0 * asarray(solve["x"]), result.x)
    equations = _equations(solve, x[0], result.p is not None)
    found = Solution(x, result.y, np.zeros(0) if result.p is None else result.p)
    # Call both, so that a report names all that they depend on.
    np.sum(equations.slopes(*found)) + np.sum(equations.conditions(found.y[:, 0], found.y[:, -1], found.p))
    if np.iscomplexobj(result.y):
        raise Unsupported("a complex solution has no rule\nsolve for its real and imaginary parts")
    with unconverged("" if result.success else result.message):
        exact = follow_boundary_problem(equations, found, plain(solve["tol"]), NEAR if result.success else NEAR_ANYWAY)
    slopes = equations.slopes(*exact)
    curve = traced(CubicHermiteSpline)(exact.x, exact.y, slopes, axis=1)
    jumps = moving_jumps(
        lambda x, y: equations.slopes(x, y, exact.p),
        exact.x,
        lambda x: exact.y if x is exact.x else plain(curve)(x),
    )
    missing = solve.lost(0.0, _JUMP, jumps) if jumps else 0.0
    every = (len(exact.x) - 1) // (len(x) - 1)
    return {
        "x": x,
        "y": exact.y[:, ::every] + missing,
        "yp": slopes[:, ::every] + missing,
        "p": None if result.p is None else exact.p + missing,
        "sol": _Curve(solve, result.sol, curve, x, missing),
    }
