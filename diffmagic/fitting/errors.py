"""Standard errors, from a Jacobian or a Hessian, and the directions that the data leaves open."""

import numpy as np

_FLAT = 1e-12  # singular values below this share of the largest are rounding
_FLAT_CURVATURE = 1e-9


def from_jacobian(jacobian: np.ndarray, squares: float, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """The covariance, with the noise estimated from the residuals; and which entries are undetermined."""
    count, size = jacobian.shape
    lengths = np.linalg.norm(jacobian, axis=0)
    lengths[lengths == 0] = 1
    padded = np.vstack([jacobian / lengths, np.zeros((max(size - count, 0), size))])
    _, values, rows = np.linalg.svd(padded, full_matrices=False)
    kept = values > max(_FLAT, 100 * eps) * values[0]
    freedom = count - kept.sum()
    covariance, open_ = _inverse(values**2, rows.T, kept, lengths)
    return covariance * (squares / freedom if freedom > 0 else np.nan), open_


def from_hessian(hessian: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """The same for a negative log-likelihood. A direction without upward curvature is undetermined."""
    lengths = np.sqrt(abs(np.diag(hessian)))
    lengths[lengths == 0] = 1
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2 / np.outer(lengths, lengths))
    return _inverse(values, vectors, values > max(_FLAT_CURVATURE, 100 * eps) * abs(values).max(), lengths)


def _inverse(
    values: np.ndarray, vectors: np.ndarray, kept: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    covariance = (vectors[:, kept] / values[kept]) @ vectors[:, kept].T / np.outer(lengths, lengths)
    open_ = np.linalg.norm(vectors[:, ~kept], axis=1) > 1e-4
    covariance[open_, :] = covariance[:, open_] = np.nan
    covariance[open_, open_] = np.inf
    return covariance, open_
