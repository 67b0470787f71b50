"""Replay on the device. The stand-in runs the generated CUDA source on the host, and NVRTC compiles it for a GPU."""

import math
import sys

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from diffmagic.core.device import to_host
from tests.compiler.cells import CELLS, SETUP
from tests.gpu import worker


def functions(xp, cell, n=203, flags=""):
    """The cell as an eager and a compiled function."""
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.extension_manager.load_extension("diffmagic")
    space = shell.user_ns
    space.update(np=np, math=math, xp=xp, n=n)
    exec(SETUP, space)
    for line in ("--function eager", f"--function fast --compile {flags}"):
        shell.run_cell_magic("grad", f"w a --quiet {line}", cell)
    space["fast"].grad()
    return space["eager"], space["fast"]


def compare(xp, name, **options):
    eager, fast = functions(xp, CELLS[name], **options)
    moved = {"w": xp.asarray([0.9, -0.2, 0.4]), "a": 0.55}
    got, want = fast.grad(**moved), eager.grad(**moved)
    assert not got.findings, str(got.findings[0])
    for a, b in zip([got.value, *got.values()], [want.value, *want.values()], strict=True):
        assert type(a) is type(b)
        np.testing.assert_allclose(to_host(a), to_host(b), rtol=1e-4 if name == "single" else 1e-8)


@pytest.mark.parametrize("name", [name for name in CELLS if name not in ("growing", "scalars")])
def test_cells(cp, name):
    compare(cp, name)


@pytest.mark.parametrize("name", ["chain", "sums"])
def test_more_entries_than_threads(cp, name):
    compare(cp, name, n=600_001)


@pytest.mark.parametrize("name", ["chain", "pairwise"])
def test_a_numpy_cell_sent_to_the_device(cp, name):
    compare(np, name, flags="--device gpu")


def test_changed_data_and_branches(cp):
    eager, fast = functions(cp, "xp.sum(xp.sin(t * w[0])) * (a if w[1] > 0 else a * a) + w @ w")
    space = InteractiveShell.instance().user_ns
    for name in ("t", "w"):
        space[name] *= -1.5
        np.testing.assert_allclose(fast.grad()["a"], eager.grad()["a"])


@pytest.mark.parametrize("draw", ["xp.random.normal(size=3)", "xp.random.default_rng(0).standard_normal(3)"])
def test_draws_are_not_replayed(cp, draw):
    _, fast = functions(cp, f"xp.sum(w * {draw}) * a")
    assert [finding.kind for finding in fast.grad().findings] == ["eager"]


def test_a_replay_does_not_wait_at_each_step(cp):
    counts = []
    for steps in (2, 8):
        _, fast = functions(
            cp, f"u = t\nfor _ in range({steps}):\n    u = xp.sin(u * a) + w[0] * u.mean()\nu.sum() * w @ w"
        )
        with worker.transfers() as count:
            fast.grad()
        counts.append(count)
    assert counts[0] == counts[1]


def generated_sources(cp):
    for name in ("chain", "pairwise", "edges", "scatter", "choices", "single"):
        functions(cp, CELLS[name])
    return sorted(sys.modules["cupy._kernels"].SOURCES)


def compiled_by_nvrtc(cp, sources):
    return [cp.cuda.compiler.compile_using_nvrtc(source, arch="90")[0] for source in sources]


def test_nvrtc_compiles_the_kernels(on):
    sources = [source for source in on("standin", generated_sources) if "void loop(" in source]
    binaries = on("mock", compiled_by_nvrtc, sources=sources)
    assert len(binaries) > 20
    assert all(binary.startswith(b"\x7fELF") for binary in binaries)


@pytest.mark.kinds("mock")
def test_real_cupy_accepts_the_program(cp):
    """Kernels do nothing here, so this is about types and errors."""
    from diffmagic.capture.programs import Cell
    from diffmagic.compiler.recordings import Recording, turns_of
    from diffmagic.core.randomness import Bookmark
    from diffmagic.run.objective import Objective

    def compiling(tape):
        tape.policy.compiling = tape.policy.replay_only = True

    space = {"np": np, "math": math, "xp": cp, "n": 203}
    exec(SETUP, space)
    for name in ("chain", "pairwise", "stencil", "products", "choices"):
        objective = Objective(Cell(CELLS[name], f"<{name}>", space), [("w",), ("a",)])
        with objective.run(before=compiling) as run:
            recording = Recording(run, turns_of(run, "gradients", False), "gradients", {}, ())
        value, found = recording(space, {}, Bookmark([]), lambda *_: None)
        assert (type(value), type(found["w"]), found["w"].shape) == (cp.ndarray, cp.ndarray, (3,))
