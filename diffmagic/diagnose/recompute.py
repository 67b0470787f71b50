"""Going forward over a tape with each array as it was at the time, and filling in the values that were dropped."""

from collections.abc import Callable
from typing import Any

import numpy as np

from diffmagic.core.buffers import Buffer
from diffmagic.core.forms import REAL, Kind
from diffmagic.core.indexing import entries
from diffmagic.core.interrupts import deliver, uninterrupted
from diffmagic.core.op import READ, WRITE
from diffmagic.core.tape import Step, Tape, using


def revisit(tape: Tape, visit: Callable[[Step], None] | None = None) -> None:
    """Restore every step's arguments and result, and show each step to `visit`."""
    undone: list[tuple[Any, Any]] = []
    # Bare arithmetic drops nothing and writes nothing.
    steps = [tape.step(row) for row in range(tape.size) if visit or tape.is_general(row) or tape.is_write(row)]
    try:
        with using(None), np.errstate(all="ignore"):
            for step in reversed(steps):
                if step.op is WRITE and (record := step.options) is not None:
                    undone.append((record, entries(record.target, record.key)))
                    record.target[record.key] = record.old
            for step in steps:
                deliver()
                if step.op is WRITE and step.options is not None:
                    step.options.target[step.options.key] = undone[-1][1]
                    undone.pop()
                elif step.like is REAL and step.op.elementwise:
                    pass  # numbers are never dropped
                elif step.like is not None and step.op.kind is Kind.SMOOTH and step.like[0]:
                    _fill(step)
                elif not step.op.structural and step.op.kind is Kind.SMOOTH:
                    _fill_arguments(step)
                if visit is not None:
                    visit(step)
    finally:
        with uninterrupted():
            for record, values in reversed(undone):
                record.target[record.key] = values


def _fill_arguments(step: Step) -> None:
    if any(arg is None for arg in step.args):
        pairs = zip(step.args, step.parents, strict=True)
        step.args = [parent.out if arg is None and parent is not None else arg for arg, parent in pairs]


def _fill(step: Step) -> None:
    if not step.op.structural:
        _fill_arguments(step)
        if step.out is None:
            step.out = step.op.forward(*step.args, **(step.options or {}))
    elif step.op is READ and step.out is None:
        memory: Any = step.parents[0]
        path, key = step.args
        found = Buffer(memory.out).at(path, memory.like)[0]
        step.out = (found if key is None else found[key]).copy()
