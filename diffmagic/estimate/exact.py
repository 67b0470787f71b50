"""`--estimator exact`: every outcome of the cell's draws, weighted by its probability.

A run follows one outcome. At each draw or comparison it passes, the other outcomes are queued with the same past.
"""

import math
from collections.abc import Iterator

import numpy as np

from diffmagic.capture.state.parameters import Parameters
from diffmagic.core.limits import LIMITS
from diffmagic.estimate.estimator import Estimate, Estimator
from diffmagic.estimate.sampler import Impossible, Sample, Sampler, sample
from diffmagic.model.findings import DiffmagicError, Finding, Span


class Exact(Estimator):
    estimated = False

    def estimate(self, parameters: Parameters) -> Estimate:
        pending, done = [Sampler(forcing=True)], 0
        value, gradient, reached = 0.0, np.zeros(()), set()
        findings: dict[Finding, None] = {}
        with self.streams() as stream:
            while pending:
                sampler = pending.pop()
                stream(0, done)
                done += 1
                try:
                    one = sample(self, sampler)
                except Impossible as outcome:
                    findings |= dict.fromkeys(_edge(outcome.args[0], parameters) if outcome.args[1] else ())
                    continue
                _require_listable(one, sampler, done + len(pending))
                pending += _alternatives(one, sampler)
                weight = math.exp(one.log_probability)
                value, gradient = value + weight * one.loss, gradient + weight * (one.path + one.loss * one.score)
                reached |= one.reached
                findings |= dict.fromkeys(one.findings + (_edge(one.edge, parameters) if one.edge is not None else []))
                self.report("outcome", done, None)
        return Estimate(f"expected over all {done:,} outcomes", value, gradient, reached, list(findings))


def _require_listable(one: Sample, sampler: Sampler, known: int) -> None:
    counts = [sampler.discrete[step][0].size() if step in sampler.discrete else 1 for step in one.events]
    compared = {
        (cuts.noise, entry) for cuts in one.thresholds.cuts.values() for entry, _, q, _ in cuts.each() if 0 < q < 1
    }
    endless = [*one.unlisted, *(step for step, count in zip(one.events, counts, strict=True) if count == math.inf)]
    if endless:
        raise _refusal("this draw has no finite list of outcomes", one.spans[endless[0]])
    # The first run is taken as typical, so that the refusal comes at once.
    typical = sum(map(math.log, counts)) + len(compared) * math.log(2) if known == 1 else 0
    if known > LIMITS.outcomes or typical > math.log(LIMITS.outcomes + 0.5):
        raise _refusal(f"the cell's draws have more than {LIMITS.outcomes:,} outcomes", one.spans[one.events[-1]])


def _refusal(message: str, spans: tuple[Span, ...]) -> DiffmagicError:
    hint = "use --estimator score, which samples; or for finite draws, raise %config DiffMagics.max_outcomes"
    return DiffmagicError(
        Finding("sampled", "error", (), message, hint, "--estimator exact can't go through them", spans)
    )


def _alternatives(one: Sample, sampler: Sampler) -> Iterator[Sampler]:
    outcomes, intervals = dict(sampler.outcomes), dict(sampler.intervals)
    for step in one.events:
        if step in sampler.discrete:
            number, (distribution, value, _) = sampler.numbers[step], sampler.discrete[step]
            if number not in outcomes:
                for other in distribution.outcomes():
                    if not np.array_equal(np.ravel(other), np.ravel(value)):
                        yield Sampler(True, outcomes | {number: other}, dict(intervals))
                outcomes[number] = value
            continue
        cuts = one.thresholds.cuts[step]
        for entry, _, quantile, _ in cuts.each():
            key = sampler.numbers[cuts.noise], entry
            low, high = intervals.get(key, (0.0, 1.0))
            if low < quantile < high:
                sides, below = ((low, quantile), (quantile, high)), sampler.quantiles[cuts.noise].item(entry) < quantile
                yield Sampler(True, dict(outcomes), intervals | {key: sides[below]})
                intervals[key] = sides[not below]


def _edge(spans: tuple[Span, ...], parameters: Parameters) -> list[Finding]:
    message = "the gradient leaves out an outcome whose probability is exactly zero"
    hint = "move the parameters slightly, so that every probability that they change lies between 0 and 1"
    return [Finding("kink", "warning", tuple(parameters.values()), message, hint, "drawn here", spans)]
