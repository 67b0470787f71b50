import copy

import numpy as np
import pytest
from scipy import interpolate, spatial

import diffmagic
from tests.rules.tester import check, compile_expression

_rng = np.random.default_rng(2)
CLOUD, SOLID = 2 * _rng.normal(size=(12, 2)), _rng.normal(size=(8, 3))
SITES = np.array([[-4, -4.2], [4.1, -4], [4.3, 4.4], [-4.5, 4], [0.3, 1.1], [-1.2, -0.9]])
CUBE = np.indices((2, 2, 2)).reshape(3, -1).T
SCOPE = {
    **{name: getattr(spatial, name) for name in ("KDTree", "cKDTree", "ConvexHull", "Delaunay", "Voronoi")},
    "griddata": interpolate.griddata,
    "Linear": interpolate.LinearNDInterpolator,
    "Nearest": interpolate.NearestNDInterpolator,
    "Cubic": interpolate.CloughTocher2DInterpolator,
    "TREE": spatial.KDTree(CLOUD),
    "MESH": spatial.Delaunay(SITES),
    "SURFACE": interpolate.CloughTocher2DInterpolator(SITES, np.arange(6) ** 2),
    "CLOUD": CLOUD,
    "SOLID": SOLID,
    "SITES": SITES,
    "CUBE": CUBE,
    "copy": copy,
}


def findings(expression):
    function, s = compile_expression(expression, ["s"], SCOPE), np.array(0.7)
    with pytest.warns(diffmagic.GradientWarning):
        found = diffmagic.gradient(lambda: np.sum(function(s)), {"s": s})
    return {finding.kind for finding in found.findings}


@pytest.mark.parametrize(
    "expression",
    [
        "TREE.query(K), TREE.query([s, t]), TREE.query(K[0], [1, 3], p=1)[0], TREE.query(K, 2, p=t)[0]",
        "cKDTree(T.reshape(8, 3)).query(Q, 2, p=np.inf)[0], KDTree([[s, 0], [1, t], [2, 2]]).query([0, 1], 2)[0]",
        "np.exp(-KDTree(K).query(CLOUD, 5, distance_upper_bound=2)[0]), KDTree(K).query(K, 2)[0][:, 1]",
        "cKDTree(u.reshape(3, 2), boxsize=[t / 2, 0]).query(K, 2)[0], KDTree(K).maxes, copy.deepcopy(KDTree(K)).data",
        "KDTree(K).sparse_distance_matrix(TREE, 2).toarray()",
        "KDTree(K).sparse_distance_matrix(TREE, 2, output_type='coo_matrix').data",
        "[*TREE.sparse_distance_matrix(KDTree(K), 2, 1, 'dict').values()]",
        "ConvexHull(K).volume, ConvexHull(K).area, ConvexHull(K).equations, (h := ConvexHull(K)).points[h.vertices]",
        "(h := ConvexHull(T.reshape(8, 3))).volume, h.area, h.equations",
        "(h := ConvexHull(T.reshape(6, 4))).volume, h.area",
        "(h := ConvexHull(CUBE @ A)).volume, h.area, h.equations[:, 3] @ h.equations[:, 3]",
        "(d := Delaunay(SITES + x[:, None] / 9)).transform[d.find_simplex(K)], d.points[d.simplices]",
        "Voronoi(SITES + x[:, None] * [0.1, -0.05]).vertices, Voronoi(SOLID + T.reshape(8, 3) / 99).vertices",
        "ConvexHull((d := Voronoi(SITES * [t, 1])).vertices[d.regions[d.point_region[4]]]).volume, d.points",
        "griddata(SITES + y[:, None] / 9, x, K), griddata((SITES[:, 0], s * SITES[:, 1]), z, (v, c * 3), fill_value=t)",
        "Linear(MESH, T.reshape(6, 2, 2))(s, v), Linear(Delaunay(SITES * t), k)([s, 0])",
        "Linear(SITES * p[:2], x, 0, True)(K)",
        "griddata(SOLID * t, T.reshape(8, 3), v / 9, fill_value=0), griddata(x, y, v / 3, 'cubic', 0)",
        "griddata(SITES, x, K, 'nearest'), Nearest(SITES * s, M.reshape(6, 2), True)(v, c)",
        "Cubic(SITES + y[:, None] / 9, M.reshape(6, 2), 0, 1e-13, rescale=True)(K * 3), SURFACE(v, s)",
        "Cubic(np.vstack([SITES, SITES[:1]]), np.append(z, 0), tol=1e-13)(K)",
    ],
)
def test_rule(expression):
    check(expression, SCOPE, single=False)


def test_a_voronoi_vertex_that_a_move_would_split_is_reported():
    assert "escaped" in findings("Voronoi(CUBE[:4, 1:] * [s, 1]).vertices")


def test_cubic_griddata_has_the_gradient_of_the_converged_surface():
    at = np.array([[0.5, -0.3]])
    weights = interpolate.CloughTocher2DInterpolator(SITES, np.eye(6), tol=1e-13)(at)[0]
    for values in (np.zeros(6), np.arange(6.0)):
        found = diffmagic.grad(lambda f: interpolate.griddata(SITES, f, at, "cubic")[0])(values)
        assert found == pytest.approx(weights, abs=1e-10)


@pytest.mark.parametrize("write", ["surface.values = s * np.ones((6, 1))", "surface.values[:, 0] = s"])
def test_an_interpolator_is_given_new_values(nb, write):
    setup = f"""
        from scipy.interpolate import LinearNDInterpolator
        surface, s = LinearNDInterpolator({SITES.tolist()}, np.zeros(6)), 3.0
    """
    found = nb.grad(setup, "s", f"{write}\nsurface(0, 0) ** 2")
    assert found["s"] == pytest.approx(6)
    assert nb["surface"](1, 1) == pytest.approx(3)


def test_a_tree_sees_writes_to_the_points_that_it_shares():
    def distance(s):
        points = np.array([[3.0, 4.0]])
        tree = spatial.KDTree(points)
        points *= s
        return tree.query([0, 0])[0]

    assert diffmagic.grad(distance)(2.0) == pytest.approx(5)


@pytest.mark.parametrize(
    ("expression", "corner"),
    [
        ("KDTree(CUBE).query([s - 0.3, 0, 0])[0]", False),
        ("KDTree(CUBE).query([s / 1.4, 0, 0])[0]", True),
        ("KDTree(CUBE).query([s, 0, 0], [1, 2])[0]", False),
        ("griddata(SOLID * s, CUBE, [0, 0, 0], fill_value=0)", False),
        ("griddata(CUBE * s, SOLID, [0.1, 0.2, 0.4])", True),
        ("ConvexHull(SOLID * s).volume", False),
        ("ConvexHull(CUBE * s).volume", True),
        ("ConvexHull([[0, 0], [2, 0], [0, 2], [1, s - 0.7]]).volume", True),
    ],
)
def test_a_corner_is_noted(expression, corner):
    function, s = compile_expression(expression, ["s"], SCOPE), np.array(0.7)
    found = diffmagic.gradient(lambda: np.sum(function(s)) + s, {"s": s})
    assert ["slope on one side was used" in str(finding) for finding in found.findings] == [True] * corner


def test_a_hull_is_that_of_the_points_that_it_was_given():
    def volume(s):
        points = CUBE * s
        hull = spatial.ConvexHull(points)
        points *= s
        grown = spatial.ConvexHull(CUBE * s, incremental=True)
        before = grown.volume
        grown.add_points([[s / 2, s / 2, 4 * s]])
        return hull.volume + before + grown.volume

    assert diffmagic.grad(volume)(2.0) == pytest.approx(4 * 3 * 2.0**2)


@pytest.mark.parametrize(
    "expression",
    [
        "1.0 * len(KDTree(CLOUD * s).query_pairs(1))",
        "1.0 * len(TREE.query_ball_point([0, 0], s))",
        "[1.0 * len(each) for each in TREE.query_ball_point(CLOUD * s, 1)]",
        "[1.0 * len(each) for each in TREE.query_ball_tree(KDTree(CLOUD * s), 1)]",
        "1.0 * TREE.count_neighbors(TREE, [s, 2])",
        "CLOUD[TREE.query(SITES * s)[1]]",
        "griddata(SITES * s, k, CLOUD, 'nearest')",
        "CLOUD[ConvexHull(CLOUD * s).vertices]",
        "1.0 * MESH.find_simplex([s, 0])",
    ],
)
def test_neighbours_are_decisions(expression):
    assert findings(expression) == {"discrete"}


@pytest.mark.parametrize(
    "expression",
    [
        "s + Delaunay(CLOUD * s).equations",
        "s + ConvexHull(CLOUD * s, qhull_options='QbB').volume",
        "((h := ConvexHull(CLOUD, True)).add_points([[20 * s, 0]]), s + h.volume)[1]",
        "s + KDTree(CLOUD * s).sparse_distance_matrix(TREE, 2, output_type='ndarray')['v']",
        "s + KDTree(CLOUD * s).count_neighbors(TREE, 2, weights=(s * np.ones(12), None))",
        "s + Cubic(SITES, k * s, tol=0.5)(0, 0)",
    ],
)
def test_what_has_no_rule_is_reported(expression):
    assert "escaped" in findings(expression)
