"""Gradients of NPBench's kernels, beside the plain kernels and their authors' JAX versions.

python -m tests.benchmarks.npbench FOLDER [KERNEL...] [--size S] [--each]

FOLDER is a checkout of https://github.com/spcl/npbench, whose code this runs. The parameters are a kernel's float
arrays, and the loss is a weighted sum of its outputs. A gradient counts only if central differences confirm it.
"""

import argparse
import importlib
import json
import pathlib
import runpy
import statistics
import sys
import warnings
from unittest import mock

import numpy as np

import diffmagic
from tests.benchmarks.compare import TITLES
from tests.benchmarks.harness import apart, best, chosen, figure, seconds, table

TOOLS = ("plain", "jax", "eager", "compiled")
# These have no float array, or only round or count with it.
NO_GRADIENT = {"azimint_hist", "compute", "crc16", "floyd_warshall", "mandelbrot1", "mandelbrot2", "nussinov"}
# NPBench's own lists leave out some arrays that the kernels write. These are their outputs, and their scratch space.
OUTPUTS = {"doitgen": ["A"], "scattering_self_energies": ["Sigma"], "trisolv": ["x"]}
SCRATCH = ("data", "pos", "vel")


def problem(folder, name, size, version="numpy", xp=np):
    """The loss as a function of a list of arrays, and their values."""
    folder = pathlib.Path(folder)
    info = json.loads((folder / "bench_info" / f"{name}.json").read_text())["benchmark"]
    stem = folder / "npbench" / "benchmarks" / info["relative_path"] / info["module_name"]
    inputs, init = dict(info["parameters"][size]), info["init"]
    made = runpy.run_path(f"{stem}.py")[init["func_name"]](*map(inputs.get, init["input_args"]))
    inputs.update(zip(init["output_args"], made if isinstance(made, tuple) else [made], strict=False))
    sys.path.insert(0, str(stem.parent))
    kernel = getattr(importlib.import_module(f"{stem.name}_{version}"), info["func_name"])
    inputs |= {key: xp.asarray(inputs[key]) for key in info["array_args"]}
    params = [key for key in info["array_args"] if inputs[key].dtype.kind in "fc"]
    outputs = OUTPUTS.get(name, info["output_args"])
    written = [key for key in params if key in (*outputs, *SCRATCH) and xp is np]

    def loss(values):
        given = inputs | dict(zip(params, values, strict=True))
        given |= {key: given[key].copy() for key in written}
        results = kernel(*[given[key] for key in info["input_args"]])
        if results is None or name == "channel_flow":  # which returns its count of steps
            results = [given[key] for key in outputs]
        arrays = [x for x in (results if isinstance(results, tuple | list) else [results]) if np.ndim(x)]
        return sum(xp.sum(xp.real(x) @ np.linspace(1, 2, x.shape[-1], dtype=np.float32)) for x in arrays)

    return loss, [inputs[key] for key in params]


def confirmed(loss, start, gradient):
    """Whether central differences in one direction agree, at any of several step sizes."""
    rng = np.random.default_rng(0)
    ways = [(x.real * rng.uniform(0.5, 1.5, x.shape)).astype(x.real.dtype) for x in start]
    slope = sum(np.sum(np.asarray(g).real * way, dtype=float) for g, way in zip(gradient, ways, strict=True))
    single = any(way.dtype == np.float32 for way in ways)
    steps, tolerance, rounding = (
        ((1e-2, 1e-3, 1e-4), 2e-2, 1e-6) if single else ((1e-6, 1e-8, 1e-4, 1e-12), 1e-3, 1e-14)
    )

    def at(step):
        return float(loss([x + step * way for x, way in zip(start, ways, strict=True)]))

    for step in steps:
        up, down = at(step), at(-step)
        if abs((up - down) / (2 * step) - slope) <= tolerance * abs(slope) + rounding * abs(up) / step:
            return True
    return False


def with_jax(folder, name, size, expected):
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_traceback_filtering", "off")
    # A kernel's own jit would trace its loop counts, which reverse mode can't take. One outer jit stands in.
    with mock.patch("jax.jit", lambda function=None, **_: function or (lambda function: function)):
        loss, start = problem(folder, name, size, "jax", jax.numpy)
    if not np.isclose(jax.jit(loss)(start), expected, rtol=1e-3):
        sys.exit("its value isn't NumPy's")
    gradient = jax.jit(jax.grad(loss))
    return lambda values: jax.block_until_ready(gradient(values)), start


def measure(folder, name, size, tool):
    warnings.simplefilter("ignore")
    loss, start = problem(folder, name, size)
    if tool == "jax":
        call, values = with_jax(folder, name, size, loss(start))
    else:
        call, values = loss if tool == "plain" else diffmagic.grad(loss, compile=tool == "compiled"), start
    times = {"first": seconds(call, values), "best": best(call, values)}
    if tool != "plain" and not confirmed(loss, start, call(values)):
        sys.exit("central differences disagree")
    return times


def mean_and_worst(numbers):
    """For figures by name: their count, their geometric mean, and the largest two."""
    if not numbers:
        return [0, "", ""]
    worst = ", ".join(f"`{name}` {figure(numbers[name])}" for name in sorted(numbers, key=numbers.get)[:-3:-1])
    return [len(numbers), statistics.geometric_mean(numbers.values()), worst]


def summary(results):
    for title, ours, theirs in (
        ("diffmagic's time to the plain kernel's", "eager", "plain"),
        ("`--compile`'s time to the JAX version's", "compiled", "jax"),
    ):
        pairs = {name: (runs[ours], runs[theirs]) for name, runs in results.items() if runs[ours] and runs[theirs]}
        yield [title, *mean_and_worst({name: a["best"] / b["best"] for name, (a, b) in pairs.items()})]
    recordings = {name: runs["compiled"]["first"] for name, runs in results.items() if runs["compiled"]}
    yield ["Seconds to record", *mean_and_worst(recordings)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--size", default="S", choices=["S", "M", "L", "paper"])
    parser.add_argument("--seconds", type=float, default=90, help="the limit for one tool on one kernel")
    parser.add_argument("--each", action="store_true", help="also print each kernel's milliseconds")
    given = parser.parse_args()
    known = sorted({file.stem for file in pathlib.Path(given.folder).glob("bench_info/*.json")} - NO_GRADIENT)
    if not known:
        parser.error(f"{given.folder} is not a checkout of NPBench")
    results = {
        name: {tool: apart(measure, given.folder, name, given.size, tool, limit=given.seconds) for tool in TOOLS}
        for name in chosen(parser, given.names, known)
    }
    if given.each:
        rows = [[f"`{name}`", *(run and run["best"] * 1e3 for run in runs.values())] for name, runs in results.items()]
        table(["Kernel", "Plain kernel", *map(TITLES.get, TOOLS[1:])], rows)
    table(["Measure", "Kernels", "Geometric mean", "Worst"], summary(results))


if __name__ == "__main__":
    main()
