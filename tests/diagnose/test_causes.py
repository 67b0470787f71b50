"""Findings that must name the true cause, and hints that must work."""

import numpy as np
import pytest

import diffmagic
from diffmagic.diagnose.analysis import Analysis
from tests.notebook import kinds

LOOP = "n = 0\nwhile n < limit:\n    n += 1\n"


@pytest.mark.parametrize(
    ("cell", "kind"),
    [
        (LOOP + "a * 2", "unused"),
        (LOOP + "print(n)\nm = n + 1\na * 2", "unused"),
        ("m = count()\na * 2", "unused"),
        ("idle(a)", "unused"),
        (LOOP + "m = n + 1\na * m", "discrete"),
        (LOOP + "a * reads_n()", "discrete"),
        ("xs = []\nwhile len(xs) < limit:\n    xs.append(a)\nsum(xs)", "discrete"),
        ("a * count()", "discrete"),
    ],
)
def test_a_parameter_that_steers_a_loop(nb, cell, kind):
    body = "".join(f"    {line}\n" for line in LOOP.splitlines())
    setup = f"a, limit = 1.0, 2.5\ndef reads_n(): return n\ndef count():\n{body}    return n\ndef idle(a):\n{body}    return a"
    assert kinds(nb.grad(setup, "a limit", cell)) == [kind]


@pytest.mark.parametrize("test", ["abs(x * x - a) < 1e-12", "x * x - a == 0", "abs(step) < 1e-30", "not step"])
@pytest.mark.parametrize("a", [4.0, 9.0, 6.25])
def test_newtons_method_that_has_converged_is_quiet(nb, test, a):
    cell = f"x = 1.0\nfor _ in range(50):\n    step = (x * x - a) / (2 * x)\n    if {test}: break\n    x -= step\nx"
    grads = nb.grad(f"a = {a}", "a", cell)
    assert not kinds(grads) and grads["a"] == pytest.approx(0.5 / a**0.5)
    assert kinds(nb.grad("", "a", cell.replace("x = 1.0", f"x = {a**0.5}") + " + a")) == ["kink"]  # a warm start


@pytest.mark.parametrize(
    ("path", "line"), [("W", "W = W.copy()"), ("b", "b += 1"), ("cfg['gain']", "cfg['gain'] *= 2"), ("b", "del b")]
)
def test_a_parameter_that_is_rebound(nb, path, line):
    setup = "W, b, cfg = np.ones(2), 1.0, {'gain': 1.5}"
    grads = nb.grad(setup, "W b cfg W", f"loss = W.sum() * b * cfg['gain']\n{line}\nloss")
    assert [(f.kind, f.severity, f.params, f.source) for f in grads.findings] == [("rebound", "note", (path,), line)]


def test_the_advised_copy_leaves_the_parameter_alone(nb):
    nb.run("W = np.ones(2)")
    assert "work = W.copy()" in nb.error("%%grad W\nW[0] = 3\nW.sum()").finding.hint
    grads = nb.run("%%grad W\nwork = W.copy()\nwork[0] = 3\nwork.sum()")
    assert list(grads[nb["W"]]) == [0, 1] and not grads.findings


def test_a_number_given_to_gradient():
    b = 2.0
    with pytest.warns(diffmagic.GradientWarning, match="a number has no identity"):
        diffmagic.gradient(lambda: b**2, {"b": b})
    held, b = {"b": b}, np.array(b)
    assert diffmagic.gradient(lambda: held["b"] ** 2, held)["b"] == diffmagic.gradient(lambda: b**2, {"b": b})["b"] == 4


def test_a_last_assignment_is_one_visit(nb):
    grads = nb.grad("a = 2.0", "a --lines", "loss = a * a")
    assert [[len(probe.norms) for probe in probes] for _, _, probes in grads._details.lines] == [[1]]


@pytest.mark.parametrize(
    ("residuals", "column"),
    [
        ("np.abs(a * t + 0j) ** 2", "2 * a * t ** 2"),
        ("np.where(t > 0, np.sqrt(a * t), 0)", "np.sqrt(t / a) / 2"),
        ("np.sqrt((a - 2) * (t == 0) + t * a) ** 2", "np.where(t == 0, np.nan, t)"),
    ],
)
def test_an_exact_zero_costs_few_passes(nb, monkeypatch, residuals, column):
    passes, pull = [], Analysis.pull
    monkeypatch.setattr(Analysis, "pull", lambda self, seed: passes.append(1) or pull(self, seed))
    grads = nb.grad("a, t = 2.0, np.linspace(0, 1, 3000)", "a --jacobian", residuals)
    assert np.allclose(grads["a"], nb.run(column), equal_nan=True) and len(passes) < 30
    assert kinds(grads) == ["nonfinite"] * ("nan" in column)
