"""Roots, fixed points and minima. Each moves so that its equations stay solved."""

from typing import Any

import numpy as np
from scipy import optimize

from diffmagic.core.op import COPY, Unsupported, asarray
from diffmagic.dispatch.effects import Function
from diffmagic.dispatch.routing import callback
from diffmagic.solvers.callbacks import Solve, solver, spread
from diffmagic.solvers.roots import follow_minimum, follow_root

# Where a full output is a tuple with a status code: the code's place, and those that mean success.
_CODES = {
    "fsolve": (2, (1,)),
    "fmin": (4, (0,)),
    "fminbound": (2, (0,)),
    "leastsq": (-1, (1, 2, 3, 4)),
}


def _failure(solve: Solve, result: Any) -> str:
    """What the solver says if it has failed."""
    if solve.name in _CODES and isinstance(result, tuple):
        place, good = _CODES[solve.name]
        message = next((part for part in result if isinstance(part, str)), f"its status is {result[place]}")
        return "" if result[place] in good else " ".join(message.split())
    report = result[1] if type(result) is tuple else result
    if np.all(getattr(report, "success", getattr(report, "converged", True))):
        return ""
    return " ".join(str(getattr(report, "message", getattr(report, "flag", "some entries failed"))).split())


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def _like(result: Any, *parts: Any) -> Any:
    """The formula for a result that is either one value, or a tuple that starts with `parts`."""
    return parts if isinstance(result, tuple) else parts[0]


def _valued(solve: Solve, name: str, with_slopes: bool) -> Function:
    """A callback's value, if it may return its derivatives as well."""
    if not with_slopes:
        return solve.bound(solve[name])
    func = callback(solve[name])
    return solve.bound(lambda *args: func(*args)[0])


def _bracketed(solve: Solve, result: Any) -> Any:
    root = follow_root(solve.bound(solve["f"]), _first(result), _failure(solve, result))
    return _like(result, root, {"root": root})


for _func in (optimize.brentq, optimize.brenth, optimize.bisect, optimize.ridder, optimize.toms748):
    solver(_func, "f")(_bracketed)


@solver(optimize.newton, "func", pack=spread)
def newton(solve: Solve, result: Any) -> Any:
    x = _first(result)
    root = follow_root(solve.bound(solve["func"]), x, _failure(solve, result), separate=True)
    return _like(result, root, None if np.ndim(x) else {"root": root})


@solver(optimize.root_scalar, "f")
def root_scalar(solve: Solve, result: Any) -> Any:
    func = _valued(solve, "f", solve["fprime"] is True or solve["fprime2"] is True)
    return {"root": follow_root(func, result.root, _failure(solve, result))}


@solver(optimize.fsolve, "func")
def fsolve(solve: Solve, result: Any) -> Any:
    return _like(result, follow_root(solve.bound(solve["func"]), _first(result), _failure(solve, result)))


@solver(optimize.root, "fun")
def root(solve: Solve, result: Any) -> Any:
    func = _valued(solve, "fun", solve["jac"] is True)
    return {"x": follow_root(func, result.x, _failure(solve, result))}


@solver(optimize.fixed_point, "func", pack=spread)
def fixed_point(solve: Solve, result: Any) -> Any:
    func = solve.bound(solve["func"])
    return follow_root(lambda x: func(COPY(x)) - x, result)


def _limits(bounds: Any) -> tuple[Any, Any]:
    """Bounds given as a pair for each unknown."""
    if bounds is None:
        return -np.inf, np.inf
    if isinstance(bounds, optimize.Bounds):
        return _sides(bounds)
    return [-np.inf if low is None else low for low, _ in bounds], [np.inf if up is None else up for _, up in bounds]


def _sides(bounds: Any) -> tuple[Any, Any]:
    """Bounds given as all the lower ones and all the upper ones."""
    return (bounds.lb, bounds.ub) if isinstance(bounds, optimize.Bounds) else (bounds[0], bounds[1])


def _constrained(solve: Solve, objective: Function, x: Any) -> Any:
    """Call all that a constrained minimum depends on, so that the report names it."""
    constraints = solve["constraints"]
    for each in constraints if type(constraints) in (list, tuple) else [constraints]:
        func, args = (each["fun"], each.get("args", ())) if type(each) is dict else (getattr(each, "fun", np.sum), ())
        np.sum(callback(func)(x.copy(), *args))
    np.sum(objective(x.copy()))
    raise Unsupported("a minimum under constraints other than bounds has no rule")


@solver(optimize.minimize, "fun")
def minimize(solve: Solve, result: Any) -> Any:
    objective = _valued(solve, "fun", solve["jac"] is True)
    if solve["constraints"]:
        _constrained(solve, objective, result.x)
    ignored = str(solve["method"]).lower() in ("cg", "bfgs", "newton-cg", "dogleg", "trust-ncg", "trust-exact")
    x = follow_minimum(objective, result.x, _failure(solve, result), *_limits(None if ignored else solve["bounds"]))
    return {"x": x, "fun": objective(COPY(x))}


@solver(optimize.minimize_scalar, "fun")
def minimize_scalar(solve: Solve, result: Any) -> Any:
    objective = solve.bound(solve["fun"])
    bounds = () if solve["bounds"] is None else _sides(solve["bounds"])
    x = follow_minimum(objective, result.x, _failure(solve, result), *bounds)
    return {"x": x, "fun": objective(x)}


@solver(optimize.fminbound, "func")
def fminbound(solve: Solve, result: Any) -> Any:
    objective = solve.bound(solve["func"])
    x = follow_minimum(objective, _first(result), _failure(solve, result), solve["x1"], solve["x2"])
    return _like(result, x, objective(x))


@solver(optimize.fmin, "func", pack=spread)
def fmin(solve: Solve, result: Any) -> Any:
    objective = solve.bound(solve["func"])
    x = follow_minimum(objective, _first(result), _failure(solve, result) if solve["full_output"] else "")
    return _like(result, x, objective(COPY(x)) if solve["full_output"] else None)


def _squares(residuals: Function, x: Any, failure: str, bounds: Any, options: dict[str, Any]) -> Any:
    if options.get("loss", "linear") != "linear":
        np.sum(residuals(x.copy()))
        raise Unsupported("only plain least squares has a rule")
    return follow_minimum(lambda point: np.sum(residuals(point) ** 2), x, failure, *_sides(bounds))


@solver(optimize.least_squares, "fun", pack=spread)
def least_squares(solve: Solve, result: Any) -> Any:
    func = callback(solve["fun"])
    residuals = solve.bound(lambda *args: func(*args, **(solve["kwargs"] or {})))
    x = _squares(residuals, result.x, _failure(solve, result), solve["bounds"], {"loss": solve["loss"]})
    left = residuals(COPY(x))
    return {"x": x, "fun": left, "cost": np.sum(left**2) / 2}


@solver(optimize.leastsq, "func")
def leastsq(solve: Solve, result: Any) -> Any:
    return (_squares(solve.bound(solve["func"]), result[0], _failure(solve, result), (-np.inf, np.inf), {}),)


@solver(optimize.curve_fit, "f")
def curve_fit(solve: Solve, result: Any) -> Any:
    model, sigma = solve.bound(solve["f"]), asarray(1.0 if solve["sigma"] is None else solve["sigma"])
    xdata, ydata = solve["xdata"], asarray(solve["ydata"])
    xdata = asarray(xdata) if isinstance(xdata, list | tuple) else xdata

    def residuals(p: Any) -> Any:
        misfit = model(xdata, *p) - ydata
        return np.linalg.solve(np.linalg.cholesky(sigma), misfit) if np.ndim(sigma) == 2 else misfit / sigma

    return (_squares(residuals, result[0], "", solve["bounds"], solve["kwargs"] or {}),)  # it raises if it fails
