"""Numba and CuPy's fusion read a function's code, and must find it as it was written."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from diffmagic.capture.code.rewrite import original
from diffmagic.core.forms import Function
from diffmagic.dispatch.registry import home

_FUSERS = ("cupy._core.fusion", "cupyx.jit._interface")


def is_compilers(func: Function) -> bool:
    return any(name.partition(".")[0] == "numba" or name in _FUSERS for name in (home(func), type(func).__module__))


def call_compiler(func: Function, routed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and type(args[0]) is FunctionType and not hasattr(func, "py_func"):
        return decorator(func)(args[0], **kwargs)
    function = getattr(func, "py_func", None)
    if type(function) is not FunctionType or (written := original(rewritten := function.__code__)) is None:
        return routed(*args, **kwargs)
    try:
        function.__code__ = written
        return routed(*args, **kwargs)
    finally:
        function.__code__ = rewritten


def decorator(func: Function) -> Any:
    """What to decorate with in place of `func`."""
    if not (callable(func) and is_compilers(func)):
        return func

    def decorate(function: Function, **options: Any) -> Any:
        if type(function) is FunctionType and (written := original(function.__code__)):
            copy = FunctionType(written, function.__globals__, None, function.__defaults__, function.__closure__)
            copy.__kwdefaults__, function = function.__kwdefaults__, functools.update_wrapper(copy, function)
            del copy.__dict__["__wrapped__"]
        return func(function, **options)

    return decorate
