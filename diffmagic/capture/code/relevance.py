"""What the source says about a run: which statements can't affect the result, and where a parameter is rebound."""

import ast
import functools
import linecache
from collections.abc import Collection, Iterator
from types import CodeType

from diffmagic.capture.code.rewrite import deep
from diffmagic.core.positions import Context, span_at
from diffmagic.model.findings import Span

_LEAVING = (ast.Return, ast.Yield, ast.YieldFrom, ast.Raise, ast.Global, ast.Nonlocal)


@functools.lru_cache(16)
def _parsed(source: str) -> ast.Module:
    with deep():
        return ast.parse(source)


def _tree(filename: str) -> ast.Module:
    try:
        return _parsed("".join(linecache.getlines(filename)))
    except SyntaxError:
        return ast.Module([], [])


def is_idle(context: Context | None, offset: int, shared: Collection[str]) -> bool:
    """Whether a position lies in a statement whose results are never used. Functions read the `shared` globals."""
    while context is not None:
        line = _line(context.code, offset)
        if any(each.lineno <= line <= (each.end_lineno or 0) for each in _idle(context.code, shared)):
            return True
        offset, context = context.caller_offset, context.caller
    return False


def only_checks(context: Context | None, offset: int) -> bool:
    """Whether a position is in an `assert`, or in the test of an `if` that does nothing but raise or print."""
    while context is not None:
        line = _line(context.code, offset)
        for node in ast.walk(_tree(context.code.co_filename)):
            checks = isinstance(node, ast.If) and not node.orelse and all(map(_complains, node.body))
            if (checks or isinstance(node, ast.Assert)) and node.lineno <= line <= (node.test.end_lineno or 0):  # type: ignore[attr-defined]
                return True
        offset, context = context.caller_offset, context.caller
    return False


def _complains(node: ast.stmt) -> bool:
    prints = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and ast.unparse(node.value.func) == "print"
    return prints or isinstance(node, ast.Raise)


def counts_turns(context: Context | None, offset: int) -> bool:
    """Whether the whole number made at a position is where a `range` ends, and no step is divided by it."""
    if context is None:
        return False
    line, nodes = _line(context.code, offset), list(ast.walk(_tree(context.code.co_filename)))
    targets = [node.targets[0] for node in nodes if isinstance(node, ast.Assign) and node.lineno == line]
    names = {each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)}

    def mentions(node: ast.AST) -> bool:
        return any(isinstance(each, ast.Name) and each.id in names for each in ast.walk(node))

    ranges = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "range"]
    divided = any(
        isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div) and mentions(node.right) for node in nodes
    )
    return not divided and any(mentions(node) or (not names and node.lineno == line) for node in ranges)


def _line(code: CodeType, offset: int) -> int:
    return next((line or 0 for start, end, line in code.co_lines() if start <= offset < end), 0)


def _idle(code: CodeType, shared: Collection[str]) -> Iterator[ast.stmt]:
    """A backward slice over the outermost statements of a cell or a function."""
    body = _tree(code.co_filename).body
    if code.co_name != "<module>":
        definitions = (node for node in ast.walk(_tree(code.co_filename)) if isinstance(node, ast.FunctionDef))
        first = code.co_firstlineno
        body = next((f.body for f in definitions if first in [f.lineno, *(d.lineno for d in f.decorator_list)]), [])
    needed = {*shared, *code.co_cellvars}
    kept: list[ast.stmt] = []
    for statement in reversed(body):
        nodes = list(ast.walk(statement))
        names = [node for node in nodes if isinstance(node, ast.Name)]
        stored = {name.id for name in names if not isinstance(name.ctx, ast.Load)}
        changed = {name.id for node in nodes for name in _changed(node)}
        outside = code.co_name != "<module>" and not changed <= set(code.co_varnames[code.co_argcount :])
        shares_line = bool(kept) and kept[-1].lineno == statement.end_lineno
        if not kept or outside or shares_line or needed & (stored | changed) or any(map(_leaves, nodes)):
            kept.append(statement)
            needed |= {name.id for name in names}
        else:
            needed |= changed  # they may be aliases of what is needed
            yield statement


def _leaves(node: ast.AST) -> bool:
    return isinstance(node, _LEAVING)


def _changed(node: ast.AST) -> list[ast.Name]:
    """The variables whose objects a node may change in place."""
    if isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load):
        target: ast.AST = node.value
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and ast.unparse(node.value.func) != "print":
        target = node.value
    else:
        return []
    return [name for name in ast.walk(target) if isinstance(name, ast.Name)]


def rebinding(filename: str, spellings: Collection[str]) -> tuple[Span, ...]:
    """The first place in a file that assigns to or deletes one of some paths."""
    stores = [node for node in ast.walk(_tree(filename)) if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)]
    for node in sorted(stores, key=lambda node: node.lineno):  # type: ignore[attr-defined]
        if isinstance(node, ast.expr) and ast.unparse(node) in spellings:
            return (span_at(filename, None, node.lineno, node.end_lineno, node.col_offset, node.end_col_offset),)
    return ()
