"""What a fit shows."""

import math

import numpy as np

from diffmagic.display.describe import curve, listed_findings, name_cell, parts, shown_rows, skipped_lines, status_cell
from diffmagic.display.parts import Part, Table, Text
from diffmagic.display.summary import number, summaries
from diffmagic.results import Fit

_MOST_ENTRIES = 12  # a fitted array up to this size gets a row for each entry


@parts.register
def _fit(result: Fit) -> list[Part]:
    names, more = shown_rows(list(result.params), result.findings)
    rows = []
    for name in names:
        columns = [result._start[name], result.params[name], result.stderr[name]]
        shape = np.shape(columns[1])
        for index in np.ndindex(shape) if 0 < math.prod(shape) <= _MOST_ENTRIES and shape else [()]:
            cells = [Text("") if x is None else summaries([x[index] if index else x])[0] for x in columns]
            if columns[2] is not None and np.ndim(columns[2][index] if index else columns[2]) == 0:
                cells[2] = Text(f"± {number(columns[2][index] if index else columns[2], 3)}")
            label = f"{name}[{', '.join(map(str, index))}]" if index else name
            rows.append([name_cell(label), *cells, status_cell(result, name)])
    header = ["parameter", "start", "fitted", "std. error", "status"]
    title = Text(result._summary, "title", curve(result.history) if len(result.history) > 1 else None)
    found: list[Part] = [title, Table(header, rows, tuple(header[1:4])).trimmed(), *more]
    found += skipped_lines(result.params._skipped)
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
