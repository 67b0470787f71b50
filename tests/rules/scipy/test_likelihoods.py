"""The usual distributions of scipy.stats in recordings for replay."""

import itertools
from functools import partial

import numpy as np
import pytest
import scipy.special as sp
from scipy import stats

import diffmagic
from diffmagic.dispatch.registry import RULES
from diffmagic.rules.scipy._stats_likelihoods import FAMILIES, tail_without_branches, without_branches
from diffmagic.rules.scipy.stats import _standard
from tests.notebook import differences

VARIATES = np.array([-2, -0.5, 0, 0.3, 1, 1.5, 2, 3, 7, 40, np.nan])
SHAPES = [-1, 0, 0.4, 1, 2, 3, 6.5, np.nan]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FAMILIES)
def test_the_formula_is_scipys_at_the_edges_and_beyond(name):
    dist = getattr(stats, name)
    discrete = isinstance(dist, stats.rv_discrete)
    grid = itertools.product(VARIATES, [0, 1], [1] if discrete else [-1, 0, 1, 2], *[SHAPES] * dist.numargs)
    x, loc, scale, *shapes = np.array(list(grid), float).T
    for method in ("pmf", "logpmf") if discrete else ("pdf", "logpdf"):
        want = getattr(dist, method)(x, *shapes, loc, *([] if discrete else [scale]))
        np.testing.assert_allclose(without_branches(name, method, x, loc, scale, *shapes), want, 1e-11, 1e-14)
    for method in ("cdf", "sf", "logcdf", "logsf"):
        want = getattr(dist, method)(x, *shapes, loc, *([] if discrete else [scale]))
        found = tail_without_branches(name, method, partial(_standard, dist, method), x, loc, scale, *shapes)
        np.testing.assert_allclose(found, want, 1e-11, 1e-14, err_msg=method)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("ufunc", [sp.xlogy, sp.xlog1py])
def test_the_formula_for_a_multiple_of_a_logarithm(ufunc):
    x, y = np.array(list(itertools.product([-1, 0, 2, np.nan], [-3, -1, 0, 2, np.inf, np.nan]))).T
    np.testing.assert_allclose(RULES[ufunc].expansion(x, y), ufunc(x, y))
    seen = []
    diffmagic.grad(lambda x: seen.append(RULES[ufunc].expansion(x, y)) or x[0])(x)
    np.testing.assert_allclose(seen[0], ufunc(x, y))


def test_replays_follow_a_moving_support_without_scipy(nb, monkeypatch):
    pytest.importorskip("numba")
    nb.run("from scipy import stats\ny, k = np.linspace(0.1, 3, 9), np.arange(9) % 4\nw = np.array([0.05, 1.0, 0.6])")
    cell = """(
        np.log(stats.expon.pdf(y, w[0], w[1]) + stats.norm(w[0], w[2]).pdf(y)).sum()
        + stats.gamma.logpdf(y, w[1], scale=w[2]).sum() + stats.poisson.logpmf(k, w[1] * y).sum()
        + stats.binom(4, w[2]).logpmf(k).sum() + stats.t.logpdf(y, 3 * w[1], w[0]).sum()
    )"""

    def plain(w):
        return eval(cell, nb.shell.user_ns | {"w": w})

    nb.run(f"%%grad w --quiet --function f --compile\n{cell}")
    assert not nb["f"].grad().findings
    w = np.array([1.1, 2.3, 0.2])
    value, slopes = plain(w), differences(plain, w)
    with monkeypatch.context() as patch:
        patch.setattr(type(stats.gamma), "_logpdf", None)
        found = nb["f"].grad(w=w)
    assert found.value == pytest.approx(value, rel=1e-12)
    np.testing.assert_allclose(found["w"], slopes, rtol=1e-6)
    invalid = nb["f"].grad(w=np.array([1.1, 2.3, 1.2]))
    assert np.isnan(invalid.value)
    assert "nonfinite" in [finding.kind for finding in invalid.findings]


def test_replays_of_censored_data(nb):
    pytest.importorskip("numba")
    nb.run("from scipy import stats\ny, k = np.array([0, 0.4, 1, 2.5, np.inf]), np.arange(5) - 1")
    cell = """np.sum(
        stats.norm(w[0], w[1]).cdf(y) + stats.norm.logcdf(y, w[1], w[2]) + stats.gamma.sf(y, 0.5, scale=w[2])
        + stats.weibull_min.cdf(y, w[1], w[0]) + stats.t.logcdf(y, 4, w[0], w[1]) + stats.uniform.cdf(y, w[0], w[1])
        + stats.poisson.cdf(k, w[1]) + stats.binom.sf(k, 2, w[2]) + stats.laplace.logpdf(k, w[0], w[2])
    )"""

    def plain(w):
        return eval(cell, nb.shell.user_ns | {"w": w})

    nb.run("w = np.array([0.05, 1.1, 0.6])")
    nb.run(f"%%grad w --quiet --function f --compile\nprint(end='ran')\n{cell}")
    assert not nb["f"].grad().findings
    w = np.array([0.7, 2.3, 0.2])
    nb.run(f"found = f.grad(w=np.array({w.tolist()}))")
    found = nb["found"]
    assert "ran" not in nb.printed
    assert found.value == pytest.approx(plain(w), rel=1e-12)
    np.testing.assert_allclose(found["w"], differences(plain, w), rtol=1e-6)
