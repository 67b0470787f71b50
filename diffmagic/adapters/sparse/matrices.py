"""What stands for a sparse matrix during a run: SciPy's own object, with the traced entries beside it."""

import functools
import inspect
import operator
import weakref
from typing import Any

import numpy as np
from scipy import sparse

from diffmagic.adapters.common import Rules, invoker
from diffmagic.adapters.sparse.entries import Entries, Pattern, from_plain, stored, summed
from diffmagic.core.adoption import Proxy, adopt, expose
from diffmagic.core.nests import Counterpart, nested_items, nested_map, plain
from diffmagic.core.op import Unsupported, asarray, constant, is_live
from diffmagic.core.tape import current_tape, open_tape
from diffmagic.core.values import is_active, is_array
from diffmagic.dispatch.effects import (
    Function,
    any_active,
    at_end,
    escaped,
    is_marked,
    known_memory,
    once_a_run,
    steps_in,
    unfollowed,
    untraced,
)
from diffmagic.dispatch.escapes import assume_used, escape, gather
from diffmagic.dispatch.foreign import call_foreign
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import words

# For each method, attribute and operator: rule(value, matrix, *args), where `value` is what SciPy gave.
RULES = Rules()
# Methods that change the matrix: rule(entries before, matrix, *args) gives the entries afterwards.
WRITES = Rules()
_FACTS = words("""
    col coords dtype format get_shape getformat getnnz has_canonical_format has_sorted_indices indices indptr maxprint
    ndim nnz offsets row rows shape size
""")
_HOME = "scipy.sparse"
NO_MATRIX_RULES = "np.matrix has no rules; apply np.asarray to it"
FLAT_DATA = ("csr", "csc", "coo")
_wrappers = once_a_run(weakref.WeakValueDictionary[int, "Sparse"])


class Sparse(Proxy):
    """It is wrapped even while it is constant, since SciPy's operators would turn a traced operand into a plain one."""

    __array_priority__ = 10.1
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, matrix: Any) -> None:
        self._original, self._tape = matrix, open_tape()
        self._known: Entries | None = None
        self._edits: dict[int, Any] = {}  # single entries written since, by flat index
        self._seen: Any = None  # the memory of `data` and its version, when they were last accounted for
        self._copy: Any = None  # of `data`, when the entries of a constant matrix were last read

    def _parts(self) -> Any:
        if self._tape is not current_tape():
            return None
        if self._edits:
            self._merge_edits()
        mark = self._mark()
        if mark != self._seen:  # `data` was written through a traced array
            before, self._seen = self._seen, mark
            if mark is not None and (mark[0].row >= 0 or (before and before[0] is mark[0])):
                self._set(self._from_data())
        return self._known and self._known.values

    def _mark(self) -> Any:
        memory = known_memory(getattr(self._original, "data", None))
        return memory and (memory, memory.version)

    def _from_data(self) -> Entries:
        matrix, data = self._original, adopt(self._original.data)
        numbered = matrix.copy()
        numbered.data = np.arange(1.0, data.size + 1).reshape(data.shape)
        keys, numbers = stored(numbered)
        if (
            self._known is not None
            and is_live(self._known.values)
            and not np.isin(self._known.pattern.keys, keys).all()
        ):
            self._lose("a write to .data", "entries that are zero aren't in it, though they may move")
        return summed(keys, np.ravel(data)[numbers.astype(np.intp) - 1], matrix.shape)

    def _merge_edits(self) -> None:
        edits, self._edits = self._edits, {}
        before, keys = self._known or from_plain(self._original), np.array(list(edits), np.int64)
        kept = before.where(~np.isin(before.pattern.keys, keys))
        values = np.concatenate([kept.values, asarray(list(edits.values()))])
        self._set(summed(np.concatenate([kept.pattern.keys, keys]), values, self._original.shape))

    def _set(self, entries: Entries | None) -> None:
        """Take `entries` as what the matrix now holds."""
        self._known, self._copy, self._seen = entries, None, self._mark()

    def _keep(self) -> None:
        """Stay alive for the run: the matrix may be reached again through a plain reference."""
        if "_kept" not in vars(self):
            vars(self)["_kept"] = True
            at_end(self._plain)

    def _lose(self, how: str, why: str = "", also: Any = None) -> None:
        sources = gather(self._tape, (self._known and self._known.values, also))[0]
        if sources:
            assume_used(self._tape, escape(self._tape, how, sources, None, why))

    def _entries(self) -> Entries:
        data: Any = getattr(self._original, "data", None)
        if not is_active(self._parts()) and not (is_array(data) and np.array_equal(data, self._copy)):
            self._set(from_plain(self._original))
            self._copy = data.copy() if is_array(data) else None
        return self._known  # type: ignore[return-value]

    def _operand(self) -> Any:
        """The matrix for SciPy, which may sort it in place. That mustn't happen to memory that the tape knows."""
        unsorted = self._saved() and self._original.format != "coo" and not getattr(self, "has_canonical_format", True)
        return self._original.copy() if unsorted else self._original

    def _saved(self) -> bool:
        """Whether a step on the tape refers to the memory of `data`."""
        return self._seen is not None and self._seen[0].used

    def _before_write(self, value: Any) -> None:
        """A write that SciPy makes reaches every matrix that shares `data`, but only this one's entries follow it."""
        self._keep()
        data = getattr(self._original, "data", None)
        for other in list(_wrappers().values()) if is_array(data) else ():
            theirs = getattr(other._original, "data", None)
            if other is not self and is_array(theirs) and np.may_share_memory(data, theirs):
                self._lose("a write to a sparse matrix", "another matrix shares its values", value)
        if self._saved():
            self._original.data, self._seen = self._original.data.copy(), None

    def _data(self) -> Any:
        """`data` as a traced array, so that writes to it are seen."""
        matrix, moving = self._original, is_active(self._parts())
        self._keep()
        if not is_array(matrix.data) or (moving and matrix.format not in FLAT_DATA):
            return call_foreign(operator.attrgetter("data"), (self,), {}, f"it is stored as {matrix.format}")
        data = adopt(matrix.data)
        if moving and not is_active(data):
            entries, keys = self._entries(), stored(matrix)[0]
            if len(np.unique(keys)) < len(keys):
                why = "some of its entries are stored twice"
                data[...] = escaped(matrix.data.copy(), "a sparse matrix", steps_in(self), why)
            else:
                places = np.searchsorted(entries.pattern.keys, keys).clip(max=max(len(entries.values) - 1, 0))
                found = np.where(entries.pattern.keys[places] == keys, entries.values[places], 0)
                data[...] = tie(found, matrix.data.copy())
        expose(data)
        self._seen = self._mark()
        return data

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._original, name)
        if current_tape() is None or name in _FACTS or name.startswith("__"):
            return found
        if self._tape is not current_tape():
            return getattr(adopt(self._original), name)
        if name == "data":
            return self._data()
        if name.startswith("_"):  # SciPy's code has been handed this object
            self._parts()
            self._lose("a sparse matrix")
            return found
        if callable(found):
            return lambda *args, **kwargs: _method(name, self, *args, **kwargs)
        return apply(operator.attrgetter(name), RULES.get(name), (self,), {})

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_original", "_tape", "_known", "_edits", "_seen", "_copy"):
            vars(self)[name] = value
        elif name == "data" and self._tape is current_tape() and is_array(plain(value)):
            self._parts()
            self._keep()
            self._original.data = expose(adopt(value))
            self._set(self._from_data())
        else:
            _method("__setattr__", self, name, value)

    def _place(self, key: Any) -> int | None:
        """The flat index, if `key` is that of one entry."""
        shape = self._original.shape
        pair = self._tape is current_tape() and type(key) is tuple and len(key) == len(shape) == 2
        if pair and isinstance(key[0], int | np.integer) and isinstance(key[1], int | np.integer):
            return int(key[0]) % shape[0] * shape[1] + int(key[1]) % shape[1]
        return None

    def __getitem__(self, key: Any) -> Any:
        key = constant(key)
        place = self._place(key)
        if place is None:
            return _method("__getitem__", self, key)
        value = self._original[key]
        if place in self._edits:
            return self._edits[place]
        if not self._edits:
            self._parts()
        if self._known is None or not is_active(self._known.values):
            return value
        keys = self._known.pattern.keys
        at = np.searchsorted(keys, place)
        return tie(self._known.values[at], value) if at < len(keys) and keys[at] == place else value

    def __setitem__(self, key: Any, value: Any) -> None:
        key = constant(key)
        place = self._place(key)
        if place is None or not np.isscalar(plain(value)) or not _fits(value, self._original):
            _method("__setitem__", self, key, value)
            return
        if not self._edits:
            if not is_active(self._parts()):
                self._set(None)
            self._before_write(value)
        self._original[key] = plain(value)
        if is_active(value) or self._edits or self._known is not None:
            self._edits[place] = tie(value, self._original.dtype.type(plain(value)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._parts()
        self._lose("pickle")
        return self._original.__reduce_ex__(protocol)

    def __iter__(self) -> Any:
        rows = self.tocsr()
        for i, model in enumerate(self._original):  # its form depends on the format and on SciPy's version
            row = rows[[i]] if model.ndim == 2 else rows[i]
            yield row.asformat(model.format) if sparse.issparse(model) else row

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()


def _fits(value: Any, matrix: Any) -> bool:
    """Whether the matrix can hold a moving value without cutting it."""
    kinds = [np.result_type(plain(item)).kind for item in nested_items(value) if is_active(item)]
    return all("biufc".index(kind.replace("u", "i")) <= "biufc".index(matrix.dtype.kind) for kind in kinds)


class Dense(Counterpart):
    """The `np.matrix` that a sparse matrix gives for sums and the like. It is followed as far as the array in it."""

    __class__ = property(lambda self: np.matrix)
    __hash__ = None  # type: ignore[assignment]
    __array_priority__ = 10.0

    def __init__(self, array: Any) -> None:
        self.A = array

    def _plain(self) -> Any:
        return plain(self.A).view(np.matrix)

    def _parts(self) -> Any:
        return self.A

    def _array(self) -> Any:
        return self.A

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.A, dtype, copy=copy)

    def __deepcopy__(self, memo: Any = None) -> "Dense":
        return Dense(self.A.copy())

    __copy__ = __deepcopy__

    def __contains__(self, item: Any) -> bool:
        return item in self.A

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._plain(), name)
        if name in ("shape", "ndim", "size", "dtype") or name.startswith("_"):
            return found
        if name in ("A1", "T"):
            return np.ravel(self.A) if name == "A1" else Dense(self.A.T)
        if name == "flatten":
            return lambda: Dense(self.A.flatten()[None])
        if callable(found):
            return lambda *args, **kwargs: unfollowed(
                invoker(name, _HOME), (self, *args), kwargs, "np.matrix has no rules"
            )
        return unfollowed(operator.attrgetter(name), (self,), {})


def wrapped(matrix: Any) -> Sparse:
    """The one counterpart that a matrix has in this run."""
    known = _wrappers()
    found = known.get(id(matrix))
    if found is None:
        found = known[id(matrix)] = Sparse(matrix)
    return found


def is_sparse(value: Any) -> bool:
    return type(value) is Sparse


def current(value: Any) -> Any:
    """A nest with each sparse matrix in it as its counterpart on the present tape."""
    return nested_map(lambda item: wrapped(plain(item)) if sparse.issparse(item) else item, value)


def operands(value: Any) -> Any:
    return nested_map(lambda item: item._operand() if is_sparse(item) else plain(item), value)


def apply(func: Function, rule: Function | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call SciPy's `func`, and give its result the gradient that `rule` describes."""
    if current_tape() is None:
        return func(*plain(args), **plain(kwargs))
    args, kwargs = current((args, kwargs))
    if not any_active((args, kwargs)):
        return call_foreign(func, nested_map(lambda x: x._operand() if is_sparse(x) else x, args), kwargs)
    why = "this operation on a sparse matrix has no rule"
    if rule is not None and _takes(rule, len(args), tuple(kwargs)):
        value = untraced(func, *operands(args), **operands(kwargs))
        if value is NotImplemented:
            return value
        try:
            if any(map(is_marked, nested_items((args, kwargs)))):
                raise Unsupported("an operand can't be followed")
            return _joined(rule(value, *args, **kwargs), value)
        except Unsupported as reason:
            why = str(reason) or why
    return call_foreign(func, args, kwargs, why)


@functools.lru_cache(512)
def _takes(rule: Function, count: int, names: tuple[str, ...]) -> bool:
    try:
        inspect.signature(rule).bind(*range(count + 1), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def _joined(formula: Any, value: Any) -> Any:
    if formula is None:
        return adopt(value)
    if not sparse.issparse(value):
        formula = formula.dense() if isinstance(formula, Entries) else formula
        formula = formula if np.shape(formula) == np.shape(value) else np.reshape(formula, np.shape(value))
        return Dense(tie(formula, np.array(value))) if type(value) is np.matrix else tie(formula, value)
    if not _fits(formula.values, value):
        raise Unsupported("its values are cut to fit a narrower type")
    result = wrapped(value)
    if formula is not result._known:
        pattern = formula.pattern
        values = formula.values if formula.values.dtype == value.dtype else formula.values.astype(value.dtype)
        pattern = pattern if pattern.shape == value.shape else Pattern(pattern.keys, value.shape)
        result._set(Entries(pattern, values))
    return result


def _method(name: str, matrix: Any, /, *args: Any, **kwargs: Any) -> Any:
    func = invoker(name, _HOME)
    if name not in WRITES or current_tape() is None:
        return apply(func, RULES.get(name), (matrix, *args), kwargs)
    matrix, args = current((matrix, args))
    moving = any_active((matrix, args, kwargs))
    before = matrix._entries() if moving else None
    if name in ("__imul__", "__itruediv__") and moving and matrix.format in FLAT_DATA and np.isscalar(plain(args[0])):
        func(matrix._data(), *args)  # as a traced write, which every matrix that shares `data` will see
        result = matrix._original
    elif name in ("__iadd__", "__isub__") and matrix.format != "lil":
        return NotImplemented
    else:
        matrix._before_write(args)
        result = func(matrix._original, *plain(args), **plain(kwargs))
        if result is NotImplemented:
            return result
    try:
        if not _fits((args, kwargs), matrix._original):
            raise Unsupported("its values are cut to fit a narrower type")
        after = before and WRITES[name](before, matrix, *args, **kwargs)
    except Unsupported as reason:
        after = None
        matrix._lose(name.strip("_"), str(reason), (args, kwargs))
    matrix._set(after)
    return matrix if result is matrix._original else adopt(result)


def _install() -> None:
    def routed(name: str) -> Function:
        return lambda self, *args: _method(name, self, *args) if hasattr(self._original, name) else NotImplemented

    def lost(name: str) -> Function:
        return lambda *args: unfollowed(invoker(name, _HOME), args, {}, NO_MATRIX_RULES)

    binary = [f"{side}{name}" for name in ("add", "sub", "mul", "truediv", "matmul", "pow") for side in ("", "r")]
    shared = [*binary, *words("neg abs lt le gt ge eq ne")]
    for name in (*shared, "iadd", "isub", "imul", "itruediv", "round"):
        setattr(Sparse, f"__{name}__", routed(f"__{name}__"))
    for name in (*shared, "getitem"):
        setattr(Dense, f"__{name}__", lost(f"__{name}__"))
    for cls in (Sparse, Dense):
        for func in (len, bool, repr, str):
            setattr(cls, f"__{func.__name__}__", lambda self, func=func: func(self._plain()))


_install()
