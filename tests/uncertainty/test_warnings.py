"""An error that may be wrong says so, and one that is right stays quiet."""

import numpy as np
import pytest

from tests.notebook import kinds

SETUP = """
import diffmagic
zero, naught, x, y, n, pi, t = 0.0, 0.0, 1.0, 2.5, 3, np.pi, np.arange(4.0)
rng, made = np.random.default_rng(0), 2 * x
"""
FIT = "t, a, b, k = np.linspace(0, 4, 20), 1.0, 1.0, 1.0\ny = 2 * np.exp(-0.7 * t) + 0.01 * np.sin(9 * t)"


@pytest.mark.parametrize(
    ("line", "body", "kind"),
    [
        ("x=0.1", "np.floor(1.5 * x) + y", "discrete"),
        ("n=0.5", "y + len(range(n))", "integer"),
        ("x=0.1", "float(str(x)) + x", "escaped"),
        ("x=0.1", "made + x", "upstream"),
        ("x=0.1", "diffmagic.stop_gradient(x) + y", "stopped"),
        ("x=0.1", "rng.poisson(x) + y", "sampled"),
    ],
)
def test_a_lost_slope_makes_the_error_incomplete(nb, line, body, kind):
    nb.run(SETUP)
    u = nb.run(f"%%uncertainty {line} y=0.1\n{body} + y")
    assert kinds(u) == [kind] and np.isnan(u.shares[line[0]])
    assert "incomplete" in repr(u) and "--estimator" not in repr(u)
    nb.run(f"%%uncertainty {line} y=0.1 --quiet\n{body} + y")
    assert "the error leaves out" in nb.printed


@pytest.mark.parametrize(
    ("line", "body", "warns"),
    [
        ("zero=0.1", "np.cos(zero)", True),
        ("pi=0.1", "1 + np.cos(pi)", True),
        ("zero=0.1", "abs(zero)", True),
        ("zero=1 naught=1", "zero * naught", True),
        ("zero=1 naught=1", "zero**2 - naught**2", True),
        ("zero=1 y=0.01", "zero**2 + y", True),
        ("zero=1 y=0.01", "{'a': zero**2 + y, 'b': zero}", True),
        ("x=0.3", "(t - x) ** 2", True),
        ("y=1", "y, np.floor(y)", True),
        ("zero=1", "zero**2 + np.random.default_rng().normal()", True),
        ("zero=0.01 y=1", "zero**2 + y", False),
        ("x=0.1", "x * t", False),
        ("x=0.1", "x - x", False),
        ("x=0.1", "np.sin(x) ** 2 + np.cos(x) ** 2", False),
        ("x=0.1", "np.maximum(x, 5)", False),
        ("x=0.1", "x * t + rng.normal()", False),
    ],
)
def test_a_zero_slope(nb, line, body, warns):
    nb.run(SETUP)
    assert kinds(nb.run(f"%%uncertainty {line}\n{body}")) == ["nonlinear"] * warns


@pytest.mark.parametrize(
    ("line", "body", "warns"),
    [
        ("x=1", "np.exp(x)", True),
        ("x=0.4", "1 / x", True),
        ("x=1", "np.tanh(3 * (x - 1))", True),
        ("zero=0.1", "zero**2", True),
        ("x=0.5", "math.sqrt(x)", True),
        ("x=0.5", "np.log(x)", True),
        ("x=0.3", "x + 5 * (x > 1.3)", True),
        ("x=0.05", "np.exp(x) * t", False),
        ("x=3% y=3%", "x / y", False),
        ("x=1e-15", "x * 3 + 7", False),
        ("x=1", "x + rng.normal()", False),
    ],
)
def test_sampling(nb, line, body, warns):
    nb.run(SETUP)
    assert kinds(nb.run(f"%%uncertainty {line} --samples 400 --seed 0\n{body}")) == ["nonlinear"] * warns


def test_few_samples_raise_no_false_alarm(nb):
    nb.run(SETUP)
    for seed in range(30):
        assert not nb.run(f"%%uncertainty x=2% y=2% --samples 4 --seed {seed}\nx * y**t").findings


def test_samples_have_the_lognormal_spread_and_repeat(nb):
    nb.run(SETUP)
    first, second = (nb.run("%%uncertainty zero=0.5 --samples 2000 --seed 3\nnp.exp(zero)") for _ in range(2))
    assert repr(first) == repr(second)
    assert first._budget.sampled.mean[0] == pytest.approx(np.exp(0.125), rel=0.04)
    assert first._budget.sampled.deviation[0] == pytest.approx(np.sqrt(np.exp(0.5) - np.exp(0.25)), rel=0.1)


def test_a_cell_that_cannot_be_repeated(nb):
    nb.run(SETUP + "items = iter(range(9))")
    assert kinds(nb.run("%%uncertainty x=1 --samples 9\nx + np.random.default_rng().normal()")) == ["mismatch"]
    assert "iterator" in str(nb.error("%%uncertainty x=1 --samples 9\nx + next(items)"))
    assert kinds(nb.run("%%uncertainty zero=1\nzero**2 + next(items)")) == ["nonlinear"]
    assert next(nb["items"]) == 1


def test_missing_data_and_unused_inputs(nb):
    nb.run(SETUP)
    u = nb.run("%%uncertainty x=1\nx * np.array([2, np.nan])")
    assert kinds(u) == ["nonfinite"] and u.stderr[0] == 2 and np.isnan(u.stderr[1])
    assert kinds(nb.run("%%uncertainty x=1 y=1\n2 * y")) == ["unused"]


def test_upstream_and_constant(nb):
    nb.run(SETUP)
    followed = nb.run("%%uncertainty x=0.1 --upstream --samples 20\nmade + x")
    held = nb.run("%%uncertainty x=0.1 --constant made\nmade + x")
    assert (followed.stderr, held.stderr) == pytest.approx((0.3, 0.1))
    assert not followed.findings and not held.findings and nb["made"] == 2
    assert "ran again" in repr(followed)


def test_a_fit_with_further_inputs_and_moved_values(nb):
    nb.run(FIT)
    fit = nb.run("%%fit a k\na * np.exp(-k * t) - y")
    u = nb.run("%%uncertainty --from fit b=1%\nk * b")
    assert u.stderr == pytest.approx(np.hypot(fit.stderr["k"], nb["k"] / 100)) and not kinds(u)
    assert "from the fit" in str(nb.error("%%uncertainty --from fit k=1\nk"))
    fit.undo()
    u = nb.run("%%uncertainty --from fit\na * k")
    assert kinds(u) == ["mismatch"] and u.findings[0].params == ("a", "k")


def test_what_a_fit_left_undetermined(nb):
    nb.run(FIT)
    fit = nb.run("%%fit a b k\na * b * np.exp(-k * t) - y")
    u = nb.run("%%uncertainty --from fit\n2 * k")
    assert u.stderr == pytest.approx(2 * fit.stderr["k"]) and not kinds(u)
    u = nb.run("%%uncertainty --from fit --samples 20\na + k, k")
    assert kinds(u) == ["undetermined"] and u.stderr == (np.inf, pytest.approx(fit.stderr["k"]))
    assert u.covariance[0, 0] == np.inf and np.isnan(u.covariance[0, 1])
    assert u.plot().axes and "inf" in repr(u)
    assert nb.run("%%uncertainty --from fit a=0.5\na").stderr == 0.5


def test_a_doubtful_fit(nb):
    nb.run(FIT)
    nb.run("%%fit a k --bounds k=1:2\na * np.exp(-k * t) - y")
    assert "bound" in kinds(nb.run("%%uncertainty --from fit\na * k"))
    nb.run("%%fit a k\nnp.sum((a * np.exp(-k * t) - y) ** 2)")
    assert "has no covariance" in str(nb.error("%%uncertainty --from fit\na"))


def test_what_a_container_passes_over(nb):
    nb.run("import types\nm = types.SimpleNamespace(k=2.0, mass=3, name='spring')")
    u = nb.run("%%uncertainty m=1%\nm.k / m.mass")
    assert kinds(u) == ["skipped"] and "m.mass=SIGMA" in u.findings[0].hint
    assert not nb.run("%%uncertainty m=1% m.mass=0\nm.k / m.mass").findings
    nb.run("import pandas as pd\np = {'k': 2.0, 'more': {'i': pd.Index([1.0, 2.0])}}")
    assert "p['more']['i']" in nb.run("%%uncertainty p=1%\np['k']").findings[0].message
