"""The log-probabilities of draws, as traced formulas, and the outcomes of those that have finitely many."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from diffmagic.core.nests import plain
from diffmagic.core.op import Op, Unsupported, asarray, is_live


class Distribution(NamedTuple):
    """Only `--estimator exact` asks for more than the first. `outcomes` come in any shape with the value's size."""

    log_probability: Callable[[Any], Any]  # it may leave out terms that no parameter moves
    size: Callable[[], float] = lambda: math.inf  # the number of outcomes
    outcomes: Callable[[], Iterable[Any]] = tuple
    rest: Callable[[Any], Any] = lambda value: 0.0  # the terms left out, if the size is finite


def _times_log(count: Any, p: Any) -> Any:
    """count * log(p), in which 0 * log(0) is 0."""
    return count * np.log(p + (count == 0))


def _over(count: Any, p: Any) -> Any:
    """The slope of that."""
    return count / (p + (count == 0))


def _summed(name: str, terms: Callable[..., Any], slope: Callable[..., Any], counts: int) -> Op:
    """The sum of `terms(*counts, p)` as one step, which a loop of single draws takes once for each."""
    return Op(name, lambda *args: terms(*args).sum(), [*[None] * counts, lambda g, out, *args: g * slope(*args)])


_weighted_log = _summed("log", _times_log, _over, 1)
_trials = _summed(
    "log", lambda k, m, p: _times_log(k, p) + _times_log(m, 1 - p), lambda k, m, p: _over(k, p) - _over(m, 1 - p), 2
)
_arrivals = _summed("log", lambda k, lam: _times_log(k, lam) - lam, lambda k, lam: _over(k, lam) - 1, 1)


def _log_choose(n: Any, k: Any) -> Any:
    return np.sum(special.gammaln(n + 1.0) - special.gammaln(k + 1.0) - special.gammaln(n - k + 1.0))


def _independent(log_probability: Any, lows: Any, highs: Any, value: Any) -> Distribution:
    """Entries that each range over whole numbers from a low to a high."""

    def ranges() -> list[range]:
        ends = (np.broadcast_to(end, np.shape(value)).ravel().tolist() for end in (lows, highs))
        return [range(int(low), int(high) + 1) for low, high in zip(*ends, strict=True)]

    def size() -> float:
        return round(math.exp(min(700.0, sum(math.log(each.stop - each.start) for each in ranges()))))

    return Distribution(log_probability, size, lambda: itertools.product(*ranges()))


def _fixed(value: Any) -> Any:
    if is_live(value):
        raise Unsupported("its count or range depends on a parameter")
    return np.array(plain(value))[()]  # a copy, since the outcomes are listed after the run


def choice(value: Any, count: int, p: Any, size: Any, replace: bool) -> Distribution:
    drawn = np.size(value)

    def log_probability(index: Any) -> Any:
        weights = np.ones(count) if p is None else p
        if np.ndim(index) == 0:  # the usual draw in a loop, in the fewest steps
            return np.log(weights[int(index)] / weights.sum())
        chosen = weights[np.ravel(index)]
        left = np.sum(weights) if replace else np.sum(weights) - (np.cumsum(chosen) - chosen)
        return np.sum(np.log(chosen / left))

    if replace and drawn > 1:
        return _independent(log_probability, 0, count - 1, value)
    return Distribution(
        log_probability,
        lambda: math.perm(count, drawn) if drawn < 100 else math.inf,
        lambda: itertools.permutations(range(count), drawn),
    )


def permutation(value: Any, count: int) -> Distribution:
    return choice(value, count, None, count, False)


def integers(value: Any, low: Any, high: Any, size: Any, dtype: Any = None, endpoint: Any = None) -> Distribution:
    low, high = (0, _fixed(low)) if high is None else (_fixed(low), _fixed(high))
    high = high - (not endpoint)
    return _independent(lambda k: -np.sum(np.log(np.broadcast_to(high - low + 1.0, np.shape(k)))), low, high, value)


def binomial(value: Any, n: Any, p: Any, size: Any = None) -> Distribution:
    n, p = _fixed(n), asarray(p)
    return _independent(lambda k: _trials(k, n - k, p), 0, n, value)._replace(rest=lambda k: _log_choose(n, k))


def multinomial(value: Any, n: Any, pvals: Any, size: Any = None) -> Distribution:
    n, p = _fixed(n), asarray(pvals)
    kinds = p.shape[-1]
    p = np.concatenate([p[..., :-1], 1 - np.sum(p[..., :-1], -1, keepdims=True)], -1)  # as NumPy reads the last one
    totals = np.broadcast_to(n, np.shape(value)[:-1]).ravel().tolist()

    def rest(k: Any) -> Any:
        return np.sum(special.gammaln(np.sum(k, -1) + 1.0)) - np.sum(special.gammaln(k + 1.0))

    def splits(total: int) -> list[Any]:
        picks = itertools.combinations_with_replacement(range(kinds), total)
        return [np.bincount(np.array(pick, int), minlength=kinds) for pick in picks]

    def count() -> float:
        return math.prod(math.comb(total + kinds - 1, total) for total in totals) if len(totals) < 100 else math.inf

    return Distribution(lambda k: _weighted_log(k, p), count, lambda: itertools.product(*map(splits, totals)), rest)


# The rest have no finite set of outcomes.


def poisson(value: Any, lam: Any, size: Any = None) -> Distribution:
    lam = asarray(1.0 if lam is None else lam)
    return Distribution(lambda k: _arrivals(k, lam))


def geometric(value: Any, p: Any, size: Any = None) -> Distribution:
    return Distribution(lambda k: _trials(1, k - 1, asarray(p)))


def negative_binomial(value: Any, n: Any, p: Any, size: Any = None) -> Distribution:
    n, p = asarray(n), asarray(p)
    return Distribution(
        lambda k: np.sum(special.gammaln(k + n) - special.gammaln(n) + n * np.log(p)) + _weighted_log(k, 1 - p)
    )


def gamma(value: Any, shape: Any, scale: Any = None) -> Distribution:
    k, scale = asarray(shape), asarray(1.0 if scale is None else scale)
    return Distribution(lambda x: np.sum(k * np.log(x / scale) - x / scale - special.gammaln(k)))


def beta(value: Any, a: Any, b: Any) -> Distribution:
    a, b = asarray(a), asarray(b)
    return Distribution(lambda x: np.sum(a * np.log(x) + b * np.log1p(-x) - special.betaln(a, b)))


def dirichlet(value: Any, alpha: Any) -> Distribution:
    alpha = asarray(alpha)
    return Distribution(
        lambda x: np.sum(np.sum(alpha * np.log(x) - special.gammaln(alpha), -1) + special.gammaln(np.sum(alpha)))
    )


_KNOWN = (choice, permutation, integers, binomial, multinomial, poisson, geometric, negative_binomial)
BY_NAME: dict[str, Callable[..., Distribution]] = {each.__name__: each for each in (*_KNOWN, gamma, beta, dirichlet)}
BY_NAME |= {"randint": integers, "standard_gamma": gamma}
