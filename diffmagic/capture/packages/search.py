"""Looking inside packages' objects, without running any of their code."""

import gc
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from diffmagic.capture.code.rewrite import is_rewritten
from diffmagic.capture.packages.journal import Holders
from diffmagic.core.adoption import adopt, bare
from diffmagic.core.device import MODULES
from diffmagic.core.nests import ATOMS, Counterpart, nested_items
from diffmagic.core.op import is_live
from diffmagic.core.packages import DISPLAYS, is_followed
from diffmagic.core.positions import USER_FILES, is_user_class
from diffmagic.core.relocation import memory_of
from diffmagic.core.tape import Tape
from diffmagic.core.values import Array, Scalar

_MOST_OBJECTS = 1000  # an argument that holds more is taken to hold a traced value
_CLOSED = ATOMS | {ModuleType, CodeType, FrameType, np.ufunc, type(np.sum)}
_CONTAINERS = frozenset([tuple, list, dict, set, frozenset])


def inside(root: object, seen: dict[int, Any]) -> Iterator[Any]:
    """The objects that `root` leads to, nearest first, besides the plain containers and those that are `seen`.

    Modules, classes, a function's globals and figures are not entered.
    """
    level: list[Any] = [root]
    while level:
        opened: list[Any] = []
        for item in () if _CLOSED.issuperset(map(type, level)) else level:
            kind = type(item)
            if kind in _CLOSED or id(item) in seen:
                continue
            seen[id(item)] = item
            if kind in _CONTAINERS:
                opened.append(item)
                if len(seen) % 64:  # the caller may be counting
                    continue
            elif kind is FunctionType:
                opened.append(item.__closure__)
            elif issubclass(kind, np.ndarray):
                entries = np.ndarray.view(item, np.ndarray)
                opened += [item, list(entries.flat)] if entries.dtype == object else [item]
            elif not (kind is Array or issubclass(kind, type) or str(kind.__module__).partition(".")[0] in DISPLAYS):
                opened.append(item)
            yield item
        level = gc.get_referents(*opened)


def enters(tape: Tape, values: object, large: Holders, passive: bool) -> bool:
    """Whether a traced value is among a call's arguments, or inside one.

    With `passive`, any tracer counts. Without, only one that moves, or that can't be handed over as a plain value.
    `large` remembers the objects that were too large to search.
    """
    objects = []
    for item in nested_items(values):
        kind = type(item)
        if kind is Array or kind is Scalar or issubclass(kind, Counterpart):
            if passive or is_live(item):
                return True
        elif id(item) in large.entries:
            return True
        elif kind not in _CLOSED:
            objects.append(item)
    for root in objects:
        seen: dict[int, Any] = {}
        for item in inside(root, seen):
            if len(seen) > _MOST_OBJECTS:
                large.add(root)
                return True
            if _counts(tape, item, passive):
                return True
    return False


def _counts(tape: Tape, item: Any, passive: bool) -> bool:
    kind = type(item)
    if kind is FunctionType:  # the user's code may read a parameter, and so may a function that followed code made
        return USER_FILES[item.__code__.co_filename] or is_rewritten(item.__code__)
    if tape.escapes.marked.get(id(item), (None, None))[1] is not None:
        return True
    if kind in MODULES or issubclass(kind, np.ndarray):
        memory = memory_of(tape, bare(item))
        if memory is not None and (passive or tape.is_live(memory.row)):
            return True
        # If the run has a copy on the other side, plain code would read and write the wrong entries.
        relocation = tape.policy.relocation
        if relocation is None or not relocation.has_copied(bare(item)):
            return False
        return passive or kind in MODULES or bool(relocation.has_written(bare(item)))
    return _is_tracer(item) or (not is_followed(kind) and is_user_class(kind))


def _is_tracer(item: object) -> bool:
    return type(item) is Array or type(item) is Scalar or issubclass(type(item), Counterpart)


def traced_in(tape: Tape, root: object) -> list[Any]:
    """The tracers inside an object, and one for each array there whose memory is on the tape."""
    found = []
    for item in inside(root, {}):
        if type(item) is Array or type(item) is Scalar:
            found.append(item)
        elif type(entries := bare(item)) in MODULES and memory_of(tape, entries) is not None:
            found.append(adopt(entries))
    return found


def is_small(root: object, most: int) -> bool:
    seen: dict[int, Any] = {}
    return all(len(seen) <= most for _ in inside(root, seen))


class Tracers:
    """Tells which objects may hold tracers, in a time that is linear in the size of all that it is asked about."""

    def __init__(self) -> None:
        self._without: dict[int, Any] = {}
        self._near: dict[int, Any] = {}

    def may_be_in(self, root: object) -> bool:
        if id(root) not in self._near:
            before = len(self._without)
            if any(map(_is_tracer, inside(root, self._without))):
                self._near.update(self._without.popitem() for _ in range(len(self._without) - before))
        return id(root) in self._near
