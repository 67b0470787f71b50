"""Following SciPy's own Python, in place of a rule."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from diffmagic.compat import PORTABLE, portable_solve
from diffmagic.dispatch.effects import any_active
from diffmagic.dispatch.registry import F, amend, defines, follows
from diffmagic.dispatch.routing import callback
from diffmagic.dispatch.whole import note_obstacle

_HOMES = ("_lib", "_external")
_HELPERS = (
    "_array_api_compat_vendor",
    "_array_api",
    "_array_api_override",
    "array_api_compat",
    "array_api_extra",
    "deprecation",
)

if PORTABLE.holds and portable_solve() is not np.linalg.solve:
    defines(portable_solve())(lambda x1, x2: np.linalg.solve(x1, x2))


def follows_scipy(*modules: str) -> None:
    """Follow these modules of SciPy, and the helpers through which they check arguments and call NumPy."""
    follows(*(f"scipy.{name}" for name in modules), *(f"scipy.{at}.{name}" for at in _HOMES for name in _HELPERS))


def followed(function: Any) -> Callable[..., Any]:
    """A function of a followed module, for use in a rule. It may be the function's own rule."""
    # The copy has no rule.
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return lambda *args, **kwargs: callback(copy)(*args, **kwargs)


def around(function: Any) -> Callable[[F], F]:
    """The decorated function is called in place of a followed one, whatever is traced, and is given that one first."""

    def register(wrapper: F) -> F:
        inner = followed(function)

        def call(*args: Any, **kwargs: Any) -> Any:
            if any_active((args, kwargs)):  # the wrapper chooses by plain values
                note_obstacle(f"{function.__name__} can't be recorded")
            return wrapper(inner, *args, **kwargs)

        amend(function, stand_in=call)
        return wrapper

    return register
