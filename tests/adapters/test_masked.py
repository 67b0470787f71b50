import numpy as np
import pytest

from diffmagic import grad, jacobian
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
        "np.ma.median(r * w) + np.ma.average(r, weights=w * np.ones((2, 1)))",
        "np.ma.concatenate([r, -r[:1] ** 2]).cumsum()[-1]",
        "np.ma.dot(r, w).sum() + np.ma.where(r > 0, r, 2 * r).mean()",
        "np.log(r + 0.75).sum() + np.sqrt(abs(r)).T.ravel()[0]",
        "sum(r[1, 1:]) + float(r[0, 2]) + r.flat[0] + r.tolist()[1][1]",
        "np.diff(r).sum() + np.linalg.norm(r[1, 1:]) + r.copy().astype(float).reshape(3, 2).anom()[0, 0]",
        "out = np.zeros(2)\nout[:] = r[1, 1:]\nout += r[1, 1:] % 5\nout @ r[1, 1:]",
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
def test_methods_and_writes(nb, use):
    cell = f"r = w - y\n{use} + w[0]"
    grads = nb.grad(SETUP, "w", cell)
    assert (grads.value, kinds(grads)) == (plainly(nb, cell, nb["w"]), [])
    assert np.allclose(grads["w"], differences(lambda w: plainly(nb, cell, w), nb["w"]))
    assert type(nb["r"]) is np.ma.MaskedArray


def test_what_is_written_into_one_is_followed(nb):
    grads = nb.grad(SETUP, "w k", "r = w - y\nnp.copyto(r, k)\nr.sum() + k + w[0]")
    assert (grads["k"], list(grads["w"]), kinds(grads)) == (5, [1, 0, 0], [])


def test_a_masked_view_of_a_parameter_moves_with_it(nb):
    grads = nb.grad(SETUP + "\nview = np.ma.masked_array(w, [0, 1, 0])", "w", "(view * w).sum()")
    assert (list(grads["w"]), kinds(grads)) == ([1, 0, 4], [])


def test_in_functions():
    y, w = np.ma.masked_greater([1, 99, 3], 50), np.array([1.0, 2.0, 3.0])
    assert list(grad(lambda w: np.nansum((y * w).filled(np.nan)))(w)) == [1, 0, 3]
    assert jacobian(lambda w: (w**2 - y).compressed())(w).tolist() == [[2, 0, 0], [0, 0, 6]]
