"""From the paths that a user declares to the leaves that get gradients."""

import argparse
import dataclasses
import difflib
import math
from collections import ChainMap, UserDict, UserList, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from diffmagic import compat
from diffmagic.core import device, gpus
from diffmagic.core.forms import SCALAR_LIKES
from diffmagic.core.limits import LIMITS
from diffmagic.core.nests import plain
from diffmagic.core.positions import is_user_class
from diffmagic.core.values import is_array, is_traced
from diffmagic.model import paths, tree
from diffmagic.model.findings import DiffmagicError
from diffmagic.model.labelled import Labelled
from diffmagic.model.labels import entries_of, is_dataset, is_table, is_wrapper, kind_of, units_of
from diffmagic.model.paths import Attr, Path
from diffmagic.model.tree import Tree

_OPEN_TYPES = (dict, *tree.SEQUENCES, SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap)
_CONSTANTS = (math.pi, math.e, math.tau, np.pi, np.e, np.euler_gamma)


def is_container(value: object) -> bool:
    """Whether it is safe to look into `value` and swap what it holds."""
    kind = type(value)
    if isinstance(value, type | ModuleType | FunctionType | MethodType) or issubclass(kind, np.ndarray):
        return False
    return issubclass(kind, _OPEN_TYPES) or is_user_class(kind)


def number_kind(value: Any) -> str | None:
    """ "f", "c" or "i" for a number or an array that can be a parameter."""
    value = value._value if is_traced(value) else value
    if type(value) in SCALAR_LIKES or is_array(value):
        return {"f": "f", "c": "c", "i": "i", "u": "i"}.get(
            np.result_type(value).kind if type(value) is not int else "i"
        )
    return None


@dataclasses.dataclass(eq=False)
class Leaf:
    path: Path
    value: Any
    named: bool  # the user wrote this very path
    aliases: list[Path] = dataclasses.field(default_factory=list)
    labelled: Any = None  # what is at the path, if that has labels; `value` is its entries, or a table's copy

    def __post_init__(self) -> None:
        self.name = paths.spell(self.path)
        if kind_of(self.value):
            self.labelled, self.value = self.value, entries_of(self.value)
            self.name = Labelled.of(self.name, self.labelled)
            self.value = np.array(self.value, order="C") if is_table(self.labelled) else self.value
        self.whole = number_kind(self.value) == "i"


class Parameters:
    """The leaves under some paths of a namespace, as they are now.

    With `automatic`, nothing was declared: only floats count, and what can't be a parameter is passed over.
    With `separate`, an array that appears twice is two leaves.
    A Series, a DataFrame, a DataArray or a masked array is mostly data, so it is a leaf only if its path is declared.
    A quantity counts wherever a float does.
    """

    def __init__(
        self, namespace: Mapping[str, Any], declared: Iterable[Path], automatic: bool = False, separate: bool = False
    ) -> None:
        device.notice_cupy()
        self.namespace, self.automatic, self._separate = namespace, automatic, separate
        self.leaves: list[Leaf] = []
        self.skipped: dict[str, str] = {}
        self.tree = Tree(None)
        self._nodes: dict[Any, Tree] = {}
        self._known: dict[str, Leaf] = {}
        for path in declared:
            self._declare(path)
        gpus.settle_on(plain(leaf.value) for leaf in self.leaves)
        if not separate:
            self._check_overlaps()

    def values(self) -> dict[str, Any]:
        return {leaf.name: leaf.value for leaf in self.leaves}

    def skip(self, leaf: Leaf, reason: str) -> None:
        self.leaves.remove(leaf)
        self.skipped[leaf.name] = reason

    def _declare(self, path: Path) -> None:
        if path[0] not in self.namespace:
            close = difflib.get_close_matches(path[0], [name for name in self.namespace if name[:1] != "_"], 1)
            advice = (
                f"Did you mean {close[0]}?"
                if close
                else "Define it in an earlier cell, or if %params named it, use %params --remove."
            )
            raise DiffmagicError(f"There is no variable named {path[0]}. {advice}")
        node, holder = self.tree, self.namespace
        walked: Path = ()
        for depth, key in enumerate(path):
            key = node.canonical(key)
            walked += (key,)
            value = _step_into(holder, key, walked)
            node.keys[tree.hashable(key)] = key
            if depth < len(path) - 1:
                node = node.children.setdefault(tree.hashable(key), Tree(value))
                holder = value
        found = self._visit(value, walked, holder, named=True)
        if found is not None:
            node.children[tree.hashable(key)] = found
        elif not self.automatic:
            raise DiffmagicError(_nothing_in(paths.spell(walked), value, self.skipped))

    def _visit(self, value: object, path: Path, holder: object, named: bool = False) -> Tree | None:
        kind = number_kind(value)
        if kind is not None:
            return self._leaf(value, kind, path, holder, named and not self.automatic)
        if is_table(value) and not (self.automatic or self._separate):
            return self._table(value, path, holder, named)
        if is_wrapper(value):
            return self._wrapper(value, path, holder, named)
        dataset = is_dataset(value) and not self.automatic
        if not (dataset or is_container(value) or (named and not self.automatic and _is_plain_object(value))):
            if isinstance(value, np.ndarray) and value.dtype.kind in "fc" and not self.automatic:
                self.skipped[paths.spell(path)] = f"a {type(value).__name__} can't be a parameter"
            return None
        if len(path) > LIMITS.depth:
            raise DiffmagicError(
                f"{path[0]} is nested more than {LIMITS.depth} levels deep. Declare a path further in, "
                "or raise the limit with %config DiffMagics.max_depth = ..."
            )
        if id(value) in self._nodes:
            return self._nodes[id(value)]
        node = Tree(value)
        if not isinstance(value, tuple):
            self._nodes[id(value)] = node
        for key, item in _variables(value) if dataset else tree.slots(value):
            child = self._visit(item, (*path, key), value)
            if child is not None:
                node.children[tree.hashable(key)] = child
        if self._separate:  # it was only noted in case it holds itself
            self._nodes.pop(id(value), None)
        return node if node.children else None

    def _table(self, table: Any, path: Path, holder: object, named: bool) -> Tree | None:
        name, what = paths.spell(path), type(table).__name__
        others = [dtype for dtype in _dtypes(table) if not (isinstance(dtype, np.dtype) and dtype.kind in "fiu")]
        if not named and id(table) not in self._nodes:
            self.skipped |= {} if others else {name: f"a {what}; name it to include it"}
            return None
        if not compat.TABLES.holds:
            raise DiffmagicError(f"{name} can't be a parameter: {compat.TABLES.why}. Use a plain array.")
        if others:
            raise DiffmagicError(
                f"{name} is a {what} with entries of type {others[0]}, so it can't be a parameter. Keep only real "
                "numbers in it, and convert them with .astype(float)."
            )
        if is_table(holder) or tree.get(holder, path[-1]) is not table:
            raise DiffmagicError(
                f"{name} is made anew each time that it is read, so it can't be a parameter. Give it a variable of "
                "its own and use that in the cell, or declare the whole table."
            )
        return self._leaf(table, "f", path, holder, True)

    def _wrapper(self, value: Any, path: Path, holder: object, named: bool) -> Tree | None:
        if self.automatic and (units_of(value).unit is None or hasattr(value, "dims")):
            return None
        name, kind, named = paths.spell(path), number_kind(entries_of(value)), named and not self.automatic
        is_data = hasattr(value, "dims") or isinstance(value, np.ma.MaskedArray)
        if is_data and not (named or self._separate or is_dataset(holder) or id(value) in self._nodes):
            self.skipped[name] = f"a {type(value).__name__}; name it to include it"
            return None
        why = kind_of(value).obstacle(value) if kind and not self._separate else None  # type: ignore[union-attr]
        if kind is None:
            why = "its entries are not numbers in a NumPy array. Convert them with .astype(float), or .load() them"
        elif named and not (self._separate or why) and not _is_stored(value, holder, path[-1]):
            why = "it is made anew each time that it is read. Declare the whole, or give it a variable of its own"
        if why and named:
            raise DiffmagicError(f"{name} can't be a parameter: {why}.")
        if why and not self.automatic and getattr(value, "dtype", np.dtype(float)).kind in "fc":
            self.skipped[name] = why.partition(". ")[0]
        return None if why or kind is None else self._leaf(value, kind, path, holder, named)

    def _leaf(self, value: object, kind: str, path: Path, holder: object, named: bool) -> Tree | None:
        array = hasattr(value, "__len__")
        if self.automatic and (kind == "i" or (not array and _is_constant(value))):
            if type(entries_of(value)) is int and len(path) == 1:
                self.skipped[paths.spell(path)] = "a whole number; name it to include it"
            return None
        counts = isinstance(path[-1], Attr) and not isinstance(holder, tuple) and units_of(value).unit is None
        if kind == "i" and not named and counts:
            self.skipped[paths.spell(path)] = "a whole-number attribute; name it to include it"
            return None
        # An array is itself wherever it is found. A scalar is the place where it is stored.
        place = path if self._separate or isinstance(holder, tuple) else (id(holder), path[-1])
        identity = id(value) if array and not (self._separate or is_dataset(holder)) else tree.hashable(place)
        if identity not in self._nodes:
            leaf = Leaf(path, value, named)
            self.skipped.pop(leaf.name, None)
            self.leaves.append(leaf)
            self._known[leaf.name] = leaf
            self._nodes[identity] = Tree(value, leaf.name)
        node = self._nodes[identity]
        leaf = self._known[str(node.leaf)]
        leaf.named = leaf.named or named
        if path != leaf.path:
            leaf.aliases.append(path)
        return node

    def _check_overlaps(self) -> None:
        blocks = defaultdict(list)
        for leaf in self.leaves:
            if is_array(leaf.value):
                blocks[id(device.owner(leaf.value))].append(leaf)
        for leaf in (leaf for leaf in self.leaves if is_table(leaf.labelled)):
            for block in compat.blocks(leaf.labelled):
                for other in blocks.get(id(device.owner(block)), ()):
                    if device.overlap(block, other.value):
                        raise DiffmagicError(
                            f"{leaf.name} and {other.name} share memory, so they can't move separately. Declare only "
                            "one of them, or make one a copy."
                        )
        for leaves in blocks.values():
            leaves.sort(key=lambda leaf: (-leaf.value.size, leaf.value.base is not None))
            for b, a in _overlaps(leaves) if len(leaves) > 1 else ():
                if not self.automatic:
                    raise DiffmagicError(
                        f"{a.name} and {b.name} share memory, so they can't move separately. Declare only the "
                        f"array that owns it, such as {a.name}: its gradient includes every use of its views."
                    )
                self.skip(b, f"a view of {a.name}, whose gradient includes it")


def _overlaps(leaves: list[Leaf]) -> Iterator[tuple[Leaf, Leaf]]:
    """Each leaf that shares an entry with an earlier one, and that one. Many leaves are marked on a map of memory."""
    arrays = [leaf.value for leaf in leaves]
    if len(leaves) < 16 or not all(array.size for array in arrays):
        kept: list[Leaf] = []
        for leaf in leaves:
            other = next((each for each in kept if device.overlap(each.value, leaf.value)), None)
            kept += [] if other else [leaf]
            yield from [(leaf, other)] if other else []
        return
    starts, ends = zip(*map(device.extent, arrays), strict=True)
    low = min(starts)
    unit = math.gcd(*(n for x in arrays for n in (x.itemsize, device.address(x) - low, *x.strides)))
    owners = np.zeros((max(ends) - low) // unit, np.int32)
    for number, (leaf, x) in enumerate(zip(leaves, arrays, strict=True), 1):
        strides = (*(stride // unit for stride in x.strides), 1)
        marks = device.strided(owners, (device.address(x) - low) // unit, (*x.shape, x.itemsize // unit), strides)
        if earlier := marks.max():
            yield leaf, leaves[earlier - 1]
        else:
            marks[...] = number


def _variables(dataset: Any) -> list[tuple[Any, Any]]:
    return [(key, item) for key, item in dataset.data_vars.items() if item.dtype.kind in "fc"]


def _is_stored(wrapper: Any, holder: Any, key: Any) -> bool:
    """Whether a path leads to the same entries each time, and not to a part of another labelled object."""
    again = tree.get(holder, key)
    if kind_of(holder) or not (again is wrapper or is_dataset(holder)):
        return False
    first, second = entries_of(wrapper), entries_of(again)
    return first is second or (is_array(first) and (not first.size or device.overlap(first, second)))


def _dtypes(table: Any) -> list[Any]:
    return [table.dtype] if table.ndim == 1 else list(table.dtypes)


def _is_constant(value: Any) -> bool:
    return any(value is constant for constant in _CONSTANTS) or not np.isfinite(value)


def _is_plain_object(value: object) -> bool:
    """Whether a library's object keeps its state in ordinary attributes."""
    kind = type(value)
    return bool(tree.slots(value)) and not hasattr(kind, "__array__") and not isinstance(value, type | ModuleType)


def _step_into(holder: Any, key: Any, path: Path) -> Any:
    try:
        value = tree.get(holder, key)
        if is_array(holder) and not isinstance(key, Attr) and not is_array(value):
            value = holder[(*key, ...) if type(key) is tuple else (key, ...)]  # one entry, as a view
    except Exception as error:
        raise DiffmagicError(f"{paths.spell(path)} can't be read: {type(error).__name__}: {error}") from None
    return value


def _nothing_in(name: str, value: object, skipped: dict[str, str]) -> str:
    kind = type(value).__name__
    if hasattr(value, "__array__") and not (is_array(value) or is_dataset(value)):
        return f"{name} is a {kind}, which can't be a parameter. Use a plain array: np.array({name}, dtype=float)."
    inside = [path for path in skipped if path.startswith((f"{name}.", f"{name}["))]
    advice = f" To use a whole-number attribute, name it: {inside[0]}." if inside else ""
    return f"{name} ({kind}) holds no real or complex numbers, so it can't be a parameter.{advice}"
