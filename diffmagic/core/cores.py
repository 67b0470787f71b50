"""Sharing out tasks that release the interpreter's lock."""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any


@functools.cache
def _pool(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return concurrent.futures.ThreadPoolExecutor(thread_name_prefix="diffmagic")


def share(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """The results for all the items, in no fixed order. Each thread takes the next item when it is free."""
    from numba import config

    waiting = iter(items)

    def work() -> list[Any]:
        return list(map(function, waiting))

    helpers = min(len(items), config.NUMBA_NUM_THREADS) - 1  # type: ignore[attr-defined]
    futures = [_pool(os.getpid()).submit(work) for _ in range(helpers)]
    try:
        mine = work()
    finally:
        theirs = [result for future in futures if not future.cancel() for result in future.result()]
    return mine + theirs
