"""Which parameters each step depends on, and which steps the result depends on."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from diffmagic.core.tape import Kind, Step, Tape, ancestors


class Graph:
    """The part of a tape from `start` on, between some leaves and one result. All is worked out on demand."""

    def __init__(self, tape: Tape, start: int, leaves: dict[str, Step], result: Step | None) -> None:
        self.tape, self.start, self.leaves, self.result = tape, start, leaves, result
        self.end = len(tape.steps)
        self.others: list[Step] = []  # further steps whose gradient counts
        self._names = list(leaves)

    @cached_property
    def steps(self) -> list[Step]:
        return self.tape.steps[self.start : self.end]

    def _within(self, steps: list[Step]) -> list[Step]:
        if self.start == 0:
            return list(steps)
        inside = set(self.steps)
        return [step for step in steps if step in inside]

    @cached_property
    def events(self) -> list[Step]:
        return self._within(self.tape.events)

    @cached_property
    def loose(self) -> list[Step]:
        return self._within(self.tape.loose)

    @cached_property
    def feeding(self) -> set[Step]:
        """The steps that a gradient from the result would reach, if escapes let it through."""
        return ancestors([self.result, *self.others, *self.loose], lambda step: step.live)

    @cached_property
    def computing(self) -> set[Step]:
        """The steps that the result is computed from."""
        return ancestors([self.result], lambda step: step.op.kind is not Kind.STOP)

    @cached_property
    def steering(self) -> set[Step]:
        """Those, and the steps that decided which way the program went."""
        roots = [*self.loose, *self._within(self.tape.decisions)]
        return self.computing | ancestors(roots, lambda step: step.op.kind is not Kind.STOP)

    def _spread(self, through: tuple[Kind, ...]) -> dict[Step | None, int]:
        bits: dict[Any, int] = {step: 1 << i for i, step in enumerate(self.leaves.values())}
        for step in self.steps:
            if step.op.kind in through:
                found = bits.get(step, 0)
                for parent in step.parents:
                    found |= bits.get(parent, 0)
                if found:
                    bits[step] = found
        return bits

    @cached_property
    def _smooth(self) -> dict[Step | None, int]:
        return self._spread((Kind.SMOOTH, Kind.LEAF))

    @cached_property
    def _any(self) -> dict[Step | None, int]:
        return self._spread(tuple(kind for kind in Kind if kind is not Kind.STOP))

    def moving(self, steps: Iterable[Step | None]) -> list[str]:
        """The parameters that a gradient could reach from `steps`."""
        return self._decode(steps, self._smooth)

    def influencing(self, steps: Iterable[Step | None]) -> list[str]:
        """The parameters that `steps` depend on in any way."""
        return self._decode(steps, self._any)

    def _decode(self, steps: Iterable[Step | None], bits: dict[Step | None, int]) -> list[str]:
        found, names = 0, []
        for step in steps:
            found |= bits.get(step, 0)
        while found:
            lowest = found & -found
            names.append(self._names[lowest.bit_length() - 1])
            found ^= lowest
        return names
