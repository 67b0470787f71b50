"""The process in which a test runs with one kind of CuPy. Two kinds can't share one, and other tests need none."""

import contextlib
import importlib
import sys
import traceback
from pathlib import Path

import pytest

from diffmagic.core.device import notice_cupy
from tests.gpu import runtime

kind = None


def start(wanted):
    global kind
    kind = wanted
    if kind == "standin":
        sys.path.insert(0, str(Path(__file__).parent / "standin"))
    elif kind == "mock":
        runtime.mock()
    elif kind == "gpu":
        runtime.count_transfers()
    cupy = importlib.import_module("cupy")
    notice_cupy()
    return cupy


def run(wanted, module, name, arguments):
    """Returns what became of the test, and the reason or the traceback."""
    try:
        cupy = sys.modules["cupy"] if kind else start(wanted)
        return "passed", getattr(importlib.import_module(module), name)(**arguments | {"cp": cupy})
    except pytest.skip.Exception as reason:
        return "skipped", str(reason)
    except (Exception, pytest.fail.Exception):
        return "failed", traceback.format_exc()


@contextlib.contextmanager
def transfers():
    """A dict that, after the block, has the numbers of uploads and downloads in it. A download waits for the device."""
    counts = sys.modules["cupy._machine"].machine.counts if kind == "standin" else runtime.COUNTS
    before, found = counts.copy(), {}
    yield found
    found.update(counts - before)


def settings(**values):
    """Tell the stand-in how to behave inside a block. A real device does as it likes."""
    return sys.modules["cupy._machine"].machine.set(**values) if kind == "standin" else contextlib.nullcontext()
