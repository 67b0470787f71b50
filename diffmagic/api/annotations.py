"""What users call inside differentiated code, to stop or show a gradient, or to vouch for a function."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from diffmagic.capture.code import hooks
from diffmagic.core.marks import watch
from diffmagic.core.nests import Counterpart, nested_items, nested_map, plain
from diffmagic.core.op import STOP, Unsupported, is_live
from diffmagic.core.tape import current_tape
from diffmagic.core.values import copied, is_active, is_array
from diffmagic.dispatch.foreign import answering, call_foreign
from diffmagic.dispatch.numeric import call_numeric
from diffmagic.dispatch.whole import note_obstacle

Function = Callable[..., Any]


def stop_gradient(x: Any) -> Any:
    """`x`, counted as a constant. It may be a number, an array, or a list, tuple or dict of them."""
    return nested_map(_stopped, x)


def _stopped(item: Any) -> Any:
    if isinstance(item, Counterpart):
        for part in filter(is_active, nested_items(item)):
            STOP(part)
        return copy.deepcopy(plain(item))
    return STOP(item) if is_active(item) else item


def showgrad(x: Any, label: str | None = None) -> Any:
    """Return `x`, and show the gradient that arrives at it from all that follows."""
    tape = current_tape()
    if tape is not None:
        spans = tape.here()
        text = spans[0].source[spans[0].start : spans[0].end] if spans else ""
        watch(str(label) if label is not None else text.partition("(")[2].removesuffix(")") or "value", x)
    return x


def blackbox(f: Function) -> Function:
    """Declare `f` pure, so that finite differences may go through it. All that moves must be among its arguments."""

    @functools.wraps(f)
    def boxed(*args: Any, **kwargs: Any) -> Any:
        tape = current_tape()
        if tape is None:
            return f(*plain(args), **plain(kwargs))
        start = tape.size
        copies = nested_map(lambda item: plain(item).copy() if is_array(plain(item)) else plain(item), (args, kwargs))
        result = hooks.call(f)(*copies[0], **copies[1])
        if tape.size > start or any(map(is_active, nested_items(result))):
            note_obstacle("a blackbox reads a value that isn't one of its arguments")
        hidden = [step for step in tape.steps(start) if step.live]
        why = "it reads a parameter that isn't one of its arguments"
        if not hidden and not is_live(result):
            try:
                if is_live((args, kwargs)):
                    return call_numeric(_on_copies(f), args, kwargs, plain(result))
            except Unsupported as reason:
                why = str(reason)
        return call_foreign(answering(f, plain(result)), (result, *args), kwargs, why, hidden)

    return boxed


def _on_copies(f: Function) -> Function:
    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = nested_map(copied, (args, kwargs))
        return f(*args, **kwargs)

    return call
