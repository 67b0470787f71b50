"""Minima under limits. The solution moves so that the limits that bind go on binding, and the slope stays balanced.

Those are the Karush-Kuhn-Tucker conditions. Where they are degenerate, an independent part of them is solved. The rest
must then hold of themselves as a parameter moves, or there is no derivative by that parameter.
"""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from diffmagic.core.nests import plain
from diffmagic.core.op import COPY, Unsupported, asarray, fresh
from diffmagic.dispatch.effects import Function
from diffmagic.solvers.binding import ROUNDING, UNSOLVED, Face, Model, lowest, reciprocal, significant
from diffmagic.solvers.callbacks import Solve
from diffmagic.solvers.implicit import gradient_of, linearise, movers, right_to_order
from diffmagic.solvers.roots import NEAR, NEAR_ANYWAY, exact_root, follow_root, unconverged

_MOST_MODELS = 5
_MOST_ENTRIES = 2**26  # of a dense Jacobian or Hessian
_TOUCHING = 1e-9  # as a share of an item's terms
_NO_DERIVATIVE = "the minimum has no derivative here: "
_DEPENDENT = (
    _NO_DERIVATIVE + "the constraints that bind depend on each other, and this parameter pulls them apart\n"
    "leave out a redundant constraint, or move the parameter off this value"
)
_TIED = _NO_DERIVATIVE + "several solutions tie, and this parameter decides between them\nmove it off this value"
_KINK = _NO_DERIVATIVE + "it just touches a limit, which binds on one side only\nmove the parameter off this value"
_MANY_POINTS = (
    "its solution is not unique\nadd a small quadratic term to the objective, or use only the minimum's value"
)
_MANY_PRICES = "its multipliers are not unique, since the constraints that bind depend on each other"


class Constraint(NamedTuple):
    """`lower <= function(x) <= upper`."""

    function: Function
    lower: Any
    upper: Any


class Problem:
    """Minimise `objective` within `bounds` and `constraints`. Inside, the unknowns are a vector.

    A linear or quadratic programme may give its plain `hessian`, which saves the work of finding it.
    """

    def __init__(
        self, objective: Function, x: Any, bounds: Any, constraints: list[Constraint], hessian: Any = None
    ) -> None:
        self.start, self.shape, self.size = np.ravel(x).astype(float), np.shape(x), np.size(x)
        self._objective, self._constraints, self.hessian = objective, constraints, hessian
        self.counts = counts = [self.size, *(np.size(each.function(self.shaped(self.start))) for each in constraints)]
        self.lower, self.upper = (
            np.concatenate([np.ravel(asarray(limit)) + np.zeros(n) for limit, n in zip(limits, counts, strict=True)])
            for limits in zip(bounds, *(each[1:] for each in constraints), strict=True)
        )
        self.is_limited = bool(np.any(np.isfinite(plain(self.lower)) | np.isfinite(plain(self.upper))))

    def shaped(self, x: Any) -> Any:
        """A copy for a callback."""
        return np.reshape(fresh(x.copy()) if type(x) is np.ndarray else COPY(x), self.shape) if self.shape else x[0]

    def objective(self, x: Any) -> Any:
        return self._objective(self.shaped(x))

    def rows(self, x: Any) -> Any:
        return np.concatenate([np.zeros(0), *(np.ravel(each.function(self.shaped(x))) for each in self._constraints)])

    def slope(self, x: Any, prices: Any = ()) -> Any:
        """The Lagrangian's gradient."""
        if not len(prices):
            return gradient_of(self.objective, x)
        return gradient_of(lambda point: np.sum(self.objective(point)) - prices @ self.rows(point), x)

    def model(self, x: Any) -> Model:
        if self.size * max(len(self.lower) - self.size, self.size) > _MOST_ENTRIES:
            raise Unsupported("it is too large for its rule, which works with dense matrices")
        (rows, jacobian), slope = linearise(self.rows, x), plain(self.slope(x))
        if not (np.all(np.isfinite(slope)) and np.all(np.isfinite(jacobian))):
            raise Unsupported("the slope at its solution is singular, or can't be followed")
        known: dict[bytes, Any] = {}

        def hessian(prices: Any) -> Any:
            if (key := prices.tobytes()) not in known:
                known[key] = linearise(lambda point: self.slope(point, prices), x)[1]
            return known[key]

        items, fixed = np.concatenate([x, plain(rows)]), self.hessian
        return Model(
            items, plain(self.lower), plain(self.upper), slope, jacobian, hessian if fixed is None else lambda _: fixed
        )


def _settle(problem: Problem) -> tuple[Face, Any]:
    """The face with all the limits that the exact minimum touches, and the step from its model's point to there."""
    model = problem.model(problem.start)
    side = model.touched(model.items, _TOUCHING * model.terms(abs(problem.start)))
    side[model.lower == model.upper] = 1
    for _ in range(_MOST_MODELS):
        face, step = lowest(model, side)
        x, side = model.items[: problem.size], face.side
        if problem.hessian is not None or np.all(abs(step) <= ROUNDING * face.item_terms(step)[: problem.size]):
            break
        pinned, nearer = side[: problem.size] != 0, None
        with contextlib.suppress(Unsupported, ArithmeticError, ValueError):
            nearer = problem.model(np.where(pinned, face.limits[: problem.size], x + step))
        if nearer is None:  # the objective has no slope on a bound, so the bound counts as being where SciPy stopped
            lower, upper = model.lower.copy(), model.upper.copy()
            for limits, sign in ((lower, 1), (upper, -1)):
                np.copyto(limits[: problem.size], x, where=side[: problem.size] == sign)
            problem.lower, problem.upper = (
                old + np.where(new != plain(old), new - plain(old), 0)
                for old, new in ((problem.lower, lower), (problem.upper, upper))
            )
            nearer = problem.model(np.where(pinned, x, x + step))
        model = nearer
    else:
        face, step = lowest(model, side)
    items, terms = model.items + model.moves(step), face.item_terms(step)
    if np.any(np.maximum(model.lower - items, items - model.upper) > _TOUCHING * terms):
        raise Unsupported(UNSOLVED)
    touched = model.touched(items, ROUNDING * terms)
    touched[face.side != 0] = face.side[face.side != 0]
    spare = problem.size + face.spare
    touched[spare] *= (abs(items - face.limits) <= ROUNDING * terms)[spare] | (model.lower == model.upper)[spare]
    return (face if np.array_equal(touched, face.side) else Face(model, touched)), step


def _mixed(columns: Any) -> Any:
    """A combination in which nothing cancels by accident."""
    return columns @ np.random.default_rng(1).uniform(1, 2, columns.shape[1])


class Minimum:
    """A solver's answer to a problem, moving as the exact minimum does. `failure` is the solver's complaint, if any."""

    def __init__(self, solve: Solve, problem: Problem, failure: str = "") -> None:
        self._solve, self._problem = solve, problem
        self._broken: Any = 0.0  # a zero that stands for the derivatives that no part of the result has
        self._kinked: Any = 0.0  # and for those that only the minimum's value has
        self._face: Face | None = None
        if not problem.is_limited and problem.hessian is None:
            self._x = follow_root(problem.slope, problem.start, failure)
            return
        with unconverged(failure):
            self._follow(NEAR_ANYWAY if failure else NEAR)

    def _follow(self, share: float) -> None:
        problem, n = self._problem, self._problem.size
        ranges = plain(problem.upper - problem.lower)[:n]
        touching, step = _settle(problem)
        model, pressing = touching.model, touching.pressing(step)
        if pressing is None:
            raise Unsupported(UNSOLVED)
        idle = np.flatnonzero((touching.side != 0) & ~pressing)
        self._face = face = Face(model, touching.side * pressing) if len(idle) else touching
        prices = face.prices(model.slope + face.hessian @ step)
        self._side = np.where((model.lower == model.upper) & (prices < 0), -1, touching.side)
        limits = np.where(self._side > 0, problem.lower, np.where(self._side < 0, problem.upper, 0.0))
        pinned = face.side[:n] != 0
        x = np.where(pinned, face.limits[:n], model.items[:n] + step)
        if share < NEAR:  # a solver that gave up may be anywhere short of a one-sided bound
            ranges = np.where(np.isfinite(ranges), ranges, np.max(abs(x)))
        if np.any(pinned & (abs(x - problem.start) > share * ranges + _TOUCHING * abs(x))):
            raise Unsupported(UNSOLVED)

        def conditions(point: Any, of_rows: Any) -> Any:
            return np.concatenate([problem.slope(point, of_rows), problem.rows(point) - limits[n:]])

        # The unknowns and the rows' prices form one vector, with a condition for each entry.
        solved = np.concatenate([np.setdiff1d(face.free, face.loose), n + face.rows])
        known = np.concatenate([np.where(pinned, limits[:n], x), prices[n:]])
        places = np.arange(len(known))
        places[solved] = len(known) + np.arange(len(solved))

        def parts(unknowns: Any) -> tuple[Any, Any]:
            whole = np.concatenate([known, unknowns])[places]
            return whole[:n], whole[n:]

        root = exact = plain(known)[solved]
        if len(solved):
            given = np.concatenate([problem.start, prices[n:]])[solved]
            # A row may hold an unknown at zero, where it has no size of its own. The prices aren't the solver's.
            zero = ~np.any(face.directions, 1) & (abs(x) <= _TOUCHING * np.max(abs(x)))
            least = np.concatenate([zero * np.max(abs(x)), np.full(len(known) - n, np.inf)])[solved]
            root = exact_root(lambda unknowns: conditions(*parts(unknowns))[solved], given, share, exact, least=least)
        self._x, self._prices = parts(root)
        if len(idle) or len(face.spare) or len(face.loose):
            self._examine(face, idle, conditions(*parts(exact)), conditions(self._x, self._prices), limits)

    def _examine(self, face: Face, idle: Any, partial: Any, total: Any, limits: Any) -> None:
        """Find the parameters that upset the conditions that were left out, or move the solution across `idle` limits.

        `total` has the conditions at the moving solution. `partial` has them at a fixed one, where nothing cancels.
        """
        n, jacobian = face.size, abs(face.model.jacobian)
        curvatures = abs(np.diagonal(face.hessian))
        units = reciprocal(np.sqrt(np.where(curvatures > 0, curvatures, np.max(curvatures))))
        weights = np.concatenate([units, reciprocal(np.max(jacobian * units, 1, initial=0))])
        weights *= np.random.default_rng(0).uniform(1, 2, len(weights))
        used = np.concatenate([face.side[:n] == 0, self._side[n:] != 0])
        gaps = np.concatenate([(self._x - limits[:n]) / units**2, total[n:]])

        def upset(values: Any, chosen: Any, why: str) -> Any:
            return self.lost_to((values[chosen], weights[chosen]), (partial, weights * used), why)

        self._broken = upset(total, n + face.spare, _DEPENDENT) + upset(total, face.loose, _TIED)
        self._kinked = upset(gaps, idle, _KINK)
        if len(face.spare) and len(face.loose):  # the spare rows must hold at the other solutions too
            trade, way = _mixed(face.trades()[n:]), _mixed(face.flat)
            net, gross = (
                gradient_of(lambda x, prices=prices: prices @ self._problem.rows(x), plain(self._x))
                for prices in (trade, abs(trade))
            )
            self._broken = self._broken + self.lost_to((net, way), (gross, abs(way)), _DEPENDENT)
        if len(face.spare) and self._problem.hessian is None:
            self._require_one_curvature(face)
        self._x, self._prices = right_to_order(self._x, 1), right_to_order(self._prices, 1)

    def _require_one_curvature(self, face: Face) -> None:
        """Constraints that touch each other but curve apart have no common face to move along."""
        trade = _mixed(face.trades()[face.size :])
        none, net, gross = (face.model.hessian(prices) for prices in (0 * trade, trade, abs(trade)))
        ways = face.directions
        if np.any(significant(ways.T @ (net - none), abs(ways.T) @ (abs(gross) + abs(net) + abs(none)), 1e-8)):
            self._kinked = self._kinked + self._unknown(True, _DEPENDENT)

    def lost_to(self, seed: tuple[Any, Any], scale: tuple[Any, Any], why: str) -> Any:
        """A zero, which is reported for the `movers` of a sum that has to stay as it is."""
        sources = movers(self._solve.start, seed, scale) if len(seed[1]) else []
        return self._solve.lost(0.0, why, sources) if sources else 0.0

    def _unknown(self, mask: Any, why: str) -> Any:
        """Zeros, which are reported where `mask` holds."""
        if not np.any(mask):
            return 0.0
        self._solve.note_sources()
        return np.where(mask, self._solve.lost(0.0, why), 0.0)[()]

    def value(self) -> Any:
        return self._problem.objective(self._x) + self._broken

    def at(self, func: Function) -> Any:
        """`func` of the solution. It may have a derivative even where the solution is one of many."""

        def of(x: Any) -> Any:
            return func(self._problem.shaped(x))

        found = of(self._x)
        if self._face is None:
            return found
        if len(self._face.loose):
            slopes, flat = linearise(of, plain(self._x))[1], self._face.flat
            varying = np.any(significant(slopes @ flat, abs(slopes) @ abs(flat), 1e-6), 1)
            found = found + self._unknown(varying.reshape(np.shape(found)), _MANY_POINTS)
        return found + (self._broken + self._kinked)

    def point(self) -> Any:
        return self.at(lambda x: x)

    def prices(self) -> list[tuple[Any, Any]]:
        """The minimum's derivatives by the lower and by the upper limits: of the bounds, then of each constraint."""
        face = self._face
        if face is None:
            return [(np.zeros(count), np.zeros(count)) for count in self._problem.counts]
        prices = np.concatenate([self._problem.slope(self._x, self._prices), self._prices])
        prices = prices + self._unknown(np.any(face.trades(), 1), _MANY_PRICES)
        prices = np.where(face.side != 0, prices, 0.0) + (self._broken + self._kinked)
        ends = np.cumsum(self._problem.counts)[:-1]
        lower, upper = (np.split(np.where(self._side == sign, prices, 0.0), ends) for sign in (1, -1))
        return list(zip(lower, upper, strict=True))
