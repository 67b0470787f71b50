"""Roots, fixed points and minima. Each moves so that its equations stay solved."""

from typing import Any

import numpy as np
from scipy import optimize

from diffmagic.core.nests import plain
from diffmagic.core.op import COPY, Unsupported, asarray
from diffmagic.dispatch.effects import Function
from diffmagic.dispatch.registry import defines, words
from diffmagic.dispatch.routing import callback
from diffmagic.rules.scipy._constraints import constraint, matrix, pairs, plain_bounds, plain_constraints, sides
from diffmagic.solvers.callbacks import Solve, solver, spread
from diffmagic.solvers.minima import Constraint, Minimum, Problem
from diffmagic.solvers.roots import follow_root

# The methods of `minimize` that ignore bounds, and those that ignore constraints.
_UNBOUNDED = words("bfgs cg dogleg newton-cg trust-exact trust-krylov trust-ncg")
_UNCONSTRAINED = _UNBOUNDED | words("l-bfgs-b nelder-mead powell tnc")
_NO_BOUNDS = (-np.inf, np.inf)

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


@defines(optimize.rosen, replayable=True)
def rosen(x: Any) -> Any:
    x = asarray(x)
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2, 0)


def _minimum(solve: Solve, objective: Function, x: Any, failure: str, bounds: Any = _NO_BOUNDS) -> Minimum:
    return Minimum(solve, Problem(objective, x, bounds, []), failure)


@solver(optimize.minimize, "fun", bounds=plain_bounds, constraints=plain_constraints)
def minimize(solve: Solve, result: Any) -> Any:
    objective, method = _valued(solve, "fun", solve["jac"] is True), str(solve["method"]).lower()
    bounds = pairs(None if method in _UNBOUNDED else solve["bounds"])
    constraints = [] if method in _UNCONSTRAINED else list(map(constraint, solve["constraints"]))
    found = Minimum(solve, Problem(objective, result.x, bounds, constraints), _failure(solve, result))
    formulas = {"x": found.point(), "fun": found.value()}
    if method == "trust-constr":  # it puts the bounds last, if there are any
        of_bounds, *of_rows = (-(lower + upper) for lower, upper in found.prices())
        formulas["v"] = [*of_rows, of_bounds][: len(result.v)]
        formulas["constr"] = [*(found.at(each.function) for each in constraints), formulas["x"]][: len(result.constr)]
    elif constraints and "multipliers" in result and all(isinstance(each, dict) for each in solve["constraints"]):
        prices = [lower + upper for lower, upper in found.prices()[1:]]
        equalities_first = np.argsort([each.upper for each in constraints], kind="stable")
        formulas["multipliers"] = np.concatenate([prices[i] for i in equalities_first])
    return formulas


@solver(optimize.minimize_scalar, "fun")
def minimize_scalar(solve: Solve, result: Any) -> Any:
    bounds = _NO_BOUNDS if solve["bounds"] is None else sides(solve["bounds"])
    found = _minimum(solve, solve.bound(solve["fun"]), result.x, _failure(solve, result), bounds)
    return {"x": found.point(), "fun": found.value()}


@solver(optimize.fminbound, "func")
def fminbound(solve: Solve, result: Any) -> Any:
    bounds = solve["x1"], solve["x2"]
    found = _minimum(solve, solve.bound(solve["func"]), _first(result), _failure(solve, result), bounds)
    return _like(result, found.point(), found.value())


@solver(optimize.fmin, "func", pack=spread)
def fmin(solve: Solve, result: Any) -> Any:
    failure = _failure(solve, result) if solve["full_output"] else ""
    found = _minimum(solve, solve.bound(solve["func"]), _first(result), failure)
    return _like(result, found.point(), found.value() if solve["full_output"] else None)


@solver(optimize.linprog)
def linprog(solve: Solve, result: Any) -> Any:
    if not result.success:
        raise Unsupported(f"it found no solution: {_failure(solve, result)}")
    if np.any(plain(solve["integrality"])):
        raise Unsupported("a programme in whole numbers has no rule")

    def rows(kind: str) -> Constraint:
        b = np.ravel(asarray(() if solve[f"b_{kind}"] is None else solve[f"b_{kind}"]))
        a = matrix(solve[f"A_{kind}"] if len(b) else np.zeros((0, n)))
        return Constraint(lambda x: a @ x, b if kind == "eq" else -np.inf, b)

    c, n, given = np.ravel(asarray(solve["c"])), len(result.x), solve["bounds"]
    lower, upper = pairs(given if given is not None and np.size(plain(given)) else (0, None))
    below, equal = rows("ub"), rows("eq")
    problem = Problem(lambda x: c @ x, result.x, (lower, upper), [below, equal], np.broadcast_to(0.0, (n, n)))
    found = Minimum(solve, problem)
    x, (of_bounds, of_below, of_equal) = found.point(), found.prices()
    slack, con = (each.upper - found.at(each.function) for each in (below, equal))
    return {
        "x": x,
        "fun": found.value(),
        "slack": slack,
        "con": con,
        "lower": {"residual": x - lower, "marginals": of_bounds[0]},
        "upper": {"residual": upper - x, "marginals": of_bounds[1]},
        "ineqlin": {"residual": slack, "marginals": of_below[1]},
        "eqlin": {"residual": con, "marginals": of_equal[0] + of_equal[1]},
    }


def _linear_squares(solve: Solve, x: Any, bounds: Any, failure: str = "") -> tuple[Minimum, Any]:
    """The minimum of half the squares of `A @ x - b`, and those residuals."""
    a, b = matrix(solve["A"]), np.ravel(asarray(solve["b"]))
    doubles = plain(a).astype(float)
    hessian = doubles.T @ doubles
    hessian = hessian if isinstance(hessian, np.ndarray) else hessian.toarray()
    found = Minimum(solve, Problem(lambda x: np.sum((a @ x - b) ** 2) / 2, x, bounds, [], hessian), failure)
    return found, found.at(lambda x: a @ x - b)


@solver(optimize.nnls)
def nnls(solve: Solve, result: Any) -> Any:
    found, residuals = _linear_squares(solve, result[0], (0, np.inf))
    b = np.ravel(asarray(solve["b"]))
    if np.linalg.norm(plain(residuals)) > 1e-12 * np.linalg.norm(plain(b)):
        return found.point(), np.sqrt(2 * found.value())
    weights, why = np.exp(np.cos(np.arange(len(b)))), "the fit is exact, and a norm has no derivative at zero"
    kink = found.lost_to((residuals, weights), (matrix(solve["A"]) @ result[0] - b, weights), why)
    return found.point(), 0 * np.sum(residuals) + kink


@solver(optimize.lsq_linear, bounds=plain_bounds)
def lsq_linear(solve: Solve, result: Any) -> Any:
    found, residuals = _linear_squares(solve, result.x, sides(solve["bounds"]), _failure(solve, result))
    return {"x": found.point(), "fun": residuals, "cost": found.value()}


def _squares(solve: Solve, residuals: Function, x: Any, failure: str, bounds: Any, loss: Any = "linear") -> Minimum:
    if loss != "linear":
        np.sum(residuals(x.copy()))
        raise Unsupported("only plain least squares has a rule")
    return _minimum(solve, lambda point: np.sum(residuals(point) ** 2) / 2, x, failure, sides(bounds))


@solver(optimize.least_squares, "fun", pack=spread, bounds=plain_bounds)
def least_squares(solve: Solve, result: Any) -> Any:
    func = callback(solve["fun"])
    residuals = solve.bound(lambda *args: func(*args, **(solve["kwargs"] or {})))
    found = _squares(solve, residuals, result.x, _failure(solve, result), solve["bounds"], solve["loss"])
    return {"x": found.point(), "fun": found.at(residuals), "cost": found.value()}


@solver(optimize.leastsq, "func")
def leastsq(solve: Solve, result: Any) -> Any:
    return (_squares(solve, solve.bound(solve["func"]), result[0], _failure(solve, result), _NO_BOUNDS).point(),)


@solver(optimize.curve_fit, "f", bounds=plain_bounds)
def curve_fit(solve: Solve, result: Any) -> Any:
    model, sigma = solve.bound(solve["f"]), asarray(1.0 if solve["sigma"] is None else solve["sigma"])
    xdata, ydata = solve["xdata"], asarray(solve["ydata"])
    xdata = asarray(xdata) if isinstance(xdata, list | tuple) else xdata

    def residuals(p: Any) -> Any:
        misfit = model(xdata, *p) - ydata
        return np.linalg.solve(np.linalg.cholesky(sigma), misfit) if np.ndim(sigma) == 2 else misfit / sigma

    loss = (solve["kwargs"] or {}).get("loss", "linear")
    return (_squares(solve, residuals, result[0], "", solve["bounds"], loss).point(),)  # it raises if it fails
