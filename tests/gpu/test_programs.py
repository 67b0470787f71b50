"""Whole programs on the device: their gradients, findings, transfers and errors."""

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell

import diffmagic
from diffmagic.capture.code.hooks import call
from diffmagic.core.backward import Backward
from diffmagic.core.device import explain, named, to_host
from diffmagic.core.leaves import argument
from diffmagic.core.op import step_of
from diffmagic.core.tape import using
from diffmagic.run.recording import recording
from tests.gpu import worker
from tests.gpu.test_cases import run
from tests.rules.tester import INPUTS


def heat(xp, steps, x, rate):
    """Writes through views, with arithmetic on a host number at each step."""
    u = xp.zeros((2, 8))
    u[0, 1:-1] = x
    inner = u[0, 1:-1]
    for i in range(steps):
        inner += 0.1 * rate * (u[0, 2:] - 2 * inner + u[0, :-2])
        u[1, i % 8] = u[1, i % 8] + xp.tanh(inner[2])
        u.T[::2, 1] *= 0.9
    return xp.sum(u**2)


def springs(xp, steps, x, rate):
    z, order = x[:3] + 1j * x[3:], xp.arange(3) // 2
    for _ in range(steps):
        gaps = xp.abs(z[:, None] - z + xp.eye(3))
        z = z + rate * xp.sum(xp.exp(-gaps) * z, axis=1) - 0.1 * z[order]
        z.imag *= 0.9
    return xp.linalg.norm(z)


def network(xp, steps, x, rate):
    weights, h = xp.outer(x, x), xp.linspace(-1, 1, 6)
    for _ in range(steps):
        h = xp.maximum(weights @ h, 0.1 * h) - xp.max(h) * rate
        h = xp.concatenate([h[3:], xp.where(h > 0, h, h / 2)[:3]]) / xp.std(h)
    return xp.mean(xp.stack([h, x]) ** 3)


PROGRAMS = [heat, springs, network]


@pytest.mark.parametrize("program", PROGRAMS)
def test_first_and_second_derivatives(cp, program):
    def derivatives(xp):
        def loss(x, rate):
            return program(xp, 3, x, rate)

        x = xp.asarray(INPUTS["x"])
        return *diffmagic.grad(loss, (0, 1))(x, 0.3), diffmagic.hessian(loss)(x, 0.3)

    got = derivatives(cp)
    assert [type(each) for each in got] == [cp.ndarray, float, cp.ndarray]
    for a, b in zip(got, derivatives(np), strict=True):
        np.testing.assert_allclose(to_host(a), b, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("program", PROGRAMS)
def test_float32_stays_float32(cp, program):
    x = INPUTS["x"].astype("f")
    got, want = (diffmagic.grad(lambda x, xp=xp: program(xp, 2, x, 0.3))(xp.asarray(x)) for xp in (cp, np))
    np.testing.assert_allclose(got.get(), want, rtol=1e-3, atol=1e-5, strict=True)


@pytest.mark.kinds("standin", "mock", "gpu")
@pytest.mark.parametrize("program", PROGRAMS)
def test_transfers_do_not_grow_with_the_steps(cp, program):
    """On the mock every value is zero, which starts a diagnosis; so this stops before it."""
    x, counts = cp.asarray(INPUTS["x"]), []
    for steps in (2, 6):
        with worker.transfers() as counted, recording(None) as (tape, _):
            (leaf, traced), (_, rate) = argument("x", x), argument("rate", 0.3)
            loss = call(program)(cp, steps, traced, rate)
            seed = (step_of(loss), cp.ones(()))
            with using(None):
                assert type(Backward(tape).run([seed])[leaf]) is cp.ndarray
        counts.append(counted)
    assert counts == [{}, {}]


def test_a_cell_with_its_table_fetches_a_few_times(cp):
    counts = []
    for n in (2, 12):
        case = {"id": "", "setup": f"w = [np.full(50, i + 1.0) for i in range({n})]", "params": "w"}
        with worker.transfers() as counted:
            grads = run(case | {"cell": "sum(np.sum(np.maximum(x, 0) ** 2) for x in w)"}, cp, "%%grad\n")
            assert "w[1]" in grads._repr_mimebundle_()["text/html"]
        counts.append(counted)
    assert counts[0] == counts[1], counts
    assert "upload" not in counts[0]


FINDINGS = {
    "unused": "np.sum(y)",
    "zero": "np.sum(np.maximum(x - 9, 0))",
    "discrete": "np.sum(np.floor(x)) + y[np.argmax(x)]",
    "escaped": "float(str(x[0] * 1.5)) + np.sum(x)",
    "sampled": "np.sum(np.random.poisson(x**2) * x)",
    "nonfinite": "np.sum(np.sqrt(x - 1))",
    "kink": "np.sum(abs(x - 1.0))",
    "numeric": "np.sum(special.zetac(x + 2))",
    "stopped": "np.sum(diffmagic.stop_gradient(x))",
}


@pytest.mark.parametrize("kind", FINDINGS)
def test_finding(cp, kind):
    found = []
    for library, package in ((cp, "cupyx.scipy"), (np, "scipy")):
        setup = f"import diffmagic\nfrom {package} import special\nx, y = np.arange(1.0, 4.0), np.ones(3)"
        grads = run({"id": kind, "setup": setup, "params": "x", "cell": FINDINGS[kind]}, library, "%%grad --quiet\n")
        found.append([(f.kind, f.severity, f.message, f.source) for f in grads.findings])
    assert found[0] == found[1], found
    assert kind in [finding[0] for finding in found[0]], found


@pytest.mark.parametrize("write", ["x[0] = 1.0", "x[1:] *= 2", "x[0].fill(3.0)", "np.add.at(x, [0], 1)", "n[0] = x[0]"])
def test_refused_write_does_not_happen(cp, write):
    case = {
        "id": "",
        "setup": "x, n = np.arange(1.0, 4.0), np.zeros(1, int)",
        "params": "x",
        "cell": f"{write}\nx.sum()",
    }
    assert type(run(case, cp, "%%grad --quiet\n")) is diffmagic.MutationError
    names = InteractiveShell.instance().user_ns
    assert (names["x"].tolist(), names["n"].tolist()) == ([1, 2, 3], [0])


def test_view_without_a_base_from_an_earlier_cell(cp):
    x = cp.arange(4.0)
    windows = cp.lib.stride_tricks.sliding_window_view(x, 2)
    assert diffmagic.gradient(lambda: windows.sum() + x[0], {"x": x})["x"].tolist() == [2, 2, 2, 1]


@pytest.mark.parametrize("garbage", [False, True])
def test_gradient_at_a_singular_matrix_is_not_made_up(cp, garbage):
    a = np.array([[1.0, 2.0], [2.0, 4.0]])
    with worker.settings(garbage=garbage):
        np.testing.assert_allclose(diffmagic.grad(cp.linalg.det)(cp.asarray(a)).get(), [[4, -2], [-2, 1]])
        with pytest.warns(diffmagic.GradientWarning, match="nonfinite"):
            diffmagic.grad(lambda a: cp.linalg.slogdet(a)[1])(cp.asarray(a))


def test_check_compares_with_the_host(cp):
    case = {"id": "", "setup": "x = np.arange(1.0, 4.0)", "params": "x", "cell": "np.sum(np.sin(x) * x[0])"}
    grads = run(case, cp, "%%grad --check\n")
    assert type(grads["x"]) is cp.ndarray
    assert not grads.findings, grads.findings


def test_moved_to_the_host(cp):
    case = {"id": "", "setup": "x = np.arange(1.0, 4.0)", "params": "x", "cell": "np.sum(np.exp(x) * np.ones(3))"}
    np.testing.assert_allclose(run(case, cp, "%%grad --device cpu\n")["x"].get(), np.exp([1, 2, 3]))


@pytest.mark.kinds("standin", "mock", "gpu")
def test_mixed_arrays_fail_as_in_cupy_and_are_explained(cp):
    with pytest.raises(TypeError) as raised:
        diffmagic.grad(lambda x: cp.sum(x * np.ones(2)))(cp.ones(2))
    assert "--device gpu" in explain(raised.value)


@pytest.mark.kinds("standin")
def test_out_of_memory_is_explained(cp):
    with worker.settings(largest=100), pytest.raises(MemoryError) as raised:
        diffmagic.grad(lambda x: cp.outer(x, x).sum())(cp.ones(6))
    assert "float32" in explain(raised.value)


@pytest.mark.kinds("standin", "driverless")
def test_no_driver_is_explained(cp):
    if worker.kind == "driverless" and cp.is_available():
        pytest.skip("there is a GPU")
    with worker.settings(driver=False), pytest.raises(diffmagic.DiffmagicError, match="nvidia-smi"):
        named("gpu")
