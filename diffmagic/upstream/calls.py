"""Following calls into the user's functions and classes."""

import ast
import functools
import linecache
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

from diffmagic.core.positions import USER_FILES, is_user_class
from diffmagic.model.paths import Attr
from diffmagic.upstream import libraries
from diffmagic.upstream.libraries import WRAPPED, Arguments
from diffmagic.upstream.objects import Objects
from diffmagic.upstream.values import CACHED, UNKNOWN, VERSION, Ref, Scope, Site, Source, Thing

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


@dataclass(frozen=True)
class Function:
    """Its thing has the defaults in its slots. `role` is the decorator that says how a class hands it out."""

    node: Definition
    scope: Scope
    role: Any = None
    owner: Thing | None = None
    instance: Ref | None = None
    setter: Ref | None = None


@dataclass
class Class:
    """Its thing has the attributes. A dataclass or a named tuple has `fields`."""

    bases: list[Thing]
    fields: list[str] | None
    is_tuple: bool = False


class Calls(Objects):
    """`fuel` is how many more calls of the present statement are followed."""

    fuel = 0

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__(namespace)
        self._active: list[Definition] = []

    def run_body(self, node: Definition, scope: Scope) -> None:
        raise NotImplementedError

    def define(self, node: Any, scope: Scope) -> Ref:
        raise NotImplementedError

    def resolved(self, thing: Thing) -> Thing:
        """An imported function or class of the user's, as one whose source has been read."""
        real = thing.real
        if thing.code is None and real is not None:
            thing.code = thing
            own = isinstance(real, type) and is_user_class(real)
            own = own or (type(real) is FunctionType and USER_FILES[real.__code__.co_filename])
            if own and (found := self._definition(real)) is not None:
                thing.code = self.define(*found).things[0]
        resolved: Thing = thing if real is None else thing.code
        return resolved

    def _definition(self, real: Any) -> tuple[Any, Scope] | None:
        module = sys.modules.get(real.__module__)
        file = real.__code__.co_filename if type(real) is FunctionType else getattr(module, "__file__", None) or ""
        source = Source("".join(linecache.getlines(file)), lambda _: file)
        named = [each for each in _definitions(source.text) if each.name == real.__qualname__]
        home = self.notebook if module is None or vars(module) is self.namespace else self.imported(module).things[0]
        return (named[-1], Scope(source, home)) if named else None

    def is_users_function(self, thing: Thing) -> bool:
        thing = self.resolved(thing)
        return thing.kind == "function" or WRAPPED in thing.slots or self.defines(thing, "__call__")

    def defines(self, thing: Thing, name: str) -> bool:
        """Whether it is an instance of a user's class with such a method."""
        return thing.kind == "instance" and self._inherited(thing.code, name) is not None

    def _lineage(self, kind: Thing) -> Iterator[Thing]:
        yield kind
        for base in kind.code.bases:
            if base.kind == "class":
                yield from self._lineage(base)

    def _inherited(self, kind: Thing, name: str, skipped: Thing | None = None) -> Ref | None:
        classes = list(self._lineage(kind))
        if skipped is not None and skipped in classes:
            del classes[: classes.index(skipped) + 1]
        return next(filter(None, (self.get(each, Attr(name)) for each in classes)), None)

    def fields(self, kind: Thing) -> list[tuple[str, Ref | None]]:
        names = dict.fromkeys(name for each in list(self._lineage(kind))[::-1] for name in each.code.fields or ())
        return [(name, self._inherited(kind, name)) for name in names]

    def attribute(self, value: Ref, name: str, site: Site, skipped: Thing | None = None) -> Ref:
        """With `skipped`, it is looked up as by `super()` in that class."""
        return self.either(
            [self._attribute(Ref((self.resolved(x),), value.via), name, site, skipped) for x in value.things]
        )

    def _attribute(self, value: Ref, name: str, site: Site, skipped: Thing | None) -> Ref:
        (thing,) = value.things
        kind = thing.code if thing.kind == "instance" else thing if thing.kind == "class" else None
        found = kind and self._inherited(kind, name, skipped)
        if not kind or not found or (thing is not kind and Attr(name) in thing.slots):
            return self.member(value, name)
        function = found.things[0].code
        if type(function) is not Function:
            self.miss(thing, Attr(name))
            return found
        if function.role is staticmethod or (thing is kind and function.role is not classmethod):
            return found
        bound = self.made(kind="function")
        bound.things[0].slots |= found.things[0].slots
        bound.things[0].code = replace(function, instance=Ref((kind,)) if function.role is classmethod else value)
        if function.role not in (property, functools.cached_property):
            return bound
        result = self.call(bound, Arguments([], {}, site))
        if function.role is functools.cached_property:
            result = self.made(self.contents(result))
            self.bind(thing, Attr(name), result, function.scope.site(function.node)._replace(end_line=0))
            result.things[0].slots[VERSION].key = CACHED
        return result

    def set_attribute(self, target: Ref, name: str, value: Ref, site: Site) -> None:
        for thing in map(self.resolved, target.things):
            found = self._inherited(thing.code, name) if thing.kind == "instance" else None
            if found and (setter := getattr(found.things[0].code, "setter", None)):
                self.call(setter, Arguments([Ref((thing,)), value], {}, site))
            else:
                self.bind(thing, name if name in thing.slots else Attr(name), value, site, len(target.things) > 1)

    def method(self, receiver: Ref, name: str, given: Arguments, skipped: Thing | None = None) -> Ref:
        def one(thing: Thing) -> Ref:
            own = Ref((thing,), receiver.via)
            known = thing.kind == "instance" and self._inherited(thing.code, name, skipped)
            if known or thing.kind in ("module", "class") or Attr(name) in thing.slots:
                return self.call(self._attribute(own, name, given.site, skipped), given)
            return libraries.call_method(self, own, name, given)

        return self._each(one, receiver)

    def _each(self, one: Callable[[Thing], Ref], value: Ref) -> Ref:
        ways = [functools.partial(one, self.resolved(thing)) for thing in value.things]
        return self.either(self.branches(*ways)) if len(ways) > 1 else ways[0]()

    def call(self, function: Ref, given: Arguments) -> Ref:
        def one(thing: Thing) -> Ref:
            if thing.kind == "function":
                return self._enter(thing, given) if type(thing.code) is Function else thing.code(self, given)
            if thing.kind == "class":
                return self._construct(thing, given)
            if WRAPPED in thing.slots:
                return self.call(self.get(thing, WRAPPED), given)
            if self.is_users_function(thing):
                return self.method(Ref((thing,)), "__call__", given)
            return libraries.call_function(self, Ref((thing,), function.via), given)

        return self._each(one, function)

    def _construct(self, kind: Thing, given: Arguments) -> Ref:
        made, fields = self.made(kind="instance"), self.fields(kind)
        (thing,) = made.things
        thing.code = kind
        if fields and not self.get(kind, Attr("__init__")):
            frame = self._arguments([name for name, _ in fields], dict(fields), given, len(fields))
            for number, (name, _) in enumerate(fields):
                self.bind(thing, Attr(name), value := frame.slots[Attr(name)], value.via.site)
                if kind.code.is_tuple:
                    thing.slots[number] = thing.slots[Attr(name)]
            if self._inherited(kind, "__post_init__"):
                self.method(made, "__post_init__", Arguments([], {}, given.site))
        else:
            self.method(made, "__init__", given._replace(use="dropped"))
        return made

    def _arguments(self, names: list[str], defaults: dict[str, Any], given: Arguments, count: int) -> Thing:
        """A call's variables. The first `count` of the `names` can be given by their place."""
        frame = Thing("scope", self.statement)
        for number, name in enumerate(names):
            key = number if number < min(count, len(given.positional)) else name
            value = given.positional[number] if key == number else given.named.get(name)
            passed = value or self.either([given.rest, defaults.get(name)])
            self.bind(frame, Attr(name), passed, given.places.get(key, given.site))
            if given.places and (value is None or key in given.places) and given.rest is None:
                frame.slots[Attr(name)].via.keyword = "" if value else name
        return frame

    def _enter(self, thing: Thing, given: Arguments) -> Ref:
        function: Function = thing.code
        node, outer = function.node, function.scope
        given = given if function.instance is None else given.after(function.instance)
        if self.fuel <= 0 or node in self._active:
            return self.made(self.contents(*given.all, *self.mentioned(node, outer)))
        self.fuel -= 1
        ordered = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
        names = ordered + [each.arg for each in node.args.kwonlyargs]
        frame = self._arguments(names, {name: self.get(thing, name) for name in names}, given, len(ordered))
        extra = [(UNKNOWN, given.rest)] if given.rest else []
        if node.args.vararg:
            pairs = [*enumerate(given.positional[len(ordered) :]), *extra]
            self.bind(frame, Attr(node.args.vararg.arg), self.mapping(pairs, given.site, "list"), None)
        if node.args.kwarg:
            named = [(name, value) for name, value in given.named.items() if name not in names]
            self.bind(frame, Attr(node.args.kwarg.arg), self.mapping([*named, *extra], given.site), None)
        scope = Scope(outer.source, outer.module, (frame, *outer.frames), getattr(node, "name", "<lambda>"))
        scope.owner = (function.owner, given.positional[0]) if function.owner and given.positional else None
        self._active.append(node)
        try:
            self.run_body(node, scope)
        finally:
            self._active.pop()
        return self.collection(self.either(scope.yielded)) if scope.yielded else self.either(scope.results)

    def mentioned(self, start: ast.AST, outer: Scope) -> list[Ref]:
        """The outer variables that some code may read, and those of the functions and classes among them."""
        found: list[Ref] = []
        pending, seen = [(start, outer)], set[Thing]()
        for node, scope in pending:
            for name in free_names(node):
                holder = next((each for each in (*scope.frames, scope.module) if Attr(name) in each.slots), None)
                found += [self.get(holder, Attr(name))] if holder else []
                things = list(found[-1].things) if holder else []
                for thing in things:
                    if thing not in seen:
                        seen.add(thing)
                        if type(thing.code) is Function:
                            pending.append((thing.code.node, thing.code.scope))
                        elif thing.kind == "instance":
                            things.append(thing.code)
                        elif thing.kind == "class":
                            things += [*thing.code.bases, *(x for _, part in thing.parts() for x in part.things)]
        return found


@functools.lru_cache(8)
def _definitions(text: str) -> list[ast.FunctionDef | ast.ClassDef]:
    return [each for each in Source(text, str).statements() if isinstance(each, ast.FunctionDef | ast.ClassDef)]


@functools.lru_cache(256)
def free_names(node: ast.AST) -> set[str]:
    names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
    if not isinstance(node, Definition):
        return {each.id for each in names}
    own = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
    return {each.id for each in names} - own - {each.id for each in names if isinstance(each.ctx, ast.Store)}
