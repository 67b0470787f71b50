"""Each probe holds for the installed libraries, and its feature becomes a finding if it fails."""

import subprocess
import sys

import autograd.numpy as anp
import numpy as np
import pytest
from scipy import interpolate, special, stats

import diffmagic
from diffmagic import compat

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore::diffmagic.GradientWarning")

PROBES = {name: probe for name, probe in vars(compat).items() if isinstance(probe, compat.Probe)}
GRID = np.arange(5.0)
USES = [
    ("DISPATCH", lambda x: np.max(pd.Series(x))),
    ("VECTORIZE", lambda x: np.vectorize(lambda v: v * v)(x)),
    ("FROMPYFUNC", lambda x: np.frompyfunc(lambda v: v * v, 1, 1)(x).astype(float)),
    ("SPLINES", lambda x: interpolate.InterpolatedUnivariateSpline(GRID, x)(1.5)),
    ("SPLINES", lambda x: interpolate.interp1d(GRID, x)(1.5)),
    ("EXPONENTIAL", lambda x: pd.Series(x).ewm(span=2).mean().to_numpy()),
    ("AUTOGRAD_ARRAY", lambda x: anp.array(x)),
]
# Here a general mechanism takes over, and gives these findings in its own words.
FALLBACKS = [
    ("VECTORIZE", lambda x: np.vectorize(lambda v: v * x[1])(GRID), ["escaped"]),
    ("FROMPYFUNC", lambda x: np.frompyfunc(lambda v: v * x[1], 1, 1)(GRID).astype(float), []),
    ("SPLINES", lambda x: interpolate.interp1d(GRID, GRID**2)(x[1]), ["numeric"]),
    ("FROZEN", lambda x: stats.multivariate_normal(x).logpdf(GRID), ["escaped"]),
    ("ORTHOGONAL", lambda x: special.legendre(3)(x), ["numeric"]),
]
# The adapter is chosen when it is imported, so this takes a process of its own.
UNKNOWN_PANDAS = """
import numpy as np, pandas as pd, diffmagic

del pd.core.generic.NDFrame._update_inplace
x = np.array([1.0, 2.0])
data, view = pd.Series([3.0, 4.0]), pd.Series(x, copy=False)

def column():
    frame = pd.DataFrame({"a": data})
    frame["b"] = x
    return frame["b"].sum()

for use in (lambda: pd.Series(x).sum(), lambda: (data * x).sum(), lambda: (x * data).sum(), lambda: view.sum(), column):
    found = diffmagic.gradient(lambda: use() + x[0], {"x": x})
    assert found.value == use() + x[0]
    print([finding.kind for finding in found.findings], diffmagic.compat.TABLES.why in str(found.findings[0]))
"""
# These are asked when their rules are imported, too.
FOLLOWING = {"PORTABLE", "RADIAL", "RIGID", "ROTATIONS"}
UNKNOWN_SCIPY = f"""
import numpy as np, diffmagic.compat

for name in {FOLLOWING}:
    getattr(diffmagic.compat, name).holds = False
from scipy import interpolate, spatial

x, sites = np.array([1.0, 2.0, 0.5]), np.arange(3.0)[:, None]
for use in (
    lambda: spatial.transform.Rotation.from_rotvec(x).magnitude(),
    lambda: interpolate.RBFInterpolator(sites, x)([[0.5]])[0],
):
    found = diffmagic.gradient(lambda: use() + x[0], dict(x=x))
    print(found.value == use() + x[0], *(finding.kind for finding in found.findings))
"""


def run(source):
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


ON_DEVICE = {"CUPY_GENERATOR", "CUPY_GLOBALS"}  # tests/gpu has these


@pytest.mark.parametrize("name", [name for name in PROBES if name not in ON_DEVICE])
def test_the_probe_holds(name):
    if name in ("RIGID", "ROTATIONS"):
        pytest.importorskip("scipy", "1.17")
    if name.startswith("NUMBA"):
        pytest.importorskip("numba")
    assert PROBES[name].holds


def test_a_part_of_scipy_that_is_unknown_is_not_followed():
    assert run(UNKNOWN_SCIPY).splitlines() == ["True escaped"] * 2


def test_each_probe_is_made_to_fail():
    elsewhere = {"BYTECODE", "CLASSES", "NUMBA", "NUMBA_DRAWS", "TABLES"}
    assert {name for name, *_ in USES + FALLBACKS} | elsewhere | ON_DEVICE | FOLLOWING == set(PROBES)


def before_and_after(name, use, monkeypatch):
    """The gradients while the probe holds, and once it has failed."""
    x = np.array([0.5, 1.2, 3.0, 2.0, 0.1])
    sound = diffmagic.gradient(lambda: np.sum(use(x)) + x[0], {"x": x})
    assert not sound.findings
    monkeypatch.setattr(PROBES[name], "trial", lambda module: module._gone)
    monkeypatch.delattr(PROBES[name], "holds")
    found = diffmagic.gradient(lambda: np.sum(use(x)) + x[0], {"x": x})
    assert found.value == sound.value and not PROBES[name].holds
    return sound, found


@pytest.mark.parametrize(("name", "use"), USES)
def test_a_failed_probe_gives_an_escape_with_its_reason(name, use, monkeypatch):
    (finding,) = before_and_after(name, use, monkeypatch)[1].findings
    assert finding.kind == "escaped" and PROBES[name].why in str(finding)


@pytest.mark.parametrize(("name", "use", "kinds"), FALLBACKS)
def test_a_failed_probe_loses_no_gradient_silently(name, use, kinds, monkeypatch):
    sound, found = before_and_after(name, use, monkeypatch)
    assert [finding.kind for finding in found.findings] == kinds
    assert kinds == ["escaped"] or np.allclose(found["x"], sound["x"])


def test_unknown_bytecode_gives_a_finding_where_there_is_no_source(monkeypatch):
    scope = {}
    exec("def use(x): return x * (type(x) is not list)", scope)
    sound, found = before_and_after("BYTECODE", scope["use"], monkeypatch)
    assert compat.BYTECODE.why in str(found.findings[0]) and np.allclose(found["x"], sound["x"])


def test_an_unknown_cloudpickle_stops_a_freeze(nb, monkeypatch):
    nb.grad("a = 1.0", "a --function f", "a * a")
    monkeypatch.setattr(compat.CLASSES, "holds", False)
    with pytest.raises(diffmagic.DiffmagicError, match=compat.CLASSES.why):
        nb["f"].freeze()


def test_an_unknown_pandas_gives_findings(tmp_path):
    (tmp_path / "script.py").write_text(UNKNOWN_PANDAS)
    lines = run(f"import runpy; runpy.run_path({str(tmp_path / 'script.py')!r})").splitlines()
    assert [line.split()[0] for line in lines] == ["['escaped']"] * 5 and lines[0].endswith("True")


def test_no_library_is_imported_until_a_probe_is_asked():
    source = f"import runpy, sys; runpy.run_path({compat.__file__!r}); print(*sys.modules)"
    assert not {"scipy", "pandas", "autograd"} & set(run(source).split())
