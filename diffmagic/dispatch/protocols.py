"""How traced values behave as numbers and arrays: operators, conversions, methods and NumPy's protocols."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

import numpy as np
from autograd.tracer import Box

from diffmagic.core.device import MODULES, module_of, to_host
from diffmagic.core.indexing import getitem, log_overwrite, setitem
from diffmagic.core.op import COPY, Op, Unsupported, asarray, decide
from diffmagic.core.positions import is_user_class
from diffmagic.core.shortcuts import scalar_operator, short_step
from diffmagic.core.tape import SCALAR_LIKES, Kind, state
from diffmagic.core.values import STALE, Array, Counterpart, Scalar, Traced, adopt, is_array, is_traced, plain
from diffmagic.dispatch.escapes import as_text, leak, overhear
from diffmagic.dispatch.outputs import store
from diffmagic.dispatch.registry import INTERPOSERS, UFUNCS, method, words
from diffmagic.dispatch.routing import OPERANDS, dispatch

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
WHOLE = {func: Op(func.__name__, func, kind=Kind.FLAT) for func in (int, round, math.floor, math.ceil, math.trunc)}


def _operate(func: Any, ufunc: Any, a: Any, b: Any, other: Any, reflected: str) -> Any:
    """A binary operator. `other` is whichever of `a` and `b` may be anything."""
    kind = type(other)
    if kind in OPERANDS or is_array(other):
        return UFUNCS[ufunc].run(func, (a, b))
    mine = b if other is a else a
    if kind is not bool and (base := next((t for t in (float, int, complex) if issubclass(kind, t)), None)):
        name = reflected if mine is a else f"__{func.__name__.strip('_')}__"
        if getattr(kind, name, None) is getattr(base, name, None):  # an enumeration, say, with a number's operators
            return UFUNCS[ufunc].run(func, (a, base(b)) if mine is a else (base(a), b))
    if isinstance(other, list | tuple | range | str) and not hasattr(mine._value, "dtype"):
        return func(decide(a) if mine is a else a, decide(b) if mine is b else b)  # Python's meaning: [0] * n
    if kind is list or kind is tuple or kind is range:
        if type(mine) is Scalar and func is operator.mul and isinstance(mine._value, np.integer):
            return other * decide(mine)
        return dispatch(ufunc, (a, b), {})
    if mine is a and (isinstance(other, Counterpart | Box) or (is_user_class(kind) and hasattr(kind, reflected))):
        return NotImplemented
    if other is None or kind is str:
        return func(plain(a), plain(b))
    return dispatch(func, (a, b), {})


def _binary(name: str, ufunc: Any, swapped: bool) -> Callable[..., Any]:
    func, reflected = getattr(operator, f"__{name}__"), f"__r{name}__" if name in _ARITHMETIC else f"__{name}__"

    def operate(self: Any, other: Any) -> Any:
        if not state.member:
            overhear(self)
        a, b = (other, self) if swapped else (self, other)
        return _operate(func, ufunc, a, b, other, reflected)

    return operate


def _quick_binary(name: str, ufunc: Any, swapped: bool) -> Callable[..., Any]:
    func, general = getattr(operator, f"__{name}__"), _binary(name, ufunc, swapped)

    def operate(self: Any, other: Any) -> Any:
        result = short_step(UFUNCS[ufunc], func, (other, self) if swapped else (self, other))
        return general(self, other) if result is None else result

    return operate


def _in_place(name: str, ufunc: Any) -> Callable[..., Any]:
    func, operate = getattr(operator, f"__i{name}__"), _ARRAY[f"__{name}__"]

    def update(self: Any, other: Any) -> Any:
        if state.tape is None and not (state.member and self._tape.running):
            return func(self._value, plain(other))
        if type(other) in INTERPOSERS and hasattr(type(other), "iloc"):  # NumPy gives the result pandas's labels
            return dispatch(ufunc, (self, other), {"out": (self,)})
        result = operate(self, asarray(other) if hasattr(type(other), "__array__") else other)
        if result is NotImplemented:
            return result
        if self._tape.device is not None and self._value.ndim == 0:  # it stands for one of NumPy's numbers
            return result
        return store(ufunc, self, result if type(result) in OPERANDS else dispatch(np.asarray, (result,), {}))

    return update


def _unary(name: str, ufunc: Any) -> Callable[..., Any]:
    func = getattr(operator, f"__{name}__")

    def operate(self: Any) -> Any:
        result = short_step(UFUNCS[ufunc], func, (self,)) if name != "invert" else None
        return UFUNCS[ufunc].run(func, (self,)) if result is None else result

    return operate


def _outranked(values: Any) -> bool:
    """Whether one of `values` is a box of autograd's own, from a gradient that is being taken inside this one."""
    return any(isinstance(value, Box) and not isinstance(value, Traced) for value in values)


def _array_ufunc(self: Any, ufunc: Any, how: str, *inputs: Any, **kwargs: Any) -> Any:
    if how == "__call__" and not kwargs and ufunc in UFUNCS and all(type(x) in OPERANDS or is_array(x) for x in inputs):
        try:
            return UFUNCS[ufunc].run(ufunc, inputs)
        except Unsupported:
            return dispatch(ufunc, inputs, kwargs)
    if _outranked(inputs):
        return NotImplemented
    return dispatch(ufunc if how == "__call__" else getattr(ufunc, how), inputs, kwargs)


def _attribute(name: str, self: Any) -> Any:
    found = getattr(self._value, name)
    if name in _FACTS:
        return adopt(found) if type(found) in MODULES else found
    if not callable(found):  # a pointer or a buffer: whoever holds it can read and write unseen
        if type(self) is Array and self._tape is state.tape:
            log_overwrite(self._tape, self._value, ...)
            self._memory.foreign = True
        leak(self, f".{name}")
        return found
    func = getattr(np, name) if name in _LIKE_FUNCTIONS else method(name)
    return Bound(func, self)


class Bound:
    """A method of a traced value."""

    __slots__ = ("func", "value")

    def __init__(self, func: Any, value: Any) -> None:
        self.func, self.value = func, value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not state.member:
            overhear(self.value)
        return dispatch(self.func, (self.value, *args), kwargs)


def _iterate(self: Array) -> Iterator[Any]:
    iter(self._value)  # a 0-d array refuses at once
    value, memory = self._value, self._memory
    if type(value) is np.ndarray and value.ndim == 1 and self._tape is state.tape:
        return (value[i] if memory.step is None else getitem(self, i) for i in range(len(value)))
    return (getitem(self, i) for i in range(len(value)))


def _round(self: Array, digits: int | None = None) -> Any:
    """Only for a device's 0-d array that stands for one of NumPy's numbers."""
    return round(dispatch(float, (self,), {}) if self._tape.device is not None else self._value, digits)


def _array(self: Any, dtype: Any = None, copy: bool | None = None) -> Any:
    value = leak(self, "a conversion to an array")
    return np.array(value if self._tape.device is None else to_host(value), dtype, copy=copy)


def _deepcopy(self: Any, memo: dict[int, Any]) -> Any:
    if not is_traced(memo.get(id(self._value))):  # several wrappers may stand for one array
        memo[id(self._value)] = COPY(self)
    return memo[id(self._value)]


def _reshape_in_place(self: Array, shape: Any) -> None:
    reshaped = self._value.view()
    reshaped.shape = plain(shape)
    self._value, self._path, self._version = reshaped, None, STALE


def _part(func: Any) -> property:
    def write(self: Any, value: Any) -> None:
        setitem(dispatch(func, (self,), {}), ..., value)

    return property(lambda self: dispatch(func, (self,), {}), write)


def _transposed(name: str) -> property:
    return property(lambda self: dispatch(_TRANSPOSES[name], (self,), {}))


_TRANSPOSES = {"T": np.transpose, "mT": np.matrix_transpose}


class Flat(Counterpart):
    """`array.flat`."""

    def __init__(self, array: Array) -> None:
        self._source = array

    def _plain(self) -> Any:
        return self._source._value.flat

    def _parts(self) -> Any:
        return self._source

    def _array(self) -> Any:
        return self._source.flatten()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self._array(), dtype)

    def _index(self, key: Any) -> Any:
        size, module = len(self), module_of(self._source)
        single = isinstance(key, int | np.integer)
        flat = range(size)[key] if single else module.arange(size)[decide(key) if type(key) is not list else key]
        return (np if single else module).unravel_index(flat, self._source.shape)

    def __len__(self) -> int:
        return int(self._source._value.size)

    def __getitem__(self, key: Any) -> Any:
        return getitem(self._source, self._index(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        index = self._index(key)
        setitem(
            self._source,
            index,
            dispatch(np.resize, (value, np.shape(index[0])), {}) if np.ndim(plain(value)) else value,
        )

    def __iter__(self) -> Iterator[Any]:
        return (getitem(self._source, index) for index in np.ndindex(self._source.shape))


_BOTH: dict[str, Any] = {
    "__array_priority__": 1000.0,
    "__pandas_priority__": 5000,
    "__array_ufunc__": _array_ufunc,
    "__array_function__": lambda self, func, types, args, kwargs: dispatch(func, args, kwargs),
    "__array__": _array,
    "__dir__": lambda self: dir(self._value),
    "shape": property(lambda self: self._value.shape),
    "ndim": property(lambda self: self._value.ndim),
    "size": property(lambda self: self._value.size),
    "dtype": property(lambda self: self._value.dtype),
    "real": _part(np.real),
    "imag": _part(np.imag),
    "__bool__": lambda self: TRUTH(self),
    "__int__": lambda self: WHOLE[int](self),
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
    "__hash__": None,
    "__round__": _round,
    "__len__": lambda self: len(self._value),
    "__iter__": _iterate,
    "__getitem__": getitem,
    "__setitem__": setitem,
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


_QUIET = ("__dir__", "__len__", "__str__", "__repr__", "__format__")


def _overheard(function: Callable[..., Any], ships: bool = False) -> Callable[..., Any]:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not state.member:
            overhear(self, ships)
        return function(self, *args, **kwargs)

    return call


def _install() -> None:
    for name, ufunc in _ARITHMETIC.items():
        func, plainest = getattr(operator, f"__{name}__"), name in ("add", "sub", "mul", "truediv", "pow")
        for prefix, swapped in (("", False), ("r", True)):
            either = (_quick_binary if plainest or name == "matmul" else _binary)(name, ufunc, swapped)
            _ARRAY[f"__{prefix}{name}__"] = either
            _SCALAR[f"__{prefix}{name}__"] = scalar_operator(func, ufunc, swapped, either) if plainest else either
        _ARRAY[f"__i{name}__"] = _in_place(name, ufunc)
    _BOTH.update({f"__{name}__": _binary(name, ufunc, False) for name, ufunc in _COMPARISONS.items()})
    _BOTH.update({f"__{name}__": _unary(name, ufunc) for name, ufunc in _UNARY.items()})
    for cls, table in ((Scalar, _SCALAR), (Array, _ARRAY)):
        for name, value in (_BOTH | table).items():
            quick = name.strip("_").removeprefix("r") in ("add", "sub", "mul", "truediv", "pow")
            reads = type(value) is FunctionType and not quick and name not in _QUIET
            setattr(cls, name, _overheard(value, name == "__reduce_ex__") if reads else value)
    imitate(Scalar, SCALAR_LIKES)
    imitate(Array, MODULES)
    Scalar.__name__, Array.__name__ = "float", "ndarray"  # for Python's own messages, and for code that looks


_install()
