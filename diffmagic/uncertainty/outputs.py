"""A cell's result as one flat vector, and flat vectors in that result's structure."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.nests import plain
from diffmagic.dispatch.routing import dispatch
from diffmagic.model import paths
from diffmagic.model.findings import DiffmagicError
from diffmagic.model.labelled import Relabel
from diffmagic.model.labels import is_table, labels_of
from diffmagic.model.uncertainty import Output
from diffmagic.run.evaluate import as_result

Builder = Callable[[np.ndarray, Relabel | None], Any]
_DEEPEST = 20


class Outputs:
    """Takes a traced or a plain result apart. `flat` is its vector, and `build` goes the other way."""

    def __init__(self, result: Any) -> None:
        self.parts: list[Output] = []
        self.eps = float(np.finfo(float).eps)  # of the coarsest part
        self._pieces: list[Any] = []
        self.build = self._visit(result, ())
        if not self.parts or not self.parts[-1].span.stop:
            raise DiffmagicError("The result is empty. End the cell with a number, an array, or a dict of them.")
        self.flat = dispatch(np.concatenate, (self._pieces,), {}) if self._pieces[1:] else self._pieces[0]
        self._pieces = []

    def _visit(self, value: Any, keys: tuple[Any, ...]) -> Builder:
        if len(keys) > _DEEPEST:
            raise DiffmagicError(f"The result is nested more than {_DEEPEST} levels deep, or holds itself.")
        if isinstance(value, Mapping):
            named = {key: self._visit(item, (*keys, key)) for key, item in value.items()}
            return lambda flat, relabel: {key: build(flat, relabel) for key, build in named.items()}
        if isinstance(value, tuple) or (isinstance(value, list) and not all(map(np.isscalar, plain(value)))):
            fields = getattr(value, "_fields", None)
            items = [self._visit(item, (*keys, fields[i] if fields else i)) for i, item in enumerate(value)]
            make: Any = type(value)._make if fields else list if isinstance(value, list) else tuple  # type: ignore[union-attr]
            return lambda flat, relabel: make(build(flat, relabel) for build in items)
        return self._part(value, keys)

    def _part(self, value: Any, keys: tuple[Any, ...]) -> Builder:
        top = keys[:1] if keys and isinstance(keys[0], str) else ("result", *keys[:1])
        name, raw = paths.spell((*top, *keys[1:])), plain(value)
        try:
            numbers = as_result(value)
        except DiffmagicError:
            raise DiffmagicError(_unsuitable(raw, name if keys else "it")) from None
        shape, start = np.shape(plain(numbers)), self.parts[-1].span.stop if self.parts else 0
        span = slice(start, start + math.prod(shape))
        dtype = np.result_type(plain(numbers))
        self.eps = max(self.eps, float(np.finfo(dtype).eps) if dtype.kind == "f" else 0)
        labels = labels_of(raw)
        if labels.mask is not None:  # a NaN under a mask is no fault
            numbers = dispatch(np.where, (labels.mask & ~np.isfinite(plain(numbers)), 0.0, numbers), {})
        self._pieces.append(dispatch(np.ravel, (numbers,), {}))
        index = raw.index if is_table(raw) and len(shape) == 1 else None
        self.parts.append(Output(name, span, shape, index, labels.unit))

        def build(flat: np.ndarray, relabel: Relabel | None) -> Any:
            entries = flat[span].reshape(shape).copy() if shape else float(flat[start])
            return (labels if relabel is None else relabel(labels)).on(entries)

        return build


def on_host(flat: Any) -> np.ndarray:
    return np.array(device.to_host(plain(flat)), float)


def _unsuitable(value: Any, name: str) -> str:
    if isinstance(value, complex) or getattr(getattr(value, "dtype", None), "kind", "") == "c":
        return f"The result must be real, but {name} is complex. Give its parts, as in {{'re': z.real, 'im': z.imag}}."
    what = "None" if value is None else f"a {type(value).__name__}"
    advice = " Does a function lack its `return`, or is the last line a print?" if value is None else ""
    return f"The result must be a number, an array, or a dict or tuple of them, but {name} is {what}.{advice}"
