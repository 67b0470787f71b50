"""NumPy's marker for an argument that wasn't given. Wrappers pass it on, and rules don't expect it."""

import inspect
from typing import Any

import numpy as np

from diffmagic.core.adoption import Adapter, adapt
from diffmagic.dispatch.registry import identify, resolve
from diffmagic.dispatch.routing import RECORDABLE, dispatch

_OMITTED = inspect.signature(np.sum).parameters["keepdims"].default


def _intercept(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if resolve(identify(func)[0]) is None:
        return NotImplemented
    first = next((i for i, arg in enumerate(args) if arg is _OMITTED), len(args))
    names = list(inspect.signature(func).parameters)[first:] if args[first:] else []
    named = dict(zip(names, args[first:], strict=False)) | kwargs
    given = {name: value for name, value in named.items() if value is not _OMITTED}
    return NotImplemented if len(given) == len(named) else dispatch(func, args[:first], given)


adapt([type(_OMITTED)], Adapter(_intercept))
RECORDABLE[type(_OMITTED)] = lambda marker: ()
