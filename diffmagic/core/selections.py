"""Noting which reads and writes a computed mask chose the entries of, so that a diagnosis can weigh each entry."""

import numpy as np

from diffmagic.core.forms import Key
from diffmagic.core.op import DECIDE, PICK
from diffmagic.core.tape import Tape

_INDICES_OF = (np.nonzero, np.flatnonzero)


def selector(tape: Tape, start: int, key: Key) -> int:
    """The row of the mask behind a settled key, whose decisions are the rows from `start` on. Otherwise -1.

    The key must be the mask or its nonzero indices, and then nothing but slices.
    """
    parts = key if type(key) is tuple else (key,)
    arrays = [part for part in parts if type(part) is not slice and part is not Ellipsis]
    steps = tape.steps(start) if not tape.shared else []
    if not steps or len(steps) != len(arrays) or arrays[0] is not parts[0] or any(x.op is not DECIDE for x in steps):
        return -1
    if np.result_type(arrays[0]).kind == "b":
        return steps[0].parent(0) if len(arrays) == 1 else -1
    source = tape.step(steps[0].parent(0))
    source = tape.step(source.parent(0)) if source.op is PICK else source
    function = source.op.key[0] if type(source.op.key) is tuple else source.op.forward
    return source.parent(0) if any(function is each for each in _INDICES_OF) and source.count == 1 else -1


def note_selection(tape: Tape, row: int, mask: int, length: int) -> None:
    tape.workspace.selections[row] = mask
    tape.workspace.selected.add(length)
