"""Some packages take names in text, as in a formula, and look them up in their caller's frame."""

import functools
import re
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from diffmagic.core.forms import Function
from diffmagic.core.positions import OWN, USER_FILES
from diffmagic.core.tape import Tape

_CALL = compile("_diffmagic_call()", __file__, "eval")


def users_frame() -> FrameType:
    """The innermost frame of the user's code, or else the outermost frame."""
    frame = sys._getframe()
    while frame.f_back is not None and not USER_FILES[frame.f_code.co_filename]:
        frame = frame.f_back
    return frame


def plain_frame(frame: Any, depth: int = 0) -> Any:
    """The frame `depth` calls further out, counting only those that the plain program would have."""
    while frame is not None and ((own := frame.f_code.co_filename.startswith(OWN)) or depth > 0):
        frame, depth = frame.f_back, depth - (not own)
    return frame


def reach_named(tape: Tape, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Put on the tape the user's variables that text among some arguments names. Returns whether there is text."""
    texts = [each for each in (*args, *kwargs.values()) if type(each) is str]
    if texts and tape.workspace.capture is not None:
        namespace = users_frame().f_globals
        names = dict.fromkeys(re.findall(r"\w+", " ".join(texts)))
        tape.workspace.capture.reach_names(namespace, tuple(name for name in names if name in namespace))
    return bool(texts)


def call_in_scope(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Make a call from a frame that has the user's variables."""
    frame = users_frame()
    names = {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
    return eval(_CALL, frame.f_globals, names | {"_diffmagic_call": functools.partial(func, *args, **kwargs)})
