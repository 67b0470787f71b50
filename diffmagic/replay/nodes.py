"""A tape as nodes: values that are assigned once, of a few kinds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.backward import Backward
from diffmagic.core.dispatch import CAST
from diffmagic.core.indexing import WRITE, is_basic
from diffmagic.core.op import ASSEMBLE, COPY, DECIDE, LEAF, PICK, READ, STOP, Op, lift
from diffmagic.core.tape import Kind, Step, Tape, like, using
from diffmagic.core.values import nested_map, plain
from diffmagic.core.whole import NotReplayable
from diffmagic.diagnose.recompute import revisit
from diffmagic.replay.operations import FORMULAS

# Besides NumPy's elementwise functions, the steps whose rules do the same whatever the values are.
_BLIND_RULES = ("array", "cast", "clip", "concatenate", "copy", "matmul", "mean", "sum", "where")


class Node:
    """`kind` is input, constant, map (elementwise), sum, matmul, read, write, call, part or guard."""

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


class Recorded(Backward):
    """A traced backward pass in which a rule that might look at values is one step."""

    def pull(self, step: Step, g: Any, wanted: list[int]) -> Sequence[Any]:
        op = step.op
        numpys = op.elementwise and op.name in FORMULAS and getattr(np, op.name, None) is op.forward
        if op.tie is not None and not step.like[0]:  # its rule compares numbers, and each comparison would be a guard
            numpys = False
        if (numpys or op.name in _BLIND_RULES) and (
            op.joint is None or op is ASSEMBLE or "ends" in (step.options or ())
        ):
            return super().pull(step, g, wanted)
        options, parents = step.options, [step.parents[i] for i in wanted]

        def gradients(g: Any, out: Any, args: Sequence[Any]) -> tuple[Any, ...]:
            parts = zip(op.pull(g, out, args, wanted, options), parents, strict=True)
            return tuple(np.zeros(*parent.like[:2]) if part is None else np.array(part) for part, parent in parts)  # type: ignore[union-attr]

        function, inputs = lift(gradients, (g, *self.saved(step)), {})
        with using(None):
            values = function(*plain(inputs))
        found: Sequence[Any] = Op(op.name + " rule", function, joint=_final).run(lambda *_: values, inputs)
        return found


def _final(g: Any, out: Any, args: Any, wanted: Any) -> Any:
    raise NotImplementedError("a replay has first derivatives only")


class Translation:
    """With `redraw`, draws are made anew in each replay; otherwise the cell's own seed fixes them.

    The first `forward` steps are the cell's, and the rest are its backward pass.
    """

    def __init__(self, tape: Tape, redraw: bool, forward: int) -> None:
        self.nodes: list[Node] = []
        self.of: dict[Step | None, Node] = {}
        self._redraw, self._decisions = redraw, set(tape.decisions)
        self._written = {id(device.owner(s.options.target)) for s in tape.steps if s.op is WRITE and s.options}
        self._constants: dict[Any, Node] = {}
        self._watched = {  # an equality of the cell's own that comes true needs a finding
            step
            for step in tape.steps[:forward]
            if step.op.forward in (np.equal, np.not_equal) and any(p and p.live for p in step.parents)
        }
        self._same: dict[Any, Node] = {}
        revisit(tape, self._visit)

    def constant(self, value: Any) -> Node:
        if type(value) is np.memmap or like(value) is None:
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
        if op.kind is Kind.MARK:
            raise NotReplayable("showgrad and --lines watch the cell's own steps", step.spans())
        if op.name == "text" or (op is WRITE and not any(step.parents)):
            return
        if op.kind is Kind.ESCAPE or op.kind is Kind.HOST or (op.kind is Kind.FLAT and not step.args):
            if step.live or step in self._decisions or step.like is not None:
                raise NotReplayable(f"{op.name} can't be recorded", step.spans())
            return
        if op is DECIDE:
            parent: Any = step.parents[0]
            self._guard(self.of[parent], parent.out, step)
            return
        self.of[step] = node = self._node(step)
        if step in self._decisions or step in self._watched:
            self._guard(node, step.out, step)

    def _guard(self, node: Node, value: Any, step: Step) -> None:
        expected = self.constant(value.copy() if type(value) in device.MODULES else value)
        self._add(Node("guard", (node, expected), True, (step.context, step.offset)))

    def _node(self, step: Step) -> Node:
        op, out, of = step.op, step.out, self.of
        if op is LEAF:
            return of[step.parents[0]] if any(step.parents) else self._add(Node("input", (), out))
        if op is PICK:
            return self._add(Node("part", (of[step.parents[0]],), out, step.args[0]))
        if op is READ:
            return self._add(Node("read", (of[step.parents[0]],), out, step.args))
        if op is WRITE:
            return self._write(step)
        if op.kind in (Kind.NOISE, Kind.DRAW):
            if any(step.parents):
                raise NotReplayable("the odds of a discrete draw depend on a parameter", step.spans())
            return self._add(Node("call", (), out, op.forward)) if self._redraw else self.constant(out)
        inputs = [self.constant(a) if p is None else of[p] for a, p in zip(step.args, step.parents, strict=True)]
        name, options = op.name, step.options or {}
        if op is CAST or op is COPY or op is STOP:
            if inputs[0].dtype == np.result_type(out) and inputs[0].type is type(out) and not inputs[0].shape:
                return inputs[0]
            name = "copy"
        if (
            name in FORMULAS
            and (op.elementwise or name == "copy")
            and op.joint is None
            and (name == "copy" or not options)
        ):
            return self._map(name, inputs, out, op.forward, options)
        kind, data = "call", _bound(op.forward, options)
        if name in ("sum", "mean") and op.joint is None and set(options) <= {"shape", "axis", "keepdims"}:
            kind, data = "sum", (data, options["axis"], name == "mean")
        elif name == "matmul" and op.joint is None and max(len(each.shape) for each in inputs) <= 2:
            kind = "matmul"
        elif op is ASSEMBLE or (name == "concatenate" and "ends" in options):
            return self._assembled(inputs, out, options)
        return self._add(Node(kind, inputs, None if isinstance(out, tuple | list) else out, data))

    def _map(self, name: str, inputs: list[Node], out: Any, forward: Any, options: Any) -> Node:
        if (
            name == "power"
            and inputs[1].kind == "constant"
            and type(inputs[1].data) in (int, float)
            and inputs[1].data == 2
        ):
            name, inputs, forward = "multiply", [inputs[0], inputs[0]], np.multiply
        key = (name, *map(id, inputs), type(out), getattr(out, "dtype", None))
        if key not in self._same:
            self._same[key] = self._add(Node("map", inputs, out, (name, _bound(forward, options))))
        return self._same[key]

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
        inputs = [self.constant(record.value) if value is None else self.of[value]]
        if before is not None:
            inputs.append(self.of[before])
        elif record is None:
            inputs.append(self.constant(step.out.copy("K")))
        elif record.add or not is_basic(key) or record.old.size != step.out.size or record.old.dtype != step.out.dtype:
            now = np.array(record.target[key])  # the memory held only constants: find them by undoing the write
            record.target[key] = record.old
            inputs.append(self.constant(step.out.copy("K")))
            record.target[key] = now
        key = nested_map(plain, key)
        return self._add(Node("write", inputs, step.out, (path, key, record is not None and record.add)))


def _bound(function: Any, options: dict[str, Any]) -> Any:
    return (lambda *args: function(*args, **options)) if options else function
