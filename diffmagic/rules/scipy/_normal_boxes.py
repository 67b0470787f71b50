"""The probability that a centred normal vector lies in a box, with derivatives of any order.

Limits have the axes (box, coordinate) and may be infinite. Each pair of them that is reversed changes the sign. The
derivative by a limit is the density on that face; by a covariance, it is the density on the ridges where two faces
meet (Plackett's identity). Both are the probabilities of boxes with fewer dimensions.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special
from scipy.stats import qmc

from diffmagic.core.nests import plain
from diffmagic.core.op import Op, asarray

_REACH = 3.25  # of the tanh-sinh rule, whose last nodes then are 1e-18 from the ends
_HALVINGS = {1: range(3, 11), 2: range(2, 8), 3: range(2, 5)}  # of its step, for each number of integrals
_SOBOL_POWERS = range(12, 17, 2)  # for more integrals than that
_SETTLED, _SETTLED_SOBOL = 1e-6, 1e-4  # the relative change between two rules at which the finer one is taken
_AT_ONCE = 2**17  # boxes times nodes


@functools.lru_cache(8)
def _rule(dim: int, level: int) -> tuple[Any, Any]:
    """Nodes (coordinate, node) and weights in the unit cube. They are fixed, so no generator of the user's is used."""
    if dim not in _HALVINGS:
        return qmc.Sobol(dim, seed=0).random_base2(level).T, np.full(2**level, 0.5**level)
    t = np.linspace(-_REACH, _REACH, round(2 * _REACH * 2**level) + 1)
    nodes = special.expit(np.pi * np.sinh(t))
    weights = np.cosh(t) * nodes * nodes[::-1]
    index = np.indices([len(t)] * dim).reshape(dim, -1)
    return nodes[index], np.prod((weights / weights.sum())[index], 0)


def _interval(lower: Any, upper: Any) -> tuple[Any, Any, Any]:
    """Of a standard normal: the side on which an interval is in the left tail, the mass before it, and its own."""
    side = np.where(lower > -upper, -1.0, 1.0)
    first, second = special.ndtr(side * lower), special.ndtr(side * upper)
    return side, np.minimum(first, second), abs(second - first)


def _separated(lower: Any, upper: Any, roots: Any, nodes: Any, weights: Any) -> Any:
    """Genz's separation of variables: each coordinate runs through its quantiles, given those before it."""
    mass, earlier = 1.0, list[Any]()
    for i in range(lower.shape[1]):
        centre, spread = sum(roots[:, i, j, None] * z for j, z in enumerate(earlier)), roots[:, i, i, None]
        side, before, inside = _interval((lower[:, i, None] - centre) / spread, (upper[:, i, None] - centre) / spread)
        mass = mass * inside
        if i < len(nodes):
            quantiles = before + np.where(side > 0, nodes[i], 1 - nodes[i]) * inside
            earlier.append(side * special.ndtri(np.clip(quantiles, np.finfo(float).tiny, 1 - np.finfo(float).epsneg)))
    return mass @ weights


def _probability(lower: Any, upper: Any, cov: Any) -> Any:
    signs, dim = np.prod(np.where(upper < lower, -1.0, 1.0), 1), len(cov)
    lower, upper, spreads = np.minimum(lower, upper), np.maximum(lower, upper), np.sqrt(np.diag(cov))
    marginals = _interval(lower / spreads, upper / spreads)[2]
    if dim < 2:
        return signs * np.prod(marginals, 1)
    order = np.argsort(marginals, 1)  # the narrowest first, which leaves the flattest integrand
    roots = np.linalg.cholesky(cov[order[:, :, None], order[:, None]])
    lower, upper = np.take_along_axis(lower, order, 1), np.take_along_axis(upper, order, 1)
    mass, pending = np.full(len(signs), np.inf), np.arange(len(signs))
    for level in _HALVINGS.get(dim - 1, _SOBOL_POWERS):
        (nodes, weights), before = _rule(dim - 1, level), mass[pending]
        for rows in np.array_split(pending, min(len(pending), len(pending) * len(weights) // _AT_ONCE) or 1):
            mass[rows] = _separated(lower[rows], upper[rows], roots[rows], nodes, weights)
        tolerance = _SETTLED if dim - 1 in _HALVINGS else _SETTLED_SOBOL
        pending = pending[abs(mass[pending] - before) > tolerance * mass[pending]]
        if not len(pending):
            break
    return signs * mass


def _density(lower: Any, upper: Any, cov: Any, axes: list[int], sides: Sequence[int]) -> Any:
    """The density, summed over the rest of the box, where `axes` are at their lower (0) or upper (1) limits."""
    at = np.stack([(lower, upper)[side][:, axis] for axis, side in zip(axes, sides, strict=True)], 1)
    finite = ~np.any(np.isinf(plain(at)), 1)
    if not finite.any():
        return np.zeros(len(finite))
    at, own, rest = np.where(finite[:, None], at, 0), cov[axes][:, axes], np.delete(np.arange(len(cov)), axes)
    precision = np.linalg.inv(own)
    density = np.exp(-np.sum(at @ precision * at, 1) / 2) / np.sqrt(np.linalg.det(2 * math.pi * own))
    if len(rest):
        cross = cov[axes][:, rest]
        centre, left = at @ precision @ cross, cov[rest][:, rest] - cross.T @ precision @ cross
        density = density * BOX(lower[:, rest] - centre, upper[:, rest] - centre, left)
    return density * (finite * (-1.0) ** (len(axes) - sum(sides)))


def _pullback(g: Any, out: Any, args: Any, wanted: Sequence[int]) -> list[Any]:
    (lower, upper, cov), dim, adjoints = args, len(args[2]), {}
    for side in (0, 1):
        if side in wanted or 2 in wanted:
            adjoints[side] = g[:, None] * np.stack([_density(lower, upper, cov, [i], [side]) for i in range(dim)], 1)
    if 2 in wanted:
        ridges: list[list[Any]] = [[0.0] * dim for _ in range(dim)]
        for i, j in itertools.combinations(range(dim), 2):
            total = sum(_density(lower, upper, cov, [i, j], sides) for sides in itertools.product((0, 1), repeat=2))
            ridges[i][j] = ridges[j][i] = np.sum(g * total) / 2
        # A change of one coordinate's unit changes nothing, which gives the derivative by its variance.
        faces = sum(np.sum(adjoints[i] * np.where(np.isinf(plain(args[i])), 0, args[i]), 0) for i in (0, 1))
        across = asarray(ridges)
        adjoints[2] = across - np.diag((faces / 2 + np.sum(across * cov, 1)) / np.diagonal(cov))
    return [adjoints[i] for i in wanted]


# (lower, upper, cov), where `cov` is symmetric and positive definite.
BOX: Op = Op("multivariate_normal.cdf", _probability, joint=_pullback)
# The same for a value that was found by sampling.
SAMPLED_BOX = Op(BOX.name, _probability, joint=_pullback, once=True)
