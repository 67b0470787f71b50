"""Sparse Jacobians of one function at many points that don't interact."""

from typing import Any, NamedTuple

import numpy as np

from diffmagic.core.forward import Forward
from diffmagic.core.graph import demote
from diffmagic.core.leaves import argument
from diffmagic.core.op import COPY, step_of
from diffmagic.core.tape import open_tape, using
from diffmagic.dispatch.bridge import boxes
from diffmagic.dispatch.effects import Function
from diffmagic.solvers.implicit import linearise

_FEW_ROWS = 8
_MOST_TANGENTS = 2**20  # entries, in one forward sweep


class Blocks(NamedTuple):
    """Square matrices with one pattern: the places that may be nonzero, and a row of entries for each matrix."""

    size: int
    rows: Any
    columns: Any
    entries: Any


class Pattern:
    """The places that may be nonzero. Rows that share no column share one of the `seeds` of a backward pass."""

    def __init__(self, mask: Any) -> None:
        self.mask, (self.rows, self.columns), size = mask, np.nonzero(mask), len(mask)
        self._full, self._groups, self.seeds = bool(mask.all()), np.arange(size), np.eye(size)
        if not self._full:
            taken = np.zeros_like(mask)  # the columns of each group
            for i, row in enumerate(mask):
                group = self._groups[i] = np.argmin(taken[: i + 1, row].any(axis=1))
                taken[group] |= row
            probe = np.random.default_rng(0).uniform(1, 2, size)  # shows an entry outside the pattern
            self.seeds = np.vstack([np.arange(self._groups.max() + 1)[:, None] == self._groups, probe])

    def blocks(self, found: Any) -> Blocks | None:
        """The Jacobians, from `seeds` times each, by seed, column and point. None if they don't fit the pattern."""
        if not self._full:
            places = np.zeros(found.shape[:2])
            places[self._groups[self.rows], self.columns] = self.seeds[-1, self.rows]
            gaps = found[-1] - np.einsum("sc,scp->cp", places, found)
            if not np.all(abs(gaps) <= 1e-9 * np.einsum("sc,scp->cp", places, abs(found))):
                return None
        return Blocks(len(self.mask), self.rows, self.columns, found[self._groups[self.rows], self.columns].T)


def full_jacobians(func: Function, points: Any) -> tuple[Any, Any]:
    """`func` at constant `points`, traced, and its finite slopes by point, row and column. It maps a row to a row."""
    tape, size = open_tape(), points.shape[1]
    start, batch = tape.size, max(_MOST_TANGENTS // points.size, 1)
    leaf, point = argument("unknown", points)
    value = COPY(func(COPY(point)))
    result: Any = step_of(value)
    found = np.zeros((size, *points.shape))
    with using(None), boxes():
        for first in range(0, size if result is not None else 0, batch):
            units = np.repeat(np.eye(min(batch, size - first), size, first)[:, None], len(points), 1)
            (moved,) = Forward(tape, len(units), start, finite=True).run({leaf.index: units}, [result.index])
            found[first : first + batch] = 0 if moved is None else moved
    demote(tape, start)
    return value, found.transpose(1, 2, 0)


class SparseJacobians:
    """Learns the pattern from call to call."""

    def __init__(self, size: int) -> None:
        self._pattern = Pattern(np.ones((size, size), bool)) if size <= _FEW_ROWS else None

    def __call__(self, func: Function, points: Any) -> tuple[Any, Blocks]:
        """`func` at constant `points`, traced, and its Jacobian at each. It maps a row of `points` to a row."""
        known = self._pattern
        if known is not None:
            value, found = linearise(func, points, np.hstack([known.seeds] * len(points)))
            found[~np.isfinite(found)] = 0
            if blocks := known.blocks(found.reshape(-1, *points.shape).swapaxes(1, 2)):
                return value, blocks
        value, full = full_jacobians(func, points)
        self._pattern = new = Pattern(full.any(axis=0) | (known is not None and known.mask))
        return value, Blocks(len(new.mask), new.rows, new.columns, full[:, new.rows, new.columns])
