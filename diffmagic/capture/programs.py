"""The things that can be differentiated with implicit parameters: a cell, or a function of no arguments."""

import ast
import dis
import functools
import linecache
import re
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, Protocol

from diffmagic.capture.code.recompile import nested
from diffmagic.capture.code.rewrite import compiled, deep
from diffmagic.capture.state.snapshot import Snapshot
from diffmagic.capture.state.walk import Walk, names_in
from diffmagic.core import gpus
from diffmagic.core.forms import Function
from diffmagic.core.interrupts import interruptibly
from diffmagic.model.findings import DiffmagicError, Finding
from diffmagic.model.labels import Labels, units_of


class Program(Protocol):
    units: Labels | None  # those of the latest result, if it has run

    def walk(self, walk: Walk) -> None:
        """Lead `walk` to all that the program can reach."""

    def run(self, traced: bool) -> Any:
        """Run once, and return the result."""


class Thunk:
    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.units: Labels | None = None

    def walk(self, walk: Walk) -> None:
        walk.reach(self.function)

    def run(self, traced: bool) -> Any:
        value = interruptibly(self.function)
        self.units = units_of(value)
        return value


class Cell:
    """Statements in a namespace. The result is the last expression, or what the last statement assigns."""

    def __init__(
        self, source: str, filename: str, namespace: dict[str, Any], lines: bool = False, first_line: int = 1
    ) -> None:
        self.watching, self.first_line = lines, first_line
        self.finish: Callable[[Any], Any] | None = None  # applied to the result
        self.units: Labels | None = None
        self.remarks: list[Finding] = []  # about what earlier cells computed from the parameters
        self.source, self.filename, self.namespace = source, filename, namespace
        if not linecache.getlines(filename):
            linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        with deep():
            statements = ast.parse(source, filename).body
        if not statements:
            raise DiffmagicError("The cell is empty. End it with the expression to differentiate.")
        bare, result = isinstance(statements[-1], ast.Expr), _result_of(statements)
        self.last_line = result.lineno if bare else None  # an assignment reports its own value
        parts = compiled(ast.Module(statements, []), filename, lines=lines), compiled(ast.Expression(result), filename)
        self._plain, self._traced = zip(*parts, strict=True)
        self.codes: tuple[CodeType, ...] = self._plain
        self.names = tuple(dict.fromkeys(name for code in self.codes for name in names_in(code)))
        if "get_ipython" in self.names:  # an inner magic names variables in text
            self.names += tuple(re.findall(r"[^\W\d]\w*", source))

    @functools.cached_property
    def outputs(self) -> set[str]:
        """The names that the cell assigns before it can have read them, so that their old values don't matter."""
        read: set[str] = set()
        assigned = set()
        for statement in _opened(self.statements()):
            simple = isinstance(statement, ast.Assign | ast.withitem)
            names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            read |= {node.id for node in names if not simple or isinstance(node.ctx, ast.Load)}
            assigned |= {node.id for node in names if simple and isinstance(node.ctx, ast.Store)} - read
        return assigned

    def statements(self) -> list[ast.stmt]:
        with deep():
            return ast.parse(self.source).body

    def maker(self) -> Callable[..., "Cell"]:
        """What makes this kind of cell in another process."""
        return Cell

    def walk(self, walk: Walk) -> None:
        if isinstance(walk, Snapshot):
            walk.reach_names(self.namespace, tuple(name for name in self.names if name not in self.outputs))
            walk.reach_replaced(self.namespace, self.names)
        else:
            walk.reach_names(self.namespace, self.names)

    def run(self, traced: bool) -> Any:
        body, result = self._traced if traced else self._plain
        with gpus.as_the_user():
            interruptibly(exec, body, self.namespace)
            value = interruptibly(eval, result, self.namespace)
        self.units = units_of(value)
        return value if self.finish is None else self.finish(value)

    def shared(self) -> set[str]:
        """The names that the cell's functions mention."""
        codes = _Codes(self.namespace)
        self.walk(codes)
        inner = [code for outer in self.codes for code in list(nested(outer))[1:]]
        return {name for code in (*codes.found, *inner) for name in names_in(code)}

    def inputs(self) -> list[str]:
        """The variables that the cell and its functions read, and never assign."""
        codes = _Codes(self.namespace)
        self.walk(codes)
        read: dict[str, None] = {}
        written = set()
        for code in (inner for outer in [*self.codes, *codes.found] for inner in nested(outer)):
            for instruction in dis.get_instructions(code):
                if instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
                    read[instruction.argval] = None
                elif instruction.opname == "STORE_GLOBAL" or (
                    instruction.opname == "STORE_NAME" and code in self.codes
                ):
                    written.add(instruction.argval)
        return [name for name in read if name not in written and name in self.namespace and name[0] != "_"]


class _Codes(Walk):
    """Collects the code of the functions that were defined in one namespace."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__()
        self.found: list[CodeType] = []
        self._namespace = namespace

    def function(self, function: Function) -> None:
        if function.__globals__ is self._namespace:
            self.found.append(function.__code__)


def _opened(statements: list[ast.stmt]) -> Iterator[ast.AST]:
    """A `with` binds its names before its body runs. The body may stop early, so it is taken as a whole."""
    for statement in statements:
        yield from statement.items if isinstance(statement, ast.With) else ()
        yield statement


def _result_of(statements: list[ast.stmt]) -> ast.expr:
    """The expression for the result. If it is the last statement, that is taken off the list."""
    last = statements[-1]
    if isinstance(last, ast.Expr):
        statements.pop()
        return last.value
    target = last.targets[0] if isinstance(last, ast.Assign) else getattr(last, "target", None)
    if isinstance(last, ast.Assign | ast.AugAssign | ast.AnnAssign) and isinstance(target, ast.Name):
        return ast.copy_location(ast.Name(target.id, ast.Load()), last)
    raise DiffmagicError(
        f"The cell has no loss: its last statement, at line {last.lineno}, is neither an expression nor an "
        "assignment to one name. Add a last line that names the loss."
    )
