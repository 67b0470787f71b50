"""`%params --remove` with wildcards."""

import pytest

SETUP = """
from types import SimpleNamespace as N
net = N(layers=[N(w=np.ones(2), eps=1e-5), N(w=np.ones(3), eps=1e-3)], eps=0.1)
p, a1, a2 = {"*": 1.0, "rate": 2.0}, 1.0, 2.0
%params net p a1 a2
"""
EPS = {"net.layers[0].eps", "net.layers[1].eps", "net.eps"}


@pytest.mark.parametrize(
    ("line", "gone"),
    [
        ("'*.eps'", EPS),
        ("*.eps", EPS),
        ('"*.eps" a1', EPS | {"a1"}),
        ("'*.eps' net.layers[0].e*", EPS),
        ("net.layers[*].w", {"net.layers[0].w", "net.layers[1].w"}),
        ("*[1]", {"net.layers[1].w", "net.layers[1].eps"}),
        ("a?", {"a1", "a2"}),
        ("*['rate']", {"p['rate']"}),
        ('*["rate"]', {"p['rate']"}),
        ("p['*']", {"p['*']"}),
    ],
)
def test_a_pattern_removes_what_it_matches(nb, line, gone):
    before = set(nb.run(SETUP).values)
    assert before - set(nb.run(f"%params --remove {line} # wildcards").values) == gone
    assert before - set(nb.run("%params").values) == gone


@pytest.mark.parametrize(
    ("line", "message"),
    [("--remove a1 '*.bias'", "No declared parameter matches *.bias"), ("--add '*.eps'", "only --remove takes")],
)
def test_a_refused_pattern_changes_nothing(nb, line, message):
    before = set(nb.run(SETUP).values)
    assert message in str(nb.error(f"%params {line}"))
    assert set(nb.run("%params").values) == before


def test_a_pattern_removes_a_deleted_variable(nb):
    nb.run("a1 = a2 = b = 1.0\n%params a1 a2 b\ndel a1")
    assert list(nb.run("%params --remove 'a*'").values) == ["b"]
