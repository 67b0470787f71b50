"""Numbers and arrays in a few characters. Arrays are summarised where they live, and fetched together."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.display.parts import Picture, Text

_SHOWN_WHOLE = 4
_BARS, _CELLS = 32, 16


def number(value: Any, digits: int = 4) -> str:
    value = np.asarray(device.to_host(value)).item()
    if isinstance(value, complex):
        return f"{value.real + 0:.{digits}g}{value.imag + 0:+.{digits}g}j"
    return str(value) if isinstance(value, int) and abs(value) < 10**9 else f"{value + 0:.{digits}g}"


def shape_of(value: Any) -> str:
    shape, dtype = np.shape(value), np.result_type(value)
    text = "×".join(map(str, shape)) if len(shape) != 1 else f"({shape[0]},)"
    return f"{text or 'scalar'}{'' if dtype in (float, int) else ' ' + dtype.name}"


def _sample(array: Any) -> Any:
    """Evenly spaced entries of an array, as one or two axes."""
    array = array.squeeze()
    while array.ndim > 2:
        array = array[len(array) // 2]
    most = _BARS if array.ndim == 1 else _CELLS
    return array[tuple(slice(None, None, math.ceil(n / most)) for n in array.shape)]


def summaries(values: Sequence[Any], gradient: bool = False) -> list[Text]:
    """A tiny array in full; a larger one by its range, with its norm and a picture if it is a `gradient`."""
    blocks, shapes = [], []
    with np.errstate(all="ignore"):
        for value in values:
            module = device.module_of(value)
            array = module.asarray(value)
            if array.size <= _SHOWN_WHOLE:
                numbers, shape = [array.real.ravel(), array.imag.ravel()], array.shape
            else:
                sizes = abs(array) if array.dtype.kind == "c" else array
                low, high = sizes.min().astype(float), sizes.max().astype(float)
                scale = module.maximum(module.maximum(abs(low), abs(high)), 1e-300)
                norm = scale * module.sqrt(((sizes / scale) ** 2).sum()) if gradient else scale
                sample = _sample(sizes)
                numbers, shape = [module.stack([low, high, norm.astype(float)]), sample.ravel()], sample.shape
            blocks.append(module.concatenate([part.astype(float) for part in numbers]))
            shapes.append(shape)
    return [_text(*each, gradient) for each in zip(values, device.fetch_all(blocks), shapes, strict=True)]


def _text(value: Any, block: np.ndarray, shape: tuple[int, ...], gradient: bool) -> Text:
    size, kind = np.size(value), np.result_type(value).kind
    if size <= _SHOWN_WHOLE:
        entries = (
            block[:size] + 1j * block[size:] if kind == "c" else block[:size].astype(int if kind in "iu" else float)
        )
        return Text(_nested(entries.reshape(shape), 4 if shape else 6))
    low, high, norm = block[:3]
    span = f"{'|z| ' if kind == 'c' else ''}{number(low, 3)} … {number(high, 3)}"
    if np.isnan(low):
        span = "has NaN"
    elif gradient:
        span = f"norm {number(np.inf if np.isnan(norm) else norm, 3)}, {span}"
    return Text(span, picture=Picture(block[3:].reshape(shape)) if gradient else None)


def _nested(entries: np.ndarray, digits: int) -> str:
    return f"[{', '.join(_nested(part, digits) for part in entries)}]" if entries.ndim else number(entries, digits)
