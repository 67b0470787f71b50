"""Functions that choose entries by their values. Of several equal entries, the first gets the gradient."""

from typing import Any

import numpy as np

from diffmagic.core.nests import plain
from diffmagic.core.op import asarray, constant, decide
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import defines, implements


def _with_first(chosen: Any, result: Any) -> Any:
    """`result`, with the gradient of `chosen` for its values. Any other parts are indices and counts."""
    return tie([chosen, *[None] * (len(result) - 1)] if isinstance(result, tuple) else chosen, result)


def _located(pool: Any, result: Any) -> Any:
    """The entries of `pool` that have the values in `result`."""
    order = decide(np.argsort(pool, kind="stable"))
    return pool[order[np.searchsorted(plain(pool)[order], result[0] if isinstance(result, tuple) else result)]]


def _chooses(func: Any, *names: str) -> None:
    """Declare that the values which `func` gives are among the entries of its leading arguments."""

    @implements(func)
    def choose(*args: Any, **kwargs: Any) -> Any:
        result = func(*plain(args), **plain(kwargs))
        given = dict(zip(names, args, strict=False)) | kwargs
        pool = np.concatenate([np.ravel(asarray(given[name])) for name in names])
        return _with_first(_located(pool, result), result)


for _name in ("unique_values", "unique_all", "unique_counts", "unique_inverse"):
    _chooses(getattr(np, _name), "x")
for _name in ("union1d", "intersect1d", "setdiff1d", "setxor1d"):
    _chooses(getattr(np, _name), "ar1", "ar2")


@implements(np.unique)
def unique(ar: Any, *flags: Any, **options: Any) -> Any:
    ar = asarray(ar)
    result = np.unique(plain(ar), *constant(flags), **constant(options))
    axis = flags[3] if len(flags) > 3 else options.get("axis")
    if axis is None:
        return _with_first(_located(np.ravel(ar), result), result)
    return _with_first(np.take(ar, np.unique(decide(ar), return_index=True, axis=axis)[1], axis), result)


@defines(np.sort_complex)
def sort_complex(a: Any) -> Any:
    return np.sort(asarray(a))
