"""Which run each thread belongs to, and how the threads of one run take turns."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TYPE_CHECKING, Any, TextIO, TypeVar, cast

if TYPE_CHECKING:
    from diffmagic.core.tape import Step, Tape

F = TypeVar("F", bound=Callable[..., Any])
R = TypeVar("R")


class Lock:
    """A lock for a thread and the threads that it starts.

    A holder may wait for threads that it has started, so those share an inner lock instead. When the holder
    lets go, the inner lock is `merged` into the outer one.
    """

    def __init__(self, outermost: bool = False) -> None:
        self._lock = threading.Lock()
        self._merged: Lock | None = None
        self.outermost = outermost

    def acquire(self, waiting: Callable[[], None] = lambda: None) -> "Lock":
        """Returns the lock to release. `waiting` is called now and then, and may raise."""
        while not self._lock.acquire(timeout=0.05):
            waiting()
        if self._merged is None:
            return self
        self._lock.release()
        return self._merged.acquire(waiting)

    def attempt(self, function: Callable[..., R], *args: Any) -> R | None:
        """Call a function that starts no threads, if the lock is free."""
        if not self._lock.locked():
            with self._lock:
                if self._merged is None:
                    return function(*args)
        return None

    def release(self, inner: "Lock | None") -> None:
        try:
            if inner is not None:
                with inner._lock:
                    inner._merged = self
        finally:
            self._lock.release()


class _State(threading.local):
    run: "Tape | None" = None  # the run that this thread belongs to, even if it is now computing plain values
    leaks: "list[Step] | None" = None  # the steps whose values were made plain during the current foreign call
    package: Any = None  # while an installed package's code runs: the journal of that call, or that it is plain
    step_lock: Lock | None = None  # to take before a step. None while it is held, or if the run has one thread
    run_lock = Lock(True)  # to take before a run, since references and code are swapped for the whole process
    silent = False  # what it prints is discarded


state = _State()


def _after_fork() -> None:
    if state.run is not None:
        state.run.running = False
    vars(state).clear()
    _State.run_lock = Lock(True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def in_turn(function: F) -> F:
    """While `function` runs, the run's other threads record nothing."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if state.step_lock is None else with_turn(function, *args, **kwargs)

    return cast(F, call)


def with_turn(function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    with step_turn():
        return function(*args, **kwargs)


def is_member(tape: "Tape") -> bool:
    """Whether this thread belongs to a run, and `tape` is still being recorded."""
    return tape.running and state.run is not None and state.run.running


@contextmanager
def step_turn() -> Iterator[None]:
    mine = state.step_lock
    if mine is None:
        yield
        return
    held = mine.acquire()
    try:
        state.step_lock = None
        yield
    finally:
        inner, state.step_lock = state.step_lock, mine
        held.release(inner)


class _Muted:
    """A stream that drops what silent threads write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> Any:
        return len(text) if state.silent else self._stream.write(text)

    def writelines(self, lines: Any) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def muted() -> Iterator[None]:
    """Discard what this thread prints in the block, and what the threads that it starts print."""
    before = state.silent
    try:
        state.silent = True
        with redirect_stdout(_Muted(sys.stdout)), redirect_stderr(_Muted(sys.stderr)):
            yield
    finally:
        state.silent = before
