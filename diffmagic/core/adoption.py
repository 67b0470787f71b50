"""Bringing arrays and libraries' objects from outside onto the tape, and handing arrays out."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from diffmagic.core import device
from diffmagic.core.device import MODULES
from diffmagic.core.nests import Counterpart
from diffmagic.core.packages import FOLLOWED, is_array_subclass
from diffmagic.core.tape import current_tape
from diffmagic.core.threads import in_turn
from diffmagic.core.values import Array, Scalar, new_memory, view


class Adapter(NamedTuple):
    """How a foreign type takes part in a run."""

    # Sees each call with an instance among its arguments, as (func, args, kwargs). NotImplemented lets it go on.
    intercept: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any] | None = None
    adopt: Callable[[Any], Any] | None = None  # wraps an instance on sight, as arrays are wrapped
    save: Callable[[Any], Callable[[], None]] | None = None  # gives what puts an instance back as it is now
    labelled: bool = False  # NumPy gives the result of a ufunc the instance's labels
    trace: Callable[[Any, Any], None] | None = None  # has an instance hold these traced entries for the rest of the run
    prepare: Callable[[type], None] | None = None  # for a followed package's class: called when a run first meets it


class _Adapters(dict[type, Adapter]):
    of_packages = Adapter()  # for each class of a followed package that has no other

    def __missing__(self, kind: type) -> Adapter:
        return self.of_packages if FOLLOWED[kind.__module__] else _NONE


_NONE = Adapter()
ADAPTERS = _Adapters()


def adapt(kinds: Iterable[type], adapter: Adapter) -> None:
    """Give some types their one adapter."""
    for kind in kinds:
        assert ADAPTERS.get(kind, adapter) == adapter, kind
        ADAPTERS[kind] = adapter


class Proxy(Counterpart):
    """A counterpart that passes for the library's own object, `_original`."""

    _original: Any
    __class__ = property(lambda self: type(self._original))

    def _plain(self) -> Any:
        return self._original

    def __repr__(self) -> str:
        return repr(self._original)


@in_turn
def adopt(value: Any, foreign: bool = False) -> Any:
    """Wrap an array that comes from outside, joining any memory that the run already knows."""
    tape, kind = current_tape(), type(value)
    if tape is None:
        return value
    if kind not in MODULES:
        if kind is Array or kind is Scalar:
            return value if value._tape is tape else adopt(value._value)
        return value if (wrapper := ADAPTERS[kind].adopt) is None else wrapper(value)
    if value.dtype.kind not in "fciub" or any(stride % value.itemsize for stride in value.strides):
        return value
    if tape.policy.device is not None and MODULES[kind] is not tape.policy.device:
        value = tape.policy.relocation(value)
    elif tape.policy.relocation is not None and (copy := tape.policy.relocation.fetched(tape, value)) is not None:
        return copy
    owner = device.owner(value)
    root = bare(owner)
    if not same_entries(root, value):  # a field of a record array, or reinterpreted bytes
        owner, root, foreign = value, value, True
    memory = tape.workspace.owners.get(id(owner))
    if memory is None:
        memory = tape.workspace.owners[id(owner)] = new_memory(root, -1)
        memory.fresh, memory.foreign, memory.counted = False, foreign, True  # the notebook holds it anyway
    if memory.guards and (guard := memory.guards.by_array.get(id(value))) and guard.traced is not None:
        return guard.traced
    return view(tape, memory, value, () if value is memory.root else None)


def adopt_held(value: Any, foreign: bool = False) -> Any:
    """Adopt an array that a package's object holds. No tracer stays there, yet a later write to it must be seen."""
    traced = adopt(value, foreign)
    if type(traced) is Array and not traced._memory.fresh:
        traced._tape.workspace.pinned.add(traced._memory)
    return traced


def bare(value: Any) -> Any:
    """A quantity, a masked array or their like as a plain view of its entries. Anything else stays as it is."""
    return np.ndarray.view(value, np.ndarray) if is_array_subclass(type(value)) else value


def same_entries(root: Any, value: Any) -> bool:
    """Whether a view's entries are entries of `root`, or their real or imaginary parts."""
    if root.dtype == value.dtype:
        return type(root) in MODULES
    size = root.itemsize
    whole = all(stride % size == 0 or n == 1 for stride, n in zip(value.strides, value.shape, strict=True))
    return bool(root.dtype.kind == "c" and value.dtype == root.real.dtype and whole)


def expose(array: Array) -> Any:
    """The plain array, for code that may keep it. If it comes back, `adopt` will know its memory."""
    tape, memory = array._tape, array._memory
    key = id(device.owner(memory.root))
    known = tape.workspace.owners.get(key)
    if known is None or (known.row < 0 and (memory.used or not known.used)):  # a package may have seen it come by
        tape.workspace.owners[key] = memory
    if memory.used:
        tape.workspace.pinned.add(memory)
    return array._value
