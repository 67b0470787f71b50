import numpy as np
import pytest
from scipy.interpolate import RBFInterpolator

from tests.rules.tester import check

SCOPE = {"RBF": RBFInterpolator, "sites": 3 * np.random.default_rng(0).random((6, 2))}

CASES = """
RBF(sites, x, kernel='gaussian', epsilon=t)(K), RBF(sites, x, kernel='multiquadric', epsilon=t, degree=-1)([[s, t]])
RBF(sites + 0.1 * M.ravel().reshape(6, 2), y, smoothing=s)(K)
RBF(sites + 0.1 * x[:, None], np.outer(y, v), smoothing=p, kernel='linear')(K)
RBF(sites + 0.1 * x[:, None], y, neighbors=4, kernel='cubic')(K)
""".strip().splitlines()


@pytest.mark.parametrize("expression", CASES)
def test_followed(expression):
    check(expression, SCOPE, single=False)
