"""`--device gpu`: where CuPy would quietly do something other than NumPy, keep NumPy's meaning."""

import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from diffmagic.core.device import module_of
from diffmagic.core.forms import Function
from diffmagic.core.indexing import check_bounds
from diffmagic.core.nests import nested_items, plain
from diffmagic.core.tape import Tape
from diffmagic.dispatch.registry import home, identify
from diffmagic.model.findings import DiffmagicError

Route = Callable[[Tape, Function, Sequence[Any], dict[str, Any]], Any]
_ASKING_THE_TYPE = (np.isscalar, np.iterable)


def as_numpy_would(route: Route, tape: Tape, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Make a call whose arrays are on the GPU. NotImplementedError sends it to the host."""
    if any(func is each for each in (np.errstate, np.seterr)) and "raise" in (*args, *kwargs.values()):
        message = "The GPU can't raise floating-point errors, as np.errstate asks. Drop 'raise', or drop --device gpu."
        tape.refuse(DiffmagicError(message))
    if module_of(*nested_items((args, kwargs))) is np:
        return route(tape, func, args, kwargs)
    if any(func is each for each in _ASKING_THE_TYPE) and len(args) == 1:
        return (np.ndim(plain(args[0])) == 0) is (func is np.isscalar)  # a 0-d array there stands for a number
    if func is np.cov and (args[5:] or any(kwargs.get(name) is not None for name in ("fweights", "aweights"))):
        raise NotImplementedError  # CuPy centres the data on their unweighted mean
    if (indexed := _indexed(func, args, kwargs)) is not None:
        check_bounds(tape, *indexed)
    if not home(func).startswith("numpy.linalg"):
        return route(tape, func, args, kwargs)
    with importlib.import_module("cupyx").errstate(linalg="raise"):  # or a failed factorisation gives garbage
        return route(tape, func, args, kwargs)


def _indexed(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[tuple[int, ...], Any] | None:
    """The shape that a function indexes and its key, if NumPy checks the bounds."""
    if identify(func)[0] is np.ufunc.at and len(args) > 1:
        return np.shape(plain(args[0])), plain(args[1])
    if not any(func is each for each in (np.take, np.put, np.take_along_axis, np.put_along_axis)):
        return None
    given = inspect.signature(func).bind(*plain(tuple(args)), **plain(kwargs))
    given.apply_defaults()
    array, indices, *_ = given.arguments.values()
    axis = given.arguments.get("axis")
    if given.arguments.get("mode", "raise") != "raise":
        return None
    length = np.size(array) if axis is None else np.shape(array)[axis]
    return (length,), indices if module_of(indices) is not np else np.asarray(indices)
