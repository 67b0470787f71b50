"""What is known about each of scipy.stats' distributions in its standard form, with `loc=0` and `scale=1`.

A formula takes the variate and then the shapes. It need only hold inside the support.
"""

import math
from typing import Any

import numpy as np
import scipy.special as sp

from diffmagic.rules.numpy.elementwise import LOG2
from diffmagic.rules.scipy._special_pieces import Formula, either
from diffmagic.rules.scipy.special import log_beta_density, log_f_density, log_gamma_density, log_t_density

LOG_PI, LOG_ROOT_2PI = math.log(math.pi), math.log(2 * math.pi) / 2


def _normal(z: Any) -> Any:
    return -0.5 * z**2 - LOG_ROOT_2PI


def _log1p_over(z: Any, c: Any) -> Any:
    """log(1 + c z) / c, which is smooth through c = 0."""

    def series(z: Any, c: Any) -> Any:
        return z * sum((-c * z) ** n / (n + 1) for n in range(7))

    return either(np.abs(c * z) < 1e-3, series, lambda z, c: np.log1p(c * z) / c, z, c)


def _log_normal_mass(a: Any, b: Any) -> Any:
    """log P(a < Z < b), worked out in the left tail. An infinite bound carries no gradient."""
    right = a > 0
    low, high = sp.log_ndtr(np.where(right, -b, a)), sp.log_ndtr(np.where(right, -a, b))
    return high + np.log(-np.expm1(low - high))


def _truncated_normal(z: Any, a: Any, b: Any) -> Any:
    far = 40 + 2 * np.abs(z)  # no mass lies beyond it
    return _normal(z) - _log_normal_mass(np.where(np.isinf(a), -far, a), np.where(np.isinf(b), far, b))


def _extreme_value(z: Any, c: Any) -> Any:
    w = _log1p_over(z, -c)
    return (c - 1) * w - np.exp(-w)


def _log_choose(n: Any, k: Any) -> Any:
    return -np.log1p(n) - sp.betaln(n - k + 1, k + 1)


LOG_DENSITIES: dict[str, Formula] = {
    "beta": log_beta_density,
    "betaprime": lambda z, a, b: sp.xlogy(a - 1, z) - (a + b) * np.log1p(z) - sp.betaln(a, b),
    "cauchy": lambda z: -np.log1p(z**2) - LOG_PI,
    "chi": lambda z, df: sp.xlogy(df - 1, z) - z**2 / 2 + (1 - df / 2) * LOG2 - sp.gammaln(df / 2),
    "chi2": lambda z, df: log_gamma_density(z / 2, df / 2) - LOG2,
    "erlang": log_gamma_density,
    "expon": lambda z: -z,
    "exponnorm": lambda z, k: (0.5 / k - z) / k + sp.log_ndtr(z - 1 / k) - np.log(k),
    "f": log_f_density,
    "fisk": lambda z, c: np.log(c) + sp.xlogy(c - 1, z) - 2 * np.log1p(z**c),
    "gamma": log_gamma_density,
    "genextreme": _extreme_value,
    "gennorm": lambda z, beta: np.log(beta / 2) - sp.gammaln(1 / beta) - np.abs(z) ** beta,
    "genpareto": lambda z, c: -(1 + c) * _log1p_over(z, c),
    "gompertz": lambda z, c: np.log(c) + z - c * np.expm1(z),
    "gumbel_l": lambda z: z - np.exp(z),
    "gumbel_r": lambda z: -z - np.exp(-z),
    "halfcauchy": lambda z: LOG2 - LOG_PI - np.log1p(z**2),
    "halfnorm": lambda z: LOG2 + _normal(z),
    "invgamma": lambda z, a: -(a + 1) * np.log(z) - 1 / z - sp.gammaln(a),
    "invgauss": lambda z, mu: -1.5 * np.log(z) - (z / mu - 1) ** 2 / (2 * z) - LOG_ROOT_2PI,
    "invweibull": lambda z, c: np.log(c) - (c + 1) * np.log(z) - z**-c,
    "johnsonsu": lambda z, a, b: np.log(b) - np.log1p(z**2) / 2 + _normal(a + b * np.arcsinh(z)),
    "laplace": lambda z: -np.abs(z) - LOG2,
    "logistic": lambda z: sp.log_expit(z) + sp.log_expit(-z),
    "lognorm": lambda z, s: _normal(np.log(z) / s) - np.log(s * z),
    "loguniform": lambda z, a, b: -np.log(z) - np.log(np.log(b / a)),
    "lomax": lambda z, c: np.log(c) - (c + 1) * np.log1p(z),
    "maxwell": lambda z: LOG2 + 2 * np.log(z) + _normal(z),
    "nakagami": lambda z, nu: LOG2 + nu * np.log(nu) - sp.gammaln(nu) + sp.xlogy(2 * nu - 1, z) - nu * z**2,
    "norm": _normal,
    "pareto": lambda z, b: np.log(b) - (b + 1) * np.log(z),
    "powerlaw": lambda z, a: np.log(a) + sp.xlogy(a - 1, z),
    "rayleigh": lambda z: np.log(z) - z**2 / 2,
    "rice": lambda z, b: np.log(z) - (z - b) ** 2 / 2 + np.log(sp.i0e(z * b)),
    "skewnorm": lambda z, a: LOG2 + _normal(z) + sp.log_ndtr(a * z),
    "t": log_t_density,
    "truncexpon": lambda z, b: -z - np.log(-np.expm1(-b)),
    "truncnorm": _truncated_normal,
    "uniform": lambda z: 0 * z,
    "vonmises": lambda z, kappa: kappa * sp.cosm1(z) - np.log(2 * np.pi * sp.i0e(kappa)),
    "weibull_min": lambda z, c: np.log(c) + sp.xlogy(c - 1, z) - z**c,
    # Discrete ones. A number of trials is rounded, to show that it has no derivative.
    "bernoulli": lambda k, p: sp.xlogy(k, p) + sp.xlog1py(1 - k, -p),
    "betabinom": lambda k, n, a, b: (
        _log_choose(np.floor(n), k) + sp.betaln(k + a, np.floor(n) - k + b) - sp.betaln(a, b)
    ),
    "binom": lambda k, n, p: _log_choose(np.floor(n), k) + sp.xlogy(k, p) + sp.xlog1py(np.floor(n) - k, -p),
    "geom": lambda k, p: sp.xlog1py(k - 1, -p) + np.log(p),
    "nbinom": lambda k, n, p: n * np.log(p) + sp.xlog1py(k, -p) - np.log(n + k) - sp.betaln(n, k + 1),
    "poisson": lambda k, mu: sp.xlogy(k, mu) - mu - sp.gammaln(k + 1),
}

# Methods that have a formula of their own.
FORMULAS: dict[tuple[str, str], Formula] = {
    ("norm", "cdf"): sp.ndtr,
    ("norm", "sf"): lambda z: sp.ndtr(-z),
    ("norm", "logcdf"): sp.log_ndtr,
    ("norm", "logsf"): lambda z: sp.log_ndtr(-z),
    ("norm", "ppf"): sp.ndtri,
    ("norm", "isf"): lambda q: -sp.ndtri(q),
    ("expon", "logsf"): lambda z: -z,
    ("gumbel_l", "logsf"): lambda z: -np.exp(z),
    ("gumbel_r", "logcdf"): lambda z: -np.exp(-z),
    ("bernoulli", "cdf"): lambda k, p: 1 - p + k,
    ("bernoulli", "sf"): lambda k, p: p - k,
    ("binom", "cdf"): lambda k, n, p: sp.betaincc(k + 1, np.floor(n) - k, p),
    ("binom", "sf"): lambda k, n, p: sp.betainc(k + 1, np.floor(n) - k, p),
    ("geom", "cdf"): lambda k, p: 1 - (1 - p) ** k,
    ("geom", "sf"): lambda k, p: (1 - p) ** k,
    ("nbinom", "cdf"): lambda k, n, p: sp.betainc(n, k + 1, p),
    ("nbinom", "sf"): lambda k, n, p: sp.betaincc(n, k + 1, p),
    ("poisson", "cdf"): sp.pdtr,
    ("poisson", "sf"): sp.pdtrc,
}

# Distributions that are an increasing function of one without shapes: its name, the way there, and the way back.
WARPS: dict[str, tuple[str, Formula, Formula]] = {
    "fisk": ("logistic", lambda z, c: c * np.log(z), lambda w, c: np.exp(w / c)),
    "genextreme": ("gumbel_r", lambda z, c: _log1p_over(z, -c), lambda w, c: w * sp.exprel(-c * w)),
    "genpareto": ("expon", _log1p_over, lambda w, c: w * sp.exprel(c * w)),
    "gompertz": ("expon", lambda z, c: c * np.expm1(z), lambda w, c: np.log1p(w / c)),
    "invweibull": ("gumbel_r", lambda z, c: c * np.log(z), lambda w, c: np.exp(w / c)),
    "johnsonsu": ("norm", lambda z, a, b: a + b * np.arcsinh(z), lambda w, a, b: np.sinh((w - a) / b)),
    "lognorm": ("norm", lambda z, s: np.log(z) / s, lambda w, s: np.exp(s * w)),
    "loguniform": ("uniform", lambda z, a, b: np.log(z / a) / np.log(b / a), lambda w, a, b: a * (b / a) ** w),
    "lomax": ("expon", lambda z, c: c * np.log1p(z), lambda w, c: np.expm1(w / c)),
    "pareto": ("expon", lambda z, b: b * np.log(z), lambda w, b: np.exp(w / b)),
    "powerlaw": ("uniform", lambda z, a: z**a, lambda w, a: w ** (1 / a)),
    "weibull_min": ("expon", lambda z, c: z**c, lambda w, c: w ** (1 / c)),
}

# The mean and the variance.
MOMENTS: dict[str, tuple[Formula, Formula]] = {
    "beta": (lambda a, b: a / (a + b), lambda a, b: a * b / ((a + b) ** 2 * (a + b + 1))),
    "chi2": (lambda df: df, lambda df: 2 * df),
    "gamma": (lambda a: a, lambda a: a),
    "invgamma": (lambda a: 1 / (a - 1), lambda a: 1 / ((a - 1) ** 2 * (a - 2))),
    "lognorm": (lambda s: np.exp(s**2 / 2), lambda s: np.exp(s**2) * np.expm1(s**2)),
    "pareto": (lambda b: b / (b - 1), lambda b: b / ((b - 1) ** 2 * (b - 2))),
    "t": (lambda df: 0 * df, lambda df: df / (df - 2)),
    "weibull_min": (lambda c: sp.gamma(1 + 1 / c), lambda c: sp.gamma(1 + 2 / c) - sp.gamma(1 + 1 / c) ** 2),
    "bernoulli": (lambda p: p, lambda p: p * (1 - p)),
    "binom": (lambda n, p: np.floor(n) * p, lambda n, p: np.floor(n) * p * (1 - p)),
    "geom": (lambda p: 1 / p, lambda p: (1 - p) / p**2),
    "nbinom": (lambda n, p: n * (1 - p) / p, lambda n, p: n * (1 - p) / p**2),
    "poisson": (lambda mu: mu, lambda mu: mu),
}
