import numpy as np
import pytest

import diffmagic
from tests.notebook import kinds
from tests.rules.tester import check

elementwise = pytest.importorskip("scipy.optimize.elementwise")


def cubic(x, a, b):
    return x**3 + a * x - b


def valley(x, a):
    return np.exp(x) - a * x


SCOPE = {**vars(elementwise), "cubic": cubic, "valley": valley}


@pytest.mark.parametrize(
    "expression",
    [
        "find_root(cubic, (0, 4 * t), args=(s, t)).x, find_root(lambda x: x * x - t, [0, 9]).x",
        "find_root(cubic, (np.zeros((2, 1)), 9), args=(s, p)).x, find_root(cubic, (0, 9), args=[[1, 2], t]).x",
        "find_root(cubic, bracket_root(cubic, 0, args=(s, p)).bracket, args=(s, p)).x",
        "find_root(cubic, bracket_root(cubic, s, args=(s, t)).bracket, args=(np.ones(2), t)).x",
        "bracket_root(cubic, 0.1, args=(s, t)).f_bracket",
        "find_minimum(valley, (-9, 0, 9), args=(p,)).f_x",
    ],
)
def test_solutions(expression):
    check(expression, SCOPE, single=False)


def test_a_minimum_moves():
    def found(a):
        return np.sum(
            elementwise.find_minimum(valley, elementwise.bracket_minimum(valley, 0, args=(a,)).bracket, args=(a,)).x
        )

    a = np.array([0.5, 1.0, 3.0])
    np.testing.assert_allclose(diffmagic.grad(found)(a), 1 / a, 1e-6)
    np.testing.assert_allclose(diffmagic.hessian(found)(a), np.diag(-1 / a**2), 1e-6, 1e-9)


def test_failures_kinks_and_brackets(nb):
    nb.run("from scipy.optimize.elementwise import *\na = np.array([-1.0, 4.0])")
    found = nb.run("%%grad a\nfind_root(lambda x, a: x * x - a, (0, 9), args=(a,)).x[1]")
    np.testing.assert_allclose(found["a"], [0, 0.25])
    assert not kinds(found)
    found = nb.run("%%grad a\nfind_root(lambda x, a: x - a, (-1, 9), args=(a,), maxiter=0).x.sum()")
    assert kinds(found) == ["nonfinite"]
    for cell in (
        "find_root(lambda x, a: x * x - a, (0, 9), args=(a,), maxiter=2).x[1]",
        "find_minimum(lambda x, a: abs(x - a) + x * x / 99, (-9, 0, 9), args=(a,)).x.sum()",
        "bracket_root(lambda x: x - 9, a).bracket[1].sum()",
    ):
        assert "escaped" in kinds(nb.run(f"%%grad a\n{cell} + a.sum()"))
