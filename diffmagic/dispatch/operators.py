"""The tracers' operators, iteration and ufuncs, in their general form."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from autograd.tracer import Box

from diffmagic.core import machine
from diffmagic.core.adoption import ADAPTERS
from diffmagic.core.forms import SCALAR_LIKES, Key, Value
from diffmagic.core.indexing import getitem, setitem
from diffmagic.core.nests import Counterpart, plain
from diffmagic.core.op import Op, asarray, decide
from diffmagic.core.packages import is_followed
from diffmagic.core.positions import is_user_class
from diffmagic.core.tape import current_tape
from diffmagic.core.threads import is_member, with_turn
from diffmagic.core.values import Array, Scalar, is_array, is_traced
from diffmagic.dispatch.escapes import overhear
from diffmagic.dispatch.outputs import store
from diffmagic.dispatch.registry import op_of
from diffmagic.dispatch.routing import dispatch

_SCALAR_LIKES = SCALAR_LIKES


def is_operand(value: object) -> bool:
    """Whether an `Op` takes `value` as it is."""
    return is_traced(value) or type(value) in _SCALAR_LIKES or is_array(value)


def _overrides_ufuncs(kind: type) -> bool:
    return is_followed(kind) and getattr(kind, "__array_ufunc__", None) not in (None, np.ndarray.__array_ufunc__)


def _notice(value: Value) -> int:
    if current_tape() is None:
        overhear(value)
    return 0


class Operator:
    """One of Python's operators. If it is `swapped`, the tracer is on the right."""

    def __init__(self, name: str, ufunc: np.ufunc, swapped: bool = False) -> None:
        self.name, self.func, self.ufunc, self.swapped = name, getattr(operator, f"__{name}__"), ufunc, swapped
        self.reflected = f"__r{name}__" if hasattr(np.ndarray, f"__r{name}__") else f"__{name}__"
        self._op: Op | None = None
        self._unary = ufunc.nin == 1

    def apply(self, mine: Value, other: Value) -> Value:
        _notice(mine)
        if self._op is None:  # the rules are loaded after this module
            self._op = op_of(self.ufunc)
        if self._unary:
            return self._op.run(self.func, (mine,))
        a, b = (other, mine) if self.swapped else (mine, other)
        return self._op.run(self.func, (a, b)) if is_operand(other) else self._unusual(a, b, mine, other)

    def _unusual(self, a: Value, b: Value, mine: Value, other: Any) -> Value:
        func, kind = self.func, type(other)
        for base in (float, int, complex):  # an enumeration, say, with a number's operators
            name = f"__{self.name}__" if self.swapped else self.reflected
            if issubclass(kind, base) and getattr(kind, name, None) is getattr(base, name, None):
                return self.apply(mine, base(other))
        if isinstance(other, list | tuple | range | str) and not hasattr(mine._value, "dtype"):
            return func(a, decide(b)) if self.swapped else func(decide(a), b)  # Python's meaning: [0] * n
        if kind is list or kind is tuple or kind is range:
            if type(mine) is Scalar and func is operator.mul and isinstance(mine._value, np.integer):
                return other * decide(mine)
            return dispatch(self.ufunc, (a, b), {})
        defers = isinstance(other, Counterpart) and not hasattr(kind, self.reflected)
        if defers and hasattr(mine._value, "dtype") and hasattr(type(other._plain()), "__array__"):
            return self.apply(mine, asarray(other))
        answers = isinstance(other, Counterpart | Box) or (is_user_class(kind) and hasattr(kind, self.reflected))
        if answers and not self.swapped:
            return NotImplemented
        return func(plain(a), plain(b)) if other is None or kind is str else dispatch(func, (a, b), {})

    def update(self, array: Value, other: Value) -> Value:
        """The operator's form for `+=`."""
        tape = current_tape()
        if tape is not None and tape.waits():
            return with_turn(self.update, array, other)
        if tape is None and not is_member(array._tape):
            _notice(array)
            return getattr(operator, f"__i{self.name}__")(array._value, plain(other))
        if not is_operand(other):
            if ADAPTERS[type(other)].labelled or _overrides_ufuncs(type(other)):
                return dispatch(self.ufunc, (array, other), {"out": (array,)})
            other = asarray(other) if hasattr(type(other), "__array__") else other
        result = self.apply(array, other)
        if result is NotImplemented or (array._tape.policy.device is not None and array._value.ndim == 0):
            return result  # on a device, that stands for one of NumPy's numbers
        if type(result) is Array and machine.has_form(result._value, array._value.shape, array._value.dtype):
            setitem(array, ..., result)
            return array
        return store(self.ufunc, array, result if is_operand(result) else dispatch(np.asarray, (result,), {}))

    def method(self) -> Callable[..., Value]:
        return lambda mine, other=None: self.apply(mine, other)

    def in_place_method(self) -> Callable[..., Value]:
        return lambda array, other: self.update(array, other)


def array_ufunc(self: Value, ufunc: np.ufunc, how: str, *inputs: Value, **kwargs: Any) -> Value:
    _notice(self)
    for value in inputs:
        if not is_operand(value) and isinstance(value, Box):  # from a gradient of autograd's inside this one
            return NotImplemented
    return dispatch(ufunc if how == "__call__" else getattr(ufunc, how), inputs, kwargs)


def subscript(self: Array, key: Key) -> Value:
    _notice(self)
    return getitem(self, key)


def assign(self: Array, key: Key, value: Value) -> None:
    setitem(self, key, value)


class Entries:
    """Iterates over an array's first axis."""

    def __init__(self, array: Array) -> None:
        iter(array._value)  # a 0-d array refuses at once
        self._array, self._next, self._length = array, 0, len(array._value)

    def __iter__(self) -> "Entries":
        return self

    def __next__(self) -> Value:
        if self._next >= self._length:
            raise StopIteration
        self._next += 1
        return getitem(self._array, self._next - 1)
