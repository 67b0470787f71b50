"""Where a function of CuPy's and its namesake in NumPy differ in their arguments and results."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.core.forms import Function

_NAMING = (np.linalg.eig, np.linalg.eigh, np.linalg.qr, np.linalg.slogdet, np.linalg.svd)
_ATOMS = (type(None), bool, int, float, str)


@functools.cache
def _parameters(func: Function) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(func).parameters)
    except (TypeError, ValueError):
        return {}


@functools.cache
def _parting(func: Function, other: Function) -> int | None:
    """The first position at which two functions have different options."""
    for at, (ours, theirs) in enumerate(zip(_parameters(func).values(), _parameters(other).values(), strict=False)):
        optional = ours.default is not ours.empty and theirs.default is not theirs.empty
        differs = ours.name != theirs.name or theirs.kind is theirs.KEYWORD_ONLY
        if optional and differs and ours.kind is not ours.KEYWORD_ONLY and theirs.kind is not theirs.POSITIONAL_ONLY:
            return at
    return None


def rebound(
    func: Function, other: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a call of `func`, in a form that means the same to `other`.

    Required ones go by position, since their names differ; options go by name from where their order differs. An
    option that only `func` has is left out if it is at its default.
    """
    ours, theirs, args, kwargs = _parameters(func), _parameters(other), tuple(args), dict(kwargs)
    if not (ours and theirs):
        return args, kwargs
    for each in list(ours.values())[len(args) :]:
        if each.default is not each.empty or each.kind is not each.POSITIONAL_OR_KEYWORD or each.name not in kwargs:
            break
        args += (kwargs.pop(each.name),)
    if (at := _parting(func, other)) is not None:
        names = [name for name, each in ours.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        named = dict(zip(names[at:], args[at:], strict=False))
        if len(args) <= len(names) and named.keys().isdisjoint(kwargs):  # otherwise the call is an error
            args, kwargs = args[:at], named | kwargs

    def is_idle(name: str, value: object) -> bool:
        default = ours[name].default if name in ours and name not in theirs else inspect.Parameter.empty
        return type(value) in _ATOMS and type(value) is type(default) and value == default

    return args, {name: value for name, value in kwargs.items() if not is_idle(name, value)}


def with_fields(func: Function, result: Any) -> Any:
    """CuPy's factorisations give plain tuples, where NumPy's name their parts."""
    if type(result) is not tuple or not any(func is each for each in _NAMING):
        return result
    return _result_type(func)(*result)


@functools.cache
def _result_type(func: Function) -> Any:
    return type(func(np.eye(1)))
