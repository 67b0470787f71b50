"""Programs whose derivative misleads, each kind beside look-alikes that must stay quiet."""

import numpy as np
import pytest

from tests.budget import recomputing
from tests.notebook import kinds

SETUP = """
import diffmagic, scipy.optimize
rng = np.random.default_rng(0)
z, Z, t = rng.normal(size=5000), rng.normal(size=(12, 4000)), np.linspace(0, 2, 400)
X, y = rng.normal(size=(600, 3)), rng.normal(size=600)
r = np.hypot(*np.meshgrid(*[np.linspace(-1, 1, 120)] * 2))
table = np.cos(np.arange(40.0) ** 2)
a, w, zero, zeros, two = 0.6123, np.array([0.5, -0.3, 0.2]), 0.0, np.zeros(3), 2.0
root = scipy.optimize.brentq(lambda m: np.cos(0.6123 * m) - m, 0, 2, xtol=1e-15)
"""
ITERATE = "m = {}\nfor _ in range(999):\n    new = np.cos(a * m)\n    done = {}\n    m = new\n    if done:\n        break\nnp.sum(m) * a"
BISECT = "lo, hi = 0.0, 2.0\nfor _ in range({}):\n    m = (lo + hi) / 2\n    if {}:\n        lo = m\n    else:\n        hi = m\nm * a"
BOUNCE = "x, v = a, -1.0\nfor _ in range(1000):\n    x += v * 1e-3\n    {}\nx"
LOGISTIC = "x = 0.3\nfor _ in range({}):\n    x = ({} + a / 10) * x * (1 - x)\nx"

# The line's paths and flags, the cell, the kind of the warning, and the text at its place.
MISLEADING = {
    "digital": ("a", "np.exp(-a) * np.mean(a + z > 1)", "jump", "a + z > 1"),
    "where": ("a", "np.mean(np.where(a + z > 1, 3.0, a))", "jump", "a + z > 1"),
    "barrier-in-a-loop": (
        "a",
        "s, alive = np.full(4000, a), np.ones(4000, bool)\nfor e in Z:\n    s = s + 0.1 * e\n    alive &= s > 0.3\nnp.mean(alive * s)",
        "jump",
        "s > 0.3",
    ),
    "barrier-by-all": ("a", "s = a + 0.1 * Z.cumsum(0)\nnp.mean((s > 0.3).all(axis=0) * s[-1])", "jump", "s > 0.3"),
    "knock-in-by-any": (
        "a",
        "s = a + 0.1 * Z.cumsum(0)\nnp.where(np.any(s < 0.3, 0), s[-1] + 1, 0).mean()",
        "jump",
        "s < 0.3",
    ),
    "window": ("a", "np.sum(((t > a) & (t < 2 * a)) * t) / a", "jump", "t > a"),
    "data-by-a-mask": ("a", "np.exp(-r)[r < a].sum() / a ** 2", "jump", "r < a"),
    "mean-of-a-tail": ("a", "x = z + a\nx[x > 1].mean()", "jump", "x > 1"),
    "function-of-selected": ("a", "x = z + a\nnp.sum(np.cos(x[x > 0]))", "jump", "x > 0"),
    "by-indices": ("a", "x = z + a\nx[np.nonzero(x > 1)].sum()", "jump", "x > 1"),
    "write-of-a-constant": ("a", "x = z + a\nx[x > 1] = 0\nx.mean()", "jump", "x > 1"),
    "mask-into-zeros": ("a", "lit = np.zeros(r.shape)\nlit[r < a] = 1\nlit.sum() / a", "jump", "r < a"),
    "count": ("a", "np.count_nonzero(z < a) * a", "jump", "z < a"),
    "cast": ("a", "(z < a).astype(float).sum() * a", "jump", "z < a"),
    "sign": ("a", "np.mean(np.sign(z - a)) + a", "jump", "np.sign"),
    "heaviside": ("a", "np.mean(np.heaviside(t - a, 0.5) * np.exp(-a * t))", "jump", "np.heaviside"),
    "change-point": ("a", "np.sum((np.where(t < a, a, 2.0) - t) ** 2)", "jump", "t < a"),
    "residuals": ("a --jacobian", "np.where(t < a, a, 2.0) - t", "jump", "t < a"),
    "classifier": ("w", "np.mean((X @ w + 0.3 > 0) * (X[:, 0] + 2)) + 0.1 * w @ w", "jump", "> 0"),
    "quantised": ("a", "np.sum(np.round(a * t, 2) * a)", "jump", "np.round"),
    "whole-units": ("a", "np.sum((a * t * 100).astype(int)) * a", "jump", "astype"),
    "steps-by-range": ("a", "n, s = int(a / 0.01), 0.0\nfor _ in range(n):\n    s += 0.01 * a\ns", "jump", "int("),
    "length-of-what-is-kept": ("a", "x = (z + 1j) * a\nnp.mean(abs(np.where(abs(x) > 1, x, 0)))", "jump", "> 1"),
    "chosen-by-rank": ("a", "s = a * z + z[::-1]\nnp.mean(z * (s > np.quantile(s, 0.8))) + a / 9", "jump", "s > np"),
    "twice-the-median": ("a", "s = np.exp(a * z)\nnp.mean(s * (s > 2 * np.median(s)))", "jump", "s > 2"),
    "pieces-that-miss": ("a", "s = a + z\nnp.mean((s < 1) * s + (s >= 1) * 2 * s)", "jump", "s >= 1"),
    "rebate": ("a", "s = a + z\ns[s > 1] -= 0.7\ns.mean()", "jump", "s > 1"),
    "reset-that-is-counted": ("a", "s = a + t\nm = s > 1\ns[m] -= 1\ns.mean() + 9 * m.mean()", "jump", "s > 1"),
    "second-of-abs": ("a", "diffmagic.grad(lambda s: np.mean(np.abs(z - s)) + s ** 2)(a)", "jump", "np.abs"),
    "second-of-clip": ("a", "diffmagic.grad(lambda s: np.mean(np.clip(z + s, 1, 9)) + s ** 2)(a)", "jump", "np.clip"),
    "warm-start": ("a", ITERATE.format("root", "abs(new - m) < 1e-10"), "kink", "< 1e-10"),
    "lukewarm-start": ("a", ITERATE.format("root + 1e-7", "abs(new - m) < 1e-6"), "kink", "< 1e-6"),
    "warm-array": ("a", ITERATE.format("np.full(3, root)", "np.all(abs(new - m) < 1e-10)"), "kink", "< 1e-10"),
    "warm-by-a-norm": ("a", ITERATE.format("np.full(3, root)", "np.linalg.norm(new - m) < 1e-9"), "kink", "< 1e-9"),
    "warm-by-allclose": ("a", ITERATE.format("np.full(3, root)", "np.allclose(new, m)"), "kink", "np.allclose"),
    "warm-and-relative": ("a", ITERATE.format("root", "abs(new - m) <= 1e-9 * abs(m)"), "kink", "<= 1e-9"),
    "shortcut-by-math": (
        "zero",
        "(1.0 if math.isclose(zero, 0, abs_tol=1e-9) else math.expm1(zero) / zero) + zero",
        "kink",
        "math.isclose",
    ),
    "shortcut-by-a-square": (
        "zeros",
        "q = zeros @ zeros\n(0 if q < 1e-20 else np.sin(q ** 0.5) * zeros[0] / q ** 0.5) + zeros.sum()",
        "kink",
        "q < 1e-20",
    ),
    "shortcut-in-an-array": (
        "zeros",
        "np.sum(np.where(abs(zeros) < 1e-9, 1, np.expm1(zeros) / (zeros + 1e-99)) + zeros)",
        "kink",
        "< 1e-9",
    ),
    "floor-and-ceil": (
        "two",
        "i, j = math.floor(two), math.ceil(two)\ntable[i] + (two - i) * (table[j] - table[i]) + two",
        "kink",
        "math.ceil",
    ),
    "bisection": ("a", BISECT.format(50, "np.cos(a * m) - m > 0"), "escaped", "> 0"),
    "short-bisection": ("a", BISECT.format(22, "m * m < a"), "escaped", "m * m < a"),
    "bisection-to-a-small-level": ("a", BISECT.format(22, "np.exp(-9 * a * m) > 0.001"), "escaped", "> 0.001"),
    "bisection-by-signs": ("a", BISECT.format(40, "(m * m - a) * (lo * lo - a) > 0"), "escaped", "> 0"),
    "bounce": ("a --check", BOUNCE.format("if x < 0 and v < 0:\n        v *= -0.8"), "jump", ""),
    "until-a-time": (
        "a --check",
        "s = now = 0.0\nwhile now < a:\n    now, s = now + 1e-3, s + 1e-3 * a\ns",
        "jump",
        "",
    ),
    "wrapped-position": ("a --check", "x = t / 2 + a\nx[x > 1] -= 1\nx @ t", "jump", ""),
    "paths-one-by-one": ("a --check", "sum(a for e in z[:1500] if e < a)", "jump", ""),
    "chaos": ("a", LOGISTIC.format(200, 3.85), "chaotic", "x ="),
    "lorenz": (
        "a",
        "u = np.array([1.0, 1.0, 20.0])\nfor _ in range(3000):\n    u = u + 0.01 * np.array([10 * (u[1] - u[0]), u[0] * (27 + a - u[2]) - u[1], u[0] * u[1] - 2.7 * u[2]])\nu[2]",
        "chaotic",
        "u =",
    ),
}
HARMLESS = {
    "relu-by-where": ("w", "h = X @ w\nnp.mean((np.where(h > 0, h, 0.1 * h) - y) ** 2)"),
    "huber": ("w", "e = X @ w - y\nnp.mean(np.where(abs(e) < 1, e * e / 2, abs(e) - 0.5))"),
    "huber-by-indexing": ("w", "e = abs(X @ w - y)\nnp.sum(e[e < 1] ** 2) / 2 + np.sum(e[e >= 1] - 0.5)"),
    "clip-by-writes": ("a", "x = z * a\nx[x > 1] = 1\nx[x < -0.2] = -0.2\nx @ z"),
    "call": ("a", "s = a + z\nnp.mean((s - 1) * (s > 1))"),
    "excess-by-indexing": ("a", "s = a + z\nnp.sum(s[s > 1] - 1)"),
    "abs-by-sign": ("a", "np.mean(np.sign(z - a) * (z - a))"),
    "guarded-root": ("a", "x = z + a\nnp.mean(np.where(x > 0, np.where(x > 0, x, 1) ** 1.5, 0))"),
    "upwind": (
        "a",
        "u = np.sin(6 * t) * a\nfor _ in range(40):\n    u = u - 0.2 * np.where(u > 0, u * (u - np.roll(u, 1)), u * (np.roll(u, -1) - u))\nu @ u",
    ),
    "soft-spheres": ("a", "np.sum(np.where(r < a, (a - r) ** 2, 0))"),
    "nearest-image": ("a", "d = 3 * z * a\nd = d - 2 * np.round(d / 2)\nnp.sum(np.exp(-9 * d * d))"),
    "interpolation": (
        "a",
        "x = t * a * 20\ni = np.floor(x).astype(int)\nnp.sum(table[i] + (x - i) * (table[i + 1] - table[i]))",
    ),
    "interpolation-by-remainder": (
        "a",
        "x = t * a * 20\ni = x.astype(int)\nnp.sum(table[i] * (1 - x % 1) + table[i + 1] * (x % 1))",
    ),
    "wrap-by-a-write": ("a", "x = t / 2 - a\nx[x < 0] += 1\nnp.sin(2 * np.pi * x) @ t"),
    "wrap-by-where": ("a", "x = t / 2 + a\nnp.sin(2 * np.pi * np.where(x > 1, x - 1, x)) @ t"),
    "wrap-at-two-walls": (
        "a",
        "x = t * a * 2 - 0.7\nnp.sin(2 * np.pi * np.where(x < 1, np.where(x < 0, x + 1, x), x - 1)) @ t",
    ),
    "wrap-by-a-product": ("a", "x = t + a\nnp.sin(np.pi * (x - 2 * (x > 2))) @ t"),
    "nearest-image-by-writes": ("a", "d = z * a\nd[d > 0.5] -= 1\nd[d < -0.5] += 1\nd @ d"),
    "pieces-that-meet": ("a", "s = a + z\nnp.mean((s < 1) * s + (s >= 1) * s * s)"),
    "call-spread": ("a", "s = np.exp(a * z)\nnp.mean((s - 1) * ((s > 1) & (s <= 1.5)) + 0.5 * (s > 1.5))"),
    "root-of-selected": ("a", "s = a + z\nnp.sqrt(s[s > 0]).sum()"),
    "root-with-nan": ("a", "s = a + z\nnp.mean(np.where(s > 0, np.sqrt(s), 0))"),
    "nearest-centre": (
        "a",
        "d = (Z.reshape(-1, 1) - np.array([-a, a, 2])) ** 2\nnp.sum(d * (d <= d.min(1, keepdims=True)))",
    ),
    "expected-shortfall": ("a", "s = a * z + z[::-1]\ns[s > np.quantile(s, 0.9)].mean()"),
    "largest-by-a-sort": ("a", "s = a * z + z[::-1]\nnp.mean(s * (s >= np.sort(s)[-500]))"),
    "threshold-out-of-reach": ("a", "np.mean((a + z > -9) * a * z * z)"),
    "fixed-mask": ("a", "np.mean((z > 1) * a * z)"),
    "few-entries": ("w", "np.sum(np.where(w > 0, w + 1, 0))"),
    "coarse-rounding": ("a", "np.floor(a * 4) * a"),
    "negligible-cutoff": ("a", "np.sum(np.exp(-30 * r * r / a) * (r < a))"),
    "straight-through": ("a", "x = a * t\nnp.sum(x + diffmagic.stop_gradient(np.round(x, 2) - x))"),
    "steps-of-a-moving-size": ("a", "n, s = int(a / 0.01), 0.0\nfor _ in range(n):\n    s += a / n * a\ns"),
    "cold-start": ("a", ITERATE.format("0.0", "abs(new - m) < 1e-10")),
    "cold-and-loose": ("a", ITERATE.format("0.0", "abs(new - m) < 1e-4")),
    "cold-array": ("a", ITERATE.format("np.zeros(3)", "np.all(abs(new - m) < 1e-12)")),
    "cold-by-allclose": ("a", ITERATE.format("np.zeros(3)", "np.allclose(new, m)")),
    "newton": ("a", "m = 1.0\nwhile abs(step := (m * m - a) / (2 * m)) > 1e-14:\n    m -= step\nm"),
    "conjugate-gradients": (
        "a",
        "A = 2 * np.eye(60) - np.eye(60, k=1) - np.eye(60, k=-1) + (a - 0.0123) * np.eye(60)\nx, e = 0, np.random.default_rng(27).normal(size=60)\np, s = e, e @ e\n"
        "while s > 1e-20:\n    h = s / (p @ (q := A @ p))\n    x, e = x + h * p, e - h * q\n    p, s = e + (e @ e) / s * p, e @ e\nx @ x",
    ),
    "series": (
        "a",
        "total = term = 1.0\nn = 0\nwhile abs(term) > 1e-16:\n    n += 1\n    term = term * a / n\n    total += term\ntotal",
    ),
    "decay-with-a-sign-test": (
        "a",
        "x, s = 1.0, 0.0\nfor _ in range(60):\n    x *= -a / 2\n    s += x if x > 0 else -x\ns",
    ),
    "assertion": (
        "w",
        "assert np.isclose(w.sum(), 0.4)\nif not np.allclose(w, w.round(1)):\n    raise ValueError\nw @ w",
    ),
    "underflow-guard": ("a", "p = np.exp(-t * 400 * a)\nnp.sum(np.where(p < 1e-200, 0, p))"),
    "floor-at-a-whole-number": ("two", "i = math.floor(two)\ntable[i] + (two - i) * (table[i + 1] - table[i])"),
    "small-units": ("a", "gap = a * 1e-7\n(gap if gap < 1e-6 else 0) * 1e7"),
    "spring-wall": ("a --check", BOUNCE.format("if x < 0:\n        v -= x")),
    "one-jump-nearby": ("a --check", "a * a if a > 0.61 else 5"),
    "oscillation": ("a --check", "np.sin(300 * a) if a > 0 else 0"),
    "corners": ("a --check", "sum(max(e - a, 0) for e in z[:300])"),
    "periodic-orbit": ("a", LOGISTIC.format(200, 3.2)),
    "short-chaos": ("a", LOGISTIC.format(8, 3.85)),
    "growth": ("a", "x = 1.0\nfor _ in range(300):\n    x *= 1 + a\nx"),
    "near-a-zero": ("a", "x = a\nfor _ in range(200):\n    x = x * 1.0 + 0.0\nx - 0.6123 + 1e-12"),
}


@pytest.mark.parametrize("name", MISLEADING)
def test_misleading(nb, name):
    line, cell, kind, at = MISLEADING[name]
    result = nb.grad(SETUP, line, cell)
    assert kinds(result) == [kind]
    assert any(at in (finding.source or "") for finding in result.findings)
    assert "checked" not in repr(nb.run(f"%%grad {line} --check\n{cell}"))


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless(nb, name):
    assert kinds(nb.grad(SETUP, *HARMLESS[name])) == []


@pytest.mark.parametrize("name", ["barrier-in-a-loop", "function-of-selected", "write-of-a-constant", "warm-array"])
def test_the_same_when_values_are_computed_again(nb, name):
    line, cell, kind, _ = MISLEADING[name]
    kept = nb.grad(SETUP, line, cell)
    with recomputing(200_000):
        again = nb.run(f"%%grad {line}\n{cell}\n".replace(cell, "_ = [np.sin(z * a) for _ in range(9)]\n" + cell))
    assert (kinds(again), again[line]) == ([kind], pytest.approx(kept[line]))


def test_two_sides_that_meet_seldom_differ_by_chance(nb):
    nb.grad(SETUP, "a --function f", "e = abs(z - a)\nm = e < 1\nnp.sum(e[m] ** 2) / 2 + np.sum(e[~m] - 0.5)")
    alarms = 0
    for seed in range(100):
        nb["z"][:] = np.random.default_rng(seed).normal(size=5000)
        alarms += bool(kinds(nb["f"].grad()))
    assert alarms <= 2


def test_a_hessian_that_lies_in_corners(nb):
    nb.grad(SETUP, "a --function f", "np.mean(np.maximum(a * np.exp(0.2 * z) - 0.6, 0))")
    with pytest.warns(nb["diffmagic"].GradientWarning, match=r"(?s)jump.*np\.maximum"):
        np.testing.assert_array_equal(nb["f"].hessian(), [[0]])
