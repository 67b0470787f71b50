"""Nodes as statements over places, and as calls of the array library for all that kernels lack."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from diffmagic.core import device
from diffmagic.core.indexing import is_basic
from diffmagic.core.values import nested_map
from diffmagic.core.whole import NotReplayable
from diffmagic.replay.nodes import Node
from diffmagic.replay.operations import LOGIC, READABLE, TESTS, WRITABLE
from diffmagic.replay.places import Place, fresh

_NARROW = 4  # a last axis this short is taken one entry at a time, so that the loop runs along a longer one
_TINY = 9  # an array this small becomes scalars, and no statement becomes more than this many
_WIDE = 256  # an array between the two sizes is left as it is
_SMALL_PRODUCT = 4096  # multiplications; beyond that BLAS is worth its call

# An operation, where its result goes, and its arguments, all of one shape. Besides the elementwise operations:
#   sum            the result repeats entries, and each gets the total of the argument's entries over it
#   take           the arguments are an array's first entry, and offsets from there
#   put, scatter   the result is an array's first entry; the arguments are offsets, and what to store or to add there
Statement = tuple[str, Place, tuple[Place, ...]]


class Call(NamedTuple):
    """`function` is given an array for each of `places`. The first `guards` guards must have held."""

    function: Callable[..., Any]
    places: Sequence[Place]
    guards: int


class Stale(Exception):
    """The recording doesn't hold at these values. The argument is the position of the step to blame, if known."""


class Lowering:
    def __init__(self, nodes: list[Node], outputs: Sequence[Node], module: Any) -> None:
        self.items: list[Statement | Call] = []
        self.constants: list[tuple[Place, Any]] = []
        self.guards: list[tuple[Place, Any]] = []  # a number that is zero if the guard holds, and the position to blame
        self._module = module
        self._parts: dict[Node, list[Any]] = {}
        self._numbers: dict[float, Place] = {}
        nodes = _needed(nodes, outputs)
        self._overwritten = {node.inputs[1] for node in nodes if node.kind == "write" and len(node.inputs) > 1}
        lower = {kind: getattr(self, f"_{kind}") for kind in {node.kind for node in nodes}}
        for node in nodes:
            lower[node.kind](node)

    def number(self, value: float) -> Place:
        if value not in self._numbers:
            self._numbers[value] = self._stored(np.float64(value))
        return self._numbers[value]

    def _stored(self, value: Any, order: Any = None) -> Place:
        """A place that holds a constant. One that was broadcast is stored once."""
        once = value[tuple(slice(None if stride else 1) for stride in value.strides)] if value.ndim else value
        place = fresh(once.shape, value.dtype.char, order)
        self.constants.append((place, once))
        if once.shape == value.shape:
            return place
        strides = tuple(ours if stride else 0 for ours, stride in zip(place.strides, value.strides, strict=True))
        return place._replace(shape=value.shape, strides=strides)

    def _emit(self, op: str, out: Place, *args: Place) -> None:
        shape = args[0].shape if op in ("sum", "put", "scatter") else out.shape
        if 0 not in shape:
            self._unrolled(op, out.spread(shape), tuple([arg.spread(shape) for arg in args]), _TINY)

    def _unrolled(self, op: str, out: Place, args: tuple[Place, ...], room: int) -> None:
        shape = out.shape
        if not shape or shape[-1] > min(_NARROW, room) or _TINY < math.prod(shape) < _WIDE:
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

    def _library(self, function: Callable[..., Any], *places: Place) -> None:
        self.items.append(Call(function, places, len(self.guards)))

    def _copy(self, target: Place, source: Place) -> None:
        if _suits("copy", target, [source]):
            self._emit("copy", target, source)
        else:
            self._library(lambda target, source: target.__setitem__(..., source), target, source)

    def _input(self, node: Node) -> None:
        _own(node)

    def _constant(self, node: Node) -> None:
        node.place = self._stored(node.data if node.shape else node.dtype.type(device.to_host(node.data)), node.order)

    def _map(self, node: Node) -> None:
        name, inputs = node.data[0], node.inputs
        if not node.shape and node.dtype.char == "d":  # the bulk of a long loop, so it is spelled out
            a, b = inputs[0].place, inputs[-1].place
            if a.kind == b.kind == "d" and len(inputs) < 3:
                node.place = fresh(())
                return self.items.append((name, node.place, (a, b) if len(inputs) == 2 else (a,)))
        args = [each.place for each in inputs]
        if not _suits(name, _own(node), args):
            return self._call(node, node.data[1])
        if {each.dtype.char for each in inputs if each.type not in (float, int)} - {"?"} == {"f"}:
            for i, each in enumerate(inputs):
                if each.type in (float, int):  # NumPy takes Python's numbers in the precision of the arrays
                    args[i] = fresh((), "f")
                    self._emit("copy", args[i], each.place)
        return self._emit(name, node.place, *args)

    def _sum(self, node: Node) -> None:
        function, axis, mean = node.data
        source = node.inputs[0].place
        if node.dtype.char not in "df" or source.kind not in READABLE or 0 in source.shape:
            return self._call(node, function)
        ndim = len(source.shape)
        axes = range(ndim) if axis is None or not ndim else normalize_axis_tuple(axis, ndim)
        return self._total(node, source, axes, node.inputs[0].size // node.size if mean else 1)

    def _total(self, node: Node, source: Place, axes: Iterable[int], count: int = 1) -> None:
        """The sum over `axes`, divided by `count`. It is taken in doubles."""
        out, axes = _own(node), set(axes)
        total = out if out.kind == "d" and count == 1 else fresh(out.shape)
        strides = iter(total.spread(total.shape).strides)
        over = tuple(0 if axis in axes or n == 1 else next(strides) for axis, n in enumerate(source.shape))
        self._emit("sum", total._replace(shape=source.shape, strides=over), source)
        if total is not out:
            self._emit("divide", out, total, self.number(count))

    def _matmul(self, node: Node) -> None:
        a, b = (each.place for each in node.inputs)
        if node.dtype.char not in "df" or not a.kind == b.kind == node.dtype.char:
            return self._call(node)
        left, right = a.indexed((..., None)), b if len(b.shape) == 2 else b.indexed((..., None))
        shape = (*a.shape, right.shape[1])
        if not 0 < math.prod(shape) <= _SMALL_PRODUCT and (node.shape or 0 in shape):
            matmul = self._module.matmul
            return self._library(lambda a, b, out: matmul(a, b, out=out), a, b, _own(node))
        products = fresh(shape)
        self._emit("multiply", products, left, right)
        return self._total(node, products, [len(shape) - 2])

    def _read(self, node: Node) -> None:
        (path, key), source = node.data, node.inputs[0]
        found = source.place.followed(path)
        if key is not None and not is_basic(key):
            return self._take(_own(node), found, key)
        found = found if key is None else found.indexed(key)
        if source in self._overwritten or node in self._overwritten:
            return self._copy(_own(node), found)
        node.place = found
        return None

    def _take(self, out: Place, source: Place, key: Any) -> None:
        if not source.shape or not _suits("copy", out, [source]):
            return self._library(lambda out, source: out.__setitem__(..., source[key]), out, source)
        offsets = source.offsets(nested_map(device.to_host, key))
        if offsets.size > _TINY:
            return self._emit("take", out, _entry(source, 0), self._stored(offsets))
        for index in np.ndindex(offsets.shape):
            self._emit("copy", out.indexed(index), _entry(source, offsets[index]))
        return None

    def _write(self, node: Node) -> None:
        (path, key, add), (value, *before) = node.data, node.inputs
        if before and _is_spare(before[0], node):
            node.place = before[0].place
        elif before:
            self._copy(_own(node), before[0].place)
        target, source = (node.place or _own(node)).followed(path), value.place
        if not is_basic(key):
            return self._put(target, key, source, add)
        target = target.indexed(key)
        if not add:
            return self._copy(target, source)
        if _suits("add", target, [target, source]):
            return self._emit("add", target, target, source)
        return self._library(lambda target, source: target.__iadd__(source), target, source)

    def _put(self, target: Place, key: Any, source: Place, add: bool) -> None:
        offsets = target.offsets(nested_map(device.to_host, key))
        repeats = not add and len(np.unique(offsets)) < offsets.size  # then the order matters
        op = "add" if add else "copy"
        if target.shape and offsets.size <= _TINY and _suits(op, target, [source]):
            source, offsets = source.spread(offsets.shape), offsets.squeeze()
            for index in np.ndindex(offsets.shape):
                entry = _entry(target, offsets[index])
                self._emit(op, entry, *[entry] * add, source.indexed(index))
        elif target.shape and target.kind in "df" and source.kind in READABLE and not repeats:
            self._emit("scatter" if add else "put", _entry(target, 0), self._stored(offsets), source)
        elif repeats and self._module is not np:
            raise NotReplayable("it assigns to an entry twice in one step", ())
        elif add:
            self._library(lambda target, source: device.add_at(target, key, source), target, source)
        else:
            self._library(lambda target, source: target.__setitem__(key, source), target, source)

    def _call(self, node: Node, function: Any = None) -> None:
        function, converters = function or node.data, [as_recorded(each) for each in node.inputs]
        places = [each.place for each in node.inputs]

        def compute(*arrays: Any) -> Any:
            return function(*[convert(array) for convert, array in zip(converters, arrays, strict=True)])

        if node.type is type(None):
            parts = self._parts[node] = []
            self._library(lambda *arrays: parts.__setitem__(slice(None), compute(*arrays)), *places)
        else:
            self._library(lambda out, *arrays: _fill(out, compute(*arrays)), _own(node), *places)

    def _part(self, node: Node) -> None:
        parts, index = self._parts[node.inputs[0]], node.data
        self._library(lambda out: _fill(out, parts[index]), _own(node))

    def _guard(self, node: Node) -> None:
        (value, expected), flag, blame = (each.place for each in node.inputs), fresh(()), node.data

        def compare(found: Any, wanted: Any) -> None:
            if not (found == wanted).all():
                raise Stale(blame)

        if not _suits("not_equal", fresh((), "?"), [value, expected]):
            return self._library(compare, value, expected)
        differences = fresh(value.shape) if value.shape else flag
        self._emit("not_equal", differences, value, expected)
        if value.shape:
            self._emit("sum", flag, differences)
        return self.guards.append((flag, blame))


def _needed(nodes: list[Node], outputs: Sequence[Node]) -> list[Node]:
    """Without the nodes that nothing depends on. Guards stay, and so do calls: they may draw, raise or change shape."""
    kept = []
    for node in outputs:
        node.last = node
    for node in reversed(nodes):
        if node.last is not None or node.kind in ("guard", "input", "call", "part"):
            kept.append(node)
            for each in node.inputs:
                if each.last is None:
                    each.last = node
    return kept[::-1]


def _own(node: Node) -> Place:
    node.place = place = fresh(node.shape, node.dtype.char, node.order)
    return place


def _entry(array: Place, offset: Any) -> Place:
    return Place(array.block, array.offset + int(offset), (), (), array.kind)


def _suits(op: str, out: Place, args: Sequence[Place]) -> bool:
    """Whether a kernel can do this on these dtypes."""
    if out.kind not in WRITABLE or any(arg.kind not in READABLE for arg in args):
        return False
    return out.kind != "?" or op in TESTS or (op in LOGIC and all(arg.kind == "?" for arg in args))


def _is_spare(before: Node, write: Node) -> bool:
    """Whether a write may change the array that it starts from."""
    alike = (before.dtype, before.shape, before.order) == (write.dtype, write.shape, write.order)
    return alike and before.last is write and before is not write.inputs[0] and before.kind not in ("constant", "input")


def as_recorded(node: Node) -> Callable[[Any], Any]:
    """What turns the array at a node's place into the kind of value that the cell saw."""
    kind, module = node.type, device.MODULES.get(node.type)
    if module is None:
        return lambda array: kind(device.to_host(array)[()])
    return device.to_host if module is np else lambda array: array


def _fill(out: Any, result: Any) -> None:
    if np.shape(result) != out.shape or np.iscomplexobj(result) != (out.dtype.kind == "c"):
        raise Stale(None)
    assign(out, result)


def assign(out: Any, value: Any) -> None:
    """`out[...] = value`, on whichever devices they are."""
    module = device.module_of(out)
    out[...] = device.to_host(value) if module is np else value if np.isscalar(value) else module.asarray(value)
