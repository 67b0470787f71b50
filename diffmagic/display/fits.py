"""What a fit shows."""

import dataclasses
import math
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.display.describe import (
    SETTINGS,
    curve,
    listed_findings,
    name_cell,
    parts,
    rerun_lines,
    shown_rows,
    skipped_lines,
    status_cell,
    unit_cell,
)
from diffmagic.display.parts import Part, Table, Text
from diffmagic.display.summary import number, summaries
from diffmagic.model.labelled import labels_at
from diffmagic.model.results import Fit, tabulate
from diffmagic.run.flattening import entry_name

_FEW_ENTRIES = 12  # an array up to this size gets a row for each entry, even in a full table
_MOST_MARKED = 5  # rows for the entries of a summarised array that have a warning
_MOST_NOTES = 6


def _digits(value: Any, start: Any, error: Any) -> int:
    """Enough to reach the second digit of the error. Without one, of the way from the start."""
    known = error is not None and 0 < error < math.inf
    unit = error if known else abs(value - start) / 100
    if not 0 < unit < math.inf or not 0 < abs(value) < math.inf:
        return 6
    needed = math.floor(math.log10(abs(value))) - math.floor(math.log10(unit)) + 2
    return min(max(needed, 6), np.finfo(np.result_type(value, 1.0)).precision if known else 12)


def _columns(result: Fit, name: str) -> tuple[Any, Any, Any]:
    return result._start[name], result.params._entries[name], result.stderr._entries[name]


def _entry(result: Fit, name: str, index: tuple[int, ...]) -> list[Text]:
    start, value, error = (
        None if x is None else np.asarray(device.to_host(x[index] if index else x))[()] for x in _columns(result, name)
    )
    digits = _digits(value, start, error)
    others = {kind for kind, masks in result._marks.items() if name in masks and not masks[name][index]}
    own = dataclasses.replace(result, findings=tuple(f for f in result.findings if f.kind not in others))
    spread = Text("" if error is None else f"± {number(error, 3)}")
    cells = [Text(number(start, digits)), Text(number(value, digits)), spread]
    return [name_cell(entry_name(name, index)), *cells, unit_cell(labels_at(name)), status_cell(own, name)]


def _summary(result: Fit, name: str) -> list[list[Text]]:
    """An array by its ranges, and then its first entries with a warning, unless that is about all of them."""
    cells = [Text("") if x is None else summaries([x])[0] for x in _columns(result, name)]
    masks = [masks[name] for masks in result._marks.values() if name in masks and not masks[name].all()]
    marked = np.argwhere(np.any(masks, 0))[:_MOST_MARKED] if masks else ()
    row = [name_cell(name), *cells, unit_cell(labels_at(name)), status_cell(result, name)]
    return [row, *(_entry(result, name, tuple(i)) for i in marked)]


@tabulate.register
def _frame(result: Fit) -> Any:
    import pandas as pd

    rows: dict[str, list[Any]] = {}
    for name, value in result.params._entries.items():
        columns = [np.asarray(device.to_host(x)) for x in (result._start[name], value)]
        error = result.stderr._entries[name]
        columns.append(np.full(np.shape(value), np.nan) if error is None else np.asarray(device.to_host(error)))
        rows |= {entry_name(name, at): [x[at] for x in columns] for at in np.ndindex(np.shape(value))}
    return pd.DataFrame.from_dict(rows, "index", columns=["start", "value", "stderr"]).rename_axis("parameter")


@parts.register
def _fit(result: Fit) -> list[Part]:
    names, more = shown_rows(list(result.params), result.findings)
    rows, room, summarised = [], SETTINGS.rows - len(names), []
    for name in names:
        size = np.size(result.params._entries[name])
        if 0 < size <= max(_FEW_ENTRIES, room + 1):
            rows += [_entry(result, name, index) for index in np.ndindex(np.shape(result.params._entries[name]))]
            room -= size - 1
        else:
            rows += _summary(result, name)
            summarised += [name] * bool(size)
    if summarised:
        remark = f"for all entries, see .params[{summarised[0]!r}], or raise %config DiffMagics.max_rows"
        more = [*more, Text(remark, "muted")]
    header = ["parameter", "start", "fitted", "std. error", "unit", "status"]
    title = Text(result._summary, "title", curve(result.history) if len(result.history) > 1 else None)
    found: list[Part] = [title, Table(header, rows, tuple(header[1:4])).trimmed(), *more]
    if result._constraints:
        slacks = [[name_cell(text), *map(Text, numbers)] for text, *numbers in result._constraints]
        found.append(Table(["constraint", "slack", "multiplier"], slacks, ("slack", "multiplier")))
    found += [Text(note, "muted") for note in result._notes[-_MOST_NOTES:]]
    found += [*skipped_lines(result.params._skipped), *rerun_lines(result._rerun)]
    if result.correlation is not None:
        strengths = np.triu(np.nan_to_num(abs(result.correlation)), 1)
        pairs = [np.unravel_index(i, strengths.shape) for i in np.argsort(-strengths, axis=None)[:3]]
        strong = [
            f"{result._labels[i]} and {result._labels[j]} {result.correlation[i, j]:+.3f}"
            for i, j in pairs
            if strengths[i, j] > 0.7
        ]
        found += [Text(f"strongest correlations: {'; '.join(strong)}", "muted")] if strong else []
    return found + listed_findings([finding for finding in result.findings if finding not in result._announced])
