import numpy as np
import pytest
from scipy import linalg

import diffmagic
from tests.rules.tester import INPUTS, check

SCOPE = {"la": linalg, "eye": np.eye(3), "boost": np.array([[0.0], [6.0], [0.0]])}

CASES = """
la.solve(A, v)
la.solve(Z, M, check_finite=False)
la.solve(A, M, transposed=True)
la.solve(S + 0.1 * B, v, assume_a='pos')
la.solve(Z, v, lower=True, assume_a='sym')
la.solve(Z, v, assume_a='her')
la.solve(np.array(A, order='F'), v, overwrite_a=True)
(lambda b: (la.solve_triangular(A, b, overwrite_b=True), b))(v * 1)
(lambda a: (la.cholesky(a, overwrite_a=True), a))(np.array(S, order='F'))
la.inv(A), la.det(A), la.det(Q)
la.norm(x), la.norm(M, 1), la.norm(M, axis=0, keepdims=True)
la.solve_triangular(A, v)
la.solve_triangular(Z, M, lower=True, trans='C')
la.solve_triangular(A, v, 1, unit_diagonal=True)
la.cholesky(S + 0.1 * B), la.cholesky(S + 0.1 * B, lower=True)
la.cholesky(Z @ Z.conj().T)
la.cho_factor(S + 0.1 * B)[0]
la.cho_solve(la.cho_factor(S, lower=True), v)
la.cho_solve((Z, False), M)
la.lu_factor(B)[0]
la.lu(M), la.lu(K, permute_l=True)
la.lu_solve(la.lu_factor(B), v)
la.lu_solve(la.lu_factor(Z[::-1]), M, trans=2)
la.solve_banded((1, 1), M + boost, r)
la.solve_banded((2, 0), M + boost[[1, 0, 0]], K)
la.solveh_banded(M + boost[[0, 0, 1]], r)
la.solveh_banded(M + 1j * boost / 9 + boost[[1, 0, 0]], K, lower=True)
la.solve_toeplitz((v, w), v), la.matmul_toeplitz(v, M), la.solve_circulant(v, M)
la.lstsq(K, r)
la.lstsq(M, B, lapack_driver='gelsy')[0]
la.pinv(M), la.pinv(K, atol=1e-6), la.pinvh(A)
la.expm(B), la.expm(Q / 2)
la.expm(Z / 2)
la.expm_frechet(B, A)
la.cosm(B), la.sinm(B), la.coshm(B), la.sinhm(B)
la.sqrtm(S)
la.sqrtm(Z)
la.logm(S + 0.1 * B)
la.fractional_matrix_power(S, s)
la.eigh(A, eigvals_only=True), la.eigvalsh(A, lower=False, subset_by_index=[1, 2])
la.eigh(A)[0], la.eigh(A)[1] ** 2
np.abs(la.eigh(Z)[1]) ** 2
la.eigh(A, S)[0], la.eigh(A, S, lower=False)[1] ** 2
la.eigh(A, S, type=3, subset_by_value=(5, 100))[1] ** 2
la.eigh_tridiagonal(r, v, select='i', select_range=(1, 2))[1] ** 2, la.eigvalsh_tridiagonal(r, v)
la.eigvals(B), la.eigvals(B, S)
la.eig(B)[0], np.abs(la.eig(B)[1]) ** 2
la.eig(A + A.T, S)[1] ** 2
la.svd(M, compute_uv=False), la.svdvals(K)
la.svd(M, full_matrices=False, lapack_driver='gesvd')[2] ** 2
la.qr(A), la.qr(K, mode='economic'), la.qr(K, mode='r')
la.qr(B, pivoting=True)[:2]
la.polar(A), la.polar(M, 'left')
la.polar(eye + (s - 0.7) * np.tri(3))
la.orthogonal_procrustes(M.T, N.T)
la.solve_sylvester(A, S, B)
la.solve_continuous_lyapunov(Z, Z.T)
la.solve_discrete_lyapunov(0.2 * B, S)
la.solve_continuous_are(B, M[:, :2], S + S.T, np.diag(p[:2]))
la.solve_discrete_are(B, c, S + S.T, t, s=0.1 * v[:, None])
la.block_diag(A, K, [[s, 1]], 2.0)
la.toeplitz(v), la.toeplitz(v, r), la.toeplitz(z)
la.circulant(v), la.hankel(v), la.hankel(v, r), la.convolution_matrix(v, 4), la.diagsvd(v, 3, 4)
la.khatri_rao(M, N), la.companion(p), la.leslie(r, v)
""".strip().splitlines()


@pytest.mark.parametrize("expression", CASES)
def test_rule(expression):
    check(expression, SCOPE)


def test_repeated_eigenvalues_have_a_gradient_together():
    check("la.eigh(s * eye + t * np.ones((3, 3)))[0].sum()", SCOPE, order=1)


def test_an_argument_without_a_rule_gets_finite_differences():
    check("la.solve_discrete_are(B, c, eye, 1.0, e=eye + 0.1 * A)", SCOPE, numeric=True, order=1, single=False)


def test_workings_that_are_left_in_an_overwritten_input_are_reported():
    a = INPUTS["A"].copy()

    def loss():
        scratch = np.array(a, order="F")
        return np.sum(linalg.svdvals(scratch, overwrite_a=True)) + np.sum(scratch)

    grads = diffmagic.gradient(loss, {"a": a})
    assert grads.value == loss()
    assert "escaped" in [finding.kind for finding in grads.findings]


def test_the_root_of_a_singular_matrix_has_no_gradient():
    a = np.diag([1.0, 0.0])
    grads = diffmagic.gradient(lambda: np.trace(linalg.sqrtm(a)), {"a": a})
    assert "nonfinite" in [finding.kind for finding in grads.findings]


def test_a_huge_incoming_gradient_costs_expm_no_accuracy():
    small, large = (diffmagic.grad(lambda b, f=f: f * np.sum(linalg.expm(b)))(INPUTS["B"]) for f in (1, 1e30))
    np.testing.assert_allclose(large / 1e30, small, rtol=1e-12)


def test_subspaces_are_followed():
    check("la.null_space(A[:2]), la.orth(A[:, :2]), la.subspace_angles(A[:, :1], B[:, :2])", SCOPE, order=1)
