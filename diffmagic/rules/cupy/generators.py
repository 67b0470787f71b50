"""Rewinding and reseeding CuPy's generators.

A `Generator` keeps its state in a device array, which can be copied. A `RandomState` keeps it inside cuRAND, where it
can only be seeded. That would change the numbers of later cells, so repeated runs draw from a substitute.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from diffmagic import compat
from diffmagic.core.randomness import ACCESS, SUBSTITUTES, Access, Reseed, Tally
from diffmagic.model.findings import DiffmagicError


def _get_state(generator: Any) -> Any:
    return compat.cupy_states(generator).copy() if compat.CUPY_GENERATOR.holds else None


def _set_state(generator: Any, state: Any) -> None:
    if state is not None:
        compat.cupy_states(generator)[...] = state


def _reseed(generator: Any, seed: np.random.SeedSequence) -> None:
    if not compat.CUPY_GENERATOR.holds:
        raise DiffmagicError(f"Each sample needs a seed, but {compat.CUPY_GENERATOR.why}. Use cupy.random.RandomState.")
    _set_state(generator, compat.cupy_seeded(generator, seed))


def _number(seed: np.random.SeedSequence) -> int:
    return int(seed.generate_state(1, np.uint64)[0])


@contextlib.contextmanager
def _substitute(generator: Any) -> Iterator[Reseed]:
    """The object stays the same, since the cell may hold its methods."""
    own, other = vars(generator), cupy.random.RandomState(method=generator.method)
    Tally.substituted += 1
    generator.__dict__ = vars(other)
    try:
        yield lambda seed: other.seed(_number(seed))
    finally:
        generator.__dict__ = own


class _Globals(dict[int, Any]):
    """Each device's substitute. It is made and seeded when a draw asks for it, so no other cell loads cuRAND."""

    def __init__(self) -> None:
        self._seed = np.random.SeedSequence()
        self._seeded: set[int] = set()
        self._own = functools.cache(lambda _: cupy.random.RandomState())

    def reseed(self, seed: np.random.SeedSequence) -> None:
        self._seed, self._seeded = seed, set()

    def __setitem__(self, number: int, generator: Any) -> None:
        super().__setitem__(number, generator)  # the cell has set one of its own
        self._seeded.add(number)

    def get(self, number: int, _: Any = None) -> Any:
        Tally.substituted += 1
        if number not in self._seeded:
            self[number] = self._own(number)
            self[number].seed(_number(self._seed) ^ number)
        return self[number]


@contextlib.contextmanager
def _substitute_globals(_: None) -> Iterator[Reseed]:
    substitutes = _Globals()
    own = compat.cupy_globals(substitutes)
    try:
        yield substitutes.reseed
    finally:
        compat.cupy_globals(own)


ACCESS[cupy.random.Generator] = Access(_get_state, _set_state, _reseed)
SUBSTITUTES[cupy.random.RandomState] = _substitute
if compat.CUPY_GLOBALS.holds:
    SUBSTITUTES[None] = _substitute_globals
