"""The geometry of simplices whose corners may move. `corners` has the axes (simplex, corner, coordinate)."""

import math
from typing import Any

import numpy as np


def _edges(corners: Any) -> Any:
    """For each simplex, the matrix whose columns lead from its last corner to the others."""
    return np.swapaxes(corners[:, :-1] - corners[:, -1:], 1, 2)


def barycentric(corners: Any, points: Any) -> Any:
    """The weights of the corners that give `points`, which have the axes (simplex, point, coordinate)."""
    first = np.swapaxes(np.linalg.solve(_edges(corners), np.swapaxes(points - corners[:, -1:], 1, 2)), 1, 2)
    return np.concatenate([first, 1 - np.sum(first, -1, keepdims=True)], -1)


def affine_maps(corners: Any, degenerate: Any) -> Any:
    """The maps to barycentric coordinates, as `Delaunay.transform` has them. A degenerate simplex has NaN."""
    degenerate = degenerate[:, None, None]
    inverses = np.linalg.inv(np.where(degenerate, np.eye(corners.shape[-1]), _edges(corners)))
    return np.where(degenerate, np.nan, np.concatenate([inverses, corners[:, -1:]], 1))


def circumcentres(corners: Any) -> Any:
    edges = np.swapaxes(_edges(corners), 1, 2)
    return corners[:, -1] + np.linalg.solve(edges, np.sum(edges * edges, 2, keepdims=True) / 2)[..., 0]


def facet_vectors(corners: Any) -> Any:
    """A normal of each facet, to either side, whose length is the facet's area: the cross product of its edges."""
    dim = corners.shape[-1]
    others = np.array([np.delete(np.arange(dim), i) for i in range(dim)])
    return np.linalg.det(_edges(corners)[:, others]) * ((-1.0) ** np.arange(dim) / math.factorial(dim - 1))
