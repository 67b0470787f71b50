"""`np.emath`, whose functions turn complex where NumPy's usual ones would give NaN."""

from typing import Any

import numpy as np

from diffmagic.core.nests import plain
from diffmagic.core.op import asarray
from diffmagic.dispatch.registry import defines


def _widened(x: Any, value: Any) -> Any:
    return asarray(x) + (0j if np.iscomplexobj(value) else 0.0)


def _like_ufunc(name: str) -> None:
    func, ufunc = getattr(np.emath, name), getattr(np, name)
    defines(func)(lambda x: ufunc(_widened(x, func(plain(x)))))


for _name in ("sqrt", "log", "log2", "log10", "arcsin", "arccos", "arctanh"):
    _like_ufunc(_name)


@defines(np.emath.logn)
def logn(n: Any, x: Any) -> Any:
    return np.emath.log(asarray(x)) / np.emath.log(asarray(n))


@defines(np.emath.power)
def power(x: Any, p: Any) -> Any:
    return np.power(_widened(x, np.emath.power(plain(x), plain(p))), asarray(p))
