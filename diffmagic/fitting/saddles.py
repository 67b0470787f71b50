"""A level point may be a saddle. A start with equal values stays on one, since no gradient tells them apart."""

from collections.abc import Callable

import numpy as np

from diffmagic.fitting.problem import Problem

_MOST_DIRECTIONS = 10


def leave_saddle(problem: Problem, slope: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Move the best point downhill along a direction that curves down, if Lanczos's method finds one."""
    x, rng = problem.best, np.random.default_rng(0)
    sizes = np.maximum(abs(x), problem.scales)
    step = problem.eps**0.4
    sizes = sizes * ((x - problem.low > step * sizes) & (problem.high - x > step * sizes))
    here, way = slope(x), rng.standard_normal(x.size) * (sizes > 0)
    ways, bends = np.zeros((0, x.size)), np.zeros((0, x.size))
    for _ in range(min(int(np.count_nonzero(sizes)), _MOST_DIRECTIONS)):
        for _ in range(2):
            way = way - ways.T @ (ways @ way)
        if not 0 < (length := np.linalg.norm(way)) < np.inf:
            break
        ways = np.vstack([ways, way / length])
        way = (slope(x + step * sizes * ways[-1]) - here) * sizes / step
        bends = np.vstack([bends, way])
    if not len(ways) or not np.isfinite(bends).all():
        return False
    values, vectors = np.linalg.eigh(ways @ bends.T + bends @ ways.T)
    if values[0] >= -10 * step * abs(values).max():
        return False
    before = problem.loss(x)
    for share in (0.1, -0.1, 0.01, -0.01):
        there = np.clip(x + share * sizes * (vectors[:, 0] @ ways), problem.low, problem.high)
        if (loss := problem.loss(there)) < before - problem.eps**0.6 * abs(before):
            problem.best, problem.best_loss = there, loss
            return True
    return False
