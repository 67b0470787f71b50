"""Traced steps of explicit Runge-Kutta methods."""

from typing import Any

import numpy as np
from numpy.polynomial import polynomial
from scipy.integrate import DOP853, RK23, RK45

from diffmagic.core.nests import plain
from diffmagic.core.tape import using
from diffmagic.dispatch.effects import Function
from diffmagic.solvers.stages import TERMS, TimeStep, combination, put


class Method:
    """Weights of a method's slopes. Stage `last` is at the new state, and only the polynomial needs later ones."""

    def __init__(self, stages: Any, times: Any, last: int, errors: Any, powers: Any) -> None:
        self.times, self.last, self.count = times.tolist(), last, len(times)
        # A step's rows are its first state and its slopes, and its weights are `of_state + h * of_slopes`.
        self.of_slopes = np.pad(np.vstack([stages, stages[last], errors, powers]), ((0, 0), (1, 0)))
        self.of_state = np.zeros_like(self.of_slopes)
        self.of_state[[*range(self.count + 1), -TERMS], 0] = 1


def _eighth_order() -> Method:
    stages = np.zeros((16, 16))
    stages[:12, :12], stages[12, :12], stages[13:] = DOP853.A, DOP853.B, DOP853.A_EXTRA
    first, last = np.eye(16)[[0, 12]]
    factors = [stages[12], first - stages[12], 2 * stages[12] - first - last, *DOP853.D]
    powers = np.zeros((TERMS, 16))
    basis: Any = np.ones(1)
    for i, factor in enumerate(factors):  # they multiply x, x (1 - x), x^2 (1 - x) and so on
        basis = polynomial.polymul(basis, [1, -1] if i % 2 else [0, 1])
        powers[: len(basis)] += np.outer(basis, factor)
    errors = np.pad([DOP853.E5, DOP853.E3], ((0, 0), (0, 3)))
    return Method(stages, np.concatenate([DOP853.C, [1.0], DOP853.C_EXTRA]), 12, errors, powers)


def _lower_order(method: Any) -> Method:
    n = len(method.E)
    stages, powers = np.zeros((n, n)), np.zeros((TERMS, n))
    stages[:-1, : method.A.shape[1]], stages[-1, :-1] = method.A, method.B
    powers[1 : 1 + method.P.shape[1]] = method.P.T
    return Method(stages, np.append(method.C, 1.0), n - 1, [method.E, np.zeros(n)], powers)


METHODS = {"DOP853": _eighth_order(), "RK45": _lower_order(RK45), "RK23": _lower_order(RK23)}


def explicit_step(f: Function, t: float, h: float, before: TimeStep, method: Method, dense: bool) -> TimeStep:
    """The step that follows `before`. It has a polynomial only if it is `dense`."""
    weights = method.of_state + h * method.of_slopes
    carried = np.zeros((1 + method.count, before.ends.shape[1]))
    carried[0] = before.ends[0]
    if before.slope is not None:
        carried[1, before.slope] = 1
    rows = combination(carried, before.rows)
    size = plain(rows).shape[1]
    for i in range(before.slope is not None, method.count if dense else method.last + 1):
        put(rows, 1 + i, f(t + h * method.times[i], combination(weights[i], rows)), size)
    return TimeStep(rows, weights[method.count : -TERMS], 1 + method.last, weights[-TERMS:] if dense else None)


def plain_step(f: Function, t: float, h: float, before: TimeStep, method: Method) -> TimeStep:
    """The same untraced, and always with a polynomial."""
    weights = method.of_state + h * method.of_slopes
    rows = np.zeros((1 + method.count, before.rows.shape[1]))
    rows[0] = before.ends[0].dot(before.rows)
    with using(None):
        rows[1] = f(t, rows[0].copy()) if before.slope is None else before.rows[before.slope]
        for i in range(1, method.count):
            rows[1 + i] = f(t + h * method.times[i], weights[i].dot(rows))
    return TimeStep(rows, weights[method.count : -TERMS], 1 + method.last, weights[-TERMS:])
