"""Findings about the paths from parameters to the result: the ones that are lost, and why there is none."""

import math

from diffmagic.core.op import READ
from diffmagic.core.tape import Kind, Step
from diffmagic.diagnose import report as words
from diffmagic.diagnose.graph import Graph
from diffmagic.diagnose.report import Report

_MANY_DRAWS = 2000
_LONGEST_TRANSFORM = 6


def noise_behind(step: Step | None) -> Step | None:
    """The continuous draw that a value is, or for a uniform draw, that it is a fixed function of."""
    direct = True
    for _ in range(_LONGEST_TRANSFORM):
        if step is None or step.live:
            return None
        if step.op.kind is Kind.NOISE:
            return step if direct or step.op.name == "uniform" else None
        parents = [parent for parent in step.parents if parent is not None]
        if len(parents) != 1 or step.op.kind is not Kind.SMOOTH:
            return None
        direct, step = direct and step.op is READ, parents[0]
    return None


def is_draw(step: Step) -> bool:
    """Whether a step is a discrete draw, as comparing a continuous draw with a moving value is."""
    if step.op.kind is not Kind.FLAT:
        return bool(step.op.kind is Kind.DRAW)
    return any(parent is not None and parent.live for parent in step.parents) and any(map(noise_behind, step.parents))


def lost_paths(graph: Graph, report: Report, estimated: set[Step]) -> None:
    """Report each escape, draw and finite difference that matters, even if other paths survive."""
    draws = [step for step in graph.events if is_draw(step) and step not in estimated]
    many = sum(math.prod(step.like[0]) if step.like else 1 for step in draws) >= _MANY_DRAWS and len(draws) > 100
    for step in draws:
        if step in graph.steering:
            report.add(words.SAMPLED_MANY if many else words.SAMPLED, graph.influencing(step.parents), step)
    for step in graph.events:
        if step.live and step.op.kind is Kind.ESCAPE and step in graph.feeding:
            report.add(words.ESCAPED, graph.moving(step.parents), step, step.args[0])
        elif step.op.kind is Kind.HOST:
            report.add(words.HOST, graph.leaves, step)
        elif step.live and step.op.numeric and step in graph.feeding:
            report.add(words.NUMERIC, graph.moving([step]), step)


def missing(graph: Graph, report: Report, names: list[str], whole: set[str]) -> None:
    """Say why each of `names` has no gradient."""
    left = {name for name in names if not report.covers(name, "escaped", "sampled")}
    if not left:
        return
    cuts = [step for step in graph.events if step.op.kind in (Kind.FLAT, Kind.STOP, Kind.ESCAPE)]

    def rank(step: Step) -> int:
        """What the result is computed from comes before what only steered, and checks and prints come last."""
        if step in graph.computing:
            return int(step.op.kind is Kind.STOP)
        spans = report.spans(step)
        return 3 if spans and spans[0].source.lstrip().startswith(("assert", "print(")) else 2

    for step in sorted((step for step in cuts if step in graph.steering), key=rank):
        for name in left.intersection(graph.moving(step.parents)):
            left.remove(name)
            flat = words.INTEGER if name in whole else words.DISCRETE
            report.add({Kind.STOP: words.STOPPED, Kind.ESCAPE: words.ESCAPED}.get(step.op.kind, flat), [name], step)
        if not left:
            return
    report.add(words.UNUSED, left)
