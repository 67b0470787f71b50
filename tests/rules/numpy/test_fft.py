import numpy as np
import pytest

from tests.rules.tester import check


@pytest.mark.parametrize(
    "expression",
    [
        "fft.fft(z, norm='ortho')",
        "fft.fft(x, 8)",
        "fft.fft(a=M, n=2, axis=0)",
        "fft.fft([s, t, 1.0])",
        "fft.ifft(z, n=8, norm='forward')",
        "fft.fft2(T, s=(4, 3))",
        "fft.ifft2(Z)",
        "fft.fftn(T, (3, -1), (2, 0))",
        "fft.ifftn(T)",
        "fft.rfft(v)",
        "fft.rfft(x, 9, norm='forward')",
        "fft.rfft(M, n=2, axis=0)",
        "fft.rfft2(M, (-1, -1))",
        "fft.rfftn(T, axes=(2, 1))",
        "fft.irfft(z)",
        "fft.irfft(z, 5, norm='ortho')",
        "fft.irfft(z, n=15, norm='forward')",
        "fft.irfft(M, axis=0)",
        "fft.irfft2(Z, (4, 5))",
        "fft.irfftn(Z, axes=(1, 0))",
        "fft.hfft(z, 8)",
        "fft.hfft(z, 7, norm='forward')",
        "fft.ihfft(x, norm='ortho')",
        "fft.ihfft(x, 5)",
        "fft.fft(z, out=np.zeros(6, complex))",
        "fft.fftfreq(6, d=s)",
        "fft.rfftfreq(5, s)",
    ],
)
def test_rule(expression):
    check(expression, {"fft": np.fft})


def test_axis_given_twice_falls_to_finite_differences():
    check("np.fft.fft2(M, axes=(0, 0))", numeric=True, order=1)
