"""k-d trees and what Qhull makes. Which points are neighbours is a decision; how far apart is smooth."""

from typing import Any

import numpy as np
from scipy import sparse, spatial

from diffmagic.adapters.sparse.entries import summed
from diffmagic.adapters.sparse.matrices import wrapped
from diffmagic.core.nests import nested_items, plain
from diffmagic.core.op import Unsupported, constant, decide, fresh, is_live
from diffmagic.core.values import is_array, is_traced
from diffmagic.dispatch.effects import Function, any_active, silenced, unfollowed, untraced
from diffmagic.dispatch.foreign import answering
from diffmagic.dispatch.registry import implements
from diffmagic.dispatch.whole import note_obstacle
from diffmagic.rules.numpy._arrays import bound
from diffmagic.rules.scipy._formulas import array, checked
from diffmagic.rules.scipy._geometry import Geometry
from diffmagic.rules.scipy._interpolants import held
from diffmagic.rules.sides import one_sided


def _lengths(tree: Any, gaps: Any, p: Any) -> Any:
    """In a periodic box, the way to the nearest image. A side of zero or infinity isn't periodic."""
    if plain(tree).boxsize is not None:
        box = held(tree, "boxsize")
        periodic = (plain(box) > 0) & np.isfinite(plain(box))
        box = np.where(periodic, box, 1)
        gaps = gaps - box * (np.rint(plain(gaps) / plain(box)) * periodic)
    return np.linalg.norm(gaps, p if is_live(p) or plain(p) != 2 else None, -1)


def _searching(method: Any, rule: Function) -> None:
    """rule(method, SciPy's value, the arguments by name). Those include `self.data`, the tree's points as they are now.

    A tree shares them with the caller's array, so they may move though no argument does.
    """

    @implements(method, always=True, replayable=True)
    def search(*args: Any, **kwargs: Any) -> Any:
        try:
            given = bound(method, args, kwargs).arguments
        except TypeError:
            raise Unsupported from None
        given |= {f"{name}.data": held(given[name], "data") for name in ("self", "other") if name in given}
        if not any_active(given):
            raise Unsupported
        note_obstacle("a search in a k-d tree can't be recorded")
        value = untraced(method, *args, **kwargs)
        try:
            with silenced():
                return rule(method, value, given)
        except Unsupported as reason:
            return unfollowed(answering(method, value), (given,), {}, str(reason))


def _equally_near(given: dict[str, Any]) -> Any:
    """For each neighbour that a query asks for: whether another is just as near."""
    k = constant(given["k"])
    ranks = np.arange(k) if np.ndim(k) == 0 else np.asarray(k) - 1
    options = (given[name] for name in ("eps", "p", "distance_upper_bound", "workers"))
    lengths = untraced(spatial.cKDTree.query, given["self"], given["x"], int(np.max(ranks)) + 2, *options)[0]
    level = np.diff(lengths, prepend=-np.inf) < 16 * np.finfo(float).eps * lengths
    return level[..., ranks] | level[..., ranks + 1]


def _query(method: Any, value: Any, given: dict[str, Any]) -> Any:
    (lengths, index), x = value, array(given["x"])
    found = index < plain(given["self"]).n
    if np.any(found):
        gaps = (x if np.ndim(index) < x.ndim else x[..., None, :]) - given["self.data"][np.where(found, index, 0)]
        formula = np.where(found, _lengths(given["self"], gaps, given["p"]), np.inf)
        lengths = checked(one_sided("query", formula, np.reshape(_equally_near(given), np.shape(index))), lengths)
    decide(given["distance_upper_bound"])
    return fresh(lengths), unfollowed(answering(method, index), (given,), {})


def _distance_matrix(method: Any, value: Any, given: dict[str, Any]) -> Any:
    if isinstance(value, np.ndarray):
        raise Unsupported("a record array can't be traced; ask for a sparse matrix or a dict")
    if sparse.issparse(value):
        coo = value.tocoo()
        rows, columns, coo.data = coo.row, coo.col, coo.data.copy()  # it was a field of a record array
        stored = coo.data.copy()
    else:
        (rows, columns), stored = np.array(list(value), int).reshape(-1, 2).T, np.array(list(value.values()))
    decide(given["max_distance"])
    gaps = given["self.data"][rows] - given["other.data"][columns]
    lengths = checked(_lengths(given["self"], gaps, given["p"]), stored)
    if not sparse.issparse(value):
        return {pair: checked(length, value[pair]) for pair, length in zip(value, lengths, strict=True)}
    matrix = wrapped(value)
    matrix._set(summed(rows.astype(np.int64) * value.shape[1] + columns, lengths, value.shape))
    return matrix


def _neighbours(method: Any, value: Any, given: dict[str, Any]) -> Any:
    """Lists or counts of them."""
    if is_live(given.get("weights")):
        raise Unsupported("its rule doesn't cover `weights` that move")
    if is_array(value) and value.dtype.kind in "iu":
        return unfollowed(answering(method, value), (given,), {})
    for item in filter(is_traced, nested_items(given)):
        decide(item)
    return fresh(value) if is_array(value) else value


def _tree(cls: Any) -> None:
    @implements(cls)
    def build(data: Any, *args: Any, **kwargs: Any) -> Any:
        tree = Geometry(untraced(cls, data, *args, **kwargs), array(data))
        box = bound(spatial.KDTree, (data, *args), kwargs).arguments["boxsize"]
        if box is not None:
            tree._held["boxsize"] = checked(array(box) * np.ones(tree.m), np.copy(plain(tree).boxsize))
        return tree

    _searching(cls.query, _query)
    _searching(cls.sparse_distance_matrix, _distance_matrix)
    for method in (cls.query_ball_point, cls.query_ball_tree, cls.query_pairs, cls.count_neighbors):
        _searching(method, _neighbours)


def _qhull(cls: Any) -> None:
    @implements(cls)
    def build(points: Any, *args: Any, **kwargs: Any) -> Any:
        return Geometry(untraced(cls, points, *args, **kwargs), array(points))

    @implements(cls.add_points)
    def add_points(self: Any, points: Any, *args: Any, **kwargs: Any) -> Any:
        if type(self) is not Geometry:
            why = "the points that it began with were constant; give it all the points at once"
            return unfollowed(self.add_points, (points, *args), kwargs, why)
        untraced(cls.add_points, self, points, *args, **kwargs)
        vars(self).update(vars(Geometry(plain(self), np.concatenate([self._as_built, array(points)]))))
        return None


_tree(spatial.KDTree)
_tree(spatial.cKDTree)
_qhull(spatial.ConvexHull)
_qhull(spatial.Delaunay)
_qhull(spatial.Voronoi)
