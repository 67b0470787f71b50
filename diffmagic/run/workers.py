"""Where the many runs of an estimate or of a sum over batches take place."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from diffmagic.capture.programs import Cell
from diffmagic.core.nests import plain
from diffmagic.core.values import copied
from diffmagic.model.paths import Path
from diffmagic.model.results import Progress
from diffmagic.run.objective import Objective

Task = Callable[[Any, Any], Any]  # of an objective and an item
Meter = Callable[[Progress], None]


def run_for_real(objective: Objective) -> Any:
    """The result of a run that leaves its mark, and is traced only if `--device` needs that."""
    if objective.device is None:
        return objective.untraced()
    with objective.run(real=True) as run:
        return copied(plain(run.result))


class Workers:
    """This kernel, one run after another. A cluster is a subclass."""

    remote = False

    def map(self, task: Task, objective: "Repeated", items: Iterable[Any]) -> Iterator[Any]:
        """The task's result for each item, in order."""
        return (task(objective, item) for item in items)


class Repeated(Objective):
    """An objective whose every answer takes many runs."""

    def __init__(self, cell: Cell, declared: Sequence[Path] | None, device: str | None = None) -> None:
        super().__init__(cell, declared, device)
        self.workers = Workers()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"workers": Workers(), "meter": None}

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        # A cluster's workers may be threads of this process, which need their turns.
        return contextlib.nullcontext() if self.workers.remote else super().exclusive()

    def name_of(self, item: object) -> str:
        """What to call an item that was given to the workers."""
        return "one of the samples"
