"""The span of one traced run: whatever ends it, the user's references and functions are put back."""

import functools
import gc
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import numpy as np

from diffmagic.capture.code import builtins  # noqa: F401  (it registers its stand-ins)
from diffmagic.capture.code.rewrite import deep
from diffmagic.capture.code.spawning import threads_join
from diffmagic.capture.state.swap import Swap
from diffmagic.core import gpus, machine
from diffmagic.core.checkpoints import Checkpoints
from diffmagic.core.forms import Kind
from diffmagic.core.interrupts import deliver, interruptibly, uninterrupted
from diffmagic.core.nests import nested_items
from diffmagic.core.positions import PACKAGE, USER_FILES, spans
from diffmagic.core.tape import Tape, current_tape, using
from diffmagic.core.threads import F, Lock, state, step_turn
from diffmagic.dispatch import protocols  # noqa: F401  (gives traced values their behaviour)
from diffmagic.dispatch.bridge import boxes
from diffmagic.dispatch.escapes import assume_used, escape, opaque
from diffmagic.dispatch.registry import load_families
from diffmagic.model.findings import DiffmagicError

_MARGIN = 250  # frames of ours that may lie on top of the user's
_PATIENCE = 5.0  # seconds
_runs: list[Tape] = []  # the tapes that are being written
# A tape frees its arrays all at once, and glibc would return them to the system only to fault them in again on the next
# run. It keeps twice the largest block that has been freed, up to 32 MB, so free one. Its pages are never touched.
np.empty(4_100_000)


@contextmanager
def _alone(patient: bool) -> Iterator[None]:
    """Threads that are started in the block take turns among themselves.

    A run that has filled a queue may be waiting for this very thread, so only a `patient` one waits for long.
    """
    since, own = time.monotonic(), vars(state)

    def waiting() -> None:
        deliver()
        if not patient and time.monotonic() - since > _PATIENCE and any(tape.escapes.queued for tape in _runs):
            raise DiffmagicError(
                "A gradient can't be taken in a thread that differentiated code feeds through a queue. "
                "Start the thread in that code, or hand the work to a ThreadPoolExecutor."
            )

    with ExitStack() as stack:
        if current_tape() is not None:  # a gradient inside a gradient is one long step
            stack.enter_context(step_turn())
        else:
            inner, outer = Lock(), own.get("run_lock")
            held = state.run_lock.acquire(waiting)
            stack.callback(held.release, inner)
            stack.callback(lambda: own.update(run_lock=outer) if outer else own.pop("run_lock"))
            state.run_lock = inner
            if held.outermost:
                stack.enter_context(threads_join())
        yield


@contextmanager
def turn(patient: bool = False) -> Iterator[None]:
    """Wait until no other thread is differentiating, and hold back a first interrupt."""
    with uninterrupted(1):
        deliver()
        with _alone(patient), gpus.free_to_move():
            yield


def one_at_a_time(magic: F) -> F:
    """A magic waits for its turn, however long that takes, and can then be interrupted as usual."""

    @functools.wraps(magic)
    def call(*args: Any, **kwargs: Any) -> Any:
        with turn(patient=True):
            return interruptibly(functools.partial(magic, *args, **kwargs))

    return cast(F, call)


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause the garbage collector, which would go over a growing program again and again and find nothing."""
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
    _note_if_uncompiled()
    tape, swap = Tape(base), Swap()
    tape.workspace.capture = swap
    Checkpoints(tape)
    outer, show = (state.run, state.step_lock, state.leaks), warnings.showwarning
    with using(tape), boxes(), deep(sum(1 for _ in traceback.walk_stack(base)) + _MARGIN):
        try:
            _runs.append(tape)
            state.run, state.step_lock, state.leaks = tape, None, None
            warnings.showwarning = _Relocating(show)
            yield tape, swap
            _report_overheard(tape)
            _conclude_on_device(tape)
        except Exception:
            if tape.workspace.refusal is None:
                raise
        finally:
            with uninterrupted():
                with step_turn():
                    tape.finish()
                _runs.remove(tape)
                if isinstance(warnings.showwarning, _Relocating):
                    warnings.showwarning = show
                try:
                    swap.restore()
                    for cleanup in reversed(tape.workspace.cleanups):
                        cleanup()
                finally:
                    state.run, state.step_lock, state.leaks = outer
    if tape.workspace.refusal is not None:
        raise tape.workspace.refusal


@functools.cache
def _note_if_uncompiled() -> None:
    if not machine.COMPILED:
        note = "note: diffmagic's core isn't compiled, so loops are slow. With a C compiler, pip install builds it."
        print(note, file=sys.stderr)


def _conclude_on_device(tape: Tape) -> None:
    if gpus.are_several():
        gpus.settle_on(part for step in tape.general() for part in nested_items((step.out, step.args)))
    for position in tape.workspace.bounds.failures():
        tape.policy.relocation.discard_writes()
        where = "".join(f" at {span}: {span.source.strip()}" for span in spans(*tape.locator.decode(position))[:1])
        raise IndexError(
            f"an index was out of bounds{where}\nOn the GPU that is only found when the cell has ended, so `try` can't "
            "catch it. The cell's writes to earlier arrays were dropped."
        )


def _report_overheard(tape: Tape) -> None:
    """What another thread computes is a constant. It is likely to come back if the run has sent it work."""
    heard = dict(tape.escapes.overheard)
    sources = list(map(tape.step, heard))
    if sources and (tape.escapes.queued or any(heard.values())):
        why = "the run didn't start it\nstart the thread in the differentiated code, or use a ThreadPoolExecutor"
        assume_used(tape, escape(tape, "another thread", sources, why=why))
    elif sources:
        tape.add(opaque("another thread", Kind.SHARED), (), sources, None, False)


class _Relocating:
    """Shows a library's warning at the user's line, as it would be without the layers in between."""

    def __init__(self, show: Callable[..., None]) -> None:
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
