"""From a magic's flags to the objects that carry them out."""

from collections.abc import Callable, Sequence
from typing import Any

from IPython.core.error import UsageError

from diffmagic.capture.programs import Cell
from diffmagic.magics.arguments import Arguments
from diffmagic.objective import Objective
from diffmagic.paths import Path
from diffmagic.results import Progress


def objective_for(
    given: Arguments, cell: Cell, declared: Sequence[Path] | None, meter: Callable[[Progress], None]
) -> Objective:
    return Objective(cell, declared, given["--device"])


def fit_plan(given: Arguments) -> Any:
    raise UsageError
