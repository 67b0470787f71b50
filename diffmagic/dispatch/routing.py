"""Routing a library call: to its rule, to finite differences, or out of the tape."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from autograd.tracer import Box, trace_primitives_map

from diffmagic.core import device
from diffmagic.core.device import MODULES, cupy_loaded, module_of
from diffmagic.core.op import Unsupported, asarray, is_live, moved
from diffmagic.core.positions import is_user_class
from diffmagic.core.tape import SCALAR_LIKES, state, using
from diffmagic.core.threads import in_turn
from diffmagic.core.values import (
    Array,
    Counterpart,
    Scalar,
    is_active,
    is_array,
    is_traced,
    nested_items,
    nested_map,
    plain,
)
from diffmagic.dispatch.escapes import DISPLAYS, gather
from diffmagic.dispatch.foreign import answering, call_foreign
from diffmagic.dispatch.formulas import agree, tie
from diffmagic.dispatch.numeric import call_numeric, is_candidate
from diffmagic.dispatch.outputs import into, store, without_out
from diffmagic.dispatch.placement import call_placed
from diffmagic.dispatch.registry import (
    EXPANSIONS,
    HANDLERS,
    INTERPOSERS,
    UFUNCS,
    Handler,
    home,
    identify,
    load_families,
    name_of,
)
from diffmagic.dispatch.traits import is_pure, is_repeatable
from diffmagic.dispatch.whole import call_whole, refuse

OPERANDS = frozenset([Array, Scalar, *SCALAR_LIKES])


def traced(func: Any) -> Callable[..., Any]:
    """`func` for use on traced values in a rule, where calls don't pass the hook. NumPy's protocols need none."""
    return lambda *args, **kwargs: dispatch(func, args, kwargs)


def callback(func: Any) -> Any:
    """A function that the user passed to a library, to be called as the user's own code would call it."""
    return func if state.tape is None else state.tape.reacher.callable(func)


def dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a library's function on values that may be traced."""
    if state.tape is None:
        return func(*plain(tuple(args)), **plain(kwargs))
    if state.step_lock is not None and _may_wait(func, args, kwargs):
        return call_foreign(func, args, kwargs)
    return _dispatch(func, args, kwargs)


def _may_wait(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a call has nothing to do with the tape, and so mustn't keep other threads from it."""
    known = handler_of(identify(func)[0]) is not None or type(identify(func)[1]) in INTERPOSERS
    return not (known or is_repeatable(func) or any(True for _ in nested_items((args, kwargs))))


@in_turn
def _dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if state.tape is None:  # the run ended while this thread waited
        return dispatch(func, args, kwargs)
    return _route(func, args, kwargs) if state.tape.device is None else call_placed(_route, func, args, kwargs)


def _route(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    key, receiver = identify(func)
    if not kwargs and type(key) is np.ufunc and len(args) == key.nin and OPERANDS.issuperset(map(type, args)):
        with contextlib.suppress(Unsupported):
            if key in UFUNCS:
                return UFUNCS[key].run(func, args)
    load_families()
    inputs = tuple(args) if receiver is None else (receiver, *args)
    active, odd = False, []
    for item in nested_items((inputs, kwargs)):
        if is_traced(item):
            active = active or is_active(item)
        elif type(item) not in MODULES and item is not receiver:
            odd.append(item)
    for item in odd if receiver is None else (receiver, *odd):
        if isinstance(item, Box):  # one of autograd's own, from a gradient that is being taken inside this one
            return _for_autograd(func)(*args, **kwargs)
        if type(item) in INTERPOSERS:
            if state.tape.compiling:
                raise refuse(f"a {type(item).__name__} can't be recorded")
            result = INTERPOSERS[type(item)](func, tuple(args), kwargs)
            if result is not NotImplemented:
                return result
    if isinstance(key, np.ufunc) and (len(args) > key.nin or "out" in kwargs or (kwargs and active)):
        return _ufunc_with_options(key, args, dict(kwargs))
    args, kwargs, out = without_out(func, args, kwargs)
    if out is not None:
        return into(out, dispatch(func, args, kwargs))
    handler = handler_of(key)
    why = ""
    if handler is not None and handler.checked and is_user_class(type(receiver)):
        if state.tape.compiling:
            raise refuse(f"a subclass's {name_of(func)} can't be recorded")
        active = True  # the methods that the subclass overrides may read a parameter
    if state.tape.compiling and active and handler is not None and key in EXPANSIONS:
        with contextlib.suppress(Unsupported):
            return _call(EXPANSIONS[key], tuple(args), kwargs)
    if state.tape.compiling and handler is not None and not handler.blind:
        if handler.always:
            raise refuse(f"{name_of(func)} can't be recorded")
        if active:
            return call_whole(dispatch, func, args, kwargs)
    if handler is not None and (active or handler.always) and not any(map(_has_own_meaning, (receiver, *odd))):
        try:
            return _handle(handler, func, tuple(args) if receiver is None else (receiver, *args), args, kwargs)
        except Unsupported as reason:
            why = str(reason)
    if state.tape.compiling and home(func).partition(".")[0] not in DISPLAYS and func not in (float, complex):
        if not is_repeatable(func):
            raise refuse(f"{name_of(func)} may give another answer next time")
        if active and not is_pure(func, kwargs):
            raise refuse(f"{name_of(func)} can't be recorded")
    return fall_back(func, args, kwargs, why) if active else call_foreign(func, args, kwargs)


def _for_autograd(func: Any) -> Any:
    if _hashable(func) and func in trace_primitives_map:
        return trace_primitives_map[func]
    return getattr(func, "_implementation", func)


def _hashable(key: Any) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


def handler_of(key: Any) -> Handler | None:
    if not _hashable(key):
        return None
    return Handler(UFUNCS[key], False, False, True) if key in UFUNCS else HANDLERS.get(key)


def _has_own_meaning(item: Any) -> bool:
    """Whether NumPy would treat `item` differently from the plain array of its entries."""
    kind = type(item)
    if id(item) in state.tape.marked:  # it was made from traced values that no rule can see in it
        return True
    if issubclass(kind, Counterpart) or kind in INTERPOSERS or kind in MODULES:
        return False
    if kind.__module__.startswith("scipy.interpolate") and _is_parameter(getattr(item, "c", None)):
        return True  # a spline's rule takes its coefficients for constants
    return issubclass(kind, np.ndarray) or hasattr(kind, "__array_ufunc__") or hasattr(kind, "__array_function__")


def _is_parameter(value: Any) -> bool:
    memory = state.tape.owners.get(id(device.owner(value))) if type(value) in MODULES else None
    return memory is not None and bool(memory.guards)


def fall_back(func: Any, args: Sequence[Any], kwargs: dict[str, Any], why: str = "") -> Any:
    """A call with active arguments that no rule covers."""
    items = list(nested_items((args, kwargs)))
    objects = [item for item in items if not is_traced(item) and type(item) not in MODULES]
    hidden = gather(state.tape, (identify(func)[1], objects))[0]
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


def _handle(handler: Handler, func: Any, inputs: tuple[Any, ...], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    function = handler.function
    if not handler.checked:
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
    return tie(formula, value)


def _uploaded(module: Any, value: Any) -> Any:
    """Some of CuPy's functions take host arrays too. The arithmetic in a formula doesn't."""
    raw = value._value if is_traced(value) else value
    return moved(value, module) if type(raw) is np.ndarray and raw.dtype.kind in "fc" else value


def _joined(value: Any) -> Any:
    """A list or tuple that stands for an array of traced values, as that array: NumPy's protocols don't look inside."""
    if type(value) in (list, tuple) and _nest_shape(value) is not None and any(map(is_traced, nested_items(value))):
        return asarray(value)
    return value


def _nest_shape(value: Any) -> tuple[int, ...] | None:
    """The shape of a nest of numbers and arrays. None if it is ragged or holds anything else."""
    if type(value) not in (list, tuple):
        return getattr(value, "shape", ()) if type(value) in OPERANDS or is_array(value) else None
    shapes = set(map(_nest_shape, value))
    inner = shapes.pop() if len(shapes) == 1 else None
    return None if inner is None else (len(value), *inner)


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except TypeError:
        _require_fit(function, args, kwargs)
        if module_of(*nested_items((args, kwargs))) is not np:  # if the fault is the caller's, CuPy will say so
            raise Unsupported("its rule doesn't cover these arguments on the GPU") from None
        raise


def _require_fit(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        raise Unsupported("its rule doesn't cover these arguments") from None


def _ufunc_with_options(ufunc: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    inputs, outs = args[: ufunc.nin], kwargs.pop("out", tuple(args[ufunc.nin :]))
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
            handler = HANDLERS.get(ufunc)
            try:
                if handler is None:
                    raise Unsupported
                results = _handle(handler, ufunc, tuple(inputs), inputs, kwargs)
            except Unsupported:
                results = fall_back(ufunc, inputs, kwargs)
        else:
            results = dispatch(ufunc, inputs, {})
    results = results if ufunc.nout > 1 else (results,)
    outs += (None,) * (ufunc.nout - len(outs))
    stored = [r if out is None else store(ufunc, out, r, casting, where) for out, r in zip(outs, results, strict=True)]
    return tuple(stored) if ufunc.nout > 1 else stored[0]
