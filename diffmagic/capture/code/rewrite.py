"""Rewriting a syntax tree so that calls, and the few operations that have no protocol, pass the hooks."""

import ast
import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

_PLACEHOLDER = "<diffmagic hooks>"  # stands for the hooks' module, so that no name is added to the user's namespace
_DEEPEST = 50_000  # frames, for the deepest syntax tree that Python compiles


class Origin(NamedTuple):
    """The last constant of rewritten code: the code as it was written."""

    code: CodeType
    sourceless: bool = False  # it is a gate, or only its calls of some built-in functions pass a hook


def original(code: CodeType) -> CodeType | None:
    """The plain form of rewritten code, or None if `code` is plain."""
    constants = code.co_consts
    return constants[-1].code if constants and type(constants[-1]) is Origin else None


def is_rewritten(code: CodeType) -> bool:
    """Whether all of the code's calls pass the hooks."""
    return original(code) is not None and not code.co_consts[-1].sourceless


@contextlib.contextmanager
def deep(frames: int = _DEEPEST) -> Iterator[None]:
    """Allow that many more frames in the block."""
    before = sys.getrecursionlimit()
    try:
        sys.setrecursionlimit(before + frames)
        yield
    finally:
        if sys.getrecursionlimit() == before + frames:  # the block may have set its own
            sys.setrecursionlimit(before)


def compiled(
    tree: ast.Module | ast.Expression, filename: str, flags: int = 0, plain: CodeType | None = None, lines: bool = False
) -> tuple[CodeType, CodeType]:
    """The plain and the rewritten code of a tree, which is used up. With `lines`, it reports each statement's value."""
    mode = "exec" if isinstance(tree, ast.Module) else "eval"
    with deep():
        plain = plain or compile(tree, filename, mode, flags, dont_inherit=True)
        tree = Rewriter().visit(tree)
        tree = LineWatcher().visit(tree) if lines else tree
        return plain, link(compile(tree, filename, mode, flags, dont_inherit=True), plain)


def link(rewritten: CodeType, plain: CodeType, hooks: ModuleType | None = None) -> CodeType:
    """Make rewritten code runnable, and tie it and the code inside it to their plain forms."""
    hooks = hooks or importlib.import_module("diffmagic.capture.code.hooks")  # late: the hook for `eval` rewrites too
    own, written = ([each for each in code.co_consts if isinstance(each, CodeType)] for code in (rewritten, plain))
    if len(own) != len(written):  # Python has dropped some dead code from one of them
        places = {(each.co_name, each.co_firstlineno): each for each in written}
        written = [places.get((each.co_name, each.co_firstlineno), each) for each in own]
    inner = iter(written)

    def linked(constant: object) -> Any:
        if isinstance(constant, CodeType):
            return link(constant, next(inner), hooks)
        return hooks if type(constant) is str and constant == _PLACEHOLDER else constant

    return rewritten.replace(
        co_consts=(*map(linked, rewritten.co_consts), Origin(plain)), co_qualname=plain.co_qualname
    )


def hook(name: str, at: ast.AST, *args: ast.expr) -> Any:
    """A call of a hook, with the position of `at`."""
    call = ast.Call(ast.Attribute(ast.Constant(_PLACEHOLDER), name, ast.Load()), list(args), [])
    for node in (call, call.func, call.func.value, *(arg for arg in args if not hasattr(arg, "lineno"))):  # type: ignore[attr-defined]
        ast.copy_location(node, at)
    # Python moves the position of a method call to the line where its attribute ends.
    call.func.end_lineno, call.func.end_col_offset = call.lineno, call.col_offset + len(name)
    return call


def _is_hook(node: ast.AST, name: str) -> bool:
    func = getattr(node, "func", None)
    return getattr(func, "attr", None) == name and getattr(getattr(func, "value", None), "value", None) == _PLACEHOLDER


class Rewriter(ast.NodeTransformer):
    """`f(x)` becomes `call(f)(x)`, so the call itself stays in the user's frame."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        func = node.func
        if isinstance(func, ast.Attribute) and not func.attr.startswith("__"):
            node.func = hook("method", node, self.visit(func.value), ast.Constant(func.attr))
        elif not (isinstance(func, ast.Name) and func.id == "super"):
            node.func = hook("call", node, self.visit(func))
        node.args = [self.visit(arg) for arg in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load) and not node.attr.startswith("__"):
            return hook("attribute", node, node.value, ast.Constant(node.attr))
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        node.value = hook("items", node, node.value)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return hook("modulo", node, node.left, node.right) if isinstance(node.op, ast.Mod) else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        right = node.comparators[0]
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.Is | ast.IsNot) and not isinstance(right, ast.Constant):
            node.left, node.comparators = hook("identity", node, node.left), [hook("identity", node, right)]
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.value, ast.BinOp):  # a library's operator may have made a plain array
            node.value = hook("bound", node.value, node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if isinstance(node.target, ast.Attribute):
            node.target.value = hook("updating", node.target, node.target.value)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        returns, node.returns = node.returns, None
        self.generic_visit(node)
        node.returns = returns
        node.decorator_list = [hook("decorator", each, each) for each in node.decorator_list]
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        self.generic_visit(node)
        node.body.insert(0, ast.copy_location(ast.Expr(hook("caught", node)), node))
        return node

    def visit_With(self, node: ast.With) -> list[ast.AST]:
        self.generic_visit(node)
        return [node, ast.copy_location(ast.Expr(hook("caught", node)), node)]

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return node  # annotations are read as text by some libraries

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.target, node.value = self.visit(node.target), node.value and self.visit(node.value)
        return node

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        node.guard, node.body = node.guard and self.visit(node.guard), [self.visit(each) for each in node.body]
        return node


class LineWatcher(ast.NodeTransformer):
    """Reports the value of each of a cell's own statements, for `--lines`. It runs after `Rewriter`."""

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign | ast.Expr) -> ast.AST:
        if node.value is not None and not _is_hook(node.value, "caught"):
            node.value = hook("line", node.value, ast.Constant(node.lineno), node.value)
        return node

    visit_AnnAssign = visit_Expr = visit_Assign

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.AST]:
        names = [part for part in ast.walk(node.target) if isinstance(part, ast.Name)]
        if not names:
            return [node]
        changed = min(names, key=lambda name: (name.lineno, name.col_offset))
        value = hook("line", node, ast.Constant(node.lineno), ast.Name(changed.id, ast.Load()))
        return [node, ast.copy_location(ast.Expr(value), node)]

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef
