"""How far a comparison, a rounding or a lookup is from changing its answer."""

import math
from typing import Any

import numpy as np

from diffmagic.core.forms import Kind
from diffmagic.core.lifting import Hole
from diffmagic.core.nests import nested_map, plain
from diffmagic.core.op import asarray
from diffmagic.core.tape import Step
from diffmagic.core.values import copied, wrap
from diffmagic.solvers.stretches import KINKED

_ORDERS = (np.less, np.less_equal, np.greater, np.greater_equal, np.maximum, np.minimum, np.fmax, np.fmin)
_SIGNS = (np.sign, np.heaviside, np.signbit, np.absolute, np.fabs)
_QUOTIENTS = (np.floor_divide, np.remainder, np.fmod)
_DIRECTED = (np.floor, np.ceil, np.trunc, np.fix, math.floor, math.ceil, math.trunc, int)
_NEAREST = (np.rint, np.round, np.around, round)


def answer(step: Step) -> Any:
    """What a test gave, which side of a kink was taken, or how many times a remainder has wrapped."""
    if step.op.kind is Kind.FLAT:
        return np.array(step.out)
    if any(arg is None for arg in step.args):
        return None
    if step.op.forward in KINKED:
        x, *bounds = step.args
        return np.array(np.broadcast_arrays(*(np.real(x) > np.real(bound) for bound in bounds or [0])))
    return np.trunc(np.divide(*step.args)) if step.op.forward is np.fmod else np.floor_divide(*step.args)


def margin(step: Step) -> Any:
    """Traced numbers, one of which passes through zero when the step's answer changes. None if that isn't known."""
    operands = list(step.args[: step.count])
    if any(x is None or np.iscomplexobj(x) for x in operands):
        return None
    operands = [wrap(step.tape, copied(x), parent) for x, parent in zip(operands, step.parents, strict=False)]
    function, keywords = step.op.forward, step.options or {}
    if type(step.op.key) is tuple and callable(step.op.key[0]):  # a lifted call
        function, call = step.op.key
        given = operands
        operands, keywords = nested_map(lambda x: given[x.index] if type(x) is Hole else x, call)
    found = _formula(function, [asarray(x) for x in operands], keywords) if operands else None
    return None if found is None else np.ravel(found)


def _formula(function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
    x = args[0] * 1.0
    if function in _ORDERS:
        return x - args[1]
    if function in _SIGNS:
        return x
    if function is np.clip:
        return np.append(x - args[1], x - args[2])
    if function in _QUOTIENTS:
        return _past_whole(x / args[1])
    if function in _DIRECTED or np.dtype(keywords.get("dtype", float)).kind in "iu":
        return _past_whole(x)
    if function in _NEAREST:
        digits = plain(args[1] if len(args) > 1 else keywords.get("decimals", 0))
        return _past_whole(x * 10.0**digits + 0.5)
    if function in (np.searchsorted, np.digitize) and len(args) > 1:
        return np.ravel(x)[:, None] - np.ravel(args[1])
    return None


def _past_whole(x: Any) -> Any:
    return x - np.rint(plain(x))
