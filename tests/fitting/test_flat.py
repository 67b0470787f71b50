import numpy as np
import pytest
from scipy import special

METHODS = ["--method lbfgs", "--method adam"]


def warned(fit, severity="warning"):
    return [finding.message for finding in fit.findings if finding.severity == severity]


@pytest.mark.parametrize("flags", [*METHODS, "--errors", "--over i=[0,1] --method adam", "--bounds x=0:9"])
@pytest.mark.parametrize("size", [2, 60])
def test_an_unread_entry_keeps_its_start(nb, flags, size):
    nb.run(f"x = np.zeros({size})")
    fit = nb.run(f"%%fit x {flags}\nnp.sum((x[:-1] - 1) ** 2) + 1")
    np.testing.assert_allclose(nb["x"][:-1], 1, atol=1e-4)
    assert (nb["x"][-1], warned(fit), fit.converged) == (0, [f"the data can't determine x[{size - 1}]"], True)


@pytest.mark.parametrize("flags", [*METHODS, "--method lsq", "--method lsq --bounds means=0:"])
def test_a_group_without_data(nb, flags):
    nb.run("group, reading, means = np.array([0, 0, 1, 3]), np.array([1, 1.2, 2, 4]), np.zeros(4)")
    fit = nb.run(f"%%fit means {flags}\nmeans[group] - reading")
    np.testing.assert_allclose(nb["means"], [1.1, 2, 0, 4], rtol=1e-4)
    assert warned(fit) == ["the data can't determine means[2]"]


@pytest.mark.parametrize("flags", [*METHODS, "--method lsq"])
def test_an_inactive_cap(nb, flags):
    nb.run("t, slope, cap = np.arange(5.0), 1.0, 50.0")
    fit = nb.run(f"%%fit slope cap {flags}\nnp.minimum(slope * t, cap) - 2 * t - np.cos(t)")
    t = nb["t"]
    assert nb["slope"] == pytest.approx(2 + t @ np.cos(t) / (t @ t), rel=1e-4)
    assert (nb["cap"], warned(fit)) == (50, ["the data can't determine cap"])


@pytest.mark.parametrize("flags", METHODS)
@pytest.mark.parametrize("size", [3, 50])
def test_softmax_weights_keep_their_mean(nb, flags, size):
    nb.run(f"from scipy.special import logsumexp\nw, counts = np.full({size}, 0.5), np.arange({size}) + 2.0")
    fit = nb.run(f"%%fit w {flags}\ncounts.sum() * logsumexp(w) - counts @ w")
    np.testing.assert_allclose(special.softmax(nb["w"]), nb["counts"] / nb["counts"].sum(), rtol=1e-3)
    assert (nb["w"].mean(), warned(fit)) == (pytest.approx(0.5), [])
    assert warned(fit, "note") == ["the data can't determine w"]


@pytest.mark.parametrize("flags", [*METHODS, "--method lsq"])
def test_two_offsets_keep_their_difference(nb, flags):
    nb.run("t, w = np.arange(5.0), np.array([1.0, 3.0, 1.0])")
    fit = nb.run(f"%%fit w {flags}\nw[0] + w[1] + w[2] * t - t ** 2")
    slope, offset = np.polyfit(nb["t"], nb["t"] ** 2, 1)
    np.testing.assert_allclose(nb["w"], [offset / 2 - 1, offset / 2 + 1, slope], atol=1e-3)
    assert warned(fit, "warning" if "lsq" in flags else "note") == ["the data can't determine w[0], w[1]"]


@pytest.mark.parametrize("flags", ["", "--estimator score --samples 4 --seed 0", "--estimator smooth --seed 0"])
def test_a_random_loss(nb, flags):
    nb.run("x, rng = np.ones(2), np.random.default_rng(0)")
    fit = nb.run(f"%%fit x {flags}\n(x[0] - rng.normal(2, 0.1)) ** 2")
    assert (nb["x"][0], nb["x"][1]) == (pytest.approx(2, abs=0.05), 1)
    assert warned(fit) == ["the data can't determine x[1]"]


@pytest.mark.parametrize(
    "loss",
    [
        "(x[0] - 1) ** 2 + x[1] ** 2",
        "(x[0] - 1) ** 2 + x[1] ** 4 + 1",
        "(x[0] + x[1] - 1) ** 2 + 1e-6 * (x[0] - x[1]) ** 2 + 1",
        "np.sum(abs(x - 1))",
    ],
)
@pytest.mark.parametrize("flags", METHODS)
def test_a_slope_of_zero_is_not_yet_flat(nb, loss, flags):
    nb.run("x = np.zeros(2)")
    assert "undetermined" not in [finding.kind for finding in nb.run(f"%%fit x {flags}\n{loss}").findings]
