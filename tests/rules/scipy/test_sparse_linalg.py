import numpy as np
import pytest
import scipy.sparse as sp
from scipy.linalg import expm_frechet
from scipy.sparse import linalg

import diffmagic
from tests.rules.tester import check


def stiffness(k, skew=0.0):
    return sp.diags([skew - k[1:], 2 * k + 4, -k[1:]], [-1, 0, 1], format="csc")


FIXED = stiffness(np.linspace(1, 2, 6), 0.3)
SCOPE = {"sp": sp, "linalg": linalg, "stiffness": stiffness, "FIXED": FIXED, "LU": linalg.splu(FIXED)}


@pytest.mark.parametrize(
    "expression",
    [
        "linalg.spsolve(stiffness(p, s), x), linalg.spsolve(FIXED, M.reshape(6, 2)), linalg.spsolve(FIXED, y[:, None])",
        "linalg.spsolve(stiffness(p) + sp.diags(z), x), linalg.spsolve(stiffness(p), z)",
        "linalg.splu(stiffness(p, s)).solve(x, 'T'), linalg.factorized(stiffness(p, s))(x), LU.solve(y)",
        "linalg.splu(stiffness(p, s) + sp.diags(z)).solve(z, 'H'), linalg.factorized(FIXED)(x)",
        "linalg.spsolve_triangular(sp.tril(stiffness(p)).tocsr(), x), linalg.norm(stiffness(p))",
        "linalg.cg(stiffness(p), x, y * 0, rtol=1e-13)[0], linalg.gmres(stiffness(p, s), x, rtol=1e-13)[0]",
        "linalg.bicgstab(S, v, rtol=1e-13, M=sp.diags(1 / np.diag(S)))[0]",
    ],
)
def test_rule(expression):
    check(expression, SCOPE, single=False)


@pytest.mark.parametrize(
    "expression",
    [
        "linalg.eigsh(stiffness(p), 2, v0=np.ones(6), which='SA')[0]",
        "linalg.eigsh(stiffness(p), 3, sp.diags(q).tocsc(), sigma=0, v0=np.ones(6), return_eigenvectors=False)",
    ],
)
def test_eigenvalues(expression):
    check(expression, SCOPE, order=1, single=False)


def test_second_derivatives_of_eigenvalues_are_reported():
    with pytest.warns(diffmagic.GradientWarning, match="not finite"):
        diffmagic.hessian(lambda k: linalg.eigsh(stiffness(k), 1)[0][0])(np.linspace(1, 2, 6))


def test_a_constant_matrix_leaves_finite_differences_open():
    expression = "linalg.expm_multiply(linalg.aslinearoperator(FIXED / 9), x, traceA=5)"
    check(expression, SCOPE, numeric=True, order=1, single=False)


@pytest.mark.parametrize(
    "expression",
    [
        "linalg.expm_multiply(-stiffness(p, s), x), linalg.expm_multiply(FIXED * 0.1j, M.reshape(6, 2))",
        "linalg.expm_multiply(Z / 9, v, s / 9, t, 3, False), linalg.expm_multiply(B, M, start=0, stop=1, num=2)",
    ],
)
def test_exponential(expression):
    check(expression, SCOPE, single=False)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("matrix", [np.zeros((2, 2)), [[-40, 40], [40, -40]], [[-1, 1e7], [0, -2]], [[0, 1], [0, 0]]])
def test_exponential_where_the_series_ends_early(matrix, convert):
    matrix, way, b = np.array(matrix, float), np.array([[0.3, -1], [0, 0.5]]), np.ones(2)
    found = diffmagic.jacobian(lambda h: linalg.expm_multiply(convert(matrix) + h * convert(way), b))(0.0)
    assert found == pytest.approx(expm_frechet(matrix, way)[1] @ b, rel=1e-8)


@pytest.mark.parametrize(
    "function",
    [
        lambda k: linalg.cg(stiffness(k), np.ones(6), maxiter=1)[0],
        lambda k: linalg.cg(linalg.LinearOperator((6, 6), lambda v: k * v, dtype=float), np.ones(6))[0],
        lambda k: linalg.cg(linalg.aslinearoperator(stiffness(k)), k)[0],
        lambda k: linalg.eigsh(stiffness(k), 1)[1],
        lambda k: linalg.splu(stiffness(k)).U.diagonal(),
        lambda k: linalg.spilu(stiffness(k)).solve(k),
        lambda k: linalg.inv(stiffness(k)) @ k,
    ],
)
def test_what_has_no_rule_is_reported(function):
    k = np.linspace(1, 2, 6)
    found = diffmagic.gradient(lambda: np.sum(function(k)) + k[0], {"k": k})
    assert "escaped" in [finding.kind for finding in found.findings]
