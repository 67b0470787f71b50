"""The tables that say how each library function is differentiated."""

import importlib
import sys
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from diffmagic.core import device
from diffmagic.core.forms import Function, Kind
from diffmagic.core.lifting import key_of_call, lift
from diffmagic.core.op import Op
from diffmagic.core.packages import FOLLOWED
from diffmagic.core.primitives import Pullback

_FUNCTIONS = (np.ufunc, type(np.sum), FunctionType)
F = TypeVar("F", bound=Callable[..., Any])


class Rule(NamedTuple):
    """All that is known about how to differentiate one function."""

    function: Callable[..., Any] | None = None  # takes the call's place on traced values
    checked: bool = False  # the value is the library's own, and the function's must agree with it
    always: bool = False  # it is called even if no argument is active
    replayable: bool = False  # it takes the same steps whatever the values are, so they can be replayed
    op: Op | None = None  # for a ufunc: its one step
    expansion: Callable[..., Any] | None = None  # a formula for recordings, whose simpler steps can be fused
    stand_in: Callable[..., Any] | None = None  # for a built-in function: what user's code calls, whatever is traced
    on_doubles: np.ufunc | None = None  # the ufunc whose step it is, if its arguments are doubles


RULES: dict[Any, Rule] = {}
# Modules of rules that are imported once the user has imported their library.
WAITING: dict[str, str] = {}
CALLBACK_WRAPPERS: list[type] = [np.vectorize]


def resolve(key: object) -> Rule | None:
    """The rule for a function, or for what `identify` makes of a method or a callable object."""
    try:
        return RULES.get(key)
    except TypeError:  # it can't be hashed
        return None


def amend(func: Function, **parts: Any) -> None:
    RULES[func] = RULES.get(func, Rule())._replace(**parts)


def op_of(ufunc: np.ufunc) -> Op:
    op = RULES[ufunc].op
    assert op is not None, ufunc
    return op


def declare_ufunc(op: Op) -> Op:
    amend(op.forward, function=op, op=op.with_rows(), replayable=True)  # its rules have a flag of their own
    return op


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


def elementwise(ufunc: np.ufunc, *rules: Pullback | None, **traits: Any) -> Op:
    """Give a ufunc one rule for each argument."""
    return declare_ufunc(Op(ufunc.__name__, ufunc, rules, elementwise=True, **traits))


def flat(*funcs: Any, switch: bool = False) -> None:
    """Declare functions piecewise constant. A `switch` compares or rounds."""
    for func in funcs:
        if hasattr(func, "nin") and func.nout == 1:
            declare_ufunc(Op(func.__name__, func, kind=Kind.FLAT, elementwise=True, switch=switch))
        else:
            amend(func, function=partial(_flat_call, func, switch), replayable=True)


def _flat_call(func: Function, switch: bool, /, *args: Any, **kwargs: Any) -> Any:
    function, inputs = lift(func, args, kwargs)
    return Op(name_of(func), function, kind=Kind.FLAT, key=key_of_call(function), switch=switch)(*inputs)


def implements(*funcs: Any, always: bool = False, replayable: bool = False) -> Callable[[F], F]:
    """The decorated function takes the place of `funcs`, and must give exactly their values.

    It may raise `Unsupported`. Arguments that its signature lacks have the same effect, and `out=` is taken care of.
    With `replayable`, it chooses nothing by its arguments' values. For a method, register the class's
    attribute; the instance is then the first argument.
    """
    return _registering(funcs, checked=False, always=always, replayable=replayable)


def defines(*funcs: Any, replayable: bool = False) -> Callable[[F], F]:
    """Like `implements`, for a formula that equals `funcs` up to rounding.

    The library computes the value and raises the errors. The formula only carries the gradient, and is set
    aside if its value disagrees. For a part of a result that is constant it may give None.
    """
    return _registering(funcs, checked=True, always=False, replayable=replayable)


def _registering(funcs: tuple[Any, ...], **traits: bool) -> Callable[[F], F]:
    def register(function: F) -> F:
        for func in filter(None, funcs):
            amend(func, function=function, **traits)
        return function

    return register


def follows(*modules: str) -> None:
    """Follow a library's own Python in these modules or packages, for each function there that has no rule."""
    FOLLOWED.declare(modules)


def expands(func: Function) -> Callable[[F], F]:
    """The decorated formula stands for `func` in a recording for replay, where its simpler steps can be fused."""

    def register(formula: F) -> F:
        amend(func, expansion=formula)
        return formula

    return register


@cache
def method(name: str) -> Callable[..., Any]:
    """The function that stands for a method of arrays and scalars in the tables."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, name)(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    call.__module__ = "numpy.ndarray"
    return call


def wraps_callback(func: Function) -> bool:
    """Whether `func` came from np.vectorize, np.frompyfunc or cupy.fuse, and so only looks like a library's."""
    if type(func) is np.ufunc:  # one that calls Python has a single loop, over objects
        return func.ntypes == 1 and func.types == ["O" * func.nin + "->" + "O" * func.nout]
    return issubclass(type(func), tuple(CALLBACK_WRAPPERS))


def identify(func: Function) -> tuple[Any, Any]:
    """The key of a callable in `RULES`, and the object that it is a method of, if any."""
    if type(func) in _FUNCTIONS and func in RULES:
        return func, None
    if wraps_callback(func):
        return type(func).__call__, func
    receiver = getattr(func, "__self__", None)
    if receiver is None or isinstance(receiver, ModuleType | type):
        if isinstance(func, type) or hasattr(func, "__name__"):
            return func, None
        return getattr(type(func), "__call__", None), func  # noqa: B004
    return getattr(func, "__func__", None) or getattr(type(receiver), func.__name__, None), receiver


def home(func: Function) -> str:
    """The name of the module that a callable comes from."""
    if type(func).__name__ == "fortran":  # f2py's functions pass for built-in ones
        return "f2py"
    key, receiver = identify(func)
    module = getattr(key, "__module__", None) if receiver is None else type(receiver).__module__
    return module if isinstance(module, str) else getattr(func, "__objclass__", type(func)).__module__


def name_of(func: Function) -> str:
    return str(getattr(func, "__name__", None) or type(func).__name__)
