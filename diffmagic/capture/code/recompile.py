"""Compiling the user's functions again from their source, with the hooks in."""

import __future__

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from diffmagic.capture.code.rewrite import compiled, deep, original

_FUTURE = functools.reduce(int.__or__, (getattr(__future__, f).compiler_flag for f in __future__.all_feature_names))
_NESTED = 0x10
_MOST_CACHED = 2048
_cache: dict[int, tuple[CodeType, list[str], CodeType | None]] = {}


def source_lines(code: CodeType, namespace: dict[str, Any]) -> list[str]:
    """Code that `exec` made may have a module's variables, but that module's loader doesn't have its source."""
    return linecache.getlines(code.co_filename, None if code.co_filename.startswith("<") else namespace)


def recompiled(code: CodeType, namespace: dict[str, Any]) -> CodeType | None:
    """The rewritten form of `code`, or None if no source compiles to the same instructions."""
    earlier = source_lines(code, namespace)
    linecache.checkcache(code.co_filename)  # the file may have been edited
    lines = source_lines(code, namespace)
    _, searched, found = _cache.get(id(code), (code, None, None))
    if searched != lines:
        if len(_cache) >= _MOST_CACHED:
            _cache.clear()
        with deep(), warnings.catch_warnings(action="ignore"):  # the user saw them when the source was first compiled
            found = _find(code, "".join(lines), namespace) or found or _find(code, "".join(earlier), namespace)
        _cache[id(code)] = code, lines, found
    return found


def _find(code: CodeType, source: str, namespace: dict[str, Any]) -> CodeType | None:
    """Positions are compared last, since an edit that is reloaded in part leaves them out of date."""
    flags = code.co_flags & _FUTURE & ~_NESTED | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    pytest = namespace.get("@pytest_ar")  # it has rewritten the module's assertions
    asserts = pytest and (pytest, getattr(namespace.get("__loader__"), "config", None))
    wanted, alike = _instructions(code), []
    for unit in ("module", "statement", code.co_qualname):
        candidates = _definitions(code.co_filename, source, flags, unit, asserts).get(wanted, [])
        for candidate in candidates:
            if original(candidate) == code:
                return candidate
        alike += candidates
    return min(alike, key=lambda each: each.co_qualname != code.co_qualname, default=None)


def _instructions(code: CodeType) -> tuple[Any, ...]:
    """All that decides what code does."""
    constants = tuple(
        _instructions(each) if type(each) is CodeType else each if type(each) is frozenset else repr(each)
        for each in code.co_consts
    )
    names = code.co_name, code.co_names, code.co_varnames, code.co_cellvars, code.co_freevars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    return code.co_code, code.co_exceptiontable, constants, names, counts


@functools.lru_cache(128)
def _definitions(filename: str, source: str, flags: int, unit: str, asserts: Any) -> dict[Any, list[CodeType]]:
    """The rewritten code of all that `source` defines, by the instructions of the plain code.

    The instructions depend on the `unit` that was compiled: a module, each statement as in IPython, or for
    `%autoreload`, each definition by itself and without its layout. That unit is given as the code's qualified name.
    """
    found: dict[Any, list[CodeType]] = {}
    try:
        tree = ast.parse(source)
        if asserts:
            asserts[0].rewrite_asserts(tree, source.encode(), filename, asserts[1])
        bodies = {"module": [tree.body], "statement": [[each] for each in tree.body]}
        for body in bodies[unit] if unit in bodies else _alone(tree, unit):
            module = ast.Module(body, [])
            plain = None if unit in bodies else compile(ast.unparse(module), filename, "exec", flags, dont_inherit=True)
            for inner in list(nested(compiled(module, filename, flags, plain)[1]))[1:]:
                found.setdefault(_instructions(original(inner) or inner), []).append(inner)
    except SyntaxError:
        return {}
    return found


def _alone(tree: ast.Module, qualname: str) -> Iterator[list[ast.stmt]]:
    """Each outermost definition that may have this name. A method comes in a class of the name that it had."""
    *classes, name = qualname.partition(".<locals>")[0].split(".")
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name:
            holder: Any = ast.parse(f"class {classes[-1]}: pass").body[0] if classes else node
            holder.body = [node] if classes else node.body
            yield [holder]


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and the code of everything defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)
