# cython: binding=False, always_allow_keywords=False
"""What rewritten code calls. With no tape running, each hook changes nothing."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from diffmagic.capture.code import callables
from diffmagic.capture.code.compilers import decorator as decorator
from diffmagic.capture.code.rewrite import Origin
from diffmagic.capture.packages.runs import prepare
from diffmagic.core import scalars
from diffmagic.core.adoption import ADAPTERS, adopt, bare
from diffmagic.core.device import MODULES
from diffmagic.core.forms import SCALAR_LIKES, Function, Value
from diffmagic.core.marks import watch
from diffmagic.core.nests import ATOMS, is_flat, nested_map, plain
from diffmagic.core.packages import FOLLOWED, is_array_subclass
from diffmagic.core.tape import current_tape
from diffmagic.core.values import Array, Scalar, arithmetic, as_float, is_traced
from diffmagic.dispatch.escapes import as_text
from diffmagic.dispatch.marks import mark_result
from diffmagic.dispatch.protocols import Bound
from diffmagic.dispatch.registry import home, resolve
from diffmagic.dispatch.routing import dispatch

_MODULES, _SCALAR_LIKES, _FOLLOWED = MODULES, SCALAR_LIKES, FOLLOWED
_Function, _Method, _Builtin, _Module = FunctionType, MethodType, BuiltinFunctionType, ModuleType
_CONTAINERS = frozenset([list, tuple, dict, set, deque, defaultdict, OrderedDict])
_SELF_INDEXING = frozenset([*_CONTAINERS, str, range, type])
_PLAIN_ATTRIBUTES = frozenset([*ATOMS, Scalar, FunctionType, MethodType, BuiltinFunctionType, ModuleType, list, dict])
_ROUTED = frozenset([type, FunctionType, BuiltinFunctionType, np.ufunc, type(np.sum)])
_ROUTES: dict[Any, Callable[..., Any]] = {}  # what `call` has worked out for the functions of modules


def call(func: Any) -> Any:
    """What to call in place of `func`."""
    tape, kind = current_tape(), type(func)
    if tape is None:
        return callables.type_of if func is type else func  # a thread outside the run may meet wrappers too
    function = func.__func__ if kind is _Method else func
    if type(function) is _Function:
        constants = function.__code__.co_consts
        if constants and type(constants[-1]) is Origin and not constants[-1][1]:
            return func
    if kind in _ROUTED:
        route = _ROUTES.get(func)
        if route is not None:
            return route
    if kind is Bound or (kind is _Builtin and type(func.__self__) in _CONTAINERS and not tape.escapes.marked):
        return func
    if id(func) in tape.workspace.ready:
        return func
    route, lasting = callables.route(tape, func, Call)
    if lasting and kind in _ROUTED:
        _ROUTES[func] = route
    return route


def method(holder: object, name: str) -> Any:
    """What to call in place of `holder.name`."""
    func, tape = getattr(holder, name), current_tape()
    if type(holder) is not _Module and tape is not None and id(holder) in tape.escapes.marked:
        func = func if callables.is_method_of(func, holder) else mark_result(func, f".{name}", holder)
    return call(func)


class Call:
    """Stands for a library's function. `general` makes the call, unless it is a step on doubles or needs no step."""

    def __init__(self, func: Function, general: Callable[..., Any] | None = None) -> None:
        rule = resolve(func)
        self._func, self._general, self._recognise = func, general, callables.recogniser(func)
        self._code = scalars.CODES.get(rule and rule.on_doubles, 0)
        self._count = 1 if scalars.is_unary(self._code) or func is float else 2
        self._on_numbers = home(func) in ("math", "cmath", "builtins")

    def __call__(self, /, *args: Value, **kwargs: Any) -> Value:
        simple, traced = not kwargs or is_flat(kwargs.values()), False
        for arg in args:
            traced = traced or is_traced(arg)
            simple = simple and (is_traced(arg) or type(arg) in _SCALAR_LIKES or (type(arg) is tuple and is_flat(arg)))
        if simple and self._on_numbers and not (traced or kwargs):
            return self._func(*args)
        if simple and not kwargs and len(args) == self._count:
            result = arithmetic(self._code, args[0], args[-1], True) if self._code else None
            if self._func is float and type(args[0]) is Scalar:
                result = as_float(args[0])
            if result is not None:
                return result
        if self._general is not None:
            return self._general(*args, **kwargs)
        if simple or current_tape() is None:
            return dispatch(self._func, args, kwargs)
        return dispatch(self._func, nested_map(self._recognise, args), kwargs and nested_map(self._recognise, kwargs))


def attribute(holder: object, name: str) -> Any:
    value, tape = getattr(holder, name), current_tape()
    if tape is None or (type(value) is Array and value._tape is tape):
        return value
    kind, marked = type(value), tape.escapes.marked
    if kind in _PLAIN_ATTRIBUTES and (not marked or id(holder) not in marked):
        return value
    if type(holder) in _MODULES:
        return getattr(adopt(holder), name)
    if _FOLLOWED[kind.__module__]:
        prepare(kind)
    elif kind is np.flatiter and is_array_subclass(type(holder)):
        return adopt(bare(holder)).flat
    if not marked and kind not in _MODULES and kind is not Array and kind not in ADAPTERS:
        return value
    return mark_result(value, f".{name}", holder)


def updating(holder: object) -> Any:
    """What stands for `holder` in `holder.name += x`. A package's object may hold a plain array there."""
    return callables.Updated(holder, attribute) if _FOLLOWED[type(holder).__module__] else holder


def forget_routes() -> None:
    _ROUTES.clear()


def items(holder: object) -> Any:
    """What to subscript in place of `holder`."""
    if is_traced(holder) or type(holder) is list or type(holder) in _SELF_INDEXING or current_tape() is None:
        return holder
    return callables.subscripted(holder)


def modulo(left: Value, right: Value) -> Value:
    if type(left) is str and current_tape() is not None:
        return as_text(left % plain(right), right)
    return left % right


def identity(value: Any) -> Any:
    """The object that `is` should compare."""
    return value._value if is_traced(value) else value


def bound(value: object) -> Any:
    """The result of an operator, which a library may have made as a plain array."""
    if is_traced(value) or type(value) is float or type(value) is int:
        return value
    return adopt(value) if type(value) in _MODULES or type(value) in ADAPTERS else value


def caught() -> None:
    """Called where the user's code may have swallowed an exception. A refusal goes on."""
    tape = current_tape()
    if tape is not None and tape.workspace.refusal is not None:
        raise tape.workspace.refusal


def line(number: int, value: object) -> Any:
    if current_tape() is not None:
        watch(number, value)
    return value
