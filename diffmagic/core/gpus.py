"""With several GPUs: our own work goes to the one that holds the run's arrays, and the user's code keeps its own."""

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from diffmagic.core.device import MODULES, cupy_loaded, module_of
from diffmagic.model.findings import DiffmagicError


class _Choice(threading.local):
    depth = 0  # of the blocks in which `settle_on` may change the current GPU
    users: Any = None  # the GPU that was current before it did


_choice = _Choice()


@contextlib.contextmanager
def free_to_move() -> Iterator[None]:
    """Afterwards, the current GPU is the user's again."""
    try:
        _choice.depth += 1
        yield
    finally:
        _choice.depth -= 1
        if not _choice.depth and _choice.users is not None:
            _choice.users.use()
            _choice.users = None


def are_several() -> bool:
    cupy = sys.modules["cupy"] if cupy_loaded() else None
    return cupy is not None and bool(cupy.cuda.is_available()) and cupy.cuda.runtime.getDeviceCount() > 1


def settle_on(values: Iterable[Any]) -> None:
    """Make the GPU of these plain values the current one."""
    if not (_choice.depth and are_several()):
        return
    found = {value.device.id: value.device for value in values if module_of(value) is not np}
    if len(found) > 1:
        raise DiffmagicError(
            f"The arrays are on the GPUs {sorted(found)}, and a gradient can use only one. Copy them to one first: "
            f"with cupy.cuda.Device({min(found)}): x = cupy.asarray(x)."
        )
    for gpu in found.values():
        _choice.users = _choice.users or sys.modules["cupy"].cuda.Device()
        gpu.use()


def as_the_user() -> contextlib.AbstractContextManager[Any]:
    """For running the user's code."""
    return _choice.users or contextlib.nullcontext()


def beside(*values: Any) -> contextlib.AbstractContextManager[Any]:
    """For work on some arrays at any other time."""
    found = (value.device for value in values if MODULES.get(type(value), np) is not np)
    return next(found, contextlib.nullcontext())
