"""The flat form of a program: statements over places, and calls of the array library for all that kernels lack."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from diffmagic.compiler.memory import Memory, assign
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
    """`function` is given an array for each of `places`.

    With no function, it is the host's own solver, which overwrites a matrix and its right-hand sides.
    """

    function: Any
    places: Sequence[Place]


def suits(op: str, kind: str, args: Sequence[Place]) -> bool:
    """Whether a kernel can do this operation on these arguments, for a result of this kind."""
    if kind not in WRITABLE or any(arg.kind not in READABLE for arg in args):
        return False
    return kind != "?" or op in TESTS or (op in LOGIC and all(arg.kind == "?" for arg in args))


class Statements:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.items: list[Statement | Call] = []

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
        outs, *slices = ([p.at(i * p.strides[-1], shape[:-1], p.strides[:-1]) for i in range(n)] for p in (out, *args))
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
        shapes = {arg.shape for arg in args}
        out = fresh(shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes))
        self.emit(op, out, *args)
        return out

    def call(self, function: Callable[..., Any] | None, *places: Place) -> None:
        self.items.append(Call(function, places))

    def copy(self, target: Place, source: Place) -> None:
        if suits("copy", target.kind, [source]):
            self.emit("copy", target, source)
        else:
            self.call(assign, target, source)

    def total(self, out: Place, source: Place, axes: Sequence[int]) -> None:
        """The sum over `axes`. It is taken in doubles."""
        total = out if out.kind == "d" else fresh(out.shape)
        strides = iter(total.spread(total.shape).strides)
        over = tuple(0 if axis in axes or n == 1 else next(strides) for axis, n in enumerate(source.shape))
        self.emit("sum", total._replace(shape=source.shape, strides=over), source)
        if total is not out:
            self.emit("copy", out, total)
