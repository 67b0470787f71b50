"""Minimising under constraints: SLSQP for a few parameters, and an augmented Lagrangian around L-BFGS-B for many."""

import math
from typing import Any

import numpy as np
from scipy import optimize

from diffmagic.fitting.constraints import CLOSE, Constraints
from diffmagic.fitting.problem import Problem

_MOST_DENSE = 200  # entries. SLSQP's steps take their cube
_ROUNDS, _RESTARTS = 30, 12
_LEVEL = 1e-4  # what may be left of the slope


class Constrained:
    """It works in units of the parameters' and the constraints' sizes, and of the loss's first slope."""

    def __init__(self, problem: Problem, constraints: Constraints, steps: int | None) -> None:
        self._problem, self._constraints, self._steps = problem, constraints, steps or 5000
        self._first, slope = problem.loss_and_gradient(problem.x0)
        self._unit = float(abs(slope) @ problem.scales) or abs(self._first) or 1.0
        self._bounds = optimize.Bounds(problem.low / problem.scales, problem.high / problem.scales)
        self._latest, self._stop = self._first, self._steps + 1
        self._unit = max(self._unit, self._slope_when_met(problem.x0))

    def _slope_when_met(self, x: np.ndarray) -> float:
        """The size of the loss's slope a step towards the broken constraints. The start may be level."""
        problem, broken = self._problem, self._constraints.excess(x) > CLOSE
        if not broken.any():
            return 0.0
        values, slopes = (each[broken] for each in self._limits(x / problem.scales))
        way = values @ slopes
        step = way * (values @ values) / (way @ way) if way.any() else 1.0
        loss, slope = problem.probe(self._point(x / problem.scales - np.clip(step, -1, 1)))
        size = float(abs(slope) @ problem.scales)
        return size if math.isfinite(loss + size) else 0.0

    def run(self) -> str | None:
        """Each answer is tried again from a little way off, in units that suit it, until that gains nothing.

        Otherwise a poor start would set the tolerances, and a symmetric one would stay on a saddle.
        """
        problem, rng = self._problem, np.random.default_rng(0)
        problem.step_done(self._first)
        self._solve()
        for _ in range(_RESTARTS):
            best, (loss, slope) = problem.best, problem.probe(problem.best)
            if not self._is_met() or self._left() <= 0 or not math.isfinite(loss):
                break
            noise = problem.eps**0.6 * abs(loss) + problem.eps**2 * abs(self._first)
            self._unit = max(float(abs(slope) @ problem.scales), abs(loss), problem.eps * self._unit)
            self._stop = len(problem.history) + max(self._left() // 2, 1)
            problem.best = self._point(best / problem.scales + 0.01 * rng.standard_normal(best.size))
            self._solve()
            gain = loss - problem.loss(problem.best) if self._is_met() else math.nan
            allowed = noise + 10 * CLOSE * float(abs(slope) @ problem.scales)  # what a constraint's tolerance is worth
            self._stop = self._steps + 1
            if not gain > allowed:
                problem.best = best
                if gain >= -allowed or self._is_done():
                    return None
                break
        else:
            return "it was still gaining at the last restart"
        if self._is_done():
            return None
        return "it ran out of steps" if self._left() <= 0 else "no allowed step lowers the loss, though it isn't level"

    def _solve(self) -> None:
        if self._problem.x0.size <= _MOST_DENSE:
            self._sequential()
            if self._is_done():
                return
        self._augmented()

    def _is_met(self) -> bool:
        return bool(self._constraints.excess(self._problem.best).max(initial=0) <= CLOSE)

    def _left(self) -> int:
        return self._stop - len(self._problem.history)

    def _point(self, z: np.ndarray) -> np.ndarray:
        return np.clip(z * self._problem.scales, self._problem.low, self._problem.high)

    def _loss(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        problem = self._problem
        self._latest, slope = problem.loss_and_gradient(self._point(z), problem.objective.gradients)
        if not math.isfinite(self._latest):  # a wall, from which the line search backs off
            return abs(self._first) / self._unit + 1e6, np.zeros(z.size)
        return self._latest / self._unit, slope * problem.scales / self._unit

    def _limits(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (values, slopes), sizes = self._constraints.at(self._point(z)), self._constraints.sizes
        return values / sizes, slopes * self._problem.scales / sizes[:, None]

    def _stepped(self, z: np.ndarray) -> None:
        if math.isfinite(self._latest):
            self._problem.best, self._problem.best_loss = self._point(z), self._latest
            self._problem.step_done(self._latest)

    def _sequential(self) -> None:
        def some(kind: str, rows: np.ndarray) -> dict[str, Any]:
            return {
                "type": kind,
                "fun": lambda z: -self._limits(z)[0][rows],
                "jac": lambda z: -self._limits(z)[1][rows],
            }

        problem, equal = self._problem, self._constraints.equal
        found = optimize.minimize(
            self._loss,
            problem.best / problem.scales,
            method="SLSQP",
            jac=True,
            bounds=self._bounds,
            constraints=[some(kind, rows) for kind, rows in (("eq", equal), ("ineq", ~equal)) if rows.any()],
            callback=self._stepped,
            options={"maxiter": min(self._left(), 500), "ftol": 10 * problem.eps},
        )
        problem.best = self._point(found.x) if found.success else problem.best

    def _augmented(self) -> None:
        problem, equal = self._problem, self._constraints.equal
        prices, stiffness, before = np.zeros(equal.size), 10.0, math.inf

        def pushed(values: np.ndarray) -> np.ndarray:
            return np.where(equal, prices + stiffness * values, np.maximum(prices + stiffness * values, 0))

        def lagrangian(z: np.ndarray) -> tuple[float, np.ndarray]:
            loss, slope = self._loss(z)
            if not math.isfinite(self._latest):
                return loss, slope
            values, slopes = self._limits(z)
            push = pushed(values)
            return loss + (push @ push - prices @ prices) / (2 * stiffness), slope + push @ slopes

        for _ in range(_ROUNDS):
            if self._left() <= 0 or stiffness > 1e9:
                return
            found = optimize.minimize(
                lagrangian,
                problem.best / problem.scales,
                method="L-BFGS-B",
                jac=True,
                bounds=self._bounds,
                callback=self._stepped,
                options={"maxiter": self._left(), "ftol": 10 * problem.eps, "gtol": 0, "maxls": 40},
            )
            problem.best = self._point(found.x)
            prices, excess = pushed(self._limits(found.x)[0]), self._constraints.excess(problem.best).max(initial=0)
            if excess <= CLOSE / 100 and self._is_done():
                return
            stiffness, before = stiffness * (10 if excess > max(before / 10, CLOSE / 100) else 1), excess

    def _is_done(self) -> bool:
        problem = self._problem
        _, left, whole = self.multipliers()
        return bool(self._is_met() and left <= _LEVEL * whole + problem.eps**0.45 * self._unit)

    def multipliers(self) -> tuple[np.ndarray, float, float]:
        """Those that best cancel the slope at the best point, and the size of that slope after and before."""
        problem, constraints = self._problem, self._constraints
        x, scales = problem.best, problem.scales
        slope, active = problem.probe(x)[1] * scales, constraints.active(x)
        rows, found, near = constraints.at(x)[1][active] * scales, np.zeros(active.size), 1e-8 * scales
        free = (x > problem.low + near) & (x < problem.high - near)
        free = free if free.any() else ~free
        if active.any() and np.isfinite(rows).all() and np.isfinite(slope).all():
            lengths = np.linalg.norm(rows, axis=1) + 1e-300
            least = np.where(constraints.equal[active], -np.inf, 0)
            solved = optimize.lsq_linear(rows[:, free].T / lengths, -slope[free] / self._unit, (least, np.inf), "bvls")
            found[active] = solved.x * self._unit / lengths
        left = problem.projected(x, slope + found[active] @ rows, near)
        return found, float(abs(left).sum()), float(abs(slope).sum())
