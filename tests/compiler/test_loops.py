"""Loops stay loops: one turn is compiled, whatever differs from turn to turn, and long ones are computed again."""

import numpy as np
import pytest

import diffmagic
from diffmagic.compiler import recordings, replayed, translation
from tests.compiler.loops import as_loops
from tests.compiler.test_replay import assert_same, both
from tests.notebook import differences, kinds

pytest.importorskip("llvmlite")
SETUP = """
import scipy.special
rng = np.random.default_rng(0)
w, a = np.array([0.3, -0.8, 1.1]), 0.7
data, rows, wide = rng.normal(size=30), rng.normal(size=(30, 12)), rng.normal(size=(30, 2, 1500))
picks = rng.integers(12, size=(30, 5))
"""
LOOPS = {
    "numbers": "s = a\nfor i, x in enumerate(data):\n    s = math.sin(s * w[i % 3]) + x / (i + 2) + s ** 2 / 9\ns",
    "leapfrog": "old, u = np.zeros(12), rows[0] * a\nfor x, seen in zip(data, rows):\n    old[1:-1] = 2 * u[1:-1] - old[1:-1] + w[0] ** 2 * np.tanh(u[2:] - 2 * u[1:-1] + u[:-2])\n    old[5] += x * w[1]\n    old, u = u, old\nnp.sum((u - seen) ** 2) * w[2]",
    "history": "h = np.zeros((30, 12))\nh[0] = a\nfor i in range(1, 30):\n    h[i] = np.tanh(h[i - 1] * w[0] + h[i // 2, ::-1] * w[1] + rows[i])\nnp.sum(h ** 2) * w[2]",
    "entries": "m = rows[:6, :6] * a + 4 * np.eye(6)\nfor i in range(6):\n    for j in range(i):\n        for k in range(6):\n            m[i, k] -= m[j, k] * m[i, j] * w[k % 3] / 9\nnp.sum(m ** 2)",
    "list": "xs = [rows[0] * a]\nfor row in rows:\n    xs.append(np.sin(xs[-1] * w[0] + xs[len(xs) // 3] * w[1]) + row)\nnp.sum(np.array(xs) ** 2) * w[2]",
    "indices": "u = rows[0] * a\nfor p in picks:\n    v = u[p] * w[0]\n    np.add.at(u, p[::-1], np.sin(v))\n    u[p] = np.cos(v + w[1])\nu @ u * w[2]",
    "long-data": "s = np.full(1500, a)\nfor z in wide:\n    s = s * np.exp(w[0] * z[0] / 30) + w[1] * z[1] / 30\nnp.mean(s ** 2) * w[2]",
    "invariant": "m = np.outer(rows[0], rows[1]) * a / 9\nx = rows[2] * w[0]\nfor row in rows:\n    x = np.tanh(m @ x + row * w[1])\nm[0] = x\nnp.sum(m ** 2) * w[2]",
    "fresh": "s = a\nfor x in data:\n    y = np.full(12, x)\n    y[3] = s\n    y[5:8] = w * s\n    s = np.mean(np.sin(y))\ns",
    "calls": "u = rows[0] * a\nfor row in rows[:12]:\n    q, r = np.linalg.qr(np.stack([u, row * w[0] + 1], 1))\n    u = np.cumsum(q[:, 1] * r[0, 1]) * w[1] + scipy.special.erf(u + w[2])\nu @ u",
    "complex": "z = rows[0] * (a + 1j)\nfor p, row in zip(picks, rows):\n    z = np.fft.ifft(np.fft.fft(z) * np.exp(1j * w[0] * row))\n    z[p] *= w[2]\n    z.real[p[0]] += w[1]\nnp.sum(abs(z) ** 2)",
    "growing": "u = data * a\nfor i in range(1, 30):\n    u[i] += np.tanh(u[:i] @ data[:i] * w[i % 3])\nu @ u",
    "branches": "s = a\nfor x in data:\n    s = s * w[0] + x if x > 0 else np.exp(s * w[1] / 9) + max(w[2], s - 99)\ns",
    "single": "u = (rows[0] * a).astype('f')\nfor row in rows.astype('f'):\n    u += np.float32(0.1) * np.sin(u * w.astype('f')[0] + row)\nnp.sum(u ** 2) * w @ w",
    "fortran": "g = np.asfortranarray(rows[:5] * a)\nfor i in range(12):\n    g[:, i] = np.sin(g[:, i - 1] * w[0] + g[i % 5, i])\n    g = np.roll(g, (1, 2), (0, 1)) * w[2]\nnp.sum(g * rows[:5]) * w[1]",
    "draws": "u = rows[0] * a\nfor _ in range(30):\n    u = np.sin(u * w[0]) + w[1] * rng.normal(size=12) + w[2] * rng.random()\nu @ u",
    "seeded": "own, u = np.random.default_rng(1), rows[0] * a\nfor _ in range(30):\n    u = np.sin(u * w[0]) + own.normal(w[1], w[2], 12)\nu @ u",
}
MOVED = {"w": np.array([0.4, -0.7, 0.9]), "a": 0.55}


def assert_replays(nb, body, line="w a", rtol=1e-8):
    eager, _ = both(nb, f"print('ran')\n{body}", line)
    nb.shell.user_ns["moved"], state = MOVED, nb["rng"].bit_generator.state
    replays = nb.run("[fast.grad(**moved) for _ in range(2)]")
    assert (replays[0].findings, "ran\n" in nb.printed) == ((), False)
    after, nb["rng"].bit_generator.state = nb["rng"].bit_generator.state, state
    for replay in replays:
        assert_same(replay, eager.grad(**MOVED), rtol)
    assert nb["rng"].bit_generator.state == after


@pytest.mark.parametrize("budget", [None, 1, 2000])
@pytest.mark.parametrize("name", LOOPS)
def test_loops(nb, name, budget):
    nb.run(SETUP)
    with as_loops(budget) as plans:
        assert_replays(nb, LOOPS[name], rtol=1e-4 if name == "single" else 1e-8)
    assert budget != 1 or plans[0].pieces > 5 or name == "numbers"  # which has nothing to save


@pytest.mark.parametrize("name", LOOPS)
def test_jacobians_of_loops(nb, name):
    nb.run(SETUP)
    *statements, loss = LOOPS[name].splitlines()
    with as_loops(300):
        for rows in (2, 9):  # by rows, and by columns
            body = "\n".join([*statements, f"np.sin(({loss}) * data[:{rows}] / 99)"])
            assert_replays(nb, body, "w a --jacobian", 1e-3 if name == "single" else 1e-7)


def test_a_run_that_has_outgrown_its_budget(nb):
    nb.run(SETUP + "%config DiffMagics.tape_budget = 2_000_000\nwide = rng.normal(size=(300, 2, 1500))")
    assert_replays(nb, LOOPS["long-data"])
    want = differences(lambda a: nb["eager"](a=float(a[0])), np.array([0.7]))
    assert nb["fast"].grad()["a"] == pytest.approx(want[0], rel=1e-6)


def test_the_code_does_not_grow_with_the_steps(monkeypatch):
    sizes = []
    made = translation.Translation.__init__
    monkeypatch.setattr(
        translation.Translation, "__init__", lambda x, *args: made(x, *args) or sizes.append(len(x.graph.nodes))
    )

    def decay(rate, steps):
        u = np.ones(50)
        for i in range(steps):
            for _ in range(4):
                u[1:] -= rate * u[1:] / (i + 1)
        return u[-1]

    totals = []
    for steps in (100, 3000):
        fast, _ = diffmagic.grad(decay, compile=True), sizes.clear()
        for rate in (0.1, 0.2):
            i = np.arange(1, steps + 1)
            assert fast(rate, steps) == pytest.approx(np.prod((1 - rate / i) ** 4) * np.sum(-4 / (i - rate)))
        totals.append(sum(sizes))
    assert totals[0] == totals[1] < 200


def test_recording_runs_the_cell_once(nb):
    nb.run(SETUP)
    runs, original = [], replayed.Replayed.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replayed.Replayed, "run", lambda *args, **hooks: runs.append(1) or original(*args, **hooks))
        nb.run(f"%%grad w a --quiet --compile --function fast\n{LOOPS['leapfrog']}")
        for a in (0.1, 0.2, 0.3):
            nb["fast"].grad(a=a)
    assert len(runs) == 2  # the cell's own, and the first call


@pytest.fixture
def recorded(monkeypatch):
    made = []
    monkeypatch.setattr(replayed, "Recording", lambda *args: made.append(recordings.Recording(*args)) or made[-1])
    return made


def test_changing_branches_are_never_compiled(nb, recorded):
    nb.run(SETUP)
    nb.run(
        "%%grad a --quiet --compile --function fast\ns = 0.0\nfor i in range(500):\n    s += a * i if math.sin(a * i) > 0 else 0\ns"
    )
    for a in np.linspace(1, 2, 6):
        found = nb["fast"].grad(a=a)
        assert found["a"] == sum(i for i in range(500) if np.sin(a * i) > 0)
    (note,) = found.findings
    assert (note.kind, note.line, "another way each time" in str(note), recorded) == ("eager", 4, True, [])


def test_branches_that_stay_are_compiled(nb, recorded):
    nb.run(SETUP)
    nb.run(
        "%%grad a --quiet --compile --function fast\ns = 0.0\nfor i in range(500):\n    s += a * i if a * i > -1 else 0\ns"
    )
    assert [nb["fast"].grad(a=a)["a"] for a in (1.0, 2.0, -0.4)] == [124_750, 124_750, 3]
    assert len(recorded) == 1


def test_a_short_fit_does_not_record(nb, recorded):
    nb.run(SETUP)
    nb.run("%%fit a --quiet\n(a - 2) ** 2")
    assert (nb["a"], recorded) == (pytest.approx(2), [])


def test_long_arguments_are_neither_kept_nor_changed():
    fast, rng = diffmagic.grad(lambda x, y: np.sum(np.sin(x) * y), (0, 1), compile=True), np.random.default_rng(0)
    given = [(rng.normal(size=(300, 200)), rng.normal(size=(300, 400))[:, ::step][:, :200]) for step in (1, 1, 2, 1)]
    copies = [(x.copy(), y.copy()) for x, y in given]
    found = [fast(*args) for args in given]
    np.testing.assert_equal(given, copies)
    for (x, y), gradients in zip(given, found, strict=True):
        np.testing.assert_allclose(gradients, [np.cos(x) * y, np.sin(x)], atol=1e-14)


@pytest.mark.parametrize(
    "change",
    [
        "wide[7, 1, 9] += 1",
        "old = wide\nwide = wide.copy()\nold[:] = 0",
        "wide.shape = (30, 1500, 2)\nwide = wide.transpose(0, 2, 1)",
    ],
)
def test_long_data_is_read_where_it_lies(nb, change):
    nb.run(SETUP)
    eager, fast = both(nb, LOOPS["long-data"])
    nb.run(change)
    for _ in range(3):
        assert_same(fast.grad(), eager.grad())
    assert kinds(fast.grad(), "note") == []


def test_data_that_the_cell_overwrites(nb):
    nb.run(SETUP)
    assert_replays(nb, "wide[:, 0] = 1\nx = np.sin(wide * a)\nwide[:, 0] = 2\nnp.sum(x * wide) * w @ w")
