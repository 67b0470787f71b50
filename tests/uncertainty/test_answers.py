"""Errors against independent answers: the GUM (JCGM 100:2008), `uncertainties`, closed forms and coverage."""

import numpy as np
import pandas as pd
import pytest
import uncertainties
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit
from uncertainties import unumpy

from tests.notebook import kinds

GAUGE = """
%%uncertainty ls=25 d=9.7 alpha=1.2e-6 theta=0.41 dalpha=0.58e-6 dtheta=0.029 {}
ls + d - ls * (dalpha * theta + alpha * dtheta)
"""


def test_gum_h1_end_gauge(nb):
    nb.run("ls, d, alpha, theta, dalpha, dtheta = 50_000_623, 215, 11.5e-6, -0.1, 0.0, 0.0")
    u = nb.run(GAUGE.format(""))
    assert (u.value, round(u.stderr)) == (50_000_838, 32)
    parts = [u.stderr * u.shares[name] ** 0.5 for name in ("ls", "d", "alpha", "theta", "dalpha", "dtheta")]
    assert_allclose(parts, [25, 9.7, 0, 0, 2.9, 16.6], atol=0.1)
    assert not kinds(u)
    sampled = nb.run(GAUGE.format("--samples 4000 --seed 0"))._budget.sampled
    assert sampled.deviation[0] == pytest.approx(34, abs=1)  # with the terms of second order


def test_gum_h2_resistance_and_reactance(nb):
    nb.run("""
    seen = np.array([[5.007, 4.994, 5.005, 4.990, 4.999], [19.663, 19.639, 19.640, 19.685, 19.678],
                     [1.0456, 1.0438, 1.0468, 1.0428, 1.0433]]) * [[1], [1e-3], [1]]
    (V, I, phi), s, r = seen.mean(1), seen.std(1, ddof=1) / 5**0.5, np.corrcoef(seen)
    """)
    pairs = "--correlation V,I=r[0,1] --correlation V,phi=r[0,2] --correlation phi,I=r[1,2]"
    for flags in pairs, "--correlation V,I,phi=r --samples 200":
        u = nb.run(f"""
        %%uncertainty V=s[0] I=s[1] phi=s[2] {flags}
        dict(R=V / I * np.cos(phi), X=V / I * np.sin(phi), Z=V / I)
        """)
        errors = np.array(list(u.stderr.values()))
        assert_allclose(list(u.value.values()), [127.732, 219.847, 254.260], atol=5e-4)
        assert_allclose(errors, [0.071, 0.295, 0.236], atol=1e-3)
        correlation = u.covariance / np.outer(errors, errors)
        assert_allclose(correlation[np.triu_indices(3, 1)], [-0.588, -0.485, 0.993], atol=1e-3)
        assert sum(share["R"] for share in u.shares.values()) == pytest.approx(1)
        assert not u.findings


@pytest.mark.parametrize("seed", range(4))
def test_a_loop_with_writes_agrees_with_uncertainties(nb, seed):
    rng = np.random.default_rng(seed)
    x, sigma, r = rng.uniform(1, 2, 4), rng.uniform(0.01, 0.1, 4), np.corrcoef(rng.normal(size=(4, 6)))
    body = "y = x.copy()\nfor i in range(1, 4):\n    y[i] = y[i - 1] ** x[i] / c\ny = np.sin(y) + np.log(x)"
    nb.shell.user_ns.update(x=x, sigma=sigma, r=r, c=3)
    u = nb.run(f"%%uncertainty x=sigma c=2% --correlation x=r\n{body}")
    theirs = {"x": np.array(uncertainties.correlated_values(x, r * np.outer(sigma, sigma))), "np": unumpy}
    exec(body, theirs := theirs | {"c": uncertainties.ufloat(3, 0.06)})
    assert_allclose(u.value, unumpy.nominal_values(theirs["y"]))
    assert_allclose(u.stderr, unumpy.std_devs(theirs["y"]))
    assert_allclose(u.covariance, uncertainties.covariance_matrix(theirs["y"]), atol=1e-14)


SETUP = """
from types import SimpleNamespace as N
x, y, n, z, tiny = 2.0, -4.0, 3, 3 + 4j, 1e-200
v, w, whole, single = np.array([1.0, 2, 2]), np.ones(3), np.array([3, 4]), np.float32(2)
p, m, long = {"a": 3.0, "b": [4.0]}, N(k=3.0, count=4), np.ones(10_000)
"""


@pytest.mark.parametrize(
    ("line", "body", "error"),
    [
        ("x=3% y=4%", "x * y", 0.4),
        ("x = 3 % y=(x / 5)", "x + 0.2 * y", 0.1),
        ('x="y * y / 8"', "x", 2),
        ("n=0.01", "n**2", 0.06),
        ("whole=1%", "whole.sum()", 0.05),
        ("single=0.01", "single * 3", 0.03),
        ("tiny=10%", "tiny * 2", 2e-201),
        ("v=10%", "v.sum()", 0.3),
        ("v=[1,2,2]", "v.sum()", 3),
        ("v[0]=1 v=2", "v.sum()", 3),
        ("v[1]=3 v[-1]=4", "v.sum()", 5),
        ("v[1:]=[3,4]", "v.sum()", 5),
        ("p=10%", "p['a'] + p['b'][0]", 0.5),
        ("p={'a':3,'b':[4]}", "p['a'] + p['b'][0]", 5),
        ("p=3 p['b']=4", "p['a'] + p['b'][0]", 5),
        ("m={'k':3} m.count=4", "m.k + m.count", 5),
        ("z=0.01", "abs(z)", 0.01),
        ("z=0.3+0.4j", "z.real + z.imag", 0.5),
        ("z=1%", "z.imag", 0.05),
        ("x=1 y=0", "x + np.floor(y)", 1),
        ("x=1 y=1 --correlation x,y=1", "x - y", 0),
        ("x=1 y=1 --correlation x,y=-0.5", "x + y", 1),
        ("v=1 --correlation v=1", "v.sum()", 3),
        ("v=1 --correlation v[0],v[2]=0.5", "v.sum()", 2),
        ("v=1 w=1 --correlation v,w=0.5", "v @ np.ones(3) + w.sum()", 3),
        ("long=1", "long.mean()", 0.01),
    ],
)
def test_closed_forms(nb, line, body, error):
    nb.run(SETUP)
    for flags in "", "--samples 20 --seed 1":
        u = nb.run(f"%%uncertainty {line} {flags}\n{body}")
        assert u.stderr == pytest.approx(error, rel=1e-6, abs=0 if error else 1e-12)
        assert not kinds(u)


def test_the_result_keeps_its_structure(nb):
    nb.run("import pandas as pd, collections\nP = collections.namedtuple('P', 'a b')")
    nb.run("x, s = 2.0, pd.Series([1.0, 2], index=['u', 'v'], name='s')")
    u = nb.run("%%uncertainty x=0.5\n{'s': s * x, 'f': s.to_frame() * x, 't': (P(x, 7), [x, -x], np.eye(2) * x)}")
    pd.testing.assert_series_equal(u.stderr["s"], nb["s"] / 2)
    pd.testing.assert_frame_equal(u.value["f"], nb["s"].to_frame() * 2)
    assert u.stderr["t"][0] == nb["P"](0.5, 0) and u.shares["x"]["t"][0].a == 1
    assert_allclose(u.stderr["t"][2], np.eye(2) / 2)
    assert u.covariance.shape == (12, 12) and u.covariance[6, 7] == -0.25
    assert nb["uncertainty"] is u and not u.findings


def test_a_long_band_is_that_of_linear_regression(nb):
    nb.run("t, c, grid = np.arange(9.0), np.zeros(2), np.linspace(0, 8, 100_000)\ny = t + np.sin(t)")
    nb.run("%%fit c\nc[0] + c[1] * t - y")
    u = nb.run("%%uncertainty --from fit\nc[0] + c[1] * grid")
    noise = np.polyfit(nb["t"], nb["y"], 1, full=True)[1] / 7
    assert_allclose(u.stderr, np.sqrt(noise * (1 / 9 + (nb["grid"] - 4) ** 2 / 60)), rtol=1e-6)
    assert "covariance" not in vars(u) and not u.findings


def covered(nb, sets):
    """At three points, in how many simulated data sets the 95% band holds the true curve."""
    nb.run("t, at, rng = np.linspace(0, 4, 30), np.array([0.0, 2, 5]), np.random.default_rng(0)")
    hits = np.zeros(3, int)
    for _ in range(sets):
        nb.run("a, k = 1.5, 1.0\ny = 2 * np.exp(-0.7 * t) + rng.normal(0, 0.05, 30)")
        nb.run("%%fit a k --quiet\na * np.exp(-k * t) - y")
        nb.run("%%uncertainty --from fit --quiet --strict\na * np.exp(-k * at)")
        u = nb["uncertainty"]
        (a, k), covariance = curve_fit(lambda t, a, k: a * np.exp(-k * t), nb["t"], nb["y"], [1.5, 1])
        slopes = np.exp(-k * nb["at"]) * [np.ones(3), -a * nb["at"]]
        assert_allclose(u.stderr, np.sqrt(np.diag(slopes.T @ covariance @ slopes)), rtol=1e-3)
        hits += abs(u.value - 2 * np.exp(-0.7 * nb["at"])) < 2.048 * u.stderr  # Student's t, for 28 degrees
    return hits


def test_a_band_covers_the_truth(nb):
    assert np.all(covered(nb, 40) >= 34)  # fewer has odds of 1 in 300


def test_a_series_goes_by_its_labels(nb):
    nb.run("import pandas as pd\nx, sigma = pd.Series({1: 2.0, 0: 5.0}), pd.Series({0: 0.3, 1: 0.1})")
    assert nb.run("%%uncertainty x=sigma\n4 * x[1] + x[0]").stderr == pytest.approx(0.5)
    assert nb.run("%%uncertainty x=0 x[1]=0.1\n4 * x[1] + x[0]").stderr == pytest.approx(0.4)
