"""A call into a package: followed if a traced value enters it, and made again on plain values if that fails."""

import functools
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

from diffmagic.capture.code.rewrite import is_rewritten, original
from diffmagic.capture.packages import gates, source
from diffmagic.capture.packages.journal import Holders, Journal
from diffmagic.capture.packages.search import enters, traced_in
from diffmagic.capture.packages.unwrapping import Unwrapping
from diffmagic.core.adoption import ADAPTERS, expose
from diffmagic.core.forms import Function
from diffmagic.core.nests import nested_items, plain
from diffmagic.core.packages import PLAIN, is_followed
from diffmagic.core.positions import USER_FILES, package_line
from diffmagic.core.tape import Step, Tape, current_tape, open_tape
from diffmagic.core.threads import state
from diffmagic.core.values import Array, Memory
from diffmagic.dispatch.effects import at_end, once_a_run, steps_in
from diffmagic.dispatch.escapes import assume_used, escape, gather
from diffmagic.dispatch.foreign import call_foreign, mark_holders
from diffmagic.dispatch.routing import dispatch, fall_back
from diffmagic.dispatch.traits import is_pure
from diffmagic.dispatch.whole import call_whole, refuse
from diffmagic.model.findings import DiffmagicError, MutationError


class Run:
    """What one run has done to packages."""

    def __init__(self) -> None:
        self.classes: set[type] = set()  # those that are gated
        self.codes: dict[FunctionType, CodeType] = {}  # of the gated functions
        self.changed = Holders()  # they may hold tracers
        self.large: dict[int, Any] = {}
        self.written: set[Memory] = set()  # arrays from outside that followed code has written to
        at_end(self._end)

    def _end(self) -> None:
        for function, code in self.codes.items():
            function.__code__ = code
        unwrapping = Unwrapping(plain)
        for holder, _ in self.changed.entries.values():
            unwrapping.reach(holder)


this_run = once_a_run(Run)


def prepare(kind: type) -> None:
    """Have the operators and properties of a class followed, for the rest of the run."""
    run = this_run()
    if kind in run.classes:
        return
    run.classes.add(kind)
    for cls in (*kind.__mro__, *type(kind).__mro__):
        if is_followed(cls) and (cls is kind or cls not in run.classes):
            for function in gates.implicit_functions(cls):
                prepare_function(function)
            for member in list(vars(cls).values()):
                if is_followed(type(member)) and hasattr(type(member), "__get__"):
                    prepare(type(member))
    if (ready := ADAPTERS[kind].prepare) is not None:
        ready(kind)


def prepare_function(function: FunctionType) -> None:
    """Have a function followed even if code without hooks calls it."""
    if original(function.__code__) is None:
        gate = gates.gate(function)
        this_run().codes[function], function.__code__ = function.__code__, gate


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
    return functools.partial(enter, func) if any(type(each) is FunctionType for each in called) else None


def enter(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a Python function, or a class or an object whose methods are gated."""
    tape, outer = current_tape(), state.package
    if tape is None:
        return as_written(func)(*plain(args), **plain(kwargs))
    inside = type(outer) is Journal
    given = (args, kwargs, func.__closure__ if type(func) is FunctionType else func)
    if enters(tape, given, this_run().large, inside):
        if (followed := _rewritten(func)) is not None:
            return followed(*args, **kwargs) if inside else _attempt(tape, func, followed, args, kwargs)
        return _unfollowed(tape, func, args, kwargs, "its source can't be found", [])
    try:
        state.package = PLAIN
        result = as_written(func)(*args, **kwargs) if inside else dispatch(as_written(func), args, kwargs)
    finally:
        state.package = outer
    for item in () if inside else nested_items(result):
        if is_followed(type(item)):
            prepare(type(item))
    return result


def is_near(values: object, passive: bool) -> bool:
    """Whether a traced value is in some values, for a caller that may be a package's plain code."""
    tape = current_tape()
    return tape is not None and state.package is not PLAIN and enters(tape, values, this_run().large, passive)


def as_written(func: Function) -> Function:
    code = original(func.__code__) if type(func) is FunctionType else None
    return func if code is None else _with_code(func, code)


def _rewritten(func: Function) -> Function | None:
    if type(func) is not FunctionType:
        return func
    code = source.rewritten(original(func.__code__) or func.__code__, func.__globals__)
    return code and _with_code(func, code)


def _with_code(function: Any, code: CodeType) -> Function:
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _attempt(tape: Tape, func: Function, followed: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The outermost call of followed code."""
    if tape.policy.compiling and tape.policy.departs():
        if not (type(func) is FunctionType and is_pure(func, kwargs)):
            raise refuse(f"a call into {func.__module__.partition('.')[0]} can't be recorded")
        return call_whole(functools.partial(_afresh, type(tape.workspace.capture)), func, args, kwargs)
    outer, journal, unwatched = state.package, Journal(), len(tape.escapes.unwatched)
    try:
        state.package = journal
        result = followed(*args, **kwargs)
    except Exception as error:
        if _is_final(tape, error) or _is_signal(func, args, error):
            raise
        failure = error
    else:
        items = nested_items((args, kwargs))
        if result is None and tape.escapes.unwatched[unwatched:] and not any(map(journal.has_changed, items)):
            # It has saved or shown its arguments, which only matters if the file is read again.
            mark_holders(tape, _name(func), tape.escapes.unwatched[unwatched:], _files(args, kwargs), False)
            del tape.escapes.unwatched[unwatched:]
        return result
    finally:
        state.package = outer
        journal.holders.prune()
        for holder, _ in journal.holders.entries.values():
            this_run().changed.add(holder)
    why = _reason(failure)
    if not journal.complete or any(isinstance(item, Iterator) for item in nested_items((args, kwargs))):
        if isinstance(failure, DiffmagicError):
            raise failure
        failure.add_note(
            f"diffmagic was following {_name(func)}, and can't make this call again on plain values. If the cell works "
            f"without the magic, use %config DiffMagics.leave_alone = [{func.__module__.partition('.')[0]!r}]."
        )
        raise failure
    tape.workspace.refusal = None
    sources = gather(tape, (args, kwargs))[0] + journal.overwritten
    journal.take_back()
    return _unfollowed(tape, func, args, kwargs, why, sources)


def _afresh(capture: Callable[[], Any], func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For a replay, which follows one of SciPy's functions on a tape of its own."""
    open_tape().workspace.capture = capture()
    return enter(func, *args, **kwargs)


def _is_final(tape: Tape, error: Exception) -> bool:
    """Whether an error is the user's own, or a limit."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(USER_FILES[code.co_filename] and is_rewritten(code) for code in codes):
        return True
    refusal = tape.workspace.refusal or error
    if isinstance(refusal, DiffmagicError):
        return not isinstance(refusal, MutationError)
    return isinstance(error, MemoryError)


def _is_signal(func: Function, args: tuple[Any, ...], error: Exception) -> bool:
    """Whether an error is how a method tells Python that there is no such attribute or item."""
    name = getattr(func, "__name__", "")
    if name == "__getattr__" and isinstance(error, AttributeError):
        return error.name in (None, args[-1])
    return isinstance(error, StopIteration) or (name == "__getitem__" and isinstance(error, LookupError))


def _reason(error: Exception) -> str:
    text = error.finding.message if isinstance(error, DiffmagicError) and error.finding else str(error)
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    lines = (package_line(at.f_code.co_filename, line) for at, line in frames if is_rewritten(at.f_code))
    place = next(lines, "it")
    return f"with traced values, {place} raised {type(error).__name__} ({text.partition(chr(10))[0][:120]})"


def _name(func: Function) -> str:
    return str(getattr(func, "__qualname__", type(func).__name__))


def _files(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [each for each in (*args, *kwargs.values()) if isinstance(each, str | os.PathLike) or hasattr(each, "write")]


def _unfollowed(
    tape: Tape, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any], why: str, sources: list[Step]
) -> Any:
    """The call on plain values, also inside its arguments. What it does with them can't be watched."""
    if is_pure(func, kwargs) and not any(is_followed(type(item)) for item in nested_items((args, kwargs))):
        return fall_back(as_written(func), args, kwargs, why)
    outer, found = state.package, list[Step]()

    def taken(value: object) -> Any:
        found.extend(steps_in(value))
        return expose(value) if type(value) is Array and value._tape is tape else plain(value)

    objects = [item for item in nested_items((args, kwargs, func)) if is_followed(type(item))]
    arrays = [each for each in traced_in(tape, objects) if type(each) is Array]
    unwrapping = Unwrapping(taken)
    unwrapping.reach(objects)
    try:
        state.package = PLAIN
        result = call_foreign(as_written(func), args, kwargs, why, [*sources, *found, *arrays])
    except BaseException:
        unwrapping.put_back()  # the error is the package's own
        raise
    finally:
        state.package = outer
    if found:  # the objects hold constants from here on
        assume_used(tape, escape(tape, _name(func), found, why=why))
    return result
