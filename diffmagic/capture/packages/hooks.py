"""What a package's rewritten code calls, besides the hooks that the user's code has."""

import functools
import itertools
import math
import sys
import traceback
import warnings
from builtins import slice as slice
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType, FunctionType, GetSetDescriptorType, MethodType, ModuleType
from typing import Any

from diffmagic.capture.code import hooks as users
from diffmagic.capture.code.hooks import attribute as attribute
from diffmagic.capture.code.hooks import bound as bound
from diffmagic.capture.code.hooks import caught as caught
from diffmagic.capture.code.hooks import decorator as decorator
from diffmagic.capture.code.hooks import identity as identity
from diffmagic.capture.code.hooks import modulo as modulo
from diffmagic.capture.packages import caches
from diffmagic.capture.packages.following import enter
from diffmagic.capture.packages.journal import Journal
from diffmagic.capture.packages.runs import as_written, prepare, this_run
from diffmagic.capture.packages.search import traced_in
from diffmagic.capture.state.snapshot import Snapshot
from diffmagic.core.adoption import adopt_held
from diffmagic.core.nests import ATOMS, Counterpart
from diffmagic.core.packages import PLAIN, is_compiled, is_followed
from diffmagic.core.positions import OWN, USER_FILES
from diffmagic.core.randomness import is_generator
from diffmagic.core.tape import current_tape, open_tape, using
from diffmagic.core.threads import state
from diffmagic.core.values import Array, Scalar, is_traced
from diffmagic.dispatch.escapes import as_text, escape, leak
from diffmagic.dispatch.foreign import call_foreign
from diffmagic.dispatch.frames import plain_frame
from diffmagic.model.findings import MutationError

_SETTLED = ATOMS | {Array, Scalar, tuple, list, dict, set, FunctionType, MethodType, BuiltinFunctionType, ModuleType}
_CHANGING = frozenset(
    """
    add append appendleft clear discard extend extendleft insert pop popitem popleft remove reverse setdefault sort
    update
    """.split()  # noqa: SIM905
)
_TEXTS = ("__format__", "__repr__", "__str__")
_CONVERTERS = ("__array__", "__complex__", "__float__", "__index__", "__int__")


def see(value: Any) -> Any:
    """A value that followed code is about to use."""
    kind = type(value)
    if kind in _SETTLED or issubclass(kind, type) or current_tape() is None:
        return value
    if is_followed(kind):
        prepare(kind)
        if this_run().written and is_compiled(kind):
            _suspect(value)
        return value
    if kind is FrameType:
        return plain_frame(value)
    if is_generator(value) and type(state.package) is Journal:
        state.package.generator(value)
    return adopt_held(value)


def _suspect(compiled: object) -> None:
    """A compiled object may have kept a pointer to any array from outside the run, and may read it at any time."""
    tape = open_tape()
    if sources := [tape.step(memory.row) for memory in this_run().written if tape.is_live(memory.row)]:
        known = tape.escapes.marked.get(id(compiled), (None, None))[1]
        if known is None or not set(sources) <= set(known.parents):
            tape.escapes.marked[id(compiled)] = compiled, escape(tape, type(compiled).__name__, sources)


def entering(boxed: tuple[FunctionType]) -> Callable[..., Any]:
    """What a gate calls. Python takes only a plain value from a conversion."""
    function = boxed[0]
    if function.__name__ in _TEXTS:
        return functools.partial(_text, as_written(function))
    call = as_written(function) if state.package is PLAIN else functools.partial(enter, function)
    return functools.partial(_converted, call) if function.__name__ in _CONVERTERS else call


def _text(function: Callable[..., Any], /, *args: Any) -> Any:
    """Text is made from the plain values. Its numbers are remembered, in case they are parsed back."""
    tape = current_tape()
    with using(None):
        text = function(*args)
    return text if tape is None or type(text) is not str else as_text(text, traced_in(tape, args[0]))


def _converted(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = call(*args, **kwargs)
    return leak(result, "a conversion") if is_traced(result) else result


def call(func: Any) -> Any:
    return _STAND_INS.get(id(func)) or _noting_users(users.call(func))


def _noting_users(func: Any) -> Any:
    """What one of the user's callbacks can change has to be taken back too."""
    function, journal = func.__func__ if type(func) is MethodType else func, state.package
    is_users = type(function) is FunctionType and USER_FILES[function.__code__.co_filename]
    if is_users and type(journal) is Journal and function.__code__ not in journal.callbacks:
        snapshot = Snapshot()
        snapshot.reach(func)
        journal.callbacks[function.__code__] = snapshot.restore
    return func


def method(holder: Any, name: str) -> Any:
    if name in _CHANGING and type(holder).__module__ in ("builtins", "collections"):
        changing(holder)
    elif name == "get" and isinstance(holder, dict) and caches.are_at_risk():
        return lambda key, *default: caches.refreshed(holder, key).get(key, *default)
    return call(getattr(holder, name)) if type(holder) is ModuleType else _noting_users(users.method(holder, name))


def item(holder: Any, key: Any) -> Any:
    if isinstance(holder, dict) and caches.are_at_risk():
        caches.refreshed(holder, key)
    return see(users.items(holder)[key])


def contains(key: Any, holder: Any) -> bool:
    if isinstance(holder, dict) and caches.are_at_risk():
        caches.refreshed(holder, key)
    return key in holder


def changing(holder: Any) -> Any:
    """Note that followed code is about to change an array, a container or an object."""
    kind, tape, journal = type(holder), current_tape(), state.package
    if tape is None or (kind in ATOMS and kind is not type) or kind is Scalar or issubclass(kind, Counterpart):
        return holder
    if kind is tuple:
        return tuple(map(changing, holder))
    if kind is Array:
        outside = [holder._memory] if not holder._memory.fresh or holder._memory in tape.workspace.pinned else []
        this_run().written.update(outside)
        if type(journal) is Journal:
            journal.array(holder)
            journal.memories.update(outside)
    elif type(journal) is Journal:
        journal.holder(holder)
    else:
        this_run().changed.add(holder)
    return holder


def changing_globals() -> None:
    changing(sys._getframe(1).f_globals)


def _set(holder: Any, name: str, value: Any) -> None:
    kind = type(holder)
    if is_compiled(kind) and type(getattr(kind, name, None)) is GetSetDescriptorType and current_tape() is not None:
        call_foreign(setattr, (holder, name, value), {})
    else:
        setattr(changing(holder), name, value)


def _combining(func: Callable[..., Any]) -> Callable[..., Any]:
    """For a built-in function that computes with the items of a list, where no hook would see them."""

    def combine(*args: Any, **kwargs: Any) -> Any:
        return users.call(func)(*[type(x)(map(see, x)) if type(x) in (list, tuple) else x for x in args], **kwargs)

    return combine


def _warn(message: Any, category: Any = None, stacklevel: int = 1, **options: Any) -> None:
    """Our own frames don't count towards `stacklevel`."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1))]
    levels = [level for level, file in enumerate(files, 2) if not file.startswith(OWN)]
    warnings.warn(message, category, levels[min(max(stacklevel, 1), len(levels)) - 1], **options)


_STAND_INS: dict[int, Callable[..., Any]] = {
    **{id(func): _combining(func) for func in (sum, max, min, map, math.prod, functools.reduce, itertools.accumulate)},
    id(setattr): _set,
    id(object.__setattr__): lambda holder, name, value: object.__setattr__(changing(holder), name, value),
    id(hash): caches.hashed,
    id(warnings.warn): _warn,
    id(sys._getframe): lambda depth=0: plain_frame(sys._getframe(), depth),
}


class attributes:
    """Stands for an object on the left of an assignment to an attribute."""

    __slots__ = ("holder",)

    def __init__(self, holder: object) -> None:
        object.__setattr__(self, "holder", holder)

    def __getattribute__(self, name: str) -> Any:
        return changing(see(attribute(object.__getattribute__(self, "holder"), name)))

    def __setattr__(self, name: str, value: Any) -> None:
        _set(object.__getattribute__(self, "holder"), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(changing(object.__getattribute__(self, "holder")), name)


class entries:
    """Stands for a container on the left of an assignment to an item."""

    __slots__ = ("holder",)

    def __init__(self, holder: object) -> None:
        self.holder = changing(holder)

    def __getitem__(self, key: Any) -> Any:
        found = item(self.holder, key)
        return found if is_traced(self.holder) else changing(found)

    def __setitem__(self, key: Any, value: Any) -> None:
        if is_followed(type(self.holder)) and hasattr(self.holder, "__setitem__"):
            users.call(self.holder.__setitem__)(key, value)
            return
        try:
            users.items(self.holder)[key] = value
        except MutationError:  # the user can't mend a package's write, so it goes ahead and is reported
            if not is_traced(value):
                raise
            open_tape().workspace.refusal = None
            users.items(self.holder)[key] = leak(value, "a write that can't keep a gradient")

    def __delitem__(self, key: Any) -> None:
        del users.items(self.holder)[key]
