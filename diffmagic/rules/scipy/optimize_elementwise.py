"""Roots and minima of many separate problems at once, and the brackets that they start from."""

from typing import Any

import numpy as np
from scipy.optimize import elementwise

from diffmagic.core.forms import Kind
from diffmagic.core.op import COPY, Op, Unsupported, asarray
from diffmagic.dispatch.effects import Function, any_active
from diffmagic.dispatch.routing import callback
from diffmagic.rules.numpy.decompositions import guard
from diffmagic.solvers.callbacks import Solve, solver, spread
from diffmagic.solvers.implicit import gradient_of
from diffmagic.solvers.roots import follow_root

_FAILED = guard("an entry for which the solver failed")
_CHOSEN = Op("the search for a bracket", lambda end, value: np.copy(end)[()], kind=Kind.FLAT)


def _function(solve: Solve, shape: tuple[int, ...], entries: Any = ...) -> Function:
    """The callback for some entries. SciPy gives it arguments of the same shape as its points."""
    f, args = callback(solve["f"]), [np.broadcast_to(asarray(arg), shape)[entries] for arg in solve["args"] or ()]
    return lambda x: asarray(f(x, *args))


def _solutions(solve: Solve, result: Any, equation: Function) -> dict[str, Any]:
    """`equation(f, x)` is zero at each solution. The entries that have failed don't spoil the others."""
    shape, solved = np.shape(result.x), np.asarray(result.success)
    if not solved.any():
        _function(solve, shape)(np.copy(result.x))  # to learn what it reads
        raise Unsupported(f"it didn't converge: its status is {np.min(result.status, initial=0)}")
    f = _function(solve, shape, ... if solved.all() else solved)
    x = follow_root(lambda x: equation(f, x), result.x if solved.all() else result.x[solved], separate=True)
    found = {"x": x, "f_x": f(COPY(x))}
    if solved.all():
        return found
    failed = _function(solve, shape, ~solved)(result.bracket[0][~solved])
    places = np.reshape(np.argsort(np.argsort(~solved, None, "stable")), shape)
    return {name: _FAILED(np.concatenate([part, failed])[places], ~solved) for name, part in found.items()}


@solver(elementwise.find_root, "f", pack=spread)
def find_root(solve: Solve, result: Any) -> Any:
    return _solutions(solve, result, lambda f, x: f(x))


@solver(elementwise.find_minimum, "f", pack=spread)
def find_minimum(solve: Solve, result: Any) -> Any:
    return _solutions(solve, result, gradient_of)


@solver(elementwise.bracket_root, "f", pack=spread)
@solver(elementwise.bracket_minimum, "f", pack=spread)
def bracket(solve: Solve, result: Any) -> Any:
    """The function's values only choose among points that the other arguments fix."""
    f = _function(solve, np.shape(result.success))
    values = tuple(f(np.copy(end)) for end in result.bracket)
    if any_active([given for name, given in solve.given.items() if name not in ("f", "args")]):
        raise Unsupported("its rule doesn't cover how a bracket moves with its start")
    return {"bracket": tuple(map(_CHOSEN, result.bracket, values)), "f_bracket": values}
