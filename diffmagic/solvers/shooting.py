"""Derivatives for explicit steps that were taken untraced. The rows of all of them solve one system of equations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.core.op import Op, Unsupported
from diffmagic.dispatch.effects import Function
from diffmagic.solvers.columns import column_slopes, linearise_columns
from diffmagic.solvers.explicit import Method
from diffmagic.solvers.implicit import corrected

MOST_UNKNOWNS = 24  # beyond this, dense Jacobians cost more than tracing each stage
_MOST_ENTRIES = 2**22


def _within(x: Any, weights: Any, jacobians: Any) -> Any:
    """Carry changes of the rows to the later stages of their own step, in place.

    The axes of `x` are the step, the row, the unknown and the direction.
    """
    flat, shape = x.reshape(*x.shape[:2], -1), x[:, 0].shape
    for i in range(jacobians.shape[1]):
        x[:, 1 + i] += jacobians[:, i] @ (weights[:, i, None] @ flat).reshape(shape)
    return x


def _onward(x: Any, weights: Any, jacobians: Any, responses: Any) -> Any:
    x = _within(x, weights, jacobians)
    ends, flows = np.einsum("kr,krnd->knd", weights[:, -1], x), responses[:, -1]
    starts = np.zeros(ends.shape)
    for k in range(len(x) - 1):
        starts[k + 1] = ends[k] + flows[k].dot(starts[k])
    return x + responses[:, :-1] @ starts[:, None]


def _back(x: Any, weights: Any, jacobians: Any, responses: Any) -> Any:
    starts, flows = np.einsum("krnm,krnd->kmd", responses[:, :-1], x), responses[:, -1].swapaxes(1, 2)
    ends = np.zeros(starts.shape)
    for k in range(len(x) - 1, 0, -1):
        ends[k - 1] = starts[k] + flows[k].dot(ends[k])
    pulled = np.zeros((*weights.shape[:2], *x.shape[2:]))  # the adjoints of the stages' states, and of the new state
    pulled[:, -1] = ends
    flat, sums = pulled.reshape(*pulled.shape[:2], -1), weights.swapaxes(1, 2)
    for row in reversed(range(x.shape[1])):
        x[:, row] += (sums[:, row, None] @ flat).reshape(ends.shape)
        if row:
            pulled[:, row - 1] = jacobians[:, row - 1].swapaxes(1, 2) @ x[:, row]
    return x


def _solved(r: Any, weights: Any, jacobians: Any, responses: Any, transposed: bool) -> Any:
    """`r` has the shape of the rows, or a leading axis of directions too."""
    x = np.array(r.reshape(-1, *r.shape[-3:]).transpose(1, 2, 3, 0), float, order="C")
    x = (_back if transposed else _onward)(x, weights, jacobians, responses)
    return x.transpose(3, 0, 1, 2).reshape(r.shape).copy()


def _transpose(g: Any, out: Any, r: Any, weights: Any, jacobians: Any, responses: Any, transposed: bool) -> Any:
    return _LINEAR(g, weights, jacobians, responses, transposed=not transposed)


_LINEAR: Op = Op(
    "the steps of the solver",
    _solved,
    [_transpose, None, None, None],
    push=lambda tangents, out, args, transposed: _LINEAR(tangents[0], *args[1:], transposed=transposed),
)


def traced_rows(f: Function, y0: Any, mesh: Sequence[float], rows: Any, method: Method) -> Any:
    """The plain `rows` of the steps over `mesh`, moving as they do with `y0` and with what `f` reads."""
    count, height, size = rows.shape
    if rows.size * size > _MOST_ENTRIES:
        raise Unsupported("the Jacobians are too large")
    lengths = np.diff(mesh)[:, None]
    times = np.ravel(np.array(mesh[:-1])[:, None] + lengths * method.times)
    weights = (
        method.of_state[:height] + lengths[:, :, None] * method.of_slopes[:height]
    )  # the stages, and the new state

    def columns(stages: Any) -> Any:
        return np.transpose(np.reshape(stages, (-1, size)))

    def mismatch(x: Any, states: Any, slopes: Any) -> Any:
        starts = np.concatenate([y0[None], states[:-1, -1]])
        return x - np.concatenate([starts[:, None], np.reshape(np.transpose(slopes), (count, -1, size))], 1)

    def residual(x: Any) -> Any:
        states = weights @ x
        return mismatch(x, states, column_slopes(f, times, columns(states[:, :-1])))

    states = weights @ rows
    slopes, jacobians = linearise_columns(f, times, columns(states[:, :-1]).copy(), columns(rows[:, 1:]))
    jacobians = jacobians.transpose(2, 0, 1).reshape(count, -1, size, size).copy()
    responses = np.zeros(
        (count, height + 1, size, size)
    )  # of each row, and of the new state, to the step's first state
    units = np.zeros((count, height, size, size))
    units[:, 0] = np.eye(size)
    responses[:, :-1] = _within(units, weights, jacobians)
    responses[:, -1] = np.einsum("kr,krnm->knm", weights[:, -1], units)
    first = mismatch(rows, states, slopes)
    return corrected(residual, rows, first, lambda r: _LINEAR(r, weights, jacobians, responses, transposed=False))
