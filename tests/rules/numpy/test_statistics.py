import numpy as np
import pytest

import diffmagic
from tests.rules.tester import check


@pytest.mark.parametrize(
    "expression",
    [
        "np.nansum(x + holes) + np.nanprod(y + holes)",
        "np.nansum(np.where(mask2, M, np.nan), axis=1, keepdims=True)",
        "np.nancumsum(x + holes) + np.nancumprod(y + holes)",
        "np.nanmax(x + holes) * np.nanmin(y + holes, initial=s)",
        "np.nanmean(T, (0, 2), keepdims=True)",
        "np.nanmean(z + holes, where=k > 0)",
        "np.nanmean(np.stack([x, y]) + holes, 0)[mask]",
        "np.nanvar(x + holes, ddof=1)",
        "np.nanstd(np.where(mask2, M, np.nan), 1, keepdims=True)",
        "np.average(M, 0, returned=True)",
        "np.average(z, weights=p)",
        "np.average(k, weights=p, returned=True)",
        "np.average(M, axis=0, weights=p[:3], keepdims=True, returned=True)",
        "np.average(T, axis=(2, 0), weights=K**2)",
        "np.average([s, t], weights=[1, 3])",
        "np.median(x)",
        "np.median(T, (0, 1), keepdims=True)",
        "np.median(M, axis=0, overwrite_input=False)",
        "np.median([s, t, np.inf])",
        "np.nanmedian(np.where(mask2, M, np.nan), axis=1)",
        "np.percentile(T, [[0, 30], [50, 100]], axis=1, keepdims=True)",
        "np.quantile(x, s)",
        "np.quantile(M, u, axis=-1)",
        "np.quantile(k, u)",
        "np.quantile(x, [0.3, 0.8], method='hazen')",
        "np.percentile(M, 40, 1, method='nearest')",
        "np.nanpercentile(x + holes, 30 * s)",
        "np.nanquantile(np.where(mask2, M, np.nan), [0.3, 0.6], 1, method='midpoint')",
        "np.quantile(M, [0.3, 0.8], 1, method='inverted_cdf', weights=[1, 4, 1, 2])",
        "np.bincount(mask, x)",
        "np.cov(M)",
        "np.cov(x)",
        "np.cov(x, z, bias=True)",
        "np.cov(M, N, rowvar=False, ddof=0)",
        "np.cov(x, y, False, fweights=idx + 1, aweights=p)",
        "np.corrcoef(x, y)",
        "np.corrcoef(Z, rowvar=False)",
        "np.bincount(idx, weights=x, minlength=6)",
        "np.bincount((x > 0) * 2, y)",
        "np.bincount((x > 0) * 2) * s",
        "np.histogram(k, bins=3, weights=p)",
        "np.histogram(x, 3, density=True)",
        "np.histogram(M, [-1, 0, s, t], weights=N**2, density=True)",
        "np.histogram(x, 'sturges', (-s, t))",
        "np.histogram_bin_edges(x, 3)",
        "np.histogramdd(K, (2, 3), weights=r)",
        "np.histogram2d(x, y, 2, [(-1, t), (-2, 2)], True, p)",
        "np.histogram2d(x, y, [-3, 0.01, s, 3], weights=p)",
    ],
)
def test_rule(expression):
    check(expression)


def test_counts_are_reported_as_discrete():
    x = np.array([0.1, 0.4, 0.8])
    with pytest.warns(diffmagic.GradientWarning):
        found = diffmagic.gradient(lambda: np.histogram(x, 2, (0, 1))[0] @ [1.0, 2.0], {"x": x})
    assert [finding.kind for finding in found.findings] == ["discrete"]


def test_overwrite_input_leaves_the_parameter_alone():
    x = np.array([3.0, 1.0, 2.0])
    np.testing.assert_array_equal(diffmagic.grad(lambda x: np.median(x, overwrite_input=True))(x), [0, 0, 1])
    np.testing.assert_array_equal(x, [3, 1, 2])
