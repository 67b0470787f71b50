"""Choosing which of a turn's values are saved for its backward pass, and which are computed again there."""

import copy
import math
from collections import Counter
from collections.abc import Collection, Sequence

from diffmagic.compiler.nodes import Node, is_view
from diffmagic.compiler.operations import COSTLY, FORMULAS, WRITABLE

_SAVING = 14  # the cost of storing an entry of an array and loading it much later, in additions
_UNCACHED = 2**17  # entries


def residuals(nodes: Sequence[Node], wanted: Collection[Node], lasting: Collection[Node]) -> list[Node]:
    """What to save, so that the `wanted` nodes can be had. The `lasting` ones, and constants, are there anyway."""
    saved = _chosen(nodes, wanted, lasting, [])
    read: Counter[Node] = Counter()
    for node in saved:
        read.update({node.inputs[0]: node.size} if node.kind == "read" else {})
    whole = [node for node, size in read.items() if size > node.size]  # as for the windows of a stencil
    return _chosen(nodes, wanted, lasting, whole) if whole else saved


def _chosen(
    nodes: Sequence[Node], wanted: Collection[Node], lasting: Collection[Node], saved: list[Node]
) -> list[Node]:
    have = {*lasting, *saved}

    def saving(node: Node) -> float:
        return _SAVING * node.size if node.shape else 1.5

    def computing(node: Node, limit: float) -> float:
        """The cost of computing it again, or something past `limit`."""
        cost = _work(node)
        for each in node.inputs:
            if cost <= limit and each not in have:
                cost += min(saving(each), computing(each, min(limit - cost, saving(each))))
        return cost

    def secure(node: Node) -> None:
        if node not in have:
            if computing(node, saving(node)) <= saving(node):
                for each in node.inputs:
                    secure(each)
            else:
                saved.append(node)
            have.add(node)

    for node in nodes:
        if node in wanted:
            secure(node)
    return saved


def computed_again(nodes: Sequence[Node], start: int, lasting: Collection[Node]) -> list[Node]:
    """The nodes, of which those from `start` on have their own copies of the cheap long maps before that.

    Such a map then stays in registers, and is not stored to be read once more.
    """
    copies: dict[Node, Node] = {}
    for node in nodes[:start]:
        if node.kind == "map" and node.size >= _UNCACHED and _work(node) <= 2 * node.size:
            long = [each for each in node.inputs if each.size == node.size]
            if len(long) <= 1 and all(each in lasting or each.kind == "constant" or each in copies for each in long):
                copies[node] = copy.copy(node)
    for node in (*copies.values(), *nodes[start:]):
        node.inputs = [copies.get(each, each) for each in node.inputs]
    return [*nodes[:start], *copies.values(), *nodes[start:]]


def _work(node: Node) -> float:
    if node.kind == "constant" or (node.kind == "input" and node.data is not None):
        return 0
    if node.kind == "read":
        return 0 if node.data.offsets is None else 4 * node.size
    if node.kind == "product" and is_view(node.inputs, *node.data):
        return 0
    if node.dtype.char not in WRITABLE:
        return math.inf
    if node.kind == "product" and len(node.inputs) == 1:
        return node.inputs[0].size
    if node.kind == "map" and node.data in FORMULAS:
        squares = node.data == "power" and node.inputs[1].kind == "constant" and not node.inputs[1].shape
        return node.size * (2 if squares and node.inputs[1].data == 2 else 10 if node.data in COSTLY else 1)
    return math.inf
