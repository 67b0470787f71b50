"""Functions of matrices, and the equations of control theory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import linalg

from diffmagic.core.nests import plain
from diffmagic.core.op import Op, Unsupported
from diffmagic.rules.numpy._arrays import adjoint, transposed
from diffmagic.rules.scipy._formulas import array, formula_for
from diffmagic.rules.scipy._systems import sylvester

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(10)
_MOST_ROOTS = 64


def _exponential_slope(a: Any, way: Any) -> Any:
    """The derivative of expm at `a` along `way`: a corner of the exponential of [[a, way], [0, a]]."""
    n, scale = a.shape[-1], np.max(np.abs(plain(way)), initial=0)
    scale = np.where(scale > 0, scale, 1)  # any constant will do, and this one spares needless squarings
    rows = [np.concatenate(row, -1) for row in ([a, way / scale], [np.zeros(a.shape, a.dtype), a])]
    return _EXPM(np.concatenate(rows, -2))[..., :n, n:] * scale


_EXPM: Op = Op("expm", linalg.expm, [lambda g, out, a: _exponential_slope(transposed(a), g)])
root = Op("sqrtm", linalg.sqrtm, [lambda g, out, a: sylvester(transposed(out), transposed(out), g)])


@formula_for(linalg.expm)
def expm(value: Any, A: Any) -> Any:
    return _EXPM.run(lambda _: value.copy(), (array(A, 2),))


@formula_for(linalg.expm_frechet)
def expm_frechet(A: Any, E: Any, method: Any = None, compute_expm: bool = True) -> Any:
    slope = _exponential_slope(array(A), array(E))
    return (_EXPM(array(A)), slope) if compute_expm else slope


def _from_exponentials(func: Any, rate: complex, sign: int, divisor: complex) -> None:
    @formula_for(func)
    def formula(A: Any) -> Any:
        return (_EXPM(rate * array(A, 2)) + sign * _EXPM(-rate * array(A, 2))) / divisor


_from_exponentials(linalg.cosm, 1j, 1, 2)
_from_exponentials(linalg.sinm, 1j, -1, 2j)
_from_exponentials(linalg.coshm, 1, 1, 2)
_from_exponentials(linalg.sinhm, 1, -1, 2)


@formula_for(linalg.sqrtm)
def sqrtm(value: Any, A: Any, disp: bool = True) -> Any:
    found = root.run(lambda _: (value if disp else value[0]).copy(), (array(A, 2),))
    return found if disp else (found, None)


@formula_for(linalg.logm)
def logm(A: Any, disp: bool = True) -> Any:
    """Roots bring the matrix near 1, where log(1 + e) is the integral of e / (1 + t e) for t from 0 to 1."""
    a = array(A, 2)
    one = np.eye(a.shape[-1])
    for roots in range(_MOST_ROOTS):
        e = a - one
        if np.max(np.sum(np.abs(e), -1)) < 0.5:
            terms = (w * np.linalg.solve(one + (t + 1) / 2 * e, e) for t, w in zip(_NODES, _WEIGHTS, strict=True))
            log = 2.0 ** (roots - 1) * sum(terms)
            return log if disp else (log, None)
        a = root(a)
    raise Unsupported("the matrix is singular")


@formula_for(linalg.fractional_matrix_power)
def fractional_matrix_power(A: Any, t: Any) -> Any:
    return _EXPM(t * logm(A))


@formula_for(linalg.solve_sylvester)
def solve_sylvester(a: Any, b: Any, q: Any) -> Any:
    return sylvester(array(a, 2), array(b, 2), array(q, 2))


@formula_for(linalg.solve_continuous_lyapunov)
def solve_continuous_lyapunov(a: Any, q: Any) -> Any:
    return solve_sylvester(a, adjoint(array(a, 2)), q)


@formula_for(linalg.solve_discrete_lyapunov)
def solve_discrete_lyapunov(a: Any, q: Any, method: Any = None) -> Any:
    """The Cayley transform (a - 1) / (a + 1) turns it into the continuous equation."""
    a = array(a, 2)
    one = np.eye(a.shape[-1])
    c = np.linalg.inv(a + one)
    return solve_continuous_lyapunov(one - 2 * c, -2 * c @ array(q, 2) @ adjoint(c))


def _riccati_rule(g: Any, x: Any, args: Any, wanted: Sequence[int], discrete: bool) -> list[Any]:
    """The gain is optimal, so `x` moves as the cost of that fixed gain does, which solves a Lyapunov equation."""
    a, b, _, r, s = args
    g = (g + g.T) / 2
    if discrete:
        gain = np.linalg.solve(r + b.T @ x @ b, b.T @ x @ a + s.T)
        y = solve_discrete_lyapunov(a - b @ gain, g)
        of_a = 2 * x @ (a - b @ gain) @ y
    else:
        gain = np.linalg.solve(r, b.T @ x + s.T)
        y = solve_continuous_lyapunov(a - b @ gain, -g)
        of_a = 2 * x @ y
    gradients = of_a, -of_a @ gain.T, y, gain @ y @ gain.T, -2 * y @ gain.T
    return [gradients[i] for i in wanted]


def _riccati(func: Any, discrete: bool) -> None:
    op = Op(
        func.__name__,
        lambda a, b, q, r, s, discrete: func(a, b, (q + q.T) / 2, (r + r.T) / 2, s=s),
        joint=_riccati_rule,
    )

    @formula_for(func)
    def formula(value: Any, a: Any, b: Any, q: Any, r: Any, s: Any = None) -> Any:
        if value.ndim > 2 or value.dtype.kind == "c":
            raise Unsupported("its rule covers one real equation")
        a, b, q, r = (array(m, 2) for m in (a, b, q, r))
        s = np.zeros(b.shape) if s is None else array(s, 2)
        return op.run(lambda *_, **__: value.copy(), (a, b, q, r, s), {"discrete": discrete})


_riccati(linalg.solve_continuous_are, False)
_riccati(linalg.solve_discrete_are, True)
