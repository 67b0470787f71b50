"""The four basic operations on large arrays, with less traffic to memory than NumPy's defaults cause."""

from collections.abc import Callable

import numpy as np

from diffmagic.core.forms import Value

EXACT = frozenset([np.add, np.subtract, np.multiply, np.divide])  # they round alike in all of NumPy's loops
BUFFER = 512  # entries. NumPy copies the rows of a slice into its buffer if several fit, which doubles the time


def combined(ufunc: Callable[..., Value], a: Value, b: Value, out: Value = None) -> Value:
    """`ufunc(a, b)`, bit for bit. A sum's rounding depends on the buffer's size, so that is set for this call alone."""
    if _is_packed(a) and _is_packed(b):
        return ufunc(a, b, out)
    with np.errstate():
        np.setbufsize(BUFFER)
        return ufunc(a, b, out)


def _is_packed(value: Value) -> bool:
    return type(value) is not np.ndarray or value.flags.c_contiguous
