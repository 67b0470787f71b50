"""scipy.stats' distributions of several variables, and kernel density estimates."""

import functools
import math
from typing import Any

import numpy as np
import scipy.special as sp
from scipy import stats

from diffmagic.core.adoption import adopt
from diffmagic.core.nests import plain
from diffmagic.core.op import Unsupported, asarray, constant
from diffmagic.dispatch.effects import draw, silenced, unfollowed, untraced
from diffmagic.dispatch.foreign import answering, call_foreign
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import defines, implements
from diffmagic.dispatch.routing import traced
from diffmagic.dispatch.whole import note_obstacle
from diffmagic.rules.numpy._arrays import bound
from diffmagic.rules.scipy._normal_boxes import BOX, SAMPLED_BOX
from diffmagic.rules.scipy._special_pieces import Formula, only
from diffmagic.rules.scipy._stats_frozen import Frozen

_Normal, _Dirichlet, _Multinomial = type(stats.multivariate_normal), type(stats.dirichlet), type(stats.multinomial)
_SINGULAR = 1e-10  # the least eigenvalue of a correlation matrix


def _density(dist: Any, name: str, formula: Formula, frozen: Any = None, parameters: Any = None) -> None:
    """Register a log-density and the density. `parameters` reads the formula's arguments from a frozen instance."""

    def of_frozen(frozen: Any, x: Any) -> Any:
        return formula(None, x, *parameters(frozen))

    for owner, log_density in [(dist, formula)] + ([] if frozen is None else [(frozen, of_frozen)]):
        defines(getattr(type(owner), f"log{name}"))(log_density)
        defines(getattr(type(owner), name))(lambda *args, f=log_density, **kwargs: np.exp(f(*args, **kwargs)))


def _full(mean: Any, cov: Any) -> tuple[Any, Any]:
    """The mean as a vector and the covariance as a matrix, however they were abbreviated."""
    if isinstance(cov, stats.Covariance):
        cov = cov.covariance
    cov = asarray(1.0 if cov is None else cov)
    mean = np.zeros(np.shape(cov)[0] if np.ndim(cov) == 2 else 1) if mean is None else np.ravel(asarray(mean))
    return mean, cov if np.ndim(cov) == 2 else cov * np.eye(len(mean))


def _mirrored(cov: Any) -> Any:
    """SciPy reads only the lower triangle."""
    return np.where(np.tri(len(cov), dtype=bool), cov, np.transpose(cov))


def _distances(x: Any, mean: Any, cov: Any) -> tuple[Any, Any]:
    """The squared Mahalanobis distance of each point, and the log-determinant."""
    x, cov, dim = asarray(x), _mirrored(cov), len(mean)
    offsets = (np.expand_dims(x, -1) if np.ndim(x) < 2 and dim == 1 else x) - mean
    columns = np.transpose(np.reshape(offsets, (-1, dim)))
    try:
        squares = np.sum(columns * np.linalg.solve(cov, columns), 0)
    except np.linalg.LinAlgError:
        raise Unsupported("the covariance is singular") from None
    return np.squeeze(np.reshape(squares, offsets.shape[:-1])), np.linalg.slogdet(cov)[1]


def _normal(dist: Any, /, x: Any, mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> Any:
    mean, cov = _full(mean, cov)
    squares, log_det = _distances(x, mean, cov)
    return -(squares + log_det + len(mean) * math.log(2 * math.pi)) / 2


def _student(dist: Any, /, x: Any, loc: Any = None, shape: Any = 1, df: Any = 1, allow_singular: bool = False) -> Any:
    loc, shape = _full(loc, shape)
    (squares, log_det), dim = _distances(x, loc, shape), len(loc)
    constants = sp.gammaln((df + dim) / 2) - sp.gammaln(df / 2) - dim / 2 * np.log(np.pi * df)
    return constants - log_det / 2 - (df + dim) / 2 * np.log1p(squares / df)


def _log_beta(alpha: Any) -> Any:
    return np.sum(sp.gammaln(alpha), -1) - sp.gammaln(np.sum(alpha, -1))


def _dirichlet(dist: Any, /, x: Any, alpha: Any) -> Any:
    x, alpha = asarray(x), asarray(alpha)
    if len(x) < len(alpha):
        x = np.concatenate([x, 1 - np.sum(x, 0, keepdims=True)])
    return np.squeeze(np.sum(sp.xlogy(alpha - 1.0, np.transpose(x)), -1) - _log_beta(alpha))


def _log_orderings(x: Any, n: Any) -> Any:
    return sp.gammaln(n + 1) - np.sum(sp.gammaln(x + 1), -1)


def _counts(formula: Formula, x: Any, n: Any, weights: Any) -> Any:
    """`formula(x, weights)` and the number of orderings, or -inf where `x` isn't a way to split `n`."""
    x, n = np.floor(asarray(x) * 1.0), np.floor(asarray(n) * 1.0)
    possible = (np.sum(x, -1) == n) & np.all(x >= 0, -1)
    terms = formula(np.where(np.expand_dims(possible, -1), x, 0), weights)
    return np.where(possible, terms + only(possible, lambda n: _log_orderings(x, n), n), -np.inf)


def _multinomial(dist: Any, /, x: Any, n: Any, p: Any) -> Any:
    first = asarray(p)[..., :-1]  # SciPy takes the last probability to be what the others leave
    p = np.concatenate([first, 1 - np.sum(first, -1, keepdims=True)], -1)
    return _counts(lambda x, p: np.sum(sp.xlogy(x, p), -1), x, n, p)


def _dirichlet_multinomial(dist: Any, /, x: Any, alpha: Any, n: Any) -> Any:
    return _counts(lambda x, alpha: _log_beta(x + alpha) - _log_beta(alpha), x, n, asarray(alpha))


_density(
    stats.multivariate_normal, "pdf", _normal, stats.multivariate_normal(), lambda d: (adopt(d.mean), d.cov_object)
)
_density(stats.multivariate_t, "pdf", _student, stats.multivariate_t(), lambda d: (adopt(d.loc), d.shape, d.df))
_density(stats.dirichlet, "pdf", _dirichlet, stats.dirichlet([1, 1]), lambda d: (adopt(d.alpha),))
_density(stats.multinomial, "pmf", _multinomial)
_density(stats.dirichlet_multinomial, "pmf", _dirichlet_multinomial)
defines(_Dirichlet.mean)(lambda dist, alpha: asarray(alpha) / np.sum(asarray(alpha)))


@defines(_Normal.entropy)
def normal_entropy(dist: Any, mean: Any = None, cov: Any = 1) -> Any:
    cov = _full(mean, cov)[1]
    return (np.linalg.slogdet(_mirrored(cov))[1] + len(cov) * math.log(2 * math.pi * math.e)) / 2


@functools.cache
def _bivariate_reads_upper() -> bool:
    """Whether SciPy's bivariate distribution function takes the correlation from above the diagonal."""
    return bool(stats.multivariate_normal.cdf([0, 0], None, [[1, 0.5], [0, 1]]) > 0.3)


def _box_probability(value: Any, log: bool, x: Any, lower: Any, mean: Any, cov: Any) -> Any:
    """SciPy's `value` of the normal distribution function, with the gradient of the exact integral."""
    dim, x = len(cov), asarray(x)
    cov = _mirrored(np.transpose(cov) if dim == 2 and _bivariate_reads_upper() else cov) * np.ones(())
    spreads = np.sqrt(np.diag(plain(cov)))
    if not spreads.all() or np.linalg.eigvalsh(plain(cov) / spreads / spreads[:, None])[0] < _SINGULAR:
        raise Unsupported("the covariance is singular")
    if np.iscomplexobj(value):
        raise Unsupported("the probability is negative")
    x = np.expand_dims(x, -1) if np.ndim(x) < 2 and dim == 1 else x
    limits = np.broadcast_arrays(np.full(dim, -np.inf) if lower is None else asarray(lower), x)
    box = [np.reshape(limit - mean * np.ones(dim), (-1, dim)) for limit in limits] + [cov]
    if dim > 2 and not log:
        return tie(np.reshape(SAMPLED_BOX.run(lambda *_: np.ravel(value).copy(), box), np.shape(value)), value)
    mass = np.reshape(BOX(*box), np.shape(value))  # a quotient by SciPy's value would have its error
    return tie(np.log(mass) if log else mass, value)


def _normal_cdf(func: Any) -> None:
    @implements(func, replayable=True)
    def call(*args: Any, **kwargs: Any) -> Any:
        value, given = untraced(func, *args, **kwargs), bound(func, args, kwargs).arguments
        dist = given["self"]
        mean, cov = _full(given["mean"], given["cov"]) if "mean" in given else _full(adopt(dist.mean), dist.cov_object)
        if len(cov) > 2:
            note_obstacle("SciPy integrates a multivariate normal by random sampling")
        try:
            with silenced():
                return _box_probability(value, func.__name__ == "logcdf", given["x"], given["lower_limit"], mean, cov)
        except Unsupported as reason:
            if len(cov) <= 2:  # no numbers are drawn, so finite differences may call it again
                raise
            return unfollowed(answering(func, value), (given, mean), {}, str(reason))


for _owner in (stats.multivariate_normal, stats.multivariate_normal()):
    _normal_cdf(type(_owner).cdf)
    _normal_cdf(type(_owner).logcdf)


def _integrated(func: Any) -> None:
    """A distribution function that SciPy finds by sampling in more than one dimension."""

    @implements(func)
    def call(dist: Any, /, x: Any, *args: Any, **kwargs: Any) -> Any:
        if np.shape(plain(x))[-1:] <= (1,) or type(kwargs.get("random_state")) is int:
            raise Unsupported
        why = "SciPy integrates it by random sampling, which finite differences can't see through"
        return call_foreign(func.__get__(dist), (x, *args), kwargs, why)


for _owner in (stats.multivariate_t, stats.multivariate_t()):
    _integrated(type(_owner).cdf)


def _generator(dist: Any, random_state: Any) -> Any:
    """The generator that SciPy would draw from."""
    return dist.random_state if random_state is None else type(dist)(constant(random_state)).random_state


@implements(_Normal.rvs, always=True)
def normal_draw(dist: Any, mean: Any = None, cov: Any = 1, size: Any = 1, random_state: Any = None) -> Any:
    if isinstance(cov, stats.Covariance):
        raise Unsupported("a draw with a Covariance object has no rule")
    dist(plain(mean), plain(cov), allow_singular=True)  # raises SciPy's errors
    points = np.squeeze(traced(_generator(dist, random_state).multivariate_normal)(*_full(mean, cov), size))
    return points if points.ndim else tie(points, plain(points)[()])


@implements(_Dirichlet.rvs, always=True)
def dirichlet_draw(dist: Any, alpha: Any, size: Any = 1, random_state: Any = None) -> Any:
    dist(plain(alpha))  # raises SciPy's errors
    return traced(_generator(dist, random_state).dirichlet)(alpha, size=size)


@implements(_Multinomial.rvs, always=True)
def multinomial_draw(dist: Any, n: Any, p: Any, size: Any = None, random_state: Any = None) -> Any:
    return draw("multinomial", lambda: dist.rvs(*plain((n, p, size, random_state))), n, asarray(p), size)


class _Kernels(Frozen):
    """A kernel density estimate whose samples or bandwidth are traced."""

    def __call__(self, points: Any) -> Any:
        return self.evaluate(points)


@implements(stats.gaussian_kde)
def gaussian_kde(dataset: Any, bw_method: Any = None, weights: Any = None) -> Any:
    if callable(plain(bw_method)):
        raise Unsupported("a bandwidth that a function chooses has no rule")
    kde = stats.gaussian_kde(plain(dataset), plain(bw_method), constant(weights))
    dataset = np.copy(np.atleast_2d(asarray(dataset)))
    factor = kde.factor if bw_method is None or isinstance(bw_method, str) else bw_method
    covariance = factor**2 * np.atleast_2d(np.cov(dataset, aweights=kde.weights))
    return _Kernels(kde, None, {"dataset": dataset, "factor": factor, "covariance": covariance})


@defines(stats.gaussian_kde.logpdf)
def kernel_log_density(kde: Any, x: Any) -> Any:
    samples, points = np.transpose(kde.dataset), np.atleast_2d(asarray(x))
    points = np.transpose(points) if len(points) == samples.shape[1] else points
    offsets = np.expand_dims(points, 1) - samples
    terms = _normal(None, offsets, np.zeros(samples.shape[1]), kde.covariance)
    return traced(sp.logsumexp)(np.reshape(terms, offsets.shape[:2]), 1, plain(kde).weights)


defines(stats.gaussian_kde.evaluate, stats.gaussian_kde.pdf)(lambda kde, x: np.exp(kernel_log_density(kde, x)))
