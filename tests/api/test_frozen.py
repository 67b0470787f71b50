import pickle
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest
from scipy import optimize
from scipy.sparse.linalg import lsqr

from diffmagic import DiffmagicError, GradientWarning

ROSENBROCK = """
    x, steep, log = np.array([-1.2, 1.0, 0.5]), 100.0, []
    head = x[:-1]
    class Valley:
        def depth(self):
            log.append(1)
            return np.sum(steep * (x[1:] - head**2) ** 2 + (1 - head) ** 2)
    valley = Valley()
"""
AT, V = np.array([0.3, -0.4, 2.0]), np.array([1.0, 2.0, -1.0])


@pytest.mark.parametrize("flags", ["", "--compile"])
def test_it_has_scipys_signatures(nb, flags):
    if "--compile" in flags:
        pytest.importorskip("llvmlite")
    nb.grad(ROSENBROCK, f"x --function f {flags}", "valley.depth()")
    g = nb["f"].freeze()
    for x in (AT, 2 * AT, 3 * AT):
        assert g(x) == pytest.approx(optimize.rosen(x))
        assert np.allclose(g.jac(x), optimize.rosen_der(x))
    assert np.allclose(g.hess(AT), optimize.rosen_hess(AT))
    assert np.allclose(g.hessp(AT, V), optimize.rosen_hess_prod(AT, V))
    assert np.allclose(g.linearize(AT) @ V, [optimize.rosen_der(AT) @ V])
    assert np.allclose(g.linearize(AT).T @ [2.0], 2 * optimize.rosen_der(AT))
    best = optimize.minimize(g, g.x0, jac=g.jac, hessp=g.hessp, method="trust-krylov").x
    assert np.allclose(g.unflatten(best)["x"], 1, atol=1e-3)


def test_it_and_the_notebook_leave_each_other_alone(nb):
    nb.grad(ROSENBROCK, "x --function f", "valley.depth()")
    g, method = nb["f"].freeze(), nb["Valley"].depth
    again = pickle.loads(pickle.dumps(g))
    assert nb["Valley"].depth is method
    nb.run("x[:] = 7\nsteep = 0.0\nValley.depth = None")
    for each in (g, again):
        assert np.allclose(each.jac(AT), optimize.rosen_der(AT))
        assert list(each.x0) == [-1.2, 1, 0.5]
    assert (list(nb["x"]), nb["log"]) == ([7, 7, 7], [1])


def test_it_works_in_another_process(nb):
    nb.grad(ROSENBROCK, "x --function f", "valley.depth()")
    script = "import pickle, sys; g, x = pickle.load(sys.stdin.buffer); print(*g.jac(x))"
    sent = cloudpickle.dumps((nb["f"].freeze(), AT))
    done = subprocess.run([sys.executable, "-c", script], input=sent, capture_output=True, check=True)
    assert np.allclose(list(map(float, done.stdout.split())), optimize.rosen_der(AT))


def test_residuals_and_their_linear_operator(nb):
    setup = "t = np.linspace(0, 1, 6).reshape(2, 3)\np = {'a': 1, 'z': np.array([0.5 + 1j])}"
    nb.grad(setup, "p --jacobian --function f", "p['a'] * np.exp(p['z'].real * t) + p['z'].imag * t**2 - t")
    g, t = nb["f"].freeze(), nb["t"].ravel()
    want = np.stack([np.exp(AT[1] * t), AT[0] * t * np.exp(AT[1] * t), t**2], 1)
    operator = g.linearize(AT)
    assert (g(AT).shape, operator.shape) == ((6,), (6, 3))
    for found in (g.jac(AT), operator @ np.eye(3), (operator.T @ np.eye(6)).T):
        assert np.allclose(found, want)
    assert np.allclose(lsqr(operator, want @ V, atol=1e-12, btol=1e-12)[0], V)


def test_each_call_draws_the_same_numbers_and_none_of_the_notebooks(nb):
    nb.grad("w, rng = 1.0, np.random.default_rng(0)", "w --function f", "w * (rng.normal() + np.random.normal())")
    g, before = nb["f"].freeze(), pickle.dumps((nb["rng"], np.random.get_state()))
    assert g([1.0]) == g([1.0]) == pytest.approx(g.jac([5.0])[0])
    assert pickle.dumps((nb["rng"], np.random.get_state())) == before


def test_batches_and_tables_are_copied(nb):
    pytest.importorskip("pandas")
    setup = "import pandas as pd\nw, rows = pd.Series({'a': 2.0}), [1.0, 3.0]"
    nb.grad(setup, "w --over row=rows --function f", "row * w['a'] ** 2")
    g = nb["f"].freeze()
    nb.run("rows.clear()")
    assert (g([3]), list(g.jac([3])), list(g.linearize([3]) @ [1])) == (36, [24], [24])
    assert g.unflatten([3])["w"].to_dict() == {"a": 3}


def test_a_missing_gradient_is_announced(nb):
    nb.grad("a, b = 1.0, 2.0", "a b --function f", "a * (b > 0)")
    g = nb["f"].freeze()
    for ask in (g.jac, lambda x: g.linearize(x) @ x, lambda x: g.linearize(x).T @ [1]):
        with pytest.warns(GradientWarning):
            ask(g.x0)


@pytest.mark.parametrize(("thing", "words"), [("threading.Lock()", "reads thing"), ("iter([1])", "use up")])
def test_what_cannot_be_frozen(nb, thing, words):
    nb.grad(f"import threading\na, thing = 1.0, {thing}", "a --function f", "thing\na * 2")
    with pytest.raises(DiffmagicError, match=words):
        nb["f"].freeze()
