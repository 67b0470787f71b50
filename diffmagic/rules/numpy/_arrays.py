"""Small helpers for the rules of several families."""

import functools
import inspect
from typing import Any

import numpy as np

from diffmagic.core.device import module_of
from diffmagic.core.nests import plain

signature = functools.cache(inspect.signature)


def bound(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    """A call's arguments, with the defaults filled in."""
    given = signature(func).bind(*args, **kwargs)
    given.apply_defaults()
    return given


def transposed(a: Any) -> Any:
    """Each matrix of a stack, transposed."""
    return a.T if a.ndim == 2 else np.swapaxes(a, -1, -2)


def conj(a: Any) -> Any:
    """The conjugate, without copying a real array. None stays None."""
    return np.conj(a) if np.iscomplexobj(plain(a)) else a


def adjoint(a: Any) -> Any:
    return conj(transposed(a))


def eye_like(a: Any) -> Any:
    """The identity with as many columns as `a`."""
    return module_of(a).eye(a.shape[-1], dtype=np.finfo(np.result_type(a.dtype, 1.0)).dtype)


def hermitian(a: Any) -> Any:
    """The Hermitian matrix that has the lower triangle of `a`."""
    below = np.tril(a, -1)
    return below + adjoint(below) + np.real(a) * eye_like(a)


def nan_where(mask: Any, g: Any) -> Any:
    """`g`, with NaN under the mask. It stays linear in `g`, as Jacobians by columns require."""
    return g * np.where(mask, np.float32("nan"), np.float32(1))


def inverse_or_nan(a: Any) -> Any:
    singular = (np.linalg.slogdet(a)[0] == 0)[..., None, None]
    return nan_where(singular, np.linalg.inv(np.where(singular, eye_like(a), a)))
