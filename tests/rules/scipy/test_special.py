"""The rules for scipy.special."""

import numpy as np
import pytest
import scipy.special as sp

import diffmagic
from tests.rules.tester import check, compile_expression

SCOPE = {"sp": sp, "inf": np.inf}


def cases(text):
    """One test for each expression, less those whose function this SciPy lacks."""
    expressions = [part.strip() for line in text.strip().splitlines() for part in line.split(";")]
    return [each for each in expressions if hasattr(sp, "softplus") or "softplus" not in each]


EXACT = """
    sp.exp2(x); sp.exp10(x); sp.expm1(z); sp.log1p(p); sp.cbrt(x); sp.cosm1(x); sp.exprel(x0); sp.powm1(p, x)
    sp.sindg(40 * x), sp.cosdg(40 * x), sp.tandg(40 * u), sp.cotdg(40 * p); sp.gammasgn(x) * x
    sp.wrightomega(x); sp.lambertw(p).real; sp.lambertw(z, 1); sp.lambertw(-u / 3, k=-1); sp.lambertw(x0 / 9)
    sp.erf(x), sp.erf(z); sp.erfc(x); sp.erfi(x); sp.erfinv(u); sp.erfcinv(u); sp.erfcx(x), sp.erfcx(z); math.erf(s)
    sp.wofz(z); sp.wofz(x); sp.wofz(40 * x + 1j * p); sp.dawsn(x), sp.dawsn(z), sp.dawsn(50 * y); sp.fresnel(x)
    sp.ndtr(x); sp.ndtri(u); sp.log_ndtr(x); sp.log_ndtr(40 * x) / 900; sp.ndtri_exp(-p); sp.owens_t(x, y)
    sp.voigt_profile(x, p, q); sp.voigt_profile(x, s / 40, t); sp.voigt_profile(x, 0, t); sp.voigt_profile(x, s, 0)
    sp.gamma(p); sp.gamma(-u); sp.gammaln(p); sp.loggamma(p); sp.rgamma(x0); sp.rgamma(x0 - 2); math.lgamma(s)
    sp.digamma(p); sp.psi(-u); sp.psi([s, t]); sp.polygamma(1, p); sp.polygamma(idx, p + 1); sp.zeta(3, p)
    sp.beta(p, q); sp.betaln(p, s); sp.binom(p + 3, q); sp.poch(p, q); sp.multigammaln(p + 1, 3)
    sp.factorial(x); sp.comb(p, q); sp.comb(5 * t, k); sp.comb(p, 2, repetition=True); sp.perm(p, q)
    sp.gammainc(2.0, p), sp.gammaincc(k + 1, p); sp.gammaincinv(2, u), sp.gammainccinv(2, u); sp.gammainc(2, k * s)
    sp.betainc(2.0, 3.0, u), sp.betaincc(2, 0.5, u); sp.betaincinv(2, 3, u), sp.betainccinv(2, 3, u)
    sp.stdtr(3, x); sp.fdtr(3, 5, p), sp.fdtrc(3, 5, q), sp.fdtri(3, 5, u)
    sp.chdtr(3, p), sp.chdtrc(3, q), sp.chdtri(3, u); sp.pdtr(k + 0.5, p), sp.pdtrc(k, q)
    sp.bdtr(k, 5, u), sp.bdtrc(k, 7, u)
    sp.expit(x); sp.expit(1000 * x); sp.log_expit(x); sp.logit(u); sp.softplus(x); sp.expit([s, t]); sp.expit(idx * s)
    sp.xlogy(x, p); sp.xlogy(k, k * p); sp.xlog1py(x, p); sp.entr(u); sp.rel_entr(p, q); sp.kl_div(p, q)
    sp.rel_entr(k, k * p); sp.huber(s, x); sp.pseudo_huber(s, x)
    sp.boxcox(p, x0); sp.boxcox(k, s); sp.boxcox1p(p, x0); sp.inv_boxcox(u / 2, x0); sp.inv_boxcox1p(u / 2, x0)
    sp.logsumexp(x); sp.logsumexp(s); sp.logsumexp(T, axis=(0, -1), keepdims=True); sp.logsumexp([x, y], axis=0)
    sp.logsumexp(x, b=k); sp.logsumexp(x, b=p); sp.logsumexp(c, 1, M * M); sp.logsumexp(M, -1, b=t)
    sp.logsumexp(M, axis=0, b=N, return_sign=True); sp.logsumexp(x + 1000 * (k == 0), b=k); sp.logsumexp(z)
    sp.logsumexp(np.where(mask2, M, -inf), axis=1); sp.logsumexp(sp.logsumexp(np.where(mask2[:, :1], M, -inf), 1))
    sp.softmax(M); sp.softmax(T, axis=(0, 2)); sp.softmax([s, t, 0]); sp.softmax(np.where(mask, x, -inf))
    sp.log_softmax(M, axis=1); sp.log_softmax(np.where(mask, x, -inf))[mask]
    sp.j0(x0), sp.j1(x0); sp.y0(p), sp.y1(q); sp.i0(x0), sp.i1(x0); sp.k0(p), sp.k1(q); sp.yn(2, p), sp.kn(idx, q + 2)
    sp.i0e(x), sp.i1e(y); sp.k0e(p), sp.k1e(q); sp.jv(idx, x0); sp.jn(2, z); sp.yv(0.3, p); sp.iv(k, x); sp.kv(1.5, p)
    sp.jve(1, z), sp.jve(1, x); sp.yve(1, z); sp.ive(1, z), sp.ive(2, x); sp.kve(1, z), sp.kve(0.5, p)
    sp.hankel1(1, p), sp.hankel2(1, z); sp.hankel1e(1, z), sp.hankel2e(0, p)
    sp.jvp(1, x), sp.yvp(1, p + 1, 2), sp.ivp(2, x, n=0); sp.kvp(1, p + 1), sp.h1vp(0, p), sp.h2vp(0, q)
    sp.spherical_jn(idx, p), sp.spherical_jn(2, q, True); sp.spherical_yn(1, p), sp.spherical_in(idx, q)
    sp.spherical_kn(1, p + 1, derivative=True); sp.airy(x); sp.airy(z)[0]; sp.airy(s)[3]
    sp.exp1(p), sp.exp1(z); sp.expi(x); sp.expn(idx, p); sp.spence(p), sp.spence(1 + x0 / 30)
    sp.sici(p); sp.sici(x0)[0]; sp.shichi(p)
    sp.ellipk(x0 / 3); sp.ellipkm1(p); sp.ellipe(x0 / 3); sp.ellipkinc(x, 0.6), sp.ellipeinc(y, 0.6); sp.ellipj(x, 0.4)
    sp.ellipkinc(3 * x, u / 2), sp.ellipeinc(3 * y, -p); sp.ellipkinc(s, 1 - t), sp.ellipeinc(4, s / 2)
    sp.hyp0f1(1.5, x); sp.hyp1f1(0.5, 1.5, x); sp.hyperu(1, 2, p); sp.hyp2f1(0.5, 1, 2.5, -p)
    sp.eval_legendre(idx, u), sp.eval_legendre(-0.5, u), sp.eval_sh_legendre(3, u); sp.lpmv(1, k + 1, u)
    sp.eval_chebyt(idx, x), sp.eval_chebyu(k, u); sp.eval_gegenbauer(idx, 0.7, u), sp.eval_jacobi(idx, 0.5, 1, u)
    sp.eval_hermite(idx, u), sp.eval_hermitenorm(3, x); sp.eval_laguerre(idx, x), sp.eval_genlaguerre(2, 0.5, y)
    sp.assoc_laguerre(x, 2, 1); sp.legendre(3)(x), sp.hermite(2)(s), sp.genlaguerre(2, 1)(p)
"""
NUMERIC = """
    sp.iv(s, p); sp.gammaincc(q, p); sp.betainc(s, t, u); sp.hyp1f1(s, t, x); sp.ellipj(x, s); sp.zeta(t + 1)
    sp.digamma(z); sp.struve(1, x); sp.eval_gegenbauer(2, s, u)
"""


@pytest.mark.parametrize("expression", cases(EXACT))
def test_rule(expression):
    check(expression, SCOPE)


@pytest.mark.parametrize("expression", cases(NUMERIC))
def test_argument_without_a_rule_gets_finite_differences(expression):
    check(expression, SCOPE, numeric=True, order=1)


@pytest.mark.parametrize(
    ("expression", "at", "slope"),
    [
        ("sp.expit(x)", 50.0, np.exp(-50)),
        ("sp.log_expit(x)", -800.0, 1),
        ("sp.log_ndtr(x)", -1e9, 1e9),
        ("sp.log_ndtr(x)", 20.0, np.exp(-200) / np.sqrt(2 * np.pi)),
        ("sp.erfcx(x)", 1e8, -1e-16 / np.sqrt(np.pi)),
        ("sp.dawsn(x)", -1e8, -0.5e-16),
        ("sp.wofz(x + 1j).real", 1e7, -2e-21 / np.sqrt(np.pi)),
        ("sp.voigt_profile(0.0, x, 1.0)", 1e-7, -2e-7 / np.pi),
        ("sp.exprel(x)", 1e-12, 0.5),
        ("sp.exprel(x)", -1e6, 1e-12),
        ("sp.boxcox(3.0, x)", 1e-14, np.log(3) ** 2 / 2),
        ("sp.rgamma(x)", -3.0, -6),
        ("sp.ellipk(x)", 1e-14, np.pi / 8),
        ("sp.ellipkinc(np.pi, x)", 0.0, np.pi / 4),
        ("sp.ellipeinc(0.5, x)", 1.0, (np.sin(0.5) - np.arctanh(np.sin(0.5))) / 2),
        ("sp.ellipkm1(x)", 1e-30, -0.5e30),
        ("sp.pseudo_huber(x, 1e-4)", 1.0, 0.25e-16 * (1 - 1e-8)),
        ("sp.logsumexp([x, 1e17])", 1e17, 0.5),
        ("sp.logsumexp([1.0, 0.0], b=[x, 1.0])", 0.0, np.e),
        ("sp.spherical_jn(1, x)", 0.0, 1 / 3),
        ("sp.eval_legendre(4, x)", 1.0, 10),
    ],
)
def test_slope_keeps_its_digits(expression, at, slope):
    assert diffmagic.grad(compile_expression(expression, ["x"], SCOPE))(at) == pytest.approx(slope, rel=1e-10, abs=0)


@pytest.mark.parametrize("expression", ["sp.entr(x)", "sp.gammainc(0.5, x)", "sp.eval_legendre(-3, x)"])
def test_missing_slope_is_reported(expression):
    function, x = compile_expression(expression, ["x"], SCOPE), np.zeros(1)
    with pytest.warns(diffmagic.GradientWarning, match="nonfinite"):
        diffmagic.gradient(lambda: function(x).sum(), {"x": x})


def test_polynomial_made_from_a_parameter_is_reported():
    function = compile_expression("sp.genlaguerre(2, x)(x)", ["x"], SCOPE)
    with pytest.warns(diffmagic.GradientWarning, match="escaped"):
        diffmagic.grad(function)(0.5)
