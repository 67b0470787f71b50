"""Piecewise functions tell a quadrature where their pieces meet, which it would take many halvings to find."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from diffmagic.core.nests import plain

Lookup = tuple[Any, float]  # the edges of the pieces, and the point that was looked up among them
_listeners: list[list[Lookup]] = []


def note_lookup(edges: Any, x: Any) -> None:
    if _listeners and np.size(plain(x)) == 1:
        _listeners[-1].append((plain(edges), np.ravel(plain(x))[0]))


@contextlib.contextmanager
def lookups() -> Iterator[list[Lookup]]:
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


def corners(places: Any, seen: list[Lookup]) -> list[float]:
    """Where a function changes piece between `places`, given its lookups at one place after another.

    Only a lookup whose point is a smooth function of the place counts.
    """
    count, uneven = divmod(len(seen), len(places))
    found: list[Any] = []
    for i in range(0 if uneven else count):
        edges, points = seen[i][0], np.array([point for _, point in seen[i::count]], float)
        crossed = edges[(edges > np.min(points)) & (edges < np.max(points))]
        if len(crossed) and np.isfinite(slack := 1e-10 * np.ptp(points)):
            curve = np.polynomial.Chebyshev.fit(places, points, len(places) // 2).trim(slack)
            if np.max(abs(curve(places) - points)) < 100 * slack:
                found += [root.real for edge in crossed for root in (curve - edge).roots() if root.imag == 0]
    return sorted({round(float(place), 14) for place in found if np.min(places) < place < np.max(places)})
