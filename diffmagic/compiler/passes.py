"""The backward pass as it is recorded for replay."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from diffmagic.core.backward import Backward
from diffmagic.core.lifting import lift
from diffmagic.core.nests import plain
from diffmagic.core.op import Op
from diffmagic.core.tape import Step, using
from diffmagic.dispatch.bridge import boxes
from diffmagic.dispatch.whole import pulled


class Recorded(Backward):
    """A traced backward pass in which a rule that might look at values is one step."""

    def run(self, seeds: Iterable[tuple[Step, Any]]) -> dict[Step, Any]:
        self.tape.policy.in_rules = True
        return super().run(seeds)

    def pull(self, step: Step, g: Any, wanted: list[int]) -> Sequence[Any]:
        if step.op.replayable:
            return super().pull(step, g, wanted)
        op, options = step.op, step.options
        likes = [step.parents[i].like for i in wanted]  # type: ignore[union-attr]

        def gradients(g: Any, out: Any, args: Sequence[Any]) -> tuple[Any, ...]:
            parts = zip(op.pull(g, out, args, wanted, options), likes, strict=True)
            return tuple(module.zeros(shape, dtype) if x is None else np.copy(x) for x, (shape, dtype, module) in parts)

        def transposed(g: Any, out: Any, values: Sequence[Any], wanted: Sequence[int]) -> list[Any]:
            with boxes():
                return pulled(function, op.name, g, values, wanted)

        function, inputs = lift(gradients, (g, *self.saved(step)), {})
        with using(None):
            values = function(*plain(inputs))
        found: Sequence[Any] = Op(op.name + " rule", function, joint=transposed).run(lambda *_: values, inputs)
        return found
