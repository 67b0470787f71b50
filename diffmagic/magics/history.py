"""Noting the cells that IPython runs, and reading the magics in them."""

import ast
import contextlib
import functools
import pathlib
import re
import shlex
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

from diffmagic.magics.cells import Sources, leading_blanks
from diffmagic.upstream.history import Entry, History
from diffmagic.upstream.values import Source

_RUNNING = {"run_line_magic": ("time",), "run_cell_magic": ("time", "prun", "capture", "grad", "fit", "uncertainty")}
_OPAQUE = re.compile(r"^\s*(\S+\s*=\s*)?%|get_ipython|exec\(|globals\(|import \*", re.MULTILINE)
_OURS = re.compile(r"%(fit|grad|uncertainty)\b")  # what a fit assigns cuts no link


class Recorder:
    def __init__(self, shell: Any, sources: Sources) -> None:
        self._shell, self._sources = shell, sources
        self.history = History(shell.user_ns, self._unwrap)
        self._running: list[tuple[Entry | None, dict[str, int] | None]] = []
        known = shell.history_manager
        for count, raw in enumerate(known.input_hist_raw if known else ()):
            self._note(raw, count).failure = [0] * (count in getattr(known, "exceptions", ()))
        if self.history.unread and self._lines():  # the last is the cell that is loading the extension
            self.history.unread[-1].is_running = True
            self._running.append((self.history.unread[-1], None))

    def _note(self, raw: str, count: int) -> Entry:
        self.history.unread.append(entry := Entry(functools.partial(self._source, raw, count)))
        return entry

    def _source(self, raw: str, count: int) -> Source:
        return Source(self._python(raw), functools.partial(self._sources.register, count, leading_blanks(raw)))

    def _python(self, raw: str) -> str:
        with contextlib.suppress(SyntaxError, ValueError, RuntimeError):
            return str(self._shell.input_transformer_manager.transform_cell(raw))
        return ""

    def before_cell(self, info: Any) -> None:
        raw, namespace = info.raw_cell or "", self._shell.user_ns
        if self._running and self._sources.raw.lstrip().startswith("%%capture"):  # its body is read with it
            self._running.append((None, None))
            return
        entry = self._note(raw, self._count(info))
        opaque = _OPAQUE.search(raw) and not _OURS.search(raw)
        entry.is_running = True
        self._running.append(
            (entry, dict(zip(namespace, map(id, namespace.values()), strict=True)) if opaque else None)
        )

    def _count(self, info: Any) -> int:
        known = self._shell.history_manager
        return len(known.input_hist_raw) if known else 0

    def after_cell(self, result: Any) -> None:
        entry, before = self._running.pop() if self._running else (None, None)
        if entry is None:
            return
        entry.is_running, namespace = False, self._shell.user_ns
        if result is None or result.error_before_exec is not None:
            entry.load = lambda: Source("", str)
        elif (error := result.error_in_exec) is not None:
            frames = traceback.walk_tb(error.__traceback__)
            entry.failure = [line for frame, line in frames if self._is_cell(frame)] or [0]
        if before is not None:
            entry.changed = {
                name: True for name, value in namespace.items() if before.get(name) != id(value) and name[0] != "_"
            }
            entry.changed |= dict.fromkeys(before.keys() - namespace.keys(), False)
        self.history.keep_up()

    def _is_cell(self, frame: FrameType) -> bool:
        code = frame.f_code
        return (
            code.co_name == "<module>" and frame.f_globals is self._shell.user_ns and code.co_filename[:7] != "<timed "
        )

    def _lines(self) -> list[int]:
        """Where the running cells have come to, from the outermost."""
        frames: Iterable[tuple[FrameType, int]] = traceback.walk_stack(sys._getframe())
        return [line for frame, line in frames if self._is_cell(frame)][::-1]

    def present(self) -> Any:
        return self.history.present(self._lines())

    def _unwrap(self, node: ast.stmt, source: Source) -> tuple[Source | None, ast.stmt | None]:
        match node:
            case ast.Expr(
                ast.Call(
                    ast.Attribute(ast.Call(ast.Name("get_ipython")), kind), [ast.Constant(name), *_, ast.Constant(text)]
                )
            ):
                if (kind, name) == ("run_line_magic", "run"):
                    return _script(text), None
                if name in _RUNNING.get(kind, ()):
                    above = node.lineno - (kind == "run_line_magic") + leading_blanks(text)
                    return Source("\n" * above + self._python(text), source.register), None
            case ast.Assign(
                targets, ast.Call(ast.Attribute(_, "run_line_magic"), [ast.Constant("time"), ast.Constant(text)])
            ):
                assigned = "".join(f"{ast.unparse(target)} = " for target in targets)
                return Source("\n" * (node.lineno - 1) + assigned + text, source.register), None
        return None, node


def _script(line: str) -> Source | None:
    with contextlib.suppress(OSError, ValueError, StopIteration):
        path = pathlib.Path(next(word for word in shlex.split(line) if word[0] != "-")).with_suffix(".py").resolve()
        return Source(path.read_text("utf-8"), lambda _: str(path))
    return None
