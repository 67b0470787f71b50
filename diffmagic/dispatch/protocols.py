"""How traced values behave as numbers and arrays: operators, conversions, methods and NumPy's protocols."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import numpy as np

from diffmagic.core.adoption import adopt
from diffmagic.core.device import MODULES, module_of, to_host
from diffmagic.core.forms import SCALAR_LIKES, Function, Kind, Value
from diffmagic.core.indexing import log_overwrite, setitem
from diffmagic.core.nests import plain
from diffmagic.core.op import COPY, Op, decide
from diffmagic.core.tape import current_tape
from diffmagic.core.values import GENERAL, STALE, Array, Scalar, is_traced
from diffmagic.dispatch.escapes import as_text, leak, overhear
from diffmagic.dispatch.flatiter import Flat
from diffmagic.dispatch.operators import Entries, Operator, array_ufunc, assign, subscript
from diffmagic.dispatch.registry import method, words
from diffmagic.dispatch.routing import dispatch

_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "pow": np.power,
    "mod": np.remainder,
    "matmul": np.matmul,
    "floordiv": np.floor_divide,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
OPERATORS = {getattr(operator, f"__{name}__"): ufunc for name, ufunc in (_ARITHMETIC | _COMPARISONS | _UNARY).items()}
# Methods that take the same arguments as NumPy's function of that name.
_LIKE_FUNCTIONS = words("""
    all any argmax argmin argpartition argsort choose cumprod cumsum diagonal dot max mean min nonzero prod put ravel
    repeat round searchsorted squeeze std sum swapaxes take trace var
""")
_FACTS = words("base device flags itemsize nbytes setflags strides")

TRUTH = Op("a condition", bool, kind=Kind.FLAT)
WHOLE = {f: Op(f.__name__, f, kind=Kind.FLAT, switch=True) for f in (int, round, math.floor, math.ceil, math.trunc)}


def _attribute(name: str, self: Any) -> Any:
    found = getattr(self._value, name)
    if name in _FACTS:
        return adopt(found) if type(found) in MODULES else found
    if not callable(found):  # a pointer or a buffer: whoever holds it can read and write unseen
        if type(self) is Array and self._tape is current_tape():
            log_overwrite(self._tape, self._value, ...)
            self._memory.foreign = True
        leak(self, f".{name}")
        return found
    func = getattr(np, name) if name in _LIKE_FUNCTIONS else method(name)
    return Bound(func, self)


class Bound:
    """A method of a traced value."""

    __slots__ = ("func", "value")

    def __init__(self, func: Function, value: Value) -> None:
        self.func, self.value = func, value

    def __deepcopy__(self, memo: object = None) -> "Bound":
        return self

    __copy__ = __deepcopy__

    def __getattr__(self, name: str) -> Any:
        return self.value if name == "__self__" else getattr(getattr(self.value._value, self.func.__name__), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_tape() is None:
            overhear(self.value)
        return dispatch(self.func, (self.value, *args), kwargs)


def _round(self: Array, digits: int | None = None) -> Any:
    """Only for a device's 0-d array that stands for one of NumPy's numbers."""
    return round(dispatch(float, (self,), {}) if self._tape.policy.device is not None else self._value, digits)


def _as_number(self: Array, value: Value) -> Value:
    """The number that a device's 0-d array stands for in a NumPy cell. Any other array stays as it is."""
    sent = self._tape.policy.device not in (None, np)
    return to_host(value)[()] if sent and module_of(value) is not np else value


def _int(self: Any) -> Any:
    """Arbitrary-precision numbers take all of a float's digits in this way. That is no rounding, but an escape."""
    if type(self._value) is float and 2.0**52 <= abs(self._value) <= 2.0**53:
        return int(leak(self, "a conversion to a number of arbitrary precision"))
    return WHOLE[int](self)


def _array(self: Any, dtype: Any = None, copy: bool | None = None) -> Any:
    value = leak(self, "a conversion to an array")
    return np.array(value if self._tape.policy.device is None else to_host(value), dtype, copy=copy)


def _deepcopy(self: Any, memo: dict[int, Any]) -> Any:
    if not is_traced(memo.get(id(self._value))):  # several wrappers may stand for one array
        memo[id(self._value)] = COPY(self)
    return memo[id(self._value)]


def _reshape_in_place(self: Array, shape: object) -> None:
    reshaped = self._value.view()
    reshaped.shape = plain(shape)
    self._value, self._path, self._version = reshaped, None, STALE


def _part(func: Function) -> property:
    def write(self: object, value: Value) -> None:
        setitem(dispatch(func, (self,), {}), ..., value)

    return property(lambda self: dispatch(func, (self,), {}), write)


def _transposed(name: str) -> property:
    return property(lambda self: dispatch(_TRANSPOSES[name], (self,), {}))


_TRANSPOSES = {"T": np.transpose, "mT": np.matrix_transpose}


_BOTH: dict[str, Any] = {
    "__array_priority__": 1000.0,
    "__pandas_priority__": 5000,
    "__array_function__": lambda self, func, types, args, kwargs: dispatch(func, args, kwargs),
    "__array__": _array,
    "__array_wrap__": lambda self, array, context=None, scalar=False: array[()] if scalar else array,
    "__dir__": lambda self: dir(self._value),
    "shape": property(lambda self: self._value.shape),
    "ndim": property(lambda self: self._value.ndim),
    "size": property(lambda self: self._value.size),
    "dtype": property(lambda self: self._value.dtype),
    "real": _part(np.real),
    "imag": _part(np.imag),
    "__bool__": lambda self: TRUTH(self),
    "__int__": _int,
    "__index__": lambda self: operator.index(to_host(decide(self))),
    "__float__": lambda self: float(leak(self, "a conversion to float")),
    "__complex__": lambda self: complex(leak(self, "a conversion to complex")),
    "__str__": lambda self: as_text(str(self._value), self),
    "__repr__": lambda self: as_text(repr(self._value), self),
    "__format__": lambda self, spec: as_text(format(self._value, spec), self),
    "__reduce_ex__": lambda self, protocol: (operator.getitem, ((leak(self, "pickle"),), 0)),
    "__divmod__": lambda self, other: (self // other, self % other),
    "__rdivmod__": lambda self, other: (other // self, other % self),
}
_SCALAR: dict[str, Any] = {
    "__hash__": lambda self: hash(decide(self)),
    "__iter__": None,
    "__getitem__": lambda self, key: (self._value[plain(key)], dispatch(np.array, (self,), {})[key])[1],
    "__copy__": lambda self: self,
    "__deepcopy__": lambda self, memo: self,
    "__round__": lambda self, digits=None: WHOLE[round](self) if digits is None else WHOLE[round](self, digits),
    "__floor__": lambda self: WHOLE[math.floor](self),
    "__ceil__": lambda self: WHOLE[math.ceil](self),
    "__trunc__": lambda self: WHOLE[math.trunc](self),
    "T": property(lambda self: (self._value.T, self)[1]),
}
_ARRAY: dict[str, Any] = {
    "__hash__": lambda self: hash(_as_number(self, decide(self) if self._value.ndim == 0 else self._value)),
    "__repr__": lambda self: as_text(repr(_as_number(self, self._value)), self),
    "__round__": _round,
    "__len__": lambda self: len(self._value),
    "__iter__": lambda self: Entries(self),
    "__contains__": lambda self, item: bool(np.any(self == item)),
    "__copy__": lambda self: COPY(self),
    "__deepcopy__": _deepcopy,
    "__array_namespace__": lambda self, api_version=None: module_of(self),
    "shape": property(lambda self: self._value.shape, _reshape_in_place),
    "flat": property(Flat, lambda self, value: Flat(self).__setitem__(slice(None), value)),
    "T": _transposed("T"),
    "mT": _transposed("mT"),
}


def imitate(cls: type, kinds: Iterable[type]) -> None:
    """Give a traced class the other public attributes of plain types. `__getattr__` would slow down every lookup."""
    for name in {name for kind in kinds for name in dir(kind) if name[0] != "_" and not hasattr(cls, name)}:
        setattr(cls, name, property(functools.partial(_attribute, name)))


_NATIVE = {f"__{name}__" for name in (*_COMPARISONS, "neg", "abs")}  # `Scalar` defines these itself
_NATIVE |= {f"__{side}{name}__" for side in ("", "r") for name in ("add", "sub", "mul", "truediv", "pow")}
_QUIET = ("__dir__", "__len__", "__str__", "__repr__", "__format__")


def _overheard(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if current_tape() is None:
            overhear(self, name == "__reduce_ex__")
        return function(self, *args, **kwargs)

    call.__name__ = name
    return call


def _install() -> None:
    operators = {f"__{name}__": Operator(name, ufunc) for name, ufunc in (_ARITHMETIC | _COMPARISONS | _UNARY).items()}
    operators |= {f"__r{name}__": Operator(name, ufunc, True) for name, ufunc in _ARITHMETIC.items()}
    both = {name: each.method() for name, each in operators.items()} | {"__array_ufunc__": array_ufunc}
    GENERAL.update({name: both[name] for name in both if name in _NATIVE})
    updates = {f"__i{name}__": operators[f"__{name}__"].in_place_method() for name in _ARITHMETIC}
    arrays = both | updates | {"__getitem__": subscript, "__setitem__": assign}
    for cls, table, direct in ((Scalar, _SCALAR, both), (Array, _ARRAY, arrays)):
        for name, value in (_BOTH | table).items():
            reads = type(value) is FunctionType and name not in _QUIET
            setattr(cls, name, _overheard(value, name) if reads else value)
        for name in direct.keys() - (_NATIVE if cls is Scalar else set()):
            setattr(cls, name, direct[name])
    imitate(Scalar, SCALAR_LIKES)
    imitate(Array, MODULES)
    Scalar.__name__, Array.__name__ = "float", "ndarray"  # for Python's own messages, and for code that looks


_install()
