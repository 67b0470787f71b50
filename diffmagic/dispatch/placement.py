"""`--device`: sending each library call to the side where the run takes place."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.forms import Function, Kind
from diffmagic.core.indexing import setitem
from diffmagic.core.nests import nested_items, nested_map, plain
from diffmagic.core.op import Op, moved, placed
from diffmagic.core.tape import open_tape
from diffmagic.core.values import Array, is_active
from diffmagic.dispatch.registry import home, name_of
from diffmagic.dispatch.traits import is_pure

_MAKERS = (np.zeros, np.ones, np.empty, np.full, np.eye, np.identity, np.arange, np.linspace)
Route = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


def call_placed(route: Route, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Make a call by `route`, with its arrays and its result on the tape's device."""
    tape = open_tape()
    args, kwargs = nested_map(placed, (tuple(args), kwargs))
    if tape.policy.device is np:
        return nested_map(placed, route(_on_numpy(func), args, kwargs))
    items = list(nested_items((args, kwargs)))
    if any(func is maker for maker in _MAKERS) and not any(map(is_active, items)):
        func = getattr(tape.policy.device, func.__name__)
    if home(func).startswith("scipy.") and not home(func).startswith("scipy.special"):
        return _on_host(route, func, args, kwargs)  # its rule makes host arrays, whatever the arguments are
    if device.module_of(*items) is np or home(func).startswith(("numpy", "cupy", "scipy", "math", "builtins", "_op")):
        try:
            return nested_map(placed, route(func, args, kwargs))
        except (TypeError, NotImplementedError, AttributeError):  # CuPy lacks the function, or these arguments
            if device.module_of(*items) is np:
                raise
    return _on_host(route, _on_numpy(func), args, kwargs)


def _on_numpy(func: Function) -> Any:
    library, _, inner = home(func).partition(".")
    name = name_of(func).removeprefix("cupy_").removeprefix("cupyx_scipy_special_").removeprefix("cupyx_scipy_")
    if library not in ("cupy", "cupyx"):
        return func
    if name == "asnumpy":
        return np.asarray
    family = next((part for part in ("linalg", "fft", "random") if inner.startswith(part)), None)
    special = sys.modules.get("scipy.special")
    return getattr(getattr(np, family) if family else np, name, None) or getattr(special, name, func)


def _on_host(route: Route, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tape = open_tape()
    module, tape.policy.device = tape.policy.device, None
    copies: list[tuple[Any, Any]] = []

    def fetched(item: object) -> Any:
        if device.module_of(item) is np:
            return item
        copy = moved(item, np)
        if copy.ndim == 0:
            return copy[()]
        copies.append((item, copy))
        return copy

    try:
        given, keywords = nested_map(fetched, (tuple(args), kwargs))
        result = route(func, given, keywords)
    finally:
        tape.policy.device = module
    if not is_pure(func, kwargs) or result is None:
        for item, copy in copies:
            if type(item) is Array and not np.array_equal(device.to_host(plain(item)), plain(copy), equal_nan=True):
                setitem(item, ..., copy)
    if home(func).startswith(("numpy", "scipy")):
        tape.add(Op(name_of(func), func, kind=Kind.HOST), (), (), None, False)
    return nested_map(placed, result)
