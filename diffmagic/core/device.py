"""What differs between arrays on the host and on a device."""

import importlib
import math
import sys
import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from diffmagic.core.machine import address as address
from diffmagic.model.findings import DiffmagicError
from diffmagic.model.labels import Masked, entries_of, kind_of

# Each kind of array that can be traced, and the module that makes more of it.
MODULES: dict[type, Any] = {np.ndarray: np, np.memmap: np}
_BLOCKS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def notice_cupy() -> None:
    """Accept CuPy's arrays once the user has imported it."""
    cupy = sys.modules.get("cupy")
    if cupy is not None:
        MODULES[cupy.ndarray] = cupy


def cupy_loaded() -> bool:
    return len(MODULES) > 2


def named(name: str | None) -> Any:
    """The array module for `--device`, or None if there is nothing to move."""
    notice_cupy()
    if name != "gpu":
        return np if name == "cpu" and cupy_loaded() else None
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise DiffmagicError(
            f"--device gpu needs CuPy, which can't be imported ({error}). Install the build for your CUDA version: "
            "pip install 'cupy-cuda12x[ctk]', or 'cupy-cuda13x[ctk]'."
        ) from None
    try:
        cupy.zeros(1)
    except RuntimeError as error:
        raise DiffmagicError(
            f"CuPy can't reach a GPU ({error}). Check that nvidia-smi shows one, and that the driver is no older "
            "than CuPy's CUDA version; or drop --device gpu."
        ) from None
    notice_cupy()
    return cupy


def module_of(*values: Any) -> Any:
    """CuPy if any of the values, plain or traced, is on the device; otherwise NumPy."""
    for value in values:
        module = MODULES.get(type(getattr(value, "_value", value)), np)
        if module is not np:
            return module
    return np


def to_host(value: Any) -> Any:
    """An array on the host. It loses any labels and unit, but not a mask."""
    if type(value) in MODULES:
        return value if MODULES[type(value)] is np else value.get()
    return value if kind_of(value) is Masked else entries_of(value)


def number(value: Any) -> float:
    """The one entry of a real array on any device, or a number, as a float."""
    return float(np.asarray(to_host(value), float).item())


def transfer(array: Any, module: ModuleType) -> Any:
    """A copy of an array on the host or the device, in the same order."""
    if type(array) not in MODULES:
        return module.asarray(array)
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    return array.get(order=order) if module is np else module.array(array, order=order)


def either_special(name: str) -> Any:
    """SciPy's special function, or CuPy's for device arrays. Only ufuncs find the way there by themselves."""

    def call(*args: Any, **kwargs: Any) -> Any:
        library = "scipy.special" if module_of(*args, *kwargs.values()) is np else "cupyx.scipy.special"
        return getattr(importlib.import_module(library), name)(*args, **kwargs)

    return call


def fetch(scalars: Sequence[Any]) -> list[float]:
    """Real scalars as floats, with one transfer for all those on the device."""
    if cupy_loaded():
        scalars = [
            x[0] for x in fetch_all([np.ravel(x) if module_of(x) is np else x.astype(float).ravel() for x in scalars])
        ]
    return [float(value) for value in scalars]


def owner(array: Any) -> Any:
    """The array whose memory `array` looks into."""
    if type(array) is np.ndarray and array.base is None:
        return array
    base = array
    while base is not None:
        if isinstance(base, np.ndarray) or type(base) in MODULES:
            array = base
        base = getattr(base, "base", None)
    return array if isinstance(array, np.ndarray) else _device_owner(array)


def _device_owner(array: Any) -> Any:
    """CuPy's `as_strided` gives a view without a base, so remember which array fills each block of its memory."""
    data, flags = array.data, array.flags
    known = _BLOCKS.get(id(data.mem))
    fills = data.ptr == data.mem.ptr and (flags.c_contiguous or flags.f_contiguous)
    if fills and (known is None or known.nbytes < array.nbytes):
        known = _BLOCKS[id(data.mem)] = array
    return array if known is None else known


def extent(array: Any) -> tuple[int, int]:
    """The address of an array's first byte, and of the one after its last."""
    start, reaches = address(array), [stride * (n - 1) for stride, n in zip(array.strides, array.shape, strict=True)]
    if not array.size:
        return start, start
    return start + sum(r for r in reaches if r < 0), start + sum(r for r in reaches if r > 0) + array.itemsize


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


def add_at(array: Any, key: object, values: Any) -> None:
    """`array[key] += values`, adding once for each time that an index appears."""
    module = module_of(array)
    if module is not np and array.dtype.kind == "c":  # CuPy has no complex atomic addition
        module.add.at(array.real, key, values.real)
        module.add.at(array.imag, key, values.imag)
    elif (
        module is np
        and array.ndim > 1
        and array.flags.c_contiguous
        and type(key) is np.ndarray
        and key.dtype.kind == "i"
    ):
        width = math.prod(array.shape[1:])  # NumPy is many times quicker with flat indices
        entries = (key.astype(np.intp)[..., None] * width + np.arange(width)).reshape(key.shape + array.shape[1:])
        np.add.at(array.reshape(-1), entries.ravel(), np.broadcast_to(values, entries.shape).ravel())
    else:
        module.add.at(array, key, values)


def contract(a: Any, b: Any, count: int) -> Any:
    """`tensordot`, where one factor has only the `count` shared axes. CuPy's own would load cuBLAS."""
    if module_of(a, b) is np:
        return np.tensordot(a, b, count)
    kept = np.ndim(a) - count
    return np.sum(np.reshape(a, np.shape(a) + (1,) * (np.ndim(b) - count)) * b, tuple(range(kept, kept + count)))


def fetch_all(arrays: Sequence[Any]) -> list[np.ndarray]:
    """Flat float arrays on the host, with one transfer for all those on the device."""
    remote = [i for i, array in enumerate(arrays) if module_of(array) is not np]
    fetched = list(arrays)
    if remote:
        ends = np.cumsum([arrays[i].size for i in remote])[:-1]
        for i, array in zip(remote, np.split(to_host(np.concatenate([arrays[i] for i in remote])), ends), strict=True):
            fetched[i] = array
    return fetched


def explain(error: BaseException) -> str | None:
    """What to do about one of CuPy's errors."""
    if not cupy_loaded():
        return None
    if type(error).__name__ == "OutOfMemoryError":
        return (
            "The GPU is out of memory: a gradient keeps the run's intermediate arrays until it is done. "
            "Use float32, split the data into batches with --over, or run on the host with --device cpu."
        )
    if type(error).__name__ in ("CUDARuntimeError", "CUDADriverError"):
        return "CuPy can't use the GPU. Check that nvidia-smi shows one, and that its driver suits CuPy's CUDA version."
    mixed = ("Unsupported type <class 'numpy.ndarray'>", "Implicit conversion to a NumPy array", "non-scalar numpy")
    if isinstance(error, TypeError | ValueError) and any(text in str(error) for text in mixed):
        return (
            "This step mixes host (NumPy) and device (CuPy) arrays. Add --device gpu to move all that the cell reads, "
            "or move one array with cupy.asarray(x) or x.get()."
        )
    return None
