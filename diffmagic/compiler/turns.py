"""Cutting a run into the turns of its loops, and finding the turns that are alike."""

from typing import Any

import numpy as np

from diffmagic.compiler.rows import Rows, grouped
from diffmagic.core import limits
from diffmagic.core.frames import Locator

_RUN = 60  # rows of one instruction that make a turn, as where a library loops. Many periods divide it
_UNROLLED = 200  # rows that are quick to compile. A loop that is written out fuses better
_GROWTH = 1.25  # and beyond those, how much longer the code may get by writing loops out
_MOST_LOOPS = 16  # that are tried


class Turns:
    """Turn `t` has the rows `rows.order[starts[t] : starts[t + 1]]`. `of` has each row's turn, and -1 for a source.

    An import is a row that a turn takes from outside itself. The arrays about those have an entry for each such pair.
    """

    def __init__(self, rows: Rows) -> None:
        self.rows, order, size = rows, rows.order, rows.tape.size
        cuts, self.length = _cuts(rows) if len(order) else ([0], 0)  # about as many rows need code
        self.starts = np.append(cuts, len(order))
        self.count = len(self.starts) - 1
        self.of, self.local = np.full(size, -1), np.zeros(size, np.int64)
        self.of[order] = np.arange(self.count).repeat(np.diff(self.starts))
        self.local[order] = np.arange(len(order)) - self.starts[self.of[order]]
        self.edge_starts = np.searchsorted(self.of[rows.users], np.arange(self.count + 1))
        self.crossing = crossing = np.flatnonzero(self.of[rows.users] != self.of[rows.parents])
        users, parents = rows.users[crossing], rows.parents[crossing]
        pairs, firsts, self.pair = np.unique(self.of[users] * size + parents, return_index=True, return_inverse=True)
        self.importer, self.imported = np.divmod(pairs, max(size, 1))
        self._first_edges = crossing[firsts] - self.edge_starts[self.importer]
        # For each row: the last other turn that uses it, and the last that passes an adjoint to it; or else -1.
        self.last, self.last_moving = np.full(size, -1), np.full(size, -1)
        np.maximum.at(self.last, self.imported, self.importer)
        passing = rows.moving[users] & rows.moving[parents]
        np.maximum.at(self.last_moving, parents[passing], self.of[users[passing]])
        if rows.result >= 0:
            self.last[rows.result] = self.count
            self.last_moving[rows.result] = self.count if rows.moving[rows.result] else -1

    def alike(self, marks: np.ndarray) -> list[np.ndarray]:
        """Groups of turns that can share their code, if that depends on the `marks` of their rows and imports.

        The last turn is alone in the last group.
        """
        rows, order, imported = self.rows, self.rows.order, self.imported
        marks = marks * 4 + rows.moving * 2 + rows.guards
        exports = (self.last[order] >= 0) + 2 * (self.last_moving[order] >= 0)
        blamed = np.where(rows.guards[order], rows.tape.column("positions")[order], 0)
        own = _mixed(self.local[order], rows.signature[order], marks[order] * 4 + exports, blamed)
        sides = np.sign(self.last_moving[imported] - self.importer)
        imports = _mixed(self._first_edges, rows.form[imported], marks[imported], sides)
        sources = self.local[rows.parents].astype(np.uint64)
        sources[self.crossing] = imports[self.pair]
        edges = _mixed(self.local[rows.users], rows.arguments, sources)
        hashes = np.diff(_totals(own)[self.starts]) + np.diff(_totals(edges)[self.edge_starts])
        groups = [turns for _, turns in grouped(np.arange(self.count - 1), hashes[:-1])]
        return [*sorted(groups, key=lambda turns: turns[0]), np.array([self.count - 1])]


def _cuts(rows: Rows) -> tuple[Any, int]:
    """Where the program went back to an earlier instruction, but for the loops that are best written out."""
    order = rows.order
    positions, which = np.unique(rows.tape.column("positions")[order], return_inverse=True)
    paths = [_path(rows.tape.locator, position) for position in positions.tolist()]
    ranks = np.argsort(sorted(range(len(paths)), key=paths.__getitem__))[which]
    steps, index = np.diff(ranks, prepend=len(paths)), np.arange(len(order))
    along = index - np.maximum.accumulate(np.where(steps, index, 0))
    cuts = np.flatnonzero(((steps < 0) | (steps == 0) & (along % _RUN == 0)) & ~rows.picks[order])
    hashes, sizes = _totals(_mixed(rows.signature[order])), _totals(np.where(rows.writes, 0, rows.bytes)[order])

    def measured(starts: np.ndarray) -> tuple[int, int]:
        """The rows of code, and the bytes that the largest turn computes."""
        ends = np.append(starts, len(order))
        distinct = np.unique(np.diff(hashes[ends]), return_index=True)[1]
        return int(np.diff(ends)[distinct].sum()), int(np.diff(sizes[ends]).max())

    length, largest = measured(cuts)
    length, largest = max(int(_GROWTH * length), _UNROLLED), max(2 * largest, limits.budget() // 4)
    loops = np.where(cuts, ranks[cuts], -1)  # each is known by the instruction that it goes back to
    kinds, counts = np.unique(loops[1:], return_counts=True)
    for dropped in [kinds, *kinds[np.argsort(-counts)][:_MOST_LOOPS]]:
        kept = ~np.isin(loops, dropped)
        if not kept.all() and all(np.less_equal(measured(cuts[kept]), (length, largest))):
            cuts, loops = cuts[kept], loops[kept]
    return cuts, measured(cuts)[0]


def _path(locator: Locator, position: int) -> list[int]:
    """The offsets of an instruction and of the calls that led to it, outermost first."""
    context, offset = locator.decode(position)
    offsets = []
    while context is not None:
        offsets.append(offset)
        offset, context = context.caller_offset, context.caller
    return offsets[::-1]


def _mixed(*columns: Any) -> np.ndarray:
    """A hash of 64 bits for each row of some columns."""
    found = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        found += column.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):  # as in SplitMix64
            found ^= found >> np.uint64(shift)
            found *= np.uint64(factor)
    return found


def _totals(values: np.ndarray) -> np.ndarray:
    """Of the entries before each index."""
    return np.concatenate([np.zeros(1, values.dtype), np.cumsum(values)])
