"""A followed call that raises: whether the tracers may be to blame, and making it again on plain values."""

import dis
import traceback
from collections.abc import Iterator
from typing import Any

from diffmagic.capture.code.rewrite import is_rewritten
from diffmagic.capture.packages.journal import Journal
from diffmagic.capture.packages.runs import as_written
from diffmagic.capture.packages.search import traced_in
from diffmagic.capture.packages.unwrapping import Unwrapping
from diffmagic.capture.state.visits import on_host
from diffmagic.core.adoption import expose
from diffmagic.core.forms import Function
from diffmagic.core.nests import nested_items, nested_map, plain
from diffmagic.core.op import placed
from diffmagic.core.packages import FOLLOWED, PLAIN, is_followed
from diffmagic.core.positions import USER_FILES, package_line
from diffmagic.core.tape import Step, Tape
from diffmagic.core.threads import state
from diffmagic.core.values import Array
from diffmagic.dispatch.effects import is_sent_to_gpu, steps_in
from diffmagic.dispatch.escapes import assume_used, escape, gather
from diffmagic.dispatch.foreign import call_foreign
from diffmagic.dispatch.routing import fall_back
from diffmagic.dispatch.traits import is_pure, library
from diffmagic.model.findings import DiffmagicError, MutationError


def is_final(tape: Tape, func: Function, args: tuple[Any, ...], error: Exception) -> bool:
    """Whether the plain call would raise this too, or it is one of our limits."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(USER_FILES[code.co_filename] and is_rewritten(code) for code in codes):
        return True
    refusal = tape.workspace.refusal or error
    if isinstance(refusal, DiffmagicError):
        return not isinstance(refusal, MutationError)
    name = getattr(func, "__name__", "")
    if name == "__getattr__" and isinstance(error, AttributeError):  # it tells Python that there is none
        return error.name in (None, args[-1])
    signals = (LookupError,) if name == "__getitem__" else ()
    return isinstance(error, (MemoryError, StopIteration, *signals)) or _is_deliberate(error)


def _is_deliberate(error: BaseException) -> bool:
    """Whether a package's own `raise` complains of something other than a type, and no other error led to that."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or isinstance(error, TypeError) or not FOLLOWED[last.tb_frame.f_globals.get("__name__")]:
        return False
    raised = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return raised and (error.__context__ is None or _is_deliberate(error.__context__))


def again(tape: Tape, func: Function, args: Any, kwargs: dict[str, Any], error: Exception, journal: Journal) -> Any:
    """Take the call back, and make it on plain values."""
    if not journal.complete or any(isinstance(item, Iterator) for item in nested_items((args, kwargs))):
        error.add_note(
            f"diffmagic was following {name_of(func)}, and can't make this call again on plain values. If the cell "
            f"works without the magic, use %config DiffMagics.leave_alone = [{library(func)!r}]."
        )
        raise error
    tape.workspace.refusal = None
    sources, why = gather(tape, (args, kwargs))[0] + journal.overwritten, _reason(error)
    stored = journal.stored()
    journal.take_back()
    try:
        return on_plain_values(tape, func, args, kwargs, why, sources)
    finally:
        if stored:  # the plain call has stored constants in their place
            assume_used(tape, escape(tape, name_of(func), stored, why=why))


def _reason(error: Exception) -> str:
    text = error.finding.message if isinstance(error, DiffmagicError) and error.finding else str(error)
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    lines = (package_line(at.f_code.co_filename, line) for at, line in frames if is_rewritten(at.f_code))
    return f"with traced values, {next(lines, 'it')} raised {type(error).__name__} ({text.partition(chr(10))[0][:120]})"


def name_of(func: Function) -> str:
    return str(getattr(func, "__qualname__", type(func).__name__))


def on_plain_values(
    tape: Tape, func: Function, args: Any, kwargs: dict[str, Any], why: str, sources: list[Step]
) -> Any:
    """The call on plain values, also inside its arguments. What it does with them can't be watched."""
    if not is_sent_to_gpu():
        return _unwrapped(tape, func, args, kwargs, why, sources)
    with on_host(name_of(func), args, kwargs, func) as values:
        values.append(_unwrapped(tape, func, values[0], values[1], why, sources))
    return nested_map(placed, values[-1])


def _unwrapped(tape: Tape, func: Function, args: Any, kwargs: dict[str, Any], why: str, sources: list[Step]) -> Any:
    objects = [item for item in nested_items((args, kwargs, func)) if is_followed(type(item))]
    if is_pure(func, kwargs) and not objects:
        return fall_back(as_written(func), args, kwargs, why)
    outer, found = state.package, list[Step]()

    def taken(value: object) -> Any:
        found.extend(steps_in(value))
        return expose(value) if type(value) is Array and value._tape is tape else plain(value)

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
        assume_used(tape, escape(tape, name_of(func), found, why=why))
    return result
