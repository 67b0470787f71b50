"""Parts as plain text."""

import numpy as np

from diffmagic.display.blocks import extremes
from diffmagic.display.parts import Part, Picture, Table, Text
from diffmagic.model.findings import width

_LEVELS = "▁▂▃▄▅▆▇█"


def render(parts: list[Part]) -> str:
    blocks: list[str] = []
    for part in parts:
        gap = (
            "\n" if blocks and not isinstance(part, Text) and not (isinstance(part, Table) and len(blocks) == 1) else ""
        )
        blocks.append(
            gap + (_table(part) if isinstance(part, Table) else _cell(part) if isinstance(part, Text) else str(part))
        )
    return "\n".join(blocks)


def _cell(cell: Text) -> str:
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in cell.text)
    return f"{text} {_sparkline(cell.picture)}".rstrip() if cell.picture else text


def _sparkline(picture: Picture) -> str:
    """Each character shows the level that is farthest from the usual one, or "!" for a value that isn't finite."""
    if picture.values.ndim != 1 or len(picture.values) < 2:
        return ""
    levels = picture.levels()
    usual = np.median(levels) if picture.curve else 0
    levels = extremes(np.where(np.isfinite(picture.values), levels - usual, np.nan), 16) + usual
    ends = [-1 if np.any(levels < 0) and not picture.curve else 0, 1]
    steps = np.interp(levels, ends, [0, len(_LEVELS) - 1])
    line = "".join("!" if np.isnan(step) else _LEVELS[round(step)] for step in steps)
    return "" if len(set(line)) == 1 else line


def _table(table: Table) -> str:
    rows = [table.header, *([_cell(cell) for cell in row] for row in table.rows)]
    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * n for n in widths])

    def padded(text: str, n: int, heading: str) -> str:
        space = " " * (n - width(text))
        return space + text if heading in table.right else text + space

    return "\n".join("  ".join(map(padded, row, widths, table.header)).rstrip() for row in rows)
