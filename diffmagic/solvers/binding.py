"""Which limits bind at a minimum. All is plain here, and works on a quadratic model of the problem.

The *items* that have limits are the unknowns, and after them the constraints' rows. An item's `side` is 1 where its
lower limit holds it, -1 where its upper one does, and otherwise 0. Its *price* is the minimum's slope by that limit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, optimize, sparse

from diffmagic.core.op import Unsupported

ROUNDING = 1e-13  # as a share of the terms that a number is the sum of
_DEPENDENT = 1e-10  # what is left of a row, or a column, beside those that it depends on
_AT_ONCE = 1e-6  # limits that stop a step within this share of it are all taken to bind
UNSOLVED = (
    "it stopped at a point that doesn't solve the conditions for a minimum\n"
    "tighten the solver's tolerances, or choose units in which the problem's numbers are near 1"
)


class Model(NamedTuple):
    """A problem near one point."""

    items: Any
    lower: Any
    upper: Any
    slope: Any
    jacobian: Any  # of the rows
    hessian: Callable[[Any], Any]  # of the Lagrangian, given the rows' prices

    def moves(self, step: Any) -> Any:
        return np.concatenate([step, self.jacobian @ step])

    def terms(self, sizes: Any) -> Any:
        """How large the items' terms are, for unknowns of these sizes."""
        return np.concatenate([sizes, abs(self.jacobian) @ sizes]) + abs(self.items)

    def touched(self, items: Any, slack: Any) -> Any:
        """The side of each item that is within `slack` of a limit, or beyond it."""
        return np.where(items - self.lower <= slack, 1, np.where(self.upper - items <= slack, -1, 0))


def reciprocal(sizes: Any) -> Any:
    return 1 / np.where(sizes > 0, sizes, 1)


def significant(values: Any, terms: Any, share: float = ROUNDING) -> Any:
    return np.where(abs(values) > share * terms, values, 0)


def _largest(matrix: Any, axis: int) -> Any:
    return np.max(abs(matrix), axis, initial=0)


def _independent(matrix: Any, count: int | None = None) -> Any:
    """As many independent columns as there are, or the best `count`. The entries are at most about 1."""
    if not matrix.size:
        return np.zeros(0, int)
    triangle, order = linalg.qr(matrix, mode="r", pivoting=True)
    return order[: np.sum(abs(np.diagonal(triangle)) > _DEPENDENT) if count is None else count]


class Face:
    """The points at which the items are held on their `side`.

    The independent `rows` among the held ones determine as many `basic` unknowns. The other free unknowns each give one
    of the `directions` along the face.
    """

    def __init__(self, model: Model, side: Any) -> None:
        self.model, self.side, self.size = model, side.copy(), len(model.slope)
        self.limits = np.where(side > 0, model.lower, np.where(side < 0, model.upper, model.items))
        self.free, held = np.flatnonzero(side[: self.size] == 0), np.flatnonzero(side[self.size :])
        heights = reciprocal(_largest(model.jacobian[held], 1))
        widths = reciprocal(_largest(model.jacobian[held] * heights[:, None], 0))
        scaled = (model.jacobian[held] * heights[:, None] * widths)[:, self.free]
        rows = _independent(scaled.T)
        columns = _independent(scaled[rows], len(rows))
        others, spare = np.setdiff1d(np.arange(len(self.free)), columns), np.setdiff1d(np.arange(len(held)), rows)
        self.rows, self.spare, self.basic, self._others = held[rows], held[spare], self.free[columns], self.free[others]
        inverse = np.linalg.inv(scaled[np.ix_(rows, columns)])
        inverse = significant(inverse, _largest(inverse, 0))
        self._inverse = widths[self.basic, None] * inverse * heights[rows]
        self.directions = np.zeros((self.size, len(others)))
        self.directions[self._others, np.arange(len(others))] = 1
        self.directions[self.basic] = -_product(self._inverse, model.jacobian[np.ix_(self.rows, self._others)])
        self.hessian = model.hessian(self.prices(model.slope)[self.size :])
        self._bend()

    def _bend(self) -> None:
        """Split the directions into those along which the objective curves, and the `flat` ones."""
        ways, hessian = self.directions[self.free], self.hessian[np.ix_(self.free, self.free)]
        if not np.all(np.isfinite(hessian)):
            raise Unsupported("the slope at its solution is singular, or can't be followed")
        scales = reciprocal(np.sqrt(np.sum(abs(ways) * (abs(hessian) @ abs(ways)), 0)))
        values, vectors = np.linalg.eigh(scales[:, None] * (ways.T @ hessian @ ways) * scales)
        curved = abs(values) > ROUNDING * max(np.max(abs(values), initial=0), 1)
        self._curved = self.directions * scales @ vectors[:, curved] / np.sqrt(abs(values[curved]))
        self.flat = _product(self.directions * scales, significant(vectors[:, ~curved], 1, _DEPENDENT))
        self.loose = self._others[_independent(vectors[:, ~curved].T)]  # to fix these is to fix a point

    def prices(self, slope: Any) -> Any:
        """The prices that balance a slope, with none for the `spare` rows."""
        of_rows = np.zeros(len(self.model.jacobian))
        of_rows[self.rows] = slope[self.basic] @ self._inverse
        return np.concatenate([slope - of_rows @ self.model.jacobian, of_rows]) * (self.side != 0)

    def price_terms(self, step: Any) -> Any:
        sizes, roots = abs(self.model.items[: self.size]) + abs(step), np.sqrt(abs(np.diagonal(self.hessian)))
        # An entry of the Hessian may itself be a sum that cancels, of terms that its diagonal shows.
        of_slope = abs(self.model.slope) + abs(self.hessian) @ sizes + roots * (roots @ sizes)
        of_rows = np.zeros(len(self.model.jacobian))
        of_rows[self.rows] = of_slope[self.basic] @ abs(self._inverse)
        return np.concatenate([of_slope + of_rows @ abs(self.model.jacobian), of_rows])

    def item_terms(self, step: Any) -> Any:
        """How large the numbers are that each item is computed from."""
        sizes = abs(self.model.items[: self.size]) + abs(step)
        sizes[self.basic] += abs(self._inverse) @ self.model.terms(sizes)[self.size + self.rows]
        pulls = self.price_terms(step)[: self.size] @ abs(self._curved)
        return self.model.terms(sizes + abs(self._curved) @ pulls)

    def trades(self) -> Any:
        """For each spare row, a column of changes to the prices that leaves the slope balanced."""
        jacobian = self.model.jacobian
        of_rows = np.zeros((len(jacobian), len(self.spare)))
        of_rows[self.spare, np.arange(len(self.spare))] = 1
        of_rows[self.rows] = -_product(jacobian[np.ix_(self.spare, self.basic)], self._inverse).T
        return np.concatenate([-_product(jacobian.T, of_rows), of_rows]) * (self.side != 0)[:, None]

    def descent(self, step: Any) -> tuple[Any, float]:
        """The way from `step` to the lowest point of the face, and how far to go along it: once, or endlessly."""
        gaps = self.limits - self.model.items - self.model.moves(step)
        way = gaps[: self.size] * (self.side[: self.size] != 0)
        way[self.basic] = self._inverse @ (gaps[self.size :] - self.model.jacobian @ way)[self.rows]
        slope = self.model.slope + self.hessian @ (step + way)
        tilt = significant(slope @ self.flat, self.price_terms(step)[: self.size] @ abs(self.flat), 1e-7)
        if np.any(tilt):
            return -self.flat @ tilt, np.inf
        return way - self._curved @ (slope @ self._curved), 1.0

    def pressures(self, step: Any) -> Any:
        """The prices at `step`, which are positive for the items that press on their limits. Equalities have none."""
        prices = significant(self.prices(self.model.slope + self.hessian @ step), self.price_terms(step))
        return prices * self.side * (self.model.lower != self.model.upper)

    def pressing(self, step: Any) -> Any | None:
        """The items that press on their limits for some choice of prices. None if in every choice some item pulls."""
        pressures, equal = self.pressures(step), self.model.lower == self.model.upper
        trades = self.trades() * (self.side * ~equal)[:, None]
        shared = np.any(trades, 1)
        if np.any(pressures[~shared] < 0):
            return None
        found = equal | (pressures > 0)
        if np.any(shared):
            if (positive := _widest_support(pressures[shared], trades[shared])) is None:
                return None
            found[shared] = positive
        return found


def _product(left: Any, right: Any) -> Any:
    """A product of matrices, with exact zeros where its terms cancel."""
    return significant(left @ right, abs(left) @ abs(right), _DEPENDENT)


def _widest_support(base: Any, trades: Any) -> Any | None:
    """The entries of `base + trades @ t` that can be positive while none is negative.

    A sum of such vectors is one too, so maximise the sum of `0 <= y <= 1` under `y <= s * base + trades @ t`, `s >= 1`.
    """
    table = np.column_stack([base, trades])
    for _ in range(2):
        table = table * reciprocal(_largest(table, 0))
        table = table * reciprocal(_largest(table, 1))[:, None]
    count, width = table.shape
    found = optimize.linprog(
        np.repeat([0, -1], [width, count]),
        sparse.hstack([sparse.csr_array(-table), sparse.identity(count)]),
        np.zeros(count),
        bounds=[(1, None)] + [(None, None)] * (width - 1) + [(0, 1)] * count,
    )
    return found.x[width:] > 0.5 if found.success else None


def lowest(model: Model, side: Any) -> tuple[Face, Any]:
    """The face on which the model is lowest, and the step to that point, by an active-set search from `side`."""
    side, step = side.copy(), np.zeros(len(model.slope))
    for _ in range(3 * len(side) + 3):
        face = Face(model, side)
        way, length = face.descent(step)
        items, moves = model.items + model.moves(step), model.moves(way)
        noise = ROUNDING * (face.item_terms(step) if length == 1 else model.terms(abs(way)) - abs(model.items))
        room = np.maximum(np.where(moves < 0, items - model.lower, model.upper - items), 0)
        stops = np.where((side == 0) & (abs(moves) > noise), room / abs(moves), np.inf)
        if (first := np.min(stops)) < length:
            stopped = stops <= max(first, _AT_ONCE if length == 1 else 0)
            side[stopped], step = -np.sign(moves[stopped]), step + first * way
        elif length > 1:
            break
        elif face.pressing(step := step + way) is None:
            side[np.argmin(face.pressures(step) * reciprocal(face.price_terms(step)))] = 0
        else:
            return face, step
    raise Unsupported(UNSOLVED)
