"""Routing a library call: to its rule, to finite differences, or out of the tape."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from autograd.tracer import Box, trace_primitives_map

from diffmagic.core import device
from diffmagic.core.adoption import ADAPTERS
from diffmagic.core.device import MODULES, cupy_loaded, module_of
from diffmagic.core.forms import MOST_AXES, SCALAR_LIKES, Function, Value
from diffmagic.core.nests import Counterpart, nested_items, nested_map, plain
from diffmagic.core.op import Unsupported, asarray, is_live, moved
from diffmagic.core.packages import DISPLAYS
from diffmagic.core.positions import is_user_class
from diffmagic.core.tape import Tape, current_tape, open_tape, using
from diffmagic.core.threads import with_turn
from diffmagic.core.values import Array, is_active, is_traced
from diffmagic.dispatch.escapes import gather
from diffmagic.dispatch.foreign import answering, call_foreign
from diffmagic.dispatch.formulas import agree, compare_later, tie
from diffmagic.dispatch.meaning import as_numpy_would
from diffmagic.dispatch.numeric import call_numeric, is_candidate
from diffmagic.dispatch.outputs import into, store, without_out
from diffmagic.dispatch.placement import call_placed
from diffmagic.dispatch.registry import (
    RULES,
    Rule,
    home,
    identify,
    load_families,
    name_of,
    resolve,
)
from diffmagic.dispatch.traits import is_pure, is_repeatable, library
from diffmagic.dispatch.whole import call_whole, note_obstacle, refuse

_MODULES, _SCALAR_LIKES, _ufunc = MODULES, SCALAR_LIKES, np.ufunc
# Types whose adapter itself refuses what a replay can't repeat. Each gives an instance's atoms and arrays, or None.
RECORDABLE: dict[type, Callable[[Any], tuple[Any, ...] | None]] = {}


def traced(func: Function) -> Callable[..., Any]:
    """`func` for use on traced values in a rule, where calls don't pass the hook. NumPy's protocols need none."""
    return lambda *args, **kwargs: dispatch(func, args, kwargs)


def callback(func: Function) -> Any:
    """A function that the user passed to a library, to be called as the user's own code would call it."""
    tape = current_tape()
    return func if tape is None else tape.workspace.capture.callable(func)


def dispatch(func: Any, args: Sequence[Value], kwargs: dict[str, Any]) -> Value:
    """Call a library's function on values that may be traced."""
    tape = current_tape()
    if tape is None:
        return func(*plain(tuple(args)), **plain(kwargs))
    if tape.waits():
        return (
            call_foreign(func, args, kwargs)
            if _may_wait(func, args, kwargs)
            else with_turn(dispatch, func, args, kwargs)
        )
    return _route(tape, func, args, kwargs) if tape.policy.device is None else call_placed(_here, func, args, kwargs)


def _here(func: Function, args: Sequence[Value], kwargs: dict[str, Any]) -> Value:
    tape = open_tape()
    if tape.policy.device is None or tape.policy.device is np:
        return _route(tape, func, args, kwargs)
    return as_numpy_would(_general, tape, func, args, kwargs)


def _general(tape: Tape, func: Function, args: Sequence[Value], kwargs: dict[str, Any]) -> Value:
    return _route(tape, func, args, kwargs)


def _may_wait(func: Function, args: Sequence[Value], kwargs: dict[str, Any]) -> bool:
    """Whether a call has nothing to do with the tape, and so mustn't keep other threads from it."""
    key, receiver = identify(func)
    return not (resolve(key) or type(receiver) in ADAPTERS or is_repeatable(func) or nested_items((args, kwargs)))


def _are_operands(args: Sequence[Value]) -> bool:
    for arg in args:
        if not (is_traced(arg) or type(arg) in _SCALAR_LIKES or (type(arg) in _MODULES and arg.dtype.kind in "fciub")):
            return False
    return True


def _route(tape: Tape, func: Function, args: Sequence[Value], kwargs: dict[str, Any]) -> Value:
    key, receiver = (func, None) if type(func) is _ufunc and func in RULES else identify(func)
    rule, why = resolve(key), ""
    if rule is not None and not kwargs and rule.op is not None and len(args) == key.nin and _are_operands(args):
        op = rule.op
        try:
            return op.run(func, args)
        except Unsupported:
            pass
    inputs = tuple(args) if receiver is None else (receiver, *args)
    active, odd = False, [] if receiver is None else [receiver]
    for item in nested_items((inputs, kwargs) if kwargs else inputs):
        if is_traced(item):
            active = active or is_active(item)
        elif type(item) not in _MODULES and item is not receiver:
            odd.append(item)
    if rule is None or odd:
        load_families()
        rule = resolve(key)
    for item in odd:
        if isinstance(item, Box):  # one of autograd's own, from a gradient that is being taken inside this one
            return _for_autograd(func)(*args, **kwargs)
        if (intercept := ADAPTERS[type(item)].intercept) is not None:
            if tape.policy.compiling and type(item) not in RECORDABLE:
                note_obstacle(f"a {type(item).__name__} can't be recorded")
            result = intercept(func, tuple(args), kwargs)
            if result is not NotImplemented:
                return result
    if type(key) is _ufunc and (len(args) > key.nin or "out" in kwargs or (kwargs and active)):
        return _ufunc_with_options(key, args, dict(kwargs))
    if "out" in kwargs or len(args) > 2:
        args, kwargs, out = without_out(func, args, kwargs)
        if out is not None:
            return into(out, dispatch(func, args, kwargs))
        inputs = tuple(args) if receiver is None else (receiver, *args)
    if rule is not None and rule.function is not None:
        if rule.checked and receiver is not None and is_user_class(type(receiver)):
            if tape.policy.compiling:
                note_obstacle(f"a subclass's {name_of(func)} can't be recorded")
            active = True  # the methods that the subclass overrides may read a parameter
        if tape.policy.compiling and (result := _for_replay(rule, func, args, kwargs, active)) is not NotImplemented:
            return result
        if (active or rule.always) and not (odd and any(map(_has_own_meaning, odd))):
            try:
                return _handle(rule, func, inputs, args, kwargs)
            except Unsupported as reason:
                why = str(reason)
    if tape.policy.compiling and home(func).partition(".")[0] not in DISPLAYS and func not in (float, complex):
        if not is_repeatable(func):
            note_obstacle(f"{name_of(func)} may give another answer next time")
        if active and not is_pure(func, kwargs):
            note_obstacle(f"{name_of(func)} can't be recorded")
    return fall_back(func, args, kwargs, why) if active else call_foreign(func, args, kwargs, why)


def _for_replay(rule: Rule, func: Function, args: Sequence[Value], kwargs: dict[str, Any], active: bool) -> Value:
    """The call as a recording needs it, or NotImplemented if the rule will do."""
    usual = (rule.replayable or not (active or rule.always)) and not (active and rule.expansion is not None)
    if usual or not open_tape().policy.departs():
        return NotImplemented
    if active and rule.expansion is not None:
        with contextlib.suppress(Unsupported):
            return _call(rule.expansion, tuple(args), kwargs)
    if not rule.replayable and rule.always:
        raise refuse(f"{name_of(func)} can't be recorded")
    return call_whole(dispatch, func, args, kwargs) if active and not rule.replayable else NotImplemented


def _for_autograd(func: Function) -> Any:
    if isinstance(func, Hashable) and func in trace_primitives_map:
        return trace_primitives_map[func]
    return getattr(func, "_implementation", func)


def _has_own_meaning(item: object) -> bool:
    """Whether NumPy would treat `item` differently from the plain array of its entries."""
    kind = type(item)
    if id(item) in open_tape().escapes.marked:  # it was made from traced values that no rule can see in it
        return True
    if issubclass(kind, Counterpart) or (kind in ADAPTERS and ADAPTERS[kind].intercept) or kind in MODULES:
        return False
    if kind.__module__.startswith("scipy.interpolate") and _is_parameter(getattr(item, "c", None)):
        return True  # a spline's rule takes its coefficients for constants
    return issubclass(kind, np.ndarray) or hasattr(kind, "__array_ufunc__") or hasattr(kind, "__array_function__")


def _is_parameter(value: Value) -> bool:
    memory = open_tape().workspace.owners.get(id(device.owner(value))) if type(value) in MODULES else None
    return memory is not None and bool(memory.guards)


def fall_back(func: Function, args: Sequence[Any], kwargs: dict[str, Any], why: str = "") -> Any:
    """A call with active arguments that no rule covers."""
    items = list(nested_items((args, kwargs)))
    if library(func) == "numpy" and _only_as_objects((identify(func)[1], args, kwargs)):
        return func(*args, **kwargs)
    objects = [item for item in items if not is_traced(item) and type(item) not in MODULES]
    hidden = gather(open_tape(), (identify(func)[1], objects))[0]
    if hidden or not is_live(items) or not is_candidate(func, args, kwargs):
        return call_foreign(func, args, kwargs, why)
    with using(None):
        result = func(*plain(tuple(args)), **plain(kwargs))
    moving = {id(device.owner(x._value)) for x in items if type(x) is Array and is_active(x)}
    given = {id(device.owner(x)) for x in plain(items) if type(x) in MODULES}
    if not any(id(device.owner(part)) in moving for part in nested_items(result) if type(part) in MODULES):
        own = nested_map(lambda x: x.copy() if type(x) in MODULES and id(device.owner(x)) in given else x, result)
        try:
            return call_numeric(func, args, kwargs, own)
        except Unsupported as reason:
            why = str(reason)
    return call_foreign(answering(func, result), args, kwargs, why)


def _only_as_objects(values: object) -> bool:
    """Whether every tracer is an entry of an object array. NumPy uses those as Python would."""
    outside: list[Any] = []
    nested_map(outside.append, values)
    return all(
        type(item) is np.ndarray and item.dtype == object for item in outside if is_live(item) or is_traced(item)
    )


def _handle(rule: Rule, func: Function, inputs: tuple[Any, ...], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    function: Any = rule.function
    if not rule.checked:
        return _call(function, tuple(map(_joined, inputs)) if isinstance(func, np.ufunc) else inputs, kwargs)
    if kwargs and not is_pure(func, kwargs):
        _require_fit(function, inputs, kwargs)  # before the library writes where the tape can't see
    with using(None):
        value = func(*plain(tuple(args)), **plain(kwargs))
    with np.errstate(all="ignore"), warnings.catch_warnings():  # the library has had its say
        warnings.simplefilter("ignore")
        if cupy_loaded() and (module := module_of(*nested_items(value))) is not np:
            inputs, kwargs = nested_map(functools.partial(_uploaded, module), (inputs, kwargs))
        formula = _call(function, tuple(map(_joined, inputs)), {key: _joined(arg) for key, arg in kwargs.items()})
        if not agree(plain(formula), value):
            raise Unsupported
    if getattr(value, "__dict__", None):
        raise Unsupported("its result has parts that the rule doesn't cover")
    result = tie(formula, value)
    if cupy_loaded():
        compare_later(name_of(func), formula, result)
    return result


def _uploaded(module: ModuleType, value: Value) -> Value:
    """Some of CuPy's functions take host arrays too. The arithmetic in a formula doesn't."""
    raw = value._value if is_traced(value) else value
    return moved(value, module) if type(raw) is np.ndarray and raw.dtype.kind in "fc" else value


def _joined(value: Value) -> Value:
    """A list or tuple that stands for an array of traced values, as that array: NumPy's protocols don't look inside."""
    if type(value) in (list, tuple) and any(map(is_traced, nested_items(value))) and _nest_shape(value) is not None:
        return asarray(value)
    return value


def _nest_shape(value: Value, depth: int = 0) -> tuple[int, ...] | None:
    """The shape of a nest of numbers and arrays. None if it is ragged or holds anything else."""
    if type(value) not in (list, tuple):
        return getattr(value, "shape", ()) if _are_operands([value]) else None
    if depth > MOST_AXES:
        raise ValueError("setting an array element with a sequence: it is nested too deeply")
    shapes = {_nest_shape(part, depth + 1) for part in value}
    inner = shapes.pop() if len(shapes) == 1 else None
    return None if inner is None else (len(value), *inner)


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tape = current_tape()
    callbacks = tape is not None and tape.workspace.callbacks
    try:
        return function(*args, **kwargs)
    except TypeError:
        _require_fit(function, args, kwargs)
        if tape is not None and tape.workspace.callbacks != callbacks:  # the user's function mustn't run twice
            raise
        if module_of(*nested_items((args, kwargs))) is not np:  # if the fault is the caller's, CuPy will say so
            raise Unsupported("its rule doesn't cover these arguments on the GPU") from None
        raise


def _require_fit(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        raise Unsupported("its rule doesn't cover these arguments") from None


def _ufunc_with_options(ufunc: np.ufunc, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    inputs, outs = args[: ufunc.nin], kwargs.pop("out", tuple(args[ufunc.nin :]))
    if outs is ...:  # it asks for arrays, even for a result without axes
        return nested_map(lambda result: dispatch(np.asarray, (result,), {}), dispatch(ufunc, inputs, kwargs))
    outs = outs if type(outs) is tuple else (outs,)
    where, casting, dtype = kwargs.pop("where", True), kwargs.pop("casting", "same_kind"), kwargs.pop("dtype", None)
    for key in ("order", "subok"):
        kwargs.pop(key, None)
    if dtype is not None and np.dtype(dtype).kind in "fc":
        inputs = [tie(x, module_of(x).array(plain(x), dtype)) for x in map(asarray, inputs)]
    elif dtype is not None:
        kwargs["dtype"] = dtype
    with np.errstate(**({} if where is True else {"all": "ignore"})):  # type: ignore[arg-type]
        if kwargs:  # the axes of a generalised ufunc
            rule = resolve(ufunc)
            try:
                if rule is None or rule.op is not None:
                    raise Unsupported
                results = _handle(rule, ufunc, tuple(inputs), inputs, kwargs)
            except Unsupported:
                results = fall_back(ufunc, inputs, kwargs)
        else:
            results = dispatch(ufunc, inputs, {})
    results = results if ufunc.nout > 1 else (results,)
    outs += (None,) * (ufunc.nout - len(outs))
    stored = [r if out is None else store(ufunc, out, r, casting, where) for out, r in zip(outs, results, strict=True)]
    return tuple(stored) if ufunc.nout > 1 else stored[0]
