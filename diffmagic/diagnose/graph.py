"""Which parameters each step depends on, and which steps the result depends on."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from diffmagic.core.forms import Kind
from diffmagic.core.graph import StepSet, ancestors, dependence
from diffmagic.core.tape import LIVE, Step, Tape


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
        """The steps that aren't smooth. The bare comparisons are among them only if the run has drawn numbers."""
        found = self._within(self.tape.events)
        draws = any(step.op.kind in (Kind.NOISE, Kind.DRAW) for step in self.tape.events)
        return self._merged(found, self._comparisons) if draws else found

    @cached_property
    def flat_steps(self) -> list[Step]:
        """Those that aren't bare rows."""
        return [step for step in self._within(self.tape.events) if step.op.kind is Kind.FLAT]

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

    @cached_property
    def moving_comparisons(self) -> np.ndarray:
        """The bare rows that compare a moving number."""
        rows, flags = self._comparisons, self.tape.column("flags")
        left, right = (self.tape.column(side)[rows] for side in ("lefts", "rights"))
        return rows[(left >= 0) & (flags[left] & LIVE > 0) | (right >= 0) & (flags[right] & LIVE > 0)]

    def deciding(self) -> list[str]:
        """The parameters that move a comparison, a rounding or the like."""
        sides = [self.tape.column(side)[self.moving_comparisons] for side in ("lefts", "rights")]
        rows = [step.parent(k) for step in self.flat_steps for k in range(step.count)]
        rows = [row for row in np.unique(np.concatenate([*sides, rows])).astype(int).tolist() if self.tape.is_live(row)]
        return self._decode_rows(rows, self._smooth) if rows else []

    def scale(self, name: str) -> Any:
        """The size of each of a parameter's entries, and 1 for a zero."""
        size = np.abs(self.leaves[name].out) * 1.0
        return size + (size == 0)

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
        return self._decode_rows([step.index for step in steps if step is not None], bits)

    def _decode_rows(self, rows: list[int], bits: list[int]) -> list[str]:
        found, names = 0, []
        for row in rows:
            if self.start <= row < self.end:
                found |= bits[row - self.start]
        while found:
            lowest = found & -found
            names.append(self._names[lowest.bit_length() - 1])
            found ^= lowest
        return names
