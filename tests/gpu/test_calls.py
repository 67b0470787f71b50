"""The lines of tests/cases/calls.txt through the magic: moved by `--device gpu`, and on CuPy's arrays.

A seeded sample runs by default. Set ALL_CALLS=1 for all of them.
"""

import ast
import contextlib
import functools
import io
import os
import random
import re
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from diffmagic.core.device import module_of, to_host
from tests.gpu import runtime, tester, worker

FOLDER = Path(__file__).parents[1] / "cases"
CALLS = (FOLDER / "calls.txt").read_text().splitlines()
INPUTS = compile((FOLDER / "call_inputs.py").read_text(), "call_inputs.py", "exec")
PARAMETERS = re.compile(r"[stxyvwrcpquABSMNKTQzZ]|x0")
# The mock's kernels leave zeros, which the host rightly refuses in these.
NEED_VALUES = re.compile(
    r"histogram(dd)?\(k|upper=True|multigammaln|linalg.cholesky\(A.*lower|solve_banded|w, (cov=)?A @|solve\(A, T"
)
_SAMPLE = 16


def inputs():
    names = {}
    exec(INPUTS, names)
    return {name: value for name, value in names.items() if name[0] != "_"} | {"project": tester.project}


def differentiate(cell, names, options=""):
    """The cell's `grads`, for the parameters that it mentions."""
    used = {node.id for node in ast.walk(ast.parse(cell)) if isinstance(node, ast.Name)}
    declared = " ".join(sorted(filter(PARAMETERS.fullmatch, used)))
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.showtraceback = lambda *_, **__: None
    shell.user_ns.update(names)
    sys.modules["__main__"] = shell.user_module
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        if "diffmagic" not in shell.extension_manager.loaded:
            shell.run_line_magic("load_ext", "diffmagic")
        with worker.settings(last_wins=True):
            result = shell.run_cell(f"%%grad --quiet {options} {declared}\n{cell}")
    result.raise_error()
    return shell.user_ns["grads"]


@functools.cache
def on_host(call):
    return differentiate(f"project({call})", inputs())


def compare(got, call):
    if worker.kind == "mock":
        return
    want = on_host(call)
    assert {f.kind for f in got.findings} - {"host", "numeric"} <= {f.kind for f in want.findings}, got.findings
    if worker.kind == "gpu" and any(name in call for name in ("eig", "svd", "qr")):
        return  # the vectors may have other signs than LAPACK's
    np.testing.assert_allclose(to_host(got.value), want.value, rtol=1e-6, atol=1e-12)
    for name, g in want.items():
        assert (got[name] is None) == (g is None), name
        if g is not None:
            np.testing.assert_allclose(to_host(got[name]), g, rtol=1e-4, atol=1e-7)


@contextlib.contextmanager
def libraries():
    """A set that, after the block, has the CUDA libraries that it called. A real GPU doesn't tell."""
    before, found = runtime.LIBRARIES.copy(), set()
    with worker.settings(library_call=lambda: found.add("a library")):
        yield found
    found.update(runtime.LIBRARIES - before)


def moved(cp, call):
    if worker.kind == "mock" and NEED_VALUES.search(call):
        return
    got = differentiate(f"project({call})", inputs(), "--device gpu")
    assert module_of(*got.values()) is np
    compare(got, call)


def on_arrays(cp, call):
    for library in (cp, np):

        def names(library=library):
            return tester.on_device(cp, inputs(), library)

        try:
            with libraries() as own:
                eval(f"project({call})", names())
        except Exception:  # plain CuPy can't compute it
            continue
        with libraries() as used:
            got = differentiate(f"project({call})", names())
        assert own or not used, f"only the gradient needs {used}"
        compare(got, call)


@pytest.mark.kinds("standin", "mock", "gpu")
@pytest.mark.parametrize("form", [moved, on_arrays])
def test_calls(cp, form):
    failures = []
    for call in CALLS if os.environ.get("ALL_CALLS") else random.Random(0).sample(CALLS, _SAMPLE):
        try:
            with warnings.catch_warnings(action="ignore"):
                form(cp, call)
        except Exception:
            failures.append(f"{call}\n{traceback.format_exc(-4)}")
    assert not failures, "\n".join(failures)
