import re

import numpy as np
import pytest
from scipy import stats


def row(fit, name):
    (found,) = [line.split() for line in repr(fit).splitlines() if line.split()[:1] == [name]]
    return found


def test_digits_follow_the_error(nb):
    nb.run("times, t0 = 2459000.43 + np.random.default_rng(0).normal(0, 0.003, 20), 2459000.0")
    _, start, value, _, error, _ = row(nb.run("%%fit t0\nt0 - times"), "t0")
    assert (start, float(error)) == ("2459000", pytest.approx(stats.sem(nb["times"]), rel=0.01))
    assert abs(float(value) - nb["times"].mean()) < float(error) / 20
    nb.run("t0 = 2459000.0")
    assert float(row(nb.run("%%fit t0\n(t0 - 2459000.43215) ** 2"), "t0")[2]) == pytest.approx(2459000.432, abs=1e-3)


def test_each_entry_has_its_own_status(nb):
    nb.run("w = np.ones(20)")
    fit = nb.run("%%fit w --bounds w=0:18.5\nnp.sum((w - np.arange(20) - 0.25) ** 2)")
    assert [row(fit, f"w[{i}]")[2:] for i in (18, 19)] == [["18.25", "ok"], ["18.5", "bound"]]
    assert [(f.message, f.params) for f in fit.findings] == [("the fit ended with w[19] on a bound", ("w",))]


def test_a_large_array_shows_its_marked_entries(nb):
    nb.run("w = np.ones((10, 10))")
    fit = nb.run("%%fit w --bounds w[3,4]=0:1.5\nnp.sum((w - 2) ** 2)")
    assert row(fit, "w[3,")[1:] == ["4]", "1", "1.5", "bound"]
    assert ".params['w']" in repr(fit)


@pytest.mark.parametrize("flags", ["--estimator smooth", "--estimator score --samples 8 --steps 100", ""])
def test_a_random_loss_is_a_mean(nb, flags):
    nb.run("m, rng = 1.0, np.random.default_rng(0)")
    fit = nb.run(f"%%fit m {flags} {'--seed 0' * bool(flags)}\n(m - 2) ** 2 + 10 * (rng.random() < 0.1)")
    error = float(re.search(r"± (\S+)", repr(fit))[1])
    assert fit.value == pytest.approx((nb["m"] - 2) ** 2 + 1, abs=3 * error) and error < 0.3


def test_other_names_are_said_to_move(nb):
    nb.run("xb = np.ones(3)\nx0, own, unread, prior = xb, xb.copy(), xb, {'head': xb[:2]}")
    fit = nb.run("%%fit xb\nnp.sum((x0 - 2) ** 2 + (xb - own) ** 2) + prior['head'].sum()")
    np.testing.assert_allclose(nb["x0"], [1.25, 1.25, 1.5], rtol=1e-6)
    assert "x0, prior['head'] move with xb" in repr(fit)
    assert "with xb" not in repr(nb.run("%%fit xb\nxb - own"))
