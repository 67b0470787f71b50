import copy

import numpy as np
import pytest
from scipy import interpolate

import diffmagic
from tests.rules.tester import check

knots = np.array([-2.0, -1.1, 0.1, 0.6, 1.3, 2.5])
data, table = np.sin(2 * knots), np.cos(np.arange(24.0)).reshape(4, 6)
SCOPE = {
    "ip": interpolate,
    "copy": copy,
    "knots": knots,
    "table": table,
    "cubic": interpolate.CubicSpline(knots, data),
    "line": interpolate.interp1d(knots, data, bounds_error=False, fill_value=(0, 1)),
    "curve": interpolate.interp1d(knots, table, "quadratic", fill_value="extrapolate"),
    "spline": interpolate.make_interp_spline(knots, data),
    "smooth": interpolate.UnivariateSpline(knots, data, s=0.1),
    "tck": interpolate.splrep(knots, data),
    "grid": interpolate.RegularGridInterpolator((knots[1:5], knots), table),
    "surface": interpolate.RectBivariateSpline(knots[1:5], knots, table),
}

CASES = """
cubic(x), cubic(s, 1), cubic.derivative()(M), cubic.integrate(s, t)
line(2 * x), line(s), curve(v)
spline(x), spline(s, 2), smooth(x), smooth.integral(s, 2 * t), ip.splev(x, tck, 1), ip.splint(s, t, tck)
grid(u.reshape(3, 2)), grid((s, u)), grid([s, 1.1 * t], method='nearest') * s
surface(np.sort(v), s), surface.ev(x, y, dy=1)
ip.CubicSpline(knots + 0.1 * u, y)(M)
ip.CubicSpline(knots[:4], T, 2, 'natural')(A, 2), ip.CubicSpline(knots, y, bc_type=((1, s), (2, t)))(x)
ip.CubicSpline(np.cumsum(p[:3]), v)(x), ip.CubicSpline([0, t], [s, 1], bc_type=('not-a-knot', 'clamped'))(x)
ip.CubicSpline(np.cumsum(p[:4]), M[[0, 1, 2, 0]], bc_type='periodic')(3 * x)
ip.CubicSpline(np.cumsum(p[:4]), v[[0, 1, 2, 0]], bc_type='periodic').integrate(-s, 5 * t)
np.nan_to_num(ip.CubicSpline(knots, y, extrapolate=False)(3 * x))
ip.CubicSpline(knots, y).c, ip.CubicSpline(knots, y).antiderivative(2)(x), ip.CubicSpline(knots, y).derivative(4)(x)
ip.PchipInterpolator(knots + 0.1 * u, y)(x), ip.pchip_interpolate(knots[:4], np.cumsum(M**2, 1), x, [0, 1], 1)
ip.CubicSpline(knots, y).derivative().roots(), cubic.solve(s), copy.deepcopy(ip.CubicSpline(knots, y))(s)
ip.Akima1DInterpolator(knots, y)(u), ip.Akima1DInterpolator(knots, y, method='makima')(u)
ip.CubicHermiteSpline(knots, y, p)(x), ip.PPoly(M, [2, 1, s, 0, -1])(x)
ip.interp1d(x, y, fill_value='extrapolate')(M)
ip.interp1d(knots[:3], M, axis=0, bounds_error=False, fill_value=(r, s))(2 * x)
ip.interp1d(x, y, 'cubic')(0.1 * u), ip.interp1d(knots[:4], T, 2)(-u), ip.interp1d(knots, y, 'zero')(u)
[ip.interp1d(knots, y, kind)(knots[1:] - 0.2) for kind in ('nearest', 'previous', 'next', 'slinear')]
ip.make_interp_spline(knots + 0.1 * u, y)(x), ip.make_interp_spline(knots + 0.1 * u, y, 2)(x, 1)
ip.make_interp_spline(knots[:4], M, axis=1, bc_type='natural')(v), ip.make_interp_spline(knots, y, 1)(x)
ip.make_interp_spline(knots, y, bc_type=([(1, s)], 'clamped')).derivative(2)(x)
ip.make_interp_spline(knots, y[[0, 1, 2, 3, 4, 0]], bc_type='periodic').integrate(s, 5 * t)
ip.BSpline(np.cumsum(p), v, 2)(3 + x), ip.BSpline(knots, M, 1, axis=1).antiderivative()(x)
ip.BSpline(knots, r, 1, False).integrate(-t, s), ip.BSpline(knots, r, 1).tck[1]
ip.make_lsq_spline(knots, y, [-2, -2, 0, 2.5, 2.5], 1)(x), ip.make_smoothing_spline(knots, y, lam=0.1)(x)
ip.splev(2 * x, ip.splrep(knots + 0.1 * u, y), ext=3), ip.splev(2 * x, ip.splrep(knots, y, k=2), ext=1)
ip.splev(x, ip.splder(ip.splrep(knots, y))), ip.splev(x, ip.splantider(ip.splrep(knots, y, k=1, t=[0.0])))
ip.splev(u, (knots, [r, x[:4]], 1))
ip.InterpolatedUnivariateSpline(knots, y, ext='const')(2 * x), ip.UnivariateSpline(knots, y, s=0).derivative()(x)
ip.RegularGridInterpolator((np.cumsum(p[:3]) - 2, -knots[:4]), M, bounds_error=False, fill_value=s)(K)
ip.RegularGridInterpolator(([0, 1], knots[:3]), T, bounds_error=False, fill_value=None)(K)
ip.interpn((knots[:3], knots[:4]), M, -u.reshape(3, 2)), ip.interpn([knots], y, u, 'nearest')
ip.RectBivariateSpline(knots[:3], np.cumsum(p[:4]), M, kx=2)(-u, 2 + u, grid=False)
""".strip().splitlines()


@pytest.mark.parametrize("expression", CASES)
def test_rule(expression):
    check(expression, SCOPE)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: interpolate.UnivariateSpline(knots, y, s=0).roots()[0],
        lambda y: interpolate.UnivariateSpline(knots, y, s=0.1)(y[0]),
        lambda y: np.sum(interpolate.UnivariateSpline(knots, y, s=0).get_coeffs()),
        lambda y: interpolate.BarycentricInterpolator(knots, y)(y[0]),
    ],
)
def test_what_has_no_rule_is_reported(loss):
    y = data.copy()
    grads = diffmagic.gradient(lambda: loss(y) + np.sum(y), {"y": y})
    assert "escaped" in [finding.kind for finding in grads.findings]


def test_a_spline_passes_for_scipys_own():
    y, kept = data.copy(), []

    def loss():
        kept.append(interpolate.CubicSpline(knots, y))
        assert isinstance(kept[0], interpolate.PPoly)
        assert type(kept[0]) is interpolate.CubicSpline
        return kept[0](0.3)

    diffmagic.gradient(loss, {"y": y})
    assert kept[0](0.3) == SCOPE["cubic"](0.3)


def test_a_write_to_the_coefficients_changes_the_spline():
    def changed(y):
        spline = interpolate.make_interp_spline(knots, y)
        spline.c[2] = y[0] ** 2
        return spline(knots)

    check("changed(y)", {"changed": changed})


def test_a_cubic_grid_has_the_gradient_of_its_exact_spline():
    def loss(values):
        return interpolate.RegularGridInterpolator((knots[1:5], knots), values, "cubic")([0.3, 0.4])[0]

    rows, columns = (interpolate.CubicSpline(x, np.eye(len(x)))(at) for x, at in ((knots[1:5], 0.3), (knots, 0.4)))
    np.testing.assert_allclose(diffmagic.grad(loss)(table), np.outer(rows, columns), atol=1e-12)


def test_an_earlier_interpolator_that_shares_a_parameter_follows_it():
    values, point = data.copy(), np.array([0.35])
    earlier = interpolate.RegularGridInterpolator([knots], values)
    grads = diffmagic.gradient(lambda: earlier(point)[0], {"values": values, "point": point})
    np.testing.assert_allclose(grads["values"], [0, 0, 0.5, 0.5, 0, 0])
