"""A first look at a fit's cell: which of its residuals are data, and how much each one weighs."""

import dataclasses
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffmagic.batches import Batched
from diffmagic.core import device
from diffmagic.diagnose.careful import finite
from diffmagic.diagnose.report import NAN_DATA
from diffmagic.fitting.plan import Plan
from diffmagic.fitting.residuals import Residuals, blocks, deviations, joined, weights_for
from diffmagic.model.findings import DiffmagicError
from diffmagic.model.labels import aligned, is_table, is_wrapper, labels_of
from diffmagic.run.flattening import Flattening
from diffmagic.run.objective import Objective
from diffmagic.run.variation import one_value


@dataclass
class Data:
    finish: Residuals
    first: np.ndarray  # the joined result at the start

    @property
    def count(self) -> int:
        return self.first.size if self.finish.kept is None else int(self.finish.kept.sum())

    def summed(self) -> Residuals:
        return dataclasses.replace(self.finish, summed=self.first.size != 1)

    def spread(self, residuals: np.ndarray) -> np.ndarray:
        """In the result's shape, with NaN for what was left out."""
        whole = np.full(self.first.size, np.nan)
        whole[... if self.finish.kept is None else self.finish.kept] = residuals
        return whole.reshape(self.first.shape)


def look_at(objective: Objective, plan: Plan) -> Data:
    """Leaves the cell's `finish` at that of the residuals."""
    cell, batched = objective.cell, isinstance(objective, Batched)
    cell.finish = Residuals()
    first = one_value(objective)
    if first.size == 1:
        if plan.noise is not None or plan.robust:
            flag = "--robust" if plan.robust else "--noise"
            raise DiffmagicError(f"{flag} needs a cell that ends in an array of residuals, not in one number.")
        return Data(cell.finish, first)
    gaps = np.ravel(np.isnan(first))
    if batched or gaps.all() or not gaps.any() or not _are_data(objective, gaps):
        gaps[:] = False  # the start's diagnosis says why
    kept = ~gaps
    weights: Any = None
    if plan.noise is not None and batched:
        if not (isinstance(plan.noise, numbers.Real) and 0 < float(plan.noise) < np.inf):
            raise DiffmagicError("With --over, --noise must be one positive number. Divide by others in the cell.")
        weights = 1 / float(plan.noise)
    elif plan.noise is not None:
        sigma = _deviations(objective, plan.noise)
        kept &= np.isfinite(sigma if sigma.ndim == 1 else np.diag(sigma))
        if not kept.any():
            raise DiffmagicError("--noise is infinite or NaN for every residual, so there is nothing to fit.")
        weights = weights_for(sigma, kept)
    cell.finish = Residuals(
        None if kept.all() else kept, np.flatnonzero(gaps) if gaps.any() else None, weights, plan.robust
    )
    return Data(cell.finish, first)


def _deviations(objective: Objective, noise: Any) -> np.ndarray:
    found = []

    def finish(result: Any) -> Any:
        found.append(deviations(_by_labels(noise, result), _outline(result)))
        return joined(blocks(result))

    objective.cell.finish = finish
    Objective(objective.cell, objective.declared, objective.device).one_value()
    return found[0]


def _by_labels(noise: Any, result: Any) -> Any:
    """`noise` in the order and the unit of the residuals. A Series goes by a DataFrame's columns, as in arithmetic."""
    if is_wrapper(noise) and not isinstance(noise, np.ma.MaskedArray):
        if isinstance(result, Mapping):
            return {key: _by_labels(noise, part) for key, part in result.items()}
        if isinstance(result, list | tuple) and any(map(is_wrapper, result)):
            return [_by_labels(noise, part) for part in result]
        return aligned(labels_of(result).of_change(), noise, "--noise", "the residuals")
    if isinstance(noise, Mapping) and isinstance(result, Mapping):
        return {key: _by_labels(part, result.get(key)) for key, part in noise.items()}
    if isinstance(noise, list | tuple) and any(map(is_wrapper, noise)):
        parts = result if isinstance(result, list | tuple) and len(result) == len(noise) else [result] * len(noise)
        return list(map(_by_labels, noise, parts))
    axes = getattr(result, "axes", None)
    if not is_table(noise) or axes is None:
        return noise
    if noise.ndim > len(axes):  # a covariance matrix
        axes = [axes[0]] * 2
    for number, (own, wanted) in enumerate(zip(noise.axes, axes[-noise.ndim :], strict=True)):
        if not own.equals(wanted):
            if not (own.is_unique and wanted.isin(own).all()):
                raise DiffmagicError("--noise lacks some of the residuals' labels. To go by position, add .to_numpy().")
            noise = noise.reindex(wanted, axis=number)
    return noise


def _outline(result: Any) -> Any:
    """A result with zeros in place of its arrays."""
    found = [np.zeros(np.shape(x), complex if np.iscomplexobj(x) else float) for x in blocks(result)]
    if isinstance(result, Mapping) and len(result) == len(found):
        return dict(zip(result, found, strict=True))
    return found if len(found) > 1 else found[0]


def _are_data(objective: Objective, gaps: np.ndarray) -> bool:
    """Whether these NaNs all came into the cell's steps, and none was made by one."""
    direct = Objective(objective.cell, objective.declared, objective.device)

    def finish(result: Any) -> Any:
        flat = np.ravel(joined(blocks(result)))
        return np.sum(flat[device.module_of(flat).asarray(np.flatnonzero(gaps))])

    objective.cell.finish = finish
    blames = [finding._label for finding in direct.gradients().findings if finding.kind == "nonfinite"]
    values = direct.parameters().values()
    return len(blames) == 1 and blames[0].startswith(NAN_DATA.label) and finite([Flattening(values).join(values)])
