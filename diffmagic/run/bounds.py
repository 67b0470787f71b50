"""`--bounds` in the flat layout."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.capture.state.parameters import Parameters
from diffmagic.core import device
from diffmagic.model import paths
from diffmagic.model.findings import DiffmagicError, listed
from diffmagic.model.labelled import labels_at
from diffmagic.model.labels import PLAIN, aligned
from diffmagic.model.paths import Path
from diffmagic.run.flattening import Flattening

Bounds = Sequence[tuple[Path, Any, Any]]


def limits(bounds: Bounds, parameters: Parameters, layout: Flattening) -> tuple[np.ndarray, np.ndarray]:
    """The low and the high end for each entry. A path may name a container, a leaf, or entries of an array."""
    lows, highs = np.full(layout.size, -np.inf), np.full(layout.size, np.inf)
    for path, low, high in bounds:
        node, key = parameters.tree.find(path), ...
        if node is None and (node := parameters.tree.find(path[:-1])) is not None:
            node, key = node if node.leaf else None, path[-1]
        if node is None:
            known = listed(list(parameters.values()), 8)
            raise DiffmagicError(f"--bounds names {paths.spell(path)}, which is not a parameter. They are {known}.")
        for name in (each.leaf for each in node.nodes() if each.leaf in layout.spans):
            value, span = layout.values[str(name)], layout.spans[str(name)]
            labels = labels_at(name or "")
            try:
                at: Any = key if key is ... else labels.position(key)
                entries = np.arange(span.start, span.stop).reshape(*np.shape(value), -1)[
                    (*np.index_exp[at], slice(None))
                ]
            except (LookupError, TypeError) as error:
                raise DiffmagicError(f"--bounds names {paths.spell(path)}, which can't be read: {error}") from None
            labels = labels if key is ... or labels.unit is not None else PLAIN
            given = [aligned(labels, end, "An end of --bounds", paths.spell(path)) for end in (low, high)]
            try:
                for ends, end in zip((lows, highs), given, strict=True):
                    ends[entries] = np.asarray(device.to_host(end), float)[..., None]
            except (ValueError, TypeError):
                shape = entries.shape[:-1]
                raise DiffmagicError(
                    f"The ends of --bounds for {paths.spell(path)} must be real numbers that suit its shape, {shape}."
                ) from None
            if not np.all(lows[entries] <= highs[entries]):
                raise DiffmagicError(f"--bounds for {paths.spell(path)} has a low end above its high one, or a NaN.")
    return lows, highs
