"""What a `Fit` offers afterwards, and `diffmagic.fit`."""

import pathlib
import pickle

import numpy as np
import pytest
from scipy import optimize, stats

import diffmagic

T = np.linspace(0, 4, 12)
Y = 3 * np.exp(-0.7 * T) + 0.3 * np.sin(7 * T)
SAMPLE = pathlib.Path(__file__).with_name("fit-version-1.pickle")


def line(p):
    return p["line"][0] + p["line"][1] * T - np.where(T == 0, np.nan, Y)


def test_a_function_is_fitted_and_its_start_left_alone():
    start = np.array([1.0, 1.0])
    found = diffmagic.fit(lambda p: p[0] * np.exp(-p[1] * T) - Y, start, bounds={"params[1]": (0, None)})
    values, _ = optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), T, Y)
    np.testing.assert_allclose(found.params["params"], values, rtol=1e-5)
    assert list(start) == [1, 1]
    frame = found.to_frame()
    assert list(frame.index) == ["params[0]", "params[1]"] and list(frame.start) == [1, 1]
    np.testing.assert_allclose(frame.stderr, np.diag(found.covariance) ** 0.5)


def test_a_function_under_a_constraint_and_its_warnings():
    found = diffmagic.fit(lambda p: p["x"] * p["y"], {"x": 1, "y": 2}, maximize=True, subject_to="x + 2 * y == 8")
    assert dict(found.params) == pytest.approx({"x": 4, "y": 2}, rel=1e-6)
    with pytest.warns(diffmagic.GradientWarning, match="bound"):
        diffmagic.fit(lambda x: (x - 2) ** 2, 0, bounds={"params": (0, 1)})


def test_the_profile_of_a_line_is_students_interval():
    found, known = diffmagic.fit(line, {"line": [0, 0]}), stats.linregress(T[1:], Y[1:])
    reach = stats.t.ppf(0.95, 9) * known.stderr
    assert found.interval("line[1]", 0.9) == pytest.approx((known.slope - reach, known.slope + reach), rel=1e-5)
    assert found.bic == pytest.approx(11 * np.log(found.chi2 / 11) + 2 * np.log(11))


def test_the_profile_of_a_poisson_rate(nb):
    nb.run("rate, count = 1.0, 3")
    found = nb.run("%%fit rate --errors --bounds rate=1e-9:\nrate - count * np.log(rate)")
    nb.run("rate = 7.0")
    low, high = found.interval("rate")
    for end in (low, high):
        assert 2 * (end - 3 - 3 * np.log(end / 3)) == pytest.approx(stats.chi2.ppf(0.95, 1), rel=1e-4)
    assert low < 3 < high and nb["rate"] == 7
    nb.run("count = 4")
    with pytest.raises(diffmagic.DiffmagicError, match="data have changed"):
        found.interval("rate")


@pytest.mark.parametrize("stored", [False, True], ids=["now", "version 1"])
def test_a_pickled_fit_opens_whole(stored):
    found = diffmagic.fit(line, {"line": [0, 0]})
    data = SAMPLE.read_bytes() if stored else pickle.dumps(found)
    again = pickle.loads(data)
    assert b"diffmagic." not in data, "it names a private module"
    assert again.params["line"] == pytest.approx(found.params["line"])
    assert again.stderr["line[-1]"] == pytest.approx(found.stderr["line[1]"])
    for name in ("covariance", "correlation", "residuals", "value", "dof", "chi2", "aic", "bic"):
        np.testing.assert_allclose(getattr(again, name), getattr(found, name))
    assert [f.kind for f in again.findings] == ["missing"] and "line[1]" in repr(again)
    assert len(again.plot().axes) >= 3 and again.to_frame().shape == (2, 3)
    with pytest.raises(diffmagic.DiffmagicError, match="pickled"):
        again.undo()


def test_labels_reach_bounds_intervals_frames_and_pickles(nb):
    nb.run("import pandas as pd\nX = pd.DataFrame(np.vander(np.arange(6.0), 2), columns=['age', 'one'])")
    nb.run("y, beta = np.ma.masked_greater([1, 3.1, 99, 7, 9.1, 11], 50), pd.Series({'age': 0.0, 'one': 0.0})")
    found = nb.run("%%fit beta --bounds beta['age']=0:5\nX.to_numpy() @ beta.to_numpy() - y")
    known = stats.linregress([0, 1, 3, 4, 5], nb["y"].compressed())
    assert found.interval("beta")[1]["age"] == pytest.approx(known.slope + stats.t.ppf(0.975, 3) * known.stderr)
    again = pickle.loads(data := pickle.dumps(found))
    assert b"diffmagic." not in data and again.stderr["beta"]["age"] == pytest.approx(known.stderr)
    assert list(again.to_frame().index) == ["beta['age']", "beta['one']"] and "beta['age']" in repr(again)
    carried = nb.run("%%uncertainty --from fit\n2 * beta['age']")
    assert carried.stderr == pytest.approx(2 * known.stderr)
