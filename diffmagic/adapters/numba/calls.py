"""A call of a compiled function from traced code."""

import contextlib
import copy
import io
import weakref
from collections.abc import Callable
from typing import Any

import numba.typed
import numpy as np
from numba.extending import is_jitted

from diffmagic import compat
from diffmagic.adapters.numba.draws import GENERATORS
from diffmagic.adapters.numba.effects import DIFFERS, Arguments, Effects
from diffmagic.adapters.numba.instances import is_instance
from diffmagic.adapters.numba.kernels import METHODS
from diffmagic.adapters.numba.lists import TypedList
from diffmagic.adapters.numba.sources import Reach, compiled_from, source_of
from diffmagic.adapters.numba.translation import Callee, moves, run_compiled
from diffmagic.capture.state.visits import on_host
from diffmagic.core.device import module_of
from diffmagic.core.forms import Function, Kind, Value
from diffmagic.core.leaves import argument
from diffmagic.core.nests import nested_items, nested_map, plain
from diffmagic.core.op import Op, Unsupported, is_live, placed
from diffmagic.core.randomness import Bookmark
from diffmagic.core.tape import Tape, open_tape, using
from diffmagic.dispatch.effects import is_marked, silenced, steps_in
from diffmagic.dispatch.escapes import assume_used, escape, gather
from diffmagic.dispatch.foreign import answering, call_foreign
from diffmagic.dispatch.routing import callback
from diffmagic.dispatch.whole import note_obstacle
from diffmagic.model.findings import DiffmagicError

_NUDGE = 2.0**-7
_SOUND: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # as they were when compared next to zeros


def call(func: Any, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    """NotImplemented for what is no compiled function."""
    receiver = getattr(func, "__self__", None)
    if func is numba.typed.List or (receiver is numba.typed.List and func.__name__ == "empty_list"):
        items = list(args[0]) if args and receiver is None else []
        return TypedList(func(*plain((items,) if items else args), **plain(kwargs)), items)
    if is_instance(receiver) and func.__name__ in (methods := compat.jit_members(receiver)[1]):
        return call(methods[func.__name__], (receiver, *args), kwargs)
    owner, method = (receiver, func.__name__) if receiver is not None else (func, "__call__")
    source = source_of(owner)
    if source is None:
        return NotImplemented
    if is_jitted(owner) and method == "__call__" and owner.targetoptions.get("forceobj"):
        return callback(source)(*args, **kwargs)  # object mode has Python's own meaning, and any of its effects
    if is_jitted(owner) and method != "__call__":
        return run_compiled(func, Reach(owner), args, kwargs)
    if open_tape().policy.device in (None, np):
        return _call(func, owner, method, source.__name__, args, kwargs)
    open_tape().add(Op(source.__name__, func, kind=Kind.HOST), (), (), None, False)
    with on_host(source.__name__, args, kwargs, list(Reach(owner).functions)) as values:
        values.append(_call(func, owner, method, source.__name__, values[0], values[1]))
    return nested_map(placed, values[-1])


def _call(func: Function, owner: Any, method: str, name: str, args: Any, kwargs: dict[str, Value]) -> Value:
    arguments = Arguments((args, tuple(kwargs.values())))
    reach = Reach(owner, arguments.plain)
    variables = reach.moving()
    inputs = arguments.traced, [each.value for each in variables]
    held = [given for given, _, _ in arguments.containers.values() if type(given) not in (list, TypedList)]
    if open_tape().policy.compiling:
        if reach.draws or arguments.generators:
            note_obstacle(f"{name} draws random numbers")
        elif variables:
            note_obstacle(f"Numba has frozen {variables[0].name} in {name}")
        elif reach.leaves_numba or arguments.opaque or held:
            note_obstacle(f"{name} may give another answer next time")
    why = _hindrance(arguments, reach, method)
    if why or not moves(inputs):
        sources = gather(open_tape(), (inputs, held), 0)[0]
        try:
            return run_compiled(func, reach, args, kwargs, why, sources, arguments.arrays)
        finally:
            arguments.refresh()
    for each in variables:
        if any(each.name in frozen for frozen in reach.frozen.values()):
            why = (
                f"Numba froze an earlier value of {each.name} when it compiled the function\n"
                f"pass {each.name} to the function as an argument"
            )
            assume_used(open_tape(), escape(open_tape(), name, steps_in(each.value), why=why))

    if not arguments.containers and _differs_nearby(func, owner, args, kwargs):
        assume_used(open_tape(), escape(open_tape(), name, steps_in(inputs), why=DIFFERS))

    def compiled() -> Any:
        with using(None), reach.as_written():
            return func(*arguments.plain[0], **dict(zip(kwargs, arguments.plain[1], strict=True)))

    def followed() -> Value:
        (positional, named), callee = arguments.traced, Callee(owner, arguments.translation, reach)
        with silenced(), contextlib.redirect_stdout(io.StringIO()) if reach.prints else contextlib.nullcontext():
            return callee.follow(method, positional, dict(zip(kwargs, named, strict=True)))

    return _checked(name, compiled, followed, arguments, inputs)


def _differs_nearby(func: Function, owner: Any, args: Any, kwargs: dict[str, Value]) -> bool:
    """A moving zero hides whatever it is multiplied by. So once for each compilation, compare next to the zeros too."""
    given = nested_items((args, kwargs))
    moving = {id(x) for x in given if is_live(x) and np.result_type(plain(x)).kind in "fc"}
    if all(np.all(plain(x)) for x in given if id(x) in moving) or _SOUND.get(owner) == compiled_from(owner):
        return False

    def nudged(value: Value) -> Value:
        raw = plain(value)
        if id(value) not in moving:
            return copy.deepcopy(raw) if type(raw) in (np.ndarray, np.random.Generator) else raw
        near = np.where(raw == 0, _NUDGE, raw).astype(np.result_type(raw))
        return argument("", near)[1].copy() if type(raw) is np.ndarray else argument("", type(raw)(near))[1]

    tape, rewind = Tape(), Bookmark(list(GENERATORS))
    try:
        with using(tape), silenced(), contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(Exception):
            call(func, *nested_map(nudged, (args, kwargs)))
        differs = any(step.op.kind is Kind.ESCAPE and step.args[0] == DIFFERS for step in tape.events)
    finally:
        rewind()
        for cleanup in tape.workspace.cleanups:
            cleanup()
        tape.release()
    if not differs:
        _SOUND[owner] = compiled_from(owner)
    return differs


def _hindrance(arguments: Arguments, reach: Reach, method: str) -> str:
    """Why the source mustn't run after the compiled function has, if so."""
    if method != "__call__" and method not in METHODS:
        return f"its method {method} isn't covered"
    if module_of(*arguments.arrays) is not np:
        return "it is given an array on the GPU"
    if arguments.opaque:
        return f"it is given a {type(arguments.opaque[0]).__name__}\npass it numbers, arrays, tuples or typed lists"
    if any(is_marked(given) for given, _, _ in arguments.containers.values()):
        return "it is given an object that took in a moving value unseen\npass that value as an argument, or in a tuple"
    if reach.leaves_numba:
        return "it calls foreign code or enters object mode"
    probes = [compat.NUMBA, *[compat.NUMBA_DRAWS] * reach.draws]
    return next((probe.why for probe in probes if not probe.holds), "")


def _checked(
    name: str, compiled: Callable[[], Any], followed: Callable[[], Value], arguments: Arguments, inputs: Any
) -> Value:
    """Both calls, from the same state. The compiled one has the say over the result, the writes and any error."""
    tape, effects, sources = open_tape(), Effects(arguments), steps_in(inputs)
    try:
        value = compiled()
    except BaseException:
        effects.take_back()
        if effects.impose():
            assume_used(tape, escape(tape, name, sources, why="it wrote to an argument and then raised an error"))
        raise
    effects.take_back()
    try:
        formula = followed()
        with silenced():
            return effects.match(formula, value)
    except DiffmagicError:
        raise
    except Unsupported as reason:
        why = str(reason)
    except Exception as error:
        why = f"as Python, its source raises {type(error).__name__}: {error}".partition("\n")[0]
    if effects.impose() or value is None:  # no entry of its arguments can be trusted
        assume_used(tape, escape(tape, name, sources, why=why))
    answer = answering(compiled, value)
    answer.__name__ = name
    return call_foreign(answer, arguments.arrays, {}, why, sources)
