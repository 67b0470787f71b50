"""Which of the numerical libraries' functions only compute."""

import re
from typing import Any

from diffmagic.dispatch.registry import home, name_of

NUMERICAL = frozenset(["numpy", "scipy", "math", "cmath", "cupy", "cupyx"])
_WRITING_KEYWORDS = ("out", "overwrite", "copy", "inplace")
_OUTSIDE = re.compile(r"random|ctypes|\.io\b|load|fromfile|genfromtxt|memmap|\.(from(buffer|_dlpack)|rvs)")
_WRITING = re.compile(r"inplace|__set|\.(set|nditer|resize|partition|byteswap)")
_KERNELS = re.compile(r"cupy\.(cu|.*Kernel$)|cupyx\.(?!scipy)")  # they write to their arguments


def is_repeatable(func: Any) -> bool:
    """Whether a call does the same each time that it is given the same values."""
    module = home(func)
    return (
        module.partition(".")[0] in NUMERICAL
        and not _OUTSIDE.search(f"{module}.{name_of(func)}")
        and not _KERNELS.match(f"{module}.{type(func).__name__}")
    )


def is_pure(func: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it can also be trusted neither to change its arguments nor to keep them."""
    return (
        is_repeatable(func)
        and not isinstance(func, type)
        and not _WRITING.search(f"{home(func)}.{name_of(func)}")
        and not any(key.startswith(_WRITING_KEYWORDS) for key in kwargs)
    )
