"""A traced integral: adaptive Gauss-Legendre rules, refined until the integral's derivatives are accurate too."""

import heapq
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import legendre

from diffmagic.core.nests import plain
from diffmagic.core.op import Unsupported, asarray, is_live
from diffmagic.core.tape import Step, open_tape
from diffmagic.dispatch.effects import Function
from diffmagic.solvers.corners import corners, lookups
from diffmagic.solvers.implicit import history, right_to_order, sensitivity
from diffmagic.solvers.leibniz import Boundary
from diffmagic.solvers.switches import OFF_DOMAIN, Losses, Switches, reason

_ROOTS, _FULL = legendre.leggauss(20)
_NODES, _WEIGHTS = (_ROOTS + 1) / 2, _FULL / 2
# These give the highest Legendre coefficients of the integrand, which the rule resolves long before they vanish.
_NULL = _WEIGHTS * legendre.legval(_ROOTS, [0] * 18 + [1, 0.7])
_MOST_PANELS = 600
_CROWD = 55  # more of SciPy's points than this lie only in an interval that SciPy has split
_ROUGHEST = 1e-4


class _Panel(NamedTuple):
    """Part of a piece. The sizes and errors are those of the integral and of its gradient."""

    piece: Function
    low: float
    high: float
    value: Any
    sizes: Any
    errors: Any
    places: list[float]
    corners: list[float]  # between `low` and `high`


def _piece(a: Any, b: Any) -> Function:
    """The map from (0, 1) to a range, which gives a point and the weight there. An infinite end is at zero."""
    if np.isinf(plain(a)):
        return lambda u: (b - (1 - u) / u, u**-2)
    if np.isinf(plain(b)):
        return lambda u: (a + (1 - u) / u, u**-2)
    return lambda u: (a + (b - a) * u if u < 0.5 else b - (b - a) * (1 - u), b - a)


def _share(piece: Function, x: float) -> float:
    """The number that `piece` maps to `x`."""
    (first, _), (middle, weight), (last, _) = (plain(piece(u)) for u in (1e-150, 0.5, 1.0))
    return 1 / (1 + abs(x - last)) if abs(first) > 1e149 else 0.5 + (x - middle) / weight


def _is_graded(low: float, high: float) -> bool:
    return high - low < 0.2 and (low == 0 or high == 1)


def _panel(func: Switches, piece: Function, low: float, high: float, earlier: list[Step]) -> _Panel:
    nodes, slopes = _NODES, np.ones_like(_NODES)
    if _is_graded(low, high):  # u = s * s removes a square-root singularity at the end
        nodes, slopes = (_NODES**2, 2 * _NODES) if low == 0 else (1 - (1 - _NODES) ** 2, 2 * (1 - _NODES))
    start = open_tape().size
    nodes = low + (high - low) * nodes
    points, stretches = zip(*map(piece, nodes.tolist()), strict=True)
    places = [float(plain(x)) for x in points]
    with lookups() as seen:
        values = asarray([func(place, x) for place, x in zip(places, points, strict=True)])
    terms = np.transpose(values) * (asarray(stretches) * ((high - low) * slopes))
    raw = plain(terms)
    mix = np.cos(np.arange(raw[..., 0].size)).reshape(*raw.shape[:-1], 1)
    sizes = [np.sum(abs(raw) @ _WEIGHTS), sensitivity(start, [(terms, mix * _WEIGHTS)], earlier)]
    errors = [np.sum(abs(raw @ _NULL)), sensitivity(start, [(terms, mix * _NULL)], earlier)]
    value = np.transpose(terms @ _WEIGHTS)
    return _Panel(piece, low, high, value, np.array(sizes), np.array(errors), places, corners(nodes, seen))


def _first_cuts(piece: Function, tried: Any) -> list[tuple[float, float]]:
    """Halve where SciPy did, so that no narrow peak that it found is missed."""
    cuts, pending = [], [(0.0, 1.0)]
    while pending:
        low, high = pending.pop()
        ends = np.searchsorted(tried, [plain(piece(u or 1e-150)[0]) for u in (low, high)])
        if abs(ends[1] - ends[0]) > _CROWD and high - low > 1e-9:
            pending += [(low, (low + high) / 2), ((low + high) / 2, high)]
        else:
            cuts.append((low, high))
    return cuts


def integral(
    func: Function, breaks: Sequence[Any], tried: Any, tolerance: float, start: int
) -> tuple[Any, float, Losses]:
    """The integral of `func` over rising `breaks`, that of its size, and the switches whose terms it lacks.

    `tried` has the sorted points where SciPy called it, and `start` is the row where that began.
    """
    watched = Switches(func, kinks=True)
    pieces = list(itertools.starmap(_piece, itertools.pairwise(breaks)))
    earlier = history(breaks)  # a singularity may move with its limit
    panels = [_panel(watched, piece, *cut, earlier) for piece in pieces for cut in _first_cuts(piece, tried)]
    most, noisy = len(panels) + _MOST_PANELS, set()
    while True:
        sizes = np.sum([panel.sizes for panel in panels], axis=0)
        scale = np.array([sizes[0], sizes[1] + 1e-3 * sizes[0]]) + 1e-300
        errors = np.max(np.array([panel.errors for panel in panels]) / scale, axis=1)
        open_ = [i for i, panel in enumerate(panels) if panel.high - panel.low > 1e-10 * panel.high and i not in noisy]
        if not np.sum(errors[open_]) > tolerance or len(panels) > most:
            break
        for i in heapq.nlargest(1 + len(panels) // 50, open_, key=errors.__getitem__):
            piece, low, high = panels[i][:3]
            cuts = [low, *(panels[i].corners or [(low + high) / 2]), high]
            parts = [_panel(watched, piece, *cut, earlier) for cut in itertools.pairwise(cuts)]
            most += len(parts) - 2
            worse = not panels[i].corners and np.max(sum(part.errors for part in parts) / scale) > errors[i]
            if worse and _is_graded(low, high) and errors[i] < _ROUGHEST / 10:  # rounding grows towards a singular end
                noisy.add(i)
            else:
                panels[i] = parts[0]
                panels += parts[1:]
    if not np.sum(errors) <= max(_ROUGHEST, tolerance):
        raise Unsupported("the integral of the integrand's derivative doesn't converge")
    stir = sum(end - plain(end) for end in breaks if is_live(end) and np.isfinite(plain(end)))  # zero, but moving
    places = sorted(place for panel in panels for place in panel.places)
    terms, losses, boundaries = [], [], list[Boundary]()
    for switch in sorted(watched.between(places, lambda x: (x + stir,)), key=lambda switch: not switch.jumps):
        try:
            boundary = Boundary(func, switch, stir, min(places[-1] - places[0], 1.0))
            if any(other.holds(boundary.place) for other in boundaries):  # as the two steps of a sign do
                continue
            boundaries.append(boundary)
            terms.append(boundary.term(_cut(watched, panels, boundary.place, earlier), watched.scale))
        except (Unsupported, *OFF_DOMAIN) as error:
            losses.append((switch, reason(error)))
    watched.summarise(start, places)
    total = sum(panel.value for panel in panels) + sum(terms)
    return right_to_order(total, 1) if any(not switch.jumps for switch, _ in losses) else total, sizes[0], losses


def _cut(func: Switches, panels: list[_Panel], x: float, earlier: list[Step]) -> Any:
    """Make two panels meet at `x`, and give the rule's point there, which moves with its limits."""
    for i, (piece, low, high, *_) in enumerate(panels):
        ends = [plain(piece(u or 1e-150)[0]) for u in (low, high)]
        if min(ends) <= x <= max(ends):
            u = _share(piece, x)
            if min(abs(x - end) for end in ends) > 1e-11 * abs(x) and low + 1e-11 < u < high - 1e-11:
                panels[i : i + 1] = [_panel(func, piece, *cut, earlier) for cut in ((low, u), (u, high))]
            return piece(u)[0]
    return x
