"""Compiling one function of a package again, with a hook on every value that it reads and every store that it makes.

The user's arrays are swapped for tracers before a run. A package's can't all be found, so they are wrapped on use.
"""

import __future__

import ast
import copy
import dis
import importlib
import itertools
import sys
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from diffmagic.capture.code.recompile import nested, source_lines
from diffmagic.capture.code.rewrite import Rewriter, deep, hook, link
from diffmagic.core.positions import TRACED_FILES

_ANNOTATIONS = __future__.annotations.compiler_flag
_FILLERS = {dis.opmap[name] for name in ("CACHE", "EXTENDED_ARG", "NOP", "PUSH_NULL")}
_ALIKE = {dis.opmap.get("LOAD_METHOD"): dis.opmap["LOAD_ATTR"]}
# The bits of an argument to drop: the flag for a call, or all of a jump's distance.
_SHIFTS = {dis.opmap["LOAD_GLOBAL"]: 1, dis.opmap["LOAD_ATTR"]: int(sys.version_info >= (3, 12))}
_SHIFTS |= dict.fromkeys(dis.hasjrel, 8)
_cache: dict[int, tuple[CodeType, CodeType | None]] = {}


class PackageRewriter(Rewriter):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return hook("see", node, node) if isinstance(node.ctx, ast.Load) and node.id != "__class__" else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        super().visit_Call(node)
        for keyword in node.keywords:
            if keyword.arg == "out":
                keyword.value = hook("changing", keyword.value, keyword.value)
        return hook("see", node, node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.ctx, ast.Load):
            return hook("see", node, super().visit_Attribute(node))  # type: ignore[arg-type]
        node.value = hook("attributes", node, self.visit(node.value))
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            return hook("item", node, node.value, _as_value(node.slice))
        node.value = hook("entries", node, node.value)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        super().visit_Compare(node)
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.In | ast.NotIn):
            found = hook("contains", node, node.left, node.comparators[0])
            return found if isinstance(node.ops[0], ast.In) else ast.copy_location(ast.UnaryOp(ast.Not(), found), node)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name):
            return node
        value = hook("changing", node, hook("see", node, ast.Name(node.target.id, ast.Load())))
        return [ast.copy_location(ast.Assign([node.target], value), node), node]

    def visit_Global(self, node: ast.Global) -> Any:
        return [node, ast.copy_location(ast.Expr(hook("changing_globals", node)), node)]


def _as_value(key: ast.expr) -> ast.expr:
    """An index as an expression that can stand outside brackets."""
    if isinstance(key, ast.Tuple):
        key.elts = list(map(_as_value, key.elts))
    elif isinstance(key, ast.Slice):
        return hook("slice", key, *(part or ast.Constant(None) for part in (key.lower, key.upper, key.step)))
    return key


def rewritten(code: CodeType, namespace: dict[str, Any]) -> CodeType | None:
    """The rewritten form of `code`, or None if its source is missing or has changed since it was imported."""
    if id(code) not in _cache:
        TRACED_FILES.add(code.co_filename)
        with deep(), warnings.catch_warnings(action="ignore"):
            _cache[id(code)] = code, next(_candidates(code, source_lines(code, namespace)), None)
    return _cache[id(code)][1]


def _candidates(code: CodeType, lines: list[str]) -> Iterator[CodeType]:
    """A function's own lines are quick to parse. A lambda may need the whole file, and a long call its imports."""
    first = code.co_firstlineno
    last = max(end or first for inner in nested(code) for _, end, _, _ in inner.co_positions())
    indented = lines[first - 1 : first] and lines[first - 1][0].isspace()
    own = "\n" * (first - 2) + "if 1:\n" if indented else "\n" * (first - 1)
    for source in (own + "".join(lines[first - 1 : last]), "".join(lines)):
        try:
            tree = ast.parse(source)
        except SyntaxError:
            continue
        imports = [each for each in tree.body if isinstance(each, ast.Import | ast.ImportFrom)]
        imports = [each for each in imports if getattr(each, "module", "") != "__future__"]
        for node in _definitions(tree, code):
            if _outline(_compiled(node, code, imports)) == _outline(code):
                hooks = importlib.import_module("diffmagic.capture.packages.hooks")
                yield link(_compiled(PackageRewriter().visit(node), code, []), code, hooks)


def _definitions(tree: ast.Module, code: CodeType) -> Iterator[Any]:
    """What may be the source of `code`, without the parts that run when it is defined."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            start = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            if start == code.co_firstlineno and getattr(node, "name", "<lambda>") == code.co_name:
                bare: Any = copy.copy(node)
                bare.decorator_list, bare.returns, bare.type_params = [], None, []
                bare.args.defaults, bare.args.kw_defaults = [], [None] * len(bare.args.kwonlyargs)
                for argument in ast.walk(bare.args):
                    argument.annotation = None  # type: ignore[attr-defined]
                yield bare


def _compiled(node: Any, code: CodeType, imports: list[Any]) -> CodeType:
    """A definition's code, in a function that has its free variables and a class that mangles names as its own did."""
    scopes = code.co_qualname.split(".")
    classes = [name for name, inner in itertools.pairwise(scopes) if "<locals>" not in (name, inner)]
    frame: Any = ast.parse(f"def _({', '.join(code.co_freevars)}):\n class {classes[-1] if classes else '_'}: pass")
    holder = frame.body[0].body[0]
    holder.body = [ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.Lambda) else node]
    if holder.name not in code.co_freevars:
        frame.body[0].body.insert(0, ast.copy_location(ast.Global([holder.name]), holder))
    frame.body += imports
    found = compile(frame, code.co_filename, "exec", code.co_flags & _ANNOTATIONS, dont_inherit=True)
    _module, _function, _class, definition, *_ = nested(found)
    return definition


def _outline(code: CodeType) -> tuple[Any, ...]:
    """All that decides what code does. How it loads a method depends on the imports of its file, and is left out."""
    constants = [
        _outline(each) if type(each) is CodeType else each if type(each) is frozenset else repr(each)
        for each in code.co_consts
        if not (type(each) is str and "<locals>" in each)
    ]
    pairs = zip(code.co_code[::2], code.co_code[1::2], strict=True)
    steps = [(_ALIKE.get(op, op), arg >> _SHIFTS.get(op, 0)) for op, arg in pairs if op not in _FILLERS]
    return code.co_names, code.co_varnames, code.co_freevars, constants, steps
