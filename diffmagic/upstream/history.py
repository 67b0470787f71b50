"""The cells that have run, in order. Noting one costs next to nothing: it is read once a gradient is asked for."""

import ast
import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from diffmagic.capture.code.rewrite import deep
from diffmagic.upstream.statements import Reader, Unwrap
from diffmagic.upstream.values import Scope, Site, Source, Thing

_BACKLOG = 200  # cells. Past that, some are read after each new one, so that no gradient has to wait for thousands
_ALLOWANCE = 0.0007  # seconds of such reading for each new cell, on average
_PARTLY_RUN = (
    ast.For,
    ast.While,
    ast.If,
    ast.With,
    ast.Try,
    ast.Expr,
)  # these may have done something, and then failed


@dataclass(eq=False, slots=True)
class Entry:
    """`failure` has the line at which a cell raised, then that within a magic's body, and so on. It is 0 if unknown."""

    load: Callable[[], Source]
    failure: Sequence[int] = ()
    changed: dict[str, bool] = field(default_factory=dict)  # the names that it rebound, or with False, deleted
    done: int = 0  # its statements that have been read
    is_running: bool = False
    has_output: bool = False
    since: int = -1


class History:
    def __init__(self, namespace: dict[str, Any], unwrap: Unwrap) -> None:
        self.reader = Reader(namespace, unwrap)
        self.unread: deque[Entry] = deque()
        self._credit = 0.0

    def keep_up(self) -> None:
        self._credit = min(self._credit, 5 * _ALLOWANCE) + _ALLOWANCE
        while self._credit > 0 and len(self.unread) > _BACKLOG and not self.unread[0].is_running:
            began = time.perf_counter()
            self._read(self.unread.popleft(), None)
            self._credit -= time.perf_counter() - began

    @contextlib.contextmanager
    def present(self, lines: Sequence[int]) -> Iterator[Reader]:
        """The reader as things stand, while the running cells are at these lines. The block leaves no mark on it."""
        lines, inside = list(lines), []
        for entry in list(self.unread):
            if entry.is_running:
                inside += self._read(entry, lines.pop(0) if lines else 0)
            else:
                self._read(entry, None)
                self.unread.remove(entry)
        with self.reader.trial(), deep():
            for node, source in inside:
                self._statement(node, source, self.reader.notebook, ())
            yield self.reader

    def _read(self, entry: Entry, line: int | None) -> list[tuple[ast.stmt, Source]]:
        """Up to the statement that has the `line`. Returns what has run within that one."""
        reader, source = self.reader, entry.load()
        body = source.statements()
        entry.since = reader.time if entry.since < 0 else entry.since
        with deep():
            for node in body[entry.done :]:
                if line is not None and (node.end_lineno or 0) >= line:
                    return [(each, source) for each in _before(node, line)]
                is_last = node is body[-1]
                went_on = self._statement(node, source, reader.notebook, entry.failure, is_last, entry.has_output)
                entry.done += 1
                if not went_on:
                    break
        reader.begin(None)
        for name, exists in entry.changed.items():
            if not exists or reader.bound_at(name) <= entry.since:
                reader.unseen(name, exists)
        return []

    def _cell(self, body: list[ast.stmt], source: Source, module: Thing, failure: Sequence[int]) -> None:
        for node in body:
            if not self._statement(node, source, module, failure, node is body[-1]):
                break

    def _statement(
        self,
        node: ast.stmt,
        source: Source,
        module: Thing,
        failure: Sequence[int],
        is_last: bool = False,
        has_output: bool = False,
    ) -> bool:
        """Returns whether the cell went on after it."""
        reader = self.reader
        failed = bool(failure) and 0 < failure[0] <= (node.end_lineno or 0)
        doubtful = failed or (bool(failure) and not failure[0])
        if (inner := reader.unwrap(node, source)) is not None:
            home = Thing("module") if inner.is_apart else module
            self._cell(inner.statements(), inner, home, (failure[1:] or [0]) if doubtful else ())
            if inner.is_apart:
                reader.export(home)
        elif not failed or isinstance(node, _PARTLY_RUN):
            scope = Scope(source, module)
            reader.begin(Site.of(source, node) if module is reader.notebook and not failed else None)
            read = functools.partial(reader.top, node, scope, is_last, has_output)
            if doubtful:
                reader.branches(read, lambda: None)
            else:
                read()
        return not failed


def _before(node: ast.stmt, line: int) -> Iterator[ast.stmt]:
    """What has run within a statement that has come to a line."""
    if isinstance(node, ast.For):
        yield ast.copy_location(ast.For(node.target, node.iter, [], [], None), node.target)
    for part in ("body", "orelse", "finalbody"):
        block: list[ast.stmt] = getattr(node, part, [])
        if isinstance(block, list) and block and block[0].lineno <= line <= (block[-1].end_lineno or 0):
            for each in block:
                if (each.end_lineno or 0) < line:
                    yield each
                elif each.lineno <= line:
                    yield from _before(each, line)
