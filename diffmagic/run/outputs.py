"""Named outputs: a dict or a ragged tuple of results is one vector for a run, and is taken apart for the user."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from diffmagic.core.nests import plain, rebuild
from diffmagic.core.values import copied
from diffmagic.dispatch.routing import dispatch
from diffmagic.model import paths
from diffmagic.model.findings import DiffmagicError
from diffmagic.model.labelled import as_slope, labelled
from diffmagic.model.labels import Labels, is_dataset, units_of
from diffmagic.model.results import Gradients
from diffmagic.run.evaluate import as_result
from diffmagic.run.objective import Objective
from diffmagic.run.workers import Repeated


class _Block(NamedTuple):
    start: int
    shape: tuple[int, ...]

    def of(self, rows: Any) -> Any:
        """This output's part of an array whose first axis runs over the joined vector."""
        part = rows[self.start : self.start + math.prod(self.shape)]
        return copied(part.reshape(self.shape + rows.shape[1:])[()])


class _Outputs:
    """A cell's `finish`. A replay doesn't call it, so it knows each structure by the number of its entries."""

    def __init__(self) -> None:
        self.patterns: dict[int, Any] = {}  # None for a plain array
        self.units: dict[str, Labels] = {}  # of each output

    def __call__(self, result: Any) -> Any:
        parts: list[Any] = []

        def block(name: str, value: Any) -> _Block:
            self.units[name] = units_of(value)
            try:
                value = as_result(value)
            except DiffmagicError as error:
                raise DiffmagicError(str(error).replace("The loss", f"The output {name}")) from None
            start = sum(np.size(plain(part)) for part in parts)
            parts.append(dispatch(np.ravel, (value,), {}))
            return _Block(start, np.shape(plain(value)))

        result = dict(result.data_vars) if is_dataset(result) else result
        pattern = _mapped(block, result) if _is_nest(result) else None
        if pattern is not None and not parts:
            raise DiffmagicError("The result is empty. End the cell with a number, an array, or a dict of them.")
        result = as_result(result) if pattern is None else dispatch(np.concatenate, (parts,), {})
        if self.patterns.setdefault(np.size(plain(result)), pattern) != pattern:
            raise DiffmagicError("The names or the shapes of the cell's outputs changed from one run to the next.")
        return result


def _is_nest(value: Any) -> bool:
    """A tuple or a list of results of one shape is an array."""
    if not isinstance(value, tuple | list) or type(value) is _Block:
        return isinstance(value, dict)
    if any(type(item) is _Block or _is_nest(item) or units_of(item).unit is not None for item in value):
        return True
    return len({np.shape(plain(item)) for item in value}) > 1


def _mapped(convert: Callable[[str, Any], Any], value: Any, name: str = "result") -> Any:
    if not _is_nest(value):
        return convert(name, value)
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    items = {key: _mapped(convert, item, name + paths.spell_key(key)) for key, item in pairs}
    if isinstance(value, tuple):
        return rebuild(value, list(items.values()))
    return items if isinstance(value, dict) else list(items.values())


def allow_outputs(objective: Objective) -> None:
    """Let the cell end in several results. Not on a cluster, whose workers would keep their structure."""
    if not (isinstance(objective, Repeated) and objective.workers.remote):
        objective.cell.finish = _Outputs()


def _pattern(objective: Objective, value: Any) -> Any:
    finish = objective.cell.finish
    return finish.patterns.get(np.size(value)) if isinstance(finish, _Outputs) else None


def value_by_output(objective: Objective, value: Any) -> Any:
    pattern = _pattern(objective, value)
    return value if pattern is None else _mapped(lambda _, block: block.of(value), pattern)


def by_output(objective: Objective, joined: Gradients) -> Gradients:
    """The value, and each leaf's Jacobian, in the structure of the cell's result."""
    if (pattern := _pattern(objective, joined.value)) is None:
        return joined

    units = objective.cell.finish.units  # type: ignore[union-attr]

    def split(entries: dict[str, Any]) -> dict[str, Any]:
        return {name: None if rows is None else arranged(name, rows) for name, rows in entries.items()}

    def arranged(name: str, rows: Any) -> Any:
        return _mapped(lambda output, block: labelled(name, block.of(rows), as_slope(units[output])), pattern)

    value, errors = value_by_output(objective, joined.value), split(joined.stderr._entries)
    found = Gradients(split(joined._entries), value, list(joined.findings), joined._details, errors)
    found._joined, joined._details.output_units = joined, dict(units)
    _mapped(lambda name, block: found._outputs.setdefault(name, block.of), pattern)
    return found
