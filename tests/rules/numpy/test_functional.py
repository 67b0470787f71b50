import numpy as np
import pytest

import diffmagic
from tests.rules.tester import check


@pytest.mark.parametrize(
    "expression",
    [
        "np.vectorize(lambda a: a * a)(x)",
        "np.vectorize(math.sin)(M.T)",
        "np.vectorize(lambda a: math.exp(a * s))(np.arange(12.0).reshape(3, 4).T / 9)",
        "np.vectorize(lambda a, b: a if a > b else b * b, otypes=[float])(c, b=r)",
        "np.vectorize(lambda a, b: (a + b, a * b), cache=True)([s, t], 2)",
        "np.vectorize(lambda a, rest: a * rest.sum(), excluded={1})(k, v)",
        "np.vectorize(lambda a, word: a * len(word))(s, ['a', 'bc'])",
        "np.vectorize(lambda a, b: a @ b * s, signature='(m,n),(n)->(m)')(T, r)",
        "np.vectorize(otypes='d')(lambda a: a**3)(s)",
        "np.vectorize(lambda a: 0 if a < 2 else a)(3 * x) * y",
        "np.frompyfunc(lambda a, b: math.sin(a) * b * s, 2, 1)(x, k).astype(float)",
        "np.array(np.frompyfunc(lambda a: a * s, 1, 1)(k), dtype=float)",
        "np.fromfunction(lambda i, j: np.sin(s * i + j), (2, 3))",
        "np.fromfunction(lambda i, by: x[i] * by, (4,), dtype=int, by=s)",
        "np.apply_along_axis(lambda a: a[0] * a[1:], 1, M)",
        "np.apply_along_axis(np.linalg.norm, -2, T, ord=3)",
        "np.apply_along_axis(np.diag, 1, T)",
        "np.apply_along_axis(lambda a: [a @ v, s], 0, np.eye(3))",
        "np.apply_along_axis(np.sum, 0, x)",
        "np.apply_over_axes(np.sum, T, [0, -1])",
        "np.apply_over_axes(lambda a, axis: s * a.cumsum(axis), np.eye(3), 1)",
        "np.piecewise(x, [x < 0, x >= 0], [lambda a: -a, np.sqrt])",
        "np.piecewise(k, [k < 2], [lambda a, b: s * a + b, t], 1.0)",
        "np.piecewise(M, [M > 0], [np.log])",
        "np.piecewise(s, [s < 0, s > 0], [1.0, lambda a: a * t])",
        "np.piecewise(M, [v > 0], [lambda a: a.cumsum(1), 2.0])",
    ],
)
def test_rule(expression):
    check(expression)


@pytest.mark.parametrize("options", [{}, {"cache": True}, {"otypes": [float]}])
def test_vectorize_calls_as_numpy_does(options):
    seen = []

    def double(a):
        seen.append((type(a), a))
        return 2 * a

    doubled, x = np.vectorize(double, **options), np.arange(6.0).reshape(2, 3).T
    doubled(x)
    expected = seen.copy()
    seen.clear()
    np.testing.assert_array_equal(diffmagic.grad(lambda x: np.sum(doubled(x) * x))(x), 4 * x)
    assert seen == expected


@pytest.mark.parametrize("make", [np.vectorize, lambda function: np.frompyfunc(function, 1, 1)])
def test_function_that_was_wrapped_earlier_reads_a_parameter(make):
    w = np.array([2.0, 3.0])
    model = make(lambda a: float(w[0]) * a)
    found = diffmagic.gradient(lambda: model(w[1]) + np.sum(model(np.arange(3.0))), {"w": w})
    np.testing.assert_array_equal(found["w"], [6, 2])


def test_text_passes_through():
    seen = []

    def loss(s):
        seen.extend(np.vectorize(str.upper)(["a", "bc"]))
        seen.extend(np.apply_along_axis("".join, 1, np.array([["a", "b"]])))
        return s

    assert diffmagic.grad(loss)(1.0) == 1
    assert seen == ["A", "BC", "ab"]
