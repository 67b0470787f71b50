"""SciPy's solvers, factorisations and special matrices. Many read only one triangle, and so do their formulas."""

from typing import Any

import numpy as np
from scipy import linalg

from diffmagic.core.forms import Kind
from diffmagic.core.nests import plain
from diffmagic.core.op import Op, Unsupported, constant
from diffmagic.dispatch.effects import untraced
from diffmagic.rules.numpy._arrays import adjoint, conj, eye_like, hermitian, transposed
from diffmagic.rules.numpy._crowding import SLIM, repeated
from diffmagic.rules.numpy.decompositions import given_eigh, matched
from diffmagic.rules.numpy.moves import moves
from diffmagic.rules.scipy._equations import root
from diffmagic.rules.scipy._following import follows_scipy
from diffmagic.rules.scipy._formulas import array, formula_for, padded
from diffmagic.rules.scipy._systems import banded, shifted, triangle, triangular

follows_scipy("linalg._decomp_svd", "_lib._util")

_PIVOTS = Op("a choice of pivots", lambda a: linalg.lu_factor(a)[1], kind=Kind.FLAT)


def _mirrored(a: Any, lower: bool) -> Any:
    """The Hermitian matrix that one triangle of `a` stands for."""
    return hermitian(array(a, 2) if lower else adjoint(array(a, 2)))


def _assumed(a: Any, structure: str | None, lower: bool) -> Any:
    """The matrix that SciPy takes `a` for."""
    a = array(a, 2)
    if structure in ("her", "hermitian", "pos", "positive definite"):
        return _mirrored(a, lower)
    if structure in ("sym", "symmetric"):
        return triangle(a, lower) + transposed(triangle(a, lower, True))
    if structure in ("lower triangular", "upper triangular"):
        return triangle(a, structure[0] == "l")
    if structure in ("diagonal", "tridiagonal"):
        return np.triu(np.tril(a, int(structure[0] == "t")), -int(structure[0] == "t"))
    return a


@formula_for(linalg.solve)
def solve(a: Any, b: Any, lower: bool = False, assume_a: str | None = None, transposed: bool = False) -> Any:
    a = _assumed(a, assume_a, lower)
    return np.linalg.solve(np.swapaxes(a, -1, -2) if transposed else a, array(b, 1))


@formula_for(linalg.inv)
def inv(a: Any, assume_a: str | None = None, lower: bool = False) -> Any:
    return np.linalg.inv(_assumed(a, assume_a, lower))


@formula_for(linalg.det)
def det(a: Any) -> Any:
    return np.linalg.det(array(a))


@formula_for(linalg.norm)
def norm(a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    return np.linalg.norm(array(a), ord, axis, keepdims)


def _oriented(a: Any, trans: Any) -> Any:
    return a if trans in (0, "N") else transposed(a) if trans in (1, "T") else adjoint(a)


@formula_for(linalg.solve_triangular)
def solve_triangular(a: Any, b: Any, trans: Any = 0, lower: bool = False, unit_diagonal: bool = False) -> Any:
    return triangular(_oriented(array(a), trans), array(b), bool(lower) == (trans in (0, "N")), unit_diagonal)


@formula_for(linalg.cholesky)
def cholesky(a: Any, lower: bool = False) -> Any:
    return np.linalg.cholesky(array(a, 2)) if lower else transposed(np.linalg.cholesky(transposed(array(a, 2))))


_LEAVES_TRIANGLE = bool(linalg.cho_factor(np.eye(2) + 1)[0][1, 0])


@formula_for(linalg.cho_factor)
def cho_factor(value: Any, a: Any, lower: bool = False) -> Any:
    """The unused triangle keeps the entries of `a`. From SciPy 1.18 on, it does so only if `a` is overwritten."""
    kept = _LEAVES_TRIANGLE or np.any(triangle(value[0], not lower, True))
    return cholesky(a, lower) + (triangle(array(a, 2), not lower, True) if kept else 0), None


@formula_for(linalg.cho_solve)
def cho_solve(c_and_lower: Any, b: Any) -> Any:
    c, b = array(c_and_lower[0]), array(b)
    c = c if c_and_lower[1] else adjoint(c)
    x = triangular(adjoint(c), triangular(c, b[:, None] if b.ndim == 1 else b, True), False)
    return x[..., 0] if b.ndim == 1 else x


def _lu_rule(g: Any, out: Any, a: Any) -> Any:
    low, up = triangle(out, True, True) + np.eye(len(out), dtype=out.dtype), triangle(out, False)
    inner = triangle(low.T @ g, True, True) + triangle(g @ up.T, False)
    return triangular(up, triangular(low.T, inner, False, True).T, False).T


_LU = Op("lu", lambda a: linalg.lu_factor(a, check_finite=False)[0], [_lu_rule])  # of rows that are in order already


def _row_order(pivots: Any, count: int) -> Any:
    order = np.arange(count)
    for i, j in enumerate(constant(pivots)):
        order[i], order[j] = order[j], order[i]
    return order


@formula_for(linalg.lu_factor)
def lu_factor(a: Any) -> Any:
    a = array(a)
    if a.ndim != 2:
        raise Unsupported("its rule takes one matrix")
    a, k = a[_row_order(_PIVOTS(a), len(a))], min(a.shape)
    both = _LU(a[:k, :k])
    if len(a) > k:
        return np.concatenate([both, triangular(both.T, a[k:].T, True).T]), None
    return np.concatenate([both, triangular(both, a[:, k:], True, True)], 1) if a.shape[1] > k else both, None


@formula_for(linalg.lu)
def lu(a: Any, permute_l: bool = False, p_indices: bool = False) -> Any:
    both = lu_factor(a)[0]
    m, k = len(both), min(both.shape)
    low, up = triangle(both[:, :k], True, True) + np.eye(m, k), triangle(both[:k], False)
    return (low[np.argsort(_row_order(_PIVOTS(array(a)), m))], up) if permute_l else (None, low, up)


@formula_for(linalg.lu_solve)
def lu_solve(lu_and_piv: Any, b: Any, trans: Any = 0) -> Any:
    both, b = _oriented(array(lu_and_piv[0]), trans), array(b)
    if both.ndim != 2 or b.ndim > 2:
        raise Unsupported("its rule takes one matrix")
    order = _row_order(lu_and_piv[1], len(both))
    if not trans:
        return triangular(both, triangular(both, b[order], True, True), False)
    return triangular(both, triangular(both, b, True), False, True)[np.argsort(order)]


@formula_for(linalg.solve_banded)
def solve_banded(l_and_u: Any, ab: Any, b: Any) -> Any:
    return banded(array(ab), array(b), *constant(l_and_u))


def _hermitian_bands(ab: Any, lower: bool) -> Any:
    """All the bands of a Hermitian matrix, from those of one triangle."""
    rows = list(array(ab))[:: 1 if lower else -1]
    mirrored = [conj(shifted(row, -d if lower else d)) for d, row in enumerate(rows[1:], 1)]
    return np.stack([*mirrored[::-1], np.real(rows[0]), *rows[1:]][:: 1 if lower else -1])


@formula_for(linalg.solveh_banded)
def solveh_banded(ab: Any, b: Any, lower: bool = False) -> Any:
    return banded(_hermitian_bands(ab, lower), array(b), len(ab) - 1, len(ab) - 1)


def _toeplitz(c_or_cr: Any) -> Any:
    c, r = map(array, c_or_cr) if isinstance(c_or_cr, tuple) else (array(c_or_cr), conj(array(c_or_cr)))
    if c.ndim > 1 or r.ndim > 1:
        raise Unsupported("its rule takes one matrix")
    return np.concatenate([r[:0:-1], c])[np.arange(len(c))[:, None] + np.arange(len(r))[::-1]]


@formula_for(linalg.toeplitz)
def toeplitz(c: Any, r: Any = None) -> Any:
    return _toeplitz(c if r is None and not isinstance(c, tuple) else (c, conj(array(c)) if r is None else r))


@formula_for(linalg.solve_toeplitz)
def solve_toeplitz(c_or_cr: Any, b: Any) -> Any:
    return np.linalg.solve(_toeplitz(c_or_cr), array(b))


@formula_for(linalg.matmul_toeplitz)
def matmul_toeplitz(c_or_cr: Any, x: Any) -> Any:
    return _toeplitz(c_or_cr) @ array(x)


@formula_for(linalg.solve_circulant)
def solve_circulant(c: Any, b: Any) -> Any:
    return np.fft.ifft(np.fft.fft(array(b).T) / np.fft.fft(array(c))).T


@formula_for(linalg.lstsq)
def lstsq(value: Any, a: Any, b: Any, cond: Any = None) -> Any:
    a, b = array(a), array(b)
    if a.ndim != 2 or b.ndim > 2:
        raise Unsupported("its rule takes one matrix")
    x, _, rank, s = np.linalg.lstsq(a, b, np.finfo(a.dtype).eps if cond is None else cond)
    if rank != value[2]:
        raise Unsupported("the rank is a matter of rounding")
    misfit = b - a @ x
    squares = np.sum(np.real(misfit * conj(misfit)), 0) if np.size(value[1]) else None
    return x, squares, None, None if value[3] is None else s


@formula_for(linalg.pinv)
def pinv(a: Any, atol: Any = None, rtol: Any = None, return_rank: bool = False) -> Any:
    a, (atol, rtol) = array(a), constant((atol, rtol))
    cutoff = max(a.shape[-2:]) * np.finfo(a.dtype).eps if rtol is None else rtol
    inverse = np.linalg.pinv(a, cutoff + atol / np.linalg.norm(plain(a), 2, (-2, -1)) if atol else cutoff)
    return (inverse, None) if return_rank else inverse


@formula_for(linalg.pinvh)
def pinvh(a: Any, atol: Any = None, rtol: Any = None, lower: bool = True, return_rank: bool = False) -> Any:
    return pinv(_mirrored(a, lower), atol, rtol, return_rank)


def _signs(vectors: Any, wanted: Any) -> Any:
    """What to multiply each column by to make it point as SciPy's does."""
    return np.where(np.real(np.sum(conj(plain(vectors)) * wanted, -2, keepdims=True)) < 0, -1.0, 1.0)


def _spectrum(value: Any, a: Any, lower: bool, by_index: Any, by_value: Any, back: Any = None) -> Any:
    """The chosen eigenvalues of a Hermitian matrix, and if `value` has them too its vectors, passed through `back`."""
    triangle, pair = "L" if lower else "U", isinstance(value, tuple | list)
    found, count = untraced(np.linalg.eigh, a, triangle), np.shape(value[0] if pair else value)[-1]
    first = (
        np.sum(found[0] <= plain(by_value[0]))
        if by_value is not None
        else 0
        if by_index is None
        else constant(by_index[0])
    )
    usual = not (pair and np.any(repeated(found[0], SLIM / 2)))
    if not usual:  # the two libraries' vectors differ by the rounding over the gap, and the rule divides by it again
        theirs = untraced(lambda: np.linalg.solve(back(eye_like(found[1])), value[1])) if back else value[1]
        ours = found[1][..., first : first + count]
        ours[...] = theirs * _signs(ours, theirs)
    values, vectors = given_eigh(a, triangle, found, usual)
    if by_value is not None:
        constant(np.sum(values <= by_value[0]))  # a decision
    values, vectors = values[..., first : first + count], vectors[..., first : first + count]
    if not pair:
        return values
    vectors = back(vectors) if back else vectors
    return values, vectors * _signs(vectors, value[1])


@formula_for(linalg.eigh, linalg.eigvalsh)
def eigh(
    value: Any,
    a: Any,
    b: Any = None,
    lower: bool = True,
    eigvals_only: bool = False,
    type: int = 1,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
) -> Any:
    if b is None:
        return _spectrum(value, array(a), lower, subset_by_index, subset_by_value)
    a, c = _mirrored(a, lower), np.linalg.cholesky(_mirrored(b, lower))
    reduced = triangular(c, adjoint(triangular(c, a, True)), True) if type == 1 else adjoint(c) @ a @ c

    def back(vectors: Any) -> Any:
        return c @ vectors if type == 3 else triangular(adjoint(c), vectors, False)

    return _spectrum(value, reduced, lower, subset_by_index, subset_by_value, back)


def _selection(select: Any, select_range: Any) -> tuple[Any, Any]:
    kind = "avi"[select] if isinstance(select, int) else select[0].lower()
    return select_range if kind == "i" else None, select_range if kind == "v" else None


@formula_for(linalg.eigh_tridiagonal, linalg.eigvalsh_tridiagonal)
def eigh_tridiagonal(
    value: Any, d: Any, e: Any, eigvals_only: bool = False, select: Any = "a", select_range: Any = None, tol: Any = 0
) -> Any:
    return _spectrum(value, np.diag(array(d)) + np.diag(array(e), -1), True, *_selection(select, select_range))


@formula_for(linalg.eig, linalg.eigvals)
def eig(value: Any, a: Any, b: Any = None, left: bool = False, right: bool = True) -> Any:
    if left:
        raise Unsupported("its rule doesn't cover left eigenvectors")
    values, vectors = np.linalg.eig(array(a) if b is None else np.linalg.solve(array(b), array(a)))
    if not isinstance(value, tuple | list):
        return matched(values, value)
    order = np.argmax(matched(plain(values), value[0])[..., None] == plain(values)[..., None, :], -1)
    order = order if b is not None else np.broadcast_to(np.arange(order.shape[-1]), order.shape)
    vectors = np.take_along_axis(vectors, order[..., None, :], -1)
    return np.take_along_axis(values, order, -1), vectors * _signs(vectors, value[1])


@formula_for(linalg.svd)
def svd(value: Any, a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    if not compute_uv:
        return svdvals(a)
    u, s, vh = np.linalg.svd(array(a), full_matrices)
    return u * _signs(u, value[0]), s, vh * transposed(_signs(transposed(vh), transposed(value[2])))


@formula_for(linalg.svdvals)
def svdvals(a: Any) -> Any:
    return np.linalg.svd(array(a), compute_uv=False)


@formula_for(linalg.qr)
def qr(value: Any, a: Any, mode: str = "full", pivoting: bool = False) -> Any:
    if mode == "raw":
        raise Unsupported("its rule doesn't cover mode='raw'")
    a = np.take_along_axis(array(a), value[-1][..., None, :], -1) if pivoting else array(a)
    q, r = np.linalg.qr(a, "complete" if mode == "full" else "reduced")
    factors = (padded(r, 0, a.shape[-2] - r.shape[-2], -2),) if mode == "r" else (q, r)
    return (*factors, None) if pivoting else factors


@formula_for(linalg.polar)
def polar(a: Any, side: str = "right") -> Any:
    """By a matrix root, which unlike singular vectors is smooth at and near a rotation."""
    a = array(a)
    tall = a if a.shape[-2] >= a.shape[-1] else adjoint(a)
    u = adjoint(np.linalg.solve(root(adjoint(tall) @ tall), adjoint(tall)))
    u = u if tall is a else adjoint(u)
    return u, adjoint(u) @ a if side == "right" else a @ adjoint(u)


@formula_for(linalg.orthogonal_procrustes)
def orthogonal_procrustes(A: Any, B: Any) -> Any:
    u, p = polar(adjoint(array(A)) @ array(B))
    return u, np.real(np.trace(p, 0, -2, -1))


@formula_for(linalg.khatri_rao)
def khatri_rao(value: Any, a: Any, b: Any) -> Any:
    return np.reshape(array(a)[..., :, None, :] * array(b)[..., None, :, :], value.shape)


@formula_for(linalg.companion)
def companion(a: Any) -> Any:
    a = array(a)
    n = a.shape[-1] - 1
    return np.eye(n, k=-1) - np.eye(n, 1) * (a[..., 1:] / a[..., :1])[..., None, :]


@formula_for(linalg.leslie)
def leslie(f: Any, s: Any) -> Any:
    return np.eye(len(f), 1) * array(f) + np.diag(array(s), -1)


moves(linalg.block_diag, "*")
moves(linalg.circulant, "c")
moves(linalg.hankel, "c", "r")
moves(linalg.convolution_matrix, "a")
moves(linalg.diagsvd, "s")
