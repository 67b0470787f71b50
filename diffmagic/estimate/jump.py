"""`--estimator jump`: the gradient of one run, plus the share of the jumps that its many entries show."""

import math
from typing import Any

import numpy as np

from diffmagic.capture.state.parameters import Parameters
from diffmagic.core import device
from diffmagic.core.nests import plain
from diffmagic.core.tape import Step
from diffmagic.diagnose.analysis import Analysis
from diffmagic.diagnose.jumps import FEWEST, Jumps, Near, Signs, blamed
from diffmagic.diagnose.recompute import as_they_were
from diffmagic.diagnose.report import Wording
from diffmagic.diagnose.thresholds import height, margin, moves
from diffmagic.estimate.estimator import Estimate, Estimator
from diffmagic.model.results import Gradients
from diffmagic.run.evaluate import Run, pull_all, require_scalar
from diffmagic.run.flattening import Flattening

_TRIALS, _TRIALS_IN_A_FIT = 32, 2  # sweeps with random signs, whose spread is the standard error
_ENOUGH = 20  # entries near a threshold
_FEW = Wording(
    "jump",
    "warning",
    "the estimate for {names} may leave out jumps",
    "too few entries lie near this threshold to estimate its share",
    "use more paths, rays or pixels, in one array; or use --estimator smooth, which needs none",
)
_LEFT = _FEW._replace(
    label="its result goes into an index, a count or a branch, whose effect one run doesn't show",
    hint="write that choice with np.where or as a product with the mask; or use --estimator smooth",
)


class Jump(Estimator):
    _real = False

    def gradients(self, real: bool = False, as_jacobian: bool = False) -> Gradients:
        if not real or as_jacobian or self.cell.watching:
            return super().gradients(real, as_jacobian)
        try:
            self._real = True
            return self._gradients()
        finally:
            self._real = False

    def value(self) -> Any:
        return self.one_value()

    def estimate(self, parameters: Parameters) -> Estimate:
        with self.run(self._real, parameters) as run:
            require_scalar(plain(run.result), "since an estimator needs a scalar")
            return self._of_run(run)

    def _of_run(self, run: Run) -> Estimate:
        analysis, layout = run.analysis(), Flattening(run.parameters.values())
        analysis.jumps = jumps = Jumps(analysis.graph, all_visits=True)
        path, rng = pull_all(analysis, False), np.random.default_rng(0)
        entries = [near for group in jumps.discontinuous() for near in group]

        def flat(found: dict[str, Any]) -> np.ndarray:
            return np.asarray(layout.join({name: np.conj(g) for name, g in found.items()}))

        def trial() -> np.ndarray:
            signs = Signs(rng)
            totals = [(x, g * _centred(signs, x)) for x, g in jumps.totals or () if x.live]
            return flat(jumps.share([near for near in entries if near.distance.size], signs.weights, totals))

        share = jumps.share(entries, lambda near: near.weights)
        variance = np.mean([trial() ** 2 for _ in range(_TRIALS_IN_A_FIT if self.steady else _TRIALS)], 0)
        contrast = flat(
            jumps.share([near for near in entries if near.contrast is not None], lambda near: near.contrast)
        )
        variance += np.where(contrast**2 > 50 * variance, contrast**2, 0)  # the loss isn't linear in the switch
        gradient = layout.join(path) + flat(share)
        _report_gaps(analysis, jumps)
        reached = {*path, *share}
        findings = analysis.conclude(path, present=set(share), jumps=False)
        count = sum(near.distance.size for near in entries)
        title = f"with the share of the jumps, estimated from {count:,} entries near a threshold"
        title = title if count else "with the share of the roundings" if entries else "no jump was seen"
        value = device.number(plain(run.result))
        return Estimate(title, value, gradient, reached, findings, None, np.sqrt(variance))


def _centred(signs: Signs, step: Step) -> Any:
    shape, _, module = step.like
    return module.asarray((signs.of(step) - signs.of(step).mean()).reshape(shape))


def _divides_entries(steps: list[Step]) -> bool:
    """Whether some visit to a comparison has entries on each side. A check of a domain has them all on one."""

    def look(step: Step) -> bool:
        margins = margin(step)
        return bool(np.any(margins > 0) and np.any(margins < 0))

    return sum(map(sum, as_they_were(steps[0].tape, [step.index for step in steps], look))) > 0


def _report_gaps(analysis: Analysis, jumps: Jumps) -> None:
    graph, report = analysis.graph, analysis.report
    lost = jumps.switches.lost if jumps.sweep else set()
    if jumps.sweep:
        lost |= jumps.switches.behind(jumps.sweep.unfollowed)
    for key, steps in jumps.places.items():
        near: list[Near] = jumps.near.get(key, [])
        if not height(steps[0]):
            continue
        if any(step.index in lost for step in steps) and not analysis.idle(steps[0]) and _divides_entries(steps):
            report.add(_LEFT, graph.moving(steps[0].parents), steps[0])
        elif jumps.reached[key] and sum(x.distance.size for x in near) < _ENOUGH:
            report.add(_FEW, graph.moving(steps[0].parents), blamed(steps[0]))
    single = [step for step in graph.cuts if moves(step) and height(step) and math.prod(step.like[0]) < FEWEST]
    for step in {step.place: step for step in single}.values():
        if step in graph.computing or (not jumps.places and step in graph.steering and not analysis.idle(step)):
            report.add(_FEW, graph.moving(step.parents), step)
