"""Generated kernels give NumPy's numbers."""

import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import diffmagic
from diffmagic.compiler import loops
from diffmagic.compiler.lowering import Lowering
from diffmagic.compiler.memory import Memory
from diffmagic.compiler.nodes import Graph
from diffmagic.compiler.operations import FORMULAS, LOGIC
from diffmagic.compiler.places import fresh
from diffmagic.compiler.tables import Code, Procedure
from diffmagic.core.forms import form_of
from tests.compiler.cells import CELLS, SETUP
from tests.compiler.test_replay import assert_same, both

EDGES = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 5e-324, 1e-310, 1e-300, 709.7, 710.0, -745.0, -746.0, 1e300]


@pytest.mark.parametrize("name", sorted(set(FORMULAS) - set(LOGIC) - {"single"}))
def test_operations_to_the_last_places(name):
    rng, function = np.random.default_rng(0), getattr(np, name, None) or getattr(scipy.special, name)
    spread = rng.normal(size=4001) * 10 ** rng.uniform(-9, 8, 4001)
    x = np.concatenate([EDGES, spread, rng.uniform(-2, 2, 2000), np.arange(1, 500) * np.pi / 2])
    args = [x, np.roll(x, 3), np.roll(x, 5)][: getattr(function, "nin", 3)]
    with np.errstate(all="ignore"):
        want = function(*args)
    graph, memory = Graph(), Memory(np)
    result = graph.map(name, None, list(map(graph.constant, args)), form_of(want), None)
    out = memory.constant(np.zeros_like(want))
    code = Code(memory, [Procedure(Lowering(memory, graph.nodes, {}, (), [(result, out)]).items, 1)], None)
    for stage in code.stages(np.array([0]), np.array([0])):
        stage()
    got = memory.array(out, out.block.address)
    np.testing.assert_allclose(got, want, rtol=1e-15, atol=2e-16 if name == "logaddexp" else 1e-323, strict=True)


@pytest.mark.parametrize("n", [43, 120_001])
@pytest.mark.parametrize("name", CELLS)
def test_cells(nb, name, n):
    nb.run(f"xp, n = np, {n}" + SETUP)
    eager, _ = both(nb, f"print('ran')\n{CELLS[name]}")
    got = nb.run("fast.grad(w=np.array([0.9, -0.2, 0.4]), a=0.55)")
    assert (got.findings, "ran\n" in nb.printed) == ((), False)
    assert_same(got, eager.grad(w=[0.9, -0.2, 0.4], a=0.55), 1e-4 if name == "single" else 1e-8)


def test_too_many_different_kernels(nb, monkeypatch):
    monkeypatch.setattr(loops, "_MOST_STEPS", 20)
    nb.run("xp, n = np, 43" + SETUP)
    eager, fast = both(nb, "\n".join(CELLS[name] for name in ("scalars", "pairwise")) + " * s")
    assert_same(fast.grad(a=0.2), eager.grad(a=0.2))
    assert fast.grad().findings == ()


@settings(max_examples=40)
@given(arrays.mutually_broadcastable_shapes(num_shapes=2, min_dims=1, max_dims=4, max_side=11), st.data())
def test_broadcasts_views_and_sums(shapes, data):
    key = data.draw(arrays.basic_indices(shapes.result_shape, allow_newaxis=True))
    axes = data.draw(arrays.valid_tuple_axes(np.zeros(shapes.result_shape)[key].ndim))
    order = data.draw(st.sampled_from("CF"))

    def loss(x, y):
        u = np.sin(x * y)
        u[key] *= 1 + u[key]
        return np.sum(np.cos(np.sum(u[key], axes))) + np.sum(u**2)

    fast, rng = diffmagic.grad(loss, (0, 1), compile=True), np.random.default_rng(0)
    for _ in range(2):
        args = [np.asarray(rng.normal(size=shape), order=order) for shape in shapes.input_shapes]
        for got, want in zip(fast(*args), diffmagic.grad(loss, (0, 1))(*args), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-11)


@given(arrays.array_shapes(min_dims=1, max_dims=4), st.data())
def test_places_are_indexed_like_arrays(shape, data):
    key, numbers = data.draw(arrays.basic_indices(shape, allow_newaxis=True)), np.arange(np.prod(shape))
    place = fresh(shape).indexed(key)
    np.testing.assert_array_equal((place.offset + place.offsets(...)) // 8, numbers.reshape(shape)[key])
