"""Filtering images."""

from typing import Any

import numpy as np
from scipy import ndimage

from diffmagic.core.op import Unsupported, constant
from diffmagic.rules.scipy import _resampling  # noqa: F401  (it registers its rules)
from diffmagic.rules.scipy._formulas import along, array, chosen_axes, each_axis, formula_for, per_axis
from diffmagic.rules.scipy._windows import extended, selected, slide


def _filter(
    x: Any, weights: Any, mode: str = "reflect", cval: Any = 0.0, origin: Any = 0, axes: Any = None, flip: bool = False
) -> Any:
    """Correlate, or if `flip` convolve, with weights that have one axis for each of `axes`."""
    axes = chosen_axes(axes, x.ndim)
    if axes != sorted(axes):
        raise Unsupported("its rule needs the axes in order")
    widths, shape = [(0, 0)] * x.ndim, [1] * x.ndim
    for axis, m, offset in zip(axes, weights.shape, each_axis(constant(origin), len(axes)), strict=True):
        centre = m // 2 + offset
        widths[axis], shape[axis] = (m - 1 - centre, centre) if flip else (centre, m - 1 - centre), m
    return slide(extended(x, widths, mode, cval), np.reshape(np.flip(weights) if flip else weights, shape))


def _weighted(func: Any, flip: bool, default: Any) -> None:
    @formula_for(func)
    def formula(input: Any, weights: Any, axis: Any = default, axes: Any = None, **options: Any) -> Any:
        weights = array(weights) if flip else np.conj(array(weights))
        return _filter(array(input), weights, axes=axis if axes is None else axes, flip=flip, **options)


_weighted(ndimage.correlate, False, None)
_weighted(ndimage.convolve, True, None)
_weighted(ndimage.correlate1d, False, -1)
_weighted(ndimage.convolve1d, True, -1)


@formula_for(ndimage.uniform_filter)
def uniform_filter(
    input: Any, size: Any = 3, mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0, axes: Any = None
) -> Any:
    x = array(input)
    for axis, m, edge, offset in per_axis(x, axes, constant(size), mode, origin):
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
    for axis, width, degree, edge, reach in per_axis(x, axes, sigma, order, mode, radius):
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
    return sum(_filter(x, weights, edge, cval, 0, axis) for axis, edge in per_axis(x, axes, mode))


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
