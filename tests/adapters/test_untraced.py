"""Objects of the adapters work where nothing is recorded: after their run, and while a solver calls back."""

import numpy as np
import pytest
from scipy import optimize, sparse

import diffmagic
from diffmagic.dispatch.effects import untraced

pd = pytest.importorskip("pandas")
DATA = pd.Series([1.0, 2.0])


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda x: np.polynomial.Polynomial(x), lambda p: p.trim().coef.sum()),
        (lambda x: np.poly1d(x), lambda p: p(np.poly1d([1.0, 0.0]))(2.0)),
        (lambda x: sparse.csr_matrix(np.diag(x)).sum(0), lambda m: m.max() + m.real[0, 0]),
        (lambda x: iter(pd.Series(x)), sum),
        (lambda x: pd.Series(x), lambda s: s.sample(2, weights=[1, 1]).sum()),
    ],
)
def test_outside_the_recording(make, use):
    x, kept = np.array([0.5, 1.5]), []

    def loss(x):
        early, late = make(x), make(x)
        kept.extend([untraced(lambda: use(early)), late])
        return np.sum(x)

    diffmagic.grad(loss)(x)
    assert kept[0] == use(kept[1]) == use(make(x))


def test_a_loop_over_a_series_in_a_solvers_callback():
    def root(a):
        return optimize.brentq(lambda x: x * sum(value for value in DATA) - a, 0, 5)

    assert diffmagic.grad(root)(2.0) == pytest.approx(1 / 3)
