"""The tape as a graph: what steps were computed from, and what depends on them."""

from collections.abc import Iterable, Iterator

import numpy as np

from diffmagic.core import machine
from diffmagic.core.forms import Kind
from diffmagic.core.tape import Step, Tape


class StepSet:
    """Some steps of a tape, as a mask over its rows."""

    def __init__(self, tape: Tape, mask: np.ndarray) -> None:
        self.tape, self.mask = tape, mask

    def __contains__(self, step: Step | None) -> bool:
        return step is not None and step.index < len(self.mask) and bool(self.mask[step.index])

    def __iter__(self) -> Iterator[Step]:
        return map(self.tape.step, np.flatnonzero(self.mask).tolist())


def ancestors(
    tape: Tape,
    steps: Iterable[Step | None],
    only_live: bool = False,
    barrier: Kind | None = None,
    also: np.ndarray | None = None,
) -> StepSet:
    """The steps, the rows in the mask `also`, and all that they were computed from.

    The search doesn't go on from a step of the kind `barrier`, nor with `only_live` from one that isn't live.
    """
    chosen = np.zeros(tape.size, bool)
    if also is not None:
        chosen[: len(also)] = also
    chosen[[step.index for step in steps if step is not None]] = True
    return StepSet(tape, _follow(tape, chosen, only_live, -1 if barrier is None else barrier))


def _follow(tape: Tape, chosen: np.ndarray, only_live: bool, barrier: int) -> np.ndarray:
    marks = memoryview(chosen.view(np.uint8))  # type: ignore[arg-type]
    for index in range(len(marks) - 1, -1, -1):
        if marks[index] and tape.kinds[index] != barrier and (tape.is_live(index) or not only_live):
            for k in range(_count(tape, index)):
                if _parent(tape, index, k) >= 0:
                    marks[_parent(tape, index, k)] = 1
    return chosen


def descendants(tape: Tape, steps: list[Step], end: int) -> StepSet:
    """The steps, and the smooth ones before `end` that are computed from them."""
    chosen = np.zeros(tape.size, bool)
    chosen[[step.index for step in steps]] = True
    marks = memoryview(chosen.view(np.uint8))  # type: ignore[arg-type]
    for index in range(min(end, tape.size)):
        for k in range(0 if tape.kinds[index] else _count(tape, index)):
            if _parent(tape, index, k) >= 0 and marks[_parent(tape, index, k)]:
                marks[index] = 1
    return StepSet(tape, chosen)


def lifeless_descendants(tape: Tape, rows: list[int], end: int) -> np.ndarray:
    """A mask of some rows, and of those before `end` that are computed from them and from no moving value."""
    chosen = np.zeros(tape.size, bool)
    chosen[rows] = True
    marks = memoryview(chosen.view(np.uint8))  # type: ignore[arg-type]
    for index in range(max(min(rows, default=end), 0), min(end, tape.size)):
        if not tape.is_live(index) and (
            tape.kinds[index] == 0 or (tape.kinds[index] == Kind.FLAT and tape.is_general(index))
        ):
            for k in range(_count(tape, index)):
                if _parent(tape, index, k) >= 0 and marks[_parent(tape, index, k)]:
                    marks[index] = 1
    return chosen


def dependence(tape: Tape, start: int, end: int, leaves: list[Step], through: int) -> list[int]:
    """For each row from `start` on, the leaves that it depends on, as bits. `through` has a bit for each `Kind`."""
    bits = [0] * (min(end, tape.size) - start)
    for number, leaf in enumerate(leaves):
        bits[leaf.index - start] = pow(2, int(number))
    for index in range(start, start + len(bits)):
        if not index & 0xFFFF:
            machine.check_signals()
        for k in range(_count(tape, index) if through >> tape.kinds[index] & 1 else 0):
            if _parent(tape, index, k) >= start:
                mine, theirs = bits[index - start], bits[_parent(tape, index, k) - start]
                if mine is not theirs and theirs:
                    bits[index - start] = mine | theirs if mine else theirs
    return bits


def demote(tape: Tape, start: int, keep: int = -1) -> None:
    """The leaves from `start` on, but for the row `keep`, now count as the values that they were copied from."""
    for index in range(max(start, 0), tape.size):
        if tape.is_live(index) and index != keep:
            live = False
            for k in range(_count(tape, index)):
                live = live or tape.is_live(_parent(tape, index, k))
            if not live:
                tape.step(index).live = False


def last_uses(tape: Tape, start: int, end: int) -> np.ndarray:
    """For each row from `start` to `end`, the last of them to use it or a view of it. That may be the row itself."""
    found = np.arange(start, end, dtype=np.int32)
    last = memoryview(found)  # type: ignore[arg-type]
    for index in range(tape.check(end - 1) if start < end else -1, start - 1, -1):
        until = last[index - start] if tape.is_view(index) else index
        for k in range(_count(tape, index)):
            parent = _parent(tape, index, k)
            if parent >= start and last[parent - start] < until:
                last[parent - start] = until
    return found


def operands(tape: Tape) -> np.ndarray:
    """Which rows are the parent of another."""
    used = np.zeros(tape.size + 1, bool)  # the last entry takes the constants
    used[tape.column("lefts")] = used[tape.column("rights")] = True
    for index in range(tape.size):
        for k in range(2, _count(tape, index)):
            used[_parent(tape, index, k)] = True
    return used[:-1]


def _count(tape: Tape, index: int) -> int:
    return tape.table[tape.slots[index]].count if tape.is_general(index) else 2


def _parent(tape: Tape, index: int, k: int) -> int:
    return tape.lefts[index] if k == 0 else tape.rights[index] if k == 1 else tape.step(index).parent(k)
