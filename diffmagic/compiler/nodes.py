"""A tape as nodes: values that are assigned once, of a few kinds."""

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.compiler.operations import FORMULAS
from diffmagic.core import device
from diffmagic.core.forms import REAL, Kind, like
from diffmagic.core.indexing import entries, is_basic
from diffmagic.core.nests import nested_map, plain
from diffmagic.core.op import ASSEMBLE, COPY, DECIDE, LEAF, PICK, READ, STOP, WRITE
from diffmagic.core.tape import Step, Tape
from diffmagic.core.values import copied
from diffmagic.diagnose.recompute import revisit
from diffmagic.dispatch.formulas import CAST
from diffmagic.dispatch.protocols import OPERATORS
from diffmagic.dispatch.registry import op_of
from diffmagic.dispatch.whole import NotReplayable

_PYTHONS = {ufunc: operator for operator, ufunc in OPERATORS.items()}
_REDUCING = {"shape", "axis", "dtype", "keepdims"}  # the options of a reduction that kernels have
_PLAIN_POWERS = {sign * n for sign in (1, -1) for n in (0.5, 1.5, 2.5, *range(1, 17))}


class Node:
    """`kind` is input, constant, map (elementwise), reduction, product, solve, read, write, call, part or guard."""

    __slots__ = ("data", "dtype", "inputs", "kind", "last", "order", "place", "shape", "size", "type")
    order: tuple[int, ...] | None  # its axes from the slowest to the fastest, if not in C order
    last: "Node | None"  # the last node that needs it; itself, for an output
    place: Any  # where the value lives

    def __init__(self, kind: str, inputs: Sequence["Node"], sample: Any, data: Any = None) -> None:
        self.kind, self.inputs, self.data, self.type = kind, inputs, data, type(sample)
        self.last = self.place = self.order = None
        if self.type in device.MODULES:
            self.shape, self.dtype, self.size = sample.shape, sample.dtype, sample.size
            if not sample.flags.c_contiguous:
                self.order = tuple(sorted(range(sample.ndim), key=lambda axis: -abs(sample.strides[axis])))
        else:
            self.shape, self.dtype, self.size = (), _DTYPES.get(self.type) or np.dtype(self.type), 1


_DTYPES = {kind: np.dtype(kind) for kind in (float, np.float64, int, bool, np.bool_)}


class Translation:
    """With `redraw`, draws are made anew in each replay; otherwise the cell's own seed fixes them.

    The first `forward` steps are the cell's, and the rest are its backward pass.
    """

    def __init__(self, tape: Tape, redraw: bool, forward: int) -> None:
        self.nodes: list[Node] = []
        self._of: dict[int, Node] = {}  # by row
        self._redraw = redraw
        self._written = {id(device.owner(s.options.target)) for s in tape.general() if s.op is WRITE and s.options}
        self._constants: dict[Any, Node] = {}
        self._watched = {  # an equality of the cell's own that comes true needs a finding
            step
            for step in tape.flat(0, forward)
            if step.op.forward in (np.equal, np.not_equal) and any(p and p.live for p in step.parents)
        }
        self._arithmetic = {op_of(f): (f.__name__, f) for f in (np.add, np.subtract, np.multiply, np.divide)}
        self._same: dict[Any, Node] = {}
        revisit(tape, self._visit)

    def of(self, step: Step | None) -> Node:
        return self._of[-1 if step is None else step.index]

    def constant(self, value: Any) -> Node:
        if type(value) is int and abs(value) >= 2**63:
            value = float(value)
        if type(value) is not float and (type(value) is np.memmap or like(value) is None):
            value = np.asarray(value)
        if type(value) not in device.MODULES:
            key: Any = (type(value), value, value == 0 and repr(value))
        elif id(device.owner(value)) in self._written:
            key, value = object(), value.copy("K")
        else:
            key = (device.address(value), value.shape, value.strides, value.dtype)
        if key not in self._constants:
            self._constants[key] = self._add(Node("constant", (), value, value))
        return self._constants[key]

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def _visit(self, step: Step) -> None:
        op = step.op
        if step.like is REAL and op in self._arithmetic and isinstance(step.out, float):  # the bulk of a long loop
            (x, y), left, right, of = step.args, step.parent(0), step.parent(1), self._of
            inputs = self.constant(x) if left < 0 else of[left], self.constant(y) if right < 0 else of[right]
            of[step.index] = node = Node("map", inputs, step.out, self._arithmetic[op])
            self.nodes.append(node)
            return
        if op.kind is Kind.MARK:
            raise NotReplayable("showgrad and --lines watch the cell's own steps", step.spans())
        if op.name == "text" or op.kind is Kind.SHARED or (op is WRITE and not any(step.parents)):
            return
        if op.kind is Kind.ESCAPE or op.kind is Kind.HOST or (op.kind is Kind.FLAT and not step.args):
            if step.live or step.decides or step.like is not None:
                raise NotReplayable(f"{op.name} can't be recorded", step.spans())
            return
        if op is DECIDE:
            parent: Any = step.parents[0]
            self._guard(self.of(parent), parent.out, step)
            return
        self._of[step.index] = node = self._node(step)
        if step.decides or step in self._watched:
            self._guard(node, step.out, step)

    def _guard(self, node: Node, value: Any, step: Step) -> None:
        expected = self.constant(copied(value))
        self._add(Node("guard", (node, expected), True, step.position))

    def _node(self, step: Step) -> Node:
        op, out, of = step.op, step.out, self.of
        if op is LEAF:
            return of(step.parents[0]) if any(step.parents) else self._add(Node("input", (), out))
        if op is PICK:
            return self._add(Node("part", (of(step.parents[0]),), out, step.args[0]))
        if op is READ:
            return self._add(Node("read", (of(step.parents[0]),), out, step.args))
        if op is WRITE:
            return self._write(step)
        if op.kind in (Kind.NOISE, Kind.DRAW):
            if any(step.parents):
                raise NotReplayable("the odds of a discrete draw depend on a parameter", step.spans())
            return self._add(Node("call", (), out, op.forward)) if self._redraw else self.constant(out)
        inputs = [self.constant(a) if p is None else of(p) for a, p in zip(step.args, step.parents, strict=True)]
        name, options = op.name, step.options or {}
        if op is CAST or op is COPY or op is STOP:
            if inputs[0].dtype == np.result_type(out) and inputs[0].type is type(out) and not inputs[0].shape:
                return inputs[0]
            name = "copy"
        function = _bound(op.forward, options)
        if type(out) is int:  # Python's whole numbers don't wrap around
            function = _PYTHONS.get(function, function)
        if name in FORMULAS and op.joint is None and (name == "copy" or (op.elementwise and not options)):
            return self._map(name, inputs, out, function)
        if op.replayable and name in ("sum", "mean", "max", "min") and set(options) <= _REDUCING:
            return self._add(Node("reduction", inputs, out, (function, name, options["axis"])))
        if op.replayable and name in ("matmul", "einsum"):
            letters = (options["terms"], options["result"]) if options else _matmul_letters(*inputs)
            return self._add(Node("product", inputs, out, (function, *letters)))
        if op.forward is np.linalg.solve or op.forward is np.linalg.inv:
            return self._add(Node("solve", inputs, out, function))
        if op is ASSEMBLE or "ends" in options:
            return self._assembled(inputs, out, options)
        if op.moves is not None:
            return self._moved(inputs, out, *op.moves)
        return self._add(Node("call", inputs, None if isinstance(out, tuple | list) else out, function))

    def _map(self, name: str, inputs: list[Node], out: Any, function: Any) -> Node:
        if name == "power" and inputs[1].kind == "constant" and not inputs[1].shape and inputs[0].dtype.kind == "f":
            exponent, base = float(inputs[1].data.real), inputs[0]
            if exponent in _PLAIN_POWERS and np.result_type(out) == base.dtype:
                return self._power(base, exponent, out)
        key = (name, *map(id, inputs), type(out), getattr(out, "dtype", None))
        if key not in self._same:
            self._same[key] = self._add(Node("map", inputs, out, (name, function)))
        return self._same[key]

    def _power(self, base: Node, exponent: float, out: Any) -> Node:
        """By products, a root and a reciprocal, which are many times quicker than C's `pow`."""
        if exponent < 0:
            name, inputs = "reciprocal", [self._power(base, -exponent, out)]
        elif exponent <= 1:
            name, inputs = "sqrt" if exponent < 1 else "copy", [base]
        else:
            half = 2 ** math.ceil(math.log2(exponent) - 1)
            name, inputs = "multiply", [self._power(base, x, out) if x != 1 else base for x in (half, exponent - half)]
        return self._map(name, inputs, out, getattr(np, name))

    def _moved(self, inputs: list[Node], out: Any, numbers: Any, places: list[Any]) -> Node:
        """The result of a function that moves entries, as a read and a write for each argument."""
        numbers, node = np.asarray(device.to_host(numbers)), None
        if not numbers.shape or not numbers.all():  # some entries are constants
            node = self.constant(out.copy())
        for source, place in zip(inputs, places, strict=True):
            if place is not None and (mine := (numbers >= place[0]) & (numbers < place[0] + source.size)).any():
                if source.shape:
                    taken = numbers if mine.all() else numbers[mine]
                    sample = out if mine.all() else device.module_of(out).empty(taken.shape, source.dtype)
                    key = np.unravel_index(taken - place[0], source.shape)
                    source = self._add(Node("read", (source,), sample, ((), key)))
                    if mine.all():
                        return source
                node = self._add(Node("write", (source, node) if node else (source,), out, ((), mine, False)))
        return node or self.constant(out)

    def _assembled(self, inputs: list[Node], out: Any, options: Any) -> Node:
        """An array built from parts, as one write for each."""
        places = options.get("places") or [
            (slice(None),) * options["axis"] + (slice(*ends),)
            for ends in zip(options["ends"], options["ends"][1:], strict=False)
        ]
        node = None
        for place, part in zip(places, inputs, strict=True):
            node = self._add(Node("write", (part,) if node is None else (part, node), out, ((), place, False)))
        return node or self.constant(out)

    def _write(self, step: Step) -> Node:
        (path, key), (before, value), record = step.args, step.parents, step.options
        inputs = [self.constant(record.value) if value is None else self.of(value)]
        if before is not None:
            inputs.append(self.of(before))
        elif record is None:
            inputs.append(self.constant(step.out.copy("K")))
        elif record.add or not is_basic(key) or record.old.size != step.out.size or record.old.dtype != step.out.dtype:
            now = entries(record.target, key)  # the memory held only constants: find them by undoing the write
            record.target[key] = record.old
            blank = not step.out.any() and not np.signbit(step.out.real).any()  # as a gradient's buffer is
            inputs.append(
                self.constant(np.broadcast_to(step.out.dtype.type(0), step.out.shape) if blank else step.out.copy("K"))
            )
            record.target[key] = now
        key = nested_map(plain, key)
        return self._add(Node("write", inputs, step.out, (path, key, record is not None and record.add)))


def _matmul_letters(a: Node, b: Node) -> tuple[list[str], str]:
    batch = string.ascii_uppercase[: max(len(a.shape), len(b.shape), 2) - 2]
    rows, columns = "i" * (len(a.shape) > 1), "k" * (len(b.shape) > 1)
    terms = [f"{batch}{rows}j"[-len(a.shape) :], f"{batch}j{columns}"[-len(b.shape) :]]
    return terms, batch + rows + columns


def _bound(function: Any, options: dict[str, Any]) -> Any:
    return (lambda *args: function(*args, **options)) if options else function
