"""Calls into code that has no rule: it gets plain values, and what it returns is marked as escaped."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.adoption import expose
from diffmagic.core.device import MODULES
from diffmagic.core.forms import Function
from diffmagic.core.indexing import setitem
from diffmagic.core.lifting import key_of_call, lift
from diffmagic.core.nests import nested_items, nested_map, plain
from diffmagic.core.op import Op, Unsupported, is_bulky, is_live, step_of
from diffmagic.core.packages import DISPLAYS, FOLLOWED, PLAIN, STORES, is_array_subclass, is_followed
from diffmagic.core.positions import USER_FILES, is_user_class
from diffmagic.core.tape import Step, Tape, open_tape
from diffmagic.core.threads import state
from diffmagic.core.values import Array, is_array, is_traced, wrap
from diffmagic.dispatch.escapes import (
    FIGURES,
    SEARCH_DEPTH,
    assume_used,
    contents,
    escape,
    gather,
    is_figures,
    leak,
    note_shown,
    saved,
    show,
)
from diffmagic.dispatch.frames import call_in_scope, reach_named
from diffmagic.dispatch.marks import Marker, mark_holders, shares_arrays
from diffmagic.dispatch.numeric import call_numeric
from diffmagic.dispatch.registry import home, identify, name_of
from diffmagic.dispatch.traits import NUMERICAL, is_pure, traits
from diffmagic.model.tree import own_dict

_DEFINITE: dict[Any, Function] = {np.empty: np.zeros, np.empty_like: np.zeros_like}  # so that they can be repeated


def call_foreign(
    func: Function, args: Sequence[Any], kwargs: dict[str, Any], why: str = "", also: Sequence[Step | Array] = ()
) -> Any:
    """Call `func` on plain values. A view of an argument stays traced; anything else that it returns is marked.

    `why` explains the lack of a rule, and `also` are steps and arrays that the call may use besides its arguments.
    """
    tape = open_tape()
    items = nested_items((args, kwargs))
    passive = [item for item in items if type(item) is Array and item._tape is tape and item._memory.row < 0]
    receiver = identify(func)[1]
    untouched = len(passive) == len(items) and receiver is None and not (also or tape.escapes.marked)
    if tape.policy.lean and receiver is None and not also and _is_plain_work(tape, func, items, kwargs):
        return _recorded(tape, func, args, kwargs, why)
    if untouched and is_pure(func, kwargs):
        marker = Marker(tape, "", [], passive, "", True, False, False)  # no parameter is near
        return marker.mark(func(*plain(tuple(args)), **plain(kwargs)))
    library = home(func).partition(".")[0]
    figure = is_figures(tape, home(func), receiver)
    display = figure or (library in DISPLAYS and library not in FIGURES)
    if display:
        note_shown(tape, (args, kwargs))
    pure = display or is_pure(func, kwargs)
    sources, arrays = gather(
        tape, (args, kwargs, func if receiver is None else receiver), 0 if display else SEARCH_DEPTH
    )
    held = [] if pure else _held_by_packages(tape, func, items)
    more, others = gather(tape, [*held, *(each for each in also if type(each) is Array)], 0)
    sources += [*more, *(each for each in also if isinstance(each, Step))]
    arrays += others
    if library in STORES:  # whatever is read from one may be what the run has saved in it
        sources = saved(tape, library, sources)
    third_party = not (display or library in NUMERICAL or library in sys.stdlib_module_names)
    names = third_party and reach_named(tape, args, kwargs)
    may_leak = names or any(type(item) in (FunctionType, MethodType) for item in items)
    watched, unpinned = [], {array._memory for array in arrays} - tape.workspace.pinned
    if not pure:
        for array in arrays:
            expose(array)
            matters = sources or may_leak or array._memory.used or tape.workspace.backups is not None
            if matters and device.writeable(array._value):
                watched.append((array, array._value.copy()))
    given, keywords = nested_map(_hand_over, (tuple(args), kwargs))
    subclassed = [item for item in items if is_array_subclass(type(item))]
    for attributes in map(own_dict, subclassed):  # its mask, or its methods, mustn't give tracers to plain code
        attributes |= {name: expose(each) for name, each in attributes.items() if type(each) is Array}
    counts = {memory: sys.getrefcount(memory.root) for memory in unpinned}
    outer, package, state.leaks = state.leaks, state.package, []
    try:
        state.package = PLAIN if display or (subclassed and not may_leak) else package
        with _overrides_handed_over(receiver):
            result = call_in_scope(func, given, keywords) if names else func(*given, **keywords)
    finally:
        leaks, state.leaks, state.package = state.leaks, outer, package
        sources += leaks
        _mirror_lists(args, given)
        changed = [log_change(tape, array, before, name_of(func), sources) for array, before in watched]
    if type(result) is bool and not any(changed):  # a test of an array's type has no reason to keep it
        tape.workspace.pinned -= {memory for memory, count in counts.items() if sys.getrefcount(memory.root) == count}
    if not (any(changed) or leaks or also or why) and _computes(func, items, result):
        with contextlib.suppress(Unsupported):
            return call_numeric(func, args, kwargs, result)
    if figure:
        sources += show(tape, sources)
    if leaks and any(map(is_traced, nested_items(result))):  # marking leaves a traced result as it is
        assume_used(tape, escape(tape, name_of(func), leaks))
    if sources and not display and (result is None or library not in NUMERICAL):
        holders = [receiver, *args, *kwargs.values()] if result is None else [receiver]
        mark_holders(tape, name_of(func), sources, holders, result is None)
    shared = shares_arrays(receiver) and not is_array(receiver)
    if type(result) in (int, str, bytes) and any(step.live for step in sources) and _is_digest(tape, result):
        tape.escapes.digests.append(result)
    return Marker(tape, name_of(func), sources, arrays, why, pure, display, shared, traits(func).draws).mark(result)


def _held_by_packages(tape: Tape, func: Function, items: list[Any]) -> list[Any]:
    """The traced values deep inside the arguments. A package's own Python only gets here if there are none."""
    objects = [item for item in items if is_followed(type(item))]
    if not objects or (type(func) is FunctionType and FOLLOWED[home(func)]):
        return []
    return tape.workspace.capture.traced_in(objects)


def _computes(func: Function, items: list[Any], result: object) -> bool:
    """Whether a package's Python has had one of its compiled functions make new arrays, from numbers alone."""
    if state.package in (None, PLAIN) or not FOLLOWED[home(func)] or identify(func)[1] is not None:
        return False
    given = {id(device.owner(plain(item))) for item in items if is_array(plain(item))}
    new = all(is_array(part) and id(device.owner(part)) not in given for part in nested_items(result))
    return new and not isinstance(func, type) and is_live(items) and all(is_traced(x) or is_array(x) for x in items)


def _is_digest(tape: Tape, result: object) -> bool:
    """Whether a result is some bytes, or is made of them and is long enough to tell them from others."""
    return type(result) is bytes or (bool(tape.escapes.digests) and len(str(result)) > 8 and str(result).isalnum())


def _is_plain_work(tape: Tape, func: Function, items: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a call only computes, from arrays and numbers that no parameter moves."""
    numbers = all(is_traced(item) or is_array(item) or isinstance(item, np.dtype) for item in items)
    return numbers and is_pure(func, kwargs) and not traits(func).once and not is_live(items)


def _recorded(tape: Tape, func: Function, args: Sequence[Any], kwargs: dict[str, Any], why: str) -> Any:
    """In a long run, the call as a step, so that its result needn't be kept."""
    function, inputs = lift(_DEFINITE.get(func, func), args, kwargs)
    result = function(*plain(inputs))
    given = [device.owner(x) for x in plain(inputs) if type(x) in MODULES]
    if is_bulky(result) and device.writeable(result) and not any(device.owner(result) is x for x in given):
        return Op(name_of(func), function, key=key_of_call(function)).run(lambda *_: result, inputs)
    sources, arrays = gather(tape, inputs, 0)
    return Marker(tape, name_of(func), sources, arrays, why, True, False, False).mark(result)


def answering(func: Function, result: object) -> Any:
    """A stand-in for `func`, for a call that has been made already."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return result

    call.__name__, call.__module__ = name_of(func), home(func)
    return call


def _hand_over(item: Any) -> Any:
    if (
        type(item) in (FunctionType, MethodType)
        and USER_FILES[getattr(item, "__code__", _hand_over.__code__).co_filename]
    ):
        workspace = open_tape().workspace

        @functools.wraps(item)
        def callback(*args: Any, **kwargs: Any) -> Any:
            workspace.callbacks += 1
            return nested_map(_returned, item(*args, **kwargs))

        return callback
    return plain(item)


@contextlib.contextmanager
def _overrides_handed_over(receiver: object) -> Iterator[None]:
    """In a subclass of one of SciPy's classes, the user's private methods are callbacks, and must give plain values."""
    items = contents(receiver, 1) if _is_scipys(receiver) else ()  # a frozen distribution holds its own
    classes = {base for item in items if _is_scipys(item) for base in type(item).__mro__}
    overrides = [
        (cls, name, method)
        for cls in filter(is_user_class, classes)
        for name, method in vars(cls).items()
        if type(method) is FunctionType and name.startswith("_") and not name.endswith("__")
    ]
    try:
        for cls, name, method in overrides:
            setattr(cls, name, _hand_over(method))
        yield
    finally:
        for cls, name, method in overrides:
            setattr(cls, name, method)


def _is_scipys(value: object) -> bool:
    return any(base.__module__.startswith("scipy.") for base in type(value).__mro__)


def _returned(part: object) -> Any:
    """A callback's array goes out as a copy. If it came back as itself, it would lack the arguments' gradient."""
    if not is_traced(part):
        return part
    value = leak(part, "a callback")
    return value.copy("K") if type(part) is Array and step_of(part) is not None else value


def _mirror_lists(originals: Sequence[Any], copies: Sequence[Any]) -> None:
    """A list that held traced values went in as a copy. If that was changed, change the list too."""
    for original, copy in zip(originals, copies, strict=True):
        if type(original) is list and copy is not original:
            items = {id(item._value if is_traced(item) else item): item for item in original}
            same = len(copy) == len(original) and all(
                a._value is b for a, b in zip(original, copy, strict=True) if is_traced(a)
            )
            if not same:
                original[:] = [items.get(id(item), item) for item in copy]


def log_change(tape: Tape, array: Array, before: object, name: str, sources: list[Step]) -> bool:
    """Whether foreign code wrote to an array. That is taken back, and done again as a write that the tape knows of."""
    now = array._value
    changed = (now != before) & ((now == now) | (before == before))
    if changed.any():
        after = now[changed]
        now[...] = before
        setitem(array, changed, wrap(tape, after, escape(tape, name, sources, after) if sources else None))
    return bool(changed.any())
