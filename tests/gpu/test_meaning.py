"""Where CuPy differs from NumPy without a word, and where there are two GPUs."""

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell

import diffmagic
from tests.gpu import worker
from tests.gpu.test_cases import compare, run
from tests.notebook import kinds

SETUP = "x, at = np.array([0.5, 1.5, 2.5]), np.array([0, 3])\nM = np.array([[1.0, 2, 4], [3, 1, 0]])"
ON_GPU = "%%grad --device gpu\n"


def case(cell, setup=SETUP):
    return {"id": "", "setup": setup, "params": "x", "cell": cell}


@pytest.mark.parametrize(
    "cell",
    [
        "s = x.sum()\ns * (2 if np.isscalar(s) and not np.iterable(s) and not np.isscalar(x) else 3)",
        "n = (x > 1).sum()\nx.sum() * {2: 5.0}[n] * len(repr(n))",
        "try:\n    y = np.linalg.cholesky(np.diag(x - 1)).sum()\nexcept np.linalg.LinAlgError:\n    y = x @ x\ny",
        "try:\n    y = np.linalg.inv(np.outer(x, [1, 0, 0])).sum()\nexcept np.linalg.LinAlgError:\n    y = x @ x\ny",
        "np.cov(M * x, aweights=x).sum()",
        "x[at - 3].sum() + np.take(x, at, mode='wrap').sum() + M[None, ..., at[:1] + 2].sum()",
    ],
)
def test_a_numpy_cell_means_the_same(cp, cell):
    compare(run(case(cell), np, ON_GPU), run(case(cell), np, "%%grad\n"))


@pytest.mark.parametrize(
    "statement",
    [
        "y = x[at]",
        "y = M[:, -at - 1]",
        "M[at] = x[0]",
        "y = np.take(x, at)",
        "y = np.take_along_axis(M * x, at[:, None], 1)",
        "np.add.at(M[0], at, x[:2])",
    ],
)
def test_an_index_out_of_range_is_an_error(cp, statement):
    error = run(case(f"{statement}\nx.sum()"), np, ON_GPU)
    assert type(error) is IndexError and (statement in str(error) or "take_along_axis" in statement)
    assert InteractiveShell.instance().user_ns["M"].tolist() == [[1, 2, 4], [3, 1, 0]]


def test_floating_point_errors_cannot_be_asked_for(cp):
    error = run(case("with np.errstate(all='raise'):\n    y = np.log(x - 1)\ny.sum()"), np, ON_GPU)
    assert "can't raise floating-point errors" in str(error)


def test_a_formula_is_compared_without_waiting_at_each_step(cp):
    counts = []
    for turns in (2, 8):
        cell = f"y = 0\nfor _ in range({turns}):\n    y = y + np.cov(M * x).sum() + np.cov(M * x, aweights=x).sum()\ny"
        with worker.transfers() as counted:
            grads = run(case(cell), cp, "%%grad --quiet\n")
        counts.append(counted)
    host = [each.get() for each in map(InteractiveShell.instance().user_ns.get, ("M", "x"))]
    weighted = [xp.cov(xp.asarray(host[0] * host[1]), aweights=xp.asarray(host[1])).sum() for xp in (np, cp)]
    assert kinds(grads) == ([] if np.isclose(*map(float, weighted)) else ["mismatch"])
    assert worker.kind == "gpu" or (counts[0] == counts[1] and kinds(grads))  # CuPy's own cov waits


def second_gpu(cp):
    if cp.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("there is only one GPU")


ON_SECOND = "with np.cuda.Device(1):\n    x, y = np.array([0.5, 1.5, 2.5]), np.arange(3.0)"


@pytest.mark.parametrize("magic", ["%%grad --check", "%%grad --compile --function f", "%%grad --jacobian", "%%fit"])
def test_arrays_on_a_second_gpu(cp, magic):
    with worker.settings(gpus=2):
        second_gpu(cp)
        cell = "here = np.cuda.Device().id\nwith np.cuda.Device(1):\n    loss = np.sum((x[::-1] - y) ** 2)\nloss"
        outcome, names = run(case(cell, ON_SECOND), cp, f"{magic}\n"), InteractiveShell.instance().user_ns
        assert not isinstance(outcome, Exception), outcome
        assert (names["here"], cp.cuda.Device().id) == (0, 0)
        if magic == "%%fit":
            assert np.allclose(names["x"].get(), [2, 1, 0], atol=1e-6) and "x" in str(names["fit"])
            return
        assert "x" in outcome._repr_mimebundle_()["text/html"]
        for grads in [outcome, *(names["f"].grad() for _ in range(2 if "--function" in magic else 0))]:
            assert (grads["x"].device.id, grads["x"].get().tolist(), kinds(grads)) == (1, [-3, 1, 5], [])


def test_a_function_on_a_second_gpu(cp):
    with worker.settings(gpus=2):
        second_gpu(cp)
        with cp.cuda.Device(1):
            data = cp.arange(3.0)

        def loss(x):
            with data.device:
                return cp.sum(x * data**2)

        assert diffmagic.grad(loss)(2.0) == 5
        assert diffmagic.grad(loss)(data).get().tolist() == [0, 1, 4]
        with pytest.raises(diffmagic.DiffmagicError, match="can use only one"):
            diffmagic.grad(lambda pair: loss(pair[0]))([data, cp.ones(3)])
        assert cp.cuda.Device().id == 0
