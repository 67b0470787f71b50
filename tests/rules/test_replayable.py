"""The tester notices a flag `replayable` that doesn't hold."""

import numpy as np
import pytest

import diffmagic
from diffmagic.core.nests import plain
from diffmagic.core.op import Op
from diffmagic.dispatch.registry import RULES, Rule
from tests.rules.tester import check

LOOKING = {
    "constant": lambda x: x * np.sign(plain(x)),
    "branch": lambda x: np.abs(x) if plain(x)[0] > plain(x)[-1] else np.abs(-x),
    "closure": lambda x: Op("abs", lambda v, s=np.sign(plain(x)): v * s, [lambda g, out, v: g * np.sign(v)])(x),  # noqa: B008
}


@pytest.mark.parametrize("name", LOOKING)
def test_a_rule_that_looks_at_values_must_not_have_the_flag(name, monkeypatch):
    check("np.fabs(x)")
    monkeypatch.setitem(RULES, np.fabs, Rule(LOOKING[name], replayable=True))
    with pytest.raises(AssertionError, match=r"isn't replayable|Not equal"):
        check("np.fabs(x)")
    monkeypatch.setitem(RULES, np.fabs, Rule(LOOKING[name]))
    check("np.fabs(x)")


def test_a_pullback_that_looks_at_values_runs_afresh_in_each_replay(monkeypatch):
    pytest.importorskip("llvmlite")
    op = Op("fabs", np.fabs, [lambda g, out, x: g if plain(x)[0] > 0 else -g], elementwise=True, replayable=True)
    monkeypatch.setitem(RULES, np.fabs, Rule(op, replayable=True))
    fast = diffmagic.grad(lambda x: np.sum(np.fabs(x)), compile=True)
    assert [fast(np.full(2, x))[0] for x in (1.0, -1.0, 2.0)] == [1, -1, 1]
