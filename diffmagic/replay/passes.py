"""The backward pass as it is recorded for replay."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.core.backward import Backward
from diffmagic.core.bridge import boxes
from diffmagic.core.op import ASSEMBLE, Op, lift
from diffmagic.core.tape import Step, using
from diffmagic.core.values import plain
from diffmagic.core.whole import pulled
from diffmagic.replay.operations import FORMULAS

# Besides the elementwise functions that kernels have, the steps whose rules do the same whatever the values are.
_BLIND_RULES = ("array", "cast", "clip", "concatenate", "copy", "matmul", "mean", "sum", "transfer", "where")


def _is_blind(step: Step) -> bool:
    op = step.op
    numpys = op.elementwise and op.name in FORMULAS and getattr(np, op.name, None) is op.forward
    if op.tie is not None and not step.like[0]:  # its rule compares numbers, and each comparison would be a guard
        numpys = False
    return bool(numpys or op.name in _BLIND_RULES) and (
        op.joint is None or op is ASSEMBLE or "ends" in (step.options or ())
    )


class Recorded(Backward):
    """A traced backward pass in which a rule that might look at values is one step."""

    watchful = False

    def pull(self, step: Step, g: Any, wanted: list[int]) -> Sequence[Any]:
        if _is_blind(step):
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
