"""The rows of a finished tape that a replay needs, as arrays, with a number for what each does.

Two rows with one signature do the same to values of the same forms. They may differ in their constants, and in which
entries they read or write.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from diffmagic.compiler.masks import uniform_masks
from diffmagic.compiler.nodes import NOTHING, as_constant
from diffmagic.compiler.windows import Window, at_offsets, window
from diffmagic.core.forms import FLOAT64, Form, Kind, form_of
from diffmagic.core.graph import ancestors
from diffmagic.core.op import DATA, DECIDE, LEAF, PICK, READ, WRITE
from diffmagic.core.recomputation import drawn_again
from diffmagic.core.sealing import key_of
from diffmagic.core.tape import LIVE, READ_CODE, WRITE_CODE, Step, Tape
from diffmagic.diagnose.thresholds import LOOSEST
from diffmagic.dispatch.whole import NotReplayable

_TYPE_BITS = 0b111100  # of `flags`: the types of a bare row's result and of its constant
_NUMBERS = [Form(float, (), FLOAT64)] * 2 + [Form(np.float64, (), FLOAT64), Form(float, (), FLOAT64)]
TRUTH = Form(np.bool_, (), np.dtype(bool))


class Variant(NamedTuple):
    """What a row's sealed step holds. A write to some entries twice has the `winners` among its value's entries."""

    step: Step
    constants: Sequence[Any]  # by argument, or None where it has a parent
    window: Window | None = None
    winners: tuple[tuple[int, ...], np.ndarray] | None = None


class Rows:
    """The masks and numbers have an entry for each row of the tape. `order` lists the rows that a replay computes.

    A source is a row that it needn't compute: a parameter, data, or a draw that the cell's own seed fixes. A row is
    `moving` if it lies between a parameter and the `result`. The `effects` are run even if nothing reads them.
    """

    def __init__(self, tape: Tape, result: Step | None, redraw: bool, differentiated: bool) -> None:
        _require_recordable(tape)
        self._masks = uniform_masks(tape)
        tape.checkpoints.close()
        tape.checkpoints.unload()
        self.tape, self.result = tape, -1 if result is None else result.index
        self.codes, self.lefts, flags = tape.column("codes"), tape.column("lefts"), tape.column("flags")
        general, entries = self.codes == 0, self.codes >= READ_CODE
        places = np.fromiter(map(id, tape.table), np.int64, len(tape.table))
        _, firsts, numbers = np.unique(places, return_index=True, return_inverse=True)
        self._shared = [tape.table[slot] for slot in firsts.tolist()]
        self._which = np.full(tape.size, len(firsts))
        self._which[general | entries] = numbers[tape.column("slots")[general | entries]]

        self.writes = (self.codes == WRITE_CODE) | self._steps(lambda step: step.op is WRITE)
        self.picks, rights = self._steps(lambda step: step.op is PICK), tape.column("rights")
        self.accesses = self.writes | entries | self._steps(lambda step: step.op is READ)
        draws = self._steps(lambda step: step.op.kind in (Kind.NOISE, Kind.DRAW))
        self.sources = self._steps(lambda step: step.op is LEAF or step.op is DATA) & (self.lefts < 0)
        self.sources |= draws & (not redraw)
        live = np.append(flags & LIVE != 0, False)
        equalities = self._steps(lambda step: step.op.forward is np.equal or step.op.forward is np.not_equal)
        self.guards = tape.decisions() | equalities & (live[self.lefts] | live[rights])  # one that holds is a finding
        self.guards[list(self._masks)] = True
        tolerances = (tape.column("kinds") != 0) & ~general & (live[self.lefts] != live[rights])
        bounds = tape.column("constants")
        self.guards |= tolerances & (np.minimum(self.lefts, rights) < 0) & (bounds > 0) & (bounds <= LOOSEST)
        self.draws = draws & redraw
        self.effects = self.draws | self._steps(_has_free_shape) & ~self.sources
        self.effects |= self.picks & self.effects[self.lefts]
        self.needed = ancestors(tape, [result], also=self.guards | self.effects).mask
        self.needed |= self.picks & self.needed[self.lefts]  # a rule may read them all
        self.moving = ancestors(tape, [result] * differentiated, only_live=True).mask & live[:-1]
        self.order = np.flatnonzero(self.needed & ~self.sources)
        self._link(rights)
        self._describe_forms(flags, general)
        self._describe_steps(flags, general)

    def moves_whole_numbers(self) -> bool:
        """Whether a gradient passes integer arithmetic, as `-k` does for `k = 1`. Kernels have no slopes for that."""
        whole = np.array([form.dtype.kind in "iu" for form in self.forms])
        return bool(np.any(whole[self.form] & self.moving & ~self.sources))

    def _steps(self, test: Any) -> np.ndarray:
        """The rows whose sealed step passes a test."""
        return np.array([type(each) is Step and test(each) for each in self._shared] + [False])[self._which]

    def _link(self, rights: np.ndarray) -> None:
        """Argument `arguments[i]` of row `users[i]` is the value of row `parents[i]`. They are in that order."""
        order = self.order
        edges = [(order, np.full(len(order), k), column[order]) for k, column in enumerate((self.lefts, rights))]
        many = order[self._steps(lambda step: step.count > 2)[order]]
        for number, users in grouped(many, self._which[many]):
            distances = np.array(self._shared[number].distances())
            parents = np.where(distances, users[:, None] - distances, -1).ravel()
            edges.append((users.repeat(len(distances)), np.tile(np.arange(len(distances)) + 2, len(users)), parents))
        users, arguments, parents = map(np.concatenate, zip(*edges, strict=True))
        real = np.flatnonzero(parents >= 0)
        real = real[np.argsort(users[real], kind="stable")]
        self.users, self.arguments, self.parents = users[real], arguments[real], parents[real]

    def _describe_forms(self, flags: np.ndarray, general: np.ndarray) -> None:
        numbers: dict[Form, int] = {}

        def number(form: Form) -> int:
            return numbers.setdefault(form, len(numbers))

        own = [x.form or NOTHING if type(x) is Step else Form(np.ndarray, x.shape, FLOAT64) for x in self._shared]
        bare = np.where(self.tape.column("kinds"), number(TRUTH), np.array([*map(number, _NUMBERS)])[flags >> 2 & 3])
        self.form = np.where(general | self.writes, np.array([*map(number, own), 0])[self._which], bare)
        self.forms = list(numbers)
        self.bytes = np.array([math.prod(form.shape) * form.dtype.itemsize for form in self.forms])[self.form]

    def _describe_steps(self, flags: np.ndarray, general: np.ndarray) -> None:
        rows, count = self.order[general[self.order]], len(self.forms)
        arrays = np.where(self.accesses[rows] & ~self.writes[rows], self.form[self.lefts[rows]], self.form[rows])
        pairs, inverse = np.unique(self._which[rows] * count + arrays, return_inverse=True)
        self.variants = [_variant(self._shared[pair // count], self.forms[pair % count]) for pair in pairs.tolist()]
        numbers: dict[Hashable, int] = {}
        signatures = np.array([numbers.setdefault(_signature(each), len(numbers)) for each in self.variants], np.int64)
        self.variant = np.full(self.tape.size, -1)
        self.variant[rows] = inverse
        self.signature = self.codes + ((flags & _TYPE_BITS).astype(np.int64) << 4) + (self.form << 10)
        self.signature[rows] = -1 - signatures[inverse]

    def value(self, row: int) -> Any:
        """What a source, or a step that decides, was in the run."""
        step = self.tape.step(row)
        found = self._masks.get(row, self.tape.checkpoints.sealer.numbers.get(row, step.out))
        if found is None and step.op.kind not in (Kind.NOISE, Kind.DRAW):
            raise NotReplayable(f"{step.op.name} can't be recorded", step.spans())
        return drawn_again(step) if found is None else found

    def base(self, row: int) -> Any:
        """The constants that a write went in among."""
        found = self.tape.checkpoints.sealer.bases.get(row)
        return self.tape.step(row).out if found is None else found[0]


def grouped(items: np.ndarray, keys: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each key with its items, in their order."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return list(zip(distinct.tolist(), np.split(items[order], starts[1:]), strict=False))


def _require_recordable(tape: Tape) -> None:
    for step in tape.events:
        op = step.op
        if op.kind is Kind.MARK:
            raise NotReplayable("showgrad and --lines watch the cell's own steps", step.spans())
        if op.kind in (Kind.NOISE, Kind.DRAW) and any(step.parent(k) >= 0 for k in range(step.count)):
            raise NotReplayable("the odds of a discrete draw depend on a parameter", step.spans())
        opaque = op.kind in (Kind.ESCAPE, Kind.HOST) or (op.kind is Kind.FLAT and not step.args)
        if opaque and op.name != "text" and (step.live or step.decides or step.like is not None):
            raise NotReplayable(f"{op.name} can't be recorded", step.spans())


def _has_free_shape(step: Step) -> bool:
    """Whether the shape of its result may depend on its arguments' entries. The cell may have used just that."""
    op, runs = step.op, len(step.args) == step.count + 1 and step.op.kind in (Kind.SMOOTH, Kind.FLAT)
    return runs and not (op.replayable or op.elementwise or op.structural or op is DECIDE)


def _variant(step: Step, array: Form) -> Variant:
    op, args = step.op, step.args
    if op is READ:
        return Variant(step, (), window(array, args[1], args[0]))
    if op is WRITE:
        entries, constants = window(array, args[1], args[0]), [None, args[2]]
        if not entries.repeats or (step.options is not None and step.options.add):
            return Variant(step, _as_constants(constants), entries)
        offsets = np.broadcast_to(entries.all_offsets(0 if entries.offsets is None else entries.offsets), entries.shape)
        distinct, last = np.unique(offsets.ravel()[::-1], return_index=True)
        once = at_offsets(distinct, entries.kind)._replace(imaginary=entries.imaginary)
        return Variant(step, _as_constants(constants), once, (entries.shape, offsets.size - 1 - last))
    if op is DECIDE:
        return Variant(step, _as_constants(args[-1:]))
    usual = not op.structural and op.kind not in (Kind.NOISE, Kind.DRAW)
    return Variant(step, _as_constants(args[:-1]) if usual else ())


def _as_constants(values: Sequence[Any]) -> list[Any]:
    return [None if value is None else as_constant(value) for value in values]


def _signature(variant: Variant) -> Hashable:
    step, constants, entries, winners = variant
    if step.op.moves is not None or step.op is PICK:
        return step.pattern, key_of(step.args[:-1])
    forms = [None if value is None else form_of(value)[:3] for value in constants]  # type: ignore[index]
    if entries is None:
        return step.pattern, *forms
    scattered = None if entries.offsets is None else entries.offsets.shape
    return step.pattern, *forms, *entries[1:4], scattered, *entries[6:], winners and key_of(winners)
