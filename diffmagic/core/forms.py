"""The kinds of step, and the form of a value's gradient."""

import functools
from collections.abc import Callable
from enum import IntEnum
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from diffmagic.core.device import MODULES


class Kind(IntEnum):
    """What a step does to a gradient."""

    SMOOTH = 0  # passes it on, by a rule
    LEAF = 1  # collects it: a parameter
    FLAT = 2  # has none to pass: a comparison, a rounding, an index
    STOP = 3  # cuts it on purpose
    ESCAPE = 4  # loses it: the value went where it can't be followed
    NOISE = 5  # a continuous random draw
    DRAW = 6  # a discrete random draw
    MARK = 7  # only watches
    SHARED = 8  # only notes that a thread outside the run read the value
    HOST = 9  # only notes that a call left the GPU


# A number or an array on any device, plain or traced. Python's types can't say that.
Value = Any
Key = Any  # an index, as NumPy takes it
Function = Callable[..., Any]
# The shape, dtype and array module of a value's gradient.
Like = tuple[tuple[int, ...], np.dtype, ModuleType]
MOST_AXES = 64  # of an array. Compiled code has no limit on recursion, so it counts how deep a nest is
FLOAT64 = np.dtype(float)
REAL: Like = ((), FLOAT64, np)
SCALAR_LIKES: dict[type, Like] = dict.fromkeys([bool, int, float, np.bool_, np.float64], REAL)
SCALAR_LIKES |= {np.dtype(code).type: REAL for code in np.typecodes["AllInteger"]}
SCALAR_LIKES |= {np.dtype(code).type: ((), np.dtype(code), np) for code in "efgFDG"}
SCALAR_LIKES[complex] = SCALAR_LIKES[np.complex128]


class Form(NamedTuple):
    """All of a number or an array but its entries. `order` has the axes from the slowest, unless it is C's."""

    type: Any
    shape: tuple[int, ...]
    dtype: np.dtype
    order: tuple[int, ...] | None = None


def form_of(value: Value, gradient: Like | None = None) -> Form | None:
    """None for what is no number or array. Without a value, it is that of the gradient."""
    if value is None:
        return gradient and Form(gradient[2].ndarray, *gradient[:2])
    kind: Any = type(value)
    if kind not in MODULES:
        return Form(kind, (), np.dtype(kind)) if kind in SCALAR_LIKES else None
    return _array_form(kind, value.shape, value.dtype, None if value.flags.c_contiguous else value.strides)


@functools.lru_cache(1024)
def _array_form(kind: Any, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...] | None) -> Form:
    axes = tuple(range(len(shape)))
    order = axes if strides is None else tuple(sorted(axes, key=lambda axis: -abs(strides[axis])))
    return Form(MODULES[kind].ndarray, shape, dtype, None if order == axes else order)


def blank(form: Form) -> Value:
    """An array of this form, whose entries aren't set."""
    order = form.order or range(len(form.shape))
    array = MODULES[form.type].empty([form.shape[axis] for axis in order], form.dtype)
    return array if form.order is None else array.transpose(*np.argsort(order).tolist())


def like(value: Value) -> Any:
    """The `Like` of a plain number or array, and None for anything else."""
    module = MODULES.get(type(value))
    if module is None:
        return SCALAR_LIKES.get(type(value))
    dtype = value.dtype
    return value.shape, dtype if dtype is FLOAT64 or dtype.kind in "fc" else FLOAT64, module
