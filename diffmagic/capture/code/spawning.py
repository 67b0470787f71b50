"""Work that a run hands to other threads and processes. A thread joins the run; a process can't."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from types import FunctionType, MethodType
from typing import Any

from diffmagic.capture.state.walk import Walk
from diffmagic.core.forms import Function
from diffmagic.core.nests import nested_items, nested_map, plain
from diffmagic.core.tape import current_tape, open_tape, using
from diffmagic.core.threads import Lock, in_turn, state
from diffmagic.dispatch.escapes import assume_used, escape, gather
from diffmagic.dispatch.foreign import answering, call_foreign
from diffmagic.dispatch.registry import home, identify, name_of
from diffmagic.dispatch.routing import callback

_POOL_METHODS = ("apply_async", "imap", "imap_unordered", "map", "map_async", "starmap", "starmap_async")
_ELSEWHERE = (
    "another process computes with plain numbers\n"
    "use threads (concurrent.futures.ThreadPoolExecutor), or spread batches over processes with --over and --cluster"
)


def enlisted(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, to be called in another thread as part of what this thread is doing."""
    tape = current_tape()
    if tape is not None:
        tape.shared, state.step_lock = True, state.step_lock or Lock()
    inherited = vars(state) | {"leaks": None, "package": None}

    def call(*args: Any, **kwargs: Any) -> Any:
        own = vars(state)
        before = dict(own)
        try:
            own.clear()
            own.update(inherited)
            with using(tape):
                return function(*args, **kwargs)
        finally:
            own.clear()
            own.update(before)

    return call


def _inside() -> bool:
    return "run_lock" in vars(state)


@functools.cache
def _starting(start: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(start)
    def started(thread: Any) -> None:
        # A pool's thread outlives its tasks, and each of those joins for itself.
        if _inside() and sys._getframe(1).f_globals.get("__name__") != ThreadPoolExecutor.__module__:
            if callable(target := getattr(thread, "_target", None)):
                thread._target = callback(target)
            own, run = vars(thread).get("run"), enlisted(callback(thread.run))

            def once() -> None:
                vars(thread).update(run=own) if own else vars(thread).pop("run")
                run()

            thread.run = once
        start(thread)

    return started


@functools.cache
def _submitting(submit: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(submit)
    def submitted(pool: object, /, *args: Any, **kwargs: Any) -> Any:
        if _inside() and args:
            args = (enlisted(callback(args[0])), *args[1:])
        elif _inside() and "func" in kwargs:
            kwargs["func"] = enlisted(callback(kwargs["func"]))
        return submit(pool, *args, **kwargs)

    return submitted


@contextlib.contextmanager
def threads_join() -> Iterator[None]:
    """While this is open, a thread or a pool's task inherits the state of the thread that starts it."""
    patches: list[Any] = [(threading.Thread, "start", _starting), (ThreadPoolExecutor, "submit", _submitting)]
    if pools := sys.modules.get("multiprocessing.pool"):
        patches += [(pools.ThreadPool, name, _submitting) for name in _POOL_METHODS]
    with contextlib.ExitStack() as stack:
        for cls, name, patch in patches:
            stack.callback(*((setattr, cls, name, vars(cls)[name]) if name in vars(cls) else (delattr, cls, name)))
            setattr(cls, name, patch(getattr(cls, name)))
        yield


def route(func: Function) -> Callable[..., Any] | None:
    """What to call in place of `func`, if it hands work to a thread or a process."""
    receiver, pools = identify(func)[1], sys.modules.get("multiprocessing.pool")
    threaded = (ThreadPoolExecutor, pools.ThreadPool) if pools else (ThreadPoolExecutor,)
    if isinstance(receiver, threaded) or any(func is pool for pool in threaded):
        return func
    if isinstance(receiver, Executor) or home(func).startswith(("multiprocessing.", "concurrent.futures.process")):
        return func if home(func).startswith("multiprocessing.dummy") else functools.partial(_call_elsewhere, func)
    if home(func) in ("queue", "_queue") and name_of(func).startswith("put"):
        open_tape().escapes.queued = True
    return None


class _Reached(Walk):
    def __init__(self) -> None:
        super().__init__()
        self.values: list[Any] = []

    def convert(self, value: object) -> Any:
        self.values.append(value)
        return value

    def opens(self, value: object) -> bool:
        self.values.append(value)
        return True


def _call_elsewhere(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The functions go as they are, so that they can be pickled. All that they can read counts as escaped."""
    args = nested_map(lambda item: list(item) if _is_lazy(func, item) else item, args)
    _note_escape(func, (args, kwargs))
    result = func(*plain(args), **plain(kwargs))
    if current_tape() is None:  # a pool's thread may outlive the run
        return result
    return call_foreign(answering(func, result), (), {})


def _is_lazy(func: Function, item: object) -> bool:
    """Whether `item` is an iterator that the call would use up anyway."""
    return isinstance(item, Iterator) and name_of(func) in ("map", "map_async", "starmap", "starmap_async")


@in_turn
def _note_escape(func: Function, given: object) -> None:
    tape, reached = current_tape(), _Reached()
    if tape is not None:
        code = [item for item in nested_items(given) if type(item) in (FunctionType, MethodType)]
        reached.reach([given, identify(func)[1] if name_of(func) == "start" else None, *map(callback, code)])
        if sources := gather(tape, reached.values)[0]:
            assume_used(tape, escape(tape, name_of(func), sources, why=_ELSEWHERE))
