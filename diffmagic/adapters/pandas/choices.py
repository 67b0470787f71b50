"""Choices by plain values, as a recording for replay needs them: each is guarded, or the recording is refused."""

from typing import Any

import numpy as np

from diffmagic.core.nests import plain
from diffmagic.core.op import decide
from diffmagic.core.tape import open_tape
from diffmagic.core.values import is_active
from diffmagic.dispatch.whole import refuse


def is_recording() -> bool:
    return open_tape().policy.departs()


def unrecordable(why: str) -> None:
    if is_recording():
        raise refuse(why)


def missing(x: Any) -> Any:
    """The plain mask of the NaNs in `x`. A replay checks that they are in the same places."""
    if not (is_active(x) and is_recording()):
        return np.isnan(plain(x))
    if np.isinf(plain(x)).any():  # the NaN of inf - inf would pass for a gap that every replay has
        unrecordable("a table with infinite entries can't be recorded")
    return decide(np.isnan(x))
