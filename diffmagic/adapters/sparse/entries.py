"""The mathematics of a sparse matrix with traced values: a constant pattern, around one traced array."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from diffmagic.core.nests import plain
from diffmagic.core.op import Op, asarray, fresh
from diffmagic.rules.numpy.moves import scatter


class Pattern:
    """The places that hold values, as rising flat indices. A one-dimensional array counts as one row.

    Unlike SciPy's own pattern, it keeps an entry that happens to be zero, since that entry may still move.
    """

    def __init__(self, keys: Any, shape: tuple[int, ...]) -> None:
        self.keys, self.shape = keys, shape
        self.rows, self.columns = np.divmod(keys, max(shape[-1], 1))
        self.factored: tuple[Any, Any] | None = None  # the values that were last factorised, and their factors

    @cached_property
    def starts(self) -> Any:
        return np.searchsorted(self.rows, np.arange(math.prod(self.shape[:-1]) + 1))

    def matrix(self, values: Any) -> Any:
        return sparse.csr_array((values, self.columns, self.starts), (len(self.starts) - 1, self.shape[-1]))

    def pairs(self, left: Any, right: Any, flipped: bool) -> Any:
        """The entries of `left @ right.T`, or of its transpose, at the pattern's places."""
        rows, columns = (self.columns, self.rows) if flipped else (self.rows, self.columns)
        products = left[rows] * right[columns]
        return products if products.ndim == 1 else np.sum(products, 1)


class Entries(NamedTuple):
    pattern: Pattern
    values: Any

    def mapped(self, func: Callable[[Any], Any]) -> "Entries":
        return Entries(self.pattern, func(self.values))

    def where(self, mask: Any) -> "Entries":
        return Entries(Pattern(self.pattern.keys[mask], self.pattern.shape), self.values[mask])

    def dense(self) -> Any:
        return np.reshape(scatter(self.values, self.pattern.keys, math.prod(self.pattern.shape)), self.pattern.shape)


def summed(keys: Any, values: Any, shape: tuple[int, ...]) -> Entries:
    """The entries of a matrix whose `values` are added at flat `keys`, in any order."""
    if np.all(keys[1:] > keys[:-1]):
        return Entries(Pattern(keys, shape), values)
    distinct, places = np.unique(keys, return_inverse=True)
    return Entries(Pattern(distinct, shape), scatter(values, places, len(distinct)))


def stored(matrix: Any) -> tuple[Any, Any]:
    """The flat keys and the values that a plain matrix stores."""
    coo = matrix.tocoo()
    return coo.row.astype(np.int64) * matrix.shape[-1] + coo.col, coo.data.copy()


def from_plain(matrix: Any) -> Entries:
    keys, values = stored(matrix)
    return summed(keys, fresh(values), matrix.shape)


def from_dense(array: Any) -> Entries:
    array = asarray(array)
    return Entries(Pattern(np.arange(np.size(array)), np.shape(array)), np.ravel(array).copy())


def add(a: Entries, b: Entries) -> Entries:
    keys = np.concatenate([a.pattern.keys, b.pattern.keys])
    return summed(keys, np.concatenate([a.values, b.values]), a.pattern.shape)


def multiply(a: Entries, b: Entries) -> Entries:
    keys, left, right = np.intersect1d(a.pattern.keys, b.pattern.keys, assume_unique=True, return_indices=True)
    return Entries(Pattern(keys, a.pattern.shape), a.values[left] * b.values[right])


def matmul(a: Entries, b: Entries) -> Entries:
    """Each entry (i, k) of `a` meets each entry in row k of `b`."""
    inner, starts = a.pattern.columns, b.pattern.starts
    counts = np.diff(starts)[inner]
    left = np.repeat(np.arange(len(inner)), counts)
    right = np.arange(len(left)) + np.repeat(starts[inner] - (np.cumsum(counts) - counts), counts)
    shape = (*a.pattern.shape[:-1], b.pattern.shape[-1])
    keys = a.pattern.rows[left] * shape[-1] + b.pattern.columns[right]
    return summed(keys, a.values[left] * b.values[right], shape)


def kron(a: Entries, b: Entries) -> Entries:
    (m, n), (p, q) = ((1, *each.pattern.shape)[-2:] for each in (a, b))
    rows = a.pattern.rows[:, None] * p + b.pattern.rows
    columns = a.pattern.columns[:, None] * q + b.pattern.columns
    return summed(np.ravel(rows * (n * q) + columns), np.ravel(a.values[:, None] * b.values), (m * p, n * q))


def _product(values: Any, x: Any, pattern: Pattern, flipped: bool) -> Any:
    matrix = pattern.matrix(values)
    return (matrix.T if flipped else matrix) @ x


# The matrix, or its transpose, times a dense vector or matrix.
PRODUCT: Op = Op(
    "a sparse product",
    _product,
    [
        lambda g, out, values, x, pattern, flipped: pattern.pairs(g, x, flipped),
        lambda g, out, values, x, pattern, flipped: PRODUCT(values, g, pattern=pattern, flipped=not flipped),
    ],
)


class Numbering:
    """Replaces values by their numbers, from 1 up. Where a function moves the numbers, it moves the values."""

    def __init__(self) -> None:
        self.parts: list[Any] = [np.zeros(1, bool)]
        self.size = 1

    def __call__(self, values: Any) -> Any:
        first, self.size = self.size, self.size + np.size(values)
        self.parts.append(np.ravel(values))
        return np.arange(first, self.size, dtype=float).reshape(np.shape(plain(values)))[()]

    def followed(self, numbers: Any) -> Any:
        """The entries of a sparse matrix of numbers, or the traced form of a dense one."""
        pool = np.concatenate(self.parts)
        if not sparse.issparse(numbers):
            return pool[np.asarray(numbers).astype(np.intp)[()]]
        keys, found = stored(numbers)
        return summed(keys[found != 0], pool[found[found != 0].astype(np.intp)], numbers.shape)
