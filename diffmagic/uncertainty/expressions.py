"""The values of the expressions on the magic's line."""

from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.model.findings import DiffmagicError


def evaluated(text: str, namespace: dict[str, Any], what: str) -> Any:
    try:
        return eval(text.strip(), namespace, {})
    except Exception as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise DiffmagicError(f"{what}, {text[:60]}, can't be evaluated: {type(error).__name__}: {reason}") from None


def unquoted(text: str) -> str:
    """Quotes keep an expression's spaces together."""
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]
    return text[1:-1].strip() if quoted else text


def numbers(value: Any, what: str, kinds: str = "fiu") -> np.ndarray:
    """`value` as an array of finite numbers, whose dtype is of one of these `kinds`."""
    try:
        array = np.asarray(device.to_host(value))
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind not in kinds:
        found = "complex" if array.dtype.kind == "c" else f"a {type(value).__name__}"
        raise DiffmagicError(f"{what} must be a real number or an array of them, but it is {found}.")
    if not np.isfinite(array).all() or np.ma.is_masked(value):
        raise DiffmagicError(f"{what} must be finite, but it holds NaN, an infinity or a masked entry.")
    return array
