"""Piecewise polynomials in powers, and the cubics that SciPy builds as such."""

import math
from typing import Any

import numpy as np
from scipy import interpolate

from diffmagic.core.op import Unsupported, constant
from diffmagic.dispatch.routing import traced
from diffmagic.rules.scipy._formulas import along, array, formula_for, padded
from diffmagic.rules.scipy._interpolants import Interpolant, held
from diffmagic.rules.scipy._splines import evaluated, interval
from diffmagic.rules.scipy._systems import banded


def _horner(c: Any, offsets: Any) -> Any:
    total, offsets = c[0], along(offsets, 0, c.ndim - 1)
    for coefficient in c[1:]:
        total = total * offsets + coefficient
    return total


def _differentiated(c: Any, x: Any, nu: int) -> Any:
    """The coefficients of derivative `nu`, or of the integral from the first breakpoint if that is negative."""
    if nu >= len(c):
        return c[:1] * 0
    if nu >= 0:
        return c[:-nu] * along([math.perm(p, nu) for p in range(len(c) - 1, nu - 1, -1)], 0, c.ndim) if nu else c
    c = c / along(np.arange(len(c), 0, -1), 0, c.ndim)
    areas = _horner(padded(c, 0, 1, 0), np.diff(x))
    return _differentiated(np.concatenate([c, np.cumsum(padded(areas, 1, -1, 0), 0)[None]]), x, nu + 1)


def _at(self: Any, x: Any, nu: int, extrapolate: Any, axis: int) -> Any:
    c, edges = held(self, "c"), held(self, "x")
    sign = 1 if edges[-1] > edges[0] else -1

    def values(points: Any) -> Any:
        piece = interval(edges, points) if sign > 0 else interval(-edges, -points)
        if nu < 0:
            return _horner(_differentiated(c, edges, nu)[:, piece], points - edges[piece])
        return _horner(_differentiated(c[:, piece], edges, nu), points - edges[piece])

    ends = (edges[0], edges[-1])[::sign]
    return evaluated(values, x, ends, self.extrapolate if extrapolate is None else extrapolate, axis)


@formula_for(interpolate.PPoly.__call__)
def call(self: Any, x: Any, nu: Any = 0, extrapolate: Any = None) -> Any:
    if not isinstance(self, interpolate.PPoly):
        raise Unsupported("its rule doesn't cover Bernstein polynomials")
    return _at(self, x, constant(nu), extrapolate, self.axis)


@formula_for(interpolate.PPoly.derivative)
def derivative(value: Any, self: Any, nu: Any = 1) -> Any:
    return Interpolant(value, c=_differentiated(held(self, "c"), held(self, "x"), constant(nu)), x=held(self, "x"))


@formula_for(interpolate.PPoly.antiderivative)
def antiderivative(value: Any, self: Any, nu: Any = 1) -> Any:
    return derivative(value, self, -nu)


@formula_for(interpolate.PPoly.integrate)
def integrate(self: Any, a: Any, b: Any, extrapolate: Any = None) -> Any:
    extrapolate, x = self.extrapolate if extrapolate is None else extrapolate, held(self, "x")
    ends = _at(self, [a, b], -1, extrapolate, 0)
    if extrapolate != "periodic":
        return ends[1] - ends[0]
    periods = np.diff((array([a, b]) - x[0]) // (x[-1] - x[0]))[0]
    return ends[1] - ends[0] + periods * _at(self, x[-1], -1, True, 0)


@formula_for(interpolate.PPoly.solve, interpolate.PPoly.roots)
def solve(value: Any, self: Any, y: Any = 0.0, discontinuity: bool = True, extrapolate: Any = None) -> Any:
    """Newton's steps leave a root where it is, and each doubles the order to which its derivatives are exact."""
    if value.dtype == object:
        raise Unsupported("its rule takes one curve")
    roots = value
    for _ in range(3):
        roots = roots - (_at(self, roots, 0, True, 0) - y) / _at(self, roots, 1, True, 0)
    return roots


@formula_for(interpolate.PPoly)
def ppoly(value: Any, c: Any, x: Any, extrapolate: Any = None, axis: Any = 0) -> Any:
    return Interpolant(value, c=np.moveaxis(array(c), (value.axis, value.axis + 1), (0, 1)), x=array(x))


def _secants(x: Any, y: Any, axis: int) -> tuple[Any, Any, Any]:
    """The values with their axis first, and the width and mean slope of each interval."""
    y = np.moveaxis(array(y), axis, 0)
    widths = along(np.diff(array(x)), 0, y.ndim)
    return y, widths, np.diff(y, axis=0) / widths


@formula_for(interpolate.CubicHermiteSpline)
def hermite(value: Any, x: Any, y: Any, dydx: Any, axis: Any = 0, extrapolate: Any = None) -> Any:
    (y, h, m), s = _secants(x, y, axis), np.moveaxis(array(dydx), axis, 0)
    excess = (s[:-1] + s[1:] - 2 * m) / h
    return Interpolant(value, c=np.stack([excess / h, (m - s[:-1]) / h - excess, s[:-1], y[:-1]]), x=array(x))


def _end_equation(condition: Any, h: Any, m: Any, sign: int, parabola: bool) -> tuple[Any, Any, Any]:
    """The factors of the slopes at an end and next to it, and their sum. `h` and `m` run inwards from that end."""
    if isinstance(condition, str):
        if condition == "not-a-knot" and len(h) > 1:
            if parabola:
                return 1.0, 1.0, 2 * m[0]
            span = h[0] + h[1]
            return h[1], span, ((h[0] + 2 * span) * h[1] * m[0] + h[0] ** 2 * m[1]) / span
        condition = {"natural": (2, 0), "clamped": (1, 0)}.get(condition, (1, m[0]))
    order, given = condition[0], array(condition[1]) + np.zeros(m.shape[1:])
    return (1.0, 0.0, given) if order == 1 else (2.0, 1.0, 3 * m[0] - sign * h[0] * given / 2)


def _smooth_slopes(h: Any, m: Any, ends: Any) -> Any:
    """The slopes that make the second derivative continuous."""
    parabola = len(h) == 2 and all(isinstance(end, str) and end == "not-a-knot" for end in ends)
    first, last = (
        _end_equation(end, h[::way], m[::way], way, parabola) for end, way in zip(ends, (1, -1), strict=True)
    )
    parts = [([0.0, first[1]], h[:-1]), ([first[0]], 2 * (h[:-1] + h[1:]), [last[0]]), (h[1:], [last[1], 0.0])]
    bands = np.stack([np.concatenate([array(part) for part in band]) for band in parts])
    h = along(h, 0, m.ndim)
    inner = 3 * (h[1:] * m[:-1] + h[:-1] * m[1:])
    return banded(bands, np.concatenate([array(first[2])[None], inner, array(last[2])[None]]), 1, 1)


@formula_for(interpolate.CubicSpline)
def cubic(value: Any, x: Any, y: Any, axis: Any = 0, bc_type: Any = "not-a-knot", extrapolate: Any = None) -> Any:
    (y, _, m), h = _secants(x, y, axis), np.diff(array(x))
    if not isinstance(bc_type, str) or bc_type != "periodic":
        return hermite(value, x, y, _smooth_slopes(h, m, (bc_type,) * 2 if isinstance(bc_type, str) else bc_type))
    # Add to the clamped spline the multiple of one with unit end slopes that makes the ends curve alike.
    clamped = _smooth_slopes(h, m, ("clamped", "clamped"))
    unit = along(_smooth_slopes(h, np.zeros(len(h)), ((1, 1), (1, 1))), 0, m.ndim)
    bends = [(2 * s[0] + s[1]) / h[0] + (2 * s[-1] + s[-2]) / h[-1] for s in (clamped, unit)]
    return hermite(value, x, y, clamped + unit * ((3 * (m[0] / h[0] + m[-1] / h[-1]) - bends[0]) / bends[1]))


def _monotone_end(h: Any, m: Any) -> Any:
    slope = m[:1] + (m[:1] - m[1:2]) * h[:1] / (h[:1] + h[1:2])
    steep = (np.sign(m[:1]) != np.sign(m[1:2])) & (np.abs(slope) > 3 * np.abs(m[:1]))
    return np.where(np.sign(slope) != np.sign(m[:1]), 0, np.where(steep, 3 * m[:1], slope))


@formula_for(interpolate.PchipInterpolator)
def pchip(value: Any, x: Any, y: Any, axis: Any = 0, extrapolate: Any = None) -> Any:
    y, h, m = _secants(x, y, axis)
    if len(m) == 1:
        return hermite(value, x, y, np.concatenate([m, m]))
    monotone, left, right = np.sign(m[:-1]) * np.sign(m[1:]) > 0, h[:-1] + 2 * h[1:], 2 * h[:-1] + h[1:]
    mean = (left + right) / (left / np.where(monotone, m[:-1], 1) + right / np.where(monotone, m[1:], 1))
    slopes = [_monotone_end(h, m), np.where(monotone, mean, 0), _monotone_end(h[::-1], m[::-1])]
    return hermite(value, x, y, np.concatenate(slopes))


@formula_for(interpolate.pchip_interpolate)
def pchip_interpolate(xi: Any, yi: Any, x: Any, der: Any = 0, axis: Any = 0) -> Any:
    spline = traced(interpolate.PchipInterpolator)(xi, yi, axis)
    return [call(spline, x, nu) for nu in der] if np.ndim(der) else call(spline, x, der)


@formula_for(interpolate.Akima1DInterpolator)
def akima(value: Any, x: Any, y: Any, axis: Any = 0, method: str = "akima", extrapolate: Any = None) -> Any:
    y, _, m = _secants(x, y, axis)
    if len(m) == 1:
        return hermite(value, x, y, np.concatenate([m, m]))
    for _ in range(2):
        m = np.concatenate([2 * m[:1] - m[1:2], m, 2 * m[-1:] - m[-2:-1]])
    turns = np.abs(m[1:] - m[:-1]) + (np.abs(m[1:] + m[:-1]) / 2 if method == "makima" else 0)
    total = turns[2:] + turns[:-2]
    settled = total > 1e-9 * np.max(total)
    mean = (turns[2:] * m[1:-2] + turns[:-2] * m[2:-1]) / np.where(settled, total, 1)
    return hermite(value, x, y, np.where(settled, mean, (m[3:] + m[:-3]) / 2))
