"""Nodes as something to run: one piece of memory, and stages that are kernels or calls of the array library."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from diffmagic.compiler.fusion import fused
from diffmagic.compiler.loops import Loop, Looping, templates
from diffmagic.compiler.lowering import Lowering, Stale, as_recorded, assign
from diffmagic.compiler.nodes import Node
from diffmagic.compiler.places import ITEM_SIZES, Block, Place
from diffmagic.compiler.statements import Call
from diffmagic.core import device

_LINE = 64  # bytes: arrays start on a cache line


class Program:
    """If any of its values is on the GPU, it keeps them all there."""

    def __init__(self, nodes: list[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        modules = {device.MODULES.get(kind, np) for kind in {node.type for node in nodes}} - {np}
        self._module = module = modules.pop() if modules else np
        lowering = Lowering(nodes, outputs, module)
        zero, self._blames = lowering.number(0.0), [blame for _, blame in lowering.guards]
        kept = [place for place, _ in (*lowering.guards, *lowering.constants)] + [n.place for n in (*inputs, *outputs)]
        for place in kept:
            place.block.lasting = True
        items = Looping(zero, module is np).of(fused(lowering.items))
        size = _allocate([place.block for place in kept], items)
        spacious = module.zeros(size + _LINE, np.uint8)
        self._memory = spacious[-device.address(spacious) % _LINE :][:size]
        self._fill(lowering.constants)
        self._stages = self._staged(items)
        self._inputs = [self._array(node.place) for node in inputs]
        self._outputs = [(as_recorded(node), self._array(node.place)) for node in outputs]

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        """The outputs, which the next call overwrites."""
        for place, value in zip(self._inputs, values, strict=True):
            assign(place, value)
        with np.errstate(all="ignore"):
            for stage in self._stages:
                stage()
        return [convert(array) for convert, array in self._outputs]

    def _array(self, place: Place) -> Any:
        size = ITEM_SIZES[place.kind]
        start = 0 if 0 in place.shape else (place.block.address + place.offset) // size
        return device.strided(
            self._memory.view(place.kind), start, place.shape, tuple(s // size for s in place.strides)
        )

    def _fill(self, constants: list[tuple[Place, Any]]) -> None:
        numbers = {p.block.address // 8: value for p, value in constants if not p.shape and p.kind == "d"}
        self._memory.view("d")[self._module.array(list(numbers))] = self._module.array(list(numbers.values()))
        for place, value in constants:
            if place.shape or place.kind != "d":
                assign(self._array(place), value)

    def _staged(self, items: list[Any]) -> list[Callable[[], Any]]:
        if self._module is np:
            from diffmagic.compiler.host import Host as Machine
        else:
            from diffmagic.compiler.cuda import Gpu as Machine  # type: ignore[assignment]

        used = templates(items)
        self._machine = machine = Machine(list(dict.fromkeys(itertools.chain(*used))), self._memory)
        stages: list[Callable[[], Any]] = []
        checked = 0
        for native, run in itertools.groupby(zip(items, used, strict=True), lambda pair: _is_native(pair[0])):
            if native:
                stages.append(machine.in_order(list(run)))
            for item, its in () if native else run:
                if type(item) is Call:
                    stages += self._check(checked, checked := item.guards)
                    stages.append(functools.partial(item.function, *map(self._array, item.places)))
                else:
                    stages.append(machine.together(item.loops, its))
        return stages + self._check(checked, len(self._blames))

    def _check(self, start: int, end: int) -> list[Callable[[], None]]:
        """The stage that looks at some guards. Their numbers are at the start of the memory."""
        flags, blames = self._memory.view("d")[start:end], self._blames

        def check() -> None:
            if flags.any():
                raise Stale(blames[start + int((flags != 0).argmax())])

        return [check] if start < end else []


def _is_native(item: Any) -> bool:
    return type(item) is Loop or (type(item) is Call and item.function is None)


def _allocate(lasting: list[Block], items: list[Any]) -> int:
    """Give each block an address, and return the size of the memory. An array's room is used again after it."""
    size = 0
    free: dict[int, list[int]] = defaultdict(list)

    def place(block: Block) -> None:
        nonlocal size
        if block.size > 8 and free[block.size]:
            block.address = free[block.size].pop()
        else:
            block.address = size + -size % (8 if block.size <= 8 else 32 if block.size < _LINE else _LINE)
            size = block.address + block.size

    for block in lasting:
        if block.address < 0:
            place(block)
    blocks = [[each.block for each in item.places] for item in items]
    for position, used in enumerate(blocks):
        for block in used:
            block.last = position
    for position, used in enumerate(blocks):
        for block in used:
            if block.address < 0:
                place(block)
        for block in used:
            if block.size > 8 and block.last == position and not block.lasting:
                block.last = -1
                free[block.size].append(block.address)
    return size + -size % _LINE
