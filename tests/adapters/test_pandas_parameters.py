import pickle

import numpy as np
import pandas as pd
import pytest

from diffmagic import DiffmagicError, gradient
from tests.notebook import kinds

SETUP = """
    import pandas as pd
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(12, 2)), columns=["age", "dose"])
    y = X @ [0.5, -1.0] + rng.normal(0, 0.1, 12)
    beta = pd.Series({"dose": 0.2, "age": 0.1}, name="beta")
"""
LOSS = "np.sum((X @ beta - y) ** 2)"


def slope(nb, beta):
    return (2 * nb["X"].T @ (nb["X"] @ beta - nb["y"]))[["dose", "age"]].rename("beta")


@pytest.mark.parametrize("flags", ["", "--check", "--compile", "--plot", "--over i=range(1)"])
def test_a_gradient_has_the_labels(nb, flags):
    grads = nb.grad(SETUP, f"beta --function f {flags}", LOSS)
    beta = nb["beta"]
    assert (type(beta), kinds(grads)) == (pd.Series, [])
    assert "beta" in repr(grads) + grads._repr_mimebundle_()["text/html"]
    for found in (grads["beta"], grads[beta], *grads.values()):
        pd.testing.assert_series_equal(found, slope(nb, beta))
    for age in range(4):
        other = pd.Series({"age": float(age), "dose": 3.0})
        pd.testing.assert_series_equal(nb["f"].grad(beta=other)["beta"], slope(nb, other))
    for age in range(3):
        beta["age"] = age
        pd.testing.assert_series_equal(nb["f"].grad()["beta"], slope(nb, beta))


@pytest.mark.parametrize("dtype", [float, "float32", int])
def test_every_way_to_a_table_counts_but_its_copies(dtype):
    table = pd.DataFrame({"a": [1, 2], "b": [3, 4]}, ["u", "v"], dtype=dtype)
    held, lazy = [table], table.copy(deep=False)
    found = gradient(
        lambda: (held[0].a * lazy.b).sum() + table.loc["v", "b"] ** 2 + table.to_numpy()[0, 1], {"table": table}
    )
    want = pd.DataFrame({"a": [3, 4], "b": [1, 8]}, ["u", "v"])
    pd.testing.assert_frame_equal(found["table"], want, check_dtype=False)


@pytest.mark.parametrize("flags", ["", "--no-compile"])
def test_a_fit_keeps_the_labels_and_can_be_undone(nb, flags):
    nb.run(SETUP)
    nb.run("same, start = beta, beta.copy(deep=False)")
    fit = nb.run(f"%%fit beta {flags}\nX @ beta - y")
    X = nb["X"][["dose", "age"]]
    best, (squares,), *_ = np.linalg.lstsq(X, nb["y"])
    errors = np.sqrt(np.diag(np.linalg.inv(X.T @ X)) * squares / 10)
    for found, want in ((fit.params["beta"], best), (nb["beta"], best), (fit.stderr["beta"], errors)):
        pd.testing.assert_series_equal(found, pd.Series(want, X.columns, name="beta"))
    assert "beta['age']" in repr(fit)
    assert pickle.loads(pickle.dumps(fit.params))["beta"].equals(nb["beta"])
    assert (nb["same"] is nb["beta"], list(nb["start"])) == (True, [0.2, 0.1])
    fit.undo()
    pd.testing.assert_series_equal(nb["beta"], nb["start"])


def test_a_fit_of_a_frame_of_whole_numbers(nb):
    nb.run("import pandas as pd\nW = pd.DataFrame(0, ['u', 'v'], ['a', 'b'])")
    fit = nb.run("%%fit W --errors\n((W - np.array([[1.5, 2], [3, 4]])) ** 2).sum().sum() / 2")
    assert np.allclose(nb["W"], [[1.5, 2], [3, 4]])
    assert fit.stderr["W"].loc["v", "a"] == pytest.approx(1)
    assert "W.loc['v', 'a']" in repr(fit)
    fit.undo()
    pd.testing.assert_frame_equal(nb["W"], pd.DataFrame(0, ["u", "v"], ["a", "b"]))


def test_a_table_is_data_unless_it_is_named(nb):
    assert list(nb.grad(SETUP + "    k, p = 2.0, {'beta': beta, 'c': 1.0}", "", f"k * {LOSS}")) == ["k"]
    assert list(nb.run("%%grad p\np['c'] * p['beta'].sum()")) == ["p['c']"]
    assert nb.run("%%grad p['beta'] p\np['c'] * p['beta'].sum()")["p"]["beta"].to_dict() == {"dose": 1, "age": 1}


@pytest.mark.parametrize("earlier", ["beta * 1", "beta.to_numpy()", "beta.copy(deep=False)", "beta.iloc[:2]"])
def test_what_an_earlier_cell_made_from_it_is_reported(nb, earlier):
    nb.run(SETUP)
    assert kinds(nb.grad(f"made = {earlier}", "beta", "np.sum(made * beta)")) == ["upstream"]


def test_a_write_to_it_is_noted(nb):
    grads = nb.grad(SETUP, "beta", "beta['age'] *= 3\nbeta.sum()")
    assert (list(grads["beta"]), kinds(grads, "note")) == ([1, 3], ["rebound"])


@pytest.mark.parametrize(
    ("line", "words"),
    [("X['age']", "made anew"), ("names", "entries of type"), ("beta --over b=beta", "reads the parameter")],
)
def test_refusals(nb, line, words):
    nb.run(SETUP + "    names = pd.Series(['a'])")
    assert words in str(nb.error(f"%%grad {line}\n{LOSS}"))


def test_other_values_need_the_same_labels(nb):
    nb.grad(SETUP, "beta --function f", LOSS)
    assert nb["f"].unflatten([1, 2])["beta"].to_dict() == {"dose": 1, "age": 2}
    for wrong in (pd.Series({"age": 1.0, "sex": 1.0}), [1, 2, 3]):
        with pytest.raises(DiffmagicError, match="labels"):
            nb["f"](beta=wrong)
