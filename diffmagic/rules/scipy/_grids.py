"""Interpolators of values on a rectangular grid."""

from typing import Any

import numpy as np
from scipy import interpolate

from diffmagic.core.nests import plain
from diffmagic.core.op import Unsupported, constant
from diffmagic.dispatch.formulas import tie
from diffmagic.rules.scipy._formulas import along, array, formula_for
from diffmagic.rules.scipy._interpolants import Interpolant, held
from diffmagic.rules.scipy._splines import (
    Taps,
    across,
    basis,
    combine,
    linear_taps,
    moving_knots,
    step_entries,
    through,
)

_DEGREES = {"slinear": 1, "cubic": 3, "quintic": 5}


def _rising(points: Any, values: Any) -> tuple[list[Any], Any]:
    """A grid and its values, turned around along each axis that falls."""
    grid, values = [array(edges) for edges in points], array(values)
    for axis, edges in enumerate(grid):
        if edges[0] > edges[-1]:
            grid[axis], values = edges[::-1], np.flip(values, axis)
    return grid, values


def _on_grid(value: Any, grid: Any, values: Any, xi: Any, method: str, fill_value: Any, nu: Any = None) -> Any:
    if type(xi) is tuple and len(xi) == 1:
        xi = xi[0]
    xi = np.stack(np.broadcast_arrays(*map(array, xi)), -1) if type(xi) is tuple else array(xi)
    (grid, values), taps, outside = _rising(grid, values), [], False
    for axis, (edges, points) in enumerate(zip(grid, np.reshape(xi, (-1, len(grid))).T, strict=True)):
        outside = outside | (points < edges[0]) | (points > edges[-1])
        if method == "nearest" or len(edges) == 1:
            taps.append(Taps(step_entries(edges, points, "nearest")[None], np.ones((1, len(points)))))
        elif method == "linear":
            taps.append(linear_taps(edges, points))
        elif k := _DEGREES.get(method.removesuffix("_legacy")):
            t = moving_knots(interpolate.make_interp_spline(plain(edges), np.zeros(len(edges)), k).t, edges)
            values = np.moveaxis(through(edges, np.moveaxis(values, axis, 0), t, k), 0, axis)
            taps.append(basis(t, k, points, 0 if nu is None else constant(nu)[axis]))
        else:
            raise Unsupported(f"its rule doesn't cover the method {method!r}")
    found = combine(values, taps)
    found = found if fill_value is None else np.where(along(outside, 0, found.ndim), fill_value, found)
    found = np.reshape(found, value.shape)
    if method in _DEGREES and np.allclose(plain(found), value, 1e-3, 1e-4 * np.max(abs(plain(values))), equal_nan=True):
        return tie(found, value)  # SciPy finds the coefficients by iteration, to five digits or so
    return found


@formula_for(interpolate.RegularGridInterpolator)
def regular_grid(value: Any, points: Any, values: Any, fill_value: Any = np.nan, **options: Any) -> Any:
    grid, values = _rising(points, values)
    interpolant = Interpolant(value, grid=tuple(grid), values=values)
    interpolant._held["fill_value"] = fill_value
    return interpolant


@formula_for(interpolate.RegularGridInterpolator.__call__)
def call_regular_grid(value: Any, self: Any, xi: Any, method: Any = None, nu: Any = None) -> Any:
    grid, values, fill_value = (held(self, name) for name in ("grid", "values", "fill_value"))
    return _on_grid(value, grid, values, xi, method or self.method, fill_value, nu)


@formula_for(interpolate.interpn)
def interpn(
    value: Any, points: Any, values: Any, xi: Any, method: str = "linear", fill_value: Any = np.nan, **options: Any
) -> Any:
    method = "cubic" if method == "splinef2d" else method
    return _on_grid(value, points, values, xi, method, fill_value)


@formula_for(interpolate.RectBivariateSpline)
def rect_bivariate(value: Any, x: Any, y: Any, z: Any, kx: Any = 3, ky: Any = 3, s: Any = 0) -> Any:
    if constant(s) != 0:
        raise Unsupported("its rule needs s=0")
    x, y = np.ravel(array(x)), np.ravel(array(y))
    tx, ty = moving_knots(value.tck[0], x), moving_knots(value.tck[1], y)
    return Interpolant(value, tck=(tx, ty, np.ravel(through(y, through(x, array(z), tx, kx).T, ty, ky).T)))


@formula_for(interpolate.RectBivariateSpline.__call__)
def call_bivariate(value: Any, self: Any, x: Any, y: Any, dx: Any = 0, dy: Any = 0, grid: bool = True) -> Any:
    (*knots, c), taps = held(self, "tck"), []
    points = (array(x), array(y)) if grid else np.broadcast_arrays(array(x), array(y))
    for t, k, p, nu in zip(knots, plain(self).degrees, map(np.ravel, points), constant((dx, dy)), strict=True):
        taps.append(basis(t, k, np.where(p < t[k], t[k], np.where(p > t[-k - 1], t[-k - 1], p)), nu))
    c = np.reshape(c, (len(knots[0]) - len(taps[0].index), -1))
    return np.reshape(across(across(c, taps[0], 0), taps[1], 1) if grid else combine(c, taps), value.shape)


@formula_for(interpolate.BivariateSpline.ev)
def ev(value: Any, self: Any, xi: Any, yi: Any, dx: Any = 0, dy: Any = 0) -> Any:
    return call_bivariate(value, self, xi, yi, dx, dy, False)
