"""What a compiled call does to its arguments: seeing it, taking it back, and holding the followed source to it."""

import enum
from typing import Any

import numba.typed
import numpy as np

from diffmagic import compat
from diffmagic.adapters.numba.draws import GENERATORS
from diffmagic.adapters.numba.instances import Instance, is_instance
from diffmagic.adapters.numba.lists import TypedList
from diffmagic.adapters.numba.sources import source_of
from diffmagic.adapters.numba.translation import Translation, unset
from diffmagic.core.adoption import adopt, expose
from diffmagic.core.forms import SCALAR_LIKES, Value
from diffmagic.core.indexing import setitem
from diffmagic.core.nests import ATOMS, is_flat, nested_map, plain, rebuild
from diffmagic.core.op import Unsupported, decide, is_live
from diffmagic.core.randomness import Bookmark
from diffmagic.core.values import Array, Scalar, as_float, is_active
from diffmagic.dispatch.formulas import agree, tie

DIFFERS = (
    "its compiled code and its Python source give different values\n"
    "look for a global that changed after it was compiled, an index out of bounds, or whole numbers that overflow or "
    "have a negative power; or wrap it in diffmagic.blackbox for finite differences"
)
_TYPED = (numba.typed.List, numba.typed.Dict)


class Arguments:
    """A call's arguments in two forms: `plain` for the compiled function, and `traced` for its source."""

    def __init__(self, values: Any) -> None:
        self.arrays: list[Any] = []
        self.generators: list[Any] = []
        self.containers: dict[int, tuple[Any, Any, Any]] = {}  # each as given, and in the two forms
        self.opaque: list[Any] = []  # objects whose changes can't be taken back
        self.translation = Translation()
        self.plain, self.traced = self._both(values)

    def _both(self, value: Any) -> tuple[Any, Any]:
        kind = type(value)
        if kind in ATOMS or kind is Scalar:
            return plain(value), value
        if kind is Array or kind is np.ndarray:
            self.arrays.append(adopt(value))
            return plain(value), self.arrays[-1]
        if issubclass(kind, tuple):
            pairs = list(map(self._both, value))
            return rebuild(value, [a for a, _ in pairs]), rebuild(value, [b for _, b in pairs])
        if kind is list or kind is TypedList or kind in _TYPED or is_instance(value):
            if id(value) not in self.containers:
                raw, items = self._both(tuple(_items(value)))
                traced: Any = dict(zip(value, items, strict=True)) if kind is numba.typed.Dict else list(items)
                if is_instance(value):
                    fields = dict(zip(compat.jit_members(value)[0], items, strict=True))
                    traced = Instance(value, fields, self.translation.value)
                self.containers[id(value)] = value, list(raw) if kind is list else plain(value), traced
            return self.containers[id(value)][1:]
        if source_of(value) or isinstance(value, numba.types.Type):
            return value, self.translation.value(value)
        if kind is np.random.Generator:
            self.generators.append(value)
        elif not isinstance(value, np.dtype | np.generic | slice | enum.Enum):
            self.opaque.append(value)
        return plain(value), value

    def refresh(self) -> None:
        """After a call that wasn't followed."""
        for given, _, _ in self.containers.values():
            if type(given) is TypedList and not is_live(given):
                given.hold(list(plain(given)))


class Effects:
    """Made before the compiled call."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._arrays = [array for array in arguments.arrays if plain(array).flags.writeable]
        self._entries = [plain(array).copy("K") for array in self._arrays]
        self._versions = self._present_versions()
        self._draws = Bookmark([*GENERATORS, *arguments.generators])
        self._rough = any(plain(array).dtype in (np.float32, np.complex64) for array in arguments.arrays)
        self._wrote = False

    def _present_versions(self) -> list[int]:
        return [array._memory.version for array in self._arrays if type(array) is Array]

    def take_back(self) -> None:
        """Keep what the compiled call has left, and put the arrays and generators back as they were."""
        changed = [k for k, array in enumerate(self._arrays) if not _is_same(plain(array), self._entries[k])]
        after = {k: plain(self._arrays[k]).copy("K") for k in changed}  # all first, since they may overlap
        for k in changed:
            plain(self._arrays[k])[...], self._entries[k] = self._entries[k], after[k]
        for array in self._arguments.arrays if self._arguments.containers else ():
            if type(array) is Array:  # a container may keep it, and give it back
                expose(array)
        before, self._draws, self._wrote = self._draws, Bookmark(self._draws.generators), bool(changed)
        before()

    def match(self, formula: Value, value: Any) -> Value:
        """The compiled call's result and writes, with the gradients of the source's. `Unsupported` if they differ."""
        self._draws()
        for array, entries in zip(self._arrays, self._entries, strict=True):
            if not _is_same(plain(array), entries):
                setitem(array, ..., self._tied(array, entries))
        for given, raw, traced in self._arguments.containers.values():
            if type(raw) is numba.typed.Dict and list(raw) != list(traced):
                raise Unsupported(DIFFERS)
            items = self._tied(_items(traced), _items(raw))
            if type(given) is list or type(given) is TypedList:
                _refill(given, items)
            elif any(map(_is_lost, items, _items(raw))):
                raise Unsupported(f"it stores a moving value in a {type(given).__name__}\nreturn the value instead")
        return self._tied(formula, value)

    def impose(self) -> bool:
        """Leave the arguments as the compiled call did, without gradients. Returns whether anything was written."""
        self._draws()
        wrote = self._wrote or self._versions != self._present_versions() or bool(self._arguments.containers)
        for array, entries in zip(self._arrays, self._entries, strict=True):
            if not _is_same(plain(array), entries):
                setitem(array, ..., entries)
        for given, raw, _ in self._arguments.containers.values():
            if type(given) is list or type(given) is TypedList:
                known = {id(plain(item)): item for item in given}
                _refill(given, [known.get(id(item), adopt(item)) for item in raw])
        return wrote

    def _tied(self, formula: Value, value: Any) -> Value:
        if type(formula) is Instance and is_instance(value):  # its fields are compared by themselves
            return value
        if isinstance(value, tuple | list | numba.typed.List):
            if not isinstance(formula, tuple | list | numba.typed.List) or len(formula) != len(value):
                raise Unsupported(DIFFERS)
            if type(value) is list and is_flat(formula) and formula == value:
                return value
            parts = list(map(self._tied, formula, value))
            if isinstance(value, tuple):
                return rebuild(value, parts)
            return parts if type(value) is list else TypedList(value, parts)
        raw = plain(formula)
        if not (type(value) in SCALAR_LIKES or (type(value) is np.ndarray and value.dtype.kind in "fciub")):
            if is_live(formula) or not (_is_same(raw, value) if type(value) is np.ndarray else raw == value):
                raise Unsupported(DIFFERS if value is None else f"it gives or changes a {type(value).__name__}")
            return value
        if type(raw) is np.ndarray and type(value) is np.ndarray and _is_same(raw, value):
            return adopt(formula)
        if type(formula) is Scalar and type(value) is float and isinstance(raw, float) and raw == value:
            return formula if type(raw) is float else as_float(formula)
        if not (type(raw) in SCALAR_LIKES or type(raw) is np.ndarray) or not self._agree(raw, value):
            raise Unsupported(DIFFERS)
        if is_active(formula) and np.result_type(value).kind not in "fc":
            return (decide(formula), adopt(value))[1]
        return tie(formula, value)

    def _agree(self, raw: Any, value: Any) -> bool:
        if np.shape(raw) != np.shape(value):
            return False
        if type(raw) is np.ndarray:
            raw = np.where(raw == unset(raw.dtype), value, raw) if raw.dtype.kind != "b" else raw
        if np.result_type(value).kind not in "fc":
            return bool(np.all(raw == value))
        raw, value = np.asarray(raw, None if np.ndim(raw) or type(raw) is not int else float), np.asarray(value)
        if not np.array_equal(raw[~np.isfinite(value)], value[~np.isfinite(value)], equal_nan=True):
            return False
        # Where NumPy stays in single precision, Numba may widen.
        return agree(raw.astype(np.complex64 if raw.dtype.kind == "c" else np.float32) if self._rough else raw, value)


def _is_lost(item: Value, kept: Any) -> bool:
    """Whether a moving value comes back from Numba's own container as a constant."""
    return is_live(item) and not is_live(nested_map(adopt, kept))


def _refill(given: Any, items: list[Value]) -> None:
    if type(given) is list:
        given[:] = items
    else:
        given.hold(items)


def _items(container: Any) -> list[Any]:
    if type(container) is Instance:
        return list(container._parts().values())
    if is_instance(container):
        return [getattr(container, name) for name in compat.jit_members(container)[0]]
    return list(container.values() if isinstance(container, dict | numba.typed.Dict) else container)


def _is_same(a: Any, b: np.ndarray) -> bool:
    """Bit for bit."""
    if type(a) is not np.ndarray or (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if a.size > 4096 and a.dtype.kind == "f" and a.itemsize <= 8:  # without copies
        return bool(np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{a.itemsize}")))
    return a.tobytes() == b.tobytes()
