"""What Numba reads when it compiles: a function's code, and the variables whose values it then freezes."""

import contextlib
import ctypes
import dis
import functools
import random
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import is_jitted
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc
from numba.stencils.stencil import StencilFunc

from diffmagic import compat
from diffmagic.adapters.numba.instances import is_instance
from diffmagic.capture.code.recompile import nested
from diffmagic.capture.code.rewrite import original
from diffmagic.capture.state.walk import names_in
from diffmagic.core.adoption import adopt
from diffmagic.core.forms import SCALAR_LIKES, Function
from diffmagic.core.nests import nested_map, plain
from diffmagic.core.op import is_live
from diffmagic.dispatch.registry import home, resolve
from diffmagic.dispatch.traits import NUMERICAL, library, within
from diffmagic.model import tree

_POINTER = ctypes.CFUNCTYPE(None).__mro__[1]  # the class of all foreign functions
_BUILT_IN = NUMERICAL | {"numba", "random", "operator", "collections", "heapq"}  # Numba has its own code for these


def source_of(func: Any) -> FunctionType | None:
    """The Python function behind a compiled one."""
    function: Any
    if is_jitted(func):
        function = func.py_func
    elif type(func) is StencilFunc:
        function = compat.stencil_kernel(func) if compat.NUMBA.holds else None
    else:
        function = getattr(func, "__wrapped__", None) if isinstance(func, DUFunc | GUFunc) else None
    return function if type(function) is FunctionType else None


def is_helper(value: Any) -> bool:
    """Whether compiled code that calls `value` has it compiled too, as `register_jitable` does."""
    return type(value) is FunctionType and library(value) not in _BUILT_IN and resolve(value) is None


def is_draw(value: Any) -> bool:
    receiver = getattr(value, "__self__", None)
    return isinstance(receiver, random.Random) or (callable(value) and within(home(value), "numpy.random"))


def written(function: FunctionType) -> CodeType:
    return original(function.__code__) or function.__code__


def compiled_from(func: object) -> tuple[Any, ...] | None:
    """All that decides what a compiled function does: its source, and each time that it was compiled."""
    function = source_of(func)
    return function and (function, *map(id, compat.compilations(func) if compat.NUMBA.holds else ()))


@functools.lru_cache(1024)
def _globals_in(code: CodeType) -> tuple[str, ...]:
    steps = (step for inner in nested(code) for step in dis.get_instructions(inner))
    return tuple({step.argval: None for step in steps if step.opname == "LOAD_GLOBAL"})


class Variable(NamedTuple):
    name: str
    holder: Any  # a namespace or a closure's cell
    key: Any
    value: Any


def variables(function: FunctionType) -> Iterator[Variable]:
    code, namespace = written(function), function.__globals__
    for name in _globals_in(code):
        if name in namespace:
            yield Variable(name, namespace, name, namespace[name])
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is empty
            yield Variable(name, cell, tree.Attr("cell_contents"), cell.cell_contents)


def outdated(func: object) -> dict[str, Any]:
    """The values that Numba froze for `func`, where its variables have others by now."""
    function, found = source_of(func), {}
    if function is not None and compat.NUMBA.holds:
        frozen = [compat.frozen_values(each) for each in compat.compilations(func)]
        for name, _, _, value in variables(function):
            olds = [each[name] for each in frozen if name in each]
            if olds and not any(_is_same(old, plain(value)) for old in olds):
                found[name] = olds[-1]
    return found


def _is_same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    numbers = all(type(each) in SCALAR_LIKES or type(each) is np.ndarray for each in (old, new))
    return numbers and np.array_equal(old, new)


class Reach:
    """The functions and variables that compiled code can get to from some values."""

    def __init__(self, *roots: Any) -> None:
        self.functions: dict[FunctionType, None] = {}
        self.variables: list[Variable] = []
        self.frozen: dict[Any, dict[str, Any]] = {}  # what `outdated` gives for each function
        self.draws = self.prints = self.leaves_numba = False
        self._seen: set[int] = set()
        for root in roots:
            self._visit(root, ())

    def _visit(self, value: Any, names: tuple[str, ...]) -> None:
        if isinstance(value, ModuleType):
            self._module(value, names)
        elif type(value) is tuple:
            for part in value:
                self._visit(part, names)
        elif is_instance(value):
            _, methods, getters = compat.jit_members(value)
            self._visit((*methods.values(), *getters.values()), names)
        elif callable(value) and id(value) not in self._seen:
            self._seen.add(id(value))
            if (function := value if is_helper(value) else source_of(value)) is not None:
                self._function(value, function)
            else:
                self.draws |= is_draw(value)
                self.leaves_numba |= value is numba.objmode or isinstance(value, _POINTER)

    def _module(self, module: ModuleType, names: tuple[str, ...]) -> None:
        namespace, own = vars(module), module.__name__.partition(".")[0] not in _BUILT_IN
        if (key := hash((id(module), names))) not in self._seen:
            self._seen.add(key)
            for name in filter(namespace.__contains__, names):
                self.variables += [Variable(name, namespace, name, namespace[name])] * own
                self._visit(namespace[name], names)
            self.draws |= module is np and "random" in names  # NumPy imports that on demand

    def _function(self, func: Function, function: FunctionType) -> None:
        names = names_in(written(function))
        self.functions[function], self.frozen[function] = None, outdated(func)
        self.prints |= "print" in names
        own = list(variables(function))
        self.variables += own
        for value in (*(each.value for each in own), *self.frozen[function].values(), *(function.__defaults__ or ())):
            self._visit(value, names)

    def moving(self) -> list[Variable]:
        """The variables that depend on a parameter."""
        held = (each for each in self.variables if not (callable(each.value) or isinstance(each.value, ModuleType)))
        found = (each._replace(value=nested_map(adopt, each.value)) for each in held)
        return [each for each in found if is_live(each.value)]

    @contextlib.contextmanager
    def as_written(self) -> Iterator[None]:
        """For the block, Numba finds no rewritten code and no traced value."""
        codes = [(function, function.__code__) for function in self.functions if original(function.__code__)]
        traced = [each for each in self.variables if plain(each.value) is not each.value]
        try:
            for function, _ in codes:
                function.__code__ = written(function)
            for each in traced:
                tree.put(each.holder, each.key, plain(each.value))
            yield
        finally:
            for function, code in codes:
                function.__code__ = code
            for each in traced:
                tree.put(each.holder, each.key, each.value)
