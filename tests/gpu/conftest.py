"""A test that takes `cp` runs in a process of its own kind, where `cp` is CuPy.

The kinds are the stand-in, which is the default; `gpu`, real hardware, selected by `pytest -m gpu`; and, the real CuPy
over a mock runtime, `mock`. Such a test may take parameters that pickle, but no other fixture.
"""

import functools
import importlib.util
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.gpu import worker

_pools = {}


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs CuPy and a GPU; runs only with -m gpu")
    config.addinivalue_line("markers", "kinds(*names): the kinds of CuPy to run on, if not standin and gpu")


def pytest_generate_tests(metafunc):
    if "cp" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("kinds")
        kinds = marker.args if marker else ("standin", "gpu")
        metafunc.parametrize("cp", [pytest.param(k, marks=[pytest.mark.gpu] * (k == "gpu")) for k in kinds])


def pytest_collection_modifyitems(config, items):
    if "gpu" not in config.option.markexpr:
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@functools.cache
def _lack(kind):
    """Why a kind can't run here, if it can't."""
    if kind != "standin" and importlib.util.find_spec("cupy") is None:
        return "CuPy isn't installed"
    probe = [sys.executable, "-c", "import cupy; cupy.cuda.runtime.getDeviceCount()"]
    return "there is no GPU" if kind == "gpu" and subprocess.run(probe, capture_output=True).returncode else None


def run_on(kind, function, /, **arguments):
    """What a function at the top of a module returns, when it is given that kind of CuPy as `cp`."""
    if _lack(kind):
        pytest.skip(_lack(kind))
    if kind not in _pools:
        _pools[kind] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    job = _pools[kind].submit(worker.run, kind, function.__module__, function.__name__, arguments)
    outcome, detail = ("failed", f"its process failed: {job.exception()!r}") if job.exception() else job.result()
    if job.exception() or (kind == "gpu" and outcome == "failed" and "CUDA" in detail):  # such an error is for good
        _pools.pop(kind).shutdown()
    if outcome == "skipped":
        pytest.skip(detail)
    if outcome == "failed":
        pytest.fail(detail, pytrace=False)
    return detail


@pytest.fixture
def on():
    return run_on


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "cp" not in pyfuncitem.fixturenames:
        return None
    arguments = dict(pyfuncitem.callspec.params)
    run_on(arguments.pop("cp"), pyfuncitem.obj, **arguments)
    return True


def pytest_unconfigure():
    while _pools:
        _pools.popitem()[1].shutdown()
