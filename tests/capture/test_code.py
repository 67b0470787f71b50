"""Ordinary Python behaves as it does without the magic, and is put back afterwards."""

import gc
import operator
import signal
import sys
import threading

import numpy as np
import pytest

from diffmagic.core.tape import Step, current_tape
from diffmagic.core.threads import state
from diffmagic.core.values import is_traced
from tests.notebook import kinds

SETUP = """
import copy, functools, json, logging, numbers, operator, pickle, threading
from scipy import sparse
from scipy.integrate import solve_ivp
a, w = 1.5, np.array([0.5, 2.0])
class Base:
    def area(self):
        return math.pi * a
class Shape(Base):
    __hidden = 2
    def area(self):
        return self.__hidden * super().area()
    def __rmul__(self, other):
        return math.exp(other)
def maker(held):
    return lambda: np.array([held[0], 1.0])
closure, bound, partial = maker(w), w.dot, functools.partial(np.multiply, w)
@functools.lru_cache
def cached(x):
    return math.sin(x)
cached(a)
exec("def sourceless(x):\\n    out = np.zeros(2)\\n    out[0] = math.sin(x)\\n    return out")
"""


@pytest.mark.parametrize(
    "body",
    [
        "Shape().area() + a * Shape() + w[0]",
        "closure().sum() + bound(w) + partial(a).sum()",
        "cached(a) * cached(a) + sourceless(w[0])[0]",
        "sum(map(math.sin, w)) + functools.reduce(operator.mul, [a, a]) + max(w, key=abs)",
        "print(a, w, [a], f'{a:.2f} {w[0]!r}', '%.1f %s' % (a, w), round(a), type(w), type(a))\na * w[0]",
        "print(isinstance(a, numbers.Real), np.isscalar(a), np.iterable(a), hasattr(a, 'shape'), np.asarray(w) is w)\na * w[0]",
        "match a:\n    case float(x) if x > 1:\n        y = x * w[1]\ny",
        "ramp = np.arange(2) / 2\nramp[0] = a\nramp @ w",
        "box = np.empty(2, object)\nbox[0], box[1] = a, w[0]\nnp.sum(box.astype(float) ** 2)",
        "out = []\nworker = threading.Thread(target=lambda: out.append(math.sin(a)))\nworker.start()\nworker.join()\nout[0] + w[0]",
        "logging.getLogger().debug('%f', a)\ntext = json.dumps({'a': a})\ncopy.copy(w)[0] * copy.deepcopy([a])[0]",
        "x = a\nx += 1\nv = w * 1\nv.shape = (2, 1)\nv.flat[1] = x\nfloat(v.sum())",
        "eval('w[0]') * a",
        "shape = Shape()\nobject.__setattr__.__get__(shape)('k', 2 * a)\nshape.k * w[0]",
        "r = solve_ivp(lambda t, y: -a * y, (0, 1), w, dense_output=True, rtol=1e-10, atol=1e-12)\n"
        "copy.deepcopy(r.sol)(0.5).sum()",
        "m = sparse.csr_array(np.diag(w))\nprint(*[row.format for row in m])\nsum(a * row.sum() for row in m)",
        "m = copy.deepcopy(sparse.csr_matrix(np.diag(w)).todense())\na * m.A[0, 0] * (7 not in m)",
        "a * np.sum(w * (w.flat > 1)) + any(w.flat == 3) + np.sum(w * w.flat) + w.flat @ w + w.flat.copy()[0]",
        "it = np.outer(w, [1, a]).T.flat\nfirst = next(it)\nprint(it.index, it.coords)\nfirst * sum(it) + it[1] * next(it)",
        "pairs = np.broadcast(w, a)\nx, y = next(pairs)\nx * y + sum(x / y for x, y in pairs) * pairs.index",
        "v = w * 1\nline = np.poly1d(v)\nkept = copy.deepcopy(line)\nv[0] = a\nkept(2.0) * line(3.0) + line @ w",
        "copy.deepcopy(np.polynomial.Legendre(w, [0, a]))(0.3) + copy.copy(w.sum)()",
    ],
)
def test_same_as_plain(nb, body):
    nb.run(SETUP)
    value = nb.run(body + "\n")
    printed = nb.printed.rpartition("Out[")[0]
    grads = nb.run(f"%%grad a w --check\n{body}")
    assert (grads.value, kinds(grads)) == (value, [])
    assert nb.printed.startswith(printed)


@pytest.mark.parametrize(
    "detour",
    [
        "pickle.loads(pickle.dumps(a))",
        "json.loads(json.dumps([a]))[0]",
        "float(f'{a:.3f}')",
        "eval(repr(a))",
        "np.frombuffer(w.tobytes())[0]",
        "(np.save(folder + '/w', w), np.load(folder + '/w.npy'))[1][0]",
        "__import__('struct').unpack('d', __import__('struct').pack('d', a))[0]",
        "float(__import__('fractions').Fraction(a) * 2)",
        "list(memoryview(w))[0]",
        "__import__('operator').methodcaller('__float__')(a)",
    ],
)
def test_no_silent_exit(nb, tmp_path, detour):
    grads = nb.grad(f"{SETUP}\nfolder = {str(tmp_path)!r}", "a w", f"a + w[0] + {detour}")
    assert kinds(grads) == ["escaped"]
    assert "incomplete" in repr(grads)


def test_local_module(nb, tmp_path, monkeypatch):
    (tmp_path / "physics.py").write_text(
        "import math\nimport numpy as np\ngravity = 9.8\n\n\ndef fall(t):\n    out = np.zeros(1)\n"
        "    out[0] = gravity * math.pow(t, 2) + math.floor(t)\n    return out\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "physics", raising=False)
    nb.run("import physics\nt = 2.0")
    code = nb["physics"].fall.__code__
    assert dict(nb.run("%%grad t physics.gravity\nphysics.fall(t)[0]")) == {"t": 39.2, "physics.gravity": 4}
    assert (nb["physics"].fall.__code__, type(nb["physics"].gravity)) == (code, float)
    (tmp_path / "physics.py").write_text("def fall(t):\n    return [t * 100]\n")
    assert nb.run("%%grad t\nphysics.fall(t)[0]")["t"] == 39.2  # the loaded code counts, not the edited file
    nb.run("import importlib\nimportlib.reload(physics)")
    assert nb.run("%%grad t\nphysics.fall(t)[0]")["t"] == 100


def test_a_value_that_outlives_its_run_is_plain(nb):
    nb.grad("a = 2.0", "a", "def squares():\n    x = a * a\n    yield x\n    yield x + 1\ngen = squares()\nnext(gen)")
    assert type(nb.run("next(gen)")) is float


def test_warnings_point_at_the_users_line(nb):
    nb.run("w = np.array([-1.0, 1.0])")
    with pytest.warns(RuntimeWarning, match="invalid value") as caught:
        nb.run("%%grad w\nx = 1\nnp.nansum(np.sqrt(w))")
    assert caught[0].category is RuntimeWarning


def test_a_magic_inside_traced_code_is_refused(nb):
    nb.run("a = 1.0\ndef inner():\n    %grad a\n    return a")
    assert "can't run inside" in str(nb.error("%%grad a\ninner()"))
    assert type(nb["a"]) is float


def interrupted(action, moment):
    """Run with an interrupt at one of the places where Python looks for signals. Returns the error, and their count."""
    count = 0

    def profile(frame, event, arg):
        nonlocal count
        if event in ("call", "c_return"):
            count += 1
            if count == moment:
                signal.raise_signal(signal.SIGINT)

    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        sys.setprofile(profile)
        action()
    except KeyboardInterrupt as error:
        return error, count
    finally:
        sys.setprofile(None)
        assert signal.signal(signal.SIGINT, inherited) is signal.default_int_handler
    return None, count


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # it may land in a finalizer
@pytest.mark.parametrize("how", ["magic", "function", "transform", "fit"])
def test_interrupts_at_any_moment(nb, how):
    nb.run("""
        import diffmagic
        w, buffer = np.ones(3), np.zeros(3)
        held = {"pair": (w, 2.0)}
        def work(scale=1.0):
            for i in range(3):
                buffer[i] = math.sin(scale * i + w[i] * held["pair"][1])
            return (buffer * buffer).sum()
        %params w held
    """)
    nb.run("%%grad --function f\nwork()")
    action = {
        "magic": lambda: nb.shell.run_cell_magic("grad", "--quiet", "work()"),
        "function": lambda: nb["f"].grad(w=np.zeros(3)),
        "transform": lambda: nb["diffmagic"].grad(nb["work"])(2.0),
        "fit": lambda: nb.shell.run_cell_magic("fit", "w --quiet --method adam --steps 2 --no-compile", "work()"),
    }[how]
    originals = nb["w"], nb["held"]["pair"], nb["work"].__code__
    action()
    start = threading.Thread.start
    moments = interrupted(action, 0)[1]
    errors = []  # as in a notebook, the traceback keeps any generator that was left open from being closed
    for moment in np.random.default_rng(0).integers(1, moments, 100):
        nb["w"][:] = 1
        errors.append(interrupted(action, moment)[0])
        now = nb["w"], nb["held"]["pair"], nb["work"].__code__
        assert all(map(operator.is_, originals, now)), moment
        assert not is_traced(nb["buffer"]) and current_tape() is None and gc.isenabled(), moment
        assert state.run_lock.outermost and threading.Thread.start is start, moment
        assert (abs(nb["w"] - 1) <= (0.5 if how == "fit" else 0)).all(), moment
    assert errors.count(None) < 10
    assert kinds(nb.run("%%grad --check\nwork()")) == []


def test_reruns_leave_no_tape_behind(nb):
    nb.run("w = np.ones(3)")

    def objects(runs):
        for _ in range(runs):
            nb.shell.run_cell_magic("grad", "w --quiet", "h = np.tanh(w)\nh[0] = 1\nh.sum()")
        gc.collect()
        return gc.get_objects()

    before = len(objects(20))
    after = objects(1000)
    assert len(after) - before < 1000
    assert sum(type(each) is Step for each in after) < 1000


def test_limits(nb):
    nb.run("a, w = 1.0, np.ones(10_000)\n%config DiffMagics.max_steps = 5000")
    error = nb.error("%%grad a\nx = a\nwhile True:\n    x = x + a\nx")
    assert (error.finding.line, "max_steps" in error.finding.hint) == (4, True)
    nb.run("%config DiffMagics.max_tape_bytes = 1_000_000")
    assert "max_steps" in str(nb.error("%%grad w\nx = w\nwhile True:\n    x = np.sin(x)\nx"))  # it is recomputed
    assert "max_tape_bytes" in str(nb.error("%%grad w\nx = w\nwhile True:\n    x = np.append(x, x)\nx"))
    nb.run("%config DiffMagics.max_jacobian = 1000")
    assert "max_jacobian" in str(nb.error("%%grad w --jacobian\nw[:2]"))


def test_astype_on_other_arrays(nb):
    nb.run("a, text = 2.0, np.array([['1', '2'], ['3', '4']])")
    assert nb.run("%grad a * text.astype(float, order='F').ravel('K')[1]").value == 6
    assert nb.run("%grad np.array([[a, a * a], [3 * a, 1]], object).astype(float, order='F').ravel('K')[1]")["a"] == 3
    assert isinstance(nb.error("%grad a * text.astype(float, casting='safe').sum()"), TypeError)


def test_fortran_code_that_writes_to_a_constant(nb):
    nb.run("import scipy.linalg\nw = np.ones(3)")
    grads = nb.run("%%grad w\nx = np.array([1.0, 2, 3])\ny = w @ x\nscipy.linalg.blas.dscal(2.0, x)\ny + x[0]")
    assert (grads["w"].tolist(), grads.value, kinds(grads)) == ([1, 2, 3], 8, [])


def test_subclasses_of_numbers(nb):
    nb.run("import enum\nclass Gain(float): pass\nLevel = enum.IntEnum('Level', 'low high')\nw, a = np.ones(2), 2.0")
    grads = nb.run("%%grad w a\n(w * Gain(3) + Level.high * w).sum() + a * Level.high + Gain(4) / a")
    assert (grads["w"].tolist(), grads["a"], kinds(grads)) == ([5, 5], 1, [])


@pytest.mark.parametrize(("read", "checked"), [("items", True), ("alias", False)])
def test_an_iterator_that_the_cell_replaces_is_no_obstacle_to_a_check(nb, read, checked):
    nb.run("a = 1.5\nalias = items = iter([1, 2, 3])")
    grads = nb.run(f"%%grad a --check\nitems = iter([1])\na * next({read})")
    assert (grads["a"], kinds(grads)) == (1, [] if checked else ["mismatch"])
    assert next(nb["alias"]) == (1 if checked else 2)
