import numpy as np
import pytest

import diffmagic
from tests.rules.tester import check


@pytest.mark.parametrize(
    "expression",
    [
        "la.det(Q)",
        "la.det(Z)",
        "la.det(np.eye(3) * s)",
        "la.det([[s]])",
        "la.det(A * [1, 1, 0] + (s - 0.7) * B)",
        "la.det(np.outer(v, w) + (s - 0.7) * B)",
        "la.det(Z * [0, 1, 1] + (s - 0.7) * B)",
        "la.det(np.stack([A, (s - 0.7) * B]))",
        "la.slogdet(Q)",
        "la.slogdet(A).logabsdet",
        "la.slogdet(Z)",
        "la.slogdet(Z * Q).sign",
        "la.pinv(T)",
        "la.pinv(K, rcond=1e-10)",
        "la.pinv(Z[:2], rtol=None)",
        "la.pinv(Z, hermitian=True)",
        "la.pinv(np.outer(z[:3], r), 1e-5)",
        "la.pinv(M, 0.6)",
        "la.lstsq(K, r)",
        "la.lstsq(M, A, rcond=None)",
        "la.lstsq(Z[:, :2], z[:3], rcond=-1)",
        "la.lstsq(M.T, K)[1]",
        "la.lstsq(M, v, rcond=0.6)[0]",
        "la.lstsq(np.vander(k, 3), x)[0]",
        "la.cond(Q)",
        "la.cond(A, -2) + la.cond(A, 'fro') + la.cond(A, 1)",
        "la.matrix_power(Q / 3, 5)",
        "la.matrix_power(Z, -2)",
        "la.matrix_power(A, 1) + la.matrix_power(A, 0)",
        "la.multi_dot([A, M, K])",
        "la.multi_dot([v, A, M, r])",
        "la.tensorinv(np.kron(A, S).reshape(9, 3, 3), 1)",
        "la.tensorsolve(np.kron(A, S).reshape(3, 3, 3, 3), B, axes=(1, 0))",
        "la.trace(T, offset=1)",
        "np.kron(v, M)",
        "np.kron(Q, Z)",
        "np.kron(s, [[1, 2]])",
        "np.cross(v, [0, 0, 1])",
        "np.cross(M, N, axis=0)",
        "np.cross(M, Q[:, :1], axisa=0, axisc=1)",
        "la.cross(Z, v)",
    ],
)
def test_rule(expression):
    check(expression, {"la": np.linalg})


def test_third_derivative_of_det():
    a = np.array([[1.0, 2.0, 0.5], [0.3, -1.0, 2.0], [0.7, 0.1, 3.0]])
    third = diffmagic.grad(diffmagic.grad(diffmagic.grad(lambda s: np.linalg.det(a + s * np.eye(3)))))
    assert third(0.2) == pytest.approx(6)


def test_log_determinant_of_a_singular_matrix_is_reported():
    with pytest.warns(diffmagic.GradientWarning):
        gradient = diffmagic.grad(lambda a: np.exp(np.linalg.slogdet(a)[1]))(np.ones((2, 2)))
    assert np.isnan(gradient).all()
