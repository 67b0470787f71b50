"""Runs that outgrow their budget drop their values and compute them again, and give the same derivatives."""

import numpy as np
import pytest

import diffmagic
from tests.budget import recomputing
from tests.gpu.conftest import run_on
from tests.notebook import differences, kinds

SETUP = """
import diffmagic, scipy.linalg, scipy.ndimage, scipy.special
p, x0, data = np.array([0.7, 1.3, 0.4]), np.linspace(0.1, 1, 12), np.cos(np.arange(240.0)).reshape(20, 12)
"""
TURNS = {
    "rebinding": "u, v = u + 0.1 * (p[0] * v + np.roll(u, 1) * p[1] * row), v - 0.1 * np.sin(p[2] * u)",
    "slices": "v[1:-1] = 0.5 * v[1:-1] + 0.1 * p[0] * (u[2:] - u[:-2]) * p[1]; v[3] += p[2] * row[0]; u, v = v, u",
    "entries": "u[i % 12] = np.tanh(u[i % 12 - 1] * p[0] + v[3] * p[1]); v += 0.1 * u * p[2]",
    "views": "w = u.reshape(3, 4).T; w[1:] += 0.05 * np.sin(w[:-1] * p); v[::-1] -= 0.1 * u",
    "overwritten constants": "work[:] = row; work *= 0.1; u = u + np.sin(u * p[0]) * work; work[2] = i; v += work * p[1] * p[2] / 9",
    "masks": "u[row > 0] *= p[0] + 0.2; v[v > 0.55] -= 0.01 * p[1]; u = u + 0.1 * p[2] * v",
    "computed indices": "k = np.argsort(u); v[k[:4]] += 0.1 * p[0] * u[k[-4:]]; np.add.at(u, k // 2, 0.01 * p[1] * p[2] * v)",
    "branches": "u = u + 0.1 * (p[0] * v if u.sum() < 9 else -p[1] * u); v = np.maximum(v, p[2]) * 0.99",
    "several results": "w, V = np.linalg.eigh(np.diag(x0 * 9) + np.outer(u, u) * p[0]); u = np.tanh(V[0] ** 2 * p[1] + u); v += p[2] * w / 99",
    "complex": "z = np.fft.fft(u) * np.exp(0.1j * p[0] * x0); u = np.fft.ifft(z).real + 0.1 * p[1] * row; v += abs(z) * p[2] / 99",
    "libraries": "u = scipy.ndimage.gaussian_filter1d(u * p[0], 1) + scipy.special.softmax(v * p[1]); v += p[2] * u / 9",
    "a history": "past.append(u); u = np.tanh(p[0] * u + p[1] * past[i // 2]); v += p[2] * u / 9",
    "draws": "u = np.sin(p[0] * u + rng.normal(p[1], p[2], 12)); v = v + 0.1 * u * rng.integers(0, 3, 12)",
    "an inner gradient": "u = u - 0.1 * p[0] * diffmagic.grad(lambda x: np.sum(np.sin(p[1] * x)))(u); v += p[2] * u / 9",
}
START = "u, v, work, past, rng = x0.copy(), x0[::-1].copy(), np.zeros(12), [], np.random.default_rng(0)"
WAY = np.array([1.0, -2.0, 0.5])


def loop(turn, result="np.sum(u * np.sin(v))"):
    return f"{START}\nfor i, row in enumerate(data):\n    {turn}\n{result}"


def untraced(nb, cell):
    """The cell as a function of `p`, in plain Python."""
    statements, _, result = cell.rpartition("\n")

    def function(p):
        scope = {**nb.shell.user_ns, "p": p}
        exec(statements, scope)
        return eval(result, scope)

    return function


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("budget", [1, 20_000])
@pytest.mark.parametrize("turn", TURNS)
def test_gradients_and_hessian_products(nb, turn, budget):
    with recomputing(budget) as pieces:
        grads = nb.grad(SETUP, "p --function f", loop(TURNS[turn]))
        assert pieces
        product = nb["f"].hvp(WAY)
    f, p, plain = nb["f"], nb["p"], untraced(nb, loop(TURNS[turn]))
    assert grads.value == plain(p) and not kinds(grads)
    assert grads["p"] == pytest.approx(differences(plain, p), rel=1e-6, abs=1e-7)
    assert product == pytest.approx((f.flat(p + 1e-6 * WAY)[1] - f.flat(p - 1e-6 * WAY)[1]) / 2e-6, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("result", ["u * np.sin(v)", "(u * np.sin(v))[3:5]"], ids=["tall", "wide"])
@pytest.mark.parametrize("turn", TURNS)
def test_jacobians(nb, turn, result):
    with recomputing(10_000) as pieces:
        found = nb.grad(SETUP, "p --jacobian", loop(TURNS[turn], result))["p"]
    plain, p = untraced(nb, loop(TURNS[turn], result)), nb["p"]
    assert pieces
    np.testing.assert_allclose(found.T, [(plain(p + h) - plain(p - h)) / 2e-6 for h in 1e-6 * np.eye(3)], 1e-6, 1e-7)


def test_whole_hessians(nb):
    nb.grad(SETUP, "p --function f", loop(TURNS["slices"]))
    f, p = nb["f"], nb["p"]
    with recomputing():
        found = f.hessian()
    np.testing.assert_allclose(found, [differences(lambda x, k=k: f.flat(x)[1][k], p) for k in range(3)], 1e-6, 1e-8)


@pytest.mark.parametrize("budget", [1, 20_000])
def test_a_hessian_through_a_gradient_that_has_been_sealed(nb, budget):
    setup = f"import diffmagic\np = np.array([0.7, 1.3])\n%config DiffMagics.tape_budget = {budget}"
    body = "g = diffmagic.grad(lambda x: np.sum(x**3))(p * p)\nfor _ in range(30):\n    g = g * 1.0\nnp.sum(g)"
    assert nb.grad(setup, "p --function f", body)["p"] == pytest.approx(12 * nb["p"] ** 3)
    assert nb["f"].hvp(np.ones(2)) == pytest.approx([17.64, 60.84])


def test_the_gradient_at_each_line(nb):
    with recomputing() as pieces:
        grads = nb.grad(
            SETUP,
            "p --lines",
            "first = p * 2\nu = first\nfor _ in range(30):\n    u = 0.9 * u\nlast = u * 3\nnp.sum(last ** 2)",
        )
    found = {line.split()[0]: probe.gradient for _, line, probes in grads._details.lines for probe in probes}
    assert pieces
    assert found["last"] == pytest.approx(2 * nb["last"])
    assert found["first"] == pytest.approx(6 * 0.9**30 * nb["last"])


@pytest.mark.parametrize(
    ("fault", "kind", "gradient"),
    [
        ("u = np.sqrt(u - diffmagic.stop_gradient(u))", "nonfinite", np.inf),
        ("u = np.maximum(u - 50, 0)", "zero", 0),
        ("u = x0 * (u > 0.5)", "discrete", None),
        ("u = np.where(u > 99, np.sqrt(u - 99), u)", None, 0.9**40 * 6.6),  # a NaN that the loss doesn't use
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_fault_in_a_dropped_step_is_found_at_its_line(nb, fault, kind, gradient):
    body = f"u = a * x0\nfor i in range(40):\n    u = 0.9 * u\n    if i == 11:\n        {fault}\nnp.sum(u)"
    kept = nb.grad(f"{SETUP}\na = 1.5", "a", body)
    with recomputing():
        grads = nb.grad("", "a", body)
    assert grads["a"] == (None if gradient is None else pytest.approx(gradient, nan_ok=True))
    assert [(x.kind, x.line) for x in grads.findings if x.severity == "warning"] == [(kind, 6)] * bool(kind)
    assert [(x.kind, x.message) for x in grads.findings] == [(x.kind, x.message) for x in kept.findings]


@pytest.mark.parametrize("draw", ["rng.normal(size=12)", "np.random.rand(12)", "random.random()", "rng.poisson(2, 12)"])
def test_the_cell_runs_once(nb, tmp_path, draw):
    start = f"""
        import itertools, random
        rng, ticks, log, a = np.random.default_rng(1), itertools.count(), {str(tmp_path / "log")!r}, 0.9
        np.random.seed(1), random.seed(1), open(log, "w").close()
    """
    body = (
        "u = np.zeros(12)\nfor i in range(40):\n    print(i)\n    with open(log, 'a') as file:\n        file.write('.')\n"
        f"    u = a * u + {draw} * next(ticks)\nnp.sum(u)"
    )
    nb.run(start)
    draws = nb.run(f"[np.broadcast_to({draw}, 12).sum() for _ in range(41)]")
    with recomputing() as pieces:
        nb.grad(start, "a --quiet", body)
    assert pieces and nb.printed.split() == [str(i) for i in range(40)]
    assert (tmp_path / "log").read_text() == "." * 40 and next(nb["ticks"]) == 40
    assert nb.run(f"np.broadcast_to({draw}, 12).sum()") == draws[40]
    assert nb["grads"]["a"] == pytest.approx(sum(i * draws[i] * (39 - i) * 0.9 ** (38 - i) for i in range(40)))


@pytest.mark.parametrize("turn", ["slices", "entries", "overwritten constants", "a history"])
def test_the_sweep_leaves_the_cells_arrays_alone(nb, turn):
    nb.run(SETUP + loop(TURNS[turn]))
    wanted = {name: np.array(nb[name]) for name in ("u", "v", "work", "past", "x0", "data")}
    with recomputing():
        nb.grad(SETUP, "p", loop(TURNS[turn]))
    for name, array in wanted.items():
        np.testing.assert_array_equal(nb[name], array, name)


def test_a_custom_primitive_is_not_called_again(nb):
    setup = """
        import itertools
        from autograd.extend import defvjp, primitive
        a, ticks = 0.9, itertools.count()
        drift = primitive(lambda x: x + next(ticks) / 100)
        defvjp(drift, lambda ans, x: lambda g: g)
    """
    with recomputing():
        grads = nb.grad(setup, "a", "u = np.ones(4)\nfor _ in range(30):\n    u = np.sin(drift(a * u))\nnp.sum(u)")
    u, slope = 1.0, 0.0
    for i in range(30):
        u, slope = np.sin(0.9 * u + i / 100), np.cos(0.9 * u + i / 100) * (u + 0.9 * slope)
    assert grads["a"] == pytest.approx(4 * slope) and next(nb["ticks"]) == 30


def stirred_on_the_device(cp):
    def stirred(xp, p):
        u, v = xp.linspace(0.1, 1, 12), xp.ones(12)
        for i in range(20):
            v[1:-1] = 0.5 * v[1:-1] + 0.1 * p[0] * (u[2:] - u[:-2]) * xp.sin(p[1] * i)
            v[3] += p[2]
            u, v = v, xp.tanh(u)
        return xp.sum(u * v)

    def loss(p):
        return stirred(cp, p)

    p = np.array([0.7, 1.3, 0.4])
    with recomputing() as pieces:
        gradient, product = diffmagic.jvp(diffmagic.grad(loss), cp.asarray(p), cp.asarray(WAY))
    assert pieces and type(gradient) is type(product) is cp.ndarray
    slope = diffmagic.grad(lambda p: stirred(np, p))
    assert gradient.get() == pytest.approx(differences(lambda p: stirred(np, p), p), rel=1e-6)
    assert product.get() == pytest.approx((slope(p + 1e-6 * WAY) - slope(p - 1e-6 * WAY)) / 2e-6, rel=1e-5)


def test_cupy_arrays():
    run_on("standin", stirred_on_the_device)
