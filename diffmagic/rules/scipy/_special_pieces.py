"""Formulas that hold on part of a domain, joined so that neither spoils the other's derivatives."""

from collections.abc import Callable
from typing import Any

import numpy as np

from diffmagic.core.op import Op
from diffmagic.dispatch.registry import implements

Formula = Callable[..., Any]


def only(mask: Any, formula: Formula, *args: Any, otherwise: Any = 0) -> Any:
    """`formula(*args)` where `mask` holds. The arguments are masked too, which stops any NaN from elsewhere."""
    return np.where(mask, formula(*(np.where(mask, arg, 1) for arg in args)), otherwise)


def either(mask: Any, first: Formula, second: Formula, *args: Any) -> Any:
    """`first(*args)` where `mask` holds, and `second(*args)` elsewhere."""
    return only(mask, first, *args, otherwise=only(np.logical_not(mask), second, *args))


def several(ufunc: Any, slopes: Formula) -> None:
    """Give a ufunc with several results a rule for its first argument. `slopes(out, *args)` has one for each result."""

    def rule(g: Any, out: Any, *args: Any) -> Any:
        return sum(part * slope for part, slope in zip(g, slopes(out, *args), strict=True) if part is not None)

    implements(ufunc)(Op(ufunc.__name__, ufunc, [rule] + [None] * (ufunc.nin - 1)))
