"""Spectra from windowed segments of a signal. SciPy's own loop over the segments is slow to follow."""

from typing import Any

import numpy as np
from scipy import signal

from diffmagic.core.op import Unsupported, constant
from diffmagic.rules.scipy._following import followed
from diffmagic.rules.scipy._formulas import array, formula_for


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
        segments = followed(signal.detrend)(segments, type=detrend)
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
