"""Seconds and added MB for the value and gradient of a long simulation, beside plain NumPy and JAX.

python -m tests.benchmarks.long_runs [SIMULATION...] [--tools ...]

Each tool runs in a process of its own. JAX is the faster of its runs with and without `checkpoint`.
"""

import argparse
import resource
import sys

from tests.benchmarks import compare
from tests.benchmarks.harness import apart, chosen, figure, table
from tests.benchmarks.simulations import WORKLOADS
from tests.notebook import Notebook

ABOUT = {
    "catchment": "500,000 scalar steps whose branches move",
    "seismic": "a wave on a 400 × 400 grid for 3,000 steps",
    "patterns": "reaction and diffusion",
    "cluster": "250 bodies that attract each other",
    "paths": "50,000 random paths",
}
TOOLS = ("plain", "jax", "eager", "compiled")


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def measure(name, tool):
    work, ours = WORKLOADS[name], tool in ("eager", "compiled")
    space = compare.variables(work.setup)
    with Notebook():  # loading the extension isn't counted
        before = peak()
    gradients, convert = getattr(compare, f"with_{tool}")(work, space, False)
    if not ours:  # nor are importing JAX and copying the data. Our own cell has run by now, and does count
        before = peak()
    start = [space[param] for param in work.params.split()]
    times, checks = compare.timed(gradients, convert, start, fewest=3 if tool == "compiled" else 2)
    return {"best": min(times[1:]), "slowest": max(times), "added": peak() - before, "checks": checks}


def row(name, tools):
    tried = [*tools, "checkpoint"] if "jax" in tools else tools
    runs = compare.agreeing({tool: apart(measure, name, tool) for tool in tried})
    runs["jax"] = min(filter(None, map(runs.get, ("jax", "checkpoint"))), key=lambda run: run["best"], default=None)

    def cell(tool):
        run = runs.get(tool)
        return run and figure(run["best"]) + ("" if tool == "plain" else f" ({run['added']:,.0f} MB)")

    recording = [runs.get("compiled", {}).get("slowest")] if "compiled" in tools else []
    return [f"`{name}`, {ABOUT[name]}", *map(cell, tools), *recording]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tools", default=",".join(TOOLS))
    given = parser.parse_args()
    tools, names = chosen(parser, given.tools.split(","), TOOLS), chosen(parser, given.names, WORKLOADS)
    header = ["Simulation", *map(compare.TITLES.get, tools)] + ["Recording"] * ("compiled" in tools)
    table(header, (row(name, tools) for name in names))
