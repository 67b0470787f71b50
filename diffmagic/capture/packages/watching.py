"""A package's call that runs as it was written may still write to an array that an earlier step has read."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from diffmagic.capture.packages.search import inside
from diffmagic.core import device
from diffmagic.core.adoption import adopt, adopt_held, bare
from diffmagic.core.device import MODULES
from diffmagic.core.packages import is_array_subclass
from diffmagic.core.relocation import memory_of, require_host
from diffmagic.core.tape import Tape
from diffmagic.core.values import Array, is_array
from diffmagic.dispatch.foreign import log_change


@contextlib.contextmanager
def watching(tape: Tape, name: str, given: object) -> Iterator[Callable[[object], None]]:
    """Log the block's writes to the arrays inside `given`. Gives a function that the call's results must pass."""
    held = [(type(x), bare(x)) for x in inside(given, {}) if type(x) in MODULES or is_array_subclass(type(x))]
    relocation, watched = tape.policy.relocation, []
    for kind, array in held:
        copied = relocation is not None and relocation.has_copied(array)
        used = kind in MODULES and (memory := memory_of(tape, array)) is not None and memory.used
        if (copied or used) and is_array(array) and device.writeable(array):
            watched.append((kind, array, array.copy(), copied))

    def keep(result: object) -> None:
        if type(result) is Array and any(memory_of(tape, array) is result._memory for _, array in held):
            adopt_held(result)

    try:
        yield keep
    finally:
        for kind, array, before, copied in watched:
            if not copied:
                log_change(tape, adopt(array), before, name, [])
            elif not np.array_equal(array, before, equal_nan=True):  # the run's copy is out of date
                require_host(tape, kind)
