"""Recording a sealed tape again on another, with a tangent beside each value.

The gradient of the result's tangent is a product with the Hessian. Unlike a recorded backward sweep, the new tape uses
each value close to where it was made, so it too can be kept within the budget.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from diffmagic.core.adoption import adopt
from diffmagic.core.forms import Kind, Value, blank
from diffmagic.core.forward import Forward
from diffmagic.core.indexing import setitem
from diffmagic.core.interrupts import deliver
from diffmagic.core.nests import nested_map
from diffmagic.core.op import COPY, DECIDE, LEAF, PICK, READ, WRITE, fresh
from diffmagic.core.recomputation import Recomputation, drawn_again
from diffmagic.core.tape import Step, Tape
from diffmagic.core.values import copied


class Retracing(Recomputation):
    """`leaves` has a tracer for the row of each leaf."""

    def __init__(self, tape: Tape, leaves: Mapping[int, Value]) -> None:
        super().__init__(tape.checkpoints.sealer, tape.checkpoints.last_uses(), leaves)

    def tangent(self, directions: Mapping[int, Value], result: int, finite: bool) -> Value:
        """That of the row `result`, traced; or None. With `finite`, a tangent that isn't finite is dropped."""
        sweep = Forward(self.tape, 1, 0, result + 1, finite)
        sweep.prepare({row: np.expand_dims(direction, 0) for row, direction in directions.items()}, [result])
        for step in self.retraced(result + 1):
            sweep.visit(step)
        return sweep.of(result)

    def retraced(self, end: int) -> Iterator[Step]:
        """Each step before `end`, once it has been recorded again and while its arguments are still held."""
        tape = self.tape
        for index in range(end):
            deliver()
            if tape.policy.progress is not None and not index & 0xFF:
                tape.policy.progress("forward sweep", index, end)
            step = tape.step(index)
            if index not in self.values and not tape.is_passive(index):
                self.retrace(step)
            yield step
            for row in (*map(step.parent, range(step.count)), index):
                self.release(index, row)

    def retrace(self, step: Step) -> None:
        op, index = step.op, step.index
        known = self.sealer.numbers.get(index, step.out)
        if op is DECIDE:
            return self.decide(step)
        if op is WRITE and not step.kept:
            return self._rewrite(step)
        if op is WRITE:  # a parameter inside a block
            before = step.out.copy("K") if step.parent(0) < 0 else self.value(step.parent(0)).copy("K")
            self.values[index] = fresh(before)
            return setitem(self.at(index, step.args[0]), ..., self.value(step.parent(1)))
        if op is LEAF and self.tape.is_live(step.parent(0)):  # the argument of an inner gradient
            out = COPY(self.value(step.parent(0)))
        elif known is not None and not (step.live and op.kind is Kind.SMOOTH):
            out = nested_map(adopt, known)
        elif op is READ:
            step.args = step.args[0], self.key(step.args[1], index)
            out = self.read(step)
        elif op is PICK:
            out = self.value(step.parent(0))[step.args[0]]
        elif op.kind in (Kind.NOISE, Kind.DRAW):
            out = fresh(drawn_again(step))
        elif step.kept and known is None:
            return None
        else:
            bare = not self.tape.is_general(index)
            given = [None if bare and step.parent(k) >= 0 else arg for k, arg in enumerate(step.args)]
            step.args = [self.value(step.parent(k)) if arg is None else adopt(arg) for k, arg in enumerate(given)]
            forward = op.forward if known is None else lambda *_, **__: nested_map(copied, known)
            out = op.run(forward, step.args, step.options)
        step.out = self.values[index] = out
        return None

    def _rewrite(self, step: Step) -> None:
        index, record, (path, key, *constant) = step.index, step.options, step.args
        step.args = path, self.key(key, index)
        value = adopt(constant[0]) if step.parent(1) < 0 else self.value(step.parent(1))
        if record.whole and step.form is not None:
            self.values[index] = fresh(blank(step.form))
            self.owned.add(index)
        else:
            self.writable(index, step.parent(0), False)
        target = self.at(index, path)
        if record.won is ...:
            step.options = self.with_winners(record, target, step.args[1])
        setitem(target, step.args[1], value, record.add)
