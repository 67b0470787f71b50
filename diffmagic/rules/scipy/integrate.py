"""Integrals of samples and of functions, and initial value problems."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import integrate

from diffmagic.core.dispatch import callback, traced
from diffmagic.core.op import COPY, Unsupported, asarray, constant, is_live, step_of
from diffmagic.core.registry import defines
from diffmagic.core.tape import Step, state
from diffmagic.core.values import Counterpart, plain
from diffmagic.rules.scipy._callbacks import Solve, solver
from diffmagic.rules.scipy._implicit import follow_root, right_to_order
from diffmagic.rules.scipy._quadrature import integral
from diffmagic.rules.scipy._stepping import METHODS, Trajectory

Function = Callable[..., Any]
_JUMP = "its callback jumps at a point that moves; integrate up to that point and on from it in two calls"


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


@defines(integrate.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    return np.sum(_trapezoids(*_samples(y, x, dx, axis)), -1)


@defines(integrate.simpson)
def simpson(y: Any, x: Any = None, *, dx: Any = 1.0, axis: Any = -1) -> Any:
    return np.sum(_parabolas(*_samples(y, x, dx, axis)), -1)


@defines(integrate.cumulative_trapezoid)
def cumulative_trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1, initial: Any = None) -> Any:
    return _running(_trapezoids(*_samples(y, x, dx, axis)), axis, initial)


@defines(integrate.cumulative_simpson)
def cumulative_simpson(y: Any, *, x: Any = None, dx: Any = 1.0, axis: Any = -1, initial: Any = None) -> Any:
    return _running(_parabolas(*_samples(y, x, dx, axis)), axis, initial)


def _jump(solve: Solve, sources: list[Step]) -> Any:
    """A zero that stands for the term that a moving jump adds to the gradient."""
    return solve.lost(0.0, _JUMP, sources) if any(step.live for step in sources) else 0.0


def _slivers(func: Function, ends: list[tuple[Any, int]]) -> Any:
    """The integrals between each moving limit and its value, by the midpoint rule; None if there is no value there."""
    try:
        total = sum(side * (end - plain(end)) * func((end + plain(end)) / 2) for end, side in ends)
    except (ArithmeticError, ValueError):
        return None
    return right_to_order(total, 2) if np.all(np.isfinite(plain(total))) else None


def _integral(solve: Solve, func: Function, value: Any) -> Any:
    """The integral between the call's limits."""
    a, b = solve["a"], solve["b"]
    sign, (a, b) = (1, (a, b)) if plain(a) <= plain(b) else (-1, (b, a))
    points = [] if solve["points"] is None else [p for p in solve["points"] if plain(a) < plain(p) < plain(b)]
    points = sorted({plain(p): p for p in points}.values(), key=plain)
    if not points and np.isinf(plain(a)) and np.isinf(plain(b)):
        points = [0.0]
    tried = np.unique([call[0] for call in solve.calls if call])
    tolerance = float(np.clip(solve["epsrel"], 1e-10, 1e-6))
    ends = [(end, side) for end, side in ((a, -1), (b, 1)) if is_live(end) and np.isfinite(plain(end))]
    width = 1.0 if np.isinf(plain(b) - plain(a)) else plain(b) - plain(a)
    # SciPy crowds towards a singular end. There the integrand has no value, so the rule's points move with the end.
    singular = any(np.any(abs(tried - plain(end)) < 1e-4 * width) for end, _ in ends) or solve["weight"] == "alg"
    slivers = None if singular else _slivers(func, ends)
    total, jumps = integral(
        func, [a, *points, b] if slivers is None else [plain(a), *points, plain(b)], tried, tolerance
    )
    if slivers is None and jumps and (slivers := _slivers(func, ends)) is not None:  # it only seemed to move
        total, jumps = integral(func, [plain(a), *points, plain(b)], tried, tolerance)
    total = total if slivers is None else total + slivers
    if np.max(abs(sign * plain(total) - value)) > 1e-3 * np.max(np.abs(value)) + 100 * solve["epsabs"]:
        raise Unsupported("its value is not the integral; give it the points where the integrand changes quickly")
    return sign * total + _jump(solve, jumps)


def _weighted(solve: Solve) -> Function:
    func, weight, w = solve.bound(solve["func"]), solve["weight"], solve["wvar"]

    def integrand(x: Any) -> Any:
        value = func(x)
        value = value if np.ndim(value) == 0 else np.ravel(value)[0]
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


class _Solution:
    """The traced solution of an initial value problem, whose start and initial state may move too."""

    def __init__(self, solve: Solve, f: Function, t0: Any, y0: Any, end: float, tolerances: Any, stiff: bool) -> None:
        y0 = np.ravel(asarray(y0))
        y0 = y0 * np.ones(1, np.result_type(y0.dtype, float))
        self.solve, self.tolerances, start = solve, tolerances, float(plain(t0))

        def slope(t: Any, y: Any) -> Any:
            value = f(t, y)
            return value if np.shape(value) == y0.shape else np.broadcast_to(np.ravel(value), y0.shape)

        if is_live(t0):  # one midpoint step, of length zero, leads from the moving start to the fixed one
            h = start - t0
            y0 = right_to_order(y0 + h * slope(t0 + h / 2, y0 + h / 2 * slope(t0, COPY(y0))), 2)
        tried = [call[0] for call in solve.calls if call]
        self.path = Trajectory(slope, (start, float(end)), y0, tried, tolerances, stiff)

    def march(self, wanted: Any | None, mesh: Any = None, method: str = "") -> None:
        self.path.solve(wanted, mesh, method)
        self.jump = _jump(self.solve, self.path.jumps())

    def __call__(self, t: Any) -> Any:
        return self.path(asarray(t)) + self.jump

    def checked(self, t: Any, value: Any) -> Any:
        """The columns at times `t`. If SciPy's `value` is far from them, their gradient says little about it."""
        found, (rtol, atol) = self(t), self.tolerances
        durations = abs(np.diff(plain(t), prepend=self.path.span[0])) + 1e-300
        gap = np.average(abs(plain(found) - value), axis=1, weights=durations)
        size = np.max(np.abs(plain(self.path.states)), axis=0)
        if np.all(gap <= np.clip(1e4 * rtol, 1e-4, 0.02) * size + 1e3 * atol):
            return found
        self.solve.note_sources()
        return found + self.solve.lost(0.0, "its solution is far from the exact one; tighten rtol and atol")


class _Dense(Counterpart):
    """The `sol` of `solve_ivp(..., dense_output=True)`."""

    def __init__(self, solution: _Solution, original: Any) -> None:
        self._solution, self._original = solution, original

    def _plain(self) -> Any:
        return self._original

    def _parts(self) -> Any:
        return self._solution.path.states[-1], self._solution.jump

    def __call__(self, t: Any) -> Any:
        value, solve = self._original(plain(t)), self._solution.solve
        return solve.attach(self._solution(t), value, "") if state.tape is solve.tape else value

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._original, name)
        return traced(lambda _: found)(self) if name == "interpolants" else found


@solver(integrate.odeint, "func")
def odeint(solve: Solve, result: Any) -> Any:
    func, t = solve.bound(solve["func"]), asarray(solve["t"])
    f = func if solve["tfirst"] else lambda t, y: func(y, t)
    tolerances = [1.49012e-8 if solve[name] is None else np.asarray(constant(solve[name])) for name in ("rtol", "atol")]
    solution = _Solution(solve, f, t[0], solve["y0"], plain(t)[-1], tolerances, True)
    solution.march(plain(t))
    several = isinstance(result, tuple)
    rows = np.transpose(solution.checked(t, (result[0] if several else result).T))
    return (rows,) if several else rows


@solver(integrate.solve_ivp, "fun", "events", spread=True)
def solve_ivp(solve: Solve, result: Any) -> Any:
    func, options, (t0, t1) = solve.bound(solve["fun"]), solve["options"] or {}, solve["t_span"]
    f = (lambda t, y: func(t, y[:, None])) if solve["vectorized"] else func
    events = solve["events"]
    events = [] if events is None else [events] if callable(events) else events
    found = [time for times in result.t_events or () for time in times]
    end = plain(t1) if result.status == 0 else max([*found, *result.t, plain(t0)], key=lambda t: abs(t - plain(t0)))
    tolerances = [np.asarray(constant(options.get(name, usual))) for name, usual in (("rtol", 1e-3), ("atol", 1e-6))]
    method = getattr(solve["method"], "__name__", solve["method"])
    solution = _Solution(solve, f, t0, solve["y0"], end, tolerances, method not in METHODS)
    mesh = None
    if method in METHODS and np.max(tolerances[0]) > 1e-7 and end != plain(t0):
        pieces = (result.sol or solve.again(dense_output=True).sol).interpolants
        mesh = [pieces[0].t_old, *(piece.t for piece in pieces)]
    solution.march(None if solve["dense_output"] else np.array([*result.t, *found]), mesh, method)

    formulas: dict[str, Any] = {"sol": result.sol and _Dense(solution, result.sol)}
    moments = {float(plain(t1)): t1, float(plain(t0)): t0}
    if events:
        formulas |= {"t_events": [], "y_events": []}
    slack = np.max(tolerances[0]) * abs(end - plain(t0))
    for event, times in zip(map(solve.bound, events), result.t_events or (), strict=True):
        roots = [_event_time(solve, lambda t, event=event: event(t, solution(t)), time, slack) for time in times]
        moments |= dict(zip(times, roots, strict=True))
        formulas["t_events"].append(asarray(roots))
        formulas["y_events"].append(np.transpose(solution(roots)) if roots else np.zeros(0))
    if len(result.t):
        # The steps that SciPy chose count as constants, but the first and the last are the span's ends.
        ends = [moments.get(time, time) for time in result.t[[0, -1]]]
        t = [ends[0], *result.t[1:-1], ends[1]] if solve["t_eval"] is None else solve["t_eval"]
        formulas["t"] = asarray(t)[: len(result.t)]
        formulas["y"] = solution.checked(formulas["t"], result.y)
    return formulas


def _event_time(solve: Solve, condition: Function, time: float, slack: float) -> Any:
    try:
        return follow_root(condition, time, slack)
    except Unsupported:
        solve.note_sources()
        return solve.lost(time, "its event function doesn't cross zero at a slope")
