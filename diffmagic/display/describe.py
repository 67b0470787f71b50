"""What each kind of result shows."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from diffmagic.display import ranking
from diffmagic.display.blocks import outline
from diffmagic.display.parts import Part, Picture, Table, Text
from diffmagic.display.summary import number, shape_of, shortened, summaries, unit_text
from diffmagic.model.findings import Finding, listed
from diffmagic.model.labelled import labels_at
from diffmagic.model.labels import PLAIN, Labels
from diffmagic.model.results import Fit, Gradients, Listing, Probe, Progress, Remarks

_MOST_FINDINGS = 12
_LONGEST_SOURCE = 70
_LEAST_CHANGE = 1e-6  # a curve that changes by less than this part of its values is drawn flat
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


def shown_rows(
    names: Sequence[str], findings: Iterable[Finding] = (), sizes: Mapping[str, float] = MappingProxyType({})
) -> tuple[list[str], list[Part]]:
    """The rows that fit, and a remark on the rest."""
    flagged = ranking.flagged(findings)
    shown, left = ranking.choose(names, SETTINGS.rows, flagged, sizes)
    about = f", of norm up to {number(sizes[left[0]], 3)}" if left and left[0] in sizes else ""
    about += f", {warned:,} with warnings" if (warned := len(flagged.intersection(left))) else ""
    return shown, _more_rows(len(names), f"parameters{about}")


def _more_rows(count: int, what: str) -> list[Part]:
    remark = f"… and {count - SETTINGS.rows:,} more {what}. To see all: %config DiffMagics.max_rows = {count}"
    return [Text(remark, "muted")] if count > SETTINGS.rows else []


def skipped_lines(skipped: dict[str, str]) -> list[Part]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in skipped.items():
        by_reason.setdefault(reason, []).append(name)
    return [Text(f"skipped {listed(names, 6)}: {why}", "muted") for why, names in list(by_reason.items())[:6]]


def rerun_lines(lines: Sequence[str]) -> list[Part]:
    more = [f"… and {len(lines) - SETTINGS.rows:,} more statements"] * (len(lines) > SETTINGS.rows)
    return [Text(shortened(line, 110), "muted") for line in (*lines[: SETTINGS.rows], *more)]


def name_cell(name: str) -> Text:
    return Text(shortened(name, 60), "code")


def unit_cell(labels: Labels) -> Text:
    return Text(unit_text(labels.unit), "muted")


def _slope_unit(name: str, result: Labels | None) -> Text:
    """For a parameter without a unit, it is that of the result's changes."""
    labels = labels_at(name)
    return unit_cell((result or PLAIN).of_change() if labels.unit is None else labels.of_slope(result))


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
        [name_cell(n), Text(shape_of(v), "muted"), s, unit_cell(labels_at(n))]
        for n, v, s in zip(names, values, summaries(values), strict=True)
    ]
    return [
        Table(["parameter", "shape", "value", "unit"], rows, ("value",)).trimmed(),
        *more,
        *skipped_lines(result.skipped),
    ]


@parts.register
def _gradients(result: Gradients) -> list[Part]:
    if result._joined is not None:
        return _by_output(result._joined, result._outputs)
    details = result._details
    sizes = ranking.norms(result)
    names, more = shown_rows(list(result), result.findings, sizes)
    shares, largest = ranking.sensitivities(result, names), ranking.largest(sizes)
    present = [name for name in names if result._entries[name] is not None]
    values = summaries([details.values[name] for name in names])
    slopes = dict(zip(present, summaries([result._entries[name] for name in present], True), strict=True))
    for name, scale in ranking.least_scales(result, sizes, shares).items():
        if picture := slopes[name].picture:
            picture.least_scale = scale
    statuses = {name: status_cell(result, name) for name in names}
    for name in largest.intersection(names):
        slopes[name].tone = "title"
        statuses[name].text += ", largest"
    signs = {name: "" if ranking.is_real_scalar(details.values[name]) or not shares[name] else "±" for name in shares}
    uncertain = [name for name in present if result.stderr._entries[name] is not None]
    errors = dict(zip(uncertain, summaries([result.stderr._entries[name] for name in uncertain]), strict=True))
    rows = [
        [
            name_cell(name),
            Text(shape_of(details.values[name]), "muted"),
            value,
            unit_cell(labels_at(name)),
            slopes.get(name, _NOTHING),
            errors.get(name, Text("")),
            _slope_unit(name, details.units) if name in slopes else Text(""),
            Text(signs[name] + number(shares[name], 3) if name in shares else ""),
            statuses[name],
        ]
        for name, value in zip(names, values, strict=True)
    ]
    slope = "estimate" if errors else "gradient"
    header = ["parameter", "shape", "value", "unit", slope, "std. error", "unit", "% per %", "status"]
    loss = (
        f"loss = {summaries([result.value])[0].text}"
        if np.size(result.value) == 1
        else f"result: {shape_of(result.value)}"
    )
    loss += "" if details.value_stderr is None else f" ± {number(details.value_stderr, 2)}"
    loss = f"{loss} {unit_text((details.units or PLAIN).unit)}".rstrip()
    found: list[Part] = [Text(f"{loss}  ({details.title})" if details.title else loss, "title")]
    found += [
        Table(header, rows, ("value", slope, "std. error", "% per %")).trimmed(),
        *more,
        *skipped_lines(details.skipped),
    ]
    found += rerun_lines(details.rerun)
    if details.lines:
        found.append(_lines(details.lines))
    return found + _probes(details.probes) + listed_findings(result.findings)


def _by_output(joined: Gradients, outputs: dict[str, Callable[[Any], Any]]) -> list[Part]:
    """A row for each output and parameter."""
    details, rows = joined._details, list[list[Text]]()
    names, more = shown_rows(list(joined), joined.findings, ranking.norms(joined))
    shown = list(outputs)[: max(1, SETTINGS.rows // len(names))]
    for output in shown:
        value = outputs[output](joined.value)
        units = details.output_units[output]
        first = [name_cell(output), Text(shape_of(value), "muted"), summaries([value])[0], unit_cell(units)]
        for name in names:
            g, e = (
                None if x is None else outputs[output](x) for x in (joined._entries[name], joined.stderr._entries[name])
            )
            slope = _NOTHING if g is None else summaries([g], True)[0]
            error = Text("") if e is None else summaries([e])[0]
            rows.append([*first, name_cell(name), slope, error, _slope_unit(name, units), status_cell(joined, name)])
            first = [Text("")] * 4
    if left := len(outputs) - len(shown):
        more = [*more, Text(f"… and {left:,} more outputs. To see them, raise %config DiffMagics.max_rows", "muted")]
    header = ["output", "shape", "value", "unit", "parameter", "gradient", "std. error", "unit", "status"]
    title = Text(f"result: {len(outputs):,} output{'s' * (len(outputs) > 1)}  ({details.title})", "title")
    found: list[Part] = [title, Table(header, rows, ("value", "gradient", "std. error")).trimmed(), *more]
    found += [*skipped_lines(details.skipped), *rerun_lines(details.rerun), *_probes(details.probes)]
    return found + listed_findings(joined.findings)


def _probes(probes: Sequence[Probe]) -> list[Part]:
    if not probes:
        return []
    rows = [[name_cell(probe.label), *_probe(probe)] for probe in probes[: SETTINGS.rows]]
    table = Table(["showgrad", "value", "gradient", "visits"], rows, ("value", "gradient")).trimmed()
    return [table, *_more_rows(len(probes), "from showgrad")]


def status_cell(result: Gradients | Fit, name: str) -> Text:
    about = [finding for finding in result.findings if name in finding.params]
    kinds = list(dict.fromkeys(finding.kind for finding in about))
    if isinstance(result, Gradients):
        lost = any(x.kind in ("escaped", "sampled", "upstream", "jump") and x.severity == "warning" for x in about)
        if result[name] is not None and lost:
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
        value = Text(f"{size}, {' … '.join(number(end, 3) for end in ends)}" if ends else size)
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
    points = np.asarray(values, float)
    points = points[outline(points, 60)]
    finite = points[np.isfinite(points)]
    if np.all(finite > 0) and -np.inf not in points:
        return Picture(np.log10(points), True, _LEAST_CHANGE)
    return Picture(points, True, _LEAST_CHANGE * np.max(abs(finite), initial=0))


@parts.register
def _progress(result: Progress) -> list[Part]:
    text = f"{result.label} {result.done:,}" + (f" of {result.total:,}" if result.total else "")
    if not result.history:
        return [Text(text, "muted")]
    return [Text(f"{text}, loss {number(result.history[-1], 6)}", "muted", curve(result.history))]
