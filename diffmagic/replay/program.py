"""Nodes as something to run: stretches of interpreter instructions, chains, and calls of NumPy for the rest."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.indexing import is_basic
from diffmagic.core.layout import Layout, lay
from diffmagic.core.whole import NotReplayable
from diffmagic.replay import interpreter
from diffmagic.replay.blocks import LONG, summed_axes
from diffmagic.replay.codes import ARRAY, CODES, GUARD, LOGICAL, MULTIPLY_ADD, ON_TRUTHS
from diffmagic.replay.nodes import Node
from diffmagic.replay.schedule import Memory, chained, needed

_MOST_SLICES = 32  # an array of more than two axes takes an instruction for each slice


class Stale(Exception):
    """The recording doesn't hold at these values. The argument is the position of the step to blame, if known."""


class Program:
    def __init__(self, nodes: list[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        order = chained(needed(nodes, outputs))
        self._memory = Memory(order, outputs)
        if self._memory.size >= 2**31 - 2:
            raise NotReplayable("it needs too much memory", ())
        self._arena = np.zeros(self._memory.size + 2)
        self._arena[-1], self._start = 1.0, device.address(self._arena)
        self._zero, self._one = self._arena[-2, ...], self._arena[-1, ...]
        self._stages: list[Callable[[], None]] = []
        self._code: list[int] = []
        self._guards: dict[int, Any] = {}
        for item in order:
            getattr(self, f"_{item.kind}")(item)
        self._flush()
        self._inputs, self._outputs = list(map(self._array, inputs)), list(map(self._getter, outputs))

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        """The outputs, which the next call overwrites."""
        for place, value in zip(self._inputs, values, strict=True):
            place[...] = value
        with np.errstate(all="ignore"):
            for stage in self._stages:
                stage()
        return [get() for get in self._outputs]

    def _array(self, node: Node) -> Any:
        if node.array is None:
            flat = self._arena[node.at : node.at + node.size] if node.at >= 0 else np.zeros(node.size, node.dtype)
            if node.order is None:
                node.array = flat.reshape(node.shape)
            else:
                node.array = flat.reshape([node.shape[i] for i in node.order]).transpose(np.argsort(node.order))
        return node.array

    def _getter(self, node: Node) -> Callable[[], Any]:
        """What gives the node's value in the type that the cell saw."""
        array, kind, dtype = self._array(node), node.type, node.dtype
        if kind is not np.ndarray:
            return lambda: kind(array[()])
        return (lambda: array) if array.dtype == dtype else lambda: array.astype(dtype)

    def _later(self, stage: Callable[[], Any]) -> None:
        self._flush()
        self._stages.append(stage)

    def _flush(self) -> None:
        if self._code:
            code, guards, arena = np.array(self._code, np.int32), self._guards, self._arena
            self._code, self._guards = [], {}

            def stage() -> None:
                if (failed := interpreter.run(arena, code)) >= 0:
                    raise Stale(guards[failed])

            self._stages.append(stage)

    def _emit(self, code: int, *arrays: Any) -> bool:
        """One operation over broadcast arrays, of which the first is written. False if the interpreter doesn't suit."""
        shape = arrays[0].shape
        if any(array.shape and array.shape != shape for array in arrays):
            shape = np.broadcast_shapes(*(array.shape for array in arrays))
        if math.prod(shape) >= LONG or any(array.base is not self._arena for array in arrays):
            return False
        starts = [(device.address(array) - self._start) // 8 for array in arrays]
        steps = [
            [0] * (len(shape) - a.ndim) + [s // 8 if n > 1 else 0 for s, n in zip(a.strides, a.shape, strict=True)]
            for a in arrays
        ]
        axes: list[tuple[int, tuple[int, ...]]] = []
        for n, strides in zip(shape, zip(*steps, strict=True), strict=True):
            if n != 1 and axes and all(a == b * n for a, b in zip(axes[-1][1], strides, strict=True)):
                axes[-1] = (axes[-1][0] * n, strides)
            elif n != 1:
                axes.append((n, strides))
        axes.sort(key=lambda axis: (axis[0], not axis[1][0]))  # the longest goes innermost
        *outer, (rows, down), (columns, across) = [(1, (0,) * len(arrays))] * max(2 - len(axes), 0) + axes
        if math.prod(n for n, _ in outer) > _MOST_SLICES:
            return False
        for index in itertools.product(*(range(n) for n, _ in outer)):
            self._code += (ARRAY + code, rows, columns)
            for k in (0, 1, min(2, len(arrays) - 1), len(arrays) - 1):
                self._code += (
                    starts[k] + sum(i * s[k] for i, (_, s) in zip(index, outer, strict=True)),
                    down[k],
                    across[k],
                )
        return True

    def _copy(self, target: Any, source: Any) -> None:
        if source.ndim > target.ndim or not self._emit(CODES["copy"], target, source):
            self._later(functools.partial(target.__setitem__, ..., source))

    def _input(self, node: Node) -> None:
        self._array(node)

    def _constant(self, node: Node) -> None:
        if not node.shape and node.at >= 0:
            self._arena[node.at] = node.data
        elif node.at < 0:
            node.array = np.array(node.data, order="K")
        elif all(node.data.strides) or not node.size:
            self._array(node)[...] = node.data
        else:
            once = node.data[tuple(slice(None if stride else 1) for stride in node.data.strides)]
            self._arena[node.at : node.at + once.size] = once.ravel()
            node.array = device.strided(self._arena, node.at, node.shape, _broadcast_strides(once))
        node.data = None

    def _map(self, node: Node) -> None:
        name, inputs = node.data[0], node.inputs
        truths = node.dtype.char == "?" and name in ON_TRUTHS
        if name in LOGICAL or name == "copy":
            truths = truths and all(each.dtype.char == "?" for each in inputs)
        if truths or node.dtype.char == "d":
            a, b = inputs[0].at, inputs[-1].at
            if not node.shape and len(inputs) < 3 and a >= 0 and b >= 0:
                self._code += (CODES[name], node.at, a, b)
                return
            if self._emit(CODES[name], self._array(node), *map(self._array, inputs)):
                return
        self._call(node, node.data[1])

    def _sum(self, node: Node) -> None:
        source, out = self._array(node.inputs[0]), self._array(node)
        if node.dtype.char == "d" and source.base is self._arena and 0 < source.size < LONG and source.ndim <= 2:
            out = np.expand_dims(out, summed_axes(node)) if out.ndim < source.ndim else out
            if not node.data[2]:
                self._copy(out, self._zero)
                self._emit(MULTIPLY_ADD, out, source, self._one)
                return
        self._call(node, node.data[0])

    def _matmul(self, node: Node) -> None:
        out, a, b = map(self._array, (node, *node.inputs))
        if any(each.dtype.char != "d" for each in (node, *node.inputs)):
            return self._call(node)
        left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
        if not 0 < left.size * right.shape[1] < LONG // 4:
            return self._later(functools.partial(np.matmul, a, b, out))
        wide = out[None] if a.ndim == 1 else out
        self._copy(out, self._zero)
        if not self._emit(
            MULTIPLY_ADD, (wide[:, None] if b.ndim == 1 else wide)[:, None], left[:, :, None], right[None]
        ):
            self._call(node)
        return None

    def _follow(self, node: Node, path: Sequence[Any]) -> Any:
        """A path, followed from a node's own place."""
        array = self._array(node)
        for key in path:
            if type(key) is not Layout:
                array = array[key]
                continue
            ours = Layout(array, array)
            offset, strides = (key.offset, key.strides) if ours.root == key.root else _relaid(key, ours)
            start = (device.address(array) - device.address(device.owner(array))) // array.itemsize - ours.root[0]
            array = lay(device.owner(array).ravel("K"), start + offset, key.shape, strides, key.part)
        return array

    def _view(self, node: Node) -> None:
        found = self._follow(node.inputs[0], node.data[0])
        if node in self._memory.aliases:
            node.array = found
            node.at = (device.address(found) - self._start) // 8 if found.base is self._arena else -1
        else:
            self._copy(self._array(node), found)

    def _read(self, node: Node) -> None:
        (path, key), source = node.data, node.inputs[0]
        if (
            type(key) is int
            and not path
            and len(source.shape) == 1
            and source.kind != "view"
            and source.kind != "constant"
            and min(source.at, node.at) >= 0
        ):
            self._code += (CODES["copy"], node.at, source.at + key % source.size, 0)
        elif is_basic(key):
            self._copy(self._array(node), self._follow(source, path)[_as_view(key)])
        else:
            out, found = self._array(node), self._follow(source, path)
            self._later(lambda: out.__setitem__(..., found[key]))

    def _write(self, node: Node) -> None:
        (path, key, add), value = node.data, node.inputs[0]
        if node in self._memory.in_place:
            node.array = self._array(node.inputs[1])
        elif len(node.inputs) > 1:
            self._copy(self._array(node), self._array(node.inputs[1]))
        target, get = self._follow(node, path), self._getter(value)
        if target.dtype != node.dtype and node.dtype.char in "?lq":  # it is kept as doubles, but must round as itself
            return self._later(
                lambda: target.__setitem__(key, np.asarray(get() + (target[key] if add else 0)).astype(node.dtype))
            )
        if not is_basic(key):
            return self._later(lambda: np.add.at(target, key, get()) if add else target.__setitem__(key, get()))
        target, source = target[_as_view(key)], self._array(value)
        if not add:
            self._copy(target, source)
        elif source.ndim > target.ndim or not self._emit(CODES["add"], target, target, source):
            self._later(functools.partial(np.add, target, source, target))
        return None

    def _call(self, node: Node, function: Any = None) -> None:
        function, getters = function or node.data, list(map(self._getter, node.inputs))
        out, shape, several = self._array(node), node.shape, node.type is type(None)

        def stage() -> None:
            result = function(*[get() for get in getters])
            if several:
                out[()] = _Parts(result)
            elif np.shape(result) != shape or np.iscomplexobj(result) != (out.dtype.kind == "c"):
                raise Stale(None)
            else:
                out[...] = result

        self._later(stage)

    def _part(self, node: Node) -> None:
        index = node.data
        holder = self._array(node.inputs[0])
        node.inputs = ()
        self._call(node, lambda: holder[()].parts[index])

    def _guard(self, node: Node) -> None:
        value, expected = node.inputs
        if not value.shape and min(value.at, expected.at) >= 0:
            self._guards[len(self._code)] = node.step
            self._code += (GUARD, 0, value.at, expected.at)
            return
        found, wanted, step = self._array(value), self._array(expected), node.step

        def stage() -> None:
            if not np.array_equal(found, wanted):
                raise Stale(step)

        self._later(stage)

    def _chain(self, chain: Any) -> None:
        def place(node: Node) -> Any:
            return self._array(node) if node not in chain.nodes or node in self._memory.stored else None

        self._later(chain.build(place))


class _Parts:
    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts


def _relaid(view: Layout, ours: Layout) -> tuple[int, tuple[int, ...]]:
    """A view's offset and strides in a root that is arranged differently from the one that it was made from."""
    places = np.zeros(view.length, np.intp)
    lay(places, *view.root)[...] = lay(np.arange(ours.length), *ours.root)
    found = lay(places, view.offset, view.shape, view.strides)
    if not found.size:
        return 0, view.strides
    offset = int(found.flat[0])
    strides = tuple(int(found.take(1, axis).flat[0]) - offset if n > 1 else 0 for axis, n in enumerate(view.shape))
    if not np.array_equal(
        found, offset + sum(s * i for s, i in zip(strides, np.indices(view.shape, sparse=True), strict=True))
    ):
        raise NotReplayable("it reshapes an array with gaps", ())
    return offset, strides


def _as_view(key: Any) -> Any:
    keys = key if type(key) is tuple else (key,)
    return keys if any(each is ... for each in keys) else (*keys, ...)


def _broadcast_strides(array: Any) -> tuple[int, ...]:
    return tuple(0 if n == 1 else math.prod(array.shape[i + 1 :]) for i, n in enumerate(array.shape))
