"""What some gradients have in common: the directions in which none of them points."""

import numpy as np

from diffmagic.run.flattening import Flattening

_MOST_GROUPS = 40


class Slopes:
    """`groups` are the entries that are moved together to look at the loss: each alone, or else each leaf."""

    def __init__(self, layout: Flattening, eps: float) -> None:
        leaves = [span for span in layout.spans.values() if span.stop > span.start]
        groups = [slice(i, i + 1) for i in range(layout.size)] if layout.size <= _MOST_GROUPS else leaves
        self.groups = groups if len(groups) <= _MOST_GROUPS else []
        self.idle = np.ones(layout.size, bool)  # the entries whose slope was always zero
        self._starts, self._eps = np.array([group.start for group in self.groups], int), eps
        self._rows: list[np.ndarray] = []  # the slopes of the groups
        self._terms = np.zeros(len(self.groups))  # the size of what was summed for those

    def add(self, gradients: np.ndarray) -> None:
        """One gradient, or a row for each."""
        rows = np.atleast_2d(gradients)
        self.idle = self.idle & ~rows.any(0)
        if self.groups:
            self._rows.append(np.add.reduceat(rows, self._starts, 1))
            self._terms = np.maximum(self._terms, np.add.reduceat(abs(rows), self._starts, 1).max(0))

    def mixed(self) -> list[np.ndarray]:
        """A basis of the directions with no slope, other than those of the idle entries."""
        active = self._terms > 0
        if not active.any():
            return []
        rows, terms = np.vstack(self._rows)[:, active], self._terms[active]
        _, values, vectors = np.linalg.svd(np.linalg.qr(rows / terms, "r"))
        rank = np.count_nonzero(values > self._eps**0.6 * values.max(initial=1))
        shares = np.zeros((len(terms) - rank, len(self.groups)))
        shares[:, active] = np.where(abs(vectors[rank:]) > self._eps**0.45, vectors[rank:], 0) / terms
        lengths = [group.stop - group.start for group in self.groups]
        return [np.repeat(share, lengths) * ~self.idle for share in shares]
