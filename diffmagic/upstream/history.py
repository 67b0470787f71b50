"""The cells that have run, in order. Noting one costs next to nothing: it is read once a gradient is asked for."""

import ast
import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from diffmagic.capture.code.rewrite import deep
from diffmagic.upstream.statements import Reader
from diffmagic.upstream.values import Scope, Site, Source

_BACKLOG = 200  # cells. Past that, one is read after each new one, so that no gradient has to wait for thousands
# Given a statement and its source: the code that a magic in it runs in the notebook, and the statement without that.
Unwrap = Callable[[ast.stmt, Source], tuple[Source | None, ast.stmt | None]]


@dataclass
class Entry:
    """`failure` has the line at which a cell raised, then that within a magic's body, and so on. It is 0 if unknown."""

    load: Callable[[], Source]
    failure: Sequence[int] = ()
    changed: dict[str, bool] = field(default_factory=dict)  # the names that it rebound, or with False, deleted
    done: int = 0  # its statements that have been read
    is_running: bool = False
    since: int = -1


class History:
    def __init__(self, namespace: dict[str, Any], unwrap: Unwrap) -> None:
        self.reader, self._unwrap = Reader(namespace), unwrap
        self.unread: deque[Entry] = deque()

    def keep_up(self) -> None:
        if len(self.unread) > _BACKLOG and not self.unread[0].is_running:
            self._read(self.unread.popleft(), None)

    @contextlib.contextmanager
    def present(self, lines: Sequence[int]) -> Iterator[Reader]:
        """The reader as things stand, while the running cells are at these lines. The block leaves no mark on it."""
        lines, inside = list(lines), []
        for entry in list(self.unread):
            line = (lines.pop(0) if lines else 0) if entry.is_running else None
            inside += self._read(entry, line)
        self.unread = deque(entry for entry in self.unread if entry.is_running)
        with self.reader.trial(), deep():
            for node, source in inside:
                self._statement(node, source, (), False)
            yield self.reader

    def _read(self, entry: Entry, line: int | None) -> list[tuple[ast.stmt, Source]]:
        """Up to the statement that has the `line`. Returns what has run within that one."""
        reader, body = self.reader, parsed(source := entry.load())
        entry.since = reader.time if entry.since < 0 else entry.since
        with deep():
            for node in body[entry.done :]:
                if line is not None and (node.end_lineno or 0) >= line:
                    return list(self._before(node, source, line))
                entry.done += 1
                if not self._statement(node, source, entry.failure, node is body[-1]):
                    break
        reader.begin(None)
        for name, exists in entry.changed.items():
            if not exists or reader.bound_at(name) <= entry.since:
                reader.unseen(name, exists)
        return []

    def _before(self, node: ast.stmt, source: Source, line: int) -> Iterator[tuple[ast.stmt, Source]]:
        if isinstance(node, ast.For):
            yield ast.copy_location(ast.For(node.target, node.iter, [], [], None), node.target), source
        for part in ("body", "orelse", "finalbody"):
            block: list[ast.stmt] = getattr(node, part, [])
            if isinstance(block, list) and block and block[0].lineno <= line <= (block[-1].end_lineno or 0):
                yield from ((each, source) for each in block if (each.end_lineno or 0) < line)
                for each in block:
                    if each.lineno <= line <= (each.end_lineno or 0):
                        yield from self._before(each, source, line)

    def _statement(self, node: ast.stmt, source: Source, failure: Sequence[int], is_last: bool) -> bool:
        """Returns whether the cell went on after it."""
        reader, (inner, plain) = self.reader, self._unwrap(node, source)
        failed = bool(failure) and 0 < failure[0] <= (node.end_lineno or 0)
        doubtful = failed or (bool(failure) and not failure[0])
        body = parsed(inner) if inner else []
        for each in body:
            if not self._statement(each, inner, (failure[1:] or [0]) if doubtful else (), each is body[-1]):  # type: ignore[arg-type]
                break
        if plain is None or (
            failed and not isinstance(plain, ast.For | ast.While | ast.If | ast.With | ast.Try | ast.Expr)
        ):
            return not failed
        scope = Scope(source, reader.notebook)
        reader.begin(None if failed or plain is not node else Site.of(source, node))
        if is_last and isinstance(plain, ast.Expr):
            read: Callable[[], Any] = functools.partial(reader.shown, plain.value, scope)
        else:
            read = functools.partial(reader.block, [plain], scope)
        reader.branches(read, lambda: None) if doubtful else read()
        return not failed


def parsed(source: Source) -> list[ast.stmt]:
    try:
        with deep():
            return compile(source.text, "<cell>", "exec", ast.PyCF_ONLY_AST | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True).body  # type: ignore[no-any-return]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
