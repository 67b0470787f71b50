import sys
import threading

import numpy as np
import pytest

from tests.notebook import kinds

SETUP = """
import queue, threading, time
import multiprocessing as mp
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from scipy import integrate, optimize, stats
from diffmagic import grad
a, w, x = 0.5, np.array([1.0, 2.0]), np.linspace(-1, 2, 50)
"""


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize(
    ("task", "slope"),
    [
        ("stats.norm.logpdf(x, a * j, 1).mean()", sum(j * (0.5 - 0.5 * j) for j in range(8))),
        ("integrate.quad(lambda t: a * a * j * t, 0, 1)[0]", 14),
        ("optimize.brentq(lambda t: t - a * j, -1, 9)", 28),
        ("grad(lambda y: a * j * y ** 2)(1.0)", 56),
        ("sum(math.sin(a) * j for _ in range(200))", 200 * 28 * np.cos(0.5)),
        ("(time.sleep(0.002 * j), a * j)[1]", 28),
    ],
)
@pytest.mark.parametrize("pool", ["ThreadPoolExecutor(4)", "earlier", "ThreadPool(4)", "earlier_pool"])
def test_pools(nb, task, slope, pool):
    stdout = sys.stdout
    nb.run(SETUP + "earlier, earlier_pool = ThreadPoolExecutor(4), ThreadPool(4)\nlist(earlier.map(abs, range(9)))")
    grads = nb.run(f"%%grad a --check\nwith_pool = {pool}\nsum(with_pool.map(lambda j: {task}, range(8)))")
    nb.run("earlier.shutdown(), earlier_pool.terminate()\ndel with_pool")
    assert grads["a"] == pytest.approx(slope) and not grads.findings and sys.stdout is stdout


def test_threads_fill_their_own_rows(nb):
    cell = """
        out = np.zeros((4, 300))
        def work(j):
            for i in range(1, 300):
                out[j, i] = out[j, i - 1] + float(a) * j
        threads = [threading.Thread(target=work, args=(j,)) for j in range(4)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        out.sum()
    """
    assert nb.grad(SETUP, "a", cell)["a"] == 6 * sum(range(300))
    assert type(nb["out"]) is np.ndarray and "run" not in vars(nb["thread"])


def test_a_solvers_callback_waits_for_threads(nb):
    cell = """
        with ThreadPoolExecutor(2) as outer, ThreadPoolExecutor(2) as inner:
            def root(j):
                return optimize.brentq(lambda t: t - sum(inner.map(lambda k: a * k, [j, 1])), -1, 9)
            total = sum(outer.map(root, range(3)))
        total
    """
    assert nb.grad(SETUP, "a", cell)["a"] == pytest.approx(6)


def test_an_unrelated_thread_is_not_harmed(nb):
    nb.run(SETUP)
    nb.run("""
        def f(v):
            out = np.zeros(2)
            out[:] = stats.norm.logpdf(v, w, 1)
            return float(out.sum()) if isinstance(w, np.ndarray) else None
        seen, stop = [], threading.Event()
        def watch():
            while not stop.is_set():
                seen.append(f(0.0))
        want, thread = f(0.0), threading.Thread(target=watch)
        thread.start()
    """)
    grads = nb.run("%%grad w\nsum(f(0.0) for _ in range(40))")
    assert nb["thread"].is_alive()
    nb.run("stop.set(); thread.join()")
    assert np.allclose(grads["w"], [-40, -80]) and not kinds(grads) and kinds(grads, "note") == ["thread"]
    assert {(type(each), each) for each in nb["seen"]} == {(float, nb["want"])}


def test_an_earlier_thread_that_is_fed_by_a_queue_is_reported(nb):
    setup = """
jobs, answers = queue.Queue(), queue.Queue()
threading.Thread(target=lambda: answers.put(jobs.get() * a)).start()
"""
    assert kinds(nb.grad(SETUP + setup, "a", "jobs.put(2)\na + answers.get()")) == ["escaped"]


def test_a_thread_that_outlives_the_run_goes_on_with_plain_values(nb):
    cell = """
        go, late, b = threading.Event(), [], a * 2
        thread = threading.Thread(target=lambda b=b: (go.wait(), late.append(math.exp(b) * b)))
        thread.start()
        b
    """
    assert nb.grad(SETUP, "a", cell)["a"] == 2
    nb.run("go.set(); thread.join()")
    assert nb["late"] == [np.e] and type(nb["late"][0]) is float


def test_a_second_magic_waits_for_its_turn(nb):
    nb.run(SETUP + "started = threading.Event()")
    found = []

    def second():
        nb["started"].wait()
        found.append(nb.shell.run_cell_magic("grad", "w -o other", "np.sum(w ** 2)"))

    thread = threading.Thread(target=second)
    thread.start()
    cell = "started.set()\nwith ThreadPoolExecutor(1) as pool: pool.submit(time.sleep, 0.3)\nw.sum()"
    first = nb.run(f"%%grad w\n{cell}")
    thread.join()
    assert list(first["w"]) == [1, 1] and list(found[0]["w"]) == [2, 4] and not first.findings


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("pool", ["ProcessPoolExecutor(1, mp.get_context('fork'))", "mp.get_context('fork').Pool(1)"])
def test_processes(nb, pool):
    nb.run(SETUP + "def reads(j): return a * j\ndef square(j): return j * j")
    cell = "%%grad a\nwith " + pool + " as pool:\n    total = sum(pool.map({}))\na + total"
    grads = nb.run(cell.format("square, [1, 2]"))
    assert (grads.value, grads["a"], grads.findings) == (5.5, 1, ())
    for work in ("reads, [2]", "square, [a * 2]", "square, (a * j for j in [2])"):
        grads = nb.run(cell.format(work))
        assert grads.value == 1.5 and kinds(grads) == ["escaped"] and "pool.map" in grads.findings[0].source
