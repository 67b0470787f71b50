"""For replay: a library call as one step, whose gradient is taken afresh each time.

Many rules look at the values that they are given, to pick a branch or a mask. A recording of such a rule would keep
those choices, so only the rules that make none are recorded step by step.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.backward import Backward
from diffmagic.core.foreign import is_pure
from diffmagic.core.leaves import argument
from diffmagic.core.op import Op, lift, step_of
from diffmagic.core.registry import Handler, name_of
from diffmagic.core.tape import Kind, Tape, like, state, using
from diffmagic.core.values import Counterpart, is_traced, nested_items, plain

_BLIND = (
    "creation",
    "discrete",
    "draws",
    "elementwise",
    "from_autograd",
    "moves",
    "products",
    "python",
    "reductions",
    "writes",
)
_LOOKING = ("arange", "frexp", "heaviside", "nan_to_num", "partition", "real_if_close", "sort", "trim_zeros")


class NotReplayable(BaseException):
    """Ends a recording: why, and the place to blame."""


def refuse(why: str) -> NotReplayable:
    return NotReplayable(why, state.tape.here() if state.tape is not None else ())


def is_blind(handler: Handler) -> bool:
    """Whether a handler does the same steps whatever the values are."""
    function = getattr(handler.function, "func", handler.function)
    module = getattr(function, "__module__", "")
    if not module.startswith("diffmagic.rules"):
        return True
    family = module.removeprefix("diffmagic.rules.")
    return family in _BLIND and (family == "writes" or getattr(function, "__name__", "") not in _LOOKING)


def call_whole(route: Callable[..., Any], func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    others = [item for item in nested_items((args, kwargs)) if not is_traced(item) and like(item) is None]
    if any(isinstance(item, Counterpart) or callable(item) for item in others) or (
        kwargs and not is_pure(func, kwargs)
    ):
        raise refuse(f"{name_of(func)} is given a function or an object that can't be recorded")
    function, inputs = lift(func, args, kwargs)
    rebuilt = lift(lambda *a, **k: route(func, a, k), args, kwargs)[0]
    with using(None):
        result = function(*plain(inputs))
    parts = result if isinstance(result, tuple | list) else [result]
    if any(like(part) is None for part in parts) or getattr(result, "__dict__", None):
        raise refuse(f"{name_of(func)} gives an object that can't be recorded")
    owners = {id(device.owner(x)) for x in plain(inputs) if type(x) is np.ndarray}
    if any(type(part) is np.ndarray and id(device.owner(part)) in owners for part in parts):
        raise refuse(f"{name_of(func)} gives a view of its argument")

    def rule(g: Any, out: Any, values: Sequence[Any], wanted: Sequence[int]) -> list[Any]:
        tape = Tape()
        try:
            with using(tape):
                leaves = {i: argument("", values[i]) for i in wanted}
                found = rebuilt(*(leaves[i][1] if i in leaves else value for i, value in enumerate(values)))
                pairs = zip(found, g, strict=True) if type(g) is tuple else [(found, g)]
                seeds = [(step_of(part), seed) for part, seed in pairs if seed is not None]
            tape.finish()
            if any(step.op.kind is Kind.ESCAPE and step.live for step in tape.events):
                raise FloatingPointError(f"{name_of(func)} has no gradient here")
            with using(None):
                gradients = Backward(tape).run((step, seed) for step, seed in seeds if step is not None and step.live)
            return [gradients.get(leaves[i][0], np.zeros(*leaves[i][0].like[:2])) for i in wanted]
        finally:
            tape.release()

    return Op(name_of(func), function, joint=rule).run(lambda *_: result, inputs)
