"""How much each parameter matters, and which to show when not all fit."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.display.summary import norm
from diffmagic.model.findings import Finding
from diffmagic.model.results import Gradients


def norms(result: Gradients) -> dict[str, float]:
    """Of each gradient that isn't missing."""
    with np.errstate(all="ignore"):
        return _fetched({name: norm(g) for name, g in result._entries.items() if g is not None})


def sensitivities(result: Gradients, names: Iterable[str]) -> dict[str, float]:
    """By how many percent the loss rises when a real scalar rises by one percent of its size.

    The entries of anything else each move by one percent in the direction that raises the loss: sum |g x| / |loss|.
    """
    if np.size(result.value) != 1 or np.iscomplexobj(result.value):
        return {}
    rises = {}
    with np.errstate(all="ignore"):
        for name in names:
            g, x = result._entries[name], result._details.values[name]
            if g is not None:
                module = device.module_of(g)
                if np.ndim(x) and device.module_of(x) is not module:  # as given to a CellFunction
                    x = device.transfer(x, module)
                terms = module.asarray(g if is_real_scalar(x) else abs(g)).astype(float) * abs(x)
                rises[name] = terms.sum()
    loss = abs(device.number(result.value))
    return {name: rise / loss for name, rise in _fetched(rises).items() if loss and math.isfinite(rise / loss)}


def is_real_scalar(value: Any) -> bool:
    return np.ndim(value) == 0 and not np.iscomplexobj(value)


def _fetched(numbers: dict[str, Any]) -> dict[str, float]:
    return dict(zip(numbers, device.fetch(list(numbers.values())), strict=True))


def least_scales(result: Gradients, sizes: Mapping[str, float], shares: Mapping[str, float]) -> dict[str, float]:
    """The least size that a picture draws at full colour, for those gradients that are only rounding error.

    Such a gradient is tiny beside the largest one, and also in percent per percent, which no choice of units changes.
    """
    top = max(filter(math.isfinite, sizes.values()), default=0)
    precisions = {name: float(np.finfo(np.result_type(result._entries[name])).eps) ** 0.75 for name in shares}
    return {name: top for name, tiny in precisions.items() if sizes[name] < tiny * top and abs(shares[name]) < tiny}


def largest(sizes: Mapping[str, float]) -> set[str]:
    """The names with the greatest size, unless all have it."""
    known = {name: size for name, size in sizes.items() if not math.isnan(size)}
    top = max(known.values(), default=0)
    found = {name for name, size in known.items() if size == top}
    return found if len(found) < len(known) else set()


def flagged(findings: Iterable[Finding]) -> set[str]:
    return {name for finding in findings if finding.severity == "warning" for name in finding.params}


def choose(
    names: Sequence[str], most: int, warned: set[str], sizes: Mapping[str, float]
) -> tuple[list[str], list[str]]:
    """The names to show, in their order, and the rest, largest first.

    Warnings go before sizes, except in a third of the places, so that many warnings can't hide the largest.
    """
    ranked = sorted(names, key=lambda name: 0 if math.isnan(size := sizes.get(name, -1)) else -size)
    leading = {name for name in ranked[: math.ceil(most / 3)] if name in sizes}
    chosen = set(sorted(ranked, key=lambda name: (name not in leading, name not in warned))[:most])
    return [name for name in names if name in chosen], [name for name in ranked if name not in chosen]
