"""Parts as HTML that survives an untrusted notebook: inline styles, inherited text colour, and pictures as images."""

import base64
import re
from html import escape

import numpy as np

from diffmagic.display.parts import Part, Picture, Table, Text
from diffmagic.model.findings import Finding

# Translucent, so that they suit light and dark themes alike.
_RULE = "rgba(128,128,128,0.35)"
_COLOURS = {"error": "229,72,77", "warning": "230,150,20", "note": "70,140,230"}
_POSITIVE, _NEGATIVE, _NOT_FINITE = "#e0703a", "#3f8fe0", "#d43fd4"
_MONO = "font-family:Menlo,Consolas,'DejaVu Sans Mono',monospace;font-size:12.5px"
_BARE = f"{_MONO};background:transparent;color:inherit;padding:0"
_LONGEST_PHRASE, _LONGEST_WORD = 14, 20  # in characters; longer ones may be broken across lines
_TONES = {
    "title": "font-weight:600",
    "muted": "opacity:0.7",
    "good": "opacity:0.7",
    "warning": f"background:rgba({_COLOURS['warning']},0.28);padding:1px 6px;border-radius:3px;font-weight:600;"
    "display:inline-block",
}


def render(parts: list[Part]) -> str:
    blocks = [
        _table(part) if isinstance(part, Table) else _finding(part) if isinstance(part, Finding) else _line(part)
        for part in parts
    ]
    style = "font-size:13px;overflow-wrap:break-word"
    return f'<div class="diffmagic tex2jax_ignore mathjax_ignore" style="{style}">{"".join(blocks)}</div>'


def _line(text: Text) -> str:
    return f'<div style="margin:4px 0">{_cell(text)}</div>'


def _cell(cell: Text) -> str:
    if cell.tone in ("code", "source"):
        room = f"display:inline-block;min-width:{min(len(cell.text), _LONGEST_WORD) * 0.61:.1f}em"
        html = f'<code style="{_BARE};white-space:pre-wrap;{room}">{_breakable(cell.text)}</code>'
    else:
        html = " ".join(map(_phrase, re.split("(?<=[,…]) ", cell.text)))
        html = f'<span style="{_TONES[cell.tone]}">{html}</span>' if cell.tone else html
    return f"{html} {_image(cell.picture)}" if cell.picture else html


def _phrase(text: str) -> str:
    """Kept on one line if it is short, as are the words of a longer one: a browser would break 1e-05 at its hyphen."""
    if len(text) > _LONGEST_PHRASE and " " in text:
        return " ".join(map(_phrase, text.split(" ")))
    if len(text) > _LONGEST_WORD or not re.search("[ -]", text):
        return _breakable(text)
    return f'<span style="white-space:nowrap">{escape(text)}</span>'


def _breakable(text: str) -> str:
    """A table's column is as wide as its longest word, unless that may be broken."""
    return " ".join(
        f'<span style="word-break:break-all">{escape(word)}</span>' if len(word) > _LONGEST_WORD else escape(word)
        for word in text.split(" ")
    )


def _table(table: Table) -> str:
    def row(tag: str, cells: list[str], extra: str) -> str:
        sides = ["right" if heading in table.right else "left" for heading in table.header]
        style = f"padding:3px 6px;white-space:normal;max-width:none;vertical-align:middle;{extra}"
        inner = "".join(
            f'<{tag} style="text-align:{side};{style}">{c}</{tag}>' for side, c in zip(sides, cells, strict=True)
        )
        return f'<tr style="background:transparent">{inner}</tr>'

    head = row("th", list(map(_phrase, table.header)), f"border-bottom:1px solid {_RULE};font-weight:600")
    body = "".join(row("td", list(map(_cell, cells)), "") for cells in table.rows)
    style = "border-collapse:collapse;margin:4px 0 8px;table-layout:auto;font-size:13px;color:inherit"
    return f'<table style="{style}"><thead>{head}</thead><tbody>{body}</tbody></table>'


def _finding(finding: Finding) -> str:
    colour = _COLOURS[finding.severity]
    lines = [f"<div><b>{finding.severity}:</b> {escape(finding.message)} ({finding.kind})</div>"]
    label = f"<i>{escape(finding._label)}</i>"
    if finding._spans:
        span, *callers = finding._spans
        before, marked, after = map(
            escape, (span.source[: span.start], span.source[span.start : span.end], span.source[span.end :])
        )
        mark = f"background:rgba({colour},0.3);color:inherit;border-bottom:2px solid rgb({colour});padding:0"
        source = f'{span.line} | {before}<mark style="{mark}">{marked}</mark>{after}'
        lines.append(f'<div style="opacity:0.7">{escape(str(span))}</div>')
        lines.append(
            f'<div style="margin:3px 0"><code style="{_BARE};white-space:pre-wrap">{source}</code>'
            f" &emsp;← {label}</div>"
        )
        lines += [f'<div style="opacity:0.7">called from {escape(str(caller))}</div>' for caller in callers]
    elif finding._label:
        lines.append(f"<div>{label}</div>")
    if finding.hint:
        lines.append(f"<div><b>help:</b> {escape(finding.hint)}</div>")
    style = f"border-left:3px solid rgb({colour});background:rgba({colour},0.08);padding:6px 10px;margin:6px 0"
    return f'<div style="{style};max-width:860px;line-height:1.5">{"".join(lines)}</div>'


def _image(picture: Picture) -> str:
    values, scaled, finite = picture.values, picture.levels(), np.isfinite(picture.values)
    colours = np.where(finite, np.where(values < 0, _NEGATIVE, _POSITIVE), _NOT_FINITE)
    if picture.curve:
        box, size = (80, 20), (80, 20)
        places = np.column_stack([np.linspace(2, 78, len(values)), 18 - 16 * scaled]).round(1)
        points = " ".join(f"{x},{y}" for x, y in places)
        shapes = f'<polyline points="{points}" fill="none" stroke="{_NEGATIVE}" stroke-width="1.5"/>'
        shapes += "".join(f'<circle cx="{x}" cy="{y}" r="2" fill="{_NOT_FINITE}"/>' for x, y in places[~finite])
    elif values.ndim == 1:
        box, size = (len(values), 2), (min(64, 8 * len(values)), 20)
        shapes = "".join(
            f'<rect x="{i + 0.1}" y="{1 - max(v, 0):.2f}" width="0.8" '
            f'height="{max(abs(v), 0.05):.2f}" fill="{colours[i]}" opacity="{min(1, 0.3 + 14 * abs(v)):.2f}"/>'
            for i, v in enumerate(scaled)
        )
    else:
        box = (values.shape[1], values.shape[0])
        size = (max(8, min(64, round(32 * box[0] / box[1]))), 32)
        shapes = "".join(
            f'<path d="M{j} {i}h1v1h-1z" fill="{colours[i, j]}" opacity="{0.06 + 0.94 * abs(v):.2f}"/>'
            for (i, j), v in np.ndenumerate(scaled)
        )
    frame = f'viewBox="0 0 {box[0]} {box[1]}" preserveAspectRatio="none"'
    frame += ' shape-rendering="crispEdges"' if values.ndim == 2 else ""
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>{shapes}</svg>'
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
    style = f"vertical-align:middle;margin:0 0 0 6px;width:{size[0]}px;height:{size[1]}px;max-width:none"
    return f'<img src="{source}" alt="" width="{size[0]}" height="{size[1]}" style="{style}">'
