"""Filter design and linear systems. SciPy's Python is followed, except past a shortcut that would hide a slope."""

from typing import Any

import numpy as np
from scipy import signal

from diffmagic.core.nests import plain
from diffmagic.dispatch.effects import any_active
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import implements
from diffmagic.rules.scipy._following import followed, follows_scipy
from diffmagic.rules.scipy._formulas import array

follows_scipy(
    *(f"signal._{name}" for name in ("filter_design", "fir_filter_design", "lti_conversion", "ltisys", "polyutils")),
    "signal.windows",
)
_simulated = followed(signal.lsim)


@implements(signal.lsim, always=True, replayable=True)
def lsim(system: Any, U: Any, T: Any, X0: Any = None, interp: bool = True) -> Any:
    """SciPy ignores an input that is all zeros. The response is linear, so another is added and taken away."""
    result = _simulated(system, U, T, X0, interp)
    if not any_active(U) or np.any(plain(U)) or np.ndim(plain(U)) == 0:
        return result
    raised, offset = (_simulated(system, each + 1, T, None, interp) for each in (array(U), plain(array(U))))
    forced = (tie(free + (a - b), plain(free)) for free, a, b in zip(result[1:], raised[1:], offset[1:], strict=True))
    return result[0], *forced
