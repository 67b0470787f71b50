"""Taking the tracers out of packages' objects."""

import gc
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from diffmagic.capture.packages.search import Tracers
from diffmagic.capture.state.walk import Walk
from diffmagic.core.positions import USER_FILES
from diffmagic.model import tree


class Unwrapping(Walk):
    """Goes through containers and packages' objects, but not through the user's code."""

    def __init__(self, unwrap: Callable[[Any], Any]) -> None:
        super().__init__()
        self._unwrap, self._tracers = unwrap, Tracers()
        self._replaced: list[tuple[Any, Any, Any, Any]] = []

    def convert(self, value: object) -> Any:
        return self._unwrap(value)

    def opens(self, value: object) -> bool:
        return self._tracers.may_be_in(value)

    def open(self, holder: Any) -> None:
        """Go through one holder, even if it is a class, a function or a closure's cell."""
        if isinstance(holder, type | FunctionType):
            self._swap(holder, [(tree.Attr(name), value) for name, value in vars(holder).items()])
        elif type(holder) is CellType and (held := gc.get_referents(holder)):
            holder.cell_contents = self._visit(held[0])
        self.reach(holder)

    def put_back(self) -> None:
        """Wherever nothing else has been stored since."""
        for holder, key, old, new in self._replaced:
            if any(each == key and value is new for each, value in tree.slots(holder)):
                tree.put(holder, key, old)

    def _swap(self, holder: object, slots: list[tuple[Any, Any]]) -> None:
        for key, value in slots:
            if (new := self._visit(value)) is not value:
                tree.put(holder, key, new)
                self._replaced.append((holder, key, value, new))

    def _swap_items(self, items: list[Any]) -> None:
        self._swap(items, list(enumerate(items)))

    def _function(self, function: FunctionType) -> None:
        if not USER_FILES[function.__code__.co_filename]:
            super()._function(function)

    def _class(self, cls: type) -> None:
        pass
