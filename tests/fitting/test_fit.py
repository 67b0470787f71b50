import pathlib
import tomllib

import numpy as np
import pytest
from scipy import optimize
from scipy.optimize import curve_fit

from tests.notebook import kinds

DATA = "t = np.linspace(0, 4, 40)\ny = 3 * np.exp(-0.7 * t) + np.random.default_rng(0).normal(0, 0.05, 40)\n"
FORUM = {
    case["id"]: case
    for case in tomllib.loads((pathlib.Path(__file__).parents[1] / "cases/forum.toml").read_text())["case"]
}


def fit(nb, setup, line, body):
    nb.run(setup)
    return nb.run(f"%%fit {line}\n{body}")


def test_least_squares_matches_scipy(nb):
    result = fit(
        nb, DATA + "a, k = 1, np.array([1.0])\nalias = k", "a k", "print('ran')\nmodel = a * np.exp(-k * t)\nmodel - y"
    )
    values, covariance = optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), nb["t"], nb["y"], [1, 1])
    np.testing.assert_allclose([nb["a"], nb["alias"][0]], values, rtol=1e-6)
    np.testing.assert_allclose([result.stderr["a"], result.stderr[nb["k"]][0]], np.sqrt(np.diag(covariance)), rtol=1e-4)
    assert result.correlation[0, 1] == pytest.approx(
        covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1]), rel=1e-4
    )
    assert (result.converged, kinds(result), nb.printed.count("ran\n"), nb["model"][0]) == (True, [], 1, nb["a"])
    assert len(result.plot().axes) == 4
    result.undo()
    assert (nb["a"], type(nb["a"]), nb["alias"][0]) == (1, int, 1)


@pytest.mark.parametrize(("flags", "sign"), [("", ""), ("--maximize", "-")])
def test_likelihood_errors(nb, flags, sign):
    body = f"{sign}(len(y) * math.log(p['sigma']) + np.sum((y - p['mu']) ** 2) / (2 * p['sigma'] ** 2))"
    result = fit(nb, DATA + "p = {'mu': 0.0, 'sigma': 5.0}", f"p --errors {flags}", body)
    spread = nb["y"].std()
    np.testing.assert_allclose(list(nb["p"].values()), [nb["y"].mean(), spread], rtol=1e-6)
    np.testing.assert_allclose(list(result.stderr.values()), [spread / 40**0.5, spread / 80**0.5], rtol=1e-5)
    assert result.converged


@pytest.mark.parametrize("flags", ["--method adam", "--method lbfgs", "--method lsq"])
def test_methods_agree(nb, flags):
    result = fit(nb, DATA + "w = np.zeros(2)", f"w {flags}", "w[0] * t + w[1] - y")
    np.testing.assert_allclose(nb["w"], np.polyfit(nb["t"], nb["y"], 1), rtol=1e-3)
    assert result.converged


def test_a_noisy_loss_gets_adam(nb):
    result = fit(nb, "m, rng = 0.0, np.random.default_rng(0)", "m", "np.mean((m - rng.normal(2, 1, 50)) ** 2)")
    assert "Adam converged" in repr(result)
    assert nb["m"] == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize(
    ("line", "body", "kind", "names"),
    [
        ("a b --bounds a=0:2", "a * np.exp(-b * t) - y", "bound", ("a",)),
        ("a b c", "a * b * np.exp(-c * t) - y", "undetermined", ("a", "b")),
        ("a b --steps 2", "100 * (b - a ** 2) ** 2 + (3 - a) ** 2", "unconverged", ("a", "b")),
        ("a b", "(a - 2) ** 2 + round(b)", "discrete", ("b",)),
    ],
)
def test_warnings(nb, line, body, kind, names):
    result = fit(nb, DATA + "a, b, c = 1.0, 1.5, 1.0", line, body)
    assert [(f.kind, f.params) for f in result.findings] == [(kind, names)]
    assert nb.printed.count(f"({kind})") == 1


@pytest.mark.parametrize(
    ("line", "body", "words"),
    [
        ("a", "round(a)", "no gradient for a"),
        ("a --bounds a=3:a", "a", "low end above"),
        ("a --bounds b=0:1", "a", "not a parameter"),
    ],
)
def test_refusals_change_nothing(nb, line, body, words):
    nb.run("a = 1")
    assert words in str(nb.error(f"%%fit {line}\n{body}"))
    assert type(nb["a"]) is int


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_keeps_the_best(nb):
    result = fit(nb, "a = 1.0", "a", "a + 0 * np.sqrt(a - 0.5)")
    assert 0.5 <= nb["a"] < 0.6
    assert kinds(result) == ["unconverged"]


def test_an_interrupt_keeps_the_best(nb):
    nb.run("import itertools\nw, calls = np.array([-1.2, 1.0]), itertools.count()")
    body = "if next(calls) == 15:\n    raise KeyboardInterrupt\n100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2"
    assert isinstance(nb.error(f"%%fit w\n{body}"), KeyboardInterrupt)
    assert optimize.rosen(nb["w"]) == pytest.approx(nb["fit"].value)
    assert nb["fit"].value < 5 and not nb["fit"].converged


def test_the_queue_finds_its_optimum(nb):
    setup = FORUM["queue-floats-through-floor"]["setup"] + "a, b = 0.99, 0.0"
    line = "a b --maximize --estimator smooth --bounds a=0:0.999 --bounds b=0:0.999 --seed 0"
    assert fit(nb, setup, line, "throughput(a, b)").value == 1 / 4
    line = "cost width --estimator smooth --bounds cost=2:4 --bounds width=1:4 --seed 0"
    result = fit(
        nb, FORUM["queue-mutating"]["setup"] + "cost, width = 4, 1", line, "ticks_needed(cost, width, 'A' * 8)"
    )
    assert (nb["cost"], nb["width"], type(nb["cost"]), result.value) == (2, 4, int, 4)


def test_the_sampler_learns_a_count(nb):
    fit(
        nb,
        FORUM["sampler-diagnosed"]["setup"],
        "net --estimator score --samples 8 --steps 60 --seed 0",
        "(sum(sample(net)) - 4) ** 2",
    )
    assert nb.run("expected_count(net)") > 3.7


def test_a_cache_does_not_freeze_the_loss(nb):
    fit(
        nb, "import functools\na = 1.3\npower = functools.cache(lambda n: a ** n)\npower(2)", "a", "(power(2) - 4) ** 2"
    )
    assert nb["a"] == pytest.approx(2)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e7])
@pytest.mark.parametrize(
    ("start", "model"), [("A, k, c", "A * np.exp(-k * t) + c"), ("p", "p[0] * np.exp(-p[1] * t) + p[2]")]
)
def test_units_do_not_matter(nb, unit, start, model):
    nb.run(f"t = np.linspace(0, 4, 30)\nshape = 3 * np.exp(-0.7 * t) + 0.5 + np.cos(9 * t) / 100\ny = {unit} * shape")
    nb.run(f"{start} = np.array([{unit}, 1, 0])")
    fit = nb.run(f"%%fit {start}\nnp.sum((({model} - y) / {unit / 100}) ** 2)")
    best = curve_fit(lambda t, a, k, c: a * np.exp(-k * t) + c, nb["t"], nb["shape"], [1, 1, 0])[0]
    np.testing.assert_allclose(nb.run(start), best * [unit, 1, unit], rtol=1e-5)
    assert fit.converged


def test_a_wrong_sign_is_named(nb):
    nb.run("b = 0.0")
    (finding,) = nb.run("%%fit b --steps 200\n3 * b - np.exp(b)").findings
    assert (finding.kind, "--maximize" in finding.hint) == ("unconverged", True)


def test_the_table_lists_what_was_skipped(nb):
    nb.run("import types\np = types.SimpleNamespace(A=1, k=0.5)")
    assert "skipped p.A" in repr(nb.run("%%fit p --bounds p.k=0:9 p.k=0:1\n(p.A * p.k - 2) ** 2"))
    assert nb["p"].k == 1


@pytest.mark.parametrize(
    "loss", ["100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2 + (w[2] - 1) ** 2", "np.sum((w - 1) ** 4)"]
)
def test_an_optimum_of_zero_is_converged(nb, loss):
    nb.run("w = np.array([0.4, -0.3, 0.8])")
    fit = nb.run(f"%%fit w\n{loss}")
    assert (fit.converged, fit.findings) == (True, ())
    np.testing.assert_allclose(nb["w"], 1, atol=1e-5)


def test_a_valley_that_ends_at_the_origin(nb):
    nb.run("w = np.array([0.4, -0.3, 0.8])")
    assert nb.run("%%fit w\n100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2 + w[2] ** 2").converged
