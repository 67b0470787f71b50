"""One run of a cell that draws: its loss, its gradient along the path, and the gradient of its log-probability."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.forms import Kind
from diffmagic.core.nests import nested_map, plain
from diffmagic.core.op import Unsupported, is_live, moved, step_of
from diffmagic.core.tape import Step, Tape, open_tape
from diffmagic.core.values import is_array
from diffmagic.diagnose.analysis import Analysis
from diffmagic.diagnose.connection import random_decisions
from diffmagic.diagnose.recompute import revisit
from diffmagic.diagnose.report import SAMPLED
from diffmagic.estimate.distributions import BY_NAME, Distribution
from diffmagic.estimate.thresholds import FAMILIES, Thresholds
from diffmagic.model.findings import DiffmagicError, Finding, Span
from diffmagic.run.evaluate import pull_all, require_scalar
from diffmagic.run.flattening import Flattening
from diffmagic.run.objective import Objective

_UNHANDLED = SAMPLED._replace(
    label="the estimator can't account for this random decision",
    hint="compare a plain uniform or normal draw with a threshold and use that draw for nothing else; or write the "
    "choice with np.maximum or np.minimum if the loss doesn't jump here; or use --estimator smooth",
)


class Impossible(BaseException):
    """Ends a run that was forced to an outcome of probability zero: the draw's place, and whether that moves."""


@dataclass
class Sampler:
    """Is told each draw of a run, and may replace its value. Draws are numbered in the order that they are made."""

    forcing: bool = False
    outcomes: dict[int, Any] = field(default_factory=dict)  # forced values of discrete draws
    intervals: dict[tuple[int, int], tuple[float, float]] = field(default_factory=dict)  # forced ranges of quantiles
    numbers: dict[Step, int] = field(default_factory=dict)
    discrete: dict[Step, tuple[Distribution, Any, Step | None]] = field(default_factory=dict)
    quantiles: dict[Step, Any] = field(default_factory=dict)
    log_probability: float = 0.0  # of the discrete draws, if forcing

    def attach(self, tape: Tape) -> None:
        tape.policy.sampler = self

    def seeded(self) -> None:
        """The cell has given a generator a fixed seed."""
        if not self.forcing:
            message = "the cell seeds a generator, so every sample would draw the same numbers"
            hint = "create or seed the generator in an earlier cell, and add --seed to make the estimate repeatable"
            finding = Finding("sampled", "error", (), message, hint, "seeded here", open_tape().here())
            open_tape().refuse(DiffmagicError(finding))

    def draw(self, step: Step, *arguments: Any) -> Any:
        number = self.numbers[step] = len(self.numbers)
        value = step.out
        if step.op.name not in BY_NAME or not (self.forcing or any(p and p.live for p in step.parents)):
            return value
        try:
            distribution = BY_NAME[step.op.name](device.to_host(value), *nested_map(_beside_outcome, arguments))
        except Unsupported:
            return value
        if number in self.outcomes:
            forced = np.reshape(self.outcomes[number], np.shape(value))
            value = device.module_of(value).asarray(forced, value.dtype) if is_array(value) else type(value)(forced)
        outcome = np.array(device.to_host(value))[()]  # a copy, since the cell may write to its own
        with np.errstate(all="ignore"):
            log_probability = distribution.log_probability(outcome)
        self.discrete[step] = distribution, outcome, step_of(log_probability)
        if self.forcing:
            if not device.number(plain(log_probability)) > -np.inf:
                raise Impossible(step.spans(), is_live(log_probability))
            self.log_probability += device.number(plain(log_probability)) + float(distribution.rest(outcome))
        return value

    def noise(self, step: Step) -> Any:
        number = self.numbers[step] = len(self.numbers)
        value = step.out
        if step.op.name not in FAMILIES:
            return value
        cdf, _, inverse = FAMILIES[step.op.name]
        self.quantiles[step] = quantiles = np.array(cdf(device.to_host(value)), float)
        if not self.forcing:
            return value
        for entry in range(quantiles.size):
            low, high = self.intervals.get((number, entry), (0.0, 1.0))
            quantiles.flat[entry] = low + (high - low) * (math.sqrt(2) - 1)  # not at a round threshold
        forced = inverse(quantiles)
        return device.module_of(value).asarray(forced, value.dtype) if is_array(value) else type(value)(forced)


def _beside_outcome(argument: Any) -> Any:
    """Outcomes are listed and weighed on the host."""
    return moved(argument, np)


@dataclass
class Sample:
    """The gradients are flat. `reached` are the leaves that either reached, and `scored` those that the second did."""

    loss: float
    path: np.ndarray
    score: np.ndarray
    log_probability: float
    reached: set[str]
    scored: set[str]
    findings: list[Finding]
    thresholds: Thresholds
    events: list[Step]  # each draw and comparison that was accounted for, in order
    unlisted: list[Step]  # draws that matter and whose outcomes can't be listed
    spans: dict[Step, tuple[Span, ...]]  # of all those, since the tape is gone
    edge: tuple[Span, ...] | None  # the place of a comparison whose moving threshold is at the end of its draw's range


def sample(objective: Objective, sampler: Sampler) -> Sample:
    with objective.run(before=sampler.attach) as run:
        require_scalar(plain(run.result), "since an estimator needs a scalar")
        analysis, thresholds = run.analysis(), Thresholds(sampler.quantiles)
        graph, report = analysis.graph, analysis.report
        flat = [step for step in graph.events if step.op.kind is Kind.FLAT]
        if sampler.quantiles and (sampler.forcing or flat):
            revisit(run.tape, thresholds.visit)
        thresholds.settle()
        seeds, log_probability = thresholds.score()
        seeds += [(step, _one(step)) for _, _, step in sampler.discrete.values() if step and step.live]
        score = {name: np.conj(g) for name, g in analysis.pull_from(seeds).items()}
        edge = _edge(thresholds, analysis) if sampler.forcing else None
        graph.others = [step for step, _ in seeds]
        path = pull_all(analysis, False)
        accounted = {*sampler.discrete, *thresholds.cuts}
        for step in () if accounted.issuperset(flat) else set(random_decisions(graph)) - accounted:
            report.add(_UNHANDLED, graph.moving(step.parents), step)
        for step in graph.events:
            if step.op.kind is Kind.DRAW and step not in accounted and step in graph.steering:
                report.add(_UNHANDLED._replace(hint="use --estimator smooth"), graph.influencing(step.parents), step)
        analysis.estimated = True
        findings = analysis.conclude(path, present=set(score))
        unlisted = [
            step
            for step in sampler.numbers
            if sampler.forcing and step not in accounted and (step not in sampler.quantiles or step in thresholds.used)
            if step in graph.steering
        ]
        layout = Flattening(run.parameters.values())
        return Sample(
            float(np.asarray(device.to_host(plain(run.result))).item()),
            layout.join(path),
            layout.join(score),
            sampler.log_probability + log_probability,
            {*path, *score},
            set(score),
            findings,
            thresholds,
            [step for step in graph.events if step in accounted],
            unlisted,
            {step: report.spans(step) for step in (*unlisted, *accounted) if sampler.forcing},
            None if edge is None else edge.spans(),
        )


def _one(step: Step) -> Any:
    _, dtype, module = step.like
    return dtype.type(1) if module is np else module.ones((), dtype)


def _edge(thresholds: Thresholds, analysis: Analysis) -> Step | None:
    for step, cuts in thresholds.cuts.items():
        for _, place, quantile, slope in cuts.each():
            if quantile in (0, 1) and abs(slope) > 1e-9 and cuts.threshold and cuts.threshold.live:
                seed = np.zeros(*cuts.threshold.like[:2])
                seed.flat[place] = 1
                pulled = analysis.pull_from([(cuts.threshold, cuts.threshold.like[2].asarray(seed)[()])])
                if any(np.any(abs(g) > 1e-9) for g in pulled.values()):
                    return step
    return None
