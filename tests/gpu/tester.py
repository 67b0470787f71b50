"""Testing an expression on device arrays against the same expression on the host."""

import functools
import importlib
import itertools
import warnings
from unittest import mock

import numpy as np
import scipy.special

import diffmagic
from diffmagic.core import op
from diffmagic.core.device import module_of, to_host
from diffmagic.core.nests import plain
from diffmagic.diagnose import analysis
from diffmagic.diagnose.analysis import Analysis
from tests.gpu import worker
from tests.rules.tester import CONSTANTS, INPUTS, compile_expression, directions, names_in, parts


def project(result):
    """A result as one number, on the result's own device and without a transfer."""
    total = 0.0
    for part in parts(result):
        flat = np.ravel(part)
        flat = np.real(flat * (0.6 + 0.8j)) if np.iscomplexobj(flat) else flat * 1.0
        weights = np.cos(1.0 + 2.3 * module_of(flat).arange(flat.size)) + 0.1
        total = total + np.sum(flat * weights) + 0.1 * np.sum(np.sin(flat))
    return total


def along(gradients, ways):
    return sum(np.real(np.sum(np.conj(g) * way)) for g, way in zip(gradients, ways, strict=True))


def slope(loss, values, ways):
    ahead, behind = (loss(*(v + h * way for v, way in zip(values, ways, strict=True))) for h in (1e-6, -1e-6))
    return float(ahead - behind) / 2e-6


def moved(cp, value):
    return cp.asarray(value) if isinstance(value, np.ndarray) and value.dtype.kind in "fciub" else value


def on_device(cp, scope, library):
    """The names of an expression, with arrays moved. `library` is what `np` stands for: CuPy or NumPy."""
    on_gpu = {np: cp, np.linalg: cp.linalg, np.fft: cp.fft}
    on_gpu[scipy.special] = importlib.import_module("cupyx.scipy.special")
    names = {name: moved(cp, value) for name, value in ({"np": np} | CONSTANTS | scope).items()}
    return {n: on_gpu.get(v, v) if library is cp and type(v) is type(np) else v for n, v in names.items()}


def forms(cp, expression, scope, libraries):
    """The function and its inputs, with numbers on the host and on the device, where plain CuPy can compute it."""
    names = names_in(expression)
    scalars = worker.kind != "mock" and any(np.ndim(INPUTS[name]) == 0 for name in names)
    for convert in [lambda x: moved(cp, x), cp.asarray][: 1 + scalars]:
        for library in libraries or (cp, np):
            function = compile_expression(expression, names, on_device(cp, scope, library))
            values = [convert(INPUTS[name]) for name in names]
            try:
                with worker.transfers() as counted:
                    result = function(*values)
                project(result)
            except Exception:
                continue
            if module_of(*parts(result), *values) is cp:
                yield function, values, result, counted
                break


def check(cp, expression, scope=None, *, order=2, tolerance=1e-5, quiet=True, equal=None, libraries=None, **_):
    """Returns what became of each form that CuPy can compute: "rule", or "numeric" if only the device lacks a rule.

    If it is `quiet`, an expression that needs no transfer must need none for its gradient either. `equal` is the
    expression for the host, if that differs. `np` stands for the first of `libraries` that can compute it.
    """
    names, outcomes = names_in(expression), []
    host = _Run(compile_expression(equal or expression, names, scope), [INPUTS[name] for name in names])
    with warnings.catch_warnings(action="ignore"):
        for function, values, result, counted in forms(cp, expression, scope or {}, libraries):
            device = _Run(function, values)
            with mock.patch.object(op, "KEEP_BELOW", 2):  # the path of large arrays
                _compare_types(device, result)
            outcomes.append("numeric" if "numeric" in device.kinds - host.kinds else "rule")
            if worker.kind != "mock":
                exact = "numeric" not in device.kinds
                _compare_values(cp, device, host, result, tolerance, order > 1 and exact and len(outcomes) == 1)
                if quiet and not (counted or device.kinds or device.careful) and module_of(*values) is cp:
                    _compare_transfers(device)
    return outcomes


class _Run:
    """A function at some values, with its result, its gradient and the kinds of its findings."""

    def __init__(self, function, values):
        self.function, self.values, self.everything = function, values, tuple(range(len(values)))

    def loss(self, *values):
        return project(self.function(*values))

    @functools.cached_property
    def _outcome(self):
        results, kinds, conclude = [], set(), Analysis.conclude

        def loss(*values):
            results.append(self.function(*values))
            return project(results[0])

        def concluding(instance, gradients):
            findings = conclude(instance, gradients)
            kinds.update(finding.kind for finding in findings)
            return findings

        with (
            mock.patch.object(Analysis, "conclude", concluding),
            mock.patch.object(analysis, "Careful", wraps=analysis.Careful) as careful,
            worker.transfers() as self.transfers,
        ):
            gradient = diffmagic.grad(loss, self.everything)(*self.values)
        self.careful = careful.called  # the pass that looks at each step, after a NaN
        return plain(parts(results[0])), gradient, kinds

    result = property(lambda self: self._outcome[0])
    gradient = property(lambda self: self._outcome[1])
    kinds = property(lambda self: self._outcome[2])

    def curvature(self, ways):
        first = diffmagic.grad(self.loss, self.everything)
        return diffmagic.grad(lambda *values: along(first(*values), ways), self.everything)(*self.values)


def _compare_types(device, result):
    for got, want in ((device.result, parts(result)), (device.gradient, device.values)):
        got, want = ([(type(x), np.shape(x), np.result_type(x)) for x in each] for each in (got, want))
        assert got == want, (got, want)


def _close(got, want, rtol, atol):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(to_host(a), to_host(b), rtol, atol)


def _compare_values(cp, device, host, result, tolerance, second):
    _close(device.result, parts(result), 1e-12, 1e-14)
    assert device.kinds - {"numeric"} <= host.kinds, (device.kinds, host.kinds)
    there = directions(host.values, 1)
    here = [moved(cp, way) for way in there]
    if worker.kind == "gpu" and not np.allclose(float(project(result)), project(host.result), equal_nan=True):
        _close([along(device.gradient, here)], [slope(device.loss, device.values, here)], 1e-4, 1e-6)
        return  # a factorisation whose vectors have other signs than LAPACK's
    _close(device.gradient, host.gradient, tolerance, tolerance / 100)
    if second:
        _close(device.curvature(here), host.curvature(there), 10 * tolerance, tolerance)


def _compare_transfers(once):
    twice = _Run(lambda *values: [once.function(*values), once.function(*values)], once.values)
    assert not twice.kinds
    assert once.transfers == twice.transfers, f"transfers grow from {once.transfers} to {twice.transfers}"


def table_of(module):
    """The calls of `check` that a module of tests/rules makes."""
    calls, original = [], module.check
    module.check = lambda expression, scope=None, **options: calls.append((expression, scope, options))
    try:
        for name, test in vars(module).items():
            if name.startswith("test_") and "check" in test.__code__.co_names:
                for arguments in _parameters(test):
                    test(**arguments)
    finally:
        module.check = original
    return [call for call in calls if names_in(call[0])]


def _parameters(test):
    axes = []
    for mark in getattr(test, "pytestmark", ()):
        if mark.name == "parametrize":
            names, rows = mark.args
            names = names.replace(",", " ").split() if isinstance(names, str) else names
            rows = [row.values if hasattr(row, "marks") else row if len(names) > 1 else [row] for row in rows]
            axes.append([dict(zip(names, row, strict=True)) for row in rows])
    given = [{name: value for each in rows for name, value in each.items()} for rows in itertools.product(*axes)]
    return [arguments for arguments in given if len(arguments) == test.__code__.co_argcount]
