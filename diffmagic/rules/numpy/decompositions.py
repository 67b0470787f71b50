"""Cholesky, QR, eigenvalue and singular value decompositions.

The formulas are written for `conj(g)`, whose product with a change is the usual Hermitian one. Where the matrix
doesn't determine a vector, as at a repeated value, a result that uses the vector has a NaN gradient. The `tie`
of an op tells of values that are close, and `diagnose/spectra` then finds the gradient if there is one.
"""

from typing import Any

import numpy as np

from diffmagic.core.device import module_of
from diffmagic.core.nests import plain, rebuild
from diffmagic.core.op import Op, Unsupported, asarray, constant
from diffmagic.core.values import is_traced
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import defines, implements
from diffmagic.dispatch.whole import DELICATE
from diffmagic.rules.numpy._arrays import adjoint, conj, eye_like, hermitian, inverse_or_nan, nan_where, transposed
from diffmagic.rules.numpy._crowding import (
    NARROW,
    ROUNDING,
    at_crossing,
    at_zero,
    close,
    divisors,
    gaps,
    noise,
    precision,
    repeated,
)


def _folded(g: Any) -> Any:
    """The gradient of the lower triangle, from that of the Hermitian matrix that it stands for."""
    return np.tril(g + adjoint(g), -1) + np.real(g) * eye_like(g)


def _over(top: Any, bottom: Any, skipped: Any) -> Any:
    return top * np.where(skipped, 0, 1 / np.where(skipped, 1, bottom))  # a NaN in `top` is kept


def guard(name: str) -> Op:
    """An op that gives some entries a NaN slope. As a step of its own, it is forgiven for those that nothing uses."""
    rules = [lambda g, out, vectors, unsettled: nan_where(unsettled, g), None]
    return Op(name, lambda vectors, unsettled: vectors.copy("K"), rules, elementwise=True)


_EIGENVECTORS = guard("the eigenvectors of a repeated eigenvalue")
_SINGULAR_VECTORS = guard("the singular vectors of a repeated or zero singular value")
GUARDS = (_EIGENVECTORS, _SINGULAR_VECTORS)


def _eigen_tie(g: Any, out: Any, a: Any, **_: Any) -> Any:
    return type(g) is tuple and at_crossing(g[0], out[0]) | (g[1] is not None and np.any(repeated(out[0], NARROW)))


def _singular_tie(g: Any, out: Any, a: Any, **_: Any) -> Any:
    if type(g) is not tuple:
        return not isinstance(out, tuple) and at_crossing(g, out) | at_zero(g, out)
    s, vectors = out[1], g[0] is not None or g[2] is not None
    return _singular_tie(g[1], s, a) | (vectors and np.any(repeated(s, NARROW)) | np.any(s <= noise(s, NARROW)))


def _phase_fixed(g: Any, vectors: Any, pivots: Any, turn: Any) -> Any:
    """Allow for LAPACK's turning each complex vector so that its entry at `pivots` is real.

    `turn` is the slope of the result along each vector's phase. If a pivot doesn't fix the phase, that must be zero.
    """
    pivot, small = np.sum(np.where(pivots, vectors, 0), -2, keepdims=True), precision(vectors) ** 0.5
    free = np.abs(np.real(pivot)) <= small + np.abs(np.imag(pivot)) / small
    felt = np.abs(plain(turn)) > small * np.linalg.norm(plain(g), axis=-2, keepdims=True)
    return nan_where(free & felt, g - 1j * pivots * _over(turn, np.real(pivot), free).astype(g.dtype))


def _turn(vectors: Any, g: Any) -> Any:
    return np.imag(np.sum(conj(vectors) * g, -2, keepdims=True))


def _rows(a: Any) -> Any:
    return module_of(a).arange(a.shape[-2])[:, None]


def _thin(basis: Any, g: Any, k: int) -> tuple[Any, Any]:
    """The first `k` columns of a unitary matrix, and their gradient with that of the other columns folded in.

    Only the span of the others is determined, so a result that changes as they rotate within it gets NaN.
    """
    if basis.shape[-1] == k:
        return basis, g
    head, rest, g_rest = basis[..., :k], basis[..., k:], g[..., k:]
    others, slopes = plain(rest), plain(g_rest)
    probe = np.cos(module_of(basis).arange(1, rest.shape[-1] + 1)[:, None] * 2.3).astype(basis.dtype)
    spin = adjoint(others) @ (slopes @ probe) - adjoint(slopes) @ (others @ probe)
    size, scale = (np.linalg.norm(each, axis=(-2, -1), keepdims=True) for each in (spin, slopes))
    return head, nan_where(size > precision(basis) ** 0.5 * scale, g[..., :k] - rest @ (adjoint(g_rest) @ head))


def _gradients(g: Any, out: Any) -> list[Any]:
    """The conjugate gradient of each part of a result, with zeros for those that aren't used."""
    pairs = zip(g, out, strict=True)
    return [module_of(part).zeros(part.shape, part.dtype) if each is None else conj(each) for each, part in pairs]


def _cholesky_rule(g: Any, out: Any, a: Any) -> Any:
    upper = adjoint(out)
    inner = np.tril(upper @ conj(g)) * (1 - eye_like(out) / 2)
    return conj(_folded(np.linalg.solve(upper, adjoint(np.linalg.solve(upper, inner)))))


_CHOLESKY = Op("cholesky", np.linalg.cholesky, [_cholesky_rule])


@implements(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: bool = False) -> Any:
    if not upper:
        return _CHOLESKY(a)
    value = np.linalg.cholesky(plain(a), upper=True)
    return tie(transposed(_CHOLESKY(transposed(asarray(a)))), value)


def _qr_rule(g: Any, out: Any, a: Any, mode: str) -> Any:
    (g_q, g_r), k = _gradients(g, out), min(out[0].shape[-2], out[1].shape[-1])
    q, g_q = _thin(out[0], g_q, k)
    r, g_r, beyond, g_beyond = out[1][..., :k, :k], g_r[..., :k, :k], out[1][..., :k, k:], g_r[..., :k, k:]
    g_q = g_q + q @ (beyond @ adjoint(g_beyond))  # the columns beyond the square are adjoint(q) @ a
    lengths = np.linalg.norm(r, axis=-2)
    dependent = np.any(np.abs(np.diagonal(r, 0, -2, -1)) <= precision(r) ** 0.9 * lengths, -1)[..., None, None]
    top = g_q + q @ hermitian(r @ adjoint(g_r) - adjoint(g_q) @ q)
    square = adjoint(np.linalg.solve(np.where(dependent, eye_like(r), r), adjoint(top)))
    return conj(nan_where(dependent, np.concatenate([square, q @ g_beyond], -1)))


_QR = Op("qr", np.linalg.qr, [_qr_rule])


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise Unsupported(f"its rule doesn't cover mode={mode!r}")
    return _QR(a, mode="reduced")[1] if mode == "r" else _QR(a, mode=mode)


def _eigenpairs(result: Any) -> Any:
    values, vectors = result
    return rebuild(result, [values, _EIGENVECTORS(vectors, repeated(values))]) if is_traced(vectors) else result


def _eigh_rule(g: Any, out: Any, a: Any, UPLO: str) -> Any:
    (values, vectors), (g_values, g_vectors), lower = _eigenpairs(out), _gradients(g, out), UPLO.upper() == "L"
    left = vectors * g_values[..., None, :]
    if g[1] is not None:
        if vectors.dtype.kind == "c":
            pivots = _rows(vectors) == (0 if lower else vectors.shape[-1] - 1)
            g_vectors = _phase_fixed(g_vectors, vectors, pivots, _turn(vectors, g_vectors))
        left = left + vectors @ _over(adjoint(vectors) @ g_vectors, divisors(values), close(values))
    whole = conj(left @ adjoint(vectors))
    return _folded(whole) if lower else transposed(_folded(transposed(whole)))


_EIGH = Op("eigh", np.linalg.eigh, [_eigh_rule], tie=_eigen_tie)
_GIVEN_EIGH = Op("eigh", np.linalg.eigh, [_eigh_rule], tie=_eigen_tie, once=True)


def given_eigh(a: Any, UPLO: str, result: Any, usual: bool) -> Any:
    """`result` as that of `eigh`. Unless it is the `usual` one, it has another basis for values that are close."""
    return _eigenpairs((_EIGH if usual else _GIVEN_EIGH).run(lambda *_, **__: result, (a,), {"UPLO": UPLO}))


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> Any:
    return _eigenpairs(_EIGH(a, UPLO=UPLO))


@defines(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return _EIGH(a, UPLO=UPLO)[0]


def _eig_rule(g: Any, out: Any, a: Any) -> Any:
    (values, vectors), (g_values, g_vectors) = _eigenpairs(out), _gradients(g, out)
    inner = g_values[..., None, :] * eye_like(vectors)
    if g[1] is not None:
        if vectors.dtype.kind == "c":
            pivots = _rows(vectors) == np.argmax(np.abs(vectors), -2)[..., None, :]
            g_vectors = _phase_fixed(g_vectors, vectors, pivots, _turn(vectors, g_vectors))
        g_vectors = g_vectors - vectors * np.real(np.sum(conj(vectors) * g_vectors, -2, keepdims=True))  # unit length
        inner = inner + _over(adjoint(vectors) @ g_vectors, conj(divisors(values)), close(values))
    left = inverse_or_nan(vectors)
    return conj(nan_where(_defective(*plain((a, values, vectors, left))), adjoint(left) @ inner @ adjoint(vectors)))


def _defective(a: Any, values: Any, vectors: Any, left: Any) -> Any:
    """Whether the eigenvectors fail to span: some value is so sensitive that rounding could carry it to another."""
    condition = np.sum(np.abs(left), -1, keepdims=True)  # its squares may overflow
    sizes = np.maximum(np.abs(values), np.abs(np.diagonal(a, 0, -2, -1)))
    by_entries = np.sum(np.abs(left) * transposed(np.abs(a) @ np.abs(vectors)), -1, keepdims=True)
    blur = np.maximum(condition * np.expand_dims(noise(sizes), -1), precision(left) ** ROUNDING * by_entries)
    merged = ~(np.abs(gaps(values)) > blur)
    return np.any(merged & (eye_like(left) == 0) & (condition > precision(left) ** -0.25), (-2, -1), keepdims=True)


_EIG = Op("eig", np.linalg.eig, [_eig_rule], tie=_eigen_tie)


@implements(np.linalg.eig)
def eig(a: Any) -> Any:
    return _eigenpairs(_EIG(a))


def matched(values: Any, wanted: Any) -> Any:
    """`values`, in the order of the plain `wanted`, which has the same ones up to rounding."""
    found, rows = plain(values), wanted.reshape(-1, wanted.shape[-1])
    order = module_of(found).empty(rows.shape, np.intp)
    for places, distances in zip(order, np.abs(rows[:, :, None] - found.reshape(rows.shape)[:, None]), strict=True):
        for i, row in enumerate(distances):
            places[i] = nearest = np.argmin(row)
            distances[:, nearest] = np.inf
    return np.take_along_axis(values, order.reshape(wanted.shape), -1)


@implements(np.linalg.eigvals)
def eigvals(a: Any) -> Any:
    value = np.linalg.eigvals(plain(a))
    return tie(matched(_EIG(a)[0], value) if value.size else None, value)


def _guarded(u: Any, s: Any, vh: Any) -> list[Any]:
    """A vector of a zero value mixes with those that complete its basis, if there are any, or has no phase."""
    zero, twice, guarded = (s <= noise(s))[..., None, :], repeated(s), []
    for basis, phased in ((u, u.dtype.kind == "c" and u.shape[-2] == vh.shape[-1]), (transposed(vh), False)):
        unsettled = twice | zero if basis.shape[-2] > s.shape[-1] or phased else twice
        rest = np.repeat(np.any(zero, -1, keepdims=True), basis.shape[-1] - s.shape[-1], -1)
        guarded.append(_SINGULAR_VECTORS(basis, np.concatenate([unsettled, rest], -1)))
    return [guarded[0], s, transposed(guarded[1])]


def _svd_rule(g: Any, out: Any, a: Any, full_matrices: bool, hermitian: bool) -> Any:
    (u, s, vh), (g_u, g_s, g_vh) = _guarded(*out) if is_traced(out[0]) else out, _gradients(g, out)
    (u, g_u), (v, g_v) = _thin(u, g_u, s.shape[-1]), _thin(adjoint(vh), adjoint(g_vh), s.shape[-1])
    left = u * g_s[..., None, :]
    if g[0] is None and g[2] is None:
        return conj(left @ adjoint(v))
    if u.dtype.kind == "c":
        both, known = np.concatenate([v, u], -2), u.shape[-2] >= v.shape[-2] and not hermitian
        g_both = np.concatenate([g_v, g_u], -2)
        g_both = _phase_fixed(g_both, both, (_rows(both) == 0) & known, _turn(both, g_both))
        g_v, g_u = g_both[..., : v.shape[-2], :], g_both[..., v.shape[-2] :, :]
    along_u, along_v = adjoint(u) @ g_u, adjoint(v) @ g_v
    spin_u, spin_v = (along_u - adjoint(along_u)) / 2, (along_v - adjoint(along_v)) / 2
    row, zero = s[..., None, :], (s <= noise(s))[..., None, :]
    inner = _over(spin_u + spin_v, divisors(s), close(s))
    inner = inner + _over(spin_u - spin_v, row + transposed(row), zero & transposed(zero))
    left = left + u @ inner + (_over(g_u - u @ along_u, row, zero) if u.shape[-2] > s.shape[-1] else 0)
    whole = left @ adjoint(v)
    return conj(whole + u @ adjoint(_over(g_v - v @ along_v, row, zero)) if v.shape[-2] > s.shape[-1] else whole)


def _singular_rule(g: Any, out: Any, a: Any) -> Any:
    u, _, vh = np.linalg.svd(a, full_matrices=False)
    return conj((u * g[..., None, :]) @ vh)


_SVD = Op("svd", lambda a, full_matrices, hermitian: np.linalg.svd(a, full_matrices), [_svd_rule], tie=_singular_tie)
SINGULAR_VALUES = Op("svd", lambda a: np.linalg.svd(a, compute_uv=False), [_singular_rule], tie=_singular_tie)
DECOMPOSITIONS = (_EIGH, _GIVEN_EIGH, _EIG, _SVD, SINGULAR_VALUES)
DELICATE.update(DECOMPOSITIONS)
_from_triangle = hermitian  # `svd` has an argument of that name


@implements(np.linalg.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    value = np.linalg.svd(plain(a), *constant((full_matrices, compute_uv, True)[: 3 if hermitian else 2]))
    a = _from_triangle(asarray(a) * 1.0) if hermitian else a
    if not compute_uv:
        return SINGULAR_VALUES.run(lambda _: value, (a,))
    options = {"full_matrices": full_matrices, "hermitian": hermitian}
    return rebuild(value, _guarded(*_SVD.run(lambda *_, **__: value, (a,), options)))


@implements(np.linalg.svdvals)
def svdvals(x: Any, /) -> Any:
    return SINGULAR_VALUES(x)
