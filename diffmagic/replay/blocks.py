"""Chains of elementwise steps and sums over long arrays, run a cache-sized block of rows at a time on all cores."""

import concurrent.futures
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from diffmagic.core.layout import Layout
from diffmagic.replay.nodes import Node

LONG = 8192  # entries
_BLOCK = 32768
_BLOCKS_PER_THREAD = 4  # fewer are not worth waking a thread for
_NARROW = 4  # NumPy is slow along a last axis this short, so a block keeps it first


@functools.cache
def _pool() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(thread_name_prefix="diffmagic")


def summed_axes(node: Node) -> tuple[int, ...]:
    ndim, axis = len(node.inputs[0].shape), node.data[1]
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim) if ndim else ()


def _new_axes(node: Node) -> tuple[Any, ...] | None:
    """For a view that only adds or repeats axes after the first, the index that adds them."""
    base, path = node.inputs[0], node.data[0]
    if len(path) != 1 or type(path[0]) is not Layout or path[0].offset or path[0].part:
        return None
    axes = [axis for axis in zip(base.shape, path[0].root[2], strict=True) if axis[0] > 1]
    view = list(zip(node.shape, path[0].strides, strict=True))
    return (
        tuple(slice(None) if s else None for _, s in view) if [a for a in view if a[1]] == axes and view[0][1] else None
    )


class Chain:
    """Nodes that share their first axis. A sum over that axis is only known when the chain is done."""

    kind = "chain"

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.nodes: dict[Node, None] = {}
        self.totals: set[Node] = set()
        self.inputs: list[Node] = []

    @staticmethod
    def rows_of(node: Node) -> int | None:
        """The length of the first axis, if the node can start a chain."""
        source = node.inputs[0] if node.kind == "sum" else node
        fits = node.kind in ("map", "sum") and source.size >= LONG and source.shape[0] >= 8
        return (
            source.shape[0]
            if fits
            and all(each.dtype.char in "df?" or not each.shape for each in (node, *node.inputs))
            and node.dtype.char in "df?"
            else None
        )

    def accepts(self, node: Node) -> bool:
        inside = [each for each in node.inputs if each in self.nodes]
        if any(each in self.totals for each in inside):
            return False
        if node.kind == "view":
            return bool(inside) and _new_axes(node) is not None
        if node.kind == "map" and any(len(each.shape) != len(node.shape) for each in inside):
            return False
        return self.rows_of(node) == self.rows

    def add(self, node: Node) -> None:
        self.inputs += [each for each in node.inputs if each not in self.nodes]
        self.nodes[node] = None
        if node.kind == "sum" and 0 in summed_axes(node):
            self.totals.add(node)

    def build(self, value_of: Callable[[Node], Any]) -> Callable[[], None]:
        """`value_of` gives a node's place outside the chain, or None for one that is only needed inside."""
        widest = max(
            each.size for node in self.nodes for each in (node, *node.inputs) if each.shape[:1] == (self.rows,)
        )
        height = max(1, _BLOCK * self.rows // widest)
        starts = range(0, self.rows, height)
        partial = {node: np.zeros((len(starts), *node.shape), node.dtype) for node in self.totals}
        lanes = []
        for numbers in np.array_split(
            range(len(starts)), min(os.cpu_count() or 1, 8, len(starts) // _BLOCKS_PER_THREAD or 1)
        ):
            scratch: dict[Any, Any] = {}
            blocks = [(n, slice(starts[n], min(starts[n] + height, self.rows))) for n in numbers]
            lanes.append([call for n, rows in blocks for call in self._block(n, rows, value_of, scratch, partial)])
        totals = [(value_of(node), parts, node) for node, parts in partial.items()]

        def lane(calls: list[Any]) -> None:
            with np.errstate(all="ignore"):
                for call in calls:
                    call()

        def run() -> None:
            others = [_pool().submit(lane, calls) for calls in lanes[1:]]
            try:
                lane(lanes[0])
            finally:
                for other in others:
                    other.result()
            for out, parts, node in totals:
                out[...] = parts.sum(0) * (node.size / node.inputs[0].size if node.data[2] else 1)

        return run

    def _block(self, number: int, rows: slice, value_of: Any, scratch: dict[Any, Any], partial: Any) -> list[Any]:
        here: dict[Node, Any] = {}
        calls: list[Any] = []
        roots = {node: node for node in self.nodes}
        for node in self.nodes:
            roots[node] = roots[node.inputs[0]] if node.kind == "view" else node
        last = {roots.get(each, each): node for node in self.nodes for each in node.inputs}
        free: list[Any] = []
        held: dict[Node, Any] = {}
        for node in self.nodes:
            ndim = len((node.inputs[0] if node.kind == "sum" else node).shape)
            inputs = [here[each] if each in here else _rows(value_of(each), ndim, rows) for each in node.inputs]
            shape = (rows.stop - rows.start, *node.shape[1:])
            if node.kind == "view":
                base = inputs[0].reshape([shape[0], *(n for n in inputs[0].shape[1:] if n > 1)])
                here[node] = np.broadcast_to(base[_new_axes(node)], shape)
            elif node in self.totals:
                calls.append(_sum(inputs[0], summed_axes(node), partial[node][number, ...]))
            else:
                kind = (shape, node.dtype)
                key = next((k for k in free if k[0] == kind), (kind, len(held)))
                free = [k for k in free if k != key]
                if key not in scratch:
                    scratch[key] = _scratch(shape, node.dtype)
                held[node], here[node] = key, scratch[key]
                calls += _calls(node, inputs, here[node])
            if node not in self.totals and (outside := value_of(node)) is not None:
                calls.append(functools.partial(np.copyto, outside[rows], here[node]))
            free += [
                held[root] for root in {roots.get(each) for each in node.inputs} if root in held and last[root] is node
            ]
        return calls


def _rows(array: Any, ndim: int, rows: slice) -> Any:
    return array[rows] if np.ndim(array) == ndim and array.shape[0] > 1 else array


def _is_narrow(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and shape[-1] <= _NARROW


def _scratch(shape: tuple[int, ...], dtype: Any) -> Any:
    return (
        np.moveaxis(np.empty((shape[-1], *shape[:-1]), dtype), 0, -1) if _is_narrow(shape) else np.empty(shape, dtype)
    )


def _sum(array: Any, axes: tuple[int, ...], out: Any) -> Any:
    out = np.expand_dims(out, axes) if out.ndim < array.ndim else out
    if _is_narrow(array.shape) and array.ndim - 1 not in axes:
        calls = [_sum(array[..., i], axes, out[..., i]) for i in range(array.shape[-1])]
        return lambda: [call() for call in calls]
    return functools.partial(np.add.reduce, array, axes, None, out, True)


def _calls(node: Node, inputs: list[Any], out: Any) -> list[Any]:
    if node.kind == "sum":
        scale = [functools.partial(np.multiply, out, node.size / node.inputs[0].size, out)] if node.data[2] else []
        return [_sum(inputs[0], summed_axes(node), out), *scale]
    if _is_narrow(out.shape):
        inputs, out = [np.moveaxis(np.broadcast_to(x, out.shape), -1, 0) for x in inputs], np.moveaxis(out, -1, 0)
    name = node.data[0]
    if name == "copy":
        return [functools.partial(np.copyto, out, inputs[0], "unsafe")]
    if name == "where":
        return [lambda: np.copyto(out, np.where(*inputs), "unsafe")]
    return [functools.partial(getattr(np, name), *inputs, out=out, order="C", casting="unsafe")]
