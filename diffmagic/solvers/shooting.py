"""Derivatives for explicit steps that were taken untraced. The rows of all of them solve one system of equations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.core.op import Op
from diffmagic.dispatch.effects import Function
from diffmagic.solvers.columns import column_slopes, linearise_columns
from diffmagic.solvers.explicit import Method
from diffmagic.solvers.implicit import corrected
from diffmagic.solvers.substitution import dense_back, dense_onward, responses, sparse_back, sparse_onward

_TRANSPOSES: dict[Function, Function] = {dense_onward: dense_back, sparse_onward: sparse_back}
_TRANSPOSES |= {back: onward for onward, back in _TRANSPOSES.items()}


def _solved(r: Any, *system: Any, by: Function) -> Any:
    """`r` has the shape of the rows, or a leading axis of directions too."""
    x = np.array(r.reshape(-1, *r.shape[-3:]).transpose(1, 2, 3, 0), float, order="C")
    return by(x, *system).transpose(3, 0, 1, 2).reshape(r.shape).copy()


def _transposed(g: Any, out: Any, r: Any, weights: Any, jacobians: Any, more: Any, by: Function) -> Any:
    return _LINEAR(g, weights, jacobians, more, by=_TRANSPOSES[by])


_LINEAR: Op = Op(
    "the steps of the solver",
    _solved,
    [_transposed, None, None, None],
    push=lambda tangents, out, args, by: _LINEAR(tangents[0], *args[1:], by=by),
)


def traced_rows(f: Function, y0: Any, mesh: Sequence[float], rows: Any, method: Method) -> Any:
    """The plain `rows` of the steps over `mesh`, moving as they do with `y0` and with what `f` reads."""
    count, height, size = rows.shape
    lengths = np.diff(mesh)[:, None]
    times = np.ravel(np.array(mesh[:-1])[:, None] + lengths * method.times)
    weights = method.of_state[:height] + lengths[:, :, None] * method.of_slopes[:height]

    def columns(stages: Any) -> Any:
        return np.transpose(np.reshape(stages, (-1, size)))

    def mismatch(x: Any, states: Any, slopes: Any) -> Any:
        starts = np.concatenate([y0[None], states[:-1, -1]])
        return x - np.concatenate([starts[:, None], np.reshape(np.transpose(slopes), (count, -1, size))], 1)

    def residual(x: Any) -> Any:
        states = weights @ x
        return mismatch(x, states, column_slopes(f, times, columns(states[:, :-1])))

    states = weights @ rows
    slopes, blocks = linearise_columns(f, times, columns(states[:, :-1]).copy(), columns(rows[:, 1:]))
    entries = np.ascontiguousarray(blocks.entries).reshape(count, height - 1, -1)
    by: Function
    system: tuple[Any, ...]
    if entries.shape[2] == size * size:
        jacobians = entries.reshape(count, -1, size, size)
        by, system = dense_onward, (weights, jacobians, responses(weights, jacobians))
    else:
        by, system = sparse_onward, (weights, entries, np.array([blocks.rows, blocks.columns]))

    def solve(r: Any) -> Any:  # the rows solve the equations, so `r` is zero but for rounding
        return _LINEAR.run(lambda *_, **__: np.zeros(rows.shape), (r, *system), {"by": by})

    return corrected(residual, rows, mismatch(rows, states, slopes), solve)
