"""NumPy's functions that call one of the user's. It runs traced, and exactly as often as NumPy would run it.

A parameter may arrive through the function's closure, so these rules apply whatever the arguments are.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from diffmagic import compat
from diffmagic.core.adoption import adopt
from diffmagic.core.device import cupy_loaded, module_of, to_host
from diffmagic.core.nests import nested_map, plain
from diffmagic.core.op import Unsupported, asarray, constant, decide, fresh, moved
from diffmagic.core.values import is_array, is_traced
from diffmagic.dispatch.effects import any_active, require
from diffmagic.dispatch.registry import implements
from diffmagic.dispatch.routing import callback, traced
from diffmagic.rules.numpy.creation import converted

# Made here, they keep the user's function itself. As foreign code, they would get one that gives plain values.
implements(np.vectorize, always=True)(lambda *args, **kwargs: np.vectorize(*args, **kwargs))
implements(np.frompyfunc, always=True)(lambda *args, **kwargs: np.frompyfunc(*args, **kwargs))


def _on_host(value: Any) -> Any:
    """The plain value, for a loop that only NumPy has."""
    value = plain(value)
    return nested_map(lambda x: x if module_of(x) is np else to_host(x), value) if cupy_loaded() else value


def _kept(result: Any, results: list[Any]) -> Any:
    """Note what a call gave, as it is now, and return its plain form for NumPy."""
    results.append(nested_map(lambda item: item.copy() if is_array(plain(item)) else item, result))
    return plain(results[-1])


def _assembled(results: list[Any], value: Any, arrange: Callable[[Any], Any]) -> Any:
    """`value`, which NumPy made of the plain `results`. `arrange` gives the same from a stack of them."""
    if not any_active(results):
        return adopt(value)
    if value.dtype.kind not in "fciub":
        raise TypeError(
            f"values that depend on a parameter can't be gathered into an array of dtype {value.dtype}; "
            "have the function return numbers, and np.vectorize numeric otypes"
        )
    if module_of(value) is np:  # NumPy has gathered numbers, some of them from a device
        results = nested_map(lambda x: moved(x, np), results)
    return converted(arrange(asarray(results)), value)


@implements(np.vectorize.__call__, always=True)
def vectorized(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """NumPy's own loop runs over entry numbers, and each call looks up the traced entries that they stand for."""
    if not callable(self.pyfunc):  # the decorator, being given its function
        return self(*args, **kwargs)
    require(compat.VECTORIZE)
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    function, entries = callback(self.pyfunc), {}
    looped = [key for key in given if key not in self.excluded]
    if not looped:
        return function(*args, **kwargs)
    for key in looped:
        if any_active(given[key]):
            array = asarray(given[key])
            entries[key] = np.ravel(array)
            given[key] = np.empty_like(_on_host(array), np.intp)  # alike in memory order
            given[key][...] = np.arange(given[key].size).reshape(given[key].shape)
        given[key] = _on_host(given[key])
    results: list[Any] = []

    def call(function: Any, named: dict[Any, Any]) -> Any:
        return function(*(named[i] for i in range(len(args))), **{key: named[key] for key in kwargs})

    def each(*items: Any, **keywords: Any) -> Any:
        named: dict[Any, Any] = {**dict(enumerate(items)), **keywords}
        for key, flat in entries.items():
            named[key] = flat[named[key]].item() if type(named[key]) is int else flat[named[key]]
        return _on_host(_kept(call(function, named), results))

    value = call(compat.revectorized(self, each), given)
    order: Any = slice(None)
    if self.signature is None and any_active(results):  # the loop follows memory, and a trial call may come before it
        turns = itertools.count(-np.size(value[0] if type(value) is tuple else value))
        operands = [np.asarray(given[key], dtype=object) for key in looped]
        order = np.asarray(np.frompyfunc(lambda *_: next(turns), len(looped), 1)(*operands), np.intp)

    def part(results: list[Any], value: Any) -> Any:
        return _assembled(results, value, lambda stack: np.reshape(stack[order], value.shape))

    if type(value) is tuple:
        return tuple(part([result[i] for result in results], each) for i, each in enumerate(value))
    return part(results, value)


@implements(np.ufunc.__call__, always=True)
def python_ufunc(ufunc: Any, /, *args: Any) -> Any:
    """A ufunc from `np.frompyfunc`. It works on object arrays, which can hold traced numbers."""
    require(compat.FROMPYFUNC)
    functions = compat.python_functions(ufunc)
    if len(functions) != 1 or len(args) != ufunc.nin:
        raise Unsupported

    def objects(arg: Any) -> Any:
        if not any_active(arg):
            return plain(arg)
        held = np.empty(np.shape(plain(arg)), object)
        for i, entry in enumerate(np.ravel(asarray(arg))):
            held.reshape(-1)[i] = entry.item()
        return held

    return np.frompyfunc(callback(functions[0]), ufunc.nin, ufunc.nout)(*map(objects, args))


@implements(np.fromfunction, always=True)
def fromfunction(function: Any, shape: Any, **kwargs: Any) -> Any:
    hooked = callback(function)
    return np.fromfunction(lambda *grids, **rest: hooked(*map(adopt, grids), **rest), constant(shape), **kwargs)


@implements(np.apply_along_axis, always=True)
def apply_along_axis(func1d: Any, axis: Any, arr: Any, *args: Any, **kwargs: Any) -> Any:
    arr, axis, function = adopt(asarray(arr)), constant(axis), callback(func1d)
    lanes = np.moveaxis(arr, axis, -1)
    places, outer = np.ndindex(lanes.shape[:-1]), lanes.ndim - 1
    results: list[Any] = []
    value = np.apply_along_axis(
        lambda _: _kept(function(lanes[next(places)], *args, **kwargs), results), axis, plain(arr)
    )

    def arrange(stack: Any) -> Any:
        inner = np.arange(stack.ndim - 1)
        stack = np.reshape(stack, lanes.shape[:-1] + stack.shape[1:])
        return np.moveaxis(stack, inner + outer, inner + axis % lanes.ndim)

    return _assembled(results, value, arrange)


@implements(np.apply_over_axes, always=True)
def apply_over_axes(func: Any, a: Any, axes: Any) -> Any:
    function, ndim, a = callback(func), a.ndim, adopt(a)
    for axis in np.ravel(constant(axes)).tolist():
        axis += ndim * (axis < 0)
        a = function(a, axis)
        if a.ndim not in (ndim, ndim - 1):
            raise ValueError("function is not returning an array of the correct shape")
        a = a if a.ndim == ndim else np.expand_dims(a, axis)
    return a


@implements(np.piecewise, always=True)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    x, conditions = traced(np.asarray)(x), nested_map(decide, condlist)
    if not is_traced(x):
        raise Unsupported
    result = fresh(np.zeros(x.shape, x.dtype))

    def fill(piece: Any, places: Any) -> int:
        result.reshape(-1)[places] = callback(piece)(np.ravel(x)[places], *args, **kw) if callable(piece) else piece
        return 0

    # NumPy reads the conditions, and tells each piece the numbers of its entries.
    np.piecewise(np.arange(x.size).reshape(x.shape), conditions, [functools.partial(fill, each) for each in funclist])
    return result
