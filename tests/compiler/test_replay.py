"""A replay gives the eager answer, whatever has changed since the recording."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

import diffmagic
from diffmagic.compiler import prospects, replayed
from diffmagic.compiler.recordings import Recording
from tests.core.test_writes import compiled, earlier, programs
from tests.notebook import kinds

pytest.importorskip("llvmlite")
SETUP = """
import scipy.special
w, a = np.array([0.3, -0.8, 1.1]), 0.7
data, count, settings, runs = np.arange(3.0), 3, {"gain": 2.0}, []
class Model:
    offset = 1.0
def shape(x):
    return np.tanh(x)
rng = np.random.default_rng(0)
"""


def both(nb, body, line="w a"):
    nb.run(f"%%grad {line} --quiet --function eager\n{body}")
    nb.run(f"%%grad {line} --quiet --compile --function fast\n{body}")
    nb["fast"].grad()
    return nb["eager"], nb["fast"]


def assert_same(got, want, rtol=1e-9):
    np.testing.assert_allclose(got.value, want.value, rtol=rtol)
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=rtol, atol=1e-10, strict=True)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(programs)
def test_generated_programs(nb, lines):
    nb.shell.user_ns.update(program=compiled(lines), kept=earlier(), w=np.array([0.3, -0.8, 1.1, 0.6]))
    eager, fast = both(nb, "print('ran')\nprogram(w, kept)", "w")
    moved = np.array([-0.5, 0.2, 0.7, 1.3])
    assert_same(nb.run("fast.grad(w=np.array([-0.5, 0.2, 0.7, 1.3]))"), eager.grad(w=moved))
    assert "ran\n" not in nb.printed or kinds(fast.grad(w=moved)) == ["zero"]


@pytest.mark.parametrize(
    "change",
    [
        "a = -a",
        "count = 5",
        "data[1] = 9",
        "data = data[::-1] * 2",
        "w = np.ones(1)",
        "w = w.astype(np.float32).astype(float)[::-1]",
        "settings['gain'] = 3",
        "Model.offset = 2.0",
        "data.shape = (3, 1)",
        "w[0] = 2",
        "def shape(x): return np.sin(x)",
        "shape.__code__ = (lambda x: x ** 3).__code__",
    ],
)
def test_never_stale(nb, change):
    nb.run(SETUP)
    body = "x = w * np.cos(data)\nfor _ in range(count):\n    x = shape(x * a + Model.offset) if a > 0 else x * a\nsettings['gain'] * x.sum()"
    eager, fast = both(nb, body if "Model" in change else body.replace("Model.offset", "1"))
    fast.grad()
    nb.run(change)
    for _ in range(2):
        assert_same(fast.grad(), eager.grad())
    assert fast.grad().findings == ()


@pytest.mark.parametrize(
    "body",
    [
        "np.max(w) * a + np.sort(w)[0] + np.median(w)",
        "np.sum(np.sinc(w * a)) + np.linalg.norm(w, 1) + scipy.special.logsumexp(w)",
        "scipy.special.softmax(np.outer(w, data), 0)[0] @ scipy.special.log_softmax(w * a) + scipy.special.expit(a)",
        "scipy.special.logsumexp(np.outer(w, data) * a, axis=1) @ w + abs(a) + np.maximum(a, w[1]) + np.clip(a, 0, 1)",
        "np.sum(np.interp(w, data - 1, data ** 2)) * max(a, 0.1) + a",
        "np.abs(np.fft.rfft(w * np.exp(1j * a).real)).sum()",
        "np.linalg.eigvalsh(np.outer(w, w) + np.diag(data * a))[1]",
        "t = np.linspace(0, 1, 70_001)\nm = np.mean(np.exp(-a * t) * w[0])\nnp.sum((t * w[1] - m) ** 2 * (w[2] - 2 * t) * (2 * t < w[2]))",
        "p = np.cos(np.arange(600.0)).reshape(200, 3) * w\nd = np.sqrt(np.sum((p[:, None] - p) ** 2, -1) + a ** 2)\nnp.sum(np.where(d < 1, d - 1, 0).mean(1) ** 2)",
        "X = np.cos(np.arange(30_000.0)).reshape(-1, 3)\nnp.mean(np.tanh((X * a) @ np.outer(w, w) + w).sum(0) ** 2)",
        "np.sum(w * np.random.default_rng(1).normal(a, 1, 3))",
    ],
)
def test_other_values_without_python(nb, body):
    nb.run(SETUP)
    eager, _ = both(nb, f"print('ran')\n{body}")
    assert_same(nb.run("fast.grad(w=np.array([0.9, 0.01, 0.4]), a=-0.2)"), eager.grad(w=[0.9, 0.01, 0.4], a=-0.2))
    assert "ran\n" not in nb.printed


def test_draws_are_made_anew(nb):
    nb.run(SETUP)
    eager, fast = both(nb, "np.sum(rng.normal(w, a) ** 2) * rng.random()")
    state = nb["rng"].bit_generator.state
    replays = [fast.grad() for _ in range(3)]
    nb["rng"].bit_generator.state = state
    for replay in replays:
        assert_same(replay, eager.grad())
        assert replay.findings == ()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("import time\nw.sum() * a * (time.time() > 0)", "may give another answer"),
        ("w.sum() * a * np.random.default_rng().random()", "without a seed"),
        ("w.sum() * a * int(a * 1000)", "another way each time"),
    ],
)
def test_a_cell_that_cannot_be_replayed_says_why(nb, body, words):
    nb.run(SETUP)
    _, fast = both(nb, body)
    (note,) = [fast.grad(a=a) for a in np.linspace(1, 2, 6)][-1].findings
    assert (note.kind, note.severity, words in str(note)) == ("eager", "note", True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_findings_during_replay(nb):
    nb.run(SETUP)
    _, fast = both(nb, "np.log(a) + np.sum(np.maximum(w, 0)) + np.sum(np.where(w == 5, 0, w)[:0])")
    assert kinds(fast.grad(a=-1.0)) == ["nonfinite"]
    assert kinds(fast.grad(w=-np.ones(3))) == ["zero"]
    assert kinds(fast.grad(w=np.full(3, 5.0))) == ["kink"]


def test_batches_share_a_recording(nb):
    nb.run(SETUP + "batches = [data * i for i in range(6)]")
    grads = nb.run("%%grad w --over x=batches --compile\nprint('ran')\nw @ x ** 2")
    assert (grads["w"].tolist(), nb.printed.count("ran\n")) == ([0, 55, 220], 1)


def test_fit(nb):
    nb.run(SETUP)
    nb.run("%%fit w --compile\nnp.sum((np.exp(w) - data - 1) ** 2)")
    np.testing.assert_allclose(nb["w"], np.log([1, 2, 3]), atol=1e-6)


@pytest.mark.parametrize("points", [4, 30])  # by rows, and by columns
@pytest.mark.parametrize(
    "body",
    [
        "w[0] * np.exp(-a * t) + w[1] * np.sin(w[2] * t)",
        "y = np.zeros(len(t))\nfor i in range(1, len(t)):\n    y[i] = np.tanh(y[i - 1] * a + w[i % 3])\ny - t",
        "np.cumsum(np.interp(t * a, data, w ** 2)) * np.max(w) + np.linalg.solve(np.diag(w) + a, data)[0]",
        "np.outer(w, np.maximum(t, a)) * rng.normal(size=len(t))",
    ],
)
def test_jacobians_and_values(nb, body, points):
    nb.run(SETUP + f"t = np.linspace(0.1, 1.9, {points})")
    eager, fast = both(nb, f"print('ran')\n{body}", "w a --jacobian")
    fast()
    state, moved = nb["rng"].bit_generator.state, {"w": np.array([0.9, 0.2, 0.4]), "a": 0.55}
    nb.shell.user_ns["moved"] = moved
    got, value = nb.run("fast.grad(**moved), fast(**moved)")
    assert (got.findings, "ran\n" in nb.printed) == ((), False)
    nb["rng"].bit_generator.state = state
    assert_same(got, eager.grad(**moved))
    np.testing.assert_allclose(value, eager(**moved), strict=True)


@pytest.mark.parametrize("loss", ["np.sum((np.exp(w) - data - 1) ** 2)", "np.exp(w) - data - 1"])
def test_a_fit_records_unasked(nb, monkeypatch, loss):
    monkeypatch.setattr(prospects, "_PATIENCE", 1e-6)
    made = []
    monkeypatch.setattr(replayed, "Recording", lambda *args: made.append(Recording(*args)) or made[-1])
    nb.run(SETUP)
    assert nb.run(f"%%fit w\n{loss}").findings == ()
    np.testing.assert_allclose(nb["w"], np.log([1, 2, 3]), atol=1e-6)
    assert len(made) in (1, 2)


def test_batches_say_why_they_are_not_replayed(nb):
    nb.run(SETUP + "import time")
    grads = nb.run("%%grad w --over x=[data,data] --compile\nw @ x * (time.time() > 0)")
    assert kinds(grads, "note") == ["eager"]


def test_least_squares(nb):
    nb.run(SETUP + "t = np.linspace(0, 3, 50)\ny = 2 * np.exp(-0.4 * t)\nb = 1.0")
    nb.run("%%fit a b --compile\nb * np.exp(-a * t) - y")
    np.testing.assert_allclose([nb["a"], nb["b"]], [0.4, 2])


def test_jacobians_of_python_functions(capsys):
    def wave(x):
        print("ran")
        return np.sin(x * np.arange(9.0))

    fast, several = (diffmagic.jacobian(f, compile=True) for f in (wave, lambda x: {"square": x * x}))
    for x in (1.0, 2.0, 3.0):
        np.testing.assert_allclose(fast(x), np.arange(9) * np.cos(x * np.arange(9)))
        assert several(x) == {"square": 2 * x}
    assert capsys.readouterr().out.count("ran") == 1


def test_python_functions(capsys):
    def loss(p, scale, x):
        print("ran")
        return scale * np.sum(np.sin(p["w"] * x))

    fast, x = diffmagic.value_and_grad(loss, compile=True), np.arange(3.0)
    for w, scale in [(1.0, 2), (2.0, 2), (3.0, 2), (3.0, 5)]:
        value, gradient = fast({"w": w}, scale, x)
        np.testing.assert_allclose([value, gradient["w"]], [scale * np.sin(w * x).sum(), scale * x @ np.cos(w * x)])
    assert capsys.readouterr().out.count("ran") == 2


@pytest.mark.parametrize(
    "body",
    [
        "np.sum(w) / len(np.flatnonzero(w > 0)) + a",
        "c = np.ones(6000)\ny = np.where(np.tile(w, 2000) > 0, a, c)\nc[:] = 7\nnp.sum(y * w[0])",
        "np.sum(np.sinc((w - 0.3) * a))",
        "diffmagic.grad(lambda x: np.max(x) ** 2)(w) @ data * a",
        "try:\n    r = math.log(w[1])\nexcept ValueError:\n    r = w @ w\nr * a",
        "float(f'{np.floor(w[2] * 3)}') * a + w.sum()",
    ],
)
def test_choices_that_leave_no_branch(nb, body):
    nb.run(SETUP + "import diffmagic")
    eager, fast = both(nb, body)
    assert_same(fast.grad(w=[-0.9, 2.0, -0.4]), eager.grad(w=[-0.9, 2.0, -0.4]))
