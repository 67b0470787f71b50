"""Plain, silent runs of the cell with its inputs moved."""

import contextlib
from collections.abc import Iterator

import numpy as np

from diffmagic.capture.programs import Cell
from diffmagic.capture.state.assign import assigned
from diffmagic.model.findings import DiffmagicError
from diffmagic.model.uncertainty import Budget
from diffmagic.run.repeats import Start
from diffmagic.uncertainty.inputs import Inputs
from diffmagic.uncertainty.outputs import Outputs, on_host


class Trials:
    """Made before the real run. Each trial starts from that state, and so gets the same random numbers."""

    def __init__(self, cell: Cell, inputs: Inputs) -> None:
        self._cell, self.inputs, self._start = cell, inputs, Start(cell)
        self.possible = not self._start.snapshot.iterators  # a trial would use up their items
        self.failure = ""  # what the first trial that failed raised

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        with self._start.revisited(), np.errstate(all="ignore"):
            yield

    def repeats(self, budget: Budget, floor: np.ndarray) -> bool:
        """Whether a trial that moves nothing gives the real run's result, as far as its errors can tell."""
        change = self.change(np.zeros(self.inputs.layout.size), budget)
        return bool(np.all(abs(change) <= floor + 0.01 * budget.stderr, where=np.isfinite(budget.stderr)))

    def change(self, move: np.ndarray, budget: Budget) -> np.ndarray:
        """How far the flat result goes with the inputs. It is NaN if the cell fails there."""
        inputs = self.inputs
        values = inputs.layout.split(inputs.value + move)
        moved = {name: values[name] for name, span in inputs.layout.spans.items() if move[span].any()}
        with assigned(self._cell, inputs.parameters, moved):
            try:
                outputs = Outputs(self._cell.run(traced=False))
                if [part[:3] for part in outputs.parts] != [part[:3] for part in budget.outputs]:
                    raise DiffmagicError("the result has another shape")
                return on_host(outputs.flat) - budget.value
            except Exception as error:
                self.failure = self.failure or f"{type(error).__name__}: {error}"
                return np.full(budget.value.shape, np.nan)
            finally:
                self._start.rewind()


def rounding(budget: Budget, eps: float) -> np.ndarray:
    """For each entry of the result, a change that may be no more than rounding."""
    sizes = np.nan_to_num(abs(budget.value), posinf=0)
    for output in budget.outputs:
        sizes[output.span] = np.max(sizes[output.span], initial=0)
    return 64 * eps * sizes
