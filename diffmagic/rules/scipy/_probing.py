"""The gradient of any function that is linear along one axis, from its responses to combs of impulses.

If each result depends on a few entries only, one comb reveals many columns of the function's matrix at once, so
the number of calls follows the function's reach and not the length of its input.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from diffmagic.core.nests import ATOMS
from diffmagic.core.op import Op, Unsupported, constant
from diffmagic.dispatch.effects import silenced, untraced
from diffmagic.rules.scipy._formulas import along

_FIRST_SPACING = 16
_MOST_ENTRIES = 50_000_000
_LONGEST_REMEMBERED = 20_000
_TOLERANCE = 1e-11

_PRODUCT: Op = Op(
    "a linear filter", lambda x, matrix: matrix @ x, [lambda g, out, x, matrix: _PRODUCT(g, matrix=matrix.T)]
)


def linear(func: Callable[..., Any], x: Any, axis: Any, /, **options: Any) -> Any:
    """`func(vector, **options)` for each vector along an axis of `x`. It must be real, and linear plus a constant."""
    axis, settings = constant(axis), tuple(constant(options).items())
    small = x.shape[axis] <= _LONGEST_REMEMBERED and all(type(setting) in ATOMS for _, setting in settings)
    with silenced():
        matrix, offset = untraced(_remembered if small else _probe, func, x.shape[axis], settings)
    x = np.moveaxis(x, axis, 0)
    product = _PRODUCT(np.reshape(x, (len(x), math.prod(x.shape[1:]))), matrix=matrix)
    product = np.moveaxis(np.reshape(product, (-1, *x.shape[1:])), 0, axis)
    return product + along(offset, axis, x.ndim) if offset.any() else product


def _probe(func: Callable[..., Any], n: int, settings: tuple[tuple[str, Any], ...]) -> tuple[Any, Any]:
    offset = func(np.zeros(n), **dict(settings))

    def response(x: Any) -> Any:
        return func(x, **dict(settings)) - offset

    trial = np.random.default_rng(0).standard_normal(n)
    expected, spacing = response(trial), _FIRST_SPACING
    while min(spacing, n) * len(offset) <= _MOST_ENTRIES and not np.iscomplexobj(expected):
        matrix = _from_combs(response, n, len(offset), spacing)
        if np.all(abs(matrix @ trial - expected) <= _TOLERANCE * np.max(abs(expected) + abs(offset), initial=0)):
            return matrix, offset
        if 2 * spacing > n:
            break
        spacing *= 2
    raise Unsupported("each of its results depends on too many entries, or not linearly")


_remembered = lru_cache(8)(_probe)


def _from_combs(response: Callable[[Any], Any], n: int, m: int, spacing: int) -> Any:
    """The matrix, if no result feels two teeth of a comb. Even blocks keep teeth apart across a periodic end too."""
    edges = np.linspace(0, n, max(n // spacing, 1) + 1).astype(int)
    entries, rows, columns = [], [], []
    for start in range(np.max(np.diff(edges))):
        teeth = (edges[:-1] + start)[np.diff(edges) > start]
        comb = np.zeros(n)
        comb[teeth] = 1
        felt = response(comb)
        row = np.flatnonzero(felt)
        tooth = np.zeros(len(row), int)
        if len(teeth) > 1:  # teeth of rising height tell which one a result felt
            comb[teeth] = np.arange(len(teeth))
            tooth = np.rint(np.clip(np.nan_to_num(response(comb)[row] / felt[row]), 0, len(teeth) - 1)).astype(int)
        entries.append(felt[row])
        rows.append(row)
        columns.append(teeth[tooth])
    return csr_array((np.concatenate(entries), (np.concatenate(rows), np.concatenate(columns))), (m, n))
