"""Cells that can be fitted, but are probably not what was meant. The last steps of a run show it."""

from collections.abc import Iterator

import numpy as np

from diffmagic.core.tape import Step
from diffmagic.diagnose.recompute import filled
from diffmagic.model.findings import Finding
from diffmagic.run.objective import Objective

_TOTALS, _SCALINGS = ("sum", "mean"), ("multiply", "divide")
_PASSING = ("absolute", "sqrt", "copy", "negative")
_LONGEST = 12


def suspects(objective: Objective, errors: bool) -> list[Finding]:
    with objective.run() as run:
        chain = list(_last_steps(run.step))
        kinds, found = [kind for kind, _ in chain], []

        def suspect(step: Step, message: str, label: str, hint: str) -> None:
            found.append(Finding("suspect", "warning", (), message, hint, label, step.spans()))

        if "difference" in kinds and (shapes := _column_and_row(last := chain[-1][1])):
            suspect(
                last,
                "the residuals pair every prediction with every reading",
                f"shapes {shapes[0]} and {shapes[1]} broadcast to {last.like[0]}",
                "give both the same shape, with .ravel() on the column",
            )
        if np.size(run.value()) > 1:
            if [kind for kind in kinds if kind != "scaling"] == ["square", "difference"]:
                suspect(
                    chain[kinds.index("square")][1],
                    "the residuals are squares already, so the fit minimises fourth powers",
                    "an array is taken as residuals, and the fit squares them",
                    "drop the square, or put np.sum around it",
                )
        elif errors and kinds[:3] == ["total", "scaling", "square"] and kinds[-1] == "difference":
            label = "the errors hold if the squares are divided by 2 * sigma**2; for a χ², halve it"
            message, hint = "the loss is taken for a negative log-likelihood", "or fit the residuals with --noise SIGMA"
            found.append(Finding("suspect", "note", (), message, hint, label, chain[1][1].spans()))
        elif errors and kinds[:2] == ["total", "square"] and kinds[-1] == "difference":
            suspect(
                chain[0][1],
                "the standard errors are off by a factor, since this loss is no negative log-likelihood",
                "a plain sum or mean of squares; a χ² needs halving",
                "end the cell in the residuals themselves and drop --errors; add --noise SIGMA if you know their noise",
            )
    return found


def _last_steps(step: Step | None) -> Iterator[tuple[str, Step]]:
    """From the result back to a difference, as long as one value leads there."""
    for _ in range(_LONGEST):
        if step is None or not step.live:
            return
        name, moving = step.op.name, [parent for parent in step.parents if parent is not None and parent.live]
        if name == "subtract":
            yield "difference", step
            return
        if len(set(moving)) != 1:
            return
        if name in ("matmul", "dot", "vdot") and len(moving) == 2 and not step.like[0]:
            yield from (("total", step), ("square", step))
        elif name == "square" or (name == "multiply" and len(moving) == 2) or (name == "power" and _is_two(step)):
            yield "square", step
        elif name in _TOTALS + _SCALINGS + _PASSING:
            yield "total" if name in _TOTALS else "scaling" if name in _SCALINGS else name, step
        else:
            return
        step = moving[0]


def _is_two(step: Step) -> bool:
    return step.parent(1) < 0 and np.isscalar(step.args[1]) and step.args[1] == 2


def _column_and_row(step: Step) -> list[tuple[int, ...]] | None:
    shape = step.like[0]
    if len(shape) != 2 or shape[0] != shape[1] or shape[0] < 3 or all(x is not None and x.live for x in step.parents):
        return None
    for _ in filled(step.tape, step.index, step.index + 1):
        shapes = [np.shape(arg) for arg in step.tape.step(step.index).args[:2]]
        return shapes if set(shapes) == {shape[:1], (shape[0], 1)} else None
    return None
