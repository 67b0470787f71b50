"""`--estimator jump` against closed forms, and the coverage of its standard errors."""

import numpy as np
import pytest
from scipy.stats import norm, truncnorm

from tests.notebook import kinds

A, K = 0.6, 1.0
SETUP = f"import diffmagic\nrng, a = np.random.default_rng(0), {A}\nz, other = rng.normal(size=(2, 20_000))"
DENSITY, TAIL = norm.pdf(K - A), norm.sf(K - A)
# Each cell, with the slope of its expectation.
CELLS = {
    "digital": ("np.mean(a + z > 1)", DENSITY),
    "asset-or-nothing": ("s = a + z\nnp.mean(np.where(s > 1, s, 0))", TAIL + DENSITY),
    "selected": ("s = a + z\nnp.sum(np.exp(s[s > 1] - 1)) / len(z)", DENSITY + np.exp(A - 0.5) * norm.sf(-A)),
    "written": ("s = a + z\ns[s > 1] = 3\ns.mean()", 1 - TAIL + 2 * DENSITY),
    "both": ("np.mean((np.stack([z, other]) + a > 1).all(0))", 2 * TAIL * DENSITY),
    "either": ("np.mean((z + a > 1) | ~(other + a <= 1))", 2 * (1 - TAIL) * DENSITY),
    "tail-mean": ("s = a + z\ns[s > 1].mean()", 1 + (K - A) * DENSITY / TAIL - (DENSITY / TAIL) ** 2),
    "tail-variance": (
        "s = a + z\ns[s > 0].var()",
        (truncnorm.var(-A - 1e-5, 99) - truncnorm.var(-A + 1e-5, 99)) / 2e-5,
    ),
    "best-fifth": (
        "s = a * z + other\nnp.mean(z * (s > np.quantile(s, 0.8)))",
        norm.pdf(norm.ppf(0.8)) / (1 + A * A) ** 1.5,
    ),
    "skewed": ("np.mean(a * np.exp(3 * z) > 0.1)", norm.pdf(np.log(0.1 / A) / 3) / (3 * A)),
    "gamma": ("diffmagic.grad(lambda s: np.mean(np.maximum(s + z - 1, 0)))(a)", DENSITY),
    "call": ("s = a + z\nnp.mean((s > 1) * (s - 1))", TAIL),
}


@pytest.mark.parametrize("name", CELLS)
def test_coverage(nb, name):
    cell, want = CELLS[name]
    nb.grad(SETUP, "a --estimator jump --function f", cell)
    scores, rng = [], np.random.default_rng(1)
    for _ in range(40):
        nb["z"][:], nb["other"][:] = rng.normal(size=(2, 20_000))
        found = nb["f"].grad()
        assert kinds(found) == []
        scores.append((found["a"] - want) / found.stderr["a"])
    assert np.sum(np.abs(scores) < 2) >= 34
    assert 0.6 < np.std(scores) < 1.4
    assert found.stderr["a"] < (0.3 if name == "tail-mean" else 0.15) * want  # that one is a small difference


def test_many_parameters_in_one_run(nb):
    nb.run(SETUP + "\nX, w, runs = rng.normal(size=(100_000, 3)), np.array([0.6, 0.0, -0.8]), []")
    found = nb.run("%%grad w --estimator jump\nprint('ran')\nnp.mean(X @ w > 1)")
    assert np.all(abs(found["w"] - norm.pdf(1) * nb["w"]) < 4 * found.stderr["w"])
    assert (nb.printed.count("ran\n"), np.max(found.stderr["w"]) < 0.02) == (1, True)


def test_a_rounding_has_its_trend(nb):
    assert nb.grad(SETUP, "a --estimator jump", "round(100 * a, 1) * a")["a"] == pytest.approx(120)


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("np.mean(z[:60] + a > 2.2) + a", "too few entries"),
        ("np.mean(z[:10] > a) + a", "too few entries"),
        ("a * (2 if a > z[0] else 1)", "too few entries"),
        ("np.mean(other[np.argmax(z.reshape(-1, 10) > a, 1)]) + a", "an index"),
    ],
)
def test_what_it_cannot_estimate(nb, cell, words):
    (finding,) = [x for x in nb.grad(SETUP, "a --estimator jump", cell).findings if x.severity == "warning"]
    assert (finding.kind, words in str(finding)) == ("jump", True)


def test_a_check_of_a_domain_leaves_nothing_out(nb):
    found = nb.grad(
        SETUP + "\nimport scipy.stats", "a --estimator jump", "scipy.stats.gamma.logpdf(np.exp(z), 2, scale=a).mean()"
    )
    assert (kinds(found), found["a"]) == ([], pytest.approx(np.exp(nb["z"]).mean() / A**2 - 2 / A))


def test_a_switch_that_the_loss_is_not_linear_in_has_a_wide_error(nb):
    found = nb.grad(SETUP, "a --estimator jump", "np.mean(np.maximum((a + z > 1) * 3.0 - 2.9, 0))")
    assert abs(found["a"] - 0.1 * DENSITY) < 2 * found.stderr["a"]


def test_the_hint_works_beside_other_flags(nb):
    warned = nb.grad(SETUP, "a --check --compile --seed 1 --estimator jump --lines", "np.mean(a + z > 1) + a")
    assert abs(warned["a"] - 1 - DENSITY) < 4 * warned.stderr["a"]


def test_fit(nb):
    nb.run(SETUP)
    nb.run("%%fit a --estimator jump\n(np.mean(z < a) - 0.9) ** 2")
    assert nb["a"] == pytest.approx(norm.ppf(0.9), abs=0.05)
