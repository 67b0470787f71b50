"""The ways in which SciPy's minimisers are given limits: pairs, dicts and objects, any of which may be traced."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import optimize

from diffmagic.adapters.sparse.matrices import current, is_sparse
from diffmagic.core.adoption import Proxy, adopt
from diffmagic.core.nests import nested_map, plain
from diffmagic.core.op import Unsupported, asarray
from diffmagic.dispatch.effects import any_active, known_memory, steps_in, untraced
from diffmagic.dispatch.formulas import tie
from diffmagic.dispatch.registry import implements
from diffmagic.dispatch.routing import callback
from diffmagic.solvers.callbacks import Solve, handed_over
from diffmagic.solvers.minima import Constraint

_OBJECTS = (optimize.Bounds, optimize.LinearConstraint, optimize.NonlinearConstraint)


class Limits(Proxy):
    """One of SciPy's objects for bounds or constraints, with the traced forms of its attributes."""

    _held: dict[str, Any]

    def __init__(self, original: Any, **held: Any) -> None:
        vars(self).update(_original=original, _held=held)

    def _parts(self) -> Any:
        return self._held

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_held" not in vars(self):
            raise AttributeError(name)
        if name == "residual" and hasattr(self._original, name):
            return self._residual
        return self._held[name] if name in self._held else getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, plain(value))
        self._held[name] = value

    def _residual(self, x: Any) -> Any:
        items = asarray(x) if isinstance(self, optimize.Bounds) else self.A @ asarray(x)
        return items - self.lb, self.ub - items


def _kept(given: Any, value: Any) -> Any:
    """The attribute `value` that SciPy made of an argument. It is a view if SciPy kept the caller's array."""
    if not any_active(given):
        return adopt(value)
    given = asarray(given)
    formula = np.broadcast_to(given, value.shape)
    return formula if np.may_share_memory(plain(given), value) else tie(formula, value)


@implements(optimize.Bounds)
def bounds(lb: Any = -np.inf, ub: Any = np.inf, keep_feasible: Any = False) -> Any:
    made = untraced(optimize.Bounds, lb, ub, keep_feasible)
    return Limits(made, lb=_kept(lb, made.lb), ub=_kept(ub, made.ub))


@implements(optimize.LinearConstraint)
def linear_constraint(A: Any, lb: Any = -np.inf, ub: Any = np.inf, keep_feasible: Any = False) -> Any:
    made = untraced(optimize.LinearConstraint, A, lb, ub, keep_feasible)
    A = current(A)
    return Limits(made, A=A if is_sparse(A) else _kept(A, made.A), lb=_kept(lb, made.lb), ub=_kept(ub, made.ub))


@implements(optimize.NonlinearConstraint, always=True)  # its function may read a parameter
def nonlinear_constraint(fun: Any, lb: Any, ub: Any, *args: Any, **kwargs: Any) -> Any:
    return Limits(untraced(optimize.NonlinearConstraint, fun, lb, ub, *args, **kwargs), lb=lb, ub=ub)


def _attribute(holder: Any, name: str) -> Any:
    """An object from before the run may share its arrays with it."""
    return nested_map(lambda item: adopt(item) if known_memory(item) else item, getattr(holder, name))


def _plain_object(solve: Solve, holder: Any) -> Any:
    """A copy for SciPy. What moves in the object is noted."""
    made = copy.copy(plain(holder))
    solve.sources += steps_in(current([_attribute(holder, name) for name in ("A", "lb", "ub") if name in vars(made)]))
    solve.moving = solve.moving or bool(solve.sources)
    vars(made).update({name: _plain_part(solve, name, part) for name, part in vars(made).items()})
    return made


def _plain_part(solve: Solve, name: str, part: Any) -> Any:
    return solve.watched(part) if name == "fun" else handed_over(part)


def plain_bounds(solve: Solve, value: Any) -> Any:
    return _plain_object(solve, value) if isinstance(value, optimize.Bounds) else handed_over(value)


def plain_constraints(solve: Solve, value: Any) -> Any:
    def convert(each: Any) -> Any:
        if isinstance(each, dict):
            return {name: _plain_part(solve, name, part) for name, part in each.items()}
        return _plain_object(solve, each) if isinstance(each, _OBJECTS) else each

    several = isinstance(value, Iterable) and not isinstance(value, dict)
    given = solve.given["constraints"] = list(value) if several else [] if value is None else [value]
    solve.given["constraint functions"] = [getattr(each, "fun", None) for each in given]  # the state they reach is kept
    solve.sources += steps_in(given)
    solve.moving = solve.moving or bool(solve.sources)
    return list(map(convert, given)) if several else convert(value)


def matrix(a: Any) -> Any:
    """A dense or sparse matrix, ready for `@`."""
    a = current(a)
    if not is_sparse(a) and hasattr(type(plain(a)), "matvec"):
        raise Unsupported("only a matrix is followed, not a LinearOperator")
    return a if is_sparse(a) else np.atleast_2d(asarray(a))


def constraint(given: Any) -> Constraint:
    if isinstance(given, optimize.LinearConstraint):
        a = matrix(_attribute(given, "A"))
        return Constraint(lambda x: a @ x, *sides(given))
    if isinstance(given, optimize.NonlinearConstraint):
        func, args, limits = given.fun, (), sides(given)
    else:
        func, args, limits = given["fun"], given.get("args", ()), (0, 0 if given["type"].lower() == "eq" else np.inf)
    call = callback(func)
    return Constraint(lambda x: asarray(call(x, *args)), *limits)


def sides(given: Any) -> tuple[Any, Any]:
    """Limits given as all the lower ones and all the upper ones."""
    if isinstance(given, _OBJECTS):
        return _attribute(given, "lb"), _attribute(given, "ub")
    return given[0], given[1]


def _numbers(nest: Any) -> Any:
    if type(nest) is np.ndarray and nest.dtype == object:
        nest = nest.tolist()
    return [_numbers(part) for part in nest] if isinstance(nest, list | tuple) else np.nan if nest is None else nest


def pairs(given: Any) -> tuple[Any, Any]:
    """Bounds given as a pair for each unknown, or one for all. None stands for no bound."""
    if given is None:
        return -np.inf, np.inf
    if isinstance(given, optimize.Bounds):
        return sides(given)
    table = np.reshape(asarray(_numbers(given)), (-1, 2))
    table = np.where(np.isnan(plain(table)), [-np.inf, np.inf], table)
    return table[:, 0], table[:, 1]
