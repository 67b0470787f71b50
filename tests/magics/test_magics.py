import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.completer import provisionalcompleter
from IPython.core.error import UsageError

import diffmagic
from diffmagic.magics.arguments import FLAGS, Arguments


def test_binding_and_silence(nb):
    nb.run("a, b = 3.0, 1.0\n%params a")
    assert nb.run("%grad -a**2") is nb["grads"]
    assert nb.run("%grad --quiet -o other a * {'k': 2}['k']") is None
    assert (nb["grads"]["a"], nb["other"]["a"], nb.printed) == (-6, 2, "")
    assert nb.run("%%grad a b\nloss = a ** 3;  # quietly") is None
    assert "no gradient for b" in nb.printed
    nb.run("grads = 'mine'\n%grad a")
    assert (nb["grads"], "was left alone" in nb.printed) == ("mine", True)


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("%%grad a --qiet\na", "Did you mean --quiet?"),
        ("%%grad nope\na", "no variable named nope"),
        ("%%grad a+1\na", "is not a path"),
        ("%%grad a\nnp.ones(3) * a", "shape (3,)"),
        ("%%grad a\n# nothing\n", "The cell is empty"),
        ("%%grad a\nfor i in []: pass", "has no loss"),
        ("%%grad a\nx = 1\n(a +* 2)", "line 3"),
        ("%%grad a --strict\nround(a)", "no gradient for a"),
        ("%%grad a --samples 10\na", "no effect without --estimator"),
        ("%%grad a --estimator score --samples many\na", "whole number"),
        ("%%grad a -o a\na", "would overwrite"),
        ("%grad", "needs an expression"),
        ("%%fit\na", "name them"),
    ],
)
def test_bad_input(nb, cell, words):
    nb.run("a = 1.0")
    assert words in str(nb.error(cell))
    assert words in nb.printed
    assert len(nb.printed.splitlines()) < 10
    assert "Traceback" not in nb.printed


def test_a_traceback_has_only_the_users_frames(nb):
    nb.run("w = np.ones(2)\ndef f(x):\n    return x + np.ones(3)")
    assert isinstance(nb.error("%%grad w\nh = w * 2\nf(h)"), ValueError)
    assert "----> 3 f(h)" in nb.printed
    assert "return x + np.ones(3)" in nb.printed
    assert "diffmagic" not in nb.printed
    assert "run_cell_magic" not in nb.printed
    assert [type(nb[name]).__name__ for name in "wh"] == ["ndarray", "ndarray"]


def test_lines_as_people_type_them():
    given = Arguments(
        "fit", "W, p['a, b'] --bounds W = -1e-3 : 2 x[0, 1] --steps=1,000 --over X, y=zip(a, b) --lr 1e-3 # go"
    )
    assert given.paths == [("W",), ("p", "a, b"), ("x", (0, 1))]
    assert (given["--bounds"], given["--steps"], given["--lr"]) == ([(("W",), -1e-3, 2)], 1000, 1e-3)
    assert given["--over"] == (("X", "y"), "zip(a, b)")


WORDS = [*FLAGS["grad"], *FLAGS["fit"], *"[]()'\",=:#-\\. ", "a", "1", "-1e3", "nan", "θ", "\0"]


@settings(max_examples=600)
@given(
    st.sampled_from(list(FLAGS)),
    st.lists(st.sampled_from(WORDS) | st.text(max_size=3)),
    st.sampled_from(["", " "]),
    st.booleans(),
)
def test_the_parser_gives_only_usage_errors(magic, words, gap, expression):
    with contextlib.suppress(UsageError):
        assert isinstance(Arguments(magic, gap.join(words), expression).paths, list)


@pytest.mark.parametrize(
    ("typed", "expected"), [("%%grad --ja", "--jacobian"), ("%%fit --method l", "lsq"), ("%params b, wei", "weights")]
)
def test_completion(nb, typed, expected):
    nb.run("weights = np.ones(2)")
    with provisionalcompleter():
        found = list(nb.shell.Completer.completions(typed, len(typed)))
    assert any((typed[: each.start] + each.text).endswith(" " + expected) for each in found)


def test_help_lists_the_flags(nb):
    nb.run("%%grad?")
    assert all(flag in nb.printed for flag in FLAGS["grad"])


def test_reload_and_unload(nb):
    nb.run("a = 1.0\n%params a\n%reload_ext diffmagic")
    assert list(nb.run("%params").values) == ["a"]
    assert sum(type(each).__name__ == "DiffMagics" for each in nb.shell.configurables) == 1
    nb.run("%unload_ext diffmagic")
    assert isinstance(nb.error("%params"), UsageError)


def test_other_magics_around_and_inside(nb):
    nb.run("w = np.array([2.0])\n%params w")
    nb.run("%%time\n%%grad\n%time h = w * w\nh[0] + w[0]")
    assert (nb["grads"]["w"][0], type(nb["h"]).__name__) == (5, "ndarray")


def test_the_public_names():
    names = "CellFunction DiffmagicError Finding Fit GradientWarning Gradients MutationError blackbox fit grad"
    assert (
        diffmagic.__all__
        == (names + " gradient hessian jacobian jvp showgrad stop_gradient value_and_grad vjp").split()
    )
