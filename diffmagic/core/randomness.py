"""Reading and setting the state of any kind of random generator."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from diffmagic.core.device import to_host

SHARED: list[random.Random] = []  # the global generators of other libraries, in the form of Python's
Reseed = Callable[[np.random.SeedSequence], None]


class Access(NamedTuple):
    """How to handle another library's generator."""

    get_state: Callable[[Any], Any]
    set_state: Callable[[Any, Any], None]
    reseed: Callable[[Any, np.random.SeedSequence], None]


ACCESS: dict[type, Access] = {}
# For generators whose state can't be read, by type: a context in which one draws from a substitute, with the function
# that seeds that. The key None is for a library's global generator.
SUBSTITUTES: dict[type | None, Callable[[Any], contextlib.AbstractContextManager[Reseed]]] = {}


class Tally:
    """Counts that only grow, and so tell what a stretch of code has done."""

    on_device = 0  # draws made on a device
    substituted = 0  # uses of a substitute, or chances to use one


@contextlib.contextmanager
def substituted(unreadable: list[Any]) -> Iterator[Reseed]:
    """Leave these generators and their global one alone for a block. It gives the function that seeds its draws."""
    with contextlib.ExitStack() as stack:
        seeders = [stack.enter_context(SUBSTITUTES[type(each)](each)) for each in unreadable]
        seeders += [stack.enter_context(SUBSTITUTES[None](None))] if None in SUBSTITUTES else []

        def seed_all(seed: np.random.SeedSequence) -> None:
            for i, seeder in enumerate(seeders):
                seeder(np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, 0, i)))

        yield seed_all


def is_generator(value: object) -> bool:
    """Whether `value` is a generator whose state can be read."""
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    return type(value) in ACCESS or (isinstance(value, kinds) and not isinstance(value, random.SystemRandom))


def shared_generators() -> list[Any]:
    """The generators behind the functions of `random` and `np.random`, and of their like."""
    return [random.random.__self__, np.random.random.__self__, *SHARED]  # type: ignore[attr-defined]


def get_state(generator: Any) -> Any:
    if type(generator) in ACCESS:
        return ACCESS[type(generator)].get_state(generator)
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if type(generator) in ACCESS:
        ACCESS[type(generator)].set_state(generator, state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


class Bookmark:
    """Calling it sets some generators back to where they were when it was made."""

    def __init__(self, generators: list[Any]) -> None:
        self.generators, self._states = generators, list(map(get_state, generators))

    def __call__(self) -> None:
        for generator, state in zip(self.generators, self._states, strict=True):
            set_state(generator, state)

    def differs(self, other: "Bookmark") -> bool:
        ours, theirs = (pickle.dumps(list(map(to_host, each._states))) for each in (self, other))
        return ours != theirs


def reseed(generator: Any, seed: np.random.SeedSequence) -> None:
    if type(generator) in ACCESS:
        ACCESS[type(generator)].reseed(generator, seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        words = seed.generate_state(4)
        generator.seed(words.tobytes() if isinstance(generator, random.Random) else words)
