import os
import re
import signal
import threading
import time

import numpy as np
import pytest

from diffmagic.magics import progress
from tests.notebook import kinds

distributed = pytest.importorskip("dask.distributed")

SETUP = """
import dask, dask.array as da, os, time
rng = np.random.default_rng(0)
data, target, W = rng.normal(size=(40, 3)), rng.normal(size=40), rng.normal(size=(3, 3))
tied, b = W.T, 0.5
class Model:
    def __call__(self, X):
        out = np.zeros(len(X))
        out[:] = np.tanh(X @ W) @ tied[0] + math.sin(b)
        return out
model = Model()
batches = [(data[i : i + 10], target[i : i + 10]) for i in range(0, 40, 10)]
blocks = da.from_array(data, (10, 2)), da.from_array(target, 10)
%params W b
"""
LOSS = "np.sum((model(X) - y) ** 2)"


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def ready(nb, client):
    nb.run(SETUP)
    nb.shell.user_ns["client"] = client
    return nb


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (held := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return held


def assert_whole(nb, grads):
    whole = nb.run("%grad np.sum((model(data) - target) ** 2)")
    np.testing.assert_allclose(grads.value, whole.value)
    for name in whole:
        np.testing.assert_allclose(grads[name], whole[name])
    assert kinds(grads) == []


@pytest.mark.parametrize("where", ["", "--cluster client"])
@pytest.mark.parametrize(
    "source", ["batches", "(b for b in batches)", "blocks", "[dask.delayed(b) for b in batches]", "futures"]
)
def test_same_as_one_array(ready, source, where):
    ready.run("futures = [tuple(client.scatter(list(batch), hash=False)) for batch in batches]")
    assert_whole(ready, ready.run(f"%%grad --over X,y={source} {where}\n{LOSS}"))
    assert "X" not in ready.shell.user_ns


def test_dataframes_go_by_partition(nb):
    pytest.importorskip("dask.dataframe")
    nb.run(
        "import dask.dataframe as dd, pandas as pd\nframe, a = dd.from_pandas(pd.DataFrame({'x': [1.0, 2, 3]}), 2), 1.0"
    )
    assert nb.run("%%grad a --over part=frame\nnp.sum(a * part['x'].to_numpy())")["a"] == 6


def test_findings_are_merged(ready):
    for where in ("", "--cluster client"):
        grads = ready.run(f"%%grad --over x=[1.0, 0.0, 0.0] {where}\nx * b + (W.sum() if x else 0)")
        assert kinds(grads) == []
        (finding,) = ready.run(f"%%grad b --over x=[1.0, 0.5, 0.5] {where}\n\nnp.sqrt(x - b)").findings
        assert (finding.kind, finding.line, finding.message.endswith("first in batch 1")) == ("nonfinite", 3, True)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("x=[]", "has no items"),
        ("x=used", "only once"),
        ("x=3", "iterate over"),
        ("x,y=[1]", "2 parts"),
        ("x=[1] --cluster b", "isn't one"),
    ],
)
def test_bad_sources(ready, line, words):
    ready.run("used = iter([1]); next(used)")
    assert words in str(ready.error(f"%%grad --over {line}\nb"))


def test_errors_on_workers(ready):
    ready.run("import threading\nlock = threading.Lock()\ndef fail(x):\n    return [b][x]")
    error = ready.error("%%grad --over x=[0, 1] --cluster client\nfail(x)")
    assert (error.finding.source.strip(), error.finding.line) == ("return [b][x]", 4)
    assert "Cell In[" in str(error) and "batch 1" in str(error)
    assert "reads lock" in str(ready.error("%%grad --over x=[0] --cluster client\nlock.locked() + b"))


@pytest.mark.parametrize("estimator", ["score", "smooth"])
def test_samples_do_not_depend_on_the_workers(ready, estimator):
    cell = f"%%grad b --estimator {estimator} --samples 40 --seed 1 {{}}\nrng.binomial(5, b) + np.random.normal(b)"
    here, there = ready.run(cell.format("")), ready.run(cell.format("--cluster client"))
    assert (here["b"], here.stderr["b"]) == (there["b"], there.stderr["b"])


def test_only_parameters_travel_until_the_data_changes(ready, client, monkeypatch):
    ready.run("scale = np.ones(1)")
    ready.run("%%grad b --over x=[1.0, 2.0] --cluster client --function f\nx * b ** 2 * scale[0]")
    sent, scatter = [], client.scatter
    monkeypatch.setattr(client, "scatter", lambda *args, **kwargs: sent.append(1) or scatter(*args, **kwargs))
    assert (ready["f"].grad(b=2.0)["b"], sent) == (12, [])
    ready["scale"][0] = 2
    assert (ready["f"].grad(b=2.0)["b"], sent) == (24, [1])


@pytest.mark.parametrize("flags", ["", "--method adam", "--cluster client"])
def test_fit(ready, flags):
    ready.run(f"w = np.zeros(3)\nget_ipython().run_cell_magic('fit', 'w --over X,y=batches {flags}', 'X @ w - y')")
    np.testing.assert_allclose(ready["w"], np.linalg.lstsq(ready["data"], ready["target"])[0], atol=0.01)


def test_a_worker_is_killed_midway(ready, client, tmp_path):
    marker, killed = tmp_path / "started", tmp_path / "killed"
    victim = next(iter(client.run(os.getpid).values()))

    def kill():
        wait_for(marker.exists)
        os.kill(victim, signal.SIGKILL)
        killed.touch()

    killer = threading.Thread(target=kill)
    killer.start()
    waiting = f"open({str(marker)!r}, 'w').close()\nwhile not os.path.exists({str(killed)!r}):\n    time.sleep(0.01)"
    grads = ready.run(f"%%grad --over X,y=batches --cluster client\n{waiting}\n{LOSS}")
    killer.join()
    assert_whole(ready, grads)
    client.wait_for_workers(2, 120)


def test_an_interrupt_cancels_the_tasks(ready, client, tmp_path):
    over = threading.Event()

    def interrupt():
        if wait_for(lambda: over.is_set() or any(tmp_path.iterdir())) and not over.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def outstanding(dask_scheduler):
        return [key for key in dask_scheduler.tasks if str(key).startswith("diffmagic-")]

    ready.run(f"import tempfile\nfolder, before = {str(tmp_path)!r}, W.copy()")
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    interrupter = threading.Thread(target=interrupt)
    interrupter.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            cell = f"tempfile.mkdtemp(dir=folder)\ntime.sleep(0.5)\n{LOSS}"
            ready.shell.run_cell_magic("grad", "--over X,y=batches*50 --cluster client", cell)
    finally:
        over.set()
        interrupter.join()
        signal.signal(signal.SIGINT, inherited)
    assert wait_for(lambda: not client.run_on_scheduler(outstanding))
    assert len(list(tmp_path.iterdir())) < 200
    np.testing.assert_array_equal(ready["W"], ready["before"])
    assert_whole(ready, ready.run(f"%%grad --over X,y=batches --cluster client\n{LOSS}"))


@pytest.mark.parametrize("where", ["", "--cluster client"])
def test_progress_is_shown_and_cleared(ready, where, monkeypatch):
    shown = []
    monkeypatch.setattr(progress, "_FIRST_AFTER", 0)
    monkeypatch.setattr(progress, "_EVERY", 0)
    monkeypatch.setattr(ready.shell, "kernel", None, raising=False)
    monkeypatch.setattr(ready.shell.display_pub, "publish", lambda data, **_: shown.append(data["text/plain"]))
    ready.run(f"%%grad --over X,y=batches --quiet {where}\n{LOSS}")
    assert [re.findall(r"\d+", text)[:2] for text in shown] == [[str(i), "4"] for i in range(1, 5)] + [[]]


def test_check_takes_each_batch_back(nb):
    nb.run("a, counts = 2.0, [0]")
    assert kinds(nb.run("%%grad a --over x=[1.0,2.0] --check\ncounts[0] += 1\na * x * counts[0]")) == []


def test_a_parameter_that_only_some_batches_use(nb):
    nb.run("a, b, shown = 1.0, 3.0, 1.0\ndef scaled(): return [a, 2 * a]")
    assert dict(nb.run("%%grad --over k=[0, 1]\nprint(shown)\na * a if k == 0 else a * b")) == {"a": 5, "b": 1}
    assert "reads the parameter a" in str(nb.error("%%grad a --over k=scaled()\na * k"))


def test_state_carries_on_beside_a_cluster(ready):
    ready.run("seen = []")
    ready.run("%%fit b --over x=[1.0,2.0] --cluster client --lr 0.1 --steps 5\nseen.append(x)\n(b - x) ** 2")
    assert ready["seen"] == [1, 2, 1, 2, 1]


@pytest.fixture
def lone(nb):
    """With one worker, each death takes all that the cluster held."""
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        nb.run("import os\nb = 0.5")
        nb.shell.user_ns["client"] = client
        yield nb


def test_all_workers_die_and_restart(lone, tmp_path):
    once = f"if x == 3 and not os.path.exists({str(tmp_path / 'died')!r}):\n"
    once += f"    open({str(tmp_path / 'died')!r}, 'w').close()\n    os._exit(1)\n"
    grads = lone.run(f"%%grad b --over x=range(20) --cluster client\n{once}x * b")
    assert (grads["b"], grads.value, (tmp_path / "died").exists()) == (190, 95, True)
    lone.run("futures = client.scatter([1.0, 2.0], hash=False)")
    assert "Scatter it again" in str(lone.error("%%grad b --over x=futures --cluster client\nos._exit(1)\nx * b"))


def test_a_batch_that_kills_its_worker_is_named(lone):
    error = lone.error("%%grad b --over x=range(6) --cluster client\nif x == 3:\n    os._exit(1)\nx * b")
    assert "died each time that it ran batch 3 of range(6)" in str(error)
