"""The rules for everyday NumPy, Python's number functions and continuous draws."""

import cmath
import pathlib
import random
import statistics

import numpy as np
import pytest

from tests.rules.tester import check

SCOPE = {"cmath": cmath, "random": random, "statistics": statistics}
EXPRESSIONS = (pathlib.Path(__file__).parent / "everyday.txt").read_text().splitlines()
NEWER = [
    "np.matvec(Q, v)",
    "np.vecmat(v, Q)",
    "np.cumulative_sum(x, include_initial=True)",
    "np.cumulative_prod(M, axis=-1)",
    "np.unstack(M, axis=1)",
    "np.reshape(M, shape=(4, 3))",
    "np.clip(x, min=-0.5)",
    "np.astype(x, np.float64)",
]
# These have a gradient at a zero entry, but a convention decides their second derivative there.
CORNERS = ["np.abs(x0) ** 2", "np.hypot(x0, k - 3) ** 2", "np.linalg.norm(x0, 1.5)", "np.linalg.norm(x0[2:3]) ** 2"]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_rule(expression):
    check(expression, SCOPE)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.2.0", reason="these came after NumPy 2.0")
@pytest.mark.parametrize("expression", NEWER)
def test_newer_function(expression):
    check(expression)


@pytest.mark.parametrize("expression", CORNERS)
def test_first_order_at_a_corner(expression):
    check(expression, order=1)
