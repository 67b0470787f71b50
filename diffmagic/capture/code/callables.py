"""Telling what a callable or a subscripted object is, for the cases that the hooks can't tell at a glance."""

import functools
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType
from typing import Any

import numpy as np

from diffmagic import compat
from diffmagic.capture.code import spawning
from diffmagic.capture.code.bytecode import is_checkpoint
from diffmagic.capture.code.compilers import call_compiler, is_compilers
from diffmagic.capture.code.rewrite import is_rewritten, original
from diffmagic.capture.packages import following, runs
from diffmagic.capture.state.parameters import is_container
from diffmagic.core import device
from diffmagic.core.adoption import adopt
from diffmagic.core.device import MODULES
from diffmagic.core.forms import Function, Value
from diffmagic.core.indexing import setitem
from diffmagic.core.nests import Counterpart, nested_items, nested_map, plain
from diffmagic.core.op import is_live, step_of
from diffmagic.core.packages import is_compiled, is_followed
from diffmagic.core.positions import USER_FILES, is_user_class
from diffmagic.core.tape import Tape, open_tape
from diffmagic.core.values import Array, is_traced
from diffmagic.dispatch.registry import RULES, home, identify, load_families, resolve, words
from diffmagic.dispatch.routing import callback, dispatch

# Code that only moves values around or uses their protocols, and so can be handed traced values.
_TRANSPARENT = words("""
    IPython _abc _bisect _collections _functools _heapq _operator _queue _thread abc asyncio autograd bisect builtins
    collections concurrent contextlib copy dataclasses diffmagic enum functools gc heapq importlib inspect ipykernel
    itertools logging operator queue sys threading tqdm traceback types typing warnings weakref
""")
_CONVERSIONS = {"__array__": np.asarray, "__float__": float}


def route(tape: Tape, func: Any, routed: Callable[..., Function]) -> tuple[Function, bool]:
    """What to call in place of `func`, and whether that holds in every run. `routed` stands in for a library's."""
    if not callable(func) or isinstance(func, Counterpart):
        return func, False
    load_families()
    key, receiver = identify(func)
    if resolve(key) is None and (entry := following.entry(func)) is not None:
        return entry, False
    own = _users(tape, func)
    own = _special(func, routed) if own is None else own
    if own is not None:
        return own, False
    target = func.fun if getattr(func, "_is_autograd_primitive", False) and _is_numerical(func.fun) else func
    # A decorator's wrapper takes on the module of what it wraps, but not its globals.
    library = target.__globals__.get("__name__", "") if type(target) is FunctionType else home(target)
    if is_followed(type(receiver)) and not (isinstance(receiver, np.ndarray) or is_compiled(type(receiver))):
        library = _definer(func, key) or library  # it is inherited
    module, rule = sys.modules.get(getattr(func, "__module__", None) or ""), resolve(key)
    lasting = receiver is None and (type(func) is np.ufunc or getattr(module, getattr(func, "__name__", ""), 0) is func)
    if rule is not None and rule.stand_in is not None:
        return routed(func, rule.stand_in) if rule.on_doubles else rule.stand_in, True
    marked = is_followed(type(receiver)) and id(receiver) in tape.escapes.marked  # also its inherited methods count
    if library.partition(".")[0] in _TRANSPARENT and rule is None and not marked:
        return func, lasting
    if receiver is not None and is_container(receiver) and type(func) in (BuiltinFunctionType, MethodWrapperType):
        return routed(func) if tape.escapes.marked else func, False  # the user's class inherits it from a built-in one
    return routed(target), lasting


def _definer(method: Function, key: object) -> str | None:
    """The module of the class that a method comes from."""
    if type(function := getattr(method, "__func__", None)) is FunctionType:
        return function.__globals__.get("__name__")
    cls = getattr(method, "__objclass__", None) or getattr(key, "__objclass__", None)
    return cls and cls.__module__


def _users(tape: Tape, func: Function) -> Function | None:
    """For the user's own functions, classes and objects: what to call, once all that they reach is on the tape."""
    function = func.__func__ if type(func) is MethodType else func
    if type(function) is FunctionType:
        if not (USER_FILES[function.__code__.co_filename] or is_checkpoint(function) or original(function.__code__)):
            return None
        tape.workspace.capture.reach(func)
        return func if is_rewritten(function.__code__) else lambda *args, **kwargs: adopt(func(*args, **kwargs))
    if isinstance(func, functools.partial):
        return lambda *args, **kwargs: callback(func.func)(*func.args, *args, **(func.keywords | kwargs))
    if is_user_class(func if isinstance(func, type) else type(func)):
        tape.workspace.ready[id(func)] = tape.workspace.capture.reach(func)
        return func
    return None


def _special(func: Function, routed: Callable[..., Function]) -> Function | None:
    receiver = identify(func)[1]
    if type(receiver) in MODULES and type(adopt(receiver)) is Array:
        return getattr(adopt(receiver), func.__name__)
    if getattr(func, "__objclass__", None) in (np.ndarray, float) and receiver is None:  # `np.ndarray.view(x, ...)`
        return lambda array, /, *args, **kwargs: callback(_bound(func, array))(*args, **kwargs)
    if type(receiver) is np.ufunc and func.__name__ == "__call__":
        return routed(receiver)
    if (public := _dispatchers().get(id(func))) is not None:  # a package that overrides it calls the original thus
        return lambda *args, **kwargs: routed(func if _has_objects((args, kwargs)) else public)(*args, **kwargs)
    if is_traced(receiver) and func.__name__ in _CONVERSIONS:
        return functools.partial(routed(_CONVERSIONS[func.__name__]), receiver)
    if type(receiver) is np.ndarray and func.__name__ == "astype" and any(map(is_traced, nested_items(receiver))):
        return functools.partial(_objects_as_type, receiver)
    if hasattr(func, "cache_info") and type(getattr(func, "__wrapped__", None)) is FunctionType:
        return functools.partial(_call_cached, func)
    return functools.partial(call_compiler, func, routed(func)) if is_compilers(func) else spawning.route(func)


@functools.cache
def _dispatchers() -> dict[int, Function]:
    """NumPy's functions that have rules, by the identity of each one's form without `__array_function__`."""
    return {id(compat.undispatched(f)): f for f in RULES if type(f) is type(np.sum) and compat.DISPATCH.holds}


def _has_objects(values: object) -> bool:
    return any(is_followed(type(item)) for item in nested_items(values))


def _bound(descriptor: Any, array: Value) -> Any:
    return getattr(array, descriptor.__name__) if is_traced(array) else descriptor.__get__(array)


def is_method_of(func: Function, holder: object) -> bool:
    return getattr(func, "__self__", None) is holder or isinstance(func, FunctionType | type)


def _objects_as_type(array: Value, *args: Any, **kwargs: Any) -> Value:
    """`astype` for an object array that holds traced numbers."""
    result = plain(array).astype(*args, **kwargs)
    return dispatch(np.array, (array, result.dtype), {"order": "F" if np.isfortran(result) else "C"})


def _is_numerical(func: Function) -> bool:
    return isinstance(func, np.ufunc) or home(func).partition(".")[0] in ("numpy", "scipy")


def recogniser(func: Function) -> Function:
    """What to apply to the arguments of a library's function, to find the traced values that they stand for."""
    converter = "__float__" if home(func) == "math" or func is float else "__array__" if _is_numerical(func) else ""

    def recognise(value: object) -> Any:
        kind = type(value)
        if is_traced(value):
            return value
        if kind in MODULES:  # it may be an alias of traced memory
            return adopt(value) if id(device.owner(value)) in open_tape().workspace.owners else value
        converts = hasattr(kind, converter) and not (hasattr(kind, "__array_ufunc__") or isinstance(value, float))
        # Python would refuse a traced result from the user's converter.
        return getattr(value, converter)() if converts and is_user_class(kind) else value

    return recognise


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
            open_tape().workspace.cleanups.append(func.cache_clear)
        return result
    key = (func, nested_map(lambda item: step_of(item) or plain(item), (args, tuple(kwargs.items()))))
    marked = open_tape().escapes.marked
    if key not in marked:
        bound = (func.__self__,) if type(func) is MethodType else ()
        marked[key] = (callback(func.__wrapped__)(*bound, *args, **kwargs), None)
    return marked[key][0]


def subscripted(holder: object) -> Any:
    kind = type(holder)
    if isinstance(holder, Counterpart | type):
        return holder
    if is_followed(kind) and not (is_compiled(kind) or id(holder) in open_tape().escapes.marked):
        runs.prepare(kind)
        return holder
    transparent = is_container(holder) or kind.__module__.partition(".")[0] in _TRANSPARENT
    has_rule = resolve(getattr(kind, "__getitem__", None)) is not None
    if transparent and not has_rule and id(holder) not in open_tape().escapes.marked:
        return holder
    return _Items(holder) if hasattr(kind, "__getitem__") or hasattr(kind, "__setitem__") else holder


class Updated:
    """Reads an object's attributes by `read`, and sets them as usual."""

    def __init__(self, holder: object, read: Callable[[Any, str], Any]) -> None:
        object.__setattr__(self, "parts", (holder, read))

    def __getattribute__(self, name: str) -> Any:
        holder, read = object.__getattribute__(self, "parts")
        return read(holder, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, "parts")[0], name, value)


class _Items:
    """Sends the subscripts of a library's object the way of its other methods."""

    __slots__ = ("holder",)

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    def __getitem__(self, key: Any) -> Any:
        holder = adopt(self.holder)
        if holder is not self.holder or (type(holder) is np.ndarray and holder.dtype == object):
            return holder[key]
        return (
            callback(holder.__getitem__)(key) if is_followed(type(holder)) else dispatch(holder.__getitem__, (key,), {})
        )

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
