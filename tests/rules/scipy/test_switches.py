"""ODEs and integrands that switch at a place that moves."""

import numpy as np
import pytest
from scipy import integrate, stats

import diffmagic

TIGHT = {"method": "DOP853", "rtol": 1e-8, "atol": 1e-10}
pytestmark = pytest.mark.filterwarnings("error::diffmagic.GradientWarning")


def quad(*args, **options):
    return integrate.quad(*args, **options)[0]


def final(f, y0, end=2.0, start=0.0, **options):
    return integrate.solve_ivp(f, (start, end), y0, **TIGHT | options).y[0, -1]


def dose(start, stop, end=2.0):
    """What is left at the `end` of a unit infusion, with y' = -y."""
    return np.exp(stop - end) - np.exp(start - end)


def sliding(a):
    """A block on a spring, with dry friction, during its second swing."""
    return final(lambda t, y: [y[1], -y[0] - a * a / 9 * np.sign(y[1])], [2.0, 0.0], 5.0)


def staircase(a):
    return final(lambda t, y: np.array([1.0, 3.0, 0.0])[np.searchsorted(np.array([a, 2 * a]), t)] - y, [0.0])


def sampled(a):
    return integrate.odeint(lambda y, t: 1.0 * (t < a) - y, [0.0], [0, 0.5, 1, 2], rtol=1e-10, atol=1e-12).sum()


def dense(a):
    path = integrate.solve_ivp(lambda t, y: 1.0 * (t < a) - y, (0, 2), [0.0], dense_output=True, **TIGHT).sol
    return path(2 * a)[0]


def arrival(a):
    def f(t, y):
        return [a if y[0] < 1 else 2.0]

    return integrate.solve_ivp(f, (0, 3), [0.0], events=lambda t, y: y[0] - 2, **TIGHT).t_events[0][0]


@pytest.mark.parametrize(
    ("found", "exact"),
    [
        (lambda a: final(lambda t, y: (1.0 if t < a * a else 0.0) - y, [0.0]), lambda a: dose(0, a * a)),
        (lambda a: final(lambda t, y: np.heaviside(t - a, 0.5) - y, [0.0]), lambda a: dose(a, 2)),
        (lambda a: final(lambda t, y: (a < t < 2 * a) - y, [0.0], max_step=0.3), lambda a: dose(a, 2 * a)),
        (
            lambda a: final(lambda t, y: (t % 1.1 < a) - y, [0.0], max_step=0.3),
            lambda a: dose(0, a) + dose(1.1, 1.1 + a),
        ),
        (lambda a: final(lambda t, y: np.floor(t / a) - y, [0.0]), lambda a: dose(a, 2) + dose(2 * a, 2)),
        (lambda a: final(lambda t, y: t % a, [0.0]), lambda a: a * a + (2 - 2 * a) ** 2 / 2),
        (staircase, lambda a: dose(0, a) + 3 * dose(a, 2 * a)),
        (lambda a: final(lambda t, y: [a if y[0] < 1 else 3.0], [0.0]), lambda a: 7 - 3 / a),
        (lambda a: final(lambda t, y: np.where(y < a, 1 + y, 2.0), [0.0, 0.3]), lambda a: a - 2 * np.log(1 + a)),
        (lambda a: final(lambda t, y: [y[1], -a if y[1] > 0 else 0.0], [0.0, 1.0]), lambda a: 0.5 / a),
        (sliding, lambda a: -a * a / 9 + (2 - a * a / 3) * np.cos(5)),
        (lambda a: final(lambda t, y: (t < a) - y, [0.0], 0.0, 2.0), lambda a: 1 - np.exp(a)),
        (lambda a: final(lambda t, y: (t < a) - y, [0.0], a), lambda a: -np.exp(-a)),
        (lambda a: final(lambda t, y: t - a if t > a else 0.0, [0.0]), lambda a: (2 - a) ** 2 / 2),
        (lambda a: final(lambda t, y: (t < a) * (a - 0.7), [0.0]) + a, lambda a: a * (a + 0.3)),
        (
            lambda a: final(lambda t, y: [y[1] - y[0], 1e6 * (1 + (t > a) - y[1])], [0.0, 1.0], method="LSODA"),
            lambda a: dose(a, 2),
        ),
        (sampled, lambda a: dose(0, a, 1) + dose(0, a)),
        (dense, lambda a: dose(0, a, 2 * a)),
        (arrival, lambda a: 1 / a),
        (lambda a: quad(lambda x: x if x < a else a, 0, 1), lambda a: a - a * a / 2),
        (lambda a: quad(lambda x: np.where(x < a * a, x, 0.0), 0, 1, points=[a * a]), lambda a: a**4 / 2),
        (lambda a: quad(lambda x: np.where(x < a * a, x, 0.0), 0, 1, points=[a]), lambda a: a**4 / 2),
        (lambda a: quad(lambda x: np.exp(-abs(x)) * (abs(x) < a), -np.inf, np.inf), lambda a: -2 * np.exp(-a)),
        (lambda a: quad(lambda x: x * np.sign(x - a), 2, 0), np.square),
        (lambda a: quad(lambda x: x * (x // a), 0, 2), lambda a: -2.5 * a * a),
        (lambda a: quad(lambda x: x if x < a else 0.0, 0, a), lambda a: a * a / 2),
        (lambda a: quad(lambda x: x * abs(x - a), 0, 1), lambda a: a**3 / 3 - a / 2),
        (lambda a: quad(lambda x: np.clip(x, a / 2, a), 0, 1), lambda a: a - 3 * a * a / 8),
        (lambda a: quad(lambda x: (x - a) ** -0.5 if x > a else 0.0, 0, 2, points=[a]), lambda a: 2 * np.sqrt(2 - a)),
        (lambda a: quad(lambda x: x * x * stats.uniform.pdf(x, 0, a), 0, 1), lambda a: a * a / 3),
        (lambda a: integrate.quad_vec(lambda x: x * (x < a * np.array([1, 2])), 0, 2)[0].sum(), lambda a: 2.5 * a * a),
    ],
)
def test_first_and_second_derivatives(found, exact):
    ours, theirs = (diffmagic.value_and_grad(diffmagic.grad(function))(0.7) for function in (found, exact))
    assert ours == pytest.approx(theirs, rel=2e-5, abs=1e-6)


def test_each_dose_of_a_schedule_has_its_own_gradient():
    def level(starts, rates):
        return final(lambda t, y: np.sum(rates * ((starts <= t) & (t < starts + 0.4))) - y, [0.0], max_step=0.3)

    starts, rates = np.array([0.2, 1.0]), np.array([1.0, 3.0])
    by_start, by_rate = diffmagic.grad(level, (0, 1))(starts, rates)
    assert by_rate == pytest.approx(dose(starts, starts + 0.4))
    assert by_start == pytest.approx(rates * by_rate)


def test_a_switch_in_an_inner_integral():
    area = diffmagic.grad(
        lambda a: integrate.dblquad(lambda y, x: 1.0 * (y < a * x + 0.1), 0, 1, 0, 1, epsabs=1e-3, epsrel=1e-3)[0]
    )
    assert area(0.7) == pytest.approx(0.5, rel=1e-5)


def test_a_sample_just_at_a_switch_has_the_mean_of_the_two_slopes():
    assert diffmagic.grad(sampled)(1.0) == pytest.approx(0.5 + np.exp(-1))


def test_a_second_derivative_that_is_not_known_is_reported():
    def area(a):
        return quad(lambda x: np.sqrt(a * a - x * x) if abs(x) < a else 0.0, 0, 1)

    assert diffmagic.grad(area)(0.7) == pytest.approx(np.pi * 0.35, rel=1e-5)
    with pytest.warns(diffmagic.GradientWarning, match="to this order"):
        diffmagic.hessian(area)(0.7)


def thermostat(a):
    heating = [True]

    def f(t, y):
        heating[0] = y[0] < 0.5 or (heating[0] and y[0] < 1)
        return [4 * a * heating[0] - y[0]]

    return final(f, [0.0], max_step=0.05, rtol=1e-6)


def grazing(a):
    def f(t, y):
        return [1.0 * (y[1] > 1 - 1e-5), a / 0.7 * np.cos(t)]

    return final(f, [1.0, np.sin(1.5)], 1.65, 1.5, max_step=0.002, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda a: final(lambda t, y: [2.0 if y[0] < a else -1.0], [0.0], 0.352, rtol=1e-4), "slides"),
        (grazing, "grazes"),
        (thermostat, "earlier calls"),
        (lambda a: final(lambda t, y: (t < a) * (t < 0.7) - y, [0.0]), "coincide"),
        (lambda a: final(lambda t, y: (t > a) - y, [0.0], start=0.7), "starts"),
        (lambda a: quad(lambda x: np.argmax(np.array([x, a])), 0, 1), "no threshold"),
    ],
)
def test_a_switch_that_has_no_term_is_reported(function, why):
    with pytest.warns(diffmagic.GradientWarning, match=f"(?s)incomplete.*jumps.*{why}"):
        diffmagic.grad(lambda a: function(a) + a)(0.7)
