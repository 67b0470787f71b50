"""Running a cell again from where it started, without leaving a trace."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from diffmagic.capture.programs import Program
from diffmagic.capture.state.snapshot import Snapshot
from diffmagic.core.randomness import Bookmark, Reseed, substituted
from diffmagic.core.threads import muted

# Each gives a context in which the front end shows nothing.
SILENCERS: list[Callable[[], Any]] = []


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Discard the prints, warnings, displays and figures of the block."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    figures = set(pyplot.get_fignums()) if pyplot else set()
    with contextlib.ExitStack() as stack:
        stack.enter_context(muted())
        for silencer in SILENCERS:
            stack.enter_context(silencer())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if pyplot and figures:
            pyplot.figure()  # or the block would draw on the user's
        try:
            yield
        finally:
            if pyplot := sys.modules.get("matplotlib.pyplot"):
                for number in set(pyplot.get_fignums()) - figures:
                    pyplot.close(number)


class Start:
    """The state that a program can reach, with its random generators, as it is now."""

    def __init__(self, program: Program, earlier: "Start | None" = None) -> None:
        self._program = program
        self.snapshot = Snapshot(arrays=True)
        program.walk(self.snapshot)
        if earlier is not None:  # the run may have let go of things that it changed
            self.snapshot.reach([*earlier.snapshot.seen.values(), *earlier.snapshot.arrays()])
        self._random = Bookmark(self.snapshot.generators)
        self._reseed: Reseed | None = None

    def rewind(self, draws: bool = True) -> None:
        self.snapshot.restore()
        if draws:
            self._random()
            if self._reseed is not None:
                self._reseed(np.random.SeedSequence(0))

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Go back to this state for a silent block, then forward again to the present one.

        A generator that can't be rewound gives the block other numbers, which are the same after each `rewind`.
        """
        present = Start(self._program, self)
        try:
            with silenced(), substituted(self.snapshot.unreadable) as self._reseed:
                self.rewind()
                yield
        finally:
            self._reseed = None
            present.rewind()
