"""The flat form of a program: statements over places, and calls of the array library for all that kernels lack."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from diffmagic.compiler.memory import Memory, assign
from diffmagic.compiler.operations import LOGIC, READABLE, TESTS, WRITABLE
from diffmagic.compiler.places import ITEM_SIZES, Place, fresh

TINY = 9  # an array this small becomes scalars, and no statement becomes more than this many
_NARROW = 7  # a last axis this short is taken one entry at a time, so that the loop runs along a longer one
_WIDE = 256  # but not in an array smaller than this
_LINEAR = ("copy", "add", "subtract", "negative")  # kernels have these, products and sums for complex numbers too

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
    if op in _LINEAR or op == "multiply":
        kind, args = kind.lower() if kind in "DF" else kind, [arg for arg in args if arg.kind not in "DF"]
    if kind not in WRITABLE or any(arg.kind not in READABLE for arg in args):
        return False
    return kind != "?" or op in TESTS or (op in LOGIC and all(arg.kind == "?" for arg in args))


def _parts(place: Place) -> list[Place]:
    if place.kind not in "DF":
        return [place]
    real = place._replace(kind=place.kind.lower())
    return [real, real.at(ITEM_SIZES[real.kind], real.shape, real.strides)]


class Statements:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.items: list[Statement | Call] = []

    def emit(self, op: str, out: Place, *args: Place) -> None:
        shape = args[0].shape if op == "sum" else out.shape
        if out.kind in "DF" or args[0].kind in "DF":
            self._by_parts(op, out, args)
        elif 0 not in shape:
            self._unrolled(op, out.spread(shape), tuple([arg.spread(shape) for arg in args]), TINY)

    def _by_parts(self, op: str, out: Place, args: Sequence[Place]) -> None:
        """Complex numbers, as their real and imaginary parts. A real result is the real part."""
        outs, parts = _parts(out), list(map(_parts, args))
        if op == "multiply" and len(parts[0]) == len(parts[1]) == 2:
            (a, b), (c, d) = parts
            pairs = [[self.computed(op, x, y) for x, y in pair] for pair in (((a, c), (b, d)), ((a, d), (b, c)))]
            for how, part, pair in zip(("subtract", "add"), outs, pairs, strict=False):
                self.emit(how, part, *pair)
            return
        zero = self.memory.constant(0.0)
        for i, part in enumerate(outs):
            given = [own[i] if i < len(own) else own[0] if op == "multiply" else zero for own in parts]
            self.emit(op, part, *given)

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
        """A new place of doubles, real or complex, with the result of an elementwise operation."""
        shapes, kind = {arg.shape for arg in args}, "D" if any(arg.kind in "DF" for arg in args) else "d"
        out = fresh(shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes), kind)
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
        kind = "D" if source.kind in "DF" else "d"
        total = out if out.kind == kind else fresh(out.shape, kind)
        strides = iter(total.spread(total.shape).strides)
        over = tuple(0 if axis in axes or n == 1 else next(strides) for axis, n in enumerate(source.shape))
        self.emit("sum", total._replace(shape=source.shape, strides=over), source)
        if total is not out:
            self.emit("copy", out, total)
