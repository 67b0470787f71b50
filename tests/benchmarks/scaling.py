"""How time and memory grow, a whole fit beside SciPy, and two workers beside one.

python -m tests.benchmarks.scaling
"""

import pathlib
import subprocess
import sys
import time
import tomllib
import tracemalloc

from tests.benchmarks.workloads import WORKLOADS
from tests.notebook import Notebook


def seconds(nb, cell, repeats=3):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        nb.run(cell)
        times.append(time.perf_counter() - began)
    return min(times)


def megabytes(nb, cell):
    tracemalloc.start()
    nb.run(cell)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def overheads(nb):
    script = (
        "import time, numpy, IPython; shell = IPython.InteractiveShell.instance(); began = time.perf_counter();"
        "shell.run_line_magic('load_ext', 'diffmagic'); print(time.perf_counter() - began)"
    )
    print(f"%load_ext after NumPy: {float(subprocess.check_output([sys.executable, '-c', script])):.2f} s")
    nb.run("a, unrelated = 1.0, [np.ones(10**6) for _ in range(250)]")
    added = seconds(nb, "%%grad a\na * a", 20) - seconds(nb, "a * a", 20)
    print(f"a trivial cell beside 2 GB of data: {added * 1e3:.1f} ms more")
    nb.run("del unrelated")
    for n in (20_000, 200_000):
        cell = f"%%grad a --quiet\nx = np.ones({n})\nfor i in range(1, {n}):\n    x[i] = x[i - 1] * a\nx[-1]"
        print(f"filling {n:,} entries: {seconds(nb, cell):.2f} s, {megabytes(nb, cell):.0f} MB")
    nb.run("w = np.ones(100)\ndef batches(n):\n    return (np.ones((10_000, 100)) for _ in range(n))")
    for n in (10, 100):
        peak = megabytes(nb, f"%%grad w --quiet --over X=batches({n})\nnp.tanh(X * w).sum()")
        print(f"{n} batches: {peak:.0f} MB")


def fits(nb):
    work = WORKLOADS["heat"]
    setup = f"from scipy.optimize import minimize\nrng = np.random.default_rng(0)\n{work.setup}"
    for flags in ("--no-compile", "--compile"):
        nb.run(setup)
        took = seconds(nb, f"%%fit kappa --bounds kappa=0:0.5 --steps 50 --quiet {flags}\n{work.cell}", 1)
        print(f"heat, 50 steps of %%fit {flags}: {took:.1f} s, loss {nb['fit'].value:.4f}")
    *body, last = work.cell.splitlines()
    nb.run(setup + "\ndef loss(kappa):\n" + "".join(f"    {line}\n" for line in [*body, f"return {last}"]))
    took = seconds(nb, "found = minimize(loss, kappa, bounds=[(0, 0.5)] * 198, options={'maxiter': 50})", 1)
    print(f"heat, 50 steps of SciPy with finite differences: {took:.1f} s, loss {nb['found'].fun:.4f}")


def workers(nb):
    from dask.distributed import Client

    cases = tomllib.loads((pathlib.Path(__file__).parents[1] / "cases" / "forum.toml").read_text())["case"]
    case = next(case for case in cases if case["id"] == "sampler-diagnosed")
    nb.run(case["setup"])
    for count in (1, 2):
        with Client(n_workers=count, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
            nb.shell.user_ns["client"] = client
            cell = f"%%grad net --estimator score --samples 1000 --cluster client --quiet\n{case['cell']}"
            print(f"1,000 samples on {count} worker(s): {seconds(nb, cell, 2):.1f} s")


if __name__ == "__main__":
    for benchmark in (overheads, fits, workers):
        with Notebook() as notebook:
            benchmark(notebook)
