"""Procedures as machine code, and a sequence of their turns as stages: tables of loops, and the calls between them."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from diffmagic.compiler.fusion import fused
from diffmagic.compiler.loops import Loop, Looping, Shared, templates
from diffmagic.compiler.memory import LINE, REGION_BITS, Memory
from diffmagic.compiler.places import Block, Place, Shift
from diffmagic.compiler.rows import grouped
from diffmagic.compiler.statements import Call, Statement
from diffmagic.core import device

Stage = Callable[[], Any]
_STAGE = 2 * 10**8  # operations, after which Python can take an interrupt
_WORTH_THREADS = 600_000  # operations in a stage's shared loops


class Procedure(NamedTuple):
    items: list[Statement | Call]
    visits: int
    guarded: bool = False


class _Part(NamedTuple):
    """A call; or loops in a row, with their entries in a table and what shifts some of those."""

    call: Call | None
    guarded: bool = False
    entries: Sequence[int] = ()
    shifts: Sequence[tuple[int, Shift]] = ()
    work: int = 0
    shared: int = 0


class Code:
    """It opens the `memory`. `check` looks at the guards, and is run before any call that follows one."""

    def __init__(self, memory: Memory, procedures: Sequence[Procedure], check: Stage) -> None:
        self._memory, self._check = memory, check
        looping = Looping(memory.constant(0.0), memory.module is np)
        loops = looping.of([(fused(procedure.items), procedure.visits) for procedure in procedures])
        scratch = [_allocate(items) for items in loops]
        start = memory.reserve(max([size for _, size in scratch], default=0) + LINE)
        for block in itertools.chain(*(blocks for blocks, _ in scratch)):
            block.address += start
        memory.open()
        if memory.module is np:
            from diffmagic.compiler.host import Host as Machine
        else:
            from diffmagic.compiler.cuda import Gpu as Machine  # type: ignore[assignment]

        self._templates = templates(itertools.chain(*loops))
        self._machine = Machine(list(self._templates.values()), memory.arena)
        self._parts: list[_Part] = []
        firsts = [0]
        for procedure, items in zip(procedures, loops, strict=True):
            for is_call, run in itertools.groupby(items, lambda item: type(item) is Call):
                alike: list[Any] = list(run)
                self._parts += map(_Part, alike) if is_call else [self._part(alike, procedure.guarded)]
            firsts.append(len(self._parts))
        self._firsts = np.array(firsts)
        self._measures = np.array([[len(x.entries), x.work, x.shared, x.guarded] for x in self._parts]).reshape(-1, 4)
        self._bases = np.array([0 if flat is None else self._distance(flat) for flat in memory.regions])
        self._movable = np.array([flat is None for flat in memory.regions])
        self._patches: list[tuple[np.ndarray, ...]] = []
        self._arrays: dict[Any, Any] = {}

    def _distance(self, flat: Any) -> int:
        return device.address(flat) - device.address(self._memory.arena)

    def _part(self, items: list[Any], guarded: bool) -> _Part:
        entries: list[int] = []
        shifts: list[tuple[int, Shift]] = []
        work = shared = 0
        for item in items:
            loops: Sequence[Loop] = item.loops if type(item) is Shared else [item]
            template, amount = self._templates[loops[0].kernel], sum([loop.work for loop in loops])
            if type(item) is Shared:
                entries += [self._machine.codes[None], len(loops), 1 + template.count]
                shared += amount
            for loop in loops:
                numbers, moves = loop.numbers(), loop.shifts()
                entries.append(self._machine.codes[template])
                shifts += [(at, s) for at, column in enumerate(template.columns, len(entries)) for s in moves[column]]
                entries += [numbers[column] for column in template.columns]
            work += amount
        return _Part(None, guarded, entries, shifts, work, shared)

    def stages(self, procedures: np.ndarray, visits: np.ndarray) -> list[Stage]:
        """What runs these procedures, one after another, each for one of its turns."""
        counts = np.diff(self._firsts)[procedures]
        parts = np.arange(counts.sum()) + (self._firsts[procedures] - np.cumsum(counts) + counts).repeat(counts)
        visits = visits.repeat(counts)
        totals = np.vstack([np.zeros(4, np.int64), np.cumsum(self._measures[parts], 0, np.int64)])
        table, calls = self._table(parts, visits, totals[:, 0]), np.flatnonzero(np.diff(totals[:, 0]) == 0)
        cuts = np.unique(np.r_[0, calls, calls + 1, 1 + np.flatnonzero(np.diff(totals[:, 1] // _STAGE)), len(parts)])
        stages: list[Stage] = []
        ends = totals[cuts].tolist()
        for at, (start, _, shared, guards), (end, _, more, later) in zip(cuts.tolist(), ends, ends[1:], strict=False):
            if start == end:
                stages.append(self._call(self._parts[parts[at]].call, int(visits[at])))
            else:
                stages.append(self._machine.stage(table[start:end], more - shared >= _WORTH_THREADS))
                stages += [self._check] * (later > guards)
        return stages

    def _table(self, parts: np.ndarray, visits: np.ndarray, starts: np.ndarray) -> np.ndarray:
        table = np.empty(starts[-1], np.int64)
        for number, at in grouped(np.arange(len(parts)), parts):
            part = self._parts[number]
            block = np.tile(np.array(part.entries, np.int64), (len(at), 1))
            for column, shift in part.shifts:
                block[:, column] += shift.distances[visits[at]]
            table[starts[at, None] + np.arange(len(part.entries))] = block
        outside = np.flatnonzero(table >= 1 << REGION_BITS)
        regions, offsets = np.divmod(table[outside], 1 << REGION_BITS)
        table[outside] = self._bases[regions] + offsets
        if (movable := self._movable[regions]).any():
            self._patches.append((table, outside[movable], regions[movable], offsets[movable]))
        return table

    def _call(self, call: Call, visit: int) -> Stage:
        found = [
            (place, place.block.address + place.offset + sum([int(shift.distances[visit]) for shift in place.shift]))
            for place in call.places
        ]
        arrays = [None if self._movable[at >> REGION_BITS] else self._array(place, at) for place, at in found]
        if all(array is not None for array in arrays):
            return functools.partial(call.function, *arrays)
        find, pairs = self._memory.array, list(zip(arrays, found, strict=True))
        return lambda: call.function(*[find(*where) if array is None else array for array, where in pairs])

    def _array(self, place: Place, address: int) -> Any:
        key = address, *place[2:5]
        if key not in self._arrays:
            self._arrays[key] = self._memory.array(place, address)
        return self._arrays[key]

    def bind(self, flats: dict[int, Any]) -> None:
        """Give the regions that are new in each run their arrays."""
        for region, flat in flats.items():
            self._memory.regions[region], self._bases[region] = flat, 0 if flat is None else self._distance(flat)
        for table, entries, regions, offsets in self._patches:
            table[entries] = self._bases[regions] + offsets


def _allocate(items: list[Any]) -> tuple[list[Block], int]:
    """Give an offset to each block that has no address, and return those and their bytes. Room is used again."""
    used = [[place.block for place in item.places if not place.block.lasting] for item in items]
    for position, blocks in enumerate(used):
        for block in blocks:
            block.last = position
    size, placed, free = 0, [], defaultdict[int, list[int]](list)
    for position, blocks in enumerate(used):
        for block in blocks:
            if block.address < 0:
                placed.append(block)
                if block.size > 8 and free[block.size]:
                    block.address = free[block.size].pop()
                else:
                    block.address = size + -size % (8 if block.size <= 8 else 32 if block.size < LINE else LINE)
                    size = block.address + block.size
        for block in blocks:
            if block.size > 8 and block.last == position:
                block.last = -1
                free[block.size].append(block.address)
    return placed, size
