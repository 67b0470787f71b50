"""Ordering nodes, and finding each a place in memory."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from diffmagic.replay.blocks import LONG, Chain
from diffmagic.replay.nodes import Node


def needed(nodes: list[Node], outputs: Iterable[Node]) -> list[Node]:
    """Without the nodes that nothing depends on. Guards stay, and so do calls: they may draw, raise or change shape."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if node in wanted or node.kind in ("guard", "input", "call", "part"):
            wanted.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def chained(nodes: list[Node]) -> list[Any]:
    """The nodes in an order that lets long elementwise steps run together as chains."""
    order: list[Any] = []
    chain: Chain | None = None
    waiting: dict[Node, None] = {}  # these need the open chain's results
    for node in nodes:
        if chain is None and node.size < LONG and node.kind != "sum":
            order.append(node)
            continue
        late = chain is not None and any(each in waiting for each in node.inputs)
        if chain is not None and not late and chain.accepts(node):
            chain.add(node)
        elif (rows := Chain.rows_of(node)) is not None:
            order += [] if chain is None else [chain, *waiting]
            chain, waiting = Chain(rows), {}
            chain.add(node)
        elif late or (chain is not None and any(each in chain.nodes for each in node.inputs)):
            waiting[node] = None
        else:
            order.append(node)
    return order + ([] if chain is None else [chain, *waiting])


def in_arena(node: Node) -> bool:
    """Doubles live there, and so do short arrays of truth values and whole numbers on their own, as doubles."""
    char = node.dtype.char
    return char == "d" or (char == "?" and node.size < LONG) or (char in "lq" and not node.shape)


class Memory:
    """Gives out places in the arena, and takes each back after its last use."""

    def __init__(self, order: list[Any], outputs: Iterable[Node]) -> None:
        self.size = 0
        self.stored: set[Node] = set()  # of the nodes in chains, those that are needed outside
        self.in_place: set[Node] = set()  # the writes that may change the array that they start from
        self.aliases: set[Node] = set()  # the views that need no copy
        overwritten = {node.inputs[1] for node in order if node.kind == "write" and len(node.inputs) > 1}
        for position, node in enumerate(order):
            for each in node.inputs:
                each.last = position
            if node.kind == "view" and node.inputs[0] not in overwritten and node not in overwritten:
                self.aliases.add(node)
        for node in outputs:
            node.last = len(order)
        for node in reversed(order):
            if node in self.aliases or node.kind == "part":
                node.inputs[0].last = max(node.inputs[0].last, node.last)
        self._place(order)

    def _place(self, order: list[Any]) -> None:
        free: dict[int, list[int]] = defaultdict(list)
        due: dict[int, list[Node]] = defaultdict(list)
        for position, item in enumerate(order):
            if item.kind == "chain":
                nodes = [node for node in item.nodes if node.last >= 0 or node in item.totals]
                self.stored.update(nodes)
            else:
                nodes = [] if item in self.aliases or item.kind == "guard" else [item]
            for node in nodes:
                if node.kind == "write" and len(node.inputs) > 1:
                    value, before = node.inputs
                    if (
                        before.last == position
                        and value is not before
                        and before.kind not in ("constant", "input")
                        and before not in self.aliases
                        and _same_order(node, before)
                    ):
                        self.in_place.add(node)
                        node.at, before.last = before.at, -2
                        due[max(node.last, position)].append(node)
                        continue
                if in_arena(node):
                    size = _compact_size(node)
                    lasting = node.kind in ("constant", "input")
                    if free[size] and not lasting:
                        node.at = free[size].pop()
                    else:
                        node.at, self.size = self.size, self.size + size
                    if not lasting:
                        due[max(node.last, position)].append(node)
            for node in due.pop(position, ()):
                if node.at >= 0 and node.last != -2:
                    free[node.size].append(node.at)


def _same_order(a: Node, b: Node) -> bool:
    return a.dtype == b.dtype and a.shape == b.shape and np.array_equal(a.order, b.order)


def _compact_size(node: Node) -> int:
    """A constant that was broadcast is stored once."""
    if node.kind != "constant" or not node.shape:
        return int(node.size)
    return math.prod(n if stride else min(n, 1) for n, stride in zip(node.shape, node.data.strides, strict=True))
