"""The cases of tests/cases through the magics: on the device, each must have the host's gradients and findings."""

import contextlib
import functools
import io
import sys
import tomllib
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from diffmagic.core.device import to_host
from tests.gpu import worker

FOLDER = Path(__file__).parents[1] / "cases"
CASES = {
    case["id"]: case
    for name in ("forum.toml", "pitfalls.toml")
    for case in tomllib.loads((FOLDER / name).read_text())["case"]
    if "--estimator" not in case.get("options", "")
}
# These ask for NumPy's own array type, so they fail on the device with a TypeError.
CANT_MOVE = ("type-checks-see-plain-types", "autograd-grad-inside-the-cell")
ANY_WINNER = "assign-with-repeated-indices"  # on real hardware its value is not determined


class HostDraws:
    """NumPy's random numbers, uploaded, so that both runs of a case have the same data."""

    def __init__(self, cp, source):
        self._cp, self._source = cp, source

    def __getattr__(self, name):
        def draw(*args, **kwargs):
            def host(value):
                return value.get() if isinstance(value, self._cp.ndarray) else value

            value = getattr(self._source, name)(*map(host, args), **{k: host(v) for k, v in kwargs.items()})
            if isinstance(value, np.random.Generator | np.random.RandomState):
                return HostDraws(self._cp, value)
            return self._cp.asarray(value) if isinstance(value, np.ndarray) else value

        return draw


def as_numpy(cp):
    module = types.ModuleType("cupy")
    vars(module).update(vars(cp), random=HostDraws(cp, np.random))
    return module


def run(case, library, magic):
    """The cell's `grads`, or the error that stopped it."""
    if case["id"] == ANY_WINNER and worker.kind == "gpu":
        pytest.skip("the device chooses which write survives")
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.showtraceback = lambda *_, **__: None
    for name in [name for name in shell.user_ns if name[0] != "_" and name not in shell.user_ns_hidden]:
        del shell.user_ns[name]
    shell.user_ns["np"], sys.modules["__main__"] = library, shell.user_module
    with (
        contextlib.redirect_stdout(io.StringIO()),
        worker.settings(last_wins=True),
        warnings.catch_warnings(action="ignore"),
    ):
        for source in ("%load_ext diffmagic", f"import math\n{case['setup']}", f"%params {case['params']}"):
            if (error := shell.run_cell(source, store_history=True).error_in_exec) is not None:
                return error
        with contextlib.redirect_stderr(io.StringIO()):
            result = shell.run_cell(magic + case["cell"], store_history=True)
    return result.error_in_exec or shell.user_ns.get("grads")


def outline(findings):
    """A draw's line is left out, since it may be in `HostDraws`."""
    return sorted((f.kind, f.params, f.kind == "sampled" or f.source or "") for f in findings if f.kind != "host")


def compare(got, want):
    if isinstance(got, Exception) and not getattr(got, "finding", None):
        raise got
    if isinstance(want, Exception):
        assert outline([got.finding]) == outline([want.finding]), (got, want)
        return
    assert outline(got.findings) == outline(want.findings), (got.findings, want.findings)
    np.testing.assert_allclose(to_host(got.value), want.value, rtol=1e-5)
    assert [(path, g is None) for path, g in got.items()] == [(path, g is None) for path, g in want.items()]
    for path, g in want.items():
        if g is not None:
            assert type(got[path]) is type(got._details.values[path]) or np.isscalar(g), (path, type(got[path]))
            np.testing.assert_allclose(to_host(got[path]), g, rtol=1e-4, atol=1e-9, strict=True)


@functools.cache
def on_host(name):
    return run(CASES[name], np, f"%%grad --quiet {CASES[name].get('options', '')}\n")


@pytest.mark.parametrize("name", CASES)
def test_written_in_cupy(cp, name):
    case = CASES[name]
    got = run(case, as_numpy(cp), f"%%grad --quiet {case.get('options', '')}\n")
    if isinstance(got, Exception) and isinstance(error := run(case, as_numpy(cp), ""), Exception):
        pytest.skip(f"plain CuPy can't run it: {error}")
    compare(got, on_host(name))


@pytest.mark.parametrize("name", [name for name in CASES if name not in CANT_MOVE])
def test_moved_to_the_device(cp, name):
    case = CASES[name]
    magic = f"%%grad --quiet {case.get('options', '')}"
    compare(run(case, np, f"{magic} --device gpu\n"), on_host(name))
