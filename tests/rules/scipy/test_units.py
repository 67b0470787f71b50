"""A solver's gradient is right in any units. Where SciPy's own answer is wrong in those units, that is reported."""

import numpy as np
import pytest
from scipy import integrate, optimize

import diffmagic

A = 1.7
UNITS = [1e-9, 1.0, 1e9]
pytestmark = pytest.mark.filterwarnings("error::diffmagic.GradientWarning", "ignore::RuntimeWarning")


def well(z, a):
    """Lowest at log(a)."""
    return np.sum(np.exp(z) - a * z)


def simplex(objective, start, unit, **options):
    settings = {"xatol": 1e-6 * np.min(unit), "fatol": 1e-12}
    return optimize.minimize(objective, start, method="Nelder-Mead", options=settings, **options).x


def decay(a, unit):
    return integrate.solve_ivp(lambda t, y: -a * y * y / unit, (0, 30), [unit], rtol=1e-7, atol=1e-10 * unit).y[0, -1]


def blob(a, unit, **options):
    return integrate.dblquad(lambda y, x: unit * np.exp(-a * (x * x + y * y)), 0, 6, -30, 30, **options)[0]


# Each takes the parameter and a unit, and is followed by the slope of its result in that unit.
SOLVED = [
    (lambda a, u: optimize.brentq(lambda x: np.exp(x / u) - a, 0, u, xtol=1e-9 * u), 1 / A),
    (lambda a, u: optimize.brentq(lambda x: u * (np.exp(x) - a), 0, 1) * u, 1 / A),
    (lambda a, u: optimize.brentq(lambda x: np.exp(x / u) - a / A, -u, 2 * u, xtol=1e-9 * u), 1 / A),
    (lambda a, u: optimize.bisect(lambda x: np.exp(x / u) - a, 0, u, xtol=3e-3 * u), 1 / A),
    (lambda a, u: optimize.fsolve(lambda x: np.exp(x / u) - a, u)[0], 1 / A),
    (lambda a, u: optimize.fixed_point(lambda x: u * np.sqrt(a * x / u), u), 1.0),
    (lambda a, u: optimize.fminbound(lambda x: well(x / u, a), 0, u, xtol=1e-5 * u), 1 / A),
    (lambda a, u: optimize.fminbound(lambda x: well(x / u, a), 0, a * u / 9, xtol=1e-5 * u), 1 / 9),
    (lambda a, u: optimize.fminbound(lambda x: np.sqrt(x / u) * a, 0, u, xtol=1e-5 * u) + a * u, 1.0),
    (lambda a, u: optimize.fminbound(lambda x: well(x / u, a), 0.5305 * u, u, xtol=1e-6 * u), 1 / A),
    (lambda a, u: optimize.fminbound(lambda x: well(x / u, a), 0.5307 * u, u, xtol=1e-6 * u) + a * u, 1.0),
    (lambda a, u: simplex(lambda x: well(x / u, a), [u], u, bounds=[(0, 2 * u)])[0], 1 / A),
    (lambda a, u: simplex(lambda x: well(x[0] / u, a) + a * (x[1] / u) ** 2, [u, u], u)[0], 1 / A),
    (lambda a, u: simplex(lambda x: well(x / [u, 1], a), [u, 1], [u, 1], bounds=[(0, u), (a, 3)]) @ [1, 0], 1 / A),
    (lambda a, u: optimize.root(lambda x: [x[0] / u - x[1] * u, np.exp(x[1] * u) - a], [u, 1 / u]).x[0], 1 / A),
    (lambda a, u: optimize.curve_fit(lambda t, c: np.exp(c * t / u), [1.0, 2.0], [a, a * a], [u])[0][0], 1 / A),
    (lambda a, u: integrate.quad(lambda x: np.exp(-a * x / u), 0, 40 * u)[0], -1 / A**2),
    (lambda a, u: integrate.quad(lambda x: u * np.sin(a * x), 0, 2 * np.pi / A)[0] + a * u, 1.0),
    (lambda a, u: blob(a, u, epsabs=1e-6 * u), -np.pi / 2 / A**2),
    (lambda a, u: decay(a, u), -30 / (1 + 30 * A) ** 2),
    (lambda a, u: integrate.odeint(lambda y, t: (a - A) * u * np.cos(40 * t), 0.0, [0, 2])[-1, 0], np.sin(80) / 40),
    (lambda a, u: u * integrate.odeint(lambda y, t: -a * y / u, 1.0, [0, u])[-1, 0], -np.exp(-A)),
]


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize(("function", "slope"), SOLVED)
def test_the_gradient_is_the_same_in_any_unit(function, slope, unit):
    assert diffmagic.grad(function)(A, unit) / unit == pytest.approx(slope, rel=2e-5)


def test_an_unknown_far_from_its_origin():
    def day(a):
        return optimize.bisect(lambda x: np.exp(x - 2459000) - a, 2459000, 2459001, xtol=0.1)

    assert diffmagic.grad(day)(A) == pytest.approx(1 / A, rel=3e-3)


def test_a_small_fast_entry_of_an_ode_beside_a_large_one():
    def small(a):
        return integrate.odeint(lambda y, t: [-y[0], 1e-9 * (a - A) * np.cos(200 * t)], [1, 1e-9], [0, 2])[-1, 1]

    assert diffmagic.grad(small)(A) * 1e9 == pytest.approx(np.sin(400) / 200, rel=1e-3)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda a: optimize.brentq(lambda x: np.exp(x * 1e13) - a, 0, 1e-12), "doesn't solve"),
        (lambda a: optimize.brentq(lambda x: x * 1e9 - 1.5 + np.sign(x * 1e9 - a), 0, 3e-9), "doesn't solve"),
        (lambda a: optimize.fminbound(lambda x: well(x * 1e9, a), 0, 1e-9), "doesn't solve"),
        (lambda a: optimize.minimize(lambda x: well(x / 1e9, a), [1e9]).x[0], "doesn't solve"),
        (lambda a: optimize.minimize(lambda x: well(x, a) * 1e-9, [1.0]).x[0], "doesn't solve"),
        (lambda a: optimize.minimize(lambda x: well(x / [1, 1e9], a), [1.0, 1e9]).x[0], "doesn't solve"),
        (lambda a: optimize.fsolve(lambda x: [x[0] - 1e9 * a, x[1] ** 2 + a], [1e9, 1])[1], "doesn't solve|singular"),
        (lambda a: integrate.quad(lambda x: 1e-12 / (a * 1e-3 + x * x), -1, 2)[0], "not the integral"),
        (lambda a: blob(a, 1e-15), "not the integral"),
        (
            lambda a: integrate.solve_ivp(lambda t, y: [-y[0], 1e-9 * a * np.cos(20 * t)], (0, 2), [1, 0]).y[1, -1],
            "drifted",
        ),
        (lambda a: integrate.odeint(lambda y, t: [y[1], -a * y[0]], [1e-9, 0], [0, 30])[-1, 0], "drifted"),
    ],
)
def test_an_answer_that_scipy_got_wrong_is_reported(function, why):
    with pytest.warns(diffmagic.GradientWarning, match=f"(?s)incomplete.*({why})"):
        diffmagic.grad(lambda a: function(a) + a)(A)
