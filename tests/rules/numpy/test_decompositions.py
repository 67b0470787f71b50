import warnings

import numpy as np
import pytest

import diffmagic
from tests.rules.tester import INPUTS, check

SCOPE = {"la": np.linalg, "H": lambda a: np.conj(np.swapaxes(a, -1, -2))}


@pytest.mark.parametrize(
    "expression",
    [
        "la.cholesky(S)",
        "la.cholesky(S, upper=True)",
        "la.cholesky(Q @ H(Q))",
        "la.cholesky(Z + 9 * np.eye(3))",
        "la.cholesky(Z + 9 * np.eye(3), upper=True)",
        "la.cholesky([[t, 0], [s, 2.0]])",
        "la.qr(K)",
        "la.qr(T)",
        "la.qr(A, mode='r')",
        "la.qr(Z).Q",
        "la.qr(Z[:2])",
        "la.qr(Z[:, :2])",
        "la.qr(M.T, 'complete')",
        "(lambda rest: rest @ H(rest))(la.qr(K, 'complete')[0][:, 2:])",
        "la.eigh(A)",
        "la.eigh(Q, 'U').eigenvectors",
        "la.eigh(Z)",
        "la.eigh(Z, UPLO='U')",
        "la.eigvalsh(Q)",
        "la.eigvalsh(Z, 'U')",
        "la.eig(S)",
        "la.eig(B)",
        "la.eig(Q).eigenvectors ** 2",  # LAPACK changes their signs at will
        "la.eig(Z)",
        "la.eigvals(Q)",
        "la.eigvals(Z)",
        "la.svd(A)",
        "la.svd(M)",
        "la.svd(T, full_matrices=False)",
        "la.svd(K, False)",
        "la.svd(K).S",
        "la.svd(K).U[:, :2]",
        "(lambda rest: rest @ H(rest))(la.svd(K).U[:, 2:])",
        "la.svd(Z)",
        "la.svd(Z[:, :2], False)",
        "(lambda d: d.U @ d.Vh)(la.svd(Z[:2], False))",
        "la.svd(B, hermitian=True)",
        "la.svd(Z, compute_uv=False, hermitian=True)",
        "la.svd(T, compute_uv=False)",
        "la.svdvals(Z)",
        "la.norm(M, 'nuc') + la.norm(M, 2)",
    ],
)
def test_rule(expression):
    check(expression, SCOPE)


ROTATION = np.linalg.qr(INPUTS["B"])[0]
TWICE = ROTATION @ np.diag([1.0, 3.0, 3.0]) @ ROTATION.T  # equal only up to rounding


def differentiate(loss, a):
    a = np.array(a)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = diffmagic.gradient(lambda: loss(a), {"a": a})
    return found["a"], {finding.kind for finding in found.findings}


def test_symmetric_function_of_repeated_values():
    for loss in (
        lambda a: np.sum(np.linalg.eigvalsh((a + a.T) / 2) ** 2),
        lambda a: np.sum(np.linalg.eigh((a + a.T) / 2)[0] ** 2),
        lambda a: np.sum(np.linalg.eigvals(a) ** 2).real,
        lambda a: np.sum(np.linalg.svd(a)[1] ** 2),
    ):
        for a in (TWICE, np.eye(3)):
            gradient, kinds = differentiate(loss, a)
            np.testing.assert_allclose(gradient, 2 * a, atol=1e-12)
            assert not kinds


@pytest.mark.parametrize(
    "expression",
    [
        "la.eigh(twice + (s - 0.7) * S0)[1][:, 0] ** 2",
        "la.svd(twice + (s - 0.7) * S0)[2][-1] ** 2",
        "la.svd(np.vstack([flat, flat]) + (s - 0.7) * np.vstack([S0, 2 * S0]))[2][-1] ** 2",
        "np.abs(la.eigh(np.diag([1.0, 2.0, 4.0]) + np.diag([0, 1j * s], -1))[1]) ** 2",
    ],
)
def test_determined_vector_beside_undetermined_ones(expression):
    flat = ROTATION @ np.diag([0.0, 1.0, 3.0]) @ ROTATION.T
    check(expression, SCOPE | {"twice": TWICE, "flat": flat, "S0": INPUTS["S"]}, order=1, single=False)


@pytest.mark.parametrize(
    ("loss", "a"),
    [
        (lambda a: np.linalg.eigh(a)[1][1, 0] ** 2, np.eye(3)),  # every gradient that reaches eigh is zero
        (lambda a: np.linalg.eigh(a)[1][1, 2] ** 2, TWICE),
        (lambda a: np.linalg.svd(a)[0][0, 0], TWICE),
        (lambda a: np.linalg.eig(a)[1][0].real.sum(), TWICE),
        (lambda a: np.linalg.svd(a)[0][0, 3], INPUTS["K"]),
        (lambda a: np.linalg.svd(a, False)[0][0, 1], np.outer([1.0, 2.0, 3.0], [1.0, 2.0])),
        (lambda a: np.linalg.svd(a, False)[0][1, 1].real, INPUTS["Z"][:2]),
        (lambda a: np.linalg.qr(a, "complete")[0][0, 3], INPUTS["K"]),
        (lambda a: np.linalg.qr(a)[0][0, 1], np.ones((3, 2))),
        (lambda a: np.sum(np.linalg.eigvals(a).real ** 2), [[1.0, 1.0], [0.0, 1.0]]),
        (lambda a: np.sum(np.linalg.eigvals(a).real ** 2), np.eye(3, k=1)),
        (lambda a: np.max(np.linalg.eigvals(a).real), ROTATION @ (np.eye(3) + np.eye(3, k=1)) @ ROTATION.T),
    ],
)
def test_undetermined_is_nan(loss, a):
    gradient, kinds = differentiate(loss, a)
    assert np.isnan(gradient).any()
    assert "nonfinite" in kinds


def test_one_of_two_equal_values_is_a_corner():
    assert differentiate(lambda a: np.linalg.eigvalsh(a)[-1], TWICE)[1] == {"kink"}
    assert differentiate(lambda a: np.linalg.norm(a, "nuc"), np.diag([1.0, 2.0, 0.0]))[1] == {"kink"}


@pytest.mark.filterwarnings("error")
def test_second_derivative_at_repeated_values():
    found = diffmagic.hessian(lambda a: np.sum(np.linalg.eigvalsh(a) ** 2))(np.eye(2))
    np.testing.assert_allclose(found.reshape(4, 4), np.diag([2, 0, 4, 2]), atol=1e-8)
