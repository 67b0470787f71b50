"""Long runs, fits, error bars, packages and solvers on the device: each must agree with the same cells on the host.

A trial is a notebook, whose cells are parted by `---`. Its last cell gives what is compared. `A` makes an array: on the
device in the way "cupy", and on the host in the way "moved", which adds `--device gpu` to the magics. `H` fetches
an array in the way "cupy", for a library that needs that.
"""

import contextlib
import functools
import re
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest

import diffmagic
from diffmagic.core.device import to_host
from diffmagic.model.labels import entries_of
from diffmagic.model.uncertainty import Uncertainty
from tests.budget import recomputing
from tests.notebook import Notebook

PACKAGE = """
import numpy as np

TABLE = np.linspace(1, 2, 3)

def smooth(x, k):
    return np.tanh(x * k) / np.sum(x**2)

def scaled(x):
    out = np.zeros(3)
    out[:] = np.asarray(x) * TABLE
    return out

def double(x):
    x *= 2

def buffered(x):
    return np.frombuffer(memoryview(x)) * 2

class Tank:
    def __init__(self, rate):
        self.rate, self.level = rate, np.ones(3)

    def step(self):
        self.level -= 0.1 * self.rate * self.level

    def __mul__(self, other):
        return self.level * other
"""
START = """
import pickle, diffmagic
from diffmagic import grad, jvp, vjp, value_and_grad
rng = np.random.default_rng(0)
x, w, k = A([0.5, 1.0, 2.0]), A([0.3, -0.2, 0.9]), 0.7
t = A(np.linspace(0, 4, 12))
y = 3 * np.exp(-0.7 * t) + A(rng.normal(0, 0.05, 12))
p = A([2.0, 1.0])
"""
CURVE = "p[0] * np.exp(-p[1] * t) - y"
WAVE = """u = xp.zeros(12)
for i in range(4):
    u[1:-1] += 0.2 * k * (u[2:] - 2 * u[1:-1] + u[:-2]) + 0.1 * np.sin(y[1:-1] * x[i % 3])
np.sum(u**2)"""
PATHS = "z = A(rng.normal(size=2000))\n---\n"
NUMBA = """import numba
@numba.njit
def decay(x, k):
    out = np.zeros(3)
    for i in range(3):
        out[i] = x[i] * np.exp(-k * i)
    return out
@numba.njit
def halve(x):
    x /= 2
---
"""
LABELS = "import xarray as xr\nda = xr.DataArray(A([1.0, 2.0, 4.0]), dims='site')\n---\n"
PINT = "import pint\nunits = pint.get_application_registry()\nq = units.Quantity(A([1.0, 2.0, 4.0]), 'm')\n---\n"
ASTROPY = "import astropy.units as un\nq = [1.0, 2.0, 4.0] * un.m\n---\n"
MASKED = "m = np.ma.array([1.0, 2.0, 4.0], mask=[0, 1, 0])\n---\n"
SCIPY = "from scipy import integrate, interpolate, optimize, sparse, spatial, stats\n---\n%%grad x k\n"

TRIALS = {
    "long": f"%%grad x k\n{WAVE}\n---\ngrads",
    "long-hessian": f"%%grad x k --function f\n{WAVE}\n---\nf.hvp(np.ones(4))",
    "long-draws": "%%grad x\nu = x\nfor _ in range(6):\n    u = np.sin(u * A(rng.normal(size=3)))\nu.sum()\n---\ngrads",
    "compile": f"%%grad x k --compile --function f\n{WAVE}\n---\nf.grad(), f.grad(k=0.5), f.grad(x=x * 2)",
    "upstream-warning": "h = x * k\n---\n%%grad x k\nnp.sum(h * x)\n---\ngrads",
    "upstream": "h = xp.zeros(3)\nh[1:] = x[1:] * k\nv = x[:2]\n---\n%%grad x k --upstream\nh @ x + v @ v"
    "\n---\ngrads, h",
    "upstream-fit": "h = np.exp(-p[1] * t)\n---\n%%fit p --upstream\np[0] * h - y\n---\nfit, h",
    "constant": "h = x * k\n---\n%%grad x k --constant h\nnp.sum(h * x) * k\n---\ngrads",
    "jump-warning": PATHS + "%%grad x\nnp.mean((x[0] + z > 1) * (x[1] + z))\n---\ngrads",
    "jump": PATHS + "%%grad x --estimator jump\nnp.mean((x[0] + z > 1) * (x[1] + z))\n---\ngrads",
    "jump-where": PATHS + "%%grad k --estimator jump\nnp.mean(np.where(k * z > 1, z, 0) + np.floor(z + k))\n---\ngrads",
    "jump-index": PATHS + "%%grad k --estimator jump\nnp.sum((k * z)[k * z > 1])\n---\ngrads",
    "kinks": "%%grad x\nnp.sum(np.maximum(x, 1.0)) + np.max(x * A([4, 1, 1])) + np.sum(np.clip(x, 0.5, 9))\n---\ngrads",
    "branch": "%%grad x\nx[0] * 2 if x[1] >= 1.0 else x[2]\n---\ngrads",
    "eigh": "S = A(np.diag([1.0, 1, 2]))\n---\n%%grad S\ne, V = np.linalg.eigh(S + S.T)\nx @ (V * np.exp(e)) @ V.T @ w"
    "\n---\ngrads",
    "eigh-vector": "S = A(np.eye(3))\n---\n%%grad S\nnp.linalg.eigvalsh(S + S.T)[0]\n---\nkinds(grads)",
    "svd": "S = A(np.diag([1.0, 1, 2]))\n---\n%%grad S\nU, s, V = np.linalg.svd(S)\nx @ U @ V @ w\n---\ngrads",
    "eigh-jvp": "def f(S):\n    e, V = np.linalg.eigh(S)\n    return (V * np.exp(e)) @ V.T\n"
    "jvp(f, A(np.eye(3)), np.outer(x, x))",
    "fit-noise": f"s = 0.05 + t / 50\n---\n%%fit p --noise s\n{CURVE}\n---\nfit, fit.chi2, fit.residuals, p",
    "fit-covariance": f"C = A(np.eye(12) + 0.2) / 100\n---\n%%fit p --noise C\n{CURVE}\n---\nfit",
    "fit-robust": f"y[4] = 9\n---\n%%fit p --robust huber --noise 0.05\n{CURVE}\n---\nfit",
    "fit-constraint": '%%fit x --subject-to "x.sum() == 1" --subject-to "x >= w / 2"\nnp.sum(x**2)\n---\nfit',
    "fit-bounds": f"low = A([0, 0.8])\n---\n%%fit p --bounds p=low:\n{CURVE}\n---\nfit",
    "fit-gaps": f"y[3] = np.nan\n---\n%%fit p\n{CURVE}\n---\nfit, fit.dof, fit.residuals",
    "fit-blocks": f"%%fit p k\n{{'a': {CURVE}, 'b': k - x}}\n---\nfit",
    "fit-afterwards": f"%%fit p\n{CURVE}\n---\nends, copy = fit.interval('p[1]'), pickle.loads(pickle.dumps(fit))\n"
    "fit.undo()\nends, copy, p",
    "uncertainty": "%%uncertainty x=0.1 k=2% --correlation x=0.3\n{'a': np.sin(x) * k, 'b': x.sum()}\n---\nuncertainty",
    "uncertainty-arrays": "s, R = x / 9, A(np.eye(3) + 1) / 2\n---\n%%uncertainty x=s x[0]=0.2 --correlation x=R\n"
    "[x[0] * k, x @ w]\n---\nuncertainty, uncertainty.covariance",
    "uncertainty-samples": "%%uncertainty x=0.5 --samples 40 --seed 0\nnp.exp(x * 3)\n---\nuncertainty",
    "uncertainty-flat": "%%uncertainty x=0.1\nnp.cos(x - A([0.5, 1, 2]))\n---\nuncertainty",
    "uncertainty-fit": f"%%fit p\n{CURVE}\n---\n%%uncertainty --from fit\n{CURVE}\n---\nuncertainty",
    "jvp": "jvp(lambda a: {'s': np.sin(a['x']) * a['k'], 'k': a['k'] ** 2}, {'x': x, 'k': k}, {'x': w, 'k': 1.0})",
    "jvp-host-direction": "jvp(np.cumprod, x, [1, 0, 2]), jvp(lambda k: k * x, k, 1.0)",
    "jvp-nested": "jvp(grad(lambda x: np.sum(x**3)), x, w), grad(lambda x: jvp(np.sin, x, w)[1].sum())(x)",
    "vjp": "value, back = vjp(lambda x: (np.sin(x) * x[0], x.sum()), x)\nvalue, back((w, 1)), back((np.ones(3), x[0]))",
    "has_aux": "value_and_grad(lambda x: (x @ x, {'h': x * 2}), has_aux=True)(x)",
    "fit-function": f"found = diffmagic.fit(lambda p: {CURVE}, p, bounds={{'params': (0, A([9, 9]))}}, noise=t + 1)"
    "\nfound, p",
    "freeze": f"%%grad p --function f\nnp.sum(({CURVE}) ** 2)\n---\ng = pickle.loads(pickle.dumps(f.freeze()))\n"
    "v = g.x0 + 0.1\ng(v), g.jac(v), g.hess(v), g.hessp(v, v), g.unflatten(v), g(A(v))",
    "freeze-vector": f"%%grad p k --jacobian --function f\nk * ({CURVE})\n---\ng = f.freeze()\nJ = g.linearize(g.x0)\n"
    "g(g.x0), g.jac(g.x0), J @ g.x0, J.T @ np.ones(12)",
    "package": "import tanks\n---\n%%grad x k\ntanks.smooth(x, k).sum()\n---\ngrads",
    "package-arrays": "import tanks\n---\n%%grad x\ntanks.scaled(x) @ x\n---\ngrads",
    "package-buffer": "import tanks\n---\n%%grad x\nnp.sum(tanks.buffered(H(x) * 2))\n---\ngrads",
    "package-write": "import tanks\n---\n%%grad x\nh = x * x\ntanks.double(h)\nh.sum()\n---\ngrads, h",
    "package-object": "import tanks\ntank = tanks.Tank(0.1)\n---\n%%grad x\ntank.rate = x\ntank.step()\ntank.step()\n"
    "np.sum(tank * x)\n---\ngrads, tank.level, tank.rate",
    "xarray": LABELS + "%%grad x k\n(np.sin(da * x) * k).mean('site')\n---\ngrads",
    "xarray-parameter": LABELS + "%%grad da\n(da**2 * x).sum()\n---\ngrads",
    "xarray-fit": LABELS + "%%fit da\nda - x\n---\nfit.value, da",
    "xarray-written": LABELS + "%%grad x\nh = da.values * x\nda[0] = 5.0\nda.data[1] = 3\nh @ da.data * da.sum().item()"
    "\n---\ngrads, da",
    "xarray-callback": LABELS + "from scipy.optimize import brentq\n---\n%%grad da\n"
    "brentq(lambda v: float((da * v**3).sum()) - 1, 0, 1)\n---\ngrads",
    "pint": PINT + "%%grad x k\nnp.sum(q * x * k).to('cm').magnitude\n---\ngrads",
    "pint-parameter": PINT + "%%grad q\nnp.sum(q**2 * x)\n---\ngrads",
    "astropy": ASTROPY + "%%grad x k\nh = q * x * k\nnp.sum(h).to(un.cm)\n---\ngrads, h",
    "astropy-parameter": ASTROPY + "%%grad q\nnp.sum(q**2) + q[0] * q[1]\n---\ngrads",
    "astropy-value": ASTROPY + "%%grad x\nq.value @ x + q.value @ x**2 * q.sum().value\n---\ngrads",
    "astropy-written": ASTROPY + "%%grad x\nh = A(q.value) @ x\nq[0] = 5 * un.m\nh + A(q.value) @ x\n---\ngrads, q",
    "astropy-made": ASTROPY + "%%grad x\nnp.sum(x * un.m).value + un.Quantity(x, 'm').sum().value\n---\ngrads",
    "masked": MASKED + "%%grad x k\nh = m * x\nh[0] = k\nnp.mean(h**2)\n---\ngrads, h",
    "masked-parameter": MASKED + "%%grad m\nnp.sum(m**2)\n---\ngrads",
    "masked-made": "%%grad x\nnp.ma.masked_less(x * x, 0.5).mean()\n---\ngrads",
    "masked-fit": MASKED + "%%fit k\nk * x - m\n---\nfit",
    "masked-data": MASKED + "%%grad x\nA(m.filled(0)) @ x * float((m * 2).mean())\n---\ngrads",
    "numba": NUMBA + "%%grad x k\nh = decay(x, k) * x\nhalve(h)\nh.sum()\n---\ngrads, h",
    "numba-fetched": NUMBA + "%%grad x k\nA(decay(H(x), k)) @ x\n---\ngrads",
    "numba-views": "import numba\n@numba.njit\ndef shift(a, b):\n    for i in range(2):\n        a[i] += b[i]\n---\n"
    "%%grad x\nh = H(x) * 2\nshift(h[1:], h[:2])\nh.sum()\n---\ngrads",
    "numba-compile": NUMBA + "%%grad x k --compile --function f\nA(decay(H(x), k)) @ x\n---\nf.grad(), f.grad(k=0.2)",
    "numba-global": "import numba\nc = H(x)\nf = numba.njit(lambda k: k * c[1])\n---\n"
    "%%grad k c\nf(k) * c[0]\n---\ngrads",
    "linprog": SCIPY + "optimize.linprog([-3, -5], [[1, 0], [0, 2], [3, 2 * k]], H(x)).fun\n---\ngrads",
    "nnls": SCIPY + "optimize.nnls(np.eye(3) + k, H(x))[0].sum()\n---\ngrads",
    "constrained": SCIPY + "c = H(x)\nlimit = {'type': 'ineq', 'fun': lambda v: k - v.sum()}\n"
    "optimize.minimize(lambda v: np.sum((v - c) ** 2), np.zeros(3), constraints=limit, tol=1e-12).fun\n---\ngrads",
    "closure": SCIPY + "optimize.brentq(lambda v: float(np.sum(np.exp(v * x))) - 9 * k, 0, 3)\n---\ngrads",
    "switch": SCIPY + "integrate.solve_ivp(lambda s, c: (2.0 if s < k else 0.0) - c, (0, 1), H(x), rtol=1e-7).y[0, -1]"
    "\n---\ngrads",
    "bvp": SCIPY + "c = H(x)\nintegrate.solve_bvp(lambda s, v: np.vstack([v[1], k * v[0]]), "
    "lambda a, b: np.array([a[0] - c[0], b[0] - c[1]]), np.linspace(0, 1, 5), np.zeros((2, 5))).sol(0.4)[0]"
    "\n---\ngrads",
    "quad": SCIPY + "integrate.quad(lambda s: float(np.sum(x * s)) * (s < k), 0, 1, points=[0.7])[0]\n---\ngrads",
    "hull": SCIPY + "P = H(np.stack([x, w * k], 1))\n"
    "spatial.ConvexHull(P).volume + spatial.KDTree(P).query([0, 0.1])[0]\n---\ngrads",
    "tree": "from scipy.spatial import KDTree\nP = H(np.stack([x, w], 1))\ntree = KDTree(P)\n---\n%%grad P\n"
    "tree.query([0, 0.1])[0] + P[1, 1]\n---\ngrads",
    "delaunay": SCIPY + "spatial.Delaunay(H(np.stack([x, w * k], 1))).transform.sum()\n---\ngrads",
    "normal-cdf": SCIPY + "stats.multivariate_normal([0, k], [[2, k], [k, 1]]).cdf(H(x[:2]))\n---\ngrads",
    "callback-state": SCIPY + "c, calls = H(x), np.zeros(1)\ndef f(v):\n    calls[0] = 1\n    return v**3 - c\n"
    "optimize.fsolve(f, np.ones(3)).sum() * calls[0]\n---\ngrads, calls, c",
    "nan-jacobian": "%%grad x k --jacobian\nnp.sqrt(k * (y - y[3]) ** 2) * x[0]\n---\ngrads",
    "griddata": SCIPY + "interpolate.griddata([[0, 0], [1, 0], [0, 1]], H(x), [[0.1, k]]).sum()\n---\ngrads",
    "expm": SCIPY + "sparse.linalg.expm_multiply(k * np.tri(3), H(x)).sum()\n---\ngrads",
}
# These fail without the magic too.
NOT_IN_CUPY = {"package-arrays", "package-object", "astropy", "astropy-value", "astropy-made", "numba"}
NOT_IN_CUPY |= {"masked", "masked-made", "masked-fit", "xarray-written", "xarray-callback"}
REFUSED = {name for name in TRIALS if name.startswith(("astropy", "masked"))} - {"astropy-value", "masked-data"}
REFUSED |= {"numba-views"}
ON_THE_MOCK = {"upstream", "jump", "kinks", "fit-blocks", "fit-covariance", "uncertainty", "jvp", "vjp", "freeze"}
ON_THE_MOCK |= {"freeze-vector", "package", "nnls", "constrained", "quad", "callback-state", "nan-jacobian"}
MOVABLE = "%%(grad|fit).*"
NEEDS = {"xarray": "xarray", "pint": "pint", "astropy": "astropy", "numba": "numba"}


@functools.cache
def _install_package():
    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name) / "site-packages"
    path.mkdir()
    (path / "tanks.py").write_text(PACKAGE)
    sys.path.append(str(path))
    return folder


def kinds(result):
    return sorted({(finding.kind, finding.severity) for finding in result.findings if finding.kind != "host"})


def played(name, way, cp, magics=True):
    """What the last cell gives, or the error that stopped the notebook."""
    xp, source = cp if way == "cupy" else np, TRIALS[name]
    source = source.replace("H(", "xp.asnumpy(" if xp is cp else "(")
    source = re.sub("%%.*", r"\g<0> --quiet" * magics, source)
    if way == "moved":
        source = re.sub(MOVABLE, r"\g<0> --device gpu", source)
    with (
        Notebook() as nb,
        warnings.catch_warnings(action="ignore"),
        recomputing() if name.startswith("long") else contextlib.nullcontext([None]) as pieces,
    ):
        nb.shell.showtraceback = lambda *_, **__: None
        nb.shell.user_ns.update(xp=xp, A=xp.asarray, kinds=kinds)
        cells = [START, *source.split("\n---\n")]
        for cell in cells if magics else cells[:-1]:
            outcome = nb.attempt(cell)
            if not outcome.success:
                return outcome.error_before_exec or outcome.error_in_exec
        assert pieces or not magics
        return outcome.result


def outline(value):
    """A result as nested lists of host arrays and words."""
    if isinstance(value, diffmagic.Gradients):
        return [outline(value.value), outline(dict(value)), kinds(value)]
    if isinstance(value, diffmagic.Fit):
        return [outline(dict(value.params)), outline(dict(value.stderr or {})), kinds(value)]
    if isinstance(value, Uncertainty):
        return [outline(value.value), outline(value.stderr), kinds(value)]
    if isinstance(value, dict | list | tuple):
        return [outline(part) for part in (value.items() if isinstance(value, dict) else value)]
    return value if value is None or isinstance(value, str) else np.asarray(to_host(entries_of(value)))


def compare(got, want):
    if isinstance(want, list):
        assert len(got) == len(want), (got, want)
        for a, b in zip(got, want, strict=True):
            compare(a, b)
    elif isinstance(want, np.ndarray):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-7)
    else:
        assert got == want, (got, want)


@functools.cache
def on_host(name):
    if isinstance(found := played(name, "host", None), Exception):
        raise found
    return outline(found)


CASES = [(name, "cupy") for name in TRIALS] + [(name, "moved") for name in TRIALS if re.search(MOVABLE, TRIALS[name])]


def attempt(cp, name, way):
    if package := NEEDS.get(name.partition("-")[0]):
        pytest.importorskip(package)
    _install_package()
    return played(name, way, cp)


@pytest.mark.parametrize(("name", "way"), CASES)
def test_trial(cp, name, way):
    got = attempt(cp, name, way)
    if way == "cupy" and name in NOT_IN_CUPY:
        assert isinstance(got, Exception), got
        assert type(got) is type(played(name, way, cp, magics=False)), got
    elif way == "moved" and name in REFUSED:
        assert isinstance(got, diffmagic.DiffmagicError), got
        assert "drop --device gpu" in str(got).lower()
    elif isinstance(got, Exception):
        raise got
    else:
        compare(outline(got), on_host(name))


@pytest.mark.kinds("mock")
@pytest.mark.parametrize(("name", "way"), [case for case in CASES if case[0] in ON_THE_MOCK])
def test_types(cp, name, way):
    """Its kernels compute nothing, so any complaint about values is in order."""
    got = attempt(cp, name, way)
    if isinstance(got, TypeError | AttributeError | NotImplementedError):
        raise got
