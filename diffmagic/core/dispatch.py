"""Routing a library call: to its rule, to finite differences, or out of the tape."""

import contextlib
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from autograd.tracer import Box, trace_primitives_map

from diffmagic.core import device
from diffmagic.core.device import MODULES, module_of
from diffmagic.core.foreign import DISPLAYS, answering, call_foreign, gather, is_pure
from diffmagic.core.indexing import setitem
from diffmagic.core.numeric import call_numeric, is_candidate
from diffmagic.core.op import Op, Unsupported, asarray, fresh, is_live, moved
from diffmagic.core.placement import call_placed
from diffmagic.core.positions import is_user_class
from diffmagic.core.registry import (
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
from diffmagic.core.tape import SCALAR_LIKES, like, state, using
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
    rebuild,
)
from diffmagic.core.whole import call_whole, refuse

OPERANDS = frozenset([Array, Scalar, *SCALAR_LIKES])


def _cast(x: Any, *, like: Any) -> Any:
    """`x` in the type and dtype of `like`, an empty array or a scalar."""
    x = device.to_host(x) if module_of(like) is np else x
    if type(like) in MODULES:
        return module_of(like).array(x if like.dtype.kind == "c" else np.real(x), like.dtype)
    return type(like)(x if np.iscomplexobj(like) else np.real(x))


CAST = Op("cast", _cast, [lambda g, out, x, like: g], elementwise=True, blind=True)


def tie(formula: Any, value: Any) -> Any:
    """The plain `value`, with the gradient of `formula`, which equals it up to rounding. Both may be nests."""
    if isinstance(value, tuple | list) and formula is not None:
        if len(formula) != len(value):
            raise Unsupported
        parts = [tie(a, b) for a, b in zip(formula, value, strict=True)]
        return parts if type(value) is list else rebuild(value, parts)
    if not is_active(formula):
        return nested_map(fresh, value)
    if like(value) is None or np.shape(value) != np.shape(formula._value):
        raise Unsupported
    if type(value) in MODULES and value.base is not None:
        value = value.copy("K")
    sample = module_of(value).empty(0, value.dtype) if type(value) in MODULES else value
    return CAST.run(lambda *_, **__: value, (formula,), {"like": sample})


def traced(func: Any) -> Callable[..., Any]:
    """`func` for use on traced values in a rule, where calls don't pass the hook. NumPy's protocols need none."""
    return lambda *args, **kwargs: dispatch(func, args, kwargs)


def callback(func: Any) -> Any:
    """A function that the user passed to a library, to be called as the user's own code would call it."""
    return func if state.tape is None else state.tape.hooks.callable(func)


def dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a library's function on values that may be traced."""
    if state.tape is None:
        return func(*plain(tuple(args)), **plain(kwargs))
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
    args, kwargs, out = _without_out(func, args, kwargs)
    if out is not None:
        return _into(out, dispatch(func, args, kwargs))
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
    if state.tape.compiling and not (
        is_pure(func, kwargs) or home(func).partition(".")[0] in DISPLAYS or func in (float, complex)
    ):
        raise refuse(f"{name_of(func)} may give another answer next time")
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
        if len(MODULES) > 2 and (module := module_of(*nested_items(value))) is not np:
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


def agree(formula: Any, value: Any) -> bool:
    if formula is None:
        return True
    if isinstance(value, tuple | list):
        return isinstance(formula, tuple | list) and len(formula) == len(value) and all(map(agree, formula, value))
    if like(value) is None or like(formula) is None or np.shape(formula) != np.shape(value):
        return False
    if module_of(value, formula) is not np:  # looking would stall the device
        return True
    tolerance = max(np.finfo(like(value)[1]).eps, np.finfo(like(formula)[1]).eps) ** 0.4
    if np.ndim(value) == 0:
        return bool(abs(1.0 * formula - value) <= tolerance * (abs(value) + tolerance)) or not math.isfinite(abs(value))
    finite = np.isfinite(value)
    scale = np.max(np.abs(value), where=finite, initial=0) + tolerance
    return bool(np.all(np.abs(1.0 * formula - value) <= tolerance * scale, where=finite))


@functools.cache
def _out_position(func: Any) -> int | None:
    try:
        parameters = list(inspect.signature(func).parameters.values())
    except (TypeError, ValueError):
        return None
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return positional.index("out") if "out" in positional else None


def _without_out(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any], Any]:
    """Take the `out` argument from a call to one of NumPy's functions."""
    if not hasattr(func, "_implementation") and not isinstance(getattr(func, "__self__", None), np.ufunc):
        return args, kwargs, None
    if "out" in kwargs:
        kwargs = dict(kwargs)
        out = kwargs.pop("out")
        return args, kwargs, out[0] if type(out) is tuple else out
    at = _out_position(func) if len(args) > 2 and hasattr(func, "_implementation") else None
    if at is not None and len(args) > at:
        return (*args[:at], None, *args[at + 1 :]), kwargs, args[at]
    return args, kwargs, None


def _into(out: Any, result: Any) -> Any:
    if np.shape(plain(result)) != out.shape:
        raise ValueError(f"output array has shape {out.shape}, but the result has shape {np.shape(plain(result))}")
    setitem(out, ..., result)
    return out


def store(ufunc: Any, out: Any, result: Any, casting: Any = "same_kind", where: Any = True) -> Any:
    """Write a ufunc's result to `out`, refusing what NumPy would refuse."""
    raw = plain(result)
    dtype, shape = (raw.dtype, raw.shape) if type(raw) in MODULES else (np.result_type(raw), np.shape(raw))
    if dtype != out.dtype and not np.can_cast(dtype, out.dtype, casting):
        raise TypeError(
            f"Cannot cast ufunc {ufunc.__name__!r} output from {dtype!r} to {out.dtype!r} with casting rule {casting!r}"
        )
    if shape != out.shape and np.broadcast_shapes(shape, out.shape) != out.shape:
        raise ValueError(f"non-broadcastable output operand with shape {out.shape} doesn't match the shape {shape}")
    if where is True:
        setitem(out, ..., result)
    else:
        mask = np.broadcast_to(asarray(where), out.shape)
        setitem(out, mask, np.broadcast_to(result, out.shape)[mask])
    return out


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
