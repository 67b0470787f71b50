"""Recording the steps that long loops are made of. Each function is `Op.run` and `Tape.add`, cut down to one case."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from diffmagic.core import op as ops
from diffmagic.core.op import Op, read
from diffmagic.core.tape import FLOAT64, LIMITS, SCALAR_LIKES, Step, state
from diffmagic.core.values import Array, Memory, Scalar, wrap
from diffmagic.dispatch.registry import UFUNCS

_getframe, _ndarray = sys._getframe, np.ndarray


def scalar_operator(func: Any, ufunc: Any, swapped: bool, general: Callable[..., Any]) -> Callable[..., Any]:
    """An arithmetic operator of traced numbers. `general` takes the cases that aren't between two numbers."""

    def operate(self: Any, other: Any) -> Any:
        tape, mine, kind = self._tape, self._step, type(other)
        if tape is not state.tape or state.step_lock is not None:
            return general(self, other)
        if kind is Scalar and other._tape is tape:
            theirs, other = other._step, other._value
            live = mine.live or theirs.live
        elif kind in SCALAR_LIKES:
            theirs, live = None, mine.live
        else:
            return general(self, other)
        step = Step()
        if swapped:
            step.args, step.parents = (other, self._value), (theirs, mine)
            out = step.out = func(other, self._value)
        else:
            step.args, step.parents = (self._value, other), (mine, theirs)
            out = step.out = func(self._value, other)
        step.op, step.like, step.live = UFUNCS[ufunc], SCALAR_LIKES[type(out)], live
        step.options = step.grad = None
        frame = _getframe(1)
        step.offset = frame.f_lasti if frame is tape.frame else tape.locate(frame)
        step.context = tape.context
        steps = tape.steps
        steps.append(step)
        if len(steps) > LIMITS.steps:
            tape.check_size()
        result = Scalar()
        result._value, result._tape, result._step = out, tape, step
        return result

    return operate


def short_step(op: Any, func: Any, operands: tuple[Any, ...]) -> Any:
    """A smooth step with a rule for each operand, on numbers and short host arrays. None if it is another case.

    The caller is an operator or a hook, which the user's code has called.
    """
    tape = state.tape
    if tape is None or tape.device is not None or state.step_lock is not None:
        return None
    values, parents, live, active = [], [], False, None
    for operand in operands:
        kind = type(operand)
        if kind is Array:
            value, memory = operand._value, operand._memory
            if (
                operand._tape is not tape
                or type(value) is not _ndarray
                or value.size >= ops.KEEP_BELOW
                or memory.foreign
            ):
                return None
            parent = operand._step if operand._version == memory.version else read(operand)
        elif kind is Scalar and operand._tape is tape:
            value, parent = operand._value, operand._step
        elif kind in SCALAR_LIKES:
            value, parent = operand, None
        else:
            return None
        values.append(value)
        parents.append(parent)
        if parent is not None:
            active, live = parent, live or parent.live
    if active is None:
        return None
    out = func(*values)
    op = op if type(op) is Op else op.chosen(*values)
    for operand in operands:
        if type(operand) is Array:
            operand._memory.used = True
            operand._memory.count(tape)
    if type(out) is not _ndarray or out.dtype is not FLOAT64 or out.size >= ops.KEEP_BELOW:
        step = tape.add(op, values, parents, out, live)
        op.save(tape, step, operands, ())
        return wrap(tape, out, step)
    step, like = Step(), active.like
    step.op, step.args, step.parents, step.out, step.live = op, values, parents, out, live
    step.like = like if like[0] == out.shape and like[1] is FLOAT64 else (out.shape, FLOAT64, np)
    step.options = step.grad = None
    frame = _getframe(2)
    step.offset = frame.f_lasti if frame is tape.frame else tape.locate(frame)
    step.context = tape.context
    tape.steps.append(step)
    tape.bytes += out.nbytes
    if len(tape.steps) > LIMITS.steps or tape.bytes > tape.allowance:
        tape.check_size()
    result = Array()
    result._value, result._tape, result._memory = out, tape, Memory(out, step)
    result._memory.counted = True
    result._path, result._version, result._step = (), 0, step
    return result
