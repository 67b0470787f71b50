"""Holding back Ctrl-C while the notebook's state is being put right."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver an interrupt after the block, not in it."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    arrived: list[object] = []
    handler = signal.signal(signal.SIGINT, lambda *_: arrived.append(_))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived and callable(handler):
            handler(signal.SIGINT, None)
