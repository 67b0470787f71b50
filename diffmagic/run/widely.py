"""`--check` over a step wide enough to flip some branches: is the change in the loss the gradient's integral?"""

from collections.abc import Callable
from typing import NamedTuple

_WIDTHS = (0.02, 0.1)  # of each entry's size
_MATTERS = 0.02  # of the slope
_HALVINGS = 12


class Point(NamedTuple):
    at: float
    loss: float
    slope: float


def missed_slope(look: Callable[[float], Point | None], eps: float) -> tuple[float, float] | None:
    """If the loss jumps on both sides along a line: its slope over the whole step, and what the gradient makes of that.

    One jump nearby is no fault of the gradient here. `look` gives None where the cell fails.
    """
    here = look(0.0)
    for width in _WIDTHS if here else ():
        ahead = look(width)
        if (
            here
            and ahead
            and _jumps(look, here, ahead, eps)
            and (behind := look(-width))
            and _jumps(look, behind, here, eps)
        ):
            return (ahead.loss - behind.loss) / (2 * width), (ahead.slope + 4 * here.slope + behind.slope) / 6
    return None


def _excess(a: Point, b: Point) -> float:
    return abs(b.loss - a.loss - (b.at - a.at) * (a.slope + b.slope) / 2)


def _jumps(look: Callable[[float], Point | None], a: Point, b: Point, eps: float) -> bool:
    """Halve the step towards the larger excess. That of a bend or a corner shrinks faster than the step."""
    least = _MATTERS * max(abs(a.slope), abs(b.slope), abs(b.loss - a.loss) / (b.at - a.at))
    for _ in range(_HALVINGS):
        if not _excess(a, b) > least * (b.at - a.at) + 100 * eps * abs(a.loss):
            return False
        if (middle := look((a.at + b.at) / 2)) is None:
            return False
        a, b = max((a, middle), (middle, b), key=lambda pair: _excess(*pair))
    return _excess(a, b) > max(least, abs(b.slope - a.slope)) * (b.at - a.at)
