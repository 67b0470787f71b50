"""Keeping a tape within its budget of memory.

The run is cut into pieces. Once it has outgrown the budget, each piece is sealed when it ends, and the arrays that are
still in use become a checkpoint. Checkpoints are thinned out as they outgrow the budget in turn. A sweep computes each
piece again when it gets there, from the nearest checkpoint.
"""

import bisect
import gc
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from diffmagic.core import device, limits
from diffmagic.core.adoption import same_entries
from diffmagic.core.forms import Value
from diffmagic.core.graph import last_uses
from diffmagic.core.history import Version
from diffmagic.core.interrupts import interruptibly, uninterrupted
from diffmagic.core.recomputation import EVERYTHING, FOR_RULES, NOTHING, Missing, Recomputation
from diffmagic.core.schedule import stride
from diffmagic.core.sealing import Sealer
from diffmagic.core.tape import ROW_BYTES, Tape, using
from diffmagic.core.values import Array, Memory
from diffmagic.model.findings import DiffmagicError, Finding

State = dict[int, Value]
_PIECE = 24 * 2**20  # bytes. The allocator hands this much out again without asking the system
_FEWEST = 8  # checkpoints, whatever the budget: with fewer, the time grows too quickly with the run's length
_ENTRY_BYTES = 100


class Checkpoints:
    def __init__(self, tape: Tape) -> None:
        self.tape, self.sealer = tape, Sealer(tape)
        self.cuts = [0]  # the first row of each piece
        self._states: dict[int, State] = {0: {}}  # by the piece that they start
        self._ending: dict[int, list[Value]] = {0: []}  # of each, what the next one doesn't hold
        self._largest = self._changing = 0  # bytes: of one step's arrays, and of the state that a piece replaces
        self._carried = 0  # the most bytes that the run has replaced, since a state whose sizes `_earlier` has
        self._earlier: tuple[int, dict[int, int]] = 0, {}
        self._last: Any = None
        self._loaded: tuple[int, int] | None = None  # a piece, and which values it has
        self._replaced: tuple[int, list[Any], int, Any] | None = (
            None  # what that has changed in the table and the slots
        )
        self._onward: tuple[int, State] = (0, {})
        tape.checkpoints, tape.due = self, self._piece()

    def _budget(self) -> int:
        """A few steps on huge arrays gain nothing from being computed again."""
        return max(limits.budget(), min(8 * self._largest, limits.LIMITS.tape_bytes // 2))

    def _piece(self) -> int:
        return max(min(self._budget() // 8, _PIECE), min(self._changing, self._budget() // 2))

    def tend(self) -> None:
        """End a piece. The tape calls this between steps, once its bytes are due."""
        tape = self.tape
        self._largest = max(self._largest, tape.bytes - tape.due - 4096) if not tape.was_held else self._largest
        self.cuts.append(tape.size)
        tape.was_held = False
        tape.policy.lean = tape.policy.sampler is None and (tape.policy.lean or tape.bytes >= self._budget() // 8)
        if tape.sealed or tape.bytes > self._budget():
            with using(None), uninterrupted():
                self.sealer.seal()
                self._take()
            tape.bytes = self.sealer.bytes + self._held()
            tape.policy.compiling = tape.policy.compiling and self.sealer.bytes < max(self._budget(), _PIECE)
        tape.due = tape.bytes + self._piece()

    def _memories(self) -> set[Memory]:
        """Those that the run can still read. A short run shouldn't pay for a list of them, so it starts here."""
        tape = self.tape
        if tape.memories is None:
            found = {each._memory for each in gc.get_objects() if type(each) is Array and each._tape is tape}
        else:
            found = {memory for reference in tape.memories if (memory := reference()) is not None}
        tape.memories = list(map(weakref.ref, found))
        return found.union(tape.workspace.owners.values())

    def _take(self) -> None:
        latest, row = max(self._states), self.tape.size
        before, state = self._states[latest], {}
        for memory in self._memories():
            root = memory.root
            if memory.row in before:
                state[memory.row] = before[memory.row]
            elif memory.row >= 0 and not self.tape.step(memory.row).kept:
                followed = not memory.foreign and same_entries(device.owner(root), root)
                state[memory.row] = Version(self.sealer.history(root), root, row) if followed else root.copy("K")
        size = self._turnover(state)
        self._changing = size + 10 * _ENTRY_BYTES * len(state)
        if 3 * size > limits.LIMITS.tape_bytes:
            self._refuse(size)
        self._add(len(self.cuts) - 1, state)
        while len(self._states) > 2 and self._spare() < self._reserve():
            self._remove(self._most_crowded()[1])

    def _most_crowded(self) -> tuple[int, int]:
        """The smallest gap that removing a checkpoint would leave, and that checkpoint."""
        pieces = sorted(self._states)
        return min((c - a, b) for a, b, c in zip(pieces, pieces[1:], pieces[2:], strict=False))

    def _spread(self, piece: int) -> None:
        """A backward sweep leaves its checkpoints at the start, where they would be of no use to the next."""
        while len(self._states) > 2:
            spare, (gap, crowded) = self._spare() + sum(at > piece for at in self._states), self._most_crowded()
            if gap * (max(spare, 0) + 1) >= piece - self._before(piece):
                break
            self._remove(crowded)

    def _turnover(self, state: State) -> int:
        """The bytes that one more checkpoint costs. A turn of a loop may take many pieces to replace its arrays."""
        sizes = {row: (value.view if type(value) is Version else value).nbytes for row, value in state.items()}
        cuts, earlier = self._earlier
        gone = sum(size for row, size in earlier.items() if row not in sizes)
        self._carried = max(self._carried, min(gone, sum(size for row, size in sizes.items() if row not in earlier)))
        if len(self.cuts) >= 2 * cuts:
            self._earlier = len(self.cuts), sizes
        return max(self._carried, sum(size for row, size in sizes.items() if row >= self.cuts[-2]))

    def _reserve(self) -> int:
        """How many checkpoints the backward sweep should be able to add between two of the present ones."""
        return min((len(self.cuts) // len(self._states)).bit_length(), len(self._states) - 1)

    def _refuse(self, size: int) -> None:
        message = f"the arrays that the run carries from step to step take {limits.spelled(size)}"
        hint = (
            "recomputing needs room for three copies of them: use float32 or a coarser grid, keep fewer of the earlier "
            "steps, or raise the limit with %config DiffMagics.max_tape_bytes = ..."
        )
        self.tape.refuse(DiffmagicError(Finding("limit", "error", (), message, hint, "", self.tape.here())))

    def _add(self, piece: int, state: State) -> None:
        self._states[piece] = state
        self._account(piece)
        self._account(self._before(piece - 1))

    def _remove(self, piece: int) -> None:
        del self._states[piece], self._ending[piece]
        self._account(self._before(piece))

    def _before(self, piece: int) -> int:
        return max(at for at in self._states if at <= piece)

    def _account(self, piece: int) -> None:
        """The latest checkpoint of a run costs nothing yet, since the run itself holds its arrays."""
        state, later = self._states[piece], [at for at in self._states if at > piece]
        following = self._states[min(later)] if later else state if self.tape.running else {}
        self._ending[piece] = [value for row, value in state.items() if row not in following]

    def _held(self) -> int:
        arrays = sum(getattr(value, "nbytes", 0) for value in itertools.chain(*self._ending.values()))
        return arrays + _ENTRY_BYTES * sum(map(len, self._states.values()))

    def _spare(self) -> int:
        """How many more checkpoints there is room for. It is negative if there are too many."""
        budget, held, size = self._budget(), self._held(), self._changing + 1
        room = max(budget - 2 * self._piece() - self.sealer.bytes - ROW_BYTES * self.tape.size, budget // 4)
        most = (limits.LIMITS.tape_bytes * 2 // 3 - held) // size
        return min(max((room - held) // size, _FEWEST + 1 - len(self._states)), most)

    def close(self) -> None:
        """Seal the rest of a run that has ended."""
        tape = self.tape
        if self._last is None:
            tape.policy.lean = True
            with using(None), uninterrupted():
                self.sealer.seal()
                self.cuts += [tape.size] * (self.cuts[-1] < tape.size)
                last = last_uses(tape, 0, tape.size)
                for piece, state in self._states.items():
                    self._states[piece] = {row: x for row, x in state.items() if last[row] >= self.cuts[piece]}
                for piece in self._states:
                    self._account(piece)
                self._last = last.data

    def detach(self) -> None:
        """Seal a run that has ended, so that nothing that becomes of the user's arrays affects it."""
        self.close()
        self.sealer.detach()
        for state in self._states.values():
            state.update({row: x.value().copy("K") for row, x in state.items() if type(x) is Version and x.history})

    def forget(self) -> None:
        """Free all that only saves time."""
        self.unload()
        self._states, self._ending, self._onward = {0: {}}, {0: []}, (0, {})

    def last_uses(self) -> Any:
        self.close()
        return self._last

    def pieces(self, start: int, end: int, backward: bool, everything: bool) -> Iterator[tuple[int, int]]:
        self.close()
        order = range(bisect.bisect(self.cuts, start) - 1, bisect.bisect_left(self.cuts, end))
        if backward and order:
            self._spread(order[-1])
        for done, piece in enumerate(reversed(order) if backward else order):
            if self.tape.policy.progress is not None and len(order) > 1:
                self.tape.policy.progress(f"{'backward' if backward else 'forward'} sweep", done, len(order))
            with using(None), np.errstate(all="ignore"):
                interruptibly(self._load, piece, EVERYTHING if everything else FOR_RULES, backward)
            yield max(self.cuts[piece], start), min(self.cuts[piece + 1], end)

    def _load(self, piece: int, keep: int, backward: bool) -> None:
        if self._loaded is None or self._loaded[0] != piece or self._loaded[1] < keep:
            try:
                self._recompute(piece, keep, backward)
            except Missing:  # checkpoints only save time, and the start of the run lacks nothing
                self.forget()
                self._recompute(piece, keep, backward)

    def _recompute(self, piece: int, keep: int, backward: bool) -> None:
        self.unload()
        tape, (first, last), recomputation = self.tape, self.cuts[piece : piece + 2], self._reach(piece, backward)
        slots = tape.column("slots")[first:last]
        general = slots[tape.column("codes")[first:last] == 0]
        low, high = (int(general[0]), int(general[-1]) + 1) if len(general) else (0, 0)
        self._replaced = low, tape.table[low:high], first, slots.copy()
        recomputation.run(first, last, keep)
        self._onward = piece + 1, self._checked(recomputation, piece + 1)
        self._loaded = piece, keep

    def unload(self) -> None:
        self._loaded = None
        if self._replaced is not None:
            (low, steps, first, slots), table = self._replaced, self.tape.table
            table[low : low + len(steps)] = steps
            self.tape.column("slots")[first : first + len(slots)] = slots
            del table[self.tape.sealed_slots :]
            self._replaced = None

    def _reach(self, piece: int, backward: bool) -> Recomputation:
        """At the start of a piece. Going backward, it leaves checkpoints on its way for the pieces before."""
        at = self._before(piece)
        at, state = self._onward if at < self._onward[0] <= piece else (at, self._states[at])
        recomputation, self._onward = Recomputation(self.sealer, self._last, state), (0, {})
        while at < piece:
            while backward and self._spare() < piece - at and max(self._states) > piece + 1:
                self._remove(max(self._states))
            spare = self._spare() if backward else 0
            onward = at + stride(piece - at + 1, spare)
            recomputation.run(self.cuts[at], self.cuts[onward], NOTHING)
            if (at := onward) < piece or spare > 0:
                self._add(at, recomputation.state())
        return recomputation

    def _checked(self, recomputation: Recomputation, piece: int) -> State:
        """The state at the end of a piece, which must be the one that was found there before."""
        state = recomputation.state()
        for row, known in self._states.get(piece, {}).items():
            if row < self.cuts[piece - 1] or row not in state or (type(known) is Version and known.is_logged()):
                continue
            if not _agree(state[row], known.view if type(known) is Version else known):
                message = "a step gave other values when it was computed again"
                hint = "keep all the values instead, by raising %config DiffMagics.tape_budget = ..."
                spans = self.tape.step(row).spans()
                raise DiffmagicError(Finding("limit", "error", (), message, hint, "this has changed", spans))
        return state


def _agree(found: Value, known: Value) -> bool:
    """Up to rounding, which may differ in a formula that stands for a library's function, and in a GPU's sums."""
    if type(known) not in device.MODULES:
        return True
    if found.shape != known.shape or known.dtype.kind not in "fc":
        return bool(found.shape == known.shape and (found == known).all())
    if (found == known).all():
        return True
    scale = np.where(np.isfinite(known), abs(known), 0).max()
    near = abs(found - known) <= np.finfo(known.dtype).eps ** 0.4 * scale
    return bool((near | (found == known) | ((found != found) & (known != known))).all())
