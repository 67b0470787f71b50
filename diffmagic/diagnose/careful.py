"""Backward passes that look at each step, for when the plain pass gave zero, NaN or infinity.

Zero times infinity is zero if the zero would stay zero at nearby values, as under a mask or in the untaken
branch of `where`, or if the infinity is only an overflow. Any other NaN is set aside where it is born.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from diffmagic.core.backward import Backward
from diffmagic.core.device import MODULES, module_of
from diffmagic.core.forms import Value, like
from diffmagic.core.nests import plain, rebuild
from diffmagic.core.tape import Step, Tape

MOVE = 1e-3  # the tiniest move of a parameter that counts, as a share of its size
_JITTER = 1e-4
_NEVER_FLAT = (np.add, np.subtract, np.negative, np.multiply)


def weights(mask: Any, complex_too: bool = False) -> Any:
    """Uneven powers of two where `mask` is true: sums of them are exact, and seldom cancel by chance."""
    module, shape = module_of(mask), np.shape(mask)
    chosen = mask * (_powers if module is np and np.size(mask) < 10_000 else _powers.__wrapped__)(module, shape)
    return chosen * (1 - 0.625j) if complex_too else chosen


@functools.lru_cache(64)
def _powers(module: Any, shape: tuple[int, ...]) -> Value:
    count = module.arange(math.prod(shape)).reshape(shape)
    return 2.0 ** ((count * 7 + count // 5 * 3 + count // 37) % 11 - 5)


def is_complex(step: Step) -> bool:
    return step.like is not None and step.like[1].kind == "c"


def _each(function: Any, value: Any, *others: Any) -> Any:
    """Apply `function` to a value, or to each part of the several that a step gave."""
    if isinstance(value, tuple | list):
        parts = [None if part is None else function(part, *rest) for part, *rest in zip(value, *others, strict=False)]
        return rebuild(value, parts) if isinstance(value, tuple) else tuple(parts)
    return function(value, *others)


def _numbers(value: Any) -> bool:
    return like(plain(value)) is not None and np.result_type(plain(value)).kind in "fc"


def finite(value: Any) -> bool:
    if type(value) is np.float64 or type(value) is float:
        return math.isfinite(value)
    if type(value) is np.ndarray and value.dtype.kind in "fc":
        return np.count_nonzero(np.isfinite(value)) == value.size
    if isinstance(value, tuple | list):
        return all(map(finite, value))
    return not _numbers(value) or bool(np.isfinite(plain(value)).all())


def _tamed(value: Any) -> Any:
    return value if finite(value) else np.where(np.isfinite(plain(value)), value, 1)


class Reach(Backward):
    """Finds the entries that can affect the seeds at values near the present ones."""

    def __init__(self, tape: Tape, start: int, end: int) -> None:
        super().__init__(tape, start, end)
        self.outputs: dict[Step, Any] = {}  # both are about the latest piece only
        self.inputs: dict[tuple[Step, int], Any] = {}

    def over(self, first: int, last: int) -> None:
        self.outputs, self.inputs = {}, {}
        super().over(first, last)

    def pull(self, step: Step, g: Any, wanted: list[int]) -> Sequence[Any]:
        op = step.op
        elementwise = op.elementwise and type(g) is not tuple
        reached = self.outputs[step] = _each(lambda part: part != 0, g)
        if elementwise and not np.iscomplexobj(g) and (known := _plainly_reached(step, reached, wanted)):
            self.inputs.update({(step, i): mask for i, mask in zip(wanted, known, strict=True)})
            return [mask * 1.0 for mask in known]
        seed = _each(lambda mask, part: weights(mask, np.iscomplexobj(part)), reached, g)
        out, args = step.out, step.args
        if not (elementwise or op.numeric):
            out, args = _each(_tamed, out), [_tamed(arg) for arg in args]
        masks = self._nonzero(step, seed, out, args, wanted)
        for sign in (1, -1):
            if not any(np.count_nonzero(reached > mask if elementwise else np.logical_not(mask)) for mask in masks):
                break
            near = [_jittered(arg, sign, i) if i in wanted else arg for i, arg in enumerate(args)]
            try:
                moved = self._nonzero(step, seed, op.forward(*near, **(step.options or {})), near, wanted)
            except (ArithmeticError, ValueError, np.linalg.LinAlgError):  # off its domain: nothing is ruled out
                moved = [True] * len(wanted)
            masks = [a | b for a, b in zip(masks, moved, strict=True)]
        if elementwise:
            masks = [mask & reached for mask in masks]
        self.inputs.update({(step, i): mask for i, mask in zip(wanted, masks, strict=True)})
        parents: Any = step.parents
        return [mask * (1 - 1j if is_complex(parents[i]) else 1.0) for i, mask in zip(wanted, masks, strict=True)]

    @staticmethod
    def _nonzero(step: Step, seed: Any, out: Any, args: Sequence[Any], wanted: list[int]) -> list[Any]:
        parents: Any = step.parents
        parts = step.op.pull(seed, out, args, wanted, step.options)
        return [
            parents[i].like[2].zeros(parents[i].like[0], bool) if part is None else np.not_equal(part, 0)
            for i, part in zip(wanted, parts, strict=True)
        ]


def _plainly_reached(step: Step, reached: Value, wanted: list[int]) -> list[Value]:
    """The masks for the commonest steps, which need no trial. Empty for any other."""
    forward, alone = step.op.forward, len(wanted) == 1
    if forward is np.multiply and alone:
        return [reached & (step.args[1 - wanted[0]] != 0)]
    square = forward is np.power and wanted == [0] and type(step.args[1]) is int and step.args[1] == 2
    return [reached] * len(wanted) if square or forward in _NEVER_FLAT else []


def _jittered(value: Any, sign: int, salt: int) -> Any:
    if type(value) not in MODULES:
        value = np.float64(value) if isinstance(value, int | float) else np.asarray(value)[()]
    count = module_of(value).arange(value.size).reshape(value.shape)
    shift = sign * _JITTER * (abs(value) + (value == 0)) * (1 + 0.5 * np.sin(1.0 + salt + count))
    return value + shift


class Careful(Backward):
    """Gives finite gradients only. What can't be made finite is left out and listed in `born`."""

    def __init__(self, tape: Tape, start: int, end: int, reach: Reach) -> None:
        super().__init__(tape, start, end)
        self.reach = reach
        self.born: list[tuple[Step, Step, Any, Any]] = []  # the step, the argument's step, its entries and the step's g

    def pull(self, step: Step, g: Any, wanted: list[int]) -> Sequence[Any]:
        parts = super().pull(step, g, wanted)
        if finite(parts):
            return parts
        # A function without a rule may skip NaNs, and would count a number in their place.
        if not (step.op.elementwise or step.op.numeric) and step in self.reach.outputs and not finite(step.args):
            unused = _each(lambda mask, part: np.isfinite(part) | ~mask, self.reach.outputs[step], step.out)
            if all(np.all(part) for part in (unused if type(unused) is tuple else [unused]) if part is not None):
                out, args = self.saved(step)  # the bad entries only spoil results that nothing uses
                parts = step.op.pull(g, _each(_tamed, out), [_tamed(arg) for arg in args], wanted, step.options)
        return [self._screened(step, i, plain(g), part) for i, part in zip(wanted, parts, strict=True)]

    def _screened(self, step: Step, i: int, g: Any, part: Any) -> Any:
        if finite(part):
            return part
        bad = ~np.isfinite(plain(part))
        born = bad & self.reach.inputs.get((step, i), False)
        if step.op.elementwise:
            born = born & ~((g == 0) & _overflowed(step))
        parent = step.parents[i]
        if np.any(born) and parent is not None:
            self.born.append((step, parent, born, g))
        return np.where(bad, 0, part)


def _overflowed(step: Step) -> Any:
    """Where a step met or made an infinity other than by a pole such as 1 / 0."""
    met, pole = np.False_, np.False_
    for arg in filter(_numbers, step.args):
        met, pole = met | np.isinf(arg), pole | (arg == 0)
    return met | (np.isinf(step.out) & ~pole)


class Finite(Backward):
    """Drops whatever is not finite."""

    def pull(self, step: Step, g: Any, wanted: list[int]) -> Sequence[Any]:
        return [
            part if finite(part) else np.where(np.isfinite(part), part, 0) for part in super().pull(step, g, wanted)
        ]


class OneSided(Finite):
    """At a cusp, takes the slope on one side: a norm or a square at zero moves if what is inside it does."""

    def pull(self, step: Step, g: Any, wanted: list[int]) -> Sequence[Any]:
        if _is_square(step) and not np.any(step.args[0]):
            near = [arg + MOVE if i in wanted else arg for i, arg in enumerate(step.args)]
            return step.op.pull(g, step.out, near, wanted, step.options)
        if not step.op.cusp or step.out is None or np.all(step.out != 0):
            return super().pull(step, g, wanted)
        near = [arg + 1e-30 if i in wanted else arg for i, arg in enumerate(step.args)]
        parts: Sequence[Any] = step.op.pull(
            g, step.op.forward(*near, **(step.options or {})), near, wanted, step.options
        )
        return [np.where(np.isfinite(part), part, 0) for part in parts]


def _is_square(step: Step) -> bool:
    if step.op.forward is np.power:
        return step.parent(1) < 0 and np.isscalar(step.args[1]) and step.args[1] == 2
    return step.op.forward is np.square or (
        step.count == 2 and step.parent(0) == step.parent(1) and step.op.name in ("multiply", "matmul")
    )


class Shaken(OneSided):
    """Puts a small error into each rule's result, which shows how much of a gradient has cancelled."""

    _count = 0

    def pull(self, step: Step, g: Any, wanted: list[int]) -> Sequence[Any]:
        self._count += len(wanted)
        parts = enumerate(super().pull(step, g, wanted), self._count)
        return [None if part is None else part * (1 + _JITTER * math.sin(i * i)) for i, part in parts]


class Vanishing(Finite):
    """Notes the steps where an adjoint that was not zero became zero, on the way to the rows that `matter`."""

    def __init__(self, tape: Tape, start: int, end: int, matter: Callable[[int], bool]) -> None:
        super().__init__(tape, start, end)
        self._matter = matter
        self.ends: list[tuple[int, int]] = []  # the rows of the step and its parent

    def pull(self, step: Step, g: Value, wanted: list[int]) -> Sequence[Value]:
        chosen = [i for i in wanted if self._matter(step.parent(i))]
        parts = dict(zip(chosen, super().pull(step, g, chosen), strict=True)) if chosen else {}
        zero = [i for i, part in parts.items() if part is None or not (part.any() if type(part) in MODULES else part)]
        if zero and any(np.any(part) for part in (g if type(g) is tuple else [g]) if part is not None):
            self.ends += [(step.index, step.parent(i)) for i in zero]
        return [parts.get(i) for i in wanted]
