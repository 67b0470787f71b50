"""Masked arrays: elementwise arithmetic with traced values, sums and means. `np.ma` itself computes every result."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from diffmagic.core.adoption import Adapter, Proxy, adapt
from diffmagic.core.forms import SCALAR_LIKES
from diffmagic.core.nests import nested_items, plain
from diffmagic.core.values import is_active, is_array, is_traced
from diffmagic.dispatch.effects import any_active, at_end, is_tracing, once_a_run, silenced, unfollowed, untraced
from diffmagic.dispatch.escapes import as_text, leak, report_held
from diffmagic.dispatch.formulas import agree, tie
from diffmagic.dispatch.registry import words
from diffmagic.dispatch.routing import dispatch

_UFUNCS: dict[Any, np.ufunc] = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.divide,
    operator.pow: np.power,
    operator.neg: np.negative,
    operator.abs: np.absolute,
    abs: np.absolute,
}
_BINARY = words("add sub mul truediv pow")
_FACTS = words("dtype fill_value ndim shape size")
_REDUCTIONS: dict[Any, Any] = {np.sum: np.sum, np.mean: np.mean, np.ma.sum: np.sum, np.ma.mean: np.mean}


class Masked(Proxy):
    """A masked array, and its visible entries as a traced vector. What has no rule reports them as escaped."""

    def __init__(self, original: Any, visible: Any) -> None:
        vars(self).update(_original=original, _visible=visible, _kept=~np.ma.getmaskarray(original))

    def _parts(self) -> Any:
        return self._visible

    def _leaked(self) -> Any:
        if is_tracing():
            leak(self._visible, "a masked array")
        return self._original

    def _is_intact(self) -> bool:
        """Whether no library has written to the original."""
        same_mask = np.array_equal(self._kept, ~np.ma.getmaskarray(self._original))
        return same_mask and np.array_equal(self._original.compressed(), plain(self._visible), equal_nan=True)

    def _spread(self, fill: Any) -> Any:
        if not self._is_intact():
            return self._leaked().filled(fill)
        return np.concatenate([np.full(1, fill, self.dtype), self._visible])[
            np.cumsum(self._kept).reshape(self.shape) * self._kept
        ]

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._original, name)
        if name in ("sum", "mean"):
            return functools.partial(_call, getattr(np, name), self)
        if name not in _FACTS:
            self._leaked()
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._leaked(), name, value)

    def __len__(self) -> int:
        return len(self._original)

    def __repr__(self) -> str:
        return as_text(repr(self._original), self)

    def __str__(self) -> str:
        return as_text(str(self._original), self)

    def __format__(self, spec: str) -> str:
        return as_text(format(self._original, spec), self)

    def __array_ufunc__(self, ufunc: np.ufunc, how: str, *inputs: Any, **kwargs: Any) -> Any:
        return dispatch(ufunc if how == "__call__" else getattr(ufunc, how), inputs, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch(func, args, kwargs)


def _call(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return dispatch(func, args, kwargs)


def _operator(name: str, swapped: bool = False) -> Callable[..., Any]:
    return lambda *operands: dispatch(getattr(operator, name), operands[:: -1 if swapped else 1], {})


def _without_rule(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._leaked(), name)(*args, **kwargs)


for _name in words("""
    and array bool complex contains copy deepcopy divmod eq float floordiv ge getitem gt iadd ifloordiv imul int ipow
    isub iter itruediv le lt matmul mod ne or pos reduce_ex rfloordiv rmatmul rmod setitem
"""):
    setattr(Masked, f"__{_name}__", _without_rule(f"__{_name}__"))
for _name in (*_BINARY, "neg", "abs"):
    setattr(Masked, f"__{_name}__", _operator(_name))
for _name in _BINARY:
    setattr(Masked, f"__r{_name}__", _operator(_name, swapped=True))


def filled(result: Any) -> Any:
    """A masked array as a traced or plain array, with NaN for each masked entry. Anything else stays as it is."""
    if type(result) is Masked:
        return result._spread(np.nan)
    if isinstance(result, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(result), np.nan, np.ma.getdata(result))
    return result


def _entries(operand: Any, kept: np.ndarray) -> Any:
    """An operand's entries at the visible places of a result. The others take no step, so their NaNs do no harm."""
    if type(operand) is Masked:
        operand = operand._spread(0)
    elif type(operand) is np.ma.MaskedArray:
        operand = np.asarray(operand)
    return operand if np.ndim(plain(operand)) == 0 else np.broadcast_to(operand, kept.shape)[kept]


def _is_operand(value: Any) -> bool:
    return is_traced(value) or is_array(value) or type(value) in (*SCALAR_LIKES, Masked, np.ma.MaskedArray)


def _intercept(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not any_active((args, kwargs)):
        return NotImplemented
    ufunc = func if type(func) is np.ufunc else next((u for f, u in _UFUNCS.items() if f is func), None)
    reduction = next((r for f, r in _REDUCTIONS.items() if f is func), None)
    if not kwargs and all(map(_is_operand, args)):
        if reduction and len(args) == 1 and args[0]._is_intact() and args[0]._kept.any():
            return tie(reduction(args[0]._visible), untraced(func, *args))
        if ufunc and ufunc.signature is None and (ufunc.nin, ufunc.nout) == (len(args), 1):
            value = untraced(func, *args)
            if type(value) is np.ma.MaskedArray and value.dtype.kind in "fc":
                kept = ~np.ma.getmaskarray(value)
                with silenced():
                    formula = dispatch(ufunc, [_entries(arg, kept) for arg in args], {})
                if agree(plain(formula), visible := value.compressed().copy()):
                    return Masked(value, tie(formula, visible))
    return _unfollowed(func, args, kwargs)


def _unfollowed(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    items = nested_items((args, kwargs))
    held = [item for item in items if type(item) is Masked]
    if not held:
        return NotImplemented
    intact = [item for item in held if item._is_intact()]
    result = unfollowed(func, args, kwargs, "of masked arrays, only elementwise arithmetic, sum and mean are followed")
    if not all(item._is_intact() for item in intact):  # any argument may have been written into it
        for item in filter(is_traced, items):
            leak(item, "a write to a masked array")
    return result


@once_a_run
def _patch() -> None:
    """For this run, have the operators of a masked array yield to a traced operand, as those of an array do."""

    def defer(name: str) -> None:
        original = vars(np.ma.MaskedArray)[f"__{name}__"]

        def yielding(self: Any, other: Any) -> Any:
            if type(self) is np.ma.MaskedArray and is_tracing() and (is_active(other) or type(other) is Masked):
                return dispatch(getattr(operator, name), (self, other), {})
            return original(self, other)

        at_end(functools.partial(setattr, np.ma.MaskedArray, f"__{name}__", original))
        setattr(np.ma.MaskedArray, f"__{name}__", yielding)

    for name in _BINARY:
        defer(name)


def _adopt(array: Any) -> Any:
    _patch()
    report_held(array, "MaskedArray")
    return array


adapt([np.ma.MaskedArray], Adapter(_intercept, _adopt))
adapt([Masked], Adapter(_intercept))
