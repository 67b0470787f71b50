"""What each kind of node comes to, in statements and calls."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from diffmagic.compiler.nodes import Node
from diffmagic.compiler.operations import READABLE, TESTS
from diffmagic.compiler.places import Place, fresh
from diffmagic.compiler.statements import TINY, Statements, suits
from diffmagic.core import device
from diffmagic.core.indexing import is_basic
from diffmagic.core.nests import nested_map
from diffmagic.dispatch.whole import NotReplayable

_SMALL_PRODUCT = 4096  # multiplications; beyond that BLAS is worth its call
_MOST_REUSE = 8  # a larger product that BLAS can't take is a loop if it uses no entry more often than this
_MOST_ROWS = 16  # of a linear system that isn't worth a call of LAPACK
_MOST_COMPARED = 32  # entries, for a maximum to be taken as a chain of comparisons


class Stale(Exception):
    """The recording doesn't hold at these values. The argument is the position of the step to blame, if known."""


class Lowering(Statements):
    def __init__(self, nodes: list[Node], outputs: Sequence[Node], module: Any) -> None:
        super().__init__()
        self._module = module
        self._identities: dict[int, Place] = {}
        self._parts: dict[Node, list[Any]] = {}
        nodes = _needed(nodes, outputs)
        self._overwritten = {node.inputs[1] for node in nodes if node.kind == "write" and len(node.inputs) > 1}
        lower = {kind: getattr(self, f"_{kind}") for kind in {node.kind for node in nodes}}
        for node in nodes:
            lower[node.kind](node)

    def _input(self, node: Node) -> None:
        _own(node)

    def _constant(self, node: Node) -> None:
        node.place = self.stored(node.data if node.shape else node.dtype.type(device.to_host(node.data)), node.order)

    def _map(self, node: Node) -> None:
        name, inputs = node.data[0], node.inputs
        if not node.shape and node.dtype.char == "d":  # the bulk of a long loop, so it is spelled out
            a, b = inputs[0].place, inputs[-1].place
            if a.kind == b.kind == "d" and len(inputs) < 3:
                node.place = fresh(())
                return self.items.append((name, node.place, (a, b) if len(inputs) == 2 else (a,)))
        args = [each.place for each in inputs]
        long = all(arg.kind in "lq" for arg in args) and name in TESTS  # doubles can't tell all of these apart
        if not suits(name, _own(node).kind, args) or long:
            return self._call(node, node.data[1])
        strong = {each.dtype.char for each in inputs if each.type not in (float, int)} - {"?"}
        if strong == {"f"} and node.dtype.char != "d":
            for i, each in enumerate(inputs):
                if each.type in (float, int):  # NumPy takes Python's numbers in the precision of the arrays
                    args[i] = fresh((), "f")
                    self.emit("copy", args[i], each.place)
        return self.emit(name, node.place, *args)

    def _reduction(self, node: Node) -> None:
        (function, name, axis), source = node.data, node.inputs[0].place
        if node.dtype.char not in "df" or source.kind not in READABLE or 0 in source.shape:
            return self._call(node, function)
        ndim, count = len(source.shape), node.inputs[0].size // node.size
        axes = range(ndim) if axis is None or not ndim else normalize_axis_tuple(axis, ndim)
        if name in ("sum", "mean"):
            return self.total(_own(node), source, axes, count if name == "mean" else 1)
        if count > _MOST_COMPARED:
            return self._call(node, function)
        ranges = [range(n) if i in axes else [slice(None)] for i, n in enumerate(source.shape)]
        found = functools.reduce(
            functools.partial(self.computed, f"{name}imum"), map(source.indexed, itertools.product(*ranges))
        )
        return self.emit("copy", _own(node).spread(node.shape), found.spread(found.shape))

    def _product(self, node: Node) -> None:
        """A sum of products, with a letter for each axis as in `einsum`."""
        (function, terms, result), factors = node.data, [each.place for each in node.inputs]
        sizes = dict.fromkeys(result, 1)
        for term, factor in zip(terms, factors, strict=True):
            sizes |= {letter: n for letter, n in zip(term, factor.shape, strict=True) if n != 1}
        volume, largest = math.prod(sizes.values()), max(each.size for each in (node, *node.inputs))
        if node.dtype.char not in "df" or any(factor.kind != node.dtype.char for factor in factors) or not volume:
            return self._call(node, function)
        if volume > _SMALL_PRODUCT and node.shape:
            if function is np.matmul and max(map(len, terms)) <= 2 and volume > node.size:
                return self.call(lambda a, b, out: function(a, b, out=out), *factors, _own(node))
            if volume > _MOST_REUSE * largest:
                return self._call(node, function)
        for i, (term, factor) in enumerate(zip(terms, factors, strict=True)):
            axes = list(zip(term, factor.shape, factor.strides, strict=True))
            strides = [sum(stride for its, n, stride in axes if its == letter and n > 1) for letter in sizes]
            factors[i] = factor._replace(shape=tuple(sizes.values()), strides=tuple(strides))
        products = functools.reduce(functools.partial(self.computed, "multiply"), factors)
        return self.total(_own(node), products, range(len(result), len(sizes)))

    def _solve(self, node: Node) -> None:
        """`solve`, or with one input `inv`."""
        matrix, *right = (each.place for each in node.inputs)
        n, plain = matrix.shape[0], all(place.kind == "d" for place in (matrix, *right))
        if (
            self._module is not np
            or not plain
            or len(matrix.shape) != 2
            or len(node.shape) > 2
            or not 0 < n <= _MOST_ROWS
            or not node.size
        ):
            return self._call(node)
        if not right and n not in self._identities:
            self._identities[n] = self.stored(np.eye(n))
        scratch, node.place = fresh(matrix.shape), fresh(node.shape)
        self.copy(scratch, matrix)
        self.copy(node.place, right[0] if right else self._identities[n])
        return self.call(None, scratch, node.place._replace(shape=(n, node.size // n)))

    def _read(self, node: Node) -> None:
        (path, key), source = node.data, node.inputs[0]
        found = source.place.followed(path)
        if key is not None and not is_basic(key):
            return self._take(_own(node), found, key)
        found = found if key is None else found.indexed(key)
        if source in self._overwritten or node in self._overwritten:
            return self.copy(_own(node), found)
        node.place = found
        return None

    def _take(self, out: Place, source: Place, key: Any) -> None:
        if not source.shape or not suits("copy", out.kind, [source]):
            return self.call(lambda out, source: out.__setitem__(..., source[key]), out, source)
        offsets = source.offsets(nested_map(device.to_host, key))
        if offsets.size > TINY:
            return self.emit("take", out, *self.indirect(source, offsets))
        for index in np.ndindex(offsets.shape):
            self.emit("copy", out.indexed(index), _entry(source, offsets[index]))
        return None

    def _write(self, node: Node) -> None:
        (path, key, add), (value, *before) = node.data, node.inputs
        if before and _is_spare(before[0], node):
            node.place = before[0].place
        elif before:
            self.copy(_own(node), before[0].place)
        target, source = (node.place or _own(node)).followed(path), value.place
        if not is_basic(key):
            return self._put(target, key, source, add)
        target = target.indexed(key)
        if not add:
            return self.copy(target, source)
        if suits("add", target.kind, [target, source]):
            return self.emit("add", target, target, source)
        return self.call(lambda target, source: target.__iadd__(source), target, source)

    def _put(self, target: Place, key: Any, source: Place, add: bool) -> None:
        offsets = target.offsets(nested_map(device.to_host, key))
        repeats = not add and len(np.unique(offsets)) < offsets.size  # then the order matters
        op = "add" if add else "copy"
        if target.shape and offsets.size <= TINY and suits(op, target.kind, [source]):
            source, offsets = source.spread(offsets.shape), offsets.squeeze()
            for index in np.ndindex(offsets.shape):
                entry = _entry(target, offsets[index])
                self.emit(op, entry, *[entry] * add, source.indexed(index))
        elif target.shape and target.kind in "df" and source.kind in READABLE and not repeats:
            self.emit("scatter" if add else "put", *self.indirect(target, offsets), source)
        elif repeats and self._module is not np:
            raise NotReplayable("it assigns to an entry twice in one step", ())
        elif add:
            self.call(lambda target, source: device.add_at(target, key, source), target, source)
        else:
            self.call(lambda target, source: target.__setitem__(key, source), target, source)

    def _call(self, node: Node, function: Any = None) -> None:
        function, converters = function or node.data, [as_recorded(each) for each in node.inputs]
        places = [each.place for each in node.inputs]

        def compute(*arrays: Any) -> Any:
            return function(*[convert(array) for convert, array in zip(converters, arrays, strict=True)])

        if node.type is type(None):
            parts = self._parts[node] = []
            self.call(lambda *arrays: parts.__setitem__(slice(None), compute(*arrays)), *places)
        else:
            self.call(lambda out, *arrays: _fill(out, compute(*arrays)), _own(node), *places)

    def _part(self, node: Node) -> None:
        parts, index = self._parts[node.inputs[0]], node.data
        self.call(lambda out: _fill(out, parts[index]), _own(node))

    def _guard(self, node: Node) -> None:
        (value, expected), flag, blame = (each.place for each in node.inputs), fresh(()), node.data

        def compare(found: Any, wanted: Any) -> None:
            if not (found == wanted).all():
                raise Stale(blame)

        long = value.kind in "lq" and np.max(np.abs(device.to_host(node.inputs[1].data)), initial=0) >= 2**53
        if not suits("not_equal", "?", [value, expected]) or long:
            return self.call(compare, value, expected)
        differences = fresh(value.shape) if value.shape else flag
        self.emit("not_equal", differences, value, expected)
        if value.shape:
            self.emit("sum", flag, differences)
        return self.guards.append((flag, blame))


def _needed(nodes: list[Node], outputs: Sequence[Node]) -> list[Node]:
    """Without the nodes that nothing depends on. Guards stay, and so do calls: they may draw, raise or change shape."""
    kept = []
    for node in outputs:
        node.last = node
    for node in reversed(nodes):
        if node.last is not None or node.kind in ("guard", "input", "call", "part", "solve"):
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
