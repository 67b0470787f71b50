"""Choosing the statements that `--upstream` runs again."""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable
from math import inf
from typing import Any, NamedTuple, cast

from diffmagic.model import paths
from diffmagic.model.paths import Attr, Path
from diffmagic.upstream.links import Links, Place
from diffmagic.upstream.objects import is_vague
from diffmagic.upstream.prelude import Step
from diffmagic.upstream.values import CACHED, VERSION, Origin, Ref, Site, Slot, Source, Statement, Thing

_REPEATING = (ast.For, ast.While, ast.comprehension)
_AWAITING = (ast.Await, ast.AsyncFor, ast.AsyncWith)


class Plan(NamedTuple):
    """The `cached` properties are forgotten first."""

    statements: list[Statement]
    cached: list[Path]


class Rerun:
    """`last` is the cell's own statement, and `places` is from `Links.note_views`."""

    def __init__(self, notebook: Thing, links: Links, places: dict[Origin, Place], last: Statement) -> None:
        self._notebook, self._links, self._places, self._last = notebook, links, places, last
        self._parsed: dict[Source, dict[Site, ast.stmt]] = {}
        self._arguments: dict[Any, dict[Origin, Path]] = defaultdict(dict)
        for origin, leaf in links.arguments.items():
            self._arguments[origin.statement][origin] = leaf.path

    def plan(self, origins: Iterable[Origin]) -> Plan | None:
        """What leads from the parameters to some values. None if that can't be run again."""
        leading: set[Any] = set()
        pending: list[tuple[Origin, Statement | None]] = [(origin, None) for origin in origins]
        cached, seen = {}, set(pending)
        for origin, spared in pending:  # a cached property does again what its statement did for it
            if origin.key is CACHED:
                if origin not in self._places or not self._places[origin].exact:
                    return None
                path, spared = self._places[origin].path, origin.statement
                cached[paths.spell(path)] = path
            elif origin.statement is not spared:
                leading.add(origin.statement)
            new = {(x, spared) for x in origin.sources if any(link.held for link in self._links.of(x))} - seen
            seen |= new
            pending += new
        chosen = self._completed(leading)
        if any(each is None or each.site is None or self._awaits(each) for each in chosen):
            return None
        for statement in chosen:
            own = self._unsupplied(statement)
            if own and (statement in leading or any(len(path) > 1 for path in own)):
                return None
        return Plan(sorted(chosen, key=lambda each: each.time), list(cached.values()))

    def _tree(self, statement: Statement) -> ast.stmt:
        site: Any = statement.site
        if site.source not in self._parsed:
            nodes = (node for top in site.source.statements() for node in ast.walk(top) if isinstance(node, ast.stmt))
            self._parsed[site.source] = {Site.of(site.source, node): node for node in nodes}
        return self._parsed[site.source][site]

    def _awaits(self, statement: Statement) -> bool:
        site: Any = statement.site
        if "await" not in site.source.text and "async" not in site.source.text:
            return False
        node = self._tree(statement)
        return not isinstance(node, ast.AsyncFunctionDef) and any(isinstance(x, _AWAITING) for x in ast.walk(node))

    def _unsupplied(self, statement: Statement) -> list[Path]:
        """The parameters that a statement sets, but for those that it can be handed as a constructor's arguments."""
        given = self._arguments[statement]
        if given and any(isinstance(node, _REPEATING) for node in ast.walk(self._tree(statement))):
            given.clear()
        return [path for path in self._links.setters[statement] if path not in given.values()]

    def _completed(self, leading: set[Any]) -> set[Any]:
        """With the statements that made what these read, where that is gone, or is made anew."""
        chosen = set(leading)
        while None not in chosen:
            first_writes: dict[Slot, int] = {}
            for statement in sorted(chosen, key=lambda each: -each.time):
                first_writes |= dict.fromkeys(statement.writes, statement.time)
            count, pending = len(chosen), [*chosen, self._last]
            for reading in pending:
                for slot, value in reading.reads.items() if reading else ():
                    writer = _writer(slot, value)
                    is_spoilt = slot[0] is not self._notebook and writer and first_writes.get(slot, inf) < writer.time
                    if writer not in chosen and (is_spoilt or _is_replaced(slot, value, chosen)):
                        chosen.add(writer)
                        pending.append(writer)
            if len(chosen) == count:
                break
        return chosen

    def steps(self, plan: Plan, filename: str) -> list[Step]:
        steps = []
        for *holder, key in plan.cached:
            steps.append(
                Step(ast.parse(f"{paths.spell(tuple(holder))}.__dict__.pop({key.name!r}, None)").body[0], filename)
            )
        changed: set[str] = set()
        chosen = set(plan.statements)
        for statement, following in zip(plan.statements, [*plan.statements[1:], None], strict=False):
            changed |= {key.name for thing, key in statement.writes if thing is self._notebook}
            restored = {name for name in changed if self._is_restored(name, following, chosen)}
            changed -= restored
            site: Any = statement.site
            node = _Supplying(self._arguments[statement]).visit(self._tree(statement))
            steps.append(Step(node, site.source.filename(), tuple(sorted(restored))))
        return steps

    def _is_restored(self, name: str, following: Statement | None, chosen: Collection[Statement]) -> bool:
        """Whether what follows needs the notebook's present value, and that is not what the statements make."""
        present: Ref | None = self._notebook.slots.get(Attr(name))
        writer = present.via.statement if present and present.via else None
        if writer and writer in chosen and (name,) not in self._unsupplied(writer):
            return False
        return following is None or (
            present is not None and following.reads.get((self._notebook, Attr(name))) is present
        )

    def written(self, plan: Plan) -> list[Path]:
        """The variables, items and attributes that the statements replace, and the cell itself doesn't."""
        found, chosen = list(plan.cached), set(plan.statements)
        for thing, key in {slot for each in plan.statements for slot in each.writes} - self._last.writes:
            place = self._places.get(thing.slots[VERSION]) if VERSION in thing.slots else None
            if thing is self._notebook:
                found.append((key.name,))
            elif place and place.exact and key is not VERSION and not is_vague(key) and thing.statement not in chosen:
                found.append((*place.path, key))
        return found


def _writer(slot: Slot, value: Any) -> Statement | None:
    """The statement that left what was read from a slot. If that was nothing, it is the one that made the thing."""
    thing, key = slot
    return (thing if value is None else value if key is VERSION else value.via).statement


def _is_replaced(slot: Slot, value: Any, chosen: Collection[Statement]) -> bool:
    """Whether what was read from a slot is no longer there, or won't be once the `chosen` statements have run."""
    thing, key = slot
    held = () if key is VERSION or value is None else value.things
    return thing.slots.get(key) is not value or any(each.statement in chosen for each in (thing, *held))


def _has_site(node: ast.AST, site: Site) -> bool:
    return hasattr(node, "lineno") and Site.of(site.source, node)[:5] == site[:5]


class _Supplying(ast.NodeTransformer):
    """`beam = Beam(0.5)` becomes `beam = Beam(beam.h)`."""

    def __init__(self, arguments: dict[Origin, Path]) -> None:
        self._arguments = arguments

    def visit(self, node: Any) -> Any:
        self.generic_visit(node)
        for origin, path in self._arguments.items():
            if isinstance(node, ast.expr) and origin.site and _has_site(node, origin.site):
                value = ast.parse(paths.spell(path), mode="eval").body
                given = ast.keyword(origin.keyword, value) if origin.keyword else value
                for each in ast.walk(given):
                    ast.copy_location(each, node)
                if isinstance(given, ast.expr):
                    return given
                cast(ast.Call, node).keywords.append(given)
        return node
