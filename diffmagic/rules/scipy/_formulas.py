"""Registering a formula for a SciPy function, whose signature varies between versions and may allow writes."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from diffmagic.core.indexing import setitem
from diffmagic.core.nests import Counterpart, nested_items, plain
from diffmagic.core.op import Unsupported, asarray, constant
from diffmagic.core.values import is_active, is_array
from diffmagic.dispatch.effects import escaped, silenced, steps_in, untraced
from diffmagic.dispatch.formulas import agree, tie
from diffmagic.dispatch.registry import F, implements, name_of
from diffmagic.rules.numpy._arrays import signature

# Arguments that choose how a result is computed or checked, and not what it is.
_INCIDENTAL = frozenset(
    ["balanced", "blocksize", "check_finite", "checks", "driver", "lapack_driver", "lwork", "quiet", "workers"]
)


def formula_for(*funcs: Any) -> Callable[[F], F]:
    """Like `defines`, but the formula takes its arguments by name, and the library's result as `value` if it asks.

    The library writes only to copies. What `output`, `out` or `overwrite_*` would have changed is then changed by a
    write that the tape knows of. A formula may return a `Counterpart`, which then is the result.
    """

    def register(formula: F) -> F:
        for func in filter(None, funcs):
            implements(func)(partial(_call, func, formula))
        return formula

    return register


def _call(func: Any, formula: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(type(item) is FunctionType for item in nested_items((args, kwargs))):
        raise Unsupported  # a callback hides what it depends on
    try:
        bound = signature(func).bind(*args, **kwargs)
    except TypeError:
        raise Unsupported from None
    known, given, target = signature(formula).parameters, {}, None
    for name, argument in bound.arguments.items():
        parameter = bound.signature.parameters[name]
        if name in ("out", "output"):
            if is_array(plain(argument)):
                target, bound.arguments[name] = argument, argument.dtype if name == "output" else None
        elif parameter.kind is parameter.VAR_KEYWORD:
            given.update(argument)
        elif name in known or not (
            name in _INCIDENTAL or name.startswith("overwrite_") or argument is parameter.default
        ):
            given[name] = argument
    if unknown := [name for name in given if name not in known and "options" not in known]:
        raise Unsupported(f"its rule doesn't cover `{unknown[0]}`")
    scratch = _spare_inputs(bound.arguments)
    value = untraced(func, *bound.args, **bound.kwargs)
    with silenced():
        try:
            result = formula(**given, **({"value": value} if "value" in known else {}))
        except (ArithmeticError, IndexError, TypeError, ValueError) as error:  # the library took these arguments
            raise Unsupported("its rule doesn't cover these arguments") from error
        result = result if issubclass(type(result), Counterpart) else checked(result, value)
    for original, copy in scratch:
        _overwrite(original, copy, result, name_of(func))
    if target is None:
        return result
    if target.shape != result.shape or target.dtype != result.dtype:
        raise Unsupported
    setitem(target, ..., result)
    return target


def _spare_inputs(arguments: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Put a copy in the place of each array that the library may overwrite. Returns the arrays with their copies."""
    pairs = []
    for flag in [name for name in arguments if name.startswith("overwrite_") and arguments[name]]:
        name = flag.removeprefix("overwrite_")
        original = arguments.get(name)
        if is_array(plain(original)) and plain(original).flags.forc:
            arguments[name] = plain(original).copy("K")
            pairs.append((original, arguments[name]))
        else:
            arguments[flag] = False
    return pairs


def _overwrite(original: Any, copy: Any, result: Any, name: str) -> None:
    """Give `original` what the library left in its copy: a part of the result, or workings that have no gradient."""
    if np.array_equal(plain(original), copy, equal_nan=True):
        return
    parts = list(nested_items(result))
    left = next((part for part in parts if np.array_equal(plain(part), copy)), None)
    if left is None:
        left = escaped(copy, name, steps_in(parts), "it overwrote its input")
    setitem(original, ..., left)


def checked(formula: Any, value: Any) -> Any:
    """`value` with the gradient of `formula`, provided that the two agree."""
    truncated = is_array(value) and value.dtype.kind not in "fc" and is_active(formula)
    if truncated or not agree(plain(formula), value):
        raise Unsupported
    return tie(formula, value)


def array(x: Any, ndim: int = 0) -> Any:
    """An argument as a plain or traced array of reals or complex numbers, with at least `ndim` axes."""
    x = asarray(x)
    raw = plain(x)
    if not is_array(raw) or raw.ndim < ndim:
        x = np.reshape(x, (1,) * (ndim - np.ndim(raw)) + np.shape(raw))
    return x if x.dtype.kind in "fc" else x * 1.0


def along(vector: Any, axis: int, ndim: int) -> Any:
    """`vector`, shaped to broadcast along one of `ndim` axes."""
    return vector if ndim == 1 else np.reshape(vector, [-1 if i == axis % ndim else 1 for i in range(ndim)])


def each_axis(setting: Any, count: int) -> list[Any]:
    """A setting that is given once, or once for each axis."""
    return [setting] * count if np.ndim(plain(setting)) == 0 else list(setting)


def chosen_axes(axes: Any, ndim: int) -> list[int]:
    return list(range(ndim)) if axes is None else [int(axis) % ndim for axis in np.ravel(constant(axes))]


def per_axis(x: Any, axes: Any, *settings: Any) -> Any:
    """Each chosen axis of `x`, with its own value of each setting."""
    axes = chosen_axes(axes, x.ndim)
    return zip(axes, *(each_axis(setting, len(axes)) for setting in settings), strict=True)


def padded(x: Any, before: int, after: int, axis: int = -1, fill: Any = 0) -> Any:
    """`x` with more entries at the ends of an axis. A negative count removes entries."""
    axis %= x.ndim
    n = x.shape[axis]
    size = before + n + after
    before, after, x = max(before, 0), max(after, 0), cut(x, max(-before, 0), max(n + min(after, 0), 0), axis)
    if not before and not after:
        return x
    before = min(before, size)
    counts = before, size - before - x.shape[axis]
    ends = [np.zeros((*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype) + fill for count in counts]
    return np.concatenate([ends[0], x, ends[1]], axis)


def cut(x: Any, start: int | None, stop: int | None, axis: int) -> Any:
    return x[(slice(None),) * (axis % x.ndim) + (slice(start, stop),)]
