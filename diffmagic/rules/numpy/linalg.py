"""Determinants, least squares, and the linear algebra that is built from products and inverses."""

import functools
import math
from typing import Any

import numpy as np

from diffmagic.core.device import module_of
from diffmagic.core.nests import plain
from diffmagic.core.op import Op, asarray, constant
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import defines, implements
from diffmagic.rules.numpy import decompositions
from diffmagic.rules.numpy._arrays import adjoint, conj, eye_like, inverse_or_nan, transposed
from diffmagic.rules.numpy.decompositions import SINGULAR_VALUES


def _others(x: Any) -> Any:
    """For each entry, the product of the others along the last axis."""
    ones = module_of(x).ones((*x.shape[:-1], 1), x.dtype)
    before, after = (np.cumprod(np.concatenate([ones, each[..., :-1]], -1), -1) for each in (x, x[..., ::-1]))
    return before * after[..., ::-1]


def _cofactors(a: Any) -> Any:
    """det(a) * inv(a).T, which is accurate however close `a` is to singular. At zero, the SVD stands in."""
    det = np.linalg.det(a)[..., None, None]
    singular = np.abs(det) < np.finfo(det.dtype).tiny
    regular = det * transposed(np.linalg.inv(np.where(singular, eye_like(a), a)))
    if not singular.any():
        return regular
    u, s, vh = np.linalg.svd(np.where(singular, a, 0))
    return np.where(singular, _phase(u, vh) * conj((u * _others(s)[..., None, :]) @ vh), regular)


def _phase(u: Any, vh: Any) -> Any:
    return np.linalg.det(u @ vh)[..., None, None]


def _cofactors_rule(g: Any, out: Any, a: Any) -> Any:
    """The second derivative of det. In the bases of the SVD, it has products of all but two singular values."""
    u, s, vh = np.linalg.svd(a)
    eye, change = eye_like(u), adjoint(u) @ g @ adjoint(vh)
    products = _others(np.where(eye == 1, 1, s[..., None, :])) * (1 - eye)
    inner = eye * (products @ np.diagonal(change, 0, -2, -1)[..., None]) - products * transposed(change)
    return _phase(u, vh) * (conj(u) @ inner @ conj(vh))


def _slogdet_rule(g: Any, out: Any, a: Any) -> Any:
    weight = 0 * out[1] if g[1] is None else g[1]
    if g[0] is not None and np.iscomplexobj(plain(a)):
        weight = weight + 1j * np.imag(g[0] * out[0])
    elif g[1] is None:
        return None
    return _per_matrix(weight) * transposed(inverse_or_nan(a * 1.0))


def _per_matrix(g: Any) -> Any:
    return g[..., None, None] if np.ndim(g) else g


_COFACTORS = Op("det", _cofactors, [_cofactors_rule])
_DET = Op("det", np.linalg.det, [lambda g, out, a: _per_matrix(g) * _COFACTORS(a)])
_SLOGDET = Op("slogdet", np.linalg.slogdet, [_slogdet_rule])


@implements(np.linalg.det)
def det(a: Any) -> Any:
    return _DET(a)


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    return _SLOGDET(a)


def _pinv_rule(g: Any, out: Any, a: Any, cutoff: Any) -> Any:
    """The derivative at constant rank. No product is square in the longer side."""
    if a.shape[-2] < a.shape[-1]:
        return transposed(_pinv_rule(transposed(g), transposed(out), transposed(a), cutoff))
    g, back = transposed(g), adjoint(out)
    off_range, off_rows = (g - a @ (out @ g)) @ (out @ back), back @ (out @ g)
    return conj(off_range + off_rows - off_rows @ (out @ a) - back @ (adjoint(g) @ back))


_PINV = Op("pinv", lambda a, cutoff: np.linalg.pinv(a, cutoff), [_pinv_rule])


def pseudoinverse(a: Any, cutoff: Any, s: Any = None) -> Any:
    """The inverse of the part of `a` whose singular values `s` are over `cutoff` times the largest."""
    s = np.linalg.svd(plain(a), compute_uv=False) if s is None else s
    kept = s > module_of(s).asarray(cutoff)[..., None] * s[..., :1]
    if not np.any(~kept & (s > np.finfo(s.dtype).eps ** 0.8 * s[..., :1])):
        return _PINV(a, cutoff=cutoff)
    u, s, vh = np.linalg.svd(a, full_matrices=False)  # what is cut off is more than rounding, and turns what is kept
    kept = kept[..., None, :]
    return (np.where(kept, adjoint(vh), 0) / np.where(kept, s[..., None, :], 1)) @ adjoint(np.where(kept, u, 0))


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, **rtol: Any) -> Any:
    a, cutoff = asarray(a), constant(rtol.get("rtol", 1e-15) if rcond is None else rcond)
    if not hermitian and not rtol and rcond is None:
        return _PINV(a, cutoff=cutoff)
    value = np.linalg.pinv(plain(a), *(plain((rcond, hermitian)) if hermitian or rtol else [cutoff]), **plain(rtol))
    cutoff = max(a.shape[-2:]) * np.finfo(value.dtype).eps if cutoff is None else cutoff
    return tie(pseudoinverse(decompositions.hermitian(a * 1.0) if hermitian else a, cutoff), value)


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    a, b, rcond = asarray(a), asarray(b), constant(rcond)
    value = np.linalg.lstsq(plain(a), plain(b), rcond)
    if not a.size:
        return tie(None, value)
    eps = np.finfo(value[3].dtype).eps
    x = pseudoinverse(a, eps * max(a.shape) if rcond is None else rcond if 0 < rcond < 1 else eps / 2, value[3]) @ b
    misfit = b - a @ x
    squares = np.reshape(np.sum(np.real(misfit * conj(misfit)), 0), -1) if value[1].size else None
    return tie((x, squares, None, SINGULAR_VALUES.run(lambda _: value[3].copy(), (a,))), value)


@defines(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    if p is None or p in (2, -2):
        s = SINGULAR_VALUES(x)
        return s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    return np.linalg.norm(x, p, (-2, -1)) * np.linalg.norm(inverse_or_nan(asarray(x) * 1.0), p, (-2, -1))


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: Any) -> Any:
    a, n = asarray(a), constant(n)
    value = np.linalg.matrix_power(plain(a), n)
    if n == 1:
        return a
    squares = [np.linalg.inv(a) if n < 0 else a]
    for _ in range(int(abs(n)).bit_length() - 1):
        squares.append(squares[-1] @ squares[-1])
    factors = [square for i, square in enumerate(squares) if abs(n) >> i & 1]
    return tie(functools.reduce(np.matmul, factors) if n else a * 0, value)


@defines(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Any:
    factors = [asarray(each) for each in arrays]
    while len(factors) > 1:  # sum over the longest shared axis first
        i = max(range(1, len(factors)), key=lambda i: len(factors[i]))
        factors[i - 1 : i + 1] = [np.dot(factors[i - 1], factors[i])]
    return factors[0]


@defines(np.linalg.tensorinv)
def tensorinv(a: Any, ind: int = 2) -> Any:
    a = asarray(a)
    return np.linalg.inv(a.reshape(math.prod(a.shape[ind:]), -1)).reshape(a.shape[ind:] + a.shape[:ind])


@defines(np.linalg.tensorsolve)
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    a, b = asarray(a), asarray(b)
    a = a if axes is None else np.moveaxis(a, axes, range(-len(axes), 0))
    return np.linalg.solve(a.reshape(b.size, b.size), np.ravel(b)).reshape(a.shape[b.ndim :])


@defines(np.linalg.trace)
def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    return np.trace(asarray(x), offset, -2, -1)


@defines(np.kron)
def kron(a: Any, b: Any) -> Any:
    a, b = asarray(a), asarray(b)
    ndim = max(np.ndim(a), np.ndim(b))
    outer, inner = ((1,) * (ndim - np.ndim(x)) + np.shape(x) for x in (a, b))
    blocks = np.reshape(a, [k for n in outer for k in (n, 1)]) * np.reshape(b, [k for n in inner for k in (1, n)])
    return np.reshape(blocks, [m * n for m, n in zip(outer, inner, strict=True)])


@defines(np.cross, np.linalg.cross)
def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = list(np.moveaxis(asarray(a), axisa, 0)), list(np.moveaxis(asarray(b), axisb, 0))
    if len(a) == len(b) == 2:
        return a[0] * b[1] - a[1] * b[0]
    a, b = [*a, 0][:3], [*b, 0][:3]
    return np.stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], axisc)
