"""One call with pandas objects: the tables of rules, and what happens where none applies."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from diffmagic.adapters.common import Rules
from diffmagic.adapters.pandas.choices import unrecordable
from diffmagic.adapters.pandas.holders import TABLES, hold, promote
from diffmagic.adapters.pandas.numbering import entries, kinds, number, shadow_with
from diffmagic.core.nests import nested_items, nested_map, plain
from diffmagic.core.op import Unsupported, decide, step_of
from diffmagic.core.tape import open_tape
from diffmagic.dispatch.effects import silenced
from diffmagic.dispatch.escapes import assume_used, escape
from diffmagic.dispatch.foreign import call_foreign
from diffmagic.model.findings import DiffmagicError

_PENDING = object()

# By name: the rules for Series and DataFrames, and for their groups and windows. Each takes a `Call` and its arguments.
TABLE_RULES, GROUP_RULES = Rules(), Rules()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For work on shadows and formulas. The real call has its say; a failure here only means that there is no rule."""
    with silenced():
        try:
            yield
        except (Unsupported, DiffmagicError):
            raise
        except Exception as error:
            raise Unsupported("its rule doesn't cover these arguments") from error


class Call:
    """`func(*args, **kwargs)`. For a method, the object is the first argument."""

    def __init__(self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.name, self.func, self.args, self.kwargs = name, func, args, kwargs
        self.target: Any = None  # the table that the call changes in place
        self._value = _PENDING

    @property
    def value(self) -> Any:
        """What pandas gives for the plain values. The call is made once."""
        if self._value is _PENDING:
            self._value = self.on(plain)
        return self._value

    @value.setter
    def value(self, value: Any) -> None:
        self._value = value

    def on(self, convert: Callable[[Any], Any]) -> Any:
        return self.func(*convert(self.args), **(self.kwargs and convert(self.kwargs)))

    def run(self, function: Callable[..., Any] | None, eager: bool = True) -> Any:
        """Apply a rule. If `eager`, the real call comes first, and the rule only traces its value."""
        try:
            if function is None:
                raise Unsupported
            if not eager:
                return function(self, *self.args, **self.kwargs)
            self.value  # noqa: B018
            with quietly():
                return function(self, *self.args, **self.kwargs)
        except Unsupported as reason:
            return self._escaped(str(reason))

    def _escaped(self, why: str) -> Any:
        """The real result. A table in it stays followed, so that it is reported only if it reaches the loss."""
        unrecordable(f"pandas's {self.name.strip('_')} can't be recorded")
        tables: list[Any] = []

        def call(*args: Any, **kwargs: Any) -> Any:
            if self._value is _PENDING:
                self._value = self.func(*args, **kwargs)
            tables.extend(item for item in nested_items(self._value) if type(item) in TABLES)
            # The zero comes back carrying the escape.
            return 0.0 if tables or self.target is not None else self._value

        call.__name__, call.__module__ = self.name, "pandas"
        probe = call_foreign(call, self.args, self.kwargs, why)
        if self.target is not None:
            shadow = self._shadow(plain(self.target), probe)
            if shadow is not None:
                promote(self.target, shadow)
            return None if self._value is None else self.target
        if not tables:
            return probe
        return nested_map(lambda item: self._marked(item, probe), self._value)

    def _marked(self, item: Any, probe: Any) -> Any:
        if type(item) in TABLES:
            shadow = self._shadow(item, probe)
            return item if shadow is None else hold(item, shadow)
        return probe + item if isinstance(item, float | np.ndarray) and np.result_type(item).kind in "fc" else item

    def _shadow(self, table: Any, probe: Any) -> Any:
        step = step_of(probe)
        if step is None:
            return None
        given = [axis for item in nested_items(plain(self.args)) if isinstance(item, TABLES) for axis in item.axes]
        for axis in table.axes:
            levels = axis.levels if isinstance(axis, pd.MultiIndex) else [axis]
            if any(level.dtype.kind == "f" for level in levels) and not any(map(axis.equals, given)):
                assume_used(
                    open_tape(), escape(open_tape(), self.name, [step], None, "labels can't hold traced values")
                )
        if set(kinds(table)) & set("iub"):
            decide(probe)
        return shadow_with(table, number(probe + entries(table), own=True), "fcO")
