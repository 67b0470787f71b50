"""The functions and rules of the core's own operations. What a rule reads is told from its bytecode, so it can't be
in a compiled module.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import numpy as np

from diffmagic import compat
from diffmagic.core.device import MODULES, module_of
from diffmagic.core.forms import Value

Pullback = Callable[..., Any]


def reads(rule: Pullback | None) -> int:
    """A bit for each of (out, *args) that a rule's code mentions. All bits are set if that can't be told."""
    code = getattr(rule, "__code__", None)
    if code is None or code.co_flags & inspect.CO_VARARGS or not compat.BYTECODE.holds:
        return 0 if rule is None else -1
    return _mentioned(code)


@functools.lru_cache(1024)
def _mentioned(code: CodeType) -> int:
    names = set(code.co_cellvars)
    for instruction in dis.get_instructions(code):
        if "LOAD_FAST" in instruction.opname:
            names.update(instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval])
    return sum(1 << i for i, name in enumerate(code.co_varnames[1 : code.co_argcount]) if name in names)


def identity(x: Value) -> Value:
    return x


def copy(x: Value) -> Value:
    return x.copy("K") if type(x) in MODULES else x


def passed_on(g: Value, out: Value, x: Value, **options: Any) -> Value:
    return g


def take_apart(g: Value, out: Value, args: Any, wanted: Sequence[int], places: Any, **_: Any) -> list[Value]:
    return [g[places[i]] for i in wanted]


def assemble(*parts: Any, places: list[tuple[int, ...]], shape: tuple[int, ...], dtype: np.dtype) -> Any:
    out = module_of(*parts).empty(shape, dtype)
    for place, part in zip(places, parts, strict=True):
        out[place] = part
    return out
