"""One call of an ODE's function for many points, with a column for each, where that gives what separate calls would.

Most such functions are formulas that broadcast, though nobody wrote them to. Equal values don't prove it: at a = 0,
`a * np.sum(y)` has the right values and the wrong derivatives. So the call must take no decision, even by the time, and
no column may depend on another.
"""

from typing import Any

import numpy as np

from diffmagic.core.nests import plain
from diffmagic.core.op import COPY, Unsupported, fresh
from diffmagic.core.tape import open_tape, using
from diffmagic.dispatch.effects import Function
from diffmagic.model.findings import DiffmagicError
from diffmagic.solvers.implicit import input_adjoints, linearise
from diffmagic.solvers.stages import slopes_at
from diffmagic.solvers.stretches import is_formula

_ROUNDING = 1e-10


def column_slopes(f: Function, times: Any, states: Any) -> Any:
    """A column of slopes for each time, and column of `states`."""
    try:
        found, slopes = f(COPY(times), COPY(states)), fresh(np.zeros(states.shape))
        if type(found) in (list, tuple) and len(found) == len(states):
            for i, row in enumerate(found):
                slopes[i] = row
        else:
            slopes[...] = found
    except DiffmagicError:
        raise
    except Exception as error:  # it was never promised arrays
        raise Unsupported("its function takes one point at a time") from error
    return slopes


def may_broadcast(f: Function, t: float, y: Any) -> bool:
    """A trial on a few columns. Only a formula is given them, since compiled code may rely on its arguments' sizes."""
    tape, count = open_tape(), 5 if len(y) == 7 else 7  # unlike the state's length, so that a wrong axis fails
    start, times, states = tape.size, np.full(count, t), np.repeat(y[:, None], count, 1)
    try:
        one, _ = linearise(lambda state: slopes_at(f, [t], state), y[None], np.zeros((0, len(y))))
        if not is_formula(start):
            return False
        with using(None):
            if not _agree(column_slopes(f, times, states), plain(one).T):
                return False
        _traced(f, times, states, np.zeros((0, len(y))))
    except (Unsupported, ArithmeticError, ValueError):
        return False
    return True


def linearise_columns(f: Function, times: Any, states: Any, known: Any) -> tuple[Any, Any]:
    """The traced slopes at constant points, and the Jacobians by row, column and point. `known` has the plain ones."""
    size, start = len(states), open_tape().size
    slopes, jacobians = _traced(f, times, states, np.eye(size))
    terms = np.sum(abs(jacobians * states), axis=1)  # a slope may be a small difference of these
    if not (np.all(np.isfinite(terms)) and _agree(plain(slopes), known, np.max(terms, axis=1, keepdims=True))):
        raise Unsupported("its function gives other values for arrays")

    # The function may still go by its arguments' shapes, so some separate calls must move with the same inputs.
    chosen, seed = [1, len(times) // 2, len(times) - 1], np.zeros(states.shape)
    seed[:, chosen] = 2 + np.cos(np.arange(3 * size)).reshape(size, 3)
    together, start = input_adjoints(start, [(slopes, seed)]), open_tape().size
    alone = slopes_at(f, times[chosen].tolist(), fresh(states.T[chosen]))
    apart = input_adjoints(start, [(alone, seed.T[chosen])])
    if together.keys() != apart.keys() or not all(_agree(together[step], apart[step]) for step in apart):
        raise Unsupported("its function has other derivatives for arrays")
    return slopes, jacobians


def _traced(f: Function, times: Any, states: Any, seeds: Any) -> tuple[Any, Any]:
    """The slopes, and `seeds` times their Jacobians. The times are traced too, so that all that is done to them shows."""
    start, count = open_tape().size, len(times)
    stain = np.zeros(states.shape)
    stain[:, count // 2] = np.nan  # it reaches whatever this column depends on, even through a factor of zero
    weights = np.vstack([np.repeat(seeds, count, 1), stain.ravel()])
    slopes, found = linearise(lambda x: column_slopes(f, x[-1], x[:-1]), np.vstack([states, times]), weights)
    found = found.reshape(len(weights), -1, count)
    if not is_formula(start) or np.any(np.delete(found[-1], count // 2, 1)):
        raise Unsupported("its function mixes the columns")
    return slopes, found[:-1, :-1]


def _agree(found: Any, known: Any, size: Any = 0) -> bool:
    largest = np.max(np.abs(known), axis=-1 if np.ndim(known) else None, keepdims=True, initial=0)
    return bool(np.all(np.abs(found - known) <= _ROUNDING * (largest + size)))
