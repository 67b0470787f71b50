"""The law of propagation of uncertainty: the result's covariance is J C Jᵀ."""

import numpy as np

from diffmagic.model.uncertainty import Budget, Output
from diffmagic.uncertainty.inputs import Inputs


def budget_of(outputs: list[Output], value: np.ndarray, jacobian: np.ndarray, inputs: Inputs) -> Budget:
    """C = S R S, with the sigmas in S and the correlations R = L Lᵀ, so the covariance's factor is J S L."""
    effects = np.where(inputs.known_sigma > 0, jacobian * inputs.known_sigma, 0)
    units = np.max(abs(effects), axis=1, keepdims=True)  # so that no square overflows or underflows
    units[units == 0] = 1
    effects /= units
    factor = effects @ inputs.root
    variance = np.einsum("ij,ij->i", factor, factor)
    own, links = {}, inputs.correlation.nnz
    for name, span in inputs.layout.spans.items():
        within = inputs.correlation[span, span]
        own[name] = np.einsum("ij,ij->i", effects[:, span] @ within, effects[:, span])
        links -= within.nnz
    if links:
        own["(correlations)" if "correlations" in own else "correlations"] = variance - sum(own.values())
    stderr = np.sqrt(variance) * units[:, 0]
    stderr[np.any(jacobian[:, inputs.undetermined] != 0, axis=1) | np.isinf(units[:, 0])] = np.inf
    stderr[~np.isfinite(value)] = np.nan
    shares = {
        name: np.where(np.isfinite(stderr), np.where(variance > 0, part / variance, 0), np.nan)
        for name, part in own.items()
    }
    return Budget(outputs, value, stderr, factor * units, shares, inputs.by_leaf())
