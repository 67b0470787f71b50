"""A call into a package: followed if a traced value enters it, and made again on plain values if that fails."""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any

from diffmagic.capture.code.rewrite import original
from diffmagic.capture.packages import failures, gates, source
from diffmagic.capture.packages.journal import Journal
from diffmagic.capture.packages.runs import as_written, prepare, prepare_function, this_run, with_code
from diffmagic.capture.packages.search import enters, traced_in
from diffmagic.capture.packages.traffic import Traffic
from diffmagic.capture.packages.watching import watching
from diffmagic.core.forms import Function
from diffmagic.core.nests import nested_items, plain
from diffmagic.core.packages import PLAIN, is_compiled, is_followed
from diffmagic.core.positions import USER_FILES
from diffmagic.core.tape import Tape, current_tape, open_tape
from diffmagic.core.threads import state
from diffmagic.core.values import Array
from diffmagic.dispatch.frames import reach_named
from diffmagic.dispatch.routing import dispatch
from diffmagic.dispatch.traits import is_pure, library
from diffmagic.dispatch.whole import call_whole, refuse

_FRAME_NAMES = frozenset(["_getframe", "f_back"])


def entry(func: Function) -> Callable[..., Any] | None:
    """What to call in place of a package's function, method, class or callable object. None for anything else."""
    function = func.__func__ if type(func) is MethodType else func
    if gates.is_packages(function):
        entered = functools.partial(enter, function)
        return entered if function is func else functools.partial(entered, func.__self__)  # type: ignore[attr-defined]
    if type(function) is FunctionType:  # another library's decorator may be around a package's function
        inner = list(gates.inner_functions(function))
        for each in inner:
            prepare_function(each)
        return func if inner and not USER_FILES[function.__code__.co_filename] else None
    kind = func if isinstance(func, type) else type(func)
    if not is_followed(kind):
        return None
    prepare(kind)
    called = [kind.__new__, kind.__init__, type(kind).__call__] if kind is func else [kind.__call__]  # type: ignore[misc]
    if any(type(each) is FunctionType for each in called):
        return functools.partial(enter, func)
    return func if kind is func and issubclass(kind, dict | list | tuple | set) and not is_compiled(kind) else None


def enter(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a Python function, or a class or an object whose methods are gated."""
    tape, outer = current_tape(), state.package
    if tape is None:
        return as_written(func)(*plain(args), **plain(kwargs))
    inside = type(outer) is Journal
    given = (args, kwargs, (func.__closure__, func.__defaults__) if type(func) is FunctionType else func)
    run = this_run()
    stateful = run.stateful and library(func) in run.stateful
    if stateful or (inside and (outer.follows_all or _climbs_frames(func))) or enters(tape, given, run.large, inside):
        if (followed := _rewritten(func)) is not None:
            if inside:
                outer.closure(func)
            return followed(*args, **kwargs) if inside else _outermost(tape, func, followed, args, kwargs)
        return failures.on_plain_values(tape, func, args, kwargs, "its source can't be found", [])
    try:
        state.package = PLAIN
        if inside:
            return as_written(func)(*args, **kwargs)
        with watching(tape, failures.name_of(func), given) as keep:
            result = dispatch(as_written(func), args, kwargs)
    finally:
        state.package = outer
    for item in nested_items(result):
        keep(item)
        if is_followed(type(item)):
            prepare(type(item))
    return result


def _climbs_frames(func: Function) -> bool:
    """As written, such a function would count our frames among its callers."""
    if type(func) is not FunctionType:
        return False
    return not _FRAME_NAMES.isdisjoint((original(func.__code__) or func.__code__).co_names)


def is_near(values: object, passive: bool) -> bool:
    """Whether a traced value is in some values, for a caller that may be a package's plain code."""
    tape = current_tape()
    return tape is not None and state.package is not PLAIN and enters(tape, values, this_run().large, passive)


def _rewritten(func: Function) -> Function | None:
    if type(func) is not FunctionType:
        return func
    code = source.rewritten(original(func.__code__) or func.__code__, func.__globals__)
    return code and with_code(func, code)


def _outermost(tape: Tape, func: Function, followed: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if tape.policy.compiling and tape.policy.departs():
        if not (type(func) is FunctionType and is_pure(func, kwargs)):
            raise refuse(f"a call into {library(func)} can't be recorded")
        return call_whole(functools.partial(_afresh, type(tape.workspace.capture)), func, args, kwargs)
    reach_named(tape, args, kwargs)
    outer, journal, run, result = state.package, Journal(), this_run(), None
    traffic = Traffic(tape, func, (*args, *kwargs.values()))
    journal.follows_all = bool(traffic.texts)
    try:
        state.package = journal
        journal.closure(func)
        result = followed(*args, **kwargs)
    except Exception as error:
        if failures.is_final(tape, func, args, error):
            raise
        failure = error
    else:
        return traffic.settled(result, journal)
    finally:
        state.package = outer
        journal.holders.prune()
        for holder, _ in journal.holders.entries.values():
            run.changed.add(holder)
        if journal.memories and library(func) not in run.stateful:
            visible = {each._memory for each in traced_in(tape, (args, kwargs, result)) if type(each) is Array}
            if any(tape.is_live(memory.row) for memory in journal.memories - visible):
                run.stateful.add(library(func))  # a later call may read that array without being given it
    return failures.again(tape, func, args, kwargs, failure, journal)


def _afresh(capture: Callable[[], Any], func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For a replay, which follows one of SciPy's functions on a tape of its own."""
    open_tape().workspace.capture = capture()
    return enter(func, *args, **kwargs)
