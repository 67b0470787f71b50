"""Spectra that are estimated from windowed segments of a signal."""

from typing import Any

import numpy as np
from scipy import signal

from diffmagic.core.op import Unsupported, constant
from diffmagic.dispatch.routing import traced
from diffmagic.rules.scipy._formulas import array, formula_for, padded
from diffmagic.rules.scipy._windows import extended

_BOUNDARIES = {"zeros": "constant", "even": "mirror", "constant": "nearest"}


def _window(window: Any, nperseg: Any, n: int) -> Any:
    if isinstance(window, str | tuple):
        return signal.get_window(constant(window), min(int(256 if nperseg is None else nperseg), n))
    return array(window)


def _transforms(
    x: Any,
    window: Any,
    overlap: Any,
    fs: Any = 1.0,
    nfft: Any = None,
    detrend: Any = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
) -> tuple[Any, Any]:
    """The scaled transform of each segment of the last axis, and how often each frequency counts in a power."""
    fs = constant(fs)  # it also sets the frequencies, which have no formula
    segments = np.lib.stride_tricks.sliding_window_view(x, len(window), -1)[..., :: len(window) - int(overlap), :]
    if detrend:
        segments = traced(signal.detrend)(segments, type=detrend)
    scale = np.sum(window) if scaling == "spectrum" else np.sqrt(fs * np.sum(window**2))
    n = len(window) if nfft is None else int(nfft)
    if not return_onesided or x.dtype.kind == "c":
        return np.fft.fft(segments * (window / scale), n), 1
    return np.fft.rfft(segments * (window / scale), n), np.where(2 * np.arange(n // 2 + 1) % n == 0, 1, 2)


@formula_for(signal.welch, signal.csd)
def welch(
    x: Any,
    y: Any = None,
    window: Any = "hann",
    nperseg: Any = None,
    noverlap: Any = None,
    axis: Any = -1,
    average: str = "mean",
    **options: Any,
) -> Any:
    series = [np.moveaxis(array(each), axis, -1) for each in (x, y) if each is not None]
    if average != "mean" or len({(each.shape[-1], each.dtype.kind) for each in series}) > 1:
        raise Unsupported("its rule needs average='mean', and signals of one length and kind")
    window = _window(window, nperseg, series[0].shape[-1])
    found = [
        _transforms(each, window, len(window) // 2 if noverlap is None else noverlap, **options) for each in series
    ]
    return None, np.moveaxis(np.mean(np.conj(found[0][0]) * found[-1][0], -2) * found[0][1], -1, axis)


@formula_for(signal.periodogram)
def periodogram(x: Any, window: Any = "boxcar", nfft: Any = None, axis: Any = -1, **options: Any) -> Any:
    n: Any = min(array(x).shape[axis], nfft or np.inf)
    x = np.take(array(x), np.arange(n), axis)
    return welch(x, None, "boxcar" if window is None else window, n, 0, axis, nfft=nfft, **options)


@formula_for(signal.spectrogram)
def spectrogram(
    x: Any,
    window: Any = ("tukey", 0.25),
    nperseg: Any = None,
    noverlap: Any = None,
    axis: Any = -1,
    mode: str = "psd",
    **options: Any,
) -> Any:
    x = np.moveaxis(array(x), axis, -1)
    window = _window(window, nperseg, x.shape[-1])
    found, counts = _transforms(x, window, len(window) // 8 if noverlap is None else noverlap, **options)
    found = np.conj(found) * found * counts if mode == "psd" else np.abs(found) if mode == "magnitude" else found
    return None, None, np.moveaxis(found, -1, axis % x.ndim)


@formula_for(signal.stft)
def stft(
    value: Any,
    x: Any,
    window: Any = "hann",
    nperseg: Any = None,
    noverlap: Any = None,
    boundary: Any = "zeros",
    axis: Any = -1,
    **options: Any,
) -> Any:
    x = np.moveaxis(array(x), axis, -1)
    window = _window(window, nperseg, x.shape[-1])
    half = len(window) // 2
    if boundary is not None:
        x = extended(x, [(0, 0)] * (x.ndim - 1) + [(half, half)], _BOUNDARIES.get(boundary, boundary), 0)
    options.pop("padded", None)  # it only sets the number of segments
    options.setdefault("detrend", False)
    options.setdefault("scaling", "spectrum")
    found, _ = _transforms(padded(x, 0, len(window)), window, half if noverlap is None else noverlap, **options)
    return None, None, np.moveaxis(found[..., : len(value[1]), :], -1, axis % x.ndim)
