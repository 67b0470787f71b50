"""Gathering statements into groups that can share one loop."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from diffmagic.compiler.operations import FORMULAS
from diffmagic.compiler.places import Block, Place, Shape
from diffmagic.compiler.statements import Call, Statement

_WINDOW = 6  # a statement may join any of this many latest groups
_MOST_PLACES = 16  # of one block in one group
_SHORTEST, _LONGEST = 32, 128  # statements, in a piece of a long group
_CODES = {name: code for code, name in enumerate([*FORMULAS, "sum", "take", "put", "scatter"], 1)}
_ACROSS = ("sum", "put", "scatter", "take")  # these touch other entries than the one that the loop has come to


class _Group:
    def __init__(self, shape: Shape) -> None:
        self.shape, self.position = shape, 0
        self.statements: list[Statement] = []
        self._reads: dict[Block, dict[Place, str]] = {}  # each place, and the operation if it is one of `_ACROSS`
        self._writes: dict[Block, dict[Place, str]] = {}

    def allows(self, statement: Statement) -> bool:
        """Whether doing the statement entry by entry with the others gives what doing it after them would."""
        op, out, args = statement
        if not all(_agree(arg, how, self._writes.get(arg.block)) for arg, how in _uses(op, args)):
            return False
        how = op if op in _ACROSS[:-1] else ""
        return _agree(out, how, self._reads.get(out.block)) and _agree(out, how, self._writes.get(out.block))

    def note(self, statement: Statement) -> None:
        op, out, args = statement
        for arg, how in _uses(op, args):
            self._reads.setdefault(arg.block, {})[arg] = how
        self._writes.setdefault(out.block, {})[out] = op if op in _ACROSS[:-1] else ""


def _uses(op: str, args: tuple[Place, ...]) -> Iterator[tuple[Place, str]]:
    return zip(args, (op if op == "take" else "", "", ""), strict=False)


def _agree(place: Place, how: str, others: dict[Place, str] | None) -> bool:
    if others is None:
        return True
    for other, its in others.items():
        if how in _ACROSS[1:] or its in _ACROSS[1:]:
            if not how == its == "scatter":
                return False
        elif not ((place == other and not how and not its) or place.apart(other)):
            return False
    return len(others) <= _MOST_PLACES


def fused(items: list[Statement | Call]) -> list[list[Statement] | Call]:
    """Groups of statements and the calls between them, in an order that gives the same results."""
    order: list[Any] = []
    floor = 0  # nothing moves ahead of a call
    for item in items:
        if type(item) is Call:
            order.append(item)
            floor = len(order)
            continue
        statement: Any = item
        _, out, args = statement
        block, shape, after = out.block, out.shape, -1
        for earlier in (block.read, block.written, *[arg.block.written for arg in args]):
            if earlier is not None and earlier.position > after:
                after = earlier.position
        first = max(after, floor, len(order) - _WINDOW)
        # An array stays close to where it is used. A scalar goes early, so as not to part two loops.
        for group in reversed(order[first:]) if shape else order[first:]:
            if group.shape == shape and (not shape or group.position > after or group.allows(statement)):
                break
        else:
            group, first = _Group(shape), max(first, after + 1)
            order.insert(first, group)
            for position in range(first, len(order)):
                order[position].position = position
        group.statements.append(statement)
        if shape:
            group.note(statement)
        block.written = group
        for arg in args:
            if arg.block.read is None or arg.block.read.position < group.position:
                arg.block.read = group
    return [piece for item in order for piece in ([item] if type(item) is Call else _pieces(item.statements))]


def _pieces(statements: list[Statement]) -> Iterator[list[Statement]]:
    """Cut where a hash of the nearby operations is least. The turns of a loop are then cut alike, and share code."""
    start = 0
    if len(statements) > _LONGEST:
        codes = np.array([_CODES[statement[0]] for statement in statements])
        hashes = np.convolve(codes, 1009 ** np.arange(16) % 1_000_003, "same") % 65_521
        while len(statements) - start > _LONGEST:
            end = start + _SHORTEST + int(hashes[start + _SHORTEST : start + _LONGEST].argmin())
            yield statements[start:end]
            start = end
    yield statements[start:]
