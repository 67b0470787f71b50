"""Which of the values that a cell reads were computed from its parameters before it."""

import contextlib
import functools
import numbers
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from diffmagic.capture.state.parameters import Leaf, is_container
from diffmagic.core import device
from diffmagic.core.values import is_array
from diffmagic.model import tree
from diffmagic.model.labels import entries_of, is_wrapper
from diffmagic.model.paths import Attr, Path
from diffmagic.upstream.calls import Function, free_names
from diffmagic.upstream.libraries import WRAPPED
from diffmagic.upstream.objects import is_vague, spellings
from diffmagic.upstream.statements import Reader
from diffmagic.upstream.values import ITEMS, UNKNOWN, VERSION, Origin, Ref, Slot, Statement, Thing

SURE, REPLACED, UNREAD, DOUBTFUL, DISCRETE = range(5)
_STRENGTHS = {"unread": UNREAD, "doubtful": DOUBTFUL, "discrete": DISCRETE}


class Link(NamedTuple):
    """A `held` value was computed or copied from the leaf. Any other is the leaf, or has it under `keys`."""

    leaf: str
    held: bool
    keys: Path = ()
    strength: int = SURE
    is_array: bool = False
    after: int = 0  # only what is computed from it after this time counts


class Place(NamedTuple):
    """Where a value is in the notebook. Unless the path is `exact`, it is somewhere in what is there."""

    path: Path
    exact: bool
    real: Any


class Links:
    """The values in `constant` are data, wherever they came from."""

    def __init__(self, reader: Reader, leaves: Sequence[Leaf], constant: Sequence[Path]) -> None:
        self._reader, self._leaves = reader, leaves
        self.own: dict[Origin, set[Link]] = defaultdict(set)  # the origins that are parameters themselves
        self.arguments: dict[Origin, Leaf] = {}  # those that a constructor was given, and stored as a parameter
        self.setters: dict[Any, list[Path]] = defaultdict(list)  # the parameters that each statement has set
        self._changed: dict[str, int] = {}
        for leaf in leaves:
            for path in (leaf.path, *leaf.aliases):
                self._identify(leaf, path)
        self._data: set[Origin] = set()
        self._data_parts: set[tuple[Origin | None, Any]] = set()  # those that have no origin of their own
        for ref, keys in (each for path in constant for each in self._found(path)):
            if keys:
                self._data_parts |= {(thing.slots.get(VERSION), keys[0]) for thing in ref.things}
            else:
                self._data.update(_inside(ref))
        self._links: dict[Origin, frozenset[Link]] = {}
        self._earliest = min([origin.time for origin, own in self.own.items() if own], default=0)

    def _found(self, path: Path) -> list[tuple[Ref, Path]]:
        """What is known to be at a path; or the last that is known on the way, with the keys that are left."""
        pending = [(self._reader.variable(self._reader.notebook, path[0]), tuple(map(tree.hashable, path[1:])))]
        found = []
        for ref, keys in pending:
            found += [] if keys else [(ref, keys)]
            for thing in ref.things if keys else ():
                key = keys[0]
                parts = [thing.slots.get(each) for each in (key, getattr(key, "name", key), ITEMS, *thing.like(key))]
                pending += [(part, keys[1:]) for part in dict.fromkeys(parts) if part]
                found += [] if any(parts) else [(Ref((thing,)), keys)]
        return found

    def _identify(self, leaf: Leaf, path: Path) -> None:
        array = is_array(leaf.value) or leaf.labelled is not None  # it is itself wherever it is found
        for ref, keys in self._found(path):
            versions = _alternatives(thing.slots.get(VERSION) for thing in ref.things)
            bindings = [] if keys else _alternatives([ref.via])
            since = min([origin.time for origin in bindings], default=0)
            # Entries of an array are copied when they are taken out. A slice is found to be a view by its memory.
            is_shared = array and not (keys and is_array(at(self._reader.namespace, path[:-1])))
            link = Link(leaf.name, False, keys, SURE, is_shared, since if array and len(path) == 1 else 0)
            for origin in versions if array or keys else bindings:
                self.own[origin].add(link)
            for statement in {origin.statement for origin in (*bindings, *(versions if array or keys else ()))}:
                self.setters[statement].append(leaf.path)
            self._changed[leaf.name] = max(since, min([origin.time for origin in versions], default=0))
            for binding in bindings if len(path) > 1 else ():
                given = binding.sources[0] if binding.sources else None
                if given is not None and given.is_local and given.statement is binding.statement:
                    self.own[given].add(Link(leaf.name, False, (), SURE, array))
                    while given is not None and given.keyword is None:
                        given = given.sources[0] if given.sources and given.sources[0].is_local else None
                    self.arguments |= {given: leaf} if given else {}
            if not array and not keys:  # a number's own making is no concern
                for origin in versions:
                    self.own[origin] |= set()

    def note_views(self) -> dict[Origin, Place]:
        """Count what shares a parameter's memory as that parameter. Returns where each value is."""
        places: dict[Origin, Place] = {}
        arrays, self._links = [leaf for leaf in self._leaves if is_array(leaf.value)], {}
        for ref, place in _walk(self._reader):
            versions = _alternatives(thing.slots.get(VERSION) for thing in ref.things)
            for origin in (*versions, *_alternatives([ref.via])):
                places.setdefault(origin, place)
            known = all(thing.kind == "opaque" and not thing.parts() for thing in ref.things)
            shared = _shared(place.real, arrays, set()) if known else None
            shared = shared if shared or place.exact else None  # it may be elsewhere
            if callable(place.real) and all(WRAPPED in thing.slots for thing in ref.things):
                shared = set()  # it is a decorated function, and holds none of that function's results
            for origin in versions if shared is not None else ():
                if not self.own.get(origin):
                    self.own[origin] = {Link(name, False, (), SURE, True, self._changed[name]) for name in shared or ()}
                    self._earliest = min(self._earliest, origin.time) if shared else self._earliest
        return places

    def of(self, start: Origin) -> frozenset[Link]:
        links = self._links
        pending = [] if start in links else [start]
        while pending:
            origin = pending[-1]
            own = self.own.get(origin)
            closed = (
                self._is_data(origin)
                or origin.time < self._earliest
                or (own is not None and not any(link.keys for link in own))
            )
            waiting = [] if closed else [each for each in origin.sources if each not in links]
            pending += waiting
            if not waiting:
                inherited = () if closed else self._inherited(origin)
                links[pending.pop()] = frozenset([*inherited, *(own or ())])
        return links[start]

    def _inherited(self, origin: Origin) -> Iterator[Link]:
        found = [link for source in origin.sources for link in self._links[source] if link.after <= origin.time]
        if origin.kind == "part" and origin.key is not UNKNOWN:
            taken = [_opened(link) for link in found if link.keys and link.keys[0] in spellings(origin.key)]
            yield from taken
            found = [] if taken else [link for link in found if not (link.keys and _differ(link.keys[0], origin.key))]
        for link in found:
            if origin.kind == "either" or (origin.kind == "bound" and (link.is_array or link.keys)):
                yield link
            elif origin.kind == "part" and link.keys and origin.key is UNKNOWN:
                yield _opened(link)
            else:
                yield Link(link.leaf, True, (), max(link.strength, _STRENGTHS.get(origin.kind, SURE)))

    def _is_data(self, origin: Origin) -> bool:
        if origin in self._data or not self._data_parts or origin.kind != "part":
            return origin in self._data
        return any((each, key) in self._data_parts for each in origin.sources for key in spellings(origin.key))

    def is_refilled(self, start: Origin, fills: Collection[Slot]) -> bool:
        """Whether all that an array or an item has from the parameters was assigned by one of these indices."""
        pending, seen = [start], {start}
        for origin in pending:
            if origin.kind == "either":
                earlier = set(origin.sources)
            elif origin.site and origin.site.fills in fills:
                earlier = {origin.previous} if origin.previous else set()
            elif any(link.held for link in self.of(origin)):
                return False
            else:
                continue
            pending += earlier - seen
            seen |= earlier
        return True

    def frontier(self, result: Iterable[Origin], start: int) -> dict[Origin, int]:
        """The origins from before `start` that lead to some later ones, each with the strength of its best way."""
        best: dict[Origin, int] = {}
        pending = [(origin, SURE) for origin in result]
        while pending:
            origin, strength = pending.pop()
            if strength < best.get(origin, DISCRETE + 1) and not self._is_data(origin):
                best[origin] = strength
                if not _is_blamed(origin, start):
                    pending += [(each, max(strength, _STRENGTHS.get(origin.kind, SURE))) for each in origin.sources]
        return {origin: strength for origin, strength in best.items() if _is_blamed(origin, start)}


def at(namespace: dict[str, Any], path: Path) -> Any:
    value: Any = namespace
    with contextlib.suppress(LookupError, AttributeError, TypeError):
        for key in path:
            value = tree.get(value, key)
        return value
    return UNKNOWN


def assigned_first(statement: Statement) -> set[Origin]:
    """The origins of what a statement assigns anew, if only on some branch, before it has looked at it."""
    refs = [thing.slots.get(key) for thing, key in statement.writes - statement.reads.keys() if key is not VERSION]
    return {origin for ref in refs if ref for origin in _inside(ref)}


def _opened(link: Link) -> Link:
    """A number that is taken out of its container is a copy."""
    return link._replace(keys=link.keys[1:], held=len(link.keys) == 1 and not link.is_array)


def _is_blamed(origin: Origin, start: int) -> bool:
    return origin.time < start and origin.kind != "either"


def _alternatives(origins: Iterable[Origin | None]) -> list[Origin]:
    found = dict.fromkeys(filter(None, origins))
    pending = list(found)
    for origin in pending:
        others = origin.sources if origin.kind == "either" else [origin.previous] * (origin.kind == "unread")
        new = [each for each in others if each and each not in found]
        found |= dict.fromkeys(new)
        pending += new
    return list(found)


def _differ(a: Any, b: Any) -> bool:
    """Whether a parameter's key, in its hashable form, and another are known to pick different things."""
    match a:
        case ("slice", int() | None as start, int() | None as stop, None) if type(b) is int and b >= 0:
            return b < (start or 0) or (stop is not None and 0 <= stop <= b)
    names = [getattr(key, "name", key) for key in (a, b)]
    return all(type(name) is str for name in names) or all(type(name) is int and name >= 0 for name in names)


def _parts(thing: Thing) -> list[tuple[Any, Ref]]:
    """With a function's closure, and what it reads of a script's variables, whose keys are unknown."""
    if type(thing.code) is not Function:
        return [] if thing.kind == "module" and thing.real is None else thing.parts()
    scope = thing.code.scope
    holders = [thing, *scope.frames]
    own = [scope.module.slots.get(Attr(name)) for name in free_names(thing.code.node)] if scope.source.is_apart else []
    refs = [thing.code.instance, *(ref for each in holders for _, ref in each.parts()), *own]
    return [(UNKNOWN, ref) for ref in refs if ref]


def _inside(ref: Ref) -> Iterator[Origin]:
    pending, seen = [ref], set[Thing]()
    for each in pending:
        yield from _alternatives([each.via, *(thing.slots.get(VERSION) for thing in each.things)])
        pending += [part for thing in each.things if thing not in seen for _, part in _parts(thing)]
        seen.update(each.things)


def _walk(reader: Reader) -> Iterator[tuple[Ref, Place]]:
    """What the statements have left, beside what is really there, by the shortest paths first."""
    names = [(key.name, ref) for key, ref in reader.notebook.parts() if key.name in reader.namespace]
    names.sort(key=lambda pair: pair[0] == "_")  # the last output is the least lasting name for a value
    pending, seen = deque((ref, Place((name,), True, reader.namespace[name])) for name, ref in names), set[Thing]()
    while pending:
        ref, place = pending.popleft()
        yield ref, place
        for thing in (thing for thing in ref.things if thing not in seen):
            seen.add(thing)
            real = place.real
            stored = {tree.hashable(key): x for key, x in tree.slots(real)} if is_container(real) else {}
            for key, part in _parts(thing):
                if is_vague(key) or key is UNKNOWN or not place.exact or thing.kind == "function":
                    others = [x for k, x in stored.items() if k not in thing.slots] or list(stored.values())
                    pending.append((part, Place(place.path, False, others or _captured(real))))
                else:
                    pending.append((part, Place((*place.path, key), True, stored.get(key, UNKNOWN))))


def _captured(real: Any) -> Any:
    if isinstance(real, functools.partial):
        return [real.args, real.keywords]
    if isinstance(real, FunctionType):
        with contextlib.suppress(ValueError):
            closure = [cell.cell_contents for cell in real.__closure__ or ()]
            return [real.__defaults__, real.__kwdefaults__, *vars(real).values(), *closure]
    return UNKNOWN


def _shared(real: Any, arrays: Sequence[Leaf], seen: set[int]) -> set[str] | None:
    """The parameters that a value looks into, if it holds no other numbers."""
    real = real.__self__ if type(real) is BuiltinFunctionType else real
    if is_wrapper(real) and all(each.dtype.kind not in "fc" for each in getattr(real, "coords", {}).values()):
        real = entries_of(real)
    if is_array(real) or isinstance(real, np.ndarray):
        kin = [leaf for leaf in arrays if device.owner(leaf.value) is device.owner(real)]
        return {leaf.name for leaf in kin if device.overlap(leaf.value, real)} if kin else None
    if real is None or isinstance(real, str | ModuleType | type) or id(real) in seen:
        return set()
    if isinstance(real, numbers.Number) or not is_container(real):
        return None
    seen.add(id(real))
    found: set[str] = set()
    for _, part in tree.slots(real):
        if (inner := _shared(part, arrays, seen)) is None:
            return None
        found |= inner
    return found
