import numpy as np
import pytest

from tests.notebook import kinds

SETUP = "a, w = 2.0, np.array([1.0, 3.0])"
CELL = "{'size': a * w @ w, 'more': (np.outer(w, [1, 2, 3]), a**2, 7)}"


@pytest.mark.parametrize("flags", ["", "--check", "--compile", "--plot", "--over i=[0]", "--estimator exact"])
def test_a_jacobian_has_the_structure_of_the_result(nb, flags):
    grads = nb.grad(SETUP, f"a w --jacobian --function f {flags}", CELL)
    f = nb["f"]
    for a, found in [(2, grads), *((a, f.grad(a=a)) for a in (3.0, 4.0, 5.0))]:
        assert (found.value["size"], found.value["more"][0].shape, kinds(found)) == (10 * a, (2, 3), [])
        assert (found["a"]["size"], found["a"]["more"][1:]) == (10, (2 * a, 0))
        assert list(found["w"]["size"]) == [2 * a, 6 * a]
        assert np.array_equal(found["w"]["more"][0], np.einsum("ik,j->ijk", np.eye(2), [1, 2, 3]))
    assert "result['more'][0]" in repr(grads)
    assert "size" in grads._repr_mimebundle_()["text/html"]


def test_the_function_of_such_a_cell(nb):
    nb.grad(SETUP, "a w --jacobian --function f", CELL)
    f = nb["f"]
    assert f(a=3.0)["more"][1] == 9
    assert list(f.freeze().jac(f.x0)[:, 0]) == [10, 0, 0, 0, 0, 0, 0, 4, 0]


def test_a_tuple_of_one_shape_is_an_array(nb):
    assert nb.grad(SETUP, "a --jacobian", "a * w, w")["a"].tolist() == [[1, 3], [0, 0]]
    first, second = nb.grad(SETUP, "a --jacobian", "a * w, a")["a"]
    assert (list(first), second) == ([1, 3], 1)


def test_a_parameter_need_only_move_one_output(nb):
    grads = nb.grad(SETUP + "\nidle = 1.0", "a w idle --jacobian", "{'x': a, 'y': w}")
    assert (grads["idle"], [f.params for f in grads.findings]) == (None, [("idle",)])


@pytest.mark.parametrize(
    ("flags", "cell", "words"),
    [
        ("", "{'x': a, 'unit': 'm'}", "result['unit'] must be a number"),
        ("", "{}", "empty"),
        ("--over key=['x','y']", "{key: a}", "changed"),
        ("--over key=[0,1]", "dict([('x', a), ('y', 1.0)][:: 1 - 2 * key])", "changed"),
    ],
)
def test_refusals(nb, flags, cell, words):
    nb.run(SETUP)
    assert words in str(nb.error(f"%%grad a --jacobian {flags}\n{cell}"))
