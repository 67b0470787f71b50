"""A run as a program, and getting a value, gradients or a Jacobian from that."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import numpy as np

from diffmagic.compiler.program import Mode, Program
from diffmagic.compiler.rows import Rows
from diffmagic.compiler.turns import Turns
from diffmagic.core import device
from diffmagic.core.forms import FLOAT64, REAL, Kind
from diffmagic.core.nests import plain
from diffmagic.core.randomness import Bookmark
from diffmagic.core.tape import Step
from diffmagic.core.values import copied
from diffmagic.diagnose.jacobian import has_few_columns
from diffmagic.dispatch.whole import NotReplayable
from diffmagic.run.evaluate import Run

Answer = Literal["value", "gradients", "jacobian"]


def turns_of(run: Run, answer: Answer, redraw: bool) -> Turns:
    """With `redraw`, random numbers are drawn anew in each replay. Otherwise the cell's own seed fixes them."""
    tape = run.tape
    if not all(tape.policy.seeded) or (redraw and tape.policy.seeded):
        raise NotReplayable("it seeds a shared generator, or makes one without a seed", ())
    if tape.escapes.texts:
        raise NotReplayable("it makes text from a value, and doesn't just print it", tape.escapes.texts[0][1].spans())
    if not (redraw or tape.policy.seeded) and any(step.op.kind in (Kind.NOISE, Kind.DRAW) for step in tape.events):
        raise NotReplayable("it draws from a copy of a generator", ())
    return Turns(Rows(tape, run.step, redraw, answer != "value"))


class Recording:
    """The steps in `batch` are inputs, like the parameters. `watched` is that of a `Memory`.

    A Jacobian takes a run of the program for each row or each column.
    """

    def __init__(
        self, run: Run, turns: Turns, answer: Answer, batch: Mapping[str, Step], watched: Collection[int]
    ) -> None:
        rows, self._leaves, self._batch = turns.rows, list(run.leaves), list(batch)
        self.redraws = bool(rows.draws.any())
        reached = {name: leaf for name, leaf in run.leaves.items() if rows.moving[leaf.index]}
        self._shapes = {name: leaf.like[0] for name, leaf in reached.items()}
        self._constant = None if run.step else copied(plain(run.result))
        mode: Mode = "adjoints" if reached else "values"
        ends = [run.step] if reached and run.step else []
        self._is_jacobian = answer == "jacobian" and bool(reached)
        if self._is_jacobian:
            if any(0 in step.like[0] for step in (*ends, *run.leaves.values())):
                raise NotReplayable("its result or a parameter is empty", ())
            real = all(leaf.like[1].kind == "f" for leaf in reached.values())
            if real and has_few_columns(ends[0].like[0], reached.values()):
                mode, ends = "tangents", list(reached.values())
        self._seeds, self._by_columns = (
            [1.0 if step.like is REAL else np.ones(*step.like[:2]) for step in ends],
            mode == "tangents",
        )
        inputs = [step.index for step in (*run.leaves.values(), *batch.values())]
        self._program = Program(turns, inputs, mode, watched)
        self.bytes, self.has_calls = self._program.bytes, self._program.has_calls
        kinds: set[Any] = {FLOAT64, *(form.dtype for form in rows.forms)}
        self.eps = max(float(np.finfo(kind).eps) for kind in kinds if kind.kind in "fc")  # of its coarsest step

    def value(self, values: Mapping[str, Any], start: Bookmark, report: Callable[..., None]) -> Any:
        """Whatever the answer, one run of the program gives the value. There must be no batch."""
        made = self._program([*map(values.get, self._leaves), *self._seeds], start.generators, report)
        return made[0] if made else self._constant

    def __call__(
        self, values: Mapping[str, Any], batch: Mapping[str, Any], start: Bookmark, report: Callable[..., None]
    ) -> tuple[Any, dict[str, Any]]:
        """The value, and each reached leaf's derivative in autograd's convention.

        The next call may overwrite any that looks into other memory. `start` is where the random generators are now.
        """
        inputs = [*map(values.get, self._leaves), *map(batch.get, self._batch)]
        if not self._is_jacobian:
            made = self._program(inputs + self._seeds, start.generators, report)
            value, *gradients = made or [self._constant]
            return value, dict(zip(self._shapes, gradients, strict=True))
        units = [np.zeros_like(seed) for seed in self._seeds]
        found: list[list[list[Any]]] = [[] for _ in units]
        for unit, runs in zip(units, found, strict=True):
            for i in range(unit.size):
                unit.flat[i] = 1
                start()
                value, *parts = self._program(inputs + units, start.generators, report)
                runs.append([device.module_of(part).array(part) for part in parts])
                unit.flat[i] = 0
        if self._by_columns:
            blocks = [np.stack([column for (column,) in runs], -1) for runs in found]
        else:
            blocks = [np.stack(rows) for rows in zip(*found[0], strict=True)]
        pairs = zip(self._shapes.items(), blocks, strict=True)
        return value, {name: block.reshape(np.shape(value) + shape) for (name, shape), block in pairs}
