"""A class's operators and properties are called without a hook. For a run, their code asks first whether to follow."""

import functools
import importlib
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, MappingProxyType
from typing import Any

from diffmagic.capture.code.rewrite import Origin, original
from diffmagic.core.packages import FOLLOWED
from diffmagic.core.positions import USER_FILES
from diffmagic.model import tree

# These only look things up, or run while Python is busy with the object itself.
_UNGATED = frozenset(
    f"__{name}__"
    for name in """
        class_getitem del dir getattribute getstate init_subclass instancecheck reduce reduce_ex set_name setstate
        sizeof subclasscheck subclasshook
    """.split()  # noqa: SIM905
)
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_HOOK, _FUNCTION = "<hook>", "<function>"
_gates: dict[FunctionType, CodeType] = {}


def is_packages(function: object) -> bool:
    """Whether this is a Python function of a followed package."""
    if type(function) is not FunctionType:
        return False
    return FOLLOWED[function.__globals__.get("__name__")] and not USER_FILES[function.__code__.co_filename]


def implicit_functions(cls: type) -> Iterator[FunctionType]:
    """What Python may call for an operator or an attribute of one class's instances."""
    for name, member in list(vars(cls).items()):
        if name in _UNGATED:
            continue
        if type(member) in (FunctionType, staticmethod, classmethod):
            if name.startswith("__") and name.endswith("__"):
                yield from inner_functions(getattr(member, "__func__", member))
        elif hasattr(type(member), "__get__") and not isinstance(member, type):
            yield from inner_functions(member)


def inner_functions(wrapper: Any) -> Iterator[FunctionType]:
    """A function, or the functions that a descriptor or a decorator of Python's own has been given."""
    held: list[Any] = [
        wrapper,
        *(getattr(wrapper, name, None) for name in ("fget", "fset") if hasattr(type(wrapper), name)),
    ]
    if not is_packages(wrapper):
        held += tree.own_dict(wrapper).values()
        held += [inspect.unwrap(wrapper)] if type(wrapper) is FunctionType else []
    held += [each for table in held if type(table) is MappingProxyType for each in table.values()]  # singledispatch
    return (each for each in held if is_packages(each) and not each.__code__.co_flags & _ASYNC)


def gate(function: FunctionType) -> CodeType:
    """Code with a function's own signature, that hands its arguments to the hook `entering`."""
    code = function.__code__
    if function not in _gates or original(_gates[function]) is not code:
        hooks = importlib.import_module("diffmagic.capture.packages.hooks")
        made = _template(_signature(code), code.co_freevars, bool(code.co_flags & inspect.CO_GENERATOR))
        constants = [{_HOOK: hooks, _FUNCTION: (function,)}.get(each, each) for each in made.co_consts]
        _gates[function] = made.replace(
            co_consts=(*constants, Origin(code, sourceless=True)), co_name=code.co_name, co_qualname=code.co_qualname
        )
    return _gates[function]


def _signature(code: CodeType) -> tuple[str, str]:
    """The parameters of `code` as source, and the arguments that pass them on."""
    names = list(code.co_varnames)
    positional, named = names[: code.co_argcount], names[code.co_argcount :][: code.co_kwonlyargcount]
    rest = iter(names[len(positional) + len(named) :])
    star = [f"*{next(rest)}"] if code.co_flags & inspect.CO_VARARGS else []
    stars = [f"**{next(rest)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    only = code.co_posonlyargcount
    declared = [*positional[:only], *["/"] * bool(only), *positional[only:], *(star or ["*"] * bool(named)), *named]
    return ", ".join(declared + stars), ", ".join([*positional, *star, *(f"{name}={name}" for name in named), *stars])


@functools.cache
def _template(signature: tuple[str, str], free: tuple[str, ...], generator: bool) -> CodeType:
    shared = f"nonlocal {', '.join(free)}; " if free else ""
    call = f"({'yield from' * generator} {_HOOK!r}.entering({_FUNCTION!r})({signature[1]}))"
    code = compile(f"def _({', '.join(free)}):\n def _gate({signature[0]}): {shared}return {call}", __file__, "exec")
    for _ in range(2):
        code = next(each for each in code.co_consts if type(each) is CodeType)
    return code
