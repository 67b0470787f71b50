"""What the notebook's statements have made, as far as their source tells: objects, and where their values came from."""

import ast
import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from diffmagic.capture.code.rewrite import deep

VERSION, ITEMS = object(), object()  # the keys of an object's own entries, and of the items that have no known key
UNKNOWN = object()
CACHED = object()
_MOST_ALTERNATIVES = 12
_MOST_WORK = 60_000  # reads and origins, for one statement


class TooLong(Exception):
    """Following a statement any further would keep the user waiting."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Source:
    """Python code. `register` enters a text in `linecache`, and gives its file name."""

    text: str
    register: Callable[[str], str]
    is_apart: bool = False  # a script with variables of its own, which the notebook is given at its end

    def filename(self) -> str:
        return self.register(self.text)

    def statements(self) -> list[ast.stmt]:
        try:
            with deep():
                return ast.parse(self.text).body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return []


class Site(NamedTuple):
    source: Source
    line: int
    start: int
    end_line: int
    end: int
    function: str | None = None
    fills: "Slot | None" = None  # for the target of an assignment to some entries: their holder, and the index's text

    @classmethod
    def of(cls, source: Source, node: Any, function: str | None = None) -> "Site":
        return cls(source, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset, function)


Slot = tuple["Thing", Any]


@dataclass(eq=False, slots=True)
class Statement:
    """A top-level statement that has run. It has no `site` if it can't be run again."""

    time: int
    site: Site | None
    reads: dict[Slot, Any] = field(default_factory=dict)  # what earlier statements had left, or None
    writes: set[Slot] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class Origin:
    """One step in the making of a value.

    | Kind | It is |
    |---|---|
    | computed | a function of its sources |
    | discrete | the same, but flat between its steps |
    | doubtful | an object that was given its sources, and may have kept something of them |
    | unread | what a statement that couldn't be followed may have made of its sources |
    | bound | the value itself, stored under another name. A number is then a copy, and an array is not |
    | either | one of its sources, depending on a branch |
    | part | the item or attribute `key` of its source |
    """

    kind: Literal["computed", "discrete", "doubtful", "unread", "bound", "either", "part"]
    sources: tuple["Origin", ...]
    time: int
    statement: Statement | None
    site: Site | None = None
    key: Any = None  # of a part. For a cached property it is `CACHED`
    keyword: str | None = None  # for an argument of a top-level call: "", or its name if it was left out
    previous: "Origin | None" = None  # for a write in place: the entries that it leaves
    is_local: bool = False  # its site is a function's variable


@dataclass(frozen=True, slots=True)
class Pattern:
    """A text of which only the ends are known, as with `f"W{i}"`."""

    start: str
    end: str

    def admits(self, key: Any) -> bool:
        if isinstance(key, Pattern):
            starts, ends = sorted([self.start, key.start], key=len), sorted([self.end, key.end], key=len)
            return starts[1].startswith(starts[0]) and ends[1].endswith(ends[0])
        text = getattr(key, "name", key)
        return isinstance(text, str) and text.startswith(self.start) and text.endswith(self.end)


class Thing:
    """An object. Its `slots` hold a `Ref` for each known key, and under `VERSION` the `Origin` of all else in it.

    A "list" or a "dict" is known to hold nothing but its slots. A "scope" has a function's variables.
    """

    __slots__ = ("_real", "code", "constant", "is_number", "kind", "slots", "statement", "whole")

    def __init__(self, kind: str, statement: Statement | None = None) -> None:
        self.kind, self.statement, self.is_number = kind, statement, False
        self.slots: dict[Any, Any] = {}
        self.constant: Any = UNKNOWN
        self.code: Any = None  # for a function: its definition. For a class: its bases. For an instance: its class
        self._real: Any = None
        self.whole: Ref | None = None  # what it may be a view of

    @property
    def real(self) -> Any:
        """For a module, or an imported function or class: the object itself, or `UNKNOWN` once it is gone."""
        if type(self._real) is not weakref.ref:
            return self._real
        return UNKNOWN if (found := self._real()) is None else found

    @real.setter
    def real(self, real: Any) -> None:
        is_bound = hasattr(type(real), "__self__")  # such as `np.add.at`, which is made anew each time
        self._real = real if is_bound or not type(real).__weakrefoffset__ else weakref.ref(real)

    def like(self, key: Any) -> list[Any]:
        """The other keys in use that may turn out to be the same as one."""
        if isinstance(key, Pattern):
            return [each for each in self.slots if each != key and key.admits(each)]
        return [each for each in self.slots if type(each) is Pattern and each.admits(key)]

    def parts(self) -> list[tuple[Any, "Ref"]]:
        return [(key, value) for key, value in self.slots.items() if key is not VERSION]


class Ref(NamedTuple):
    """One of some things, and the binding through which it was found."""

    things: tuple[Thing, ...]
    via: Origin | None = None

    @property
    def constant(self) -> Any:
        return self.things[0].constant if len(self.things) == 1 else UNKNOWN

    @property
    def real(self) -> Any:
        return self.things[0].real if len(self.things) == 1 else None


class Heap:
    """All reads and writes of slots pass here, so that they are noted, and can be taken back."""

    def __init__(self) -> None:
        self.time = self._work = 0
        self.statement = Statement(0, None)
        self.notebook = Thing("module")
        self._log: list[tuple[Thing, Any, Any]] | None = None

    @contextlib.contextmanager
    def limited(self) -> Iterator[None]:
        """The block raises `TooLong` past a certain amount of work."""
        self._work = _MOST_WORK
        try:
            yield
        finally:
            self._work = 0

    def _spend(self) -> None:
        self._work -= 1
        if self._work == 0:
            raise TooLong

    def origin(self, kind: Any, sources: Iterable[Origin | None] = (), site: Site | None = None) -> Origin:
        self._spend()
        self.time += 1
        return Origin(kind, tuple(filter(None, dict.fromkeys(sources))), self.time, self.statement, site)

    def made(self, sources: Iterable[Origin | None] = (), kind: str = "opaque", how: str = "computed") -> Ref:
        thing = Thing(kind, self.statement)
        thing.slots[VERSION] = self.origin(how, sources)
        return Ref((thing,))

    def literal(self, value: Any) -> Ref:
        (thing,) = (made := self.made()).things
        thing.constant, thing.is_number = value, True
        return made

    def get(self, thing: Thing, key: Any) -> Any:
        self._spend()
        found = thing.slots.get(key)
        if found is not None and thing.statement is not self.statement and (thing, key) not in self.statement.writes:
            self.statement.reads.setdefault((thing, key), found)
        return found

    def miss(self, thing: Thing, key: Any) -> None:
        """Note that a slot was looked for in vain. Once it is filled, only making the thing anew brings that back."""
        is_old = thing.statement not in (None, self.statement) and (thing, key) not in self.statement.writes
        if is_old and key not in thing.slots:
            self.statement.reads.setdefault((thing, key), None)

    def put(self, thing: Thing, key: Any, value: Any) -> None:
        if thing.statement is not self.statement:
            self.statement.writes.add((thing, key))
        if self._log is not None:
            self._log.append((thing, key, thing.slots.get(key)))
        _store(thing, key, value)

    def bind(self, thing: Thing, key: Any, value: Ref, site: Site | None, weakly: bool = False) -> None:
        """A value is known by the first place outside a function's variables at which it is stored."""
        for each in value.things:
            version = each.slots.get(VERSION)
            if version and site and version.statement is self.statement and (version.site is None or version.is_local):
                version.site, version.is_local = site, thing.kind == "scope"
        binding = self.origin("bound", [value.via], site)
        binding.is_local, new = thing.kind == "scope", Ref(value.things, binding)
        self.put(thing, key, self.either([self.get(thing, key), new]) if weakly else new)

    def change(
        self, target: Ref, sources: Iterable[Origin], site: Site, how: str = "computed", anew: bool = False
    ) -> None:
        """A write in place, to some entries or `anew` to all. It also reaches what the target may be a view of."""
        sources, pending, seen = list(sources), list(target.things), set[Thing]()
        for thing in pending:
            if thing not in seen and not thing.is_number:
                seen.add(thing)
                before = self.get(thing, VERSION)
                previous = None if anew and len(pending) == 1 else before
                version = self.origin(how, [*sources, previous], site)
                version.previous = previous
                self.put(thing, VERSION, version)
                pending += thing.whole.things if thing.whole else ()

    def contents(self, *values: Ref) -> list[Origin]:
        """The origins of all the numbers in some values."""
        found, pending, seen = [], list(values), set[Thing]()
        for value in pending:
            found += [value.via] if value.via else []
            for thing in value.things:
                if thing not in seen and thing.kind not in ("module", "class", "function"):
                    seen.add(thing)
                    found += filter(None, [self.get(thing, VERSION)])
                    pending += [self.get(thing, key) for key, _ in thing.parts()]
        return found

    def either(self, values: Iterable[Ref | None]) -> Ref:
        known = list(dict.fromkeys(filter(None, values)))
        if len(known) < 2:
            return known[0] if known else self.made()
        things = tuple(dict.fromkeys(thing for value in known for thing in value.things))
        if len(things) > _MOST_ALTERNATIVES:  # arrays and numbers are merged, and objects keep their structure
            plain = {thing for thing in things if thing.kind == "opaque" and len(thing.slots) == 1}
            merged = self.made([self.get(thing, VERSION) for thing in plain], how="either").things
            things = (*merged, *(thing for thing in things if thing not in plain))
        return Ref(things, self.origin("either", [value.via for value in known]))

    @contextlib.contextmanager
    def trial(self) -> Iterator[dict[Slot, Any]]:
        """The block's writes are taken back. It gives a dict, which then has what they had left."""
        outer, self._log, left = self._log, [], dict[Slot, Any]()
        try:
            yield left
        finally:
            for thing, key, before in reversed(self._log):
                left.setdefault((thing, key), thing.slots.get(key))
                _store(thing, key, before)
            self._log = outer

    def branches(self, *ways: Callable[[], Any]) -> list[Any]:
        """Go each way from here. Afterwards, a slot holds what any of them left."""
        results, ends = [], []
        for way in ways:
            with self.trial() as left:
                results.append(way())
            ends.append(left)
        for thing, key in dict.fromkeys(slot for left in ends for slot in left):
            values = [left.get((thing, key), thing.slots.get(key)) for left in ends]
            if key is VERSION:
                self.put(thing, key, self.origin("either", values))
            else:
                self.put(thing, key, self.either(values) if any(values) else None)
        return results


def _store(thing: Thing, key: Any, value: Any) -> None:
    if value is None:
        thing.slots.pop(key, None)
    else:
        thing.slots[key] = value


@dataclass(eq=False)
class Scope:
    """Where names are looked up: the variables of some calls, from the innermost, and then those of a module."""

    source: Source
    module: Thing
    frames: tuple[Thing, ...] = ()
    function: str | None = None
    outside: dict[str, Thing] = field(default_factory=dict)  # the names declared global or nonlocal
    results: list[Ref] = field(default_factory=list)
    exits: int = 0  # the `return`, `break` and `continue` statements that have been met
    yielded: list[Ref] = field(default_factory=list)
    owner: tuple[Thing, Ref] | None = None  # in a method: its class and its instance

    def site(self, node: ast.AST) -> Site:
        return Site.of(self.source, node, self.function)
