"""Whose code is whose, and turning a step's cheap position into lines and columns."""

import csv
import functools
import itertools
import linecache
import os
import pathlib
import site
import sys
import sysconfig
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from diffmagic.model.findings import Span

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
OWN = (PACKAGE, "diffmagic/", "diffmagic\\")  # a compiled module names its source relative to the project
_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
)
_MOST_CALLERS = 4


class Context(NamedTuple):
    """One call of a traced function: its code, and where it was called from."""

    code: CodeType
    caller: "Context | None"
    caller_offset: int


class _UserFiles(dict[str, bool]):
    """Whether a file is the user's own: a cell, or a module that isn't installed."""

    followed: tuple[str, ...] = ()

    def __missing__(self, filename: str) -> bool:
        installed = filename.startswith(_INSTALLED) or "site-packages" in filename or "dist-packages" in filename
        # Cython reports its sources by relative names.
        library = installed or filename.startswith(("<frozen", *OWN)) or filename.endswith((".pyx", ".pxd", ".pxi"))
        library = library or _is_recorded(filename)
        self[filename] = answer = not library or filename.startswith(self.followed)
        return answer

    def follow(self, folders: tuple[str, ...]) -> None:
        """Count the installed code under `folders` as the user's."""
        self.followed = folders
        self.clear()
        TRACED_FILES.clear()


class _TracedFiles(dict[str, bool]):
    """Whether steps have positions in a file: it is the user's, or some of it has been followed."""

    def __init__(self) -> None:
        self._packages: set[str] = set()

    def __missing__(self, filename: str) -> bool:
        self[filename] = answer = filename in self._packages or USER_FILES[filename]
        return answer

    def add(self, filename: str) -> None:
        self._packages.add(filename)
        self[filename] = True


USER_FILES, TRACED_FILES = _UserFiles(), _TracedFiles()


def _is_recorded(filename: str) -> bool:
    """Whether an installer has put the file there, as `pip install --target` does in any folder."""
    path = pathlib.Path(filename)
    return path.is_absolute() and any(top.name in _installed_in(top.parent) for top in (path, *path.parents))


@functools.cache
def _installed_in(folder: pathlib.Path) -> frozenset[str]:
    try:
        records = [record.read_text("utf-8") for record in folder.glob("*.dist-info/RECORD")]
    except OSError:
        return frozenset()
    return frozenset(row[0].partition("/")[0] for record in records for row in csv.reader(record.splitlines()) if row)


def is_user_module(module: object) -> bool:
    """Whether a module is a notebook's namespace, one of the user's files, or was made by hand."""
    file, name = getattr(module, "__dict__", {}).get("__file__"), getattr(module, "__name__", "")
    made = type(module) is ModuleType and file is None and name not in sys.modules and "." not in name
    return name == "__main__" or made or (isinstance(file, str) and USER_FILES[file])


def is_user_class(cls: type) -> bool:
    if str(type(cls).__module__).startswith("numba."):  # a jitclass is compiled code
        return False
    name = getattr(cls, "__module__", None)
    if name == "__main__":
        return True
    module = sys.modules.get(name) if isinstance(name, str) else None
    if module is not None and name != "builtins":
        return is_user_module(module)
    # A class made by `exec`, or by a module that is not registered, is known by its methods.
    return any(type(f) is FunctionType and USER_FILES[f.__code__.co_filename] for f in vars(cls).values())


# Each gives a file's name for the reader and the lines that were cut from its top, or None.
NAMERS: list[Callable[[str], tuple[str, int] | None]] = []


def span(code: CodeType, offset: int) -> Span:
    """The source of the instruction at `offset`."""
    first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    function = None if code.co_name == "<module>" else code.co_name
    return span_at(code.co_filename, function, first or code.co_firstlineno, last, start, end)


def span_at(file: str, function: str | None, first: int, last: int | None, start: int | None, end: int | None) -> Span:
    """The first line of a stretch of source. Its columns count bytes."""
    text = linecache.getline(file, first).rstrip()
    encoded = text.encode()
    start = len(encoded[: start or 0].decode(errors="ignore"))
    end = len(encoded[:end].decode(errors="ignore")) if last == first else len(text)
    place, shift = next(filter(None, (namer(file) for namer in NAMERS)), (file, 0))
    return Span(place, first + shift, function, text, start, end)


def spans(context: Context | None, offset: int) -> tuple[Span, ...]:
    """The user's lines among a position and the calls that led to it, innermost first. Lines with a source win."""
    chain: dict[tuple[CodeType, int], None] = {}
    while context is not None:
        if USER_FILES[context.code.co_filename]:
            chain[context.code, offset] = None
        offset, context = context.caller_offset, context.caller
    places = list(chain)
    places = [place for place in places if linecache.getlines(place[0].co_filename)] or places
    if len(places) > _MOST_CALLERS + 1:
        places[_MOST_CALLERS:-1] = []
    found: dict[tuple[str, int], Span] = {}
    for each in itertools.starmap(span, places):  # a comprehension is called from its own line
        found.setdefault((each.place, each.line), each)
    return tuple(found.values())


def package_line(file: str, line: int | None) -> str:
    """A line of installed code, as `pvlib/tools.py, line 12`."""
    folders = [os.path.join(folder, "") for folder in sys.path if folder]
    root = max((folder for folder in folders if file.startswith(folder)), key=len, default="")
    return f"{file.removeprefix(root)}, line {line}"


def in_package(context: Context | None, offset: int) -> str:
    """The line of a position that is in a followed package. Otherwise nothing."""
    if context is None or USER_FILES[context.code.co_filename]:
        return ""
    return package_line(context.code.co_filename, span(context.code, offset).line)


def raised_at(error: BaseException) -> tuple[Span, ...]:
    """The user's line that raised `error`, and the calls that led to it."""
    context, offset, traceback = None, 0, error.__traceback__
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if USER_FILES[code.co_filename]:
            context, offset = Context(code, context, offset), traceback.tb_lasti
        traceback = traceback.tb_next
    return spans(context, offset)
