import math

import numpy as np
import pytest
from scipy import optimize

import diffmagic
from tests.rules.tester import check

GRID = np.linspace(0, 2, 6)


def kepler(anomaly, mean, eccentricity):
    return anomaly - eccentricity * math.sin(anomaly) - mean


def circuit(state, a, b):
    x, y = state
    return [x**3 + a * y - 2, np.exp(y) - b * x]


def bowl(x, a):
    return np.sum(np.cosh(x - a)) + 0.3 * x[0] * x[1] ** 2


SCOPE = {"optimize": optimize, "kepler": kepler, "circuit": circuit, "GRID": GRID}


@pytest.mark.parametrize(
    "expression",
    [
        "optimize.brentq(kepler, 0, 4 * t, (t, s), xtol=1e-15), optimize.brenth(lambda a: kepler(a, t, s), 0, 4)",
        "optimize.bisect(lambda a, b: a**3 - b, 0, 2, args=t, xtol=1e-15, full_output=True)[1].root",
        "optimize.ridder(kepler, 0, 4, (t, s), xtol=1e-15), optimize.toms748(kepler, 0, 4, (t, s), xtol=1e-15)",
        "optimize.newton(kepler, t, lambda a, m, e: 1 - e * np.cos(a), [t, s])",
        "optimize.newton(lambda a: a**3 + s * a - p, np.ones(6), tol=1e-12), optimize.newton(lambda a: a * a + t, 1j)",
        "optimize.root_scalar(kepler, (t, s), bracket=[0, 4], xtol=1e-15).root",
        "optimize.root_scalar(lambda a: (a * a - t, 2 * a), x0=1.0, fprime=True).root",
        "optimize.fsolve(circuit, [1, 1], (s, t), xtol=1e-13), optimize.fsolve(lambda a: a**3 - t, s, xtol=1e-13)",
        "optimize.root(lambda a: circuit(a, s, t), [1, 1], tol=1e-13).x",
        "optimize.fixed_point(lambda a: np.cos(a) * s, 0.5, xtol=1e-13), optimize.fixed_point(np.cos, s, xtol=1e-13)",
        "optimize.brentq(lambda a: a - optimize.brentq(kepler, 0, 4, (t, s * a / 4), xtol=1e-15), 1, 3, xtol=1e-15)",
    ],
)
def test_roots(expression):
    check(expression, SCOPE, single=False)


def test_float32_parameters():
    check("optimize.brentq(kepler, 0, 4, (t, s), xtol=1e-15)", SCOPE)


@pytest.mark.parametrize(
    ("found", "exact"),
    [
        (lambda a: optimize.minimize_scalar(lambda x: np.exp(x) - a * x).x, np.log),
        (lambda a: optimize.minimize_scalar(lambda x: np.exp(x) - a * x).fun, lambda a: a - a * np.log(a)),
        (lambda a: optimize.fminbound(lambda x: (x - 9) ** 2, 0, a**3), lambda a: a**3),
        (lambda a: optimize.minimize(lambda x: np.exp(x[0]) - a * x[0] + (x[1] - x[0]) ** 2, [0, 0]).x[1], np.log),
        (
            lambda a: optimize.minimize(
                lambda x, a: (x[0] + 1) ** 2 + (x[1] - x[0] ** 2) ** 2, [3, 3], a, bounds=[(a, None), (None, None)]
            ).x[1],
            np.square,
        ),
        (lambda a: optimize.fmin(lambda x: np.exp(x[0]) - a * x[0], [0], xtol=1e-7, disp=False)[0], np.log),
        (lambda a: optimize.leastsq(lambda x: np.exp(x) - a, [0.0])[0][0], np.log),
        (lambda a: optimize.least_squares(lambda x: [x[0] - a**2, x[0] + a], [1.0]).x[0], lambda a: (a**2 - a) / 2),
        (
            lambda a: optimize.curve_fit(lambda t, c: c * t, GRID, np.exp(a * GRID), sigma=GRID + 1)[0][0],
            lambda a: np.sum(np.exp(a * GRID) * GRID / (GRID + 1) ** 2) / np.sum(GRID**2 / (GRID + 1) ** 2),
        ),
    ],
)
def test_minima(found, exact):
    for derivative in (diffmagic.grad, diffmagic.hessian):
        assert derivative(found)(1.7) == pytest.approx(derivative(exact)(1.7), rel=1e-4)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda a: optimize.brentq(lambda x: x - 0.5 + (1 if x > a else -1), 0, 2), "doesn't solve"),
        (lambda a: optimize.fsolve(lambda x: x**2 + a, 1.0, full_output=True)[0][0], "didn't converge"),
        (lambda a: optimize.brentq(lambda x: float(str(x - a)[:12]), 0, 2), ""),
        (lambda a: optimize.minimize(bowl, [0, 0], a).hess_inv[0, 0], "only its solution"),
    ],
)
def test_what_has_no_gradient_is_reported(function, why):
    with pytest.warns(diffmagic.GradientWarning, match=f"(?s)incomplete.*({why})"):
        diffmagic.grad(lambda a: function(a) + a)(0.7)


def cubic(x, a):
    return x**3 - a


@pytest.mark.parametrize(
    "function",
    [
        lambda a: optimize.bisect(cubic, 0, 2, a, maxiter=9, full_output=True, disp=False)[0],
        lambda a: optimize.newton(cubic, 0.95, args=(a,), maxiter=1, full_output=True, disp=False)[0],
        lambda a: optimize.root_scalar(cubic, a, "bisect", (0, 2), maxiter=9).root,
        lambda a: optimize.root(lambda z: [z[0] - 1e5 * a, z[1] ** 2 + a], [1e5, 1.0], options={"maxfev": 9}).x[1],
        lambda a: optimize.fsolve(cubic, 0.89, a, maxfev=1, full_output=True, factor=1e-4)[0][0],
        lambda a: optimize.leastsq(cubic, 0.89, a, maxfev=1, full_output=True, factor=1e-4)[0][0],
        lambda a: optimize.least_squares(cubic, 0.89, args=(a,), max_nfev=1).x[0],
        lambda a: optimize.minimize(lambda x: cubic(x[0], a) ** 2, 0.89, options={"maxiter": 0}).x[0],
        lambda a: optimize.fmin(lambda x: cubic(x[0], a) ** 2, 0.89, maxiter=2, full_output=True, disp=False)[0][0],
        lambda a: optimize.fminbound(lambda x: cubic(x, a) ** 2, 0.88, 0.9, maxfun=2, full_output=True, disp=0)[0],
    ],
)
def test_a_solver_that_says_it_failed_is_reported(function):
    with pytest.warns(diffmagic.GradientWarning, match="(?s)incomplete.*didn't converge"):
        diffmagic.grad(lambda a: function(a) + a)(0.7)


def test_a_solver_that_gave_up_at_the_solution_has_a_gradient():
    def minimum(a):
        result = optimize.minimize(lambda x: np.exp(x[0]) - a * x[0], [0.0], jac=lambda x: np.exp(x) - a + 1e-7, tol=0)
        assert not result.success
        return result.x[0]

    assert diffmagic.grad(minimum)(1.7) == pytest.approx(1 / 1.7)


def test_third_derivatives_are_reported():
    with pytest.warns(diffmagic.GradientWarning, match="not finite"):
        diffmagic.grad(diffmagic.hessian(lambda a: optimize.brentq(lambda x: np.exp(x) - a, -1, 1)))(0.7)


def test_the_callback_acts_only_as_often_as_without_a_gradient(capsys):
    tried = []

    def loss(a):
        def residual(x):
            print("trying", x)
            tried.append(x)
            return x**3 - a

        return optimize.brentq(residual, 0, 2)

    loss(0.7)
    printed, expected = capsys.readouterr().out, tried[:]
    tried.clear()
    diffmagic.grad(loss)(0.7)
    assert (capsys.readouterr().out, tried) == (printed, expected)


def test_a_value_that_the_callback_stored_is_reported():
    def loss(a):
        last = {}

        def residual(x):
            last["flow"] = a * x
            return x**3 - a

        return optimize.brentq(residual, 0, 2) + last["flow"]

    with pytest.warns(diffmagic.GradientWarning, match="stored"):
        diffmagic.grad(loss)(0.7)


def test_a_result_is_plain_after_the_run():
    kept = []
    diffmagic.grad(lambda a: (kept.append(optimize.minimize(bowl, [0, 0], a)), kept[0].fun)[1])(0.7)
    assert type(kept[0].x) is np.ndarray and type(kept[0].hess_inv) is np.ndarray
