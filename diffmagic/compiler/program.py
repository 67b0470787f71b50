"""A finished tape as something to run again: one piece of memory, and stages that are kernels or library calls."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import numpy as np

from diffmagic.compiler.lowering import Stale, as_recorded
from diffmagic.compiler.memory import REGION_BITS, Memory, assign
from diffmagic.compiler.nodes import gradient_form
from diffmagic.compiler.places import fresh
from diffmagic.compiler.procedures import Procedures
from diffmagic.compiler.reversal import Action, Reversal
from diffmagic.compiler.rows import Rows
from diffmagic.compiler.storage import Storage
from diffmagic.compiler.tables import Code, Procedure, Stage
from diffmagic.compiler.translation import Translation
from diffmagic.compiler.turns import Turns
from diffmagic.core import device
from diffmagic.core.forms import Form, blank, form_of
from diffmagic.core.interrupts import interruptibly
from diffmagic.core.randomness import Bookmark

Mode = Literal["values", "adjoints", "tangents"]
_SWEEPS = ("forward", "saving", "backward")
_UNREFERENCED = sys.getrefcount([np.empty(0)].pop()) + 1  # the count for an array that only a list holds


class _Slot:
    """Where an input, the result, or a derivative of either is. `array` is None if it has a region to itself."""

    def __init__(self, memory: Memory, form: Form, address: int) -> None:
        self.form, self.region, self.convert = form, address >> REGION_BITS, as_recorded(form)
        place = fresh(form.shape, form.dtype.char, form.order)
        self.array = None if memory.regions[self.region] is None else memory.array(place, address)
        self._lent: list[Any] = []

    def spare(self) -> Any:
        """An array that nothing else refers to. One that the user has let go of saves the system's page faults."""
        for i in range(len(self._lent)):
            if sys.getrefcount(self._lent[i]) <= _UNREFERENCED and self._lent[i].flags.writeable:
                break
        else:
            i, self._lent = -1, [*self._lent[-1:], np.empty(math.prod(self.form.shape), self.form.dtype)]
        place = fresh(self.form.shape, self.form.dtype.char, self.form.order)
        return np.ndarray(place.shape, self.form.dtype, self._lent[i], 0, place.strides)


class Program:
    """If any of its values is on the GPU, it keeps them all there. `watched` is that of a `Memory`."""

    def __init__(self, turns: Turns, inputs: Sequence[int], mode: Mode, watched: Collection[int] = ()) -> None:
        rows = turns.rows
        modules = {device.MODULES.get(form.type, np) for form in rows.forms} - {np}
        self._memory = memory = Memory(modules.pop() if modules else np, watched)
        storage, flags = Storage(turns, memory, inputs), self._reserve_flags(rows)
        groups = turns.alike(storage.lasting + 2 * (storage.takes >= 0))
        codes = [Procedures(Translation(turns, visits, memory), turns, storage, flags) for visits in groups]
        self._group, self._visit = np.empty((2, turns.count), np.int64)
        for number, visits in enumerate(groups):
            self._group[visits], self._visit[visits] = number, np.arange(len(visits))
        self._generators: list[Any] = []
        self._bookmarks: dict[int, Bookmark] = {}
        if mode == "adjoints":
            procedures, actions = self._plan_reversal(codes, storage)
        else:
            procedures = [code.with_tangents() if mode == "tangents" else code.forward() for code in codes]
            actions = [("forward", 0, turns.count)]
        self._code = Code(memory, procedures, self._check)
        self._flags = memory.arena[self._first_flag :][: 8 * len(flags)].view("d")
        self._stages = self._staged(actions, len(groups), storage)

        def derivatives(chosen: Sequence[int]) -> list[_Slot]:
            moving = [row for row in chosen if row >= 0 and rows.moving[row]]
            return [_Slot(memory, gradient_form(rows.forms[rows.form[r]]), int(storage.derivatives[r])) for r in moving]

        def value(row: int) -> _Slot:
            return _Slot(memory, rows.forms[rows.form[row]], int(storage.values[row]))

        seeded, wanted = (inputs, [rows.result]) if mode == "tangents" else ([rows.result], inputs)
        self._given = [*map(value, inputs), *derivatives(seeded)]
        self._made = [*map(value, [rows.result] * (rows.result >= 0)), *derivatives(wanted)]
        self._is_movable = any(slot.array is None for slot in (*self._given, *self._made))
        self.bytes, self.has_calls = memory.size, any(code.has_calls for code in codes)

    def _reserve_flags(self, rows: Rows) -> dict[int, tuple[int, Any]]:
        positions = dict.fromkeys(rows.tape.column("positions")[rows.guards].tolist())
        self._blames = list(map(rows.tape.locator.decode, positions))
        self._first_flag = self._memory.reserve(8 * len(positions))
        return {at: (self._first_flag + 8 * i, self._blames[i]) for i, at in enumerate(positions)}

    def _plan_reversal(self, codes: list[Procedures], storage: Storage) -> tuple[list[Procedure], list[Action]]:
        """The procedures are those of each sweep in turn. The last turn is run both ways at once."""
        *repeated, last = codes
        for code in repeated:
            code.plan_backward()
        self._state_size = storage.largest_state()
        plan = Reversal(np.array([code.frame_size for code in codes])[self._group[:-1]], self._state_size)
        start = self._memory.reserve(plan.size + 64)
        self._first_checkpoint = self._memory.reserve(plan.checkpoints * self._state_size)
        for code in repeated:
            code.frames.distances = start + plan.offsets[code.visits]
        nothing = Procedure([], 0)
        procedures = [code.forward() if plan.pieces > 1 else nothing for code in repeated] + [last.both_ways()]
        procedures += [*(code.forward(saving=True) for code in repeated), nothing]
        return procedures + [code.backward() for code in repeated], list(plan.actions())

    def _staged(self, actions: list[Action], groups: int, storage: Storage) -> list[Stage]:
        stages: list[Stage] = []
        for is_sweep, run in itertools.groupby(actions, lambda action: action[0] not in ("store", "load")):
            if is_sweep:
                sweeps = [(kind, np.arange(a, b)[:: -1 if kind == "backward" else 1]) for kind, a, b in run]
                firsts = [groups * _SWEEPS.index(kind) if kind in _SWEEPS else 0 for kind, _ in sweeps]
                turns = np.concatenate([each for _, each in sweeps])
                procedures = self._group[turns] + np.repeat(firsts, [len(each) for _, each in sweeps])
                stages += self._code.stages(procedures, self._visit[turns])
            for kind, number, turn in () if is_sweep else run:
                stages.append(functools.partial(self._checkpoint, kind == "store", number, storage.state(turn)))
        return stages

    def _checkpoint(self, store: bool, number: int, state: list[tuple[int, int]]) -> None:
        arena, at = self._memory.arena, self._first_checkpoint + number * self._state_size
        for address, size in state:
            target, source = (at, address) if store else (address, at)
            arena[target : target + size] = arena[source : source + size]
            at += size
        if store:
            self._bookmarks[number] = Bookmark(self._generators)
        else:
            self._bookmarks.setdefault(-1, Bookmark(self._generators))  # the first load follows the last draw
            self._bookmarks[number]()

    def _check(self) -> None:
        if self._flags.any():
            blame = self._blames[int((self._flags != 0).argmax())]
            raise Stale(blame)

    def __call__(self, values: Sequence[Any], generators: list[Any], report: Callable[..., None]) -> list[Any]:
        """From the inputs and the seeds: the result, unless it is a constant, and the derivatives.

        The seeds are for the result, and the derivatives for the inputs that move it; or with tangents, the other way
        round. The next call overwrites what this returns, but for arrays that have memory of their own.
        """
        arrays: dict[int, Any] = {}  # by region
        for slot, value in zip(self._given, values, strict=True):
            if slot.array is None:
                arrays[slot.region] = _laid(value, slot.form)
            elif type(value) is float:
                slot.array[()] = value
            else:
                assign(slot.array, value)
        self._generators, self._bookmarks = generators, {}
        try:
            if self._is_movable:
                for slot in self._made:
                    if slot.array is None:  # one that is given too is both a parameter and the result
                        arrays[slot.region] = arrays[slot.region].copy("K") if slot.region in arrays else slot.spare()
                self._code.bind({region: array.ravel("K") for region, array in arrays.items()})
            if self._blames:
                self._flags[...] = 0
            with np.errstate(all="ignore"):
                interruptibly(self._run, report)
            return [slot.convert(arrays[slot.region] if slot.array is None else slot.array) for slot in self._made]
        finally:
            if self._is_movable:
                self._code.bind(dict.fromkeys(arrays))
            if -1 in self._bookmarks:
                self._bookmarks[-1]()

    def _run(self, report: Callable[..., None]) -> None:
        count = len(self._stages)
        for done, stage in enumerate(self._stages):
            if done % 16 == 15:
                report("replay", done, count)
            stage()


def _laid(value: Any, form: Form) -> Any:
    """An array with these entries in just this form."""
    if form_of(value) == form and value.flags.aligned and value.flags.forc:
        return value
    assign(array := blank(form), value)
    return array
