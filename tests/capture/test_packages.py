"""Installed packages, each written here and put where an installer would put it."""

import importlib
import sys
import textwrap

import numpy as np
import pytest

from diffmagic.core.values import is_traced
from tests.notebook import differences, kinds

W = "w = np.array([0.5, 1.5, 2.0])"


@pytest.fixture
def install(tmp_path, monkeypatch, nb):
    folder = tmp_path / "site-packages"
    (folder / "pkg").mkdir(parents=True)
    monkeypatch.syspath_prepend(folder)

    def install(source):
        (folder / "pkg" / "__init__.py").write_text("import numpy as np\n" + textwrap.dedent(source).lstrip("\n"))
        importlib.invalidate_caches()
        nb.run("import pkg")
        return nb["pkg"]

    yield install
    sys.modules.pop("pkg", None)


def assert_right(nb, cell, setup=""):
    def plainly(w):
        *statements, last = f"{setup}\n{cell}".splitlines()
        names = {"np": np, "pkg": nb["pkg"], "w": w}
        exec("\n".join(statements), names)
        return eval(last, names)

    for _ in range(2):  # the second time, its caches are warm
        grads = nb.grad(f"{W}\n{setup}", "w", cell)
        assert (grads.value, grads.findings) == (plainly(nb["w"]), ())
        assert np.allclose(grads["w"], differences(plainly, nb["w"]))


LIBRARY = """
import contextlib, dataclasses, functools, math, operator

TABLE = np.array([1.0, 2.0, 3.0])
up, down = lambda x: x + 273.0, lambda x: x - 273.0

def simple(x, scale=2.0, *, shift=TABLE):
    x = np.asarray(x, dtype=float)
    assert type(x) is np.ndarray
    return math.exp(x[0]) + float(np.sum(scale * x[1:, None] * shift))

@functools.singledispatch
def generic(x):
    return math.sin(x)

@functools.lru_cache
def cached(x):
    return math.cos(x)

@np.errstate(all="ignore")
def decorated(x):
    return math.tan(x)

def terms(x):
    for each in x:
        yield math.sqrt(each)

def closure(a):
    def inner(b):
        nonlocal a
        a = math.hypot(a, b)
        return a
    return inner

@dataclasses.dataclass
class Point:
    x: float

    def __post_init__(self):
        self.__hidden = math.log(self.x)

    @functools.cached_property
    def size(self):
        return math.exp(2 * self.__hidden)

class Vector:
    __slots__ = ("entries",)
    __array_priority__ = 10

    def __init__(self, entries):
        self.entries = np.array(entries, float)

    def __mul__(self, other):
        return type(self)(np.asarray(other) * self.entries)

    __rmul__ = __mul__

    def __getitem__(self, i):
        return float(self.entries[i])

    def __array__(self, dtype=None, copy=None):
        return self.entries

    def __float__(self):
        return math.sqrt(self.entries @ self.entries)

class Longer(Vector):
    def __init__(self, entries):
        super().__init__([*entries, 1.0])

class Filter:
    def __init__(self):
        self.state, self.parts, self.steps = np.ones(3), [np.zeros(3)], 0

    def step(self, x):
        self.steps += 1
        self.state *= x
        self.parts[0] += np.sin(self.state)

class Tagged(np.ndarray):
    def doubled(self):
        return 2 * operator.methodcaller("copy")(self)

_buffer = np.zeros(3)

def put(x):
    if False:
        return [each for each in x]
    _buffer[:] = x
    Tagged.last = 2 * x

def total(parts):
    return np.sum(sum(parts) + _buffer**2)

_results = {}

def remembered(x):
    key = hash((x.tobytes(), 1))
    if key not in _results:
        _results[key] = np.sum(x**3)
    return _results[key]
"""


@pytest.mark.parametrize(
    "cell",
    [
        "pkg.simple(w) + pkg.simple([w[2], 1, w[0]], shift=w)",
        "pkg.up(w[0]) * pkg.down(w[1])",
        "pkg.generic(w[0]) + pkg.cached(w[1]) + pkg.decorated(w[2])",
        "np.sum(list(pkg.terms(w)))",
        "f = pkg.closure(w[0])\nf(w[1]) + f(w[2])",
        "pkg.Point(w[1]).size + w[0]",
        "float(w * pkg.Vector([1, 2, 3]) * w[0]) + pkg.Longer(w)[1] + np.sum(np.sin(pkg.Vector(w)))",
        "f = pkg.Filter()\nf.state *= w[0]\nf.step(w)\nf.step(w)\nf.parts[0].sum()",
        "t = (w * w).view(pkg.Tagged)\nt[0] = w[1]\n(-t.doubled()).cumsum()[-1] + np.linalg.norm(t) + sum(t)",
        "pkg.remembered(w) + w[0]",
        "pkg.put(w)\nf = pkg.Filter()\nf.step(w)\npkg.total([1.0]) + pkg.total(f.parts)",
    ],
)
def test_a_package_is_followed(nb, install, cell):
    package = install(LIBRARY)
    before = package.Vector.__mul__.__code__, set(vars(package.Tagged)) | {"last"}
    assert_right(nb, cell)
    assert (package.Vector.__mul__.__code__, set(vars(package.Tagged)) | {"last"}) == before
    assert not any(map(is_traced, [*package._results.values(), *vars(package.Tagged).values()]))


def test_an_object_from_an_earlier_cell(nb, install):
    install(LIBRARY)
    assert_right(
        nb, "f.step(w)\nv.entries[0] = w[1]\nf.parts[0].sum() + float(v)", "f, v = pkg.Filter(), pkg.Vector([1, 2])"
    )
    assert (nb["f"].steps, type(nb["f"].state), type(nb["f"].parts[0])) == (1, np.ndarray, np.ndarray)


def test_extra_runs_are_taken_back(nb, install):
    install(LIBRARY)
    grads = nb.grad(f"{W}\nf = pkg.Filter()", "w --check", "f.step(w)\nf.state.sum() * f.steps")
    assert (list(grads["w"]), kinds(grads), nb["f"].steps, list(nb["f"].state)) == ([1, 1, 1], [], 1, [0.5, 1.5, 2])


def test_without_a_traced_value_nothing_is_rewritten(nb, install):
    install("import sys\ndef size(x):\n    return len(sys._getframe().f_code.co_code) + 0 * x")
    assert nb.grad(W, "w", "pkg.size(1.0) * w[0]").value == nb["pkg"].size(1.0) * 0.5
    assert nb.grad(W, "w", "pkg.size(w[0])").value > nb["pkg"].size(1.0)


FAILING = """
calls, rng = [], np.random.default_rng(0)

class Counter(list):
    made = 0
    __len__ = lambda self: self.count

    def __init__(self):
        self.count, self.total = 0, np.zeros(3)

    def add(self, x, told):
        told()
        calls.append(len(calls))
        self.count += 1
        self.total += x + rng.normal()
        whole = np.zeros(3, int)
        Counter.made += 1
        np.multiply(10, x, out=whole, casting='unsafe')
        return whole.sum() / 10 + self.total.sum()
"""


def test_a_call_that_fails_with_tracers_is_made_once_on_plain_values(nb, install):
    package = install(FAILING)
    grads = nb.grad(f"{W}\nc, log = pkg.Counter(), []", "w", "y = 2 * w\nc.add(y, lambda: log.append(1))")
    (finding,) = grads.findings
    assert (finding.kind, finding.source) == ("escaped", "c.add(y, lambda: log.append(1))")
    assert "pkg/__init__.py, line 18" in str(finding)
    assert grads.value == pytest.approx(16 + 3 * np.random.default_rng(0).normal())
    assert (package.calls, nb["c"].count, package.Counter.made, nb["log"]) == ([0], 1, 1, [1])


def test_a_packages_own_error_is_raised_once(nb, install):
    package = install("calls = []\ndef positive(x):\n    calls.append(1)\n    raise ValueError('too low')")
    grads = nb.grad(W, "w", "try:\n    pkg.positive(w)\nexcept ValueError as error:\n    print(error)\nw.sum()")
    assert (grads.findings, package.calls, nb.printed.count("too low")) == ((), [1], 1)


def test_a_call_that_cannot_be_repeated_says_why(nb, install):
    install("def cut(items):\n    out = np.zeros(1, int)\n    return np.add(0, sum(items), out, casting='unsafe')")
    nb.run(W)
    assert "cut the fraction" in str(nb.error("%%grad w\npkg.cut(x for x in w) + w[0]"))


def test_a_write_to_a_parameter_is_refused(nb, install):
    install(
        "class Box:\n    __slots__ = ['x']\n    def __init__(self, x): self.x = x\n    def clear(self): self.x[0] = 0"
    )
    nb.run(W)
    assert nb.error("%%grad w\npkg.Box(w).clear()\nw.sum()").finding.kind == "mutation"
    assert nb["w"][0] == 0.5


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("return struct.unpack('d', struct.pack('d', x))[0]", "escaped"),
        ("return int(math.frexp(x)[0] * 2**53) / 2**53", "escaped"),
        ("whole = np.zeros(1, int); whole[0] = 10 * x; return whole[0]", "escaped"),
        ("return 0.0 if np.array_equal([x, 1], [0.5, 1]) else x * x - 0.25", "kink"),
        ("return 0.0 if x == 0.5 else x * x - 0.25", "kink"),
        ("return 0.0 if abs(x - 0.5) < 1e-9 else x * x - 0.25", "kink"),
    ],
)
def test_a_finding_names_both_lines(nb, install, body, kind):
    install(f"import math, struct\ndef f(x):\n    {body}")
    (finding,) = nb.grad("k = 0.5", "k", "y = pkg.f(k)\ny + k").findings
    assert (finding.kind, finding.severity, finding.source) == (kind, "warning", "y = pkg.f(k)")
    assert "pkg/__init__.py, line 4" in str(finding)


def test_a_finding_skips_a_wrapper_that_exec_made(nb, install):
    install("""
        def inner(x):
            return 0.0 if x == 0.5 else x * x - 0.25
        exec(compile("def f(x):\\n    return inner(x)", "<generated> 1", "exec"))
    """)
    (finding,) = nb.grad("k = 0.5", "k", "y = pkg.f(k)\ny + k").findings
    assert (finding.kind, finding.source) == ("kink", "y = pkg.f(k)")


FORMULAS = """
import inspect, sys
def scope(depth):
    frame = inspect.currentframe().f_back
    for _ in range(depth):
        frame = frame.f_back
    return {**frame.f_globals, **frame.f_locals}
def model(formula, data):
    return eval(compile(formula, "<formula>", "eval"), scope(1), {"data": data})
def compiled(name, out=None):
    caller = sys._getframe(1)
    value = np.asarray({**caller.f_globals, **caller.f_locals}[name])
    return np.sin(value, out=out)
def fill(out, callback):
    out[:] = callback()
def double(matrix):
    matrix.data *= 2
"""


@pytest.mark.parametrize(
    ("cell", "slope"),
    [
        ("pkg.model('np.sum(square(data) * other)', w)", [1, 6, 12]),
        ("pkg.model('np.sum(square(data))', other) * w[0]", [14, 0, 0]),
        ("def f(k):\n    return pkg.model('k * data.sum()', w)\nf(2 * w[0])", [9, 1, 1]),
        ("pkg.compiled('other')[0] * w[0]", [np.sin(1), 0, 0]),
        ("pkg.compiled('view').sum() + w[0]", None),
        ("y = np.zeros(3)\npkg.compiled('w', y)\ny.sum() + w[0]", None),
    ],
)
def test_a_package_that_reads_its_callers_variables(nb, install, cell, slope):
    install(FORMULAS)
    nb.run(f"{W}\nview, other = w[:2], np.arange(1.0, 4)\ndef square(x):\n    return x * x")
    value = nb.run(cell)
    grads = nb.run(f"%%grad w\n{cell}")
    assert (grads.value, kinds(grads)) == (value, [] if slope else ["escaped"])
    assert slope is None or np.allclose(grads["w"], slope)


@pytest.mark.parametrize(
    "cell",
    [
        "y = np.zeros(3)\npkg.fill(y, lambda: 2 * w)\ny.sum() + w[0]",
        "m = sparse.csr_array(np.diag(w))\npkg.double(m)\nm.sum() + w[0]",
        "s = io.StringIO()\ncsv.writer(s).writerow([2 * w.sum()])\nfloat(s.getvalue()) + w[0]",
    ],
)
def test_what_plain_code_writes_is_reported(nb, install, cell):
    install(FORMULAS)
    nb.run("%config DiffMagics.leave_alone = ['pkg']")
    try:
        grads = nb.grad(f"{W}\nimport csv, io\nfrom scipy import sparse", "w", cell)
    finally:
        nb.run("%config DiffMagics.leave_alone = []")
    assert (grads.value, kinds(grads)) == (8.5, ["escaped"])


DETOURS = """
import io, pickle
class Writer(pickle._Pickler):
    pass
def dump(value, path):
    with open(path, "wb") as file:
        Writer(file).dump(value)
    return [path]
def load(path):
    with open(path, "rb") as file:
        return pickle.load(file)
def cached(value, known={}):
    stream = io.BytesIO()
    Writer(stream).dump(value)
    if stream.getvalue() not in known:
        known[stream.getvalue()] = float(np.sum(value))
    return known[stream.getvalue()]
def number(word):
    return float(word)
def scaled(x, text):
    return x * number(text.split()[0])
"""


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("pkg.dump(2 * w, path)\nw[0]", []),
        ("pkg.dump(2 * w, path)\npkg.load(path).sum() + w[0]", ["escaped"]),
        ("pkg.cached(2 * w) + w[0]", ["escaped"]),
        ("pkg.scaled(w[0], f'{w[1]} km')", ["escaped"]),
        ("pkg.scaled(w[0], '2.5 km')", []),
    ],
)
def test_a_detour_through_bytes_or_text_is_reported(nb, install, tmp_path, cell, expected):
    install(DETOURS)
    nb.run(f"{W}\npath = {str(tmp_path / 'saved')!r}")
    value = nb.run(cell)
    grads = nb.run(f"%%grad w\n{cell}")
    assert (grads.value, kinds(grads)) == (value, expected)


def test_source_that_has_changed_is_not_used(nb, install, tmp_path):
    install("def f(x):\n    return x + 2.0")
    (tmp_path / "site-packages" / "pkg" / "__init__.py").write_text("\ndef f(x):\n    return x * 2.0\n")
    grads = nb.grad("k = 0.5", "k", "pkg.f(k)")
    assert (grads.value, kinds(grads)) == (2.5, ["escaped"])


def test_settings(nb, install):
    install(LIBRARY)
    nb.run("%config DiffMagics.leave_alone = ['pkg']")
    assert kinds(nb.grad(W, "w", "pkg.simple(w)")) == ["escaped"]
    nb.run("%config DiffMagics.leave_alone = []")
    nb.grad(W, "w --compile --function f", "pkg.simple(w)")
    assert "a call into pkg can't be recorded" in str([nb["f"].grad() for _ in range(2)][-1].findings[0])
    nb.run("%config DiffMagics.follow = ['pkg']")
    nb.grad(W, "w --compile --function f", "pkg.up(w[0] * w[1])")
    assert [nb["f"].grad().findings for _ in range(2)] == [(), ()]


def test_scipys_followed_code_is_replayed_as_one_call(nb):
    setup = f"{W}\nfrom scipy import signal\nx = np.sin(np.arange(30.0))"
    nb.grad(setup, "w --compile --function f", "np.sum(signal.filtfilt(w, [3.0, 0.2], x) ** 2)")
    for w in nb["w"] * [[1.1], [1.2], [1.3]]:
        found = nb["f"].grad(w=w)
        assert found.findings == ()
        assert np.allclose(
            found["w"], differences(lambda w: np.sum(nb["signal"].filtfilt(w, [3, 0.2], nb["x"]) ** 2), w)
        )


def test_saving_is_quiet_until_the_file_is_read(nb, install, tmp_path):
    install(
        "def save(x, path):\n    with open(path, 'wb') as file:\n        file.write(bytes(memoryview(x.__array__())))"
    )
    setup = f"{W}\npath = {str(tmp_path / 'w')!r}"
    assert nb.grad(setup, "w", "pkg.save(2 * w, path)\nw.sum()").findings == ()
    assert kinds(nb.grad(setup, "w", "pkg.save(2 * w, path)\nnp.fromfile(path).sum() + w[0]")) == ["escaped"]


@pytest.mark.parametrize(
    ("package", "setup", "cell"),
    [
        ("numpy", "a = np.ma.array(data)", "h = a.data @ w\na[0] = 5"),
        ("astropy", "from astropy.units import m\na = data * m", "h = a.value @ w\na[0] = 5 * m"),
        ("astropy", "from astropy.units import m\na = data * m", "h = np.sum(a * w).value\na *= 2"),
        ("xarray", "import xarray\na = xarray.DataArray(data)", "h = a.data @ w\na[0] = 5"),
        ("xarray", "import xarray\na = xarray.DataArray(data)", "h = (a * w).sum()\na *= 2"),
    ],
)
def test_constant_object_that_is_written_after_it_was_read(nb, package, setup, cell):
    pytest.importorskip(package)
    grads = nb.grad(f"{W}\ndata = np.array([1.0, 2.0, 4.0])\n{setup}", "w", f"{cell}\nh")
    assert (grads["w"].tolist(), grads.findings) == ([1, 2, 4], ())
    assert np.asarray(nb["a"])[0] in (2, 5)
