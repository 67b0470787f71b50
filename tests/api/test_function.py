import numpy as np
import pytest
from scipy.optimize import minimize

from diffmagic import DiffmagicError, GradientWarning
from tests.notebook import kinds


def test_overrides_reach_aliases_and_change_nothing(nb):
    setup = "W, b, log, buffer = np.eye(2), 1, [], np.zeros(2)\ntied = W.T\ndef layer(W=W): return W"
    nb.grad(setup, "W b --function f", "log.append(b)\nbuffer += b\nh = layer()[0, 1] * tied[1, 0]\nh + buffer[0] * b")
    f, h = nb["f"], nb["h"]
    assert f(W=[[0, 3], [0, 0]], b=2.0) == 9 + 3 * 2
    assert f.grad(W=np.full((2, 2), 3.0))["W"].tolist() == [[0, 6], [0, 0]]
    assert (nb["W"].tolist(), nb["b"], nb["log"], nb["buffer"].tolist()) == ([[1, 0], [0, 1]], 1, [1], [1, 1])
    assert nb["h"] is h
    with pytest.raises(DiffmagicError, match="c is not a parameter"):
        f(c=1)


def test_whole_number_arrays_take_real_values(nb):
    nb.grad("w = np.array([1, 2])\nheld = [w]", "w --function f", "np.sum(w * held[0])")
    assert nb["f"].grad(w=[0.5, 1.5])["w"].tolist() == [1, 3]
    assert nb["held"][0] is nb["w"]


def test_flat_layout(nb):
    body = "abs(p['z'] - (1 + 2j)) ** 2 + np.sum((p['w'] - [3, 4]) ** 2) + p['z'].real * p['w'][0]"
    nb.grad("p = {'z': 1j, 'w': np.array([1.0, 2.0])}", "p --function f", body)
    f, hessian = nb["f"], np.array([[2, 0, 1, 0], [0, 2, 0, 0], [1, 0, 2, 0], [0, 0, 0, 2]])
    assert f.x0.tolist() == [0, 1, 1, 2]
    np.testing.assert_allclose(f.hessian(), hessian)
    np.testing.assert_allclose(f.hvp([1, 2, 3, 4]), hessian @ [1, 2, 3, 4])
    best = f.unflatten(minimize(f.flat, f.x0, jac=True).x)
    assert best["p"]["z"] == pytest.approx(-2 / 3 + 2j, abs=1e-4)
    assert f(**best) < f()


def test_bare_numbers_come_with_warnings(nb):
    nb.grad("a, b = 1.0, 2.0", "a b --function f", "a ** 2")
    with pytest.warns(GradientWarning, match="no gradient for b"):
        assert nb["f"].flat([3, 1])[1].tolist() == [6, 0]


def test_jacobian(nb):
    grads = nb.grad("w = np.array([1.0, 2.0])", "w --jacobian --function f", "np.outer(w, [1, 2, 3])")
    assert grads["w"].shape == (2, 3, 2)
    assert nb["f"].grad()["w"][1, :, 1].tolist() == [1, 2, 3]


def test_check_leaves_the_state_of_one_run(nb):
    setup = "w, rng, log, total = np.ones(20), np.random.default_rng(0), [], np.zeros(1)"
    body = "print('once')\nlog.append(1)\ntotal += 1\nw = w * 2\nnp.sum(np.sin(w) * rng.normal(size=20))"
    grads = nb.grad(setup, "w --check", body)
    assert (kinds(grads), nb.printed.count("once"), nb["log"], nb["total"][0], nb["w"][0]) == ([], 1, [1], 1, 2)
    assert "ok, rebound, checked" in repr(grads)
    assert nb["rng"].normal() == np.random.default_rng(0).normal(size=21)[-1]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("a * stop_gradient(a)", "finite differences give 4"),
        ("a * np.random.default_rng().normal()", "second run"),
        ("a * next(counter)", "can't be rewound"),
    ],
)
def test_check_disagrees(nb, body, words):
    grads = nb.grad("from diffmagic import stop_gradient\na, counter = 2.0, iter(range(1, 9))", "a --check", body)
    assert kinds(grads) == ["mismatch"]
    assert words in str(grads.findings[0])


def test_state_on_one_branch_is_a_parameter_on_another(nb):
    nb.run("p = {'a': 1.0, 'b': 2.0}")
    nb.run("%%grad p --function f\nif p['b'] > 1:\n    p['a'] = 3.0\np['a'] * p['b']")
    other = {"a": 5.0, "b": 0.5}
    assert (nb["f"](p=other), nb["f"].grad(p=other)["p"]) == (2.5, {"a": 0.5, "b": 5})
    assert list(nb["f"].grad()) == ["p['b']"]


def test_a_leaf_that_is_the_loss_is_no_state(nb):
    assert nb.grad("p = {'a': 1.0}", "p", "x = p['a']\np['a'] = 0.0\nx")["p['a']"] == 1


def test_parts_of_an_array(nb):
    grads = nb.grad("theta = np.arange(4.0)", "theta[2:] --function f", "theta @ theta")
    values = nb["f"].unflatten([7, 8])
    assert (grads["theta"].tolist(), values["theta"].tolist(), nb["f"](**values)) == ([0, 0, 4, 6], [0, 1, 7, 8], 114)


def test_bounds_with_an_ellipsis(nb):
    nb.run("W = np.zeros((2, 2))")
    nb.run("%%fit W --bounds W[...,0]=-1:1\nnp.sum((W - 3) ** 2)")
    np.testing.assert_allclose(nb["W"], [[1, 3], [1, 3]], atol=1e-6)


def test_the_table_keeps_the_values_of_its_run(nb):
    grads = nb.grad("W = np.ones(2)", "W", "W @ W")
    before = repr(grads)
    nb.run("W -= 5")
    assert repr(grads) == before


def test_a_warning_points_at_the_caller(nb):
    nb.grad("a = 0.0", "a --function f", "abs(a) + a * a")
    with pytest.warns(UserWarning, match="kink") as caught:
        nb["f"].hessian()
    assert {warning.filename for warning in caught} == {__file__}
