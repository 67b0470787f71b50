"""Numbers and arrays in a few characters. Arrays are summarised where they live, and fetched together."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.display.blocks import drawn_axes, extremes
from diffmagic.display.parts import Picture, Text

_SHOWN_WHOLE = 4
_BARS, _CELLS = 32, 16


def number(value: Any, digits: int = 4) -> str:
    value = np.asarray(device.to_host(value)).item()
    if isinstance(value, complex):
        return f"{value.real + 0:.{digits}g}{value.imag + 0:+.{digits}g}j"
    return str(value) if isinstance(value, int) and abs(value) < 10**9 else f"{value + 0:.{digits}g}"


def shortened(name: str, most: int) -> str:
    end = most // 2 - 2
    return name if len(name) <= most else f"{name[:end]}…{name[-end:]}"


def unit_text(unit: Any) -> str:
    """With symbols in place of names, in the package's own notation."""
    if unit is None:
        return ""
    return shortened(unit.to_string() if hasattr(unit, "to_string") else f"{unit:~P}", 40)


def shape_of(value: Any) -> str:
    shape, dtype = np.shape(value), np.result_type(value)
    text = "×".join(map(str, shape)) if len(shape) != 1 else f"({shape[0]},)"
    return f"{text or 'scalar'}{'' if dtype in (float, int) else ' ' + dtype.name}"


def norm(value: Any) -> Any:
    """The root of the sum of squares, without overflow, as a scalar on the value's device."""
    if np.ndim(value) == 0:
        return abs(value)
    module, sizes = device.module_of(value), abs(value)
    if not sizes.size:
        return 0.0
    top = sizes.max().astype(float)
    return module.where(module.isfinite(top) & (top > 0), top * module.sqrt(((sizes / top) ** 2).sum()), top)


def summaries(values: Sequence[Any], gradient: bool = False) -> list[Text]:
    """A tiny array in full. A larger one by its range, or if it is a `gradient` by its norm, peak and picture."""
    blocks, shapes = [], []
    with np.errstate(all="ignore"):
        for value in values:
            module = device.module_of(value)
            array = module.asarray(value)
            shape, sizes = array.shape, abs(array) if array.dtype.kind == "c" else array
            if array.size <= _SHOWN_WHOLE:
                numbers = [array.real, array.imag]
            elif gradient:
                picture = extremes(sizes, _BARS if len(drawn_axes(shape)) == 1 else _CELLS)
                at = abs(sizes).argmax()
                numbers, shape = [norm(sizes), sizes.ravel()[at], at, picture], picture.shape
            else:
                numbers = [sizes.min(), sizes.max()]
            blocks.append(module.concatenate([part.ravel().astype(float) for part in numbers]))
            shapes.append(shape)
    return [_text(*each, gradient) for each in zip(values, device.fetch_all(blocks), shapes, strict=True)]


def _text(value: Any, block: np.ndarray, shape: tuple[int, ...], gradient: bool) -> Text:
    size, kind = np.size(value), np.result_type(value).kind
    if size <= _SHOWN_WHOLE:
        entries = (
            block[:size] + 1j * block[size:] if kind == "c" else block[:size].astype(int if kind in "iu" else float)
        )
        return Text(_nested(entries.reshape(shape), 4 if shape else 6))
    modulus = "|z| " if kind == "c" else ""
    if not gradient:
        return Text("has NaN" if np.isnan(block[0]) else f"{modulus}{number(block[0], 3)} … {number(block[1], 3)}")
    length, peak, at = block[:3]
    where = f" at [{','.join(map(str, np.unravel_index(int(at), np.shape(value))))}]" if length else ""
    text = "has NaN" if np.isnan(length) else f"norm {number(length, 3)}, peak {modulus}{number(peak, 3)}"
    return Text(text + where, picture=Picture(block[3:].reshape(shape)))


def _nested(entries: np.ndarray, digits: int) -> str:
    return f"[{', '.join(_nested(part, digits) for part in entries)}]" if entries.ndim else number(entries, digits)
