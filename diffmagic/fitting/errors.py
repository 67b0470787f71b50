"""Standard errors, from a Jacobian or a Hessian, and the directions that the data leaves open."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

_FLAT = 1e-12  # singular values below this share of the largest are rounding
_FLAT_CURVATURE = 1e-9


class Spread(NamedTuple):
    covariance: np.ndarray
    open: np.ndarray  # the entries that are undetermined
    rank: int


def from_jacobian(jacobian: np.ndarray, eps: float, held: np.ndarray | None = None) -> Spread:
    """For residuals whose noise is 1. Constraints allow no move along the rows of `held`."""
    lengths = np.linalg.norm(jacobian, axis=0)
    lengths[lengths == 0] = 1
    ways = None if held is None else linalg.null_space(held / lengths)
    scaled = jacobian / lengths if ways is None else jacobian / lengths @ ways
    count, size = scaled.shape
    _, values, rows = np.linalg.svd(np.vstack([scaled, np.zeros((max(size - count, 0), size))]), full_matrices=False)
    kept = values > max(_FLAT, 100 * eps) * values.max(initial=0)
    return _inverse(values**2, rows.T if ways is None else ways @ rows.T, kept, lengths)


def from_hessian(hessian: np.ndarray, eps: float, held: np.ndarray | None = None) -> Spread:
    """The same for a negative log-likelihood. A direction without upward curvature is undetermined."""
    lengths = np.sqrt(abs(np.diag(hessian)))
    lengths[lengths == 0] = 1
    ways = np.eye(len(lengths)) if held is None else linalg.null_space(held / lengths)
    values, vectors = np.linalg.eigh(ways.T @ ((hessian + hessian.T) / 2 / np.outer(lengths, lengths)) @ ways)
    kept = values > max(_FLAT_CURVATURE, 100 * eps) * abs(values).max(initial=0)
    return _inverse(values, ways @ vectors, kept, lengths)


def _inverse(values: np.ndarray, vectors: np.ndarray, kept: np.ndarray, lengths: np.ndarray) -> Spread:
    covariance = (vectors[:, kept] / values[kept]) @ vectors[:, kept].T / np.outer(lengths, lengths)
    open_ = np.linalg.norm(vectors[:, ~kept], axis=1) > 1e-4
    covariance[open_, :] = covariance[:, open_] = np.nan
    covariance[open_, open_] = np.inf
    return Spread(covariance, open_, int(kept.sum()))
