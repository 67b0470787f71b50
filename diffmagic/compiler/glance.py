"""A quicker way to see that nothing has changed, for calls so short that walking the surroundings would dominate."""

import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from diffmagic.capture.state.parameters import Parameters
from diffmagic.compiler.freshness import Surroundings
from diffmagic.core.positions import is_user_class
from diffmagic.core.values import is_array

_ABSENT = object()
_FORM = operator.attrgetter("shape", "strides", "dtype")


class Glance:
    """Holds while every variable, dict, list and function that `now` reached has the very same objects in it.

    Where it reached anything else that can change, it isn't `complete`.
    """

    def __init__(self, now: Surroundings, parameters: Parameters, namespace: dict[str, Any]) -> None:
        self.parameters, self.values, self._now = parameters, parameters.values(), now
        scopes = [(scope, tuple(names)) for scope, names in now.scopes.values()]
        self._scopes = [*scopes, (namespace, tuple(parameters.tree.children))]
        self._holders = [(_PARTS[type(each)], each) for each in now.seen.values() if type(each) in _PARTS]
        self._arrays = [*now.arrays.values(), *filter(is_array, self.values.values())]
        self._contents, self._forms = self._look(), list(map(_FORM, self._arrays))
        reached = all(node.leaf or id(node.value) in now.seen for node in parameters.tree.children.values())
        simple = all(type(each) in _PARTS or _is_fixed(each) for each in now.seen.values())
        self.complete = reached and simple and not now.has_tables

    def _look(self) -> list[Any]:
        found = [scope.get(name, _ABSENT) for scope, names in self._scopes for name in names]
        for parts, holder in self._holders:
            found += parts(holder)
            found.append(holder)
        return found

    def holds(self, known: Surroundings) -> bool:
        """`known` must have matched the surroundings that this was made from."""
        found = self._look()
        same = len(found) == len(self._contents) and all(map(operator.is_, found, self._contents))
        return same and list(map(_FORM, self._arrays)) == self._forms and known.has_entries_of(self._now)


def _of_function(function: FunctionType) -> list[Any]:
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # one is empty
        cells = [object()]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, *vars(function).values(), *cells]


_PARTS: dict[type, Callable[[Any], Any]] = {
    dict: lambda holder: [*holder, *holder.values()],
    list: lambda holder: holder,
    FunctionType: _of_function,
}


def _is_fixed(value: object) -> bool:
    """Whether it counts only by its identity. The variables of a user's module are among the scopes."""
    if isinstance(value, type):
        return not is_user_class(value)
    return type(value) in (ModuleType, np.ufunc, type(np.sum)) or (
        type(value) is BuiltinFunctionType and isinstance(value.__self__, ModuleType)
    )
