"""Radial basis functions. `RBFInterpolator` is followed, down to the two steps that are compiled.

The shift and scale of the monomials are held constant, since the interpolant doesn't depend on them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from diffmagic.compat import RADIAL, radial_steps
from diffmagic.core.nests import plain
from diffmagic.dispatch.registry import defines
from diffmagic.rules.scipy._following import follows_scipy
from diffmagic.rules.scipy._formulas import formula_for, padded

# As functions of the squared distance, which is smooth where two points meet.
_SMOOTH: dict[str, Callable[[Any], Any]] = {
    "gaussian": lambda square: np.exp(-square),
    "inverse_multiquadric": lambda square: (1 + square) ** -0.5,
    "inverse_quadratic": lambda square: 1 / (1 + square),
    "multiquadric": lambda square: -np.sqrt(1 + square),
}
# These are zero there.
_VANISHING: dict[str, Callable[[Any], Any]] = {
    "cubic": lambda square: square**1.5,
    "linear": lambda square: -np.sqrt(square),
    "quintic": lambda square: -(square**2.5),
    "thin_plate_spline": lambda square: square * np.log(square) / 2,
}


def _kernel(kernel: str, x: Any, y: Any, epsilon: Any) -> Any:
    gaps = (x[:, None] - y) * epsilon
    if kernel == "linear" and x is not y:  # a corner, where a query meets a site
        return -np.linalg.norm(gaps, axis=-1)
    square = np.sum(gaps * gaps, -1)
    if kernel in _SMOOTH:
        return _SMOOTH[kernel](square)
    apart = plain(square) > 0
    return np.where(apart, _VANISHING[kernel](np.where(apart, square, 1)), 0)


def basis(x: Any, y: Any, kernel: str, epsilon: Any, powers: Any, shift: Any, scale: Any, xp: Any = None) -> Any:
    monomials = np.prod(((x - plain(shift)) / plain(scale))[:, None] ** plain(powers), -1)
    return np.concatenate([_kernel(kernel, x, y, epsilon), monomials], 1)


def coefficients(
    value: Any, y: Any, d: Any, smoothing: Any, kernel: str, epsilon: Any, powers: Any, xp: Any = None
) -> Any:
    upper, extra = basis(y, y, kernel, epsilon, powers, *value[:2]), len(powers)
    system = np.concatenate([upper + padded(np.diag(smoothing), 0, extra), padded(upper[:, len(y) :].T, 0, extra)])
    return None, None, np.linalg.solve(system, padded(d, 0, extra, 0))


if RADIAL.holds:
    follows_scipy("interpolate._rbfinterp", "interpolate._rbfinterp_np")
    _fit, _evaluate = radial_steps()
    formula_for(_fit)(coefficients)
    defines(_evaluate)(basis)
