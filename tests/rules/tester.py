"""The one tester for every rule.

`check("np.sum(M, axis=0)")` differentiates the expression with respect to each input that it names, and compares
with the untraced expression: value, type, aliasing of the inputs, first and second order, Jacobian by columns,
float32, the path that large arrays take, and the flag `replayable`.
"""

import ast
import contextlib
import linecache
import math
import warnings

import numpy as np

import diffmagic
from diffmagic.core import op
from tests.rules.replay import check_replay

_rng = np.random.default_rng(7)
_normal = _rng.standard_normal
_root = _normal((3, 3))

# Inputs that are differentiated when an expression names them.
INPUTS = {
    "s": np.float64(0.7),
    "t": np.float64(1.9),
    "x": _normal(6),
    "y": _normal(6),
    "v": _normal(3),
    "w": _normal(3),
    "r": _normal(4),
    "c": _normal((3, 1)),
    "p": _rng.uniform(0.5, 2.5, 6),
    "q": _rng.uniform(0.5, 2.5, 6),
    "u": _rng.uniform(0.1, 0.9, 6),
    "x0": np.array([0.5, -1.2, 0.0, 2.1, 0.8, -0.4]),
    "A": _normal((3, 3)) + 2 * np.eye(3),
    "B": _normal((3, 3)),
    "S": _root @ _root.T + np.diag([1.0, 2.0, 3.0]),
    "M": _normal((3, 4)),
    "N": _normal((3, 4)),
    "K": _normal((4, 2)),
    "T": _normal((2, 3, 4)),
    "Q": _normal((2, 3, 3)) + 2 * np.eye(3),
    "z": _normal(6) + 1j * _normal(6),
    "Z": _normal((3, 3)) + 1j * _normal((3, 3)) + 2 * np.eye(3),
}
CONSTANTS = {
    "idx": np.array([0, 2, 2, 1, 0, 3]),
    "k": np.array([0.0, 1.0, 3.0, 2.0, 5.0, 1.0]),
    "mask": np.array([True, False, True, True, False, True]),
    "mask2": np.arange(12).reshape(3, 4) % 3 != 1,
    "holes": np.array([0.0, np.nan, 0.0, 0.0, 0.0, 0.0]),
}


def compile_expression(expression, names, scope=None):
    """The expression as a function of the inputs, with source that the call hook can read."""
    source = f"def function({', '.join(names)}):\n    return {expression}\n"
    filename = f"<rule test {hash(source)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {"np": np, "math": math, **CONSTANTS, **(scope or {})}
    exec(compile(source, filename, "exec"), namespace)
    return namespace["function"]


def names_in(expression):
    used = {node.id for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)}
    return [name for name in INPUTS if name in used]


def parts(result):
    return [part for each in result for part in parts(each)] if isinstance(result, tuple | list) else [result]


def entries(result):
    """A result as one real vector."""
    flat = [np.ravel(part) for part in parts(result)]
    return np.concatenate([np.real(part * (0.6 + 0.8j)) if np.iscomplexobj(part) else part * 1.0 for part in flat])


def project(result):
    """A result as one number, curved so that second derivatives pass through linear rules too."""
    flat = entries(result)
    weights = np.cos(1.0 + 2.3 * np.arange(flat.size)) + 0.1
    return np.sum(flat * weights) + 0.1 * np.sum(np.sin(flat))


def directions(values, seed):
    rng = np.random.default_rng(seed)
    return [
        rng.normal(size=np.shape(v)) + (1j * rng.normal(size=np.shape(v)) if np.iscomplexobj(v) else 0) for v in values
    ]


def slope(function, values, ways, step=1e-6):
    ahead, behind = (function(*(v + sign * step * d for v, d in zip(values, ways, strict=True))) for sign in (1, -1))
    return (ahead - behind) / (2 * step)


def along(gradients, ways):
    return sum(np.real(np.sum(np.conj(g) * d)) for g, d in zip(gradients, ways, strict=True))


@contextlib.contextmanager
def dropping_values():
    """Treat every array as a large one, whose value is dropped unless a rule reads it."""
    before, op.KEEP_BELOW = op.KEEP_BELOW, 1
    try:
        yield
    finally:
        op.KEEP_BELOW = before


def check(
    expression, scope=None, *, order=2, single=True, numeric=False, tolerance=1e-5, allow=("zero", "unused", "discrete")
):
    """Test the rules behind `expression`. `scope` adds names.

    `order=1` skips second derivatives and `single=False` skips float32. `numeric` expects finite differences.
    """
    names = names_in(expression)
    function, values = compile_expression(expression, names, scope), [INPUTS[name].copy() for name in names]
    everything = tuple(range(len(names)))
    seen = []

    def loss(*args):
        seen.append(function(*args))
        return project(seen[-1])

    def gradient(*args):
        return diffmagic.grad(loss, everything)(*args)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        arrays = [np.array(value) for value in values]
        grads = diffmagic.gradient(
            lambda: loss(*(a[()] if a.ndim == 0 else a for a in arrays)), dict(zip(names, arrays, strict=True))
        )
        loud = [f for f in grads.findings if f.severity == "warning" and f.kind not in allow]
        assert not loud, loud
        assert any(f.kind == "numeric" for f in grads.findings) == numeric, grads.findings
        for got, want in zip(parts(seen[0]), parts(function(*values)), strict=True):
            assert got.__class__ is type(want)
            np.testing.assert_array_equal(np.asarray(got), np.asarray(want), strict=True)
        for name, array in zip(names, arrays, strict=True):
            np.testing.assert_array_equal(array, INPUTS[name])

        first = gradient(*values)
        assert [(np.shape(g), np.result_type(g)) for g in first] == [(v.shape, v.dtype) for v in values]
        for i in everything:
            ways = [d * (j == i) for j, d in enumerate(directions(values, i))]
            np.testing.assert_allclose(
                along(first, ways), slope(loss, values, ways), rtol=tolerance, atol=tolerance / 20
            )
        with dropping_values():
            for got, want in zip(gradient(*values), first, strict=True):
                np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-12)

        ways = directions(values, 10)
        tall = diffmagic.jacobian(
            lambda h: np.tile(entries(function(*(v + h * d for v, d in zip(values, ways, strict=True)))), 7)
        )
        want = np.tile(slope(lambda *args: entries(function(*args)), values, ways), 7)
        np.testing.assert_allclose(tall(0.0), want, rtol=10 * tolerance, atol=10 * tolerance)

        if order > 1:
            others = directions(values, 11)

            def first_along(*args):
                return along(gradient(*args), ways)

            second = along(diffmagic.grad(first_along, everything)(*values), others)
            step, slack = (1e-4, 1e-2) if numeric else (1e-6, 10 * tolerance)
            np.testing.assert_allclose(second, slope(first_along, values, others, step), rtol=slack, atol=slack)

        check_replay(function, values)

        if single:
            narrow = [value.astype(np.complex64 if np.iscomplexobj(value) else np.float32) for value in values]
            for got, value, want in zip(gradient(*narrow), narrow, first, strict=True):
                assert got.dtype == value.dtype
                np.testing.assert_allclose(got, want, rtol=0.02, atol=0.02 * np.max(np.abs(want), initial=0) + 1e-4)
