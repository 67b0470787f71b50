"""How time and memory grow, a whole fit beside SciPy, a long session, and two workers beside one.

python -m tests.benchmarks.scaling [PART...]
"""

import argparse
import contextlib
import gc
import subprocess
import sys
import textwrap
import time
import timeit
import tracemalloc
import weakref
from unittest import mock

from tests.benchmarks.harness import as_function, best, chosen, figure, table
from tests.benchmarks.workloads import WORKLOADS
from tests.cases import FOLDER, load
from tests.notebook import Notebook


def seconds(nb, cell, repeats=3):
    return min(timeit.repeat(lambda: nb.run(cell), "import gc; gc.enable()", number=1, repeat=repeats))


def both(numbers):
    return " and ".join(map(figure, numbers))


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
    yield (
        "`%load_ext`, after NumPy is imported",
        f"{figure(float(subprocess.check_output([sys.executable, '-c', script])))} s",
    )
    nb.run("a, unrelated = 1.0, [np.ones(10**6) for _ in range(250)]")
    added = seconds(nb, "%%grad a\na * a", 20) - seconds(nb, "a * a", 20)
    yield "A trivial `%%grad` cell, beside 2 GB of unrelated data", f"{figure(added * 1e3)} ms more"
    nb.run("del unrelated")
    nb.run("%%grad a --quiet --compile --function f\na * a")
    yield "A replay of a trivial cell", f"{figure(best(nb['f'].grad) * 1e3)} ms"


def steps(nb):
    nb.run("a, single = 1.0, np.float32(1)")
    loop = "%%grad {0} --quiet\nx = {0}\nfor _ in range({1}):\n    x = x * {0}\nx".format
    size = (megabytes(nb, loop("a", 400_000)) - megabytes(nb, loop("a", 200_000))) * 1e6 / 200_000
    yield "Peak memory for each scalar step, with the sweep", f"{figure(size)} bytes"
    times = both(seconds(nb, loop(name, 100_000)) * 10 for name in ("a", "single"))
    yield "One scalar step in float64, and in float32", f"{times} µs"
    cell = "xs = [a]\nfor _ in range(100_000):\n    xs.append(xs[-1] * a)\nsum(xs)"
    nb.run(as_function("plain", "a", cell))
    ratio = seconds(nb, f"%%grad a --quiet\n{cell}") / best(nb["plain"], 1.0)
    yield "A loop that mostly fills a list", f"{figure(ratio)} times the plain cell"
    nb.run("del xs")
    cells = [
        f"%%grad a --quiet\nx = np.ones({n})\nfor i in range(1, {n}):\n    x[i] = x[i - 1] * a\nx[-1]"
        for n in (20_000, 200_000)
    ]
    times, peaks = (both(measure(nb, cell) for cell in cells) for measure in (seconds, megabytes))
    yield "Filling 20,000 and 200,000 entries one by one", f"{times} s; {peaks} MB"


def jumps(nb):
    """The search is turned off by hiding the masks from it."""
    nb.run(f"rng = np.random.default_rng(0)\nx, a = rng.normal(size=10**6), 0.3\n{WORKLOADS['springs'].setup}")
    for title, params, body in (
        ("The search for jumps, where a mask moves with a parameter", "a", "np.sum(np.where(x > a, (x - a) ** 2, 0))"),
        ("The same where it finds one, in `springs`", WORKLOADS["springs"].params, WORKLOADS["springs"].cell),
    ):
        cell = f"%%grad {params} --quiet\n{body}"
        with mock.patch("diffmagic.diagnose.jumps._places", return_value={}):
            took, peak = seconds(nb, cell, 7), megabytes(nb, cell)
        took, peak = seconds(nb, cell, 7) / took, megabytes(nb, cell) / peak
        yield title, f"{figure(took)} times the time, and {figure(peak)} times the memory"


def batches(nb):
    nb.run("w = np.ones(100)\ndef batches(n):\n    return (np.ones((10_000, 100)) for _ in range(n))")
    peaks = [megabytes(nb, f"%%grad w --quiet --over X=batches({n})\nnp.tanh(X * w).sum()") for n in (10, 100)]
    yield "Peak memory with 10 and 100 batches", f"{both(peaks)} MB"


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


def session(nb, count=10_000):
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
    usual, rare = figure(sum(added) / len(added)), figure(added[len(added) * 99 // 100])
    yield (
        f"An ordinary cell, in a session of {count:,}",
        f"{usual} ms more on average; {rare} ms or more for one cell in a hundred",
    )
    for title, loss in (
        ("The next `%%grad`, and later ones", "k * a"),
        (f"The same, if the loss reads a sum that {count // len(SESSION):,} of those cells added to", "total * a"),
    ):
        yield title, both(seconds(nb, f"%%grad a --quiet\n{loss}", repeats) for repeats in (1, 3)) + " s"
    watched = weakref.ref(nb["big"])
    nb.run("del big")
    kept = "none of their arrays" if watched() is None else "a deleted array"
    yield "What is known of those cells", f"{figure(model_size(recorder.history) / 1e6)} MB, and {kept}"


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
    took = beside_scipy(
        nb, "a, b = 1.0, 1.0", "a b", f"{body}y - seen", "least_squares(lambda p: model(*p) - seen, [1.0, 1.0])"
    )
    yield "Least squares of two parameters through a scalar loop", took


def heat(nb):
    work = WORKLOADS["heat"]
    nb.run(f"from scipy.optimize import minimize\n{as_function('loss', 'kappa', work.cell)}")
    setup = f"rng = np.random.default_rng(0)\n{work.setup}"
    theirs = "minimize(loss, kappa, bounds=[(0, 0.5)] * 198, options={'maxiter': 50})"
    took = beside_scipy(nb, setup, "kappa --bounds kappa=0:0.5 --steps 50", work.cell, theirs)
    yield "50 steps of fitting `heat`'s 198 parameters", took


def beside_scipy(nb, setup, line, body, theirs):
    times = []
    for cell in (f"%%fit {line} --quiet --no-compile\n{body}", f"%%fit {line} --quiet --compile\n{body}", theirs):
        nb.run(setup)
        times.append(figure(seconds(nb, cell, 1)))
    return "{1} s compiled, {0} s eagerly; {2} s for SciPy with finite differences".format(*times)


def workers(nb):
    from dask.distributed import Client

    case = next(case for case in load(FOLDER / "forum.toml") if case["id"] == "sampler-diagnosed")
    cell = f"%%grad net --estimator score --samples 1000 --cluster client --quiet\n{case['cell']}"
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with Client(n_workers=1, **options) as one, Client(n_workers=2, **options) as two:
        nb.run(case["setup"])
        times = {one: [], two: []}
        for client in (one, two) * 4:  # in turns, since the machine's speed may drift
            nb.shell.user_ns["client"] = client
            times[client].append(seconds(nb, cell, 1))
    yield "1,000 samples of a recurrent sampler, on one worker and on two", f"{both(map(min, times.values()))} s"


PARTS = {part.__name__: part for part in (overheads, steps, jumps, session, batches, workers, heat, decay)}


def rows(names):
    for name in names:
        with Notebook() as nb:
            yield from PARTS[name](nb)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    table(["Measure", "Result"], rows(chosen(parser, parser.parse_args().parts, PARTS)))
