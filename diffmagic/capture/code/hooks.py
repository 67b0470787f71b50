"""What rewritten code calls. With no tape running, each hook changes nothing."""

import functools
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from diffmagic.capture.code import spawning
from diffmagic.capture.code.bytecode import is_checkpoint
from diffmagic.capture.code.rewrite import Origin, original
from diffmagic.capture.state.parameters import is_container
from diffmagic.core import device
from diffmagic.core.device import MODULES
from diffmagic.core.indexing import setitem
from diffmagic.core.marks import watch
from diffmagic.core.op import Op, Unsupported, is_live, step_of
from diffmagic.core.positions import USER_FILES, is_user_class
from diffmagic.core.shortcuts import short_step
from diffmagic.core.tape import SCALAR_LIKES, Kind, state
from diffmagic.core.values import (
    ADOPTERS,
    ATOMS,
    Array,
    Counterpart,
    Scalar,
    adopt,
    is_traced,
    nested_items,
    nested_map,
    plain,
)
from diffmagic.dispatch.escapes import as_text
from diffmagic.dispatch.foreign import mark_result
from diffmagic.dispatch.protocols import Bound
from diffmagic.dispatch.registry import UFUNCS, home, identify, load_families, words
from diffmagic.dispatch.routing import OPERANDS, dispatch, handler_of

# Code that only moves values around or uses their protocols, and so can be handed traced values.
_TRANSPARENT = words("""
    IPython _abc _bisect _collections _functools _heapq _operator _queue _thread abc asyncio autograd bisect builtins
    collections concurrent contextlib copy dataclasses diffmagic enum functools gc heapq importlib inspect ipykernel
    itertools logging operator queue sys threading tqdm traceback types typing warnings weakref
""")
_SELF_INDEXING = frozenset([list, tuple, dict, str, range, type, deque, defaultdict, OrderedDict, Array, Scalar])
_PLAIN_ATTRIBUTES = frozenset([*ATOMS, Scalar, FunctionType, MethodType, BuiltinFunctionType, ModuleType, list, dict])
_ROUTED = frozenset([type, FunctionType, BuiltinFunctionType, np.ufunc, type(np.sum)])
_FUSERS = ("cupy._core.fusion", "cupyx.jit._interface")
ROUTES: dict[Any, Any] = {}  # a library's function, and what to call in its place


def call(func: Any) -> Any:
    """What to call in place of `func`."""
    tape = state.tape
    if tape is None:
        return type_of if func is type else func  # a thread outside the run may meet wrappers too
    kind = type(func)
    function = func.__func__ if kind is MethodType else func
    if type(function) is FunctionType:
        code = function.__code__
        if code.co_consts and type(code.co_consts[-1]) is Origin:
            return functools.partial(_call_sourceless, func) if code.co_consts[-1].sourceless else func
        if USER_FILES[code.co_filename] or is_checkpoint(function):
            tape.reacher.reach(func)
            return call(func) if original(function.__code__) else functools.partial(_call_sourceless, func)
    if kind is Bound:
        return func
    if kind in _ROUTED:
        route = ROUTES.get(func)
        if route is not None:
            return route
    return _route(tape, func)


def _route(tape: Any, func: Any) -> Any:
    if not callable(func) or isinstance(func, Counterpart):
        return func
    key, receiver = identify(func)
    if isinstance(func, functools.partial):
        return lambda *args, **kwargs: call(func.func)(*func.args, *args, **(func.keywords | kwargs))
    if is_user_class(func if isinstance(func, type) else type(func)):
        tape.reacher.reach(func)
        return func
    if type(receiver) in MODULES and type(adopt(receiver)) is Array:
        return getattr(adopt(receiver), func.__name__)
    if type(receiver) is np.ndarray and func.__name__ == "astype" and any(map(is_traced, nested_items(receiver))):
        return functools.partial(_objects_as_type, receiver)
    if hasattr(func, "cache_info") and type(getattr(func, "__wrapped__", None)) is FunctionType:
        return functools.partial(_call_cached, func)
    if (spawner := spawning.route(func)) is not None:
        return spawner
    if _is_compilers(func):
        return functools.partial(_call_compiler, func)
    load_families()
    target = func.fun if getattr(func, "_is_autograd_primitive", False) and _is_numerical(func.fun) else func
    # A decorator's wrapper takes on the module of what it wraps, but not its globals.
    library = target.__globals__.get("__name__", "") if type(target) is FunctionType else home(target)
    if library.partition(".")[0] in _TRANSPARENT and handler_of(key) is None:
        route = func
    elif receiver is not None and is_container(receiver) and type(func) is BuiltinFunctionType and not tape.marked:
        route = func  # a method that the user's class inherits from list or dict
    else:
        route = library_route(target)
    module = sys.modules.get(getattr(func, "__module__", None) or "")
    lasting = type(func) is np.ufunc or getattr(module, getattr(func, "__name__", ""), None) is func
    if type(func) in _ROUTED and receiver is None and lasting:
        ROUTES[func] = route
    return route


def _objects_as_type(array: Any, *args: Any, **kwargs: Any) -> Any:
    """`astype` for an object array that holds traced numbers."""
    result = plain(array).astype(*args, **kwargs)
    return dispatch(np.array, (array, result.dtype), {"order": "F" if np.isfortran(result) else "C"})


def _is_numerical(func: Any) -> bool:
    return isinstance(func, np.ufunc) or home(func).partition(".")[0] in ("numpy", "scipy")


def library_route(func: Any) -> Callable[..., Any]:
    op = UFUNCS.get(func) if isinstance(func, np.ufunc) else None
    smooth = type(op) is Op and op.kind is Kind.SMOOTH and bool(op.rules) and all(op.rules)
    scalar = home(func) in ("math", "cmath", "builtins")

    converter = "__float__" if home(func) == "math" or func is float else "__array__" if _is_numerical(func) else ""

    def recognise(value: Any) -> Any:
        kind = type(value)
        if (
            hasattr(kind, converter)
            and is_user_class(kind)
            and not (hasattr(kind, "__array_ufunc__") or isinstance(value, float))
        ):
            return getattr(value, converter)()  # Python would refuse a traced result from it
        return _recognise(value)

    def routed(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            if smooth and len(args) == func.nin and (result := short_step(op, func, args)) is not None:
                return result
            if op is not None and len(args) == func.nin and OPERANDS.issuperset(map(type, args)):
                try:
                    return op.run(func, args)
                except Unsupported:
                    return dispatch(func, args, kwargs)
            if scalar and all(type(arg) in SCALAR_LIKES for arg in args):
                return func(*args)
        if state.tape is not None:
            args = args if OPERANDS.issuperset(map(type, args)) else nested_map(recognise, args)
            kwargs = kwargs and nested_map(recognise, kwargs)
        return dispatch(func, args, kwargs)

    return routed


def _recognise(value: Any) -> Any:
    """A plain array that is an alias of traced memory, as the traced array that it is."""
    return adopt(value) if type(value) in MODULES and id(device.owner(value)) in state.tape.owners else value


def _call_sourceless(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return adopt(func(*args, **kwargs))


def _is_compilers(func: Any) -> bool:
    return any(name.partition(".")[0] == "numba" or name in _FUSERS for name in (home(func), type(func).__module__))


def _call_compiler(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A compiler reads the code and the globals of a function, and must find them as they were written."""
    if len(args) == 1 and type(args[0]) is FunctionType and not hasattr(func, "py_func"):
        return decorator(func)(args[0], **kwargs)
    function = getattr(func, "py_func", None)
    if type(function) is not FunctionType or (written := original(rewritten := function.__code__)) is None:
        return library_route(func)(*args, **kwargs)
    try:
        function.__code__ = written
        return library_route(func)(*args, **kwargs)
    finally:
        function.__code__ = rewritten


def decorator(func: Any) -> Any:
    """What to decorate with in place of `func`."""
    if not (callable(func) and _is_compilers(func)):
        return func

    def decorate(function: Any, **options: Any) -> Any:
        if type(function) is FunctionType and (written := original(function.__code__)):
            copy = FunctionType(written, function.__globals__, None, function.__defaults__, function.__closure__)
            copy.__kwdefaults__, function = function.__kwdefaults__, functools.update_wrapper(copy, function)
            del copy.__dict__["__wrapped__"]
        return func(function, **options)

    return decorate


def caught() -> None:
    """Called where the user's code may have swallowed an exception. A refusal goes on."""
    if state.tape is not None and state.tape.refusal is not None:
        raise state.tape.refusal


def type_of(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 3:
        return type(args[0], args[1], {"__module__": sys._getframe(1).f_globals.get("__name__"), **args[2]}, **kwargs)
    if len(args) == 1 and is_traced(args[0]):
        return args[0].__class__
    return type(*(plain(arg) if isinstance(arg, Counterpart) else arg for arg in args), **kwargs)


def _call_cached(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A cache would answer a traced argument with the result for an equal one, so key it by step for this run."""
    if not is_live((args, kwargs)):
        result = adopt(func(*args, **kwargs))
        if is_live(result):  # in a later run it would be a constant
            state.tape.cleanups.append(func.cache_clear)
        return result
    key = (func, nested_map(lambda item: step_of(item) or plain(item), (args, tuple(kwargs.items()))))
    marked = state.tape.marked
    if key not in marked:
        marked[key] = (call(func.__wrapped__)(*args, **kwargs), None)
    return marked[key][0]


def attribute(holder: Any, name: str, *default: Any) -> Any:
    value = getattr(holder, name, *default)
    tape, kind = state.tape, type(value)
    if tape is None or (kind is Array and value._tape is tape):
        return value
    if kind in _PLAIN_ATTRIBUTES and id(holder) not in tape.marked:
        return value
    if type(holder) in MODULES:
        return getattr(adopt(holder), name)
    return mark_result(value, f".{name}", holder)


def items(holder: Any) -> Any:
    """What to subscript in place of `holder`."""
    kind = type(holder)
    if kind in _SELF_INDEXING or state.tape is None or isinstance(holder, Counterpart | type):
        return holder
    if id(holder) not in state.tape.marked and (
        is_container(holder) or kind.__module__.partition(".")[0] in _TRANSPARENT
    ):
        return holder
    return _Items(holder) if hasattr(kind, "__getitem__") or hasattr(kind, "__setitem__") else holder


class _Items:
    """Sends the subscripts of a library's object the way of its other methods."""

    __slots__ = ("holder",)

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    def __getitem__(self, key: Any) -> Any:
        holder = adopt(self.holder)
        if holder is not self.holder or (type(holder) is np.ndarray and holder.dtype == object):
            return holder[key]
        return dispatch(holder.__getitem__, (key,), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        holder = self.holder
        if type(holder) in MODULES and holder.dtype == object:
            holder[key] = value
        elif type(holder) in MODULES:
            setitem(holder, key, value)
        elif hasattr(holder, "__setitem__"):
            dispatch(holder.__setitem__, (key, value), {})
        else:
            holder[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.holder[plain(key)]


def modulo(left: Any, right: Any) -> Any:
    if type(left) is str and state.tape is not None:
        return as_text(left % plain(right), right)
    return left % right


def identity(value: Any) -> Any:
    """The object that `is` should compare."""
    return value._value if is_traced(value) else value


def bound(value: Any) -> Any:
    return adopt(value) if type(value) in MODULES or type(value) in ADOPTERS else value


def line(number: int, value: Any) -> Any:
    if state.tape is not None:
        watch(number, value)
    return value
