import numpy as np
import pytest

from tests.notebook import kinds

MODEL = """
import collections
Pair = collections.namedtuple("Pair", "left right")
class Slotted:
    __slots__ = ("gain", "unset")
class Model:
    shared = np.ones(1)
    def __init__(self):
        self.size, self.pair, self.inner, self.me = 3, Pair(1.5, np.ones(2)), Slotted(), self
        self.inner.gain = 2.0
    @property
    def broken(self):
        raise RuntimeError("not ready")
model = Model()
"""


def test_containers_of_every_kind(nb):
    nb.run(MODEL)
    pair = nb["model"].pair
    grads = nb.run("%%grad model\nmodel.me.pair.left * model.pair[1].sum() * model.inner.gain * model.size")
    assert list(grads) == ["model.pair.left", "model.pair.right", "model.inner.gain"]
    assert (grads["model.pair[0]"], grads["model"].pair.right.tolist(), grads["model"].inner.gain) == (12, [9, 9], 9)
    assert "skipped model.size" in repr(grads)
    assert nb["model"].pair is pair
    assert nb.run("%%grad model.size model.shared\nmodel.size ** 2 * Model.shared[0]")["model.size"] == 6
    assert "RuntimeError: not ready" in str(nb.error("%params model.broken"))


def test_keys(nb):
    nb.run("bs, b = [np.ones(1), np.ones(2)], 1.0\nlast = bs[1]\n%params bs, last b  # the offsets")
    grads = nb.run("%grad b * (bs[0][0] + 2 * last.sum())")
    assert list(grads) == ["bs[0]", "bs[1]", "b"]
    assert grads["bs[-1]"] is grads["last"] is grads[nb["last"]] is grads[nb["bs"]][1] is grads["bs"][1]
    with pytest.raises(KeyError, match=r'grads\["b"\]'):
        grads[nb["b"]]
    assert "bs[5]" not in grads


def test_paths_are_resolved_at_each_run(nb):
    nb.run("θ = {'a b': 1.0, (0, 1): 1.0}\n%params θ['a b'],θ[0, 1]")
    nb.run("θ = {'a b': 5.0, (0, 1): 3.0}")
    assert dict(nb.run("%grad θ['a b'] * θ[0, 1]")) == {"θ['a b']": 3, "θ[0, 1]": 5}


def test_entries_of_an_array(nb):
    grads = nb.grad("x = np.arange(4.0)", "x[1] x[2:]", "np.sum(x ** 2)")
    assert (grads["x[1]"], grads["x[2:]"].tolist()) == (2, [4, 6])


def test_editing_the_set(nb):
    nb.run("a, b, p = 1.0, 2.0, {'u': 1.0, 'v': 2.0}\n%params a")
    assert list(nb.run("%params --add b p").values) == ["a", "b", "p['u']", "p['v']"]
    assert list(nb.run("%params --remove a p['u']").values) == ["b", "p['v']"]
    assert "not declared" in str(nb.error("%params --remove a"))
    assert "Did you mean b?" in str(nb.error("%params bb"))
    assert list(nb.run("%params").values) == ["b", "p['v']"]
    assert "No parameters are declared" in repr(nb.run("%params --clear"))


def test_rebinding_stays_in_force(nb):
    grads = nb.grad("w = np.array([1.0, 3.0])", "w", "w = w / w.sum()\nloss = w[0]")
    assert (grads["w"].tolist(), nb["w"].tolist(), type(nb["loss"])) == ([3 / 16, -1 / 16], [0.25, 0.75], np.float64)


def test_cached_input_is_state_but_a_recurrent_one_is_not(nb):
    nb.run("""
        class Cell:
            def __call__(self, x):
                self.x = x
                self.h = self.h * x
                return self.h.sum()
        cell, data = Cell(), np.array([2.0])
        cell.h = np.ones(1)
        cell(data)
    """)
    assert {name: g.tolist() for name, g in nb.run("%%grad cell\ncell(data)").items()} == {"cell.h": [2]}


def test_automatic_collection(nb):
    setup = "from math import pi\nW, n, rate, out, old, shown = np.eye(2), 2, 0.5, np.zeros(2), 1.0, 4.0\nV = W.T\ndef f(): return rate"
    grads = nb.grad(setup, "", "old = 2.0\nout[:] = V[0] * f()\nprint(shown)\nout.sum() * n * old + W[1, 1] + pi")
    assert sorted(grads) == ["W", "rate"]
    assert (grads["W"].tolist(), kinds(grads)) == ([[2, 0], [2, 1]], [])


@pytest.mark.parametrize(
    ("setup", "line", "words"),
    [
        ("W = np.eye(2); V = W.T", "V W", "Declare only the array that owns it, such as W"),
        ("m = np.ones(1).view(np.recarray)", "m", "recarray, which can't be a parameter"),
        ("s = 'text'", "s", "holds no real or complex numbers"),
        ("b = np.broadcast_to(1.0, 3)", "b", "broadcast"),
        ("deep = [1.0]\nfor _ in range(5000): deep = [deep]", "deep", "max_depth"),
        ("class A:\n    k = property(lambda self: 2.0)\na = A()", "a.k", "computed, not stored"),
        ("n = 3", "", "no parameters"),
    ],
)
def test_refusals(nb, setup, line, words):
    nb.run(setup)
    assert words in str(nb.error(f"%%grad {line}\n1.0"))


def test_unusual_arrays(nb, tmp_path):
    nb.run(f"""
        empty, frozen, single = np.zeros((0, 3)), np.ones(2), np.ones(2, np.float32)
        frozen.flags.writeable = False
        mapped = np.memmap({str(tmp_path / "data")!r}, float, "w+", shape=2)
        masked = np.ma.masked_array([1.0, 2.0], [True, False])
    """)
    grads = nb.run("%%grad empty frozen single mapped\nempty.sum() + frozen @ (mapped + 2) * single[0]")
    assert (grads["empty"].shape, grads["frozen"].tolist(), grads["mapped"].tolist()) == ((0, 3), [2, 2], [1, 1])
    assert (grads["single"].dtype, kinds(grads)) == (np.float32, [])
    for product in ("frozen * masked", "masked * frozen"):
        grads = nb.run(f"%%grad frozen\n({product}).sum() + frozen[0]")
        assert (grads.value, grads["frozen"].tolist(), kinds(grads)) == (3, [1, 2], [])
