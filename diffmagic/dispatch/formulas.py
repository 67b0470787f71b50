"""Giving a library's own value the gradient of a formula that equals it."""

import math
from typing import Any

import numpy as np

from diffmagic.core import device, machine
from diffmagic.core.adoption import adopt, bare, expose
from diffmagic.core.device import MODULES, module_of
from diffmagic.core.forms import Value, like
from diffmagic.core.indexing import setitem
from diffmagic.core.nests import nested_map, plain, rebuild
from diffmagic.core.op import COPY, Op, Unsupported, fresh, is_live, step_of
from diffmagic.core.relocation import require_host
from diffmagic.core.tape import open_tape
from diffmagic.core.values import Array, is_active


def _cast(x: Value, *, like: Value) -> Value:
    """`x` in the type and dtype of `like`, an empty array or a scalar."""
    x = device.to_host(x) if module_of(like) is np else x
    if type(like) in MODULES:
        return module_of(like).array(x if like.dtype.kind == "c" else np.real(x), like.dtype)
    return type(like)(x if np.iscomplexobj(like) else np.real(x))


CAST = Op("cast", _cast, [lambda g, out, x, like: g], elementwise=True, replayable=True)

# For a value that its formula can't stand for when the step is computed again.
_COPY_ONCE, _CAST_ONCE = (
    Op(op.name, op.forward, op.rules, elementwise=True, replayable=True, once=True) for op in (COPY, CAST)
)


def tie(formula: Value, value: Value, exact: bool = False) -> Value:
    """The plain `value`, with the gradient of `formula`, which equals it more or less. Both may be nests.

    With `exact`, the value is known to be just a copy or a conversion.
    """
    if isinstance(value, tuple | list) and formula is not None:
        if len(formula) != len(value):
            raise Unsupported
        parts = [tie(a, b) for a, b in zip(formula, value, strict=True)]
        return parts if type(value) is list else rebuild(value, parts)
    if not is_active(formula):
        return nested_map(fresh, value)
    if like(value) is None or getattr(value, "shape", ()) != getattr(formula._value, "shape", ()):
        raise Unsupported
    if type(value) in MODULES and value.base is not None:
        value = value.copy("K")
    exact = exact or type(value) not in MODULES or (open_tape().policy.lean and _is_rounding(formula._value, value))
    if type(value) is np.ndarray and machine.has_form(formula._value, value.shape, value.dtype):
        return (COPY if exact else _COPY_ONCE).run(lambda _: value, (formula,))
    sample = module_of(value).empty(0, value.dtype) if type(value) in MODULES else value
    return (CAST if exact else _CAST_ONCE).run(lambda *_, **__: value, (formula,), {"like": sample})


def holding(entries: Value, instance: Any) -> Any:
    """A quantity, a masked array or their like, which from now on stands for these traced entries."""
    open_tape().workspace.capture.prepare(type(instance))
    if is_active(entries):
        require_host(open_tape(), type(instance))
    if type(entries) is Array and device.owner(entries._value) is device.owner(instance):
        expose(entries)
    elif is_active(entries):
        setitem(adopt(bare(instance)), ..., entries)
    return instance


def _is_rounding(formula: Value, value: Value) -> bool:
    if module_of(formula, value) is not np or np.array_equal(formula, value):  # looking would stall a device
        return True
    with np.errstate(all="ignore"):
        gap = np.max(np.abs(1.0 * formula - value))
        return bool(gap <= 64 * np.finfo(like(value)[1]).eps * np.max(np.abs(value)))


def _tolerance(formula: Value, value: Value) -> float:
    return float(max(np.finfo(like(value)[1]).eps, np.finfo(like(formula)[1]).eps) ** 0.4)


def compare_later(name: str, formula: Value, result: Value) -> None:
    """On a device, `agree` takes a formula on trust. Compare it there, and leave the answer for the end of the run."""
    if isinstance(result, tuple | list) and formula is not None:
        for pair in zip(formula, result, strict=True):
            compare_later(name, *pair)
    elif is_live(result) and module_of(result) is module_of(formula) is not np and result.size:
        module, tape, found, value = module_of(result), open_tape(), plain(formula), plain(result)
        finite = module.isfinite(value)
        gap, scale = (module.where(finite, abs(each), 0).max() for each in (found - value, value))
        tolerance, step = _tolerance(found, value), step_of(result)
        failed = (gap > tolerance * (scale + tolerance)) | module.isnan(gap)
        tape.workspace.formulas.add(tape.locator.position(), failed, (step, name))


def agree(formula: Value, value: Value) -> bool:
    if formula is None:
        return True
    if isinstance(value, tuple | list):
        return isinstance(formula, tuple | list) and len(formula) == len(value) and all(map(agree, formula, value))
    if like(value) is None or like(formula) is None or np.shape(formula) != np.shape(value):
        return False
    if module_of(value, formula) is not np:  # see `compare_later`
        return True
    if type(value) is type(formula) and (value == formula if not like(value)[0] else (value == formula).all()):
        return True
    tolerance = _tolerance(formula, value)
    if np.ndim(value) == 0:
        return bool(abs(1.0 * formula - value) <= tolerance * (abs(value) + tolerance)) or not math.isfinite(abs(value))
    finite = np.isfinite(value)
    scale = np.max(np.abs(value), where=finite, initial=0) + tolerance
    return bool(np.all(np.abs(1.0 * formula - value) <= tolerance * scale, where=finite))
