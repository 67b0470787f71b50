"""A fit of a Python function, with no notebook."""

import copy
import keyword
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from diffmagic.capture.programs import Cell
from diffmagic.compiler.replayed import Replayed, available
from diffmagic.core.positions import PACKAGE
from diffmagic.model import paths
from diffmagic.model.findings import DiffmagicError, warn
from diffmagic.model.results import Fit
from diffmagic.run.objective import Objective


def fit(
    f: Callable[[Any], Any],
    start: Any,
    *,
    method: str | None = None,
    steps: int | None = None,
    lr: float | None = None,
    maximize: bool = False,
    errors: bool = False,
    bounds: Mapping[str, tuple[Any, Any]] | None = None,
    noise: Any = None,
    robust: str | None = None,
    subject_to: str | Sequence[str] = (),
    compile: bool | None = None,
    strict: bool = False,
) -> Fit:
    """Minimise `f(start)`, or the sum of its squares, as `%%fit` does. `start` is left alone.

    The paths in the result, in `bounds` and in `subject_to` are the keys of a dict, and otherwise begin with `params`.
    """
    from diffmagic.fitting.job import run_fit  # SciPy's optimisers are slow to import
    from diffmagic.fitting.plan import Plan
    from diffmagic.fitting.residuals import ROBUST

    for name, given, known in (("method", method, ("lbfgs", "adam", "lsq")), ("robust", robust, tuple(ROBUST))):
        if given is not None and given not in known:
            raise DiffmagicError(f"{name} must be one of {', '.join(known)}, not {given!r}.")
    if bounds is not None and not isinstance(bounds, Mapping):
        raise DiffmagicError('bounds goes by path, as in {"k": (0, None)}, or {"params": (lows, highs)} for an array.')
    constraints: Any = [subject_to] if isinstance(subject_to, str) or callable(subject_to) else subject_to
    if not all(isinstance(each, str) for each in constraints):
        raise DiffmagicError('subject_to takes comparisons as text, such as "a + k <= 1".')
    start = copy.deepcopy(start)
    named = type(start) is dict and all(map(_is_name, start))
    values = start if named else {"params": start}
    source = "_function({" + ", ".join(f"{key!r}: {key}" for key in values) + "})" if named else "_function(params)"
    cell = Cell(source, os.path.join(PACKAGE, source), {"np": np, **values, "_function": f})
    declared = [(name,) for name in values]
    replayed = compile or (compile is None and available())
    objective = Replayed(cell, declared, unasked=not compile) if replayed else Objective(cell, declared)
    ranges = [
        (paths.parse(path), -np.inf if low is None else low, np.inf if high is None else high)
        for path, (low, high) in (bounds or {}).items()
    ]
    plan = Plan(lambda _: None, method, steps, lr, maximize, errors, ranges, strict, noise, robust, constraints)
    found, interrupt = run_fit(objective, plan, lambda _: None)
    if interrupt is not None:
        raise interrupt
    found._announced = ()
    for finding in found.findings if strict else ():
        if finding.severity == "warning":
            raise DiffmagicError(finding)
    warn(found.findings)
    return found


def _is_name(key: object) -> bool:
    return isinstance(key, str) and key.isidentifier() and not keyword.iskeyword(key) and paths.identifier(key) == key
