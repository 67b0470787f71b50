"""`--validate`: a second loss, taken after each pass over the batches."""

import math

import numpy as np

from diffmagic.capture.programs import Cell
from diffmagic.core import device
from diffmagic.fitting.problem import Problem
from diffmagic.model.findings import DiffmagicError
from diffmagic.run.objective import Objective


class Validation:
    def __init__(self, problem: Problem, source: str, batches: int) -> None:
        own, self._problem, self._batches = problem.objective, problem, batches
        cell = Cell(source, f"<--validate {source}>", own.cell.namespace)
        self._objective = Objective(cell, own.declared, own.device)
        self.curve: list[tuple[int, float]] = []  # each step at which it was taken, with its value
        self.best: tuple[int, np.ndarray] | None = None  # a place in that, and the parameters there
        try:
            size = np.size(self._objective.value())
        except Exception as error:
            raise DiffmagicError(f"--validate can't work out {source}: {type(error).__name__}: {error}") from None
        if size != 1:
            raise DiffmagicError(f"--validate needs one number, but {source} has {size}. Reduce it with np.mean.")

    def after_step(self) -> None:
        problem, steps = self._problem, len(self._problem.history)
        if steps % self._batches == 0 or steps == problem.steps:
            problem.move(problem.best)
            self.curve.append((steps, value := device.number(self._objective.value())))
            if problem.sign * value < (problem.sign * self.curve[self.best[0]][1] if self.best else math.inf):
                self.best = len(self.curve) - 1, problem.best.copy()

    def keep_best(self) -> str:
        """Returns a remark."""
        if self.best is None:
            return "--validate gave no finite loss, so the last values were kept"
        number, self._problem.best = self.best
        if len({value for _, value in self.curve}) == 1 < len(self.curve):
            return "the loss of --validate never changed: it must compute from the parameters, as a call does"
        return (
            f"kept epoch {number + 1} of {len(self.curve)}, with the best validation loss: {self.curve[number][1]:.6g}"
        )

    def stopped_early(self) -> bool:
        return self.best is not None and self.curve[self.best[0]][1] != self.curve[-1][1]
