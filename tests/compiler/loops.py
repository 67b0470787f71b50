"""Settings under which short loops on short arrays are compiled as long ones are."""

import contextlib
from unittest import mock

from diffmagic.compiler import memory, reversal, storage, turns


@contextlib.contextmanager
def as_loops(budget=None):
    """No loop is written out. With a `budget`, a replay has only that many bytes for its frames.

    Gives a list of the plans for backward passes.
    """
    plans, plan = [], reversal.Reversal.__init__

    def noted(self, *args):
        with mock.patch.object(reversal.limits, "budget", lambda: budget) if budget else contextlib.nullcontext():
            plan(self, *args)
        plans.append(self)

    with (
        mock.patch.multiple(turns, _UNROLLED=0, _GROWTH=0),
        mock.patch.multiple(storage, _SMALL=16, _MOVABLE=24),
        mock.patch.object(memory, "LONG", 64),
        mock.patch.object(reversal.Reversal, "__init__", noted),
    ):
        yield plans
