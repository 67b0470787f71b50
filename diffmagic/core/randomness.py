"""Reading and setting the state of any of the three kinds of random generator."""

import pickle
import random
from typing import Any

import numpy as np

SHARED: list[random.Random] = []  # the global generators of other libraries, in the form of Python's


def is_generator(value: object) -> bool:
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def shared_generators() -> list[Any]:
    """The generators behind the functions of `random` and `np.random`, and of their like."""
    return [random.random.__self__, np.random.random.__self__, *SHARED]  # type: ignore[attr-defined]


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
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
        return pickle.dumps(self._states) != pickle.dumps(other._states)


def reseed(generator: Any, seed: np.random.SeedSequence) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        words = seed.generate_state(4)
        generator.seed(words.tobytes() if isinstance(generator, random.Random) else words)
