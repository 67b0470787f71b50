"""What a rule may do to the run besides taking steps, so that no rule needs the tape."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from diffmagic.compat import Probe
from diffmagic.core.forms import SCALAR_LIKES, Kind, Value, like
from diffmagic.core.nests import nested_items, plain
from diffmagic.core.op import Op, Unsupported, is_bulky, size_of, step_of
from diffmagic.core.randomness import Bookmark, is_generator
from diffmagic.core.relocation import memory_of
from diffmagic.core.tape import Step, Tape, current_tape, open_tape, using
from diffmagic.core.values import Memory, is_active, is_array, wrap
from diffmagic.dispatch.escapes import escape, gather
from diffmagic.dispatch.foreign import call_foreign
from diffmagic.model.findings import Finding, MutationError

Function = Callable[..., Any]
T = TypeVar("T")
_FAMILIES = dict.fromkeys(["random", "random_sample", "rand", "uniform"], "uniform")
_FAMILIES |= dict.fromkeys(["normal", "standard_normal", "randn", "gauss", "normalvariate"], "normal")


def is_tracing() -> bool:
    return current_tape() is not None


def untraced(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The call on plain values. Nothing is recorded, even if it calls back into code that reads a parameter."""
    with using(None):
        return func(*plain(args), **plain(kwargs))


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """For work that follows the library's own call, which has given the warnings."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def require(probe: Probe) -> None:
    if not probe.holds:
        raise Unsupported(probe.why)


def any_active(values: Value) -> bool:
    return any(map(is_active, nested_items(values)))


def steps_in(values: Value) -> list[Step]:
    return [step for step in map(step_of, nested_items(values)) if step is not None]


def escaped(value: Value, name: str, sources: Sequence[Step], why: str = "") -> Value:
    """A plain number or array that `name` made from `sources`. It is reported if it reaches the loss."""
    tape = open_tape()
    return wrap(tape, value, escape(tape, name, sources, value, why) if sources else None)


def unfollowed(
    func: Function, args: Sequence[Any], kwargs: dict[str, Any], why: str = "", holder: object = None
) -> Any:
    """A call without a rule, on an object that may outlive the run. It may also read what is in `holder`."""
    tape = current_tape()
    if tape is None:
        return untraced(func, *args, **kwargs)
    return call_foreign(func, args, kwargs, why, gather(tape, holder)[0])


def is_marked(value: Value) -> bool:
    """Whether an object was made from traced values that no rule can see in it."""
    return id(value) in open_tape().escapes.marked


def known_memory(value: Value) -> Memory | None:
    """The traced memory that a plain array looks into, if any."""
    return memory_of(open_tape(), value) if is_array(value) else None


def is_sent_to_gpu() -> bool:
    """Whether the run has `--device gpu`, even if it is visiting the host."""
    relocation = open_tape().policy.relocation
    return relocation is not None and relocation.module is not np


@contextlib.contextmanager
def unplaced() -> Iterator[None]:
    """For the block, `--device` moves nothing, so a formula on host arrays stays on the host."""
    policy = open_tape().policy
    module, policy.device = policy.device, None
    try:
        yield
    finally:
        policy.device = module


def refuse_write(message: str, hint: str, label: str) -> NoReturn:
    tape = open_tape()
    tape.refuse(MutationError(Finding("mutation", "error", (), message, hint, label, tape.here())))


def at_end(cleanup: Callable[[], object]) -> None:
    open_tape().workspace.cleanups.append(cleanup)


def once_a_run(make: Callable[[], T]) -> Callable[[], T]:
    """A function that gives what `make` gave at its first call in the present run."""
    made: dict[Tape, T] = {}

    def get() -> T:
        tape = open_tape()
        if tape not in made:
            made[tape] = make()
            at_end(lambda: made.pop(tape))
        return made[tape]

    return get


def sampler() -> Any:
    """The estimator that has taken charge of draws, if any."""
    return open_tape().policy.sampler


def note_seeding(repeatable: bool) -> None:
    """The run has made or seeded a generator. Only a new one with a fixed seed can be replayed."""
    open_tape().policy.seeded.append(repeatable)


def _drawn(sample: Callable[[], Any], generator: object) -> tuple[Value, tuple[Bookmark, ...]]:
    """A draw; and in a long run, if that is smaller, the state from which it can be made again."""
    tape = open_tape()
    before = (Bookmark([generator]),) if tape.policy.lean and is_generator(generator) else ()
    value = sample()
    tape.bytes += size_of(value)
    return value, before if is_bulky(value) else ()


def noise(name: str, sample: Callable[[], Any], value: Value = None, generator: object = None) -> Value:
    """A continuous draw that no parameter affects. It is traced, so that a comparison with it can be recognised."""
    tape = open_tape()
    value, before = _drawn(sample, generator) if value is None else (value, ())
    if like(value) is None:
        return value
    step = tape.add(Op(_FAMILIES.get(name, name), sample, kind=Kind.NOISE, key=sample), before, (), value, False)
    if tape.policy.sampler is not None:
        step.out = tape.policy.sampler.noise(step)
    return wrap(tape, step.out, step)


def draw(name: str, sample: Callable[[], Any], *arguments: Any, generator: object = None) -> Any:
    """A draw without a gradient. `arguments` are what an estimator needs to know its distribution."""
    tape = open_tape()
    value, before = _drawn(sample, generator)
    step = tape.add(Op(name, sample, kind=Kind.DRAW, key=sample), before, gather(tape, arguments)[0], value, False)
    if tape.policy.sampler is not None:
        value = step.out = tape.policy.sampler.draw(step, *arguments)
    if is_array(value) or isinstance(value, float):
        return wrap(tape, value, step)
    step.mark_decision()
    return wrap(tape, value, step) if type(value) in SCALAR_LIKES else value
