"""A call as a function of just its arrays and traced numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from diffmagic.core.device import MODULES
from diffmagic.core.forms import Function
from diffmagic.core.nests import nested_map, plain
from diffmagic.core.op import own_lists
from diffmagic.core.values import Array, Scalar


def lift(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Callable[..., Any], list[Any]]:
    """A call as a function of just the arrays and traced numbers in it, however they are nested; and those."""
    inputs: list[Any] = []

    def hole(item: object) -> Any:
        if type(item) is Scalar or type(item) is Array or type(item) in MODULES:
            inputs.append(item)
            return Hole(len(inputs) - 1)
        return plain(item)

    template = own_lists(nested_map(hole, (tuple(args), kwargs)))

    def function(*values: Any) -> Any:
        filled = nested_map(lambda item: values[item.index] if type(item) is Hole else item, template)
        return func(*filled[0], **filled[1])

    function.call = func, template  # type: ignore[attr-defined]
    return function, inputs


def key_of_call(function: Callable[..., Any]) -> object:
    """For an `Op` of a lifted function: equal calls give equal nests."""
    return function.call  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Hole:
    """Stands in a lifted call for its input of this number."""

    index: int
