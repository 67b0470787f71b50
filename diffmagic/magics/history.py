"""Noting the cells that IPython runs, and reading the magics in them."""

import ast
import contextlib
import functools
import json
import linecache
import pathlib
import re
import shlex
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from diffmagic.magics.cells import Sources, leading_blanks
from diffmagic.upstream.history import Entry, History
from diffmagic.upstream.statements import Reader
from diffmagic.upstream.values import Source

_RUNNING = {"run_line_magic": ("time",), "run_cell_magic": ("time", "prun", "capture", "grad", "fit", "uncertainty")}
_OPAQUE = re.compile(r"^[ \t]*(\S+ *= *)?%|get_ipython|exec\(|globals\(|import \*", re.MULTILINE)
_NOT_PYTHON = re.compile(r"\A\s|[%!?\r]|^[ \t]*([,;/]|>>>|In \[)", re.MULTILINE)  # what IPython may rewrite
_RUN = re.compile(r"^[ \t]*%run[ \t]+(.*)", re.MULTILINE)
_OURS = re.compile(r"%(fit|grad|uncertainty)\b")  # what a fit assigns cuts no link


class Recorder:
    def __init__(self, shell: Any, sources: Sources) -> None:
        self._shell, self._sources = shell, sources
        self.history = History(shell.user_ns, self._unwrap)
        self._running: list[tuple[Entry | None, dict[str, int] | None]] = []
        self._scripts: WeakKeyDictionary[Source, dict[str, Source | None]] = WeakKeyDictionary()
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
        if not _NOT_PYTHON.search(raw):
            return raw if raw.endswith("\n") else f"{raw}\n"
        with contextlib.suppress(Exception):  # a transformer may be anyone's
            return str(self._shell.input_transformer_manager.transform_cell(raw))
        return ""

    def before_cell(self, info: Any) -> None:
        raw, namespace = info.raw_cell or "", self._shell.user_ns
        if self._running and self._sources.raw.lstrip().startswith("%%capture"):  # its body is read with it
            self._running.append((None, None))
            return
        known = self._shell.history_manager
        entry = self._note(raw, len(known.input_hist_raw) if known else 0)
        entry.is_running = True
        if _RUN.search(raw):  # the script may be edited, or the folder left, before the cell is read
            source = entry.load()
            entry.load = lambda: source
            self._scripts[source] = {line.strip(): self._script(line) for line in _RUN.findall(raw)}
        is_opaque = _OPAQUE.search(raw) and not _OURS.search(raw)
        before = dict(zip(namespace, map(id, namespace.values()), strict=True)) if is_opaque else None
        self._running.append((entry, before))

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
        else:
            entry.has_output = result.result is not None
        if before is not None:
            entry.changed = {
                name: True for name, value in namespace.items() if before.get(name) != id(value) and name[0] != "_"
            }
            entry.changed |= dict.fromkeys(before.keys() - namespace.keys(), False)
        self.history.keep_up()

    def _is_cell(self, frame: FrameType) -> bool:
        code = frame.f_code
        is_top = code.co_name.startswith(("<module>", "<cell line"))  # the second is IPython 7's
        return is_top and frame.f_globals is self._shell.user_ns and code.co_filename[:7] != "<timed "

    def _lines(self) -> list[int]:
        """Where the running cells have come to, from the outermost."""
        frames: Iterable[tuple[FrameType, int]] = traceback.walk_stack(sys._getframe())
        return [line for frame, line in frames if self._is_cell(frame)][::-1]

    def present(self) -> contextlib.AbstractContextManager[Reader]:
        return self.history.present(self._lines())

    def _unwrap(self, node: ast.stmt, source: Source) -> Source | None:
        match getattr(node, "value", None):
            case ast.Call(
                ast.Attribute(ast.Call(ast.Name("get_ipython")), kind),
                [ast.Constant(name), *_, ast.Constant(str(text))],
            ):
                if (kind, name) == ("run_line_magic", "run"):
                    return self._scripts.get(source, {}).get(text.strip()) or self._script(text)
                if name in _RUNNING.get(kind, ()):
                    assigned = "".join(f"{ast.unparse(target)} = " for target in getattr(node, "targets", ()))
                    above = node.lineno - (kind == "run_line_magic") + leading_blanks(text)
                    return Source("\n" * above + assigned + self._python(text), source.register)
        return None

    def _script(self, line: str) -> Source | None:
        """What `%run` runs: a script, or a file of cells, which shares the notebook's variables."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, StopIteration):
            words = shlex.split(line)
            name = next(word for word in words if word[0] != "-")
            path = (
                pathlib.Path(name if name.endswith((".py", ".ipy", ".ipynb")) else f"{name}.py").expanduser().resolve()
            )
            text = path.read_text("utf-8")
            if path.suffix == ".py":
                is_shared = any(re.fullmatch(r"-[a-z]*i[a-z]*", word) for word in words[: words.index(name)])
                return Source(text, functools.partial(_registered, str(path)), not is_shared)
            cells = [text]
            if path.suffix == ".ipynb":
                cells = ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
            return Source("".join(map(self._python, cells)), functools.partial(_registered, f"{path} (its code)"))
        return None


def _registered(filename: str, text: str) -> str:
    """A name under which `linecache` has a text, which may no longer be the file's."""
    if linecache.getlines(filename) and "".join(linecache.getlines(filename)).rstrip() != text.rstrip():
        filename += " (as it was run)"
    if not linecache.getlines(filename):
        linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    return filename
