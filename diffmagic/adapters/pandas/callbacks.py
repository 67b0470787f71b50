"""Methods that call a function: `apply`, `map`, `agg`, `transform` and their like.

The function runs once, on traced values, while pandas goes over the shadow. Then pandas goes over the real object,
and is given the same answers in plain values.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from diffmagic import compat
from diffmagic.adapters.common import invoker
from diffmagic.adapters.pandas import groups, moves
from diffmagic.adapters.pandas.calls import Call, quietly
from diffmagic.adapters.pandas.holders import TABLES, WINDOWS, hold, is_held, paired, realised, shadow_of
from diffmagic.adapters.pandas.numbering import dtypes
from diffmagic.adapters.pandas.reductions import REDUCERS
from diffmagic.core.nests import nested_items, nested_map, plain
from diffmagic.core.op import Unsupported
from diffmagic.core.positions import USER_FILES
from diffmagic.dispatch.routing import traced
from diffmagic.dispatch.traits import library

# Each method's names for its function, and the function's position.
FUNCTION_AT: dict[str, tuple[tuple[str, ...], int]] = dict.fromkeys(
    ["agg", "aggregate", "apply", "applymap", "filter", "map", "transform"], (("func", "arg"), 0)
)
FUNCTION_AT["pivot_table"] = (("aggfunc",), 3)
_MOVING = ("first", "last", "size", "count", "shift", "ffill", "bfill", "cumcount", "ngroup")  # these work on shadows
_KNOWN = [sum, min, max, *(getattr(np, name) for name in REDUCERS if hasattr(np, name))]
_NUMERICAL = ("numpy", "scipy", "math")


def is_users(value: Any) -> bool:
    """Whether `value` is a function that might read a parameter."""
    if not callable(value) or is_held(value):
        return False
    if hasattr(value, "__code__"):
        return USER_FILES[value.__code__.co_filename] or library(value) == "diffmagic"
    return isinstance(value, np.vectorize) or library(value) not in (*_NUMERICAL, "builtins", "pandas")


def hooked(function: Any) -> Callable[..., Any]:
    """`function`, for calling on traced values from here."""
    if function is float or isinstance(function, np.ufunc) or library(function) in _NUMERICAL:
        return traced(function)
    return function


class _Answers:
    """One function's answers in the pass over the shadow, kept for the pass over the real object."""

    def __init__(self, function: Any, by_column: bool) -> None:
        self.function, self.by_column = function, by_column
        self.kept: deque[tuple[Any, Exception | None]] = deque()
        self.traced = False

    def _named(self, stand_in: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stand_in)
        def answer(part: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.by_column and isinstance(part, pd.DataFrame):  # pandas is trying whether that gives the same
                raise TypeError("one column at a time")
            return stand_in(part, *args, **kwargs)

        named = getattr(self.function, "func", self.function)
        answer.__name__ = named if isinstance(named, str) else getattr(named, "__name__", type(named).__name__)
        return answer

    def recording(self) -> Callable[..., Any]:
        function = self.function
        function = invoker(function, "pandas") if type(function) is str else hooked(function)

        def record(part: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                result = function(realised(part), *args, **kwargs)
            except Exception as error:  # pandas may try again in another way
                self.kept.append((None, error))
                raise
            shadow = shadow_of(result)
            self.kept.append((plain(result), None))
            self.traced = self.traced or shadow is not self.kept[-1][0]
            return shadow

        return self._named(record)

    def replaying(self) -> Any:
        function = self.function
        # pandas knows these by name or by identity, and may compute them in its own way.
        known = type(function) is str or isinstance(function, np.ufunc) or any(function is each for each in _KNOWN)
        if known and not is_users(function):
            return function

        def replay(part: Any, /, *args: Any, **kwargs: Any) -> Any:
            result, error = self.kept.popleft()
            if error is not None:
                raise error
            return result

        return self._named(replay)


def _each(spec: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert the functions in a function, a name, a (column, function) pair, or a list or dict of those."""
    if isinstance(spec, dict):
        return {key: _each(item, convert) for key, item in spec.items()}
    if isinstance(spec, list):
        return [_each(item, convert) for item in spec]
    if isinstance(spec, pd.NamedAgg):
        return spec.column, convert(spec.aggfunc)
    return (spec[0], convert(spec[1])) if isinstance(spec, tuple) else convert(spec)


def with_function(call: Call, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
    names, at = FUNCTION_AT[call.name]
    if call.name == "pivot_table" and len(args) <= at:
        kwargs.setdefault("aggfunc", "mean")
    keys = [] if len(args) > at else [name for name in names if name in kwargs] or list(kwargs)
    spec = args[at] if len(args) > at else kwargs[keys[0]] if len(keys) == 1 else None
    table = isinstance(receiver, TABLES)
    if table and (call.name == "filter" or (call.name == "map" and not callable(spec))):
        return call.run(moves.move)
    if type(spec) is str and len(args) == 1 and (table or call.name != "transform"):
        return getattr(moves.as_holder(receiver), spec)(**kwargs)
    if type(spec) is str and spec in REDUCERS and len(args) == 1 and not isinstance(plain(receiver), WINDOWS):
        return call.run(
            lambda *_, **__: groups.reduce_groups(call.value, shadow_of(receiver), call.name, spec, **kwargs)
        )

    held, shadow = is_held(receiver), shadow_of(receiver)
    functions = list(nested_items((args, kwargs)))
    if held and any(map(is_users, functions)) and _dtypes(shadow) != _dtypes(plain(receiver)):
        raise Unsupported("its traced columns aren't float64")
    answers: list[_Answers | None] = []

    def recording(function: Any) -> Any:
        if type(function) is str and (function in _MOVING or not held):
            answers.append(None)
            return function
        answers.append(new := _Answers(function, call.name == "transform" and not table))
        return new.recording()

    def run(target: Any, convert: Callable[[Any], Any], rest: Callable[[Any], Any]) -> Any:
        given = [_each(arg, convert) if i == at else rest(arg) for i, arg in enumerate(args)]
        options = {key: _each(arg, convert) if key in keys else rest(arg) for key, arg in kwargs.items()}
        return call.func(target, *given, **options)

    shadow_result = run(shadow, recording, shadow_of if call.name == "pivot_table" else lambda arg: arg)
    if not held and not any(each is not None and each.traced for each in answers):
        return shadow_result
    pending = iter(answers)
    with quietly():
        call.value = run(plain(receiver), lambda f: f if (each := next(pending)) is None else each.replaying(), plain)
        return paired(call.value, shadow_result)


def _dtypes(value: Any) -> list[Any]:
    return dtypes(value if isinstance(value, TABLES) else value.obj)


def assign(table: Any, /, **columns: Any) -> Any:
    result = hold(plain(table).assign(), shadow_of(table).copy())
    for name, column in columns.items():
        column = compat.evaluated(column, result)
        result[name] = hooked(column)(result) if callable(column) else column
    return paired(plain(result), shadow_of(result))


def pipe(receiver: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(func, tuple):
        return hooked(func[0])(*args, **{func[1]: receiver}, **kwargs)
    return hooked(func)(receiver, *args, **kwargs)


def called(value: Any, table: Any) -> Any:
    """A key or a condition, with each function in it applied to the table."""
    return nested_map(lambda item: hooked(item)(table) if callable(item) else item, value)
