"""Data as it comes: gaps, weights, blocks, known noise and outliers, beside SciPy on the cleaned data."""

import numpy as np
import pytest
from IPython.core.error import UsageError
from scipy import optimize, stats

import diffmagic
from tests.notebook import kinds

SETUP = """
import pandas as pd
t = np.linspace(0, 4, 30)
y = 3 * np.exp(-0.7 * t) + np.random.default_rng(0).normal(0, 0.05, 30)
good, sigma, a, k = np.arange(30) % 3 > 0, np.linspace(0.05, 0.1, 30), 1, 1
gappy, late = np.where(good, y, np.nan), np.where(good, t, np.nan)
C = 0.05**2 * 0.6 ** abs(np.subtract.outer(np.arange(30), np.arange(30)))
"""
MODEL = "a * np.exp(-k * t)"


def fit(nb, flags, cell):
    nb.run(SETUP)
    return nb.run(f"%%fit a k {flags}\n{cell}")


def assert_like_scipy(result, t, y, sigma=None):
    values, covariance = optimize.curve_fit(
        lambda t, a, k: a * np.exp(-k * t), t, y, [1, 1], sigma, absolute_sigma=sigma is not None
    )
    np.testing.assert_allclose(list(result.params.values()), values, rtol=1e-6)
    np.testing.assert_allclose(result.covariance, covariance, rtol=1e-4)
    assert result.dof == len(t) - 2


@pytest.mark.parametrize("flags", ["--no-compile", "--compile"])
@pytest.mark.parametrize(
    "cell",
    [
        f"{MODEL} - gappy",
        "a * np.exp(-k * late) - y",
        f"good * ({MODEL} - y)",
        f"np.where(np.isnan(gappy), 0, {MODEL} - gappy)",
        f"({MODEL} - y) / np.where(good, 1, np.inf)",
        f"{MODEL} - pd.Series(gappy)",
        f"r = {MODEL} - gappy\n[r[:7], r[7:]]",
        f"r = {MODEL} - gappy\n{{'early': r[:15], 'late': (r[15:29], r[29])}}",
    ],
)
def test_gaps_are_no_degrees_of_freedom(nb, cell, flags):
    result = fit(nb, flags, cell)
    assert_like_scipy(result, nb["t"][nb["good"]], nb["y"][nb["good"]])
    assert [(f.kind, f.severity) for f in result.findings] == [("missing", "note")]
    assert np.array_equal(np.isnan(result.residuals).ravel(), ~nb["good"])


@pytest.mark.parametrize("data", ["y", "gappy"])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_from_the_model_is_an_error(nb, data):
    nb.run(SETUP)
    error = nb.error(f"%%fit a k\na * np.sqrt(3 * k - t - 0 * {data}) - y")
    assert error.finding.kind == "nonfinite" and (nb["a"], nb["k"]) == (1, 1)


def test_gaps_that_move_are_an_error(nb):
    nb.run(SETUP)
    assert "depend on the parameters" in str(nb.error(f"%%fit a k\nnp.where(t < a, {MODEL} - y, np.nan)"))
    assert (nb["a"], nb["k"]) == (1, 1)


@pytest.mark.parametrize(
    ("noise", "cell", "known"),
    [
        ("sigma", f"{MODEL} - gappy", "sigma[good]"),
        ("2 * sigma", f"{MODEL} - gappy", "2 * sigma[good]"),
        ('"np.where(good, sigma, np.inf)"', f"{MODEL} - y", "sigma[good]"),
        ("1", f"({MODEL} - gappy) / sigma", "sigma[good]"),
        ("C", f"{MODEL} - gappy", "C[good][:, good]"),
        ("[1, sigma[9:]]", f"r = {MODEL} - gappy\nr[:9], r[9:]", "np.r_[np.ones(9), sigma[9:]][good]"),
    ],
)
def test_known_noise(nb, noise, cell, known):
    result = fit(nb, f"--noise {noise}", cell)
    assert_like_scipy(result, nb["t"][nb["good"]], nb["y"][nb["good"]], nb.run(known))
    assert result.aic == pytest.approx(result.chi2 + 4) and "18 degrees of freedom" in repr(result)


def test_noise_goes_by_label(nb):
    nb.run(SETUP + "table = pd.DataFrame({'t': t, 'y': y, 's': sigma})\nsome = table.sort_values('y')[:20]")
    result = nb.run("%%fit a k --noise table.s\na * np.exp(-k * some.t) - some.y")
    assert_like_scipy(result, nb["some"].t, nb["some"].y, nb["some"].s)


def test_a_complex_gap_has_no_imaginary_part(nb):
    result = fit(nb, "", "a / (1 + 1j * k * t) - np.where(good, 3 / (1 + 0.7j * t), np.nan)")
    assert (nb["a"], nb["k"], result.dof) == pytest.approx((3, 0.7, 38))


def test_complex_residuals(nb):
    result = fit(nb, "", f"{MODEL} * (1 + 1j) - (y + 1j * y * 1.01)")
    assert_like_scipy(result, np.r_[nb["t"], nb["t"]], np.r_[nb["y"], 1.01 * nb["y"]])


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy"])
@pytest.mark.parametrize("method", ["lsq", "lbfgs"])
def test_robust_losses(nb, loss, method):
    result = fit(nb, f"--noise 0.05 --robust {loss} --method {method}", f"{MODEL} - y - 3 * (t == t[9])")
    t, y = nb["t"], nb["y"] + 3 * (np.arange(30) == 9)
    found = optimize.least_squares(lambda p: (p[0] * np.exp(-p[1] * t) - y) / 0.05, [3, 0.7], loss=loss, ftol=1e-14)
    np.testing.assert_allclose(list(result.params.values()), found.x, rtol=1e-5)
    assert result.value == pytest.approx(2 * found.cost)
    assert method == "lbfgs" or 0.015 < result.stderr["a"] < 0.04  # 0.027 without the outlier


@pytest.mark.parametrize(
    ("flags", "cell", "cause"),
    [
        ("--noise sigma[1:]", f"{MODEL} - y", "shape (29,)"),
        ("--noise -sigma", f"{MODEL} - y", "must be positive"),
        ("--noise C-0.01", f"{MODEL} - y", "positive definite"),
        ("--noise np.triu(C)", f"{MODEL} - y", "symmetric"),
        ("--noise sigm", f"{MODEL} - y", "'sigm' is not defined"),
        ("--noise pd", f"{MODEL} - y", "must be numbers"),
        ("--noise 1", "a * k", "array of residuals"),
        ("--bounds k=0:t", f"{MODEL} - y", "suit its shape"),
        ("--bounds k=0:top", f"{MODEL} - y", "'top' is not defined"),
        ('--subject-to "a + b <= 1"', f"{MODEL} - y", "'b' is not defined"),
        ('--subject-to "a + k"', f"{MODEL} - y", "needs a comparison"),
        ("--epochs 3", f"{MODEL} - y", "without --over"),
    ],
)
def test_bad_input_names_its_cause(nb, flags, cell, cause):
    nb.run(SETUP)
    error = nb.error(f"%%fit a k {flags}\n{cell}")
    assert isinstance(error, diffmagic.DiffmagicError | UsageError) and cause in str(error)
    assert (nb["a"], nb["k"]) == (1, 1) and type(nb["a"]) is int


@pytest.mark.parametrize(
    ("flags", "cell", "suspect"),
    [
        ("", f"{MODEL} - y[:, None]", True),
        ("", f"np.mean(({MODEL} - y[:, None]) ** 2)", True),
        ("", f"({MODEL} - y) ** 2 / sigma", True),
        ("--errors", f"np.sum(np.square({MODEL} - y))", True),
        ("--errors", "np.log(1 + k * k) + (a - y) ** 2", True),
        ("--errors", f"r = ({MODEL} - y) / sigma\nr @ r", True),
        ("", f"{MODEL} - np.tile(y, (30, 1))", False),
        ("", "(a - k * t) ** 2 - y", False),
        ("--errors", f"0.5 * np.sum((({MODEL} - y) / sigma) ** 2)", False),
        ("--errors", f"np.sum(({MODEL} - y) ** 2 / (2 * sigma**2))", False),
    ],
)
def test_suspect_cells(nb, flags, cell, suspect):
    assert ("suspect" in [f.kind for f in fit(nb, flags, cell).findings if f.severity == "warning"]) is suspect


@pytest.mark.parametrize("cell", ["np.sum(({}) ** 2)", "{}"])
def test_a_saddle_is_left(nb, cell):
    nb.run("t = np.linspace(0, 8, 80)\ny = 2 * np.exp(-0.3 * t) + 3 * np.exp(-3 * t)\na = k = b = q = 1.0")
    result = nb.run("%%fit a k b q\n" + cell.format("a * np.exp(-k * t) + b * np.exp(-q * t) - y"))
    np.testing.assert_allclose(sorted(result.params.values()), [0.3, 2, 3, 3], rtol=1e-4)


def test_a_plateau_is_undetermined_but_a_zero_is_not(nb):
    nb.run(SETUP + "t = t + 2\nfast, shift = 12.0, 0.1\ny[0] += 0.3")
    result = nb.run("%%fit a k fast\na * (np.exp(-k * t) - np.exp(-fast * t)) - y")
    assert ("undetermined", ("fast",)) in [(f.kind, f.params) for f in result.findings]
    assert kinds(nb.run("%%fit shift\nshift - (y - y.mean())")) == []


def test_levels_are_exact_after_smoothing(nb):
    nb.run("x = np.linspace(0, 10, 41)\ny = 2 + 5 * (x > 7.1) + np.sin(9 * x) / 9\nedge, left, right = 6.0, 1.5, 6.0")
    nb.run("%%fit edge left right --estimator smooth --seed 0 --steps 50\nnp.where(x > edge, right, left) - y")
    assert 7 <= nb["edge"] < 7.25
    np.testing.assert_allclose([nb["left"], nb["right"]], [nb["y"][:29].mean(), nb["y"][29:].mean()], rtol=1e-6)


@pytest.mark.parametrize(("noise", "gaps"), [(0.05, False), (None, False), (None, True)])
def test_intervals_cover_the_truth(noise, gaps):
    assert covered(noise, gaps, 60) >= 52  # 57 are expected


def covered(noise, gaps, count):
    t, rng, hits = np.linspace(0, 4, 20), np.random.default_rng(0), 0
    for _ in range(count):
        y = 3 * np.exp(-0.7 * t) + rng.normal(0, 0.05, 20)
        y[rng.permutation(20)[: 10 * gaps]] = np.nan
        found = diffmagic.fit(lambda p, y=y: p["a"] * np.exp(-p["k"] * t) - y, {"a": 3, "k": 1}, noise=noise)
        reach = stats.norm.ppf(0.975) if noise else stats.t.ppf(0.975, found.dof)
        hits += abs(found.params["k"] - 0.7) < reach * found.stderr["k"]
    return hits
