"""The check of `replayable`: a recording for replay must not depend on the values that it was made at.

A rule or an op without the flag is recorded as one step, so any difference is the fault of one that has it.
"""

import sys

import numpy as np

from diffmagic.core.forms import Kind, like
from diffmagic.core.layout import Layout
from diffmagic.core.leaves import argument
from diffmagic.core.nests import nested_items
from diffmagic.core.op import DECIDE, LEAF, PICK, READ, WRITE, snapshot, step_of
from diffmagic.diagnose.recompute import revisit
from diffmagic.dispatch.routing import callback
from diffmagic.dispatch.whole import NotReplayable
from diffmagic.run.recording import recording

RUNNABLE = (Kind.SMOOTH, Kind.FLAT, Kind.STOP)


def record(function, values):
    """The tape of the function, or None if it is refused."""
    try:
        with recording(sys._getframe()) as (tape, _):
            tape.policy.compiling = tape.policy.replay_only = True
            result = callback(function)(*(argument("", value)[1] for value in values))
            for part in nested_items(result):
                step_of(part)  # a view gets its step once it is used
    except NotReplayable:
        return None
    return tape


def left_in_place(step):
    """What remains of a constant memory after a write."""
    write = step.options
    written = np.copy(write.target[write.key])
    write.target[write.key] = write.old if write.add else 0
    left = step.out.copy()
    write.target[write.key] = written
    return left


def constants(step):
    """What a replay keeps of a step."""
    parents = [step.parent(k) for k in range(step.count)]
    if step.op is WRITE:
        write = max(parents) >= 0 and step.options  # any other only undoes one, and isn't replayed
        kept = write and (write.add, parents[0] < 0 and left_in_place(step), parents[1] < 0 and write.value)
        return step.op.name, parents, step.args, kept
    if step.op in (LEAF, PICK, READ) or step.op.kind not in RUNNABLE:
        return step.op.name, parents, step.args
    options = {key: option for key, option in (step.options or {}).items() if key != "like"}
    given = [arg for arg, parent in zip(step.args, parents, strict=False) if parent < 0]
    return step.op.name, parents, step.op.replayable and step.like and step.like[:2], given, options, step.op.moves


def outcome(step):
    """What may differ and end a replay: a decision, or the form of what a whole call gave."""
    decided = step.parents[0].out if step.op is DECIDE else step.out if step.decides else None
    whole = step.like and not (step.op.replayable or step.op in (READ, WRITE))
    return decided, whole and (step.like[:2], getattr(step.out, "strides", ()))


def same(a, b):
    if isinstance(a, dict):
        return isinstance(b, dict) and same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return isinstance(b, list | tuple) and len(a) == len(b) and all(map(same, a, b))
    if type(a) is Layout:
        fields = ("length", "offset", "part", "root", "shape", "strides")
        return type(b) is Layout and all(getattr(a, name) == getattr(b, name) for name in fields)
    if like(a) is not None:
        return like(b) is not None and np.array_equal(a, b, equal_nan=True)
    return callable(a) or (same(vars(a), vars(b)) if hasattr(a, "__dict__") and a is not b else a == b)


def check_replay(function, values):
    """Record at `values`, and again with their entries reversed and shrunk, which keeps most within their domains."""
    others = [np.flip(value).copy() * 0.9 for value in values]
    try:
        function(*snapshot(others))
    except (ArithmeticError, ValueError):
        others = [value * 0.9 for value in values]
    first, second = record(function, values), record(function, others)
    if first is None or second is None:
        return
    expected, parted = [], []
    revisit(first, lambda step: expected.append((step.op, step.options, snapshot((constants(step), outcome(step))))))

    def compare(step):
        if parted:
            return
        op, options, (kept, decided) = expected[step.index]
        assert same(kept, constants(step)), f"{op.name} isn't replayable: {kept} became {constants(step)}"
        if op.kind in RUNNABLE and op.forward is not step.op.forward and step.args and step.like:  # a closure
            np.testing.assert_allclose(op.forward(*step.args, **(options or {})) * 1.0, step.out * 1.0, 1e-9, 1e-12)
        if not same(decided, outcome(step)):  # a guard fails here, so the rest would be recorded anew
            parted.append(step)

    revisit(second, compare)
    assert parted or first.size == second.size
