"""The action of a matrix's exponential on a block of vectors, by Taylor series over short steps.

The number of terms depends on the matrix's size alone. A series that stopped where its terms vanish, as they do for a
stationary vector or a zero matrix, would lack terms of the derivative.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse, special

from diffmagic.adapters.sparse.entries import PRODUCT, Pattern
from diffmagic.core.nests import plain
from diffmagic.core.op import Op
from diffmagic.core.values import is_traced

_LONGEST_STEP = 6.0  # as a norm; longer ones lose digits by cancellation
_SPARE_TERMS = 8  # a derivative's series lags behind the value's


class _Series:
    """exp(A) as a power of exp(shift / steps) exp((A - shift) / steps). Without a pattern, `values` is A itself."""

    def __init__(self, values: Any, pattern: Pattern | None) -> None:
        self.values, self.pattern = values, pattern
        matrix = plain(values) if pattern is None else pattern.matrix(plain(values))
        n = matrix.shape[0]
        self.shift = matrix.diagonal().sum() / n
        shifted = matrix - self.shift * (np.eye(n) if pattern is None else sparse.eye_array(n))
        size = _size(abs(shifted))
        self.steps = max(math.ceil(size / _LONGEST_STEP), 1)
        needed = next(k for k in itertools.count(1) if (size / self.steps) ** k < 1e-16 * math.factorial(k))
        self.orders, self.growth = np.arange(needed + _SPARE_TERMS), np.exp(self.shift / self.steps)
        self.shifted = shifted, shifted.T

    def _times(self, x: Any, flipped: bool) -> Any:
        if not (is_traced(x) or is_traced(self.values)):
            return self.shifted[flipped] @ x
        if self.pattern is None:
            return (self.values.T if flipped else self.values) @ x - self.shift * x
        return PRODUCT(self.values, x, pattern=self.pattern, flipped=flipped) - self.shift * x

    def terms(self, x: Any, flipped: bool = False) -> list[Any]:
        terms = [x]
        for k in self.orders[1:]:
            terms.append(self._times(terms[-1], flipped) / (k * self.steps))
        return terms

    def total(self, terms: list[Any]) -> Any:
        return self.growth * sum(reversed(terms))

    def adjoint(self, left: list[Any], right: list[Any]) -> Any:
        """Of the values, in one step: the integral over s of exp((1 - s) A).T g (exp(s A) x).T, term by term."""
        integrals = special.beta(self.orders[:, None] + 1, self.orders + 1) * (self.growth / self.steps)
        mixed = np.tensordot(integrals, np.stack(right), 1)
        if self.pattern is None:
            return np.tensordot(np.stack(left), mixed, ((0, 2), (0, 2)))
        return sum(self.pattern.pairs(a, b, False) for a, b in zip(left, mixed, strict=True))


def _size(magnitudes: Any) -> float:
    """A bound on the growth of high powers (Al-Mohy and Higham). Far from normality it is much less than the norm."""
    sums, roots = np.ones(magnitudes.shape[0]), []
    for power in range(1, 6):
        sums = magnitudes @ sums
        roots.append(np.max(sums) ** (1 / power))
    return float(max(roots[-2:]))


def _action(values: Any, x: Any, pattern: Pattern | None) -> Any:
    series = _Series(values, pattern)
    for _ in range(series.steps):
        x = series.total(series.terms(x))
    return x


def _pullback(g: Any, out: Any, args: Any, wanted: Sequence[int], pattern: Pattern | None) -> list[Any]:
    series, states, total = _Series(args[0], pattern), [args[1]], 0
    for _ in range(series.steps - 1 if 0 in wanted else 0):
        states.append(series.total(series.terms(states[-1])))
    for _ in range(series.steps):
        terms = series.terms(g, flipped=True)
        if 0 in wanted:
            total = total + series.adjoint(terms, series.terms(states.pop()))
        g = series.total(terms)
    return [g if i else total for i in wanted]


# (values, x): exp(A) @ x, where `x` has two axes.
ACTION = Op("expm_multiply", _action, joint=_pullback)
