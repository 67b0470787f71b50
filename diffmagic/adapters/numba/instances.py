"""Instances of a `jitclass`, as followed code sees them."""

import functools
from collections.abc import Callable
from typing import Any

from diffmagic import compat
from diffmagic.core.adoption import Proxy
from diffmagic.core.forms import Value


def is_instance(value: object) -> bool:
    return (
        str(type(value).__module__).startswith("numba.experimental.jitclass") and compat.jit_members(value) is not None
    )


class Instance(Proxy):
    """It has traced copies of the fields, and calls methods through what `translate` makes of them."""

    def __init__(self, original: Any, fields: dict[str, Value], translate: Callable[[Any], Any]) -> None:
        vars(self).update(_original=original, _fields=fields, _translate=translate)

    def _parts(self) -> dict[str, Value]:
        return self._fields

    def __getattr__(self, name: str) -> Any:
        if name in self._fields:
            return self._fields[name]
        _, methods, getters = compat.jit_members(self._original)
        if name in getters:
            return self._translate(getters[name])(self)
        if name not in methods:
            raise AttributeError(name)
        return functools.partial(self._translate(methods[name]), self)

    def __setattr__(self, name: str, value: Value) -> None:
        self._fields[name] = value
