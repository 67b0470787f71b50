import numpy as np
import pytest

import diffmagic
from tests.rules.tester import check

P = np.polynomial.polynomial


@pytest.mark.parametrize(
    "expression",
    [
        "np.polyval(v, x)",
        "np.polyval([1.0, s, 3.0], z)",
        "np.polyval([0 * s], k)",
        "np.vander(x0)",
        "np.vander(z, 3, increasing=True)",
        "np.polyadd(v, r) * np.polysub([s], r)",
        "np.polymul(v, [0, s, 1])",
        "np.polydiv(v, x)",
        "np.polydiv(x, s)",
        "np.polyder(x, 2)",
        "np.polyint(r, 2, k=s)",
        "np.polyint(r, 2, v)",
        "np.poly(z)",
        "np.poly(B)",
        "np.poly([[0, 1, t], [0, 0, 1], [s - 0.7, 0, 0]])",
        "np.polynomial.polynomial.polyvalfromroots(x, M), np.polynomial.polynomial.polyvalfromroots(z[:4], M, False)",
        "np.roots(r)",
        "np.roots([0, 1, s, t])",
        "np.roots(z)",
        "np.polyfit(x, y, 2)",
        "np.polyfit(r, K, 1, w=p[:4], full=True)",
        "np.polyfit(k, y, 2, cov=True)",
        "np.polyfit(r, K, 1, cov=True)",
        "np.polyfit(x, k, 1, w=p, cov='unscaled')",
        "P.polyval(x, v)",
    ],
)
def test_rule(expression):
    check(expression, {"P": P})


SERIES = [
    "val(z, v)",
    "val(s, M)",
    "val(r, M, tensor=False)",
    "val2d(x, y, M)",
    "val3d(s, t, 1.0, T / 9)",
    "grid2d(v, [s, t], M)",
    "grid3d(v, w, s, T / 9)",
    "vander(s, 2)",
    "vander3d(v, w, v, [1, 0, 2])",
    "der(M, 2, s, axis=1)",
    "der(v, 4)",
    "int(M, 2, [s], t, s)",
    "add(v, r)",
    "sub([s, 1, 0], 2)",
    "mul(v, [s, 1, 0])",
    "mulx(v)",
    "pow(v / 3, 2)",
    "div(r, [s, 1, t])",
    "fromroots(v)",
    "roots(r)",
    "fit(x, y, 2, w=p, full=True)",
    "fit(r, K, [2, 0])",
]
BASES = {
    "polynomial": "poly",
    "chebyshev": "cheb",
    "legendre": "leg",
    "laguerre": "lag",
    "hermite": "herm",
    "hermite_e": "herme",
}


@pytest.mark.parametrize("call", SERIES)
def test_series(call):
    check(f"np.polynomial.chebyshev.cheb{call}")


@pytest.mark.parametrize("module", BASES)
def test_each_basis(module):
    calls = ["val(x, r)", "int(v, 1, s, t)", "mul(v, w)", "fromroots(v)", "roots(r)", "fit(x, y, 2)"]
    check(", ".join(f"np.polynomial.{module}.{BASES[module]}{call}" for call in calls), single=False, order=1)


def test_change_of_basis():
    check("np.polynomial.chebyshev.cheb2poly(r), np.polynomial.laguerre.poly2lag(r)")


def test_simple_root_beside_a_double_one():
    check("np.max(np.roots([1, -5, 7, s - 3.7]).real)", single=False)


@pytest.mark.parametrize(
    "loss",
    [
        lambda s: np.min(np.roots([1, -2, 1 + s]).real),
        lambda s: np.polyval(np.polymul([s, 1], [1, 2]), 3.0),
        lambda s: P.polyval(3.0, P.polyadd([1, s], [1])),
    ],
)
def test_multiple_root_or_dropped_coefficient_is_reported(loss):
    with pytest.warns(diffmagic.GradientWarning):
        assert np.isnan(diffmagic.grad(loss)(0.0))


def test_long_division():
    check("np.polydiv(x, v)", single=False)  # in float32, NumPy's remainder keeps entries that are only rounding


@pytest.mark.skipif(not hasattr(P, "polyvalnd"), reason="needs NumPy 2.5")
def test_values_in_any_dimension():
    check("np.polynomial.polynomial.polyvalnd((x, y), M), np.polynomial.legendre.legvalnd(B, T / 9)")
