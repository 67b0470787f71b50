"""Jumps of a callback at a place that moves."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.core.forms import Kind
from diffmagic.core.nests import plain
from diffmagic.core.tape import Step, open_tape
from diffmagic.dispatch.effects import Function
from diffmagic.solvers.callbacks import Solve
from diffmagic.solvers.stretches import tests

_BISECTIONS = 60
_SMALLEST_JUMP = 1e-6
_JUMP = "its callback jumps at a point that moves; integrate up to that point and on from it in two calls"


def jump(solve: Solve, sources: list[Step]) -> Any:
    """A zero that stands for the term that a moving jump adds to the gradient."""
    return solve.lost(0.0, _JUMP, sources) if any(step.live for step in sources) else 0.0


def _answer(step: Step) -> Any:
    """What a comparison or a rounding gave, or how many times a remainder has wrapped."""
    if step.op.kind is Kind.FLAT:
        return np.array(step.out)
    return None if any(arg is None for arg in step.args) else np.floor_divide(*step.args)


class Switches:
    """Finds where a callback jumps because a comparison with a moving value changes its answer.

    Such a jump adds a term to the derivative of an integral that tracing the callback doesn't see.
    """

    def __init__(self, func: Function) -> None:
        self.func = func
        self.seen: dict[float, tuple[list[tuple[Step, Any]], Any]] = {}

    def __call__(self, place: float, *args: Any) -> Any:
        """Call the function, noting its comparisons under `place`."""
        tape = open_tape()
        start = tape.size
        result = self.func(*args)
        made = tests(start)
        self.seen[place] = [(step, _answer(step)) for step in made], np.array(plain(result), complex)
        # Calls at points that lie close together are no search, though one call may hold one.
        tape.workspace.afresh.update({tape.positions[step.index]: step.index for step in reversed(made)}.values())
        return result

    def jumps(self, places: Sequence[float], arguments: Function) -> list[Step]:
        """The moving values that place a jump between neighbours among `places`."""
        found: list[Step] = []
        if not any(self.seen[place][0] for place in places):
            return found
        scale = np.max(np.nan_to_num(np.abs([self.seen[place][1] for place in places]), posinf=0), axis=0)
        pending = [(a, b, 0) for a, b in itertools.pairwise(places)]
        while pending:
            a, b, depth = pending.pop()
            (left, before), (right, after) = self.seen[a], self.seen[b]
            pairs = itertools.takewhile(
                lambda pair: pair[0][0].place == pair[1][0].place, zip(left, right, strict=False)
            )
            changed = [step for (step, one), (_, other) in pairs if not np.array_equal(one, other)]
            if not changed or (depth and not np.any(abs(after - before) > _SMALLEST_JUMP * scale)):
                continue
            middle = (a + b) / 2
            if depth == _BISECTIONS or middle in (a, b):
                found += [parent for step in changed[:1] for parent in step.parents if parent is not None]
                if len(found) > 50:
                    break
            else:
                self(middle, *arguments(middle))
                pending += [(a, middle, depth + 1), (middle, b, depth + 1)]
        return found
