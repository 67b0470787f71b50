"""Which of the numerical libraries' functions only compute."""

import re
from typing import Any

from diffmagic.core.registry import home, name_of

NUMERICAL = frozenset(["numpy", "scipy", "math", "cmath", "cupy", "cupyx"])
_WRITING_KEYWORDS = ("out", "overwrite", "copy", "inplace")
_IMPURE = re.compile(
    r"random|ctypes|\.io\b|inplace|__set|load|fromfile|genfromtxt|memmap|\.(set|nditer|from(buffer|_dlpack)|resize|partition|byteswap|rvs)"
)
_KERNELS = re.compile(r"cupy\.(cu|.*Kernel$)|cupyx\.(?!scipy)")  # they write to their arguments


def is_pure(func: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call can be trusted neither to change its arguments nor to keep them."""
    module = home(func)
    return (
        module.partition(".")[0] in NUMERICAL
        and not isinstance(func, type)
        and not _IMPURE.search(f"{module}.{name_of(func)}")
        and not _KERNELS.match(f"{module}.{type(func).__name__}")
        and not any(key.startswith(_WRITING_KEYWORDS) for key in kwargs)
    )
