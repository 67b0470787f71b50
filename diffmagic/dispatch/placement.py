"""`--device`: sending each library call to the side where the run takes place."""

import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.forms import Function, Kind
from diffmagic.core.indexing import setitem
from diffmagic.core.nests import nested_items, nested_map, plain
from diffmagic.core.op import Op, moved, placed
from diffmagic.core.positions import is_user_class
from diffmagic.core.randomness import Bookmark, is_generator
from diffmagic.core.tape import open_tape
from diffmagic.core.values import Array, is_active
from diffmagic.dispatch.mirrors import rebound, with_fields
from diffmagic.dispatch.registry import home, identify, name_of
from diffmagic.dispatch.traits import is_pure, is_repeatable, library, traits
from diffmagic.model.findings import DiffmagicError

_MAKERS = (np.zeros, np.ones, np.empty, np.full, np.eye, np.identity, np.arange, np.linspace)
_FAMILIES = ("linalg", "fft", "random")
Route = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


def call_placed(route: Route, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Make a call by `route`, with its arrays and its result on the tape's device."""
    tape = open_tape()
    args, kwargs = nested_map(placed, (tuple(args), kwargs))
    if tape.policy.device is np:
        return nested_map(placed, route(*_for_numpy(func, args, kwargs)))
    items = [*nested_items((args, kwargs)), identify(func)[1]]
    known = home(func).startswith(("numpy", "cupy", "scipy", "math", "builtins", "_op"))
    if not known and device.module_of(*items) is np:
        return nested_map(placed, route(func, args, kwargs))
    if known and not _needs_host(func, items):
        rewind, before = Bookmark(list(filter(is_generator, items))), _effects(items)

        def can_repeat() -> bool:
            harmless = is_repeatable(func) or device.module_of(*items) is not np
            return harmless and before == _effects(items) and not any(map(_acts_unseen, items))

        try:
            result = _on_device(route, func, args, kwargs)
            if not (any(map(_is_stranded, nested_items(result))) and can_repeat()):
                return nested_map(placed, result)
        except (DiffmagicError, MemoryError):
            raise
        except Exception:  # CuPy lacks the function or these arguments; if the fault is the caller's, NumPy will say so
            if not can_repeat():
                raise
        rewind()
    return _on_host(route, *_for_numpy(func, args, kwargs))


def _effects(items: list[Any]) -> list[Any]:
    """What changes if a call does something that a second try would do again."""
    workspace = open_tape().workspace
    return [workspace.callbacks, workspace.refusal, *(item._memory.version for item in items if type(item) is Array)]


def _acts_unseen(item: object) -> bool:
    return isinstance(item, Iterator) or (is_user_class(type(item)) and callable(item))


def _needs_host(func: Function, items: list[Any]) -> bool:
    """Whether a call mustn't even be tried on the device."""
    if home(func).startswith("scipy.") and not home(func).startswith("scipy.special"):
        return True  # its rule makes host arrays, whatever the arguments are
    if device.module_of(*items) is np or library(func).startswith("cupy"):
        return False
    return traits(func).once or func is print  # what it wrote before failing couldn't be taken back


def _is_stranded(item: Any) -> bool:
    """CuPy can allocate some types that aren't numbers, but not compute with them."""
    return type(item) in device.MODULES and device.module_of(item) is not np and item.dtype.kind not in "fciub"


def _on_device(route: Route, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    cupy: Any = open_tape().policy.device
    if any(func is maker for maker in _MAKERS) and not any(map(is_active, nested_items((args, kwargs)))):
        return route(getattr(cupy, func.__name__), args, kwargs)
    if isinstance(func, type(np.sum)):  # NumPy hands CuPy the arguments as they are
        family = home(func).removeprefix("numpy.").partition(".")[0]
        namesake = vars(getattr(cupy, family) if family in _FAMILIES else cupy).get(name_of(func))
        if type(namesake) is FunctionType:
            args, kwargs = rebound(func, namesake, args, kwargs)
    return with_fields(func, route(func, args, kwargs))


def _for_numpy(
    func: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Sequence[Any], dict[str, Any]]:
    namesake = _on_numpy(func)
    if namesake is not func and type(func) is FunctionType:
        args, kwargs = rebound(func, namesake, args, kwargs)
    return namesake, args, kwargs


def _on_numpy(func: Function) -> Any:
    package, _, inner = home(func).partition(".")
    name = name_of(func).removeprefix("cupy_").removeprefix("cupyx_scipy_special_").removeprefix("cupyx_scipy_")
    if package not in ("cupy", "cupyx"):
        return func
    if name == "asnumpy":
        return np.asarray
    family = next((part for part in _FAMILIES if inner.startswith(part)), None)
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
    result = nested_map(placed, result)
    if home(func).startswith(("numpy", "scipy")) and device.module_of(*nested_items((args, kwargs, result))) is not np:
        tape.add(Op(name_of(func), func, kind=Kind.HOST), (), (), None, False)
    return result
