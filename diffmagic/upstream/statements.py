"""What statements do to the notebook's variables, without running them."""

import ast
import dataclasses
import functools
import sys
import typing
from collections.abc import Callable, Sequence
from typing import Any

from diffmagic.model.paths import Attr
from diffmagic.upstream.calls import Class, Definition, Function
from diffmagic.upstream.expressions import Expressions, truth
from diffmagic.upstream.libraries import Arguments
from diffmagic.upstream.objects import is_vague
from diffmagic.upstream.values import UNKNOWN, Ref, Scope, Site, Source, Statement, Thing

_CALLS = 200  # that are followed in one statement. A later one counts as reading all that it mentions
_ROLES = (property, functools.cached_property, staticmethod, classmethod)
Unwrap = Callable[[ast.stmt, Source], Source | None]  # for a statement that is a magic: the code that it runs


class Reader(Expressions):
    """The methods for statements return True if what follows is never reached."""

    def __init__(self, namespace: dict[str, Any], unwrap: Unwrap) -> None:
        super().__init__(namespace)
        self.unwrap, self._loops = unwrap, 0

    def begin(self, site: Site | None) -> None:
        """Start on the next top-level statement."""
        self.time += 1
        self.statement, self.fuel = Statement(self.time, site), _CALLS

    def top(self, node: ast.stmt, scope: Scope, is_last: bool = False, has_output: bool = False) -> None:
        """Read a top-level statement. A cell's last one may be there to be shown."""
        try:
            with self.limited():
                if not (is_last and isinstance(node, ast.Expr)):
                    self.block([node], scope)
                    return
                last = node.value
                value = self._Call(last, scope, "shown") if isinstance(last, ast.Call) else self.value(last, scope)
        except Exception:  # no fault in reading a cell may stop another
            self.skim(node, scope)
            return
        if has_output:
            self.begin(None)  # running the statement again wouldn't assign this
            self.bind(self.notebook, Attr("_"), self.made(self.contents(value)), scope.site(node))

    def skim(self, node: ast.stmt, scope: Scope) -> None:
        """Take it that a statement may have changed all that it mentions, by all that it mentions."""
        mentioned, site = self.mentioned(node, scope), scope.site(node)
        sources = self.contents(*mentioned)
        for value in mentioned:
            things = tuple(thing for thing in value.things if thing.kind not in ("module", "class", "function"))
            self.change(Ref(things), sources, site, "unread")
        for each in ast.walk(node):
            if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
                self._name(each.id, self.made(sources, how="unread"), site, scope)

    def export(self, script: Thing) -> None:
        """Give the notebook a script's variables. Its functions go on reading their own, where a number is a copy."""
        self.begin(None)
        for key, value in script.parts():
            if value.via and value.via.time:
                self.put(self.notebook, key, value)
                self.bind(script, key, value, value.via.site)

    def block(self, statements: Sequence[ast.stmt], scope: Scope) -> bool:
        for number, node in enumerate(statements):
            exits, inner = scope.exits, self.unwrap(node, scope.source)
            if inner is not None and not inner.is_apart:
                self.block(inner.statements(), dataclasses.replace(scope, source=inner))
            elif getattr(self, f"_{type(node).__name__}", self._pass)(node, scope):
                return True
            if scope.exits > exits and (rest := statements[number + 1 :]):  # one of its branches skips the rest
                return bool(self.branches(functools.partial(self.block, rest, scope), lambda: None)[0])
        return False

    def run_body(self, node: Definition, scope: Scope) -> None:
        if isinstance(node, ast.Lambda):
            scope.results.append(self.value(node.body, scope))
        else:
            self.block(node.body, scope)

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
                text = ast.unparse(target.slice)
                whole = holder.things[0].kind == "opaque" and set(text) <= set(":.(, )")
                self.access(holder, target.slice, True)
                site = site._replace(fills=(holder.things[0], text))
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
        parts, given = getattr(targets[0], "elts", []), getattr(node.value, "elts", [])
        starred = any(isinstance(each, ast.Starred) for each in (*parts, *given))
        if len(targets) == 1 and len(parts) == len(given) > 0 and not starred:
            pairs = [(part, self.value(each, scope)) for part, each in zip(parts, given, strict=True)]
        else:
            pairs = list(zip(targets, [self.value(node.value, scope)] * len(targets), strict=True))
        for target, value in pairs:
            self.assign(target, value, scope)

    _AnnAssign = _Assign

    def _AugAssign(self, node: ast.AugAssign, scope: Scope) -> None:
        old, given, site = self.value(node.target, scope), self.value(node.value, scope), scope.site(node.target)
        is_entry = not isinstance(node.target, ast.Name) and any(thing.whole for thing in old.things)
        if all(thing.kind in ("list", "dict") for thing in old.things):
            self.method(old, "extend", Arguments([given], {}, site))
        elif is_entry or self.is_rebound(old, self.live(node.target, scope)):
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
                    self.value(target.slice, scope).constant if isinstance(target, ast.Subscript) else Attr(target.attr)
                )
                for thing in self.value(target.value, scope).things:
                    if thing.kind == "list":
                        self.method(Ref((thing,)), "pop", Arguments([], {}, scope.site(target)))
                    elif key in thing.slots and not is_vague(key):
                        self.put(thing, key, None)

    def _Return(self, node: ast.Return, scope: Scope) -> bool:
        scope.results += [self.value(node.value, scope)] if node.value else []
        return self._Break(node, scope)

    def _Break(self, node: ast.stmt, scope: Scope) -> bool:
        scope.exits += 1
        return True

    _Continue = _Break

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
            if self.defines(value.things[0], "__enter__"):
                value = self.method(value, "__enter__", Arguments([], {}, scope.site(item.context_expr)))
            if item.optional_vars is not None:
                self.assign(item.optional_vars, value, scope)
        return self.block(node.body, scope)

    def _For(self, node: ast.For | ast.While, scope: Scope) -> None:
        """A few turns show what one turn hands on to the next."""
        over = self.iterated(self.value(node.iter, scope), scope.site(node)) if isinstance(node, ast.For) else None
        known = self.listed(over) if over and self._loops < 2 else None
        self._loops += 1
        unknown: list[Ref | None] = [None] * max(4 - self._loops, 1 + (self._loops < 5))
        exits = scope.exits
        try:
            for item in known or unknown:
                if isinstance(node, ast.For) and over:
                    self.assign(node.target, item or self.items(over), scope)
                elif isinstance(node, ast.While):
                    self.value(node.test, scope)
                self.block(node.body, scope)
        finally:
            self._loops, scope.exits = self._loops - 1, exits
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
        value, site = self.define(node, scope), scope.site(node)._replace(end_line=0)
        for mark in node.decorator_list[::-1]:
            head = self.value(getattr(mark, "func", mark), scope).things[0]
            if self.is_users_function(head):
                value = self.call(self.value(mark, scope), Arguments([value], {}, site))
        self._name(node.name, value, site, scope)

    _AsyncFunctionDef = _ClassDef = _FunctionDef

    def define(self, node: Any, scope: Scope) -> Ref:
        """A library's decorators are taken to leave a function's work as it is."""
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
        for getter in (self.value(mark.value, scope) for mark in marks if getattr(mark, "attr", "") == "setter"):
            if type(getter.things[0].code) is Function:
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
