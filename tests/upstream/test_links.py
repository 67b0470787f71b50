"""What earlier cells computed from a parameter is found, and `--upstream` gives the gradient of the whole notebook."""

import ast
import contextlib
import io
import math

import numpy as np
import pytest

from tests.notebook import differences, kinds
from tests.upstream.models import LINKED, PARAMETERS, QUIET, SETUP, cells

pytest.importorskip("pandas")


def prepared(nb, text):
    *earlier, loss = cells(text)
    for cell in (SETUP, PARAMETERS, *earlier):
        nb.run(cell)
    return loss


def whole(text, x):
    """The loss of the plain notebook, from other values of the parameters."""
    tree, space = ast.parse("\n".join(cells(text))), {"np": np, "math": math, "a": x[0], "w": x[1:].copy()}
    last = ast.Expression(tree.body.pop().value)
    with contextlib.redirect_stdout(io.StringIO()):
        exec(SETUP, space)
        exec(compile(tree, "", "exec"), space)
        return eval(compile(last, "", "eval"), space)


@pytest.mark.parametrize("name", LINKED)
def test_linked(nb, name):
    at, text = LINKED[name]
    loss = prepared(nb, text)
    held = nb.run(f"%%grad a w\n{loss}")
    assert kinds(held) == ["upstream"]
    assert any(x.source[x._spans[0].start :].startswith(at) and "add --upstream" in x.hint for x in held.findings)
    before = dict(nb.shell.user_ns)
    followed = nb.run(f"%%grad a w --upstream\n{loss}")
    assert kinds(followed) == []
    want = differences(lambda x: whole(text, x), np.r_[nb["a"], nb["w"]])
    np.testing.assert_allclose(np.r_[followed["a"], followed["w"]], want, 1e-5, 1e-7)
    assert followed.value == pytest.approx(held.value)
    changed = {name for name, value in nb.shell.user_ns.items() if name[0] != "_" and before.get(name) is not value}
    assert changed <= {"grads", "a", "x", "y"}.difference(["x", "y"] if "x, y = p" not in loss else [])


@pytest.mark.parametrize("name", LINKED)
def test_the_hint_for_data_silences_it(nb, name):
    loss = prepared(nb, LINKED[name][1])
    flags = " ".join(x.hint[x.hint.index("--constant") :] for x in nb.run(f"%%grad a w\n{loss}").findings)
    assert "upstream" not in kinds(nb.run(f"%%grad a w {flags}\n{loss}"))


@pytest.mark.parametrize("name", QUIET)
def test_quiet(nb, name):
    loss = prepared(nb, QUIET[name])
    for _ in range(2):
        assert nb.run(f"%%grad a w\n{loss}").findings == ()
