"""Looking into the things of a `Heap`, and storing in them: items, attributes and iteration."""

import builtins
import sys
from collections.abc import Iterable, Sequence
from types import BuiltinFunctionType, ModuleType
from typing import Any

import numpy as np

from diffmagic.core.values import is_array
from diffmagic.model.paths import Attr
from diffmagic.upstream.values import ITEMS, UNKNOWN, VERSION, Heap, Origin, Pattern, Ref, Site, Thing

_FORM = ("shape", "size", "ndim", "dtype", "nbytes", "itemsize", "strides", "flags", "columns", "index")
_INDEXERS = ("loc", "iloc", "at", "iat")
_MOST_UNROLLED = 8


def is_vague(key: Any) -> bool:
    """Whether a slot stands for any number of items."""
    return key is ITEMS or type(key) is Pattern


def spellings(key: Any) -> tuple[Any, ...]:
    """A table's column, and an entry of some dicts, is an item and an attribute."""
    return (key, key.name) if type(key) is Attr else (key, Attr(key)) if type(key) is str else (key,)


class Objects(Heap):
    """`namespace` is the notebook's own. It tells what a name is now, where no statement shows that."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__()
        self.namespace = namespace
        self._reals: dict[int, Thing] = {}

    def imported(self, real: Any) -> Ref:
        """Only modules, functions and classes are known by what they are."""
        named = callable(real) and hasattr(real, "__name__") and not hasattr(real, "__func__")
        if type(real) is BuiltinFunctionType:
            named = real.__self__ is None or isinstance(real.__self__, ModuleType | np.ufunc)
        if not (named or isinstance(real, ModuleType)):
            return self._ancient()
        if id(real) not in self._reals or self._reals[id(real)].real is not real:
            self._reals[id(real)] = thing = Thing("module")
            thing.real = real
        return Ref((self._reals[id(real)],))

    def _ancient(self) -> Ref:
        """Something that was there before any statement that is known."""
        thing = Thing("opaque")
        thing.slots[VERSION] = Origin("computed", (), 0, None)
        return Ref((thing,))

    def variable(self, module: Thing, name: str) -> Ref:
        if Attr(name) not in module.slots:
            real = module.real
            if real is None or isinstance(real, ModuleType):
                names = self.namespace if module is self.notebook else vars(real or builtins)
                found = names.get(name, vars(builtins).get(name))
            else:
                found = getattr(real, name, None)
            module.slots[Attr(name)] = Ref(self.imported(found).things, Origin("bound", (), 0, None))
        value: Ref = self.get(module, Attr(name))
        return value

    def sequence(self, values: Sequence[Ref], site: Site | None = None) -> Ref:
        return self.mapping(enumerate(values), site, "list")

    def mapping(self, pairs: Iterable[tuple[Any, Ref]], site: Site | None, kind: str = "dict") -> Ref:
        made = self.made(kind=kind)
        for key, value in pairs:
            key = ITEMS if key is UNKNOWN else key
            self.bind(made.things[0], key, value, site, is_vague(key))
        return made

    def collection(self, item: Ref, site: Site | None = None, kind: str = "list") -> Ref:
        return self.mapping([(UNKNOWN, item)], site, kind)

    def _part(self, thing: Thing, key: Any, sources: Iterable[Origin | None]) -> Ref:
        made = self.made(sources, how="part")
        made.things[0].slots[VERSION].key, made.things[0].whole = key, Ref((thing,))
        return made

    def _all_parts(self, thing: Thing) -> list[Ref]:
        return [self.get(thing, key) for key, _ in thing.parts()]

    def values(self, value: Ref) -> Ref:
        """Any of the items."""
        found = []
        for thing in value.things:
            if thing.kind in ("list", "dict") and not self.get(thing, VERSION).sources:
                found += self._all_parts(thing)
            else:
                found.append(self._part(thing, UNKNOWN, self.contents(Ref((thing,), value.via))))
        return self.either(found)

    def items(self, value: Ref) -> Ref:
        """What a loop over it takes."""
        return self.values(Ref(tuple(thing for thing in value.things if thing.kind != "dict"), value.via))

    def listed(self, value: Ref) -> list[Ref] | None:
        """The same one by one, if they are few and known."""
        thing = value.things[0]
        if len(value.things) > 1 or thing.kind not in ("list", "dict") or self.get(thing, ITEMS):
            return None
        keys = [key for key, _ in thing.parts() if thing.kind == "dict" or type(key) is int]
        if len(keys) > _MOST_UNROLLED or any(map(is_vague, keys)) or self.get(thing, VERSION).sources:
            return None
        return list(map(self.literal, keys)) if thing.kind == "dict" else [self.get(thing, i) for i in sorted(keys)]

    def item(self, value: Ref, index: Ref) -> Ref:
        found, key = [], index.constant
        for thing in value.things:
            own = Ref((thing,), value.via)
            if thing.kind in ("list", "dict"):
                found.append(self._of_container(own, key))
            elif columns := self._columns(index):
                found += [self._column(own, column) for column in columns]
            else:
                choice = self.origin("discrete", self.contents(index))
                part = self.rows(own, [choice], "part")
                part.things[0].slots[VERSION].key, part.things[0].whole = key, own
                found.append(part)
        return self.either(found)

    def _of_container(self, value: Ref, key: Any) -> Ref:
        (thing,) = value.things
        if thing.kind == "list" and type(key) is int and key < 0 and not self.get(thing, ITEMS):
            key += len(thing.parts())
        if key is slice:
            return self.collection(self.values(value))
        if thing.kind == "list":
            return self.get(thing, key) or self.values(value)
        self.miss(thing, ITEMS if key is UNKNOWN else key)
        if key is UNKNOWN:
            return self.values(value)
        return self.either([self.get(thing, each) for each in (key, ITEMS, *thing.like(key))])

    def _columns(self, index: Ref) -> list[Any]:
        """The labels that an index picks: one, a list of them, or the last of a pair."""
        if type(index.constant) in (str, Pattern):
            return [index.constant]
        parts = self.listed(index) or []
        labels = [each.constant for each in parts]
        if labels and all(type(label) is str for label in labels):
            return labels
        return self._columns(parts[1]) if len(parts) == 2 else []

    def _column(self, value: Ref, key: Any) -> Ref:
        """A part that may be stored by itself. It keeps its identity, as a parameter's path needs."""
        (thing,), version = value.things, self.get(value.things[0], VERSION)
        stored = [each for each in (self.get(thing, each) for each in spellings(key)) if each]
        known: Ref | None = max(stored, key=lambda each: each.via.time, default=None)
        if others := [self.get(thing, each) for each in thing.like(key)]:
            return self._part(thing, key, [version, *self.contents(*stored, *others)])
        if known is None:
            for each in spellings(key):
                self.miss(thing, each)
            return self._part(thing, key, [version])
        if version is not None and known.via and version.time > known.via.time:  # the whole has been written to since
            return self._part(thing, key, [version, *self.contents(known)])
        return known

    def rows(
        self, table: Ref, sources: list[Origin], how: str = "computed", renamed: dict[Any, Any] | None = None
    ) -> Ref:
        """What is made from a table column by column, or from anything else as a whole."""
        own = [self.get(thing, VERSION) for thing in table.things]
        made = self.made([table.via, *own, *sources], how=how)
        for thing in table.things:
            for key, _ in thing.parts():
                column = self.made([*self.contents(self.get(thing, key)), *sources])
                self.bind(made.things[0], (renamed or {}).get(getattr(key, "name", key), key), column, None, True)
        return made

    def copied(self, value: Ref, site: Site, copies: dict[Thing, Thing] | None) -> Ref:
        """A shallow copy; or a deep one, if there is a dict for the `copies` that have been made."""
        found = []
        for thing in value.things:
            if thing.kind not in ("list", "dict", "instance"):
                found.append(self.rows(Ref((thing,), value.via), []) if thing.kind == "opaque" else Ref((thing,)))
            elif copies is not None and thing in copies:
                found.append(Ref((copies[thing],)))
            else:
                version = self.get(thing, VERSION)
                found.append(made := self.made([version] if version.sources else [], thing.kind))
                made.things[0].code = thing.code
                if copies is not None:
                    copies[thing] = made.things[0]
                for key, _ in thing.parts():
                    part = self.get(thing, key)
                    self.bind(made.things[0], key, part if copies is None else self.copied(part, site, copies), site)
        return self.either(found)

    def member(self, value: Ref, name: str) -> Ref:
        """An attribute of one thing that isn't an instance of a known class."""
        (thing,) = value.things
        if thing.kind == "module":
            return self.variable(thing, name)
        if Attr(name) in thing.slots:
            return self._column(value, Attr(name))
        if thing.kind == "opaque" and name in _FORM:
            return self.made()
        table = getattr(sys.modules.get("pandas"), "DataFrame", None)
        if name in _INDEXERS and table is not None:
            return value
        if hasattr(np.ndarray, name) or (table is not None and hasattr(table, name)):
            return self._part(thing, Attr(name), self.contents(value))
        return self._column(value, name if name in thing.slots else Attr(name))

    def store(self, target: Ref, index: Ref, value: Ref, site: Site) -> None:
        key, several = index.constant, len(target.things) > 1
        for thing in target.things:
            if key not in (UNKNOWN, slice) and (thing.kind == "dict" or (thing.kind == "list" and key in thing.slots)):
                self.bind(thing, key, value, site, several or is_vague(key))
            elif thing.kind in ("list", "dict"):
                self.add(Ref((thing,)), self.values(value) if key is slice else value, site, True)
            elif columns := self._columns(index):
                for column in columns:
                    old = [] if type(key) is str else self.contents(self._column(Ref((thing,)), column))
                    new = self.made([*self.contents(value), *old]) if old else value
                    self.bind(thing, column, new, site, several or is_vague(column))
            else:
                self.change(Ref((thing,)), self.contents(value), site, anew=key is Ellipsis and not several)

    def add(self, target: Ref, value: Ref, site: Site, anywhere: bool = False) -> None:
        """Put an item into a container, at its end or `anywhere`."""
        for thing in target.things:
            if thing.kind not in ("list", "dict"):
                self.change(Ref((thing,)), self.contents(value), site)
                continue
            self.put(thing, VERSION, self.origin("computed", self.get(thing, VERSION).sources))
            self.bind(thing, ITEMS, value, site, True)
            for key, _ in thing.parts() if anywhere and thing.kind == "list" else ():
                if key is not ITEMS:
                    self.bind(thing, key, value, site, True)

    def is_rebound(self, value: Ref, live: Any) -> bool:
        """Whether `+=` makes a new object. `live` is what the target is now, if that can be told."""
        changeable = is_array(live) or isinstance(live, list | dict | set) or hasattr(type(live), "__iadd__")
        return all(thing.is_number for thing in value.things) or (live is not UNKNOWN and not changeable)
