"""The masks that a replay must watch. One that holds everywhere or nowhere has shown no jump or special case yet."""

import math
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.tape import Step, Tape
from diffmagic.diagnose.jumps import FEWEST
from diffmagic.diagnose.recompute import as_they_were
from diffmagic.diagnose.thresholds import has_tolerance, height, moves


def uniform_masks(tape: Tape) -> dict[int, Any]:
    """Their values, by row. In a loop, the first and the last turn stand for the others."""
    ends: dict[object, list[Step]] = {}
    for step in filter(moves, tape.events):
        size = math.prod(step.like[0]) if step.like and not step.decides else 0
        if size and (has_tolerance(step) or (height(step) and size >= FEWEST)):
            ends.setdefault(step.place, [step])[1:] = [step]
    rows = sorted({step.index for steps in ends.values() for step in steps})
    masks = [mask for piece in as_they_were(tape, rows, _if_uniform) for mask in piece]
    return {row: mask for row, mask in zip(rows, masks, strict=True) if mask is not None}


def _if_uniform(step: Step) -> Any:
    mask = step.op.forward(*step.args, **step.options or {})
    return mask if np.ptp(np.asarray(device.to_host(mask), float)) == 0 else None
