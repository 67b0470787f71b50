"""Stand-ins for the built-in functions that would see a traced value's wrapper, or call a function past the hook."""

import ast
import functools
import itertools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from diffmagic.capture.code.hooks import ROUTES, attribute, call, identity, library_route, type_of
from diffmagic.capture.code.rewrite import compiled
from diffmagic.capture.state.walk import names_in
from diffmagic.core.tape import state
from diffmagic.core.values import (
    Scalar,
)
from diffmagic.dispatch.escapes import escape, let_loose, marks_on, note_shown
from diffmagic.dispatch.foreign import call_foreign
from diffmagic.dispatch.registry import UFUNCS


def _id(value: Any) -> int:
    return id(identity(value))


def _hasattr(value: Any, name: str) -> bool:
    return hasattr(identity(value), name)


def _print(*args: Any, **kwargs: Any) -> None:
    if kwargs.get("file") in (None, sys.stdout, sys.stderr):
        texts = list(map(str, args))
        if state.tape is not None:
            note_shown(state.tape, texts)
        print(*texts, **kwargs)
    else:
        call_foreign(print, args, kwargs)


def _evaluating(func: Any) -> Callable[..., Any]:
    """`eval` and `exec`: source text is rewritten like any other code."""

    def run(source: Any, namespace: Any = None, local: Any = None, /, **kwargs: Any) -> Any:
        frame, tape = sys._getframe(1), state.tape
        if namespace is None:
            namespace, local = frame.f_globals, frame.f_locals if local is None else local
        if tape is None or not isinstance(source, str) or kwargs:
            return func(source, namespace, local, **kwargs)
        if sources := marks_on(tape, source):
            let_loose(tape, escape(tape, func.__name__, sources))
        tree: Any = ast.parse(source.lstrip(" \t"), "<string>", func.__name__)
        written, rewritten = compiled(tree, "<string>")
        tape.reacher.reach_names(namespace, names_in(written))
        return func(rewritten, namespace, local)

    return run


def _with_key(func: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: func(*args, **{k: call(v) if k == "key" else v for k, v in kwargs.items()})


def _extreme(func: Any, ufunc: Any) -> Callable[..., Any]:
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
                return UFUNCS[ufunc].run(func, args)
        return _with_key(func)(*args, **kwargs)

    return extreme


def _accumulate(iterable: Any, func: Any = None, **kwargs: Any) -> Any:
    return itertools.accumulate(iterable, call(func), **kwargs)


def _taking_function(func: Any) -> Callable[..., Any]:
    return lambda function, /, *args, **kwargs: func(call(function), *args, **kwargs)


ROUTES.update({func: _taking_function(func) for func in (map, functools.reduce, itertools.starmap, operator.call)})
ROUTES.update({sorted: _with_key(sorted), max: _extreme(max, np.maximum), min: _extreme(min, np.minimum)})
ROUTES.update({func: library_route(func) for func in (open, memoryview, bytes, bytearray)})
ROUTES.update(
    {
        type: type_of,
        print: _print,
        eval: _evaluating(eval),
        exec: _evaluating(exec),
        itertools.accumulate: _accumulate,
        getattr: attribute,
        id: _id,
        hasattr: _hasattr,
    }
)
