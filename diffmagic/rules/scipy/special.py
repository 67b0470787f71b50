"""scipy.special: error, gamma, logistic and information functions, and sums of exponentials."""

import math
from typing import Any

import numpy as np
import scipy.special as sp

from diffmagic.core.device import either_special
from diffmagic.core.forms import Kind
from diffmagic.core.nests import plain
from diffmagic.core.op import STOP, Op, Unsupported, asarray, constant, is_live
from diffmagic.dispatch.registry import defines, elementwise, expands, flat, implements, op_of, words
from diffmagic.rules.numpy.elementwise import DEGREE, LOG2, LOG10
from diffmagic.rules.numpy.reductions import unreduce
from diffmagic.rules.scipy import _special_elliptic, _special_waves  # noqa: F401  (they register their rules)
from diffmagic.rules.scipy._special_pieces import Formula, either, only, several

ROOT2, ROOT_PI, ROOT_2PI = math.sqrt(2), math.sqrt(math.pi), math.sqrt(2 * math.pi)
FAR = 30  # beyond this the error functions' slopes cancel, and five terms of their series are exact

# Elementary functions

flat(sp.gammasgn, sp.round)
elementwise(sp.exp2, lambda g, out, x: g * out * LOG2)
elementwise(sp.exp10, lambda g, out, x: g * out * LOG10)
elementwise(sp.expm1, lambda g, out, x: g * np.exp(x))
elementwise(sp.log1p, lambda g, out, x: g / (1 + x))
elementwise(sp.cbrt, lambda g, out, x: g / (3 * out * out))
elementwise(sp.cosm1, lambda g, out, x: -g * np.sin(x))
elementwise(sp.exprel, lambda g, out, x: g * sp.hyp1f1(2, 3, x) / 2)
elementwise(sp.sindg, lambda g, out, x: g * DEGREE * sp.cosdg(x))
elementwise(sp.cosdg, lambda g, out, x: -g * DEGREE * sp.sindg(x))
elementwise(sp.tandg, lambda g, out, x: g * DEGREE * (1 + out * out))
elementwise(sp.cotdg, lambda g, out, x: -g * DEGREE * (1 + out * out))
elementwise(sp.wrightomega, lambda g, out, x: g * out / (1 + out))
defines(sp.powm1)(lambda x, y: np.power(x, y) - 1)

_LAMBERT = Op(
    "lambertw", either_special("lambertw"), [lambda g, out, z, k, tol: g / (z + np.exp(out)), None], elementwise=True
)
implements(sp.lambertw)(lambda z, k=0, tol=1e-8: _LAMBERT(asarray(z), k, tol=tol))

# Error functions


def _series(u: Any) -> Any:
    """x √π erfcx(x) - 1 for large x, in u = 1 / (2 x²)."""
    return -u * (1 - 3 * u * (1 - 5 * u * (1 - 7 * u * (1 - 9 * u))))


def _erfcx_slope(x: Any, out: Any) -> Any:
    far = (np.abs(x) > FAR) & (np.real(x) >= 0)
    return either(far, lambda x, _: _series(0.5 / x / x), lambda x, y: ROOT_PI * x * y - 1, x, out) * (2 / ROOT_PI)


def _dawson_rule(g: Any, out: Any, x: Any) -> Any:
    far = np.abs(np.real(x)) > FAR + np.abs(np.imag(x))
    return g * either(far, lambda x, _: -_series(-0.5 / x / x), lambda x, y: 1 - 2 * x * y, x, out)


def _log_ndtr_slope(x: Any, out: Any) -> Any:
    """The normal density over its distribution function, both of which underflow on the left."""
    ratio = either(np.real(x) < 0, lambda x, _: 2 / sp.erfcx(-x / ROOT2), lambda x, y: np.exp(-x * x / 2 - y), x, out)
    return ratio / ROOT_2PI


elementwise(sp.erf, lambda g, out, x: g * np.exp(-x * x) * (2 / ROOT_PI))
elementwise(sp.erfc, lambda g, out, x: g * np.exp(-x * x) * (-2 / ROOT_PI))
elementwise(sp.erfi, lambda g, out, x: g * np.exp(x * x) * (2 / ROOT_PI))
elementwise(sp.erfinv, lambda g, out, y: g * np.exp(out * out) * (ROOT_PI / 2))
elementwise(sp.erfcinv, lambda g, out, y: g * np.exp(out * out) * (-ROOT_PI / 2))
elementwise(sp.erfcx, lambda g, out, x: g * _erfcx_slope(x, out))
elementwise(sp.wofz, lambda g, out, z: -1j * g * _erfcx_slope(-1j * z, out))
elementwise(sp.dawsn, _dawson_rule)
elementwise(sp.ndtr, lambda g, out, x: g * np.exp(-x * x / 2) / ROOT_2PI, replayable=True)
elementwise(sp.ndtri, lambda g, out, y: g * np.exp(out * out / 2) * ROOT_2PI)
elementwise(sp.log_ndtr, lambda g, out, x: g * _log_ndtr_slope(x, out), replayable=True)
elementwise(sp.ndtri_exp, lambda g, out, y: g / _log_ndtr_slope(out, y))
elementwise(
    sp.owens_t,
    lambda g, out, h, a: -g * np.exp(-h * h / 2) * sp.erf(a * h / ROOT2) / (2 * ROOT_2PI),
    lambda g, out, h, a: g * np.exp(-h * h * (1 + a * a) / 2) / (2 * np.pi * (1 + a * a)),
)
several(sp.fresnel, lambda out, x: (np.sin(np.pi / 2 * x * x), np.cos(np.pi / 2 * x * x)))


@defines(sp.voigt_profile)
def voigt_profile(x: Any, sigma: Any, gamma: Any) -> Any:
    def wings(z: Any, sigma: Any) -> Any:  # also the Lorentzian, at sigma = 0
        return 1j * (1 + _series(-((sigma / z) ** 2))) / (np.pi * z)

    def core(z: Any, sigma: Any) -> Any:
        return sp.wofz(z / (sigma * ROOT2)) / (sigma * ROOT_2PI)

    z, sigma = asarray(x) + 1j * asarray(gamma), asarray(sigma)
    return np.real(either(np.abs(z) > FAR * ROOT2 * sigma, wings, core, z, sigma))


# The gamma function and its relatives

_ZETA: Op = Op("zeta", either_special("zeta"), [None, lambda g, out, s, q: -g * s * _ZETA(s + 1, q)], elementwise=True)
_DIGAMMA = Op("digamma", sp.psi, [lambda g, out, x: g * _ZETA(2, x)], elementwise=True, replayable=True)
_POLYGAMMA: Op = Op(
    "polygamma", either_special("polygamma"), [None, lambda g, out, n, x: g * _POLYGAMMA(n + 1, x)], elementwise=True
)
implements(sp.polygamma)(lambda n, x: _POLYGAMMA(asarray(n), asarray(x)))
implements(sp.zeta)(lambda x, q=None: _ZETA(asarray(x), q))


@implements(sp.psi, replayable=True)
def digamma(x: Any) -> Any:
    x = asarray(x)
    if np.iscomplexobj(x):
        raise Unsupported("SciPy has no trigamma function of a complex number")
    return _DIGAMMA(x)


def _rgamma_rule(g: Any, out: Any, x: Any) -> Any:
    def reflected(x: Any, _: Any) -> Any:  # finite at the poles of gamma
        return sp.gamma(1 - x) * (np.cos(np.pi * x) - sp.psi(1 - x) * np.sin(np.pi * x) / np.pi)

    return g * either(np.real(x) < 0.5, reflected, lambda x, y: -y * sp.psi(x), x, out)


elementwise(sp.gamma, lambda g, out, x: g * out * sp.psi(x))
elementwise(sp.gammaln, lambda g, out, x: g * sp.psi(x), replayable=True)
elementwise(sp.loggamma, lambda g, out, x: g * sp.psi(x))
elementwise(sp.rgamma, _rgamma_rule)
elementwise(
    sp.beta,
    lambda g, out, a, b: g * out * (sp.psi(a) - sp.psi(a + b)),
    lambda g, out, a, b: g * out * (sp.psi(b) - sp.psi(a + b)),
)
elementwise(
    sp.betaln,
    lambda g, out, a, b: g * (sp.psi(a) - sp.psi(a + b)),
    lambda g, out, a, b: g * (sp.psi(b) - sp.psi(a + b)),
    replayable=True,
)
elementwise(
    sp.binom,
    lambda g, out, n, k: g * out * (sp.psi(n + 1) - sp.psi(n - k + 1)),
    lambda g, out, n, k: g * out * (sp.psi(n - k + 1) - sp.psi(k + 1)),
)
elementwise(
    sp.poch,
    lambda g, out, z, m: g * out * (sp.psi(z + m) - sp.psi(z)),
    lambda g, out, z, m: g * out * sp.psi(z + m),
)
defines(sp.factorial)(lambda n: only(asarray(n) >= 0, lambda n: sp.gamma(n + 1), asarray(n)))


@defines(sp.multigammaln)
def multigammaln(a: Any, d: Any) -> Any:
    d = int(constant(d))
    return sum(sp.gammaln(asarray(a) - j / 2) for j in range(d)) + d * (d - 1) / 2 * math.log(ROOT_PI)


def _counting(formula: Formula, n: Any, k: Any) -> Any:
    return only((k >= 0) & (n - k >= 0), formula, n, k)


@defines(sp.comb)
def comb(N: Any, k: Any, *, exact: bool = False, repetition: bool = False) -> Any:
    if exact:
        raise Unsupported
    n, k = asarray(N), asarray(k)
    return sp.binom(n + k - 1, k) if repetition else _counting(sp.binom, n, k)


@defines(sp.perm)
def perm(N: Any, k: Any, exact: bool = False) -> Any:
    if exact:
        raise Unsupported
    return _counting(lambda n, k: sp.poch(n - k + 1, k), asarray(N), asarray(k))


# Incomplete integrals: the slope in the limit is the integrand


def log_gamma_density(x: Any, a: Any) -> Any:
    return sp.xlogy(a - 1.0, x) - x - sp.gammaln(a)


def log_beta_density(x: Any, a: Any, b: Any) -> Any:
    return sp.xlogy(a - 1.0, x) + sp.xlog1py(b - 1.0, -x) - sp.betaln(a, b)


def log_t_density(x: Any, df: Any) -> Any:
    return -(df + 1) / 2 * np.log1p(np.square(x) / df) - np.log(df) / 2 - sp.betaln(df / 2, 0.5)


def log_f_density(x: Any, m: Any, n: Any) -> Any:
    ratio = np.divide(m, n)
    return sp.xlogy(m / 2 - 1, x) + m / 2 * np.log(ratio) - (m + n) / 2 * np.log1p(ratio * x) - sp.betaln(m / 2, n / 2)


def _integral(log_density: Formula, sign: int, ufunc: Any, inverse: Any = None) -> None:
    """`ufunc(*shapes, x)` integrates the density up to x, or from x on if `sign` is -1."""
    shapes = [None] * (ufunc.nin - 1)
    elementwise(ufunc, *shapes, lambda g, out, *args: sign * g * np.exp(log_density(args[-1], *args[:-1])))
    if inverse is not None:
        elementwise(inverse, *shapes, lambda g, out, *args: sign * g * np.exp(-log_density(out, *args[:-1])))


_integral(log_gamma_density, 1, sp.gammainc, sp.gammaincinv)
_integral(log_gamma_density, -1, sp.gammaincc, sp.gammainccinv)
_integral(log_beta_density, 1, sp.betainc, sp.betaincinv)
_integral(log_beta_density, -1, sp.betaincc, sp.betainccinv)
_integral(log_t_density, 1, sp.stdtr, sp.stdtrit)
_integral(log_f_density, 1, sp.fdtr, sp.fdtri)
_integral(log_f_density, -1, sp.fdtrc)
for _sign, _chi2, _poisson, _binomial in (
    (1, [sp.chdtr], sp.pdtrc, sp.bdtrc),
    (-1, [sp.chdtrc, sp.chdtri], sp.pdtr, sp.bdtr),
):
    _integral(lambda x, df: log_gamma_density(x / 2, df / 2) - LOG2, _sign, *_chi2)
    _integral(lambda rate, k: log_gamma_density(rate, np.floor(k) + 1), _sign, _poisson)
    _integral(lambda p, k, n: log_beta_density(p, np.floor(k) + 1, n - np.floor(k)), _sign, _binomial)

# Logistic, information and loss functions


def ratio(x: Any, y: Any) -> Any:
    """x / y as the slope of x log(y), which is zero for every y if x is."""
    return np.divide(x, np.where(np.equal(x, 0) & np.equal(y, 0), 1, y))


elementwise(sp.expit, lambda g, out, x: g * out * sp.expit(-x), replayable=True)
elementwise(sp.log_expit, lambda g, out, x: g * sp.expit(-x), replayable=True)
elementwise(sp.logit, lambda g, out, p: g / (p * (1 - p)))
defines(getattr(sp, "softplus", None))(lambda x: np.logaddexp(0, x))
elementwise(sp.entr, lambda g, out, x: -g * (np.log(x) + 1))
elementwise(sp.rel_entr, lambda g, out, x, y: g * (np.log(x) - np.log(y) + 1), lambda g, out, x, y: -g * ratio(x, y))
elementwise(sp.kl_div, lambda g, out, x, y: g * (np.log(x) - np.log(y)), lambda g, out, x, y: g * (1 - ratio(x, y)))
elementwise(
    sp.huber,
    lambda g, out, delta, r: g * np.where(np.abs(r) > delta, np.abs(r) - delta, 0),
    lambda g, out, delta, r: g * np.where(np.abs(r) > delta, delta * np.sign(r), r),
)
elementwise(
    sp.pseudo_huber,
    lambda g, out, delta, r: g * (out / delta) ** 2 / np.hypot(delta, r),
    lambda g, out, delta, r: g * delta * r / np.hypot(delta, r),
)


def _times_log(ufunc: Any, log: Any, root: int) -> None:
    """x log(y), which is zero if x is, unless y is NaN. `log` is zero at `root`."""
    rules = [lambda g, out, x, y: g * log(y), lambda g, out, x, y: g * ratio(x, y if root else 1 + y)]
    implements(ufunc)(Op(ufunc.__name__, ufunc, rules, elementwise=True))

    @expands(ufunc)
    def formula(x: Any, y: Any) -> Any:
        x, y = asarray(x), asarray(y)
        if np.result_type(plain(y)) != np.float64 or np.result_type(plain(x), plain(y)) != np.float64:
            raise Unsupported
        void = np.abs(x) <= np.minimum(np.abs(y), 0)  # x == 0, for each entry, so that a single x takes no guard
        if not is_live(x):
            return (x * log(np.where(void, root, y)))[()]
        term = log(y)
        return np.where(void & np.logical_not(np.isfinite(term)), 0, x * term)[()]


_times_log(sp.xlogy, np.log, 1)
_times_log(sp.xlog1py, np.log1p, 0)


def _box_cox(forward: Any, inverse: Any, log: Any) -> None:
    """The transform is L exprel(λ L), where L = log(x), and -1 / λ where that is -inf."""

    def by_x(x: Any, power: Any) -> Any:
        return np.power(x + (log is np.log1p), power - 1.0)

    def by_power(x: Any, power: Any) -> Any:
        def inside(x: Any, power: Any) -> Any:
            return log(x) ** 2 * sp.hyp1f1(2, 3, power * log(x)) / 2

        return either(np.isneginf(log(x)), lambda _, power: 1 / power**2, inside, x, power)

    elementwise(forward, lambda g, out, x, p: g * by_x(x, p), lambda g, out, x, p: g * by_power(x, p))
    elementwise(
        inverse, lambda g, out, y, p: g / by_x(out, p), lambda g, out, y, p: -g * by_power(out, p) / by_x(out, p)
    )


_box_cox(sp.boxcox, sp.inv_boxcox, np.log)
_box_cox(sp.boxcox1p, sp.inv_boxcox1p, np.log1p)

# Sums of exponentials


def _logsumexp(a: Any, b: Any, *, part: int | None, **options: Any) -> Any:
    result = either_special("logsumexp")(a, b=b, return_sign=part is not None, **options)
    return result if part is None else result[part]


def _logsumexp_rule(g: Any, out: Any, args: Any, wanted: Any, *, axis: Any, **_: Any) -> Any:
    a, b = args
    shape = np.broadcast_shapes(np.shape(a), np.shape(b))
    g, empty = unreduce(g, shape, axis), np.broadcast_to(np.isneginf(np.real(a)), shape)
    shifted = np.where(empty, -np.inf, a - unreduce(out, shape, axis))
    # A term without weight may be so far above the sum that it overflows.
    terms = np.exp(shifted) if b is None else b * np.exp(np.where((b == 0) & (np.real(shifted) > 80), 0, shifted))
    # The total is ±1 but for rounding, which is large if `a` is. An empty sum stays empty.
    g = g / (np.sum(terms, axis, keepdims=True) + np.all(empty, axis, keepdims=True))
    return [g * (np.exp(shifted) if i else terms) for i in wanted]


_LOGSUMEXP = Op("logsumexp", _logsumexp, joint=_logsumexp_rule)
_SIGN_OF_SUM = Op("logsumexp", _logsumexp, kind=Kind.FLAT)
_SOFTMAX = Op(
    "softmax", either_special("softmax"), [lambda g, out, x, axis: out * (g - np.sum(g * out, axis, keepdims=True))]
)
_LOG_SOFTMAX = Op(
    "log_softmax",
    either_special("log_softmax"),
    [lambda g, out, x, axis: g - np.exp(out) * np.sum(g, axis, keepdims=True)],
)
implements(sp.softmax)(lambda x, axis=None: _SOFTMAX(asarray(x), axis=axis))
implements(sp.log_softmax)(lambda x, axis=None: _LOG_SOFTMAX(asarray(x), axis=axis))


def _shifted(x: Any, axis: Any) -> tuple[Any, Any]:
    """`x` less its maximum, whose exponential can't overflow; and that maximum."""
    x = asarray(x)
    if np.result_type(x).kind != "f" or not np.ndim(x) or not np.size(x):
        raise Unsupported
    top = STOP(np.max(x, axis, keepdims=True))
    top = np.where(np.isfinite(top), top, 0)
    return x - top, top


@expands(sp.logsumexp)
def _logsumexp_formula(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a, top = _shifted(a, axis)
    return np.log(np.sum(np.exp(a), axis, keepdims=keepdims)) + (top if keepdims else np.squeeze(top, axis)[()])


@expands(sp.softmax)
def _softmax_formula(x: Any, axis: Any = None) -> Any:
    weights = np.exp(_shifted(x, axis)[0])
    return weights / np.sum(weights, axis, keepdims=True)


@expands(sp.log_softmax)
def _log_softmax_formula(x: Any, axis: Any = None) -> Any:
    x = _shifted(x, axis)[0]
    return x - np.log(np.sum(np.exp(x), axis, keepdims=True))


@implements(sp.logsumexp)
def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    a, b, options = asarray(a), b if b is None else asarray(b), {"axis": axis, "keepdims": keepdims}
    if not return_sign:
        return _LOGSUMEXP(a, b, part=None, **options)
    if np.iscomplexobj(a) or np.iscomplexobj(b):
        raise Unsupported("the sign of a complex sum has no rule")
    return _LOGSUMEXP(a, b, part=0, **options), _SIGN_OF_SUM(a, b, part=1, **options)


for _name in words("j1 i1 i1e yn ellipk ellipkm1 exprel boxcox boxcox1p inv_boxcox inv_boxcox1p"):
    op_of(getattr(sp, _name)).host_only = True
