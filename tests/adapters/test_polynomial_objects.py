import numpy as np
import pytest
from numpy.polynomial import Chebyshev, Polynomial

import diffmagic
from tests.rules.tester import check


@pytest.mark.parametrize(
    "expression",
    [
        "np.poly1d(v)(x)",
        "np.poly1d([s - 0.7, 0, t])(k)",
        "np.poly1d([1.0, 2.0, 3.0])(x)",
        "np.poly1d(v, r=True).coeffs",
        "np.poly1d(r).deriv()(s) + np.poly1d(r).integ(2, k=t)(s)",
        "np.poly1d(r).roots",
        "np.poly1d(r)[1] * np.poly1d(r).order",
        "(2 * np.poly1d(v) ** 2 - np.poly1d(r) / s + [1, t])(u)",
        "(1 - np.poly1d(v) * np.poly1d([1, 2])).c",
        "(np.poly1d([1, 2]) * s)(k)",
        "s * np.poly1d([1, 2]) + t * np.poly1d(v[:2])",
        "np.polyder(np.poly1d(np.polyfit(k, y, 3)))(u)",
        "np.polyval(np.polymul(v, np.poly1d(w)), s)",
        "np.polyval(np.poly1d([1, 2]), x)",
        "np.roots(np.poly1d(r))",
        "Polynomial(v)(x)",
        "Polynomial([t, s - 0.7]).deriv()(k)",
        "Polynomial([1, 2, 3], [0, 2])(x)",
        "Chebyshev(r, domain=[-s, t]).integ(2, [s], t)(u)",
        "Chebyshev(r, domain=[-s, t]).roots()",
        "(s * Chebyshev(v) * Chebyshev(w) - 1 + -Chebyshev(r)).coef",
        "(s * Chebyshev([1, 2]))(k)",
        "Polynomial.fit(x, y, 2)(u)",
        "Polynomial.fit(x, y, 2, w=p).convert().coef",
        "Chebyshev.fit(k, y, 2, [0, 5], full=True)[1][0]",
        "Chebyshev(r, [0, t]).convert([0, 1], np.polynomial.Legendre).coef",
        "Chebyshev.fromroots(v)(s)",
        "list(Polynomial(v))",
    ],
)
def test_rule(expression):
    check(expression, {"Polynomial": Polynomial, "Chebyshev": Chebyshev})


def test_polynomial_that_was_made_from_a_parameter_earlier():
    c = np.array([1.0, 2.0, 3.0])
    model = np.poly1d(c)
    np.testing.assert_array_equal(diffmagic.gradient(lambda: model(2.0), {"c": c})["c"], [4, 2, 1])


def test_method_without_a_rule_is_reported():
    c = np.array([1.0, 2.0, 3.0])
    with pytest.warns(diffmagic.GradientWarning):
        found = diffmagic.gradient(lambda: Polynomial(c).truncate(2)(c[2]), {"c": c})
    assert [finding.kind for finding in found.findings] == ["escaped"]


def test_writes_reach_a_poly1d():
    def loss(s):
        c = np.array([s, 1.0])
        model = np.poly1d(c)
        c[1] = s * s
        model[2] = 3 * s
        return model(2.0) * (model == np.poly1d([3 * s, s, s * s]))

    assert diffmagic.value_and_grad(loss)(1.0) == (15, 16)


def test_setting_an_attribute_is_refused():
    def loss(c):
        model = Polynomial(c)
        model.coef = 2 * c
        return model(2.0)

    with pytest.raises(diffmagic.DiffmagicError, match="`coef` can't be set"):
        diffmagic.grad(loss)(np.ones(2))
