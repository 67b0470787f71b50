"""Repeated eigenvalues and singular values: the gradient where the loss is smooth, and a warning where it isn't."""

import warnings

import numpy as np
import pytest
from numpy import linalg as la
from scipy import linalg as sl

import diffmagic
from diffmagic.diagnose.splitting import Original
from tests.budget import recomputing
from tests.notebook import Notebook, differences, kinds

P = np.array([[0.3, 1.0, -0.7], [-0.4, 0.9, 0.2], [1.1, -0.6, 0.5]])
Q = la.qr(np.array([[1.0, 2, 0.5], [-1, 0.3, 2], [0.7, -1.2, 0.4]]))[0]
EYE = np.eye(3)
SQUARE = np.array([[1.0, 0, 0], [0, 1, 0], [-1, 0, 0], [0, -1, 0]])
X, Y, Z = np.array([[0, 1], [1, 0]]), np.array([[0, -1j], [1j, 0]]), np.diag([1, -1])
DIRAC = [np.kron(X, X), np.kron(X, Y), np.kron(X, Z), np.kron(Z, np.eye(2))]


def having(*values):
    return Q @ np.diag(np.array(values, float)) @ Q.T


def sym(a):
    return (a + np.swapaxes(a, -1, -2)) / 2


def through(f, a, eigh=la.eigh):
    w, v = eigh(sym(a))
    return (v * f(w)[..., None, :]) @ np.swapaxes(v, -1, -2)


def rotation(a):
    u, _, vt = la.svd(a, full_matrices=False)
    return u @ vt


def kabsch(points):
    u, _, vt = la.svd(points.T @ (SQUARE @ Q))
    if la.det(u) * la.det(vt) < 0:
        u[:, -1] *= -1
    return np.sum(P * (u @ vt))


def pseudoinverse(a):
    u, s, vt = la.svd(a, full_matrices=False)
    keep = s > 0.1
    return (vt[keep].T / s[keep]) @ u[:, keep].T


def components(a, count):
    w, v = la.eigh(a.T @ a)
    top = v[:, np.argsort(w)[::-1][:count]]
    return np.sum(P * (top @ top.T))


def bands(k, eigh=la.eigh):
    return eigh(sum(k[i] * DIRAC[i] for i in range(4)))


def filled_bands(k, eigh=la.eigh):
    v = bands(k, eigh)[1][:, :2]
    return np.real(np.trace(v @ v.conj().T @ (DIRAC[0] + 2 * DIRAC[1])))


def flow(a):
    for _ in range(4):
        a = a + 0.3 * through(np.tanh, a)
    return np.sum(P * a)


def entry_by_entry(a):
    w, v = la.eigh(sym(a))
    total = np.zeros((3, 3))
    for i in range(3):
        for j in range(3):
            total[i, j] = sum(v[i, k] * v[j, k] * float(w[k]) ** 2 for k in range(3))
    return np.sum(P * total)


def by_eig(a):
    w, v = la.eig(a)
    return np.sum(P * (v * np.exp(w) @ la.inv(v))).real


def generalised(a):
    w, v = sl.eigh(sym(a), having(1, 2, 3))
    return np.sum(P * (v * np.exp(w) @ v.T))


def shrunk(a):
    u, s, vt = sl.svd(a, full_matrices=False)
    return np.sum(P[:, :2] * (u * np.tanh(s) @ vt))


def likelihood(p):
    x = np.linspace(0, 1, 30)
    w, v = la.eigh(np.exp(-((x[:, None] - x) ** 2) / p[0] ** 2))
    return np.sum((v.T @ np.sin(5 * x)) ** 2 / (w + p[1]) + np.log(w + p[1]))


def charges(potential):
    n, hop = np.full(6, 0.5), np.roll(np.eye(6), 1, 0)
    for _ in range(5):
        n = np.sum(la.eigh(np.diag(potential + n / 2) - hop - hop.T)[1][:, :3] ** 2, 1)
    return n @ np.arange(6.0)


K = np.array([0.3, -0.5, 0.8, 0.4])
SMOOTH = {
    "logarithm at the identity": (lambda a: through(np.log, a)[1, 0], EYE),
    "exponential at zero": (lambda a: np.sum(P * through(np.exp, a)), 0 * EYE),
    "stack": (lambda a: np.sum(P * through(np.sqrt, a)), np.array([EYE, having(1, 2, 3), having(2, 5, 5)])),
    "scipy": (lambda a: np.sum(P * through(np.log, a, sl.eigh)), having(2, 2, 5)),
    "generalised": (generalised, 2 * having(1, 2, 3)),
    "rotation": (lambda a: np.sum(P * rotation(a)), Q),
    "tall rotation": (lambda a: np.sum(P[:, :2] * rotation(a)), Q[:, :2]),
    "complex rotation": (lambda a: np.sum(P * rotation(a + 1j * Q)).imag, Q),
    "corotated energy at rest": (lambda a: np.sum((a - rotation(a)) ** 2), Q),
    "constant": (lambda a: np.sum(rotation(a) ** 2), Q),
    "kabsch on a square": (kabsch, SQUARE),
    "pseudoinverse": (lambda a: np.sum(P * pseudoinverse(a)), having(2, 2, 0)),
    "shrunk at rank one": (shrunk, np.outer([1.0, 2, -1], [0.5, 1])),
    "two equal components": (lambda a: components(a, 2), having(1, 3, 3)),
    "one component beside a null space": (lambda a: components(a, 1), having(0, 0, 3)),
    "filled bands": (filled_bands, K),
    "filled bands by scipy": (lambda k: filled_bands(k, sl.eigh), K),
    "a band that never splits": (lambda k: bands(k)[0][0], K),
    "Gaussian process": (likelihood, np.array([0.3, 0.1])),
    "self-consistent ring": (charges, np.zeros(6)),
    "null space": (lambda a: np.sum(P * ((rest := la.svd(a)[2][1:]).T @ rest)), P[:1]),
    "loop": (flow, having(1, 1, 2)),
    "entry by entry": (entry_by_entry, having(1, 1, 2)),
    "eig": (by_eig, (P + EYE) @ np.diag([1.0, 1, 2]) @ la.inv(P + EYE)),
    "cold Fermi function": (lambda a: np.sum(P * through(lambda w: np.tanh(300 * (w - 1) + 0.5), a)), having(1, 1, 2)),
}
ROUGH = {
    "one vector": (lambda a: la.eigh(sym(a))[1][:, 0] @ P @ la.eigh(sym(a))[1][:, 0], having(1, 1, 2)),
    "one vector with no slope": (lambda a: la.eigh(sym(a))[1][0, 0] ** 2, EYE),
    "one blurred vector": (lambda a: la.eigh(sym(a))[1][0, 0] ** 2, having(1, 1 + 3e-12, 2)),
    "smallest value": (lambda a: la.eigvalsh(sym(a))[0], having(1, 1, 2)),
    "smallest value by scipy": (lambda a: sl.eigh(sym(a), subset_by_index=[0, 0])[0][0], having(1, 1, 2)),
    "gap": (lambda a: np.diff(la.eigvalsh(sym(a)))[0], having(1, 1, 2)),
    "spectral norm": (lambda a: la.norm(a, 2), Q),
    "spectral radius": (lambda a: np.max(np.abs(la.eigvals(a))), having(1, 2, 2)),
    "half of a pair": (lambda a: components(a, 1), having(1, 3, 3)),
    "one in a stack": (lambda a: np.sum(la.eigvalsh(sym(a))[:, 0]), np.array([having(1, 2, 3), EYE])),
    "rotation of rank one": (lambda a: np.sum(P * rotation(a)), having(0, 0, 1)),
    "tall rotation of rank one": (lambda a: np.sum(P[:, :2] * rotation(a)), np.outer([1.0, 2, -1], [0.5, 1])),
    "positive part": (lambda a: np.sum(P * through(lambda w: np.maximum(w, 0), a)), np.diag([0.0, 0, 1])),
    "root at zero": (lambda a: np.sum(P * through(np.sqrt, a)), np.diag([0.0, 0, 1])),
    "Dirac point": (lambda k: bands(k)[0][0], 0 * K),
}


def gradient(loss, a):
    a = np.array(a)
    with warnings.catch_warnings(action="ignore"):
        return diffmagic.gradient(lambda: loss(a), {"a": a})


@pytest.mark.parametrize("name", SMOOTH)
def test_smooth(name):
    loss, a = SMOOTH[name]
    found, wanted = gradient(loss, a), differences(loss, a)
    assert not set(kinds(found)) - {"zero"}
    np.testing.assert_allclose(found["a"], wanted, atol=2e-7 * max(1, abs(wanted).max()))


@pytest.mark.parametrize("name", ROUGH)
def test_rough(name):
    found = gradient(*ROUGH[name])
    assert {"kink", "nonfinite"} & set(kinds(found))
    assert any("whole group" in finding.hint for finding in found.findings)


def exponential(a, eigh=la.eigh):
    return np.sum(P * through(np.exp, a, eigh))


@pytest.mark.parametrize("eigh", [la.eigh, sl.eigh])
@pytest.mark.parametrize("value", [0, 1])
def test_no_gap_costs_digits(eigh, value):
    for gap in 10.0 ** np.arange(-15, -2):
        a = having(value, value + gap, 2)
        found = gradient(lambda a: exponential(a, eigh), a)
        assert not found.findings
        np.testing.assert_allclose(found["a"], sl.expm_frechet(a, sym(P))[1], atol=1e-7)


def test_eig_at_the_identity():
    """Finite differences would pass through Jordan blocks."""
    np.testing.assert_allclose(gradient(by_eig, EYE)["a"], np.e * P, atol=1e-7)


def test_single_precision():
    a = having(1, 1, 2)
    found = gradient(exponential, a.astype(np.float32))
    assert not found.findings
    np.testing.assert_allclose(found["a"], sl.expm_frechet(a, sym(P))[1], atol=3e-3)


def test_small_values_beside_a_large_one():
    found = gradient(lambda a: through(np.log, a)[0, 1], np.diag([1e-4, 1e-4, 1e2]))
    assert not found.findings
    np.testing.assert_allclose(found["a"][0, 1], 0.5e4)


def test_the_tape_runs_again_only_if_need_be(monkeypatch):
    monkeypatch.setattr(Original, "__init__", lambda *_: pytest.fail("it ran again"))
    assert not gradient(exponential, having(1, 1.001, 2)).findings
    assert not gradient(lambda a: np.sum(la.eigvalsh(a) ** 3), EYE).findings
    assert not gradient(lambda a: components(a, 1), having(0, 0, 3)).findings
    assert not gradient(lambda a: through(np.log, a)[0, 1], np.diag([1e-5, 2e-5, 1e4])).findings


def test_long_run():
    with recomputing():
        found = gradient(flow, having(1, 1, 2))
    np.testing.assert_allclose(found["a"], differences(flow, having(1, 1, 2)), atol=1e-7)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("gap", [0, 1e-12])
def test_jacobian_and_products(gap):
    a, calls = having(1, 1 + gap, 2), []
    wanted = sl.expm_frechet(a, sym(P))[1]

    def along(t):
        calls.append(None)
        return through(np.exp, a + t * P)

    np.testing.assert_allclose(diffmagic.jacobian(along)(0.0), wanted, atol=1e-7)
    np.testing.assert_allclose(diffmagic.jvp(along, 0.0, 1.0)[1], wanted, atol=1e-7)
    np.testing.assert_allclose(diffmagic.vjp(along, 0.0)[1](Q), np.sum(Q * wanted), atol=1e-7)
    assert len(calls) == 3


def second_derivatives(f):
    for way in (diffmagic.hessian(f), lambda t: diffmagic.jvp(diffmagic.grad(f), t, 1.0)[1]):
        with warnings.catch_warnings(record=True, action="always") as caught:
            found = way(0.0)
        yield found, bool(caught)


@pytest.mark.parametrize("gap", [0, 1e-12, 1e-9, 1e-7, 1e-5, 1e-3])
def test_second_derivatives(gap):
    a = having(1, 1 + gap, 2)
    for spectrum in (la.eigvalsh, la.svdvals):
        for found, warned in second_derivatives(lambda t, spectrum=spectrum: np.sum(spectrum(a + t * sym(P)) ** 4)):
            assert not warned
            assert found == pytest.approx(
                diffmagic.hessian(lambda t: np.sum(la.matrix_power(a + t * sym(P), 2) ** 2))(0.0)
            )
    for found, warned in second_derivatives(lambda t: np.sum(P * through(np.square, a + t * P))):
        assert (warned and gap < 1e-3) or found == pytest.approx(2 * np.sum(P * (sym(P) @ sym(P))), 1e-6)


@pytest.mark.parametrize("gap", [0, 1e-12])
def test_replay(gap):
    pytest.importorskip("llvmlite")
    with Notebook() as notebook:
        notebook.shell.user_ns.update(P=P, A=having(1, 2, 3))
        cell = "w, V = np.linalg.eigh((A + A.T) / 2)\nnp.sum(P * (V * np.exp(w) @ V.T))"
        notebook.grad("", "A --compile --function f", cell)
        assert not notebook["f"].grad().findings
        a = having(1, 1 + gap, 2)
        np.testing.assert_allclose(notebook["f"].grad(A=a)["A"], sl.expm_frechet(a, sym(P))[1], atol=1e-7)


@pytest.mark.parametrize("s", [0.0, 1e-20, 1e-11, 1e-8])
@pytest.mark.parametrize(
    ("values", "slope"),
    [
        (lambda s: la.eigvals(np.array([[0, 1], [s, 0]])), -1),
        (lambda s: sl.eigvals(np.array([[1, 1], [s, 1]])), -1),
        (lambda s: la.eig(np.array([[0, 1, 0], [1, 0, 1], [s, -1, 0]]))[0], 1),
        (lambda s: np.roots([1, 0, s]), 1),
        (lambda s: np.polynomial.polynomial.polyroots([s - 2, 5, -4, 1]), -1),
    ],
)
def test_a_defective_matrix_is_right_or_reported(values, slope, s):
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = diffmagic.grad(lambda s: np.real(values(s).prod()) + 3 * s)(s)
    assert (caught and np.isnan(found) and s < 1e-8) or found == pytest.approx(slope + 3, 1e-5)
