"""Bare rows and the other quick ways must do exactly what Python, NumPy and the rules do."""

import math
import operator
import signal
import sys
import warnings

import autograd.numpy as anp
import numpy as np
import pytest
from autograd.extend import defvjp, primitive
from hypothesis import given, settings
from hypothesis import strategies as st

import diffmagic
from diffmagic.capture.code.hooks import call
from diffmagic.core import blocks, machine, scalars
from diffmagic.core.backward import Backward
from diffmagic.core.leaves import argument
from diffmagic.core.nests import plain
from diffmagic.core.op import step_of
from diffmagic.run.recording import recording
from tests.notebook import differences, kinds

BINARY = [
    getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow", "lt", "le", "gt", "ge", "eq", "ne")
]
BINARY += [max, min, math.pow, *(ufunc for ufunc in scalars.CODES if ufunc.nin == 2)]
UNARY = [operator.neg, abs, float, *(ufunc for ufunc in scalars.CODES if ufunc.nin == 1)]
UNARY += [math.sqrt, math.exp, math.log, math.log1p, math.sin, math.cos, math.tan, math.atan, math.tanh, math.fabs]
REALS = st.floats(-4, 4) | st.sampled_from([0.0, -0.0, 1.0, 2.0, 1e308, 1e-308, 5e-324, math.inf, math.nan])
NUMBERS = REALS | REALS.map(np.float64) | st.integers(-3, 3) | st.integers(-3, 3).map(np.int64)


class Watched(Backward):
    """Overriding `pull` sends every row through its op's rules."""

    def pull(self, step, g, wanted):
        return super().pull(step, g, wanted)


def outcome(function, *args):
    with warnings.catch_warnings(record=True) as heard, np.errstate(all="warn"):
        warnings.simplefilter("always")
        try:
            value = function(*args)
        except (ArithmeticError, ValueError, TypeError) as error:
            return None, type(error)
    return value, (type(plain(value)), np.asarray(plain(value)).tobytes(), len(heard))


@settings(max_examples=1500)
@given(st.sampled_from(BINARY + UNARY), NUMBERS, NUMBERS, st.sampled_from([(0,), (1,), (0, 1)]))
def test_a_step_on_numbers(function, a, b, moving):
    args = [a, b] if function in BINARY else [a]
    want = outcome(function, *args)[1]
    with recording(sys._getframe()) as (tape, _):
        traced = [argument(str(i), x)[1] if i in moving or len(args) == 1 else x for i, x in enumerate(args)]
        value, got = outcome(call(function), *traced)
        step = step_of(value)
    if isinstance(want, tuple) and plain(value) != plain(value):
        got, want = (got[0], got[2]), (want[0], want[2])  # the sign of a NaN means nothing
    assert got == want
    if step is not None and step.live and not tape.is_general(step.index):
        quick, ruled = (sweep(tape).run([(step, np.float64(0.7))]) for sweep in (Backward, Watched))
        assert quick.keys() == ruled.keys()
        np.testing.assert_allclose([quick[leaf] for leaf in quick], [ruled[leaf] for leaf in quick], rtol=1e-12)
    tape.release()


VIEWS = ["x", "x.T", "x[::-1]", "x[:, ::2]", "x[1]", "x[:, 1]", "x[1:, 1:]", "x[:1]", "x[:, :1]"]


@pytest.mark.parametrize("function", [operator.add, operator.sub, operator.mul, operator.truediv])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("other", ["v * v", "2", "0.0", "1e308", "np.float64(1e-308)", "np.float32(3)", "v[..., :1]"])
def test_a_step_on_short_arrays(function, view, other):
    x = np.arange(1.0, 13).reshape(3, 4) / 7
    with recording(sys._getframe()) as (tape, _):
        for swapped in (1, -1):
            found = []
            for each in (x, argument("x", x)[1]):
                v = eval(view, {"x": each})
                value, facts = outcome(function, *(v, eval(other, {"v": v, "np": np}))[::swapped])
                found.append((facts, value.strides))
            assert found[0] == found[1]
    tape.release()


def test_a_loop_takes_no_objects():
    with recording(sys._getframe()) as (tape, _):
        a, y = argument("a", 0.5)[1], call(np.zeros)((2, 1000))
        for i in range(1, 1000):
            y[1, i] = call(max)(y[1][i - 1] * a, 0.0) + call(math.sin)(a) if a > 0 else 0
    assert tape.size > 5000 and len(tape.table) < 5
    tape.release()


@pytest.mark.parametrize("key", ["3", "-4", "2 ** 70", "np.int64(-9)", "0, 0", "1.0"])
@pytest.mark.parametrize("line", ["y[{}] = a", "a = y[{}]"])
def test_a_bad_index_gives_numpys_error(nb, key, line):
    body = f"y = np.ones(5)[1:4]\ny[0] = a\n{line.format(key)}\na"
    nb.run("a = 1.0")
    want, got = nb.error(body), nb.error(f"%%grad a\n{body}")
    assert (type(got), str(got)) == (type(want), str(want))


def test_a_read_only_array_is_not_written(nb):
    cell = "%%grad a\ny = a * np.ones(3)\ny.flags.writeable = False\ny[0] = a\na"
    nb.run("a = 1.0")
    assert "read-only" in str(nb.error(cell))


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer")
def test_an_interrupt_stops_the_sweep_and_its_writes_are_redone():
    with recording(sys._getframe()) as (tape, _):
        a, y = argument("a", 0.5)[1], call(np.zeros)(50)
        for i in range(200_000 if machine.COMPILED else 5000):
            y[i % 50] = y[i % 50 - 1] * a + i
        seed = step_of(y[-1]), np.float64(1)
    before, sweep = plain(y).copy(), Backward(tape)

    def interrupt(*_):
        if not np.array_equal(plain(y), before) and not stopped:
            stopped.append(True)
            raise KeyboardInterrupt

    stopped, old = [], signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 1e-3, 1e-3)
        with pytest.raises(KeyboardInterrupt):
            sweep.run([seed])
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, old)
    assert not sweep.leaves and np.array_equal(plain(y), before)
    tape.release()


LONG = [
    "np.mean((p[0] * np.exp(-p[1] * t) * np.cos(p[2] * t) + p[0] - t) ** 2)",
    "np.sum(np.sqrt(np.sum((p[:3, None, None] * A[:, :, None] [None, :200, :2, 0] - p[0]) ** 2, axis=-1) + 1))",
    "np.sum((u := np.tanh(A * p[0] + p[1] * A[0])) * u[::-1] * u[:, :1] + np.maximum(u, 0.1) / p[2])",
    "np.sum(np.sqrt(np.sum(((q := A[:, :2] * p[:2])[:, None] - q[None]) ** 2, axis=-1) + p[2]))",
    "np.sum(np.sin((A * p[0]) @ A[0] + A[1] @ (B := A * p[1])) + B @ np.cos(B @ A[2] * p[2]))",
]


@pytest.mark.parametrize("loss", LONG)
def test_long_arrays(nb, monkeypatch, loss):
    monkeypatch.setattr(blocks, "CORES", 2)
    setup = "t, A = np.linspace(0, 3, 300_001), np.random.default_rng(0).uniform(-0.1, 0.1, (600, 600))"
    grads = nb.grad(f"{setup}\np = np.array([1.5, 0.3, 2.0])\ndef loss(p): return {loss}", "p", "loss(p)")
    assert grads.value == nb["loss"](nb["p"]) and not kinds(grads)
    np.testing.assert_allclose(grads["p"], differences(nb["loss"], nb["p"], 1e-7), rtol=1e-4)


def test_a_long_step_warns_at_its_line(nb):
    nb.run("a, t = 1.0, np.linspace(1, 0, 300_000)")
    with pytest.warns(RuntimeWarning, match="divide by zero") as heard:
        nb.run("%%grad a\nu = a / t\nu[0]")
    assert [each.lineno for each in heard] == [2]


def test_a_long_argument_is_neither_changed_nor_confused_with_an_alias():
    x = np.ones(blocks.LONG)
    assert np.all(diffmagic.grad(lambda v: np.sum(v * x))(x) == 1)
    assert np.all(diffmagic.grad(lambda v, u: np.sum(v * u))(x, x) == 1)
    first, second = diffmagic.grad(lambda v, u: np.sum(v + u), (0, 1))(x, x)
    assert np.all(first == 1) and not np.shares_memory(first, second) and first.flags.writeable
    with pytest.raises(diffmagic.MutationError):
        diffmagic.grad(lambda v: np.add(v, 1, out=v).sum())(np.ones(blocks.LONG))


@pytest.mark.parametrize("joined", ["anp.r_[x, 2 * x[0], 0:3]", "anp.c_[x, x * x]", "anp.r_['0,2', x, x]"])
def test_autograds_joiners(nb, joined):
    setup = f"import autograd.numpy as anp\nx = np.array([1.0, 2.0])\ndef loss(x): return np.sum({joined} ** 2)"
    grads = nb.grad(setup, "x", "loss(x)")
    assert not grads.findings and anp.allclose(grads["x"], differences(nb["loss"], nb["x"]))


@pytest.mark.parametrize(
    "cell",
    [
        "y, i = np.zeros(4), np.array(1)\ny[i:] = a\ni += 1\n(y * np.arange(4)).sum()",
        "x, i = a * np.ones(5000), np.array(3000)\ns = x[:i].sum()\ni -= 1\ns",
        "t = np.asarray(a)\nt * 2 + t[()] + np.where(a > 0, a, 0.0).item()",
        "y = np.zeros(3)\ny[:2] = a\ns = (y * y).sum()\ny.setflags(write=False)\ns",
        "def f():\n    global r\n    held = Held()\n    r = weakref.ref(held)\n    return a * a\nf() * (r() is None)",
        "y = a * np.ones(3)\nwindows(y, 2, writeable=True)[1] = a * a\ny.sum()",
        "y = np.zeros(3)\ndef add(_):\n    for _ in range(500): y.__iadd__(a)\nlist(Pool(4).map(add, range(4)))\ny[0]",
    ],
)
def test_what_changes_after_a_step(nb, cell):
    nb.run("import weakref\nfrom concurrent.futures import ThreadPoolExecutor as Pool\nclass Held: pass")
    nb.run("windows = np.lib.stride_tricks.sliding_window_view")
    below, value, above = (nb.run(f"a = {a}\n{cell}") for a in (1.25, 1.5, 1.75))
    grads = nb.grad("a = 1.5", "a", cell)
    assert (grads.value, grads["a"], grads.findings) == (value, 2 * (above - below), ())


def test_a_write_to_overlapping_windows_is_refused(nb):
    nb.run("a = 1.0")
    cell = "%%grad a\ny = a * np.ones(4)\nnp.lib.stride_tricks.sliding_window_view(y[:3], 2, writeable=True)[:] = 0\na"
    assert "more than once" in nb.error(cell).finding.message


@pytest.mark.parametrize("cell", ["np.hypot(a, ring)", "np.sum(a * x, axis=ring)", "np.sum(held)", "(a * x)[deep]"])
def test_a_cyclic_or_deep_nest_is_an_error(nb, cell):
    nb.run("a, x, ring, deep = 1.0, np.ones(2), [0], 0\nring.append(ring)\nfor _ in range(100_000): deep = (deep,)")
    assert isinstance(nb.error(f"%%grad a\nheld = [a]\nheld.append(held)\n{cell}"), ValueError | TypeError)


def test_a_buffer_that_a_rule_reuses_is_not_handed_out():
    buffer, double = np.zeros(3), primitive(lambda x: 2 * x)
    defvjp(double, lambda ans, x: lambda g: np.multiply(g, 2, out=buffer))
    slope = diffmagic.grad(lambda x: double(x).sum())(np.ones(3))
    assert list(slope) == [2, 2, 2] and not np.shares_memory(slope, buffer)
