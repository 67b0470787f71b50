"""Copies of compiled functions that the tape can follow. They have variables of their own, with Numba's meanings."""

import functools
import math
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, ModuleType
from typing import Any

import numba
import numba.typed
import numpy as np
from numba.extending import is_jitted

from diffmagic.adapters.numba import kernels
from diffmagic.adapters.numba.draws import draw
from diffmagic.adapters.numba.lists import followable
from diffmagic.adapters.numba.sources import Reach, is_draw, is_helper, source_of, variables, written
from diffmagic.capture.code import hooks
from diffmagic.capture.code.recompile import recompiled
from diffmagic.core import device
from diffmagic.core.adoption import Proxy, adopt
from diffmagic.core.forms import Function, Value
from diffmagic.core.nests import ATOMS, nested_items, nested_map, plain
from diffmagic.core.op import Unsupported, fresh, is_live
from diffmagic.core.tape import open_tape
from diffmagic.core.values import Array, Scalar, is_traced
from diffmagic.dispatch.effects import any_active, is_marked, once_a_run
from diffmagic.dispatch.foreign import call_foreign
from diffmagic.dispatch.registry import name_of, words
from diffmagic.dispatch.routing import dispatch

_rewritten = once_a_run(dict[int, Any])
_UFUNCS: dict[Function, np.ufunc] = {
    **{
        getattr(math, name): getattr(np, name)
        for name in words("sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh fabs hypot")
    },
    **{getattr(math, f"a{name}"): getattr(np, f"arc{name}") for name in words("sin cos tan tan2 sinh cosh tanh")},
    math.pow: np.float_power,
}


def unset(dtype: Any) -> Any:
    """What marks an entry that was never written. The compiled function may leave anything there."""
    kind = np.dtype(dtype).kind
    return np.finfo(dtype).tiny * 1.25 if kind in "fc" else np.iinfo(dtype).max - 7 if kind in "iu" else 0


def _empty(shape: Any, dtype: Any = float) -> Value:
    return dispatch(np.full, (shape, unset(dtype), dtype), {})


def _empty_like(array: Value, dtype: Any = None) -> Value:
    array = np.asarray(plain(array))
    return fresh(np.full_like(array, unset(dtype or array.dtype), dtype))


def _unchanged(value: Value) -> Value:
    return value


def _list(items: Iterable[Value] = ()) -> list[Value]:
    return list(items)


def _dict() -> dict[Any, Value]:
    return {}


vars(_list)["empty_list"], vars(_dict)["empty"] = lambda *_, **__: [], lambda *_, **__: {}
_MEANINGS: dict[int, Any] = {
    id(numba.prange): range,
    id(numba.pndindex): np.ndindex,
    id(numba.literal_unroll): _unchanged,
    id(numba.literally): _unchanged,
    id(numba.typed.List): _list,
    id(numba.typed.Dict): _dict,
    id(np.empty): _empty,
    id(np.empty_like): _empty_like,
}


def _without_errors(func: Function) -> Function:
    """Where a function of `math` raises, Numba's gives NaN or an infinity. This one takes arrays too."""
    usual, ufunc = hooks.call(func), _UFUNCS[func]

    def call(*args: Value) -> Value:
        if type(args[0]) is Array or type(args[-1]) is Array:
            return dispatch(ufunc, args, {})
        try:
            return usual(*args)
        except (ValueError, OverflowError):
            return dispatch(ufunc, args, {})

    return call


def moves(values: object) -> bool:
    """Whether a call with these values must be followed. A replay may change any that is active."""
    policy = open_tape().policy
    return is_live(values) or (policy.compiling and any_active(values) and policy.departs())


def run_compiled(
    func: Function, reach: Reach, args: Any, kwargs: dict[str, Any], why: str = "", sources: Any = (), arrays: Any = ()
) -> Any:
    """A call that isn't followed. Its writes to its arguments, and to the `arrays` inside them, are seen."""

    def call(others: object, /, *args: Any, **kwargs: Any) -> Any:
        with reach.as_written():
            result = func(*args, **kwargs)
        given = [item for item in nested_items((others, args, kwargs)) if type(item) is np.ndarray]
        return nested_map(functools.partial(_as_view, given), result)

    call.__name__, call.__module__ = name_of(source_of(func) or func), "numba"
    direct = {id(arg._value) for arg in args if type(arg) is Array}
    others = tuple(array for array in arrays if id(plain(array)) not in direct)
    result = call_foreign(call, (others, *args), kwargs, why, sources)
    return nested_map(lambda part: part if is_marked(part) else followable(part), result)


def _as_view(given: list[np.ndarray], result: Any) -> Any:
    """A view that Numba has made doesn't say whose it is."""
    for owner in map(device.owner, given) if type(result) is np.ndarray and result.base is not None else ():
        if owner.flags.forc and device.owner(result) is not owner and np.may_share_memory(owner, result):
            offset = device.address(result) - device.address(owner)
            return np.ndarray(result.shape, result.dtype, owner, offset, result.strides)
    return result


class Translation:
    """Gives what stands for each value in the followed source, for one call from outside."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, Any]] = {}

    def value(self, value: Any) -> Any:
        return nested_map(self._item, value)

    def _item(self, value: Any) -> Any:
        if isinstance(value, ModuleType) or callable(value):
            if id(value) not in self._made:
                self._made[id(value)] = value, self._stand_in(value)
            return self._made[id(value)][1]
        return adopt(value)

    def _stand_in(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return self._module(value)
        if source_of(value) is not None or is_helper(value):
            return Callee(value, self)
        if isinstance(value, type) and str(type(value).__module__).startswith("numba."):
            raise Unsupported(f"it makes a {value.__name__}, which is a jitclass")
        if isinstance(value, numba.types.Number | numba.types.Boolean):
            return np.dtype(value.name).type
        if type(value) is type(math.exp) and value in _UFUNCS:
            return _elementary()[value]
        return functools.partial(draw, value) if is_draw(value) else value

    def _module(self, module: ModuleType) -> ModuleType:
        def look_up(name: str) -> Any:
            setattr(copy, name, self.variable(getattr(module, name)))
            return getattr(copy, name)

        copy = ModuleType(module.__name__)
        vars(copy)["__getattr__"] = look_up
        return copy

    def variable(self, value: Any) -> Any:
        return _MEANINGS.get(id(value)) or self.value(value)

    def copy(self, func: Function, reach: Reach) -> FunctionType:
        function: Any = source_of(func) or func
        code, known = written(function), _rewritten()
        if id(code) not in known:
            known[id(code)] = code, recompiled(code, function.__globals__)
        if (rewritten := known[id(code)][1]) is None:
            raise Unsupported(f"the source of {function.__name__} can't be found")
        now = {each.name: each.value for each in variables(function)} | reach.frozen[function]
        own = {name: self.variable(value) for name, value in now.items()}
        cells = tuple(CellType(own.pop(name, None)) for name in code.co_freevars)
        namespace = {"__name__": function.__module__, "__builtins__": function.__builtins__, **own}
        copy = FunctionType(rewritten, namespace, None, self.value(function.__defaults__), cells)
        copy.__kwdefaults__ = self.value(function.__kwdefaults__)
        return copy


@once_a_run
def _elementary() -> dict[Function, Function]:
    made = {func: _without_errors(func) for func in _UFUNCS}
    open_tape().workspace.ready.update({id(each): each for each in made.values()})
    return made


class Callee(Proxy):
    """A compiled function as followed code sees it. It still runs compiled when it is given nothing that moves."""

    def __init__(self, func: Function, translation: Translation, reach: Reach | None = None) -> None:
        self._original, self._translation, self._reach = func, translation, reach or Reach(func)

    def _parts(self) -> None:
        return None

    @functools.cached_property
    def _copy(self) -> Any:
        return self._translation.copy(self._original, self._reach)

    @functools.cached_property
    def _can_run(self) -> bool:
        """Numba would compile it anew for other types of argument, with its variables as they are now."""
        reach = self._reach
        return is_jitted(self._original) and not (reach.moving() or any(reach.frozen.values()))

    @functools.cached_property
    def _follow(self) -> Callable[..., Any]:
        return kernels.follower(self._original, self._copy, not self._reach.draws)

    def __call__(self, /, *args: Value, **kwargs: Value) -> Value:
        if Scalar in map(type, args) or moves((args, kwargs)) or not self._can_run or not _are_typed((args, kwargs)):
            return self._follow(*args, **kwargs)
        if nested_items((args, kwargs)):
            return run_compiled(self._original, self._reach, args, kwargs)
        with self._reach.as_written():
            return nested_map(lambda part: followable(adopt(part)), self._original(*args, **kwargs))

    def follow(self, method: str, args: Any, kwargs: dict[str, Any]) -> Value:
        if method == "__call__":
            return self._follow(*args, **kwargs)
        return kernels.METHODS[method](self._original, self._follow, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in kernels.METHODS:
            raise AttributeError(name)
        return lambda *args, **kwargs: self.follow(name, args, kwargs)


def _are_typed(values: tuple[Any, dict[str, Any]]) -> bool:
    """Whether Numba takes arguments from Python as it would from compiled code."""
    pending = [*values[0], *values[1].values()]
    while pending:
        value = pending.pop()
        if isinstance(value, tuple):
            pending += value
        elif not (type(value) in ATOMS or is_traced(value) or type(value) is np.ndarray):
            return False
    return True
