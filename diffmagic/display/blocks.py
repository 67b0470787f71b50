"""Many entries as few, in such a way that no spike, infinity or NaN is lost."""

import math
from typing import Any

import numpy as np

from diffmagic.core import device


def drawn_axes(shape: tuple[int, ...]) -> list[int]:
    """The one or two longest axes, in their order."""
    longest = sorted(range(len(shape)), key=lambda axis: (shape[axis], axis))[-2:]
    return sorted(axis for axis in longest if shape[axis] > 1)


def extremes(array: Any, most: int) -> Any:
    """The entry farthest from zero in each block, with up to `most` blocks along each of the `drawn_axes`."""
    module = device.module_of(array)
    others = tuple(set(range(array.ndim)).difference(drawn_axes(array.shape)))
    ends = []
    for reduce in (module.min, module.max):
        end = reduce(array, axis=others) if others else array
        for _ in range(end.ndim):
            length = math.ceil(len(end) / most)
            whole = len(end) // length * length
            parts = [reduce(end[:whole].reshape(-1, length, *end.shape[1:]), axis=1)]
            parts += [reduce(end[whole:], axis=0, keepdims=True)] if whole < len(end) else []
            end = module.concatenate(parts).T
        ends.append(end)
    low, high = ends
    return module.where(-low > high, low, high)


def outline(values: np.ndarray, most: int) -> np.ndarray:
    """Indices that keep the look of a long series: its ends, and the least and greatest entry of each stretch."""
    if len(values) <= most:
        return np.arange(len(values))
    edges = np.linspace(0, len(values), most // 2 + 1).astype(int)
    stretches = zip(edges, np.split(values, edges[1:-1]), strict=False)
    return np.unique([0, len(values) - 1, *(at + i for at, part in stretches for i in (part.argmin(), part.argmax()))])
