"""Solvers on a tape that has outgrown its budget, where values are dropped and computed again."""

import numpy as np
import pytest

from tests.budget import recomputing
from tests.notebook import differences

SETUP = """
from scipy.integrate import odeint, quad, solve_bvp, solve_ivp
from scipy.optimize import brentq, fsolve, linprog, minimize
p, TIGHT = np.array([0.7, 1.3, 0.4]), {"rtol": 1e-9, "atol": 1e-11}

def stirred(x):
    for _ in range(3):
        x = x + 0.1 * np.sin(x)
    return x

def swing(t, y, q):
    return [y[1], -q[1] * np.sin(y[0]) - q[2] * y[1]]

def lowest(t, y, q):
    return y[0]

def later(sol):
    return stirred(sol(0.5)) + sol(0.9)
"""
SOLVES = [
    "solve_ivp(swing, (0, 2), q[:2], 'DOP853', args=(q,), t_eval=[1, 2], **TIGHT).y",
    "solve_ivp(lambda t, y: -q * y / np.sum(y), (0, q[0]), q, 'DOP853', **TIGHT).y[:, -1]",
    "odeint(lambda y, t: q[0] * np.roll(y, 1, 0) - y * y, q[1] * np.linspace(0, 1, 26), [0, 0.3], **TIGHT)",
    "solve_ivp(swing, (0, 3), q[:2], 'DOP853', args=(q,), events=lowest, **TIGHT).t_events[0]",
    "later(solve_ivp(swing, (0, 1), q[:2], 'DOP853', args=(q,), dense_output=True, **TIGHT).sol)",
    "odeint(lambda y, t: 9 * (q - y), stirred(p), [0, 0.3], **TIGHT)",
    "odeint(lambda y, t: 1e4 * (q[0] * np.cos(t) - y), q[1], [0, 1], **TIGHT)[1]",
    "quad(lambda x: np.sum(np.exp(-q * x * x)), 0, q[1])[0]",
    "(lambda a: quad(lambda x: np.sqrt(a * a - x * x), 0, a, epsabs=1e-12, epsrel=1e-12)[0])(q[0])",
    "brentq(lambda x: np.sum(q * x**3) + x - 1, 0, 2)",
    "fsolve(lambda x: x**3 + q * np.roll(x, 1) - 3, np.ones(3), xtol=1e-12)",
    "minimize(lambda x: np.sum(np.cosh(x - q) + q * x * x), np.ones(3), jac='3-point', tol=1e-8).x",
    "minimize(lambda x: np.sum(np.cosh(x - q) + q * x * x), np.ones(3), jac='3-point', tol=1e-8).fun",
    "linprog(-q, [q**2, q[::-1]], [1, q[0]]).x",
    "later(solve_bvp(lambda x, y: q[0] * y + x, lambda a, b: a + b - q[1], [0, 1], [[0, 0]], tol=1e-7).sol)",
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("solve", SOLVES)
def test_derivatives_do_not_depend_on_the_budget(nb, solve):
    nb.grad(SETUP, "p --function f", f"q = stirred(p)\nnp.sum(stirred({solve}) ** 2)")
    f, p, way = nb["f"], nb["p"], np.array([1.0, -2.0, 0.5])
    gradient, product = f.flat(p)[1], f.hvp(way)
    assert gradient == pytest.approx(differences(lambda x: f(p=x), p, 1e-4), rel=1e-4, abs=1e-5)

    with recomputing() as recomputed:
        assert f.flat(p)[1] == pytest.approx(gradient, rel=1e-6)
        assert recomputed
        assert f.hvp(way) == pytest.approx(product, rel=1e-6)
