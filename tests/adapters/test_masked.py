import numpy as np
import pytest

from diffmagic import grad, jacobian
from diffmagic.adapters.masked import filled
from tests.notebook import differences, kinds

SETUP = "w, k = np.array([0.5, 1.0, 2.0]), 0.7\ny = np.ma.masked_invalid([[1.0, np.nan, 3.0], [np.inf, 2.0, 0.0]])"


def plainly(nb, cell, w):
    *statements, last = cell.splitlines()
    names = {"np": np, "w": w, "k": nb["k"], "y": nb["y"].copy()}
    exec("\n".join(statements), names)
    return eval(last, names)


@pytest.mark.parametrize(
    "cell",
    [
        "np.sum((k * np.exp(-w) - y) ** 2)",
        "np.mean(abs(y - w * k))",
        "(w / y + y / w[0] - 2 ** (y * w)).sum()",
        "np.ma.sum(np.tanh(-(y + w)) * (y * w) + np.ones(3) * (w - y))",
        "(y * (w + y) / (y + 1)).mean() * (y - w).size",
        "r = y[0] - w\nprint(r)\nnp.sum(r * r)",
        "np.sum((np.ma.masked_greater(np.arange(3.0), 1) - w) ** 2)",
    ],
)
@pytest.mark.parametrize("flags", ["", "--compile"])
def test_arithmetic(nb, cell, flags):
    before = dict(vars(np.ma.MaskedArray))
    grads = nb.grad(SETUP, f"w --function f {flags}", cell)
    for w, found in [(nb["w"], grads), *((w, nb["f"].grad(w=w)) for w in nb["w"] * [[1.1], [1.2], [1.3]])]:
        assert (found.value, kinds(found)) == (plainly(nb, cell, w), [])
        assert np.allclose(found["w"], differences(lambda w: plainly(nb, cell, w), w))
    assert dict(vars(np.ma.MaskedArray)) == before


@pytest.mark.parametrize(
    "use",
    [
        "r.std()",
        "r[0, 0]",
        "r.sum(0)[0]",
        "np.max(r)",
        "np.ma.log(r + 5).sum()",
        "r.data[0, 0]",
        "np.asarray(r)[0, 0]",
        "r.filled(0).sum()",
        "alias = r\nr *= 2\nalias.sum()",
        "r[0, 0] = k\nr.sum()",
        "np.copyto(r, 1.0)\nr.sum()",
        "r.mask = False\nr[0, 0]",
        "z = y.copy()\nz -= w\nz.sum()",
    ],
)
def test_anything_else_is_reported(nb, use):
    cell = f"r = w - y\n{use} + w[0]"
    grads = nb.grad(SETUP, "w", cell)
    assert (grads.value, kinds(grads)) == (pytest.approx(plainly(nb, cell, nb["w"])), ["escaped"])
    assert type(nb["r"]) is np.ma.MaskedArray


def test_what_is_written_into_one_is_reported(nb):
    grads = nb.grad(SETUP, "w k", "r = w - y\nnp.copyto(r, k)\nr.sum() + k")
    assert {name for finding in grads.findings if finding.kind == "escaped" for name in finding.params} == {"w", "k"}


def test_a_masked_view_of_a_parameter_is_reported(nb):
    assert "escaped" in kinds(nb.grad(SETUP + "\nview = np.ma.masked_array(w)", "w", "(view * w).sum()"))


def test_filled():
    y, w = np.ma.masked_greater([1, 99, 3], 50), np.array([1.0, 2.0, 3.0])
    assert np.array_equal(filled(y), [1, np.nan, 3], equal_nan=True)
    assert filled(w) is w
    assert list(grad(lambda w: np.nansum(filled(y * w)))(w)) == [1, 0, 3]
    assert jacobian(lambda w: filled(w**2 - y)[::2])(w).tolist() == [[2, 0, 0], [0, 0, 6]]
