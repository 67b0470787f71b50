"""Marking what foreign code has returned or may have kept, so that a later use of it is reported."""

import gc
import io
import operator
import os
import sys
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.adoption import adopt, adopt_held, bare, expose, same_entries
from diffmagic.core.device import MODULES
from diffmagic.core.forms import SCALAR_LIKES, Kind
from diffmagic.core.indexing import setitem
from diffmagic.core.nests import Counterpart, nested_items, nested_map, rebuild
from diffmagic.core.op import decide, fresh
from diffmagic.core.packages import STORES, is_array_subclass, is_followed
from diffmagic.core.relocation import require_host
from diffmagic.core.tape import Step, Tape, open_tape
from diffmagic.core.values import Array, is_array, is_traced, subview, wrap
from diffmagic.dispatch.escapes import (
    FIGURES,
    assume_used,
    escape,
    is_figures,
    marks_on,
    opaque,
    remember_numbers,
    show,
)


def mark_result(result: object, name: str, holder: object) -> Any:
    """Mark an attribute or an item that was read from a foreign object."""
    tape = open_tape()
    sources, shared = marks_on(tape, holder), shares_arrays(holder)
    if figure := "figures" in tape.escapes.marked and is_figures(tape, type(holder).__module__, holder):
        sources += show(tape)
    if not sources:
        return (adopt_held if is_followed(type(holder)) else adopt)(result, shared)
    return Marker(tape, name, sources, [], "", False, figure, shared).mark(result)


def shares_arrays(holder: object) -> bool:
    """Whether an object may read its arrays where the tape can't see."""
    return hasattr(type(holder), "__array__") and not is_followed(type(holder))


def mark_holders(tape: Tape, name: str, sources: list[Step], holders: list[Any], silent: bool) -> None:
    """A call that returns nothing may have stored its input: in its object, in an argument or in a file."""
    step, target = escape(tape, name, sources), next((each for each in holders if each is not None), None)
    for holder in holders:
        path = holder if isinstance(holder, str | os.PathLike) else getattr(holder, "name", None)
        if isinstance(path, str | os.PathLike):
            for file in (os.fspath(path), f"{os.fspath(path)}.npy", f"{os.fspath(path)}.npz"):
                if os.path.isfile(file):
                    tape.escapes.marked["file", os.path.abspath(file)] = (None, step)
        for item in nested_items((holder, _streams(holder))):
            if not (is_traced(item) or is_array(item) or isinstance(item, Counterpart) or _is_console(item)):
                tape.escapes.marked[id(item)] = (item, step)
                if silent and item is target and _unwatchable(item):
                    assume_used(tape, step)


def _streams(holder: object) -> list[Any]:
    """Those that a compiled writer, such as one of CSV, writes to."""
    parts = [] if is_traced(holder) or type(holder) in (list, tuple, dict) else gc.get_referents(holder)
    owners = (part.__self__ if type(part) is BuiltinMethodType else part for part in parts)
    return [owner for owner in owners if issubclass(type(owner), io.IOBase)]


def _unwatchable(value: object) -> bool:
    """Whether numbers can be had from an object by operators or iteration, which don't pass the hooks."""
    names = ("__add__", "__mul__", "__float__", "__array__", "__iter__")
    if isinstance(value, bytes | dict | io.IOBase) or type(value).__module__.partition(".")[0] in STORES:
        return False
    return any(name in vars(cls) for cls in type(value).__mro__ for name in names)


def _is_console(value: object) -> bool:
    return value is sys.stdout or value is sys.stderr


class Marker:
    """Turns what foreign code returned into values that the tape can follow."""

    def __init__(
        self,
        tape: Tape,
        name: str,
        sources: list[Step],
        arrays: list[Array],
        why: str,
        pure: bool,
        display: bool,
        shared: bool,
        draws: bool = False,
    ) -> None:
        self.tape, self.name, self.sources, self.arrays, self.why = tape, name, sources, arrays, why
        self.pure, self.display, self.shared, self.draws = pure, display, shared, draws

    def mark(self, result: Any) -> Any:
        if not self.sources:
            return nested_map(self._array_or_self, result)
        kind = type(result)
        if is_array_subclass(kind) and is_array(bare(result)) and device.writeable(result):
            return self._subclass(result)
        if kind in SCALAR_LIKES or is_array(result):
            known = self._view(result) if kind in MODULES else None
            return self._number(result) if known is None else known
        if kind is list or kind is dict or isinstance(result, tuple):
            return self._container(result)
        if kind is str:
            remember_numbers(self.tape, result, self.sources)
        elif self.display and not isinstance(result, np.ma.MaskedArray):
            if kind.__module__.partition(".")[0] in FIGURES:  # without a step: this only has its attributes watched
                self.tape.escapes.marked.setdefault(id(result), (result, None))
        elif not (result is None or is_traced(result) or isinstance(result, np.dtype | type | MethodType)):
            step = escape(self.tape, self.name, self.sources, None, self.why)
            self.tape.escapes.marked[id(result)] = (result, step)
            if _unwatchable(result) or (kind is bytes and not step.live):
                assume_used(self.tape, step)
        return result

    def _container(self, result: Any) -> Any:
        """The container itself if it holds no numbers, as the library may still be using it."""
        parts, fields = list(result.values() if type(result) is dict else result), getattr(result, "__dict__", {})
        marked = [self.mark(part) for part in parts]
        if all(map(operator.is_, parts, marked)) and (self.display or not fields):
            return result
        if not isinstance(result, tuple):
            return marked if type(result) is list else dict(zip(result, marked, strict=True))
        copy = rebuild(result, marked)
        getattr(copy, "__dict__", {}).update(self.mark(fields))
        return copy

    def _array_or_self(self, result: Any) -> Any:
        if is_array_subclass(type(result)):
            return self._subclass(result)
        if not is_array(result):
            return adopt(result)
        if self.pure and result.base is None and not self.arrays:
            return adopt(result) if id(result) in self.tape.workspace.owners else fresh(result)
        known = self._view(result)
        if known is not None:
            return known
        return fresh(result) if self.pure and result.base is None else adopt(result, self.shared)

    def _subclass(self, result: Any) -> Any:
        """A quantity or a masked array stays what it is. The tape knows it by its memory."""
        entries = bare(result)
        self.tape.workspace.capture.prepare(type(result))
        if (known := self._view(entries) if is_array(entries) else None) is not None:
            expose(known)
        elif self.sources:
            require_host(self.tape, type(result))
            setitem(adopt(entries), ..., self._number(entries.copy()))
        return result

    def _view(self, result: Any) -> Array | None:
        """`result` as a view of memory that the tape knows, if it is one."""
        owner, whole = device.owner(result), not any(stride % result.itemsize for stride in result.strides)
        for array in self.arrays:
            if result is array._value:
                return array
            if device.owner(array._value) is owner and same_entries(array._memory.root, result) and whole:
                return subview(array, result)
        known = self.tape.workspace.owners.get(id(owner))
        return adopt(result) if known is not None and same_entries(known.root, result) else None

    def _number(self, result: Any) -> Any:
        if np.result_type(result).kind in "fc":
            return wrap(self.tape, result, escape(self.tape, self.name, self.sources, result, self.why))
        kind = Kind.DRAW if self.draws else Kind.FLAT
        step = self.tape.add(opaque(self.name, kind), (), self.sources, result, False)
        whole = wrap(self.tape, result, step)
        return whole if type(result) in MODULES else decide(whole)
