"""Tiny budgets, under which a short run drops its values and computes them again as a long one does."""

import contextlib
import gc
import tracemalloc
from unittest import mock

from diffmagic.core import limits, op
from diffmagic.core.checkpoints import Checkpoints


@contextlib.contextmanager
def recomputing(budget=1, keep_below=2):
    """Gives a list of the pieces that have been computed again."""
    pieces, recompute = [], Checkpoints._recompute

    def counted(self, piece, *rest):
        pieces.append(piece)
        recompute(self, piece, *rest)

    with (
        mock.patch.object(Checkpoints, "_recompute", counted),
        mock.patch.object(Checkpoints, "_budget", lambda self: budget),  # the usual one grows with the arrays
        mock.patch.object(limits.LIMITS, "tape_budget", budget),
        mock.patch.object(op, "KEEP_BELOW", keep_below),
    ):
        yield pieces


def with_peak(function):
    """Its result, and the most bytes that it held."""
    gc.freeze()  # or a long run's list of all objects would grow with what other tests have imported
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gc.unfreeze()
