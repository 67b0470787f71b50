"""The writes that can't be differentiated."""

from typing import NoReturn

import numpy as np

from diffmagic.core import device
from diffmagic.core.device import module_of
from diffmagic.core.forms import Key, Value
from diffmagic.core.graph import ancestors
from diffmagic.core.layout import Layout
from diffmagic.core.op import LEAF, asarray, step_of
from diffmagic.core.tape import Tape, open_tape
from diffmagic.core.values import Array, is_active
from diffmagic.model.findings import Finding, MutationError, listed


def protect(array: Array, region: Value, key: Key) -> None:
    """Refuse a write that would change a parameter."""
    for guard in array._memory.guards.near(region) if array._memory.guards else ():
        if guard.written or not device.overlap(guard.array, region):
            continue
        if region is array._value and not _touches(guard.array, region, key):
            continue
        if guard.tentative:
            guard.written = True
            continue
        alias = "" if array._value is guard.array else " through a view"
        hint = (
            f"work on a copy under a new name, as in work = {guard.name}.copy(), and write to that"
            f"; to update {guard.name} itself, do so outside the differentiated code"
        )
        message = f"this write would change the parameter {guard.name}{alias}"
        _refuse(array._tape, (guard.name,), message, "not written", hint)


def _touches(parameter: Value, target: Value, key: Key) -> bool:
    """Whether `target[key]` includes an entry of `parameter`."""

    def addresses(array: Value) -> Value:
        steps = [np.arange(n) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        return np.asarray(sum(np.ix_(*steps)) + device.address(array))

    if module_of(target) is not np or parameter.dtype != target.dtype:
        return True
    return bool(np.isin(addresses(target)[key], addresses(parameter)).any())


def check_fit(array: Array, value: Value) -> None:
    """Refuse a write of a moving value that would be cut to fit, or be read where the tape can't see."""
    have, room = np.result_type(value._value), array._value.dtype
    if array._memory.foreign:
        refuse_unfollowed(array._tape, value)
    if (have.kind == "c" and room.kind != "c") or (have.kind == "f" and room.kind not in "fc"):
        lost, dtype = ("imaginary part", "complex") if have.kind == "c" else ("fraction", "float")
        names = _parameters(value)
        message = f"this write would cut the {lost} off a value that depends on {listed(names)}"
        on_purpose = "take .real first" if have.kind == "c" else "apply np.trunc(...).astype(int) first"
        hint = f"create the array with dtype={dtype}; if the cut is meant, {on_purpose}"
        _refuse(array._tape, names, message, f"the array holds {room.name}", hint)


def check_distinct(array: Array, region: Value) -> None:
    """Refuse a write to a view that shows an entry twice, since only NumPy knows which value lands there."""
    if type(region) in device.MODULES and Layout(region, region).repeats():
        hint = "write to the array that the view was made from, or add to it with np.add.at"
        _refuse(array._tape, (), "this view shows some entries more than once", "not written", hint)


def refuse_unfollowed(tape: Tape, value: Value) -> NoReturn:
    names = _parameters(value)
    message = f"a value that depends on {listed(names)} would land where it can't be followed"
    hint = "write into a copy made in the differentiated code: own = np.array(buffer)"
    _refuse(tape, names, message, "this array belongs to code that isn't traced", hint)


def _parameters(value: Value) -> tuple[str, ...]:
    steps = ancestors(open_tape(), [step_of(value if is_active(value) else asarray(value))])
    return tuple(sorted({step.args[0] for step in open_tape().events if step.op is LEAF and step in steps}))


def _refuse(tape: Tape, names: tuple[str, ...], message: str, label: str, hint: str) -> NoReturn:
    tape.refuse(MutationError(Finding("mutation", "error", names, message, hint, label, tape.here())))
