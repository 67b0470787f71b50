"""Minima under limits, against closed forms and differences of the plain program."""

import numpy as np
import pytest
import scipy
from scipy import sparse
from scipy.optimize import (
    Bounds,
    LinearConstraint,
    NonlinearConstraint,
    curve_fit,
    differential_evolution,
    least_squares,
    linprog,
    lsq_linear,
    minimize,
    nnls,
    rosen,
)

import diffmagic
from tests.rules.tester import check

pytestmark = pytest.mark.filterwarnings("error::diffmagic.GradientWarning", "ignore::UserWarning:scipy")
USE = np.array([[1.0, 0.1], [0.2, 2], [3, 2]])
GRID = np.linspace(0, 2, 6)
SHIPPING = np.vstack([np.kron(np.eye(2), np.ones(3)), np.kron(np.ones(2), np.eye(3))])
MATCHING = np.vstack([np.kron(np.eye(3), np.ones(3)), np.kron(np.ones(3), np.eye(3))])
METHODS = ["SLSQP", "trust-constr", "COBYLA"] + ["COBYQA"] * (np.lib.NumpyVersion(scipy.__version__) >= "1.14.0")


def report(result):
    sets = (result.lower, result.upper, result.ineqlin, result.eqlin)
    return result.x, result.fun, result.slack, result.con, result.lower.residual, [each.marginals for each in sets]


def squares(result):
    return result.x, result.fun, result.cost


@pytest.mark.parametrize(
    "expression",
    [
        "report(linprog([-3 * s, -5, t], np.c_[USE, [1, 0, s]], [4, 12, 9 * t], [[s, 0, -1]], [s], (s / 9, 9)))",
        "report(linprog([-t, -5], sparse.csr_array(USE) * s, [4, 12, 18], bounds=[(0, None), (0, 2 * t)]))",
        "rosen(x), rosen([s, t])",
        "nnls(M.T, r), nnls([[1, s], [t, 1], [1, 1]], [1, -2, s])",
        "squares(lsq_linear(M.T, r, (-s / 9, [t, np.inf, s / 7]), 'bvls'))",
    ],
)
def test_programmes(expression):
    check(expression, globals(), single=False)


def distance(x, centre=(2, 1)):
    return (x[0] - centre[0]) ** 2 + (x[1] - centre[1]) ** 2


@pytest.mark.parametrize("method", METHODS)
def test_each_method(method):
    def found(a):
        disc = NonlinearConstraint(lambda x: x @ x, -np.inf, a**2)
        result = minimize(distance, [0.5, 0.5], method=method, constraints=[disc, LinearConstraint([1, 1], -a, 9)])
        return result.x[0] + result.fun

    assert diffmagic.grad(found)(1.7) == pytest.approx(2 / 5**0.5 - 2 * (5**0.5 - 1.7), rel=1e-8)


def under(*constraints, objective=distance, **options):
    return minimize(objective, [0.5, 0.4], constraints=constraints, **{"tol": 1e-12} | options)


def above(func, *args):
    return {"type": "ineq", "fun": func, "args": args}


def equal(func):
    return {"type": "eq", "fun": func}


def changed(a):
    box = Bounds([0, 0], [a, 9])
    box.ub = box.ub / 2
    return under(bounds=box).x[0] + box.residual(np.ones(2))[1][0]


def shipped(costs, supply, demand):
    return linprog(costs, A_eq=SHIPPING, b_eq=np.concatenate([supply, demand]))


def same(a):
    return a


CLOSED_FORMS = [
    (lambda a: under(above(lambda x, b: b - x[0] - x[1], a * a)).x[1], lambda a: (a * a - 1) / 2),
    (lambda a: under(equal(lambda x: [x[0] - a * x[1]])).x[1], lambda a: (2 * a + 1) / (a * a + 1)),
    (lambda a: under(LinearConstraint([[1, -a]], 0, 0)).x[1], lambda a: (2 * a + 1) / (a * a + 1)),
    (lambda a: under(NonlinearConstraint(lambda x: [a * x[0], x[1]], [-9, a], [1, 9])).x.sum(), lambda a: 1 / a + a),
    (lambda a: under(above(lambda x: a - x @ x), objective=np.sum, tol=1e-9).fun, lambda a: -np.sqrt(2 * a)),
    (lambda a: under(above(lambda x: 9 * a - x[0]), bounds=Bounds(0, [a, np.inf])).x[0], same),
    (lambda a: under(bounds=[(a * a, a * a), (None, None)]).fun, lambda a: (a * a - 2) ** 2),
    (lambda a: under(above(lambda x: -x[0]), objective=lambda x: distance(x, (a, 1)), method="BFGS").x[0], same),
    (changed, lambda a: a - 1),
    (lambda a: lsq_linear(sparse.eye(2) * a, [1, 9], Bounds([0, 0], [a, a])).x.sum(), lambda a: 1 / a + a),
    (
        lambda a: least_squares(lambda x: [x[0] - 9, x[1] - x[0] ** 2], [0, 0], bounds=Bounds(-9, [a, 9])).x[1],
        np.square,
    ),
    (lambda a: curve_fit(lambda t, c, d: c + d * t, GRID, 9 * GRID, bounds=(0, [99, a]))[0][0], lambda a: 9 - a),
    (lambda a: nnls(np.eye(2) * a, [1, 2])[1] + a, same),
]


@pytest.mark.parametrize(("found", "exact"), CLOSED_FORMS)
def test_closed_forms(found, exact):
    for derivative in (diffmagic.grad, diffmagic.hessian):
        assert derivative(lambda a: found(a) ** 2)(1.7) == pytest.approx(
            derivative(lambda a: exact(a) ** 2)(1.7), rel=1e-4
        )


def test_multipliers_and_constraint_values():
    def found(a, method):
        return under(above(lambda x: -x[0] - a), equal(lambda x: x[1] - a * a), method=method, tol=1e-9)

    assert diffmagic.grad(lambda a: np.sum(found(a, "trust-constr").v[1]))(1.7) == pytest.approx(-4 * 1.7)
    if "multipliers" in found(1.7, "SLSQP"):
        slopes = diffmagic.jacobian(lambda a: found(a, "SLSQP").multipliers)(1.7)
        np.testing.assert_allclose(slopes, [4 * 1.7, 2])
    options = {"method": "trust-constr", "bounds": [(0, 9)] * 2, "tol": 1e-7}
    loose = diffmagic.grad(lambda a: under(above(lambda x: 9 * a - x[0]), **options).constr[0][0])
    assert loose(1.7) == pytest.approx(9)


def test_weights_that_a_row_holds_at_zero():
    def best(returns):
        rows = [above(lambda w: w), equal(lambda w: sum(w) - 1)]
        return minimize(lambda w: -(w @ returns) / np.sqrt(w @ w), np.ones(4) / 4, constraints=rows, tol=1e-14).x[1]

    slopes = diffmagic.grad(best)(np.array([0.1, 0.2, -0.1, 0.15]))
    np.testing.assert_allclose(slopes, np.array([-0.2, 0.25, 0, -0.2]) / 0.45**2, atol=1e-9)


def test_a_constraint_acts_only_as_often_as_without_a_gradient():
    tried = []

    def loss(a):
        return under(NonlinearConstraint(lambda x: (tried.append(x[0]), a - x @ x)[1], 0, np.inf)).fun

    loss(1.7)
    expected = tried[:]
    tried.clear()
    diffmagic.grad(loss)(1.7)
    assert tried == expected


def test_an_object_from_before_the_run_shares_a_parameter():
    top, radius = np.array([0.3, 9.0]), np.array([0.5])
    box, disc = Bounds(np.zeros(2), top), NonlinearConstraint(lambda x: x @ x, 0, radius)
    grads = diffmagic.gradient(lambda: under(disc, bounds=box).x[1] ** 2, {"top": top, "radius": radius})
    np.testing.assert_allclose([*grads["top"], *grads["radius"]], [-0.6, 0, 1], atol=1e-7)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_units(unit):
    def found(a):
        return lsq_linear(USE / [unit, 1], [9, a, 9], (0, [a * unit, np.inf]), "bvls").x[1]

    assert diffmagic.grad(found)(1.7) == pytest.approx((2 - USE[:, 0] @ USE[:, 1]) / (USE[:, 1] @ USE[:, 1]))


@pytest.mark.parametrize(
    "function",
    [
        lambda a: shipped([a, 3, 5, 4, 2.5, 1], [5, 7], [3, 4, 5]).fun,
        lambda a: shipped([1, 3, 5, 4, 2.5, 1], [5 * a, 7], [3, 5 * a - 1, 5]).x[1],
        lambda a: linprog([a, 3, 5, 4, 2.5, 1, 7, a / 2, 3], A_eq=MATCHING, b_eq=np.ones(6)).fun,
        lambda a: linprog([-1, -1], [[1, 1]], [a]).fun,
        lambda a: linprog([-1, -1, -1], [[1, 1, 0]], [1], bounds=(0, a)).fun,
        lambda a: linprog([-a, -1], [[1, 1], [1, 0], [0, 1]], [2, 1, 1]).fun,
        lambda a: linprog([-1, -2], [[1, 1], [1, 0], [0, 1]], [2 * a, a, a]).x[0],
        lambda a: under(above(lambda x: [a - x[0], 2 * a - 2 * x[0]]), bounds=[(0, a), (0, 9)]).x[0],
        lambda a: under(above(lambda x: [a - x @ x] * 2), tol=1e-10).x[0],
        lambda a: under(above(lambda x: a + 0.3 - x[0])).fun + a,
        lambda a: nnls(USE, a * USE[:, 0])[0][0],
        lambda a: nnls(np.c_[USE, USE[:, 0]], [a, 1, 9])[1],
    ],
)
def test_a_degenerate_minimum_that_has_a_derivative(function):
    assert diffmagic.grad(function)(1.7) == pytest.approx((function(1.7001) - function(1.6999)) / 2e-4, rel=1e-3)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda a: shipped([1, 3, 5, 4, 2.5, 1], [5 * a, 7], [3, 4, 5]).fun, "depend on each other"),
        (lambda a: linprog([-1, -1], [[1, 1], [1, 0], [0, 1]], [2 * a, 1, 1]).fun, "depend on each other"),
        (lambda a: linprog([-a, -1], [[1, 1], [1, 0], [0, 1]], [2, 1, 1]).ineqlin.marginals[0], "not unique"),
        (lambda a: linprog([-a, -1], [[1, 1]], [1]).fun, "tie"),
        (lambda a: linprog([-1, -1], [[1, 1]], [a]).x[0], "not unique"),
        (lambda a: linprog([-1, -1], [[2, 3]], [7 * a], integrality=1).fun, "whole numbers"),
        (lambda a: under(above(lambda x: 2 * a - x[0])).x[0], "just touches"),
        (lambda a: tangent(a), "depend on each other"),
        (lambda a: nnls([[1, 2 * a], [-1, 2]], [3, 3])[0][0], "just touches"),
        (lambda a: linprog([-1, 0], [[1, a - 1], [1, 0]], [1, 1], bounds=[(0, 9), (None, None)]).fun, "depend on"),
        (lambda a: nnls(USE, USE @ [1, a - 1])[0][1], "just touches"),
        (lambda a: nnls(USE, USE @ [1, 1] + [a - 1, 0, 0])[1], "exact"),
        (lambda a: under(above(lambda x: [x[0] - 2, a - x[0]])).x[0], "didn't converge"),
        (lambda a: under(above(lambda x: a - x @ x), objective=rosen, options={"maxiter": 2}).fun, "didn't converge"),
        (lambda a: under(above(lambda x: 9 * a - x @ x), objective=rosen, tol=1).fun, "doesn't solve"),
        (lambda a: differential_evolution(distance, [(0, 1)] * 2, maxiter=1, polish=False, **within(a)).fun, ""),
    ],
)
def test_what_has_no_derivative_is_reported(function, why):
    with pytest.warns(diffmagic.GradientWarning, match=f"(?s)incomplete.*({why})"):
        diffmagic.grad(lambda a: function(a) + a)(1.0)


def tangent(a):
    """Two parabolas that touch at the minimum."""
    both = above(lambda x: x[1] - x[0] ** 2 * np.arange(1, 3))
    return minimize(lambda x: x[1] + (a - 1) * x[0], [0, 0], constraints=both).x[0]


def within(a):
    return {"seed": 0, "constraints": NonlinearConstraint(lambda x: x[0] / a, -9, 0.9)}


def test_only_the_parameter_at_fault_is_named():
    costs, supply = np.array([1, 3, 5, 4, 2.5, 1]), np.array([5.0, 7.0])
    with pytest.warns(diffmagic.GradientWarning):
        grads = diffmagic.gradient(lambda: shipped(costs, supply, [3, 4, 5]).fun, {"costs": costs, "supply": supply})
    np.testing.assert_allclose(grads["costs"], [3, 2, 0, 0, 2, 5], atol=1e-12)
    assert [tuple(finding.params) for finding in grads.findings if finding.kind == "escaped"] == [("supply",)]
