"""The rules for scipy.stats."""

import copy
import inspect

import numpy as np
import pytest
import scipy.special as sp
from scipy import stats

import diffmagic
from diffmagic.rules.scipy._stats_tables import LOG_DENSITIES, MOMENTS, WARPS
from tests.rules.tester import INPUTS, check, compile_expression


class Ramp(stats.rv_continuous):
    def _pdf(self, x, a):
        return a * x ** (a - 1)


SCOPE = {
    **{name: getattr(stats, name) for name in stats.__all__ if name not in INPUTS},
    "student": stats.t,
    "sp": sp,
    "copy": copy,
    "inf": np.inf,
    "counts": np.array([[3, 1, 1], [0, 5, 0]]),
    "prior": stats.gamma(2.0, scale=1.5),
    "cloud": stats.multivariate_normal([0.5, 0, 1], INPUTS["S"]),
    "simplex": stats.dirichlet([2, 3, 0.5]),
    "smooth": stats.gaussian_kde([0, 1, 3.0]),
    "steps": stats.rv_histogram(([1, 3, 2], [-9, -1, 1, 9.0]), density=True),
    "ramp": Ramp(a=0, b=1),
    "rng": np.random.default_rng,
}
# Valid shapes, where the inputs s = 0.7 and t = 1.9 in that order aren't.
SHAPES = {"truncnorm": "-s, t", "loguniform": "s / 9, t", "binom": "6, s", "nbinom": "t, s", "betabinom": "6, s, t"}
SHAPES |= {"erlang": "2", "genextreme": "s / 2", "truncexpon": "t"}


def cases(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


def call(name, method, *first, last="", shapes=None):
    dist = getattr(stats, name)
    shapes = shapes or SHAPES.get(name, ", ".join(["s", "t"][: dist.numargs]))
    return f"{'student' if name == 't' else name}.{method}({', '.join(filter(None, [*first, shapes, last]))})"


@pytest.mark.parametrize("name", LOG_DENSITIES)
def test_density(name):
    if isinstance(getattr(stats, name), stats.rv_discrete):
        check(f"{call(name, 'pmf', 'k')}, {call(name, 'logpmf', '1')}", SCOPE)
    else:
        check(call(name, "logpdf", "u + 1" if name == "pareto" else "u", last="-q / 20, 1 + p / 50"), SCOPE)


@pytest.mark.parametrize("name", WARPS)
def test_distribution_function_and_inverse_in_the_shapes(name):
    check(f"{call(name, 'cdf', 'p')}, {call(name, 'isf', '0.5 + u / 3')}", SCOPE)


@pytest.mark.parametrize("name", MOMENTS)
def test_moments(name):
    shapes = "t + np.float64(2)" if name in ("invgamma", "pareto", "t") else None
    check(f"{call(name, 'mean', shapes=shapes)}, {call(name, 'std', shapes=shapes)}", SCOPE)


EXACT = """
    norm._cdf(x), norm._pdf(x), norm._ppf(u), gamma._logpdf(p, t), logistic._sf(x)
    norm.logpdf(x); norm.pdf(x, y, p); norm.logpdf(x=M, scale=t, loc=c); norm.logpdf([s, t], [0, 1], 2)
    norm.cdf(x, s, t), norm.sf(x); norm.logcdf(40 * x) / 900, norm.logsf(x, s); norm.ppf(u, s, t), norm.isf(u)
    norm.cdf([-inf, 0, s, inf], t, p[0]); np.nansum(norm.logpdf(k + holes, s, t)); norm.logpdf(idx, s)
    student.cdf(x, 4, s, t); gamma.sf(x, 2, scale=t); beta.logcdf(u, 2, 3); chi2.logsf(p, df=3); logistic.ppf(u, s)
    gamma.isf(u, 3, scale=t); laplace.cdf(x, s, t); weibull_min.logsf(k, t, scale=q); expon.logsf(x, scale=t)
    gumbel_r.logcdf(x, s), gumbel_l.logsf(x, s); lognorm.ppf(u, s, scale=t); genextreme.logpdf(u, x0 / 9)
    genpareto.sf(u, x0 / 9); truncnorm.logpdf(p, s / 2, inf); truncnorm.pdf(p + 30, 30 + s / 2, 33 + t)
    gamma.pdf(k, t, scale=s); gamma.cdf(k, 0.5, scale=s); expon.logpdf(k, scale=t); lognorm.pdf(x, s, scale=t)
    beta.pdf(k / 5, 1 + s, t); uniform.pdf(x, -s, t); halfnorm.pdf(k, scale=t); expon.cdf(k, scale=t)
    sp.logsumexp([expon.logpdf(x, scale=t), norm.logpdf(x, s)], axis=0)
    poisson.logpmf(idx, p); poisson.logpmf(k, k * t); poisson.pmf(k / 2 - 1, p); poisson.pmf(k, mu=t, loc=1)
    bernoulli.logpmf(mask, u); binom.logpmf(k, 6, u); poisson.cdf(k - 1.5, p), poisson.logsf(k, t)
    binom.cdf(k, 4, u), binom.sf(k, 6, s); nbinom.logcdf(k, 3, u), nbinom.sf(k, 3, s); geom.cdf(k, u), geom.sf(k, s)
    bernoulli.cdf(k, u), bernoulli.sf(k, s); poisson.ppf(0.4, p) * p
    norm.mean(s, t), norm.var(x, t), norm.std(s, t), norm.entropy(s, t); gamma.median(2, s, t), rayleigh.mean(scale=p)
    norm.interval(s, x, t); gamma.stats(t, scale=s), expon.stats(scale=s, moments="v")
    norm(s, t).logpdf(x); norm(loc=x, scale=p).cdf(x=0.3); gamma(t, scale=s).pdf(p); poisson(p).logpmf(k)
    norm.freeze(s, t).interval(0.9); beta(s, t).mean(); norm(s, t).args, norm(loc=s).kwds["loc"]
    prior.logpdf(p), prior.ppf(u); norm(1, 2).pdf(x); list(map(norm(s, t).pdf, [0, 1]))
    copy.deepcopy(norm(x, t)).pdf(1), copy.copy(gamma(s)).mean()
    norm.rvs(x, t, random_state=1); norm.rvs(s, t, (2, 3), random_state=rng(1)); expon.rvs(scale=t, random_state=2)
    gamma(2, scale=t).rvs(4, 0); lognorm.rvs(s, scale=t, size=3, random_state=1); weibull_min(p).rvs(random_state=1)
    student.rvs(4, s, t, size=3, random_state=0); s * uniform.rvs(size=3, random_state=0) + prior.rvs(random_state=1)
    s * poisson.rvs(3, size=2, random_state=0), t * binom(5, 0.5).rvs(random_state=0)
    multivariate_normal.logpdf(v, w, S); multivariate_normal.pdf(M.T, mean=w, cov=A @ A.T)
    multivariate_normal.logpdf(x, s, t); multivariate_normal.logpdf(v, w, t); multivariate_normal.logpdf(v, cov=S)
    multivariate_normal.logpdf(T.mT, w, p[:3]); multivariate_normal.logpdf(c.T, w, [s, t, 1]); cloud.pdf(M.T)
    multivariate_normal(w, S).logpdf(M.T); multivariate_normal(w, S).entropy(); multivariate_normal(w, S).mean
    multivariate_normal([s, 0], [[t, s], [s, t]], allow_singular=True).pdf([1, 0])
    multivariate_normal.logpdf(v, w, Covariance.from_diagonal([1, 2, 3]))
    multivariate_normal.rvs(w, A @ A.T, 2, 0); multivariate_normal(w, t * np.diag([1, 2, 3]), seed=3).rvs()
    multivariate_normal.rvs(s, t, random_state=0); multivariate_t.logpdf(M.T, w, S, t); multivariate_t(w, S, 3).pdf(v)
    dirichlet.logpdf([0.25, 0.75], p[:2]); dirichlet(p[:3]).pdf(sp.softmax(M, 0)[:2]); simplex.logpdf(u[:2] / 2)
    dirichlet(p).mean(); multinomial.logpmf(counts, 5, sp.softmax(v)); multinomial(5, sp.softmax(v)).pmf(counts + 1)
    dirichlet_multinomial.logpmf(counts, p[:3], 5)
    entropy(p); entropy(p, q, base=2); entropy(M * M, axis=1); entropy(k, q); entropy(k * p); entropy([s, t])
    zscore(x); zscore(M, axis=1, ddof=1); zscore(M, None); zmap(y, x); zscore(x + holes, nan_policy="omit")[mask]
    skew(x); skew(M, 1, bias=False); skew(x + holes, nan_policy="omit"); kurtosis(x); kurtosis(M, 1, False, False)
    sem(x); sem(M, axis=None, keepdims=True); variation(p); moment(x, 3); moment(M, 2, center=s); circmean(x)
    gmean(p); gmean(p, weights=q); hmean(p, weights=k); pmean(p, 1.5); trim_mean(x, 0.2); boxcox(p, s)
    iqr(x); iqr(M, 1, scale="normal"); median_abs_deviation(x); median_abs_deviation(M, scale="normal")
    pearsonr(x, y); pearsonr(x, k).statistic; pearsonr(x, y, alternative="less").correlation; rankdata(x) * y
    linregress(x, y); linregress(k, y).intercept_stderr; ttest_1samp(x, s); ttest_rel(x, y, alternative="greater")
    ttest_ind(M, N[:2]); ttest_ind(x, v, equal_var=False).df; chisquare(p)
    chisquare([3, 5], np.array([4.0, 4.0]) + s * np.array([1, -1]))
    describe(x)[1:]; describe(M, 1).variance
    gaussian_kde(x)(y); gaussian_kde(M.reshape(2, 6), s, k + 1).logpdf(K.T); gaussian_kde(k, t).pdf(0); smooth(x)
    gaussian_kde(x, "silverman").covariance
"""
NUMERIC = """
    gamma.cdf(p, t); student.ppf(u, t); hypsecant.logpdf(x, s, t); burr(s, t).pdf(p); halflogistic.pdf(k, scale=t)
    skellam(s, t).pmf(k); nbinom.cdf(k, t, s); gamma(t).entropy(); norm(s, t).moment(3); steps.cdf(x); rice.mean(s)
    wishart(t + 2, A @ A.T).logpdf(np.eye(3)); dirichlet(p).var()
"""


@pytest.mark.parametrize("expression", cases(EXACT))
def test_rule(expression):
    check(expression, SCOPE)


@pytest.mark.parametrize(
    "expression",
    [
        "f_oneway(x, y, p), levene(x, y), wasserstein_distance(x, y), differential_entropy(x)",
        "ttest_ind(x, y, trim=0.2).confidence_interval(), pearsonr(x, y).confidence_interval(), theilslopes(x, y)[0]",
    ],
)
def test_what_has_no_rule_is_followed(expression):
    check(expression, SCOPE, single=False, order=1)


@pytest.mark.parametrize("expression", cases(NUMERIC))
def test_what_the_tables_lack_gets_finite_differences(expression):
    check(expression, SCOPE, numeric=True, order=1)


def gradient(expression, **parameters):
    function = compile_expression(expression, list(parameters), SCOPE)
    arrays = {name: np.array(value, float) for name, value in parameters.items()}
    return diffmagic.gradient(lambda: np.sum(function(*arrays.values())), arrays)


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("s + poisson.rvs(s, size=3)", "sampled"),
        ("s + bernoulli(s).rvs()", "sampled"),
        ("s + skellam.rvs(s, 1, loc=2)", "sampled"),
        ("s + gamma.rvs(s, size=2)", "sampled"),
        ("s + student(s).rvs()", "sampled"),
        ("s + rv_discrete(values=([0, 1], [s, 1 - s])).rvs()", "sampled"),
        ("s + dirichlet([s, 1]).rvs()", "sampled"),
        ("s + multinomial.rvs(4, [s, 1 - s])", "sampled"),
        ("s + (uniform.rvs() < s)", "sampled"),
        ("s + ramp.cdf(0.5, s + 1)", "escaped"),
        ("s + ramp(s + 1).sf(s)", "escaped"),
        ("s + norm(s).expect(np.cos)", "escaped"),
        ("s + truncnorm(2 * s, 2).a", "escaped"),
        ("s + rv_histogram(([s, 1], [0, 1, 2]))().cdf(s)", "escaped"),
        ("s + multivariate_normal(None, [[s, 0], [0, 1]]).cov_object.log_pdet", "escaped"),
        ("s + gaussian_kde([s, 1, 3]).integrate_box_1d(0, 1)", "escaped"),
        ("s + gaussian_kde([0, 1, 3], weights=[s, 1, 1])(s)", "escaped"),
        ("multivariate_normal.logpdf([s, 1], None, Covariance.from_diagonal([s, 1]))", "escaped"),
        ("s + multivariate_normal.cdf([s, 0, 0], None, np.ones((3, 3)), True)", "escaped"),
        ("norm.logpdf(1, 0, -s)", "nonfinite"),
        ("poisson.logpmf(2, -s)", "poisson.logpmf gave the first NaN"),
        ("expon.logpdf(-1, scale=s)", "expon.logpdf gave the first NaN or infinity"),
    ],
)
def test_lost_gradient_is_reported(expression, words):
    with pytest.warns(diffmagic.GradientWarning, match=words):
        gradient(expression, s=0.7)


def test_finite_differences_of_a_density_have_no_size_limit():
    x = np.linspace(-3, 3, 5000)
    np.testing.assert_allclose(gradient("hypsecant.logpdf(0, x)", x=x)["x"], -np.tanh(x), atol=1e-6)


@pytest.mark.parametrize(
    ("expression", "at", "slope"),
    [
        ("norm.logsf(s)", 1e9, -1e9),
        ("norm.sf(s)", 20, -np.exp(-200) / np.sqrt(2 * np.pi)),
        ("logistic.logpdf(s)", -900, 1),
        ("weibull_min.logsf(s, 2)", 1e6, -2e6),
        ("student.logcdf(s, 3)", -1e20, 3e-20),
        ("vonmises.logpdf(s, 1e4)", 1, -1e4 * np.sin(1)),
        ("poisson.logpmf(0, s)", 0, -1),
        ("expon.cdf(s)", 0, 1),
    ],
)
def test_slope_in_a_tail_or_at_an_edge(expression, at, slope):
    assert gradient(expression, s=at)["s"] == pytest.approx(slope, rel=1e-10, abs=0)


def test_frozen_distribution_follows_the_array_that_it_holds():
    centre = np.array([0.5, 2.0])
    earlier = stats.norm(centre, 2)

    def loss():
        spread = np.ones(2)
        later = stats.norm(0, spread)
        spread[:] = centre
        return np.sum(earlier.logpdf(0) + later.logpdf(0)) * isinstance(later, type(earlier))

    np.testing.assert_allclose(diffmagic.gradient(loss, {"centre": centre})["centre"], -centre / 4 - 1 / centre)


def test_draws_leave_the_generator_as_the_plain_run_does():
    def draws(s):
        normal = stats.norm(s, 2)
        normal.random_state = rng = np.random.default_rng(3)
        seen.append([normal.rvs(), *stats.lognorm.rvs(s, size=2, random_state=rng), rng.random()])
        return sum(seen[-1])

    seen = []
    draws(0.7)
    diffmagic.grad(draws)(0.7)
    assert seen[0] == seen[1]


def test_a_subclass_is_followed_through_its_own_methods():
    check("ramp.pdf(0.5, s), ramp(s).pdf(s), ramp.logpdf(u, p, scale=t)", SCOPE)


@pytest.mark.filterwarnings("ignore::diffmagic.GradientWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda a: stats.multivariate_normal([a, 0], np.eye(2) + 0.5, seed=1),
        lambda a: stats.multivariate_normal([a, 0, 1], np.eye(3) + 0.5, seed=1),
        lambda a: stats.multivariate_normal([a, 0, 1], np.eye(3) + 0.5, False, np.random.default_rng(1)),
        lambda a: stats.multivariate_t([a, 0], np.eye(2) + 0.5, 4, seed=1),
        lambda a: stats.dirichlet([a, 2], seed=1),
        lambda a: stats.multinomial(50, [a, 1 - a], seed=1),
        lambda a: stats.wishart(3, a * np.eye(2), seed=1),
        lambda a: stats.invwishart(3, a * np.eye(2), seed=1),
        lambda a: (frozen := stats.norm(a), setattr(frozen, "random_state", 1))[0],
    ],
)
def test_a_frozen_distribution_keeps_its_seed(make):
    seeded = "rng" in inspect.signature(stats.multivariate_normal.cdf).parameters  # older SciPy samples in Fortran

    def results(a):
        frozen = make(a)
        values = [frozen.rvs(2)]
        if hasattr(frozen, "cdf") and (hasattr(frozen, "df") or seeded):
            values.append(frozen.cdf(np.ones(getattr(frozen, "dim", 1))))
        return np.concatenate([np.ravel(value) for value in (*values, frozen.rvs(2))])

    shared = np.random.get_state()[1:3]
    assert diffmagic.value_and_grad(lambda a: np.sum(np.sin(results(a))))(0.7)[0] == np.sum(np.sin(results(0.7)))
    np.testing.assert_equal(np.random.get_state()[1:3], shared)
