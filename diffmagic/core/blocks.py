"""Steps on long arrays, taken in blocks of rows that stay in the cache, on all cores."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from diffmagic.core.cores import CORES, share
from diffmagic.core.forms import Kind, Value
from diffmagic.core.tape import Step, Tape, Write

LONG = 2**18  # entries. Waking a thread costs too much for fewer
_BLOCK = 2**17
_REACH = 64  # rows of the tape in which to look for the rest of a chain


def _slices(shape: tuple[int, ...], entries: int) -> list[slice]:
    rows = max(entries * shape[0] // math.prod(shape), 1)
    return [slice(start, start + rows) for start in range(0, shape[0], rows)]


def _spans(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    """Whether an operand has the rows of the whole, and isn't broadcast along them."""
    return len(shape) == len(whole) and shape[0] == whole[0]


def _rows(value: Value, whole: tuple[int, ...], rows: slice) -> Value:
    return value[rows] if type(value) is np.ndarray and _spans(value.shape, whole) else value


def by_rows(
    function: Callable[..., Value], values: Sequence[Value], ufunc: Callable[..., Value] | None = None
) -> Value:
    """`function(*values)`, bit for bit, for one that treats each row alone. `ufunc` does the same, and takes `out`."""
    arrays = [value for value in values if type(value) is np.ndarray]
    if CORES == 1 or any(hasattr(value, "__len__") and type(value) is not np.ndarray for value in values):
        return function(*values)
    try:
        whole = np.broadcast_shapes(*(array.shape for array in arrays))
        if len(whole) == 0 or whole[0] < 8 or math.prod(whole) < LONG or any(x.dtype.kind != "f" for x in arrays):
            return function(*values)
        strict: Any = {kind: "ignore" if action == "ignore" else "raise" for kind, action in np.geterr().items()}
        with np.errstate(**strict):
            head = function(*(_rows(value, whole, slice(2)) for value in values))
        if not head.flags.c_contiguous or not all(_is_ordered(array) for array in arrays):
            return function(*values)
        out = np.empty((whole[0], *head.shape[1:]), head.dtype)

        def fill(rows: slice) -> None:
            parts = [_rows(value, whole, rows) for value in values]
            with np.errstate(**strict):
                if ufunc is None:
                    out[rows] = function(*parts)
                else:
                    ufunc(*parts, out=out[rows])

        share(fill, _slices(whole, max(_BLOCK, 2 * math.prod(whole[1:]))), CORES)
        return out
    except (FloatingPointError, ValueError):
        pass
    return function(*values)  # NumPy has something to say, at the user's line


def _is_ordered(array: np.ndarray) -> bool:
    """Whether its axes go from the slowest to the fastest, so that NumPy's result is in C order too."""
    strides = [stride for stride, n in zip(array.strides, array.shape, strict=True) if n > 1 and stride]
    return strides == sorted(strides, reverse=True) and min(strides, default=1) > 0


def _is_pointwise(step: Step) -> bool:
    op = step.op
    return op.elementwise and op.replayable and op.kind is Kind.SMOOTH and step.options is None and op.joint is None


def chain_from(last: Step, start: int) -> list[Step]:
    """Elementwise steps of one shape, from `last` backwards, whose rules can all run before any other step's."""
    tape, (shape, dtype, module) = last.tape, last.like
    if module is not np or dtype.kind != "f" or shape[0] < 8 or not _is_pointwise(last):
        return []
    chain, waiting = [], set[int]()  # the parents of the steps that are passed over
    for index in range(last.index, max(last.index - _REACH, start - 1), -1):
        step = tape.step(index)
        if isinstance(step.options, Write) or step.op.kind is Kind.MARK:
            break
        parents = [step.parent(k) for k in range(step.count) if tape.is_live(step.parent(k))]
        fits = step.live and index not in waiting and step.like == last.like
        fits = fits and not (step.op.rules[:1] == (None,) and tape.is_live(step.parent(0)))  # a mask that is weighed
        if fits and _is_pointwise(step) and _real(tape, parents):
            chain.append(step)
        elif step.live:
            waiting.update(parents)
    return chain if chain and chain[0] == last else []


def _real(tape: Tape, rows: list[int]) -> bool:
    return all(tape.like_at(row)[2] is np and tape.like_at(row)[1].kind == "f" for row in rows)


def pull_chain(chain: list[Step], given: dict[int, Value]) -> tuple[dict[int, Value], set[int]]:
    """From the adjoints `given` for some rows of a chain, those of the rows it reads; and the rows that met a tie."""
    tape, whole, inside = chain[0].tape, chain[0].like[0], {step.index for step in chain}
    reached, plan = set(given), []
    for step in chain:
        if step.index in reached:
            edges = [(k, step.parent(k)) for k in range(step.count) if tape.is_live(step.parent(k))]
            plan.append((step, edges))
            reached.update(parent for _, parent in edges)
    likes = {row: tape.like_at(row) for row in reached - inside}
    outputs = {row: np.empty(*like[:2]) for row, like in likes.items() if _spans(like[0], whole)}
    ties: set[int] = set()

    def pull(rows: slice) -> dict[int, Value]:
        adjoints = {row: g[rows] for row, g in given.items()}
        with np.errstate(all="ignore"):
            for step, edges in plan:
                g, values = adjoints.pop(step.index), [_rows(x, whole, rows) for x in (step.out, *step.args)]
                if step.op.tie is not None and np.any(step.op.tie(g, *values)):
                    ties.add(step.index)
                for k, parent in edges:
                    if step.op.forward is np.multiply and parent not in inside and not likes[parent][0]:
                        part = _dot(g, values[2 - k])
                    else:
                        part = step.op.rules[k](g, *values)  # type: ignore[misc]
                    if parent not in inside:
                        part = summed_to(part, outputs[parent][rows].shape if parent in outputs else likes[parent][0])
                    adjoints[parent] = adjoints[parent] + part if parent in adjoints else part
        for row, output in outputs.items():
            output[rows] = adjoints.pop(row)
        return adjoints

    parts = share(pull, _slices(whole, _BLOCK), CORES)
    return outputs | {row: sum(part[row] for part in parts) for row in parts[0]}, ties


def _dot(g: np.ndarray, other: np.ndarray) -> Value:
    """The adjoint of a number that multiplies `other`, without the array of products."""
    return np.einsum("i,i", g.ravel(), other.ravel()) if g.dtype == other.dtype == float else np.sum(g * other)


@functools.lru_cache(1024)
def _broadcast_axes(whole: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    extra = len(whole) - len(shape)
    return (*range(extra), *(extra + i for i, n in enumerate(shape) if n == 1 and whole[extra + i] != 1))


def summed_to(g: Value, shape: tuple[int, ...]) -> Value:
    """Undo broadcasting."""
    if g.shape == shape:
        return g
    if not shape and type(g) is np.ndarray:
        return np.add.reduce(g, None)
    axes, extra = _broadcast_axes(g.shape, shape), g.ndim - len(shape)
    if type(g) is np.ndarray and g.size >= 4096 and g.shape[-1] <= 32 and g.flags.c_contiguous and g.dtype.kind == "f":
        for axis in reversed(axes):  # NumPy's `sum` is slow when the last axis is short, and BLAS is not
            ones, rest = np.ones(g.shape[axis], g.dtype), g.shape[:axis] + g.shape[axis + 1 :]
            g = (ones @ g.reshape(-1, len(ones), math.prod(rest[axis:])) if rest[axis:] else g @ ones).reshape(rest)
        return g.reshape(shape)
    g = np.add.reduce(g, axes) if type(g) is np.ndarray else g.sum(axis=axes)
    return g.reshape(shape) if len(axes) > extra else g
