"""Collecting findings, one for each line and kind, and the words for each."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from diffmagic.core.positions import in_package
from diffmagic.core.tape import Step
from diffmagic.model.findings import Finding, Span, listed


class Wording(NamedTuple):
    """`{names}` are the parameters, `{first}` is the first of them and `{op}` is the operation."""

    kind: str
    severity: str
    message: str
    label: str
    hint: str


UNUSED = Wording(
    "unused",
    "warning",
    "no gradient for {names}",
    "the loss doesn't depend on {them}",
    "if the loss uses a value that was computed from {first} beforehand, compute that here instead; "
    "otherwise take it out of the parameters",
)
UNUSED_NUMBER = UNUSED._replace(
    label="a number has no identity, so only reads of it from the container that was passed are followed",
    hint="read {first} from that container inside the function; or make it an array, with np.array(...), which is "
    "followed under any name",
)
SHARED = Wording(
    "thread",
    "note",
    "another thread read {names} during the run",
    "the run didn't start that thread, so what it computed counts as constant",
    "if the loss uses its results, start it in the differentiated code, or use a ThreadPoolExecutor",
)
REBOUND = Wording(
    "rebound",
    "note",
    "the cell leaves another value at {names}",
    "the gradient is for the value from before",
    "the next run starts from the new value: to keep {first}, give that a new name",
)
DISCRETE = Wording(
    "discrete",
    "warning",
    "no gradient for {names}",
    "flat between its steps",
    "for the slope of a smoothed loss, add --estimator smooth (and --bounds {first}=LOW:HIGH if {first} has a "
    "valid range)",
)
DISCRETE_MASK = DISCRETE._replace(
    hint="if the loss averages over these entries, add --estimator jump; "
    + DISCRETE.hint.replace("for the", "or for the", 1)
)
JUMP = Wording(
    "jump",
    "warning",
    "the gradient for {names} is incomplete",
    "the loss jumps where an entry crosses this threshold, and the gradient leaves out that share",
    "to estimate it from the entries near the threshold, add --estimator jump; or replace the step by a steep sigmoid",
)
ROUNDED = JUMP._replace(
    label="the loss jumps at each of its fine steps, and the gradient leaves out their trend",
    hint="use the value without rounding; or to keep the rounding and count its trend, add --estimator jump",
)
COUNTED = JUMP._replace(
    label="this number of steps moves with {first}, and the gradient leaves out the steps that come and go",
    hint="take a fixed number of steps, and let their size move, as np.linspace does",
)
RUNAWAY = Wording(
    "chaotic",
    "warning",
    "the gradient for {names} has grown by many orders of magnitude",
    "each turn of this loop magnifies a small change, so the slope holds only for moves near rounding",
    "use shorter stretches of the run; or for the trend of a long average, add --estimator smooth",
)
INTEGER = Wording(
    "integer",
    "warning",
    "no gradient for {names}",
    "a whole number that only counts, indexes or compares",
    "for the trend between whole numbers, add --estimator smooth (and --bounds {first}=LOW:HIGH if {first} has a "
    "valid range); if it is a size or an index, take it out of the parameters",
)
SEARCH = Wording(
    "escaped",
    "warning",
    "the gradient for {names} is incomplete",
    "a search closes in on a value here, and its branches carry no gradient",
    "find the root with scipy.optimize.brentq or with Newton steps, which have gradients",
)
SAMPLED = Wording(
    "sampled",
    "warning",
    "the gradient for {names} leaves out a random draw",
    "a discrete draw: the parameters change its odds, not its value",
    "for the gradient of the expected loss, add --estimator exact (for a few small draws) or --estimator score",
)
SAMPLED_MANY = SAMPLED._replace(
    hint="this run makes many draws: if it averages over repeats, compute one repeat in the cell and add "
    "--estimator score --samples N for the gradient of the expected loss"
)
SAMPLED_JUMP = SAMPLED._replace(
    label="a jump at a random place: on average it has a slope, which no single run shows",
    hint="for the gradient of the expected loss, add --estimator smooth",
)
ESCAPED = Wording(
    "escaped",
    "warning",
    "the gradient for {names} is incomplete",
    "the value can't be followed through {op}",
    "put this step in a function that takes all its inputs as arguments, and wrap that in diffmagic.blackbox for "
    "finite differences; or write it with NumPy; or, if it should count as a constant, apply "
    "diffmagic.stop_gradient to its input",
)
OTHER_FUNCTION = Wording(
    "mismatch",
    "warning",
    "the gradient for {names} doesn't belong to this value",
    "CuPy's {op} gave another value than NumPy's formula, which the gradient is of",
    "write this step out in simpler operations, or make the call on host arrays",
)
STOPPED = Wording(
    "stopped", "note", "no gradient for {names}", "every path is cut here", "remove stop_gradient to get one"
)
NUMERIC = Wording(
    "numeric",
    "note",
    "part of the gradient for {names} comes from finite differences",
    "{op} has no rule",
    "it takes four calls or more for each input entry: for an exact gradient, write this step with functions that "
    "have rules",
)
HOST = Wording(
    "host",
    "note",
    "a call left the GPU",
    "CuPy lacks {op} or these arguments, so it ran on the host",
    "the gradient is right, but each call costs two transfers: if it is in a loop, use a function that CuPy has",
)
ZERO = Wording(
    "zero",
    "warning",
    "the gradient for {names} is zero",
    "{op} has zero slope at these values",
    "unless this is an optimum, start from other values of {first}, or use a function that isn't flat here",
)
CANCELLED = ZERO._replace(label="its contributions cancel, or only reach entries that the loss doesn't use")
NAN_VALUE = Wording(
    "nonfinite",
    "warning",
    "the loss is not finite, so the gradient for {names} has no meaning",
    "{op} gave the first NaN or infinity here",
    "keep its input in range: clip it, add a small offset, or use a form that can't overflow such as np.logaddexp",
)
NAN_DATA = NAN_VALUE._replace(
    label="an input here already holds NaN or infinity",
    hint="drop or fill the missing entries, or mask them with np.where or np.nansum",
)
NAN_SLOPE = Wording(
    "nonfinite",
    "warning",
    "the gradient for {names} is not finite",
    "the slope of {op} is infinite or undefined at these values",
    "move its input off this point, for instance by adding a small offset such as 1e-12",
)
CUSP = Wording(
    "kink",
    "note",
    "a convention decided the gradient for {names}",
    "{op} has no slope at zero, and zero was used",
    "that is usually what is wanted; to make the loss smooth, add a small offset under the root",
)
TIE = Wording(
    "kink",
    "note",
    "a convention decided the gradient for {names}",
    "{op} is exactly at a corner, and the mean of the slopes was used",
    "move {first} slightly to see the slope on one side",
)
ONE_SIDED = Wording(
    "kink",
    "note",
    "a convention decided the gradient for {names}",
    "{op} is exactly at a corner, and the slope on one side was used",
    "move {first} slightly to see whether the slope changes",
)
SPECIAL_CASE = Wording(
    "kink",
    "warning",
    "the gradient for {names} is that of a special case",
    "equal only at exactly this value",
    "nearby values take the other branch, whose slope may differ: move {first} slightly, or use one formula for both",
)
SHORTCUT = SPECIAL_CASE._replace(
    label="within this tolerance only at exactly this value",
    hint="nearby values take the other branch, whose slope may differ: use one formula for both, or a series that has "
    "the right slope; if this ends an iteration, start it cold, away from its solution",
)
CONVERGED = SPECIAL_CASE._replace(
    label="the value has converged, but its slope has not, so the tiniest move would flip this",
    hint="start the iteration cold, away from its solution; or solve with scipy.optimize.brentq or fsolve, whose "
    "gradients don't depend on the start",
)
WHOLE_NUMBER = SPECIAL_CASE._replace(
    label="rounding down and rounding up agree only at exactly this value",
    hint="for the upper neighbour, take floor(x) + 1 in place of ceil(x)",
)


@dataclass
class _Entry:
    wording: Wording
    spans: tuple[Span, ...]
    op: str
    names: dict[str, None] = field(default_factory=dict)


class Report:
    def __init__(self, order: Iterable[str]) -> None:
        self._order = {name: i for i, name in enumerate(order)}
        self._entries: dict[object, _Entry] = {}
        self._spans: dict[object, tuple[Span, ...]] = {}

    def spans(self, step: Step | None) -> tuple[Span, ...]:
        if step is None:
            return ()
        place = step.place
        if place not in self._spans:
            self._spans[place] = step.spans()
        return self._spans[place]

    def add(self, wording: Wording, names: Iterable[str], step: Step | None = None, why: str = "") -> None:
        if step is not None and (inner := in_package(*step.position)):
            reason, end, remedy = why.partition("\n")
            why = reason and f"{reason}, at {inner}{end}{remedy}"
            wording = wording if reason else wording._replace(label=f"{wording.label}, at {inner}")
        self.add_at(wording, names, self.spans(step), step.op.name if step else "", why)

    def add_at(
        self, wording: Wording, names: Iterable[str], spans: tuple[Span, ...], op: str = "", why: str = ""
    ) -> None:
        if why:
            why, _, remedy = why.partition("\n")  # a reason may bring a better remedy than the usual one
            wording = wording._replace(label=f"{wording.label}: {why}", hint=remedy or wording.hint)
        key = (wording.kind, wording.severity, wording.message, spans and (spans[0].place, spans[0].line))
        for name in names:
            self._entries.setdefault(key, _Entry(wording, spans, op)).names[name] = None

    def covers(self, name: str, *kinds: str) -> bool:
        return any(name in entry.names and entry.wording.kind in kinds for entry in self._entries.values())

    def withdraw(self, kind: str, names: Iterable[str]) -> None:
        for entry in self._entries.values():
            for name in names if entry.wording.kind == kind else ():
                entry.names.pop(name, None)
        self._entries = {key: entry for key, entry in self._entries.items() if entry.names}

    def findings(self) -> list[Finding]:
        found = []
        for entry in self._entries.values():
            names = tuple(sorted(entry.names, key=self._order.__getitem__))
            words = {"names": listed(names), "first": names[0], "op": entry.op, "them": "them" if names[1:] else "it"}
            kind, severity, *texts = entry.wording
            message, label, hint = (_filled(text, words) for text in texts)
            found.append(Finding(kind, severity, names, message, hint, label, entry.spans))
        return found


def _filled(text: str, words: dict[str, str]) -> str:
    return re.sub(r"\{(names|first|op|them)\}", lambda match: words[match[1]], text)
