"""Running a cell many times on the device: its draws, its last digits, and the CUDA libraries that it needs."""

import itertools
from unittest import mock

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell

import diffmagic
from diffmagic import compat
from diffmagic.core.device import to_host
from tests.gpu.test_calls import libraries
from tests.gpu.test_cases import run

SETUP = "x = np.linspace(0.2, 0.7, 3)\nnp.random.seed(1)\nrng, old = np.random.default_rng(2), np.random.RandomState(3)"
SOURCES = ["np.random", "rng", "old"]


def outcome(library, magic, cell, setup=SETUP):
    found = run({"id": "", "setup": setup, "params": "x", "cell": cell}, library, f"{magic}\n")
    if isinstance(found, Exception):
        raise found
    return found


def names():
    return InteractiveShell.instance().user_ns


@pytest.mark.parametrize(
    ("magic", "cell"),
    [
        ("%%grad", "np.sum(np.sin(x) * x)"),
        ("%%grad --check", "np.sum(np.abs(x * 1j + x) ** 3)"),
        ("%%grad --jacobian", "np.sqrt(np.outer(x, x).ravel() * (x[0] > 0) * np.arange(9))"),
        ("%%grad --jacobian", "np.where(np.arange(6) > 0, np.sqrt(np.tile(x, 2) - 0.3), 0)"),
        ("%%grad", "np.sum(np.sqrt(x - 0.2)) + np.sum(x > 0.5)"),
        ("%%grad", "np.sum(np.unwrap(np.cumsum(x), period=x[0] * 9)) + np.sum(np.take(x, np.arange(2)))"),
        ("%%grad --estimator smooth --samples 4", "np.sum(x > 0.5)"),
        ("%%fit", "np.exp(x) - 2"),
        ("%%fit --errors", "np.sum((x - 2) ** 2)"),
    ],
)
def test_no_library_that_the_cell_does_without(cp, magic, cell):
    with libraries() as used:
        outcome(cp, magic, cell, "x = np.linspace(0.2, 0.7, 3)")
    assert not used


def test_hessian_product_needs_no_library(cp):
    outcome(cp, "%%grad --function f", "np.sum(x**3)", "x = np.arange(1.0, 4.0)")
    cell = names()["f"]
    with libraries() as used:
        np.testing.assert_allclose(cell.hvp(np.ones(3)), [6, 12, 18])
    assert not used


@pytest.mark.kinds("mock")
@pytest.mark.parametrize("magic", ["%%grad", "%%grad --check", "%%grad --estimator smooth --samples 4"])
def test_real_cupy_loads_no_library(cp, magic):
    with libraries() as used:
        outcome(cp, magic, "np.sum(np.sin(x) * x)", "x = np.asarray([1.0, 2.0])")
    assert not used


@pytest.mark.parametrize("source", SOURCES)
def test_check_covers_draws_and_leaves_no_trace(cp, source):
    cell, results = f"np.sum(np.sin(x * {source}.standard_normal(3)))", []
    for magic in ("%%grad", "%%grad --check"):
        grads = outcome(cp, magic, cell)
        results.append((grads["x"].tolist(), eval(f"{source}.standard_normal(2)", names()).tolist()))
    assert not grads.findings, grads.findings
    assert "x" in grads._details.checked
    assert results[0] == results[1]
    wrong = outcome(cp, "%%grad --check", f"{cell} + stop_gradient(x).sum()", f"{SETUP}\nfrom diffmagic import *")
    assert "not confirmed" in str([finding.message for finding in wrong.findings])


@pytest.mark.parametrize("estimator", ["score", "smooth"])
@pytest.mark.parametrize("source", SOURCES)
def test_seed_repeats_an_estimate(cp, source, estimator):
    unseeded = "x = np.linspace(0.2, 0.7, 3)\nrng, old = np.random.default_rng(), np.random.RandomState()"
    cell = f"np.sum({source}.poisson(x) * x)"
    a, b, c = (outcome(cp, f"%%grad --estimator {estimator} --samples 6 --seed {n}", cell, unseeded) for n in (1, 1, 2))
    assert a["x"].tolist() == b["x"].tolist() != c["x"].tolist()
    assert a.stderr["x"].any()


@pytest.mark.kinds("mock")
@pytest.mark.parametrize("source", SOURCES)
def test_real_generators_are_put_back(cp, source):
    setup = f"{SETUP}\nbefore = dict(vars(old)), np.random.get_random_state(), rng.bit_generator.state()"
    for magic in ("%%grad --check", "%%grad --estimator score --samples 4"):
        outcome(cp, magic, f"np.sum(x * {source}.standard_normal(3))", setup)
        assert eval("before == (vars(old), np.random.get_random_state(), rng.bit_generator.state())", names())


@pytest.mark.kinds("standin", "mock", "gpu")
def test_probes_hold(cp):
    assert compat.CUPY_GENERATOR.holds
    assert compat.CUPY_GLOBALS.holds


def test_unknown_generator_is_reported(cp):
    cell = "np.sum(x * rng.standard_normal(3))"
    with mock.patch.dict(vars(compat.CUPY_GENERATOR), holds=False):
        assert "isn't repeatable" in outcome(cp, "%%grad --check", cell).findings[0].message
        with pytest.raises(diffmagic.DiffmagicError, match="state of a Generator"):
            outcome(cp, "%%grad --estimator score --samples 4", cell)


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize(
    ("cell", "slopes"),
    [
        ("np.sum(np.random.binomial(2, x)) ** 2", lambda x: 8 * x.sum() + 2 - 4 * x),
        ("np.sum(rng.random(3) < x) ** 2", lambda x: 2 * x.sum() + 1 - 2 * x),
        ("1.0 * (2 * old.random_sample(3)[1] < x[0])", lambda x: [0.5, 0, 0]),
        ("np.sum(np.random.choice(3, 1, p=x / x.sum()))", lambda x: (np.arange(3) - x @ range(3) / x.sum()) / x.sum()),
        ("np.sum(x[np.random.randint(0, 2, 1)])", lambda x: [0.5, 0.5, 0]),
    ],
    ids=range(5),
)
def test_exact_estimate(on, moved, cell, slopes):
    got = on("standin", exact, moved=moved, cell=cell)
    np.testing.assert_allclose(got, slopes(np.linspace(0.2, 0.7, 3)), atol=1e-12)


def exact(cp, moved, cell):
    return to_host(outcome(np if moved else cp, "%%grad --estimator exact" + " --device gpu" * moved, cell)["x"])


@pytest.mark.parametrize("seeding", ["np.random.seed(0)", "old.seed(0)", "rng = np.random.default_rng(0)"])
def test_estimator_refuses_a_cell_that_seeds(cp, seeding):
    with pytest.raises(diffmagic.DiffmagicError, match="seeds a generator"):
        outcome(cp, "%%grad --estimator score --samples 4", f"{seeding}\nnp.sum(rng.poisson(x) + old.poisson(x))")


@pytest.mark.kinds("standin")
@pytest.mark.parametrize(
    ("cell", "method"),
    [
        ("np.sum((np.exp(x) - 2) ** 2)", "L-BFGS"),
        ("np.sum(x) - 1.35 + np.zeros(2)", "least squares"),
        ("np.sum((x - old.standard_normal(3)) ** 2)", "Adam"),
        ("np.sum(x**2) + np.sum(np.random.binomial(1, 0.2, 1))", "Adam"),
    ],
)
def test_fit_tells_noise_from_the_order_of_additions(cp, cell, method):
    digits, total = itertools.cycle([0, 1, -1, 2, 1]), cp.ndarray.sum

    def unsteady(*args, **kwargs):
        return total(*args, **kwargs) * (1 + next(digits) * np.finfo(float).eps)

    with mock.patch.object(cp.ndarray, "sum", unsteady):
        outcome(cp, "%%fit --steps 3", cell)
    assert method in names()["fit"]._summary
