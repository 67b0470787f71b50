"""Products with the Hessian, within the tape's budget of memory."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from diffmagic.core.checkpoints import Checkpoints
from diffmagic.core.interrupts import interruptibly
from diffmagic.core.leaves import argument
from diffmagic.core.nests import plain
from diffmagic.core.op import step_of
from diffmagic.core.retracing import Retracing
from diffmagic.core.tape import Tape, using
from diffmagic.diagnose.analysis import Analysis
from diffmagic.diagnose.careful import finite
from diffmagic.diagnose.graph import Graph
from diffmagic.dispatch.bridge import boxes
from diffmagic.model.findings import Finding

SECOND_ORDER = ("nonfinite", "escaped", "kink", "numeric", "jump")  # a first derivative that is constant is no fault


def hessian_product(graph: Graph, directions: Mapping[str, Any]) -> tuple[dict[str, Any], list[Finding]]:
    """The gradient of the result's slope along `directions`, as d/dre + 1j * d/dim; and the findings about that."""
    if graph.result is None or not graph.result.live:
        return {}, []
    graph.tape.checkpoints.close()
    graph.tape.checkpoints.forget()
    found = _attempt(graph, directions, False)
    return found or _attempt(graph, directions, True) or ({}, [])


def _attempt(graph: Graph, directions: Mapping[str, Any], only_finite: bool) -> Any:
    """None if the slope isn't finite, as happens when a zero tangent meets an infinite slope."""
    result: Any = graph.result
    tape = Tape(sys._getframe())
    Checkpoints(tape)
    tape.policy.progress = graph.tape.policy.progress
    try:
        with using(tape), boxes(), np.errstate(all="ignore"):
            made = {name: argument(name, graph.tape.step(leaf.index).out) for name, leaf in graph.leaves.items()}
            retracing = Retracing(graph.tape, {graph.leaves[name].index: x for name, (_, x) in made.items()})
            seeds = {graph.leaves[name].index: direction for name, direction in directions.items()}
            tangent = interruptibly(retracing.tangent, seeds, result.index, only_finite)
            slope = np.float64(0) if tangent is None else np.sum(tangent)
            end = step_of(slope)
        tape.finish()
        tape.workspace.traced_sweeps.append(range(tape.size))
        if not (only_finite or finite(slope)):
            return None
        analysis = Analysis(Graph(tape, 0, {name: leaf for name, (leaf, _) in made.items()}, end), plain(slope), set())
        found = analysis.pull(np.float64(1))
        findings = [finding for finding in analysis.conclude(found) if finding.kind in SECOND_ORDER]
        return {name: np.conj(g) for name, g in found.items()}, findings
    finally:
        tape.release()
