"""How time and memory grow, a whole fit beside SciPy, a long session, and two workers beside one.

python -m tests.benchmarks.scaling
"""

import contextlib
import gc
import pathlib
import subprocess
import sys
import textwrap
import time
import tomllib
import tracemalloc
import weakref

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


SESSION = [
    "def rhs(y, k):\n    return -k * y + np.sin(y)",
    "def simulate(k, n=5):\n    y, ys = 1.0, []\n    for _ in range(n):\n"
    "        y += 0.1 * rhs(y, k)\n        ys.append(y)\n    return np.array(ys)",
    "k = a * 2",
    "ys = simulate(k)",
    "cfg = {'n': 5, 'peak': ys.max()}",
    "print(f'{k:.2f}', cfg)",
    "total = total + ys.sum()",
    "for i in range(3):\n    log.append(ys[i] * k)",
    "t = np.linspace(0, 1, cfg['n'])",
    "np.mean((ys - t) ** 2)",
]


def long_session(nb, count=10_000):
    """What noting the cells costs. The recorder is timed itself, since a cell's own time varies by more than that."""
    recorder, spent = nb.shell.magics_manager.registry["DiffMagics"].recorder, []

    def timed(listener):
        def call(argument):
            began = time.perf_counter()
            listener(argument)
            spent.append(time.perf_counter() - began)

        return call

    stack = contextlib.ExitStack()
    for event, listener in (("pre_run_cell", recorder.before_cell), ("post_run_cell", recorder.after_cell)):
        nb.shell.events.unregister(event, listener)
        nb.shell.events.register(event, wrapped := timed(listener))
        stack.callback(nb.shell.events.register, event, listener)
        stack.callback(nb.shell.events.unregister, event, wrapped)
    with stack:
        nb.run("a, total, log = 0.7, 0.0, []\nbig = np.ones(10**6) * a")
        for number in range(count):
            nb.run(SESSION[number % len(SESSION)])
    added = sorted(1e3 * (before + after) for before, after in zip(spent[::2], spent[1::2], strict=True))
    print(f"an ordinary cell: {sum(added) / len(added):.2f} ms more, and {added[len(added) * 99 // 100]:.1f} for 1%")
    for loss in ("k * a", "total * a"):
        cell = f"%%grad a --quiet\n{loss}"
        print(f"{loss} after {count:,} cells: {seconds(nb, cell, 1):.3f} s, then {seconds(nb, cell):.3f} s")
    watched = weakref.ref(nb["big"])
    nb.run("del big")
    print(f"a deleted array is {'freed' if watched() is None else 'kept alive'}")
    print(f"what is known of these cells: {model_size(recorder.history) / 1e6:.0f} MB")


def model_size(history):
    seen, pending = {}, [history.reader.notebook]
    for each in pending:
        if id(each) not in seen and not callable(each):
            seen[id(each)] = sys.getsizeof(each)
            pending += gc.get_referents(each)
    return sum(seen.values())


def decay(nb):
    """Least squares with two parameters, where finite differences are at their best."""
    step = "y[i] = y[i - 1] + 0.01 * (a * np.sin(i / 99) - b * y[i - 1] ** 3)"
    body = f"y = np.ones(2000)\nfor i in range(1, 2000):\n    {step}\n"
    nb.run("from scipy.optimize import least_squares\ndef model(a, b):\n" + textwrap.indent(f"{body}return y", "    "))
    nb.run("seen = model(2.0, 0.5)")
    for flags in ("--no-compile", "--compile"):
        nb.run("a, b = 1.0, 1.0")
        print(f"decay, %%fit {flags}: {seconds(nb, f'%%fit a b --quiet {flags}{chr(10)}{body}y - seen', 1):.2f} s")
    print(f"decay, SciPy: {seconds(nb, 'least_squares(lambda p: model(*p) - seen, [1.0, 1.0])', 1):.2f} s")


def fits(nb):
    decay(nb)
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


def workers():
    from dask.distributed import Client

    cases = tomllib.loads((pathlib.Path(__file__).parents[1] / "cases" / "forum.toml").read_text())["case"]
    case = next(case for case in cases if case["id"] == "sampler-diagnosed")
    cell = f"%%grad net --estimator score --samples 1000 --cluster client --quiet\n{case['cell']}"
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with Client(n_workers=1, **options) as one, Client(n_workers=2, **options) as two, Notebook() as nb:
        nb.run(case["setup"])
        times = {one: [], two: []}
        for client in (one, two) * 4:  # in turns, since the machine's speed may drift
            nb.shell.user_ns["client"] = client
            times[client].append(seconds(nb, cell, 1))
    print(f"1,000 samples: {min(times[one]):.1f} s on one worker, {min(times[two]):.1f} s on two")


if __name__ == "__main__":
    for benchmark in (overheads, fits, long_session):
        with Notebook() as notebook:
            benchmark(notebook)
    workers()
