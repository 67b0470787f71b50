"""Findings and errors: what diffmagic has to say about a gradient, as plain data."""

import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass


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


class DiffmagicError(Exception):
    """diffmagic can't go on. `finding` holds the reason when there is a line or a parameter to blame."""

    def __init__(self, reason: str | Finding) -> None:
        super().__init__(reason)
        self.finding = reason if isinstance(reason, Finding) else None


class MutationError(DiffmagicError):
    """A write can't be differentiated, and did not happen."""

    finding: Finding


class GradientWarning(UserWarning):
    """A gradient from `grad` or its relatives is missing, incomplete or not finite."""
