"""The stand-in against the real CuPy, which needs no driver for this."""

import importlib
import json
import operator
import warnings

import numpy as np
import pytest

from tests.gpu import snapshot, worker


class Hooked:
    """Has the hooks of a traced value, and tells which one was called."""

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return f"ufunc {ufunc.__name__}.{method}"

    def __array_function__(self, func, *_):
        return f"function {func.__name__}"

    def __cupy_override_elementwise_kernel__(self, kernel, *args, **kwargs):
        return f"kernel {kernel.name} {len(args)} {sorted(kwargs)}"

    def sum(self, *_, **__):
        return "method"


DISPATCH = """
    a * t; a @ t; a < t; a ** t; divmod(a, t); op.iadd(a, t); op.itruediv(a, t); cp.sin(t); cp.add(a, t, out=a)
    cp.add(a, a, out=t); cp.where(k, t, a); sp.erf(t); cp.sum(t); np.add(a, t); np.concatenate([a, t])
    cp.concatenate([a, t]); cp.stack([a, t]); cp.dot(a, t); cp.matmul(a, t); a.dot(t); np.vecdot(a, a)
    np.linalg.vector_norm(a); np.insert(a, 0, 1.0); np.emath.sqrt(a); np.asarray(a); np.array([a[0], a[1]])
    special.erf(a); special.psi(a); special.dawsn(a); special.softmax(a); np.fft.fftshift(a); np.result_type(a, 1.0)
"""
OPERANDS = """
    a * h; h * a; a * np.array(1.0); a == np.array(1.0); a == h; a * ([1] * 6); f * np.float64(2); 2.0 * f; f * a[0]
    np.add(h, 1, out=a); np.add(a, 1, out=h); np.where(True, a, 0); np.where(np.True_, f, 0.5); np.where(h > 0, a, 0)
    cp.sin(1.0); cp.sum(1.0); cp.sum(h); cp.dot(a, 2.0); cp.concatenate([a, h]); cp.stack([a[0], 1.0])
    cp.array([a[0], a[1]]); cp.array([a[0], 1.0]); cp.array([a, h]); cp.array(1.0); cp.asarray(h); cp.full(3, a[0])
    cp.zeros(i[0]); cp.zeros_like(h); cp.broadcast_to(1.0, (2,)); cp.append(a, h); cp.take(a, [0, 1]); cp.outer(a, h)
    cp.isclose(a, h); cp.einsum('i,i', a, h); cp.cumsum(h); cp.ones(2, object); cp.asarray(np.ones(2, np.longdouble))
    cp.hstack([a, h]); cp.histogram2d(a, a, [0, 1, 2]); np.floor(z); np.cbrt(z); np.sign(z);
    np.ldexp(a, i[0]); np.mean(f); f ** 2; k - k; i / i
"""
ARGUMENTS = """
    np.add(a, 1, where=k); np.add(a, 1, order='C'); np.sum(a, where=k); np.max(a, initial=0); np.var(a, correction=1)
    np.clip(a, min=0); np.take(a, i, mode='clip'); np.sort(a, stable=True); np.reshape(a, shape=6); a.item(0)
    np.linalg.cholesky(m @ m.T, upper=True); np.add.reduce(m, keepdims=True); np.maximum.reduce(m); np.add.outer(a, a)
    np.add.accumulate(a); cp.add.at(a, i, 1.0); cp.add.at(z, i, 1.0); cp.add.at(z.real, i, 1.0); cp.multiply.at(a, i, 2)
    cp.subtract.at(a, i, 1.0); cp.maximum.at(a, i, 1.0); np.add.reduceat(a, [0, 2]); type(np.linalg.slogdet(m @ m.T))
    cp.random.default_rng(0).normal
"""
VIEWS = """
    a[0]; a[np.int64(0)]; a[i[0]]; a[np.array(0)]; m[0, 1]; next(iter(a)); a[()]; a[0][()]; a[1:][1:]; a.ravel(); m.T
    a.T; a.reshape(6); a.real; a.imag; z.real; a.conj(); np.conj(a); np.flip(a); np.diag(m); np.diagonal(m); m.T + 1
    np.broadcast_to(a, (2, 6)); np.einsum('i->i', a); m.T.copy(); m.T.copy('K'); m.T.astype('f'); cp.array(m.T)
    cp.asarray(a); cp.lib.stride_tricks.as_strided(a[2:], (2,), (-8,)); a.sum(); a.flat[1:3]; a[[0, 10]]; a[10]
    op.setitem(np.broadcast_to(a, (2, 6)), 0, 1.0); op.setitem(np.diagonal(m), 0, 1.0); a.flags.writeable; a.setflags
"""
TRANSFERS = """
    type(bool(a[0])); type(float(a[0])); type(a[0].item()); type(format(a[0], '.2f')); float(a[:1]); round(a[0])
    op.index(i[0]); hash(a); len(a[0]); memoryview(a); a[k].ndim; a[h > 0].ndim; a[i]; a[[0, 1]]; a[i[0] :].ndim
    a.nonzero()[0].ndim; np.isfinite(a).all(); np.where(k, a, 0); np.may_share_memory(a, a); np.nanmax(a); a.get()
    op.setitem(a, k, 1.0); op.setitem(a, i, h[:3]); op.setitem(a, slice(None), h); op.setitem(a, 0, np.array(1.0))
    op.setitem(a, slice(None), [1] * 6); op.setitem(a, 0, 1j); a.fill(a[0]); cp.linspace(a[0], 1.0, 3)
    cp.full((2, 3), 1.0); np.median(a); np.pad(a, 1); np.cumsum(a); np.roll(a, 1); np.take_along_axis(a, i, 0)
"""
EXPRESSIONS = [
    each.strip() for each in ";".join((DISPATCH + OPERANDS + ARGUMENTS + VIEWS + TRANSFERS).split("\n")).split(";")
]


def behaviour(cp):
    """For each expression: its exception, or what it gives and the directions in which it transfers."""
    modules = {"sp": "cupyx.scipy.special", "special": "scipy.special"}
    modules = {name: importlib.import_module(path) for name, path in modules.items()} | {"cp": cp, "np": np}
    found = {}
    for expression in filter(None, EXPRESSIONS):
        a = cp.ones(6)
        arrays = {"a": a, "m": cp.eye(3, 4), "z": a + 1j, "i": cp.arange(3), "k": a > 0, "f": a.astype("f")}
        try:
            with worker.transfers() as counted, warnings.catch_warnings(action="ignore"):
                result = eval(expression, modules | arrays | {"h": np.ones(6), "t": Hooked(), "op": operator})
        except Exception as error:
            found[expression] = type(error).__name__
            continue
        if type(result) is cp.ndarray:
            aliases = [(name, result is x) for name, x in arrays.items() if result is x or result.base is x]
            result = "device", result.dtype, result.shape, result.strides, aliases
        elif isinstance(result, np.ndarray | np.generic):
            result = "host", result.dtype, result.shape
        found[expression] = result, sorted(counted)
    return found


@pytest.mark.parametrize("real", ["mock", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_behaves_like_cupy(on, real):
    want, got = on(real, behaviour), on("standin", behaviour)
    assert {key: (got[key], want[key]) for key in want if got[key] != want[key]} == {}


@pytest.mark.kinds("driverless")
def test_snapshot_is_that_of_cupy(cp):
    stored = json.loads(snapshot.FILE.read_text())
    if cp.__version__ != stored["version"]:
        pytest.skip(f"the snapshot is of CuPy {stored['version']}")
    assert snapshot.take() == stored, "run python -m tests.gpu.snapshot"


@pytest.mark.kinds("standin")
def test_has_only_cupys_names_and_signatures(cp):
    stored, own = json.loads(snapshot.FILE.read_text()), snapshot.take()
    for title in [*snapshot.MODULES, "cupy.ndarray", "cupy.random.RandomState", "cupy.random.Generator"]:
        extra = own[title].keys() - stored[title].keys()
        assert not extra, (title, extra)
        for name, entry in own[title].items():
            if entry[0] == "(" and name != "fuse":
                assert entry == stored[title][name], (title, name, entry, stored[title][name])


@pytest.mark.kinds("standin")
def test_takes_the_inconvenient_choices(cp):
    assert np.isnan(cp.empty(2).get()).all()
    assert (cp.full(1, 1e-30, "f") * 1e-10).get() == 0
    for last_wins in (False, True):
        with worker.settings(last_wins=last_wins, garbage=last_wins):
            a = cp.zeros(1)
            a[[0, 0]] = cp.arange(2.0)
            assert a.get() == last_wins
            assert np.isfinite(cp.linalg.cholesky(-cp.eye(2)).get()).all() == last_wins
    with importlib.import_module("cupyx").errstate(linalg="raise"), pytest.raises(np.linalg.LinAlgError):
        cp.linalg.inv(cp.zeros((2, 2)))
    with worker.settings(capturing=True):
        for refused in (a.get, lambda: a[[0]], lambda: a @ a):
            with pytest.raises(RuntimeError, match="captur"):
                refused()
