"""Distances between points. Each metric is written once, for all pairs of rows of two matrices."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import spatial, special
from scipy.spatial import distance

from diffmagic.core.nests import plain
from diffmagic.core.op import Op, Unsupported, constant, is_live
from diffmagic.rules.numpy.moves import moves
from diffmagic.rules.scipy._formulas import array, formula_for

_FEW_DIFFERENCES = 1_000_000


def _pull(rates: Any, a: Any, b: Any) -> Any:
    """The sum over j of rates[i, j] * (a[i] - b[j])."""
    if a.size * len(b) <= _FEW_DIFFERENCES:
        return np.sum(rates[:, :, None] * (a[:, None] - b), 1)
    centre = np.mean(plain(b), 0)  # it cancels, and keeps the two terms small
    return np.sum(rates, 1)[:, None] * (a - centre) - rates @ (b - centre)


def _rates(g: Any, lengths: Any) -> Any:
    """Between coinciding points the convention is a zero slope, which is exact if they move together."""
    zero = lengths == 0
    return np.where(zero, 0, g / np.where(zero, 1, lengths))


def _coinciding(g: Any, out: Any, a: Any, b: Any, same: bool) -> Any:
    return (out == 0) & (g != 0) & (~np.eye(len(out), dtype=bool) if same else True)


_SQUARES = Op(
    "sqeuclidean",
    lambda a, b: distance.cdist(a, b, "sqeuclidean"),
    [lambda g, out, a, b: _pull(2 * g, a, b), lambda g, out, a, b: _pull(2 * g.T, b, a)],
)
_LENGTHS = Op(
    "euclidean",
    lambda a, b, same: distance.cdist(a, b),
    [
        lambda g, out, a, b, same: _pull(_rates(g, out), a, b),
        lambda g, out, a, b, same: _pull(_rates(g, out).T, b, a),
    ],
    tie=_coinciding,
)


def _both(convert: Callable[[Any], Any], a: Any, b: Any) -> tuple[Any, Any]:
    first = convert(a)
    return first, first if a is b else convert(b)


def euclidean(a: Any, b: Any, w: Any = None) -> Any:
    a, b = (a, b) if w is None else _both(lambda x: x * np.sqrt(w), a, b)
    return _LENGTHS(a, b, same=a is b)


def sqeuclidean(a: Any, b: Any, w: Any = None) -> Any:
    return _SQUARES(a, b) if w is None else (a[:, None] - b) ** 2 @ w


def seuclidean(a: Any, b: Any, V: Any = None) -> Any:
    return euclidean(a, b, 1 / (np.var(a if b is a else np.concatenate([a, b]), 0, ddof=1) if V is None else V))


def mahalanobis(a: Any, b: Any, VI: Any = None) -> Any:
    if VI is None:
        points = a if b is a else np.concatenate([a, b])
        points = points - np.mean(points, 0)
        VI = np.linalg.inv(points.T @ points / (len(points) - 1))
    gaps = a[:, None] - b
    return np.sqrt(np.sum(gaps @ array(VI, 2) * gaps, -1))


def minkowski(a: Any, b: Any, p: Any = 2, w: Any = None) -> Any:
    if not is_live(p) and p in (1, 2, np.inf):
        return {1: cityblock, 2: euclidean, np.inf: chebyshev}[constant(p)](a, b, w)
    return np.linalg.vector_norm((a[:, None] - b) * (1 if w is None else w ** (1 / p)), axis=-1, ord=p)


def _total(terms: Any, w: Any) -> Any:
    return np.sum(terms, -1) if w is None else terms @ w


def cityblock(a: Any, b: Any, w: Any = None) -> Any:
    return _total(np.abs(a[:, None] - b), w)


def chebyshev(a: Any, b: Any, w: Any = None) -> Any:
    return np.max(np.abs(a[:, None] - b) * (1 if w is None else w > 0), -1)


def braycurtis(a: Any, b: Any, w: Any = None) -> Any:
    return cityblock(a, b, w) / cityblock(a, -b, w)


def canberra(a: Any, b: Any, w: Any = None) -> Any:
    sizes = np.abs(a)[:, None] + np.abs(b)
    return _total(np.abs(a[:, None] - b) / np.where(sizes > 0, sizes, 1), w)


def cosine(a: Any, b: Any, w: Any = None) -> Any:
    a, b = _both(lambda x: x / np.sqrt(_total(x * x, w))[:, None], a, b)
    return 1 - (a if w is None else a * w) @ b.T


def correlation(a: Any, b: Any, w: Any = None, centered: bool = True) -> Any:
    total = a.shape[1] if w is None else np.sum(w)
    return cosine(*(_both(lambda x: x - _total(x, w)[:, None] / total, a, b) if centered else (a, b)), w)


def jensenshannon(a: Any, b: Any, base: Any = None) -> Any:
    a, b = _both(lambda x: x / np.sum(x, -1, keepdims=True), a, b)
    middle = (a[:, None] + b) / 2
    terms = special.rel_entr(a[:, None], middle) + special.rel_entr(b, middle)
    return np.sqrt(np.sum(terms, -1) / (2 if base is None else 2 * np.log(base)))


_METRICS: dict[str, Any] = {
    metric.__name__: metric
    for metric in (
        euclidean,
        sqeuclidean,
        seuclidean,
        mahalanobis,
        minkowski,
        cityblock,
        chebyshev,
        braycurtis,
        canberra,
        cosine,
        correlation,
        jensenshannon,
    )
}


def _all_pairs(a: Any, b: Any, metric: Any, options: dict[str, Any]) -> Any:
    formula = _METRICS.get(metric)
    if formula is None or a.ndim != 2 or b.ndim != 2 or "c" in (a.dtype.kind, b.dtype.kind):
        raise Unsupported(f"its rule doesn't cover the metric {metric!r} for these arguments")
    if not set(options) <= set(formula.__code__.co_varnames[2 : formula.__code__.co_argcount]):
        raise Unsupported
    return formula(a, b, **{key: array(x) if np.ndim(plain(x)) else x for key, x in options.items()})


@formula_for(distance.cdist)
def cdist(XA: Any, XB: Any, metric: Any = "euclidean", **options: Any) -> Any:
    a = array(XA)
    same = XA is XB and metric not in ("seuclidean", "mahalanobis")  # those count each point twice
    return _all_pairs(a, a if same else array(XB)[...], metric, options)


@formula_for(distance.pdist)
def pdist(X: Any, metric: Any = "euclidean", **options: Any) -> Any:
    a = array(X)
    return _all_pairs(a, a, metric, options)[np.triu_indices(len(a), 1)]


@formula_for(spatial.distance_matrix)
def distance_matrix(x: Any, y: Any, p: Any = 2, threshold: Any = None) -> Any:
    return cdist(x, y, "minkowski", p=p)


def _one_pair(name: str) -> None:
    @formula_for(getattr(distance, name))
    def pair(**options: Any) -> Any:
        u, v = (array(options.pop(key)) for key in ("pq" if name == "jensenshannon" else "uv"))
        return _all_pairs(u[None], v[None], name, options)[0, 0]


for _name in _METRICS:
    _one_pair(_name)
moves(distance.squareform, "X")
