"""Constraints, bounds from expressions, and training with validation, beside closed forms."""

import numpy as np
import pytest

from tests.notebook import kinds

SETUP = "S = np.array([[1.0, 0.2, 0.1], [0.2, 2.0, 0.3], [0.1, 0.3, 1.5]])\nw = np.full(3, 0.2)"


@pytest.mark.parametrize("flag", ['"w.sum() == 1"', "w.sum() >= 1", "'1 <= total <= 2'", "(total==1)"])
@pytest.mark.parametrize("unit", [1, 1e-9])
def test_least_variance(nb, flag, unit):
    nb.run(SETUP)
    result = nb.run(f"%%fit w --subject-to {flag}\ntotal = w.sum()\n{unit} * w @ S @ w")
    way = np.linalg.solve(nb["S"], np.ones(3))
    np.testing.assert_allclose(nb["w"], way / way.sum(), rtol=1e-6)
    assert result.converged and kinds(result) == [] and f"{2 * unit / way.sum():.4g}" in repr(result)


def test_an_array_of_constraints_and_one_with_slack(nb):
    nb.run(SETUP)
    result = nb.run('%%fit w --subject-to "np.diff(w) >= 0" --subject-to "w @ w <= 100"\nw - [1, 3, 2]')
    np.testing.assert_allclose(nb["w"], [1, 2.5, 2.5], rtol=1e-6)
    assert "86.5" in repr(result) and result.dof == 1
    np.testing.assert_allclose(result.covariance, 0.5 * np.array([[1, 0, 0], [0, 0.5, 0.5], [0, 0.5, 0.5]]), atol=1e-6)


def test_errors_on_a_curved_constraint(nb):
    nb.run("x, y = 0.6, 0.8")
    result = nb.run('%%fit x y --errors --subject-to "x**2 + y**2 == 1"\n((x - 4) ** 2 + y**2) / 2')
    assert result.stderr["y"] == pytest.approx(0.5, rel=1e-4)  # the loss is -4 cos(angle)


def test_thousands_of_parameters_under_a_budget(nb):
    nb.run("load = 1 + 30 * np.sin(np.linspace(0, 9, 3000)) ** 2\nx = np.full(3000, 0.3)")
    result = nb.run('%%fit x --subject-to "x.mean() <= 0.4" --bounds x=0.01:\nnp.mean(load / x)')
    np.testing.assert_allclose(nb["x"], 0.4 * nb["load"] ** 0.5 / np.mean(nb["load"] ** 0.5), rtol=1e-3)
    assert result.converged and nb["x"].mean() <= 0.4 + 1e-7


@pytest.mark.parametrize(
    ("start", "flags", "cell", "least"),
    [
        ("np.full(4, 0.25)", "--maximize --subject-to w.sum()==1 --bounds w=0:1", "w @ w", 1),
        ("np.ones(2)", "--subject-to w@w==1", "2 * w @ w + 2 * w[0] * w[1]", 1),
        ("np.zeros(2)", "--subject-to w.sum()==1", "w[0] ** 2 + 3 * w[1] ** 2", 0.75),
        ("np.full(2, 100.0)", "--subject-to w.sum()>=1", "np.exp(w[0] / 2) - w[0] / 2 + (w[1] - 3) ** 2", 1),
        ("np.zeros(2)", "--subject-to w<=[1,np.inf]", "np.sum((w - 3) ** 2)", 4),
        (
            "np.array([1, -3.0])",
            "--subject-to w[0]<=10",
            "w[0] * np.exp(-w[1] * np.arange(5)) - 0.5 ** np.arange(5)",
            0,
        ),
    ],
)
def test_poor_and_symmetric_starts(nb, start, flags, cell, least):
    nb.run(f"w = {start}")
    result = nb.run(f"%%fit w {flags}\n{cell}")
    assert result.value == pytest.approx(least, abs=1e-6) and result.converged and set(kinds(result)) <= {"bound"}


def test_constraints_that_cannot_be_met(nb):
    nb.run(SETUP)
    result = nb.run('%%fit w --subject-to "w.sum() >= 4" --bounds w=0:1\nw @ S @ w')
    assert not result.converged and "w.sum() >= 4 is off by 1" in repr(result)


def test_bounds_from_arrays(nb):
    nb.run(SETUP + "\ntops = [0.1, 5, 0.5]")
    result = nb.run("%%fit w --bounds w=-max(tops[:2]):tops\nw - [1, -9, 0.3]")
    np.testing.assert_allclose(nb["w"], [0.1, -5, 0.3], rtol=1e-6)
    assert "began outside --bounds" in repr(result)
    result.undo()
    assert np.all(nb["w"] == 0.2)


def test_validation_keeps_the_best_epoch(nb):
    nb.run("a, batches = 0.0, [9.0, 10.0, 11.0]")
    result = nb.run("%%fit a --over y=batches --epochs 20 --lr 0.3 --validate abs(a - 3)\n(a - y) ** 2")
    steps, losses = np.transpose(result._validation)
    assert len(result.history) == 60 and list(steps) == list(range(3, 61, 3))
    assert abs(nb["a"] - 3) == pytest.approx(losses.min()) and losses.min() < 0.5 < 3 < losses[-1]
    assert [line.get_label() for line in result.plot().axes[0].lines] == ["training batch", "validation"]


@pytest.mark.parametrize("y", ["[2.1, 3.9, 6.2, 7.8]", "1.99 * t"])
@pytest.mark.parametrize(("flag", "best"), [("k <= 1.2", 1.2), ("k**2 == 9", 3), ("k >= 500", 500)])
def test_a_start_at_the_free_optimum(nb, y, flag, best):
    nb.run(f"k, t = 1.0, np.arange(1.0, 5)\ny = np.array({y})")
    nb.run("%%fit k\nk * t - y")
    result = nb.run(f'%%fit k --subject-to "{flag}"\nk * t - y')
    assert result.converged and nb["k"] == pytest.approx(best)
