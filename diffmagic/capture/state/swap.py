"""Swapping what a run can reach for tracers and rewritten code, and swapping it all back."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from diffmagic import compat
from diffmagic.capture.code import hooks
from diffmagic.capture.code.bytecode import passing_through, sees_tracers, with_stand_ins
from diffmagic.capture.code.recompile import recompiled
from diffmagic.capture.code.rewrite import original
from diffmagic.capture.packages import following, runs
from diffmagic.capture.packages.search import Tracers, traced_in
from diffmagic.capture.state.parameters import is_container
from diffmagic.capture.state.snapshot import Snapshot
from diffmagic.capture.state.walk import Walk, names_in
from diffmagic.core.adoption import adopt, adopt_held, bare
from diffmagic.core.forms import Function, Kind
from diffmagic.core.nests import Counterpart, plain
from diffmagic.core.op import asarray, is_live
from diffmagic.core.packages import is_array_subclass
from diffmagic.core.randomness import Bookmark
from diffmagic.core.tape import open_tape
from diffmagic.core.values import Array, is_traced
from diffmagic.dispatch.escapes import assume_used, escape, report_held
from diffmagic.dispatch.registry import home
from diffmagic.model import tree
from diffmagic.model.paths import Path

_HIDDEN_DEPTH = 4


def _is_numerical(value: Any) -> bool:
    """Whether `value` is a module, a function or a plain object of NumPy, SciPy, CuPy, `math` or `random`."""
    kind = type(value)
    if issubclass(kind, type | Counterpart) or any(
        hasattr(kind, name) for name in ("__add__", "__getitem__", "__iter__")
    ):
        return False
    name = value.__name__ if kind is ModuleType else home(value) if callable(value) else kind.__module__
    return name.partition(".")[0] in ("numpy", "scipy", "cupy", "cupyx", "math", "cmath", "random")


class _Hooked(Counterpart):
    """A library's module or function, whose calls pass the hook."""

    def __init__(self, target: object) -> None:
        self._target = target

    def _plain(self) -> Any:
        return self._target

    def _parts(self) -> Any:
        return None

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        return _Hooked(value) if _is_numerical(value) else value

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return hooks.call(self._target)(*args, **kwargs)


class Swap(Walk):
    def __init__(self) -> None:
        super().__init__()
        self.outgoing: Callable[[Any], Any] = lambda value: value  # applied to each array that is made plain
        self.codes: dict[FunctionType, CodeType] = {}
        self._adopted: dict[int, tuple[Any, Any]] = {}
        self._placed: list[tuple[Any, Any, Any, Any]] = []

    def convert(self, value: object) -> Any:
        if id(value) not in self._adopted:
            self._adopted[id(value)] = value, adopt(value)
            if type(traced := self._adopted[id(value)][1]) is Array and traced is not value:
                traced._memory.counted = True  # the notebook holds it anyway
        return self._adopted[id(value)][1]

    def function(self, function: FunctionType) -> None:
        code = function.__code__
        if original(code):
            return
        rewritten = recompiled(code, function.__globals__)
        self.codes[function] = code
        if rewritten is not None:
            function.__code__ = rewritten
            return
        if compat.BYTECODE.holds:
            function.__code__ = with_stand_ins(code, function.__globals__, hooks.call)
        elif sees_tracers(code):
            tape = open_tape()
            leaves = [step for step in tape.events if step.op.kind is Kind.LEAF]
            assume_used(tape, escape(tape, f"{code.co_name}, which has no source", leaves, why=compat.BYTECODE.why))
        for name in names_in(code):  # without its source, the next best place for the hook is what it calls
            if _is_numerical(value := function.__globals__.get(name)):
                function.__globals__[name] = _Hooked(value)
                self._placed.append((function.__globals__, name, value, None))

    def checkpoint(self, function: FunctionType) -> None:
        """Running a function again could draw other numbers, or see other variables. The tape does without."""
        if not original(function.__code__):
            self.codes[function] = function.__code__
            function.__code__ = passing_through(function.__code__)

    def other(self, value: object) -> None:
        """Report a parameter that is held where it can't be swapped."""
        kind = type(value)
        opaque = isinstance(value, Iterator | MappingProxyType)
        if is_array_subclass(kind):
            return  # it is known by its memory
        for array in [value] if issubclass(kind, np.ndarray) else _hidden_arrays(self, value) if opaque else ():
            report_held(array, kind.__name__)

    def package_class(self, cls: type) -> None:
        runs.prepare(cls)

    prepare = package_class

    def follow(self, function: Function) -> Any:
        return functools.partial(following.enter, function)

    def traced_in(self, values: object) -> list[Any]:
        return traced_in(open_tape(), values)

    def as_array(self, value: Any) -> Any:
        """What NumPy would make of a package's object, traced."""
        if is_array_subclass(type(value)):
            return adopt_held(bare(value))
        if hasattr(type(value), "__array__"):
            return asarray(hooks.call(value.__array__)())
        return asarray(list(value)) if isinstance(value, Sequence) else np.asarray(value)

    def callable(self, func: Function) -> Any:
        open_tape().workspace.callbacks += 1
        return hooks.call(self.reach(func))

    @contextlib.contextmanager
    def aside(self, roots: object, lost: Callable[[Any], Any]) -> Iterator[None]:
        """Take back what a rule's extra calls of a callback do to the state that `roots` reach.

        Where they stored a moving value, the library's own calls had stored a plain one, which `lost` marks.
        """
        snapshot = Snapshot()
        snapshot.reach(roots)
        rewind = Bookmark(snapshot.generators)
        try:
            yield
        finally:
            moving = [(holder, key) for holder, key, value in snapshot.changes() if is_live(value)]
            snapshot.restore()
            rewind()
        for holder, key in moving:
            with contextlib.suppress(LookupError, AttributeError):
                if key is None:
                    holder[:] = lost(holder)
                elif type(holder) is CellType:
                    holder.cell_contents = lost(holder.cell_contents)
                else:
                    tree.put(holder, key, lost(tree.get(holder, key)))

    def place(self, root: object, path: Path, value: object) -> None:
        """Put `value` at one path."""
        holder, key, old, new = tree.replace(root, path, value)
        self._placed.append((holder, key, old, new))

    def restore(self) -> None:
        """Put back what was swapped, and make plain what the run has stored."""
        originals = {id(new): old for old, new in self.tuples.values() if new is not old}
        originals |= {id(new): old for _, _, old, new in self._placed if isinstance(old, tuple)}
        back = _Unswap(originals, self.outgoing)
        for namespace, names in self.scopes.values():
            back.reach_names(namespace, tuple(names))
        for value in self.seen.values():
            back.reach(value)
        for holder, key, _, _ in self._placed:  # a declared object may be one that the walk doesn't enter
            with contextlib.suppress(LookupError, AttributeError):
                value = tree.get(holder, key)
                if (new := back.reach(value)) is not value:
                    tree.put(holder, key, new)
        for function, code in self.codes.items():
            function.__code__ = code


class _Unswap(Walk):
    convert_number = staticmethod(plain)  # type: ignore[assignment]

    def __init__(self, originals: dict[int, Any], outgoing: Callable[[Any], Any]) -> None:
        super().__init__()
        self._originals, self._outgoing, self._tracers = originals, outgoing, Tracers()

    def convert(self, value: object) -> Any:
        return self._outgoing(value._value) if type(value) is Array else plain(value)

    def function(self, function: FunctionType) -> None:
        function.__code__ = original(function.__code__) or function.__code__

    def opens(self, value: object) -> bool:
        return self._tracers.may_be_in(value)

    def holder(self, holder: object) -> None:
        if isinstance(holder, dict) and any(map(is_traced, holder)):
            items = [(plain(key), value) for key, value in holder.items()]
            holder.clear()
            holder.update(dict(items))

    def other(self, value: object) -> None:
        if type(value) is set and any(map(is_traced, value)):
            items = list(map(plain, value))
            value.clear()
            value.update(items)

    def _is_done(self, value: object) -> bool:
        if id(value) in self._originals and id(value) not in self.tuples:
            self.tuples[id(value)] = value, self._visit(self._originals[id(value)])
        return super()._is_done(value)


def _hidden_arrays(walk: Walk, value: object) -> Iterator[Any]:
    """The arrays that an iterator or a proxy holds where they can't be swapped. Its containers can be, and are."""
    level = [value]
    for _ in range(_HIDDEN_DEPTH):
        held, level = [part for each in level for part in (*gc.get_referents(each), _flat_base(each))], []
        for part in held:
            if issubclass(type(part), np.ndarray):
                yield part
            elif type(part) is tuple or isinstance(part, Iterator):
                level.append(part)
            elif is_container(part) or type(part) is FunctionType:
                walk._visit(part)


def _flat_base(value: object) -> Any:
    return value.base if type(value) is np.flatiter else None
