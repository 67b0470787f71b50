"""Marks: steps that only watch a value, and the gradient that comes back to it."""

import numpy as np

from diffmagic.core.device import MODULES
from diffmagic.core.forms import Kind, Value, like
from diffmagic.core.layout import path_of
from diffmagic.core.nests import plain
from diffmagic.core.op import Op, step_of
from diffmagic.core.tape import open_tape
from diffmagic.core.values import Array, copied, is_active, is_traced

MARK = Op("mark", lambda *_: None, kind=Kind.MARK, structural=True)


def watch(label: object, value: Value) -> None:
    """Note `value` under `label`. The step has `args` (path, label) and a copy of the value as its options."""
    if type(value) is tuple and value and all(is_traced(part) or like(part) for part in value):
        for i, part in enumerate(value):
            watch((label, i) if type(label) is int else f"{label}[{i}]", part)
        return
    raw = plain(value) if is_traced(value) else value
    if like(raw) is None:
        return
    parent, path = None, ()
    if is_active(value) and type(value) is Array:
        memory = value._memory
        parent, path = value._tape.step(memory.row), path_of(value)
        memory.version += not memory.guards  # views that were read before the mark must be read again after it
    elif is_active(value):
        parent = step_of(value)
    open_tape().add(MARK, (path, label), (parent,), None, False, _outline(raw))


def _outline(value: Value) -> Value:
    """A scalar as it is, and an array as its shape and range."""
    if type(value) not in MODULES or value.ndim == 0:
        return copied(value)
    if value.size == 0:
        return (value.shape,)
    sizes = abs(value) if value.dtype.kind == "c" else value
    return value.shape, np.min(sizes), np.max(sizes)
