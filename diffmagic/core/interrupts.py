"""Where Ctrl-C may land.

An interrupt between a change to the notebook and the start of the block that undoes it would leave the change in
place. So a run holds interrupts back, and lets them through only in the parts that take long.
"""

import _signal  # `signal` spends 20 µs a call on looking handlers up in an enum
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class _Gate(threading.local):
    """Signals reach only the main thread, so the gate of any other has no effect."""

    patience = 0.0  # how many interrupts are held back
    arrived = 0
    handler: Any = None  # the one that was in force outside


_gate = _Gate()


@contextmanager
def uninterrupted(patience: float = float("inf")) -> Iterator[None]:
    """Deliver an interrupt after the block, not in it, unless more than `patience` of them arrive."""
    before, handler = _gate.patience, _signal.getsignal(_signal.SIGINT)
    outermost = _gate.handler is None and callable(handler) and threading.current_thread() is threading.main_thread()

    def receive(number: int, frame: object) -> None:
        _gate.arrived += 1
        if _gate.arrived > _gate.patience and not _is_finalizer(frame):
            _gate.arrived = 0
            handler(number, frame)

    try:
        _gate.patience = max(before, patience)
        if outermost:
            _gate.handler = handler
            _signal.signal(_signal.SIGINT, receive)
        yield
    finally:
        try:
            if outermost and _signal.getsignal(_signal.SIGINT) is receive:  # the cell may have set its own
                _signal.signal(_signal.SIGINT, handler)
        finally:
            _gate.patience = before
            if outermost:
                _gate.handler = None
        if not before:
            deliver(handler)


def _is_finalizer(frame: Any) -> bool:
    """Python discards what these raise."""
    return frame is not None and (frame.f_code.co_name == "__del__" or frame.f_globals.get("__name__") == "weakref")


def deliver(handler: Any = None) -> None:
    """Act on an interrupt that was held back."""
    if _gate.arrived:
        _gate.arrived = 0
        (_gate.handler or handler)(_signal.SIGINT, None)


def interruptibly(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that can be abandoned at any point."""
    before = _gate.patience
    try:
        _gate.patience = 0
        deliver()
        return function(*args)
    finally:
        _gate.patience = before
