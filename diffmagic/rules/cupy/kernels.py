"""Kernels that meet a traced value: CuPy's own in `a += t` or outside the call hook, and those that users write."""

from typing import Any

import cupy
import numpy as np

from diffmagic.core.values import Array, Scalar
from diffmagic.dispatch.registry import CALLBACK_WRAPPERS, implements, resolve
from diffmagic.dispatch.routing import callback, dispatch

# The operators and methods of arrays have kernels of their own, which are known by name.
_NAMED = {func.name: func for func in vars(cupy).values() if isinstance(func, cupy.ufunc)}
_NAMED["cupy_where"] = np.where


def _override(self: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    known = resolve(kernel) is not None or not isinstance(kernel, cupy.ufunc)
    return dispatch(kernel if known else _NAMED.get(kernel.name, kernel), args, kwargs)


for _cls in (Array, Scalar):
    _cls.__cupy_override_elementwise_kernel__ = _override  # type: ignore[union-attr]

_Fusion = type(cupy.fuse(_override))
CALLBACK_WRAPPERS.append(_Fusion)


@implements(_Fusion.__call__, always=True)
def _fused(fusion: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A fused function is ordinary Python, so it is traced step by step."""
    return callback(fusion.func)(*args, **kwargs)


# These read the function's source, so they must get the function itself and not a guard around it.
for _compiler in filter(None, [cupy.fuse, getattr(cupy, "vectorize", None)]):
    implements(_compiler, always=True)(_compiler)
