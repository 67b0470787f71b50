"""The span of one traced run: whatever ends it, the user's references and functions are put back."""

import gc
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from diffmagic.capture import builtins  # noqa: F401  (it registers its stand-ins)
from diffmagic.capture.swap import Swap
from diffmagic.core import protocols  # noqa: F401  (gives traced values their behaviour)
from diffmagic.core.bridge import boxes
from diffmagic.core.interrupts import deliver, uninterrupted
from diffmagic.core.positions import PACKAGE, USER_FILES
from diffmagic.core.registry import load_families
from diffmagic.core.tape import Tape, state
from diffmagic.findings import DiffmagicError

_turn = threading.RLock()
_mine = threading.local()
# A tape frees its arrays all at once, and glibc would return them to the system only to fault them in again on the next
# run. It keeps twice the largest block that has been freed, up to 32 MB, so free one. Its pages are never touched.
np.empty(4_100_000)


def running() -> Tape | None:
    """The tape that this thread is recording."""
    tape: Tape | None = state.tape
    return tape if getattr(_mine, "turns", 0) else None


@contextmanager
def turn() -> Iterator[None]:
    """Wait until no other thread is differentiating, and hold back a first interrupt."""
    with uninterrupted(1):
        deliver()
        while not _turn.acquire(timeout=0.05):
            deliver()
            if state.tape is not None and state.tape.threaded:
                raise DiffmagicError(
                    "A gradient can't be taken in a thread that differentiated code has started. "
                    "Take it in that code's own thread."
                )
        _mine.turns = getattr(_mine, "turns", 0) + 1
        try:
            yield
        finally:
            _mine.turns -= 1
            _turn.release()


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause the garbage collector, which would go over a growing tape again and again and find nothing."""
    was_on = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def recording(base: Any) -> Iterator[tuple[Tape, Swap]]:
    """Record on a new tape. Frames from `base` outwards are not the run's."""
    load_families()
    tape, swap = Tape(base), Swap()
    tape.reacher = swap
    outer, show = state.tape, warnings.showwarning
    with boxes():
        try:
            state.tape, warnings.showwarning = tape, _Relocating(show)
            yield tape, swap
        finally:
            with uninterrupted():
                state.tape = None
                tape.finish()
                if isinstance(warnings.showwarning, _Relocating):
                    warnings.showwarning = show
                try:
                    swap.restore()
                    for cleanup in reversed(tape.cleanups):
                        cleanup()
                finally:
                    state.tape = outer


class _Relocating:
    """Shows a library's warning at the user's line, as it would be without the layers in between."""

    def __init__(self, show: Any) -> None:
        self.show = show

    def __call__(self, message: Any, category: Any, filename: str, lineno: int, *rest: Any, **more: Any) -> None:
        if not filename.startswith(PACKAGE):
            return self.show(message, category, filename, lineno, *rest, **more)
        frame: Any = sys._getframe()
        while frame is not None and not USER_FILES[frame.f_code.co_filename]:
            if frame.f_code.co_filename == filename:  # or the next line to raise it would go unheard
                frame.f_globals.get("__warningregistry__", {}).clear()
            frame = frame.f_back
        if frame is None:
            return self.show(message, category, filename, lineno, *rest, **more)
        scope = frame.f_globals
        registry = scope.setdefault("__warningregistry__", {})
        where = frame.f_code.co_filename, frame.f_lineno
        return warnings.warn_explicit(message, category, *where, scope.get("__name__", "<cell>"), registry)
