"""Findings and errors: what diffmagic has to say about a gradient, as plain data."""

import os
import sys
import textwrap
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(frozen=True)
class Span:
    """A stretch of one source line. `start` and `end` count characters."""

    place: str
    line: int
    function: str | None
    source: str
    start: int
    end: int

    def __str__(self) -> str:
        return f"{self.place}, line {self.line}" + (f", in {self.function}" if self.function else "")


@dataclass(frozen=True, repr=False)
class Finding:
    """One thing to know about a gradient: what happened, where, and what to do."""

    kind: str
    severity: str
    params: tuple[str, ...]
    message: str
    hint: str
    _label: str = ""
    _spans: tuple[Span, ...] = ()  # the line to blame, then the calls that led there

    @property
    def source(self) -> str | None:
        """The text of the line to blame."""
        return self._spans[0].source if self._spans else None

    @property
    def line(self) -> int | None:
        """The number of that line, as an editor counts it."""
        return self._spans[0].line if self._spans else None

    def __str__(self) -> str:
        lines = [f"{self.severity}: {self.message} ({self.kind})"]
        if self._spans:
            span, *callers = self._spans
            before, marked = span.source[: span.start].expandtabs(4), span.source[span.start : span.end]
            carets = " " * width(before) + "^" * max(1, width(marked))
            lines += [f"  {span}", f"  {span.line} | {span.source.expandtabs(4)}"]
            lines.append(f"  {' ' * len(str(span.line))} | {carets} {self._label}".rstrip())
            lines += [f"  called from {caller}" for caller in callers]
        elif self._label:
            lines.append(f"  {self._label}")
        lines += textwrap.wrap(
            self.hint, 100, initial_indent="  help: ", subsequent_indent=" " * 8, break_on_hyphens=False
        )
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Finding {self.severity}: {self.message} ({self.kind})>"


def width(text: str) -> int:
    """Columns that `text` takes in a terminal."""
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def listed(names: Sequence[str], most: int = 4) -> str:
    """Names for a sentence, cut short when there are many."""
    if len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(names[: most - 1])} and {len(names) - most + 1} more"


def joined(names: Sequence[str]) -> str:
    """The same, with "and" before the last."""
    return f"{listed(names[:-1])} and {names[-1]}" if 1 < len(names) <= 4 else listed(names)


class DiffmagicError(Exception):
    """diffmagic can't go on. `finding` holds the reason when there is a line or a parameter to blame."""

    def __init__(self, reason: str | Finding) -> None:
        super().__init__(reason)
        self.finding = reason if isinstance(reason, Finding) else None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.args, {"__notes__": getattr(self, "__notes__", [])}


class MutationError(DiffmagicError):
    """A write can't be differentiated, and did not happen."""

    finding: Finding


class GradientWarning(UserWarning):
    """A gradient from `grad` or its relatives is missing, incomplete or not finite."""


def warn(findings: Iterable[Finding], kinks: bool = False) -> None:
    """Pass on the warnings, at the user's line. A corner that is harmless in a gradient may spoil a Hessian."""
    for finding in findings:
        if finding.severity == "warning" or (kinks and finding.kind == "kink"):
            level, frame = 1, sys._getframe()
            while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
                level, frame = level + 1, frame.f_back
            warnings.warn(str(finding).partition(": ")[2], GradientWarning, stacklevel=level)


# These say that a gradient is missing or zero, so one run's is overruled by another's gradient.
ABSENCES = ("unused", "discrete", "integer", "stopped", "zero")


def merged(findings: Iterable[Finding], present: Collection[str], nonzero: Collection[str]) -> list[Finding]:
    """The findings of several runs as one list, given the parameters whose total gradient exists, and isn't zero."""
    kept: dict[object, Finding] = {}
    for finding in findings:
        overruled = () if finding.kind not in ABSENCES else nonzero if finding.kind == "zero" else present
        key = (finding.kind, finding.severity, finding._spans[:1])
        first = kept.get(key, finding)
        names = tuple(name for name in dict.fromkeys(first.params + finding.params) if name not in overruled)
        if names or not finding.params:
            message = first.message.replace(f"for {listed(first.params)}", f"for {listed(names)}", 1)
            kept[key] = first if names == first.params else replace(first, params=names, message=message)
    return list(kept.values())
