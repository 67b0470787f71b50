"""Straight lines along which the loss doesn't change. No gradient has a part along one, which is how they are found."""

import math
from collections.abc import Iterator

import numpy as np

from diffmagic.estimate import Smooth
from diffmagic.fitting.problem import Problem
from diffmagic.fitting.slopes import Slopes

_NEAR, _FAR = 0.01, 0.1  # as shares of the parameters' sizes: where gradients are taken, and where losses are compared


def settle(problem: Problem, random: bool) -> tuple[np.ndarray, np.ndarray]:
    """Take the best point back to the start along the flat directions near it.

    Returns the entries that are flat alone, and those that are flat together.
    The loss confirms each direction, unless it is `random`. Then all the fit's gradients must agree on it instead.
    """
    x, sizes = problem.best, np.maximum(abs(problem.best), problem.scales)
    slopes = problem.slopes if random or problem.by_batch else Slopes(problem.layout, problem.eps)
    rng, known, quiet = np.random.default_rng(0), math.inf, 0
    for _ in range(len(slopes.groups) + 4):
        loss, gradient = problem.probe(_inside(problem, x, _NEAR * sizes * rng.standard_normal(x.size)))
        if math.isfinite(loss):
            slopes.add(gradient)
            count = len(slopes.mixed()) + int(slopes.idle.sum())
            known, quiet = count, quiet + 1 if count == known else 0
        if not known or quiet == 2:
            break
    else:
        return np.zeros(x.size, bool), np.zeros(x.size, bool)
    here = math.nan if random or not known else problem.loss(x)

    def flat(way: np.ndarray) -> bool:
        step = way / np.max(abs(way) / sizes)
        moves = (share * step for share in (_FAR, -_FAR, _NEAR, -_NEAR))
        return random or any(_as_good(problem, x + move, here, exactly=True) for move in moves)

    idle = slopes.idle
    if idle.any() and not flat(idle * sizes * np.where(x - problem.low > problem.high - x, -1, 1)):
        idle = np.zeros(x.size, bool)
    ways = [way for way in slopes.mixed() if flat(way)]
    if not random and (idle.any() or ways):
        problem.best_loss = here
    _go_back(problem, ways, random)
    return idle, np.count_nonzero(np.reshape(ways, (-1, x.size)), 0) > 0


def settle_residuals(problem: Problem, jacobian: np.ndarray) -> None:
    """The same move for least squares, whose Jacobian holds a gradient for each residual."""
    slopes = Slopes(problem.layout, problem.eps)
    slopes.add(jacobian)
    _go_back(problem, slopes.mixed(), False)


def settle_smoothed(problem: Problem, smooth: Smooth) -> np.ndarray:
    """A smoothed gradient has noise in every entry. So compare smoothed losses that share their random numbers."""
    flat = np.zeros(problem.x0.size, bool)
    problem.move(problem.best)
    with smooth.pinned():
        here = problem.loss(problem.best)
        for group in problem.slopes.groups:
            if all(problem.loss(x) == here for x in _elsewhere(problem, group)):
                problem.best, flat[group] = problem.best.copy(), True
                problem.best[group] = problem.x0[group]
    return flat


def _elsewhere(problem: Problem, group: slice) -> Iterator[np.ndarray]:
    sizes = np.where(np.isfinite(problem.high - problem.low), problem.high - problem.low, problem.scales)
    for shift in (0, 0.5, -0.5):
        x = problem.best.copy()
        x[group] = (problem.x0 + shift * sizes)[group]
        yield np.clip(x, problem.low, problem.high)


def _inside(problem: Problem, x: np.ndarray, step: np.ndarray) -> np.ndarray:
    beyond = (x + step < problem.low) | (x + step > problem.high)
    return np.clip(x + np.where(beyond, -step, step), problem.low, problem.high)


def _allowed(problem: Problem, x: np.ndarray) -> bool:
    return bool(np.all((problem.low <= x) & (x <= problem.high)))


def _as_good(problem: Problem, x: np.ndarray, loss: float, exactly: bool = False) -> bool:
    """Up to rounding. A loss that has cancelled to zero keeps the rounding of its terms, as the first loss shows."""
    rise = problem.loss(x) - loss if _allowed(problem, x) else math.nan
    return (abs(rise) if exactly else rise) <= problem.eps * (1000 * abs(loss) + 10 * abs(problem.history[0]))


def _go_back(problem: Problem, ways: list[np.ndarray], random: bool) -> None:
    """First the entries that never had a slope, then to the point nearest the start that `ways` lead to."""

    def attempt(x: np.ndarray) -> None:
        if not np.array_equal(x, problem.best) and (
            _allowed(problem, x) if random else _as_good(problem, x, problem.best_loss)
        ):
            problem.best = x

    attempt(np.where(problem.slopes.idle, problem.x0, problem.best))
    if ways:
        lengths = np.linalg.lstsq((ways / problem.scales).T, (problem.x0 - problem.best) / problem.scales, None)[0]
        attempt(problem.best + lengths @ ways)
