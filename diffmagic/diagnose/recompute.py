"""Going over a tape with all its values, the dropped ones too, and with each array as it was at the time."""

import bisect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from diffmagic.core.buffers import Buffer
from diffmagic.core.device import MODULES
from diffmagic.core.forms import Kind
from diffmagic.core.interrupts import deliver, uninterrupted
from diffmagic.core.op import READ
from diffmagic.core.rewinding import Rewind
from diffmagic.core.tape import Step, Tape, using


def filled(tape: Tape, start: int, end: int, backward: bool = True) -> Iterator[tuple[int, int]]:
    """The tape's `pieces`, in which every step has its arguments and its result."""
    if tape.policy.lean and not tape.running:  # all its values at once might not fit
        tape.checkpoints.close()
    elif tape.filled < end:
        _walk(tape, max(tape.filled, tape.sealed), tape.size, _fill, False)
        tape.filled = tape.size
    yield from tape.pieces(start, end, backward, True)


def as_they_were(tape: Tape, rows: list[int], look: Callable[[Step], Any]) -> Iterator[list[Any]]:
    """What `look` makes of some rows that have kept their arguments, in order, and a list for each piece."""
    done = 0
    while done < len(rows):
        cuts = tape.checkpoints.cuts if tape.sealed and not tape.running else [0, tape.size]
        piece = bisect.bisect(cuts, rows[done])
        for _, last in tape.pieces(rows[done], cuts[min(piece, len(cuts) - 1)], False, True):
            rewind, found, until = Rewind(tape), [], bisect.bisect_left(rows, last)
            try:
                if any(type(arg) in MODULES for row in rows[done:until] for arg in tape.step(row).args):
                    rewind.back(rows[done], last, False)
                for row in rows[done:until]:
                    rewind.forth(row)
                    found.append(look(tape.step(row)))
            finally:
                with uninterrupted():
                    rewind.forth(tape.size)
            done = until
            yield found


def revisit(tape: Tape, visit: Callable[[Step], None]) -> None:
    """Show each step to `visit`, from the first to the last."""
    for first, last in filled(tape, 0, tape.size, False):
        within(tape, first, last, visit)


def within(tape: Tape, first: int, last: int, visit: Callable[[Step], None]) -> None:
    """The same for one of the pieces."""
    _walk(tape, first, last, visit, True)


def _walk(tape: Tape, first: int, last: int, visit: Callable[[Step], None], bare: bool) -> None:
    rewind = Rewind(tape)
    try:
        with using(None), np.errstate(all="ignore"):
            rewind.back(first, last if tape.sealed >= last else tape.size)
            for row in range(first, last):
                if bare or tape.is_general(row):
                    deliver()
                    rewind.forth(row)
                    visit(tape.step(row))
    finally:
        with uninterrupted():
            rewind.forth(tape.size)


def _fill(step: Step) -> None:
    if step.op.kind is not Kind.SMOOTH:
        return
    if not step.op.structural:
        if any(arg is None for arg in step.args):
            pairs = zip(step.args, step.parents, strict=True)
            step.args = [parent.out if arg is None and parent is not None else arg for arg, parent in pairs]
        if step.out is None and step.like is not None:
            step.out = step.op.forward(*step.args, **(step.options or {}))
    elif step.op is READ and step.out is None:
        memory, (path, key) = step.tape.step(step.parent(0)), step.args
        found = Buffer(memory.out).at(path, memory.like)[0]
        step.out = (found if key is None else found[key]).copy()
