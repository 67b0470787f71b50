"""After a smoothed fit: the parameters that need no smoothing are finished with their exact gradients."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from diffmagic.estimate import Smooth
from diffmagic.fitting import methods
from diffmagic.fitting.problem import Problem
from diffmagic.model.findings import listed
from diffmagic.run.objective import Objective
from diffmagic.run.variation import one_value, varies

_ROUNDS, _MOST_SEARCHED = 4, 20


def finish_exactly(problem: Problem, smooth: Smooth) -> list[str]:
    """Moves the best point, and returns any remark. Whole numbers stay as they are."""
    direct = Objective(smooth.cell, smooth.declared, smooth.device)
    problem.assignment.set(smooth.rounded(problem.layout.split(problem.best)))
    if varies(direct, one_value(direct)):
        return []
    try:
        with direct.differentiated(False, False) as (run, found):
            rough = {*run.analysis().graph.deciding(), *(leaf.name for leaf in run.parameters.leaves if leaf.whole)}
    except Exception:  # smoothing takes cells that can't be traced
        return []
    rough.update(name for finding in found.findings if finding.severity == "warning" for name in finding.params)
    free = [name for name in problem.layout.spans if name not in rough and found.get(name) is not None]
    if not free or len(free) == len(problem.layout.spans):
        return []
    others = [name for name in problem.layout.spans if name not in free and name not in (smooth.whole or ())]

    def improve(names: list[str], method: Callable[[Problem], object]) -> bool:
        part = Problem(direct, direct.parameters(), names, smooth.bounds, problem.sign, lambda _: None)
        method(part)
        part.move(part.best)
        problem.best = problem.best.copy()
        for name, span in part.layout.spans.items():
            problem.best[problem.layout.spans[name]] = part.best[span]
        return not np.array_equal(part.best, part.x0)

    for more in reversed(range(_ROUNDS)):
        improve(free, lambda part: methods.lbfgs(part, None))
        if not (more and others and improve(others, lambda part: _compass_search(part, smooth))):
            break
    return [f"{listed(free)} then took exact gradients, and the rest a short search, without smoothing"]


def _compass_search(problem: Problem, smooth: Smooth) -> None:
    """Smoothing moves an optimum by up to its width. This tries each entry at ever smaller shares of that."""
    widths = smooth.sigma or 0.1 * problem.scales
    least = problem.loss(problem.best)
    moves: Any = np.diag(widths * np.ones(problem.x0.size)) if problem.x0.size <= _MOST_SEARCHED else []
    for halvings, move, sign in itertools.product(range(10), moves, (1, -1)):
        x = np.clip(problem.best + sign * move / 2**halvings, problem.low, problem.high)
        if (loss := problem.loss(x)) < least:
            problem.best, least = x, loss
