import numpy as np
import pytest
from scipy import ndimage

import diffmagic
from tests.rules.tester import check

SCOPE = {"nd": ndimage}
MODES = ["reflect", "constant", "nearest", "mirror", "wrap", "grid-wrap", "grid-constant"]

CASES = """
nd.convolve1d(M, r, 0, origin=1), nd.correlate1d(z, r + 1j, origin=-1)
nd.correlate(M, Z, mode='constant', cval=s)
nd.gaussian_filter(M, s), nd.gaussian_filter(T, (0, t, 0.6), (0, 1, 2), mode=['wrap', 'nearest', 'mirror'])
nd.gaussian_filter1d(M, t, 0, 3, radius=2)
nd.gaussian_laplace(M, s), nd.gaussian_gradient_magnitude(M, 1.0, truncate=2)
nd.uniform_filter(M, (2, 3)), nd.uniform_filter1d(x, 4, origin=1)
nd.laplace(M), nd.sobel(M, 0, mode='constant', cval=1.0), nd.prewitt(T)
(lambda out: (nd.laplace(M, out), out)[1])(np.zeros((3, 4)))
nd.maximum_filter(M, 2), nd.median_filter(M, 3, mode='constant', cval=s), nd.minimum_filter1d(x, 3)
nd.grey_opening(M, (2, 2)), nd.percentile_filter(x, 30, 4)
nd.center_of_mass(np.exp(M))
nd.spline_filter(M), nd.spline_filter1d(x, 4, mode='reflect')
nd.zoom(M, 1.5), nd.zoom(M, (2, 0.5), order=1, mode='nearest', grid_mode=True), nd.zoom(x, 2, order=0)
nd.shift(x, s, order=2), nd.shift(M, 0.3, order=5, prefilter=False, mode='mirror')
nd.affine_transform(M, np.eye(2) + 0.1 * K[:2], v[:2], mode='nearest')
nd.affine_transform(M, np.eye(3)[:2] + 0.1 * B[:2], output_shape=(2, 2), order=1, mode='reflect')
nd.rotate(M, 30 * s), nd.rotate(T, 20.0, (1, 2), False, order=1), nd.rotate(M, 90)
""".strip().splitlines()


@pytest.mark.parametrize("expression", CASES)
def test_rule(expression):
    check(expression, SCOPE)


@pytest.mark.parametrize("mode", MODES)
def test_boundary(mode):
    options = f"mode={mode!r}, cval=0.5"
    filters = f"nd.convolve(M, K, {options}), nd.correlate(M, K, origin=(1, 0), {options})"
    samples = f"nd.shift(M, (s, -t), {options}), nd.map_coordinates(M, 3 * K.T, order=1, {options})"
    check(f"{filters}, {samples}", SCOPE)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", range(6))
def test_large_images_get_the_transpose(mode, order):
    rng = np.random.default_rng(1)
    (image, way), places = rng.normal(size=(2, 90, 20)), rng.uniform(-30, 110, (2, 300))

    def loss(x):
        return np.sum(ndimage.map_coordinates(x, places, order=order, mode=mode) * places[0])

    grads = diffmagic.gradient(lambda: loss(image), {"image": image})
    assert not grads.findings
    np.testing.assert_allclose(np.sum(grads["image"] * way), loss(way), rtol=1e-9)


def test_a_result_that_is_cut_to_whole_numbers_gets_no_formula():
    image, weights = np.arange(12).reshape(3, 4) * 10**9, np.full((2, 2), 0.3)
    grads = diffmagic.gradient(lambda: np.sum(ndimage.convolve(image, weights) * 1.0), {"weights": weights})
    assert any(finding.severity == "warning" for finding in grads.findings)
