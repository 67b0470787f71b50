"""`solve_bvp`, against closed forms and differences of the plain program."""

import copy
import pickle

import numpy as np
import pytest
from scipy.integrate import solve_bvp
from scipy.interpolate import PPoly

import diffmagic
from tests.rules.tester import check

pytestmark = pytest.mark.filterwarnings("error::diffmagic.GradientWarning")


def second_order(force, left=0, right=0, end=1, guess=0, **options):
    """y'' = force(x, y) between two given values."""
    mesh, start = np.linspace(0, end, 5), np.outer([guess, 0], np.ones(5))
    return solve_bvp(
        lambda x, y: [y[1], force(x, y[0])], lambda a, b: [a[0] - left, b[0] - right], mesh, start, **options
    )


def parts(result, x):
    return result.sol(x), result.sol([0.1, x], 1), result.y[:, -1], result.yp[:, 0], result.x[-1]


def test_a_nonlinear_problem():
    check("parts(second_order(lambda x, y: -s * np.exp(y), s / 5, 0, t / 2, tol=1e-6), s / 2)", globals(), single=False)


def string(a):
    """A string of length `a`, whose wave number is the unknown parameter."""

    def ends(ya, yb, p):
        return np.array([ya[0], yb[0], ya[1] - p[0]])

    guess = np.array([[0, 0.7, 1, 0.7, 0], [2, 1, 0, -1, -2]])
    return solve_bvp(
        lambda x, y, p: np.vstack((y[1], -(p[0] ** 2) * y[0])), ends, np.linspace(0, a, 5), guess, [2], tol=1e-6
    )


def pellet(a, s=2):
    """Reaction and diffusion in a sphere."""
    fun, bc = lambda x, y: np.vstack((y[1], a**2 * y[0])), lambda ya, yb: np.array([ya[1], yb[0] - 1])
    return solve_bvp(fun, bc, np.linspace(0, 1, 5), np.ones((2, 5)), S=[[0, 0], [0, -s]], tol=1e-5)


def fin(a):
    return second_order(lambda x, y: a * a * y, 0, 1, tol=1e-6)


@pytest.mark.parametrize(
    ("found", "exact"),
    [
        (lambda a: string(a).p[0], lambda a: np.pi / a),
        (lambda a: string(a).sol(0.3)[0], lambda a: np.sin(0.3 * np.pi / a)),
        (lambda a: pellet(a).y[0, 0], lambda a: a / np.sinh(a)),
        (lambda a: pellet(a).yp[1, 0], lambda a: a**3 / np.sinh(a) / 3),
        (lambda a: fin(a).sol.integrate(0, 1)[0], lambda a: np.tanh(a / 2) / a),
        (lambda a: fin(a).sol.derivative()(0.3)[0], lambda a: a * np.cosh(0.3 * a) / np.sinh(a)),
        (lambda a: copy.deepcopy(string(a)).sol.x[-1] ** 2, np.square),
        (lambda a: fin(1).sol(a / 2)[0], lambda a: np.sinh(a / 2) / np.sinh(1)),
        (  # the solution is flat, so SciPy's mesh is too coarse for its derivative
            lambda a: second_order(lambda x, y: (1.7 - a) * 900 * np.sin(30 * x), 1, 1, guess=1).sol(0.4)[0] * a,
            lambda a: a + a * (a - 1.7) * (np.sin(12) - 0.4 * np.sin(30)),
        ),
    ],
)
def test_closed_forms(found, exact):
    for derivative in (diffmagic.grad, diffmagic.hessian):
        assert derivative(found)(1.7) == pytest.approx(derivative(exact)(1.7), rel=2e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: pellet(1, a).y[0, 0],
        lambda a: second_order(lambda x, y: np.where(y > a / 3, y - a / 3, 0), 0, 1, tol=1e-7).sol(0.3)[0],
    ],
)
def test_against_differences(function):
    assert diffmagic.grad(function)(1.7) == pytest.approx((function(1.701) - function(1.699)) / 2e-3, rel=1e-3)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda a: second_order(lambda x, y: -9 * a * np.exp(y), max_nodes=20).sol(0.5)[0], "didn't converge"),
        (lambda a: second_order(lambda x, y: 1 + 1e-3 * (x < a / 3)).sol(0.5)[0], "jumps"),
        (lambda a: second_order(lambda x, y: a * 1e-9 * np.sin(30 * x)).y[1, 0], "far from the exact"),
        (lambda a: second_order(lambda x, y: a * y, 1, guess=1j).y[1, 0].real, "complex"),
        (lambda a: fin(a).sol.c[0, 0, 0], "no rule"),
        (lambda a: PPoly.__call__(fin(a).sol, 0.5)[0], "no rule"),
        (lambda a: pickle.loads(pickle.dumps(fin(a))).sol(0.5)[0], ""),
    ],
)
def test_what_has_no_gradient_is_reported(function, why):
    with pytest.warns(diffmagic.GradientWarning, match=f"(?s)incomplete.*({why})"):
        diffmagic.grad(lambda a: function(a) + a)(1.7)


def test_the_solution_works_after_the_run():
    kept = []
    diffmagic.grad(lambda a: (kept.append(fin(a)), kept[0].y[1, 0])[1])(1.7)
    np.testing.assert_array_equal(kept[0].sol(0.3), fin(1.7).sol(0.3), strict=True)
