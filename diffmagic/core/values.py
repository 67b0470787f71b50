"""Tracers, and the memory that traced arrays share. The rest of their behaviour is in `dispatch/protocols`.

A tracer stands for a number or an array during a run. On any other tape, or none, it acts as its plain value.
"""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cython
import numpy as np

from diffmagic.core import machine, scalars
from diffmagic.core.device import MODULES
from diffmagic.core.forms import REAL, Value
from diffmagic.core.tape import Step, Tape, boxed, current_tape, type_of_number

if TYPE_CHECKING:
    from diffmagic.core.guards import Guards

# Versions that no memory has: nothing has looked at the array yet, or its row has yet to be worked out.
UNREAD, STALE = -1, -2
_MODULES, _int64, _numpy_true, _numpy_false = MODULES, np.int64, np.True_, np.False_
_FLOAT, _NUMPY, _INT = map(type_of_number, (0.0, np.float64(0), 0))
_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _POWER, _NEGATIVE, _ABSOLUTE = map(
    scalars.CODES.__getitem__, (np.add, np.subtract, np.multiply, np.divide, np.power, np.negative, np.absolute)
)
_LESS, _LESS_EQUAL, _GREATER, _GREATER_EQUAL, _EQUAL, _NOT_EQUAL = map(
    scalars.CODES.__getitem__, (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
)
# Scalar's operators in their general form, by name, for what `arithmetic` leaves.
GENERAL: dict[str, Callable[..., Any]] = {}


@cython.no_gc
@cython.freelist(32)
@cython.cclass
class Scalar:
    """The tracer of a Python or NumPy number. If `_type` isn't 0, it is the double `_number` too."""

    __slots__ = ("_boxed", "_number", "_row", "_tape", "_type")
    _tape: Tape
    _row: int
    _number: float
    _type: int
    _boxed: Value

    def _unboxed(self) -> Value:
        if self._boxed is None:
            self._boxed = boxed(self._number, self._type)
        return self._boxed

    @property
    def _value(self) -> Value:
        return self._unboxed()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance`, abstract base classes and `match` see the plain type."""
        return type(self._unboxed())

    def __add__(self, other: Value) -> Value:
        return _or_general(arithmetic(_ADD, self, other), "__add__", self, other)

    def __radd__(self, other: Value) -> Value:
        return _or_general(arithmetic(_ADD, other, self), "__radd__", self, other)

    def __sub__(self, other: Value) -> Value:
        return _or_general(arithmetic(_SUBTRACT, self, other), "__sub__", self, other)

    def __rsub__(self, other: Value) -> Value:
        return _or_general(arithmetic(_SUBTRACT, other, self), "__rsub__", self, other)

    def __mul__(self, other: Value) -> Value:
        return _or_general(arithmetic(_MULTIPLY, self, other), "__mul__", self, other)

    def __rmul__(self, other: Value) -> Value:
        return _or_general(arithmetic(_MULTIPLY, other, self), "__rmul__", self, other)

    def __truediv__(self, other: Value) -> Value:
        return _or_general(arithmetic(_DIVIDE, self, other), "__truediv__", self, other)

    def __rtruediv__(self, other: Value) -> Value:
        return _or_general(arithmetic(_DIVIDE, other, self), "__rtruediv__", self, other)

    def __pow__(self, other: Value) -> Value:
        return _or_general(arithmetic(_POWER, self, other), "__pow__", self, other)

    def __rpow__(self, other: Value) -> Value:
        return _or_general(arithmetic(_POWER, other, self), "__rpow__", self, other)

    def __lt__(self, other: Value) -> Value:
        return _or_general(arithmetic(_LESS, self, other), "__lt__", self, other)

    def __le__(self, other: Value) -> Value:
        return _or_general(arithmetic(_LESS_EQUAL, self, other), "__le__", self, other)

    def __gt__(self, other: Value) -> Value:
        return _or_general(arithmetic(_GREATER, self, other), "__gt__", self, other)

    def __ge__(self, other: Value) -> Value:
        return _or_general(arithmetic(_GREATER_EQUAL, self, other), "__ge__", self, other)

    def __eq__(self, other: Value) -> Value:
        return _or_general(arithmetic(_EQUAL, self, other), "__eq__", self, other)

    def __ne__(self, other: Value) -> Value:
        return _or_general(arithmetic(_NOT_EQUAL, self, other), "__ne__", self, other)

    def __neg__(self) -> Value:
        return _or_general(arithmetic(_NEGATIVE, self, self), "__neg__", self, self)

    def __abs__(self) -> Value:
        return _or_general(arithmetic(_ABSOLUTE, self, self), "__abs__", self, self)


def _or_general(result: Value, name: str, scalar: Scalar, other: Value) -> Value:
    return GENERAL[name](scalar, other) if result is None else result


class Memory:
    """One block of entries. The step at `row` made its present contents, which are constants if that is -1."""

    root: Value
    row: int
    version: int
    slot: int  # the place of `root` in the tape's table, or -1
    used: bool  # a step refers to these entries, so overwriting them must be logged
    read: bool  # a rule reads them, so the backward sweep must undo writes
    fresh: bool  # made by this run, or already backed up
    foreign: bool  # other code may read or write it unseen
    counted: bool  # towards the tape's size
    mixed: bool  # only parts of it are parameters
    guards: "Guards | None"

    def count(self, tape: Tape) -> int:
        """Note that the tape keeps this memory alive."""
        if not self.counted:
            self.counted = True
            tape.bytes += machine.nbytes(self.root)
        return 0


@cython.freelist(32)
@cython.cclass
class Array:
    """The tracer of a view into a `Memory`. It is *passive* while that holds only constants, and then just sees writes.

    `_path` leads from the memory's root to this view, or is None until it is needed. `_row` is what the view held
    at `_version` of the memory.
    """

    __slots__ = ("_memory", "_path", "_row", "_tape", "_value", "_version")
    _tape: Tape
    _memory: Memory
    _value: Value
    _path: tuple[Any, ...] | None
    _version: int
    _row: int

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if self._tape.policy.device is None or self._tape.policy.device is np:
            return type(self._value)
        return np.ndarray if self._value.ndim else self._value.dtype.type  # a NumPy cell that was sent to the GPU


def number(tape: Tape, row: int, value: float, number_type: int) -> Scalar:
    scalar = Scalar.__new__(Scalar)
    scalar._tape, scalar._row, scalar._number, scalar._type, scalar._boxed = tape, row, value, number_type, None
    return scalar


def arithmetic(code: int, a: Value, b: Value, by_math: bool = False, function: Any = None) -> Value:
    """Take a step on doubles as a bare row. None for an unusual case, which is left to `Op.run`.

    For a unary operation, `b` is `a`. The value is that of Python's operator, or of the function of `math`, `max` or
    `min`, or else that of a ufunc `function`.
    """
    tape = current_tape()
    if tape is None or (tape.shared and tape.waits()):
        return None
    x = y = 0.0
    left = right = -1
    if type(a) is Scalar:
        scalar = a
        x, x_type, left = scalar._number, scalar._type if scalar._tape is tape else 0, scalar._row
    elif x_type := type_of_number(a):
        x = float(a)
    if type(b) is Scalar:
        scalar = b
        y, y_type, right = scalar._number, scalar._type if scalar._tape is tape else 0, scalar._row
    elif y_type := type_of_number(b):
        y = float(b)
    whole = (x_type == _INT or type(a) is _int64) and (y_type == _INT or type(b) is _int64)
    if not (x_type and y_type) or whole or left == right == -1:
        return None
    out = scalars.usual_value(code, x, y)
    if out != out or (code >= _LESS and tape.policy.in_rules):
        return None
    unary, out_type = _NEGATIVE <= code < _LESS, _NUMPY if x_type == _NUMPY or y_type == _NUMPY else _FLOAT
    if function is not None:  # NumPy's own routines may round differently
        out, out_type = float(function(x) if unary else function(x, y)), _NUMPY
    elif _POWER < code < _NEGATIVE:  # max and min give one of their operands
        chosen = a if out == x else b
        if type(chosen) is _int64 or type(chosen) is bool:
            return None
        out_type = x_type if out == x else y_type
    elif by_math:
        out_type = _FLOAT
    constant_type = x_type if left < 0 else y_type if right < 0 else 0
    row = tape.row(code, left, -1 if unary else right, out, out_type, x if left < 0 else y, constant_type)
    if code >= _LESS:
        return (_numpy_true if out else _numpy_false) if out_type == _NUMPY else out != 0
    return number(tape, row, out, out_type)


def as_float(scalar: Scalar) -> Scalar | None:
    """`float(scalar)`, which takes no step if it is a double already."""
    is_double = scalar._type == _NUMPY and scalar._tape is current_tape()
    return number(scalar._tape, scalar._row, scalar._number, _FLOAT) if is_double else None


def new_memory(root: Value, row: int) -> Memory:
    memory = Memory.__new__(Memory)
    memory.root, memory.row, memory.version, memory.slot, memory.guards = root, row, 0, -1, None
    memory.used, memory.fresh, memory.foreign, memory.counted, memory.mixed = row >= 0, True, False, False, False
    memory.read = row >= 0
    return memory


def view(tape: Tape, memory: Memory, value: Value, path: tuple[Any, ...] | None = None) -> Array:
    array = Array.__new__(Array)
    array._value, array._tape, array._memory, array._path = value, tape, memory, path
    array._version = array._row = -1
    return array


def subview(array: Array, value: Value) -> Array:
    """`value`, a plain view that was made from `array`, traced."""
    if value is array._value:
        return array
    if array._version == UNREAD:
        array._version = STALE
    return view(array._tape, array._memory, value)


def wrap_row(tape: Tape, value: Value, row: int) -> Value:
    """The new result of a row as a tracer. Constant scalars can't be written to, so they stay plain."""
    if type(value) in _MODULES:
        array = view(tape, new_memory(value, row), value, ())
        array._version, array._row = 0, row
        if tape.memories is not None:
            tape.memories.append(weakref.ref(array._memory))
        array._memory.counted = tape.is_general(row) and tape.step(row).out is value
        return array
    if row < 0:
        return value
    whole = type(value) is _int64 or type(value) is bool  # as a constant, such a number acts like a double
    number_type = 0 if whole or tape.like_at(row) is not REAL else type_of_number(value)
    scalar = number(tape, row, float(value) if number_type else 0.0, number_type)
    scalar._boxed = value
    tape.set_number(row, scalar._number, number_type)
    return scalar


def wrap(tape: Tape, value: Value, step: Step | None) -> Value:
    return wrap_row(tape, value, -1 if step is None else tape.check(step.index))


def is_traced(value: object) -> bool:
    return type(value) is Array or type(value) is Scalar


def is_active(value: object) -> bool:
    """Whether `value` is a tracer that was computed on the present tape."""
    if type(value) is Scalar:
        scalar = value
        return scalar._tape is current_tape()
    if type(value) is Array:
        array = value
        return array._memory.row >= 0 and array._tape is current_tape()
    return False


def is_array(value: Value) -> bool:
    """Whether `value` is a plain array of numbers."""
    return type(value) in _MODULES and (machine.is_doubles(value) or value.dtype.kind in "fciub")


def copied(value: Value) -> Value:
    """A copy of a plain array, and anything else as it is."""
    return value.copy() if type(value) in _MODULES else value
