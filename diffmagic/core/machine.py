"""What the compiled modules need from C: frames, single entries of arrays, and arithmetic that never raises.

`machine.pyx` has the same functions, and takes this module's place when the package is compiled.
"""

import ctypes
import math
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

import numpy as np

COMPILED = False
get: Callable[[ContextVar[Any]], Any] = ContextVar.get
frame: Callable[[], FrameType | None] = sys._getframe
float64: Callable[[float], np.float64] = np.float64


def caller(frame: FrameType) -> FrameType | None:
    return frame.f_back


def code_of(frame: FrameType) -> CodeType:
    return frame.f_code


def instruction(frame: FrameType) -> int:
    """The number of the instruction that a frame has reached."""
    return max(frame.f_lasti, 0) >> 1


def check_signals() -> None:
    """Let Ctrl-C through, as the interpreter does by itself."""


def untracked(container: object) -> Any:
    """Hide a list or a nest of tuples that is in no cycle from the garbage collector, which would only waste time."""
    return container


def size(array: Any) -> int:
    return getattr(array, "size", 1)


def nbytes(array: Any) -> int:
    return int(array.nbytes)


def owns_data(array: Any) -> bool:
    """Whether `array` is a host array, and no view."""
    return type(array) is np.ndarray and array.base is None


def address(array: Any) -> int:
    """Of the first entry, on the host or a device."""
    return int(array.__array_interface__["data"][0] if isinstance(array, np.ndarray) else array.data.ptr)


def has_form(array: Any, shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Whether `array` is a host array of this shape and dtype."""
    return type(array) is np.ndarray and array.dtype is dtype and array.shape == shape


def is_doubles(array: Any) -> bool:
    """Whether `array` is a host array of float64 in C order."""
    return type(array) is np.ndarray and array.dtype == float and array.flags.c_contiguous and array.flags.aligned


def is_writeable(array: Any) -> bool:
    return type(array) is np.ndarray and array.flags.writeable


def entry_number(view: Any, root: Any, key: object) -> int:
    """Which entry of `root` is `view[key]`. It is -1 unless `root` is doubles and `key` picks one entry in bounds."""
    key = key if type(key) is tuple else (key,)
    if type(view) is not np.ndarray or view.ndim != len(key) or not is_doubles(root) or view.dtype is not root.dtype:
        return -1
    offset = 0 if view is root else address(view) - address(root)
    for index, length, stride in zip(key, view.shape, view.strides, strict=True):
        if type(index) not in (int, np.intp) or not -length <= index < length:
            return -1
        offset += int(index) % length * stride
    return offset >> 3 if offset >= 0 and not offset & 7 else -1


def load(root: Any, number: int) -> float:
    return float(root.item(number))


def store(root: Any, number: int, value: float) -> None:
    """Undoing a write must work even if the array has been made read-only since."""
    if root.flags.writeable or not 0 <= number < root.size:
        root.flat[number] = value
    else:
        ctypes.c_double.from_address(address(root) + 8 * number).value = value


def add_at_view(total: Any, root: Any, view: Any, addend: Any) -> bool:
    """Add to the part of `total` that lies where `view` does in `root`, if that is quicker than NumPy's way.

    Returns whether it did.
    """
    return False


def take_at_view(total: Any, root: Any, view: Any, clear: bool) -> Any:
    """A copy of that part, which is then set to zero if asked. None if NumPy's way is as quick."""


def combine(code: int, a: Any, b: Any) -> Any:
    """The sum, difference, product or quotient (codes 1 to 4) of short arrays of doubles, or of one and a number.

    None if NumPy's way is as quick, or if NumPy might warn.
    """


def is_inexact(array: Any) -> bool:
    """Whether `array` is a host array of real or complex floats."""
    return type(array) is np.ndarray and array.dtype.kind in "fc"


def _total(function: Callable[..., float], ufunc: np.ufunc) -> Callable[..., float]:
    def call(*args: float) -> float:
        try:
            return function(*args)
        except (ArithmeticError, ValueError):
            with np.errstate(all="ignore"):
                return float(ufunc(*args))

    return call


divide, power = _total(float.__truediv__, np.divide), _total(math.pow, np.power)
sqrt, exp, log, log1p, sin, cos, tan, atan, tanh = (
    _total(getattr(math, name), getattr(np, name))
    for name in ["sqrt", "exp", "log", "log1p", "sin", "cos", "tan", "atan", "tanh"]
)
