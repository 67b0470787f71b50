"""Filter design and linear systems. SciPy's Python is followed, except past a shortcut that would hide a slope."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import signal

from diffmagic.core.nests import plain
from diffmagic.dispatch.effects import any_active
from diffmagic.dispatch.formulas import tie
from diffmagic.rules.scipy._following import around, follows_scipy
from diffmagic.rules.scipy._formulas import array

follows_scipy("signal._filter_design", "signal._fir_filter_design", "signal._lti_conversion", "signal._ltisys")
follows_scipy("signal._arraytools", "signal._polyutils", "signal.windows")


@around(signal.lsim)
def lsim(simulate: Callable[..., Any], /, system: Any, U: Any, T: Any, X0: Any = None, interp: bool = True) -> Any:
    """SciPy ignores an input that is all zeros. The response is linear, so another is added and taken away."""
    if not any_active(U) or np.any(plain(U)) or np.ndim(plain(U)) == 0:
        return simulate(system, U, T, X0, interp)
    times, *free = simulate(system, plain(U), T, X0, interp)
    raised, offset = (simulate(system, each + 1, T, None, interp)[1:] for each in (array(U), plain(array(U))))
    return times, *(tie(part + (a - b), plain(part)) for part, a, b in zip(free, raised, offset, strict=True))


@around(signal.normalize)
def normalize(scale: Callable[..., Any], /, b: Any, a: Any) -> Any:
    """SciPy drops a numerator's leading zeros, and their slopes with them. A decision on them gets that reported."""
    result = scale(b, a)
    if any_active(b):
        for row in b if result[0].ndim > 1 else [np.ravel(array(b))]:
            if (dropped := array(row, 1)[: -result[0].shape[-1]]).size:
                bool(np.all(dropped == plain(dropped)))
    return result


@around(signal.bilinear)
def bilinear(transform: Callable[..., Any], /, b: Any, a: Any, fs: Any = 1.0) -> Any:
    """SciPy divides a polynomial object by the rate. A change of the rate is the same as a change of the unit of s."""
    if not any_active(fs) or np.ndim(plain(fs)) or not plain(fs):
        return transform(b, a, fs)
    b, a = (c * (fs / plain(fs)) ** np.arange(c.shape[-1])[::-1] for c in (array(b, 1), array(a, 1)))
    return transform(b, a, plain(fs))
