"""The backward pass: from the last step to the first, undoing writes so that each rule sees the values it saved."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from diffmagic.core.device import MODULES, cupy_loaded, module_of
from diffmagic.core.indexing import WRITE, Write, entries, is_basic, log_overwrite, setitem
from diffmagic.core.interrupts import interruptibly, uninterrupted
from diffmagic.core.layout import Layout, lay
from diffmagic.core.op import KEEP_BELOW, PICK, READ, fresh, moved, picks
from diffmagic.core.tape import FLOAT64, REAL, SCALAR_LIKES, Kind, Like, Step, Tape, state
from diffmagic.core.values import Array, Scalar, copied, is_traced, plain, wrap
from diffmagic.dispatch.registry import UFUNCS
from diffmagic.model.findings import DiffmagicError, Finding

_ARITHMETIC = (np.add, np.subtract, np.multiply, np.divide, np.power)
_float64, _ndarray = np.float64, np.ndarray


class Buffer:
    """A gradient that the pass owns, and so may change in place. `root` says how it lies in `flat`, if that is set."""

    __slots__ = ("array", "flat", "root")

    def __init__(self, array: Any, flat: Any = None, root: Any = None) -> None:
        self.array, self.flat, self.root = array, flat, root

    def at(self, path: Sequence[Any], like: Like) -> tuple[Any, Layout | None]:
        """The part that `path` leads to, and the path's layout."""
        target, layout = self.array, None
        for key in path:
            if type(key) is Layout:
                layout = key
                if self.root != key.root:
                    self._arrange(key, like)
                target = key.over(self.flat)
            else:
                target = target[key]
        return target, layout

    def _arrange(self, layout: Layout, like: Like) -> None:
        old, self.root = self.array, layout.root
        self.flat = fresh(like[2].zeros(layout.length, like[1]))
        self.array = lay(self.flat, *layout.root)
        if old is not None:
            self.array[...] = old


class Backward:
    """One pass over `tape.steps[start:]`.

    While `tape` itself is being recorded, the pass is traced too, which gives higher derivatives.
    Subclasses override `pull` to watch or correct rules.
    """

    watchful = True  # an overriding `pull` must see every step, the plainest too

    def __init__(self, tape: Tape, start: int = 0, end: int | None = None) -> None:
        self.tape, self.start, self.end = tape, start, end
        self.traced = state.tape is tape
        self.leaves: dict[Step, Any] = {}
        self.ties: list[tuple[Step, Any]] | None = (
            None  # if a list: steps that may have met a tie, and whether they did
        )
        self.marks: Callable[[Step, Any], None] | None = None  # is told each mark, and the gradient there
        self._undone: list[tuple[Write, Any]] = []

    def run(self, seeds: Iterable[tuple[Step, Any]]) -> dict[Step, Any]:
        """Send each seed back from its step. Returns the gradient of every leaf that one reached."""
        steps = self.tape.steps[self.start : self.end]
        try:
            with np.errstate(all="ignore"):
                for step, g in seeds:
                    self.give(step, g)
                interruptibly(self._sweep, steps)
        except BaseException:
            for step in steps:
                step.grad = None
            raise
        finally:
            if self._undone:
                with uninterrupted():
                    while self._undone:
                        self._put(*self._undone.pop())
            for step in steps if self.start else ():
                for parent in step.parents:
                    if parent is not None:
                        parent.grad = None  # it may lie before `start`
        return self.leaves

    def _sweep(self, steps: list[Step]) -> None:
        overridden = type(self).pull is not Backward.pull
        direct = not self.traced and not overridden
        smooth = Kind.SMOOTH
        arithmetic = () if overridden and self.watchful else {UFUNCS.get(ufunc) for ufunc in _ARITHMETIC}
        number, tape = Scalar if self.traced else _float64, self.tape
        for step in reversed(steps):
            g, op = step.grad, step.op
            if type(g) is number and op in arithmetic:  # the bulk of a long loop, so it is spelled out
                (x, y), out, (left, right), step.grad = step.args, step.out, step.parents, None
                if number is Scalar:
                    x, y, out = wrap(tape, x, left), wrap(tape, y, right), wrap(tape, out, step)
                if left is not None and left.live:
                    part = op.rules[0](g, out, x, y)
                    if left.like is REAL and type(part._value if type(part) is Scalar else part) is _float64:
                        left.grad = part if left.grad is None else left.grad + part
                    else:
                        self.give(left, part, step)
                if right is not None and right.live:
                    part = op.rules[1](g, out, x, y)
                    if right.like is REAL and type(part._value if type(part) is Scalar else part) is _float64:
                        right.grad = part if right.grad is None else right.grad + part
                    else:
                        self.give(right, part, step)
                continue
            if op.structural:
                self._structural(step)
                continue
            if g is None:
                continue
            step.grad = None
            if op.kind is not smooth:
                continue
            if type(g) is Buffer:
                g = g.array
            if op.tie is not None and self.ties is not None:
                # A zero gradient makes a corner harmless, but not to the derivative of that gradient.
                tied = op.tie(1.0 if self.traced else plain(g), step.out, *step.args, **(step.options or {}))
                self.ties.append((step, np.any(tied)))
            if direct and step.options is None and op.joint is None:
                i, dots = 0, type(g) is _ndarray and op.factors and g.size >= KEEP_BELOW and g.dtype is FLOAT64
                for parent in step.parents:
                    if parent is not None and parent.live:
                        if (
                            dots
                            and not parent.like[0]
                            and type(other := step.args[1 - i]) is _ndarray
                            and other.shape == g.shape
                        ):
                            part = np.einsum("i,i", g.reshape(-1), other.reshape(-1))
                        else:
                            part = op.rules[i](g, step.out, *step.args)
                        (shape, dtype, module), before = parent.like, parent.grad
                        if (
                            type(part) is not _ndarray
                            or part.dtype is not dtype
                            or part.shape != shape
                            or not shape
                            or module is not np
                        ):
                            self.give(parent, part, step)
                        elif before is None:
                            parent.grad = part
                        elif type(before) is Buffer and type(before.array) is _ndarray:
                            before.array += part
                        else:
                            self.give(parent, part, step)
                    i += 1  # noqa: SIM113  (enumerate costs a tenth of a scalar step)
            else:
                parents: Any = step.parents
                wanted = [i for i, parent in enumerate(parents) if parent is not None and parent.live]
                for i, part in zip(wanted, self.pull(step, g, wanted), strict=True):
                    self.give(parents[i], part, step)

    def pull(self, step: Step, g: Any, wanted: list[int]) -> Sequence[Any]:
        """The gradients of a smooth step's arguments."""
        out, args = self.saved(step)
        gradients: Sequence[Any] = step.op.pull(g, out, args, wanted, step.options)
        return gradients

    def saved(self, step: Step) -> tuple[Any, Sequence[Any]]:
        """The result and the arguments of a step, traced if the pass is."""
        if not self.traced:
            return step.out, step.args
        pairs = zip(step.args, step.parents, strict=True)
        args = [None if arg is None else wrap(self.tape, arg, parent) for arg, parent in pairs]
        if isinstance(step.out, tuple | list):
            return picks(self.tape, step), args
        return None if step.out is None else wrap(self.tape, step.out, step), args

    def give(self, step: Step, g: Any, giver: Step | None = None) -> None:
        """Add to a step's gradient."""
        if g is None:
            return
        like = step.like
        raw = g._value if is_traced(g) else g
        if MODULES.get(type(raw)) is not like[2] or raw.shape != like[0] or raw.dtype != like[1]:
            g = _fit(g, like, giver)
            if cupy_loaded() and module_of(g) is not like[2] and not _takes_device_gradient(step):
                g = moved(g, like[2])
        if like[2] is np and not like[0] and cupy_loaded() and type(plain(g)) is np.ndarray:
            g = g[()]  # CuPy adds a NumPy scalar to its arrays, but not an array without axes
        before = step.grad
        if before is None:
            step.grad = g
        elif type(before) is not Buffer:
            total = before + g
            step.grad = Buffer(total) if like[0] and (state.tape is None or type(total) is Array) else total
        elif type(before.array) is Array:
            setitem(before.array, ..., g, add=True)
        else:
            before.array += g

    def _structural(self, step: Step) -> None:
        op, g = step.op, step.grad
        step.grad = None
        if op is WRITE:
            record = step.options
            if record is not None:
                self._undone.append((record, entries(record.target, record.key)))
                self._put(record, record.old)
            if g is not None:
                self._unwrite(step, g)
        elif op.kind is Kind.MARK:
            if self.marks is not None:
                self.marks(step, self._peek(step))
        elif g is not None:
            if type(g) is Buffer:
                g = g.array
            parent: Any = step.parents[0] if step.parents else None
            if op is READ:
                self._unread(parent, step.args[0], step.args[1], g)
            elif op is PICK:
                parts = list(parent.grad or [None] * len(parent.out))
                index = step.args[0]
                parts[index] = g if parts[index] is None else parts[index] + g
                parent.grad = tuple(parts)
            else:
                self.leaves[step] = g
                if parent is not None and parent.live:  # the argument of an inner gradient, seen from outside
                    self.give(parent, g)

    def _put(self, record: Write, values: Any) -> None:
        if self.traced:
            log_overwrite(self.tape, record.target, record.key)
        record.target[record.key] = values

    def _own(self, g: Any, like: Like, path: Sequence[Any]) -> Buffer:
        if type(g) is Buffer:
            return g
        if path and type(path[0]) is Layout:
            return Buffer(g)  # laying it out makes the copy
        buffer = Buffer(fresh((like[2].zeros if g is None else like[2].empty)(like[0], like[1])))
        if g is not None:
            buffer.array[...] = g
        return buffer

    def _unread(self, memory: Step, path: Sequence[Any], key: Any, g: Any) -> None:
        buffer = memory.grad
        if type(buffer) is not Buffer:
            buffer = memory.grad = self._own(buffer, memory.like, path)
        target, layout = buffer.at(path, memory.like) if path else (buffer.array, None)
        if layout is not None:
            if layout.part == "imag":
                g = -g
            if layout.repeats():
                target, key, g = _distinct(buffer.flat, target, path, key, g)
        if type(target) is Array or not (key is None or is_basic(key)):
            setitem(target, ... if key is None else key, g, add=True)
        elif key is None:
            target += g
        else:
            target[key] += g

    def _unwrite(self, step: Step, g: Any) -> None:
        (path, key), (before, value), record = step.args, step.parents, step.options
        moving, kept = value is not None and value.live, before is not None and before.live
        if not path and not kept and is_basic(key):  # nothing else will look at the gradient
            target, layout = g.array if type(g) is Buffer else g, None
            if np.ndim(plain(target)) == 0:
                key = None
        else:
            g = self._own(g, step.like, path)
            target, layout = g.at(path, step.like)
        if moving and value is not None:
            part = target if key is None else target[key]
            if kept and is_basic(key) and type(plain(part)) in MODULES:
                part = part.copy()
            if record is not None and record.won is not None:
                part = np.where(record.won, part, 0)
            if layout is not None and layout.part == "imag":
                part = -part
            missing = len(value.like[0]) - np.ndim(plain(part))  # a[0] = b works if b has leading axes of length 1
            self.give(value, np.reshape(part, (1,) * missing + np.shape(part)) if missing > 0 else part, step)
        if kept and before is not None:
            if record is None or not record.add:
                target[key] = 0
            if before.grad is None:
                before.grad = g
            else:
                self.give(before, g.array)

    def _peek(self, mark: Step) -> Any:
        """The gradient that has reached a mark's value from the steps after it."""
        watched: Any = mark.parents[0]
        path, g = mark.args[0], watched and watched.grad
        if g is None:
            return None
        if path:
            g = watched.grad = self._own(g, watched.like, path)
            g = g.at(path, watched.like)[0]
        g = plain(g.array if type(g) is Buffer else g)
        return np.conj(g) if np.iscomplexobj(g) else copied(g)


def _distinct(flat: Any, target: Any, path: Sequence[Any], key: Any, g: Any) -> tuple[Any, Any, Any]:
    """Turn an addition into a view that repeats entries into one that counts each repeat."""
    layout: Layout = path[0]
    module = module_of(flat)
    places = lay(module.arange(layout.length), layout.offset, layout.shape, layout.strides)
    for index in path[1:] if key is None else (*path[1:], key):
        places = places[index]
    broadcast = tuple(axis for axis, stride in enumerate(getattr(places, "strides", ())) if stride == 0)
    if broadcast and places.size:
        g = np.sum(g, axis=broadcast)
        places = places[tuple(0 if axis in broadcast else slice(None) for axis in range(places.ndim))]
    return getattr(flat, layout.part) if layout.part else flat, module.asarray(places), g


def _fit(g: Any, like: Like, giver: Step | None) -> Any:
    """Undo broadcasting, and restore the realness and the dtype."""
    shape, dtype, _ = like
    raw = plain(g)
    have = getattr(raw, "shape", ())
    if have != shape:
        extra = len(have) - len(shape)
        if extra < 0 or any(n not in (1, m) for n, m in zip(shape, have[extra:], strict=True)):
            name, spans = (giver.op.name, giver.spans()) if giver else ("the seed", ())
            message = f"the rule for {name} gave a gradient of shape {have} for a value of shape {shape}"
            hint = "a rule must return an array of its argument's shape"
            raise DiffmagicError(Finding("rule", "error", (), message, hint, "", spans))
        axes = (*range(extra), *(extra + i for i, n in enumerate(shape) if n == 1 and have[extra + i] != 1))
        g = g.sum(axis=axes)
        if len(axes) > extra:
            g = g.reshape(shape)
        raw = plain(g)
    if not hasattr(raw, "dtype"):
        g = _float64(1) * g
        raw = plain(g)
    if raw.dtype != dtype:
        if raw.dtype.kind == "c" and dtype.kind != "c":
            g = g.real
        g = g.astype(dtype)
    return g


def _takes_device_gradient(step: Step) -> bool:
    """Arithmetic on host numbers leaves its gradient on the device, so that a step such as `dt * k` needn't wait."""
    op = step.op
    arithmetic = op.elementwise and (op.name == "cast" or getattr(np, op.name, None) is op.forward)
    numbers = type(step.out) in SCALAR_LIKES and not any(type(arg) in MODULES for arg in step.args)
    return numbers and (arithmetic or op.kind is Kind.LEAF)
