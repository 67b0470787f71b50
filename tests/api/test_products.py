"""`jvp`, `vjp` and `has_aux`, and which sweep a Jacobian takes."""

from unittest import mock

import numpy as np
import pytest

from diffmagic import DiffmagicError, GradientWarning, grad, hessian, jacobian, jvp, value_and_grad, vjp
from diffmagic.diagnose import jacobian as jacobians
from diffmagic.diagnose.analysis import Analysis
from tests.budget import recomputing
from tests.notebook import differences

pytestmark = pytest.mark.filterwarnings("error")
X, V = np.array([0.3, 1.1, 0.7]), np.array([1.0, -2.0, 0.5])
A = np.cos(np.arange(12.0)).reshape(4, 3)


def written(x):
    y = np.zeros((2, 3))
    for i in range(6):
        y[i % 2] += np.sin(x * y[1 - i % 2, ::-1] + i)
        y[0, i % 3] *= x[1]
    return y.T


FUNCTIONS = {
    "number": lambda x: np.sum(x**3),
    "identity": lambda x: x,
    "view": lambda x: x[::-1][:2],
    "matrix": lambda x: np.tanh(A @ x),
    "solve": lambda x: np.linalg.solve(np.eye(3) + np.outer(x, x), x),
    "moves": lambda x: np.concatenate([np.sort(x), x[[0, 0, 2]], np.cumprod(x)]),
    "complex inside": lambda x: abs(np.fft.fft(x * x)),
    "harmless NaN": lambda x: np.linalg.norm(x[:, None, None] - x[:, None], axis=-1),
    "written": written,
}
each_function = pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)


def slope(f, x=X, v=V):
    return (f(x + 1e-6 * v) - f(x - 1e-6 * v)) / 2e-6


def weights(value):
    return np.sin(1.0 + np.arange(np.size(value))).reshape(np.shape(value))


@each_function
def test_jvp(f):
    value, tangent = jvp(f, X, V)
    assert np.array_equal(value, f(X)) and np.shape(tangent) == np.shape(value)
    assert tangent == pytest.approx(slope(f), abs=1e-7)


@each_function
def test_vjp(f):
    value, pullback = vjp(f, X)
    assert np.array_equal(value, f(X))
    for u in (weights(value), np.ones_like(value)):
        assert pullback(u) == pytest.approx(differences(lambda x, u=u: np.sum(u * f(x)), X), abs=1e-7)


@pytest.mark.parametrize("f", [f for name, f in FUNCTIONS.items() if "NaN" not in name])
def test_products_inside_a_gradient(f):
    def pushed(x):
        return np.sum(jvp(f, x, x * V)[1] ** 2)

    def pulled(x):
        value, pullback = vjp(f, x)
        return np.sum(pullback(value) ** 2)

    for loss in (pushed, pulled):
        value, gradient = value_and_grad(loss)(X)
        assert value == pytest.approx(loss(X)) and gradient == pytest.approx(differences(loss, X), rel=1e-6)


def test_the_jvp_of_a_gradient_is_a_hessian_product():
    def loss(x):
        return np.sum(written(x) ** 2)

    gradient, product = jvp(grad(loss), X, V)
    assert gradient == pytest.approx(differences(loss, X))
    assert product == pytest.approx(slope(grad(loss))) == hessian(loss)(X) @ V


def test_containers():
    def f(p):
        return {"sum": p["a"] * p["rest"][0], "both": (p["a"] ** 2, 7.0)}

    p = {"a": 3.0, "rest": [X]}
    value, tangent = jvp(f, p, {"a": 2.0, "rest": [V]})
    assert value["both"] == (9, 7) and tangent["both"] == (12, 0)
    assert tangent["sum"] == pytest.approx(2 * X + 3 * V)
    found = vjp(f, p)[1]({"sum": V, "both": (0.5, 1.0)})
    assert found["a"] == pytest.approx(V @ X + 3) and found["rest"][0] == pytest.approx(3 * V)


def test_complex_numbers_and_dtypes():
    z, v = X + 1j * V, V - 2j * X
    assert jvp(lambda z: (z**2 + np.conj(z)).imag, z, v)[1] == pytest.approx((2 * z * v + np.conj(v)).imag)
    assert vjp(lambda z: abs(z) ** 2, z)[1](V) == pytest.approx(2 * z * V)
    assert grad(lambda a: np.sum(jvp(lambda z: (z**2).imag, z, a * v)[1]))(1.0) == pytest.approx((2 * z @ v).imag)
    single = X.astype(np.float32)
    assert jvp(np.sin, single, V)[1].dtype == vjp(np.sin, single)[1](V).dtype == np.float32


@pytest.mark.parametrize("budget", [1, 2**29])
def test_a_pullback_outlives_changes_to_the_arrays(budget):
    x, scale, calls = X.copy(), V.copy(), []

    def f(x):
        calls.append(1)
        return np.exp(scale * x)

    with recomputing(budget):
        value, pullback = vjp(f, x)
        x[:], scale[:], value[:] = 0, 0, 0
        pullback(X)[:] = 0
        assert pullback(X) == pytest.approx(X * V * np.exp(V * X))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jvp(np.sin, X, V[:2]), r"v has shape \(2,\), but x has shape \(3,\)"),
        (lambda: jvp(np.sin, X, 1j * V), "v is complex, but x is real"),
        (lambda: jvp(np.sin, X, "north"), "v must be a number or an array of numbers"),
        (lambda: jvp(lambda p: p["a"], {"a": X}, {"b": V}), r"there is no v\['a'\]"),
        (lambda: jvp(np.fft.fft, X, V), "is complex"),
        (lambda: vjp(np.sum, X)[1](V), r"u has shape \(3,\), but f\(x\) has shape \(\)"),
        (lambda: grad(lambda u: np.sum(PULLBACK(u)))(V), "in the same differentiated code"),
        (lambda: grad(np.sum, has_aux=True)(X), r"must return a pair \(loss, aux\)"),
        (lambda: grad(lambda x: (np.sum(x), x))(X), "pass has_aux=True"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(DiffmagicError, match=message):
        call()


PULLBACK = vjp(np.sin, X)[1]


def test_what_is_missing_is_reported():
    with pytest.warns(GradientWarning, match="no gradient"):
        assert not jvp(np.round, X, V)[1].any()
    with pytest.warns(GradientWarning, match="no gradient"):
        assert not vjp(np.round, X)[1](V).any()
    with pytest.warns(GradientWarning):
        assert np.isinf(jvp(np.sqrt, np.array([0.0, 4.0]), np.ones(2))[1][0])
    assert jvp(lambda p: p[0] * np.round(p[1]), (1.5, 2.2), (1.0, 0.0))[1] == 2  # it doesn't move the second


def test_has_aux():
    def f(x, k):
        return np.sum(k * x**2), {"squares": x**2, "name": "bowl", "top": np.max(x)}

    (value, aux), (dx, dk) = value_and_grad(f, (0, 1), has_aux=True)(X, 3.0)
    assert (value, dk) == pytest.approx((3 * X @ X, X @ X)) and dx == pytest.approx(6 * X)
    assert type(aux["squares"]) is np.ndarray and type(aux["top"]) is np.float64 and aux["name"] == "bowl"
    gradient, aux = grad(f, has_aux=True)(X, 3.0)
    assert gradient == pytest.approx(6 * X) and aux["squares"] == pytest.approx(X**2)
    assert grad(lambda x: np.sum(grad(f, has_aux=True)(x, 3.0)[1]["squares"]))(X) == pytest.approx(2 * X)


@pytest.mark.parametrize(("results", "entries", "sweeps"), [(500, 3, (1, 0)), (2, 300, (0, 2))], ids=["tall", "wide"])
def test_a_jacobian_takes_the_fewer_sweeps(results, entries, sweeps):
    matrix, x = np.cos(np.arange(results * entries)).reshape(results, entries), np.linspace(0, 1, entries)
    with (
        mock.patch.object(jacobians, "Forward", wraps=jacobians.Forward) as forward,
        mock.patch.object(Analysis, "pull", autospec=True, side_effect=Analysis.pull) as backward,
    ):
        found = jacobian(lambda x: np.sin(matrix @ x))(x)
    assert (forward.call_count, backward.call_count) == sweeps
    np.testing.assert_allclose(found, np.cos(matrix @ x)[:, None] * matrix, atol=1e-12)


def test_a_pullback_of_a_function_that_makes_text():
    def noisy(x):
        print(f"{x[0] * x[1]:.2f}", x)
        return x * x

    assert list(vjp(noisy, np.array([1.0, 2.0]))[1](np.ones(2))) == [2, 4]
