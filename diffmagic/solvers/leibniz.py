"""Leibniz's term for the place where an integrand switches."""

from typing import Any

import numpy as np

from diffmagic.core.nests import plain
from diffmagic.core.op import Unsupported, asarray, is_live
from diffmagic.dispatch.effects import Function
from diffmagic.solvers.implicit import right_to_order
from diffmagic.solvers.switches import NARROW, Shift, Switch, bisected, is_jump, move_alike, read

_REACH = 1e-9  # of the distances about a switch: the share in which no other is expected


class Boundary:
    """The `place` of a switch of `func`. `stir` is zero, but moves if the rule's points do. `length` is the range's."""

    def __init__(self, func: Function, switch: Switch, stir: Any, length: float) -> None:
        self._raw, self._jumps = func, switch.jumps
        self._reach = _REACH * max(abs(switch.low), abs(switch.high), 1e-3 * length)
        pad = NARROW * self._reach
        low, high = switch[:2]
        if high - low > pad:
            low, high = bisected(lambda x: read(func, x + stir, kinks=not switch.jumps)[1], low, high, lambda _: pad)
        self.place, self._sides = (low + high) / 2, (low - pad, high + pad)

    def holds(self, x: float) -> bool:
        return self._sides[0] < x < self._sides[1]

    def _func(self, x: Any) -> Any:
        return asarray(read(self._raw, x)[0])

    def term(self, point: Any, scale: Any) -> Any:
        """The rule changes sides at its own `point`. This is the integral of the jump from there to the switch."""
        low, high = self._sides
        true = Shift(lambda side, d: self._raw(self._sides[side] + d), self._reach, not self._jumps).value
        own = point - plain(point)
        if not is_live([own, true]):
            return 0.0
        middle = (own + true) / 2
        height = self._func(low + middle) - self._func(high + middle)
        near, far = (
            plain(self._func(low - away)) - plain(self._func(high + away)) - plain(height)
            for away in (self._reach / 100, self._reach)
        )
        term = (true - own) * (height if self._jumps else height - plain(height))
        if not np.any(abs(near) > abs(far) / 30 + 1e-13 * scale):  # its slope on each side is finite
            return term
        if move_alike(true, own):
            return 0.0
        if is_jump(0, far, 1e3 * scale):
            raise Unsupported("it is singular there; pass that point in `points`")
        return term + (right_to_order(true - own, 1) - (true - own))
