"""Questions about the end of the tape, answered from its columns, since most rows have no object."""

import re

import numpy as np

from diffmagic.core.forms import Kind
from diffmagic.core.scalars import CODES
from diffmagic.core.tape import Step, open_tape

_WRAPPING = (np.remainder, np.fmod)
KINKED = (np.maximum, np.minimum, np.fmax, np.fmin, np.absolute, np.fabs, np.clip)
_KINK_CODES = re.compile(b"[%s]" % re.escape(bytes(CODES[function] for function in KINKED if function in CODES)))


def _general(start: int) -> list[Step]:
    """The steps from `start` on that aren't bare rows."""
    found = []
    for step in reversed(open_tape().table):
        if type(step) is Step:
            if step.index < start:
                break
            found.append(step)
    return found


def inputs(start: int) -> list[Step]:
    """The earlier steps that those from `start` on have read."""
    tape = open_tape()
    further = [step.parent(k) for step in _general(start) if step.count > 2 for k in range(2, step.count)]
    rows = np.concatenate([tape.column("lefts")[start:], tape.column("rights")[start:], np.array(further, np.intc)])
    return [tape.step(row) for row in sorted(set(rows[rows < start].tolist())) if row >= 0]


def is_formula(start: int) -> bool:
    """Whether the steps from `start` on are all smooth, with rules that choose nothing by plain values."""
    kinds = open_tape().column("kinds")[start:]
    ops = {step.op for step in _general(start)}
    steady = all(op.structural or (op.replayable and not op.numeric and op.forward not in _WRAPPING) for op in ops)
    return steady and bool(np.all((kinds == Kind.SMOOTH) | (kinds == Kind.LEAF)))


def tests(start: int, kinks: bool = False) -> list[Step]:
    """The comparisons, roundings and remainders of moving values from `start` on, in order.

    With `kinks`, the maxima, minima and absolute values too.
    """
    tape = open_tape()
    functions = _WRAPPING + KINKED if kinks else _WRAPPING
    found = [step for step in _general(start) if step.op.forward in functions]
    if bytes(tape.kinds[start : tape.size]).strip(b"\0"):
        found += tape.flat(start, tape.size)
    if kinks and _KINK_CODES.search(codes := tape.codes[start : tape.size]):
        found += [tape.step(start + match.start()) for match in _KINK_CODES.finditer(codes)]
    if not found:
        return found
    found.sort(key=lambda step: step.index)
    return [step for step in found if any(tape.is_live(step.parent(k)) for k in range(step.count))]
