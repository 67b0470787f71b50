"""How holders behave as objects, and what plain pandas objects need for a run. Each call goes to `routing`."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from diffmagic import compat
from diffmagic.adapters.common import invoker
from diffmagic.adapters.pandas import holders, loops, replay, sharing, writes
from diffmagic.adapters.pandas.choices import missing
from diffmagic.adapters.pandas.holders import GROUPS, PAIRS, TABLES, WINDOWS, Grouped, Table, is_held
from diffmagic.adapters.pandas.numbering import columns, is_moving, number, shadow_with, with_column
from diffmagic.adapters.pandas.routing import INDEXERS, Indexer, intercept, method, operate, update
from diffmagic.core.adoption import ADAPTERS, Adapter, adapt, adopt
from diffmagic.core.nests import plain
from diffmagic.core.op import step_of
from diffmagic.core.tape import current_tape, open_tape
from diffmagic.core.values import is_traced
from diffmagic.dispatch.effects import at_end, once_a_run
from diffmagic.dispatch.escapes import as_text, leak, show
from diffmagic.dispatch.protocols import OPERATORS
from diffmagic.dispatch.registry import words
from diffmagic.dispatch.routing import RECORDABLE, dispatch

# Attributes that don't depend on the values, or only show them.
_FACTS = words("""
    __class__ __dict__ _typ attrs axes boxplot columns dtype dtypes empty flags groups hasnans hist index indices info
    keys name nbytes ndim ngroups plot shape size style
""")


def _leaked(holder: Any, how: str) -> Any:
    for part in holder._parts():
        leak(part, how)
    return PAIRS[id(holder)].real


def _attribute(self: Any, name: str) -> Any:
    if name in vars(type(self)) or name in ("_plain", "_parts", "_array"):
        return object.__getattribute__(self, name)
    real = PAIRS[id(self)].real
    declared = getattr(type(real), name, None)
    if name in INDEXERS.values():
        return Indexer(self, name)
    if name in ("boxplot", "hist", "plot") and current_tape() is not None:
        show(open_tape(), list(map(step_of, self._parts())))
    if name == "hasnans" and is_held(self):
        missing(holders.traced_entries(self))
    if (name in _FACTS and not (name == "size" and callable(declared))) or name.startswith(("_repr_", "_ipython_")):
        return getattr(real, name)
    if name.startswith("_"):  # code that didn't pass the hook is reading the entries
        found = getattr(real, name)
        _leaked(self, "code that reads a pandas object directly")
        return found
    if callable(declared) and not isinstance(declared, type):
        return lambda *args, **kwargs: method(name, invoker(name, "pandas"), self, args, kwargs)
    return method("__getitem__" if declared is None else name, lambda value: getattr(value, name), self, (), {})


def _set_attribute(self: Any, name: str, value: Any) -> None:
    if self.ndim == 2 and not hasattr(pd.DataFrame, name) and name in self.columns:
        self[name] = value
    else:
        method("__setattr__", setattr, self, (name, value), {})


def _special(name: str) -> Callable[..., Any]:
    def special(self: Any, *args: Any) -> Any:
        return method(name, invoker(name, "pandas"), self, args, {})

    special.__name__ = name  # a table may come to hold traced values between the two halves of `df[key] += ...`
    return special


def _showing(func: Callable[..., str]) -> Callable[..., str]:
    return lambda self, *args: as_text(func(PAIRS[id(self)].real, *args), self)


_SHARED: dict[str, Any] = {
    "__getattribute__": _attribute,
    "__getattr__": lambda self, name: getattr(PAIRS[id(self)].real, name),
    "__dir__": lambda self: dir(PAIRS[id(self)].real),
    "__len__": lambda self: len(PAIRS[id(self)].real),
    "__bool__": lambda self: bool(PAIRS[id(self)].real),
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


@once_a_run
def _patch() -> None:
    """For this run, have `@`, `+=` and `df.column = ...` yield to a traced operand, and watch loops."""

    def replace(cls: type, name: str, new: Callable[..., Any]) -> None:
        cls = compat.definer(cls, name)
        at_end(functools.partial(setattr, cls, name, vars(cls)[name]))
        setattr(cls, name, new)

    def defer(cls: type, name: str, at: int, traced: Callable[..., Any]) -> None:
        original = getattr(cls, name)

        def yielding(self: Any, *args: Any) -> Any:
            if is_traced(args[at]) or issubclass(type(args[at]), Table):
                return traced(self, *args)
            return original(self, *args)

        replace(cls, name, yielding)

    def set_attribute(self: Any, name: str, value: Any) -> None:
        if self.ndim == 2 and not hasattr(type(self), name) and name in self.columns:
            return dispatch(self.__setitem__, (name, value), {})
        return plainly(self, name, value)

    plainly, iterate = pd.Series.__setattr__, pd.Series.__iter__
    at_end(writes.SEEN.clear)
    defer(pd.Series, "__setattr__", 1, set_attribute)
    replace(pd.Series, "__iter__", lambda self: loops.watched(iterate(self), compat.stored(self)))
    defer(pd.Series, compat.IN_PLACE, 0, lambda self, other, op: update(self, op.__name__.strip("_"), other))
    for cls in TABLES:
        defer(cls, "__matmul__", 0, lambda self, other: operate(operator.matmul, self, other))


def _adopt(value: Any) -> Any:
    """On sight of a plain table: trace the columns that are a parameter's memory. It stays the same object."""
    table = value if type(value) in TABLES else value.obj
    _patch()
    if type(table) not in TABLES:
        return value
    if writes.has_views():
        writes.SEEN[id(table)] = table
    if any(memory.row >= 0 for memory in sharing.known(table)):
        shadow = None
        for i, column in enumerate(columns(holders.alias(table))):
            array = adopt(column.to_numpy())
            if is_moving(array) and step_of(array) is not None:
                shadow = with_column(table.copy() if shadow is None else shadow, i, number(array))
        if shadow is not None:
            holders.promote(table, shadow)
    return value


def _trace(table: Any, entries: Any) -> None:
    """The table is a parameter. Other tables that share its memory are copies, as pandas has it, and stay constant."""
    _adopt(table)
    holders.promote(table, shadow_with(plain(table).copy(), number(entries, own=True)))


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
    adapt(TABLES, Adapter(intercept, _adopt, writes.save, labelled=True, trace=_trace))
    adapt([holders.Series, holders.DataFrame], Adapter(intercept, labelled=True))
    adapt(grouped, Adapter(intercept, _adopt))
    adapt([*INDEXERS, *labels], Adapter(intercept))
    RECORDABLE.update({kind: replay.contents for kind, adapter in ADAPTERS.items() if adapter.intercept is intercept})


_install()
