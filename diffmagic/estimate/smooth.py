"""`--estimator smooth`: the gradient of the loss averaged over Gaussian noise on the parameters.

The cell runs untraced, in pairs at opposite perturbations that share their random numbers.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from diffmagic.capture.state.assign import Assignment
from diffmagic.capture.state.parameters import Parameters
from diffmagic.core import device
from diffmagic.core.positions import raised_at
from diffmagic.core.values import is_array
from diffmagic.diagnose.connection import held_constant
from diffmagic.diagnose.report import Report
from diffmagic.estimate.estimator import Estimate, Estimator
from diffmagic.model.findings import DiffmagicError, Finding, listed
from diffmagic.run.bounds import Bounds, limits
from diffmagic.run.evaluate import as_result, require_scalar
from diffmagic.run.flattening import Flattening
from diffmagic.run.objective import Objective
from diffmagic.run.repeats import Start

_OF_RANGE, _OF_SIZE = 0.2, 0.1  # the default width, as a share of the bounds or of the parameter


class Smooth(Estimator):
    sigma: float | None = None
    bounds: Bounds = ()
    whole: dict[str, Any] | None = None  # the leaves that were whole numbers before a fit moved them, with their dtypes
    _widths: np.ndarray | None = None

    def first_run(self) -> None:
        self.untraced()

    def rounded(self, values: dict[str, Any]) -> dict[str, Any]:
        """Values that the cell can take."""
        whole = self.whole or {}
        return {
            k: v if k not in whole else np.rint(v).astype(whole[k]) if is_array(v) else round(v)
            for k, v in values.items()
        }

    def widths(self, parameters: Parameters, layout: Flattening) -> np.ndarray:
        if self.whole is None or not self.steady:
            self.whole = {leaf.name: np.result_type(leaf.value) for leaf in parameters.leaves if leaf.whole}
        if self._widths is not None:
            return self._widths
        if self.sigma is not None:
            return np.full(layout.size, self.sigma)
        low, high = limits(self.bounds, parameters, layout)
        widths = np.where(np.isfinite(high - low), _OF_RANGE * (high - low), _OF_SIZE * layout.scales())
        for name in self.whole:  # or rounding would undo the noise
            widths[layout.spans[name]] = np.maximum(widths[layout.spans[name]], 0.7)
        return widths

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """A span in which all estimates take the same perturbations and the same draws."""
        parameters = self.parameters()
        self._widths, self._pinned = self.widths(parameters, Flattening(parameters.values())), self.entropy()
        try:
            yield
        finally:
            self._widths = self._pinned = None

    def described(self, parameters: Parameters) -> str:
        """The widths, and where they come from."""
        layout = Flattening(parameters.values())
        widths, (low, high) = self.widths(parameters, layout), limits(self.bounds, parameters, layout)
        if self.sigma is not None:
            return f"σ = {self.sigma:.3g}"
        texts = []
        for name, span in layout.spans.items():
            if (own := widths[span]).size:
                ends = " to ".join(dict.fromkeys(f"{end:.3g}" for end in (own.min(), own.max())))
                ranged = np.any(own == _OF_RANGE * (high - low)[span])
                texts.append(f"{ends} for {name}" + ", a fifth of its bounds" * bool(ranged))
        more = f" and {len(texts) - 3} more" if len(texts) > 4 else ""
        return f"σ = {' and '.join(texts[:3] if more else texts)}{more}"

    def estimate(self, parameters: Parameters) -> Estimate:
        layout, pairs = Flattening(parameters.values()), self.samples // 2
        widths, entropy = self.widths(parameters, layout), self.entropy()
        sums, means = np.zeros((2, layout.size)), list[float]()
        items = [(entropy, chunk, widths, self.whole) for chunk in self.chunks(pairs)]
        for chunk_sums, chunk_means in self.workers.map(_run_chunk, self, items):
            sums, means = sums + chunk_sums, means + chunk_means
            self.report("sample", 2 * len(means), 2 * pairs)
        gradient = sums[0] / pairs
        error = np.sqrt(np.maximum(sums[1] / pairs - gradient**2, 0) / (pairs - 1))
        shown = self.described(parameters)
        findings = held_constant(self.cell.remarks, Report(layout.spans), layout.spans, [])
        if not sums[1].any():
            names, label = tuple(layout.spans), "no perturbation changed the loss"
            hint = f"widen the smoothing with --sigma; it was {shown}"
            findings.append(Finding("zero", "warning", names, f"the gradient for {listed(names)} is zero", hint, label))
        title = f"smoothed with {shown}; estimated from {2 * pairs:,} samples"
        value_error = float(np.std(means, ddof=1) / pairs**0.5)
        return Estimate(title, float(np.mean(means)), gradient, set(layout.spans), findings, value_error, error)


def _run_chunk(
    objective: Smooth, item: tuple[int, range, np.ndarray, dict[str, Any]]
) -> tuple[np.ndarray, list[float]]:
    entropy, indices, widths, objective.whole = item
    parameters = objective.parameters()
    layout = Flattening(parameters.values())
    centre, (low, high) = layout.join(layout.values), limits(objective.bounds, parameters, layout)
    sums, means = np.zeros((2, layout.size)), []
    with objective.streams() as stream:
        start = Start(objective.cell)
        for index in indices:
            noise = np.random.default_rng([entropy, index]).standard_normal(layout.size)
            losses = []
            for sign in (1, -1):
                stream(entropy, index)
                values = objective.rounded(layout.split(np.clip(centre + sign * widths * noise, low, high)))
                losses.append(loss_at(objective, parameters, values, start))
            slope = (losses[0] - losses[1]) / 2 * noise / widths
            sums += [slope, slope**2]
            means.append(sum(losses) / 2)
    return sums, means


def loss_at(objective: Objective, parameters: Parameters, values: dict[str, Any], start: Start) -> float:
    assignment = Assignment(objective.cell, parameters)
    try:
        assignment.set(values)
        loss = device.to_host(as_result(objective.untraced()))
        require_scalar(loss, "since an estimator needs a scalar")
        if np.isfinite(loss).all():
            return float(np.asarray(loss).item())
        raise FloatingPointError(f"the loss is {loss}")
    except DiffmagicError:
        raise
    except Exception as error:
        with np.printoptions(precision=4, threshold=8):
            tried = listed(
                [f"{name} = {value if is_array(value) else format(value, '.6g')}" for name, value in values.items()], 8
            )
        message = f"the cell failed at the perturbed values {tried}"
        hint = f"keep the parameters in their valid range with --bounds {next(iter(values))}=LOW:HIGH, or lower --sigma"
        label = f"{type(error).__name__}: {error}"
        raise DiffmagicError(
            Finding("perturbed", "error", tuple(values), message, hint, label, raised_at(error))
        ) from error
    finally:
        assignment.undo()
        start.rewind(draws=False)
