"""What `%%uncertainty` shows: each output with its error, and each input with its share of the variance."""

import math
from typing import NamedTuple

import numpy as np

from diffmagic.display.describe import (
    SETTINGS,
    curve,
    listed_findings,
    name_cell,
    parts,
    rerun_lines,
    shown_rows,
    unit_cell,
)
from diffmagic.display.parts import Part, Table, Text
from diffmagic.display.summary import number, shortened, summaries, unit_text
from diffmagic.model.labelled import labels_at
from diffmagic.model.uncertainty import Budget, Uncertainty

_FEW_ENTRIES = 12  # an array up to this size gets a row for each entry
_MOST_COLUMNS = 6  # of shares


class _Row(NamedTuple):
    name: str
    span: slice
    unit: str = ""


def to_its_error(value: float, error: float) -> str:
    """With enough digits to reach the third of the error."""
    if not (0 < error < math.inf and 0 < abs(value) < math.inf):
        return number(value, 6)
    needed = math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) + 3
    return f"{value:#.{min(max(needed, 3), 16)}g}".rstrip(".")


def percent(share: float) -> str:
    return "?" if math.isnan(share) else f"{round(100 * share, 1) + 0:,.1f}%"


def _rows(budget: Budget) -> list[_Row]:
    rows = []
    for output in budget.outputs:
        first, size, unit = output.span.start, math.prod(output.shape), unit_text(output.unit)
        if size <= _FEW_ENTRIES:
            rows += [_Row(output.entry(i), slice(first + i, first + i + 1), unit) for i in range(size)]
        else:
            rows.append(_Row(f"{output.name} ({'×'.join(f'{n:,}' for n in output.shape)})", output.span, unit))
    return rows


def _figures(values: np.ndarray, errors: np.ndarray) -> list[Text]:
    if values.size == 1:
        return [Text(to_its_error(values[0], errors[0])), Text(f"± {number(errors[0], 3)}")]
    value, error = summaries([values, errors])
    return [value, Text(f"± {error.text}", picture=curve(errors.tolist()))]


def _outputs(budget: Budget, rows: list[_Row]) -> Table:
    cells = []
    for name, span, unit in rows:
        values, errors = budget.value[span], budget.stderr[span]
        has_ratio = values.size == 1 and values[0] != 0 and np.isfinite(errors[0])
        relative = Text(f"{number(100 * float(errors[0]) / abs(float(values[0])), 3)}%" if has_ratio else "", "muted")
        sampled = [Text("")] * 2
        if budget.sampled is not None:
            sampled = _figures(budget.sampled.mean[span], budget.sampled.deviation[span])
        status = Text("incomplete" if budget.incomplete else "", "warning")
        cells.append([name_cell(name), *_figures(values, errors), Text(unit, "muted"), relative, *sampled, status])
    header = ["output", "value", "std. error", "unit", "relative", "sampled mean", "sampled error", "status"]
    return Table(header, cells, (*header[1:3], *header[4:7])).trimmed()


def _inputs(result: Uncertainty, columns: list[_Row]) -> list[Part]:
    budget = result._budget
    shares = [budget.pooled_shares(column.span) for column in columns]
    sizes = {name: max(np.nan_to_num(share[name]) for share in shares) for name in budget.inputs}
    names, _ = shown_rows(list(budget.inputs), result.findings, sizes)
    cells = []
    for name in [*names, *(name for name in budget.shares if name not in budget.inputs)]:
        about = [finding for finding in result.findings if name in finding.params]
        tone = "warning" if any(finding.severity == "warning" for finding in about) else "muted"
        status = Text(", ".join(dict.fromkeys(finding.kind for finding in about)), tone)
        given = [Text(name, "muted"), Text(""), Text(""), Text("")]
        if name in budget.inputs:
            value, sigma = summaries(budget.inputs[name])
            given = [name_cell(name), value, Text(f"± {sigma.text}"), unit_cell(labels_at(name))]
        cells.append([*given, *(Text(percent(x[name])) for x in shares), status])
    titles = [f"share of {shortened(column.name, 24)}" for column in columns] if columns[1:] else ["share of variance"]
    header = ["input", "value", "sigma", "unit", *titles, "status"]
    left = len(budget.inputs) - len(names)
    more = [Text(f"… and {left:,} more inputs in .shares", "muted")] if left else []
    return [Table(header, cells, ("value", "sigma", *titles)).trimmed(), *more]


@parts.register
def _uncertainty(result: Uncertainty) -> list[Part]:
    budget = result._budget
    rows = _rows(budget)
    checked = f", and {budget.sampled.runs:,} samples" if budget.sampled else ""
    found: list[Part] = [Text(f"standard uncertainty, to first order{checked}", "title")]
    found.append(_outputs(budget, rows[: SETTINGS.rows]))
    if len(rows) > SETTINGS.rows:
        found.append(Text(f"… and {len(rows) - SETTINGS.rows:,} more outputs in .value and .stderr", "muted"))
    whole = [_Row(output.name, output.span) for output in budget.outputs if math.prod(output.shape)]
    columns = rows if len(rows) <= _MOST_COLUMNS else whole
    found += _inputs(result, columns[:_MOST_COLUMNS])
    if any(column.span.stop - column.span.start > 1 for column in columns[:_MOST_COLUMNS]):
        found.append(Text("an array's shares are of its summed variance; for each entry's, see .shares", "muted"))
    if len(columns) > _MOST_COLUMNS:
        found.append(Text(f"… and the shares of {len(columns) - _MOST_COLUMNS:,} more outputs in .shares", "muted"))
    return [*found, *rerun_lines(budget.rerun), *listed_findings(result.findings)]
