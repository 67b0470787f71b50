"""One call of an ODE's function for many points, with a column for each, where that gives what separate calls would.

Most such functions are formulas that broadcast, though nobody wrote them to. Equal values don't prove it: at a = 0,
`a * np.sum(y)` has the right values and the wrong derivatives. So the call must take no decision, even by the time, and
no column may depend on another.
"""

from typing import Any

import numpy as np

from diffmagic.core.nests import plain
from diffmagic.core.op import COPY, Unsupported, fresh, is_live
from diffmagic.core.tape import open_tape, using
from diffmagic.dispatch.effects import Function
from diffmagic.model.findings import DiffmagicError
from diffmagic.solvers.implicit import input_adjoints, linearise
from diffmagic.solvers.jacobians import Blocks, Pattern, full_jacobians
from diffmagic.solvers.stages import slopes_at
from diffmagic.solvers.stretches import is_formula

_ROUNDING = 1e-10
# Beyond these, the arithmetic outweighs the cost of tracing each call.
_MOST_DENSE, _MOST_UNKNOWNS, _MOST_SEEDS = 24, 400, 12
_MOST_ENTRIES = 2**22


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


def may_broadcast(f: Function, t: float, y0: Any) -> bool:
    """A trial on a few columns. Only a formula is given them, since compiled code may rely on its arguments' sizes."""
    y = plain(y0)
    if type(y) is not np.ndarray or y.dtype != float or len(y) > _MOST_UNKNOWNS:
        return False
    if not (is_live(y0) or is_live(slopes_at(f, [t], COPY(y0)[None]))):  # then `f` need not accept a moving state
        return False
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
        _pattern(f, times[:1], states[:, :1])
    except (Unsupported, ArithmeticError, ValueError):
        return False
    return True


def _pattern(f: Function, times: Any, states: Any) -> Pattern:
    if len(states) <= _MOST_DENSE:
        return Pattern(np.ones((len(states), len(states)), bool))
    _, full = full_jacobians(lambda rows: np.transpose(column_slopes(f, times, np.transpose(rows))), states.T)
    pattern = Pattern(full.any(axis=0) | np.eye(len(states), dtype=bool))
    if len(pattern.seeds) > _MOST_SEEDS:
        raise Unsupported("its Jacobian is large and dense")
    return pattern


def linearise_columns(f: Function, times: Any, states: Any, known: Any) -> tuple[Any, Blocks]:
    """The traced slopes at constant points, and their Jacobians. `known` has the slopes that separate calls gave."""
    size, chosen = len(states), [1, len(times) // 2, len(times) - 1]
    pattern = _pattern(f, times[chosen], states[:, chosen])
    if len(pattern.seeds) * states.size > _MOST_ENTRIES:
        raise Unsupported("its Jacobians are too large")
    start = open_tape().size
    slopes, found = _traced(f, times, states, pattern.seeds)
    blocks = pattern.blocks(found)
    if blocks is None or not np.all(np.isfinite(found)):
        raise Unsupported("its Jacobians are irregular")
    terms = np.zeros(size)  # a slope may be a small difference of these
    np.add.at(terms, blocks.rows, np.max(abs(blocks.entries.T * states[blocks.columns]), axis=1))
    if not _agree(plain(slopes), known, terms[:, None]):
        raise Unsupported("its function gives other values for arrays")

    # The function may still go by its arguments' shapes, so some separate calls must move with the same inputs.
    seed = np.zeros(states.shape)
    seed[:, chosen] = 2 + np.cos(np.arange(3 * size)).reshape(size, 3)
    together, start = input_adjoints(start, [(slopes, seed)]), open_tape().size
    alone = slopes_at(f, times[chosen].tolist(), fresh(states.T[chosen]))
    apart = input_adjoints(start, [(alone, seed.T[chosen])])
    if together.keys() != apart.keys() or not all(_agree(together[step], apart[step]) for step in apart):
        raise Unsupported("its function has other derivatives for arrays")
    return slopes, blocks


def _traced(f: Function, times: Any, states: Any, seeds: Any) -> tuple[Any, Any]:
    """The slopes, and `seeds` times their Jacobians. The times are traced too, to show what is done to them."""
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
