"""The order in which a replay goes over its turns, so that what they save for the backward pass stays within budget."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from diffmagic.core import limits
from diffmagic.core.schedule import stride

_FEWEST = 4  # checkpoints, whatever the budget

# A sweep over the turns from one to another, or a checkpoint's number and the turn that it is taken before.
Action = tuple[Literal["forward", "saving", "last", "backward", "store", "load"], int, int]


class Reversal:
    """Cuts the turns into pieces whose frames are held together, given the bytes of each frame and of a checkpoint.

    `offsets` says where each turn's frame is among the `size` bytes of those.
    """

    def __init__(self, frames: np.ndarray, state: int) -> None:
        totals, room = np.concatenate([[0], np.cumsum(frames)]), limits.budget() * 3 // 4
        total = int(totals[-1])
        most = total if total <= room else min(max(math.isqrt(total * state), room // 16), room // 2)
        self._cuts = [0]
        while self._cuts[-1] < len(frames) or len(self._cuts) < 2:
            end = int(np.searchsorted(totals, totals[self._cuts[-1]] + most, "right")) - 1
            self._cuts.append(min(max(end, self._cuts[-1] + 1), len(frames)))
        self.offsets = totals[:-1] - totals[self._cuts[:-1]].repeat(np.diff(self._cuts))
        self.size, self.pieces = int(np.diff(totals[self._cuts]).max()), len(self._cuts) - 1
        self.checkpoints = min(max((room - self.size) // max(state, 1), _FEWEST), self.pieces - 1)

    def actions(self) -> Iterator[Action]:
        cuts, held = self._cuts, [0]  # the pieces that have checkpoints
        if self.pieces > 1:
            yield "store", 0, 0
        for piece in reversed(range(self.pieces)):
            held = [each for each in held if each <= piece]
            at = held[-1]
            if piece < self.pieces - 1:
                yield "load", len(held) - 1, cuts[at]
            while at < piece:
                onward = at + stride(piece - at + 1, self.checkpoints - len(held))
                yield "forward", cuts[at], cuts[onward]
                if (at := onward) < piece:
                    yield "store", len(held), cuts[at]
                    held.append(at)
            yield "saving", cuts[piece], cuts[piece + 1]
            if piece == self.pieces - 1:
                yield "last", cuts[-1], cuts[-1] + 1
            yield "backward", cuts[piece], cuts[piece + 1]
