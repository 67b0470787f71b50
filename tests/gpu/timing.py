"""One measurement for the report, in a process of its own. Its last line is the answer, as JSON.

python -m tests.gpu.timing KIND [WORKLOAD TOOL]
"""

import dataclasses
import importlib
import json
import statistics
import sys
import time

import numpy as np

from tests.benchmarks import compare, simulations, workloads

_WARM_UP, _FEWEST, _MOST, _SECONDS = 2, 3, 50, 2
_TINY = {
    "springs": {"1000": "12"},
    "mlp": {"256": "4", "784": "6", "512": "5"},
    "curve": {"1_000_000": "50"},
    "seismic": {"400": "12", "200": "6", "3000": "8"},
}


def _seismic_in_torch(torch, scan, v):
    def loss(speed):
        c = (0.4 * speed[1:-1, 1:-1]) ** 2
        old, u, total = torch.zeros_like(speed), torch.zeros_like(speed), 0.0
        for kick, seen in zip(v.pulse, v.traces, strict=True):
            bend = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
            new = torch.nn.functional.pad(2 * u[1:-1, 1:-1] - old[1:-1, 1:-1] + c * bend, (1, 1, 1, 1))
            new[5, len(speed) // 2] += kick
            old, u = u, new
            total = total + torch.sum((u[3] - seen) ** 2)
        return total

    return loss


def _workload(name, tiny):
    seismic = dataclasses.replace(simulations.WORKLOADS["seismic"], port=_seismic_in_torch)
    work = seismic if name == "seismic" else workloads.WORKLOADS[name]
    changes = _TINY[name].items() if tiny else [compare.LARGER[name]] if name in compare.LARGER else []
    for change in changes:
        work = dataclasses.replace(work, setup=work.setup.replace(*change), cell=work.cell.replace(*change))
    return work


def _cupy(kind):
    """On hardware, CuPy is left as it is: the tests' counting of transfers would slow it down."""
    return importlib.import_module("cupy") if kind == "gpu" else importlib.import_module("tests.gpu.worker").start(kind)


def describe(kind):
    try:
        cupy = _cupy(kind)
    except ImportError:
        return {"lack": "CuPy can't be imported. Install the extra cuda12 or cuda13."}
    if kind != "gpu":
        return {"cupy": "a stand-in", "device": "none"}
    runtime = cupy.cuda.runtime
    try:
        found = runtime.getDeviceProperties(runtime.getDevice())
    except RuntimeError as error:
        return {"cupy": cupy.__version__, "lack": f"CuPy finds no GPU ({error})."}
    cuda = [f"{v // 1000}.{v % 1000 // 10}" for v in (runtime.runtimeGetVersion(), runtime.driverGetVersion())]
    memory = f"{found['totalGlobalMem'] / 2**30:.0f} GiB"
    return {"cupy": cupy.__version__, "device": f"{found['name'].decode()}, {memory}, CUDA {cuda[0]}, driver {cuda[1]}"}


def measure(kind, name, tool):
    """The median seconds for a value and gradient, with the device idle at both ends, and sums to compare."""
    work, space = _workload(name, tiny=kind != "gpu"), {"np": np, "rng": np.random.default_rng(0)}
    exec(work.setup, space)
    if tool == "torch":
        torch = importlib.import_module("torch")
        if kind == "gpu" and not torch.cuda.is_available():
            sys.exit("this build of PyTorch can't use the GPU")
        wait = torch.cuda.synchronize if kind == "gpu" else lambda: None
    else:
        space["np"] = cupy = _cupy(kind)  # so that the cell makes its arrays on the device
        wait = cupy.cuda.runtime.deviceSynchronize
    gradients, convert = getattr(compare, f"with_{tool}")(work, space, kind == "gpu" or tool != "torch")
    times, checks = [], []
    while len(times) < _WARM_UP + _FEWEST or (
        kind == "gpu" and sum(times[_WARM_UP:]) < _SECONDS and len(times) < _MOST
    ):
        values = [convert(space[p] * (1 + 1e-3 * (len(times) % 7))) for p in work.params.split()]
        wait()
        began = time.perf_counter()
        found = gradients(values)
        wait()
        times.append(time.perf_counter() - began)
        checks.append(sum(float(abs(g).sum() if hasattr(g, "sum") else abs(g)) for g in found))
    findings = () if tool == "torch" else _findings()
    return {"seconds": statistics.median(times[_WARM_UP:]), "checks": checks[: _WARM_UP + _FEWEST], "notes": findings}


def _findings():
    """They tell of a call that ran on the host, or of a cell that wasn't replayed."""
    function = importlib.import_module("IPython").get_ipython().user_ns["f"]
    return [finding.message for finding in function.grad().findings]


if __name__ == "__main__":
    print("\n" + json.dumps(measure(*sys.argv[1:]) if sys.argv[2:] else describe(sys.argv[1])))
