"""Which parameters each step depends on, and which steps the result depends on."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from diffmagic.core.forms import Kind
from diffmagic.core.graph import StepSet, ancestors, dependence
from diffmagic.core.scalars import CODES
from diffmagic.core.tape import Step, Tape

TINY = 1e-6  # a test of an exact zero against a tolerance up to this stands for `== 0`
_CLOSE = 1e-5  # the relative gap at which a comparison may be part of a search


class Graph:
    """The part of a tape from `start` on, between some leaves and one result. All is worked out on demand."""

    def __init__(self, tape: Tape, start: int, leaves: dict[str, Step], result: Step | None) -> None:
        self.tape, self.start, self.leaves, self.result = tape, start, leaves, result
        self.end = tape.size
        self.outputs: list[Step] = []  # further results
        self.others: list[Step] = []  # further steps whose gradient counts
        self._names = list(leaves)

    @property
    def steps(self) -> Iterator[Step]:
        return map(self.tape.step, range(self.start, self.end))

    def _within(self, steps: list[Step]) -> list[Step]:
        return [step for step in steps if self.start <= step.index < self.end]

    @cached_property
    def events(self) -> list[Step]:
        """The steps that aren't smooth. Of the bare comparisons, only those that could lead to a finding."""
        found = self._within(self.tape.events)
        rows = self._comparisons
        if rows.size and not any(step.op.kind in (Kind.NOISE, Kind.DRAW) for step in self.tape.events):
            rows = self._special_cases(rows)
        return self._merged(found, rows)

    @cached_property
    def cuts(self) -> list[Step]:
        """All the steps at which a gradient ends."""
        kinds = (Kind.FLAT, Kind.STOP, Kind.ESCAPE)
        return self._merged(
            [step for step in self._within(self.tape.events) if step.op.kind in kinds], self._comparisons
        )

    def _merged(self, steps: list[Step], rows: np.ndarray) -> list[Step]:
        return sorted([*steps, *map(self.tape.step, rows.tolist())], key=lambda step: step.index)

    @cached_property
    def _comparisons(self) -> np.ndarray:
        rows = self.start + np.flatnonzero(self.tape.column("kinds")[self.start : self.end] != 0)
        return rows[self.tape.column("codes")[rows] != 0]

    def _sides(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The operands of bare comparisons, and whether each is a test of equality."""
        column = self.tape.column
        x, y = (
            np.where(parents < 0, column("constants")[rows], column("values")[parents])
            for parents in (column("lefts")[rows], column("rights")[rows])
        )
        return x, y, np.isin(column("codes")[rows], [CODES[np.equal], CODES[np.not_equal]])

    def _special_cases(self, rows: np.ndarray) -> np.ndarray:
        """The equalities that held, and the tests of a zero against a tolerance."""
        x, y, equality = self._sides(rows)
        return rows[np.where(equality, x == y, (x == 0) & (y > 0) & (y <= TINY))]

    def closing_in(self, count: int) -> list[Step]:
        """The comparisons of a moving number with a fixed one that end a run of `count` close calls at one place."""
        rows = self._comparisons
        if len(rows) < count:
            return []
        column = self.tape.column
        with np.errstate(all="ignore"):
            x, y, equality = self._sides(rows)
            close = ~equality & (x != y) & (abs(x - y) < _CLOSE * abs(x))
        close[close] = ~np.isin(rows[close], list(self.tape.workspace.afresh))
        found: list[Step] = []
        places = column("positions")[rows]
        for place in np.flatnonzero(np.bincount(places[close]) >= count):
            here = np.flatnonzero(places == place)
            windows = np.lib.stride_tricks.sliding_window_view(close[here], count).all(axis=1)
            found += map(self.tape.step, rows[here[count - 1 :][windows]].tolist())
        return [step for step in found if sum(p is not None and p.live for p in step.parents) == 1]

    @cached_property
    def unwatched(self) -> list[Step]:
        return self._within(self.tape.escapes.unwatched)

    @cached_property
    def feeding(self) -> StepSet:
        """The steps that a gradient from the result would reach, if escapes let it through."""
        return ancestors(self.tape, [self.result, *self.outputs, *self.others, *self.unwatched], only_live=True)

    @cached_property
    def computing(self) -> StepSet:
        """The steps that the result is computed from."""
        return ancestors(self.tape, [self.result, *self.outputs], barrier=Kind.STOP)

    @cached_property
    def steering(self) -> StepSet:
        """Those, and the steps that decided which way the program went."""
        decisions = self.tape.decisions()[: self.end]
        decisions[: self.start] = False
        return ancestors(self.tape, [self.result, *self.outputs, *self.unwatched], barrier=Kind.STOP, also=decisions)

    def _spread(self, through: Iterable[Kind]) -> list[int]:
        return dependence(self.tape, self.start, self.end, list(self.leaves.values()), sum(1 << k for k in through))

    @cached_property
    def _smooth(self) -> list[int]:
        return self._spread((Kind.SMOOTH, Kind.LEAF))

    @cached_property
    def _any(self) -> list[int]:
        return self._spread(kind for kind in Kind if kind is not Kind.STOP)

    def by_name(self, gradients: dict[Step, Any]) -> dict[str, Any]:
        return {name: gradients[leaf] for name, leaf in self.leaves.items() if leaf in gradients}

    def moving(self, steps: Iterable[Step | None]) -> list[str]:
        """The parameters that a gradient could reach from `steps`."""
        return self._decode(steps, self._smooth)

    def leads_to(self, names: Collection[str]) -> Callable[[int], bool]:
        """A test of whether a gradient could reach one of these parameters from a row."""
        bits, wanted = self._smooth, sum(1 << i for i, name in enumerate(self._names) if name in names)
        return lambda row: row >= self.start and bits[row - self.start] & wanted != 0

    def influencing(self, steps: Iterable[Step | None]) -> list[str]:
        """The parameters that `steps` depend on in any way."""
        return self._decode(steps, self._any)

    def _decode(self, steps: Iterable[Step | None], bits: list[int]) -> list[str]:
        found, names = 0, []
        for step in steps:
            if step is not None and self.start <= step.index < self.end:
                found |= bits[step.index - self.start]
        while found:
            lowest = found & -found
            names.append(self._names[lowest.bit_length() - 1])
            found ^= lowest
        return names
