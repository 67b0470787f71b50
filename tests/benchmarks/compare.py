"""Milliseconds for one value and gradient, beside PyTorch and JAX. Each tool runs in a process of its own.

python -m tests.benchmarks.compare [WORKLOAD...] [--tools ...] [--rounds N] [--gpu] [--memory]

The tools take turns for several rounds, and the best time counts. All must give the same gradient.
"""

import argparse
import statistics
import sys
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np

from tests.benchmarks import further, workloads
from tests.benchmarks.harness import apart, as_function, chosen, span, table
from tests.notebook import Notebook

WORKLOADS = workloads.WORKLOADS | further.FURTHER
TITLES = {
    "plain": "Plain cell",
    "autograd": "autograd",
    "torch": "PyTorch",
    "jax": "`jax.jit`",
    "eager": "diffmagic",
    "compiled": "`--compile`",
}
ABOUT = {
    "sir": "a scalar loop",
    "heat": "an in-place stencil",
    "gru": "short arrays",
    "springs": "1,000 × 1,000 distances with a hard cutoff",
    "mlp": "matrix products",
    "curve": "a million points",
    "pendulum": "scalar functions",
    "kalman": "small solves",
    "wave": "rolls of a grid",
    "orbit": "3-vectors",
    "logistic": "20 MB of data",
    "mixture": "a log of sums",
    "process": "large factorisations",
    "mesh": "index arrays",
}
LOOPS = ("sir", "heat", "gru", "pendulum", "kalman", "wave", "orbit")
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
    exec(as_function("plain", work.params, work.cell), space)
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


def with_jax(work, space, gpu, checkpoint=False):
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cuda" if gpu else "cpu")

    def scan(step, state, items):
        step = jax.checkpoint(step, prevent_cse=False) if checkpoint else step
        return jax.lax.scan(lambda s, x: (step(s, x), None), state, items)[0]

    data = arrays(space, jax.numpy.asarray)
    both = jax.jit(
        jax.value_and_grad(lambda values, data: work.port(jax.numpy, scan, SimpleNamespace(**data))(*values))
    )
    return lambda values: jax.block_until_ready(both(values, data))[1], jax.numpy.asarray


def with_checkpoint(work, space, gpu):
    return with_jax(work, space, gpu, checkpoint=True)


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


def variables(setup):
    space = {"np": np, "rng": np.random.default_rng(0)}
    exec(setup, space)
    return space


def timed(gradients, convert, start, gpu=False, fewest=3):
    """The seconds of each call, at parameters that keep moving, and sums by which to compare the gradients."""
    times, checks = [], []
    while len(times) < fewest or (sum(times[1:]) < 1 and len(times) < 200):
        values = [convert(value * (1 + 1e-3 * (len(times) % 7))) for value in start]
        began = time.perf_counter()
        found = gradients(values)
        if gpu:
            float(found[0].sum() if np.ndim(found[0]) else found[0])  # waits for the device
        times.append(time.perf_counter() - began)
        checks.append(sum(float(abs(g).sum() if np.ndim(g) else abs(g)) for g in found))
    return times, checks[:fewest]


def agreeing(runs):
    """The runs of several tools, less those that failed or whose gradients differ from the first's."""
    runs = {tool: run for tool, run in runs.items() if run}
    checks = {tool: run["checks"] for tool, run in runs.items() if tool != "plain"}
    for tool, sums in checks.items():
        first = next(iter(checks))
        if not all(np.isclose(ours, theirs, 1e-7) for ours, theirs in zip(sums, checks[first], strict=False)):
            print(f"{tool} and {first} give different gradients", file=sys.stderr)
            del runs[tool]
    return runs


def measure(name, tool, gpu, memory):
    work = WORKLOADS[name]
    space = variables(work.setup.replace(*LARGER[name]) if gpu else work.setup)
    gradients, convert = globals()[f"with_{tool}"](work, space, gpu)
    start = [space[param] for param in work.params.split()]
    times, checks = timed(gradients, convert, start, gpu)
    if memory:
        values = [convert(value) for value in start]
        tracemalloc.start()
        gradients(values)
        return {"best": tracemalloc.get_traced_memory()[1] / 1e6, "checks": checks}
    return {"best": min(times[1:]) * 1e3, "first": times[0] * 1e3, "checks": checks}


def best_of_rounds(name, tools, given):
    rounds = [
        agreeing({tool: apart(measure, name, tool, given.gpu, given.memory) for tool in tools})
        for _ in range(given.rounds)
    ]
    found = {tool: min(runs[tool]["best"] for runs in rounds) for tool in tools if all(tool in runs for runs in rounds)}
    if "compiled" in found and not given.memory:
        found["recording"] = min(runs["compiled"]["first"] for runs in rounds)
    return found


def ratios(results):
    arrays = [name for name in WORKLOADS if name not in LOOPS]
    for title, names, ours, peers in (
        ("diffmagic to the plain cell, on loops", LOOPS, "eager", ["plain"]),
        ("diffmagic to PyTorch, on large arrays", arrays, "eager", ["torch"]),
        (
            "`--compile` to the better of JAX and PyTorch, on the first six",
            workloads.WORKLOADS,
            "compiled",
            ["jax", "torch"],
        ),
        ("The same, on all", WORKLOADS, "compiled", ["jax", "torch"]),
    ):
        each = {
            name: found[ours] / min(found[peer] for peer in peers)
            for name, found in results.items()
            if name in names and found.keys() >= {ours, *peers}
        }
        if each:
            yield [title, span(each.values()), statistics.geometric_mean(each.values())]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tools", help=f"some of {','.join(TITLES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--memory", action="store_true", help="the peak of Python's and NumPy's allocations, in MB")
    given = parser.parse_args()
    usual = "autograd,eager" if given.memory else "plain," * (not given.gpu) + "torch,jax,eager,compiled"
    tools = chosen(parser, (given.tools or usual).split(","), TITLES)
    names = chosen(parser, given.names or list(LARGER) * given.memory, LARGER if given.gpu else WORKLOADS)
    columns = {tool: TITLES[tool] for tool in tools}
    if "compiled" in tools and not given.memory:
        columns["recording"] = "Recording"
    results = {}

    def row(name):
        results[name] = best_of_rounds(name, tools, given)
        return [f"`{name}`, {ABOUT[name]}", *map(results[name].get, columns)]

    table(["Workload", *columns.values()], map(row, names))
    if not given.memory:
        table(["Ratio of times", "Range", "Geometric mean"], ratios(results))


if __name__ == "__main__":
    main()
