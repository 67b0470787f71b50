"""Filtering and resampling images."""

from typing import Any

import numpy as np
from scipy import ndimage
from scipy.special import cosdg, sindg

from diffmagic.core.dispatch import tie
from diffmagic.core.op import Unsupported, constant
from diffmagic.core.values import plain
from diffmagic.rules.scipy._formulas import along, array, chosen_axes, each_axis, formula_for
from diffmagic.rules.scipy._probing import linear
from diffmagic.rules.scipy._splines import Taps, across, basis, combine
from diffmagic.rules.scipy._windows import extended, folded, selected, slide

_MARGIN = 12  # for modes that its spline filter lacks, SciPy first extends an image by this much


def _filter(x: Any, weights: Any, mode: str, cval: Any, origin: Any, axes: Any, flipped: bool = False) -> Any:
    """Correlate, or if `flipped` convolve, with weights that have one axis for each of `axes`."""
    axes = chosen_axes(axes, x.ndim)
    if axes != sorted(axes):
        raise Unsupported("its rule needs the axes in order")
    widths, shape = [(0, 0)] * x.ndim, [1] * x.ndim
    for axis, m, offset in zip(axes, weights.shape, each_axis(constant(origin), len(axes)), strict=True):
        centre = m // 2 + offset
        widths[axis], shape[axis] = (m - 1 - centre, centre) if flipped else (centre, m - 1 - centre), m
    return slide(extended(x, widths, mode, cval), np.reshape(np.flip(weights) if flipped else weights, shape))


def _weighted(func: Any, flipped: bool, default: Any) -> None:
    @formula_for(func)
    def formula(
        input: Any,
        weights: Any,
        mode: str = "reflect",
        cval: Any = 0.0,
        origin: Any = 0,
        axis: Any = default,
        axes: Any = None,
    ) -> Any:
        weights = array(weights) if flipped else np.conj(array(weights))
        return _filter(array(input), weights, mode, cval, origin, axis if axes is None else axes, flipped)


_weighted(ndimage.correlate, False, None)
_weighted(ndimage.convolve, True, None)
_weighted(ndimage.correlate1d, False, -1)
_weighted(ndimage.convolve1d, True, -1)


def _per_axis(x: Any, axes: Any, *settings: Any) -> Any:
    axes = chosen_axes(axes, x.ndim)
    return zip(axes, *(each_axis(setting, len(axes)) for setting in settings), strict=True)


@formula_for(ndimage.uniform_filter)
def uniform_filter(
    input: Any, size: Any = 3, mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0, axes: Any = None
) -> Any:
    x = array(input)
    for axis, m, edge, offset in _per_axis(x, axes, constant(size), mode, origin):
        if m > 1:
            x = _filter(x, np.full(int(m), 1 / int(m), x.dtype), edge, cval, offset, axis)
    return x


@formula_for(ndimage.gaussian_filter)
def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: Any = 4.0,
    radius: Any = None,
    axes: Any = None,
) -> Any:
    x = array(input)
    for axis, width, degree, edge, reach in _per_axis(x, axes, sigma, order, mode, radius):
        if width > 1e-15:
            reach = int(truncate * width + 0.5 if reach is None else reach)
            places = np.arange(-reach, reach + 1, dtype=x.real.dtype)
            bell = np.exp(-0.5 * (places / width) ** 2)
            before, kernel = 0, bell / np.sum(bell)
            for n in range(degree):  # Hermite's recurrence gives the derivatives
                before, kernel = kernel, -(places * kernel + n * before) / width**2
            x = _filter(x, kernel, edge, cval, 0, axis, True)
    return x


@formula_for(ndimage.uniform_filter1d)
def uniform_filter1d(input: Any, axis: Any = -1, **options: Any) -> Any:
    return uniform_filter(input, axes=axis, **options)


@formula_for(ndimage.gaussian_filter1d)
def gaussian_filter1d(input: Any, axis: Any = -1, **options: Any) -> Any:
    return gaussian_filter(input, axes=axis, **options)


def _gaussian_derivatives(x: Any, order: int, axes: Any, options: dict[str, Any]) -> list[Any]:
    axes = chosen_axes(axes, x.ndim)
    if np.ndim(options.get("mode", "")):
        raise Unsupported("its rule takes one mode for all axes")
    return [gaussian_filter(x, order=[order * (i == axis) for i in axes], axes=axes, **options) for axis in axes]


@formula_for(ndimage.gaussian_laplace)
def gaussian_laplace(input: Any, axes: Any = None, **options: Any) -> Any:
    return sum(_gaussian_derivatives(array(input), 2, axes, options))


@formula_for(ndimage.gaussian_gradient_magnitude)
def gaussian_gradient_magnitude(input: Any, axes: Any = None, **options: Any) -> Any:
    return np.linalg.norm(np.stack(_gaussian_derivatives(array(input), 1, axes, options)), axis=0)


@formula_for(ndimage.laplace)
def laplace(input: Any, mode: Any = "reflect", cval: Any = 0.0, axes: Any = None) -> Any:
    x = array(input)
    weights = np.array([1, -2, 1], x.dtype)
    return sum(_filter(x, weights, edge, cval, 0, axis) for axis, edge in _per_axis(x, axes, mode))


def _edge_filter(func: Any, smoothing: list[int]) -> None:
    @formula_for(func)
    def formula(input: Any, axis: Any = -1, mode: Any = "reflect", cval: Any = 0.0) -> Any:
        x = array(input)
        modes, axis = each_axis(mode, x.ndim), axis % x.ndim
        for i in sorted(range(x.ndim), key=lambda i: i != axis):
            x = _filter(x, np.array([-1, 0, 1] if i == axis else smoothing, x.dtype), modes[i], cval, 0, i)
        return x


_edge_filter(ndimage.sobel, [1, 2, 1])
_edge_filter(ndimage.prewitt, [1, 1, 1])


def _by_order(func: Any) -> None:
    @formula_for(func)
    def formula(input: Any, cval: Any = 0.0, **options: Any) -> Any:
        if options.get("structure") is not None:
            raise Unsupported("its rule doesn't cover `structure`")
        return selected(lambda ranks: func(ranks, **constant(options)), array(input), cval)


for _name in ("maximum", "minimum", "median", "rank", "percentile"):
    _by_order(getattr(ndimage, f"{_name}_filter"))
for _name in ("maximum_filter1d", "minimum_filter1d", "grey_dilation", "grey_erosion", "grey_opening", "grey_closing"):
    _by_order(getattr(ndimage, _name))


@formula_for(ndimage.center_of_mass)
def center_of_mass(input: Any) -> Any:
    x = array(input)
    return tuple(np.sum(x * along(np.arange(n), axis, x.ndim)) / np.sum(x) for axis, n in enumerate(x.shape))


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
    return _sample(x, [np.arange(x.shape[axis]) - by for axis, by in _per_axis(x, None, shift)], True, **options)


@formula_for(ndimage.zoom)
def zoom(value: Any, input: Any, zoom: Any, grid_mode: bool = False, **options: Any) -> Any:
    x, places = array(input), []
    for axis, factor in _per_axis(x, None, zoom):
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
