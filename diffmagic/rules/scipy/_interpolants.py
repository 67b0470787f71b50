"""The counterpart of SciPy's splines and interpolators."""

import contextlib
import copy
from functools import partial
from types import MethodType
from typing import Any

from diffmagic.core import device
from diffmagic.core.adoption import Proxy, adopt
from diffmagic.core.nests import ATOMS, nested_map, plain
from diffmagic.core.op import Unsupported
from diffmagic.core.values import Array, is_array, subview
from diffmagic.dispatch.effects import known_memory, unfollowed
from diffmagic.dispatch.foreign import answering
from diffmagic.dispatch.routing import traced
from diffmagic.rules.scipy._formulas import checked


class Interpolant(Proxy):
    """SciPy's own object, which gives every value, and formulas for those of its attributes that can move."""

    _held: dict[str, Any]

    def __init__(self, library: Any, **formulas: Any) -> None:
        vars(self).update(_original=library, _held={})
        for name, formula in formulas.items():
            value = getattr(library, name)
            if type(formula) is Array and is_array(value) and device.owner(value) is device.owner(plain(formula)):
                self._held[name] = subview(formula, value)  # SciPy kept the caller's array
            else:
                self._held[name] = checked(formula, value)
                if is_array(value) and plain(self._held[name]) is not value:
                    with contextlib.suppress(AttributeError):  # so that a write to the attribute reaches SciPy
                        setattr(library, name, plain(self._held[name]))

    def _parts(self) -> Any:
        return self._held

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return traced(type(self._original).__call__)(self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_held" not in vars(self):
            raise AttributeError(name)
        if name in self._held:
            return self._held[name]
        if name == "tck" and "c" in self._held:
            return self.t, self.c, self.k
        found = getattr(self._original, name)
        if type(found) is MethodType and found.__self__ is self._original:
            return partial(traced(found.__func__), self)
        if type(found) in ATOMS and not isinstance(found, float):
            return found
        return unfollowed(answering(type(self._original), found), (self,), {}, f"`.{name}` has no rule")

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, plain(value))
        self._held[name] = value

    def __deepcopy__(self, memo: dict[int, Any]) -> "Interpolant":
        other = Interpolant(copy.deepcopy(self._original))
        other._held.update(copy.deepcopy(self._held))  # apart, or the plain copies would stand for the traced arrays
        return other


def held(holder: Any, name: str) -> Any:
    """An attribute of a counterpart or of SciPy's own object, which may share an array with the run."""
    if issubclass(type(holder), Interpolant) and name in holder._held:
        return holder._held[name]
    if issubclass(type(holder), Proxy) and type(holder) is not Interpolant:
        return getattr(holder, name)
    if not hasattr(plain(holder), name):
        raise Unsupported("its rule doesn't know this version of SciPy")
    return nested_map(lambda item: adopt(item) if known_memory(item) else item, getattr(plain(holder), name))
