"""Tracing a run and its derivative into a program, and getting a value, gradients or a Jacobian from that."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from diffmagic.compiler.nodes import Translation
from diffmagic.compiler.passes import Recorded
from diffmagic.compiler.program import Program
from diffmagic.core import device
from diffmagic.core.forms import FLOAT64
from diffmagic.core.graph import demote
from diffmagic.core.leaves import argument
from diffmagic.core.nests import plain
from diffmagic.core.op import step_of
from diffmagic.core.tape import Step, Tape
from diffmagic.core.values import Array
from diffmagic.diagnose.jacobian import has_few_columns
from diffmagic.dispatch.whole import NotReplayable
from diffmagic.run.evaluate import Run
from diffmagic.run.objective import Objective

Answer = Literal["value", "gradients", "jacobian"]


class Recording:
    """The names in `batch` are inputs, like the parameters. With `redraw`, random numbers are drawn anew each time.

    A Jacobian takes a run of the program for each row or each column, with a unit vector as its last inputs.
    """

    def __init__(self, objective: Objective, answer: Answer, batch: Mapping[str, Any], redraw: bool) -> None:
        self._answer, self._batch, self.redraws = answer, list(batch), redraw
        self._units: list[Step] = []
        self._by_columns = False
        data: list[Step] = []
        ends: list[tuple[Step | None, Any]] = []
        forward = 0

        def before(tape: Tape) -> None:
            tape.policy.compiling = True
            for name, value in batch.items():
                step, traced = argument(name, value)
                step.live, objective.cell.namespace[name] = False, traced
                if type(traced) is Array:
                    traced._memory.guards = None  # it is no parameter, so the cell may write to it
                data.append(step)

        def after(run: Run) -> None:
            nonlocal forward
            if not all(run.tape.policy.seeded) or (redraw and run.tape.policy.seeded):
                raise NotReplayable("it seeds a shared generator, or makes one without a seed", ())
            if run.tape.escapes.texts:
                raise NotReplayable(
                    "it makes text from a value, and doesn't just print it", run.tape.escapes.texts[0][1].spans()
                )
            forward = run.tape.size
            ends.extend((step_of(value), plain(value)) for value in (run.result, *self._derivatives(run)))

        with objective.run(before=before, after=after) as run:
            nodes = Translation(run.tape, redraw, forward)
            outputs = [nodes.constant(value) if step is None else nodes.of(step) for step, value in ends]
            inputs = [nodes.of(step) for step in (*run.leaves.values(), *data, *self._units)]
            self._program = Program(nodes.nodes, inputs, outputs)  # before the run's writes are taken back
        self._leaves = list(run.leaves)
        kinds: set[Any] = {FLOAT64, *(node.dtype for node in nodes.nodes)}
        self.eps = max(float(np.finfo(kind).eps) for kind in kinds if kind.kind in "fc")  # of its coarsest step

    def _derivatives(self, run: Run) -> list[Any]:
        self._reached: dict[str, Step] = {}
        if self._answer == "value" or run.step is None or not run.step.live:
            return []
        shape, dtype, module = run.step.like
        seed, start = module.ones(shape, dtype)[()], run.tape.size
        if self._answer == "jacobian":
            if any(0 in step.like[0] for step in (run.step, *run.leaves.values())):
                raise NotReplayable("its result or a parameter is empty", ())
            source, seed = argument("seed", seed)
            self._units = [source]
        found = Recorded(run.tape, 0, start).run([(run.step, seed)])
        self._reached = {name: leaf for name, leaf in run.leaves.items() if leaf in found}
        gradients = [found[leaf] for leaf in self._reached.values()]
        real = all(leaf.like[1].kind == "f" for leaf in self._reached.values())
        self._by_columns = bool(self._units) and real and has_few_columns(shape, self._reached.values())
        return [self._column(run.tape, start, gradients)] if self._by_columns else gradients

    def _column(self, tape: Tape, start: int, gradients: list[Any]) -> Any:
        """The backward pass is linear in its seed, so going back over it towards the seed alone gives a column."""
        ends, source, were = list(map(step_of, gradients)), self._units[0], tape.column("flags").copy()
        demote(tape, 0, source.index)
        units = [argument("unit", leaf.like[2].ones(*leaf.like[:2])[()]) for leaf in self._reached.values()]
        self._units = [step for step, _ in units]
        seeds = [(end, unit) for end, (_, unit) in zip(ends, units, strict=True) if end is not None and end.live]
        found = Recorded(tape, start).run(seeds)
        tape.column("flags")[: len(were)] = were
        return found.get(source, source.like[2].zeros(*source.like[:2]))

    def __call__(self, values: Mapping[str, Any], batch: Mapping[str, Any], rewind: Callable[[], None]) -> Any:
        """The value, and each reached leaf's derivative in autograd's convention. The next call may overwrite them.

        `rewind` sets the random generators back to where they are now.
        """
        inputs = [*map(values.get, self._leaves), *map(batch.get, self._batch)]
        units = [np.zeros(*step.like[:2]) for step in self._units]
        if not units:
            value, *gradients = self._program(inputs)
            return value, dict(zip(self._reached, gradients, strict=True))
        found: list[list[list[Any]]] = [[] for _ in units]
        for unit, runs in zip(units, found, strict=True):
            for i in range(unit.size):
                unit.flat[i] = 1
                rewind()
                value, *parts = self._program([*inputs, *units])
                runs.append([device.module_of(part).array(part) for part in parts])
                unit.flat[i] = 0
        if self._by_columns:
            blocks = [np.stack([column for (column,) in runs], -1) for runs in found]
        else:
            blocks = [np.stack(rows) for rows in zip(*found[0], strict=True)]
        pairs = zip(self._reached.items(), blocks, strict=True)
        return value, {name: block.reshape(np.shape(value) + leaf.like[0]) for (name, leaf), block in pairs}
