"""Integrals of samples and of functions."""

from contextvars import ContextVar
from typing import Any

import numpy as np
from scipy import integrate

from diffmagic.core.nests import plain
from diffmagic.core.op import Unsupported, asarray, constant, is_live, step_of
from diffmagic.dispatch.effects import Function
from diffmagic.dispatch.registry import defines
from diffmagic.dispatch.routing import callback, traced
from diffmagic.rules.numpy.calculus import trapezoid
from diffmagic.rules.scipy import _boundary_values, _initial_values  # noqa: F401  (they register the ODE solvers)
from diffmagic.solvers.callbacks import Solve, solver
from diffmagic.solvers.implicit import right_to_order
from diffmagic.solvers.quadrature import integral
from diffmagic.solvers.switches import Losses, lost_jumps, read

_MISSED = "its value is not the integral; give it epsabs=0, and the points where the integrand changes quickly"
_INSIDE = ContextVar("inside an integrand", default=False)


def _samples(y: Any, x: Any, dx: Any, axis: Any) -> tuple[Any, Any]:
    """The samples and the widths between them, along the last axis."""
    y = np.moveaxis(asarray(y), constant(axis), -1)
    spacing = asarray(dx if x is None else x)
    if np.ndim(spacing) > 1:
        spacing = np.moveaxis(spacing, constant(axis), -1)
    return y, spacing * np.ones(y.shape[-1] - 1, y.real.dtype) if x is None else spacing[..., 1:] - spacing[..., :-1]


def _trapezoids(y: Any, h: Any) -> Any:
    return h * (y[..., 1:] + y[..., :-1]) / 2


def _parabolas(y: Any, h: Any) -> Any:
    """The area over each interval under the parabola through its pair of intervals. An odd last one looks back."""
    n = y.shape[-1] - 1
    if n < 2:
        return _trapezoids(y, h)
    slopes = (y[..., 1:] - y[..., :-1]) / h
    curvatures = (slopes[..., 1:] - slopes[..., :-1]) / (h[..., 1:] + h[..., :-1])
    return _trapezoids(y, h) - curvatures[..., np.minimum(np.arange(n) // 2 * 2, n - 2)] * h**3 / 6


def _running(areas: Any, axis: Any, initial: Any) -> Any:
    totals = np.cumsum(areas, -1)
    if initial is not None:
        initial = np.moveaxis(initial, constant(axis), -1) if np.ndim(initial) else initial
        totals = np.concatenate([np.zeros((*totals.shape[:-1], 1), totals.dtype), totals], -1) + initial
    return np.moveaxis(totals, -1, constant(axis))


defines(integrate.trapezoid)(trapezoid)


@defines(integrate.simpson)
def simpson(y: Any, x: Any = None, *, dx: Any = 1.0, axis: Any = -1) -> Any:
    return np.sum(_parabolas(*_samples(y, x, dx, axis)), -1)


@defines(integrate.cumulative_trapezoid)
def cumulative_trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1, initial: Any = None) -> Any:
    return _running(_trapezoids(*_samples(y, x, dx, axis)), axis, initial)


@defines(integrate.cumulative_simpson)
def cumulative_simpson(y: Any, *, x: Any = None, dx: Any = 1.0, axis: Any = -1, initial: Any = None) -> Any:
    return _running(_parabolas(*_samples(y, x, dx, axis)), axis, initial)


def _inside(func: Function, x: Any, inward: float) -> Any:
    """The integrand at a limit. If it makes a test, which may change just there, it is taken from within."""
    value, reading = read(func, x)
    return read(func, x + inward * max(abs(plain(x)), 1e-3))[0] if reading.steps else value


def _slivers(func: Function, ends: list[tuple[Any, int]]) -> Any:
    """The integrals between each moving limit and its value, by the midpoint rule; None if there is no value there."""
    try:
        total = sum(
            side * (end - plain(end)) * _inside(func, (end + plain(end)) / 2, -1e-13 * side) for end, side in ends
        )
    except (ArithmeticError, ValueError):
        return None
    return right_to_order(total, 2) if np.all(np.isfinite(plain(total))) else None


def _integral(solve: Solve, func: Function, value: Any) -> Any:
    """The formula for SciPy's `value`.

    An inner integral may be far off where it adds little. So it passes its exact value on, and the outermost is judged.
    """
    solve.exact, token = _INSIDE.get(), _INSIDE.set(True)
    try:
        total, size, jumps = _between_limits(solve, func)
    finally:
        _INSIDE.reset(token)
    if not solve.exact and np.max(abs(plain(total) - value)) > 1e-3 * np.max(np.abs(value)) + 1e-5 * size:
        raise Unsupported(_MISSED)
    return total + lost_jumps(solve, jumps)


def _between_limits(solve: Solve, func: Function) -> tuple[Any, float, Losses]:
    a, b = solve["a"], solve["b"]
    sign, (a, b) = (1, (a, b)) if plain(a) <= plain(b) else (-1, (b, a))
    points = [] if solve["points"] is None else [p for p in solve["points"] if plain(a) < plain(p) < plain(b)]
    points = sorted({plain(p): p for p in points}.values(), key=plain)
    if not points and np.isinf(plain(a)) and np.isinf(plain(b)):
        points = [0.0]
    tried = np.unique(solve.tried)
    tolerance = float(np.clip(solve["epsrel"], 1e-10, 1e-6))
    ends = [(end, side) for end, side in ((a, -1), (b, 1)) if is_live(end) and np.isfinite(plain(end))]
    width = 1.0 if np.isinf(plain(b) - plain(a)) else plain(b) - plain(a)
    # SciPy crowds towards a singular end. There the integrand has no value, so the rule's points move with the end.
    singular = any(np.any(abs(tried - plain(end)) < 1e-4 * width) for end, _ in ends) or solve["weight"] == "alg"
    slivers = None if singular else _slivers(func, ends)
    total, size, jumps = integral(
        func, [a, *points, b] if slivers is None else [plain(a), *points, plain(b)], tried, tolerance, solve.start
    )
    if slivers is None and jumps and (slivers := _slivers(func, ends)) is not None:  # it only seemed to move
        total, size, jumps = integral(func, [plain(a), *points, plain(b)], tried, tolerance, solve.start)
    return sign * (total if slivers is None else total + slivers), size, jumps


def _weighted(solve: Solve) -> Function:
    func, weight, w = solve.bound(solve["func"]), solve["weight"], solve["wvar"]

    def integrand(x: Any) -> Any:
        value = func(x)
        value = value if np.ndim(plain(value)) == 0 else np.ravel(value)[0]
        if weight in ("cos", "sin"):
            return value * getattr(np, weight)(w * x)
        if weight == "alg":
            return value * (x - solve["a"]) ** w[0] * (solve["b"] - x) ** w[1]
        if weight is not None:
            solve.sources += filter(None, [step_of(value)])
            raise Unsupported(f"the weight {weight!r} has no rule")
        return value

    return integrand


@solver(integrate.quad, "func")
def quad(solve: Solve, result: Any) -> Any:
    return (_integral(solve, _weighted(solve), result[0]),)


@solver(integrate.quad_vec, "f")
def quad_vec(solve: Solve, result: Any) -> Any:
    return (_integral(solve, solve.bound(solve["f"]), result[0]),)


@solver(integrate.fixed_quad, "func")
def fixed_quad(solve: Solve, result: Any) -> Any:
    nodes, weights = np.polynomial.legendre.leggauss(constant(solve["n"]))
    half = (solve["b"] - solve["a"]) / 2
    return (half * np.sum(weights * solve.bound(solve["func"])(solve["a"] + half * (nodes + 1)), -1),)


def _iterated(solve: Solve, result: Any) -> Any:
    """Integrals within integrals. The function takes the innermost variable first, and the limits take it last."""
    func = solve.bound(solve["func"])
    names = [pair for pair in (("a", "b"), ("gfun", "hfun"), ("qfun", "rfun")) if pair[0] in solve.given]

    def within(*outer: Any) -> Any:
        if len(outer) == len(names):
            return func(*reversed(outer))
        limits = (solve[name] for name in names[len(outer)])
        ends = [callback(end)(*outer) if callable(end) else end for end in limits]
        options = {"epsabs": solve["epsabs"], "epsrel": solve["epsrel"]}
        return traced(integrate.quad)(lambda x: within(*outer, x), *ends, **options)[0]

    return (within(),)


solver(integrate.dblquad, "func", "gfun", "hfun")(_iterated)
solver(integrate.tplquad, "func", "gfun", "hfun", "qfun", "rfun")(_iterated)
