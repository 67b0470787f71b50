import numpy as np
import pytest
from scipy import spatial
from scipy.spatial import distance

import diffmagic
from tests.rules.tester import check

SCOPE = {"ds": distance, "spatial": spatial}
METRICS = "euclidean sqeuclidean cityblock chebyshev cosine correlation braycurtis canberra seuclidean mahalanobis"

CASES = """
ds.cdist(M, N, 'minkowski', p=3), ds.cdist(M, N, 'minkowski', p=t)
ds.cdist(M, N, w=p[:4]), ds.cdist(M, N, 'cosine', w=p[:4]), ds.cdist(M, N, 'seuclidean', V=p[:4])
ds.cdist(A, B, 'mahalanobis', VI=S)
ds.cdist(M, M), ds.cdist(M / s, M / s)
ds.cdist(M, N, out=np.empty((3, 3)))
ds.cdist([[s, t]], K)
ds.squareform(ds.pdist(K)), ds.squareform(x), ds.squareform(B, checks=False)
ds.pdist(np.exp(M), 'jensenshannon')
ds.euclidean(x, y), ds.sqeuclidean(x, y, p), ds.minkowski(x, y, 3, p), ds.cityblock(x, y), ds.chebyshev(x, y)
ds.cosine(x, y), ds.correlation(x, y, p), ds.mahalanobis(v, w, S), ds.seuclidean(x, y, p), ds.jensenshannon(p, q, 2)
ds.jensenshannon(p, k)
spatial.distance_matrix(M, N)
""".strip().splitlines()


@pytest.mark.parametrize("expression", CASES)
def test_rule(expression):
    check(expression, SCOPE)


@pytest.mark.parametrize("metric", METRICS.split())
def test_metric(metric):
    check(f"ds.cdist(A, B, {metric!r}), ds.pdist(M.T, {metric!r})", SCOPE)


@pytest.mark.parametrize("options", [{}, {"metric": "minkowski", "p": 3}, {"metric": "mahalanobis", "VI": np.eye(2)}])
def test_distances_of_points_to_themselves_are_harmless(options):
    points = np.random.default_rng(0).normal(size=(5, 2))
    whole = diffmagic.grad(lambda x: np.sum(distance.cdist(x, x, **options)))(points)
    np.testing.assert_allclose(whole, 2 * diffmagic.grad(lambda x: np.sum(distance.pdist(x, **options)))(points))


def test_many_points_far_from_the_origin():
    points = 1e6 + np.random.default_rng(0).normal(size=(400, 8))
    gaps = points[:, None] - points
    want = 2 * np.sum(gaps / (np.linalg.norm(gaps, axis=-1) + np.eye(400))[..., None], 1)
    np.testing.assert_allclose(diffmagic.grad(lambda x: np.sum(distance.cdist(x, x)))(points), want, atol=1e-10)
