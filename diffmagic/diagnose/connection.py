"""Findings about the paths from parameters to the result: the ones that are lost, and why there is none."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

from diffmagic.core.forms import Kind
from diffmagic.core.graph import descendants
from diffmagic.core.op import READ
from diffmagic.core.tape import Step
from diffmagic.diagnose import report as words
from diffmagic.diagnose.graph import Graph
from diffmagic.diagnose.jumps import FEWEST
from diffmagic.diagnose.report import Report
from diffmagic.diagnose.thresholds import height
from diffmagic.model.findings import Finding, listed

_MANY_DRAWS = 2000
_LONGEST_TRANSFORM = 6
_NEAR = 4
_CHOOSING = ("argmax", "argmin", "ceil", "digitize", "floor", "int", "searchsorted")


def noise_behind(step: Step | None) -> Step | None:
    """The draw that a value is, or for a uniform or discrete draw, that it is a fixed function of."""
    direct = True
    for _ in range(_LONGEST_TRANSFORM):
        if step is None or step.live:
            return None
        if step.op.kind is Kind.DRAW:
            return step
        if step.op.kind is Kind.NOISE:
            return step if direct or step.op.name == "uniform" else None
        parents = [parent for parent in step.parents if parent is not None]
        if len(parents) != 1 or step.op.kind is not Kind.SMOOTH:
            return None
        direct, step = direct and step.op is READ, parents[0]
    return None


def is_draw(step: Step) -> bool:
    """Whether a step is a discrete draw, as comparing any draw with a moving value is."""
    if step.op.kind is not Kind.FLAT:
        return bool(step.op.kind is Kind.DRAW)
    return any(parent is not None and parent.live for parent in step.parents) and any(map(noise_behind, step.parents))


def _near_noise(step: Step) -> set[str]:
    """The families of the draws that a step's arguments were made from in a few steps."""
    level, found = {step}, set()
    for _ in range(_NEAR):
        level = {parent for each in level for parent in each.parents if parent is not None}
        found |= {each.op.name for each in level if each.op.kind is Kind.NOISE}
        level = {each for each in level if each.op.kind is Kind.SMOOTH}
    return found


def random_decisions(graph: Graph) -> list[Step]:
    """The flat steps that matter, and that both noise and a parameter move."""
    noise = [step for step in graph.events if step.op.kind is Kind.NOISE]
    flat = [step for step in graph.events if step.op.kind is Kind.FLAT and any(p and p.live for p in step.parents)]
    if not (noise and flat):
        return []
    noisy = descendants(graph.tape, noise, graph.end)
    return [step for step in flat if any(parent in noisy for parent in step.parents) and step in graph.steering]


def _random_jumps(graph: Graph) -> list[Step]:
    """Those at which the loss jumps. A mask or a branch over moving values, as in a ReLU, is taken not to."""
    decisions = random_decisions(graph)
    masks, counted = {step: step for step in decisions}, set()
    for step in graph.steps if decisions else ():
        for origin in {masks[parent] for parent in step.parents if parent in masks}:
            if step.op.kind is Kind.FLAT or (not step.live and (step.op.elementwise or step.op is READ)):
                masks.setdefault(step, origin)
            elif step in graph.computing and not (step.live and step.op.name in ("where", "multiply")):
                counted.add(origin)
    return [
        step
        for step in decisions
        if step in counted
        or (step.op.name in _CHOOSING and _near_noise(step))
        or (
            step.op.name.startswith(("less", "greater"))
            and step not in graph.computing
            and not step.like[0]
            and "uniform" in _near_noise(step)
        )
    ]


def lost_paths(graph: Graph, report: Report, estimated: bool) -> None:
    """Report each escape, draw and finite difference that matters, even if other paths survive."""
    draws = [step for step in graph.events if not estimated and is_draw(step)]
    many = sum(math.prod(step.like[0]) if step.like else 1 for step in draws) >= _MANY_DRAWS and len(draws) > 100
    for step in draws:
        if step in graph.steering:
            report.add(words.SAMPLED_MANY if many else words.SAMPLED, graph.influencing(step.parents), step)
    for step in [] if estimated else _random_jumps(graph):
        if not is_draw(step):
            report.add(words.SAMPLED_JUMP, graph.moving(step.parents), step)
    for step, name in graph.tape.workspace.formulas.failures():
        report.add_at(words.OTHER_FUNCTION, graph.moving([step]), report.spans(step), name)
    for step in graph.events:
        if step.live and step.op.kind is Kind.ESCAPE and step in graph.feeding:
            report.add(words.ESCAPED, graph.moving(step.parents), step, step.args[0])
        elif step.op.kind is Kind.SHARED:
            report.add(words.SHARED, graph.moving(step.parents))
        elif step.op.kind is Kind.HOST:
            report.add(words.HOST, graph.leaves, step)


def missing(
    graph: Graph, report: Report, names: list[str], whole: set[str], numbers: set[str], idle: Callable[[Step], bool]
) -> None:
    """Say why each of `names` has no gradient."""
    left = {name for name in names if not report.covers(name, "escaped", "sampled")}
    if not left:
        return

    def rank(step: Step) -> int:
        """What the result is computed from comes before what only steered, and checks and prints come last."""
        if step in graph.computing:
            return int(step.op.kind is Kind.STOP)
        spans = report.spans(step)
        return 3 if spans and spans[0].source.lstrip().startswith(("assert", "print(")) else 2

    for step in sorted((step for step in graph.cuts if step in graph.steering), key=rank):
        cut = left.intersection(graph.moving(step.parents))
        for name in cut if cut and (step in graph.computing or not idle(step)) else ():
            left.remove(name)
            many = height(step) and math.prod(step.like[0]) >= FEWEST
            flat = words.INTEGER if name in whole else words.DISCRETE_MASK if many else words.DISCRETE
            report.add({Kind.STOP: words.STOPPED, Kind.ESCAPE: words.ESCAPED}.get(step.op.kind, flat), [name], step)
        if not left:
            return
    report.add(words.UNUSED, left - numbers)
    report.add(words.UNUSED_NUMBER, left & numbers)


def held_constant(
    earlier: Sequence[Finding], report: Report, leaves: Collection[str], absent: list[str]
) -> list[Finding]:
    """The findings about earlier cells, worded for this run. They take the place of `unused`, whose cause they are."""
    found = []
    unused = {name for name in absent if report.covers(name, "unused")}
    for finding in earlier:
        names = tuple(name for name in finding.params if name in leaves)
        if finding.kind != "upstream":
            found.append(finding)
        elif names:
            some, none = ([name for name in names if (name in absent) is lacking] for lacking in (False, True))
            doubt = "is" if finding.severity == "warning" else "may be"
            message = (
                f"the gradient for {listed(some)} {doubt} incomplete" if some else f"no gradient for {listed(none)}"
            )
            message += f", and there is none for {listed(none)}" if some and none else ""
            severity = "warning" if unused.intersection(none) else finding.severity
            found.append(dataclasses.replace(finding, params=names, message=message, severity=severity))
            report.withdraw("unused", none)
    return found
