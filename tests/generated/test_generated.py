"""Generated cells behave as in plain Python. `python -m tests.generated FIRST COUNT` runs more."""

import pytest

from tests.generated.cells import cell_for
from tests.generated.comparison import check_eager, check_recomputed, check_replay


@pytest.mark.parametrize("first", range(0, 120, 10))
def test_eager(first):
    assert compared(check_eager, range(first, first + 10)) >= 8


@pytest.mark.parametrize("first", range(120, 135, 5))
def test_replay(first):
    pytest.importorskip("numba")
    assert compared(check_replay, range(first, first + 5)) >= 3


@pytest.mark.parametrize("first", range(0, 20, 10))
def test_recomputed(first):
    assert compared(check_recomputed, range(first, first + 10)) >= 8


def compared(check, seeds):
    """How many cells had their whole gradient compared, so that kinks and eager runs can't empty the test."""
    count = 0
    for seed in seeds:
        cell = cell_for(seed)
        try:
            count += check(cell)
        except Exception as error:
            error.add_note(f"seed {seed}:\n{cell}")
            raise
    return count
