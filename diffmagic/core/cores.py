"""Sharing out tasks that release the interpreter's lock."""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_AVAILABLE = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_ASKED = os.environ.get("OMP_NUM_THREADS", "")
CORES = max(min(int(_ASKED) if _ASKED.isdigit() else _AVAILABLE, _AVAILABLE, 8), 1)


@functools.cache
def _pool(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return concurrent.futures.ThreadPoolExecutor(thread_name_prefix="diffmagic")


_submit = concurrent.futures.ThreadPoolExecutor.submit  # as it is outside a run, so that these tasks don't join one


def start(function: Callable[..., R], *args: Any) -> concurrent.futures.Future[R]:
    return _submit(_pool(os.getpid()), function, *args)


def share(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """The results for all the items. Each thread takes the next item when it is free."""
    waiting, results = iter(list(enumerate(items))), list[Any]([None] * len(items))

    def work() -> None:
        for i, item in waiting:
            results[i] = function(item)

    futures = [start(work) for _ in range(min(len(items), threads) - 1)]
    try:
        work()
    finally:
        for future in futures:
            if not future.cancel():
                future.result()
    return results
