"""Generated programs of views and writes, against plain NumPy and finite differences."""

import contextlib
import linecache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import diffmagic
from tests.notebook import differences
from tests.rules.tester import dropping_values

# Each gives a 2×2 view of a 4×4 array.
VIEWS = [
    "{}[:2, :2]",
    "{}[1:3, 2:]",
    "{}.T[::2, ::-2]",
    "{}[3].reshape(2, 2)",
    "{}.reshape(2, 2, 4)[:, 1, 1:3]",
    "np.flip({})[1:][1:][:2][:, ::3]",
    "np.swapaxes({}, 0, 1)[2:, 1:3]",
]
READS = [
    "{view}",
    "np.sin({view})",
    "{view} * {other}",
    "{view}[0, 1]",
    "{view}[[1, 1], [0, 0]]",
    "np.broadcast_to({view}[0], (2, 2))",
    "np.tanh({view} @ {other})",
    "w[0] * {view}",
    "w.reshape(2, 2)",
    "0.5",
    "np.exp(-{view} ** 2).sum()",
    "np.lib.stride_tricks.sliding_window_view({view}[0], 1)",
]
WRITES = [
    "{target}[...] = {value}",
    "{target}[...] += {value}",
    "alias = {target}; alias *= np.cos({value})",
    "alias[...] = alias.T - {value}",
    "{target}[1, 0] = np.sum({value})",
    "{target}[[0, 0], :] = {value}",
    "{target}[[1, 1], :] += {value}",
    "{target}[np.eye(2) > 0] = np.mean({value})",
    "np.add.at({target}, [1, 1], {value})",
    "np.multiply({value}, w[1], out={target})",
    "np.fill_diagonal({target}, np.mean({value}))",
    "total = total + np.sum(np.sin({value}) * alias)",
]
views = st.builds(str.format, st.sampled_from(VIEWS), st.sampled_from(["a", "b", "kept"]))
values = st.builds(lambda form, view, other: form.format(view=view, other=other), st.sampled_from(READS), views, views)
statements = st.builds(
    lambda form, target, value: form.format(target=target, value=value), st.sampled_from(WRITES), views, values
)
programs = st.lists(statements, min_size=1, max_size=8)


def compiled(lines):
    head = ["a = np.zeros((4, 4))", "b = np.outer(w, w[::-1]).T", "alias, total = a[:2, :2], 0.0"]
    tail = ["return total + np.sum(np.sin(a + 1) * b) + np.sum(np.cos(kept * np.arange(4)))"]
    source = "def program(w, kept):\n" + "".join(f"    {line}\n" for line in head + lines + tail)
    filename = f"<program {hash(source)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {"np": np}
    exec(compile(source, filename, "exec"), namespace)
    return namespace["program"]


def earlier():
    return np.cos(np.arange(16.0)).reshape(4, 4)


@pytest.mark.filterwarnings("ignore::diffmagic.GradientWarning")
@settings(max_examples=150)
@given(programs, st.booleans())
def test_views_and_writes(lines, large):
    program, w = compiled(lines), np.array([0.3, -0.8, 1.1, 0.6])
    plain_buffer, buffer = earlier(), earlier()
    with dropping_values() if large else contextlib.nullcontext():
        value, gradient = diffmagic.value_and_grad(program)(w, buffer)
        curvature = diffmagic.grad(lambda w: diffmagic.grad(program)(w, earlier()) @ np.arange(4))(w)
    assert value == program(w, plain_buffer)
    np.testing.assert_array_equal(buffer, plain_buffer)
    np.testing.assert_allclose(gradient, differences(lambda w: program(w, earlier()), w), rtol=1e-5, atol=1e-6)
    expected = differences(lambda w: diffmagic.grad(program)(w, earlier()) @ np.arange(4), w)
    np.testing.assert_allclose(curvature, expected, rtol=1e-4, atol=1e-4)


def test_parts_of_complex_memory():
    def loss(w):
        z = np.zeros(3, complex)
        z.real = w
        z.imag[1:] += w[:2] ** 2
        z[0] *= 1j
        return np.sum(np.abs(np.exp(z) + z.imag) ** 2)

    w = np.array([0.3, -0.8, 1.1])
    np.testing.assert_allclose(diffmagic.grad(loss)(w), differences(loss, w), rtol=1e-6)


def test_a_million_steps_need_no_recursion():
    def loss(a):
        x = 0.0
        for _ in range(1_000_000):
            x = x + a
        return x

    assert diffmagic.grad(loss)(0.5) == 1_000_000


def test_an_entry_costs_a_fixed_number_of_bytes(nb):
    nb.run("a = 2.0\nbuffer = np.zeros(1_000_000)\n%config DiffMagics.max_tape_bytes = 100_000")
    assert nb.run("%%grad a\nfor i in range(1, 1000):\n    buffer[i] = buffer[i - 1] + a\nbuffer[999]")["a"] == 999


def test_parameters_that_share_a_block(nb):
    setup = "theta = np.arange(1.0, 8.0)\nW, b, data = theta[:4].reshape(2, 2), theta[4:6], theta[6:]"
    grads = nb.grad(setup, "W b", "data[0] = 2.0\nnp.sum(W.T[0]) * data[0] + theta[1] ** 2")
    np.testing.assert_array_equal(grads["W"], [[2, 4], [2, 0]])
    assert not grads["b"].any()
    assert nb["theta"][6] == 2
    assert nb.error("%%grad W b\ntheta[[4]] = 0.0\nW.sum()").finding.params == ("b",)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        ("w += 1", "would change the parameter w"),
        ("w[w > 1] = 0", "would change the parameter w"),
        ("w.sort()", "would change the parameter w"),
        ("np.exp(w, out=w)", "would change the parameter w"),
        ("np.random.default_rng(1).shuffle(w)", "would change the parameter w"),
        ("np.median(w, overwrite_input=True); w[::-1].fill(0)", "would change the parameter w"),
        ("counts[0] = w[0]", "cut the fraction"),
        ("real[:] = 1j * w", "cut the imaginary part"),
    ],
)
def test_a_refused_write_does_not_happen(nb, write, words):
    nb.run("w, counts, real = np.array([3.5, 1.0, 2.0]), np.arange(3), np.zeros(3)")
    error = nb.error(f"%%grad w\n{write}\nw.sum()")
    assert isinstance(error, diffmagic.MutationError)
    assert words in error.finding.message
    assert (error.finding.line, error.finding.params) == (2, ("w",))
    assert [nb[name].tolist() for name in ("w", "counts", "real")] == [[3.5, 1, 2], [0, 1, 2], [0, 0, 0]]


def test_foreign_code_that_overwrites_a_saved_constant(nb):
    nb.run("import io\nw, data = np.ones(2), np.array([2.0, 3.0])")
    grads = nb.run("%%grad w\nloss = w @ data\nio.BytesIO(bytes(16)).readinto(data)\nloss")
    assert (grads["w"].tolist(), nb["data"].tolist()) == ([2, 3], [0, 0])
