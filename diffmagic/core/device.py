"""What differs between arrays on the host and on a device."""

import importlib
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.findings import DiffmagicError

# Each kind of array that can be traced, and the module that makes more of it.
MODULES: dict[type, Any] = {np.ndarray: np, np.memmap: np}
HOST = np
_bases: dict[int, Any] = {}  # of the strided views that were made here: CuPy gives them none


def notice_cupy() -> None:
    """Accept CuPy's arrays once the user has imported it."""
    cupy = sys.modules.get("cupy")
    if cupy is not None:
        MODULES[cupy.ndarray] = cupy


def named(name: str | None) -> Any:
    """The array module for `--device`, or None if there is nothing to move."""
    notice_cupy()
    if name != "gpu":
        return np if name == "cpu" and len(MODULES) > 2 else None
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise DiffmagicError(
            f"--device gpu needs CuPy, which can't be imported ({error}). Install the build for your CUDA version: "
            "pip install cupy-cuda12x, or cupy-cuda13x."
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
    return value if MODULES.get(type(value), np) is np else value.get()


def transfer(array: Any, module: Any) -> Any:
    """A copy of an array on the host or the device, in the same order."""
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    return array.get(order=order) if module is np else module.array(array, order=order)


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
    base = array
    while base is not None:
        if isinstance(base, np.ndarray) or type(base) in MODULES:
            array = base
        inner = getattr(base, "base", None)
        base = _bases.get(id(base)) if inner is None else inner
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
    view = module_of(flat).lib.stride_tricks.as_strided(flat[offset:], shape, steps)
    _bases[id(view)] = flat
    weakref.finalize(view, _bases.pop, id(view))
    return view


def add_at(array: Any, key: Any, values: Any) -> None:
    """`array[key] += values`, adding once for each time that an index appears."""
    module = module_of(array)
    if module is not np and array.dtype.kind == "c":  # CuPy has no complex atomic addition
        module.add.at(array.real, key, values.real)
        module.add.at(array.imag, key, values.imag)
    else:
        module.add.at(array, key, values)


def fetch_all(arrays: Sequence[Any]) -> list[np.ndarray]:
    """Flat float arrays on the host, with one transfer for all those on the device."""
    remote = [i for i, array in enumerate(arrays) if module_of(array) is not np]
    fetched = list(arrays)
    if remote:
        ends = np.cumsum([arrays[i].size for i in remote])[:-1]
        for i, array in zip(remote, np.split(np.concatenate([arrays[i] for i in remote]).get(), ends), strict=True):
            fetched[i] = array
    return fetched


def explain(error: BaseException) -> str | None:
    """What to do about one of CuPy's errors."""
    if len(MODULES) == 2:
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
