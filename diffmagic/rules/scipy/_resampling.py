"""Resampling an image through its spline."""

from typing import Any

import numpy as np
from scipy import ndimage
from scipy.special import cosdg, sindg

from diffmagic.core.nests import plain
from diffmagic.core.op import constant
from diffmagic.dispatch.formulas import tie
from diffmagic.rules.scipy._formulas import along, array, chosen_axes, formula_for, per_axis
from diffmagic.rules.scipy._probing import linear
from diffmagic.rules.scipy._splines import Taps, across, basis, combine
from diffmagic.rules.scipy._windows import extended, folded

_MARGIN = 12  # for modes that its spline filter lacks, SciPy first extends an image by this much


@formula_for(ndimage.spline_filter1d)
def spline_filter1d(input: Any, order: Any = 3, axis: Any = -1, mode: str = "mirror") -> Any:
    return linear(ndimage.spline_filter1d, array(input), axis, order=order, mode=mode)


@formula_for(ndimage.spline_filter)
def spline_filter(input: Any, order: Any = 3, mode: str = "mirror") -> Any:
    x = array(input)
    for axis in range(x.ndim):
        x = spline_filter1d(x, order, axis, mode)
    return x


def _sample(
    x: Any, places: Any, grid: bool, order: Any = 3, mode: str = "constant", cval: Any = 0.0, prefilter: bool = True
) -> Any:
    """The image's spline at `places`, a vector for each axis: at each of their combinations if `grid`."""
    order, margin, taps, inside = constant(order), 0, [], True
    if prefilter and order > 1:
        if mode in ("nearest", "grid-constant"):
            margin = _MARGIN
            x = extended(x, [(margin, margin)] * x.ndim, mode, cval)
        x = spline_filter(x, order, mode)
    if mode == "grid-constant":
        x, margin = extended(x, [(1, 1)] * x.ndim, mode, cval), margin + 1
    folding = {"constant": "mirror", "wrap": "mirror", "grid-constant": "nearest"}.get(mode, mode)
    for axis, (place, n) in enumerate(zip(places, x.shape, strict=True)):
        if mode in ("constant", "wrap"):
            within = (place >= 0) & (place <= n - 1)
            if mode == "wrap":
                place = np.where(within, place, place % max(n - 1, 1))
            else:
                inside = inside & (along(within, axis, x.ndim) if grid else within)
        place = place + (margin + 0.5 * (order % 2 == 0))  # knots of even degrees lie between the pixels
        whole = np.floor(place)
        index, weights = basis(np.arange(-order, order + 2.0), order, place - whole, spans=order)
        index = index - order // 2 + constant(whole).astype(int)
        taps.append(Taps(folded(index, n, folding), weights))
    if grid:
        for axis, tap in enumerate(taps):
            x = across(x, tap, axis)
    else:
        x = combine(x, taps)
    return np.where(inside, x, cval) if mode == "constant" else x


@formula_for(ndimage.map_coordinates)
def map_coordinates(value: Any, input: Any, coordinates: Any, **options: Any) -> Any:
    x = array(input)
    return np.reshape(_sample(x, np.reshape(array(coordinates), (x.ndim, -1)), False, **options), value.shape)


@formula_for(ndimage.shift)
def shift(input: Any, shift: Any, **options: Any) -> Any:
    x = array(input)
    return _sample(x, [np.arange(x.shape[axis]) - by for axis, by in per_axis(x, None, shift)], True, **options)


@formula_for(ndimage.zoom)
def zoom(value: Any, input: Any, zoom: Any, grid_mode: bool = False, **options: Any) -> Any:
    x, places = array(input), []
    for axis, factor in per_axis(x, None, zoom):
        n = x.shape[axis]
        m = round(n * factor)
        places.append((np.arange(m) + 0.5) * (n / m) - 0.5 if grid_mode else np.arange(m) * ((n - 1) / max(m - 1, 1)))
    return _sample(x, places, True, **options)


@formula_for(ndimage.affine_transform)
def affine_transform(
    value: Any, input: Any, matrix: Any, offset: Any = 0.0, output_shape: Any = None, **options: Any
) -> Any:
    x, matrix, offset = array(input), array(matrix), array(offset, 1)
    if matrix.ndim == 1:
        matrix = np.diag(matrix)
    elif matrix.shape[1] > x.ndim:
        matrix, offset = matrix[: x.ndim, :-1], matrix[: x.ndim, -1]
    places = matrix @ np.reshape(np.indices(value.shape, float), (x.ndim, -1)) + offset[:, None]
    return np.reshape(_sample(x, places, False, **options), value.shape)


@formula_for(ndimage.rotate)
def rotate(value: Any, input: Any, angle: Any, axes: Any = (1, 0), reshape: bool = True, **options: Any) -> Any:
    x = array(input)
    plane, turn = np.zeros((2, x.ndim, x.ndim))
    i, j = sorted(chosen_axes(axes, x.ndim))
    plane[i, i], plane[j, j], turn[i, j], turn[j, i] = 1, 1, 1, -1
    # SciPy's sines are exact at right angles, which decides whether the rim counts as inside.
    cos, sin = (tie(f(np.radians(angle)), exact(plain(angle))) for f, exact in ((np.cos, cosdg), (np.sin, sindg)))
    matrix = np.eye(x.ndim) - plane + cos * plane + sin * turn
    offset = (np.array(x.shape) - 1) / 2 - matrix @ ((np.array(value.shape) - 1) / 2)
    return affine_transform(value, x, matrix, offset, **options)
