"""From an operator, a method or a function that meets a pandas object to its rule."""

import operator
import re
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pandas as pd

from diffmagic.core.dispatch import dispatch, store
from diffmagic.core.foreign import as_text, call_foreign, leak, show
from diffmagic.core.numeric import is_candidate
from diffmagic.core.op import step_of
from diffmagic.core.positions import USER_FILES
from diffmagic.core.protocols import OPERATORS
from diffmagic.core.registry import HANDLERS, INTERPOSERS, home, identify, implements, name_of, words
from diffmagic.core.tape import Tape, state
from diffmagic.core.values import (
    ADOPTERS,
    SAVERS,
    Array,
    Counterpart,
    adopt,
    expose,
    is_active,
    is_traced,
    nested_items,
    plain,
)
from diffmagic.rules.draws import draw
from diffmagic.rules.pandas import arithmetic, callbacks, holders, moves, sharing, writes
from diffmagic.rules.pandas.calls import GROUP_RULES, TABLE_RULES, Call, invoker
from diffmagic.rules.pandas.holders import GROUPS, PAIRS, TABLES, WINDOWS, Grouped, Table, is_held, steering
from diffmagic.rules.pandas.numbering import columns, is_moving, number, with_column

# Attributes that don't depend on the values, or only show them.
_FACTS = words("""
    __class__ __dict__ _typ attrs axes boxplot columns dtype dtypes empty flags groups hasnans hist index indices info
    keys name nbytes ndim ngroups plot shape size style
""")
_INDEXERS = {type(getattr(pd.Series(dtype=float), name)): name for name in ("loc", "iloc", "at", "iat")}
_TAKING_CONDITIONS = ("__getitem__", "__setitem__", "where", "mask")
# NumPy's functions that call the method of the same name.
_DELEGATING = words("""
    all amax amin any argmax argmin argsort around clip cumprod cumsum max mean min prod repeat round squeeze std sum
    take transpose var
""")
_FUNCTIONS = {pd.Series, pd.DataFrame, pd.DataFrame.from_dict, pd.DataFrame.from_records}
_FUNCTIONS |= {pd.concat, pd.melt, pd.merge, pd.merge_asof, pd.pivot, pd.to_numeric}
_FLAT = {pd.isna, pd.notna, pd.cut, pd.qcut}


def _moving(values: Any) -> bool:
    """Whether anything in a nest needs a twin. A holder is the answer itself, so its entries aren't searched."""
    return any(is_held(item) or is_moving(item) for item in nested_items(values))


def method(name: str, func: Callable[..., Any], receiver: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`func(receiver, *args, **kwargs)`, which is the method `name`."""
    if name == "sample" and (weights := kwargs.get("weights")) is not None:
        draw("sample draw", int, receiver[weights] if isinstance(weights, str) else weights)  # its odds may move
    table = isinstance(receiver, TABLES)
    if state.tape is None:
        return func(plain(receiver), *plain(args), **plain(kwargs))
    if name == "pipe" or (name == "assign" and table):
        return (callbacks.pipe if name == "pipe" else callbacks.assign)(receiver, *args, **kwargs)
    if name in _TAKING_CONDITIONS and table:
        keys = 1 if name == "__setitem__" else len(args)
        args, kwargs = (*callbacks.called(args[:keys], receiver), *args[keys:]), callbacks.called(kwargs, receiver)
    if name in ("query", "eval") and args:
        kwargs = _with_variables(args[0], kwargs)
    call = Call(name, func, (receiver, *args), kwargs)
    if name in callbacks.FUNCTION_AT and any(map(callbacks.is_users, nested_items((args, kwargs)))):
        return call.run(callbacks.with_function, eager=False)
    if not _moving(call.args) and not _moving(kwargs):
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
    if type(result) is Array and result._memory.step is None:
        return sharing.constant(result._value, receiver)
    return result


def _with_variables(expression: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """pandas looks for `@name` in its caller's frame, which isn't the user's here."""
    frame: Any = sys._getframe()
    while frame.f_back is not None and not USER_FILES[frame.f_code.co_filename]:
        frame = frame.f_back
    scope = {**kwargs.get("global_dict", frame.f_globals), **kwargs.get("local_dict", frame.f_locals)}
    names = re.findall(r"@\s*(\w+)", str(expression))
    return kwargs | {"local_dict": {name: scope[name] for name in names if name in scope}}


def operate(func: Any, *operands: Any) -> Any:
    """An operator or a ufunc."""
    call = Call(name_of(func).strip("_"), func, operands, {})
    if state.tape is None or not _moving(operands):
        return adopt(call.on(steering))
    if func is operator.matmul or func is np.matmul:
        return call.run(arithmetic.dot)
    return call.run(arithmetic.elementwise)


def update(table: Any, name: str, other: Any) -> Any:
    """`table += other` and its like."""
    call = Call(name, getattr(operator, f"__i{name}__"), (table, other), {})
    if state.tape is None or not _moving(call.args):
        call.on(steering)
    else:
        call.run(writes.overwrite(operate(getattr(operator, f"__{name}__"), table, other)), eager=False)
    return table


def _function(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One of pandas's own functions or constructors."""
    args, kwargs = tuple(map(moves.as_nest, args)), {key: moves.as_nest(arg) for key, arg in kwargs.items()}
    call = Call(name_of(func), func, args, kwargs)
    if _moving((args, kwargs)):
        result = call.run(moves.flat if func in _FLAT else moves.construct)
    else:
        result = call_foreign(func, *steering((args, kwargs)))
    if isinstance(result, TABLES):
        for array in nested_items((args, kwargs)):
            if type(array) is Array and array._tape is state.tape and sharing.shares(plain(result), array._value):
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
    handler = HANDLERS.get(key) if isinstance(key, Hashable) else None
    always = handler is not None and handler.always and name_of(func) != "shuffle"
    if not always and not _moving((receiver, args, kwargs)):
        if any(map(is_active, nested_items((args, kwargs)))):
            return dispatch(func, *steering((args, kwargs)))
        if func in (np.asarray, np.asanyarray) and args and isinstance(args[0], TABLES):
            return sharing.constant(func(*plain(args), **plain(kwargs)), plain(args[0]))
        return NotImplemented
    if isinstance(func, np.ufunc) and len(args) == func.nin and not kwargs:
        return operate(func, *args)
    if name_of(func) in _DELEGATING and getattr(np, name_of(func)) is func and args and isinstance(args[0], TABLES):
        return func._implementation(moves.as_holder(args[0]), *args[1:], **kwargs)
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


def interpose(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Any call that passes the hook with a pandas object in it."""
    receiver = identify(func)[1]
    if type(receiver) in _INDEXERS:
        indexer = Indexer(receiver.obj, _INDEXERS[type(receiver)], getattr(receiver, "axis", None))
        return getattr(indexer, func.__name__)(*args, **kwargs)
    if type(receiver) in TABLES or isinstance(receiver, (Table, *GROUPS, *WINDOWS)):
        if not isinstance(receiver, TABLES) and isinstance(receiver.obj, Table):  # grouped before it held any
            table = receiver.obj
            receiver = holders.hold(
                holders.over(receiver, plain(table)), holders.over(receiver, holders.twin_of(table))
            )
        if getattr(getattr(type(plain(receiver)), func.__name__, None), "__name__", None) == func.__name__:
            return method(func.__name__, invoker(func.__name__), receiver, args, kwargs)
    if not isinstance(func, Hashable):
        return NotImplemented
    if func is pd.pivot_table and args:
        return method("pivot_table", invoker("pivot_table"), args[0], args[1:], kwargs)
    if func in OPERATORS:
        return operate(func, *args)
    if func in _FUNCTIONS or func in _FLAT:
        return _function(func, args, kwargs)
    if isinstance(func, np.ufunc) or home(func).partition(".")[0] in ("numpy", "scipy", "math", "statistics"):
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


def _leaked(holder: Any, how: str) -> Any:
    for part in holder._parts():
        leak(part, how)
    return PAIRS[id(holder)].real


def _attribute(self: Any, name: str) -> Any:
    if name in vars(type(self)) or name in ("_plain", "_parts", "_array"):
        return object.__getattribute__(self, name)
    real = PAIRS[id(self)].real
    declared = getattr(type(real), name, None)
    if name in _INDEXERS.values():
        return Indexer(self, name)
    if name in ("boxplot", "hist", "plot") and state.tape is not None:
        show(state.tape, list(map(step_of, self._parts())))
    if (name in _FACTS and not (name == "size" and callable(declared))) or name.startswith(("_repr_", "_ipython_")):
        return getattr(real, name)
    if name.startswith("_"):  # code that didn't pass the hook is reading the entries
        found = getattr(real, name)
        _leaked(self, "code that reads a pandas object directly")
        return found
    if callable(declared) and not isinstance(declared, type):
        return lambda *args, **kwargs: method(name, invoker(name), self, args, kwargs)
    return method("__getitem__" if declared is None else name, lambda value: getattr(value, name), self, (), {})


def _set_attribute(self: Any, name: str, value: Any) -> None:
    if self.ndim == 2 and not hasattr(pd.DataFrame, name) and name in self.columns:
        self[name] = value
    else:
        method("__setattr__", setattr, self, (name, value), {})


def _special(name: str) -> Callable[..., Any]:
    def special(self: Any, *args: Any) -> Any:
        return method(name, invoker(name), self, args, {})

    special.__name__ = name  # a table may come to hold traced values between the two halves of `df[key] += ...`
    return special


def _showing(func: Callable[..., str]) -> Callable[..., str]:
    return lambda self, *args: as_text(func(PAIRS[id(self)].real, *args), self)


_SHARED: dict[str, Any] = {
    "__getattribute__": _attribute,
    "__getattr__": lambda self, name: getattr(PAIRS[id(self)].real, name),
    "__dir__": lambda self: dir(PAIRS[id(self)].real),
    "__len__": lambda self: len(PAIRS[id(self)].real),
    "__repr__": _showing(repr),
    "__str__": _showing(str),
    "__format__": _showing(format),
    "__reduce_ex__": lambda self, protocol: (operator.getitem, ((_leaked(self, "pickle"),), 0)),
    **{name: _special(name) for name in ("__getitem__", "__iter__")},
}
_BEHAVIOUR: dict[str, Any] = {
    **_SHARED,
    "_array": holders.array_of,
    "__pandas_priority__": 5000,
    "__setattr__": _set_attribute,
    "__contains__": lambda self, key: key in PAIRS[id(self)].real,
    "__bool__": lambda self: bool(PAIRS[id(self)].real),
    "__array__": lambda self, dtype=None, copy=None: np.array(
        _leaked(self, "a conversion to an array"), dtype, copy=copy
    ),
    "__array_ufunc__": lambda self, ufunc, how, *inputs, **kwargs: dispatch(
        ufunc if how == "__call__" else getattr(ufunc, how), inputs, kwargs
    ),
    "__deepcopy__": lambda self, memo=None: self.copy(),
    **{name: _special(name) for name in ("__setitem__", "__delitem__", "__copy__", "__round__")},
}


def _add_operator(func: Any) -> None:
    name = func.__name__.strip("_")
    _BEHAVIOUR[f"__{name}__"] = lambda *operands: operate(func, *operands)
    if hasattr(pd.Series, f"__r{name}__"):
        _BEHAVIOUR[f"__r{name}__"] = lambda self, other: operate(func, other, self)
    if hasattr(pd.Series, f"__i{name}__"):
        _BEHAVIOUR[f"__i{name}__"] = lambda self, other: update(self, name, other)


_mended: set[Tape] = set()


def _mend_operators(tape: Tape) -> None:
    """For this run, have `@`, `+=` and `df.column = ...` yield to a traced operand, as other operators do."""

    def mend(cls: type, name: str, at: int, traced: Callable[..., Any]) -> None:
        original = vars(cls)[name]

        def yielding(self: Any, *args: Any) -> Any:
            if is_traced(args[at]) or isinstance(args[at], Table):
                return traced(self, *args)
            return original(self, *args)

        setattr(cls, name, yielding)
        tape.cleanups.append(lambda: setattr(cls, name, original))

    def set_attribute(self: Any, name: str, value: Any) -> None:
        if self.ndim == 2 and not hasattr(type(self), name) and name in self.columns:
            return dispatch(self.__setitem__, (name, value), {})
        return plainly(self, name, value)

    base = pd.core.generic.NDFrame
    plainly = base.__setattr__
    _mended.add(tape)
    tape.cleanups += [lambda: _mended.remove(tape), writes.SEEN.clear]
    mend(base, "__setattr__", 1, set_attribute)
    mend(base, "_inplace_method", 0, lambda self, other, op: update(self, op.__name__.strip("_"), other))
    for cls in TABLES:
        mend(cls, "__matmul__", 0, lambda self, other: operate(operator.matmul, self, other))


def _adopt(value: Any) -> Any:
    """On sight of a plain table: trace the columns that are a parameter's memory. It stays the same object."""
    table = value if type(value) in TABLES else value.obj
    if state.tape not in _mended:
        _mend_operators(state.tape)
    if type(table) not in TABLES:
        return value
    if writes.has_views():
        writes.SEEN[id(table)] = table
    if any(memory.step is not None for memory in sharing.known(table)):
        twin = None
        for i, column in enumerate(columns(holders.alias(table))):
            array = adopt(column.to_numpy())
            if is_moving(array) and step_of(array) is not None:
                twin = with_column(table.copy() if twin is None else twin, i, number(array))
        if twin is not None:
            holders.promote(table, twin)
    return value


def _subclasses(cls: Any) -> list[type]:
    return [cls, *(each for sub in cls.__subclasses__() for each in _subclasses(sub))]


def _install() -> None:
    for func in OPERATORS:
        _add_operator(func)
    for cls, behaviour in ((holders.Series, _BEHAVIOUR), (holders.DataFrame, _BEHAVIOUR), (Grouped, _SHARED)):
        for name, value in behaviour.items():
            setattr(cls, name, value)
    grouped = [each for cls in GROUPS + WINDOWS for each in _subclasses(cls)]
    labels = [*_subclasses(pd.Index), *_subclasses(pd.api.extensions.ExtensionArray), type(pd.NA)]
    INTERPOSERS.update(
        dict.fromkeys([*TABLES, holders.Series, holders.DataFrame, *_INDEXERS, *grouped, *labels], interpose)
    )
    ADOPTERS.update(dict.fromkeys([*TABLES, *grouped], _adopt))
    SAVERS.update(dict.fromkeys(TABLES, writes.save))
    for func in _FUNCTIONS | _FLAT:
        implements(func, always=True)(lambda *args, _func=func, **kwargs: _function(_func, args, kwargs))


_install()
