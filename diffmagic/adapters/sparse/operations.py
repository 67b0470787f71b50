"""Building sparse matrices from traced values, and their arithmetic."""

import copy
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from diffmagic.adapters.common import invoker
from diffmagic.adapters.sparse import entries as _entries
from diffmagic.adapters.sparse.entries import PRODUCT, Entries, Numbering, Pattern, from_dense
from diffmagic.adapters.sparse.matrices import (
    FLAT_DATA,
    NO_MATRIX_RULES,
    RULES,
    WRITES,
    Dense,
    Sparse,
    apply,
    current,
    is_sparse,
    wrapped,
)
from diffmagic.core.adoption import Adapter, adapt, adopt, expose
from diffmagic.core.nests import nested_items, nested_map, plain
from diffmagic.core.op import Unsupported, asarray, constant, is_live
from diffmagic.core.packages import DISPLAYS
from diffmagic.core.values import Array, is_active
from diffmagic.dispatch.effects import Function, known_memory, untraced
from diffmagic.dispatch.foreign import call_foreign
from diffmagic.dispatch.registry import home, identify, implements, name_of, resolve, words
from diffmagic.dispatch.routing import dispatch, fall_back
from diffmagic.dispatch.traits import NUMERICAL, library, within

FORMATS = ("csr", "csc", "coo", "lil", "dok", "dia", "bsr")
CLASSES = [getattr(sparse, f"{name}_{kind}") for name in FORMATS for kind in ("matrix", "array")]


def entries_of(value: Any) -> Entries:
    return value._entries() if is_sparse(value) else from_dense(value)


def _is_number(value: Any) -> bool:
    return not is_sparse(value) and np.ndim(plain(value)) == 0


def _numbered(value: Any, number: Numbering) -> Any:
    """An argument that holds values, with their numbers in their places."""
    if is_sparse(value):
        pattern, values = value._entries()
        places = (pattern.rows, pattern.columns)[-len(pattern.shape) :]
        kind = sparse.coo_matrix if isinstance(value, sparse.spmatrix) else sparse.coo_array
        return kind((number(values), places), shape=pattern.shape).tocsr()
    if isinstance(value, list | tuple) and not all(item is not None and _is_number(item) for item in value):
        return [_numbered(item, number) for item in value]
    if type(value) is np.ndarray and value.dtype == object:
        return _numbered(value.tolist(), number)
    return None if value is None else number(asarray(value))


def _moving(func: Function, name: str = "") -> Function:
    """The rule for a function that only moves the values in its first argument, whose keyword is `name`."""

    def rule(value: Any, *args: Any, **kwargs: Any) -> Any:
        number = Numbering()
        first, args = (args[0], args[1:]) if args else (kwargs.pop(name), ())
        kwargs.pop("dtype", None)
        if kwargs.get("format") is not None:
            kwargs["format"] = "coo"
        moved = untraced(func, _numbered(first, number), *constant(args), **constant(kwargs))
        if sparse.issparse(moved) and moved.dtype != float:
            raise Unsupported("give dtype as a keyword")
        return number.followed(moved)

    return rule


def _construct(value: Any, arg1: Any, shape: Any = None, dtype: Any = None, copy: Any = False) -> Any:
    if type(arg1) is not tuple:
        return entries_of(arg1)
    if all(map(_is_number, arg1)):  # a shape
        return None
    for item in nested_items(arg1[0]):
        if type(item) is Array:
            expose(item)  # SciPy may keep it without copying
    number = Numbering()
    kind = sparse.coo_array if len(arg1) == 2 and value.format != "dia" else type(value)
    numbers = number(asarray(arg1[0]))
    return number.followed(kind((numbers, *constant(arg1[1:])), shape=value.shape))


def _kron(value: Any, A: Any, B: Any, format: Any = None) -> Any:
    return _entries.kron(entries_of(A), entries_of(B))


def _kronsum(value: Any, A: Any, B: Any, format: Any = None) -> Any:
    a, b = entries_of(A), entries_of(B)
    left, right = (_entries.from_plain(sparse.identity(x.pattern.shape[0], value.dtype)) for x in (a, b))
    return _entries.add(_entries.kron(right, a), _entries.kron(b, left))


def _function(func: Any, rule: Function) -> None:
    implements(func)(lambda *args, **kwargs: apply(func, rule, args, kwargs))


for _class in CLASSES:
    _function(_class, _construct)
_function(sparse.kron, _kron)
_function(sparse.kronsum, _kronsum)
for _keyword, _names in {
    "diagonals": "diags diags_array",
    "data": "spdiags",
    "blocks": "bmat block_array hstack vstack",
    "mats": "block_diag",
    "A": "tril triu",
}.items():
    for _name in _names.split():
        _function(getattr(sparse, _name), _moving(getattr(sparse, _name), _keyword))
for _name in words("__getitem__ diagonal getcol getrow reshape transpose"):
    RULES[_name] = _moving(invoker(_name, "scipy.sparse"))
RULES["T"] = _moving(operator.attrgetter("T"))


@RULES("tocsr tocsc tocoo tolil todok todia tobsr asformat copy astype asfptype")
def _converted(value: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    return a._entries()


@RULES("toarray todense A")
def _densified(value: Any, a: Any, order: Any = None) -> Any:
    return a._entries()


@RULES("__lt__ __le__ __gt__ __ge__ __eq__ __ne__ nonzero count_nonzero")
def _compared(value: Any, a: Any, *args: Any) -> None:
    for item in nested_items((a, args)):
        if is_active(item):
            constant(item != 0)


def _pointwise(func: Function) -> Function:
    return lambda value, a: a._entries().mapped(func)


RULES.update({name: _pointwise(getattr(np, name)) for name in words("conj conjugate real imag sin sqrt tanh log1p")})
RULES.update(__neg__=_pointwise(np.negative), __abs__=_pointwise(np.abs))


@RULES("power")
def _power(value: Any, a: Any, n: Any) -> Any:
    return a._entries().mapped(lambda values: values**n)


def _sum_of(a: Entries, other: Any, sign: int) -> Any:
    if is_sparse(other):
        return _entries.add(a, other._entries() if sign > 0 else other._entries().mapped(np.negative))
    if _is_number(other) and plain(other) == 0:
        if is_live(other):
            raise Unsupported("only a constant zero can be added to a sparse matrix")
        return a
    return a.dense() + sign * asarray(other)


RULES["__add__"] = RULES["__radd__"] = lambda value, a, other: _checked(_sum_of(a._entries(), other, 1), value)
RULES["__sub__"] = lambda value, a, other: _checked(_sum_of(a._entries(), other, -1), value)
RULES["__rsub__"] = lambda value, a, other: _checked(_sum_of(a._entries().mapped(np.negative), other, 1), value)


def _checked(formula: Any, value: Any) -> Any:
    if sparse.issparse(value) and not isinstance(formula, Entries):
        raise Unsupported
    return formula


def _at_entries(a: Entries, dense: Any) -> Any:
    """What a dense operand holds at the places of `a`."""
    dense, shape = asarray(dense), a.pattern.shape
    if np.broadcast_shapes(np.shape(dense), shape) != shape:
        raise Unsupported("the sparse matrix is broadcast")
    if np.ndim(dense) == 0:
        return dense
    dense = np.atleast_2d(dense)
    return dense[a.pattern.rows % dense.shape[0], a.pattern.columns % dense.shape[1]]


@RULES("multiply")
def _multiply(value: Any, a: Any, other: Any) -> Any:
    mine = a._entries()
    if is_sparse(other) and other.shape == a.shape:
        return _entries.multiply(mine, other._entries())
    return Entries(
        mine.pattern, mine.values * _at_entries(mine, other._entries().dense() if is_sparse(other) else other)
    )


@RULES("__truediv__")
def _divide(value: Any, a: Any, other: Any) -> Any:
    if is_sparse(other) or not sparse.issparse(value):
        raise Unsupported
    mine = a._entries()
    return Entries(mine.pattern, mine.values / _at_entries(mine, other))


@RULES("__matmul__ dot")
def _matmul(value: Any, a: Any, other: Any) -> Any:
    if _is_number(other):
        return _multiply(value, a, other)
    if is_sparse(other):
        return _entries.matmul(a._entries(), _as_matrix(other._entries()))
    pattern, values = a._entries()
    other = asarray(other)
    if other.ndim > 2:
        raise Unsupported
    return PRODUCT(values, other, pattern=pattern, flipped=False)


def _as_matrix(a: Entries) -> Entries:
    """A one-dimensional array as a column."""
    return a if len(a.pattern.shape) == 2 else Entries(Pattern(a.pattern.keys, (*a.pattern.shape, 1)), a.values)


@RULES("__rmatmul__")
def _rmatmul(value: Any, a: Any, other: Any) -> Any:
    if is_sparse(other):
        return _matmul(value, other, a)
    (pattern, values), other = _as_matrix(a._entries()), asarray(other)
    if other.ndim > 2:
        raise Unsupported
    return PRODUCT(values, other.T, pattern=pattern, flipped=True).T


def _star(product: Function) -> Function:
    """`*` is a matrix product for the older classes, and entry by entry for the newer."""

    def rule(value: Any, a: Any, other: Any) -> Any:
        return (product if isinstance(a, sparse.spmatrix) and not _is_number(other) else _multiply)(value, a, other)

    return rule


RULES.update(__mul__=_star(_matmul), __rmul__=_star(_rmatmul))


@RULES("__pow__")
def _pow(value: Any, a: Any, n: Any) -> Any:
    if not isinstance(a, sparse.spmatrix):
        return _power(value, a, n)
    return functools.reduce(_entries.matmul, [a._entries()] * constant(n)) if plain(n) else None


@RULES("sum")
def _sum(value: Any, a: Any, axis: Any = None, dtype: Any = None, out: None = None) -> Any:
    if out is not None or isinstance(axis, tuple):
        raise Unsupported
    pattern, values = a._entries()
    if axis is None or a.ndim == 1:
        return np.sum(values)
    return PRODUCT(values, np.ones(a.shape[axis], values.dtype), pattern=pattern, flipped=axis % 2 == 0)


@RULES("mean")
def _mean(value: Any, a: Any, axis: Any = None, dtype: Any = None, out: None = None) -> Any:
    return _sum(value, a, axis, dtype, out) / (math.prod(a.shape) if axis is None else a.shape[axis])


@RULES("trace")
def _trace(value: Any, a: Any, offset: int = 0) -> Any:
    pattern, values = a._entries()
    return np.sum(values[pattern.columns - pattern.rows == constant(offset)])


def _replaced(before: Entries, rows: Any, columns: Any, value: Any) -> Entries:
    """The entries after `value` has been written at some places. Of several writes to one place, the last counts."""
    keys = rows * before.pattern.shape[-1] + columns
    kept = before.where(~np.isin(before.pattern.keys, keys))
    value = value._entries().dense() if is_sparse(value) else asarray(value)
    value = np.ravel(value if np.size(value) == keys.size else np.broadcast_to(value, keys.shape))
    keys, last = np.unique(np.ravel(keys)[::-1], return_index=True)
    new = Entries(Pattern(keys, before.pattern.shape), value[len(value) - 1 - last])
    return _entries.add(kept, new if is_active(value) else new.where(plain(new.values) != 0))


@WRITES("__setitem__")
def _assign(before: Entries, a: Any, key: Any, value: Any) -> Entries:
    if a.ndim != 2 or any(map(sparse.issparse, nested_items(key))):
        raise Unsupported("this kind of index has no rule")
    grids = np.broadcast_arrays(*np.ogrid[: a.shape[0], : a.shape[1]])
    rows, columns = (np.asarray(grid[key]) for grid in grids)
    return _replaced(before, rows, columns, value)


@WRITES("setdiag")
def _setdiag(before: Entries, a: Any, values: Any, k: int = 0) -> Entries:
    k, values = constant(k), asarray(values)
    count = min(a.shape[0] + min(k, 0), a.shape[1] - max(k, 0), len(values) if np.ndim(values) else math.inf)
    steps = np.arange(count)
    return _replaced(before, steps - min(k, 0), steps + max(k, 0), values[:count] if np.ndim(values) else values)


@WRITES("eliminate_zeros sort_indices sum_duplicates prune check_format")
def _tidied(before: Entries, a: Any, *args: Any, **kwargs: Any) -> Entries:
    return before


@WRITES("__setattr__ resize set_shape clear update pop popitem setdefault")
def _unfollowed(before: Entries, a: Any, *args: Any, **kwargs: Any) -> Entries:
    raise Unsupported("this change to a sparse matrix has no rule")


def _in_place(func: Function, sign: int = 0) -> Function:
    def rule(before: Entries, a: Any, other: Any) -> Entries:
        if not sign and _is_number(other):
            return before.mapped(lambda values: func(values, other))
        if not (sign and is_sparse(other)) or other is a:
            raise Unsupported("this change to a sparse matrix has no rule")
        return _sum_of(before, other, sign)

    return rule


WRITES.update(__imul__=_in_place(operator.mul), __itruediv__=_in_place(operator.truediv))
WRITES.update(__iadd__=_in_place(operator.add, 1), __isub__=_in_place(operator.sub, -1))

_AS_METHODS = {getattr(np, name): name for name in words("sum mean transpose sqrt tanh sin conjugate")}
_AS_METHODS[np.absolute] = "__abs__"


def _with_sparse(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A library's call with a sparse matrix among its arguments."""
    key, receiver = identify(func)
    if sparse.issparse(receiver) and not is_sparse(receiver):
        return getattr(wrapped(receiver), name_of(func))(*args, **kwargs)
    args, kwargs = current((args, kwargs))
    if library(func) == library(operator.add):
        return func(*args)
    if library(func) == "numpy" and not within(home(func), "numpy.random"):
        if key in _AS_METHODS and args and is_sparse(args[0]):
            return apply(func, RULES[_AS_METHODS[key]], args, kwargs)
        return call_foreign(func, args, kwargs, "NumPy's functions don't look inside a sparse matrix")
    if within(home(func), "scipy.sparse") and resolve(key) is None:
        items = list(nested_items((args, kwargs)))
        if any(map(is_active, items)) and not any(is_active(item._parts()) for item in items if is_sparse(item)):
            return fall_back(func, *nested_map(lambda x: plain(x).copy() if is_sparse(x) else x, (args, kwargs)))
    if resolve(key) is None and library(func) not in NUMERICAL | DISPLAYS:
        return _watched(func, args, kwargs)
    return NotImplemented


def _watched(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Another package's compiled code may overwrite a matrix's values."""
    matrices = [item for item in nested_items((args, kwargs)) if is_sparse(item) and item.format in FLAT_DATA]
    before = [plain(matrix).data.copy() for matrix in matrices]
    shared = [adopt(plain(matrix).data) for matrix in matrices if known_memory(plain(matrix).data)]
    result = call_foreign(func, args, kwargs, also=shared)
    for matrix, data in zip(matrices, before, strict=True):
        if not np.array_equal(data, plain(matrix).data, equal_nan=True):
            matrix._lose(name_of(func), "it writes to a sparse matrix", (args, kwargs))
            matrix._set(None)
    return result


def _with_dense(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if any(func is known for known in (np.asarray, np.array, np.ravel)) and args and not kwargs.get("subok"):
        return dispatch(func, nested_map(lambda item: item.A if type(item) is Dense else item, args), kwargs)
    if library(func) == "numpy":
        return call_foreign(func, args, kwargs, NO_MATRIX_RULES)
    return NotImplemented


def _saver(matrix: Any) -> Callable[[], None]:
    """The function that puts a matrix back as it is now, in the arrays that it now has."""
    fields = dict(vars(matrix))
    copies: Any = {name: copy.deepcopy(part) for name, part in fields.items() if isinstance(part, np.ndarray | dict)}

    def restore() -> None:
        for name, before in copies.items():
            part = fields[name]
            if isinstance(part, dict):
                part.clear()
                part.update(before)
            elif part.dtype == object or not np.array_equal(part, before):
                part[...] = copy.deepcopy(before)
        vars(matrix).clear()
        vars(matrix).update(fields)

    return restore


adapt(CLASSES, Adapter(_with_sparse, wrapped, _saver))
adapt([Sparse], Adapter(_with_sparse))
adapt([Dense], Adapter(_with_dense))
