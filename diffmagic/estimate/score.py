"""`--estimator score`: the mean of  path + (loss - baseline) * score,  the baseline being the others' mean loss."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diffmagic.capture.state.parameters import Parameters
from diffmagic.estimate.estimator import Estimate, Estimator
from diffmagic.estimate.sampler import Sampler, sample
from diffmagic.model.findings import Finding, listed
from diffmagic.run.flattening import Flattening


@dataclass
class _Sums:
    """Of each sample's s = score, w = (loss - centre) * s and u = path + w: the sums of u, s, w, u², us and s²."""

    moments: Any = 0.0
    losses: list[float] = field(default_factory=list)
    reached: set[str] = field(default_factory=set)
    findings: dict[Finding, None] = field(default_factory=dict)
    scored: set[str] = field(default_factory=set)

    def add(self, other: "_Sums") -> None:
        self.moments = self.moments + other.moments
        self.losses += other.losses
        self.reached |= other.reached
        self.findings |= other.findings
        self.scored |= other.scored


def _run_chunk(objective: "Score", item: tuple[int, range, float]) -> _Sums:
    entropy, indices, centre = item
    sums = _Sums()
    with objective.streams() as stream:
        for index in indices:
            stream(entropy, index)
            one = sample(objective, Sampler())
            s, w = one.score, (one.loss - centre) * one.score
            u = one.path + w
            sums.add(
                _Sums(
                    np.stack([u, s, w, u * u, u * s, s * s]),
                    [one.loss],
                    one.reached,
                    dict.fromkeys(one.findings),
                    one.scored,
                )
            )
    return sums


class Score(Estimator):
    def estimate(self, parameters: Parameters) -> Estimate:
        entropy, n, total = self.entropy(), self.samples, _Sums()
        centre = _run_chunk(self, (entropy, range(1), 0.0)).losses[0]  # so that the sums don't cancel
        for sums in self.workers.map(_run_chunk, self, [(entropy, chunk, centre) for chunk in self.chunks(n)]):
            total.add(sums)
            self.report("sample", len(total.losses), n)
        losses = np.array(total.losses)
        u, s, w, uu, us, ss = total.moments / n
        shift = losses.mean() - centre
        mean = u - shift * s
        variance = np.maximum(uu - 2 * shift * us + shift**2 * ss - mean**2, 0)
        # Leaving a sample out of its own baseline scales its score term by n / (n - 1).
        gradient = mean + (w - shift * s) / (n - 1)
        findings = [*total.findings, *_unvaried(parameters, total.scored, ss - s * s <= 1e-12 * ss)]
        title = f"estimated from {n:,} samples, by the score function"
        error = np.sqrt(variance / (n - 1))
        return Estimate(
            title,
            losses.mean().item(),
            gradient,
            total.reached,
            findings,
            losses.std(ddof=1) / n**0.5,
            error,
        )


def _unvaried(parameters: Parameters, scored: set[str], same: np.ndarray) -> list[Finding]:
    """If every sample drew the same, the estimate knows nothing of the other outcomes, and nor does its error."""
    spans = Flattening(parameters.values()).spans
    names = tuple(name for name, span in spans.items() if name in scored and same[span].all())
    message = f"the gradient for {listed(names)} leaves out outcomes that were never drawn"
    hint = "take more --samples, move the probabilities away from 0 and 1, or use --estimator exact"
    return [Finding("sampled", "warning", names, message, hint, "every sample drew the same")] if names else []
