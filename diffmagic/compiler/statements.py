"""The flat form of a program: statements over places, and calls of the array library for all that kernels lack."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from diffmagic.compiler.operations import LOGIC, READABLE, TESTS, WRITABLE
from diffmagic.compiler.places import Place, fresh

TINY = 9  # an array this small becomes scalars, and no statement becomes more than this many
_NARROW = 7  # a last axis this short is taken one entry at a time, so that the loop runs along a longer one
_WIDE = 256  # but not in an array smaller than this

# An operation, where its result goes, and its arguments, all of one shape. Besides the elementwise operations:
#   sum            the result repeats entries, and each gets the total of the argument's entries over it
#   take           the arguments are places, and offsets from there to the entries to read
#   put, scatter   the arguments are offsets from the result's places, and what to store or to add there
Statement = tuple[str, Place, tuple[Place, ...]]


class Call(NamedTuple):
    """`function` is given an array for each of `places`. The first `guards` guards must have held.

    With no function, it is the host's own solver, which overwrites a matrix and its right-hand sides.
    """

    function: Any
    places: Sequence[Place]
    guards: int


def suits(op: str, kind: str, args: Sequence[Place]) -> bool:
    """Whether a kernel can do this operation on these arguments, for a result of this kind."""
    if kind not in WRITABLE or any(arg.kind not in READABLE for arg in args):
        return False
    return kind != "?" or op in TESTS or (op in LOGIC and all(arg.kind == "?" for arg in args))


class Statements:
    def __init__(self) -> None:
        self.items: list[Statement | Call] = []
        self.constants: list[tuple[Place, Any]] = []
        self.guards: list[tuple[Place, Any]] = []  # a number that is zero if the guard holds, and the position to blame
        self._numbers: dict[float, Place] = {}
        self._offsets: dict[Any, Place] = {}

    def number(self, value: float) -> Place:
        if value not in self._numbers:
            self._numbers[value] = self.stored(np.float64(value))
        return self._numbers[value]

    def stored(self, value: Any, order: Any = None) -> Place:
        """A place that holds a constant. One that was broadcast is stored once."""
        once = value[tuple(slice(None if stride else 1) for stride in value.strides)] if value.ndim else value
        place = fresh(once.shape, value.dtype.char, order)
        self.constants.append((place, once))
        if once.shape == value.shape:
            return place
        strides = tuple(ours if stride else 0 for ours, stride in zip(place.strides, value.strides, strict=True))
        return place._replace(shape=value.shape, strides=strides)

    def indirect(self, array: Place, offsets: np.ndarray) -> tuple[Place, Place]:
        """The operands for entries at these offsets. An axis along which they rise evenly needs only a stride."""
        shape, strides = offsets.shape, [0] * offsets.ndim
        for axis in range(offsets.ndim):
            steps = np.diff(offsets, axis=axis)
            if steps.size and (steps == steps.flat[0]).all():
                strides[axis], offsets = int(steps.flat[0]), offsets.take([0], axis)
        key = offsets.shape, offsets.tobytes()
        if key not in self._offsets:
            self._offsets[key] = self.stored(offsets)
        return array._replace(shape=shape, strides=tuple(strides)), self._offsets[key]

    def emit(self, op: str, out: Place, *args: Place) -> None:
        shape = args[0].shape if op == "sum" else out.shape
        if 0 not in shape:
            self._unrolled(op, out.spread(shape), tuple([arg.spread(shape) for arg in args]), TINY)

    def _unrolled(self, op: str, out: Place, args: tuple[Place, ...], room: int) -> None:
        shape = out.shape
        if not shape or shape[-1] > min(_NARROW, room) or room < math.prod(shape) < _WIDE:
            self.items.append(("copy" if op == "sum" and all(out.strides) else op, out, args))
            return
        n = shape[-1]
        outs, *slices = (
            [Place(p.block, p.offset + i * p.strides[-1], shape[:-1], p.strides[:-1], p.kind) for i in range(n)]
            for p in (out, *args)
        )
        if op == "sum" and not out.strides[-1]:
            total = slices[0][0]
            for part in slices[0][1:]:
                total, before = fresh(shape[:-1]), total
                self._unrolled("add", total, (before, part), room // n)
            self._unrolled(op, outs[0], (total,), room // n)
        else:
            for each, *parts in zip(outs, *slices, strict=True):
                self._unrolled(op, each, tuple(parts), room // n)

    def computed(self, op: str, *args: Place) -> Place:
        """A new place of doubles with the result of an elementwise operation."""
        out = fresh(np.broadcast_shapes(*(arg.shape for arg in args)))
        self.emit(op, out, *args)
        return out

    def call(self, function: Callable[..., Any] | None, *places: Place) -> None:
        self.items.append(Call(function, places, len(self.guards)))

    def copy(self, target: Place, source: Place) -> None:
        if suits("copy", target.kind, [source]):
            self.emit("copy", target, source)
        else:
            self.call(lambda target, source: target.__setitem__(..., source), target, source)

    def total(self, out: Place, source: Place, axes: Sequence[int], count: int = 1) -> None:
        """The sum over `axes`, divided by `count`. It is taken in doubles."""
        total = out if out.kind == "d" and count == 1 else fresh(out.shape)
        strides = iter(total.spread(total.shape).strides)
        over = tuple(0 if axis in axes or n == 1 else next(strides) for axis, n in enumerate(source.shape))
        self.emit("sum", total._replace(shape=source.shape, strides=over), source)
        if total is not out:
            self.emit("divide", out, total, self.number(count))
