"""The optimisers. Each leaves its answer in `problem.best`, and returns why it didn't converge, or None."""

import math
from collections.abc import Callable

import numpy as np
from scipy import optimize

from diffmagic.fitting.level import Tail
from diffmagic.fitting.problem import Problem
from diffmagic.fitting.saddles import leave_saddle
from diffmagic.model.results import Gradients

_RESTARTS = 8
_BOTTOMLESS = 1e100
_MOST_FAILURES = 10


def least_squares(problem: Problem, count: int, steps: int | None) -> str | None:
    free = problem.low < problem.high
    if not free.any():
        return None

    def whole(z: np.ndarray) -> np.ndarray:
        x = problem.x0.copy()
        x[free] = z
        return x

    def jacobian(z: np.ndarray) -> np.ndarray:
        problem.step_done(problem.best_loss)
        return problem.jacobian(whole(z))[:, free]

    tolerance = max(1e-14, 10 * problem.eps)
    try:
        found = optimize.least_squares(
            lambda z: problem.residuals(whole(z), count),
            problem.best[free],
            jacobian,
            (problem.low[free], problem.high[free]),
            loss=problem.robust or "linear",
            x_scale="jac",
            ftol=tolerance,
            xtol=tolerance,
            gtol=None,
            max_nfev=20000 if steps is None else steps + 1,
        )
    except FloatingPointError as error:
        return str(error)
    if found.status == 0:
        return "it ran out of steps"
    if problem.failed:
        return "the loss is not finite just beyond these values"
    if problem.coarse and free.all() and not problem.robust:
        _polish(problem, found, count)
    return None


def _polish(problem: Problem, found: optimize.OptimizeResult, count: int) -> None:
    """In single precision, rounding hides the last gains from the loss. The slope still shows them."""
    x = found.x - np.linalg.lstsq(found.jac, found.fun)[0]
    if np.all((problem.low < x) & (x < problem.high)):
        residuals = problem.residuals(x, count)
        if residuals @ residuals <= problem.best_loss * (1 + 1e-5):
            problem.best, problem.best_loss = x, float(residuals @ residuals)
        problem.failed = False


def lbfgs(problem: Problem, steps: int | None) -> str | None:
    """First in units of each leaf's size, and then in units that suit the curvature, until that gains nothing.

    In bad units, SciPy's tolerances are met far from the optimum.
    """
    scales, steps = problem.scales, steps or 2000
    first, slope = problem.loss_and_gradient(problem.x0)
    unit = min(abs(first) or 1.0, 1.0)

    def scaled(z: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = problem.loss_and_gradient(np.clip(z * scales, problem.low, problem.high))
        if not math.isfinite(loss):  # a wall, from which the line search backs off
            walls.append(len(problem.history))
            return (problem.best_loss + abs(first) + unit) / unit, np.zeros(z.size)
        return loss / unit, gradient * scales / unit

    problem.step_done(first)
    reference = np.max(abs(slope * scales))
    for restart in range(_RESTARTS):
        walls: list[int] = []
        before = problem.best_loss
        found = optimize.minimize(
            scaled,
            problem.best / scales,
            method="L-BFGS-B",
            jac=True,
            bounds=optimize.Bounds(problem.low / scales, problem.high / scales),
            callback=lambda _: problem.step_done(problem.best_loss),
            options={
                "maxiter": steps + 1 - len(problem.history),
                "maxfun": 20 * steps,
                "ftol": 50 * problem.eps,
                "gtol": 1e-10,
                "maxls": 40,
            },
        )
        if problem.best_loss < -_BOTTOMLESS:
            return "the loss falls without limit"
        if len(problem.history) > steps:
            return None if found.success else "it ran out of steps"
        level = restart and not problem.best_loss < before - problem.eps**0.6 * abs(before)
        if abs(problem.best_loss) <= problem.eps**2 * abs(first) or (
            level and not leave_saddle(problem, lambda x: problem.probe(x)[1])
        ):
            break
        unit = 1e-3 * abs(problem.best_loss)
        scales = _even_scales(problem, scales, unit)
    else:
        reference *= problem.eps**0.4  # it was still gaining, so only a slope near rounding counts as level
        found.success = False
    last = problem.loss_and_gradient(problem.best)[1]
    left = np.max(abs(problem.projected(problem.best, last) * problem.scales))
    if left <= problem.eps**0.35 * reference:
        return None
    if walls:
        return "the loss is not finite just beyond these values"
    return None if found.success else "no step along the gradient lowers the loss, as happens at a corner or a jump"


def _even_scales(problem: Problem, scales: np.ndarray, unit: float) -> np.ndarray:
    """For each entry, the step from the best point over which the loss bends by `unit`; or its old scale."""
    x, scales = problem.best, scales.copy()
    here, slope = problem.probe(x)
    for group in problem.slopes.groups:
        way = np.zeros(x.size)
        way[group] = np.where(x - problem.low > problem.high - x, -1, 1)[group]
        length = 1e-3 * scales[group].max()
        for _ in range(8):
            step = np.clip(x + length * way, problem.low, problem.high) - x
            loss, there = problem.probe(x + step)
            bend = 2 * abs(loss - here - step @ slope) / np.size(x[group]) if math.isfinite(loss) else math.inf
            if unit / 100 < bend < unit * 100:
                if abs(step @ (there - slope)) <= problem.eps**0.5 * (abs(step) @ (abs(there) + abs(slope))):
                    break  # the slope is the same, so what bent was rounding
                scales[group] = np.max(abs(step)) * math.sqrt(unit / bend)
                break
            length *= np.clip(math.sqrt(unit / bend) if bend else math.inf, 1e-3, 1e3)
    return scales


def adam(
    problem: Problem, tail: Tail, rate: float | None, noisy: bool, compute: Callable[[], Gradients] | None = None
) -> str | None:
    """The rate falls to zero along a cosine, which averages the noise away. By default it suits each leaf's size."""
    ranges = problem.high - problem.low
    rates = rate or 0.05 * np.where(np.isfinite(ranges), ranges, np.maximum(problem.scales, 0.2))
    x, mean, square = problem.x0, np.zeros(problem.x0.size), np.zeros(problem.x0.size)
    problem.steps = steps = tail.steps
    failures, safe = 0, x
    for step in range(steps):
        loss, gradient = problem.loss_and_gradient(x, compute)
        if not math.isfinite(loss):
            failures += 1
            if failures == _MOST_FAILURES:
                return "the loss or its gradient kept becoming NaN or infinite"
            x, rates, mean = safe, rates / 2, mean * 0
            continue
        safe = x
        if noisy:  # the lowest noisy loss is only the luckiest
            problem.best, problem.best_loss = x, -math.inf
        problem.step_done(loss)
        tail.add(step, x, gradient, rates)
        taken = len(problem.history)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
        size = np.sqrt(square / (1 - 0.99**taken))
        direction = mean / (1 - 0.9**taken) / (size + 1e-8 * size.max() + 1e-300)
        x = np.clip(x - rates * (1 + math.cos(math.pi * step / steps)) / 2 * direction, problem.low, problem.high)
    return tail.doubt(problem, rates)
