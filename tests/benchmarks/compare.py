"""Milliseconds for one value and gradient, beside autograd, PyTorch and JAX. Each tool runs in a process of its own.

python -m tests.benchmarks.compare [WORKLOAD...] [--tools ...] [--rounds N] [--gpu] [--memory]

The tools take turns for several rounds, and the best time counts. `first` is the first call, with any compiling.
"""

import argparse
import json
import subprocess
import sys
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np

from tests.benchmarks import further, workloads
from tests.notebook import Notebook

WORKLOADS = workloads.WORKLOADS | further.FURTHER
# On a GPU, the three array workloads are made large enough to fill it.
LARGER = {"springs": ("1000", "8000"), "mlp": ("256", "8192"), "curve": ("1_000_000", "100_000_000")}


def loop(step, state, items):
    for item in items:
        state = step(state, item)
    return state


def arrays(space, convert):
    return {name: convert(value) for name, value in space.items() if isinstance(value, np.ndarray)}


# Each takes a workload, its variables and whether to use the GPU. It gives a function from parameters to gradients,
# and a function that converts a parameter beforehand.


def with_plain(work, space, gpu):
    """The loss alone, as a function."""
    *body, last = work.cell.splitlines()
    lines = "".join(f"    {line}\n" for line in [*body, f"return {last}"])
    exec(f"def plain({', '.join(work.params.split())}):\n{lines}", space)
    return lambda values: [space["plain"](*values)], lambda value: value


def with_autograd(work, space, gpu):
    import autograd
    import autograd.numpy as anp

    loss = work.port(anp, loop, SimpleNamespace(**space))
    return autograd.grad(lambda values: loss(*values)), lambda value: value


def with_torch(work, space, gpu):
    import torch

    def convert(value):
        return torch.as_tensor(np.asarray(value), device="cuda" if gpu else "cpu")

    loss = work.port(torch, loop, SimpleNamespace(**arrays(space, convert)))
    return lambda values: torch.autograd.grad(loss(*values), values), lambda value: convert(value).requires_grad_()


def with_jax(work, space, gpu):
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cuda" if gpu else "cpu")

    def scan(step, state, items):
        return jax.lax.scan(lambda s, x: (step(s, x), None), state, items)[0]

    data = arrays(space, jax.numpy.asarray)
    both = jax.jit(
        jax.value_and_grad(lambda values, data: work.port(jax.numpy, scan, SimpleNamespace(**data))(*values))
    )
    return lambda values: jax.block_until_ready(both(values, data))[1], jax.numpy.asarray


def with_eager(work, space, gpu, flags=""):
    module = __import__("cupy") if gpu else np
    nb, names = Notebook().__enter__(), work.params.split()
    nb.shell.user_ns.update(space | arrays(space, module.asarray))
    nb.run(f"%%grad {work.params} --function f --quiet {flags}\n{work.cell}")

    def convert(value):
        return module.asarray(value) if np.ndim(value) else value

    return lambda values: list(nb["f"].grad(**dict(zip(names, values, strict=True))).values()), convert


def with_compiled(work, space, gpu):
    return with_eager(work, space, gpu, "--compile")


def measure(name, tool, gpu, memory):
    work, space = WORKLOADS[name], {"np": np, "rng": np.random.default_rng(0)}
    exec(work.setup.replace(*LARGER[name]) if gpu else work.setup, space)
    gradients, convert = globals()[f"with_{tool}"](work, space, gpu)
    times, checks = [], []
    while len(times) < 3 or (sum(times[1:]) < 1 and len(times) < 200):
        values = [convert(space[p] * (1 + 1e-3 * (len(times) % 7))) for p in work.params.split()]
        began = time.perf_counter()
        found = gradients(values)
        if gpu:
            float(found[0].sum() if np.ndim(found[0]) else found[0])  # waits for the device
        times.append(time.perf_counter() - began)
        checks.append(sum(float(abs(g).sum() if np.ndim(g) else abs(g)) for g in found))
    if memory:
        tracemalloc.start()
        gradients(values)
        return {"best": tracemalloc.get_traced_memory()[1] / 1e6, "checks": checks[:3]}
    return {"best": min(times[1:]) * 1e3, "first": times[0] * 1e3, "checks": checks[:3]}


def in_a_process(name, tool, flags):
    run = subprocess.run([sys.executable, "-m", __spec__.name, name, "--one", tool, *flags], stdout=subprocess.PIPE)
    return json.loads(run.stdout.splitlines()[-1]) if run.returncode == 0 else None


def summary(runs, reference):
    if not all(runs):
        return "failed"
    if reference and not np.allclose(runs[0]["checks"], reference["checks"], 1e-7):
        return "differs"
    best = min(run["best"] for run in runs)
    return f"{best:.2f} ({min(run['first'] for run in runs):.0f})" if "first" in runs[0] else f"{best:.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tools")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--memory", action="store_true", help="the peak of Python's and NumPy's allocations")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one:
        return print(json.dumps(measure(given.names[0], given.one, given.gpu, given.memory)))
    usual = "autograd,eager" if given.memory else "plain,autograd," * (not given.gpu) + "torch,jax,eager,compiled"
    tools = (given.tools or usual).split(",")
    flags = ["--gpu"] * given.gpu + ["--memory"] * given.memory
    print(f"{'best (first)':14}" + "".join(f"{tool:>18}" for tool in tools))
    for name in given.names or (LARGER if given.gpu else WORKLOADS):
        rounds = [[in_a_process(name, tool, flags) for tool in tools] for _ in range(given.rounds)]
        reference = next((run for tool, run in zip(tools, rounds[0], strict=True) if run and tool != "plain"), None)
        columns = zip(tools, zip(*rounds, strict=True), strict=True)
        cells = [summary(runs, tool != "plain" and reference) for tool, runs in columns]
        print(f"{name:14}" + "".join(f"{cell:>18}" for cell in cells), flush=True)
    return None


if __name__ == "__main__":
    main()
