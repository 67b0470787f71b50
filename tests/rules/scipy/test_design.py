import numpy as np
import pytest
from scipy import signal

import diffmagic
from tests.rules.tester import INPUTS, check

# With `s0` and `x1`, a difference that moves is exactly zero.
SCOPE = {"sg": signal, "times": np.linspace(0, 2, 6), "s0": INPUTS["s"], "x1": INPUTS["x"].copy()}

CASES = """
sg.lfilter(*sg.butter(2, s / 2), x), sg.butter(2, [s, t], 'band', fs=10, output='sos')
sg.cheby1(2, t, s / 2), sg.cheby2(2, 20 * t, s, 'high', True), sg.bessel(2, s, fs=t), sg.ellip(2, 1, 40, s / 2)
sg.iirnotch(s, t, 10), sg.iirpeak(s, 10 * t), sg.firwin(5, [s, t], pass_zero=False, fs=10, window=('kaiser', t))
sg.bilinear(v[:2], w, t), sg.tf2ss(v, r), sg.zpk2tf([s], [-t, -1], t)
sg.ss2tf([[0, 1], [s - s0, 0]], [[0], [1]], [1, 0], 0)
sg.freqs(v, r, p), sg.freqz(v, r, p), sg.group_delay((v, r), 4)
sg.step(sg.TransferFunction([s, t], [1, t, s]), T=times), sg.bode(([s], [1, t, 1]), p)
sg.lsim(sg.StateSpace(A, c, v, s), x - x1, times, w)
sg.cont2discrete(([s], [1, t]), s), sg.dlsim(([s], [1, t / 4], 0.1), x)
""".strip().splitlines()


@pytest.mark.parametrize("expression", CASES)
def test_followed(expression):
    check(expression, SCOPE, order=1, single=False)


@pytest.mark.filterwarnings("ignore")
def test_a_leading_coefficient_that_is_dropped_is_reported():
    gains = np.array([0.0, 2.0, 1.0])
    grads = diffmagic.gradient(lambda: signal.bode((gains, [1, 2, 3, 1]), [1.0, 2.0])[1].sum(), {"gains": gains})
    assert [(f.kind, f.severity) for f in grads.findings] == [("kink", "warning")]
