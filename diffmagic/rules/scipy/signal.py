"""Convolution, recursive filters, and resampling."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import signal

from diffmagic.core.op import Op, Unsupported, constant
from diffmagic.dispatch.registry import implements
from diffmagic.dispatch.routing import traced
from diffmagic.rules.scipy import _design, _spectra  # noqa: F401  (they register their rules)
from diffmagic.rules.scipy._formulas import along, array, chosen_axes, cut, formula_for, padded
from diffmagic.rules.scipy._probing import linear
from diffmagic.rules.scipy._windows import convolved, extended, selected, slide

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


@formula_for(signal.lfilter_zi)
def lfilter_zi(b: Any, a: Any) -> Any:
    b, a = _normalised(b, a)
    return np.flip(np.cumsum(np.flip(b - a * np.sum(b) / np.sum(a))))[1:]


def _both_ways(stages: list[tuple[Any, Any]], x: Any, axis: Any, padtype: Any, padlen: Any) -> Any:
    """Filter forwards and then backwards, each time from the steady state for the first sample."""
    x, edge = np.moveaxis(array(x), axis, -1), constant(padlen) if padtype else 0
    n = x.shape[-1]
    y = extended(x, [(0, 0)] * (x.ndim - 1) + [(edge, edge)], "nearest" if padtype == "constant" else "mirror", 0)
    if padtype == "odd":
        y = np.concatenate([2 * x[..., :1] - y[..., :edge], x, 2 * x[..., -1:] - y[..., edge + n :]], -1)
    for _ in range(2):
        level = y[..., :1]
        for b, a in stages:
            y = _from_state(*_normalised(b, a), y, level * lfilter_zi(b, a))
            level = level * np.sum(b) / np.sum(a)
        y = np.flip(y, -1)
    return np.moveaxis(y[..., edge : edge + n], -1, axis)


@formula_for(signal.filtfilt)
def filtfilt(
    b: Any,
    a: Any,
    x: Any,
    axis: Any = -1,
    padtype: Any = "odd",
    padlen: Any = None,
    method: str = "pad",
    irlen: Any = None,
) -> Any:
    b, a = array(b, 1), array(a, 1)
    if method != "pad":
        return linear(_as_x, array(x), axis, func=signal.filtfilt, b=b, a=a, method=method, irlen=irlen)
    return _both_ways([(b, a)], x, axis, padtype, 3 * max(len(a), len(b)) if padlen is None else padlen)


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


@formula_for(signal.sosfilt_zi)
def sosfilt_zi(sos: Any) -> Any:
    level, states = 1, []
    for b, a in _sections(sos):
        states.append(level * lfilter_zi(b, a))
        level = level * np.sum(b) / np.sum(a)
    return np.stack(states)


@formula_for(signal.sosfiltfilt)
def sosfiltfilt(sos: Any, x: Any, axis: Any = -1, padtype: Any = "odd", padlen: Any = None) -> Any:
    sos = array(sos, 2)
    if padlen is None:
        padlen = 3 * (2 * len(sos) + 1 - constant(np.sum(sos[:, 2::3] == 0, 0)).min())
    return _both_ways(_sections(sos), x, axis, padtype, padlen)


def _response(value: Any, stages: list[tuple[Any, Any]], worN: Any, fs: Any) -> Any:
    delay, response = np.exp(-2j * np.pi * value[0] / constant((worN, fs))[1]), 1
    for b, a in stages:
        if b.ndim > 1 or a.ndim > 1:
            raise Unsupported
        response = response * (delay[:, None] ** np.arange(len(b)) @ b) / (delay[:, None] ** np.arange(len(a)) @ a)
    return None, response


@formula_for(signal.freqz)
def freqz(
    value: Any,
    b: Any,
    a: Any = 1,
    worN: Any = 512,
    whole: bool = False,
    fs: Any = 2 * np.pi,
    include_nyquist: bool = False,
) -> Any:
    return _response(value, [(array(b, 1), array(a, 1))], worN, fs)


@formula_for(getattr(signal, "freqz_sos", signal.sosfreqz))
def freqz_sos(value: Any, sos: Any, worN: Any = 512, whole: bool = False, fs: Any = 2 * np.pi) -> Any:
    return _response(value, _sections(sos), worN, fs)


if hasattr(signal, "freqz_sos"):  # then the older name only forwards its arguments
    implements(signal.sosfreqz)(traced(signal.freqz_sos))


def _as_x(vector: Any, func: Any, **options: Any) -> Any:
    return func(x=vector, **options)


@formula_for(signal.savgol_filter)
def savgol_filter(x: Any, axis: Any = -1, mode: str = "interp", cval: Any = 0.0, **options: Any) -> Any:
    x, weights = np.moveaxis(array(x), axis, -1), signal.savgol_coeffs(**constant(options))
    m, half = len(weights), len(weights) // 2
    widths = [(0, 0)] * (x.ndim - 1) + [(m - 1 - half, half)]
    y = slide(extended(x, widths, "nearest" if mode == "interp" else mode, cval), along(weights[::-1], -1, x.ndim))
    if mode == "interp":
        first, last = (linear(signal.savgol_filter, end, -1, **options) for end in (x[..., :m], x[..., -m:]))
        y = np.concatenate([first[..., :half], y[..., half : y.shape[-1] - half], last[..., m - half :]], -1)
    return np.moveaxis(y, -1, axis)


@formula_for(signal.decimate)
def decimate(x: Any, q: Any, n: Any = None, ftype: Any = "iir", axis: Any = -1, zero_phase: bool = True) -> Any:
    x, (q, n) = array(x), constant((q, n))
    if ftype != "iir":
        return linear(signal.decimate, x, axis, q=q, n=n, ftype=ftype, zero_phase=zero_phase)
    sos = signal.cheby1(8 if n is None else n, 0.05, 0.8 / q, output="sos")
    return np.take((sosfiltfilt if zero_phase else sosfilt)(sos, x, axis), np.arange(0, x.shape[axis], q), axis)


@formula_for(signal.resample_poly)
def resample_poly(x: Any, axis: Any = 0, **options: Any) -> Any:
    return linear(signal.resample_poly, array(x), axis, **options)


@formula_for(signal.upfirdn)
def upfirdn(x: Any, axis: Any = -1, **options: Any) -> Any:
    return linear(_as_x, array(x), axis, func=signal.upfirdn, **options)


@formula_for(signal.medfilt)
def medfilt(volume: Any, kernel_size: Any = None) -> Any:
    return selected(lambda ranks: signal.medfilt(ranks, constant(kernel_size)), array(volume), 0)


@formula_for(signal.detrend)
def detrend(data: Any, axis: Any = -1, type: str = "linear", bp: Any = 0) -> Any:
    x = np.moveaxis(array(data), axis, -1)
    sloped, n = type in ("linear", "l"), x.shape[-1]
    edges, parts = np.unique(np.r_[0, constant(bp) if sloped else 0, n]), []
    for start, stop in itertools.pairwise(edges):
        part, ramp = x[..., start:stop], np.linspace(-1, 1, stop - start)
        part = part - np.mean(part, -1, keepdims=True)
        parts.append(part - (part @ ramp)[..., None] * (ramp / (ramp @ ramp)) if sloped else part)
    return np.moveaxis(np.concatenate(parts, -1), -1, axis)


@formula_for(signal.hilbert)
def hilbert(value: Any, x: Any, N: Any = None, axis: Any = -1) -> Any:
    n = value.shape[axis]
    k = np.arange(n)
    gains = 1.0 + np.sign(k) * np.sign(n - 2 * k)  # 2 at positive frequencies and 0 at negative ones
    return np.fft.ifft(np.fft.fft(array(x), n, axis) * along(gains, axis, value.ndim), axis=axis)


@formula_for(signal.resample)
def resample(x: Any, num: Any, t: Any = None, axis: Any = 0) -> Any:
    """Keep the frequencies that both lengths have. An unpaired highest one is split in two, or two are joined."""
    spectrum, num = np.fft.fft(np.moveaxis(array(x), axis, -1)), int(num)
    n = spectrum.shape[-1]
    half = min(n, num) // 2
    k = np.arange(-half, half + 1)
    kept = spectrum[..., k] * np.where(2 * abs(k) == n, 0.5, 1) * (num / n)
    new = padded(kept[..., half:], 0, num - half - 1) + padded(kept[..., :half], num - half, 0)
    y = np.moveaxis(np.fft.ifft(new), -1, axis)
    return y if t is None else (y, t[0] + (t[1] - t[0]) * np.arange(num) * (n / num))
