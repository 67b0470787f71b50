import numpy as np
import pytest
from scipy import stats

from tests.notebook import kinds

SETUP = "import random\np, rng = 0.3, np.random.default_rng(0)"
# A cell, and the derivative of its expectation at p = 0.3.
FINITE = [
    ("rng.binomial(3, p) ** 2 + p", 3 + 12 * 0.3 + 1),
    ("np.sum(np.random.binomial([1, 2], p))", 3),
    ("rng.choice([1.0, 5.0], p=[p, 1 - p]) * p", 5 - 8 * 0.3),
    ("rng.choice(3, 2, replace=False, p=[p, 0.5 - p, 0.5])[0]", -1),
    ("rng.multinomial(2, [p, 0.2, 0.8 - p]) @ [1, 0, 3]", -4),
    ("sum(random.choices([0, 2], [1, p], k=2))", 4 / 1.3**2),
    ("np.sum(rng.random(3) < p) ** 2", 3 + 12 * 0.3),
    ("u = random.random()\n1 if u < 0.1 else 4 if u < p else 9 if u < 2 * p else 0", -5 + 18),
    ("1.0 * (np.log(np.random.rand()) < -p)", -np.exp(-0.3)),
    ("1.0 * (rng.uniform(-1, 1) > p) * rng.integers(1, 4)", -1),
    ("1.0 * (rng.normal() < p)", stats.norm.pdf(0.3)),
    ("np.searchsorted(np.cumsum([p, p, 1 - 2 * p]), rng.random())", -3),
    ("u = rng.random(2)\n(u < [p, 2 * p]) @ [1, 3] + np.sum(u < p / 2) + (u[1] > 0.9)", 8),
    ("np.sum(rng.random((2, 1)) < p * np.arange(1, 3))", 6),
    ("n = np.array([1, 2])\nk = rng.binomial(n, p)\nn += 1\nk += 1\nk.sum()", 3),
    ("p * p if rng.random() < p else rng.binomial(1, p)", 3 * 0.09 + 0.4),
]
ENDLESS = [
    ("rng.poisson(p * 10)", 10),
    ("np.sum(rng.poisson(p * np.array([0, 10]), (2, 2)))", 20),
    ("rng.negative_binomial(2, p)", -2 / 0.09),
    ("rng.geometric(p)", -1 / 0.09),
    ("rng.gamma(10 * p, 2.0)", 20),
    ("rng.beta(p, 1)", 1 / 1.69),
]


@pytest.mark.parametrize(("body", "expected"), FINITE)
def test_exact(nb, body, expected):
    grads = nb.grad(SETUP, "p --estimator exact", body)
    assert (grads["p"], grads.stderr["p"], kinds(grads)) == (pytest.approx(expected), None, [])


@pytest.mark.parametrize(("body", "expected"), FINITE + ENDLESS)
def test_score(nb, body, expected):
    grads = nb.grad(SETUP, "p --estimator score --samples 400 --seed 0", body)
    assert abs(grads["p"] - expected) < 4 * grads.stderr["p"] < 2 * abs(expected)
    assert kinds(grads) == []


@pytest.mark.parametrize(
    ("flags", "body", "expected"),
    [
        ("score", "rng.binomial(4, p) + rng.normal(p, 1) ** 2", 4.6),
        ("smooth --sigma 0.5", "float(p > 0)", stats.norm.pdf(0.3, 0, 0.5)),
    ],
)
def test_standard_errors_cover_as_they_should(nb, flags, body, expected):
    nb.run(SETUP)
    runs = [nb.run(f"%%grad p --estimator {flags} --samples 60 --seed {seed}\n{body}") for seed in range(60)]
    scores = np.array([(grads["p"] - expected) / grads.stderr["p"] for grads in runs])
    assert 0.85 <= np.mean(abs(scores) < 2) <= 1
    assert 0.5 <= np.mean(abs(scores) < 1) <= 0.83


@pytest.mark.parametrize("estimator", ["exact", "score --samples 20 --seed 1", "smooth --samples 20 --seed 1"])
def test_one_real_run(nb, estimator):
    body = "print('ran')\nlog.append(rng.binomial(2, p))\nlog[-1] * p"
    first = nb.grad(SETUP + "\nlog = []", f"p --estimator {estimator}", body)
    plain = np.random.default_rng(0)
    assert (nb.printed.count("ran\n"), nb["log"], nb["rng"].random()) == (1, [plain.binomial(2, 0.3)], plain.random())
    assert nb.run(f"%%grad p --estimator {estimator}\n{body}")["p"] == first["p"]


@pytest.mark.parametrize(
    ("flags", "body", "words"),
    [
        ("exact", "np.sum(rng.random(40) < p)", "more than 4,096 outcomes"),
        ("exact", "rng.poisson(p)", "no finite list of outcomes"),
        ("exact", "rng.normal(p) ** 2", "--estimator score"),
        ("score", "np.random.default_rng(0).binomial(3, p)", "seeds a generator"),
        ("smooth --sigma 1", "math.sqrt(p)", "--bounds p=LOW:HIGH"),
    ],
)
def test_refusals(nb, flags, body, words):
    nb.run(SETUP)
    error = nb.error(f"%%grad p --estimator {flags}\n{body}")
    assert words in " ".join(str(error).split())
    assert (error.finding.line, nb["p"]) == (2, 0.3)


@pytest.mark.parametrize("body", ["1.0 * (rng.normal(p) > 0)", "u = rng.random()\nu * (u < p)", "rng.logseries(p)"])
def test_a_draw_that_cannot_be_handled_is_reported(nb, body):
    assert kinds(nb.grad(SETUP, "p --estimator score --samples 8", body)) == ["sampled"]


def test_an_impossible_outcome_is_reported(nb):
    assert kinds(nb.grad(SETUP + "\np = 0.0", "p --estimator exact", "rng.binomial(1, p) + p")) == ["kink"]


def test_smoothing_rounds_whole_numbers_and_shares_draws(nb):
    grads = nb.grad(
        SETUP + "\nn = 5", "n --estimator smooth --samples 400 --seed 0", "len(range(n)) + 1e6 * rng.random()"
    )
    assert abs(grads["n"] - 1) < 4 * grads.stderr["n"] < 0.5
    assert "estimate" in repr(grads) and "std. error" in repr(grads)


def test_noise_is_called_noise(nb):
    grads = nb.grad(SETUP, "p --estimator score --samples 40 --seed 0", "rng.binomial(1, p) * rng.normal()")
    assert kinds(grads, "note") == ["noisy"]


def test_the_width_is_shown_with_its_source(nb):
    nb.run("price = 20.0")
    cell = "price --estimator smooth --seed 0 {}\n(round(price) - 9) ** 2"
    assert "σ = 2 for price;" in repr(nb.run("%%grad " + cell.format("")))
    for magic, flags in [("grad", "--over i=[0]"), ("grad", ""), ("fit", "--steps 2")]:
        shown = repr(nb.run(f"%%{magic} " + cell.format(f"--bounds price=1:50 {flags}")))
        assert "σ = 9.8 for price, a fifth of its bounds" in shown


@pytest.mark.parametrize("estimator", ["exact", "score --samples 100", "smooth --samples 100 --bounds p=0:1"])
@pytest.mark.parametrize(
    ("flag", "words"),
    [("--lines", "the lines show one run"), ("--check", "no effect"), ("--compile", "no effect"), ("--jacobian", "")],
)
def test_an_estimator_can_be_added_to_other_flags(nb, estimator, flag, words):
    nb.run("p, rng = 0.5, np.random.default_rng(0)")
    cell = f"%%grad p --estimator {estimator} --seed 0 {{}}\nprint('once')\nq = p * p\nrng.binomial(2, p) + q"
    alone, beside = nb.run(cell.format("")), nb.run(cell.format(flag))
    assert (beside["p"], beside.findings) == (alone["p"], alone.findings)
    assert words in nb.printed and nb.printed.splitlines().count("once") == 1
    assert ("q = p * p" in repr(beside)) == (flag == "--lines")


@pytest.mark.parametrize("estimator", ["exact", "score --samples 400", "smooth --sigma 0.05"])
def test_an_estimated_jacobian(nb, estimator):
    nb.run("p, rng = np.array([0.5, 0.4]), np.random.default_rng(0)")
    cell = "np.array([rng.binomial(3, p[0]), p[0] * p[1], 1.0])"
    found = nb.run(f"%%grad p --jacobian --estimator {estimator} --seed 0\n{cell}")
    error = 0 if found.stderr["p"] is None else found.stderr["p"]
    assert np.all(abs(found["p"] - [[3, 0], [0.4, 0.5], [0, 0]]) <= 4 * error + 1e-12)
    np.testing.assert_allclose(found.value, [1.5, 0.2, 1], atol=0.15)
    assert "Jacobian" in repr(found)


def test_errors_are_set_aside_in_a_fit(nb):
    nb.run("p, rng = 0.5, np.random.default_rng(0)")
    nb.run("%%fit p --errors --estimator exact --bounds p=0.1:0.9\nrng.binomial(1, p) + 2 * (p - 1) ** 2")
    assert (nb["p"], "--errors has no effect" in nb.printed) == (pytest.approx(0.75), True)


@pytest.mark.parametrize("flags", ["smooth --method lbfgs", "smooth --method lsq", "exact --samples 10"])
def test_a_flag_that_the_estimator_cannot_use_is_set_aside(nb, flags):
    nb.run("a = 2.0")
    nb.run(f"%%fit a --estimator {flags} --seed 0\n(a - 3) ** 2")
    assert (nb["a"], "has no effect" in nb.printed) == (pytest.approx(3, abs=0.01), True)
