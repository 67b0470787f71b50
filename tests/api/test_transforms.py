import concurrent.futures
import dataclasses
import math

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from autograd.extend import defvjp, primitive

from diffmagic import (
    DiffmagicError,
    GradientWarning,
    blackbox,
    grad,
    gradient,
    hessian,
    jacobian,
    stop_gradient,
    value_and_grad,
)
from tests.notebook import differences, kinds


@dataclasses.dataclass(frozen=True)
class Line:
    slope: float
    offsets: list
    label: str = "fit"


def test_structure_is_kept():
    def loss(line, extra):
        return line.slope * line.offsets[0].sum() + extra["pair"][1] ** 2 + extra["pair"][0]

    value, (line, extra) = value_and_grad(loss, (0, 1))(Line(2.0, [np.ones(2)]), {"pair": (1, 3)})
    assert (value, line.slope, line.offsets[0].tolist(), extra) == (14, 2, [2, 2], {"pair": (1, 6)})


def test_an_argument_is_not_its_global_alias():
    x = np.array([2.0, 3.0])
    assert grad(lambda y: x @ y)(x).tolist() == [2, 3]


def test_nesting_keeps_levels_apart():
    assert grad(lambda x: x * grad(lambda y: x + y)(x))(1.0) == 1
    assert grad(grad(grad(math.sin)))(0.3) == pytest.approx(-math.cos(0.3))


def test_jacobian_and_hessian():
    x, t = np.array([0.5, 2.0]), np.linspace(0, 1, 40)
    np.testing.assert_allclose(jacobian(lambda x: x[0] * np.exp(x[1] * t))(x).T, [np.exp(2 * t), t * np.exp(2 * t) / 2])
    np.testing.assert_allclose(hessian(lambda x: x[0] ** 2 * x[1])(x), [[4, 1], [1, 0]])
    assert hessian(lambda a, b: a * a * b, (0, 1))(3.0, 2.0) == ((4, 6), (6, 0))
    assert hessian(lambda a: 3 * a)(1.0) == 0


def test_complex_jacobians_agree_by_rows_and_by_columns():
    def f(z, n):
        return np.real(z**2 * np.exp(1j * np.arange(n)))

    z = 0.5 + 2j
    for n in (2, 30):
        np.testing.assert_allclose(jacobian(f)(z, n), np.conj(2 * z * np.exp(1j * np.arange(n))))


def test_a_hessian_at_a_corner_warns():
    with pytest.warns(GradientWarning, match="kink"):
        hessian(lambda x: abs(x) ** 2)(0.0)


def test_a_missing_gradient_is_zeros_with_a_warning():
    with pytest.warns(GradientWarning, match=r"no gradient for w \(discrete\)") as caught:
        assert grad(lambda w: np.sum(np.floor(w)))(np.full(2, 0.5)).tolist() == [0, 0]
    assert caught[0].filename == __file__


def test_implicit_form():
    layers = [np.ones(2), np.ones(3)]
    with pytest.warns(GradientWarning, match="unused"):
        grads = gradient(lambda: 2 * layers[0].sum(), layers)
    assert (grads[layers[0]].tolist(), grads[layers][1]) == ([2, 2], None)


def test_stop_gradient_takes_containers():
    assert grad(lambda x: x * stop_gradient({"a": [x]})["a"][0])(3.0) == 3


def test_blackbox():
    root = blackbox(lambda x: float(f"{x**0.5:.17g}"))
    w = np.array([4.0])
    grads = gradient(lambda: root(w[0]), w)
    assert kinds(grads, "note") == ["numeric"]
    assert grads[w] == pytest.approx(0.25)
    with pytest.warns(GradientWarning, match="isn't one of its arguments"):
        gradient(lambda: blackbox(lambda x: x * w[0])(w[0]), w)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: grad(lambda x: x)(np.ones(2)), "use jacobian"),
        (lambda: grad(lambda x: None)(1.0), "lack its `return`"),
        (lambda: grad(lambda x: 1j * x)(1.0), "complex"),
        (lambda: grad(lambda x: x, 2)(1.0), "argnum is 2"),
        (lambda: grad(len)("text"), "no real or complex numbers"),
        (lambda: autograd.grad(grad(np.sin))(1.0), "inside autograd's"),
    ],
)
def test_bad_calls(call, words):
    with pytest.raises(DiffmagicError, match=words):
        call()


def test_autograd_code():
    def energy(x, k):
        parts = anp.concatenate([anp.array([x[0] * k, 1.0]), x[::-1]])
        return anp.sum(anp.dot(anp.outer(parts, parts), parts) ** 2) * k

    def loss(w):
        force, stress = autograd.grad(energy, (0, 1))(w[:2], w[2])
        return np.sum(force**2) + stress + energy(w[1:], w[0])

    w = np.array([0.3, -0.5, 0.8])
    np.testing.assert_allclose(grad(loss)(w), differences(loss, w), rtol=1e-6)


def test_custom_primitives_keep_their_rules_at_second_order():
    @primitive
    def both(x):
        return np.sin(x), np.cos(x)

    defvjp(both, lambda ans, x: lambda g: 2 * g[0] * anp.cos(x) - g[1] * anp.sin(x))
    assert grad(lambda x: both(x)[0])(0.3) == pytest.approx(2 * math.cos(0.3))
    assert hessian(lambda x: both(x)[0])(0.3) == pytest.approx(-2 * math.sin(0.3))
    with pytest.warns(GradientWarning, match="no defvjp"):
        grad(lambda x: x + primitive(lambda y: y * 2)(x))(1.0)


def test_autograd_is_left_as_it_was():
    before = dict(autograd.tracer.Box.type_mappings)
    grad(np.sin)(1.0)
    assert autograd.tracer.Box.type_mappings == before


def test_threads_take_turns():
    def slope(a):
        return grad(lambda x: sum(math.sin(a * x) for _ in range(500)))(1.0)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(list(pool.map(slope, range(1, 9))), [500 * a * math.cos(a) for a in range(1, 9)])


def test_a_container_given_twice_is_two_arguments():
    p, d = [np.ones(1)], {"x": 1.0}
    assert grad(lambda a, b: (a[0] + 2 * b[0]).sum(), (0, 1))(p, p) == ([1], [2])
    assert grad(lambda both: both[0]["x"] + 2 * both[1]["x"])([d, d]) == [{"x": 1}, {"x": 2}]
