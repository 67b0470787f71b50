"""What statements do to the notebook's variables, without running them."""

import ast
import dataclasses
import functools
import sys
import typing
from collections.abc import Sequence
from typing import Any

from diffmagic.model.paths import Attr
from diffmagic.upstream.calls import Class, Definition, Function
from diffmagic.upstream.expressions import Expressions, truth
from diffmagic.upstream.libraries import Arguments
from diffmagic.upstream.values import UNKNOWN, Ref, Scope, Site, Statement, Thing

_CALLS = 200  # that are followed in one statement. A later one counts as reading all that it mentions
_ROLES = (property, functools.cached_property, staticmethod, classmethod)


class Reader(Expressions):
    """The methods for statements return True if what follows is never reached."""

    _loops = 0

    def begin(self, site: Site | None) -> None:
        """Start on the next top-level statement."""
        self.time += 1
        self.statement, self.fuel = Statement(self.time, site), _CALLS

    def block(self, statements: Sequence[ast.stmt], scope: Scope) -> bool:
        return any(getattr(self, f"_{type(each).__name__}", self._pass)(each, scope) for each in statements)

    def run_body(self, node: Definition, scope: Scope) -> None:
        if isinstance(node, ast.Lambda):
            scope.results.append(self.value(node.body, scope))
        else:
            self.block(node.body, scope)

    def shown(self, node: ast.expr, scope: Scope) -> Ref:
        """The last expression of a cell."""
        return self._Call(node, scope, "shown") if isinstance(node, ast.Call) else self.value(node, scope)

    def _name(self, name: str, value: Ref, site: Site, scope: Scope) -> None:
        self.bind(scope.outside.get(name) or (*scope.frames, scope.module)[0], Attr(name), value, site)

    def assign(self, target: ast.expr, value: Ref, scope: Scope) -> None:
        site = scope.site(target)
        if isinstance(target, ast.Name):
            self._name(target.id, value, site, scope)
        elif isinstance(target, ast.Attribute):
            self.set_attribute(self.value(target.value, scope), target.attr, value, site)
        elif isinstance(target, ast.Subscript):
            holder, index = self.value(target.value, scope), self.value(target.slice, scope)
            if holder.things[0].kind == "instance":
                self.method(holder, "__setitem__", Arguments([index, value], {}, site, use="dropped"))
            else:
                whole = holder.things[0].kind == "opaque" and ast.unparse(target.slice) == ":"
                self.store(holder, self.literal(...) if whole else index, value, site)
        elif isinstance(target, ast.Tuple | ast.List):
            for number, part in enumerate(target.elts):
                starred = any(isinstance(each, ast.Starred) for each in target.elts[: number + 1])
                self.assign(part, self.items(value) if starred else self.item(value, self.literal(number)), scope)
        elif isinstance(target, ast.Starred):
            self.assign(target.value, self.collection(value), scope)

    def _pass(self, node: ast.stmt, scope: Scope) -> None:
        pass

    def _Expr(self, node: ast.Expr, scope: Scope) -> None:
        if isinstance(node.value, ast.Call):
            self._Call(node.value, scope, "dropped")
        else:
            self.value(node.value, scope)

    def _Assign(self, node: ast.Assign | ast.AnnAssign, scope: Scope) -> None:
        if node.value is None:
            return
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        first, given = targets[0], getattr(node.value, "elts", ())
        if len(targets) == 1 and len(getattr(first, "elts", ())) == len(given) > 0 and "*" not in ast.unparse(first):
            pairs = [(part, self.value(each, scope)) for part, each in zip(first.elts, given, strict=True)]  # type: ignore[attr-defined]
        else:
            pairs = list(zip(targets, [self.value(node.value, scope)] * len(targets), strict=True))
        for target, value in pairs:
            self.assign(target, value, scope)

    _AnnAssign = _Assign

    def _AugAssign(self, node: ast.AugAssign, scope: Scope) -> None:
        old, given, site = self.value(node.target, scope), self.value(node.value, scope), scope.site(node.target)
        if all(thing.kind in ("list", "dict") for thing in old.things):
            self.method(old, "extend", Arguments([given], {}, site))
        elif self.is_rebound(old, self.live(node.target, scope)) or any(
            thing.whole for thing in old.things if not isinstance(node.target, ast.Name)
        ):
            self.assign(node.target, self.combined(old, given), scope)
        else:
            self.change(old, [*filter(None, [old.via]), *self.contents(given)], site)
            self.assign(node.target, Ref(old.things), scope)

    def _Delete(self, node: ast.Delete, scope: Scope) -> None:
        for target in node.targets:
            if isinstance(target, ast.Name):
                self.put(self.holder(target.id, scope), Attr(target.id), None)
            elif isinstance(target, ast.Attribute | ast.Subscript):
                key = (
                    Attr(target.attr) if isinstance(target, ast.Attribute) else self.value(target.slice, scope).constant
                )
                for thing in self.value(target.value, scope).things:
                    if key in thing.slots and thing.kind != "list":
                        self.put(thing, key, None)

    def _Return(self, node: ast.Return, scope: Scope) -> bool:
        scope.results += [self.value(node.value, scope)] if node.value else []
        return True

    def _Raise(self, node: ast.stmt, scope: Scope) -> bool:
        return True

    def _Global(self, node: ast.Global, scope: Scope) -> None:
        scope.outside |= dict.fromkeys(node.names, scope.module)

    def _Nonlocal(self, node: ast.Nonlocal, scope: Scope) -> None:
        scope.outside |= {name: self.holder(name, scope) for name in node.names}

    def _any_of(self, blocks: Sequence[Sequence[ast.stmt]], scope: Scope) -> bool:
        return all(self.branches(*(functools.partial(self.block, block, scope) for block in blocks)))

    def _If(self, node: ast.If, scope: Scope) -> bool:
        taken = truth(self.value(node.test, scope))
        if taken is None:
            return self._any_of([node.body, node.orelse], scope)
        return self.block(node.body if taken else node.orelse, scope)

    def _Match(self, node: ast.Match, scope: Scope) -> None:
        subject = self.value(node.subject, scope)
        for pattern in (each for case in node.cases for each in ast.walk(case.pattern)):
            if name := getattr(pattern, "name", None):
                self._name(name, self.made(self.contents(subject)), scope.site(pattern), scope)
        self._any_of([[], *(case.body for case in node.cases)], scope)

    def _Try(self, node: ast.Try, scope: Scope) -> None:
        self._any_of([node.body + node.orelse, *(handler.body for handler in node.handlers)], scope)
        self.block(node.finalbody, scope)

    _TryStar = _Try

    def _With(self, node: ast.With, scope: Scope) -> bool:
        for item in node.items:
            value = self.value(item.context_expr, scope)
            if item.optional_vars is not None:
                self.assign(item.optional_vars, value, scope)
        return self.block(node.body, scope)

    def _For(self, node: ast.For | ast.While, scope: Scope) -> None:
        """A few turns show what one turn hands on to the next."""
        over = self.value(node.iter, scope) if isinstance(node, ast.For) else None
        known = self.listed(over) if over and self._loops < 2 else None
        self._loops += 1
        try:
            for item in known or [None] * max(4 - self._loops, 1 + (self._loops < 5)):  # type: ignore[list-item]
                if isinstance(node, ast.For) and over:
                    self.assign(node.target, item or self.items(over), scope)
                elif isinstance(node, ast.While):
                    self.value(node.test, scope)
                self.block(node.body, scope)
        finally:
            self._loops -= 1
        self.block(node.orelse, scope)

    _While = _For

    def _Import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                value = self.imported(sys.modules.get(alias.name if alias.asname else alias.name.partition(".")[0]))
            elif alias.name != "*" and (module := sys.modules.get(node.module or "")) is not None:
                value = self.variable(self.imported(module).things[0], alias.name)
            else:
                value = self.made()
            self._name(alias.asname or alias.name.partition(".")[0], value, scope.site(node), scope)

    _ImportFrom = _Import

    def _FunctionDef(self, node: ast.FunctionDef | ast.ClassDef, scope: Scope) -> None:
        self._name(node.name, self.define(node, scope), scope.site(node)._replace(end_line=0), scope)

    _AsyncFunctionDef = _ClassDef = _FunctionDef

    def define(self, node: Any, scope: Scope) -> Ref:
        """Decorators are taken to leave a function's work as it is."""
        marks = [getattr(each, "func", each) for each in getattr(node, "decorator_list", ())]
        reals = [self.value(mark, scope).real for mark in marks if getattr(mark, "attr", "") != "setter"]
        if isinstance(node, ast.ClassDef):
            return self._class(node, scope, dataclasses.dataclass in reals)
        made, given = self.made(kind="function"), node.args
        in_class = bool(scope.frames) and scope.frames[0].kind == "class"
        outer = dataclasses.replace(scope, frames=scope.frames[1:]) if in_class else scope
        role = next((role for role in _ROLES if any(real is role for real in reals)), None)
        made.things[0].code = Function(node, outer, role, scope.frames[0] if in_class else None)
        ordered = [*given.posonlyargs, *given.args]
        defaults = [
            *zip(ordered[::-1], given.defaults[::-1], strict=False),
            *zip(given.kwonlyargs, given.kw_defaults, strict=True),
        ]
        for argument, default in defaults:
            if default is not None:
                self.bind(made.things[0], argument.arg, self.value(default, scope), scope.site(default))
        for mark in marks:
            if (
                getattr(mark, "attr", "") == "setter"
                and type((getter := self.value(mark.value, scope)).things[0].code) is Function
            ):
                getter.things[0].code = dataclasses.replace(getter.things[0].code, setter=made)
                return getter
        return made

    def _class(self, node: ast.ClassDef, scope: Scope, has_fields: bool) -> Ref:
        kind, bases = Thing("class", self.statement), [self.value(base, scope) for base in node.bases]
        is_tuple = any(base.real is typing.NamedTuple for base in bases)
        annotated = [
            each for each in node.body if isinstance(each, ast.AnnAssign) and "init=False" not in ast.unparse(each)
        ]
        fields = [ast.unparse(each.target) for each in annotated] if has_fields or is_tuple else None
        kind.code = Class([self.resolved(base.things[0]) for base in bases], fields, is_tuple)
        self.block(node.body, Scope(scope.source, scope.module, (kind, *scope.frames), node.name))
        return Ref((kind,))

    def unseen(self, name: str, exists: bool) -> None:
        """Something that can't be read has assigned or deleted a variable."""
        value = self.imported(self.namespace.get(name, UNKNOWN))
        self.put(self.notebook, Attr(name), Ref(value.things, self.origin("bound")) if exists else None)

    def bound_at(self, name: str) -> int:
        found = self.notebook.slots.get(Attr(name))
        return found.via.time if found else 0
