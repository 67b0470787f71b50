"""Polynomials as arrays of coefficients: `np.polyval` and its kin, and the six bases of `np.polynomial`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import polynomial

from diffmagic.core.device import module_of
from diffmagic.core.nests import plain
from diffmagic.core.op import Op, Unsupported, asarray, constant, decide
from diffmagic.core.values import is_array
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import defines, implements
from diffmagic.rules.numpy.decompositions import guard
from diffmagic.rules.numpy.fft import resized

_DROPPED = guard("a leading coefficient that is dropped for being zero")
_MULTIPLE = guard("a multiple root")
_MOST_RECURRED = 20  # rows of a matrix; beyond that, its powers lose too many digits


def vector(c: Any) -> Any:
    c = np.atleast_1d(asarray(c))
    if not is_array(plain(c)):
        raise Unsupported
    return c


def shortened(c: Any, length: int) -> Any:
    """The first coefficients. NumPy drops the rest for being zero; if one could move, the result has no slope."""
    return c if length >= len(c) else c[:length] + np.sum(_DROPPED(c[length:] - plain(c)[length:], True), 0)


def _trimmed(c: Any) -> Any:
    c = vector(c)
    return shortened(c, int(max(np.flatnonzero(decide(c != 0)), default=0)) + 1)


def _columns(func: Callable[[Any], Any], count: int, length: int) -> Any:
    """The matrix of a linear function of `count` coefficients."""
    return np.stack([resized(func(unit), (length,)) for unit in np.eye(count)], 1)


def _fitted(basis: Any, y: Any, w: Any, rcond: Any) -> tuple[Any, Any, Any, Any]:
    """The coefficients, the squared misfit, the singular values, and a function for the unscaled covariance."""
    y, w = asarray(y), 1.0 if w is None else asarray(w)
    basis, y = (basis.T * w).T, (y.T * w).T
    lengths = np.linalg.norm(basis, axis=0)
    lengths = np.where(lengths == 0, 1, lengths)
    basis = basis / lengths
    c, squares, _, s = np.linalg.lstsq(basis, y, len(y) * np.finfo(basis.dtype).eps if rcond is None else rcond)
    return (c.T / lengths).T, squares, s, lambda: np.linalg.inv(basis.T @ basis) / np.outer(lengths, lengths)


class Basis:
    """Formulas for one of the modules of `np.polynomial`, under its names. None of them drops a zero coefficient."""

    def __init__(self, module: Any, prefix: str) -> None:
        self.module, self.prefix = module, prefix
        self._vander = Op(
            f"{prefix}vander",
            lambda x, deg: np.array(self.own("vander")(x, deg).reshape(*np.shape(x), deg + 1), order="C"),
            [lambda g, out, x, deg: np.sum(g * self._slopes(out), -1)],
        )
        self._roots = Op("roots", self.own("roots"), [self._roots_rule])

    def own(self, name: str) -> Any:
        return getattr(self.module, self.prefix + name)

    def _slopes(self, values: Any) -> Any:
        """The slope of each member of the basis, from the values of all."""
        count = values.shape[-1]
        return values @ resized(self.own("der")(np.eye(count)), (count, count)).astype(np.finfo(values.dtype).dtype)

    def members(self, x: Any, count: int) -> Any:
        x = asarray(x)
        if np.result_type(plain(x)).kind not in "fciub":
            raise Unsupported
        return self._vander(x, deg=count - 1)

    def vander(self, x: Any, deg: Any) -> Any:
        return self.members(vector(x), constant(deg) + 1)

    def val(self, x: Any, c: Any, tensor: bool = True) -> Any:
        c = vector(c)
        members = self.members(x, len(c))
        if c.ndim == 1:
            return members @ c
        return np.tensordot(c, members, (0, -1)) if tensor else np.sum(np.moveaxis(c, 0, -1) * members, -1)

    def valnd(self, pts: Any, c: Any) -> Any:
        first, *others = pts
        return functools.reduce(lambda c, x: self.val(x, c, False), others, self.val(first, c))

    def val2d(self, x: Any, y: Any, c: Any) -> Any:
        return self.valnd((x, y), c)

    def val3d(self, x: Any, y: Any, z: Any, c: Any) -> Any:
        return self.valnd((x, y, z), c)

    def grid2d(self, x: Any, y: Any, c: Any) -> Any:
        return self.val(y, self.val(x, c))

    def grid3d(self, x: Any, y: Any, z: Any, c: Any) -> Any:
        return self.val(z, self.grid2d(x, y, c))

    def vander2d(self, x: Any, y: Any, deg: Any) -> Any:
        return _pairs(self.vander(x, deg[0]), self.vander(y, deg[1]))

    def vander3d(self, x: Any, y: Any, z: Any, deg: Any) -> Any:
        return _pairs(self.vander2d(x, y, deg), self.vander(z, deg[2]))

    def der(self, c: Any, m: Any = 1, scl: Any = 1, axis: int = 0) -> Any:
        c, m = np.moveaxis(vector(c), axis, -1), constant(m)
        return np.moveaxis(c @ self.own("der")(np.eye(c.shape[-1]), m).T * scl**m, -1, axis)

    def integ(self, c: Any, m: Any = 1, k: Any = (), lbnd: Any = 0, scl: Any = 1, axis: int = 0) -> Any:
        c, m = np.moveaxis(vector(c), axis, -1), constant(m)
        for level in [*vector(k), *[0] * m][:m]:
            count = c.shape[-1]
            c = scl * c @ self.own("int")(np.eye(count)).T
            c = c + np.multiply.outer(level - c @ self.members(lbnd, count + 1), np.eye(count + 1)[0])
        return np.moveaxis(c, -1, axis)

    def add(self, c1: Any, c2: Any) -> Any:
        c1, c2 = vector(c1), vector(c2)
        shape = (max(len(c1), len(c2)),)
        return resized(c1, shape) + resized(c2, shape)

    def sub(self, c1: Any, c2: Any) -> Any:
        return self.add(c1, -vector(c2))

    def _times(self, c: Any, count: int) -> Any:
        """The matrix that multiplies a series of `count` coefficients by `c`."""
        return _products(self.own("mul"), count, len(c)) @ c

    def mul(self, c1: Any, c2: Any) -> Any:
        c1, c2 = vector(c1), vector(c2)
        return np.convolve(c1, c2) if self.prefix == "poly" else self._times(c1, len(c2)) @ c2

    def mulx(self, c: Any) -> Any:
        return self.mul(c, self.own("line")(0, 1))

    def pow(self, c: Any, pow: Any, maxpower: Any = None) -> Any:
        return functools.reduce(self.mul, [c] * int(constant(pow)), np.ones(1))

    def fromroots(self, roots: Any) -> Any:
        factors = [self.sub(self.own("line")(0, 1), root) for root in vector(roots)]
        return functools.reduce(self.mul, factors, np.ones(1))

    def div(self, c1: Any, c2: Any) -> tuple[Any, Any]:
        """c1 = quotient * c2 + remainder is a linear system for the two."""
        count = len(c1) - len(c2) + 1
        if count < 1:
            return np.zeros(1), c1
        both = np.linalg.solve(np.concatenate([self._times(c2, count), np.eye(len(c1), len(c2) - 1)], 1), c1)
        return both[:count], both[count:] if len(c2) > 1 else np.zeros(1)

    def fit(self, x: Any, y: Any, deg: Any, rcond: Any = None, full: bool = False, w: Any = None) -> Any:
        deg = constant(deg)
        chosen = np.eye(np.max(deg) + 1)[:, np.sort(deg) if np.ndim(deg) else slice(None)]
        c, squares, s, _ = _fitted(self.vander(x, len(chosen) - 1) @ chosen, y, w, rcond)
        return (chosen @ c, [squares, None, s, None]) if full else chosen @ c

    def to_powers(self, c: Any) -> Any:
        return self._changed(f"{self.prefix}2poly", vector(c))

    def from_powers(self, pol: Any) -> Any:
        return self._changed(f"poly2{self.prefix}", vector(pol))

    def _changed(self, name: str, c: Any) -> Any:
        return c if self.prefix == "poly" else _columns(getattr(self.module, name), len(c), len(c)) @ c

    def _at_roots(self, roots: Any, c: Any) -> tuple[Any, Any, Any]:
        """The members and the polynomial's slope at each root, and whether that slope is lost in rounding."""
        members = self.members(roots, len(c))
        slopes = self._slopes(members)
        slope, eps = slopes @ c, np.finfo(members.dtype).eps
        flat = np.abs(slope) <= eps**0.43 * (np.abs(slopes) @ np.abs(c))
        # Rounding moves a root by eps * size / slope, and the curvature turns that into an error of the slope.
        blur = eps**0.7 * (np.abs(members) @ np.abs(c)) * np.abs(self._slopes(slopes) @ c)
        return members, slope, flat | (np.abs(slope) < np.sqrt(blur))

    def _roots_rule(self, g: Any, out: Any, c: Any) -> Any:
        members, slopes, multiple = self._at_roots(out, c)
        return -(g / np.where(multiple, 1, slopes)) @ members

    def roots(self, c: Any, value: Any) -> Any:
        """`value`, which holds the roots of `c` in any order, traced."""
        c = _trimmed(c)
        if not value.size:
            return tie(None, value)
        found = self._roots.run(lambda _: value.copy(), (c,))
        return _MULTIPLE(found, self._at_roots(found, c)[2])


def _pairs(a: Any, b: Any) -> Any:
    products = a[..., :, None] * b[..., None, :]
    return np.reshape(products, (*products.shape[:-2], -1))


@functools.lru_cache(64)
def _products(mul: Any, m: int, n: int) -> Any:
    """The coefficients of the product of each two members, along the first axis."""
    return np.stack([_columns(functools.partial(mul, unit), n, m + n - 1) for unit in np.eye(m)], 1)


def _register(basis: Basis) -> None:
    for name in ("vander", "vander2d", "vander3d", "val", "val2d", "val3d", "grid2d", "grid3d", "der", "fit"):
        defines(basis.own(name))(getattr(basis, name))
    defines(getattr(basis.module, f"{basis.prefix}valnd", None))(basis.valnd)  # from NumPy 2.5 on
    defines(basis.own("fromroots"))(basis.fromroots)
    defines(basis.own("add"))(lambda c1, c2: _trimmed(basis.add(c1, c2)))
    defines(basis.own("sub"))(lambda c1, c2: _trimmed(basis.sub(c1, c2)))
    defines(basis.own("mul"))(lambda c1, c2: _trimmed(basis.mul(_trimmed(c1), _trimmed(c2))))
    defines(basis.own("mulx"))(lambda c: _trimmed(basis.mulx(_trimmed(c))))
    defines(basis.own("pow"))(lambda c, pow, maxpower=None: basis.pow(_trimmed(c), pow))
    defines(getattr(basis.module, f"{basis.prefix}2poly", None))(lambda c: basis.to_powers(_trimmed(c)))
    defines(getattr(basis.module, f"poly2{basis.prefix}", None))(lambda pol: basis.from_powers(_trimmed(pol)))
    implements(basis.own("roots"))(lambda c: basis.roots(c, basis.own("roots")(plain(c))))

    @defines(basis.own("int"))
    def integ(c: Any, m: Any = 1, k: Any = (), lbnd: Any = 0, scl: Any = 1, axis: int = 0) -> Any:
        length = basis.own("int")(*plain((c, m, k, lbnd, scl, axis))).shape[axis]
        return np.moveaxis(shortened(np.moveaxis(basis.integ(c, m, k, lbnd, scl, axis), axis, 0), length), 0, axis)

    @defines(basis.own("div"))
    def div(c1: Any, c2: Any) -> Any:
        found = basis.own("div")(plain(c1), plain(c2))
        return list(map(shortened, basis.div(_trimmed(c1), _trimmed(c2)), map(len, found)))


BASES: dict[type, Basis] = {
    polynomial.Polynomial: Basis(polynomial.polynomial, "poly"),
    polynomial.Chebyshev: Basis(polynomial.chebyshev, "cheb"),
    polynomial.Legendre: Basis(polynomial.legendre, "leg"),
    polynomial.Laguerre: Basis(polynomial.laguerre, "lag"),
    polynomial.Hermite: Basis(polynomial.hermite, "herm"),
    polynomial.HermiteE: Basis(polynomial.hermite_e, "herme"),
}
POWERS = BASES[polynomial.Polynomial]
for _basis in BASES.values():
    _register(_basis)


# The functions at NumPy's top level put the highest power first.


@defines(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    x = asarray(x)
    return functools.reduce(lambda total, c: total * x + c, vector(p), 0)


@defines(np.vander)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    x = asarray(x)
    powers = module_of(x).arange(len(x) if N is None else constant(N), dtype=np.int16)
    return x[:, None] ** (powers if increasing else powers[::-1])


@defines(np.polyadd)
def polyadd(a1: Any, a2: Any) -> Any:
    return POWERS.add(vector(a1)[::-1], vector(a2)[::-1])[::-1]


@defines(np.polysub)
def polysub(a1: Any, a2: Any) -> Any:
    return polyadd(a1, -vector(a2))


@defines(np.polymul)
def polymul(a1: Any, a2: Any) -> Any:
    return np.convolve(_trimmed(vector(a1)[::-1]), _trimmed(vector(a2)[::-1]))[::-1]


@defines(np.polydiv)
def polydiv(u: Any, v: Any) -> Any:
    u, v = vector(u), vector(v)
    parts = zip(POWERS.div(u[::-1], v[::-1]), np.polydiv(plain(u), plain(v)), strict=True)
    return [resized(shortened(part, len(found)), found.shape)[::-1] for part, found in parts]  # it may keep rounding


@defines(np.polyder)
def polyder(p: Any, m: Any = 1) -> Any:
    p, m = vector(p), int(constant(m))
    return p[: max(len(p) - m, 0)] * np.array([float(math.perm(n, m)) for n in range(len(p) - 1, m - 1, -1)])


@defines(np.polyint)
def polyint(p: Any, m: Any = 1, k: Any = None) -> Any:
    levels, m = vector(0 if k is None else k), int(constant(m))
    return POWERS.integ(vector(p)[::-1], m, np.repeat(levels, m) if len(levels) == 1 else levels)[::-1]


@defines(polynomial.polynomial.polyvalfromroots)
def polyvalfromroots(x: Any, r: Any, tensor: bool = True) -> Any:
    x, r = asarray(x), np.atleast_1d(asarray(r))
    return np.prod(x - np.reshape(r, r.shape + (1,) * (np.ndim(x) if tensor else 0)), 0)


def _characteristic(a: Any) -> Any:
    """A matrix's polynomial. It is smooth where eigenvalues meet, so Berkowitz's recurrence does without them there."""
    values = np.linalg.eigvals(plain(a))
    gaps = np.abs(values[:, None] - values)[np.triu_indices(len(a), 1)]
    if len(a) > _MOST_RECURRED or np.all(gaps > 1e-3 * np.linalg.norm(plain(a))):
        return POWERS.fromroots(np.linalg.eigvals(a))[::-1]
    c = np.ones(1, a.dtype)
    for k in range(len(a)):
        column, terms = a[:k, k], [np.ones((), a.dtype), -a[k, k]]
        for _ in range(k):
            terms.append(-a[k, :k] @ column)
            column = a[:k, :k] @ column
        c = np.convolve(c, np.stack(terms))[: k + 2]
    return c


@defines(np.poly)
def poly(seq_of_zeros: Any) -> Any:
    zeros = vector(seq_of_zeros)
    c = _characteristic(zeros) if zeros.ndim == 2 else POWERS.fromroots(zeros)[::-1]
    return c if np.iscomplexobj(np.poly(plain(zeros))) else np.real(c)


@implements(np.roots)
def roots(p: Any) -> Any:
    return POWERS.roots(vector(p)[::-1], np.roots(plain(p)))


@defines(np.polyfit)
def polyfit(x: Any, y: Any, deg: Any, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False) -> Any:
    count = int(constant(deg)) + 1
    c, squares, s, covariance = _fitted(vander(asarray(x) * 1.0, count), y, w, rcond)
    if full or not cov:
        return (c, squares, None, s, None) if full else c
    unit = covariance() if c.ndim == 1 else covariance()[..., None]
    return c, unit if cov == "unscaled" else unit * squares / (len(y) - count)
