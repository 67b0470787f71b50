"""What an expression gives, without running it."""

import ast
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from diffmagic.model import tree
from diffmagic.model.paths import Attr
from diffmagic.upstream.calls import Calls
from diffmagic.upstream.libraries import Arguments, is_data
from diffmagic.upstream.values import ITEMS, UNKNOWN, Pattern, Ref, Scope, Site, Slot, Thing

_TESTS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}
_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.MatMult: "matmul",
    ast.Pow: "pow",
}


def truth(value: Ref) -> bool | None:
    """Numbers may be parameters, or be changed unseen, so only flags, texts and None decide a branch."""
    return bool(value.constant) if _is_flag(value) else None


def _is_flag(value: Ref) -> bool:
    return value.constant is None or type(value.constant) in (bool, str)


class Expressions(Calls):
    accesses: dict[Slot, bool] | None = None  # while wanted: whether an index's first use on a thing was to assign

    def access(self, holder: Ref, index: ast.expr, assigns: bool) -> None:
        if self.accesses is not None:
            self.accesses.setdefault((holder.things[0], ast.unparse(index)), assigns)

    def assign(self, target: ast.expr, value: Ref, scope: Scope) -> None:
        raise NotImplementedError

    def value(self, node: ast.expr, scope: Scope) -> Ref:
        found: Ref = getattr(self, f"_{type(node).__name__}", self._other)(node, scope)
        return found

    def live(self, node: ast.expr, scope: Scope) -> Any:
        """What a variable of the notebook, or a stored attribute of one, is now."""
        if isinstance(node, ast.Name) and self.holder(node.id, scope) is self.notebook:
            return self.namespace.get(node.id, UNKNOWN)
        if isinstance(node, ast.Attribute):
            return tree.own_dict(self.live(node.value, scope)).get(node.attr, UNKNOWN)
        return UNKNOWN

    def _receiver(self, node: ast.expr, scope: Scope) -> Any:
        """The same, but a part of an array or a table counts as that."""
        found = self.live(node, scope)
        if found is UNKNOWN and isinstance(node, ast.Attribute | ast.Subscript):
            return whole if is_data(whole := self._receiver(node.value, scope)) else UNKNOWN
        return found

    def iterated(self, value: Ref, site: Site) -> Ref:
        """What a loop over a value really goes through."""
        if len(value.things) == 1 and self.defines(value.things[0], "__iter__"):
            return self.method(value, "__iter__", Arguments([], {}, site))
        return value

    def holder(self, name: str, scope: Scope) -> Thing:
        return scope.outside.get(name) or next(
            (each for each in scope.frames if Attr(name) in each.slots), scope.module
        )

    def _other(self, node: ast.expr, scope: Scope) -> Ref:
        return self.combined(*[self.value(x, scope) for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr)])

    def _Constant(self, node: ast.Constant, scope: Scope) -> Ref:
        return self.literal(node.value)

    def _JoinedStr(self, node: ast.JoinedStr, scope: Scope) -> Ref:
        ends = [str(each.value) if isinstance(each, ast.Constant) else "" for each in node.values]
        return self.literal(Pattern(ends[0], ends[-1])) if ends and (ends[0] or ends[-1]) else self.made()

    def _Name(self, node: ast.Name, scope: Scope) -> Ref:
        return self.variable(self.holder(node.id, scope), node.id)

    def _NamedExpr(self, node: ast.NamedExpr, scope: Scope) -> Ref:
        self.assign(node.target, self.value(node.value, scope), scope)
        return self.value(node.target, scope)

    def _Attribute(self, node: ast.Attribute, scope: Scope) -> Ref:
        return self.attribute(self.value(node.value, scope), node.attr, scope.site(node))

    def _Slice(self, node: ast.Slice, scope: Scope) -> Ref:
        made = self._other(node, scope)
        made.things[0].constant = slice
        return made

    def _Subscript(self, node: ast.Subscript, scope: Scope) -> Ref:
        value, index = self.value(node.value, scope), self.value(node.slice, scope)
        thing = value.things[0]
        self.access(value, node.slice, False)
        if thing.kind == "instance" and thing.code.code.is_tuple and index.constant in thing.slots:
            return self.get(thing, index.constant)
        if thing.kind == "instance":
            return self.method(value, "__getitem__", Arguments([index], {}, scope.site(node)))
        return self.item(value, index)

    def _UnaryOp(self, node: ast.UnaryOp, scope: Scope) -> Ref:
        operand = self.value(node.operand, scope)
        if isinstance(node.op, ast.USub) and type(operand.constant) is int and operand.via is None:
            return self.literal(-operand.constant)
        if isinstance(node.op, ast.Not) and _is_flag(operand):
            return self.literal(not operand.constant)
        return self.combined(operand)

    def combined(self, *parts: Ref) -> Ref:
        made = self.made(self.contents(*parts))
        made.things[0].is_number = all(thing.is_number for part in parts for thing in part.things)
        return made

    def _BinOp(self, node: ast.BinOp, scope: Scope) -> Ref:
        left, right = self.value(node.left, scope), self.value(node.right, scope)
        if name := _OPERATORS.get(type(node.op)):
            for first, second, method in ((left, right, f"__{name}__"), (right, left, f"__r{name}__")):
                if self.defines(first.things[0], method):
                    return self.method(first, method, Arguments([second], {}, scope.site(node)))
        if isinstance(node.op, ast.BitOr) and all(thing.kind == "dict" for thing in (*left.things, *right.things)):
            made = self.copied(left, scope.site(node), None)
            self.method(made, "update", Arguments([right], {}, scope.site(node)))
            return made
        lists = [each for each in (left, right) if all(thing.kind == "list" for thing in each.things)]
        repeats = isinstance(node.op, ast.Mult) and int in (type(left.constant), type(right.constant))
        if len(lists) == 2 or (lists and repeats):
            return self.collection(self.either(map(self.values, lists)))
        return self.combined(left, right)

    def _Compare(self, node: ast.Compare, scope: Scope) -> Ref:
        parts = [self.value(each, scope) for each in (node.left, *node.comparators)]
        test, key = _TESTS.get(type(node.ops[0])), parts[0].constant
        if isinstance(node.ops[0], ast.In | ast.NotIn):
            self.access(parts[1], node.left, False)
            for thing in parts[1].things:
                self.miss(thing, ITEMS if key is UNKNOWN else key)
        if test is not None and len(parts) == 2 and all(map(_is_flag, parts)):
            return self.literal(test(parts[0].constant, parts[1].constant))
        return self.made(self.contents(*parts), how="discrete")

    def _BoolOp(self, node: ast.BoolOp, scope: Scope) -> Ref:
        parts: list[Ref] = []
        for each in node.values:
            value = self.value(each, scope)
            if truth(value) is isinstance(node.op, ast.Or):
                return self.either([*parts, value]) if isinstance(node.op, ast.Or) and parts else value
            parts += [value] if truth(value) is None or each is node.values[-1] else []
        return self.either(parts)

    def _IfExp(self, node: ast.IfExp, scope: Scope) -> Ref:
        taken = truth(self.value(node.test, scope))
        ways = [node.body, node.orelse] if taken is None else [node.body if taken else node.orelse]
        return self.either([self.value(each, scope) for each in ways])

    def _Starred(self, node: ast.Starred, scope: Scope) -> Ref:
        return self.items(self.value(node.value, scope))

    def _List(self, node: ast.List, scope: Scope) -> Ref:
        made = self.made(kind="list")
        starred = any(isinstance(each, ast.Starred) for each in node.elts)
        for number, each in enumerate(node.elts):
            self.bind(made.things[0], ITEMS if starred else number, self.value(each, scope), scope.site(each), starred)
        return made

    _Tuple = _Set = _List

    def _Dict(self, node: ast.Dict, scope: Scope) -> Ref:
        made = self.made(kind="dict")
        for key, each in zip(node.keys, node.values, strict=True):
            value, site = self.value(each, scope), scope.site(each)
            if key is None:
                self.method(made, "update", Arguments([value], {}, site))
            else:
                self.store(made, self.value(key, scope), value, site)
        return made

    def _ListComp(self, node: Any, scope: Scope) -> Ref:
        inner = replace(scope, frames=(Thing("scope", self.statement), *scope.frames), outside={})
        made = self.made(kind="dict" if isinstance(node, ast.DictComp) else "list")

        def turns(clauses: Sequence[ast.comprehension]) -> None:
            if not clauses:
                if isinstance(node, ast.DictComp):
                    self.store(made, self.value(node.key, inner), self.value(node.value, inner), scope.site(node.value))
                else:
                    self.add(made, self.value(node.elt, inner), scope.site(node.elt))
                return
            over = self.iterated(self.value(clauses[0].iter, inner), scope.site(node))
            for item in (isinstance(node, ast.DictComp) and self.listed(over)) or [self.items(over)]:
                self.assign(clauses[0].target, item, inner)
                turns(clauses[1:])

        turns(node.generators)
        return made

    _SetComp = _GeneratorExp = _DictComp = _ListComp

    def _Lambda(self, node: ast.Lambda, scope: Scope) -> Ref:
        return self.define(node, scope)

    def _Yield(self, node: ast.Yield | ast.YieldFrom, scope: Scope) -> Ref:
        value = self.value(node.value, scope) if node.value else self.made()
        scope.yielded.append(value if isinstance(node, ast.Yield) else self.items(value))
        return self.made()

    _YieldFrom = _Yield

    def _Call(self, node: ast.Call, scope: Scope, use: str = "used") -> Ref:
        func, given = node.func, self._given(node, scope)._replace(use=use)
        if not isinstance(func, ast.Attribute):
            return self.call(self.value(func, scope), given)
        if isinstance(func.value, ast.Call) and getattr(func.value.func, "id", "") == "super" and scope.owner:
            return self.method(scope.owner[1], func.attr, given, scope.owner[0])
        if func.attr == "__setattr__" and self.value(func.value, scope).real is object:
            return self.call(self.imported(setattr), given)
        return self.method(
            self.value(func.value, scope), func.attr, given._replace(live=self._receiver(func.value, scope))
        )

    def _given(self, node: ast.Call, scope: Scope) -> Arguments:
        positional, rest = list[Ref](), list[Ref]()
        named, places = {}, dict[Any, Any]({None: scope.site(node)})
        for each in node.args:
            value = self.value(each.value if isinstance(each, ast.Starred) else each, scope)
            if not isinstance(each, ast.Starred):
                places[len(positional)] = scope.site(each)
                (rest if rest else positional).append(value)
            elif not rest and (known := self.listed(value)) is not None:
                positional += known
            else:
                rest.append(self.items(value))
        for keyword in node.keywords:
            value = self.value(keyword.value, scope)
            if keyword.arg is not None:
                named[keyword.arg], places[keyword.arg] = value, scope.site(keyword.value)
            elif (keys := self.listed(value)) is not None:
                named |= {key.constant: self.item(value, key) for key in keys}
            else:
                rest.append(self.values(value))
        return Arguments(
            positional, named, scope.site(node), self.either(rest) if rest else None, {} if scope.frames else places
        )
