"""The correlation matrix of the flat inputs. It is sparse, since an input may be a long array."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from diffmagic.model.findings import DiffmagicError, joined

_ROUNDING = 1e-9
_MOST_LINKED = 3000  # entries that are all correlated with one another


class Correlations:
    """`name` gives the name of a flat entry."""

    def __init__(self, size: int, name: Callable[[int], str]) -> None:
        self._size, self._name = size, name
        self._rows, self._columns, self._values = np.zeros(0, int), np.zeros(0, int), np.zeros(0)

    def state(self, groups: Sequence[np.ndarray], given: np.ndarray, what: str) -> None:
        """One `--correlation`, for these groups of entries.

        Groups of one shape are correlated entry by entry. A single group has all its pairs correlated. A matrix over
        all the entries gives each pair its own.
        """
        if np.any(abs(given) > 1 + _ROUNDING):
            raise DiffmagicError(f"{what} must be between -1 and 1, not {given.flat[abs(given).argmax()]:g}.")
        entries = np.concatenate([group.ravel() for group in groups])
        if len(np.unique(entries)) < max(len(entries), 2):
            raise DiffmagicError(f"{what} needs two different inputs, as in --correlation V,I=-0.36.")
        square = given.shape == (len(entries),) * 2
        if square or (len(groups) == 1 and not given.ndim):
            if len(entries) > _MOST_LINKED:
                raise DiffmagicError(
                    f"{what} links {len(entries):,} entries, and the limit is {_MOST_LINKED:,}. For an error that they "
                    "have in common, add an offset in the cell, and make that an input."
                )
            if square and not (np.allclose(given, given.T) and np.allclose(np.diag(given), 1)):
                raise DiffmagicError(f"{what} must be a symmetric matrix with ones on its diagonal.")
            self.add_matrix(entries, np.broadcast_to(given, (len(entries),) * 2))
        elif len(groups) > 1 and {group.shape for group in groups} == {given.shape or groups[0].shape}:
            for i, first in enumerate(groups):
                for second in groups[:i]:
                    self._add(first.ravel(), second.ravel(), np.broadcast_to(given, first.shape).ravel())
        else:
            raise DiffmagicError(
                f"{what} has shape {given.shape}, for inputs of shape {joined([str(x.shape) for x in groups])}. Inputs "
                f"of one shape are correlated entry by entry; otherwise give a {len(entries)} × {len(entries)} matrix."
            )

    def add_matrix(self, entries: np.ndarray, matrix: np.ndarray) -> None:
        i, j = np.triu_indices(len(entries), 1)
        self._add(entries[i], entries[j], matrix[i, j])

    def _add(self, first: np.ndarray, second: np.ndarray, values: np.ndarray) -> None:
        rows, columns = np.minimum(first, second), np.maximum(first, second)
        again = np.isin(rows * self._size + columns, self._rows * self._size + self._columns)
        if again.any():
            a, b = (self._name(entries[again][0]) for entries in (rows, columns))
            raise DiffmagicError(f"The correlation of {a} and {b} is given twice, by --correlation or by the fit.")
        self._rows, self._columns = np.append(self._rows, rows), np.append(self._columns, columns)
        self._values = np.append(self._values, values)

    def matrix(self) -> sparse.csr_array:
        upper = sparse.coo_array((self._values, (self._rows, self._columns)), (self._size,) * 2)
        whole = sparse.csr_array(upper + upper.T + sparse.eye_array(self._size))
        whole.eliminate_zeros()
        return whole

    def root(self) -> sparse.csr_array:
        """L with L Lᵀ the matrix. Each set of linked entries is decomposed apart, and sets of one size together."""
        matrix = self.matrix()
        sets = connected_components(matrix, directed=False)[1]
        order, sizes = np.argsort(sets, kind="stable"), np.bincount(sets)[sets]
        root = sparse.csr_array(sparse.diags_array((sizes == 1).astype(float)))
        for size in np.unique(sizes[sizes > 1]):
            members = order[sizes[order] == size].reshape(-1, size)
            rows, columns = np.repeat(members, size, 1).ravel(), np.tile(members, size).ravel()
            values, vectors = np.linalg.eigh(np.asarray(matrix[rows, columns]).reshape(-1, size, size))
            if values.min() < -_ROUNDING * size:
                names = joined([self._name(entry) for entry in members[values[:, 0].argmin()]])
                raise DiffmagicError(
                    f"The correlations of {names} can't all hold: their matrix is not positive semi-definite (it has "
                    f"the eigenvalue {values.min():.2g}). A pair that is not given counts as uncorrelated."
                )
            scaled = vectors * np.sqrt(np.maximum(values, 0))[:, None, :]
            root += sparse.csr_array((scaled.ravel(), (rows, columns)), matrix.shape)
        return root
