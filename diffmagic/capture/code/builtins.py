"""Stand-ins for the built-in functions that would see a traced value's wrapper, or call a function past the hook."""

import ast
import functools
import itertools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from diffmagic.capture.code.callables import type_of
from diffmagic.capture.code.hooks import Call, attribute, call, identity
from diffmagic.capture.code.rewrite import compiled
from diffmagic.capture.state.walk import names_in
from diffmagic.core.forms import Function
from diffmagic.core.tape import current_tape, open_tape
from diffmagic.core.values import (
    Scalar,
)
from diffmagic.dispatch.escapes import assume_used, escape, marks_on, note_shown
from diffmagic.dispatch.foreign import call_foreign
from diffmagic.dispatch.registry import amend, op_of


def _id(value: object) -> int:
    return id(identity(value))


def _hasattr(value: object, name: str) -> bool:
    return hasattr(identity(value), name)


def _print(*args: Any, **kwargs: Any) -> None:
    if kwargs.get("file") in (None, sys.stdout, sys.stderr):
        texts = list(map(str, args))
        if current_tape() is not None:
            note_shown(open_tape(), texts)
        print(*texts, **kwargs)
    else:
        call_foreign(print, args, kwargs)


def _evaluating(func: Any) -> Callable[..., Any]:
    """`eval` and `exec`: source text is rewritten like any other code."""

    def run(source: Any, namespace: Any = None, local: Any = None, /, **kwargs: Any) -> Any:
        frame, tape = sys._getframe(1), current_tape()
        if namespace is None:
            namespace, local = frame.f_globals, frame.f_locals if local is None else local
        if tape is None or not isinstance(source, str) or kwargs:
            return func(source, namespace, local, **kwargs)
        if sources := marks_on(tape, source):
            assume_used(tape, escape(tape, func.__name__, sources))
        tree: Any = ast.parse(source.lstrip(" \t"), "<string>", func.__name__)
        written, rewritten = compiled(tree, "<string>")
        tape.workspace.capture.reach_names(namespace, names_in(written))
        return func(rewritten, namespace, local)

    return run


def _with_key(func: Function) -> Callable[..., Any]:
    return lambda *args, **kwargs: func(*args, **{k: call(v) if k == "key" else v for k, v in kwargs.items()})


def _extreme(func: Function, ufunc: np.ufunc) -> Callable[..., Any]:
    """Of two numbers, `max` and `min` are one step, which splits a tie evenly and needs no branch."""

    def extreme(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and not kwargs and Scalar in map(type, args):
            a, b = map(identity, args)
            if (
                isinstance(a, int | float)
                and isinstance(b, int | float)
                and isinstance(a + b, float)
                and a + b == a + b
            ):
                return op_of(ufunc).run(func, args)
        return _with_key(func)(*args, **kwargs)

    return extreme


def _accumulate(iterable: Any, func: object = None, **kwargs: Any) -> Any:
    return itertools.accumulate(iterable, call(func), **kwargs)


def _taking_function(func: Function) -> Callable[..., Any]:
    return lambda function, /, *args, **kwargs: func(call(function), *args, **kwargs)


def _getattr(holder: object, name: str, *default: Any) -> Any:
    try:
        return attribute(holder, name)
    except AttributeError:
        if len(default) != 1:
            raise
        return default[0]


_STAND_INS: dict[Any, Callable[..., Any]] = {
    **{func: _taking_function(func) for func in (map, functools.reduce, itertools.starmap, operator.call)},
    **{func: Call(func) for func in (open, memoryview, bytes, bytearray)},
    **{func: _evaluating(func) for func in (eval, exec)},
    sorted: _with_key(sorted),
    type: type_of,
    print: _print,
    itertools.accumulate: _accumulate,
    getattr: _getattr,
    id: _id,
    hasattr: _hasattr,
}
for _func, _stand_in in _STAND_INS.items():
    amend(_func, stand_in=_stand_in)
for _func, _ufunc in ((max, np.maximum), (min, np.minimum)):
    amend(_func, stand_in=_extreme(_func, _ufunc), on_doubles=_ufunc)
