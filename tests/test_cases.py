"""Whole cells from tests/cases, against closed forms and finite differences of the plain program."""

import ast
import contextlib
import importlib.metadata
import io
import pathlib
import tomllib

import numpy as np
import pytest

from diffmagic.core.values import is_traced
from diffmagic.model import paths, tree

FILES = sorted((pathlib.Path(__file__).parent / "cases").glob("*.toml"))
CASES = [case for file in FILES for case in tomllib.loads(file.read_text())["case"]]


def fresh(case):
    space = {"__name__": "__main__"}
    with contextlib.redirect_stdout(io.StringIO()):
        exec("import math\nimport numpy as np\n" + case["setup"], space)
    return space


def evaluate(source, space):
    *body, last = ast.parse(source).body
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(ast.Module(body, []), "<plain>", "exec"), space)
        return eval(compile(ast.Expression(last.value), "<plain>", "eval"), space), printed.getvalue()


def slope(case, path, way):
    values = []
    for sign in (1, -1):
        space = fresh(case)
        leaf = eval(path, space)
        step = 1e-6 * max(1.0, np.abs(leaf).max())
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fc":
            leaf += sign * step * way
        else:
            moved = leaf + sign * step * way
            tree.replace(space, paths.parse(path), moved if np.ndim(moved) else moved.item())
        values.append(evaluate(case.get("fd_of", case["cell"]), space)[0])
    return (values[0] - values[1]) / (2 * step)


def reported(findings, want):
    return all(
        any(
            f.kind in want["kind"].split("|") and name in f.params and want.get("at", "") in (f.source or "")
            for f in findings
        )
        for name in want["param"].split()
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(nb, case):
    if "needs" in case and not any(importlib.metadata.distributions(name=case["needs"])):
        pytest.skip(f"needs {case['needs']}")
    nb.run(case["setup"])
    options = case.get("options", "").replace("4000", "400").replace("8000", "800")  # the error grows to match
    outcome = nb.attempt(f"%%grad {case['params']} --quiet {options}\n{case['cell']}")
    want = case.get("finding")
    if want and want["kind"] == "mutation":
        assert reported([outcome.error_in_exec.finding], want)
        return
    outcome.raise_error()
    grads = nb["grads"]
    assert not any(map(is_traced, nb.shell.user_ns.values()))
    if not options:
        value, printed = evaluate(case["cell"], fresh(case))
        np.testing.assert_allclose(grads.value, value, rtol=1e-9)
        assert printed in nb.printed
    assert want is None or reported(grads.findings, want)
    if "or_finding" in case and reported(grads.findings, case["or_finding"]):
        return
    allowed = want["kind"].split("|") if want else ["numeric"] if case.get("numeric") else []
    assert [
        f for f in grads.findings if (f.severity == "warning" or f.kind == "numeric") and f.kind not in allowed
    ] == []
    for path, expected in case.get("gradient", {}).items():
        leaf, got = np.asarray(eval(path, fresh(case))), np.asarray(grads[path])
        assert (got.shape, got.dtype) == (leaf.shape, leaf.dtype if leaf.dtype.kind in "fc" else float)
        if "max_stderr" in case:
            assert np.max(grads.stderr[path]) < case["max_stderr"] * 10**0.5
        slack = 4.5 * grads.stderr[path] if "max_stderr" in case else 0
        if expected != "fd":
            expected = np.asarray(eval(expected, fresh(case)))
        elif "max_stderr" in case:
            expected = np.reshape([slope(case, path, way.reshape(leaf.shape)) for way in np.eye(leaf.size)], leaf.shape)
        else:
            way = np.random.default_rng(0).normal(size=leaf.shape)
            got, expected = np.sum(got * way), slope(case, path, way)
        assert np.all(abs(got - expected) <= slack + 1e-4 * np.max(np.abs(expected)) + 2e-7), path
