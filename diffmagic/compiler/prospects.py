"""Whether to compile a run, judging by the runs before it."""

import math

import numpy as np

from diffmagic.core.tape import Tape

_BRANCHY = 200  # decisions. With this many, one is likely to go another way at other values
# The seconds that compiling takes: to begin with, for a row of a tape, for a step with arrays, and for a row of code.
_FIXED, _PER_ROW, _PER_STEP, _PER_CODE = 0.08, 1e-6, 8e-6, 6e-4
_PATIENCE = 3  # how many times as long as that the eager runs must have taken, to compile unasked


class Prospects:
    """For one kind of answer. Unless it was `asked` for, compiling adds no more than a fraction to the time so far."""

    def __init__(self, asked: bool) -> None:
        self._asked, self._spent, self._cost = asked, 0.0, math.inf
        self.quickest = math.inf  # of the eager runs
        self.wavered: int | None = None  # if the latest of those went another way than the one before: a position
        self._decisions = np.zeros(0, int)  # the position of each, doubled, plus its outcome

    def is_due(self) -> bool:
        return self._asked or self._spent >= _PATIENCE * self._cost

    def note(self, tape: Tape, seconds: float) -> bool:
        """Learn from an eager run. Returns whether a recording of it is likely to hold for the next."""
        self._spent, self.quickest = self._spent + seconds, min(self.quickest, seconds)
        if not self._asked and self._cost == math.inf:
            self._cost = _cost(tape, len(np.unique(tape.column("positions"))))
        rows = np.flatnonzero(tape.decisions())
        if len(rows) < _BRANCHY:
            self.wavered = None
            return True
        outcomes = np.where(tape.column("codes")[rows], tape.column("values")[rows], 0) != 0
        before, self._decisions = self._decisions, 2 * tape.column("positions")[rows] + outcomes
        shared = min(before.size, len(rows))
        differs = np.append(before[:shared] != self._decisions[:shared], before.size != len(rows))
        self.wavered = (
            int(self._decisions[min(differs.argmax(), len(rows) - 1)]) // 2 if shared and differs.any() else None
        )
        return not differs.any()

    def affords(self, tape: Tape, length: int) -> bool:
        """Given how many rows of code the run has turned out to need."""
        cost = _cost(tape, length)
        if self._asked or self._spent >= _PATIENCE * cost / 2:
            self._spent = 0.0
            return True
        self._cost = cost
        return False


def _cost(tape: Tape, length: int) -> float:
    return _FIXED + _PER_ROW * tape.size + _PER_STEP * len(tape.table) + _PER_CODE * length
