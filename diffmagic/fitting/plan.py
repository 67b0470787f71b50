"""What a fit is asked to do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from diffmagic.model.findings import Finding
from diffmagic.run.bounds import Bounds


@dataclass
class Plan:
    """The flags of a fit. `announce` is told the warnings about the starting point, before the first step."""

    announce: Callable[[tuple[Finding, ...]], None]
    method: str | None = None
    steps: int | None = None
    rate: float | None = None
    maximize: bool = False
    errors: bool = False
    bounds: Bounds = ()
    strict: bool = False  # a warning will undo the fit
    noise: Any = None
    robust: str | None = None
    constraints: Sequence[str] = ()
    epochs: int | None = None
    validate: str | None = None
