"""Functions whose source is unusual, out of date or missing."""

import gc
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import diffmagic
from diffmagic.core.positions import USER_FILES

LOSS = "3 * np.sum(x ** 2) if type(x) is np.ndarray else np.sum(x)"


def test_autoreload(nb, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    file = tmp_path / "edited_model.py"
    unchanged = "def rough(x):\n    return np.floor(float(x[0]))\n"
    text = "import numpy as np\ndef loss(x):\n{0}class Model:\n    def loss(self, x):\n{1}" + unchanged
    file.write_text(text.format("    return np.sum(x)\n", "        return np.sum(x)\n"))
    try:
        nb.run("%load_ext autoreload\n%autoreload 2\nimport edited_model as m\nx = np.array([1.0, 2.0, 3.0])")
        assert nb.run("%grad m.loss(x) + m.Model().loss(x) + m.rough(x)").value == 13
        body = f"    # a comment\n\n    y = np.sqrt(x - 1)\n    return ({LOSS}) + float(x[0])\n"
        file.write_text(text.format(body, textwrap.indent(body, "    ")))
        os.utime(file, (2e9, 2e9))
        for call in ("m.loss(x)", "m.Model().loss(x)"):
            grads = nb.run(f"%grad {call}")
            assert (grads.value, list(grads["x"]), grads.findings) == (43, [7, 12, 18], ())
        assert nb.run("%grad m.rough(x)").findings[0].source == "    return np.floor(float(x[0]))"
    finally:
        nb.run("%autoreload 0")
        sys.modules.pop("edited_model", None)


def test_a_function_whose_assertion_pytest_has_rewritten():
    def loss(x):
        assert x.shape == (3,) and len(x) > 1
        return float(np.float64(3) * np.sum(x**2)) if type(x) is np.ndarray else np.sum(x)

    value, slope = diffmagic.value_and_grad(loss)(np.array([1.0, 2.0, 3.0]))
    assert (value, list(slope)) == (42, [6, 12, 18])


def test_without_source(nb):
    source = f"def loss(x):\n    return ({LOSS}) + sum([float(v) for v in x]) + (id(x) == id(x[...].base))"
    grads = nb.grad(f"exec({source!r})\nx = np.array([1.0, 2.0, 3.0])\nwant = loss(x)", "x", "loss(x)")
    assert (grads.value, list(grads["x"]), grads.findings) == (nb["want"], [7, 13, 19], ())


@pytest.mark.parametrize("name", ["diffuse", "with_jitter", "vectorize", "jit"])
def test_a_decorators_name_means_nothing(nb, name):
    definition = f"def {name}(f):\n    return lambda a: 2 * f(a)\n@{name}\ndef f(a):\n    return math.exp(float(a))\n"
    assert nb.grad(definition + "a = 0.0", "a", "f(a)")["a"] == 2
    assert nb.grad("a = 0.0", "a", definition + "f(a)")["a"] == 2


@pytest.mark.parametrize("where", ["before", "inside"])
@pytest.mark.parametrize("form", ["@quickly\ndef f(n): return {}", "def g(n): return {}\nf = quickly(g)"])
def test_a_compiler_gets_the_plain_function(nb, where, form):
    pytest.importorskip("numba")
    definition = form.format("np.arange(n).sum()") + "\n"
    setup = "from numba import njit as quickly\na = 1.0\n" + definition * (where == "before")
    grads = nb.grad(setup, "a", definition * (where == "inside") + "a * f(4)" + " + 0 * g(2)" * ("g(" in form))
    assert grads["a"] == 6 and not grads.findings


def test_checkpoint_is_the_identity(nb):
    setup = """
        from autograd import checkpoint
        calls, a = [], 0.5
        class Layer:
            @checkpoint
            def __call__(self, x):
                calls.append(1)
                return a * x * len(calls)
    """
    cell = "x = Layer()(Layer()(1.0))\nfor i in (2, 3): x = checkpoint(lambda y: y * i)(x)\nx"
    assert nb.grad(setup, "a", cell)["a"] == 12 and nb["calls"] == [1, 1]


@pytest.mark.parametrize(
    "cell",
    [
        " + ".join(["a"] * 600),
        "if a < 0: r = 0\n" + "".join(f"elif a < -{i}: r = 0\n" for i in range(300)) + "else: r = 600 * a\nr",
        "def f(n): return f(n - 1) if n else np.mean([a])\n600 * f(room)",
        "import json\njson.dumps(shallow)\n300 * a * deep[0]",
        "np.shape(a), repr(ring), os.fspath('') in ring\n600 * a",
    ],
    ids=["terms", "branches", "recursion", "tuples", "cycle"],
)
@pytest.mark.parametrize("flags", ["", "--check"])
def test_depth_that_python_takes(nb, cell, flags):
    setup = """
        import os, sys, traceback
        a, deep, shallow, ring = 0.5, np.ones(1), None, []
        ring.append(ring)
        for i in range(5000):
            deep, shallow = (2.0, deep), (2.0, shallow) if i < 400 else shallow
        room = sys.getrecursionlimit() - len(traceback.extract_stack()) - 40
    """
    limit = sys.getrecursionlimit()
    assert nb.grad(setup, f"a {flags}", cell)["a"] == 600
    assert type(nb["a"]) is float and sys.getrecursionlimit() == limit


@pytest.mark.parametrize(
    "cell",
    [
        "try: w[0] = 1\nexcept Exception: pass\nw.sum()",
        "try: w[0] = 1\nexcept: raise ValueError\nw.sum()",
        "def f():\n    try: w[0] = 1\n    finally: return 1\nf() * w.sum()",
        "t = w[0]\nwhile True:\n    try: t = t + 1\n    except: pass\nt",
        "import contextlib\nt = w[0]\nwhile True:\n    with contextlib.suppress(Exception): t = t + 1\nt",
    ],
)
def test_a_refusal_cant_be_swallowed(nb, cell):
    nb.run("w = np.arange(3.0)\n%config DiffMagics.max_steps = 1000")
    assert nb.error(f"%%grad w\n{cell}").finding.kind == ("limit" if "while" in cell else "mutation")
    assert list(nb["w"]) == [0, 1, 2]


def test_an_inner_gradients_own_refusal_can_be_caught(nb):
    cell = "def f(v):\n    v[0] = 1\ntry: grad(f)(np.ones(2))\nexcept MutationError: pass\n2 * a"
    assert nb.grad("from diffmagic import grad, MutationError\na = 1.0", "a", cell)["a"] == 2


def test_garbage_is_collected_during_a_run(nb):
    cell = """
        alive = weakref.WeakSet()
        for _ in range(20000):
            node = Node()
            node.me = node
            alive.add(node)
        a * len(alive)
    """
    assert gc.isenabled() and nb.grad("import weakref\nclass Node: pass\na = 1.0", "a", cell)["a"] < 10000


def test_a_package_in_a_target_folder_is_installed(tmp_path):
    (tmp_path / "thing-1.0.dist-info").mkdir()
    (tmp_path / "thing-1.0.dist-info" / "RECORD").write_text("thing/__init__.py,,\nsingle.py,,\n")
    assert not USER_FILES[str(tmp_path / "thing" / "core.py")] and not USER_FILES[str(tmp_path / "single.py")]
    assert USER_FILES[str(tmp_path / "mine.py")]


def test_replay_needs_no_cache_folder():
    pytest.importorskip("numba")
    script = """
        import numba.core.caching, diffmagic
        numba.core.caching.CacheImpl._locator_classes = []
        import diffmagic.compiler.host
        slope = diffmagic.grad(lambda x: x * x, compile=True)
        print(slope(1.0), slope(2.0))
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, check=True)
    assert done.stdout == "2.0 4.0\n"
