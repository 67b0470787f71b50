"""What a run keeps, and what it refuses."""

import numpy as np
import pytest

import diffmagic
from diffmagic.core import limits
from tests.budget import with_peak


@pytest.mark.parametrize(
    ("term", "slope"),
    [
        ("np.dot(np.full(50_000, 1.0 * i), w)", 4950),  # a constant that a rule reads
        ("(w + np.full(50_000, 1.0 * i)).sum()", 100),  # one that only a diagnosis would
        ("np.sum(w[np.arange(50_000) % 7])", 714_300),  # an index
        ("np.sum((w * i)[:3] ** 2)", 656_700),  # the base of a view
        ("np.sum(np.full(50_000, 1.0 * i)[:3] * w[:3])", 4950),
    ],
)
def test_all_that_is_kept_counts(nb, term, slope):
    """Keeping each turn's array would take 40 MB."""
    nb.run("w = np.ones(50_000)\n%config DiffMagics.max_tape_bytes = 10_000_000")
    nb.run("%grad w.sum()")  # the first gradient imports the rules
    grads, peak = with_peak(lambda: nb.run(f"%%grad w\ntotal = 0\nfor i in range(100):\n    total += {term}\ntotal"))
    assert grads["w"][0] == slope and peak < 10_000_000


def test_what_cant_be_computed_again_is_refused(nb):
    nb.run("import io\nw = np.ones(50_000)\n%config DiffMagics.max_tape_bytes = 10_000_000")
    term = "np.dot(np.frombuffer(io.BytesIO(bytes([i]) * 400_000).read()).copy(), w)"
    error = nb.error(f"%%grad w\ntotal = 0\nfor i in range(1, 100):\n    total += {term}\ntotal")
    assert "max_tape_bytes" in error.finding.hint and nb["i"] < 30


def test_the_notebooks_own_data_doesnt_count(nb):
    nb.run("a, data = 1.0, np.ones((100, 50_000))\n%config DiffMagics.max_tape_bytes = 10_000_000")
    assert nb.run("%%grad a\nsum((a * row).sum() for row in data)")["a"] == 5e6


def test_a_run_stops_before_the_machine_is_full(nb, monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda: 1000)
    nb.run("w = np.ones(500_000)")
    assert "no more memory" in nb.error("%%grad w\nv = w\nwhile True: v = np.sin(v)\nv").finding.message


def test_a_hessian_is_counted_over_all_its_blocks():
    blocks = {str(i): np.ones(1000) for i in range(100)}
    with pytest.raises(diffmagic.DiffmagicError, match="100,000 × 100,000"):
        diffmagic.hessian(lambda p: sum(np.sum(v**2) for v in p.values()))(blocks)


@pytest.mark.parametrize("parts", ["list(A)", "list(A.T)"])
def test_many_parameters_in_one_array(nb, parts):
    grads = nb.grad(f"A = np.arange(900.0).reshape(30, 30)\nparts = {parts}", "parts", "np.sum(A ** 2) + parts[3][0]")
    assert np.array_equal(np.array(grads["parts"]), 2 * np.array(nb["parts"]) + (np.arange(900) == 90).reshape(30, 30))
    assert "parts[7]" in str(nb.error(f"%%grad parts\n{parts}[7][2] = 0\nA.sum()").finding.message)
    nb.run("parts.append(A[5:6, 5])")
    assert "parts[5] and parts[30] share memory" in str(nb.error("%%grad parts\nA.sum()"))


@pytest.mark.parametrize(
    ("view", "slope"),
    [
        ("np.broadcast_to(a, (2, 3)).T", 6),
        ("np.broadcast_to(array=a, shape=6).reshape(2, 3)[:, ::2]", 4),
        ("np.broadcast_to([a, 2 * a, 1], (2, 3)).T[1]", 4),
        ("np.broadcast_arrays(a, np.ones((2, 3)))[0].T", 6),
        ("np.meshgrid([a, a], [1, 2, 3], copy=False)[0].T", 6),
        ("np.lib.stride_tricks.sliding_window_view([a, a, a, 1], 2).T", 5),
    ],
)
def test_views_of_a_broadcast_number_or_list(nb, view, slope):
    assert nb.grad("a = 0.5", "a", f"{view}.sum()")["a"] == slope
