"""Convolution, recursive filters, and resampling. SciPy's Python on top of them is followed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import signal

from diffmagic.core.op import Op, constant
from diffmagic.rules.scipy import _design, _spectra  # noqa: F401  (they register their rules)
from diffmagic.rules.scipy._following import follows_scipy
from diffmagic.rules.scipy._formulas import along, array, chosen_axes, cut, formula_for, padded
from diffmagic.rules.scipy._probing import linear
from diffmagic.rules.scipy._windows import convolved, extended, selected, slide

follows_scipy("signal._savitzky_golay", "signal._short_time_fft", "signal._signaltools", "signal._spectral_py")

_BOUNDARIES = {"fill": "constant", "pad": "constant", "symm": "reflect", "symmetric": "reflect", "circular": "wrap"}


def _middle(full: Any, shape: Sequence[int], late: bool = False) -> Any:
    """The central part of an array. If it can't be centred, it lies one entry early, or `late`."""
    for axis, n in enumerate(shape):
        start = (full.shape[axis] - n + late) // 2
        full = cut(full, start, start + n, axis)
    return full


@formula_for(signal.convolve, signal.fftconvolve, signal.oaconvolve)
def convolve(value: Any, in1: Any, in2: Any, mode: str = "full", method: Any = None, axes: Any = None) -> Any:
    a, b = array(in1, 1), array(in2, 1)
    axes = chosen_axes(axes, a.ndim)
    if all(1 in (a.shape[i], b.shape[i]) for i in range(a.ndim) if i not in axes):
        for x, weights in ((a, b), (b, a)):
            if mode == "valid" and np.all(np.greater_equal(x.shape, weights.shape)):
                return slide(x, np.flip(weights))
        return _middle(convolved(a, b), np.shape(value))
    sizes = [a.shape[i] + b.shape[i] - 1 for i in axes]
    return _middle(np.fft.ifftn(np.fft.fftn(a, sizes, axes) * np.fft.fftn(b, sizes, axes), sizes, axes), value.shape)


@formula_for(signal.correlate)
def correlate(value: Any, in1: Any, in2: Any, mode: str = "full", method: Any = None) -> Any:
    return convolve(value, in1, np.conj(np.flip(array(in2))), mode)


def _two_dimensional(func: Any, correlating: bool) -> None:
    @formula_for(func)
    def formula(value: Any, in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Any:
        x, weights = array(in1), np.conj(array(in2)) if correlating else np.flip(array(in2))
        if mode == "valid":
            return convolve(value, x, np.flip(weights), mode)
        x = extended(x, [(m - 1, m - 1) for m in weights.shape], _BOUNDARIES.get(boundary, boundary), fillvalue)
        return _middle(slide(x, weights), value.shape, correlating)


_two_dimensional(signal.convolve2d, False)
_two_dimensional(signal.correlate2d, True)


def _filter_rule(g: Any, out: Any, args: Any, wanted: Sequence[int]) -> list[Any]:
    """A filter's transpose is the same filter, run backwards in time."""
    b, a, x = args
    g = np.flip(g, -1)
    undone = np.flip(_FILTER(np.ones(1, g.dtype), a, g), -1) if wanted[0] < 2 else None

    def lagged(series: Any, count: int) -> Any:
        return np.flip(np.ravel(slide(padded(series, count - 1, 0), undone)))

    return [
        lagged(x, len(b)) if i == 0 else -lagged(out, len(a)) if i == 1 else np.flip(_FILTER(b, a, g), -1)
        for i in wanted
    ]


_FILTER = Op("lfilter", lambda b, a, x: signal.lfilter(b, a, x), joint=_filter_rule)


def _normalised(b: Any, a: Any) -> tuple[Any, Any]:
    b, a = array(b, 1), array(a, 1)
    size = max(len(a), len(b))
    return padded(b / a[0], 0, size - len(b)), padded(a / a[0], 0, size - len(a))


def _from_state(b: Any, a: Any, x: Any, state: Any) -> Any:
    """Filter the last axis. The initial state acts as an input to the recursive part alone."""
    start = padded(state, 0, x.shape[-1] - state.shape[-1])
    return _FILTER(b, a, x) + _FILTER(a[:1], a, start)


@formula_for(signal.lfilter)
def lfilter(b: Any, a: Any, x: Any, axis: Any = -1, zi: Any = None) -> Any:
    x = np.moveaxis(array(x), axis, -1)
    if zi is None:
        return np.moveaxis(_FILTER(array(b, 1), array(a, 1), x), -1, axis)
    (b, a), state = _normalised(b, a), np.moveaxis(array(zi), axis, -1)
    y, order = _from_state(b, a, x, state), len(a) - 1
    # The final state is what b * x - a * y + state has yet to deliver after the last sample.
    due = [convolved(s[..., -order - 1 :], along(c, -1, x.ndim)) for s, c in ((x, b), (y, a))]
    final = (due[0] - due[1])[..., due[0].shape[-1] - order :] + padded(state, -x.shape[-1], x.shape[-1])
    return np.moveaxis(y, -1, axis), np.moveaxis(final, -1, axis)


def _sections(sos: Any) -> list[tuple[Any, Any]]:
    return [(row[:3], row[3:]) for row in array(sos, 2)]


@formula_for(signal.sosfilt)
def sosfilt(sos: Any, x: Any, axis: Any = -1, zi: Any = None) -> Any:
    finals = []
    for i, (b, a) in enumerate(_sections(sos)):
        if zi is None:
            x = lfilter(b, a, x, axis)
        else:
            x, final = lfilter(b, a, x, axis, array(zi)[i])
            finals.append(final)
    return x if zi is None else (x, np.stack(finals))


def _as_x(vector: Any, func: Any, **options: Any) -> Any:
    return func(x=vector, **options)


@formula_for(signal.upfirdn)
def upfirdn(x: Any, axis: Any = -1, **options: Any) -> Any:
    return linear(_as_x, array(x), axis, func=signal.upfirdn, **options)


@formula_for(signal.medfilt)
def medfilt(volume: Any, kernel_size: Any = None) -> Any:
    return selected(lambda ranks: signal.medfilt(ranks, constant(kernel_size)), array(volume), 0)
