"""Twins: the user's functions compiled again from their source, with the hooks in."""

import __future__

import ast
import copy
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from diffmagic.capture.rewrite import Rewriter, link, original

_FUTURE = functools.reduce(int.__or__, (getattr(__future__, f).compiler_flag for f in __future__.all_feature_names))
_MOST_CACHED = 2048
_cache: dict[int, tuple[CodeType, CodeType | None]] = {}


def twin(code: CodeType, namespace: dict[str, Any]) -> CodeType | None:
    """The rewritten form of `code`, or None if its source is gone or no longer compiles to the same code."""
    if id(code) not in _cache:
        if len(_cache) >= _MOST_CACHED:
            _cache.clear()
        found = _find(code, namespace)
        if found is None:
            linecache.checkcache(code.co_filename)  # the file may have been edited and reloaded
            found = _find(code, namespace)
        _cache[id(code)] = code, found
    return _cache[id(code)][1]


def _find(code: CodeType, namespace: dict[str, Any]) -> CodeType | None:
    source = "".join(linecache.getlines(code.co_filename, namespace))
    # IPython compiles a cell one statement at a time, which can give other bytecode than a module does.
    for whole in (True, False):
        found = _twins(code.co_filename, source, code.co_flags & _FUTURE & ~0x10, whole).get(code)
        if found is not None:
            return found
    return None


@functools.lru_cache(128)
def _twins(filename: str, source: str, flags: int, whole: bool) -> dict[CodeType | None, CodeType]:
    twins: dict[CodeType | None, CodeType] = {}
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the user saw them when the source was first compiled
            statements = ast.parse(source).body
            for body in [statements] if whole else [[statement] for statement in statements]:
                module = ast.Module(body, [])
                plain = compile(module, filename, "exec", flags, dont_inherit=True)
                if any(isinstance(constant, CodeType) for constant in plain.co_consts):
                    rewritten = Rewriter().visit(copy.deepcopy(module))
                    linked = link(compile(rewritten, filename, "exec", flags, dont_inherit=True), plain)
                    twins.update({original(inner): inner for inner in nested(linked)})
    except (SyntaxError, RecursionError):
        return {}
    return twins


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and the code of everything defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)
