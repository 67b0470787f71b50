"""Numba and CuPy's fusion read a function's code, and must find it as it was written."""

import contextlib
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from diffmagic.capture.code.rewrite import original
from diffmagic.core.forms import Function
from diffmagic.core.tape import current_tape
from diffmagic.dispatch.registry import home, load_families

_FUSERS = ("cupy._core.fusion", "cupyx.jit._interface")


class Follower(NamedTuple):
    """How an adapter follows the functions that a compiler makes."""

    call: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # given (func, args, kwargs); or NotImplemented
    as_written: Callable[[Any], contextlib.AbstractContextManager[None]]  # makes plain all that a function reads
    compiled_from: Callable[[Any], tuple[Any, ...] | None]


FOLLOWERS: list[Follower] = []


def is_compilers(func: Function) -> bool:
    return any(name.partition(".")[0] == "numba" or name in _FUSERS for name in (home(func), type(func).__module__))


def call_compiler(func: Function, routed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    load_families()
    for follower in FOLLOWERS if current_tape() is not None else ():
        if (result := follower.call(func, args, kwargs)) is not NotImplemented:
            return result
    if len(args) == 1 and type(args[0]) is FunctionType:
        return decorator(func)(args[0], **kwargs)
    return routed(*args, **kwargs)


def compiled_from(func: object) -> tuple[Any, ...] | None:
    """For a compiled function that can be followed: all that decides what it does."""
    return next(filter(None, (follower.compiled_from(func) for follower in FOLLOWERS)), None)


def decorator(func: Function) -> Any:
    """What to decorate with in place of `func`."""
    if not (callable(func) and is_compilers(func)):
        return func

    def decorate(function: Function, **options: Any) -> Any:
        if type(function) is FunctionType and (written := original(function.__code__)):
            copy = FunctionType(written, function.__globals__, None, function.__defaults__, function.__closure__)
            copy.__kwdefaults__, function = function.__kwdefaults__, functools.update_wrapper(copy, function)
            del copy.__dict__["__wrapped__"]
        load_families()
        with contextlib.ExitStack() as stack:  # given a signature, it compiles at once
            for follower in FOLLOWERS:
                stack.enter_context(follower.as_written(function))
            return func(function, **options)

    return decorate
