"""The parts that a result is described in."""

from dataclasses import dataclass, field

import numpy as np

from diffmagic.model.findings import Finding


@dataclass
class Picture:
    """A few values to draw: bars for one axis, a heat map for two, or a `curve`."""

    values: np.ndarray
    curve: bool = False
    least_scale: float = 0  # full colour or height is for the largest value, or for this if it is larger

    def levels(self) -> np.ndarray:
        """From -1 to 1, or from 0 to 1 for a curve. Infinities are at the ends, and NaN is at the top."""
        finite = self.values[np.isfinite(self.values)]
        base = finite.min() if self.curve and finite.size else 0
        scale = max(np.max(abs(finite - base), initial=0), self.least_scale) or 1
        return np.nan_to_num((self.values - base) / scale, nan=1, posinf=1, neginf=0 if self.curve else -1)


@dataclass
class Text:
    """`tone` is "", "title", "code", "source", "muted", "warning" or "good"."""

    text: str
    tone: str = ""
    picture: Picture | None = None


@dataclass
class Table:
    header: list[str]
    rows: list[list[Text]]
    right: tuple[str, ...] = field(default=())  # the columns that hold numbers

    def trimmed(self) -> "Table":
        """Without the columns that are empty."""
        kept = [i for i in range(len(self.header)) if any(row[i].text or row[i].picture for row in self.rows)]
        return Table([self.header[i] for i in kept], [[row[i] for i in kept] for row in self.rows], self.right)


Part = Text | Table | Finding
