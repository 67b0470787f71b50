"""From a cell's result to the residuals that a fit works with: real, without gaps, and in units of their noise."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg

from diffmagic.core import device
from diffmagic.core.adoption import adopt
from diffmagic.core.forms import like
from diffmagic.core.nests import plain
from diffmagic.core.op import asarray
from diffmagic.dispatch.routing import dispatch
from diffmagic.model.findings import DiffmagicError
from diffmagic.model.labels import is_wrapper, layers
from diffmagic.run.evaluate import as_result

# As functions of a squared residual: its loss, its weight, and the slope of the weighted residual.
ROBUST: dict[str, tuple[Callable[[Any], Any], ...]] = {
    "huber": (
        lambda z: np.minimum(z, 1) + 2 * (np.sqrt(np.maximum(z, 1)) - 1),
        lambda z: np.maximum(z, 1) ** -0.5,
        lambda z: 1.0 * (z <= 1),
    ),
    "soft_l1": (lambda z: 2 * z / (np.sqrt(1 + z) + 1), lambda z: (1 + z) ** -0.5, lambda z: (1 + z) ** -1.5),
    "cauchy": (np.log1p, lambda z: 1 / (1 + z), lambda z: (1 - z) / (1 + z) ** 2),
}


def total(residuals: Any, robust: str | None) -> Any:
    return np.sum(residuals**2 if robust is None else ROBUST[robust][0](residuals**2))


def _parts(value: Any) -> list[Any] | None:
    """Those of a container. A list of numbers is one block."""
    if isinstance(value, Mapping):
        return list(value.values())
    several = isinstance(value, list | tuple) and any(like(x) is None or like(x)[0] for x in map(plain, value))
    return list(value) if several else None


def blocks(result: Any) -> list[Any]:
    """The arrays in a result, real or complex."""
    if (parts := _parts(result)) is not None:
        return [block for part in parts for block in blocks(part)]
    if is_wrapper(result):  # only a mask matters here
        *outer, entries = layers(result)
        result = outer[-1] if isinstance(outer[-1], np.ma.MaskedArray) else adopt(entries)
    if isinstance(result, np.ma.MaskedArray):
        result = np.where(np.ma.getmaskarray(result), np.nan, asarray(result))
    if like(plain(result)) is None and (isinstance(result, list | tuple) or hasattr(result, "__array__")):
        result = dispatch(np.asarray, (result,), {})
    return [result if like(plain(result)) and np.iscomplexobj(plain(result)) else as_result(result)]


def _pairs(z: Any) -> Any:
    """A gap is `nan + 0j` in NumPy, and both of its parts are missing."""
    return np.stack([np.real(z), np.imag(z)], -1) + np.where(np.isnan(z), np.nan, 0.0)[..., None]


def joined(found: list[Any]) -> Any:
    """Blocks as one real array, with a last axis for the parts of complex ones. A single number stays as it is."""
    if not found:
        raise DiffmagicError("The cell ends in an empty container, so there is nothing to fit.")
    if len(found) == 1 and np.size(plain(found[0])) == 1:
        return as_result(found[0])
    found = [_pairs(x) if np.iscomplexobj(plain(x)) else x for x in found]
    if len({np.shape(plain(x)) for x in found}) > 1:
        return np.concatenate([np.ravel(x) for x in found])
    return np.stack(found) if len(found) > 1 else found[0]


@dataclass(frozen=True, eq=False)
class Residuals:
    """A cell's `finish`. `kept` is a flat mask. `weights` is a vector, or a matrix that also takes out correlations."""

    kept: np.ndarray | None = None
    gaps: np.ndarray | None = None  # the indices that must stay NaN
    weights: Any = None
    robust: str | None = None
    summed: bool = False

    def __call__(self, result: Any) -> Any:
        found = joined(blocks(result))
        if self.kept is not None:
            found, module = np.ravel(found), device.module_of(plain(found))
            if len(found) != self.count:
                raise DiffmagicError(f"The number of residuals changed from {self.count} to {len(found)} in the fit.")
            if self.gaps is not None and not np.isnan(found[module.asarray(self.gaps)]).all():
                raise DiffmagicError(
                    "A residual that was NaN at the start has a value now, so the missing entries depend on the "
                    "parameters. Choose the data that count by a mask that doesn't move."
                )
            found = found[module.asarray(np.flatnonzero(self.kept))]
        if np.ndim(self.weights):
            weights, found = device.module_of(plain(found)).asarray(self.weights), np.ravel(found)
            found = dispatch(np.matmul, (weights, found), {}) if weights.ndim == 2 else weights * found
        elif self.weights is not None:
            found = self.weights * found
        return total(found, self.robust) if self.summed else found

    @property
    def count(self) -> int:
        return 0 if self.kept is None else self.kept.size


def deviations(noise: Any, result: Any) -> np.ndarray:
    """`--noise` as a standard deviation for each entry of the joined result, or as their covariance matrix."""
    found = blocks(result)
    count = np.size(joined(found))
    if isinstance(noise, Mapping) and isinstance(result, Mapping):
        if set(noise) != set(result):
            raise DiffmagicError(f"--noise has the keys {list(noise)}, but the residuals have {list(result)}.")
        noise = [noise[key] for key in result]
    each = isinstance(noise, list | tuple) and _parts(result) is not None and len(noise) == len(found)
    sigmas = [_numbers(part) for part in (noise if each else [noise])]
    if not each and sigmas[0].shape == (count, count):
        return sigmas[0].real
    if not each and len(found) > 1:
        for shape in (np.shape(joined(found)), (count,)):
            if sigmas[0].shape == shape:
                return np.ravel(sigmas[0].real)
    spread = []
    for block, sigma in zip(found, sigmas if each else sigmas * len(found), strict=True):
        try:
            sigma = np.broadcast_to(sigma, np.shape(block))
        except ValueError:
            raise DiffmagicError(
                f"--noise has shape {sigma.shape}, but the residuals have shape {np.shape(block)}. Give one number, "
                f"one for each residual, a list with one for each block, or a covariance of shape {(count, count)}."
            ) from None
        if np.iscomplexobj(block):
            sigma = np.stack([sigma.real, sigma.imag if np.iscomplexobj(sigma) else sigma], -1)
        spread.append(np.ravel(sigma.real))
    return np.concatenate(spread)


def _numbers(noise: Any) -> np.ndarray:
    try:
        return np.ma.filled(np.ma.asarray(device.to_host(noise)) * 1.0, math.nan) + np.zeros(())
    except (TypeError, ValueError):
        raise DiffmagicError(f"--noise must be numbers, but it is a {type(noise).__name__}.") from None


def weights_for(sigma: np.ndarray, kept: np.ndarray) -> np.ndarray:
    if sigma.ndim == 1:
        if (bad := np.flatnonzero(kept & (sigma <= 0))).size:
            raise DiffmagicError(f"--noise must be positive, but it is {sigma[bad[0]]:g} for residual {bad[0]}.")
        return 1 / sigma[kept]
    matrix = sigma[np.ix_(kept, kept)]
    if not np.allclose(matrix, matrix.T, rtol=0, atol=1e-6 * abs(matrix).max()):
        raise DiffmagicError("--noise is a covariance matrix by its shape, but it isn't symmetric and finite.")
    try:
        return np.asarray(linalg.solve_triangular(linalg.cholesky(matrix, True), np.eye(len(matrix)), lower=True))
    except linalg.LinAlgError:
        raise DiffmagicError(
            "The covariance matrix of --noise isn't positive definite: some combination of the residuals would have "
            "no variance, or a negative one."
        ) from None
