"""The linearised equations of explicit steps, solved onward; and their transpose, solved back.

Each function changes `x` in place. Its axes are the step, the row, the unknown and the direction. `weights[k]` takes
the rows of step `k` to the states of its stages, and last to its new state. With those states `s`, the equations are

    x[k, 1 + i] += jacobians[k, i] @ s[k, i]        x[k + 1, 0] += s[k, -1]
"""

from collections.abc import Callable
from typing import Any

import numpy as np


def _within(x: Any, weights: Any, jacobians: Any) -> Any:
    """Each step on its own, so that all can be taken together. Returns the changes of their new states."""
    flat, shape = x.reshape(*x.shape[:2], -1), x[:, 0].shape
    for i in range(jacobians.shape[1]):
        x[:, 1 + i] += jacobians[:, i] @ (weights[:, i, None] @ flat).reshape(shape)
    return (weights[:, -1, None] @ flat).reshape(shape)


def responses(weights: Any, jacobians: Any) -> Any:
    """The derivatives of each step's rows, and last of its new state, by its first state."""
    units = np.zeros((*weights.shape[:2], *jacobians.shape[2:]))
    units[:, 0] = np.eye(jacobians.shape[2])
    flows = _within(units, weights, jacobians)
    return np.concatenate([units, flows[:, None]], 1)


def dense_onward(x: Any, weights: Any, jacobians: Any, responses: Any) -> Any:
    ends, flows = _within(x, weights, jacobians), responses[:, -1]
    starts = np.zeros(ends.shape)
    for k in range(len(x) - 1):
        starts[k + 1] = ends[k] + flows[k].dot(starts[k])
    x += responses[:, :-1] @ starts[:, None]
    return x


def dense_back(x: Any, weights: Any, jacobians: Any, responses: Any) -> Any:
    starts, flows = np.einsum("krnm,krnd->kmd", responses[:, :-1], x), responses[:, -1].swapaxes(1, 2)
    states = np.zeros(x.shape)
    ends = states[:, -1]
    for k in range(len(x) - 1, 0, -1):
        ends[k - 1] = starts[k] + flows[k].dot(ends[k])
    flat, sums = states.reshape(*x.shape[:2], -1), weights.swapaxes(1, 2)
    for row in reversed(range(x.shape[1])):
        x[:, row] += (sums[:, row, None] @ flat).reshape(ends.shape)
        if row:
            states[:, row - 1] = jacobians[:, row - 1].swapaxes(1, 2) @ x[:, row]
    return x


def _product(entries: Any, rows: Any, columns: Any, size: int) -> Callable[[int, int, Any], Any]:
    """The function that multiplies by the sparse matrix `entries[k, i]`, which must have an entry in each row.

    On such short vectors, SciPy's product spends most of its time on checks.
    """
    order = np.argsort(rows, kind="stable")
    entries, columns = entries.take(order, 2)[..., None], columns[order]
    starts = np.searchsorted(rows[order], np.arange(size))
    return lambda k, i, v: np.add.reduceat(entries[k, i] * v.reshape(size, -1).take(columns, 0), starts).ravel()


def sparse_onward(x: Any, weights: Any, entries: Any, places: Any) -> Any:
    times, flat = _product(entries, places[0], places[1], x.shape[2]), x.reshape(*x.shape[:2], -1)
    for k, rows in enumerate(flat):
        if k:
            rows[0] += weights[k - 1, -1].dot(flat[k - 1])
        for i in range(entries.shape[1]):
            rows[1 + i] += times(k, i, weights[k, i].dot(rows))
    return x


def sparse_back(x: Any, weights: Any, entries: Any, places: Any) -> Any:
    times, flat = _product(entries, places[1], places[0], x.shape[2]), x.reshape(*x.shape[:2], -1)
    for k in reversed(range(len(x))):
        rows, sums, states = flat[k], weights[k].T.copy(), np.zeros(flat.shape[1:])
        if k + 1 < len(x):
            states[-1] = flat[k + 1, 0]
        for i in reversed(range(entries.shape[1])):
            states[i] = times(k, i, rows[1 + i] + sums[1 + i].dot(states))
        rows += sums.dot(states)
    return x
