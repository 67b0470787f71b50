"""Groups of statements as loops: a kernel, which many loops may share, and the numbers that it is run with."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from diffmagic.compiler.memory import REGION_BITS
from diffmagic.compiler.operations import COSTLY
from diffmagic.compiler.places import ITEM_SIZES, Block, Place, Shape, Shift, fresh
from diffmagic.compiler.statements import Call, Statement

_MOST_STEPS = 2500  # to compile; the statements of the rarest kernels beyond that get one loop each
_SHARE = 60_000  # operations that are worth handing to a thread
_MOST_SHARES = 8  # it doesn't depend on the machine, so neither does the rounding of a sum
FIXED, ADJACENT, STRIDED = range(3)  # how an operand moves along the innermost axis
SOLVE = (("solve", 0, 1),)


class Kernel(NamedTuple):
    """The body of a loop over `rank` axes.

    A step is an elementwise operation with the numbers of the steps that give its arguments, or one of:
    (load, operand), (take, operand, operand of offsets), (store, operand, step), (sum, operand, step), which adds,
    (total, operand, step), which stores the sum over the innermost axis, and (put or scatter, operand, offsets, step).
    `SOLVE` alone stands for the host's solver, which overwrites a matrix and its right-hand sides.
    """

    rank: int
    operands: tuple[tuple[str, int], ...]  # the dtype of each, and how it moves
    steps: tuple[tuple[Any, ...], ...]


class Loop(NamedTuple):
    kernel: Kernel
    shape: Shape
    places: Sequence[Place]

    def numbers(self) -> list[int]:
        """The shape, and then the address and the strides of each operand."""
        if not self.shape:
            return [place.block.address + place.offset for place in self.places]
        return [*self.shape, *(n for p in self.places for n in (p.block.address + p.offset, *p.strides))]

    def shifts(self) -> list[tuple[Shift, ...]]:
        """What each of those numbers is moved by."""
        still: list[tuple[Shift, ...]] = [()] * len(self.shape)
        return still + [shift for place in self.places for shift in (place.shift, *still)]

    @property
    def work(self) -> int:
        return _work(self.shape, self.kernel.steps)


class Shared(NamedTuple):
    """The parts of a long loop, which threads may run in any order."""

    loops: Sequence[Loop]

    @property
    def places(self) -> list[Place]:
        return [place for loop in self.loops for place in loop.places]


class Template:
    """A kernel, with what all its loops have in common. A number is a constant plus, perhaps, an argument.

    The arguments of a loop are its numbers at `columns`.
    """

    def __init__(self, kernel: Kernel, loops: list[Loop]) -> None:
        self.kernel, self.columns = kernel, list[int]()
        self.numbers: list[tuple[int, int | None]] = []
        rows, arguments = np.array([loop.numbers() for loop in loops], np.int64), dict[Any, int]()
        firsts, shifts = rows[0].tolist(), zip(*[loop.shifts() for loop in loops], strict=True)
        for column, (first, change, shift) in enumerate(zip(firsts, (rows - rows[0]).T, shifts, strict=True)):
            if not (first >> REGION_BITS > 0 or any(shift) or change.any()):
                self.numbers.append((first, None))
                continue
            argument = arguments.setdefault((max(first >> REGION_BITS, 0), change.tobytes(), shift), len(self.columns))
            self.columns += [column] * (argument == len(self.columns))
            self.numbers.append((first - firsts[self.columns[argument]], argument))
        self.count = len(self.columns)

    def operand(self, index: int) -> list[tuple[int, int | None]]:
        """An operand's address and strides."""
        start = self.kernel.rank + index * (self.kernel.rank + 1)
        return self.numbers[start : start + self.kernel.rank + 1]


def templates(items: Iterable[Loop | Shared | Call]) -> dict[Kernel, Template]:
    alike = defaultdict(list)
    for item in items:
        for loop in [item] if type(item) is Loop else item.loops if type(item) is Shared else []:
            alike[loop.kernel].append(loop)
    return {kernel: Template(kernel, loops) for kernel, loops in alike.items()}


class _Draft:
    """A group's steps, before it is known which of its results anything else reads."""

    def __init__(self, statements: list[Statement]) -> None:
        self.statements, self.shape = statements, statements[0][1].shape
        self.places: list[Place] = []
        self.results: dict[Place, int] = {}
        places, results, steps, values = self.places, self.results, list[tuple[Any, ...]](), dict[Place, int]()
        uncertain = () if self.shape else _uncertain(statements)  # `fusion` keeps those of arrays apart
        for op, out, args in statements:
            step: list[Any] = [op]
            if op in ("sum", "take", "put", "scatter"):
                direct, args = (args, ()) if op == "take" else ((out, *args[:-1]), args[-1:])
                for place in direct:
                    place.block.stored = True
                    step.append(len(places))
                    places.append(place)
            for arg in args:
                value = values.get(arg)
                if value is None:
                    value = values[arg] = len(steps)
                    steps.append(("load", len(places)))
                    places.append(arg)
                    arg.block.stored = True
                step.append(value)
            if op != "copy":
                steps.append(tuple(step))
                value = len(steps) - 1
            if out.block in uncertain:
                for place in [place for place in values if place.block is out.block]:
                    del values[place]
            if op not in ("sum", "put", "scatter"):
                if out.kind == "f":
                    steps.append(("single", value))
                    value = len(steps) - 1
                values[out] = results[out] = value  # type: ignore[assignment]
                if out.block in uncertain:
                    steps.append(("store", len(places), results.pop(out)))
                    places.append(out)
        self.steps = tuple(steps)


class Looping:
    """Without `threads` the loops are for a GPU, where each entry may have a thread of its own."""

    def __init__(self, zero: Place, threads: bool) -> None:
        self._zero, self._threads = zero, threads

    def of(self, procedures: Sequence[tuple[list[list[Statement] | Call], int]]) -> list[list[Loop | Shared | Call]]:
        """The loops of some lists of groups, each of which is run a number of times."""
        drafts: list[list[Any]] = [
            [x if isinstance(x, Call) else _Draft(x) for x in groups] for groups, _ in procedures
        ]
        uses: Counter[Any] = Counter()
        for own, (_, runs) in zip(drafts, procedures, strict=True):
            for draft in own:
                if type(draft) is Call:
                    for place in draft.places:
                        place.block.stored = True
                else:
                    uses[draft.steps] += runs * (1 + math.prod(draft.shape) // 64)
        room, rare = _MOST_STEPS, set()
        for steps, _ in uses.most_common():
            room -= len(steps)
            if room < 0:
                rare.add(steps)
        if rare:
            drafts = [[piece for draft in own for piece in _pieces(draft, rare)] for own in drafts]
        return [[loop for draft in own for loop in self._items(draft)] for own in drafts]

    def _items(self, draft: _Draft | Call) -> Iterable[Loop | Shared | Call]:
        if not isinstance(draft, Call):
            return self._loops(draft, True)
        if draft.function is not None:
            return [draft]
        return [Loop(Kernel(2, (("d", ADJACENT),) * 2, SOLVE), draft.places[1].shape, draft.places)]

    def _loops(self, draft: _Draft, divisible: bool = False) -> Iterator[Loop | Shared]:
        places, steps = draft.places, draft.steps
        for place, value in draft.results.items():
            if place.block.stored or place.block.lasting:
                steps += (("store", len(places), value),)
                places.append(place)
        if not draft.shape:
            yield Loop(Kernel(0, tuple([(place.kind, FIXED) for place in places]), steps), (), places)
            return
        places = _arranged(places, [step[1] for step in steps if step[0] in ("store", "sum")])
        shape, shares = places[0].shape, 1
        if divisible and self._threads and not any(step[0] == "scatter" for step in steps):
            shares = 1 << max(1, min(_MOST_SHARES, shape[0], _work(shape, steps) // _SHARE)).bit_length() - 1
        partial: dict[int, Place] = {}  # each share's own sum, where they would add to the same entries
        finish = []
        for i, (op, operand, *rest) in enumerate(steps):
            if op == "sum":
                sums = _distinct(places[operand])
                if shares > 1 and not places[operand].strides[0]:
                    whole, sums = sums, fresh((shares, *sums.shape[1:]))
                    partial[operand] = sums
                    places[operand] = sums.indexed(0).spread(shape)
                    finish.append(("sum", whole.spread(sums.shape), (sums.spread(sums.shape),)))
                strides = places[operand].strides
                if self._threads and not strides[-1] and all(strides[:-1]):
                    steps = (*steps[:i], ("total", operand, *rest), *steps[i + 1 :])
                else:
                    sums.block.stored = True
                    yield from self._loops(
                        _Draft([("copy", sums.spread(sums.shape), (self._zero.spread(sums.shape),))])
                    )
        kernel = Kernel(len(shape), tuple([(place.kind, _movement(place)) for place in places]), steps)
        if shares == 1:
            yield Loop(kernel, shape, places)
            return
        loops = []
        for share in range(shares):
            rows = slice(shape[0] * share // shares, shape[0] * (share + 1) // shares)
            mine = [place.indexed(rows) for place in places]
            for operand, sums in partial.items():
                mine[operand] = mine[operand]._replace(offset=share * sums.strides[0])
            loops.append(Loop(kernel, mine[0].shape, mine))
        yield Shared(loops)
        for statement in finish:
            yield from self._loops(_Draft([statement]))


def _work(shape: Shape, steps: Sequence[tuple[Any, ...]]) -> int:
    return math.prod(shape) * sum([10 if step[0] in COSTLY else 1 for step in steps])


def _uncertain(statements: list[Statement]) -> set[Block]:
    """The blocks in which two places may be the same entry in some turn, though they differ in others."""
    shifts: dict[Block, tuple[Shift, ...]] = {}
    found = set()
    for op, out, args in statements:
        found.update(
            [place.block for place in (out, *args) if shifts.setdefault(place.block, place.shift) != place.shift]
        )
        if op in ("take", "put", "scatter"):
            found.add((args[0] if op == "take" else out).block)
    return found


def _pieces(draft: _Draft | Call, rare: set[Any]) -> list[_Draft | Call]:
    if isinstance(draft, Call) or draft.steps not in rare:
        return [draft]
    return [_Draft([statement]) for statement in draft.statements]


def _distinct(place: Place) -> Place:
    """Each entry once."""
    return place._replace(shape=tuple(n if stride else 1 for n, stride in zip(place.shape, place.strides, strict=True)))


def _movement(place: Place, axis: int = -1) -> int:
    stride = place.strides[axis]
    return FIXED if not stride else ADJACENT if stride == ITEM_SIZES[place.kind] else STRIDED


def _arranged(places: list[Place], written: list[int]) -> list[Place]:
    """The places with the cheapest axis innermost, and with axes merged where all of them allow it."""
    shape = places[0].shape
    if len(shape) == 1:
        return places

    def cost(axis: int) -> float:
        strided = [_movement(place, axis) == STRIDED for place in places]
        return sum(strided) + sum(strided[i] for i in written) + 16 / shape[axis]

    axes: list[tuple[int, list[int]]] = []
    for axis in sorted(range(len(shape)), key=cost, reverse=True):
        n, strides = shape[axis], [place.strides[axis] for place in places]
        if axes and all(outer == inner * n for outer, inner in zip(axes[-1][1], strides, strict=True)):
            n *= axes.pop()[0]
        axes.append((n, strides))
    shape = tuple(n for n, _ in axes)
    return [place.at(0, shape, tuple([s[i] for _, s in axes])) for i, place in enumerate(places)]
