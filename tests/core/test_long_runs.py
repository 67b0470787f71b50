"""A long run stays near its budget, shows its progress, and can be interrupted."""

import itertools
import math
import signal
from unittest import mock

import numpy as np
import pytest

from diffmagic.core.checkpoints import Checkpoints
from diffmagic.core.op import Op
from diffmagic.core.schedule import stride
from diffmagic.magics.progress import Meter
from tests.budget import recomputing, with_peak

BUDGET = 4 * 2**20
SETUP = f"a, x0 = 0.999, np.linspace(0, 1, 10_000)\n%config DiffMagics.tape_budget = {BUDGET}"
DECAY = "u = x0.copy()\nfor i in range(400):\n    {}\nnp.sum(u)"  # keeping its values would take 30 MiB or more


@pytest.mark.parametrize(
    "turn",
    [
        "u = a * u",
        "u *= a",
        "u[1:] = u[1:] * a",
        "u = u * (a * np.exp(0 * np.sin(x0 + i)))",  # work that no parameter touches
        "u = u * (a + 0 * np.random.default_rng(i).normal(size=10_000))",
        "u[u >= 0] *= a",
    ],
)
def test_memory_stays_near_the_budget(nb, turn):
    nb.grad(SETUP, "a", DECAY.format(turn).replace("400", "2"))  # loads what it needs
    grads, peak = with_peak(lambda: nb.run("%%grad a\n" + DECAY.format(turn)))
    assert grads["a"] == pytest.approx(5000 * 400 * 0.999**399)
    assert peak < 2 * BUDGET


def test_so_does_that_of_products_lines_and_diagnosis(nb):
    nb.grad(SETUP, "a --function f --lines", DECAY.format("u = a * u"))
    product, peak = with_peak(lambda: nb["f"].hvp(np.ones(1)))
    assert product == pytest.approx(5000 * 400 * 399 * 0.999**398) and peak < 3 * BUDGET
    grads, peak = with_peak(lambda: nb.run("%%grad a --lines\n" + DECAY.format("u = a * u * (i != 7)")))
    assert [x.kind for x in grads.findings] == ["zero"] and peak < 3 * BUDGET


def test_a_chaotic_run_is_computed_again_bit_for_bit(nb):
    """Any other rounding would grow until the gradient had no digit in common with the kept one."""
    body = """
        u = np.sin(np.arange(150.0 * 150)).reshape(150, 150) / 4 + 0.5
        for _ in range(120):
            inner = 0.9 * u[1:-1, 1:-1] + (u[2:, 1:-1] + u[1:-1, :-2] + u.T[2:, 2:]) / 30
            u[1:-1, 1:-1] = a * 3.98 * inner * (1 - inner) - np.mean(u[1:, ::2], axis=0)[3] / 1e3
        np.sum(u)
    """
    size, kept = np.getbufsize(), nb.grad("a = 0.999", "a", body)["a"]
    with recomputing(BUDGET, 1024) as pieces:
        assert nb.grad("", "a", body)["a"] == pytest.approx(kept, rel=1e-9)
    assert pieces and abs(kept) > 1e12 and np.getbufsize() == size


def test_a_run_that_fits_is_not_computed_again(nb):
    with recomputing(2**29) as pieces:
        nb.grad(SETUP, "a", DECAY.format("u = a * u"))
    assert not pieces


def test_a_second_sweep_costs_little_more_than_the_first(nb):
    """Counted in steps that are computed again."""
    calls = []
    nb.shell.user_ns["counted"] = Op("counted", lambda x: calls.append(1) or x + 0, [lambda g, out, x: g])
    for results in (1, 2):
        calls.clear()
        with recomputing():
            body = f"u = w\nfor i in range(200):\n    u = np.sin(counted(u))\nu[:{results}]"
            nb.grad("w = np.ones(50)", "w --jacobian", body)
        assert len(calls) < 200 * (1 + 6 * results)


def test_a_state_that_cant_fit_is_refused_early(nb):
    nb.run("a, fields = 0.9, [np.ones(10_000) for _ in range(50)]\n%config DiffMagics.max_tape_bytes = 10_000_000")
    error = nb.error("%%grad a\nfor i in range(1000):\n    fields = [a * field for field in fields]\nnp.sum(fields)")
    assert error.finding.kind == "limit" and nb["i"] < 10
    assert "carries from step to step" in error.finding.message and "max_tape_bytes" in error.finding.hint


def test_a_step_that_gives_another_value_is_refused(nb):
    calls = itertools.count()
    nb.shell.user_ns["drift"] = Op("drift", lambda x: x + next(calls), [lambda g, out, x: g])
    nb.run(SETUP)
    error = nb.error("%%grad a\n" + DECAY.format("u = a * drift(u)"))
    assert "other values when it was computed again" in error.finding.message and "tape_budget" in error.finding.hint


def test_sweeps_show_their_progress(nb):
    with mock.patch.object(Meter, "__call__") as meter:
        nb.grad(SETUP, "a", DECAY.format("u = a * u"))
    shown = [call.args[0] for call in meter.call_args_list]
    assert {progress.label for progress in shown} == {"backward sweep"}
    assert [progress.done for progress in shown] == list(range(shown[0].total))


@pytest.mark.parametrize(
    ("place", "calls"), [("_take", 3), ("_reach", 1), ("_add", 60), ("_checked", 5), ("unload", 9)]
)
def test_an_interrupt_leaves_the_notebook_as_the_cell_did(nb, place, calls):
    counter, method = itertools.count(1), getattr(Checkpoints, place)

    def interrupting(*args):
        if next(counter) == calls:
            signal.raise_signal(signal.SIGINT)
        return method(*args)

    nb.run(SETUP)
    cell = "%%grad a\n" + DECAY.format("u *= a; done = i + 1")
    with mock.patch.object(Checkpoints, place, interrupting):
        assert isinstance(nb.error(cell), KeyboardInterrupt)
    assert next(counter) == calls + 1, "it went on"
    assert type(nb["u"]) is np.ndarray and type(nb["a"]) is float
    assert nb["u"][-1] == pytest.approx(0.999 ** nb["done"], rel=1e-12 if nb["done"] == 400 else 2e-3)
    assert nb.run(cell)["a"] == pytest.approx(5000 * 400 * 0.999**399)


@pytest.mark.parametrize("spare", range(5))
def test_the_schedule_passes_the_fewest_pieces(spare):
    """Against the closed form of Griewank and Walther."""

    def passed(pieces, spare):
        if pieces == 1:
            return 0
        ahead = stride(pieces, spare)
        return ahead + passed(pieces - ahead, max(spare - 1, 0)) + passed(ahead, spare)

    for pieces in range(2, 60):
        times = next(t for t in itertools.count() if math.comb(spare + 1 + t, t) >= pieces)
        assert passed(pieces, spare) == times * pieces - math.comb(spare + 1 + times, times - 1)
