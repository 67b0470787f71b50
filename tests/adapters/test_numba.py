"""Numba's functions: the compiled code's own value, and a gradient that agrees with its finite differences."""

import numpy as np
import pytest

import diffmagic
from diffmagic import compat
from tests.notebook import differences, kinds

numba = pytest.importorskip("numba")

SETUP = """
import numba, random
from numba import njit, prange, vectorize, guvectorize, stencil
w = np.array([0.3, -1.2, 2.1, 0.9])
"""
FOLLOWED = {
    "nested": (
        """
        @njit
        def force(u, p): return -p[0] * math.sin(u) + (p[1] if math.sqrt(p[1]) > 0 else p[2])
        @njit
        def step(g, p, out, n=2):
            u = 1.0
            for i in prange(n):
                u += 0.1 * g(u, p)
                out[i] = u
        """,
        "out = np.zeros(3); step(force, w, out[1:]); return out @ out",
    ),
    "casts": (
        "@njit('float64(int64, float64)')\ndef f(n, u): return u**n",
        "return f(2.9, w[0]) + f(u=w[2], n=1)",
    ),
    "constant writes and views": (
        "@njit\ndef fill(u):\n    u[1] = 5.0\n    return u[1:]",
        "u = np.ones(4); first = u @ w**2; tail = fill(u); u[2] = w[0]; return first + tail @ w[1:]",
    ),
    "vectorize": (
        "@vectorize(['f8(f8, f8)'])\ndef f(u, v): return u * v if u > 0 else u + math.exp(v)",
        "out = np.zeros((2, 4)); f(w, [[1], [2]], out=out); return out.sum() + f(w[0], 2) + f.reduce(w)",
    ),
    "guvectorize": (
        "@guvectorize(['f8[:], f8, f8[:]'], '(n),()->()')\ndef f(u, v, out): out[0] = u[0] * u[1] ** 2 * v",
        "return f(w.reshape(2, 2), w[0], axis=0) @ [1, 2] + f(w, 2)",
    ),
    "draws": (
        """
        @njit
        def seed(): np.random.seed(1)
        @njit
        def f(u): return np.random.normal(1.0, u) ** 2
        """,
        "seed(); return f(w[0]) * f(w[2]) * f(1.0)",
    ),
}


def define(nb, setup, body):
    nb.run(SETUP)
    nb.run(setup)
    nb.run(f"def cell(w):\n    print(end='.')\n    {body}")


def check(nb, found, w):
    assert found.value == pytest.approx(nb["cell"](w), rel=1e-13) and not kinds(found)
    np.testing.assert_allclose(found["w"], differences(nb["cell"], w), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(("setup", "body"), FOLLOWED.values(), ids=FOLLOWED)
def test_the_source_is_followed(nb, setup, body):
    define(nb, setup, body)
    check(nb, nb.run("%%grad w\ncell(w)"), nb["w"])


def test_typed_lists_and_jitclasses(nb):
    setup = """
        @numba.experimental.jitclass([("k", numba.float64)])
        class Spring:
            def __init__(self): self.k = 3.0
            def energy(self, parts): return self.k * parts[0] * parts[1]
            def stiffen(self, k): self.k = k
        spring = Spring()
    """
    define(nb, setup, "parts = numba.typed.List([w[0]]); parts.append(w[1] ** 2); return spring.energy(parts)")
    check(nb, nb.run("%%grad w\ncell(w)"), nb["w"])
    found = nb.run("%%grad w\nspring.stiffen(w[0])\nspring.k + w.sum()")
    assert kinds(found) == ["escaped"] and nb["spring"].k == 0.3


def test_a_stencil(nb):
    nb.run(SETUP + "@stencil(cval=1.0)\ndef f(u): return u[-1] * u[1]")
    found, (a, b, c, d) = nb.run("%%grad w\nf(w).sum()"), nb["w"]
    assert found.value == pytest.approx(2 + a * c + b * d) and np.allclose(found["w"], [c, d, a, b])


@pytest.mark.parametrize(
    ("source", "why"),
    [("u * n ** (1 - n)", "different values"), ("u * ((n * 6364136223846793005) >> 60)", "different values")],
)
def test_other_arithmetic_keeps_numbas_value_and_is_reported(nb, source, why):
    found = nb.grad(SETUP + f"@njit\ndef f(u, n): return {source}", "w", "f(w[0], 2) + w.sum()")
    assert found.value == nb.run("f(w[0], 2) + w.sum()")
    (finding,) = found.findings
    assert finding.kind == "escaped" and why in str(finding) and "f(w[0], 2)" in finding.source
    found = nb.grad("a = 0.0", "a", "f(a, 2) + a")  # the values agree here, and the slopes don't
    assert kinds(found) == ["escaped"]


def test_effects_happen_once_and_errors_are_numbas(nb):
    nb.run(SETUP + "@njit\ndef f(u, v):\n    print('called')\n    return u / v")
    assert nb.run("%%grad w\nf(w[0], 2.0)")["w"][0] == 0.5 and nb.printed.count("called") == 1
    assert isinstance(nb.error("%%grad w\nf(w[0], 0.0)"), ZeroDivisionError)


def test_a_frozen_global(nb):
    nb.run(SETUP + "k = 2.0\n@njit\ndef f(u): return k * u")
    found = nb.run("%%grad k\nf(3.0)")
    assert found["k"] == 3 and not found.findings
    found = nb.grad("k, a = 5.0, 0.0", "a", "f(a)")  # no value tells the two apart
    assert found["a"] == 2 and not found.findings
    found = nb.run("%%grad k\nf(3.0) + k")
    assert found.value == 11 and "froze an earlier value of k" in str(found.findings[0])


def test_a_replay_notices_a_new_definition(nb):
    define(nb, "@njit\ndef f(u): return math.sin(u[0]) * u[1]", "return f(w)")
    nb.run("%%grad w --quiet --function g --compile\ncell(w)")
    nb.run("g.grad()")
    found = nb.run("g.grad(w=2 * w)")
    assert not nb.printed.startswith(".")
    check(nb, found, 2 * nb["w"])
    nb.run("@njit\ndef f(u): return u[2] * u[3]")
    check(nb, nb.run("g.grad()"), nb["w"])


@numba.njit
def noisy(u):
    return u + 0 * np.random.random()


@pytest.mark.parametrize("probe", [compat.NUMBA, compat.NUMBA_DRAWS])
def test_a_failed_probe_gives_a_finding(probe, monkeypatch):
    x = np.array([0.5])
    assert diffmagic.gradient(lambda: noisy(x[0]), {"x": x})["x"] == 1
    monkeypatch.setitem(vars(probe), "holds", False)
    with pytest.warns(diffmagic.GradientWarning, match=probe.why):
        diffmagic.grad(lambda u: noisy(u) + u)(0.5)
