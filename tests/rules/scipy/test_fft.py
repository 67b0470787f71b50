import numpy as np
import pytest
from scipy import fft

import diffmagic
from tests.rules.tester import check


@pytest.mark.parametrize(
    "expression",
    [
        "fft.fft(z, 8, overwrite_x=True, workers=1)",
        "fft.ifft2(x=Z, norm='ortho')",
        "fft.rfftn(T, 5)",
        "fft.irfft(z, 9)",
        "fft.hfft2(Z, (2, 5))",
        "fft.ihfftn(T, axes=(2, 0), norm='forward')",
        "fft.fftshift(M) + fft.ifftshift(N, 1)",
        "fft.rfftfreq(6, s)",
        "fft.dct(z, overwrite_x=True)",
        "fft.idct(M, 2, 5, 0, 'ortho')",
        "fft.dctn(T, s=(2, 5))",
        "fft.idstn(M, 3, axes=0)",
    ],
)
def test_rule(expression):
    check(expression, {"fft": fft})


@pytest.mark.parametrize("name", ["dct", "idct", "dst", "idst"])
@pytest.mark.parametrize("kind", [1, 2, 3, 4])
@pytest.mark.parametrize("options", [{}, {"norm": "ortho"}, {"norm": "forward", "orthogonalize": True}])
def test_real_transform_has_its_own_matrix_as_jacobian(name, kind, options):
    transform = getattr(fft, name)
    found = diffmagic.jacobian(lambda x: transform(x, kind, **options))(np.ones(5))
    np.testing.assert_allclose(found, transform(np.eye(5), kind, axis=0, **options), atol=1e-14)
