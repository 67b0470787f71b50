import numpy as np
import pytest
from scipy import signal

import diffmagic
from tests.rules.tester import check

SCOPE = {
    "sg": signal,
    "mix": np.random.default_rng(0).normal(size=(40, 6)),
    "low": signal.butter(2, 0.3),
    "sos": signal.butter(3, 0.3, output="sos"),
}

CASES = """
sg.convolve(x, v), sg.convolve(v, x, 'same'), sg.convolve(x, r, 'same'), sg.convolve(v, x, 'valid')
sg.correlate(z, r + 1j), sg.correlate(x, r, 'same'), sg.correlate(r, x, 'same'), sg.correlate(v, z, 'valid', 'fft')
sg.convolve(T, Q, 'same'), sg.correlate(T, Q, 'valid')
sg.fftconvolve(M, K, 'same'), sg.oaconvolve(x, v)
sg.fftconvolve(M, A, 'valid', axes=1), sg.fftconvolve(M, v[None], 'same', axes=-1)
sg.convolve2d(M, K), sg.convolve2d(M, K, 'same', 'wrap'), sg.convolve2d(A, M, 'valid')
sg.correlate2d(M, K, 'same', 'symm'), sg.correlate2d(M, Z, fillvalue=s), sg.correlate2d(A, M, 'valid')
sg.lfilter(v, [t, s, 0.2], x)
sg.lfilter(r, 1, M, axis=0), sg.lfilter([1], [1, -s], T)
sg.lfilter(z[:2], [2, z[2]], x)
sg.lfilter(v, [t, s], x, zi=w[:2])
sg.lfilter(x, [t, s], M, 0, np.outer(y[:5], r))
sg.lfilter_zi(v, [t, s]), sg.sosfilt_zi(sos + 0.1 * x * (np.arange(6) != 3))
sg.filtfilt(v, [t, s], mix @ x)
sg.filtfilt(*low, M, padtype='even', padlen=2), sg.filtfilt(*low, M, 0, None), sg.filtfilt(*low, x, -1, 'constant', 3)
sg.filtfilt(*low, mix @ x, method='gust')
sg.sosfilt(sos + 0.1 * y * (np.arange(6) != 3), x)
sg.sosfilt(sos, x, zi=K[:2])
sg.sosfiltfilt(sos, mix @ x)
sg.freqz(v, [t, s], 5)[1], sg.freqz(v, worN=[1.0, 2.0], fs=10)[1], sg.sosfreqz(sos + x * (np.arange(6) < 3), 4)[1]
sg.savgol_filter(mix @ x, 7, 2), sg.savgol_filter(M, 3, 2, 1, 0.5, 0, 'constant', 2.0)
sg.savgol_filter(mix @ x, 6, 3, 1), sg.savgol_filter(x, 4, 2, mode='wrap')
sg.decimate(mix @ x, 2), sg.decimate(mix @ x, 3, ftype='fir')
sg.resample_poly(M, 3, 2, axis=1), sg.upfirdn([1, 2, 3], x, 2, 3)
sg.medfilt(x), sg.medfilt(M, (1, 3))
sg.detrend(x), sg.detrend(M, 0, 'constant'), sg.detrend(mix @ x, bp=[10, 25])
sg.welch(mix @ x, 2.0, nperseg=8)[1], sg.welch(M, 1, [1, 2, 1], nfft=5, detrend='linear', scaling='spectrum', axis=0)[1]
sg.periodogram(x, 3.0)[1], sg.periodogram(z, window='hann', nfft=4, return_onesided=False)[1]
sg.csd(mix @ x, mix @ y, nperseg=9, noverlap=2)[1], sg.spectrogram(mix @ x, nperseg=16)[2]
sg.stft(mix @ x, nperseg=12)[2], sg.stft(M, 2, nperseg=2, boundary='even', axis=0, scaling='psd')[2]
sg.wiener(x, 3), sg.coherence(mix @ x, mix @ y, nperseg=8)[1]
sg.hilbert(x), sg.hilbert(M, 5, 0)
sg.resample(x, 4), sg.resample(x, 9), sg.resample(M, 6), sg.resample(z, 6), sg.resample(z, 4), sg.resample(x, 3, p)
""".strip().splitlines()


@pytest.mark.parametrize("expression", CASES)
def test_rule(expression):
    check(expression, SCOPE)


def test_a_sampling_rate_that_moves_gets_finite_differences():
    check("sg.periodogram(x, t, scaling='spectrum')", SCOPE, numeric=True, order=1)


@pytest.mark.parametrize(
    "linear",
    [
        lambda x: signal.savgol_filter(x, 31, 3),
        lambda x: signal.upfirdn([1, 2, 3, 4], x, 3, 2, mode="wrap"),
        lambda x: signal.resample_poly(x, 2, 3),
        lambda x: signal.decimate(x, 2),
        lambda x: signal.convolve(x, np.hanning(500), "same"),
        lambda x: signal.convolve(x, [1.0, -2.0, 3.0, 0.5]),
        lambda x: signal.convolve(x, [1e-20, 2e-20]),
    ],
)
def test_long_inputs_get_the_transpose(linear):
    rng = np.random.default_rng(1)
    x, way = rng.normal(size=(2, 5003))
    weights = rng.normal(size=len(linear(x)))
    grads = diffmagic.gradient(lambda: weights @ linear(x), {"x": x})
    assert not grads.findings
    np.testing.assert_allclose(grads["x"] @ way, weights @ linear(way), rtol=1e-9)
