"""What calls of library code do. Unless it is known to do otherwise, a call computes its result from its arguments."""

import collections
import copy
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from diffmagic.core.randomness import is_generator
from diffmagic.core.values import is_array
from diffmagic.dispatch.registry import home, name_of
from diffmagic.model.paths import Attr
from diffmagic.upstream.objects import is_vague
from diffmagic.upstream.values import ITEMS, UNKNOWN, VERSION, Origin, Ref, Site

if TYPE_CHECKING:
    from diffmagic.upstream.calls import Calls

WRAPPED = Attr("__wrapped__")  # the user's function, in what a library has made of that alone

# Functions are given by their package and their name.
_FORM_ONLY = {
    "builtins": "len type isinstance hasattr callable id str repr format print range",
    "numpy": "shape size ndim result_type zeros_like ones_like empty_like",
    "diffmagic": "stop_gradient",
}
_DISCRETE = {
    "builtins": "int bool round any all",
    "math": "floor ceil trunc",
    "numpy": "argmax argmin argsort ceil digitize flatnonzero floor nonzero rint round searchsorted sign",
}
_WRITERS = {"numpy": "at copyto fill_diagonal place put put_along_axis putmask shuffle"}  # to their first argument
_VIEWS = {"numpy": "asarray reshape ravel transpose squeeze atleast_1d atleast_2d flip swapaxes"}
_IN_PLACE = "append extend fill insert partition put resize sort update"  # methods of arrays and containers
_BY_COLUMN = "astype copy drop dropna fillna groupby head query reset_index sample set_index sort_values tail"
_COLLECTING = (list, tuple, set, frozenset, sorted, reversed, iter, collections.deque)


class Arguments(NamedTuple):
    """`rest` stands for any further ones. `site` is the call's, and `live` is what its receiver is now, if known.

    If the call is at the top level, `places` has the site of each argument, by its number or name.
    """

    positional: list[Ref]
    named: dict[str, Ref]
    site: Site
    rest: Ref | None = None
    places: Mapping[Any, Site] = types.MappingProxyType({})
    use: str = "used"  # or its result is "shown" or "dropped"
    live: Any = UNKNOWN

    @property
    def all(self) -> list[Ref]:
        return [*self.positional, *self.named.values(), *filter(None, [self.rest])]

    def after(self, first: Ref) -> "Arguments":
        places = {key + 1 if type(key) is int else key: site for key, site in self.places.items()}
        return self._replace(positional=[first, *self.positional], places=places)


def _among(table: dict[str, str], real: Any) -> bool:
    package = "numpy" if isinstance(getattr(real, "__self__", None), np.ufunc) else home(real).partition(".")[0]
    return name_of(real).rpartition(".")[2] in table.get("numpy" if package == "cupy" else package, "").split()


def computed(calls: "Calls", given: Arguments, *more: Ref) -> list[Origin]:
    """The origins of the arguments, and of what the functions among them give."""
    found = calls.contents(*more, *given.all)
    for each in given.all:
        if calls.defines(each.things[0], "__iter__"):
            found += calls.contents(calls.method(each, "__iter__", Arguments([], {}, given.site)))
        if functions := tuple(thing for thing in each.things if calls.is_users_function(thing)):
            inner = Arguments([], {}, given.site, calls.made(found))
            found += calls.contents(calls.call(Ref(functions), inner))
    return found


def call_function(calls: "Calls", function: Ref, given: Arguments) -> Ref:
    real, first = function.real, next(iter(given.positional), None)
    if real is not None:
        if (known := _structural(calls, real, given)) is not None:
            return known
        if first and real is hasattr and type(name := given.all[:2][-1].constant) is str:
            calls.get(first.things[0], Attr(name))
            calls.miss(first.things[0], Attr(name))
        if _among(_FORM_ONLY, real):
            return calls.made()
        if first and _among({"numpy": "full_like"}, real):
            given = given._replace(positional=given.positional[1:])
        if first and _among(_WRITERS, real):
            calls.change(first, calls.contents(*given.all[1:]), given.site)
        if isinstance(real, np.ufunc) and len(given.positional) == real.nin + 1:
            given = given._replace(positional=given.positional[:-1], named=given.named | {"out": given.positional[-1]})
    out = given.named.get("out")
    sources = computed(calls, given._replace(named={k: v for k, v in given.named.items() if k != "out"}), function)
    if out is not None:
        calls.change(out, sources, given.site)
        return out
    made = calls.made(sources, how="discrete" if real is not None and _among(_DISCRETE, real) else "computed")
    made.things[0].is_number = real is not None and (home(real) == "math" or real in (float, int))
    made.things[0].whole = first if real is not None and _among(_VIEWS, real) else None
    alone = len(given.positional) == 1 and not any(each.via for each in given.named.values())
    if (
        first and alone and all(thing.kind == "function" or WRAPPED in thing.slots for thing in first.things)
    ):  # it may be a decorator
        calls.bind(made.things[0], WRAPPED, first, given.site)
    return made


def _structural(calls: "Calls", real: Any, given: Arguments) -> Ref | None:
    """For functions that only arrange their arguments."""
    args, named, site = given.positional, given.named, given.site
    if given.rest is not None and real is not zip:
        return None
    if any(real is each for each in _COLLECTING) and not (args and calls.defines(args[0].things[0], "__iter__")):
        return calls.collection(calls.items(args[0])) if args else calls.sequence([])
    if real is zip or real is enumerate:
        parts = [calls.made(), calls.items(args[0])] if real is enumerate and args else list(map(calls.items, args))
        return None if given.rest else calls.collection(calls.sequence(parts))
    if real is types.SimpleNamespace:
        return calls.mapping([(Attr(name), value) for name, value in named.items()], site, "opaque")
    if real is collections.defaultdict:
        return calls.collection(calls.made(), site, "dict")
    if (real is copy.copy or real is copy.deepcopy) and args:
        return calls.copied(args[0], site, None if real is copy.copy else {})
    if real is dict or real is collections.OrderedDict:
        entries = _entries(calls, args[0]) if args else []
        return None if entries is None else calls.mapping([*entries, *named.items()], site)
    if real is getattr(sys.modules.get("pandas"), "DataFrame", None) and len(args) == 1 and named.keys() <= {"index"}:
        return _table(calls, args[0], site)
    if real is functools.partial and args:
        made = calls.made(kind="function")
        made.things[0].code = functools.partial(_call_partial, made)
        for key, value in [*enumerate(args), *named.items()]:
            calls.bind(made.things[0], key, value, site)
        return made
    if real in (getattr, setattr) and len(args) > 1 and type(name := args[1].constant) is str:
        if real is getattr:
            return calls.attribute(args[0], name, site)
        calls.set_attribute(args[0], name, args[-1], site)
    elif real is setattr and args:
        calls.change(args[0], calls.contents(args[-1]), site)
    elif real is dataclasses.replace and args and args[0].things[0].kind == "instance":
        kind = args[0].things[0].code
        old = {name: calls.attribute(args[0], name, site) for name, _ in calls.fields(kind)}
        return calls.call(Ref((kind,)), given._replace(positional=[], named=old | named))
    return None


def _entries(calls: "Calls", value: Ref) -> list[tuple[Any, Ref]] | None:
    """The keys and values, if it is known to be a dict."""
    if any(thing.kind != "dict" for thing in value.things):
        return None
    return [(UNKNOWN if key is ITEMS else key, calls.get(x, key)) for x in value.things for key, _ in x.parts()]


def _table(calls: "Calls", data: Ref, site: Site) -> Ref | None:
    """From a dict of columns, or a list of rows that are dicts."""
    parts = _entries(calls, calls.values(data) if all(thing.kind == "list" for thing in data.things) else data)
    if parts is None or any(type(key) is not str for key, _ in parts):
        return None
    columns: dict[str, list[Origin]] = collections.defaultdict(list)
    for key, part in parts:
        columns[key] += calls.contents(part)
    return calls.mapping([(key, calls.made(sources)) for key, sources in columns.items()], site, "opaque")


def _call_partial(partial: Ref, calls: "Calls", given: Arguments) -> Ref:
    parts = {key: calls.get(partial.things[0], key) for key, _ in partial.things[0].parts()}
    function, *first = (value for key, value in parts.items() if type(key) is int)
    named = {key: value for key, value in parts.items() if type(key) is str} | given.named
    return calls.call(function, Arguments([*first, *given.positional], named, given.site, given.rest))


def call_method(calls: "Calls", receiver: Ref, name: str, given: Arguments) -> Ref:
    """On one thing, which has no such method of the user's."""
    (thing,) = receiver.things
    if thing.kind in ("list", "dict") and (method := _CONTAINERS.get(name)) is not None:
        return method(calls, receiver, given) or calls.made()
    if thing.kind == "opaque" and (made := _on_table(calls, receiver, name, given)) is not None:
        return made
    arguments = computed(calls, given)
    if name in _IN_PLACE.split() or "inplace" in given.named:
        if given.use != "used":
            calls.change(receiver, arguments, given.site, anew=name == "fill")
    elif given.use != "used" and given.all and not is_data(given.live):
        calls.change(receiver, arguments, given.site, "doubtful" if given.use == "shown" else "computed")
    if name in _BY_COLUMN.split() and thing.kind == "opaque":
        return calls.rows(receiver, arguments)
    made = calls.made(
        [*calls.contents(receiver), *arguments], how="discrete" if name in _DISCRETE["numpy"].split() else "computed"
    )
    made.things[0].whole = receiver if name in _VIEWS["numpy"].split() else None
    return made


def _on_table(calls: "Calls", table: Ref, name: str, given: Arguments) -> Ref | None:
    """For the methods of a DataFrame that name columns."""
    if name == "insert" and len(given.positional) == 3 and type(given.positional[1].constant) is str:
        calls.miss(table.things[0], given.positional[1].constant)
        calls.store(table, given.positional[1], calls.made(calls.contents(given.positional[2])), given.site)
        return calls.made()
    if name == "rename" and list(given.named) == ["columns"]:
        names = {old: new.constant for old, new in _entries(calls, given.named["columns"]) or ()}
        if names and all(type(each) is str for pair in names.items() for each in pair):
            return calls.rows(table, [], renamed=names)
    if name == "assign" and given.named and not given.positional and not given.rest:
        made = calls.rows(table, [])
        for column, value in given.named.items():
            seen = [made] if value.things[0].kind == "function" else []
            sources = computed(calls, Arguments([value], {}, given.site), *seen)
            calls.bind(made.things[0], column, calls.made(sources), given.site)
        return made
    return None


def is_data(live: Any) -> bool:
    """Whether its methods are known to leave it alone."""
    return (
        is_array(live) or is_generator(live) or isinstance(live, float | str) or home(type(live)).startswith("pandas")
    )


def _add(calls: "Calls", receiver: Ref, given: Arguments) -> None:
    calls.add(receiver, calls.either(given.all[-1:]), given.site, len(given.all) > 1)


def _extend(calls: "Calls", receiver: Ref, given: Arguments) -> None:
    for each in given.positional:
        thing = each.things[0]
        if receiver.things[0].kind == thing.kind == "dict" and len(each.things) == 1:
            for key, _ in thing.parts():
                calls.bind(receiver.things[0], key, calls.get(thing, key), given.site, is_vague(key))
        else:
            calls.add(receiver, calls.values(each), given.site)
    for key, value in given.named.items():
        calls.bind(receiver.things[0], key, value, given.site)


def _clear(calls: "Calls", receiver: Ref, given: Arguments) -> None:
    (thing,) = receiver.things
    for key, _ in thing.parts():
        calls.put(thing, key, None)
    calls.put(thing, VERSION, calls.origin("computed"))


def _get(calls: "Calls", receiver: Ref, given: Arguments) -> Ref:
    return calls.either([calls.item(receiver, calls.either(given.positional[:1])), *given.positional[1:]])


def _pop(calls: "Calls", receiver: Ref, given: Arguments) -> Ref:
    found = _get(calls, receiver, given)
    if receiver.things[0].kind == "list":
        _shuffled(calls, receiver, given)
    return found


def _setdefault(calls: "Calls", receiver: Ref, given: Arguments) -> Ref:
    calls.store(receiver, calls.either(given.positional[:1]), found := _get(calls, receiver, given), given.site)
    return found


def _pairs(calls: "Calls", receiver: Ref, given: Arguments) -> Ref:
    if keys := calls.listed(receiver):
        return calls.sequence([calls.sequence([key, calls.item(receiver, key)]) for key in keys])
    return calls.collection(calls.sequence([calls.made(), calls.values(receiver)]))


def _shuffled(calls: "Calls", receiver: Ref, given: Arguments) -> None:
    calls.add(receiver, calls.values(receiver), given.site, True)


_CONTAINERS: dict[str, Callable[..., Ref | None]] = {
    **dict.fromkeys(["append", "appendleft", "add", "insert"], _add),
    **dict.fromkeys(["extend", "update"], _extend),
    **dict.fromkeys(["pop", "popleft"], _pop),
    "get": _get,
    **dict.fromkeys(["sort", "reverse", "remove"], _shuffled),
    "clear": _clear,
    "setdefault": _setdefault,
    "items": _pairs,
    "keys": lambda calls, receiver, given: receiver,
    "values": lambda calls, receiver, given: calls.collection(calls.values(receiver)),
    "copy": lambda calls, receiver, given: calls.copied(receiver, given.site, None),
}
