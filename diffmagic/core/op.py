"""Operations: a function of plain values with its rules, and the recording of one call."""

import dis
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diffmagic.core.device import MODULES, module_of, transfer
from diffmagic.core.layout import path_of
from diffmagic.core.tape import SCALAR_LIKES, Kind, Step, Tape, like, state
from diffmagic.core.threads import in_turn
from diffmagic.core.values import (
    ATOMS,
    Array,
    Counterpart,
    Scalar,
    adopt,
    copied,
    is_active,
    is_array,
    nested_items,
    nested_map,
    plain,
    rebuild,
    wrap,
)

Rule = Callable[..., Any]
KEEP_BELOW = 4096  # smaller arrays are kept whether or not a rule reads them


class Unsupported(Exception):
    """A rule doesn't cover these arguments, so the call falls back to finite differences or is reported."""


@dataclass(eq=False, slots=True)
class Op:
    """A primitive operation. Call it on plain or traced values.

    `rules[i](g, out, *args, **options)` is the gradient of argument `i`, or `rules[i]` is None. The backward pass
    sums it over broadcast axes and restores its dtype. Complex gradients follow autograd's convention,
    d/dre - 1j * d/dim, under which a holomorphic function's rule is `g * f'(x)` and a linear one's is its transpose.
    If `forward` returns a tuple, `g` is a tuple with None for unused results. `forward` must return new arrays.
    """

    name: str
    forward: Callable[..., Any]
    rules: Sequence[Rule | None] = ()
    joint: Rule | None = None  # instead of rules: joint(g, out, args, wanted, **options) gives one for each of `wanted`
    kind: Kind = Kind.SMOOTH
    elementwise: bool = False
    tie: Rule | None = None  # like a rule; true where the gradient that arrives is split by a convention
    cusp: bool = False  # like a norm at zero: where the rule gives 0 / 0, the convention is zero
    root: Callable[..., bool] | None = None  # given the arguments: an infinite slope is no worse than a square root's
    factors: bool = False  # a product of two arguments, so a scalar's gradient is one dot product
    numeric: bool = False  # the rule uses finite differences
    host_only: bool = False  # the rule needs a function that CuPy lacks
    blind: bool = False  # its rules choose nothing by plain values, so their steps can be recorded for replay
    moves: Any = None  # if it only moves entries: their numbers in the result, and each argument's first number
    structural: bool = False  # the backward pass handles it itself
    _reads: list[frozenset[int] | None] = field(default_factory=list)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.run(self.forward, args, options)

    @in_turn
    def run(self, forward: Callable[..., Any], args: Sequence[Any], options: Any = None) -> Any:
        """Apply the operation, taking its value from `forward`."""
        tape = state.tape
        if tape is not None and tape.device is not None and self is not MOVE:
            args = [placed(asarray(arg) if type(arg) in (list, tuple) else arg) for arg in args]
        values: list[Any] = []
        parents: list[Step | None] = []
        arrays: list[int] = []
        active = live = False
        for arg in args:
            kind, parent = type(arg), None
            if kind is list or kind is tuple:
                arg = asarray(arg)
                kind = type(arg)
                args = (*args[: len(values)], arg, *args[len(values) + 1 :])
            if kind is Array:
                arrays.append(len(values))
                if arg._tape is tape:
                    parent = arg._step if arg._version == arg._memory.version else read(arg)
                arg = arg._value
            elif kind is Scalar:
                if arg._tape is tape:
                    parent = arg._step
                arg = arg._value
            elif kind in MODULES:
                arrays.append(len(values))
            if parent is not None:
                active = True
                if parent.live and self.kind is Kind.SMOOTH:
                    if self.joint is None and self.rules[len(values)] is None:
                        raise Unsupported(f"argument {len(values) + 1} of {self.name} has no rule")
                    live = True
            values.append(arg)
            parents.append(parent)
        if self.host_only and live and module_of(*values) is not np:
            raise Unsupported("its rule needs a function that CuPy lacks")
        if options:
            options = constant(options)
            out = forward(*values, **options)
        else:
            out = forward(*values)
        if tape is None:
            return out
        kind = type(out)
        if not active:
            return wrap(tape, out, None) if kind in MODULES else nested_map(fresh, out)
        step = tape.add(self, values, parents, out, live, options or None)
        if arrays or kind not in SCALAR_LIKES:
            self.save(tape, step, args, arrays)
        if kind in MODULES:
            return wrap(tape, out, step)
        if kind in SCALAR_LIKES:
            whole = self.kind is Kind.FLAT and not isinstance(out, float | complex | np.inexact)
            if whole and not (tape.in_rules and self.elementwise):
                tape.decisions.append(step)
                return out
            return wrap(tape, out, step)
        if isinstance(out, tuple | list):
            return picks(tape, step)
        raise Unsupported(f"{self.name} gave a {kind.__name__}")

    def save(self, tape: Tape, step: Step, args: Sequence[Any], arrays: Sequence[int]) -> None:
        """Make sure that the step's arrays stay right until its rule runs, and drop large ones that it won't read."""
        values: Any = step.args
        for i in arrays:
            arg, value = args[i], values[i]
            mine = type(arg) is Array and arg._tape is tape
            large = value.size >= KEEP_BELOW
            if large and not self._is_read(step, i) and not (tape.compiling and step.parents[i] is None):
                if step.parents[i] is not None:
                    values[i] = None
                elif mine:
                    arg._memory.count(tape)
                else:
                    tape.bytes += value.nbytes
            elif mine and not arg._memory.foreign:
                arg._memory.used = True
                arg._memory.count(tape)
            else:
                values[i] = value.copy()
                tape.bytes += value.nbytes
        if getattr(step.out, "size", 0) >= KEEP_BELOW and not self._is_read(step, -1):
            step.out = None
        tape.bytes += size_of((step.out, step.options and dict(step.options), self.moves))

    def _is_read(self, step: Step, position: int) -> bool:
        """Whether a rule that will run reads argument `position`. The result is at -1."""
        if self.kind is not Kind.SMOOTH:
            return position < 0
        if not self._reads:
            self._reads = [_reads(rule) for rule in (self.joint, self.tie, *self.rules)]
        if self.joint is not None:
            joint = self._reads[0]
            return joint is None or min(position, 0) in joint
        due = [self._reads[2 + i] for i, parent in enumerate(step.parents) if parent is not None and parent.live]
        return any(reads is None or position in reads for reads in [self._reads[1], *due])

    def pull(self, g: Any, out: Any, args: Sequence[Any], wanted: Sequence[int], options: Any) -> Sequence[Any]:
        """The gradients of the arguments at `wanted`."""
        if self.joint is not None:
            gradients: Sequence[Any] = self.joint(g, out, args, wanted, **(options or {}))
            return gradients
        rules: Any = self.rules
        return [rules[i](g, out, *args, **(options or {})) for i in wanted]


def size_of(value: Any) -> int:
    """The bytes of the plain arrays in a nest."""
    return sum(item.nbytes for item in nested_items(value) if type(item) in MODULES)


def _reads(rule: Rule | None) -> frozenset[int] | None:
    """The positions among (out, *args), from -1, that a rule's code mentions; None if that can't be told."""
    if rule is None:
        return frozenset()
    code = getattr(rule, "__code__", None)
    if code is None or code.co_flags & 0x04:  # takes *args
        return None
    names = set(code.co_cellvars)
    for instruction in dis.get_instructions(code):
        if "LOAD_FAST" in instruction.opname:
            names.update(instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval])
    return frozenset(i - 2 for i, name in enumerate(code.co_varnames[: code.co_argcount]) if name in names)


def _identity(x: Any) -> Any:
    return x


def _copy(x: Any) -> Any:
    return x.copy("K") if type(x) in MODULES else x


def _assemble(*parts: Any, places: list[tuple[int, ...]], shape: tuple[int, ...], dtype: np.dtype) -> Any:
    out = module_of(*parts).empty(shape, dtype)
    for place, part in zip(places, parts, strict=True):
        out[place] = part
    return out


LEAF = Op("parameter", _identity, kind=Kind.LEAF, structural=True)
READ = Op("read", _identity, structural=True)
PICK = Op("pick", _identity, structural=True)
DECIDE = Op("a count or an index", _identity, kind=Kind.FLAT)
STOP = Op("stop_gradient", _copy, kind=Kind.STOP)
COPY = Op("copy", _copy, [lambda g, out, x: g], elementwise=True, blind=True)
MOVE = Op("transfer", transfer, [lambda g, out, x, module: g], blind=True)  # the backward pass moves it back
ASSEMBLE = Op(
    "array", _assemble, joint=lambda g, out, args, wanted, places, **_: [g[places[i]] for i in wanted], blind=True
)


def fresh(value: Any) -> Any:
    """A new array that nothing else refers to, wrapped so that it can take traced values."""
    tape = state.tape
    if tape is None or type(value) not in MODULES:
        return value
    if tape.device is not None and MODULES[type(value)] is not tape.device and is_array(value):
        value = transfer(value, tape.device)
    return wrap(tape, value, None)


def moved(value: Any, module: Any) -> Any:
    """An array on the host or the device. Its gradient goes back the other way."""
    return value if module_of(value) is module else MOVE(value, module=module)


def placed(value: Any) -> Any:
    """`value` on the device that the run was sent to, if it is an array."""
    if state.tape.device is None or not is_array(plain(value) if type(value) is Array else value):
        return value
    return moved(value, state.tape.device) if type(value) is Array else adopt(value)


@in_turn
def read(array: Array) -> Step | None:
    """The step for what `array` holds now."""
    memory = array._memory
    step = source(array) if memory.guards else memory.step
    if step is not None and array._path != ():
        step = array._tape.add(READ, (path_of(array), None), (step,), array._value, step.live)
        if array._value.size >= KEEP_BELOW:
            step.out = None
        else:
            memory.count(array._tape)
    array._step, array._version = step, memory.version
    return step


def source(array: Array) -> Step | None:
    """The step to read `array` from. Data that only shares a block with a parameter is still constant."""
    memory = array._memory
    if memory.version == 0 and array._path != () and memory.guards and not memory.guards.near(array._value):
        return None
    return memory.step


def step_of(value: Any) -> Step | None:
    """The step that made `value`, or None for a constant."""
    if not is_active(value):
        return None
    step: Step | None = read(value) if type(value) is Array and value._version != value._memory.version else value._step
    return step


def is_live(value: Any) -> bool:
    """Whether a gradient could flow from `value`, or from anything in a nest of values, to a parameter."""
    return any(step is not None and step.live for step in map(step_of, nested_items(value)))


def picks(tape: Tape, step: Step) -> Any:
    """The results of a step that has several, each as a value of its own."""
    parts = []
    for i, part in enumerate(step.out):
        numbers = like(part) is not None
        live = numbers and step.live and np.result_type(part).kind in "fc"
        parts.append(wrap(tape, part, tape.add(PICK, (i,), (step,), part, live)) if numbers else part)
    return parts if type(step.out) is list else rebuild(step.out, parts)


def decide(value: Any) -> Any:
    """The plain value, noting that it steers the program from here on. No gradient flows through it."""
    step = step_of(value)
    if step is not None:
        value._tape.decisions.append(value._tape.add(DECIDE, (None,), (step,), None, False))
    return plain(value)


def constant(value: Any) -> Any:
    """The plain form of an argument that has no derivative, such as an axis. A moving real is `Unsupported`."""
    return _own_lists(nested_map(_constant_item, value))


def snapshot(value: Any) -> Any:
    """The plain form of a nest as it is now, which later changes to its lists and arrays don't reach."""
    return _own_lists(nested_map(copied, plain(value)))


def _own_lists(value: Any) -> Any:
    kind = type(value)
    if kind is list or kind is tuple:
        return kind(value if ATOMS.issuperset(map(type, value)) else map(_own_lists, value))
    if kind is dict:
        return {key: item if type(item) in ATOMS else _own_lists(item) for key, item in value.items()}
    return value


def _constant_item(value: Any) -> Any:
    if is_live(value) and np.result_type(value._value).kind in "fc":
        raise Unsupported("an argument without a rule depends on a parameter")
    value = decide(value)
    return copied(value)


def lift(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Callable[..., Any], list[Any]]:
    """A call as a function of just the arrays and traced numbers in it, however they are nested; and those."""
    inputs: list[Any] = []

    def hole(item: Any) -> Any:
        if type(item) is Scalar or type(item) is Array or type(item) in MODULES:
            inputs.append(item)
            return _Hole(len(inputs) - 1)
        return plain(item)

    template = _own_lists(nested_map(hole, (tuple(args), kwargs)))

    def function(*values: Any) -> Any:
        filled = nested_map(lambda item: values[item.index] if type(item) is _Hole else item, template)
        return func(*filled[0], **filled[1])

    return function, inputs


@dataclass
class _Hole:
    index: int


def asarray(value: Any) -> Any:
    """`value` as a plain or traced array or number. Nests of lists and tuples may hold traced values."""
    kind = type(value)
    if kind is Array or kind is Scalar or kind in SCALAR_LIKES:
        return value
    if kind in MODULES:
        return asarray(value.tolist()) if value.dtype == object else value
    if not isinstance(value, list | tuple):
        return value._array() if isinstance(value, Counterpart) else np.asarray(value)
    parts: list[Any] = []
    places: list[tuple[int, ...]] = []
    pending: list[tuple[tuple[int, ...], Any]] = [((), value)]
    while pending:
        place, item = pending.pop()
        if isinstance(item, list | tuple) and not ATOMS.issuperset(map(type, item)):
            pending += [((*place, i), inner) for i, inner in enumerate(item)]
        else:
            parts.append(asarray(item) if place else item)
            places.append(place)
    module = module_of(*parts)
    out = module.array(plain(value))
    if not any(map(is_active, parts)):
        return fresh(out)
    if out.dtype.kind not in "fciub":
        raise Unsupported("the entries aren't all numbers")
    return assembled(out, parts, places)


def assembled(out: Any, parts: Sequence[Any], places: Sequence[Any]) -> Any:
    """`out`, a new array that has each of `parts` at a basic index, traced."""
    options = _Settled(places=places, shape=out.shape, dtype=out.dtype)
    return ASSEMBLE.run(lambda *_, **__: out, parts, options)


class _Settled(dict[str, Any]):
    """Options that are known to be plain, so `constant` doesn't search them."""
