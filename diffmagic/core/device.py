"""What differs between arrays on the host and on a device."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

# Each kind of array that can be traced, and the module that makes more of it.
MODULES: dict[type, Any] = {np.ndarray: np, np.memmap: np}


def notice_cupy() -> None:
    """Accept CuPy's arrays once the user has imported it."""
    cupy = sys.modules.get("cupy")
    if cupy is not None:
        MODULES[cupy.ndarray] = cupy


def module_of(*values: Any) -> Any:
    """CuPy if any of the values, plain or traced, is on the device; otherwise NumPy."""
    for value in values:
        module = MODULES.get(type(getattr(value, "_value", value)), np)
        if module is not np:
            return module
    return np


def to_host(value: Any) -> Any:
    return value if MODULES.get(type(value), np) is np else value.get()


def fetch(scalars: Sequence[Any]) -> list[float]:
    """Real scalars as floats, with one transfer for all those on the device."""
    remote = [i for i, value in enumerate(scalars) if module_of(value) is not np]
    values = list(scalars)
    if remote:
        together = np.stack([scalars[i].astype(float) for i in remote]).get()
        for i, value in zip(remote, together, strict=True):
            values[i] = value
    return [float(value) for value in values]


def owner(array: Any) -> Any:
    """The array whose memory `array` looks into."""
    base = array.base
    while base is not None:
        if isinstance(base, np.ndarray) or type(base) in MODULES:
            array = base
        base = getattr(base, "base", None)
    return array


def address(array: Any) -> int:
    return int(array.__array_interface__["data"][0] if isinstance(array, np.ndarray) else array.data.ptr)


def overlap(a: Any, b: Any) -> bool:
    """Whether two arrays have an entry in common."""
    module = module_of(a)
    return module is module_of(b) and bool(module.may_share_memory(a, b) and module.shares_memory(a, b))


def writeable(array: Any) -> bool:
    return bool(getattr(array.flags, "writeable", True))


def strided(flat: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """A view of a flat array. The offset and the strides count entries."""
    size = flat.itemsize
    steps = tuple([size * stride for stride in strides])
    if type(flat) is np.ndarray:
        return np.ndarray(shape, flat.dtype, flat, size * offset, steps)
    return module_of(flat).lib.stride_tricks.as_strided(flat[offset:], shape, steps)


def add_at(array: Any, key: Any, values: Any) -> None:
    """`array[key] += values`, adding once for each time that an index appears."""
    module = module_of(array)
    if module is not np and array.dtype.kind == "c":  # CuPy has no complex atomic addition
        module.add.at(array.real, key, values.real)
        module.add.at(array.imag, key, values.imag)
    else:
        module.add.at(array, key, values)
