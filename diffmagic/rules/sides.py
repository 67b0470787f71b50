"""Corners at which a library has chosen a side, as among equally near neighbours, so that a note can say so."""

from typing import Any

import numpy as np

from diffmagic.core import primitives
from diffmagic.core.op import Op


def _reached(g: Any, out: Any, x: Any, where: Any) -> Any:
    return (g != 0) & where


def one_sided(name: str, x: Any, where: Any) -> Any:
    """`x`, whose gradient holds on one side only at the entries `where`."""
    if not np.any(where):
        return x
    rules = [lambda g, out, x, where: g]
    return Op(name, lambda x, where: primitives.copy(x), rules, tie=_reached, key=name)(x, where=where)


def is_one_sided(op: Op) -> bool:
    return op.tie is _reached
