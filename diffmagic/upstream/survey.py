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
from diffmagic.upstream.links import DISCRETE, DOUBTFUL, REPLACED, SURE, UNREAD, Links, Place, assigned_first, at
from diffmagic.upstream.prelude import Extended
from diffmagic.upstream.rerun import Plan, Rerun
from diffmagic.upstream.statements import Reader
from diffmagic.upstream.values import UNKNOWN, Origin, Scope, Site, Slot, Source

_LABELS = {
    SURE: "was computed from {} before this cell, and is held constant",
    REPLACED: "was computed from {} before this cell, and is held constant wherever the cell doesn't replace it first",
    UNREAD: "could not be read, and whatever it computed from {} is held constant",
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
        saved = [(at(namespace, path[:-1]), path[-1], at(namespace, path)) for path in self.written]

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
    try:
        made, followed = _surveyed(reader, cell, leaves, constant, over, follow)
    except Exception as error:  # no fault in reading the earlier cells may stop this one
        message = f"the earlier cells could not be read ({type(error).__name__})"
        hint = "what they computed from the parameters is held constant; to follow it, compute it in this cell"
        cell.remarks = [Finding("unread", "warning" if follow else "note", (), message, hint)]
        return Survey(cell)
    if isinstance(made.cell, Extended):
        made.cell.remarks += _mismatches(made.cell, followed, [leaf.name for leaf in leaves])
    return made


def _surveyed(
    reader: Reader, cell: Cell, leaves: Sequence[Leaf], constant: Sequence[Path], over: Any, follow: bool
) -> tuple[Survey, list[Held]]:
    """With the values that the survey's cell follows. It runs none of the user's statements."""
    start, result, batches, fills = _read(reader, cell, over)
    last, links = reader.statement, Links(reader, leaves, constant)
    reached = links.frontier(result, start)
    if not any(link.held for origin in reached for link in links.of(origin)):
        return Survey(cell), []
    places = links.note_views()
    held = _held(links, reached, places, links.frontier(batches, start), fills, assigned_first(last))
    rerun = Rerun(reader.notebook, links, places, last)
    followable = [each for each in held if not each.in_batches and rerun.plan(each.origins) is not None]
    plan = rerun.plan([origin for each in followable for origin in each.origins]) if follow and followable else None
    order = [leaf.name for leaf in leaves]
    findings = [
        _finding(each, order, each in followable and not follow) for each in held if not plan or each not in followable
    ]
    if plan is None:
        cell.remarks = findings
        return Survey(cell), []
    steps = rerun.steps(plan, cell.filename)
    extended = Extended(steps, cell.source, cell.filename, cell.namespace, cell.watching, cell.first_line)
    extended.remarks = findings
    return Survey(extended, _listing(plan), rerun.written(plan)), followable


def _read(reader: Reader, cell: Cell, over: Any) -> tuple[int, list[Origin], list[Origin], set[Slot]]:
    """When the cell begins, the origins of its result and of its batches, and the entries that it fills."""
    source = Source(cell.source, lambda _: cell.filename)
    body, scope, batches = source.statements(), Scope(source, reader.notebook), []
    if isinstance(last := body[-1], ast.Expr):
        name = ast.copy_location(ast.Name("<result>", ast.Store()), last)
        body[-1] = last = ast.copy_location(ast.Assign([name], last.value), last)
    result = next(node for node in ast.iter_child_nodes(last) if isinstance(node, ast.Name))
    reader.begin(None)
    start, accesses = reader.time, dict[Slot, bool]()
    reader.accesses = accesses
    try:
        with reader.trial():
            if over:
                reader.top(ast.parse(f"for {', '.join(over[0])} in {over[1]}: pass").body[0], scope)
                batches = reader.contents(*(reader.variable(reader.notebook, name) for name in over[0]))
            for node in body:
                reader.top(node, scope)
            origins = reader.contents(reader.value(result, scope))
    finally:
        reader.accesses = None
    return start, origins, batches, {slot for slot, assigns in accesses.items() if assigns}


def _held(
    links: Links,
    reached: dict[Origin, int],
    places: dict[Origin, Place],
    batches: Any,
    fills: set[Slot],
    assigned: set[Origin],
) -> list[Held]:
    """One for each path. Of several statements that have filled it, the latest is blamed."""
    found: dict[Any, Held] = {}
    for origin in sorted(reached, key=lambda origin: origin.time):
        own = [link for link in links.of(origin) if link.held]
        if own and origin in places and (site := _site(origin)):
            place = places[origin]
            weakest = REPLACED if origin in assigned or links.is_refilled(origin, fills) else SURE
            held = found.setdefault(paths.spell(place.path), Held(site, place))
            if not held.origins or origin.statement is not held.origins[-1].statement:
                held.site = site
            held.origins.append(origin)
            held.in_batches |= origin in batches
            for link in own:
                strength = max(link.strength, reached[origin], weakest)
                held.strengths[link.leaf] = min(strength, held.strengths.get(link.leaf, strength))
    return list(found.values())


def _site(origin: Origin) -> Site | None:
    return origin.site or (origin.statement.site if origin.statement else None)


def _span(site: Site) -> Span:
    return span_at(site.source.filename(), site.function, site.line, site.end_line, site.start, site.end)


def _finding(held: Held, order: list[str], followable: bool) -> Finding:
    strength, path = min(held.strengths.values()), paths.spell(held.place.path)
    names = tuple(name for name in order if held.strengths.get(name) == strength)
    if followable:
        remedy = "to follow it, add --upstream"
    elif held.in_batches:
        remedy = "the batches are made before the runs, so to follow it, compute it in this cell"
    elif held.site.source.is_apart:
        remedy = "a script keeps variables of its own, so to follow it, use %run -i"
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


def _mismatches(cell: Extended, followed: list[Held], order: list[str]) -> list[Finding]:
    """Run the statements once, and compare what they give with the notebook's values."""
    before, start = [copied(at(cell.namespace, held.place.path)) for held in followed], Start(cell)
    try:
        cell.prepare(False)
        after = [at(cell.namespace, held.place.path) for held in followed]
        differing = [held for held, old, new in zip(followed, before, after, strict=True) if _differs(old, new)]
    finally:
        start.rewind()
    findings = {}
    for held in differing:
        path, names = paths.spell(held.place.path), tuple(name for name in order if name in held.strengths)
        message = f"running the earlier statements again gives another {path}"
        label = "the gradient is for the new value"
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
        try:
            a, b = (np.asarray(device.to_host(each)) for each in (a, b))
        except (TypeError, ValueError):  # it has no entries to compare
            return False
        if a.shape != b.shape or a.dtype.kind not in "fc" or b.dtype.kind not in "fc":
            return a.shape != b.shape or (a.dtype.kind in "iub" and not np.array_equal(a, b))
        scale = np.finfo(a.dtype).eps ** 0.6 * np.max(abs(a), initial=0, where=np.isfinite(a))
        return not np.allclose(a, b, 0, scale, equal_nan=True)
    old, new = (dict(tree.slots(each)) for each in (a, b))
    return any(_differs(old[key], new[key], depth + 1) for key in old.keys() & new.keys())
