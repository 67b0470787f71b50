"""Numba's random generators, which are separate from those of NumPy and Python."""

import ctypes
import functools
import random
import zlib
from typing import Any

import numba
import numpy as np

from diffmagic import compat
from diffmagic.core.forms import Function, Value
from diffmagic.core.nests import plain
from diffmagic.core.op import decide, fresh, is_live
from diffmagic.core.randomness import SHARED
from diffmagic.dispatch.effects import escaped, steps_in


class Generators(random.Random):
    """Those of the present thread as one, so that a repeated run can make the same draws."""

    def getstate(self) -> tuple[Any, ...]:
        return tuple(ctypes.string_at(address, compat.NUMBA_STATE_BYTES) for address in compat.numba_states())

    def setstate(self, state: tuple[Any, ...]) -> None:
        for address, content in zip(compat.numba_states(), state, strict=True):
            ctypes.memmove(address, content, len(content))

    def seed(self, a: Any = None, version: int = 2) -> None:
        if a is not None:
            compat.seed_numba(zlib.crc32(a))


GENERATORS = [Generators()] if compat.NUMBA_DRAWS.holds else []
SHARED += GENERATORS

# A draw from a standard one: its arguments, and the formula in that draw and the given arguments.
_NORMAL = (0.0, 1.0), lambda z, loc=0.0, scale=1.0: loc + scale * z
_UNIFORM = (0.0, 1.0), lambda u, low=0.0, high=1.0: low + (high - low) * u
_SCALED: dict[Function, Any] = {
    np.random.normal: _NORMAL,
    np.random.laplace: _NORMAL,
    np.random.logistic: _NORMAL,
    np.random.gumbel: _NORMAL,
    np.random.lognormal: ((0.0, 1.0), lambda x, mean=0.0, sigma=1.0: np.exp(mean + sigma * np.log(x))),
    np.random.uniform: _UNIFORM,
    np.random.exponential: ((1.0,), lambda x, scale=1.0: scale * x),
    np.random.rayleigh: ((1.0,), lambda x, scale=1.0: scale * x),
    random.gauss: _NORMAL,
    random.normalvariate: _NORMAL,
    random.uniform: _UNIFORM,
    random.expovariate: ((1.0,), lambda x, lambd: x / lambd),
}


@functools.cache
def _compiled(func: Function, count: int, keywords: tuple[str, ...]) -> Any:
    """`func` as compiled code would call it, with the last arguments by keyword."""
    names = [f"x{i}" for i in range(count + len(keywords))]
    given = names[:count] + [f"{keyword}={name}" for keyword, name in zip(keywords, names[count:], strict=True)]
    return numba.njit(eval(f"lambda {', '.join(names)}: func({', '.join(given)})", {"func": func}))


def draw(func: Function, /, *args: Value, **kwargs: Value) -> Value:
    given = (*args, *kwargs.values())
    moving = is_live(given)
    if moving and func in _SCALED:
        standard, formula = _SCALED[func]
        size = [kwargs.pop("size")] if "size" in kwargs else args[len(standard) :]
        return formula(draw(func, *standard, *size), *args[: len(standard)], **kwargs)
    sample = _compiled(func, len(args), tuple(kwargs))(*(plain(given) if moving else map(decide, given)))
    if moving:
        return escaped(sample, func.__name__, steps_in(given), "it is drawn by Numba's generator")
    return fresh(sample)
