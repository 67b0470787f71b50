"""The flat layout of a set of leaves: in order, each in C order, with complex entries as real and imaginary pairs.

A masked entry has the value 0 there, and keeps its own whatever is put in its place.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.forms import Value, like
from diffmagic.core.nests import plain
from diffmagic.core.values import is_array
from diffmagic.model.findings import DiffmagicError
from diffmagic.model.labelled import labels_at
from diffmagic.model.results import ByPath


def entry_name(name: str, index: tuple[int, ...]) -> str:
    return name + labels_at(name).entry(index) if index else name


class Flattening:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = dict(values)
        self.spans: dict[str, slice] = {}
        self.size = 0
        for name, value in values.items():
            shape, dtype, _ = like(value)
            start, self.size = self.size, self.size + math.prod(shape) * (2 if dtype.kind == "c" else 1)
            self.spans[name] = slice(start, self.size)

    def join(self, parts: Mapping[str, Any], leading: tuple[int, ...] = (), traced: bool = False) -> Any:
        """Parts shaped like the leaves, after any `leading` axes, as one real array. A missing part is zeros."""
        pieces, parts = [], parts._entries if isinstance(parts, ByPath) else parts
        module = device.module_of(*parts.values()) if traced else np
        for name, span in self.spans.items():
            part, count = parts.get(name), span.stop - span.start
            if part is None:
                pieces.append(module.zeros((*leading, count)))
                continue
            part = part if traced else device.to_host(part)
            if (mask := labels_at(name).mask) is not None:  # it may hide a NaN
                part = np.where(mask, 0, part)
            if like(self.values[name])[1].kind == "c":
                part = np.stack([np.real(part), np.imag(part)], -1)
            pieces.append(np.reshape(part, (*leading, count)))
        return np.concatenate(pieces, -1).astype(float)

    def check(self, flat: Value) -> np.ndarray:
        flat = np.asarray(device.to_host(plain(flat)), float)
        if flat.shape != (self.size,):
            raise DiffmagicError(f"Expected a flat vector of {self.size} numbers, like x0, but got shape {flat.shape}.")
        return flat

    def split(self, flat: Value, real: bool = False) -> dict[str, Any]:
        """A flat vector as new leaves, with whole numbers as floats. With `real`, each pair becomes its length."""
        flat, parts = self.check(flat), {}
        for name, span in self.spans.items():
            value = self.values[name]
            shape, dtype, module = like(value)
            part = flat[span]
            if dtype.kind == "c":
                part = part[::2] + 1j * part[1::2]
            part = (abs(part) if real else part.astype(dtype)).reshape(shape)
            if (mask := labels_at(name).mask) is not None and not real:
                part = np.where(mask, value, part)
            parts[name] = (
                module.array(part) if is_array(value) else part[()] if isinstance(value, np.generic) else part.item()
            )
        return parts

    def scales(self) -> np.ndarray:
        """For each entry, the size of its leaf's values: their root mean square, or 1 if they are zero."""
        flat, sizes = self.join(self.values), np.ones(self.size)
        for span in self.spans.values():
            if flat[span].any():
                sizes[span] = np.sqrt(np.mean(flat[span] ** 2))
        return sizes

    def shown(self) -> np.ndarray:
        """Which entries of the flat vector are not masked."""
        ones = {name: np.full(np.shape(x), 1 + 1j if np.iscomplexobj(x) else 1) for name, x in self.values.items()}
        return np.asarray(self.join(ones) != 0)

    def marked(self, flags: np.ndarray) -> dict[str, Any]:
        """The leaves with any of these entries of the flat vector, each with a mask of its shape."""
        return {
            name: flags[span].reshape(*np.shape(self.values[name]), -1).any(-1)
            for name, span in self.spans.items()
            if flags[span].any()
        }

    def labels(self) -> list[str]:
        """A name for each entry of the flat vector."""
        names = []
        for name, value in self.values.items():
            for index in np.ndindex(np.shape(value)):
                entry = entry_name(name, index)
                names += [f"{entry}.real", f"{entry}.imag"] if np.iscomplexobj(value) else [entry]
        return names
