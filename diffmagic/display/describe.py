"""What each kind of result shows."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.display.parts import Part, Picture, Table, Text
from diffmagic.display.summary import number, shape_of, summaries
from diffmagic.findings import Finding, listed
from diffmagic.results import Fit, Gradients, Listing, Probe, Progress, Remarks

_MOST_FINDINGS = 12
_LONGEST_SOURCE = 70
_NOTHING = Text("nothing", "warning")


@dataclass
class Settings:
    rows: int = 30


SETTINGS = Settings()


@functools.singledispatch
def parts(result: Any) -> list[Part]:
    raise NotImplementedError


def listed_findings(findings: Sequence[Finding]) -> list[Part]:
    more = len(findings) - _MOST_FINDINGS
    return [*findings[:_MOST_FINDINGS], *([Text(f"… and {more} more in .findings", "muted")] if more > 0 else [])]


def shown_rows(names: Sequence[str], findings: Iterable[Finding] = ()) -> tuple[list[str], list[Part]]:
    """The rows that fit, with those that have a warning first in line; and a remark on the rest."""
    flagged = {name for finding in findings if finding.severity == "warning" for name in finding.params}
    chosen = set(sorted(names, key=lambda name: name not in flagged)[: SETTINGS.rows])
    left = [name for name in names if name not in chosen]
    warned = sum(name in flagged for name in left)
    remark = f"… and {len(left):,} more parameters" + (f", {warned:,} with warnings" if warned else "")
    return [name for name in names if name in chosen], [Text(remark, "muted")] if left else []


def skipped_lines(skipped: dict[str, str]) -> list[Part]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in skipped.items():
        by_reason.setdefault(reason, []).append(name)
    return [Text(f"skipped {listed(names, 6)}: {why}", "muted") for why, names in list(by_reason.items())[:6]]


def name_cell(name: str) -> Text:
    return Text(name if len(name) <= 60 else f"{name[:28]}…{name[-28:]}", "code")


@parts.register
def _remarks(result: Remarks) -> list[Part]:
    return listed_findings(result.findings)


@parts.register
def _listing(result: Listing) -> list[Part]:
    if not result.values:
        return [Text("No parameters are declared, so %%grad takes the floats that its cell reads.", "muted")]
    names, more = shown_rows(list(result.values))
    values = [result.values[name] for name in names]
    rows = [
        [name_cell(n), Text(shape_of(v), "muted"), s] for n, v, s in zip(names, values, summaries(values), strict=True)
    ]
    return [Table(["parameter", "shape", "value"], rows, ("value",)), *more, *skipped_lines(result.skipped)]


@parts.register
def _gradients(result: Gradients) -> list[Part]:
    details = result._details
    names, more = shown_rows(list(result), result.findings)
    present = [name for name in names if result[name] is not None]
    values = summaries([details.values[name] for name in names])
    slopes = dict(zip(present, summaries([result[name] for name in present], True), strict=True))
    uncertain = [name for name in present if result.stderr[name] is not None]
    errors = dict(zip(uncertain, summaries([result.stderr[name] for name in uncertain]), strict=True))
    rows = [
        [
            name_cell(name),
            Text(shape_of(details.values[name]), "muted"),
            value,
            slopes.get(name, _NOTHING),
            errors.get(name, Text("")),
            Text(_sensitivity(result, name)),
            status_cell(result, name),
        ]
        for name, value in zip(names, values, strict=True)
    ]
    header = ["parameter", "shape", "value", "estimate" if errors else "gradient", "std. error", "% per %", "status"]
    loss = (
        f"loss = {summaries([result.value])[0].text}"
        if np.size(result.value) == 1
        else f"result: {shape_of(result.value)}"
    )
    loss += "" if details.value_stderr is None else f" ± {number(details.value_stderr, 2)}"
    found: list[Part] = [Text(f"{loss}  ({details.title})" if details.title else loss, "title")]
    found += [Table(header, rows, ("value", *header[3:6])).trimmed(), *more, *skipped_lines(details.skipped)]
    if details.lines:
        found.append(_lines(details.lines))
    if details.probes:
        rows = [[name_cell(probe.label), *_probe(probe)] for probe in details.probes[: SETTINGS.rows]]
        found.append(Table(["showgrad", "value", "gradient", "visits"], rows, ("value", "gradient")).trimmed())
    return found + listed_findings(result.findings)


def _sensitivity(result: Gradients, name: str) -> str:
    """By how many percent the loss moves when a scalar moves by one percent."""
    numbers = (result[name], result._details.values[name], result.value)
    if any(x is None or np.size(x) != 1 or np.iscomplexobj(x) for x in numbers) or np.ndim(numbers[1]):
        return ""
    slope, value, loss = (device.number(x) for x in numbers)
    return number(slope * abs(value) / abs(loss), 3) if loss and math.isfinite(slope * value / loss) else ""


def status_cell(result: Gradients | Fit, name: str) -> Text:
    about = [finding for finding in result.findings if name in finding.params]
    kinds = list(dict.fromkeys(finding.kind for finding in about))
    if isinstance(result, Gradients):
        if result[name] is not None and {"escaped", "sampled"}.intersection(kinds):
            kinds.insert(0, "incomplete")
        if name in result._details.checked:
            kinds.append("checked")
    if any(finding.severity == "warning" for finding in about):
        return Text(", ".join(kinds), "warning")
    return Text(
        ", ".join(["ok", *kinds]) if "stopped" not in kinds and "noisy" not in kinds else ", ".join(kinds), "good"
    )


def _lines(lines: list[tuple[int, str, list[Probe]]]) -> Table:
    rows = []
    for at, source, probes in lines:
        source = source.expandtabs(4)
        source = source if len(source) <= _LONGEST_SOURCE else source[: _LONGEST_SOURCE - 1] + "…"
        for i, cells in enumerate([_probe(probe) for probe in probes] or [[Text("")] * 3]):
            rows.append([Text("" if i else str(at), "muted"), Text("" if i else source, "source"), *cells])
    return Table(["line", "source", "value", "gradient", "visits"], rows, ("line", "value", "gradient")).trimmed()


def _probe(probe: Probe) -> list[Text]:
    """The value and the gradient at the last visit, and how the gradient's size went over all visits."""
    if type(probe.value) is tuple:
        shape, *ends = probe.value
        size = "×".join(map(str, shape)) if len(shape) > 1 else f"({shape[0]},)"
        value = Text(f"{size}  {' … '.join(number(end, 3) for end in ends)}".rstrip())
    else:
        value = Text(number(probe.value))
    norms = [norm for norm in probe.norms if norm is not None]
    if probe.gradient is not None:
        gradient = summaries([probe.gradient], True)[0]
        gradient.tone = "" if 0 < (probe.norms[-1] or 0) < math.inf else "warning"
    else:
        gradient = Text("constant", "muted") if probe.constant else Text("nothing", "muted" if norms else "warning")
    visits = Text(f"{len(probe.norms):,}×" if len(probe.norms) > 1 else "", "muted")
    if len(probe.norms) > 1 and norms:
        visits.text += f", norm {number(norms[0], 2)} → {number(norms[-1], 2)}"
        visits.picture = curve(norms)
    return [value, gradient, visits]


def curve(values: Sequence[float]) -> Picture:
    points = np.asarray(values, float)[np.linspace(0, len(values) - 1, min(len(values), 60)).round().astype(int)]
    return Picture(np.log10(points) if np.all(points > 0) else points, curve=True)


@parts.register
def _progress(result: Progress) -> list[Part]:
    text = f"{result.label} {result.done:,}" + (f" of {result.total:,}" if result.total else "")
    if not result.history:
        return [Text(text, "muted")]
    return [Text(f"{text}, loss {number(result.history[-1], 6)}", "muted", curve(result.history))]
