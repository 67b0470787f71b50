"""A gradient that has grown by many orders on its way back through a loop, as in a chaotic system."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.core.backward import Backward
from diffmagic.core.forms import Value
from diffmagic.core.tape import Step
from diffmagic.diagnose import report as words
from diffmagic.diagnose.graph import Graph
from diffmagic.diagnose.report import Report

_STEEP = 1e6  # the loss changes by itself when a parameter moves by less than one part in this many
_PARTS = 8  # of the tape
_SHORTEST = 100  # rows
_WATCHED = 200  # rows at the start of each part


class _Watching(Backward):
    """Notes, in each part of the tape, the greatest change in the result for a relative change in a value."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.tape, graph.start, graph.end)
        self.peaks, self.steps = np.zeros(_PARTS), dict[int, Step]()

    def pull(self, step: Step, g: Value, wanted: list[int]) -> Sequence[Value]:
        part, offset = divmod(step.index - self.start, -(-(self.end - self.start) // _PARTS))
        if offset < _WATCHED and type(g) is not tuple and np.size(g):
            size = float(np.max(abs(g)))
            if size > self.peaks[part]:
                self.peaks[part], self.steps[part] = size, step
        return super().pull(step, g, wanted)


def runaway(graph: Graph, report: Report, size: float, norms: dict[str, float], seed: Any) -> None:
    """`size` is the norm of the result, and `norms` are the squared norms of the gradients."""
    if graph.end - graph.start < _SHORTEST or graph.result is None or not norms:
        return
    steep = [name for name, norm in norms.items() if norm**0.5 > _STEEP * size > 0]
    steep = [name for name in steep if norms[name] ** 0.5 * float(np.max(graph.scale(name))) > _STEEP * size]
    if steep:
        sweep = _Watching(graph)
        sweep.run([(graph.result, seed())])
        peaks = sweep.peaks[sweep.peaks > 0]
        rises = np.diff(np.log10(peaks[::-1]))
        if np.sum(np.sort(rises)[:-1]) > 3:  # one rise alone may be a change of units
            report.add(words.RUNAWAY, steep, sweep.steps[sorted(sweep.steps)[len(peaks) // 2]])
