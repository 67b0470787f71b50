"""Whether a traced value enters a call: as an argument, or inside one."""

import gc
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from diffmagic.capture.code.rewrite import original
from diffmagic.core import device
from diffmagic.core.device import MODULES
from diffmagic.core.nests import ATOMS, Counterpart, nested_items
from diffmagic.core.op import is_live
from diffmagic.core.packages import DISPLAYS, is_followed
from diffmagic.core.positions import USER_FILES, is_user_class
from diffmagic.core.tape import Tape
from diffmagic.core.values import Array, Scalar

MOST_OBJECTS = 1000  # an object that holds more is taken to hold a traced value
_CLOSED = ATOMS | {ModuleType, CodeType, FrameType, np.ufunc, type(np.sum)}
_CONTAINERS = frozenset([tuple, list, dict, set, frozenset])


def enters(tape: Tape, values: object, large: dict[int, Any], passive: bool) -> bool:
    """With `passive`, any tracer counts. Without, only one that moves or that can't be handed over as a plain value.

    `large` remembers the objects that were too large to search.
    """
    objects = []
    for item in nested_items(values):
        kind = type(item)
        if kind is Array or kind is Scalar:
            if passive or is_live(item):
                return True
        elif issubclass(kind, Counterpart):
            if passive:
                return True
        elif id(item) in large:
            return True
        elif kind not in _CLOSED:
            objects.append(item)
    for item in objects:
        found = _holds(tape, item, passive)
        if found is None:
            large[id(item)] = item
        if found is not False:
            return True
    return False


def _holds(tape: Tape, root: object, passive: bool) -> bool | None:
    """None if there is too much to search."""
    level, seen, marked = [root], set(), tape.escapes.marked
    while level:
        opened = []
        for item in () if _CLOSED.issuperset(map(type, level)) else level:
            kind = type(item)
            if kind in _CLOSED or id(item) in seen:
                continue
            seen.add(id(item))
            if len(seen) > MOST_OBJECTS:
                return None
            if kind in _CONTAINERS:
                opened.append(item)
            elif kind is Array or kind is Scalar or issubclass(kind, Counterpart) or _is_users(item):
                return True
            elif kind is FunctionType:
                opened.append(item.__closure__)  # type: ignore[attr-defined]
            elif kind in MODULES or issubclass(kind, np.ndarray):
                memory = tape.workspace.owners.get(id(device.owner(item)))
                if memory is not None and (passive or tape.is_live(memory.row)):
                    return True
                opened += [item, list(np.asarray(item).flat)] if item.dtype == object else [item]  # type: ignore[attr-defined]
            elif marked and marked.get(id(item), (None, None))[1] is not None:
                return True
            elif is_followed(kind) or not (isinstance(item, type) or _package(kind) in DISPLAYS):
                opened.append(item)
        level = gc.get_referents(*opened)
    return False


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_users(item: Any) -> bool:
    """The user's code may read a parameter, and so may a function that followed code has made."""
    if type(item) is FunctionType:
        code = item.__code__
        return USER_FILES[code.co_filename] or (original(code) is not None and not code.co_consts[-1].sourceless)
    return not is_followed(type(item)) and is_user_class(type(item))


def is_small(root: object, most: int) -> bool:
    """Whether an object holds no more than so many others, leaving out code and classes."""
    level, seen = [root], set[int]()
    while level and len(seen) <= most:
        fresh = {id(x): x for x in level if type(x) not in _CLOSED and not isinstance(x, type | FunctionType)}
        level = gc.get_referents(*(x for key, x in fresh.items() if key not in seen))
        seen.update(fresh)
    return not level
