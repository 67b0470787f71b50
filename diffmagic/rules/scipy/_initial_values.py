"""`odeint` and `solve_ivp`."""

import contextlib
from typing import Any

import numpy as np
from scipy import integrate

from diffmagic.core.adoption import Proxy
from diffmagic.core.nests import plain
from diffmagic.core.op import COPY, Unsupported, asarray, constant, is_live
from diffmagic.dispatch.effects import Function
from diffmagic.dispatch.routing import callback, traced
from diffmagic.solvers.callbacks import Solve, solver, spread
from diffmagic.solvers.explicit import METHODS
from diffmagic.solvers.implicit import right_to_order, sensitivity
from diffmagic.solvers.roots import Newton
from diffmagic.solvers.stages import slopes_at
from diffmagic.solvers.stepping import Trajectory
from diffmagic.solvers.switches import lost_jumps

_DRIFT = (
    "its solution has drifted from the exact one\n"
    "tighten the solver's tolerances, as in rtol=1e-8, with an atol far below the solution's size"
)
_HARMLESS, _HARMFUL = 1e-4, 1e-2  # mean errors of SciPy's solution, relative to its size
_SHIFT = 0.02  # the share of a gradient that an error between those two may change


class _Solution:
    """The traced solution of an initial value problem, whose start and initial state may move too."""

    def __init__(
        self, solve: Solve, bind: Function, t0: Any, y0: Any, end: float, tolerances: Any, stiff: bool
    ) -> None:
        """`bind` makes f(t, y) from the further arguments."""
        f, plain_f = bind(solve["args"] or ()), bind(solve.plain_args)
        y0 = np.ravel(asarray(y0))
        y0 = y0 * np.ones(1, np.result_type(y0.dtype, float))
        self.solve, self.atol, start = solve, tolerances[1], float(plain(t0))
        if is_live(t0):  # one midpoint step, of length zero, leads from the moving start to the fixed one
            h = start - t0
            middle = y0 + h / 2 * slopes_at(f, [t0], COPY(y0)[None])
            y0 = right_to_order(y0 + h * slopes_at(f, [t0 + h / 2], middle)[0], 2)
        self.path = Trajectory(f, plain_f, (start, float(end)), y0, solve.tried, tolerances, stiff)

    def march(self, wanted: Any | None, t: Any, found: Any, own_steps: Function | None = None) -> None:
        """Solve for the times `wanted`, and report it if SciPy's columns `found` at times `t` are far from the result.

        The loss is made from SciPy's values, so exact derivatives don't give its gradient once those have drifted.
        `own_steps` gives SciPy's mesh and method, whose derivatives at least drift along with the values.
        """
        self.path.solve(wanted, np.max(np.abs(found), axis=1) if len(t) else 0)
        self.missing = lost_jumps(self.solve, self.path.losses)
        if len(t) and not self._is_near(t, found):
            if own_steps is not None and not self.path.corners:
                self.path.repeat(*own_steps())
            self.solve.note_sources()
            self.missing = self.missing + self.solve.lost(0.0, _DRIFT)

    def _is_near(self, t: Any, found: Any) -> bool:
        """A small lag does harm too where derivatives grow and their terms cancel. A sum of squares tests for that."""
        columns, durations = self.path(t, []), abs(np.diff(t, prepend=self.path.span[0])) + 1e-300
        exact, size = plain(columns), np.max(np.abs(self.path.states), axis=0) + 1e-150
        negligible = np.minimum(10 * self.atol, _HARMLESS * np.max(size))  # `atol` may dwarf the whole solution
        gap = np.max((np.average(abs(found - exact), axis=1, weights=durations) - negligible) / size)
        if not _HARMLESS < gap < _HARMFUL:
            return bool(gap <= _HARMLESS)
        weights = np.outer(np.linspace(1, 2, len(size)) / size**2, durations)  # uneven, as a norm may be conserved
        shift, slope = (
            sensitivity(self.solve.start, [(columns, np.conj(y) * weights)]) for y in (found - exact, exact)
        )
        return shift <= _SHIFT * slope

    def __call__(self, t: Any, fixed: Any = ...) -> Any:
        return self.path(asarray(t), fixed) + self.missing


class _Dense(Proxy):
    """The `sol` of `solve_ivp(..., dense_output=True)`."""

    def __init__(self, solution: _Solution, original: Any) -> None:
        self._solution, self._original = solution, original

    def __deepcopy__(self, memo: Any = None) -> "_Dense":
        return _Dense(self._solution, self._original)

    __copy__ = __deepcopy__

    def _parts(self) -> Any:
        return self._solution.path.terms, self._solution.missing

    def __call__(self, t: Any) -> Any:
        value, solve = self._original(plain(t)), self._solution.solve
        return solve.attach(self._solution(t), value, "") if solve.is_current() else value

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._original, name)
        return traced(lambda _: found)(self) if name == "interpolants" else found


@solver(integrate.odeint, "func", pack=lambda extra: extra)
def odeint(solve: Solve, result: Any) -> Any:
    func, t = callback(solve["func"]), asarray(solve["t"])

    def bind(extra: Any) -> Function:
        return (lambda t, y: func(t, y, *extra)) if solve["tfirst"] else lambda t, y: func(y, t, *extra)

    tolerances = [1.49012e-8 if solve[name] is None else np.asarray(constant(solve[name])) for name in ("rtol", "atol")]
    solution = _Solution(solve, bind, t[0], solve["y0"], plain(t)[-1], tolerances, True)
    several = isinstance(result, tuple)
    solution.march(plain(t), plain(t), (result[0] if several else result).T)
    rows = np.transpose(solution(t))
    return (rows,) if several else rows


@solver(integrate.solve_ivp, "fun", "events", pack=spread)
def solve_ivp(solve: Solve, result: Any) -> Any:
    func = callback(solve["fun"])

    def bind(extra: Any) -> Function:
        if solve["vectorized"]:
            return lambda t, y: np.reshape(asarray(func(t, np.reshape(y, (len(y), -1)), *extra)), np.shape(y))
        return lambda t, y: func(t, y, *extra)

    options, (t0, t1) = solve["options"] or {}, solve["t_span"]
    events = solve["events"]
    events = [] if events is None else [events] if callable(events) else events
    found = [time for times in result.t_events or () for time in times]
    end = plain(t1) if result.status == 0 else max([*found, *result.t, plain(t0)], key=lambda t: abs(t - plain(t0)))
    tolerances = [np.asarray(constant(options.get(name, usual))) for name, usual in (("rtol", 1e-3), ("atol", 1e-6))]
    method = next((name for name in METHODS if solve["method"] in (name, getattr(integrate, name))), "")
    solution = _Solution(solve, bind, t0, solve["y0"], end, tolerances, method not in METHODS)

    def own_steps() -> tuple[list[float], str]:
        pieces = (result.sol or solve.again(dense_output=True).sol).interpolants
        return [pieces[0].t_old, *(piece.t for piece in pieces)], method

    wanted = None if solve["dense_output"] else np.array([*result.t, *found])
    solution.march(wanted, result.t, result.y, own_steps if method in METHODS else None)

    formulas: dict[str, Any] = {"sol": result.sol and _Dense(solution, result.sol)}
    moments = {float(plain(t1)): t1, float(plain(t0)): t0}
    if events:
        formulas |= {"t_events": [], "y_events": []}
    slack = (1e-3 + 10 * np.max(tolerances[0])) * abs(end - plain(t0))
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
        formulas["y"] = solution(formulas["t"], [-1] if solve["t_eval"] is None else ...)
    return formulas


def _event_time(solve: Solve, condition: Function, time: float, slack: float) -> Any:
    with contextlib.suppress(Unsupported):
        newton = Newton(condition, time)
        if abs(newton.step) <= slack:
            return newton.root()
    solve.note_sources()
    return solve.lost(time, "its event function doesn't cross zero at a slope")
