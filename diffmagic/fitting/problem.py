"""A cell as a function of a flat vector to be minimised, which remembers the best point that it has seen."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from diffmagic.capture.state.assign import Assignment
from diffmagic.capture.state.parameters import Parameters
from diffmagic.core import device
from diffmagic.fitting.residuals import total
from diffmagic.fitting.slopes import Slopes
from diffmagic.model.findings import ABSENCES, DiffmagicError, Finding
from diffmagic.model.results import Gradients, Progress
from diffmagic.run.bounds import Bounds, limits
from diffmagic.run.flattening import Flattening
from diffmagic.run.objective import Objective
from diffmagic.run.workers import Meter

_OFF_DOMAIN = (ArithmeticError, ValueError, AssertionError, np.linalg.LinAlgError)


@contextlib.contextmanager
def held(objective: Objective) -> Iterator[None]:
    """A span in which only the parameters change."""
    objective.meter = None
    objective.hold(True)
    try:
        with objective.exclusive():
            yield
    finally:
        objective.hold(False)
        objective.cell.finish = objective.meter = None


class Problem:
    """Only the `free` leaves move. `sign` is -1 to maximise."""

    def __init__(
        self, objective: Objective, parameters: Parameters, free: list[str], bounds: Bounds, sign: int, meter: Meter
    ) -> None:
        self.objective, self.sign, self._meter = objective, sign, meter
        self.layout = Flattening({name: value for name, value in parameters.values().items() if name in free})
        self.assignment = Assignment(objective.cell, parameters)
        self.low, self.high = limits(bounds, parameters, self.layout)
        self.given = self.layout.join(self.layout.values)
        self.x0 = self.best = np.clip(self.given, self.low, self.high)
        self.scales = self.layout.scales()
        self.eps = max(np.finfo(np.result_type(v, 1.0)).eps for v in self.layout.values.values())
        self.best_loss = math.inf
        self.history: list[float] = []
        self.steps: int | None = None
        self.findings: dict[Finding, None] = {}  # about wrong or partial gradients along the way
        self.failure: Exception | None = None  # the latest from a trial point
        self.failed = False  # whether the latest trial point failed
        self.coarse = False  # whether its residuals were in single precision
        self.slopes = Slopes(self.layout, self.eps)  # of the trial points
        self.by_batch = False  # whether those were the slopes of single batches
        self.latest: tuple[np.ndarray, Gradients] | None = None  # a point, and the Jacobian there
        self.after_step: Callable[[], None] = lambda: None
        self.robust: str | None = None

    def cost(self, residuals: np.ndarray) -> float:
        return float(total(residuals, self.robust) if self.robust else residuals @ residuals)

    def move(self, x: np.ndarray) -> None:
        self.assignment.set(self.layout.split(x))

    def _trial(self, x: np.ndarray, compute: Callable[[], Any]) -> Any:
        """An optimiser may try a point where the cell raises, and then needs to be sent back, not stopped."""
        self.move(x)
        try:
            return compute()
        except _OFF_DOMAIN as error:
            self.failure = error
            return None

    def _seen(self, x: np.ndarray, loss: float) -> None:
        self.failed = not math.isfinite(loss)
        if loss <= self.best_loss and not self.failed:
            self.best, self.best_loss = x.copy(), loss

    def keep_findings(self, gradients: Gradients) -> None:
        self.findings |= {
            f: None for f in gradients.findings if f.kind not in (*ABSENCES, "nonfinite", "kink") and f._spans
        }

    def _flat(self, found: Gradients | None) -> tuple[float, np.ndarray]:
        if found is None:
            return math.nan, np.zeros(self.layout.size)
        return self.sign * device.number(found.value), self.sign * self.layout.join(found)

    def loss_and_gradient(
        self, x: np.ndarray, compute: Callable[[], Gradients] | None = None
    ) -> tuple[float, np.ndarray]:
        """The loss is NaN where it or the gradient can't be had."""
        found = self._trial(x, compute or self.objective.gradients)
        loss, gradient = self._flat(found)
        if found is not None:
            self.keep_findings(found)
        if compute is None and not self.objective.estimated:
            self._seen(x, loss)
        if not np.isfinite(gradient).all():
            return math.nan, gradient
        self.slopes.add(gradient)
        return loss, gradient

    def _aside(self, x: np.ndarray, compute: Callable[[], Any]) -> Any:
        """Look at a point that no optimiser chose. It is no candidate, and its faults are not the fit's."""
        self.move(x)
        try:
            return compute()
        except Exception:
            return None

    def probe(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = self._flat(self._aside(x, self.objective.gradients))
        return loss if np.isfinite(gradient).all() else math.nan, gradient

    def loss(self, x: np.ndarray) -> float:
        """The loss of a probe, or the sum of squares of its residuals."""
        found = self._aside(x, self.objective.value)
        values = np.ravel(np.asarray(math.nan if found is None else device.to_host(found), float))
        return self.sign * values.item() if values.size == 1 else self.cost(values)

    def residuals(self, x: np.ndarray, count: int) -> np.ndarray:
        found = self._trial(x, self.objective.value)
        flat = np.full(count, np.nan) if found is None else np.ravel(np.asarray(device.to_host(found), float))
        if flat.size != count:
            raise DiffmagicError(f"The number of residuals changed from {count} to {flat.size} during the fit.")
        self.coarse = getattr(found, "dtype", None) == np.float32
        self._seen(x, self.cost(flat))
        return flat

    def jacobian(self, x: np.ndarray) -> np.ndarray:
        self.move(x)
        if self.latest is None or not np.array_equal(x, self.latest[0]):
            self.latest = x.copy(), self.objective.gradients(as_jacobian=True)
        found = self.latest[1]
        self.keep_findings(found)
        matrix: np.ndarray = self.layout.join(found, np.shape(found.value)).reshape(-1, x.size)
        if not np.isfinite(matrix).all():
            self.findings |= dict.fromkeys(f for f in found.findings if f.kind == "nonfinite")
            raise FloatingPointError("the Jacobian is not finite")
        self.slopes.idle &= ~matrix.any(0)
        return matrix

    def slope_of_squares(self, x: np.ndarray) -> np.ndarray:
        """At a probe."""
        found = self._aside(x, lambda: self.objective.gradients(as_jacobian=True))
        if found is None:
            return np.full(x.size, np.nan)
        matrix = self.layout.join(found, np.shape(found.value)).reshape(-1, x.size)
        return np.asarray(2 * np.ravel(device.to_host(found.value)) @ matrix)

    def step_done(self, loss: float) -> None:
        self.history.append(self.sign * loss)
        self._meter(Progress("step", len(self.history), self.steps, self.history))
        self.after_step()

    def projected(self, x: np.ndarray, gradient: np.ndarray, near: Any = 0) -> np.ndarray:
        """The part of a gradient that the bounds leave room to follow."""
        return np.where(np.where(gradient > 0, x <= self.low + near, x >= self.high - near), 0, gradient)
