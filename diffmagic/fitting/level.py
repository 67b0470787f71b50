"""The evidence that Adam has come to rest."""

import math
from typing import Any

import numpy as np

from diffmagic.fitting.problem import Problem

_FEWEST, _FEWEST_RANDOM = 8, 50  # gradients from which to judge
_VANISHED = 1e-4  # as a share of the largest gradient
_CANCELLED = 0.05  # a mean, as a share of the root mean square


class Tail:
    """The gradients of the last quarter of the steps, cut to whole passes over the batches.

    Their mean has to vanish or cancel: in each entry, and along the way that the quarter before them went. The
    latter shows a drift down a valley whose sides are steep.
    """

    def __init__(self, steps: int, batches: int, random: bool) -> None:
        self.steps, self._random = steps, random
        self._first = steps - max(steps // 4 // batches, steps // 2 >= batches) * batches
        self._count, self._largest = 0, 0.0
        self._way: Any = 0.0
        self._sums: Any = 0.0  # of the slopes, and of their squares

    def add(self, step: int, x: np.ndarray, gradient: np.ndarray, rates: Any) -> None:
        slopes = gradient * rates
        if step <= self.steps // 4:
            self._largest = max(self._largest, float(np.linalg.norm(slopes)))
        if step <= 2 * self._first - self.steps:
            self._way = x
        if step >= self._first:
            if not self._count:
                way = (x - self._way) / rates
                self._way = way / (np.linalg.norm(way) or 1)
            slopes = np.append(slopes, slopes @ self._way)
            self._count, self._sums = self._count + 1, self._sums + np.stack([slopes, slopes**2])

    def doubt(self, problem: Problem, rates: Any) -> str | None:
        fewest = _FEWEST
        if self._count:
            mean, square = self._sums / self._count
            free = problem.projected(problem.best, mean[:-1], 1e-3 * rates)
            mean = np.append(free, mean[-1] - (mean[:-1] - free) @ self._way)
            share = np.full(mean.size, _CANCELLED)
            if self._random:  # the standard errors that chance reaches in some entry, and downhill along the way
                chance = np.append(np.full(free.size, 2 + math.sqrt(2 * math.log(free.size))), 2.5)
                share, mean[-1] = np.maximum(share, chance / math.sqrt(self._count)), min(mean[-1], 0)
                fewest = _FEWEST_RANDOM if square[:-1].sum() > (_VANISHED * self._largest) ** 2 else _FEWEST
            if np.linalg.norm(mean[abs(mean) > share * np.sqrt(square)]) > _VANISHED * self._largest:
                return "the loss was still falling at the last step"
        return None if self._count >= fewest else "it took too few steps to tell"
