"""A backward sweep that also gives masks and roundings an adjoint: the change in the loss if one entry switched."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.backward import Backward
from diffmagic.core.buffers import Buffer
from diffmagic.core.forms import Kind, Value
from diffmagic.core.graph import lifeless_descendants
from diffmagic.core.interrupts import uninterrupted
from diffmagic.core.op import DECIDE, PICK, WRITE
from diffmagic.core.tape import LIVE, Step, Tape
from diffmagic.diagnose.thresholds import call_of

_REACH = 200  # rows after a masked read, in which its entries are followed
_NEARBY = 30  # rows before a choice, in which its guard is looked for


class Switches:
    """What the results of some `sources` go into before they meet a moving value.

    For each source, `lost` says whether they also go where no adjoint can come back from, such as an index.
    `partial` has those that select entries: only the selected ones have an adjoint then, and it counts double.
    """

    def __init__(self, tape: Tape, start: int, end: int, sources: Iterable[Step]) -> None:
        self.tape, self.start, self.end, self.sources = tape, start, end, {step.index for step in sources}
        self.rows = lifeless_descendants(tape, sorted(self.sources), end)
        inside = np.append(self.rows, False)
        lefts, rights = (inside[tape.column(side)[:end]] for side in ("lefts", "rights"))
        selections = {row: mask for row, mask in tape.workspace.selections.items() if inside[mask]}
        self.sinks = self._sinks(selections)
        self.special, blocked = {*self.sources, *self.sinks}, []
        for step in map(tape.step, np.flatnonzero((lefts | rights) & (tape.column("codes")[:end] == 0)).tolist()):
            op, parents = step.op, [row for row in map(step.parent, range(step.count)) if inside[row]]
            if op is DECIDE or op.kind is Kind.FLAT:
                self.special.add(step.index)
                indexes = op is DECIDE and not any(step.index + k in selections for k in range(1, 6))
                blocked += parents if indexes else []
            elif op.forward is np.where or op.name in ("max", "min"):
                self.special.add(step.index)
            elif op.kind is Kind.SMOOTH and not _has_rules(step, parents):
                blocked += parents
                self.rows[parents] = False
        self.lost, self.partial = self.behind(blocked), self.behind(selections.values())

    def _sinks(self, selections: dict[int, int]) -> dict[int, tuple[int, int, int]]:
        """The steps that take selected entries together: the argument, and the rows of the mask and its use."""
        tape, sinks = self.tape, {}
        for first, mask in selections.items():
            self.rows[first] |= not tape.is_live(first)
            if tape.step(first).op is WRITE:
                sinks[first] = 1, mask, first
                continue
            chosen, shape = {first}, tape.like_at(first)[0]
            for row in filter(tape.is_general, range(first + 1, min(first + _REACH, self.end))):
                step = tape.step(row)
                if taken := [k for k in range(step.count) if step.parent(k) in chosen]:
                    if step.like and step.like[0][:1] == shape[:1] and row not in selections:
                        chosen.add(row)
                    elif step.op.kind is Kind.SMOOTH and not step.op.structural:
                        sinks.setdefault(row, (taken[0], mask, first))
        more = [row for row in selections if self.rows[row]]
        self.rows |= lifeless_descendants(tape, more, self.end)
        return sinks

    def behind(self, rows: Iterable[int]) -> set[int]:
        """The sources that some rows were computed from."""
        pending = list(set(rows))
        seen = set(pending)
        for row in pending:
            step = self.tape.step(row)
            parents = {step.parent(k) for k in range(step.count)} - seen if row not in self.sources else set()
            new = [parent for parent in parents if parent >= 0 and not self.tape.is_live(parent)]
            seen.update(new)
            pending += new
        return seen & self.sources

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        """In the block, adjoints flow to these rows as if they moved."""
        flags, rows = self.tape.column("flags"), np.flatnonzero(self.rows)
        try:
            flags[rows] |= LIVE
            yield
        finally:
            with uninterrupted():
                flags[rows] &= ~np.uint8(LIVE)


def _is_mask(x: Value) -> bool:
    return x is not None and np.result_type(x).kind == "b"


def _averages(step: Step, count: int) -> bool:
    """Whether a step is a mean of `count` entries, or a sum that is at once divided by their number, as in `var`."""
    if step.op.name == "mean" or step.index + 1 >= step.tape.size:
        return step.op.name == "mean"
    after = step.tape.step(step.index + 1)
    divides = after.op.forward is np.divide and (after.parent(0), after.parent(1)) == (step.index, -1)
    return step.op.name == "sum" and divides and np.isscalar(after.args[1]) and after.args[1] in (count, count - 1)


def _has_rules(step: Step, parents: list[int]) -> bool:
    op = step.op
    if op.structural or op.joint is not None:
        return bool(op.structural or op.replayable)
    return not op.once and all(any(op.rules[k : k + 1]) for k in range(step.count) if step.parent(k) in parents)


class Switching(Backward):
    """`arrive` is told each source with its adjoint, and `total` each sum or mean of all of an array with its own."""

    def __init__(self, switches: Switches, arrive: Callable[[Step, Value], None], total: Any = None) -> None:
        super().__init__(switches.tape, switches.start, switches.end)
        self._switches, self._arrive, self._total = switches, arrive, total
        self._special, self._masks = switches.special, list[Value]()
        self.unfollowed: dict[int, Step] = {}  # the flat steps at which an adjoint ended

    def run(self, seeds: Iterable[tuple[Step, Value]]) -> dict[Step, Value]:
        with self._switches.live():
            self.seed((step, g) for step, g in seeds if step.live)
            for first, last in self.tape.pieces(self.start, self.end, True, True):
                self.over(first, last)
        return self.leaves

    def _look(self, step: Step) -> Value:
        """Its adjoint, which stays where it is."""
        self.give(step.index, g := self.take(step.index))
        return g.array if type(g) is Buffer else g

    def visit(self, step: Step) -> None:
        index, op = step.index, step.op
        if self._total is not None and op.name in ("sum", "mean") and step.live and not step.like[0]:
            self._total(step, self._look(step))
        g = self._look(step) if index in self._special and op is not PICK else None
        if g is None or type(g) is tuple:
            return super().visit(step)
        if index in self._switches.sinks:
            self._weigh_selected(step, g, *self._switches.sinks[index])
        if index in self._switches.sources:
            self._arrive(step, g)
        elif op.kind is Kind.FLAT or (op.name in ("max", "min") and _is_mask(step.args[0])):
            self.take(index)
            self._through_logic(step, g)
        elif op.forward is np.where and self._switches.rows[step.parent(0)] and step.parent(0) >= 0:
            return self._through_choice(step, g)
        return super().visit(step)

    def _is_covered(self, mask: Value, unused: Value) -> bool:
        """Whether a later choice by the same mask drops all that an earlier one put in, as a guard for a root does."""
        later = [each for each in self._masks if np.shape(each) == np.shape(mask)]
        self._masks = [*self._masks[-4:], mask]
        return any(np.all(each == mask) or np.all(each != mask) for each in later) and unused()

    def _guarded_side(self, step: Step) -> Value:
        """If a recent choice by the same mask put in a constant: the entries that kept their own value."""
        tape, mask = self.tape, step.args[0]
        for row in self._special.intersection(range(max(step.index - _NEARBY, self.first), step.index)):
            other = tape.step(row)
            if other.op.forward is np.where and np.shape(own := other.args[0]) == np.shape(mask):
                moving = [tape.is_live(other.parent(k)) for k in (1, 2)]
                if sum(moving) == 1 and (np.all(own == mask) or np.all(own != mask)):
                    return own if moving[0] else ~own
        return None

    def _through_choice(self, step: Step, g: Value) -> None:
        (mask, a, b), row, flags = step.args, step.parent(0), self.tape.column("flags")
        if not self._is_covered(mask, lambda: not (np.any(np.where(mask, g, 0)) and np.any(np.where(mask, 0, g)))):
            change, side = np.real(g * (a * 1.0 - b)), self._guarded_side(step)
            if side is not None:
                self._switches.partial |= self._switches.behind([row])
                change = np.where(side, 2 * change, 0)
            self.give(row, change)
        flags[row] ^= LIVE  # `where` has no rule for it
        try:
            super().visit(step)
        finally:
            flags[row] |= LIVE

    def _through_logic(self, step: Step, g: Value) -> None:
        function, args, keywords = call_of(step)
        for k in (k for k in range(step.count) if step.parent(k) >= 0 and self._switches.rows[step.parent(k)]):
            x = step.args[k]
            if function in (np.all, np.any) or step.op.name in ("max", "min"):
                axis = keywords.get("axis", args[1] if len(args) > 1 and step.op.kind is Kind.FLAT else None)
                against = (x == 0) if function is np.all or step.op.name == "min" else (x != 0)
                others = np.sum(against, axis, keepdims=True)
                self.give(step.parent(k), np.reshape(g, np.shape(others)) * (others == against))
            elif step.op.elementwise or "dtype" in keywords:
                ends = (np.ones_like(x), np.zeros_like(x)) if _is_mask(x) else (x + 1, x - 1)
                high, low = (
                    step.op.forward(*step.args[:k], end, *step.args[k + 1 :], **(step.options or {})) for end in ends
                )
                self.give(step.parent(k), g * (high * 1.0 - low) / (2 - _is_mask(x)))
            else:
                self.unfollowed[step.index] = step

    def _weigh_selected(self, step: Step, g: Value, k: int, row: int, use: int) -> None:
        """What each selected entry adds to the loss. That is exact for a sum, a mean, a dot product and a write."""
        mask = self._mask(self.tape.step(use), row)
        if step.op is WRITE:
            (path, key), record = step.args, step.options
            if mask is None or record.old is None or self._is_covered(mask, lambda: not np.any(g)):
                return
            effect = Buffer(g).at(path, step.like)[0][key] * (record.target[key] * 1.0 - record.old)
        else:
            (part,), x = step.op.pull(g, step.out, step.args, [k], step.options), step.args[k]
            effect = part * (x - np.mean(x, 0) if np.size(x) and _averages(step, len(x)) else x)
        if mask is not None and np.shape(effect)[:1] == (int(np.count_nonzero(mask)),):
            whole = device.module_of(mask).zeros(np.shape(mask))
            whole[mask != 0] = 2 * np.sum(np.real(effect), tuple(range(1, np.ndim(effect))))
            self.give(row, whole)

    def _mask(self, step: Step, row: int) -> Value:
        """From the key that it became, since its own array may have been written to."""
        key, (shape, _, module) = step.args[1], self.tape.like_at(row)
        parts = tuple(x for x in (key if type(key) is tuple else (key,)) if type(x) in device.MODULES)
        if not parts or parts[0].dtype == bool:
            return parts[0] if parts else None
        mask = module.zeros(shape, bool)
        (mask if len(parts) == len(shape) else mask.reshape(-1))[parts] = True
        return mask
