"""The tables that say how each library function is differentiated."""

import importlib
import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from diffmagic.core import device
from diffmagic.core.op import Op, Rule, lift
from diffmagic.core.tape import Kind

F = TypeVar("F", bound=Callable[..., Any])


class Handler(NamedTuple):
    function: Callable[..., Any]
    checked: bool  # the value is the library's own, and the handler's must agree with it
    always: bool  # called even if no argument is active
    blind: bool = False  # it takes the same steps whatever the values are, so they can be recorded for replay


UFUNCS: dict[Any, Op] = {}
HANDLERS: dict[Any, Handler] = {}
EXPANSIONS: dict[Any, Callable[..., Any]] = {}
# For a type whose instances change the meaning of any call: f(func, args, kwargs), or NotImplemented to go on.
INTERPOSERS: dict[type, Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]] = {}
# Modules of rules that are imported once the user has imported their library.
WAITING: dict[str, str] = {}


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def load_families() -> None:
    device.notice_cupy()
    if sys.modules.keys().isdisjoint(WAITING.values()):
        return
    for module, library in list(WAITING.items()):
        if sys.modules.get(library) and not getattr(sys.modules[library].__spec__, "_initializing", False):
            WAITING.pop(module, None)
            importlib.import_module(module)


def elementwise(ufunc: Any, *rules: Rule | None, **traits: Any) -> Op:
    """Give a ufunc one rule for each argument."""
    UFUNCS[ufunc] = op = Op(ufunc.__name__, ufunc, rules, elementwise=True, **traits)
    return op


def flat(*funcs: Any) -> None:
    """Declare functions piecewise constant."""
    for func in funcs:
        if hasattr(func, "nin") and func.nout == 1:
            UFUNCS[func] = Op(func.__name__, func, kind=Kind.FLAT, elementwise=True)
        else:
            HANDLERS[func] = Handler(partial(_flat_call, func), False, False, True)


def _flat_call(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, inputs = lift(func, args, kwargs)
    return Op(name_of(func), function, kind=Kind.FLAT)(*inputs)


def implements(*funcs: Any, always: bool = False) -> Callable[[F], F]:
    """The decorated function takes the place of `funcs`, and must give exactly their values.

    It may raise `Unsupported`. Arguments that its signature lacks have the same effect, and `out=` is taken care of.
    For a method, register the class's attribute; the instance is then the first argument.
    """
    return _registering(funcs, False, always)


def defines(*funcs: Any) -> Callable[[F], F]:
    """Like `implements`, for a formula that equals `funcs` up to rounding.

    The library computes the value and raises the errors. The formula only carries the gradient, and is set
    aside if its value disagrees. For a part of a result that is constant it may give None.
    """
    return _registering(funcs, True, False)


def _registering(funcs: tuple[Any, ...], checked: bool, always: bool) -> Callable[[F], F]:
    def register(function: F) -> F:
        for func in filter(None, funcs):
            HANDLERS[func] = Handler(function, checked, always)
        return function

    return register


def expands(func: Any) -> Callable[[F], F]:
    """The decorated formula stands for `func` in a recording for replay, where its simpler steps can be fused."""

    def register(formula: F) -> F:
        EXPANSIONS[func] = formula
        return formula

    return register


def blind(family: str, but: tuple[Any, ...] = ()) -> None:
    """Declare that the handlers which a module has registered so far choose nothing by their arguments' values."""
    for func, handler in HANDLERS.items():
        function = getattr(handler.function, "func", handler.function)
        if function.__module__ == family and function not in but:
            HANDLERS[func] = handler._replace(blind=True)


@cache
def method(name: str) -> Callable[..., Any]:
    """The function that stands for a method of arrays and scalars in the tables."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, name)(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    call.__module__ = "numpy.ndarray"
    return call


def wraps_callback(func: Any) -> bool:
    """Whether `func` came from np.vectorize, np.frompyfunc or cupy.fuse, and so only looks like a library's."""
    if type(func).__name__ == "Fusion":
        return True
    return isinstance(func, np.vectorize) or (type(func) is np.ufunc and func.__name__.endswith("(vectorized)"))


def identify(func: Any) -> tuple[Any, Any]:
    """The key of a callable in `HANDLERS`, and the object that it is a method of, if any."""
    if wraps_callback(func):
        return type(func).__call__, func
    receiver = getattr(func, "__self__", None)
    if receiver is None or isinstance(receiver, ModuleType | type):
        if isinstance(func, type) or hasattr(func, "__name__"):
            return func, None
        return getattr(type(func), "__call__", None), func  # noqa: B004
    return getattr(func, "__func__", None) or getattr(type(receiver), func.__name__, None), receiver


def home(func: Any) -> str:
    """The name of the module that a callable comes from."""
    if type(func).__name__ == "fortran":  # f2py's functions pass for built-in ones
        return "f2py"
    key, receiver = identify(func)
    module = getattr(key, "__module__", None) if receiver is None else type(receiver).__module__
    return module if isinstance(module, str) else getattr(func, "__objclass__", type(func)).__module__


def name_of(func: Any) -> str:
    return str(getattr(func, "__name__", None) or type(func).__name__)
