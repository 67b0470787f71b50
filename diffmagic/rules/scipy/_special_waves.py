"""Solutions of the classical differential equations: Bessel, Airy, elliptic, hypergeometric and orthogonal functions.

Orders and degrees have no rule, so they get finite differences.
"""

from typing import Any

import numpy as np
import scipy.special as sp

from diffmagic import compat
from diffmagic.core.op import Op, Unsupported, asarray, constant
from diffmagic.dispatch.effects import require
from diffmagic.dispatch.registry import defines, elementwise
from diffmagic.rules.scipy._special_pieces import Formula, either, several

# Bessel functions


def _recurrence(func: Any, below: int, above: int) -> Formula:
    """The n-th derivative of a cylinder function, from the neighbouring orders with these signs."""

    def derivative(v: Any, z: Any, n: int = 1) -> Any:
        v, z, n = asarray(v), asarray(z), constant(n)
        if n == 0:
            return func(v, z)
        return (below * derivative(v - 1.0, z, n - 1) + above * derivative(v + 1.0, z, n - 1)) / 2

    return derivative


def _cylinder(func: Any, scaled: Any, prime: Any, below: int, above: int, scaling: Formula) -> None:
    """`scaling(g * out, z)` is the share of the exponential factor in the gradient of `scaled`."""
    slope, scaled_slope = _recurrence(func, below, above), _recurrence(scaled, below, above)
    elementwise(func, None, lambda g, out, v, z: g * slope(v, z))
    elementwise(scaled, None, lambda g, out, v, z: g * scaled_slope(v, z) + scaling(g * out, z))
    defines(prime)(slope)


def _by_imaginary_part(g: Any, z: Any) -> Any:
    return 1j * np.real(g) * np.sign(np.imag(z)) if np.iscomplexobj(z) else 0


_cylinder(sp.jv, sp.jve, sp.jvp, 1, -1, _by_imaginary_part)
_cylinder(sp.yv, sp.yve, sp.yvp, 1, -1, _by_imaginary_part)
_cylinder(sp.iv, sp.ive, sp.ivp, 1, 1, lambda g, z: -np.real(g) * np.sign(np.real(z)))
_cylinder(sp.kv, sp.kve, sp.kvp, -1, -1, lambda g, z: g)
_cylinder(sp.hankel1, sp.hankel1e, sp.h1vp, 1, -1, lambda g, z: -1j * g)
_cylinder(sp.hankel2, sp.hankel2e, sp.h2vp, 1, -1, lambda g, z: 1j * g)
elementwise(sp.j0, lambda g, out, x: -g * sp.j1(x))
elementwise(sp.j1, lambda g, out, x: g * (sp.j0(x) - sp.jv(2, x)) / 2)
elementwise(sp.y0, lambda g, out, x: -g * sp.y1(x))
elementwise(sp.y1, lambda g, out, x: g * (sp.y0(x) - out / x))
elementwise(sp.i0, lambda g, out, x: g * sp.i1(x))
elementwise(sp.i1, lambda g, out, x: g * (sp.i0(x) + sp.iv(2, x)) / 2)
elementwise(sp.k0, lambda g, out, x: -g * sp.k1(x))
elementwise(sp.k1, lambda g, out, x: -g * (sp.k0(x) + out / x))
elementwise(sp.i0e, lambda g, out, x: g * (sp.i1e(x) - np.sign(x) * out))
elementwise(sp.i1e, lambda g, out, x: g * ((sp.i0e(x) + sp.ive(2, x)) / 2 - np.sign(x) * out))
elementwise(sp.k0e, lambda g, out, x: g * (out - sp.k1e(x)))
elementwise(sp.k1e, lambda g, out, x: g * (out - sp.k0e(x) - out / x))
elementwise(sp.yn, None, lambda g, out, n, x: g * _recurrence(sp.yv, 1, -1)(np.trunc(n), x))
elementwise(sp.kn, None, lambda g, out, n, x: g * _recurrence(sp.kv, -1, -1)(np.trunc(n), x))


def _spherical(func: Any, below: int, above: int) -> None:
    def slope(n: Any, z: Any) -> Any:
        return (below * n * op(n - (n > 0), z) + above * (n + 1) * op(n + 1, z)) / (2 * n + 1)

    op = Op(func.__name__, func, [None, lambda g, out, n, z: g * slope(n, z)], elementwise=True)

    @defines(func)
    def call(n: Any, z: Any, derivative: bool = False) -> Any:
        return (slope if derivative else op)(np.asarray(constant(n), int), asarray(z))


_spherical(sp.spherical_jn, 1, -1)
_spherical(sp.spherical_yn, 1, -1)
_spherical(sp.spherical_in, 1, 1)
_spherical(sp.spherical_kn, -1, -1)
several(sp.airy, lambda out, x: (out[1], x * out[0], out[3], x * out[2]))

# Exponential and trigonometric integrals


def _expn_rule(g: Any, out: Any, n: Any, x: Any) -> Any:
    return -g * either(n >= 1, lambda n, x: sp.expn(n - 1, x), lambda n, x: np.exp(-x) * (1 + x) / (x * x), n, x)


def _spence_rule(g: Any, out: Any, x: Any) -> Any:
    return g * either(np.abs(x - 1) < 0.1, lambda x: -sp.hyp2f1(1, 1, 2, 1 - x), lambda x: np.log(x) / (1 - x), x)


elementwise(sp.exp1, lambda g, out, x: -g * np.exp(-x) / x)
elementwise(sp.expi, lambda g, out, x: g * np.exp(x) / x)
elementwise(sp.expn, None, _expn_rule)
elementwise(sp.spence, _spence_rule)
several(sp.sici, lambda out, x: (np.sinc(x / np.pi), np.cos(x) / x))
several(sp.shichi, lambda out, x: (np.sinc(1j * x / np.pi), np.cosh(x) / x))

# Elliptic functions. The quotients for the complete integrals cancel near m = 0.


def _k_slope(m: Any, complement: Any, k: Any) -> Any:
    def quotient(m: Any, complement: Any, k: Any) -> Any:
        return (sp.ellipe(m) / complement - k) / (2 * m)

    return either(np.abs(m) < 0.1, lambda m, *_: np.pi / 8 * sp.hyp2f1(1.5, 1.5, 2, m), quotient, m, complement, k)


def _e_rule(g: Any, out: Any, m: Any) -> Any:
    def quotient(m: Any, e: Any) -> Any:
        return (e - sp.ellipk(m)) / (2 * m)

    return g * either(np.abs(m) < 0.1, lambda m, _: -np.pi / 8 * sp.hyp2f1(0.5, 1.5, 2, m), quotient, m, out)


elementwise(sp.ellipk, lambda g, out, m: g * _k_slope(m, 1 - m, out))
elementwise(sp.ellipkm1, lambda g, out, p: -g * _k_slope(1 - p, p, out))
elementwise(sp.ellipe, _e_rule)
several(sp.ellipj, lambda out, u, m: (out[1] * out[2], -out[0] * out[2], -m * out[0] * out[1], out[2]))

# Hypergeometric functions

elementwise(sp.hyp0f1, None, lambda g, out, b, z: g / b * sp.hyp0f1(b + 1, z))
elementwise(sp.hyp1f1, None, None, lambda g, out, a, b, z: g * a / b * sp.hyp1f1(a + 1, b + 1, z))
elementwise(sp.hyperu, None, None, lambda g, out, a, b, z: -g * a * sp.hyperu(a + 1, b + 1, z))
elementwise(sp.hyp2f1, None, None, None, lambda g, out, a, b, c, z: g * a * b / c * sp.hyp2f1(a + 1, b + 1, c + 1, z))

# Orthogonal polynomials


def _polynomial(ufunc: Any, slope: Formula) -> None:
    """`slope` takes the degree less one, and then the other arguments."""

    def rule(g: Any, out: Any, n: Any, *args: Any) -> Any:
        known = (n >= 0) | (n % 1 != 0)  # each family has its own convention for negative whole degrees
        return g * np.where(n == 0, 0, np.where(known, slope(np.where(n == 0, n + 1, n) - 1, *args), np.nan))

    elementwise(ufunc, *[None] * (ufunc.nin - 1), rule)


_polynomial(sp.eval_legendre, lambda m, x: sp.eval_gegenbauer(m, 1.5, x))
_polynomial(sp.eval_sh_legendre, lambda m, x: 2 * sp.eval_gegenbauer(m, 1.5, 2 * x - 1))
_polynomial(sp.eval_chebyt, lambda m, x: (m + 1) * sp.eval_chebyu(m, x))
_polynomial(sp.eval_chebyu, lambda m, x: 2 * sp.eval_gegenbauer(m, 2, x))
_polynomial(sp.eval_gegenbauer, lambda m, a, x: 2 * a * sp.eval_gegenbauer(m, a + 1, x))
_polynomial(sp.eval_hermite, lambda m, x: 2 * (m + 1) * sp.eval_hermite(m, x))
_polynomial(sp.eval_hermitenorm, lambda m, x: (m + 1) * sp.eval_hermitenorm(m, x))
_polynomial(sp.eval_laguerre, lambda m, x: -sp.eval_genlaguerre(m, 1, x))
_polynomial(sp.eval_genlaguerre, lambda m, a, x: -sp.eval_genlaguerre(m, a + 1, x))
_polynomial(sp.eval_jacobi, lambda m, a, b, x: (m + a + b + 2) / 2 * sp.eval_jacobi(m, a + 1, b + 1, x))
defines(sp.assoc_laguerre)(lambda x, n, k=0.0: sp.eval_genlaguerre(n, k, x))
elementwise(
    sp.lpmv,
    None,
    None,
    lambda g, out, m, v, x: g * ((v + 1) * x * out - (v - m + 1) * sp.lpmv(m, v + 1, x)) / (1 - x * x),
)


@defines(type(sp.legendre(1)).__call__)
def _evaluate(polynomial: Any, x: Any) -> Any:
    """What `legendre(n)` and its like return evaluates itself by the ufuncs above."""
    require(compat.ORTHOGONAL)
    evaluate = compat.evaluator(polynomial)
    if evaluate is None:
        raise Unsupported
    return evaluate(asarray(x))
