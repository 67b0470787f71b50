"""How each kind of compiled function applies its source: with casts, to entries, to blocks or to neighbourhoods."""

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

import numba
import numpy as np
from numba.extending import is_jitted
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc
from numba.stencils.stencil import StencilFunc

from diffmagic import compat
from diffmagic.adapters.numba.sources import written
from diffmagic.core.adoption import adopt
from diffmagic.core.forms import SCALAR_LIKES, Value
from diffmagic.core.indexing import setitem
from diffmagic.core.nests import plain
from diffmagic.core.op import Unsupported, asarray, fresh
from diffmagic.dispatch.routing import dispatch


def follower(func: Any, copy: FunctionType, at_once: bool) -> Callable[..., Any]:
    """What calls `copy` as `func` calls its source. With `at_once`, a kernel may be given whole arrays."""
    at_once = at_once and _is_straight(written(copy))
    if isinstance(func, DUFunc):
        return functools.partial(_by_entries, func, copy, at_once)
    if isinstance(func, GUFunc):
        return functools.partial(_by_blocks, func, copy)
    if type(func) is StencilFunc:
        return functools.partial(_by_neighbourhoods, func, copy, at_once)
    if is_jitted(func) and compat.has_declared_types(func):
        return functools.partial(_with_casts, func, copy)
    if is_jitted(func) and func.targetoptions.get("error_model") == "numpy":  # NumPy's numbers may be divided by zero
        return lambda *args, **kwargs: copy(*(_as_numpys(arg) for arg in args), **kwargs)
    return copy


def _as_numpys(value: Value) -> Value:
    return dispatch(np.float64, (value,), {}) if type(plain(value)) is float else value


@functools.lru_cache(256)
def _is_straight(code: CodeType) -> bool:
    """Whether code has no branch, list or update in place, and so means the same for numbers and for arrays."""
    return not any(
        "_IF_" in step.opname or step.opname == "BUILD_LIST" or (step.opname == "BINARY_OP" and "=" in step.argrepr)
        for step in dis.get_instructions(code)
    )


def _cast(value: Value, dtype: Any) -> Value:
    raw = plain(value)
    if type(raw) is np.ndarray:
        return value if raw.dtype == dtype else adopt(value).astype(dtype)
    if type(raw) not in SCALAR_LIKES or np.result_type(type(raw)) == dtype:
        return value
    whole = np.dtype(dtype).kind in "iu"
    return np.array(int(value)).astype(dtype).item() if whole else dispatch(np.dtype(dtype).type, (value,), {})


def _declared(value: Value, kind: Any) -> Value:
    if isinstance(kind, numba.types.Tuple | numba.types.UniTuple):
        return tuple(map(_declared, value, kind.types))
    return _cast(value, kind.name) if isinstance(kind, numba.types.Number | numba.types.Boolean) else value


def _with_casts(func: Any, copy: FunctionType, /, *args: Value, **kwargs: Value) -> Value:
    if kwargs or len(args) < copy.__code__.co_argcount:
        bound = inspect.signature(copy).bind(*args, **kwargs)
        bound.apply_defaults()
        args = bound.args
    signatures = func.nopython_signatures
    signature = signatures[0] if len(signatures) == 1 else compat.chosen_signature(func, plain(args))
    if signature is None or len(signature.args) != len(args):
        return copy(*args)
    return _declared(copy(*map(_declared, args, signature.args)), signature.return_type)


def _array(value: Value) -> Value:
    return adopt(value) if isinstance(value, np.ndarray) else dispatch(np.asarray, (value,), {})


def _loop(func: Any, inputs: Sequence[Value], outs: Sequence[Value], options: dict[str, Any]) -> Sequence[Any]:
    """The dtype of each operand in the loop that NumPy picks. They are None if only compiled code has called it."""
    given = plain(tuple(inputs))
    kinds: list[Any] = [type(x) if type(x) in (int, float, complex) else np.asarray(x).dtype for x in given]
    kinds += [None if out is None else out.dtype for out in outs]
    asked = {"signature": (None,) * len(inputs) + (np.dtype(options["dtype"]),) * len(outs)} if options else {}
    try:
        return func.ufunc.resolve_dtypes(tuple(kinds), casting="unsafe", **asked)
    except (TypeError, AttributeError):
        return [None] * len(kinds)


def _operands(func: Any, count: int, args: Sequence[Value], kwargs: dict[str, Any], nout: int) -> tuple[Any, Any, Any]:
    """A ufunc's inputs as its loop gets them, its outputs or None, and their dtypes."""
    outs = kwargs.pop("out", tuple(args[count:]))
    outs = (*(outs if type(outs) is tuple else (outs,)), *(None,) * nout)[:nout]
    options = {"dtype": kwargs.pop("dtype")} if kwargs.get("dtype") is not None else {}
    if unknown := kwargs.keys() - {"casting", "order", "subok", "dtype"}:
        raise Unsupported(f"its option {min(unknown)} isn't covered")
    dtypes = _loop(func, args[:count], outs, options)
    inputs = [x if type(plain(x)) in SCALAR_LIKES else _array(x) for x in args[:count]]
    cast = [x if dtype is None else _cast(x, dtype) for x, dtype in zip(inputs, dtypes, strict=False)]
    return cast, outs, dtypes[count:]


def _at_once(kernel: FunctionType, args: Sequence[Any], shape: tuple[int, ...]) -> Value:
    """A kernel's results for whole arrays, or None if it turns out to need numbers."""
    try:
        result = kernel(*args)
    except (TypeError, ValueError):
        return None
    return result if isinstance(result, np.ndarray) and result.shape == shape else None


def _by_entries(func: Any, kernel: FunctionType, at_once: bool, /, *args: Value, **kwargs: Any) -> Value:
    where = kwargs.pop("where", True)
    inputs, (out,), (dtype,) = _operands(func, kernel.__code__.co_argcount, args, kwargs, 1)
    shape = np.broadcast_shapes(*(np.shape(plain(x)) for x in inputs))
    if not shape:
        result = kernel(*(x[()] if isinstance(x, np.ndarray) else x for x in inputs))
    elif at_once and (result := _at_once(kernel, inputs, shape)) is not None:
        result = result.copy()  # it may be an input
    else:
        columns = [
            np.broadcast_to(x, shape).ravel() if isinstance(x, np.ndarray) else itertools.repeat(x) for x in inputs
        ]
        entries = list(itertools.starmap(kernel, zip(*columns, strict=False)))
        result = fresh(np.zeros(len(entries), dtype or np.result_type(np.array(plain(entries)))))
        for place, entry in enumerate(entries):
            result[place] = entry if result.dtype.kind in "fc" else _cast(entry, result.dtype)
        result = result.reshape(shape)
    result = result if dtype is None else _cast(result, dtype)
    if out is None:
        return result
    setitem(out, ..., result if where is True else dispatch(np.where, (where, result, out), {}))
    return out


def _by_blocks(func: Any, kernel: FunctionType, /, *args: Value, **kwargs: Any) -> Value:
    sides = func.signature.partition("->")[::2]
    cores_in, cores_out = ([re.findall(r"\w+", core) for core in re.findall(r"\((.*?)\)", side)] for side in sides)
    axis, axes = kwargs.pop("axis", None), kwargs.pop("axes", None)
    inputs, outs, dtypes = _operands(func, len(cores_in), args, kwargs, len(cores_out))
    cores = cores_in + cores_out
    if axes is None:
        axes = [range(-len(core), 0) if axis is None else (axis,) * len(core) for core in cores]
    axes = [*(tuple(np.atleast_1d(each).astype(int).tolist()) for each in axes), *[()] * len(cores)]

    def last(array: Value, k: int) -> Value:
        return np.moveaxis(array, axes[k], range(-len(axes[k]), 0)) if axes[k] else array

    given = {k: last(_array(x), k) for k, x in enumerate((*inputs, *outs)) if x is not None}
    sizes = {name: n for k, x in given.items() for name, n in zip(cores[k][::-1], x.shape[::-1], strict=False)}
    shape = np.broadcast_shapes(*(x.shape[: x.ndim - len(cores[k])] for k, x in given.items()))
    results = list(outs)
    for j, k in enumerate(range(len(inputs), len(cores))):
        if outs[j] is None:
            given[k] = fresh(np.zeros((*shape, *(sizes[name] for name in cores[k])), dtypes[j]))
            results[j] = np.moveaxis(given[k], range(-len(axes[k]), 0), axes[k]) if axes[k] else given[k]
    numbers = _takes_numbers(func, len(inputs)) + [False] * len(outs)
    for index in np.ndindex(shape):
        kernel(*(_block(given[k], index, len(core), numbers[k]) for k, core in enumerate(cores)))
    results = [x[()] if out is None and x.ndim == 0 else x for x, out in zip(results, outs, strict=True)]
    return results[0] if len(results) == 1 else tuple(results)


def _takes_numbers(func: Any, count: int) -> list[bool]:
    """Which inputs are declared as numbers. One without core axes may be declared as an array of one entry."""
    return [not isinstance(kind, numba.types.Array) for kind in compat.compilations(func)[0].signature.args[:count]]


def _block(array: Value, index: tuple[int, ...], core: int, number: bool) -> Value:
    outer = array.shape[: array.ndim - core]
    key = tuple(0 if n == 1 else i for i, n in zip(index[len(index) - len(outer) :], outer, strict=True))
    return array[key] if number else array[(*key, ...)] if core else array[(*key, None)]


class _Neighbours:
    """An array indexed from a `place`, or from each of a block of places."""

    def __init__(self, array: Value) -> None:
        self.array, self.place = array, tuple[Any, ...]()

    def __getitem__(self, key: Any) -> Value:
        return self.array[tuple(map(_shifted, self.place, key if type(key) is tuple else (key,)))]


def _shifted(place: Any, by: Any) -> Any:
    if type(place) is slice:
        return slice(place.start + by, place.stop + by)
    return slice(by.start + place, by.stop + place) if type(by) is slice else place + by


def _by_neighbourhoods(func: Any, kernel: FunctionType, at_once: bool, /, *args: Value, out: Value = None) -> Value:
    standard, shape = func.options.get("standard_indexing", ()), args[0].shape
    given = [
        _Neighbours(x) if isinstance(x, np.ndarray) and name not in standard else x
        for name, x in zip(kernel.__code__.co_varnames, args, strict=False)
    ]
    if func.neighborhood is None:  # a parallel function has compiled it without keeping that
        func(*plain(args))
    ends = [(-min(0, low), n - max(0, high)) for n, (low, high) in zip(shape, func.neighborhood, strict=True)]
    inner, sizes = tuple(itertools.starmap(slice, ends)), tuple(max(end - start, 0) for start, end in ends)

    def at(place: tuple[Any, ...]) -> list[Any]:
        for each in given:
            if type(each) is _Neighbours:
                each.place = place
        return given

    found = _at_once(kernel, at(inner), sizes) if at_once and all(sizes) else None
    if found is None:
        places = itertools.product(*itertools.starmap(range, ends))
        found = np.reshape(asarray([kernel(*at(place)) for place in places]), sizes)
    if out is None or "cval" in func.options:
        out = fresh(np.zeros(shape, found.dtype)) if out is None else out
        out[...] = func.options.get("cval", 0)
    out[inner] = found
    return out


def _accumulate(func: Any, apply: Callable[..., Any], array: Value, axis: int = 0) -> Value:
    return dispatch(np.stack, (list(itertools.accumulate(np.moveaxis(_array(array), axis, 0), apply)), axis), {})


def _reduce(
    func: Any, apply: Callable[..., Any], array: Value, axis: Any = 0, *, keepdims: bool = False, initial: Value = None
) -> Value:
    array = _array(array)
    axes = tuple(range(array.ndim)) if axis is None else tuple(np.atleast_1d(axis).tolist())
    rows = np.moveaxis(array, axes, range(len(axes)))
    start = func.identity if initial is None else initial
    rows = [*[start] * (start is not None), *rows.reshape(-1, *rows.shape[len(axes) :])]
    result = functools.reduce(apply, rows)
    return dispatch(np.expand_dims, (result, axes), {}) if keepdims else result


def _outer(func: Any, apply: Callable[..., Any], a: Value, b: Value, **options: Any) -> Value:
    a, b = _array(a), _array(b)
    return apply(a.reshape(a.shape + (1,) * b.ndim), b, **options)


METHODS: dict[str, Callable[..., Any]] = {"reduce": _reduce, "accumulate": _accumulate, "outer": _outer}
