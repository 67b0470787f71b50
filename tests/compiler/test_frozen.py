"""What a recording might take for constant, though it changes: batches, noise, and values that only steer."""

import numpy as np
import pytest

SETUP = """
import collections, contextlib, random, types, diffmagic, scipy.linalg, scipy.stats
from autograd.extend import defvjp, primitive
w, a, data = np.array([0.3, -0.8, 1.1]), 0.7, np.array([1.0, 2.0, 4.0])
rng, rows, scratch, zero, gain = np.random.default_rng(0), [data, 2 * data, 3 * data], np.zeros(3), 0.0, 1.0
grid, kde = np.arange(6.0).reshape(2, 3), scipy.stats.gaussian_kde(data)
settings, table = types.ModuleType("settings"), collections.defaultdict(lambda: gain)
settings.gain = 1.0
scaled = primitive(lambda w, by: w * by)
defvjp(scaled, lambda out, w, by: lambda g: g * by)
def guarded(a):
    with contextlib.suppress(np.linalg.LinAlgError):
        return np.linalg.cholesky(np.eye(2) * (a - 1)).sum()
    return 5 * a
def count(a):
    return np.ceil(np.array([a])).astype(int)
"""
SEED = "np.random.seed(1); random.seed(1); rng.bit_generator.state = np.random.default_rng(1).bit_generator.state"


def outcomes(nb, cell, flags="", change=""):
    """The eager and the compiled gradients at another value of `a`."""
    for compiling in ("", "--compile"):
        nb.run(SETUP)
        nb.run(f"%%grad w a --quiet --function f {flags} {compiling}\n{cell}")
        nb.run(f"f.grad()\n{change}\nf.grad()\n{SEED}")
        yield nb["f"].grad(a=2.6)


def assert_same(eager, compiled):
    for name in eager:
        np.testing.assert_allclose(compiled[name], eager[name], rtol=1e-10, atol=1e-9)


@pytest.mark.parametrize(
    "cell",
    [
        "np.fromiter((rng.normal() for _ in range(3)), float)",
        "kde.resample(3)[0]",
        "2.0 if f'{a:.0f}' == '1' else 3.0",
        "rng.uniform(1, 2, size=count(a)[0]).sum()",
        "np.ones_like(w, shape=count(a)[0]).sum()",
        "(lambda y: diffmagic.blackbox(lambda v: v * y)(w))(np.floor(a) + 1)",
        "(xs := [0.0, 1.0, 2.0, 3.0], np.interp(a, xs, [0, 1, 4, 9]), xs.__setitem__(3, 30.0))[1]",
        "guarded(a)",
        "count(a).tolist()[0] ** 50 / 3**50 + 1",
        "1 + (count(a) + 2**60 > 2**60 + 1)[0]",
        "np.where(np.array([0, 1, 1], 'f'), a, 0.1)",
    ],
)
def test_other_values(nb, cell):
    assert_same(*outcomes(nb, f"a * np.sum(w * ({cell}))"))


@pytest.mark.parametrize(
    ("items", "cell"),
    [
        ("rows", "np.fromiter(x, float)"),
        ("rows", "scaled(w, by=x)"),
        ("rows", "np.nan_to_num(x * [np.inf, 1, 1], posinf=x.max())"),
        ("rows", "np.subtract(x, x.mean(), out=x)"),
        ("[1.,2.]", "{'1': 3, '2': 5}[f'{x:g}']"),
        ("[1.,50.]", "random.gammavariate(x, 1)"),
        ("[0.,1.,2.]", "np.linalg.vector_norm(w, ord=x)"),
        ("[grid,grid.copy('F')]", "x.ravel('K')[:3]"),
    ],
)
def test_other_batches(nb, items, cell):
    assert_same(*outcomes(nb, f"a * np.sum(w * ({cell}))", f"--over x={items}"))


@pytest.mark.parametrize(
    ("cell", "change"),
    [
        ("scratch[:] = 2 * data\na * w @ np.where(a * data > 10, scratch, 1)", "data[1] = 9"),
        ("a * w @ w * settings.gain", "settings.gain = 3.0"),
        ("a * w @ w * np.arctan2(zero, -1)", "zero = -0.0"),
        ("a * w @ w * table.default_factory()", "gain = 3.0"),
    ],
)
def test_other_data(nb, cell, change):
    assert_same(*outcomes(nb, cell, change=change))


@pytest.mark.parametrize(
    "cell",
    [
        "print(f'{a:.2f} and {w}', a)\na * w @ w",
        "rates = np.ones(3)\nk = rng.poisson(rates)\nrates *= 100\na * w @ (k + rates)",
        "with np.errstate(all='ignore'):\n    y = np.float64(2) * np.finfo(float).eps + np.resize(data, 3)\na * w @ y",
        "h = np.cos(np.outer(np.arange(5000), data)) @ w + a\nnp.sum(((h - h.mean()) / h.std()) ** 3) + w @ w",
    ],
)
def test_no_needless_refusal(nb, cell):
    eager, compiled = outcomes(nb, cell)
    assert_same(eager, compiled)
    assert "eager" not in [finding.kind for finding in compiled.findings]


def test_an_empty_jacobian(nb):
    assert [each["w"].shape for each in outcomes(nb, "a * w[w > 9]", "--jacobian")] == [(0, 3)] * 2


def test_a_singular_matrix_raises(nb):
    nb.run(SETUP)
    nb.run("%%grad a --function f --compile\na * np.tanh(np.linalg.inv(np.eye(1) * np.floor(a - 2))).sum()")
    nb["f"].grad()
    with pytest.raises(np.linalg.LinAlgError):
        nb["f"].grad(a=2.6)
