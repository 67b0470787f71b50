"""B-splines and interpolators of one variable, built from traced values, called at traced points, or both."""

from typing import Any

import numpy as np
from scipy import interpolate

from diffmagic.compat import INTERP_KIND, INTERP_SPLINE, SPLINE_TCK, SPLINES
from diffmagic.core.op import Unsupported, constant
from diffmagic.dispatch.effects import require
from diffmagic.rules.scipy import _grids, _piecewise, _radial, _scattered  # noqa: F401  (they register their rules)
from diffmagic.rules.scipy._formulas import along, array, formula_for, padded
from diffmagic.rules.scipy._interpolants import Interpolant, held
from diffmagic.rules.scipy._probing import linear
from diffmagic.rules.scipy._splines import (
    basis,
    combine,
    differentiated,
    evaluated,
    linear_taps,
    moving_knots,
    step_entries,
    through,
)

_ENDS = {"natural": [(2, 0)], "clamped": [(1, 0)], "not-a-knot": []}


def _private(holder: Any, name: str) -> Any:
    require(SPLINES)
    return held(holder, name)


def _tck(spline: Any) -> tuple[Any, Any, int]:
    if isinstance(spline, interpolate.BSpline):
        return held(spline, "t"), held(spline, "c"), spline.k
    if isinstance(spline, interpolate.UnivariateSpline):
        return _tck(_private(spline, SPLINE_TCK))
    return array(spline[0]), array(spline[1]).T, constant(spline[2])


def _at(tck: tuple[Any, Any, int], x: Any, nu: Any = 0, extrapolate: Any = True, axis: int = 0) -> Any:
    t, c, k = tck
    return evaluated(lambda p: combine(c, [basis(t, k, p, constant(nu))]), x, (t[k], t[-k - 1]), extrapolate, axis)


@formula_for(interpolate.BSpline)
def bspline(value: Any, t: Any, c: Any, k: Any, extrapolate: Any = True, axis: Any = 0) -> Any:
    return Interpolant(value, t=array(t), c=np.moveaxis(array(c), axis, 0))


def _coefficients(y: Any, maker: Any, **options: Any) -> Any:
    spline = maker(y=y, **options)
    return spline[1] if type(spline) is tuple else spline.c


@formula_for(interpolate.make_interp_spline)
def make_interp_spline(
    value: Any, x: Any, y: Any, k: Any = 3, t: Any = None, bc_type: Any = None, axis: Any = 0
) -> Any:
    x, y, k = array(x), np.moveaxis(array(y), axis, 0), constant(k)
    if isinstance(bc_type, str) and bc_type == "periodic":
        c = linear(_periodic_coefficients, y[:-1], 0, x=x, k=k)
        return Interpolant(value, t=value.t, c=c)
    ends = [
        _ENDS[end] if isinstance(end, str) else end or ()
        for end in (bc_type if type(bc_type) in (tuple, list) else [bc_type] * 2)
    ]
    t = moving_knots(value.t, x) if t is None else array(t)
    return Interpolant(value, t=t, c=y if k == 0 else through(x, y, t, k, *ends))


def _periodic_coefficients(y: Any, x: Any, k: int) -> Any:
    return interpolate.make_interp_spline(x, np.append(y, y[0]), k, bc_type="periodic").c


@formula_for(interpolate.make_lsq_spline, getattr(interpolate, "make_smoothing_spline", None))
def fitted(value: Any, y: Any, axis: Any = 0, **options: Any) -> Any:
    if "t" not in options and options.get("lam") is None:
        raise Unsupported("its rule needs `lam`")
    maker = interpolate.make_lsq_spline if "t" in options else interpolate.make_smoothing_spline
    return Interpolant(
        value, t=value.t, c=linear(_coefficients, np.moveaxis(array(y), axis, 0), 0, maker=maker, **options)
    )


@formula_for(interpolate.BSpline.__call__)
def call(self: Any, x: Any, nu: Any = 0, extrapolate: Any = None) -> Any:
    return _at(_tck(self), x, nu, self.extrapolate if extrapolate is None else extrapolate, self.axis)


@formula_for(interpolate.splder)
def splder(value: Any, tck: Any, n: Any = 1) -> Any:
    t, c, _ = differentiated(*_tck(tck), constant(n))
    if isinstance(value, interpolate.BSpline):
        return Interpolant(value, t=t, c=padded(c, 0, len(value.c) - len(c), 0))
    length = len(_tck(value)[1])
    tck = t, padded(c, 0, length - len(c), 0), None
    return tck if type(value) is tuple else Interpolant(value, **{SPLINE_TCK: tck})


@formula_for(interpolate.splantider)
def splantider(value: Any, tck: Any, n: Any = 1) -> Any:
    return splder(value, tck, -n)


def _derivative_method(method: Any, sign: int) -> None:
    @formula_for(method)
    def formula(value: Any, self: Any, nu: Any = 1, n: Any = None) -> Any:
        return splder(value, self, sign * (nu if n is None else n))


for _class in (interpolate.BSpline, interpolate.UnivariateSpline):
    _derivative_method(_class.derivative, 1)
    _derivative_method(_class.antiderivative, -1)


@formula_for(interpolate.BSpline.integrate)
def integrate(self: Any, a: Any, b: Any, extrapolate: Any = None) -> Any:
    (t, c, k), limits = _tck(self), array([a, b])
    extrapolate, area = self.extrapolate if extrapolate is None else extrapolate, differentiated(t, c, k, -1)
    low, high = t[k], t[-k - 1]
    if not extrapolate:
        limits = np.where(limits < low, low, np.where(limits > high, high, limits))
    ends = _at(area, limits, 0, extrapolate or True)
    if extrapolate != "periodic":
        return ends[1] - ends[0]
    return ends[1] - ends[0] + np.diff((limits - low) // (high - low))[0] * (_at(area, high) - _at(area, low))


@formula_for(interpolate.splint)
def splint(a: Any, b: Any, tck: Any) -> Any:
    return integrate(tck, a, b, False)


@formula_for(interpolate.UnivariateSpline.integral)
def integral(self: Any, a: Any, b: Any) -> Any:
    return integrate(self, a, b, False)


def _fitpack(tck: Any, x: Any, y: Any, w: Any, s: Any, bounds: Any) -> Any:
    """FITPACK's spline through the points. With smoothing it chooses knots as it goes, which no rule follows."""
    if constant(s) != 0 or any(bound is not None for bound in bounds):
        raise Unsupported("its rule needs s=0 and no bounds")
    x, k = array(x), tck[2]
    t = moving_knots(tck[0], x)
    return t, padded(through(x, array(y), t, k), 0, len(tck[1]) - len(x)), None


@formula_for(interpolate.splrep)
def splrep(value: Any, x: Any, y: Any, w: Any = None, k: Any = 3, s: Any = None, t: Any = None, per: Any = 0) -> Any:
    s = 0 if s is None and w is None else s
    if t is not None or (per and s == 0):  # with given knots the fit is by least squares
        return (
            None,
            linear(_coefficients, array(y), 0, maker=interpolate.splrep, x=x, w=w, k=k, s=s, t=t, per=per),
            None,
        )
    return _fitpack(value, x, y, w, s, ())


def _univariate(cls: type, smoothing: Any) -> None:
    @formula_for(cls)
    def formula(
        value: Any, x: Any, y: Any, w: Any = None, bbox: Any = (), k: Any = 3, s: Any = smoothing, ext: Any = 0
    ) -> Any:
        return Interpolant(value, **{SPLINE_TCK: _fitpack(_private(value, SPLINE_TCK), x, y, w, s, bbox)})


_univariate(interpolate.UnivariateSpline, None)
_univariate(interpolate.InterpolatedUnivariateSpline, 0)


@formula_for(interpolate.splev)
def splev(x: Any, tck: Any, der: Any = 0, ext: Any = 0) -> Any:
    (t, c, k), x = _tck(tck), array(x)
    if c.ndim > 1:
        return [splev(x, (t, column, k), der, ext) for column in c.T]
    low, high = t[k], t[-k - 1]
    y = _at((t, c, k), np.where(x < low, low, np.where(x > high, high, x)) if ext in (3, "const") else x, der)
    return np.where((x < low) | (x > high), 0, y) if ext in (1, "zeros") else y


@formula_for(interpolate.UnivariateSpline.__call__)
def call_univariate(self: Any, x: Any, nu: Any = 0, ext: Any = None) -> Any:
    return splev(x, self, nu, self.ext if ext is None else ext)


@formula_for(interpolate.interp1d)
def interp1d(
    value: Any,
    x: Any,
    y: Any,
    kind: Any = "linear",
    axis: Any = -1,
    copy: bool = True,
    bounds_error: Any = None,
    fill_value: Any = np.nan,
    assume_sorted: bool = False,
) -> Any:
    x, y = array(x), array(y)
    if not assume_sorted:
        order = constant(np.argsort(x, kind="stable"))
        x, y = x[order], np.take(y, order, axis)
    formulas = {"x": x, "y": y, **({} if isinstance(fill_value, str) else {"fill_value": fill_value})}
    interpolant = Interpolant(value, **formulas)
    if _private(value, INTERP_KIND) == "spline":
        spline, columns = held(value, INTERP_SPLINE), np.reshape(np.moveaxis(y, axis, 0), (len(x), -1))
        interpolant._held[INTERP_SPLINE] = make_interp_spline(spline, x, columns, spline.k)
    return interpolant


@formula_for(interpolate.interp1d.__call__)
def call_interp1d(self: Any, x: Any) -> Any:
    if not isinstance(self, interpolate.interp1d):
        raise Unsupported
    edges, y, kind = held(self, "x") * 1.0, np.moveaxis(held(self, "y"), self.axis, 0), _private(self, INTERP_KIND)

    def curve(points: Any) -> Any:
        if kind == "spline":
            found = np.reshape(_at(_tck(held(self, INTERP_SPLINE)), points), (len(points), *y.shape[1:]))
        elif kind == "linear":
            found = combine(y, [linear_taps(edges, points)])
        else:
            found = y[step_entries(edges, points, kind)]
        fill = held(self, "fill_value")
        if isinstance(fill, str) or self.bounds_error:
            return found
        below, above = fill if type(fill) is tuple else (fill, fill)
        points = along(points, 0, y.ndim)
        return np.where(points < edges[0], below, np.where(points > edges[-1], above, found))

    return evaluated(curve, x, (None, None), True, self.axis)
