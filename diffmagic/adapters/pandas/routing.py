"""From an operator, a method or a function that meets a pandas object to its rule."""

import operator
import re
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pandas as pd

from diffmagic import compat
from diffmagic.adapters.common import invoker
from diffmagic.adapters.pandas import arithmetic, callbacks, holders, loops, moves, replay, sharing, writes
from diffmagic.adapters.pandas.calls import GROUP_RULES, TABLE_RULES, Call
from diffmagic.adapters.pandas.choices import is_recording
from diffmagic.adapters.pandas.holders import GROUPS, TABLES, WINDOWS, Table, is_held, moves_in, steering
from diffmagic.core.adoption import adopt, expose
from diffmagic.core.nests import Counterpart, nested_items, plain
from diffmagic.core.op import Unsupported
from diffmagic.core.tape import current_tape
from diffmagic.core.values import Array
from diffmagic.dispatch.effects import any_active, draw
from diffmagic.dispatch.foreign import call_foreign
from diffmagic.dispatch.frames import users_frame
from diffmagic.dispatch.numeric import is_candidate
from diffmagic.dispatch.outputs import store
from diffmagic.dispatch.protocols import OPERATORS
from diffmagic.dispatch.registry import identify, implements, name_of, resolve
from diffmagic.dispatch.routing import dispatch
from diffmagic.dispatch.traits import library

INDEXERS = {type(getattr(pd.Series(dtype=float), name)): name for name in ("loc", "iloc", "at", "iat")}
_TAKING_CONDITIONS = ("__getitem__", "__setitem__", "where", "mask")
# NumPy's functions that call the method of the same name.
_DELEGATING = {np.all, np.amax, np.amin, np.any, np.argmax, np.argmin, np.argsort, np.around, np.clip, np.cumprod}
_DELEGATING |= {np.cumsum, np.max, np.mean, np.min, np.prod, np.repeat, np.round, np.squeeze, np.std, np.sum, np.take}
_DELEGATING |= {np.transpose, np.var}
_SHUFFLES = (np.random.Generator.shuffle, np.random.RandomState.shuffle)
_FUNCTIONS = {pd.Series, pd.DataFrame, pd.DataFrame.from_dict, pd.DataFrame.from_records}
_FUNCTIONS |= {pd.concat, pd.melt, pd.merge, pd.merge_asof, pd.pivot, pd.to_numeric}
_FLAT = {pd.isna, pd.notna, pd.cut, pd.qcut}


def method(name: str, func: Callable[..., Any], receiver: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`func(receiver, *args, **kwargs)`, which is the method `name`."""
    if current_tape() is None:
        return func(plain(receiver), *plain(args), **plain(kwargs))
    if is_recording():
        replay.check_method(name, receiver, args, kwargs)
    if name == "sample" and (weights := kwargs.get("weights")) is not None:
        draw("sample draw", int, receiver[weights] if isinstance(weights, str) else weights)  # its odds may move
    table = isinstance(receiver, TABLES)
    if name == "pipe" or (name == "assign" and table):
        return (callbacks.pipe if name == "pipe" else callbacks.assign)(receiver, *args, **kwargs)
    if name in _TAKING_CONDITIONS and table:
        keys = 1 if name == "__setitem__" else len(args)
        args, kwargs = (*callbacks.called(args[:keys], receiver), *args[keys:]), callbacks.called(kwargs, receiver)
    if name in ("query", "eval"):
        kwargs = _with_variables(r"@\s*(\w+)", args, kwargs)
    if name == "iterrows" and type(receiver) is pd.DataFrame and not (args or kwargs):
        return loops.iterrows(receiver)
    call = Call(name, func, (receiver, *args), kwargs)
    if name in callbacks.FUNCTION_AT and any(map(callbacks.is_users, nested_items((args, kwargs)))):
        return call.run(callbacks.with_function, eager=False)
    if not moves_in(call.args) and not moves_in(kwargs):
        return _on_constants(call)
    if kwargs.get("inplace"):
        result = method(name, func, receiver, args, {key: kwargs[key] for key in kwargs if key != "inplace"})
        return call.run(writes.overwrite(result), eager=False)
    if name in callbacks.FUNCTION_AT:
        return call.run(callbacks.with_function, eager=False)
    if name in writes.NAMES:
        return call.run(writes.write, eager=False)
    kwargs.pop("inplace", None)
    return call.run((TABLE_RULES if table else GROUP_RULES).get(name))


def _on_constants(call: Call) -> Any:
    receiver, args, kwargs = plain(call.args[0]), steering(call.args[1:]), steering(call.kwargs)

    def function(*args: Any, **kwargs: Any) -> Any:
        return call.func(receiver, *args, **kwargs)

    function.__name__, function.__module__ = call.name, "pandas"
    if call.name in writes.NAMES or kwargs.get("inplace"):
        with sharing.writing(receiver, None, ()):
            return call_foreign(function, args, kwargs)
    if call.name == "to_numpy":
        return sharing.constant(function(*args, **kwargs), receiver)
    result = call_foreign(function, args, kwargs)
    if type(result) is Array and result._memory.row < 0:
        return sharing.constant(result._value, receiver)
    return result


def _with_variables(pattern: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """pandas looks for an expression's variables in its caller's frame, which isn't the user's here."""
    frame = users_frame()
    scope = {**(kwargs.get("global_dict") or frame.f_globals), **(kwargs.get("local_dict") or frame.f_locals)}
    names = re.findall(pattern, str(args[0] if args else kwargs.get("expr")))
    return kwargs | {"local_dict": {name: adopt(scope[name]) for name in names if name in scope}}


@TABLE_RULES("eval")
def _text(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    raise Unsupported("pandas computes the text on plain values; write the expression in Python")


@implements(pd.eval, always=True)
def _eval(*args: Any, **kwargs: Any) -> Any:
    return Call("eval", pd.eval, args, _with_variables(r"\w+", args, kwargs)).run(_text, eager=False)


def operate(func: Any, *operands: Any) -> Any:
    """An operator or a ufunc."""
    call = Call(name_of(func).strip("_"), func, operands, {})
    if current_tape() is None or not moves_in(operands):
        return adopt(call.on(steering))
    if func is operator.matmul or func is np.matmul:
        return call.run(arithmetic.dot)
    return call.run(arithmetic.elementwise)


def update(table: Any, name: str, other: Any) -> Any:
    """`table += other` and its like."""
    call = Call(name, getattr(operator, f"__i{name}__"), (table, other), {})
    if current_tape() is None or not moves_in(call.args):
        call.on(steering)
    else:
        if is_recording():
            replay.check_update(table)
        call.run(writes.overwrite(operate(getattr(operator, f"__{name}__"), table, other)), eager=False)
    return table


def _function(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One of pandas's own functions or constructors."""
    args, kwargs = tuple(map(moves.as_nest, args)), {key: moves.as_nest(arg) for key, arg in kwargs.items()}
    if is_recording():
        replay.check_function(func, args, kwargs)
    call = Call(name_of(func), func, args, kwargs)
    if moves_in((args, kwargs)):
        result = call.run(moves.flat if func in _FLAT else moves.construct)
    else:
        result = call_foreign(func, *steering((args, kwargs)))
    if isinstance(result, TABLES):
        for array in nested_items((args, kwargs)):
            if type(array) is Array and array._tape is current_tape() and sharing.shares(plain(result), array._value):
                expose(array)
                array._memory.foreign = True
    return result


def _numerical(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A function of NumPy or SciPy."""
    key, receiver = identify(func)
    if isinstance(func, np.ufunc) and func.nout == 1 and list(kwargs) == ["out"]:
        out = kwargs["out"][0] if type(kwargs["out"]) is tuple else kwargs["out"]
        if type(out) is Array and isinstance(result := operate(func, *args), TABLES):
            store(func, out, holders.array_of(result))
            return result
    handler = resolve(key)
    always = handler is not None and handler.always and key not in _SHUFFLES
    if not always and not moves_in((receiver, args, kwargs)):
        if any_active((args, kwargs)):
            return dispatch(func, *steering((args, kwargs)))
        if func in (np.asarray, np.asanyarray) and args and isinstance(args[0], TABLES):
            return sharing.constant(func(*plain(args), **plain(kwargs)), plain(args[0]))
        return NotImplemented
    if isinstance(func, np.ufunc) and len(args) == func.nin and not kwargs:
        return operate(func, *args)
    if func in _DELEGATING and args and isinstance(args[0], TABLES):
        if not compat.DISPATCH.holds:
            return call_foreign(func, args, kwargs, compat.DISPATCH.why)
        return compat.undispatched(func)(moves.as_holder(args[0]), *args[1:], **kwargs)
    sequences = (list,) if always else (list, tuple)  # a solver's tuple is for the user's function

    def bare(value: Any) -> Any:
        if type(value) in sequences:
            items = list(map(bare, value))
            return value if all(map(operator.is_, items, value)) else type(value)(items)
        return moves.as_nest(holders.array_of(value)) if is_held(value) else holders.array_of(value)

    def on_arrays() -> Any:
        arrays, options = tuple(map(bare, args)), {name: bare(arg) for name, arg in kwargs.items()}
        same = all(map(operator.is_, (*arrays, *options.values()), (*args, *kwargs.values())))
        return NotImplemented if same else dispatch(func, arrays, options)

    call = Call(name_of(func), func, args, kwargs)
    if always or "out" in kwargs or isinstance(func, np.ufunc) or not is_candidate(func, *plain((args, kwargs))):
        return call.run(lambda *_, **__: on_arrays(), eager=False)  # it may not be run twice
    return call.run(lambda *_, **__: arithmetic.by_arrays(call, on_arrays()))


def intercept(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Any call that passes the hook with a pandas object in it."""
    if type(func) is np.ufunc and len(args) == func.nin and not kwargs and moves_in(args):
        return operate(func, *args)
    receiver = identify(func)[1]
    if type(receiver) in INDEXERS:
        indexer = Indexer(receiver.obj, INDEXERS[type(receiver)], getattr(receiver, "axis", None))
        return getattr(indexer, func.__name__)(*args, **kwargs)
    if type(receiver) in TABLES or isinstance(receiver, (Table, *GROUPS, *WINDOWS)):
        if not isinstance(receiver, TABLES) and isinstance(receiver.obj, Table):  # grouped before it held any
            table = receiver.obj
            receiver = holders.hold(
                compat.over(receiver, plain(table)), compat.over(receiver, holders.shadow_of(table))
            )
        if getattr(getattr(type(plain(receiver)), func.__name__, None), "__name__", None) == func.__name__:
            return method(func.__name__, invoker(func.__name__, "pandas"), receiver, args, kwargs)
    if is_recording() and isinstance(receiver, pd.Index) and not moves_in((args, kwargs)):
        return method(func.__name__, invoker(func.__name__, "pandas"), receiver, args, kwargs)
    if not isinstance(func, Hashable):
        return NotImplemented
    if func is pd.pivot_table and args:
        return method("pivot_table", invoker("pivot_table", "pandas"), args[0], args[1:], kwargs)
    if func in OPERATORS:
        return operate(func, *args)
    if func in _FUNCTIONS or func in _FLAT:
        return _function(func, args, kwargs)
    if isinstance(func, np.ufunc) or library(func) in ("numpy", "scipy", "math", "statistics"):
        return _numerical(func, args, kwargs)
    return NotImplemented


class Indexer(Counterpart):
    """`table.loc` and its like."""

    def __init__(self, table: Any, name: str, axis: Any = None) -> None:
        self._table, self._name, self._axis = table, name, axis

    def _of(self, table: Any) -> Any:
        indexer = getattr(table, self._name)
        return indexer if self._axis is None else indexer(self._axis)

    def _plain(self) -> Any:
        return self._of(plain(self._table))

    def _parts(self) -> Any:
        return self._table

    def __call__(self, axis: Any = None) -> "Indexer":
        return Indexer(self._table, self._name, axis)

    def __getitem__(self, key: Any) -> Any:
        return method("__getitem__", lambda table, key: self._of(table)[key], self._table, (key,), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        method("__setitem__", lambda table, *args: self._of(table).__setitem__(*args), self._table, (key, value), {})


for _func in _FUNCTIONS | _FLAT:
    implements(_func, always=True, replayable=True)(lambda *args, _func=_func, **kwargs: _function(_func, args, kwargs))
