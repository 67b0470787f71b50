"""For replay: a library call as one step, whose gradient is taken afresh each time.

Many rules look at the values that they are given, to pick a branch or a mask. A recording of such a rule would keep
those choices, so only the rules that make none are recorded step by step.
"""

from collections.abc import Callable, Sequence
from typing import Any

from diffmagic.core import device
from diffmagic.core.backward import Backward
from diffmagic.core.forms import Function, Kind, Value, like
from diffmagic.core.leaves import argument
from diffmagic.core.lifting import key_of_call, lift
from diffmagic.core.nests import Counterpart, nested_items, plain
from diffmagic.core.op import Op, step_of
from diffmagic.core.tape import Tape, current_tape, open_tape, using
from diffmagic.core.values import is_array, is_traced
from diffmagic.dispatch.registry import name_of
from diffmagic.dispatch.traits import is_pure

DELICATE: set[Op] = set()  # where one of these meets its tie, only a diagnosis can tell the gradient


class NotReplayable(BaseException):
    """Ends a recording: why, and the place to blame."""


def refuse(why: str) -> NotReplayable:
    return NotReplayable(why, open_tape().here() if current_tape() is not None else ())


def note_obstacle(why: str) -> None:
    if open_tape().policy.departs():
        raise refuse(why)


def call_whole(route: Callable[..., Any], func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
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
    owners = {id(device.owner(x)) for x in plain(inputs) if is_array(x)}
    if any(is_array(part) and id(device.owner(part)) in owners for part in parts):
        raise refuse(f"{name_of(func)} gives a view of its argument")

    def rule(g: Value, out: Value, values: Sequence[Any], wanted: Sequence[int]) -> list[Any]:
        return pulled(rebuilt, name_of(func), g, values, wanted)

    return Op(name_of(func), function, joint=rule, key=key_of_call(function)).run(lambda *_: result, inputs)


def pulled(
    function: Callable[..., Any], name: str, g: Value, values: Sequence[Any], wanted: Sequence[int]
) -> list[Any]:
    """The gradients of a function's arguments at `wanted`, from a tape of its own."""
    tape = Tape()
    try:
        with using(tape):
            leaves = {i: argument("", values[i]) for i in wanted}
            found = function(*(leaves[i][1] if i in leaves else value for i, value in enumerate(values)))
            pairs = zip(found, g, strict=True) if type(g) is tuple else [(found, g)]
            seeds = [(step_of(part), seed) for part, seed in pairs if seed is not None]
        tape.finish()
        if any(step.op.kind is Kind.ESCAPE and step.live for step in tape.events):
            raise FloatingPointError(f"{name} has no gradient here")
        sweep = Backward(tape)
        sweep.ties = [] if any(step.op in DELICATE for step in tape.general()) else None
        gradients = sweep.run((step, seed) for step, seed in seeds if step is not None and step.live)
        if any(tape.step(row).op in DELICATE and tied for row, tied in sweep.ties or ()):
            raise FloatingPointError(f"{name} has values that lie close together")
        return [gradients.get(leaf, leaf.like[2].zeros(*leaf.like[:2])) for leaf, _ in leaves.values()]
    finally:
        for cleanup in reversed(tape.workspace.cleanups):
            cleanup()
        tape.release()
