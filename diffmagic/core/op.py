"""Operations: a function of plain values with its rules, and the recording of one call."""

import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from diffmagic.core import machine, primitives, scalars
from diffmagic.core.adoption import adopt
from diffmagic.core.blocks import LONG, by_rows
from diffmagic.core.device import MODULES, module_of, transfer
from diffmagic.core.forms import MOST_AXES, REAL, SCALAR_LIKES, Key, Kind, Like, Value, form_of, like
from diffmagic.core.layout import path_of
from diffmagic.core.nests import ATOMS, Counterpart, is_flat, nested_items, nested_map, plain, rebuild
from diffmagic.core.packages import is_followed
from diffmagic.core.primitives import Pullback
from diffmagic.core.tape import Step, Tape, current_tape, declare, declare_entries
from diffmagic.core.threads import with_turn
from diffmagic.core.values import Array, Scalar, arithmetic, copied, is_active, is_array, wrap_row

KEEP_BELOW = 1024  # smaller arrays are kept whether or not a rule reads them
_MODULES, _SCALAR_LIKES, _numpy, _ndarray = MODULES, SCALAR_LIKES, np, np.ndarray
_SMOOTH, _FLAT, _LONG, _POWER = Kind.SMOOTH, Kind.FLAT, LONG, scalars.CODES[np.power]
_OPERATORS = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)


class Unsupported(Exception):
    """A rule doesn't cover these arguments, so the call falls back to finite differences or is reported."""


class Op:
    """A primitive operation. Call it on plain or traced values.

    `rules[i](g, out, *args, **options)` is the adjoint of argument `i`, or `rules[i]` is None. The backward sweep
    sums it over broadcast axes and restores its dtype. Complex adjoints follow autograd's convention,
    d/dre - 1j * d/dim, under which a holomorphic function's rule is `g * f'(x)` and a linear one's is its transpose.
    If `forward` returns a tuple, `g` is a tuple with None for unused results. `forward` must return new arrays.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[..., Any],
        rules: Sequence[Pullback | None] = (),
        *,
        joint: Pullback | None = None,  # instead of rules: joint(g, out, args, wanted, **options) gives one for each
        kind: Kind = Kind.SMOOTH,
        elementwise: bool = False,
        tie: Pullback | None = None,  # like a rule; true where the adjoint that arrives is split by a convention
        cusp: bool = False,  # like a norm at zero: where the rule gives 0 / 0, the convention is zero
        root: Callable[..., bool] | None = None,  # given the arguments: an infinite slope is no worse than a root's
        numeric: bool = False,  # the rule uses finite differences
        host_only: bool = False,  # the rule needs a function that CuPy lacks
        replayable: bool = False,  # its rules choose nothing by plain values, so their steps can be replayed
        moves: tuple[Value, list[Any]] | None = None,  # if it only moves entries: their numbers, and each argument's
        structural: bool = False,  # the backward sweep handles it itself
        switch: bool = False,  # a flat op whose result changes at a threshold of its argument
        once: bool = False,  # `forward` may not be run again, or may give another value
        key: object = None,  # for an op that is made anew for each call: a nest that is equal for interchangeable ones
        push: Pullback | None = None,  # push(tangents, out, args, **options), if transposing its rules would be slow
        outer: Callable[..., Any] | None = None,  # (k, g, *args) -> None, or rule k's result as two factors
        choose: Callable[..., "Op"] | None = None,  # given the plain arguments, the op whose rules apply
    ) -> None:
        self.name, self.forward, self.rules, self.joint, self.kind = name, forward, tuple(rules), joint, kind
        self.elementwise, self.tie, self.cusp, self.root, self.numeric = elementwise, tie, cusp, root, numeric
        self.host_only, self.replayable, self.moves, self.structural = host_only, replayable, moves, structural
        self.outer, self.choose, self.push, self.code, self._kind = outer, choose, push, 0, int(kind)
        self.once, self.key, self.switch = once, key, switch
        self._reads: list[int] = []

    def with_rows(self) -> "Op":
        """Declare this the op of its ufunc, so that steps on doubles are bare rows if `scalars` has that."""
        self.code = scalars.CODES.get(self.forward, 0)
        declare(self, self.code)
        return self

    def __call__(self, *args: Value, **options: Any) -> Value:
        return self.run(self.forward, args, options)

    def run(self, forward: Callable[..., Any], args: Sequence[Value], options: Any = None) -> Value:
        """Apply the operation, taking its value from `forward`."""
        tape = current_tape()
        if tape is not None:
            if tape.waits():
                return with_turn(self.run, forward, args, options)
            if self.code and forward is self.forward and not options and len(args) == 2 - scalars.is_unary(self.code):
                out = arithmetic(self.code, args[0], args[-1], False, forward)
                if out is not None:
                    return out
            tape.between_steps()
        values: list[Value] = []
        operands, parents = [], []
        latest, entries, live = -1, 0.0, False
        for arg in args:
            arg = asarray(arg) if type(arg) is list or type(arg) is tuple else arg
            if tape is not None and tape.policy.device is not None and self is not MOVE:
                arg = placed(arg)
            parent = row_of(arg, tape)
            if parent >= 0 and tape is not None:
                latest = parent
                if self.kind is _SMOOTH and tape.is_live(parent):
                    if self.joint is None and self.choose is None and self.rules[len(values)] is None:
                        raise Unsupported(f"argument {len(values) + 1} of {self.name} has no rule")
                    live = True
            operands.append(arg)
            values.append(plain(arg) if type(arg) is Array or type(arg) is Scalar else arg)
            parents.append(parent)
            if type(values[-1]) is _ndarray:
                entries = max(entries, 1.0) * machine.size(values[-1])  # no fewer than the result has
        if self.host_only and live and module_of(*values) is not np:
            raise Unsupported("its rule needs a function that CuPy lacks")
        options = None if not options else options if _is_settled(options) else constant(options)
        if options:
            out = forward(*values, **options)
        elif entries and (quick := self._by_machine(forward, values)) is not None:
            out = quick
        elif entries >= _LONG and tape is not None and self.code and self._is_long(forward, values):
            out = by_rows(forward, values, None if forward is operator.pow else self.forward)
        else:
            out = forward(*values)
        if tape is None:
            return out
        if latest < 0 and not (tape.policy.lean and not self.once and is_bulky(out)):
            return wrap_row(tape, out, -1) if type(out) in _MODULES else nested_map(fresh, out)
        op = self if self.choose is None else self.choose(*values)
        step = tape.record(op, op._kind, values, parents, out, _like(tape, out, latest), live)
        step.options = options
        if op.numeric:
            tape.events.append(step)
        reads = op.save(tape, step, operands)
        if type(out) in _MODULES:
            array = wrap_row(tape, out, step.index)
            array._memory.read = reads & 1 != 0 or not op.replayable
            return array
        if type(out) in _SCALAR_LIKES:
            if self.kind is _FLAT and not isinstance(out, (float, complex, np.inexact)):
                step.mark_decision()
                return out
            return wrap_row(tape, out, step.index)
        if isinstance(out, (tuple, list)):
            return picks(tape, step)
        raise Unsupported(f"{self.name} gave a {type(out).__name__}")

    def _by_machine(self, forward: Callable[..., Any], values: list[Value]) -> Value:
        """The value of one of the four basic operations on short arrays, if that can do without NumPy."""
        basic = 0 < self.code < _POWER and (forward is _OPERATORS[self.code - 1] or forward is self.forward)
        return machine.combine(self.code, values[0], values[1]) if basic and len(values) == 2 else None

    def _is_long(self, forward: Callable[..., Any], values: list[Value]) -> bool:
        """Whether the step is worth sharing among the cores."""
        a, b = values[0], values[-1]
        alike = type(a) is _ndarray and type(b) is _ndarray and a.shape == b.shape
        return (forward is self.forward or forward in _OPERATORS) and not (alike and a.size < _LONG)

    def save(self, tape: Tape, step: Step, operands: list[Value]) -> int:
        """Keep the step's arrays right until its rules run, and drop large ones that they won't read.

        Returns what they read, as `primitives.reads` does.
        """
        values: Any = step.args
        reads = 0x7FFFFFFF if (self.switch or tape.switching) and self._may_switch(tape, step) else self.reads_of(step)
        for i in range(len(operands)):
            value = values[i]
            if type(value) not in _MODULES:
                continue
            memory = None
            if type(operands[i]) is Array:
                array = operands[i]
                memory = array._memory if array._tape is tape else None
            is_read = reads >> min(i + 1, 30) & 1
            if memory is None or memory.foreign:
                values[i], step.foreign = value.copy("K"), step.foreign or step.parent(i) >= 0
                tape.bytes += machine.nbytes(value)
            elif not is_read and is_large(value) and step.parent(i) >= tape.sealed:
                values[i] = None  # a diagnosis can work it out again
            else:
                memory.used, memory.read = True, memory.read or is_read != 0 or not self.replayable
                memory.count(tape)
        if type(step.out) in _MODULES:
            if not reads & 1 and not self.once and is_large(step.out):
                drop_result(step)
            else:
                tape.bytes += machine.nbytes(step.out)
        elif type(step.out) not in _SCALAR_LIKES:
            tape.bytes += size_of(step.out)
        if self.moves is not None or (step.options is not None and not _is_settled(step.options)):
            tape.bytes += size_of((step.options, self.moves))
        return reads

    def _may_switch(self, tape: Tape, step: Step) -> bool:
        """Whether a step compares a moving value, or may take in a mask, or the entries that one selected."""
        for i in range(step.count):
            if step.parent(i) >= 0:
                if not tape.is_live(step.parent(i)):
                    if tape.switching:
                        return True
                elif self.switch:
                    tape.switching = True
                    return True
                elif tape.workspace.selected and tape.workspace.selected.intersection(np.shape(step.args[i])[:1]):
                    return True
        return False

    def reads_of(self, step: Step) -> int:
        if self.kind is not _SMOOTH:
            return 1
        if not self._reads:
            self._reads = [primitives.reads(rule) for rule in (self.joint, self.tie, *self.rules)]
        reads = self._reads[0 if self.joint is not None else 1]
        if self.joint is not None:
            return reads | -2 if reads & 2 else reads & 1  # it has the arguments as one
        for i in range(min(step.count, len(self.rules))):  # text has parents, but no rules
            if step.tape.is_live(step.parent(i)):
                reads |= self._reads[2 + i]
        return reads

    def pull(self, g: Value, out: Value, args: Sequence[Value], wanted: Sequence[int], options: Any) -> Sequence[Value]:
        """The adjoints of the arguments at `wanted`."""
        if self.joint is not None:
            adjoints: Sequence[Value] = self.joint(g, out, args, wanted, **(options or {}))
            return adjoints
        rules: Any = self.rules
        return [rules[i](g, out, *args, **(options or {})) for i in wanted]


def _like(tape: Tape, out: Value, row: int) -> Like:
    """Most results have the form of a recent one or of an operand, and then share its description."""
    if not machine.is_inexact(out):
        return _SCALAR_LIKES.get(type(out)) or like(out)
    known = tape.latest_like
    if known is None or not machine.has_form(out, known[0], known[1]):
        known = tape.like_at(row)
        if known is None or known is REAL or known[2] is not _numpy or not machine.has_form(out, known[0], known[1]):
            known = machine.untracked((out.shape, out.dtype, _numpy))
        tape.latest_like = known
    return known


def _is_settled(options: dict[str, Any]) -> bool:
    """Whether all are atoms, or tuples of them."""
    for option in options.values():  # noqa: SIM110  (compiled, a loop is quicker)
        if not (type(option) in ATOMS or (type(option) is tuple and is_flat(option))):
            return False
    return True


def is_large(array: Value) -> bool:
    least = KEEP_BELOW
    return machine.size(array) >= least


def is_bulky(value: Value) -> bool:
    """Whether `value` is an array that takes more memory than a sealed step to compute it would."""
    least = KEEP_BELOW
    return type(value) in _MODULES and 8 * machine.size(value) >= least and value.dtype.kind in "fciub"


def drop_result(step: Step) -> None:
    step.form = None if machine.is_doubles(step.out) else form_of(step.out)
    step.out = None


def size_of(value: Value) -> int:
    """The bytes of the plain arrays in a nest."""
    return sum([item.nbytes for item in nested_items(value) if type(item) in _MODULES])


def _assembled_tangent(tangents: Any, out: Value, args: Any, places: Any, shape: Any, dtype: np.dtype) -> Value:
    moving = [(place, tangent) for place, tangent in zip(places, tangents, strict=True) if tangent is not None]
    module = module_of(*tangents)
    total = fresh(module.zeros((len(moving[0][1]), *shape), dtype))
    for place, tangent in moving:
        total[(slice(None), *place)] = moved(tangent, module)
    return total


LEAF = Op("parameter", primitives.identity, kind=Kind.LEAF, structural=True)
DATA = Op("data", primitives.identity, once=True)
READ = Op("read", primitives.identity, structural=True)
WRITE = Op("write", primitives.identity, structural=True)
PICK = Op("pick", primitives.identity, structural=True)
DECIDE = Op("a count or an index", primitives.identity, kind=Kind.FLAT, once=True)
STOP = Op("stop_gradient", primitives.copy, kind=Kind.STOP)
COPY = Op("copy", primitives.copy, [primitives.passed_on], elementwise=True, replayable=True)
# The sweeps themselves put an adjoint or a tangent on the device of its value.
MOVE = Op("transfer", transfer, [primitives.passed_on], replayable=True, push=lambda tangents, *_, **__: tangents[0])
ASSEMBLE = Op("array", primitives.assemble, joint=primitives.take_apart, replayable=True, push=_assembled_tangent)
declare_entries(READ, WRITE)


def fresh(value: Value) -> Value:
    """A new array that nothing else refers to, wrapped so that it can take traced values."""
    tape = current_tape()
    if tape is None or type(value) not in _MODULES:
        return value
    if tape.policy.device is not None and MODULES[type(value)] is not tape.policy.device and is_array(value):
        value = transfer(value, tape.policy.device)
    return wrap_row(tape, value, -1)


def moved(value: Value, module: ModuleType) -> Value:
    """An array on the host or the device. Its gradient goes back the other way."""
    return value if module_of(value) is module else MOVE(value, module=module)


def placed(value: Value) -> Value:
    """`value` on the device that the run was sent to, if it is an array."""
    tape = current_tape()
    if tape is None or tape.policy.device is None or not is_array(plain(value) if type(value) is Array else value):
        return value
    return moved(value, tape.policy.device) if type(value) is Array else adopt(value)


def row_of(value: Value, tape: Tape | None) -> int:
    """The row for what a value holds now, or -1 if it is a constant on `tape`."""
    if type(value) is Scalar:
        scalar = value
        return scalar._row if scalar._tape is tape else -1
    if type(value) is not Array:
        return -1
    array = value
    if array._tape is not tape:
        return -1
    if array._version != array._memory.version:
        row = source(array)
        if row >= 0 and array._path != ():
            row = read(array, row, None, array._value)
        array._row, array._version = row, array._memory.version
    return array._row


def read(array: Array, source: int, key: Key, out: Value) -> int:
    """Record that `out` is `array[key]`, or without a key, all of the view."""
    tape = array._tape
    path = array._path if array._path is not None else path_of(array)
    step = tape.record(READ, 0, (path, key), [source], out, _like(tape, out, source), tape.is_live(source))
    if is_large(out) and source >= tape.sealed:
        drop_result(step)
    elif key is None:
        array._memory.count(tape)
        step.root = array._memory.root
    return step.index


def source(array: Array) -> int:
    """The row to read `array` from. Data that only shares a block with a parameter is still constant."""
    memory = array._memory
    if memory.mixed and memory.version == 0 and array._path != () and not memory.guards.near(array._value):  # type: ignore[union-attr]
        return -1
    return memory.row


def step_of(value: Value) -> Step | None:
    """The step that made `value`, or None for a constant."""
    tape = current_tape()
    if tape is None or not is_active(value):
        return None
    row = with_turn(row_of, value, tape) if tape.waits() else row_of(value, tape)
    return None if row < 0 else tape.step(row)


def is_live(value: Value) -> bool:
    """Whether an adjoint could flow from `value`, or from anything in a nest of values, to a parameter."""
    for item in nested_items(value):
        step = step_of(item)
        if step is not None and step.tape.is_live(step.index):
            return True
    return False


def picks(tape: Tape, step: Step) -> Any:
    """The results of a step that has several, each as a value of its own."""
    parts = []
    for i, part in enumerate(step.out):
        numbers = like(part) is not None
        live = numbers and step.live and np.result_type(part).kind in "fc"
        parts.append(
            wrap_row(tape, part, tape.add(PICK, (i, len(step.out)), (step,), part, live).index) if numbers else part
        )
    return parts if type(step.out) is list else rebuild(step.out, parts)


def decide(value: Value) -> Value:
    """The plain value, noting that it steers the program from here on. No gradient flows through it."""
    step = step_of(value)
    if step is not None:
        made = step.tape.add(DECIDE, (None,), (step,), None, False)
        made.mark_decision()
        if step.tape.policy.compiling:  # a replay compares with it
            made.out = copied(plain(value))
            step.tape.bytes += size_of(made.out)
    return plain(value)


def constant(value: Value) -> Value:
    """The plain form of an argument that has no derivative, such as an axis. A moving real is `Unsupported`."""
    return value if type(value) in ATOMS else own_lists(nested_map(_constant_item, value))


def snapshot(value: Value) -> Value:
    """The plain form of a nest as it is now, which later changes to its lists and arrays don't reach."""
    return own_lists(nested_map(copied, plain(value)))


def own_lists(value: Any, depth: int = 0) -> Any:
    """A nest whose lists and dicts are copies."""
    kind = type(value)
    if depth > 2 * MOST_AXES:
        raise Unsupported("an argument is nested too deeply")
    if kind is list or kind is tuple:
        return kind(value if is_flat(value) else [own_lists(item, depth + 1) for item in value])
    if kind is dict:
        return {key: item if type(item) in ATOMS else own_lists(item, depth + 1) for key, item in value.items()}
    return value


def _constant_item(value: Value) -> Value:
    if is_live(value) and np.result_type(value._value).kind in "fc":
        raise Unsupported("an argument without a rule depends on a parameter")
    value = decide(value)
    return copied(value)


def asarray(value: Value) -> Value:
    """`value` as a plain or traced array or number. Nests of lists and tuples may hold traced values."""
    kind = type(value)
    if kind is Array or kind is Scalar or kind in _SCALAR_LIKES:
        return value
    if kind in MODULES:
        return asarray(value.tolist()) if value.dtype == object else value
    if not isinstance(value, list | tuple):
        if isinstance(value, Counterpart):
            return value._array()
        tape = current_tape()
        return np.asarray(value) if tape is None or not is_followed(kind) else tape.workspace.capture.as_array(value)
    parts: list[Any] = []
    places: list[tuple[int, ...]] = []
    pending: list[tuple[tuple[int, ...], Any]] = [((), value)]
    while pending:
        place, item = pending.pop()
        if len(place) > MOST_AXES:
            raise ValueError("setting an array element with a sequence: it is nested too deeply")
        if isinstance(item, list | tuple) and not is_flat(item):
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


def assembled(out: Value, parts: Sequence[Any], places: Sequence[Any]) -> Value:
    """`out`, a new array that has each of `parts` at a basic index, traced."""
    options = _Settled(places=places, shape=out.shape, dtype=out.dtype)
    return ASSEMBLE.run(lambda *_, **__: out, parts, options)


class _Settled(dict[str, Any]):
    """Options that are known to be plain, so `constant` doesn't search them."""
