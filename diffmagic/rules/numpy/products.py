"""Products of vectors, matrices and tensors, and linear systems."""

import math
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.device import module_of
from diffmagic.core.nests import plain
from diffmagic.core.op import Op, asarray, constant
from diffmagic.core.values import Array, is_array, subview
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import declare_ufunc, defines, implements, op_of
from diffmagic.rules.numpy._arrays import transposed
from diffmagic.rules.numpy.reductions import axes_of


def _left_rule(g: Any, out: Any, a: Any, b: Any, *, vector: bool) -> Any:
    if b.ndim == 1:
        return g[..., None] * b
    if b.ndim == 2 and g.ndim > 2:  # one matrix for a whole stack
        return (g.reshape(math.prod(g.shape[:-1]), g.shape[-1]) @ b.T).reshape(*g.shape[:-1], len(b))
    return (b @ g[..., None])[..., 0] if vector and b.ndim > 2 else g @ transposed(b)


def _right_rule(g: Any, out: Any, a: Any, b: Any, *, vector: bool, shared: bool) -> Any:
    if a.ndim == 1:
        return a[:, None] * g[..., None, :]
    if vector:
        return g @ a if a.ndim == 2 else (g[..., None, :] @ a)[..., 0, :]
    if shared and a.ndim > 2:  # one matrix for a whole stack: sum over the stack in the product
        return a.reshape(math.prod(a.shape[:-1]), a.shape[-1]).T @ g.reshape(math.prod(a.shape[:-1]), g.shape[-1])
    return transposed(a) @ g


def _product_tangent(tangents: Any, out: Any, args: Any) -> Any:
    (da, db), (a, b), parts = tangents, args, []
    if da is not None:
        parts.append(da @ b if b.ndim <= 2 else np.stack([each @ b for each in da]))
    if db is not None:
        parts.append(np.stack([a @ each for each in db]) if a.ndim > 2 else db @ a.T if db.ndim == 2 else a @ db)
    return parts[0] + parts[1] if len(parts) == 2 else parts[0]


def _matmul(left: int, right: int) -> Op:
    """There is one op for each number of axes, so that neither rule has to keep its own argument."""
    rules = [
        lambda g, out, a, b: _left_rule(g, None, None, b, vector=left == 1),
        lambda g, out, a, b: _right_rule(g, None, a, None, vector=right == 1, shared=right == 2),
    ]
    if left == right == 1:
        rules = [lambda g, out, a, b: g * b, lambda g, out, a, b: g * a]
    outers = {(2, 1): lambda k, g, a, b: None if k else (g, b), (1, 2): lambda k, g, a, b: (a, g) if k else None}
    return Op("matmul", np.matmul, rules, replayable=True, outer=outers.get((left, right)), push=_product_tangent)


_MATMULS = {(left, right): _matmul(left, right) for left in (1, 2, 3) for right in (1, 2, 3)}


def _for_operands(a: Any, b: Any) -> Op:
    return _MATMULS.get((a.ndim, b.ndim)) or _MATMULS[min(a.ndim, 3), min(b.ndim, 3)]


matmul = declare_ufunc(Op("matmul", np.matmul, choose=_for_operands))
implements(np.linalg.matmul, replayable=True)(lambda x1, x2, /: matmul(x1, x2))


@implements(np.dot, replayable=True)
def dot(a: Any, b: Any, out: None = None) -> Any:
    a, b = asarray(a), asarray(b)
    left, right = getattr(plain(a), "ndim", 0), getattr(plain(b), "ndim", 0)
    if not (left and right):
        return op_of(np.multiply).run(np.dot, (a, b))
    if right <= 2:
        return _MATMULS[min(left, 3), right].run(np.dot, (a, b))
    return tie(tensordot(a, b, (-1, -2)), np.dot(plain(a), plain(b)))


@defines(np.tensordot, np.linalg.tensordot, replayable=True)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b, axes = np.reshape(a, np.shape(a)), np.reshape(b, np.shape(b)), constant(axes)
    left, right = (range(a.ndim - axes, a.ndim), range(axes)) if isinstance(axes, int | np.integer) else axes
    left, right = (axes_of(side if np.isscalar(side) else tuple(side), x.ndim) for side, x in ((left, a), (right, b)))
    rows, columns = ([i for i in range(x.ndim) if i not in side] for side, x in ((left, a), (right, b)))
    shape_a, shape_b = [a.shape[i] for i in rows], [b.shape[i] for i in columns]
    inner = math.prod(a.shape[i] for i in left)
    a = np.reshape(np.transpose(a, (*rows, *left)), (math.prod(shape_a), inner))
    b = np.reshape(np.transpose(b, (*right, *columns)), (inner, math.prod(shape_b)))
    return np.reshape(a @ b, (*shape_a, *shape_b))


@defines(np.inner, replayable=True)
def inner(a: Any, b: Any) -> Any:
    return np.multiply(a, b) if np.ndim(a) == 0 or np.ndim(b) == 0 else tensordot(a, b, (-1, -1))


@implements(np.outer, np.linalg.outer, replayable=True)
def outer(a: Any, b: Any, out: None = None) -> Any:
    return np.ravel(asarray(a))[:, None] * np.ravel(asarray(b))


@defines(np.vdot, replayable=True)
def vdot(a: Any, b: Any) -> Any:
    return np.conj(np.ravel(asarray(a))) @ np.ravel(asarray(b))


@defines(np.vecdot, np.linalg.vecdot, replayable=True)
def vecdot(a: Any, b: Any, /, *, axis: int = -1) -> Any:
    return np.sum(np.conj(np.moveaxis(asarray(a), axis, -1)) * np.moveaxis(asarray(b), axis, -1), -1)


@defines(getattr(np, "matvec", None), replayable=True)
def matvec(a: Any, v: Any, /) -> Any:
    return (asarray(a) @ asarray(v)[..., None])[..., 0]


@defines(getattr(np, "vecmat", None), replayable=True)
def vecmat(v: Any, a: Any, /) -> Any:
    return (np.conj(v)[..., None, :] @ asarray(a))[..., 0, :]


def _einsum_rule(
    g: Any, out: Any, args: Any, wanted: Sequence[int], terms: Any, result: str, optimize: Any
) -> list[Any]:
    gradients = []
    for i in wanted:
        others = [(term, arg) for j, (term, arg) in enumerate(zip(terms, args, strict=True)) if j != i]
        operands, own = [(result, g), *others], ""
        spare = (letter for letter in string.ascii_letters if letter not in "".join(terms))
        module, dtype = module_of(g, *args), np.result_type(g)
        for letter, n in zip(terms[i], np.shape(args[i]), strict=True):
            if letter in own:  # a repeated index takes a diagonal
                own += next(spare)
                operands.append((letter + own[-1], module.eye(n, dtype=dtype)))
                continue
            own += letter
            sizes = (np.shape(arg)[term.index(letter)] for term, arg in operands if letter in term)
            if max(sizes, default=-1) < n:  # nothing else runs over this index
                operands.append((letter, module.ones(n, dtype)))
        formula = ",".join(term for term, _ in operands) + "->" + own
        costly = len(operands) > 2 or np.size(g) * np.size(args[i]) > 10**7
        gradients.append(
            np.einsum(
                formula, *(arg for _, arg in operands), optimize=bool(optimize) or (costly and np.size(args[i]) > 500)
            )
        )
    return gradients


_EINSUM = Op(
    "einsum",
    lambda *args, terms, result, optimize: np.einsum(",".join(terms) + "->" + result, *args, optimize=optimize),
    joint=_einsum_rule,
    replayable=True,
)


@implements(np.einsum, replayable=True)
def einsum(*args: Any, optimize: Any = False, **kwargs: Any) -> Any:
    value = np.einsum(*plain(args), optimize=optimize, **kwargs)
    if isinstance(args[0], str):
        formula, operands = args[0].replace(" ", ""), [asarray(arg) for arg in args[1:]]
    else:
        letters = string.ascii_uppercase + string.ascii_lowercase
        lists = [*args[1::2], *([args[-1]] if len(args) % 2 else [])]
        words = ["".join("..." if i is Ellipsis else letters[i] for i in each) for each in lists]
        operands = [asarray(arg) for arg in args[: len(args) // 2 * 2 : 2]]
        formula = ",".join(words[: len(operands)]) + "".join(f"->{word}" for word in words[len(operands) :])
    if type(operands[0]) is Array and is_array(value) and device.owner(value) is device.owner(plain(operands[0])):
        return subview(operands[0], value)
    given, arrow, result = formula.partition("->")
    terms = given.split(",")
    widths = [np.ndim(x) - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=True)]
    batch = "".join(letter for letter in string.ascii_letters if letter not in formula)[: max(widths)]
    if not arrow:
        result = "..." + "".join(sorted(c for c, n in Counter(given).items() if n == 1 and c.isalpha()))
    terms = [term.replace("...", batch[len(batch) - n :]) for term, n in zip(terms, widths, strict=True)]
    options = {"terms": terms, "result": result.replace("...", batch), "optimize": bool(optimize)}
    return _EINSUM.run(lambda *_, **__: value, operands, options)


def _solve_rule(g: Any, out: Any, args: Any, wanted: Sequence[int]) -> list[Any]:
    vector = np.ndim(args[1]) == 1
    if vector:
        g, out = g[..., None], out[..., None]
    adjoint = np.linalg.solve(transposed(args[0]), g)
    return [-adjoint @ transposed(out) if i == 0 else adjoint[..., 0] if vector else adjoint for i in wanted]


_SOLVE = Op("solve", np.linalg.solve, joint=_solve_rule, replayable=True)
_INVERSE = Op("inv", np.linalg.inv, [lambda g, out, a: -transposed(out) @ g @ transposed(out)], replayable=True)


@implements(np.linalg.solve, replayable=True)
def solve(a: Any, b: Any) -> Any:
    return _SOLVE(a, b)


@implements(np.linalg.inv, replayable=True)
def inv(a: Any) -> Any:
    return _INVERSE(a)
