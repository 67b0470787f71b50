"""Derivatives that a rule takes for its own use, and the implicit function theorem."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.core.backward import Backward
from diffmagic.core.buffers import Buffer
from diffmagic.core.device import to_host
from diffmagic.core.forward import Forward
from diffmagic.core.graph import ancestors, demote
from diffmagic.core.leaves import argument
from diffmagic.core.nests import plain
from diffmagic.core.op import COPY, Op, is_live, step_of
from diffmagic.core.tape import READ_CODE, Step, current_tape, open_tape, using
from diffmagic.dispatch.bridge import boxes
from diffmagic.dispatch.effects import Function, steps_in
from diffmagic.dispatch.formulas import tie
from diffmagic.solvers.stretches import inputs


def _unknown_after(order: int) -> Op:
    """Zero, as are its first `order` derivatives. The next one is NaN."""
    name = "a solver, to this order of derivative,"
    inner = _unknown_after(order - 1) if order else None
    rule = (lambda g, out, x: g * inner(x)) if inner else (lambda g, out, x: g * np.nan * x)
    return Op(name, lambda x: np.zeros_like(x)[()], [rule], elementwise=True)


_UNKNOWN_AFTER = {order: _unknown_after(order) for order in (1, 2)}


def right_to_order(x: Any, order: int) -> Any:
    """`x`, from a formula whose derivatives past `order` would be wrong. Those become NaN, and so are reported."""
    return x + _UNKNOWN_AFTER[order](x) if is_live(x) else x


class _Inputs(Backward):
    """A pass over the end of the tape that keeps what arrives at earlier steps, or at those before `earlier`."""

    earlier: Sequence[Step] = ()

    def sweep(self) -> None:
        super().sweep()
        for step in reversed(self.earlier):
            self.visit(step)
        for row, g in self.adjoints.items():
            if (step := self.tape.step(row)).like is not None:
                self.leaves[step] = g.array if type(g) is Buffer else g


def _typical(step: Step) -> Any:
    """How far an input may be thought to move: by its own size, or by one if it is zero."""
    size = abs(step.out) if np.shape(step.out) == step.like[0] and step.out is not None else np.ones(step.like[0])
    return np.where((size > 0) & np.isfinite(size), size, 1.0)


def history(values: Any) -> list[Step]:
    """The steps that `values` were computed from, in order. Of sealed ones, only arithmetic still has its operands."""
    tape, steps = open_tape(), steps_in(values)
    found = ancestors(tape, steps) if steps else ()
    return [step for step in found if step.index >= tape.sealed or 0 < tape.codes[step.index] < READ_CODE]


def input_adjoints(start: int, seeds: Sequence[tuple[Any, Any]], earlier: Sequence[Step] = ()) -> dict[Step, Any]:
    """The plain gradient of the sum of `value * weights` for each thing that the steps from `start` on have read."""
    tape = open_tape()
    pairs = [(step_of(value), weights) for value, weights in seeds if is_live(value)]
    with using(None):
        sweep = _Inputs(tape, start)
        sweep.earlier = earlier
        return sweep.run(pairs)  # type: ignore[arg-type]


def sensitivity(start: int, seeds: Sequence[tuple[Any, Any]], earlier: Sequence[Step] = ()) -> float:
    """How much the sum of `value * weights` moves when each thing that the steps from `start` on have read moves.

    Where those things move together and cancel, give their `history` as `earlier`.
    """
    return sum(_sensitivities(start, seeds, earlier).values())


def _sensitivities(start: int, seeds: Sequence[tuple[Any, Any]], earlier: Sequence[Step]) -> dict[Step, float]:
    adjoints = input_adjoints(start, seeds, earlier)
    sizes = {step: abs(to_host(g)) * to_host(_typical(step)) for step, g in adjoints.items()}
    return {step: float(np.sum(size, where=np.isfinite(size))) for step, size in sizes.items()}


def movers(before: int, seed: tuple[Any, Any], scale: tuple[Any, Any]) -> list[Step]:
    """The leaves from `before` a row that move the sum of `value * weights` in `seed`.

    A move counts as rounding if it is tiny beside that of the sum in `scale`.
    """
    moved, usual = (_sensitivities(open_tape().size, [each], history(each[0])) for each in (seed, scale))
    return [step for step, size in moved.items() if step.index < before and size > 1e-8 * usual.get(step, 0)]


class Tangents:
    """Carries one arbitrary direction of all the inputs forward, over one stretch of the tape after another."""

    def __init__(self) -> None:
        self._known: dict[Step, Any] = {}
        self._rng = np.random.default_rng(0)

    def _of(self, step: Step) -> Any:
        if step not in self._known:
            shape = step.like[0]
            self._known[step] = _typical(step) * self._rng.uniform(0.5, 1.5, shape) * self._rng.choice([-1, 1], shape)
        return self._known[step]

    def push(self, start: int, value: Any) -> Any:
        """The tangent of `value`, which was computed by the steps from `start` on. Later stretches may read it."""
        result = step_of(value)
        if result is None or not result.live:
            return np.zeros(value.shape)
        seeds = {step.index: self._of(step)[None] for step in inputs(start) if step.live and step.like is not None}
        with using(None), boxes():
            (found,) = Forward(result.tape, 1, start, finite=True).run(seeds, [result.index])
        self._known[result] = np.zeros(value.shape) if found is None else found[0]
        return self._known[result]


def linearise(func: Function, x: Any, seeds: Any = None) -> tuple[Any, Any]:
    """`func` at a constant `x`, traced, and its plain Jacobian, or `seeds` times that."""
    tape = open_tape()
    start = tape.size
    leaf, point = argument("unknown", x)
    value = COPY(func(COPY(point)))
    result: Any = step_of(value)
    shape, dtype = np.shape(value), np.result_type(plain(value), 1.0)
    units = np.eye(np.size(value)) if seeds is None else seeds
    rows = np.zeros((len(units), np.size(x)), dtype)
    with using(None):
        for row, unit in zip(rows, units, strict=True) if result is not None and result.live else ():
            row[:] = np.ravel(Backward(tape, start).run([(result, unit.reshape(shape))]).get(leaf, 0))
    demote(tape, start)
    return value, rows


def gradient_of(func: Function, x: Any) -> Any:
    """The traced gradient of the scalar `func` at `x`."""
    tape = open_tape()
    start = tape.size
    with tape.held():
        leaf, point = argument("unknown", x)
        result = step_of(np.sum(func(COPY(point))))
        found = Backward(tape, start).run([(result, np.float64(1))] if result is not None and result.live else [])
    demote(tape, start)
    return found.get(leaf, np.zeros(np.shape(x)))


# For a value whose first derivatives add up to zero. Only a sweep that is itself recorded needs to look inside it.
_LEVEL = Op("the solver", np.positive, [lambda g, out, x: None if current_tape() is None else g], elementwise=True)


def corrected(residual: Function, x: Any, first: Any, solve: Function) -> Any:
    """The root `x` of `residual`, moving as the root does. `first` is `residual(x)`, and `solve` inverts the Jacobian.

    Each Newton step with the Jacobian held fixed makes one more order of derivative right.
    """
    moving = tie(x - solve(first), x)
    if not is_live(moving):
        return x
    return tie(moving - _LEVEL(solve(residual(COPY(moving))) + _UNKNOWN_AFTER[2](moving)), x)
