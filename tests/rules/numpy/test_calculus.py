import numpy as np
import pytest

import diffmagic
from tests.rules.tester import check


@pytest.mark.parametrize(
    "expression",
    [
        "np.gradient(x)",
        "np.gradient(x[:2], s)",
        "np.gradient(M, s, edge_order=2)",
        "np.gradient(T, np.cumsum(p)[:4], t, axis=(2, 0))",
        "np.gradient(z, np.cumsum(p), edge_order=2)",
        "np.trapezoid(x)",
        "np.trapezoid(M, dx=s, axis=0)",
        "np.trapezoid(T, v, axis=1)",
        "np.trapezoid(M, N)",
        "np.trapezoid(k, [0, s, 1, t, 2, 3])",
        "np.ediff1d(M, to_begin=s, to_end=[1.0, t])",
        "np.unwrap(5 * x)",
        "np.unwrap(3 * M, axis=0, period=t)",
        "np.interp(u, np.linspace(0, 1, 6), y)",
        "np.interp(3 * k / 2, np.cumsum(p), y)",
        "np.interp(s, [0, 1, 2], [1, 3, 2])",
        "np.interp(1.0, [0, s, t], z[:3])",
        "np.interp(M, [-1, 0, 1], v, left=s, right=t)",
        "np.interp(s, [0, 1], [1, 3], left=0)",
        "np.interp(4 * x, p, y, period=t)",
        "np.interp(k, np.arange(6), y)",
        "np.interp(x, [0.0], [s])",
        "np.convolve(x, v)",
        "np.convolve(z, r, 'same')",
        "np.convolve(r, x, 'same')",
        "np.convolve(x, v, 'valid')",
        "np.convolve(r, z, mode='valid')",
        "np.convolve(x, y, 'valid')",
        "np.convolve(x, [s, t], 'same')",
        "np.convolve(s, x)",
        "np.correlate(x, v)",
        "np.correlate(r, z, 'same')",
        "np.correlate(z, r, 'same')",
        "np.correlate(z, z, 'full')",
    ],
)
def test_rule(expression):
    check(expression)


def test_slope_at_a_knot_is_the_mean_of_both_sides():
    x = np.array(1.0)
    found = diffmagic.gradient(lambda: np.interp(x, [0, 1, 2], [0, 1, 4]), {"x": x})
    assert found["x"] == 2
    assert [finding.kind for finding in found.findings] == ["kink"]
