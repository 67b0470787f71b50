"""The fallback for a pure function without a rule: finite differences at that one step."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from diffmagic.core.device import MODULES, contract, module_of, to_host
from diffmagic.core.forms import Function, Value, like
from diffmagic.core.lifting import lift
from diffmagic.core.limits import LIMITS
from diffmagic.core.nests import Counterpart, nested_items, plain
from diffmagic.core.op import Op, Unsupported, decide, is_live
from diffmagic.core.op import moved as moved_to
from diffmagic.core.tape import using
from diffmagic.core.values import is_traced
from diffmagic.dispatch.differences import STEP, Accuracy, Slope, derivative, judged
from diffmagic.dispatch.registry import identify, name_of, wraps_callback
from diffmagic.dispatch.traits import is_pure, library, traits


def is_candidate(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a library call may be run again and again on other values."""
    if not (isinstance(func, np.ufunc) or is_pure(func, kwargs)) or traits(func).once:
        return False
    receiver = identify(func)[1]
    items = list(nested_items((args, kwargs, getattr(receiver, "__dict__", None))))
    if wraps_callback(receiver):
        return False
    opaque = (item for item in items if not is_traced(item) and type(item) not in MODULES)
    return not any(isinstance(item, Counterpart | np.random.Generator) or _is_users(item) for item in opaque)


def _is_users(item: object) -> bool:
    """Whether `item` may be a callback, which could read parameters that aren't among the arguments."""
    if isinstance(item, np.vectorize):
        return _is_users(item.pyfunc)
    if not callable(item) or isinstance(item, type):
        return False
    return wraps_callback(item) or not (isinstance(item, np.ufunc) or library(item) in ("numpy", "scipy"))


def call_numeric(func: Function, args: Sequence[Any], kwargs: dict[str, Any], result: Value) -> Value:
    """`result`, which is what the call gives, with a gradient by finite differences."""
    if any(isinstance(item, Counterpart) and is_live(item) for item in nested_items((args, kwargs))):
        raise Unsupported("finite differences need arrays, such as a Series's .values")
    parts = result if isinstance(result, tuple | list) else [result]
    if any(like(part) is None for part in parts) or getattr(result, "__dict__", None):
        raise Unsupported
    function, inputs = lift(func, args, kwargs)
    if not any(np.result_type(part).kind in "fc" for part in parts):
        raise Unsupported
    inputs = [decide(x) if is_live(x) and _only_whole(function, inputs, i) else x for i, x in enumerate(inputs)]
    pointwise = isinstance(func, np.ufunc) and func.signature is None and not kwargs and len(inputs) <= func.nin
    pointwise = pointwise and all(type(arg) not in (list, tuple) for arg in args)
    size = sum(np.size(plain(x)) for x in inputs if is_live(x))
    if size > LIMITS.numeric and not pointwise:
        raise Unsupported(f"its {size:,} inputs are more than the {LIMITS.numeric:,} allowed for finite differences")
    return numeric_op(name_of(func), function, pointwise, not is_pure(func, kwargs)).run(lambda *_: result, inputs)


def _only_whole(function: Callable[..., Any], inputs: list[Any], i: int) -> bool:
    """Whether input `i` is a whole number that the function won't take as a real one."""
    values = plain(inputs)
    if np.result_type(values[i]).kind in "fc":
        return False
    try:
        with using(None), warnings.catch_warnings():
            warnings.simplefilter("error")
            moved = function(*values[:i], values[i] + STEP, *values[i + 1 :])
            return not np.all(np.isfinite(_joined(moved)))
    except Exception:
        return True


def numeric_op(name: str, function: Callable[..., Any], pointwise: bool, once: bool = False) -> Op:
    """`once` is for a function that isn't a library's own, and may be less than exact."""
    accuracy = Accuracy()

    def rule(g: Value, out: Value, args: Sequence[Any], wanted: Sequence[int]) -> list[Any]:
        gradients, several = [], type(g) is tuple
        for i in wanted:
            total = 0
            for unit in (1, 1j) if np.iscomplexobj(plain(args[i])) else (1,):
                for k, part in enumerate(g if several else [g]):
                    if part is not None:
                        picked = function if not several else lambda *x, k=k: function(*x)[k]
                        slopes = numeric_op(name, _slopes(picked, i, unit, pointwise, once, accuracy), pointwise)(*args)
                        part = moved_to(part, module_of(slopes))
                        change = part * slopes if pointwise else _pulled(slopes, part, out[k] if several else out)
                        total = total + np.real(change) / unit
            gradients.append(total)
        return gradients

    rule.accuracy = accuracy  # type: ignore[attr-defined]
    return Op(name, function, joint=rule, numeric=True, elementwise=pointwise, once=once)


def _pulled(slopes: Value, g: Value, out: Value) -> Value:
    """A result that is NaN has no slopes. That does no harm if nothing uses it."""
    unused = ~np.isfinite(moved_to(plain(out), module_of(slopes))) & (plain(g) == 0)
    return contract(np.where(unused, 0, slopes), g, np.ndim(g))


def take_accuracy(op: Op) -> Accuracy:
    """What the rule of a `numeric_op` has measured since this was last asked."""
    kept: Accuracy = op.joint.accuracy  # type: ignore[union-attr]
    found = dataclasses.replace(kept)
    vars(kept).update(vars(Accuracy()))
    return found


def _joined(result: Value) -> Value:
    return np.concatenate([np.ravel(part) for part in result]) if isinstance(result, tuple | list) else result


def _slopes(
    function: Callable[..., Any], i: int, unit: complex, pointwise: bool, doubted: bool, accuracy: Accuracy
) -> Callable[..., Any]:
    """The derivatives by input `i`: one for each entry if `pointwise`, else an array of inputs by outputs."""

    def slopes(*values: Any) -> Any:
        module = module_of(*values)
        values = tuple(_widened(value) for value in values)
        x = module.asarray(values[i]) * 1.0
        size = module.where(module.isfinite(x), abs(x), 0)[()]  # a step of NaN would spoil all the other entries

        def moved(direction: Value, h: Any) -> Value:
            point = x + unit * h * direction
            point = to_host(point) if module_of(values[i]) is np else point
            try:
                return module.asarray(function(*values[:i], point if x.ndim else point[()], *values[i + 1 :]))
            except (ValueError, ArithmeticError, AssertionError, RuntimeError):  # off the function's domain
                return module.asarray(function(*values)) * np.nan

        with using(None), warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            if pointwise:
                found = derivative(functools.partial(moved, 1), size, False, doubted)
            else:
                rows = []
                for index in np.ndindex(x.shape):
                    direction = module.zeros(x.shape)
                    direction[index] = 1
                    rows.append(derivative(functools.partial(moved, direction), size[index], True, doubted))
                shape = rows[0].value.shape
                found = Slope(*(module.stack(part).reshape(x.shape + shape) for part in zip(*rows, strict=True)))
                size = size.reshape(x.shape + (1,) * len(shape))
            accuracy.include(judged(found, size))
            return found.value

    return slopes


def _widened(value: Value) -> Value:
    dtype = getattr(value, "dtype", None)
    return value.astype(np.result_type(dtype, float)) if dtype is not None and dtype.kind in "fc" else value
