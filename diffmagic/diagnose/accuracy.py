"""What to say about the steps that were differentiated by finite differences."""

import math
from collections import defaultdict

from diffmagic.core.op import Op
from diffmagic.core.tape import Step
from diffmagic.diagnose.graph import Graph
from diffmagic.diagnose.report import NUMERIC, Report, Wording
from diffmagic.dispatch.differences import Accuracy
from diffmagic.dispatch.numeric import take_accuracy

_NOISY = 1e-10  # as a part of the result: far more than rounding
_REMEDY = "tighten the tolerances inside it and compute in float64, or write this step with functions that have rules"
POOR = Wording(
    "escaped", "warning", "the gradient for {names} is inaccurate", "finite differences through {op} are poor", _REMEDY
)
NOISY = POOR._replace(
    message="the gradient for {names} may be inaccurate",
    label="{op} is noisy, as a solver that stops early is",
    hint=f"differences can't see the slope of its own error: {_REMEDY}",
)


def differences(graph: Graph, report: Report) -> None:
    """State the digits that the sweeps measured at each place, and warn where they are few."""
    places: dict[object, list[Step]] = defaultdict(list)
    for step in graph.tape.events:
        if step.op.numeric and graph.start <= step.index < graph.end and step.live and step in graph.feeding:
            places[step.place].append(step)
    ops = {step.op for steps in places.values() for step in steps}
    measured: dict[Op, Accuracy] = {op: take_accuracy(op) for op in ops}
    for steps in places.values():
        worst, names = Accuracy(), graph.moving(steps)
        for step in steps:
            worst.include(measured[step.op])
        digits = "" if worst.error is None else _agreement(worst.error)
        report.add(NUMERIC._replace(hint=f"{digits}; {NUMERIC.hint}") if digits else NUMERIC, names, steps[0])
        if worst.poor:
            report.add(POOR, names, steps[0], digits)
        elif worst.noise > _NOISY and any(step.op.once for step in steps):
            report.add(NOISY, names, steps[0], f"its results jitter by {worst.noise:.0e} of their size")


def _agreement(error: float) -> str:
    digits = math.floor(-math.log10(max(error, 1e-15)))
    return f"its slopes at different steps agree to {digits} digit{'s' * (digits != 1)}"
