"""From a cell and the notebook's history to findings; or with `--upstream`, to a cell that needs none."""

import ast
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diffmagic.capture.programs import Cell
from diffmagic.capture.state.parameters import Leaf
from diffmagic.core import device
from diffmagic.core.positions import span_at
from diffmagic.core.values import copied, is_array
from diffmagic.model import paths, tree
from diffmagic.model.findings import Finding, Span, joined
from diffmagic.model.paths import Path
from diffmagic.run.repeats import Start
from diffmagic.upstream.history import parsed
from diffmagic.upstream.links import DISCRETE, DOUBTFUL, SURE, Links, Place
from diffmagic.upstream.prelude import Extended
from diffmagic.upstream.rerun import Plan, Rerun
from diffmagic.upstream.statements import Reader
from diffmagic.upstream.values import UNKNOWN, Origin, Scope, Site, Source

_LABELS = {
    SURE: "was computed from {} before this cell, and is held constant",
    DOUBTFUL: "was given a value from {} before this cell, and whatever it kept is held constant",
    DISCRETE: "was chosen by the value of {} before this cell, and is held constant",
}
_DEEPEST = 6  # levels of containers in which two values are compared


@dataclass
class Held:
    """A value that the cell reads, and that stands still when the parameters move."""

    site: Site
    place: Place
    origins: list[Origin] = field(default_factory=list)
    strengths: dict[str, int] = field(default_factory=dict)  # by parameter
    in_batches: bool = False


@dataclass
class Survey:
    """`remarks` list the statements that the `cell` runs again, which replace what is at the paths in `written`."""

    cell: Cell
    remarks: list[str] = field(default_factory=list)
    written: list[Path] = field(default_factory=list)

    def kept(self) -> Callable[[], None]:
        """What gives those paths their present values back."""
        namespace = self.cell.namespace
        saved = [(_at(namespace, path[:-1]), path[-1], _at(namespace, path)) for path in self.written]

        def restore() -> None:
            for holder, key, value in saved:
                with contextlib.suppress(AttributeError, TypeError):
                    if value is not UNKNOWN:
                        tree.put(holder, key, value)

        return restore


def survey(
    reader: Reader, cell: Cell, leaves: Sequence[Leaf], constant: Sequence[Path], over: Any, follow: bool
) -> Survey:
    """`over` is None, or the names and the iterable of `--over`. Findings are left in the cell."""
    start, result, batches = _read(reader, cell, over)
    last, links = reader.statement, Links(reader, leaves, constant)
    reached = links.frontier(result, start)
    if not any(link.held for origin in reached for link in links.of(origin)):
        return Survey(cell)
    places = links.note_views()
    held = _held(links, reached, places, links.frontier(batches, start))
    rerun = Rerun(reader.notebook, links, places, last)
    followable = [each for each in held if not each.in_batches and rerun.plan(each.origins) is not None]
    plan = rerun.plan([origin for each in followable for origin in each.origins]) if follow and followable else None
    order = [leaf.name for leaf in leaves]
    findings = [
        _finding(each, order, each in followable and not follow) for each in held if not plan or each not in followable
    ]
    if plan is None:
        cell.remarks = findings
        return Survey(cell)
    steps = rerun.steps(plan, cell.filename)
    extended = Extended(steps, cell.source, cell.filename, cell.namespace, cell.watching, cell.first_line)
    extended.remarks = findings + _mismatches(extended, followable, order)
    return Survey(extended, _listing(plan), rerun.written(plan))


def _read(reader: Reader, cell: Cell, over: Any) -> tuple[int, list[Origin], list[Origin]]:
    """The time at which the cell begins, the origins of its result, and those of its batches."""
    source = Source(cell.source, lambda _: cell.filename)
    (*body, last), scope, batches = parsed(source), Scope(source, reader.notebook), []
    reader.begin(None)
    start = reader.time
    with reader.trial():
        for statement in parsed(Source(f"for {', '.join(over[0])} in {over[1]}: pass", str)) if over else ():
            reader.block([statement], scope)
            batches = reader.contents(*(reader.variable(reader.notebook, name) for name in over[0]))
        reader.block(body if isinstance(last, ast.Expr) else [*body, last], scope)
        result = (
            last.value
            if isinstance(last, ast.Expr)
            else last.targets[0]
            if isinstance(last, ast.Assign)
            else last.target
        )  # type: ignore[attr-defined]
        return start, reader.contents(reader.value(result, scope)), batches


def _held(links: Links, reached: dict[Origin, int], places: dict[Origin, Place], batches: Any) -> list[Held]:
    found: dict[Any, Held] = {}
    for origin in sorted(reached, key=lambda origin: origin.time):
        own = [link for link in links.of(origin) if link.held]
        if own and origin in places and (site := _site(origin)):
            held = found.setdefault((site.source, site.line, site.start), Held(site, places[origin]))
            held.origins.append(origin)
            held.in_batches |= origin in batches
            for link in own:
                strength = max(link.strength, reached[origin])
                held.strengths[link.leaf] = min(strength, held.strengths.get(link.leaf, strength))
    return list(found.values())


def _site(origin: Origin) -> Site | None:
    return origin.site or (origin.statement and origin.statement.site)


def _span(site: Site) -> Span:
    return span_at(site.source.filename(), site.function, site.line, site.end_line, site.start, site.end)


def _finding(held: Held, order: list[str], followable: bool) -> Finding:
    strength, path = min(held.strengths.values()), paths.spell(held.place.path)
    names = tuple(name for name in order if held.strengths.get(name) == strength)
    if followable:
        remedy = "to follow it, add --upstream"
    elif held.in_batches:
        remedy = "the batches are made before the runs, so to follow it, compute it in this cell"
    else:
        remedy = "--upstream can't run this again by itself, so to follow it, compute it in this cell"
        remedy += ", or in a property" if held.site.function and len(held.place.path) > 1 else ""
    hint, label = f"{remedy}; if {path} is data, add --constant {path}", _LABELS[strength].format(joined(names))
    return Finding("upstream", "note" if strength else "warning", names, "", hint, label, (_span(held.site),))


def _listing(plan: Plan) -> list[str]:
    lines = [f"computed again: {paths.spell(path)}" for path in plan.cached]
    for statement in plan.statements:
        site: Any = statement.site
        span = _span(site)
        lines.append(f"ran again from {span}: {span.source[span.start : span.end]}{' …' * (site.end_line > site.line)}")
    return lines


def _at(namespace: dict[str, Any], path: Path) -> Any:
    value: Any = namespace
    with contextlib.suppress(LookupError, AttributeError, TypeError):
        for key in path:
            value = tree.get(value, key)
        return value
    return UNKNOWN


def _mismatches(cell: Extended, followed: list[Held], order: list[str]) -> list[Finding]:
    """Run the statements once, and compare what they give with the notebook's values."""
    before, start = [copied(_at(cell.namespace, held.place.path)) for held in followed], Start(cell)
    try:
        cell.prepare(False)
        differing = [
            x for x, old in zip(followed, before, strict=True) if _differs(old, _at(cell.namespace, x.place.path))
        ]
    finally:
        start.rewind()
    findings = {}
    for held in differing:
        path, names = paths.spell(held.place.path), tuple(name for name in order if name in held.strengths)
        message, label = (
            f"running the earlier statements again gives another {path}",
            "the gradient is for the new value",
        )
        hint = (
            "if these statements draw random numbers, draw those in a statement of their own; if one of their inputs "
            f"has changed since, run their cells again; if {path} is data, add --constant {path}"
        )
        findings[path] = Finding("mismatch", "warning", names, message, hint, label, (_span(held.site),))
    return list(findings.values())


def _differs(a: Any, b: Any, depth: int = 0) -> bool:
    if a is b or depth > _DEEPEST:
        return False
    if is_array(a) or hasattr(type(a), "__array__") or isinstance(a, int | float | complex):
        a, b = (np.asarray(device.to_host(each)) for each in (a, b))
        if a.shape != b.shape or a.dtype.kind not in "fc" or b.dtype.kind not in "fc":
            return a.shape != b.shape or (a.dtype.kind in "iub" and not np.array_equal(a, b))
        scale = np.finfo(a.dtype).eps ** 0.6 * np.max(abs(a), initial=0, where=np.isfinite(a))
        return not np.allclose(a, b, 0, scale, equal_nan=True)
    old, new = (dict(tree.slots(each)) for each in (a, b))
    return any(_differs(old[key], new[key], depth + 1) for key in old.keys() & new.keys())
