"""Sparse linear systems, whose gradient is one more solve with the transpose; extreme eigenvalues; exponentials."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from diffmagic.adapters.sparse.entries import PRODUCT, Entries, Pattern, from_dense
from diffmagic.adapters.sparse.matrices import current, is_sparse, operands
from diffmagic.core.adoption import Proxy
from diffmagic.core.nests import plain
from diffmagic.core.op import Op, Unsupported, asarray, constant
from diffmagic.core.values import is_array, is_traced
from diffmagic.dispatch.effects import Function, is_tracing, silenced, unfollowed, untraced
from diffmagic.dispatch.foreign import answering
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import implements
from diffmagic.rules.scipy._exponential import ACTION
from diffmagic.rules.scipy._formulas import checked
from diffmagic.solvers.implicit import right_to_order


def _direct(values: Any, b: Any, pattern: Pattern, flipped: bool) -> Any:
    """The factors are kept, since a matrix is mostly solved with again and again."""
    if pattern.factored is None or not np.array_equal(pattern.factored[0], values):
        try:
            lu = linalg.splu(pattern.matrix(values.astype(np.result_type(values, float))).tocsc())
        except RuntimeError:  # it is singular
            return b * np.nan
        pattern.factored = values.copy(), lu
    lu, trans = pattern.factored[1], "T" if flipped else "N"
    if np.iscomplexobj(b) and not np.iscomplexobj(values):
        return lu.solve(b.real.astype(float), trans) + 1j * lu.solve(b.imag.astype(float), trans)
    return lu.solve(b, trans)


def _solving(name: str, forward: Function) -> Op:
    def rule(g: Any, out: Any, args: Any, wanted: Sequence[int], pattern: Pattern, flipped: bool) -> list[Any]:
        adjoint = op(args[0], g, pattern=pattern, flipped=not flipped)
        return [adjoint if i else -pattern.pairs(adjoint, out, flipped) for i in wanted]

    op = Op(name, forward, joint=rule)
    return op


SOLVE = _solving("a sparse solve", _direct)


def _system(matrix: Any) -> Entries:
    matrix = current(matrix)
    if is_sparse(matrix):
        return matrix._entries()
    if not (is_traced(matrix) or is_array(matrix)):
        raise Unsupported("only a matrix is followed, not a LinearOperator")
    return from_dense(matrix)


def _solution(op: Op, system: Entries, b: Any, x: Any, flipped: bool = False) -> Any:
    """SciPy's solution `x`, traced."""
    if sparse.issparse(x):
        raise Unsupported("the right-hand side is sparse")
    b = np.reshape(b._entries().dense() if is_sparse(b) else asarray(b), x.shape)
    return op.run(lambda *_, **__: x, (system.values, b), {"pattern": system.pattern, "flipped": flipped})


@implements(linalg.spsolve)
def spsolve(A: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
    A, b = current((A, b))
    return _solution(SOLVE, _system(A), b, linalg.spsolve(*operands((A, b)), *args, **kwargs))


@implements(linalg.spsolve_triangular)
def spsolve_triangular(A: Any, b: Any, lower: bool = True) -> Any:
    system, x = _system(A), linalg.spsolve_triangular(*operands(current((A, b))), lower)
    rows, columns = system.pattern.rows, system.pattern.columns
    return _solution(SOLVE, system.where(rows >= columns if lower else rows <= columns), b, x)


class Factors(Proxy):
    """What `splu` gives. It is wrapped even for a constant matrix, which a traced right-hand side may meet."""

    def __init__(self, original: Any, system: Entries) -> None:
        self._original, self._system = original, system

    def _parts(self) -> Any:
        return self._system.values

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        return self._solved(rhs, self._original.solve(plain(rhs), trans), trans)

    def __call__(self, rhs: Any) -> Any:
        """The function that `factorized` gives."""
        return self._solved(rhs, self._original(plain(rhs)), "N")

    def _solved(self, rhs: Any, x: Any, trans: str) -> Any:
        system = self._system.mapped(np.conj) if trans == "H" else self._system
        return _solution(SOLVE, system, rhs, x, trans != "N") if is_tracing() else x

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._original, name)
        if name.startswith("_") or name in ("shape", "nnz", "perm_c", "perm_r"):
            return found
        return unfollowed(answering(linalg.splu, found), (self,), {}, "only its solve is followed")


def _factoring(func: Function) -> None:
    @implements(func, always=True)
    def factor(A: Any, *args: Any, **kwargs: Any) -> Any:
        return Factors(func(operands(current(A)), *args, **kwargs), _system(A))


_factoring(linalg.splu)
_factoring(linalg.factorized)


@implements(linalg.SuperLU.solve)
def _solve_with_factors(lu: Any, rhs: Any, trans: str = "N") -> Any:
    """Factors from outside the run, or incomplete ones. Either way, solving is linear in the right-hand side."""
    if trans not in ("N", "T"):
        raise Unsupported
    return _FACTORED(asarray(rhs), lu=lu, trans=trans)


def _transposed_solve(g: Any, out: Any, rhs: Any, lu: Any, trans: str) -> Any:
    return _FACTORED(g, lu=lu, trans="T" if trans == "N" else "N")


_FACTORED = Op("SuperLU.solve", lambda rhs, lu, trans: lu.solve(rhs, trans), [_transposed_solve])


def _iterative(func: Function) -> None:
    @implements(func)
    def iterate(A: Any, b: Any, x0: Any = None, **options: Any) -> Any:
        system, rtol = _system(A), min(plain(options.get("rtol", 1e-5)), 1e-8)
        if options.get("shift"):
            raise Unsupported
        # The start and the preconditioner don't change the solution.
        x, info = untraced(func, *operands((current(A), b, x0)), **options)
        if info:
            why = "it stopped before it converged"
            return unfollowed(answering(func, (x, info)), (A, b, x0), options, why)

        def forward(values: Any, b: Any, pattern: Pattern, flipped: bool) -> Any:
            matrix = pattern.matrix(values.astype(np.result_type(values, float)))
            found, failed = func(matrix.T if flipped else matrix, b.astype(np.result_type(b, float)), rtol=rtol)
            return _direct(values, b, pattern, flipped) if failed else found

        return _solution(_solving(func.__name__, forward), system, b, x.copy()), info


for _name in ("cg", "cgs", "bicg", "bicgstab", "gmres", "lgmres", "gcrotmk", "minres", "qmr", "tfqmr"):
    _iterative(getattr(linalg, _name))


@implements(linalg.norm)
def norm(x: Any, ord: Any = None) -> Any:
    value = linalg.norm(operands(current(x)), ord)
    if ord not in (None, "fro"):
        raise Unsupported("only the Frobenius norm has a rule")
    return tie(np.linalg.norm(_system(x).values), value)


@implements(linalg.eigsh)
def eigsh(A: Any, k: int = 6, M: Any = None, *, return_eigenvectors: bool = True, **options: Any) -> Any:
    """An eigenvalue is its vector's Rayleigh quotient, which is stationary, so the vector may count as fixed."""
    systems, k = [_system(matrix) for matrix in (A, M) if matrix is not None], constant(k)
    a, m = operands(current((A, M)))
    result = untraced(linalg.eigsh, a, k, m, return_eigenvectors=return_eigenvectors, **options)
    values, vectors = result if return_eigenvectors else untraced(linalg.eigsh, a, k, m, **options)
    if not return_eigenvectors:
        values, vectors = result, vectors[:, np.argsort(values)[np.argsort(np.argsort(result))]]
    forms = [PRODUCT(each.values, vectors, pattern=each.pattern, flipped=False) for each in systems]
    forms = [np.real(np.sum(np.conj(vectors) * form, 0)) for form in forms]
    values = tie(right_to_order(forms[0] if M is None else forms[0] / forms[1], 1), values)
    if not return_eigenvectors:
        return values
    why = "only its eigenvalues are followed; use eigh on a dense matrix"
    return values, unfollowed(answering(linalg.eigsh, vectors), (A, M), {}, why)


def _doubles(x: Any) -> Any:
    return x.astype(np.result_type(x.dtype, float))


@implements(linalg.expm_multiply)
def expm_multiply(
    A: Any, B: Any, start: Any = None, stop: Any = None, num: Any = None, endpoint: Any = None, traceA: Any = None
) -> Any:
    """SciPy is called once only, since its estimate of a norm draws from NumPy's shared generator."""
    (A, B), num, endpoint = current((A, B)), constant(num), constant(endpoint)
    if not is_array(plain(B)):
        raise Unsupported("its rule needs an array for `B`")
    pattern, values = (None, A) if is_array(plain(A)) else _system(A)
    value = untraced(linalg.expm_multiply, *operands((A, B)), start, stop, num, endpoint, traceA)
    values, block = _doubles(values), _doubles(np.reshape(B, (len(B), -1)))
    try:
        with silenced():
            states = [ACTION(values if start is None else values * start, block, pattern=pattern)]
            if start is not None:
                step = values * ((stop - start) / (len(value) - (endpoint is None or bool(endpoint))))
                while len(states) < len(value):
                    states.append(ACTION(step, states[-1], pattern=pattern))
        return checked(np.reshape(np.stack(states), value.shape), value)
    except (Unsupported, OverflowError, ValueError):
        why = "SciPy's result is inaccurate or not finite here"
        return unfollowed(answering(linalg.expm_multiply, value), (A, B, start, stop), {}, why)
