"""Addresses for the values that pass from one turn to another, and for their derivatives."""

import heapq
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from diffmagic.compiler.memory import LINE, Memory
from diffmagic.compiler.nodes import as_constant
from diffmagic.compiler.places import is_packed
from diffmagic.compiler.turns import Turns
from diffmagic.core import limits
from diffmagic.core.forms import blank
from diffmagic.dispatch.whole import NotReplayable

_SMALL = 32  # bytes of a value that has a place to itself, whatever it is
_OFTEN = 3  # turns that use an array, for it to be kept until the backward pass
_MOVABLE = 2**18  # bytes of an input that is used where it lies, and whose gradient is made anew in each run


class Storage:
    """`values` and `derivatives` have an address for each row that a later turn uses.

    A `lasting` value is still there in the backward pass. The room of any other is used again. A row that `takes`
    another, which is else -1, is that array after some writes, and has its address.
    """

    def __init__(self, turns: Turns, memory: Memory, inputs: Collection[int]) -> None:
        rows, self._turns = turns.rows, turns
        size, exported = rows.tape.size, (turns.last >= 0) & ~rows.sources
        uses = np.bincount(turns.imported, minlength=size)
        whole = np.unique(turns.pair[~rows.accesses[rows.users[turns.crossing]]])
        self.takes = self._taken(exported, np.bincount(turns.imported[whole], minlength=size) >= _OFTEN)
        final = exported.copy()
        final[self.takes[self.takes >= 0]] = False
        often = np.flatnonzero(final & (uses >= _OFTEN) & (rows.bytes > _SMALL))
        often = often[np.argsort(-uses[often], kind="stable")]
        self.lasting = rows.sources | exported & ((rows.bytes <= _SMALL) | (turns.last == turns.count))
        self.lasting[often[np.cumsum(rows.bytes[often]) <= limits.budget() // 4]] = True

        finals, first = np.flatnonzero(final), _followed(np.where(self.takes < 0, np.arange(size), self.takes))
        offsets, total = self._placed(finals, first[finals])
        self.values = offsets[first] + memory.reserve(total)
        self.derivatives = offsets[first] + memory.reserve(total if rows.moving.any() else 0)
        changing = finals[~self.lasting[finals] | (self.takes[finals] >= 0)]
        ends = np.where(self.lasting[changing], turns.of[changing], turns.last[changing])
        self._spans = turns.of[first[changing]], ends, changing
        self._place_sources(memory, inputs)

    def _taken(self, exported: np.ndarray, spared: np.ndarray) -> np.ndarray:
        turns, rows = self._turns, self._turns.rows
        before = np.where(rows.writes & rows.needed & (rows.form[rows.lefts] == rows.form), rows.lefts, -1)
        inside = (before >= 0) & (turns.of[before] == turns.of)
        found = before[_followed(np.where(inside, before, np.arange(len(before))))]
        free = exported[found] & (turns.last[found] == turns.of) & ~spared[found]
        takers = np.flatnonzero(exported & (found >= 0) & free & (rows.bytes > _SMALL) & (turns.last < turns.count))
        takers = takers[np.unique(found[takers], return_index=True)[1]]
        takes = np.full(len(before), -1)
        takes[takers] = found[takers]
        return takes

    def _placed(self, finals: np.ndarray, firsts: np.ndarray) -> tuple[np.ndarray, int]:
        """An offset for the first version of each array, and the bytes of them all."""
        turns, sizes = self._turns, self._turns.rows.bytes
        offsets, total = np.zeros(len(sizes), np.int64), 0
        small = sizes[finals] <= _SMALL
        large = np.flatnonzero(~small)[np.argsort(firsts[~small])]
        ends = np.where(self.lasting[finals], turns.count, turns.last[finals])[large]
        free: dict[int, list[int]] = defaultdict(list)
        busy: list[tuple[int, int, int]] = []
        found = []
        for start, end, size in np.column_stack([turns.of[firsts[large]], ends, sizes[firsts[large]]]).tolist():
            size += -size % max(LINE, 1 << size.bit_length() - 4)  # so that similar sizes can swap their room
            while busy and busy[0][0] < start:
                _, room, offset = heapq.heappop(busy)
                free[room].append(offset)
            if free[size] and end < turns.count:
                found.append(free[size].pop())
            else:
                found.append(total)
                total += size
            heapq.heappush(busy, (end, size, found[-1]))
        offsets[firsts[large]] = found
        for slot in (_SMALL, 8):  # each starts at a multiple of its entries' size
            chosen = finals[small & ((sizes[finals] > 8) == (slot > 8))]
            offsets[chosen] = total + slot * np.arange(len(chosen))
            total += slot * len(chosen)
        return offsets, total

    def _place_sources(self, memory: Memory, inputs: Collection[int]) -> None:
        rows, drawn = self._turns.rows, 0
        for row in inputs:
            size = int(rows.bytes[row])
            movable = memory.module is np and size >= _MOVABLE
            for addresses in (self.values, self.derivatives)[: 1 + bool(rows.moving[row])]:
                addresses[row] = memory.region() if movable else memory.reserve(size)
        for row in sorted(set(np.flatnonzero(rows.sources & rows.needed).tolist()).difference(inputs)):
            drawn += 0 if rows.tape.step(row).kept else int(rows.bytes[row])
            if drawn > limits.budget():
                raise NotReplayable("its random numbers would take more than tape_budget", rows.tape.step(row).spans())
            value, form = as_constant(rows.value(row)), rows.forms[rows.form[row]]
            place = memory.constant(value)
            if not is_packed(place, form):
                packed: Any = blank(form)
                packed[...] = value
                place = memory.constant(packed)
            self.values[row] = place.block.address + place.offset
            self.derivatives[row] = memory.reserve(int(rows.bytes[row])) if rows.moving[row] else 0

    def state(self, turn: int) -> list[tuple[int, int]]:
        """The address and the bytes of each array that must be put back, to run the turns from this one again."""
        starts, ends, rows = self._spans
        held = rows[(starts < turn) & (turn <= ends)]
        return list(zip(self.values[held].tolist(), self._turns.rows.bytes[held].tolist(), strict=True))

    def largest_state(self) -> int:
        starts, ends, rows = self._spans
        changes, sizes = np.zeros(self._turns.count + 2, np.int64), self._turns.rows.bytes[rows]
        np.add.at(changes, starts + 1, sizes)
        np.add.at(changes, ends + 1, -sizes)
        return int(np.cumsum(changes).max())


def _followed(links: np.ndarray) -> np.ndarray:
    """Where each entry leads in the end, if each names the next, and the last names itself."""
    while not np.array_equal(further := links[links], links):
        links = further
    return links
