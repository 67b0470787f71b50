"""Eigenvalues and singular values that lie close together: which they are, and what they do to a gradient."""

from typing import Any

import numpy as np

from diffmagic.core.op import Op
from diffmagic.core.values import is_traced
from diffmagic.rules.numpy._arrays import eye_like

# Sizes of a gap, as the largest value times a power of the precision.
ROUNDING = 0.8  # it may be only rounding
BLURRED = 0.7  # rounding turns the vectors noticeably
NARROW = 0.5  # dividing by it may cost half the digits
SLIM = 0.3  # dividing by it twice may cost more than that


def precision(a: Any) -> float:
    return float(np.finfo(np.result_type(a.dtype, 1.0)).eps)


def noise(values: Any, power: float = ROUNDING) -> Any:
    """Below this, a value or a gap between two counts as small."""
    return precision(values) ** power * np.max(np.abs(values), -1, keepdims=True) if values.size else 0.0


def gaps(values: Any) -> Any:
    return values[..., None, :] - values[..., :, None]


def close(values: Any, power: float = ROUNDING) -> Any:
    return np.abs(gaps(values)) <= np.expand_dims(noise(values, power), -1)


def repeated(values: Any, power: float = ROUNDING) -> Any:
    return (np.sum(close(values, power), -1) > 1)[..., None, :]


def _felt(g: Any, part: Any, values: Any) -> Any:
    return np.abs(part) > precision(values) ** 0.4 * (np.max(np.abs(g)) if g.size else 0.0)


def at_crossing(g: Any, values: Any) -> Any:
    """Equal values that get different gradients may be a corner, like that of a maximum."""
    return np.ndim(g) > 0 and np.any(close(values) & _felt(g, gaps(g), values))


def at_zero(g: Any, s: Any) -> Any:
    """A singular value of zero is a corner, like that of `abs`."""
    return np.ndim(g) > 0 and np.any(_felt(g, g, s) & (s <= noise(s)))


DIVISOR = Op(
    "gap",
    lambda gap, slim: gap.copy("K"),
    [lambda g, out, gap, slim: g, None],
    elementwise=True,
    tie=lambda g, out, gap, slim: slim & (g != 0),
)


def divisors(values: Any) -> Any:
    """The gaps, for a rule. In a second derivative they are a step of their own, which tells when one is too small."""
    if not is_traced(values):
        return gaps(values)
    slim = np.abs(gaps(values)) <= precision(values) ** SLIM * np.abs(values)[..., None]
    return DIVISOR(gaps(values), (slim | close(values, NARROW)) & (eye_like(slim * 1.0) == 0))
