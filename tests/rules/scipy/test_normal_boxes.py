"""The multivariate normal distribution function."""

import inspect

import numpy as np
import pytest
from scipy import integrate, stats
from scipy.stats import multivariate_normal, norm

import diffmagic
from tests.rules.tester import check, slope

SEEDED = "rng" in inspect.signature(multivariate_normal.cdf).parameters  # older SciPy samples in Fortran
SCOPE = {"mvn": multivariate_normal, "FROZEN": multivariate_normal([0, 1], [[2, 1], [1, 3]]), "stats": stats}


@pytest.mark.parametrize(
    "expression",
    [
        "mvn.cdf(K, v[:2], S[:2, :2]), mvn.logcdf([s, 1], cov=[[1, s], [s, t]])",
        "mvn.cdf(K, [0, 0], p[:2], lower_limit=[s, -np.inf]), mvn(v[:2], t).logcdf([np.inf, s], lower_limit=[0, -t])",
        "FROZEN.cdf(T[..., :2]), mvn.cdf(v, s, t), mvn.cdf([0, 1], s, stats.Covariance.from_diagonal([1, 2]))",
    ],
)
def test_rule(expression):
    check(expression, SCOPE, single=False)


def one_factor(lower, upper, loadings, noise):
    """The probability for the covariance outer(loadings, loadings) + diag(noise), which is a single integral."""
    z, spread = np.linspace(-14, 14, 8001)[:, None], np.sqrt(noise)
    given = norm.cdf((upper - loadings * z) / spread) - norm.cdf((lower - loadings * z) / spread)
    return integrate.trapezoid(norm.pdf(z[:, 0]) * np.prod(given, 1), z[:, 0])


@pytest.mark.parametrize(
    ("dim", "noise", "shift", "tolerance"),
    [(3, 1, 0, 1e-6), (3, 0.002, 0, 1e-6), (3, 1, -4, 1e-6), (4, 0.5, 0, 1e-6), (6, 1, 0, 1e-4)],
)
@pytest.mark.parametrize("method", ["cdf", "logcdf"])
def test_gradient_is_that_of_the_exact_integral(method, dim, noise, shift, tolerance):
    rng, outer = np.random.default_rng(dim), np.log if method == "logcdf" else np.asarray
    lower = np.where(np.arange(dim) % 2, -1.0 + 2 * shift, -np.inf)
    values = [lower, rng.random(dim) + shift, np.array([1, -0.8, 0.9, 0.5, -1, 0.7])[:dim], np.full(dim, noise * 1.0)]

    def probability(lower, upper, loadings, noise):
        cov = np.outer(loadings, loadings) + np.diag(noise)
        return getattr(multivariate_normal, method)(upper, None, cov, lower_limit=lower, abseps=1e-3)

    gradients = diffmagic.grad(probability, (0, 1, 2, 3))(*values)
    for i, found in enumerate(gradients):
        ways = [rng.normal(size=dim) * (j == i) for j in range(4)]
        want = slope(lambda *args: outer(one_factor(*args)), values, ways)
        assert found @ ways[i] == pytest.approx(want, abs=tolerance * np.linalg.norm(gradients))


def test_second_derivative_of_an_orthant():
    curvature = diffmagic.hessian(lambda r: multivariate_normal.cdf(np.zeros(3), None, (1 - r) * np.eye(3) + r))(0.3)
    assert curvature == pytest.approx(3 / (4 * np.pi) * 0.3 / 0.91**1.5, rel=1e-8)


@pytest.mark.skipif(not SEEDED, reason="SciPy can't be given a generator")
@pytest.mark.parametrize(
    "call",
    [
        lambda m, rng: multivariate_normal.logcdf([0, 1, m], None, np.eye(3) + m, rng=rng),
        lambda m, rng: multivariate_normal([0, 1, m], np.eye(3) + 1, seed=rng, abseps=1e-3).cdf(np.eye(3)).sum(),
        lambda m, rng: multivariate_normal(None, np.eye(3) + 1, seed=rng).cdf([0, 1, m]),
    ],
)
def test_value_and_generator_are_those_of_plain_python(call):
    first, second = np.random.default_rng(0), np.random.default_rng(0)
    assert diffmagic.value_and_grad(call)(0.5, first)[0] == call(0.5, second)
    assert first.random() == second.random()
