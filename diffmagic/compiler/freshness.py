"""Telling whether anything that a recording took for granted has changed."""

import dis
import functools
import itertools
import pickle
import sys
from collections import OrderedDict
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from diffmagic.capture.code.compilers import compiled_from
from diffmagic.capture.code.recompile import nested
from diffmagic.capture.programs import Cell
from diffmagic.capture.state.parameters import Parameters
from diffmagic.capture.state.walk import INDIRECT, Walk
from diffmagic.compiler.memory import LONG
from diffmagic.core import device
from diffmagic.core.cores import CORES, share
from diffmagic.core.nests import ATOMS
from diffmagic.core.positions import is_user_class, is_user_module
from diffmagic.core.randomness import is_generator, shared_generators
from diffmagic.core.sealing import digest
from diffmagic.core.values import is_array
from diffmagic.dispatch.routing import RECORDABLE
from diffmagic.dispatch.whole import NotReplayable
from diffmagic.model import tree

_BASES = (float, int, complex, str, bytes, set, frozenset)  # whose subclasses hold a value beside their attributes
_PIECE = 2**21  # bytes that one thread goes over at a time


class Surroundings(Walk):
    """All that a cell can reach but the parameters' values, as a list of facts that can be compared."""

    def __init__(self, cell: Cell, parameters: Parameters, inputs: tuple[str, ...]) -> None:
        super().__init__()
        self.facts: list[Any] = []
        self.arrays: dict[int, Any] = {}
        self.has_tables = False
        self.generators = shared_generators()
        self._numbers: dict[int, int] = {}
        self._own = {id(leaf.value): leaf.name for leaf in parameters.leaves if is_array(leaf.value)}
        self._blocks = {id(device.owner(leaf.value)): leaf.value for leaf in parameters.leaves if is_array(leaf.value)}
        self._skipped = {(id(cell.namespace), name) for name in inputs}
        for leaf in parameters.leaves:
            self.facts.append((leaf.name, type(leaf.value), np.shape(leaf.value), np.result_type(leaf.value)))
            for path in (leaf.path, *leaf.aliases) if not is_array(leaf.value) else ():
                holder = cell.namespace if len(path) == 1 else parameters.tree.find(path[:-1]).value  # type: ignore[union-attr]
                self._skipped.add((id(holder), tree.hashable(path[-1])))
        for code in cell.codes:
            _require_no_except(code)
        self.reach_names(cell.namespace, tuple(name for name in cell.names if name not in cell.outputs))
        if "getattr" in self._mentioned and self._modules:
            raise NotReplayable("it reaches variables by names in text", ())
        if "bit_generator" in self._mentioned:
            raise NotReplayable("it reaches into a generator's state", ())

    def _fact(self, value: Any) -> Any:
        """Containers and arrays have facts of their own. Here they count by the order in which they are met."""
        if type(value) in ATOMS:
            return type(value), value, isinstance(value, float | np.floating) and not value and repr(value)
        if issubclass(type(value), tuple):
            facts: list[Any] = []
            pending = [value]  # in one flat list, since tuples may be nested deeply
            while pending:
                slots = tree.slots(holder := pending.pop())
                facts.append(len(slots))
                for key, part in slots:
                    inner = issubclass(type(part), tuple)
                    pending += [part] if inner else []
                    facts.append(inner or (None if (id(holder), key) in self._skipped else [self._fact(part)]))
            return facts
        number = self._own.get(id(value)) or self._numbers.setdefault(id(value), len(self._numbers))
        base = next((base for base in _BASES if issubclass(type(value), base)), None)
        return number if base is None else (number, base.__repr__(value))

    def _names(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        if not INDIRECT.isdisjoint(names):
            raise NotReplayable("it reaches variables by names in text", ())
        done = self.scopes.get(id(namespace), (None, ()))[1]
        names = tuple(name for name in names if name not in done and (id(namespace), name) not in self._skipped)
        self.facts += [(name, self._fact(namespace[name])) for name in names if name in namespace]
        super()._names(namespace, names)
        for name in names:
            if name.startswith("__") and not name.endswith("__"):
                self._visit(namespace.get(name))
            for spelled in (name, f"{namespace.get('__package__')}.{name}"):  # the code may import it as it runs
                if isinstance(module := sys.modules.get(spelled), ModuleType) and is_user_module(module):
                    self._visit(module)

    def convert(self, value: Any) -> Any:
        if type(value) in RECORDABLE and (parts := RECORDABLE[type(value)](value)) is not None:
            self.facts.append(self._fact(self._visit(parts)))
            self.has_tables = True
            return value
        if not is_array(value):
            raise NotReplayable(f"it reads a {type(value).__name__}", ())
        base = self._blocks.get(id(device.owner(value)))
        offset = None if base is None else device.address(value) - device.address(base)
        self.facts.append((self._fact(value), value.shape, value.strides, value.dtype, offset))
        if id(value) not in self._own and not (base is not None and base.size == device.owner(value).size):
            self.arrays[id(value)] = value
        return value

    def holder(self, holder: Any) -> None:
        slots = [(None, holder.cell_contents)] if type(holder) is CellType else tree.slots(holder)
        self.facts.append(type(holder))
        self.facts += [(k, self._fact(v)) for k, v in slots if (id(holder), tree.hashable(k)) not in self._skipped]
        if isinstance(holder, dict):
            keys = tuple((OrderedDict if isinstance(holder, OrderedDict) else dict).keys(holder))
            self.facts.append(keys if ATOMS.issuperset(map(type, keys)) else self._fact(self._visit(keys)))

    def function(self, function: FunctionType) -> None:
        _require_no_except(function.__code__)
        self.facts += [id(function.__code__), function.__code__, self._fact(function.__defaults__)]

    def _expand(self, value: Any) -> None:
        if isinstance(value, type) and is_user_class(value):
            self.facts += [(name, self._fact(part)) for name, part in vars(value).items()]
        if (callable(value) and hasattr(value, "__name__")) or isinstance(value, ModuleType):
            self.facts += [getattr(value, "__func__", value), self._fact(getattr(value, "__self__", None))]
        if type(value) is np.ndarray:
            self.facts += [value.shape, self._fact(tuple(value.flat))]
        elif hasattr(value, "func"):
            self.facts += [self._fact(getattr(value, "args", ())), self._fact(value.func)]
        super()._expand(value)

    def other(self, value: Any) -> None:
        if is_generator(value):
            self.generators += [] if any(value is known for known in self.generators) else [value]
            self.facts.append(value)
        elif (parts := compiled_from(value)) is not None:
            self.facts += [value, self._fact(self._visit(parts))]
        elif isinstance(value, Iterator):
            raise NotReplayable(f"it reads a {type(value).__name__}", ())
        elif isinstance(value, property | staticmethod | classmethod) or (
            callable(value) and hasattr(value, "__name__")
        ):
            self.facts.append(value)
        else:
            try:
                self.facts.append(pickle.dumps(value))
            except Exception:
                raise NotReplayable(f"changes to the {type(value).__name__} that it reads can't be seen", ()) from None

    def keep(self) -> None:
        """Note the arrays' present entries, to compare with later."""
        self._entries = list(map(_entries, self.arrays.values()))
        self._extents = [_extent(array) if array.nbytes >= LONG else None for array in self.arrays.values()]
        self.seen, self.tuples = {}, {}

    def matches(self, now: "Surroundings") -> bool:
        return self.facts == now.facts and self.has_entries_of(now)

    def has_entries_of(self, now: "Surroundings") -> bool:
        """A recording may look into the old arrays, so those must be unchanged even where others have their names."""
        both = self.arrays.values(), now.arrays.values()
        for old, new, entries, extent in zip(*both, self._entries, self._extents, strict=True):
            if extent and not (extent == _extent(old) and (new is old or _has_entries(old, entries))):
                return False
            if not _has_entries(new, entries):
                return False
        return True

    def owners(self) -> set[int]:
        """The ids of the long arrays that own their memory, and that `matches` looks at whole."""
        long = [array for array in self.arrays.values() if array.nbytes >= LONG and 0 not in array.strides]
        return {id(device.owner(array)) for array in long if device.owner(array).nbytes == array.nbytes}


@functools.lru_cache(256)
def _require_no_except(code: CodeType) -> None:
    """An exception is a branch that leaves no step to guard."""
    for inner in nested(code):
        if "suppress" in inner.co_names:
            raise NotReplayable("it catches exceptions", ())
        for a, b in itertools.pairwise(each.opname for each in dis.get_instructions(inner)):
            if a == "CHECK_EXC_MATCH" or (a, b) == ("PUSH_EXC_INFO", "POP_TOP"):
                raise NotReplayable("it catches exceptions", ())


def _extent(array: Any) -> tuple[int, int]:
    """Where its memory lies. `resize` can move that."""
    return device.address(array), array.nbytes


def _entries(array: Any) -> Any:
    """Of a short array, its bytes; of a long one, digests; and on a GPU, a copy."""
    if not isinstance(array, np.ndarray):
        return array.copy()
    if array.nbytes < LONG // 16:
        return array.tobytes()
    array = array.T if array.flags.f_contiguous else array
    if array.nbytes <= _PIECE:
        return digest(array)
    rows = max(_PIECE * len(array) // array.nbytes, 1)
    return list(share(lambda at: digest(array[at : at + rows]), range(0, len(array), rows), CORES))


def _has_entries(array: Any, entries: Any) -> bool:
    if isinstance(array, np.ndarray):
        return bool(_entries(array) == entries)
    now, then = (each.ravel().view(np.uint8) for each in (array, entries))
    return bool((now == then).all())
