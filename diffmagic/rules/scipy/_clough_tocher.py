"""The Clough-Tocher interpolant: three cubic Bézier patches in each triangle, joined with continuous slopes."""

from typing import Any

import numpy as np

from diffmagic.adapters.sparse.entries import summed
from diffmagic.core.nests import plain
from diffmagic.rules.numpy.moves import scatter
from diffmagic.rules.scipy._simplices import barycentric
from diffmagic.rules.scipy.sparse_linalg import SOLVE


def site_slopes(triangulation: Any, sites: Any, values: Any) -> Any:
    """The slopes y, with the axes (site, column, coordinate), that bend the edges least.

    At each site i, the sum over its edges e = x_j - x_i of e (e . (2 y_i + y_j) - 3 (f_j - f_i)) / |e|³ is zero.
    """
    (starts, j), (n, columns) = triangulation.vertex_neighbor_vertices, values.shape
    i, j = np.repeat(np.arange(n), np.diff(starts)), j.astype(np.int64)
    edges = sites[j] - sites[i]
    weighted = edges * np.sum(edges * edges, 1, keepdims=True) ** -1.5
    blocks = np.ravel(weighted[:, :, None] * edges[:, None])
    own, other = 2 * i[:, None] + [0, 1], 2 * j[:, None] + [0, 1]
    unused = np.flatnonzero(np.repeat(np.diff(starts) == 0, 2))  # a repeated site is in no triangle
    keys = [np.ravel(own[:, :, None] * 2 * n + each[:, None]) for each in (own, other)] + [unused * (2 * n + 1)]
    system = summed(np.concatenate(keys), np.concatenate([2 * blocks, blocks, np.ones(len(unused))]), (2 * n, 2 * n))
    rises = 3 * weighted[:, :, None] * (values[j] - values[i])[:, None]
    right = np.reshape(scatter(rises, own[:, :, None] * columns + np.arange(columns), 2 * n * columns), (-1, columns))
    slopes = SOLVE(system.values, right, pattern=system.pattern, flipped=False)
    return np.swapaxes(np.reshape(slopes, (n, 2, columns)), 1, 2)


def _next(x: Any, count: int = 1) -> Any:
    """For each corner of a triangle, what belongs to a later one."""
    return np.roll(x, -count, 1)


def _tilts(triangulation: Any, sites: Any, corners: Any, neighbours: Any) -> Any:
    """For the edge opposite each corner: the direction, towards the next triangle's centre, whose slope is linear."""
    centres = np.mean(sites[triangulation.simplices[neighbours]], 2)
    weights, k, inner = barycentric(corners, centres), np.arange(3), neighbours >= 0
    first, second = weights[:, k, (k + 1) % 3], weights[:, k, (k + 2) % 3]
    return np.where(inner, (2 * second + first - 1) / np.where(inner, 2 - 3 * (first + second), 1), -0.5)


def patches(triangulation: Any, simplex: Any, weights: Any, sites: Any, values: Any, slopes: Any) -> Any:
    """The interpolant at the points that have these barycentric `weights` in these triangles."""
    # Each triangle is turned so that its point lies in the patch opposite corner 0.
    rows, turn = np.arange(len(simplex))[:, None], (np.argmin(plain(weights), 1)[:, None] + np.arange(3)) % 3
    index, weights = triangulation.simplices[simplex[:, None], turn], weights[rows, turn]
    corners, f, slopes = sites[index], values[index], slopes[index]
    tilts = _tilts(triangulation, sites, corners, triangulation.neighbors[simplex[:, None], turn])[..., None]

    # The control points, from the outside in.
    ahead, behind = (f + np.sum(slopes * (_next(corners, k) - corners)[:, :, None], -1) / 3 for k in (1, 2))
    outer = (f + ahead + behind) / 3
    a, b, c, d = _next(f), _next(ahead), _next(behind, 2), _next(f, 2)  # along the opposite edge
    middle = (tilts * (d - a + 3 * (b - c)) + 2 * b - a - c + _next(outer) + _next(outer, 2)) / 2
    inner = (_next(middle) + _next(middle, 2) + outer) / 3

    u, v, w = weights[:, 1:2] - weights[:, :1], weights[:, 2:] - weights[:, :1], 3 * weights[:, :1]
    rim = u * u * (u * a[:, 0] + 3 * v * b[:, 0]) + v * v * (3 * u * c[:, 0] + v * d[:, 0])
    second = u * u * outer[:, 1] + 2 * u * v * middle[:, 0] + v * v * outer[:, 2]
    return rim + w * (3 * second + w * (3 * (u * inner[:, 1] + v * inner[:, 2]) + w * np.mean(inner, 1)))
