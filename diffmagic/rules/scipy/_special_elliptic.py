"""The incomplete elliptic integrals. Each derivative by `m` is another integral of sinᵏ θ (1 - m sin² θ)ᵖ."""

from functools import partial
from typing import Any

import numpy as np
import scipy.special as sp

from diffmagic.core.op import Op
from diffmagic.dispatch.registry import elementwise, op_of


def _integrand(phi: Any, m: Any, k: int, p: float) -> Any:
    sine = np.sin(phi)
    return sine**k * (1 - m * sine * sine) ** p


def _within_a_quarter(phi: Any, m: Any, k: int, p: float) -> Any:
    """Carlson's form has no cancellation at m = 0 or 1, but serves only the first derivatives."""
    if k > 2:
        from scipy.integrate import quad

        return np.vectorize(lambda a, b: quad(_integrand, 0, a, (b, k, p), 1, 0, 1e-12)[0], [float])(phi, m)
    sine, cosine = np.sin(phi), np.cos(phi)
    rest = cosine**2 + (1 - m) * sine**2
    return sine**3 / 3 * sp.elliprd(cosine**2, *((rest, 1) if p == -0.5 else (1, rest)))


def _integral(phi: Any, m: Any, k: int, p: float) -> Any:
    periods = np.round(phi / np.pi)
    whole = _within_a_quarter(np.pi / 2, np.where(periods == 0, 0, m), k, p)
    total = 2 * periods * whole + _within_a_quarter(phi - np.pi * periods, m, k, p)
    return np.asarray(total, np.result_type(phi, m, 1.0))[()]


def _by_amplitude(g: Any, out: Any, phi: Any, m: Any, k: int, p: float) -> Any:
    return g * _integrand(phi, m, k, p)


def _by_parameter(g: Any, out: Any, phi: Any, m: Any, k: int, p: float) -> Any:
    return -p * g * _INTEGRAL(phi, m, k=k + 2, p=p - 1)


_INTEGRAL: Op = Op("an elliptic integral", _integral, [_by_amplitude, _by_parameter], elementwise=True)
_INTEGRAL.host_only = True

for _func, _power in ((sp.ellipkinc, -0.5), (sp.ellipeinc, 0.5)):
    elementwise(_func, partial(_by_amplitude, k=0, p=_power), partial(_by_parameter, k=0, p=_power))
    op_of(_func).host_only = True
