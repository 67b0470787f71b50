"""The counterpart of SciPy's trees, hulls, triangulations and diagrams: objects that are made from a set of points."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import spatial

from diffmagic.core.nests import plain
from diffmagic.core.op import Unsupported
from diffmagic.dispatch.effects import is_tracing, silenced, unfollowed, unplaced
from diffmagic.dispatch.foreign import answering
from diffmagic.rules.scipy._formulas import checked
from diffmagic.rules.scipy._interpolants import Interpolant
from diffmagic.rules.scipy._simplices import affine_maps, circumcentres, facet_vectors
from diffmagic.rules.sides import one_sided

_AT_ONCE = 2**20  # points times planes


def _outward(hull: Any, points: Any) -> Any:
    vectors = facet_vectors(points[hull.simplices])
    return vectors * np.sign(np.sum(plain(vectors) * hull.equations[:, :-1], 1, keepdims=True))


def merged_facets(hull: Any) -> Any:
    """Which simplices of a hull or a triangulation are arbitrary pieces of a facet with more corners."""
    same = np.all(hull.equations[hull.neighbors] == hull.equations[:, None], -1)
    return np.any(same & (hull.neighbors >= 0), 1)


def _has_crowded_facet(hull: Any) -> bool:
    """Whether a facet's plane holds more points than its corners. Which facets there are then depends on the move."""
    planes, inner = hull.equations, np.delete(hull.points, hull.vertices, 0)
    rounding = 16 * np.finfo(float).eps * np.max(abs(hull.points))
    blocks = np.array_split(inner, 1 + len(inner) * len(planes) // _AT_ONCE)
    touching = (np.any(abs(block @ planes[:, :-1].T + planes[:, -1]) <= rounding) for block in blocks)
    return bool(merged_facets(hull).any()) or any(touching)


def _of_facets(formula: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda hull, points: one_sided("ConvexHull", formula(hull, points), _has_crowded_facet(hull))


@_of_facets
def _volume(hull: Any, points: Any) -> Any:
    """The sum of the pyramids on the facets. Where their common apex lies makes no difference."""
    apex = np.mean(plain(points)[hull.vertices], 0)
    return np.sum(_outward(hull, points) * (points[hull.simplices[:, 0]] - apex)) / hull.ndim


@_of_facets
def _area(hull: Any, points: Any) -> Any:
    return np.sum(np.linalg.norm(facet_vectors(points[hull.simplices]), axis=1))


@_of_facets
def _equations(hull: Any, points: Any) -> Any:
    vectors = _outward(hull, points)
    normals = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.concatenate([normals, -np.sum(normals * points[hull.simplices[:, 0]], 1, keepdims=True)], 1)


def _transform(triangulation: Any, points: Any) -> Any:
    return affine_maps(points[triangulation.simplices], np.isnan(triangulation.transform[:, 0, 0]))


def _vertices(diagram: Any, points: Any) -> Any:
    """Each is equally far from the points whose regions meet there."""
    around: list[set[int]] = [set() for _ in diagram.vertices]
    for pair, ridge in zip(diagram.ridge_points.tolist(), diagram.ridge_vertices, strict=True):
        for vertex in set(ridge) - {-1}:
            around[vertex].update(pair)
    if any(len(each) != diagram.ndim + 1 for each in around):
        raise Unsupported  # a move would split that vertex
    return circumcentres(points[np.array([sorted(each) for each in around])])


def _least(_: Any, points: Any) -> Any:
    return np.min(points, 0)


def _greatest(_: Any, points: Any) -> Any:
    return np.max(points, 0)


_BOUNDS = {"min_bound": _least, "max_bound": _greatest}
# The attributes that follow from the points: formula(SciPy's object, points).
_DERIVED: dict[type, dict[str, Callable[[Any, Any], Any]]] = {
    spatial.ConvexHull: {"volume": _volume, "area": _area, "equations": _equations, **_BOUNDS},
    spatial.Delaunay: {"transform": _transform, **_BOUNDS},
    spatial.Voronoi: {"vertices": _vertices, **_BOUNDS},
    spatial.KDTree: {"mins": _least, "maxes": _greatest},
    spatial.cKDTree: {"mins": _least, "maxes": _greatest},
}


class Geometry(Interpolant):
    """Which points are joined stays as SciPy chose. What follows from their places is worked out when it is read."""

    def __init__(self, library: Any, points: Any) -> None:
        super().__init__(library, **{"data" if isinstance(library, spatial.cKDTree) else "points": points})
        self._held["_as_built"] = np.copy(points)  # SciPy may share the caller's array, which may be written to

    def __getattr__(self, name: str) -> Any:
        formula = None if name.startswith("_") or name in self._held else _DERIVED[type(self._original)].get(name)
        if formula is None or not is_tracing():
            return super().__getattr__(name)
        value = getattr(self._original, name)
        try:
            with silenced(), unplaced():
                found = checked(formula(self._original, self._held["_as_built"]), copy.copy(value))
        except (Unsupported, np.linalg.LinAlgError):
            why = f"`.{name}` has no rule for these points and options"
            return unfollowed(answering(type(self._original), value), (self,), {}, why)
        self._held[name] = found
        return found

    def __deepcopy__(self, memo: dict[int, Any]) -> "Geometry":
        other = object.__new__(Geometry)
        vars(other).update(vars(super().__deepcopy__(memo)))
        return other
