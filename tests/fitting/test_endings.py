"""Convergence, interrupts, `--strict` and undoing."""

import numpy as np
import pytest
from scipy import optimize

from diffmagic.magics import progress
from diffmagic.run.objective import Objective

ROSENBROCK = "100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2"
STOP = "import itertools\nw, calls = np.array([-1.2, 1.0]), itertools.count()"
STOPPED = f"if next(calls) == 25:\n    raise KeyboardInterrupt\n{ROSENBROCK}"
LINE = "rng = np.random.default_rng(0)\nX = rng.normal(size=(10, 4, 2))\ny = X @ [5, -8] + rng.normal(size=(10, 4))"


@pytest.mark.parametrize("steps", [3, 30, 100, 200])
@pytest.mark.parametrize(
    ("flags", "loss"),
    [
        ("", ROSENBROCK),
        ("--over A,b=zip(X,y)", "np.sum((A @ w - b) ** 2)"),
        ("--over shift=[-90,90]", "(w[0] - 5 - shift) ** 2 + (w[1] + 8 + shift) ** 2"),
        ("", "np.sum((w - rng.normal([5, -8], 9)) ** 2)"),
    ],
)
def test_adam_converges_only_near_the_optimum(nb, flags, loss, steps):
    nb.run(f"{LINE}\nw = np.array([-1.2, 1.0])")
    fit = nb.run(f"%%fit w --method adam --steps {steps} {flags}\n{loss}")
    best = [1, 1] if loss == ROSENBROCK else [5, -8]
    assert not fit.converged or np.allclose(nb["w"], best, rtol=0.3), nb["w"]


def test_adam_over_batches_converges(nb):
    nb.run(f"{LINE}\nw = np.array([4.0, -4.0])")
    assert nb.run("%%fit w --method adam --over A,b=zip(X,y)\nA @ w - b").converged
    np.testing.assert_allclose(nb["w"], np.linalg.lstsq(nb["X"].reshape(-1, 2), nb["y"].ravel())[0], atol=0.01)


@pytest.mark.parametrize("flags", ["--lr 2", "--strict", "--lr 2 --strict"])
def test_an_interrupt_shows_the_loss_of_the_values_kept(nb, flags):
    nb.run(STOP)
    assert isinstance(nb.error(f"%%fit w {flags}\n{STOPPED}"), KeyboardInterrupt)
    assert nb["fit"].value == pytest.approx(optimize.rosen(nb["w"]))
    assert nb["fit"].value < optimize.rosen([-1.2, 1])


def test_strict_says_that_it_undid_the_fit(nb):
    nb.run(STOP)
    text = str(nb.error(f"%%fit w --strict --steps 2\n{ROSENBROCK}"))
    assert ("kept" in text, "starting values back" in text, list(nb["w"])) == (False, True, [-1.2, 1])


def test_an_interrupt_in_the_hessian_keeps_the_fit(nb, monkeypatch):
    def second(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(Objective, "second", second)
    nb.run(STOP)
    assert isinstance(nb.error(f"%%fit w --errors\n{ROSENBROCK} + 2"), KeyboardInterrupt)
    np.testing.assert_allclose([*nb["w"], nb["fit"].value], [1, 1, 2], rtol=1e-5)
    assert nb["fit"].converged and "before the standard errors" in nb.printed


def test_a_refused_hessian_keeps_the_fit(nb):
    nb.run(f"{STOP}\n%config DiffMagics.max_jacobian = 3")
    (finding,) = nb.run(f"%%fit w --errors\n{ROSENBROCK}").findings
    np.testing.assert_allclose(nb["w"], 1, rtol=1e-5)
    assert "max_jacobian" in str(finding)


@pytest.mark.parametrize(("flags", "line"), [("", "Hessian row 2 of 2"), ("--over i=[0,1]", "batch 2 of 2")])
def test_the_hessian_shows_progress(nb, monkeypatch, flags, line):
    shown = []
    monkeypatch.setattr(progress.Meter, "__call__", lambda self, done: shown.append(repr(done).strip()))
    nb.run(STOP)
    nb.run(f"%%fit w --errors {flags}\n{ROSENBROCK}")
    assert shown[-1] == line


@pytest.mark.parametrize(
    ("name", "rebinding", "read"),
    [
        ("w", "w = w * 2", "w"),
        ("p", "p['w'] = p['w'] * 2", "p['w']"),
        ("p", "p = {k: v * 2 for k, v in p.items()}", "p['w'] + p['b'] * np.array([0, 1])"),
    ],
)
def test_undo_after_the_cell_rebinds(nb, name, rebinding, read):
    nb.run("w = np.ones(2)\np = {'w': w, 'b': 1.0}")
    w, p = nb["w"], nb["p"]
    fit = nb.run(f"%%fit {name}\n{rebinding}\n{read} - 6")
    np.testing.assert_allclose(nb.run(read), 6)
    fit.undo()
    assert (nb["w"] is w, nb["p"] is p, p["w"] is w, list(w), p["b"]) == (True, True, True, [1, 1], 1)
