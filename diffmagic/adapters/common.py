"""Rules and stand-ins for methods, by name."""

import functools
from collections.abc import Callable
from typing import Any

from diffmagic.dispatch.effects import Function
from diffmagic.dispatch.registry import F


class Rules(dict[str, Function]):
    """A type's rules, by the name of the method. As a decorator it adds one, for each of some names."""

    def __call__(self, names: str) -> Callable[[F], F]:
        def register(rule: F) -> F:
            self.update(dict.fromkeys(names.split(), rule))
            return rule

        return register


@functools.cache
def invoker(name: str, module: str) -> Function:
    """A function that calls the method `name` of its first argument, and that findings know by that name."""

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, name)(*args, **kwargs)

    call.__name__, call.__module__ = name.strip("_"), module
    return call
