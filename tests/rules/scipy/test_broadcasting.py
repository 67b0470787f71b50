"""An ODE's function is traced for all its points in one call, but only where that changes nothing."""

import numpy as np
import pytest
from scipy import integrate, linalg

import diffmagic
from diffmagic.solvers import stepping
from tests.notebook import differences

pytestmark = pytest.mark.filterwarnings("error")
GAINS = np.ones(7)


def final(f, y0, *args, end=2.0):
    return integrate.solve_ivp(f, (0, end), y0, "DOP853", args=args, rtol=1e-10, atol=1e-12).y[:, -1]


@pytest.mark.parametrize(
    "term",
    [
        lambda t, y: np.sum(y),
        lambda t, y: np.roll(y, 1),
        lambda t, y: np.max(y),
        lambda t, y: y / np.size(y),
        lambda t, y: y * np.size(t),
        lambda t, y: np.sum([np.sin(t), np.cos(t)]),
        lambda t, y: np.all([t > 0, t < 0.3, t != 0.1]) * t * (0.3 - t) ** 5,
        lambda t, y: GAINS * np.arange(7) * y,
    ],
)
def test_a_term_that_does_not_broadcast_may_hide_behind_a_zero(term):
    def loss(a):
        return final(lambda t, y: a * term(t, y) - y, np.linspace(1, 2, 7), end=0.9) @ np.arange(7.0)

    def moved(t, y):  # the equations of y and of dy/da at a = 0
        return np.append(-y[:7], term(t, y[:7]) - y[7:])

    both = final(moved, np.append(np.linspace(1, 2, 7), np.zeros(7)), end=0.9)
    assert diffmagic.grad(loss)(0.0) == pytest.approx(both[7:] @ np.arange(7.0), rel=1e-4)


def test_a_sum_may_show_only_in_second_derivatives():
    hessian = diffmagic.hessian(lambda y0: final(lambda t, y: y * np.sum(y), y0)[0])(np.zeros(2))
    assert hessian == pytest.approx(np.array([[4, 2], [2, 0]]))


@pytest.mark.parametrize("size", [1, 3, 40])
def test_a_formula_has_all_its_derivatives_without_a_traced_stage(monkeypatch, size):
    """The flow is lopsided, so that a transposed Jacobian would show."""
    monkeypatch.setattr(stepping, "explicit_step", None)
    start = np.linspace(1, 2, size)
    flow = np.roll(np.eye(size), 1, 0) + 2 * np.roll(np.eye(size), -1, 0) - 3 * np.eye(size)

    def f(t, y, a):
        return a * t * (flow @ y)

    def states(a):
        return final(f, a * start, a)

    end = linalg.expm(2 * 0.7 * flow) @ start
    first, second = end + 1.4 * flow @ end, 4 * flow @ end + 2.8 * flow @ flow @ end
    assert diffmagic.grad(lambda a: states(a) @ start)(0.7) == pytest.approx(first @ start)
    assert diffmagic.jacobian(states)(0.7) == pytest.approx(first)
    assert diffmagic.hessian(lambda a: states(a) @ start)(0.7) == pytest.approx(second @ start, abs=1e-7)


def test_a_coupling_that_lasts_only_a_moment():
    def loss(a):
        def f(t, y):
            return a * np.exp(-(((t - 0.45) / 0.1) ** 8)) * np.roll(y, 9, 0) - y

        return final(f, np.linspace(1, 2, 30))[3]

    assert diffmagic.grad(loss)(0.7) == pytest.approx(differences(loss, 0.7, 1e-3), rel=1e-5)


def test_an_infinite_slope_is_reported_at_its_line():
    def f(t, y, a):
        return np.sqrt(a) - y

    with pytest.warns(diffmagic.GradientWarning, match=r"np\.sqrt\(a\) - y"):
        diffmagic.grad(lambda a: final(f, [1.0], a)[0])(0.0)


def test_a_zero_gradient_is_blamed_on_the_solver():
    with pytest.warns(diffmagic.GradientWarning, match="the solver has zero slope"):
        diffmagic.grad(lambda a: final(lambda t, y: a * y, [0.0])[0])(0.7)


def test_what_the_function_stores_comes_from_scipys_calls():
    def loss(a):
        shapes = set()
        end = final(lambda t, y: (shapes.add(np.shape(y)), -a * y)[1], [1.0])[0]
        return end * len(shapes)

    assert diffmagic.grad(loss)(0.7) == pytest.approx(-2 * np.exp(-1.4))
