"""Interpolators of values at scattered sites."""

import copy
from typing import Any

import numpy as np
from scipy import interpolate, spatial

from diffmagic.core.nests import plain
from diffmagic.core.op import Unsupported, constant
from diffmagic.core.values import is_active, is_traced
from diffmagic.dispatch.effects import any_active, at_end
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import RULES, implements
from diffmagic.dispatch.routing import traced
from diffmagic.dispatch.whole import note_obstacle
from diffmagic.rules.scipy._clough_tocher import patches, site_slopes
from diffmagic.rules.scipy._formulas import array, formula_for
from diffmagic.rules.scipy._geometry import Geometry, merged_facets
from diffmagic.rules.scipy._interpolants import Interpolant, held
from diffmagic.rules.scipy._simplices import barycentric
from diffmagic.rules.sides import one_sided

_SLOPES_AGREE = 1e-4  # SciPy finds them by iteration, and its tolerance is absolute for slopes under one


def _coordinates(points: Any, dim: int = 1) -> Any:
    """Points with their coordinates along the last axis. A tuple has one array for each coordinate."""
    if isinstance(points, tuple) and len(points) == 1:
        points = points[0]
    if isinstance(points, tuple):
        return np.stack(np.broadcast_arrays(*map(array, points)), -1)
    points = array(points)
    return np.reshape(points, (-1, dim)) if points.ndim == 1 else points


def _sites(value: Any, points: Any) -> dict[str, Any]:
    """The formulas for an interpolator's sites, and for how it has rescaled them."""
    sites = held(points, "points") if isinstance(points, spatial.Delaunay) else _coordinates(points)
    if value.scale is None:
        return {"points": sites}
    offset, extent = np.mean(sites, 0), np.ptp(sites, 0)
    scale = np.where(plain(extent) > 0, extent, 1)
    return {"points": (sites - offset) / scale, "offset": offset, "scale": scale}


def _with_geometry(interpolant: Any, name: str) -> Any:
    """Let the interpolator's tree or triangulation move with its sites."""
    library, sites = getattr(plain(interpolant), name), interpolant.points
    interpolant._held[name] = Geometry(library, sites) if is_active(sites) else library
    return interpolant


def _queries(interpolator: Any, args: tuple[Any, ...]) -> Any:
    dim = plain(interpolator).points.shape[1]
    xi = np.reshape(_coordinates(args, dim), (-1, dim))
    if plain(interpolator).scale is None:
        return xi
    return (xi - held(interpolator, "offset")) / held(interpolator, "scale")


def _filled(found: Any, inside: Any, fill: Any, value: Any) -> Any:
    """The rows of `found` for the queries that are `inside` and `fill` for the others, in the shape of `value`."""
    rows = np.concatenate([found, np.zeros((1, *found.shape[1:])) + fill])
    return np.reshape(rows[np.where(inside, np.cumsum(inside) - 1, -1)], value.shape)


@formula_for(interpolate.LinearNDInterpolator, interpolate.CloughTocher2DInterpolator)
def triangulated(value: Any, points: Any, values: Any, fill_value: Any = np.nan, **options: Any) -> Any:
    values = np.reshape(array(values), value.values.shape)
    interpolant = Interpolant(value, values=values, fill_value=fill_value * 1.0, **_sites(value, points))
    if isinstance(value, interpolate.CloughTocher2DInterpolator):
        slopes, scale = site_slopes(value.tri, interpolant.points, values), np.nanmax(abs(value.grad), initial=1)
        if np.any(abs(plain(slopes) - value.grad) > _SLOPES_AGREE * scale):  # a repeated site has NaN
            raise Unsupported("SciPy's slopes at the sites haven't converged")
        interpolant._held["grad"] = tie(slopes, value.grad.copy())
    return _with_geometry(interpolant, "tri")


@formula_for(interpolate.LinearNDInterpolator.__call__, interpolate.CloughTocher2DInterpolator.__call__)
def call_triangulated(value: Any, self: Any, args: tuple[Any, ...] = ()) -> Any:
    triangulation, xi = plain(self).tri, _queries(self, args)
    sites, values, simplex = held(self, "points"), held(self, "values"), triangulation.find_simplex(plain(xi))
    inside = simplex >= 0
    index = triangulation.simplices[simplex[inside]]
    weights = barycentric(sites[index], xi[inside][:, None])[:, 0]
    if is_active(sites):  # sites on one sphere, as on a grid, may be joined otherwise after the least move
        weights = one_sided("the triangulation", weights, merged_facets(triangulation)[simplex[inside], None])
    if isinstance(self, interpolate.CloughTocher2DInterpolator):
        found = patches(triangulation, simplex[inside], weights, sites, values, held(self, "grad"))
    else:
        found = np.sum(weights[:, :, None] * values[index], 1)
    return _filled(found, inside, held(self, "fill_value"), value)


@formula_for(interpolate.NearestNDInterpolator)
def nearest(value: Any, x: Any, y: Any, **options: Any) -> Any:
    values = {"values": array(y)} if value.values.dtype.kind in "fc" or is_active(array(y)) else {}
    return _with_geometry(Interpolant(value, **values, **_sites(value, x)), "tree")


@formula_for(interpolate.NearestNDInterpolator.__call__)
def call_nearest(value: Any, self: Any, args: tuple[Any, ...] = (), **options: Any) -> Any:
    tree = held(self, "tree")
    index = traced(type(plain(tree)).query)(tree, _queries(self, args), **options)[1]
    inside = plain(index) < tree.n
    return _filled(array(held(self, "values"))[index[inside]], inside, np.nan, value)


def _even_at_constant_points(method: Any) -> None:
    """To save triangulating again, people write new values into an interpolator that was made from constants."""
    rule: Any = RULES[method].function

    @implements(method, always=True, replayable=True)
    def call(self: Any, /, *args: Any, **options: Any) -> Any:
        parts = {name: held(self, name) for name in ("points", "values", "fill_value")}
        if type(self) is not Interpolant and any(map(is_traced, vars(self).values())):
            attributes, library = vars(self), copy.copy(self)
            vars(library).update(plain(attributes))
            at_end(lambda: attributes.update(plain(attributes)))  # compiled code can't read a tracer
            self = Interpolant(library)
            self._held.update(parts)
        elif not any_active((self, parts, args, options)):
            raise Unsupported
        note_obstacle("an interpolator of scattered values can't be recorded")
        return rule(self, *args, **options)


_even_at_constant_points(interpolate.LinearNDInterpolator.__call__)  # which the cubic one shares
_even_at_constant_points(interpolate.NearestNDInterpolator.__call__)


@formula_for(interpolate.griddata)
def griddata(
    points: Any, values: Any, xi: Any, method: Any = "linear", fill_value: Any = np.nan, rescale: Any = False
) -> Any:
    sites, values, rescale = _coordinates(points), array(values), constant(rescale)
    if sites.shape[-1] == 1:
        fill = "extrapolate" if method == "nearest" else fill_value
        curve = traced(interpolate.interp1d)(np.ravel(sites), values, method, 0, bounds_error=False, fill_value=fill)
        return traced(type(plain(curve)).__call__)(curve, xi[0] if isinstance(xi, tuple) else xi)
    if method == "nearest":
        surface = traced(interpolate.NearestNDInterpolator)(sites, values, rescale=rescale)
    else:
        cls = interpolate.LinearNDInterpolator if method == "linear" else interpolate.CloughTocher2DInterpolator
        surface = traced(cls)(sites, values, fill_value=fill_value, rescale=rescale)
    return traced(type(plain(surface)).__call__)(surface, xi)
