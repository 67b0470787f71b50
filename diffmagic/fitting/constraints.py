"""`--subject-to`: conditions as one function of the parameters, whose entries must be zero or below it."""

import ast
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffmagic.capture.programs import Cell
from diffmagic.capture.state.walk import Walk
from diffmagic.core import device
from diffmagic.fitting.problem import Problem
from diffmagic.fitting.residuals import blocks
from diffmagic.model.findings import DiffmagicError, Finding
from diffmagic.run.evaluate import as_result
from diffmagic.run.objective import Objective

_SIGNS = {ast.LtE: "<=", ast.Lt: "<=", ast.GtE: ">=", ast.Gt: ">=", ast.Eq: "=="}
CLOSE = 1e-6  # of a constraint's size


class _After(Cell):
    """An expression that may read the variables of a cell, which runs first."""

    def __init__(self, first: Cell, source: str) -> None:
        super().__init__(source, f"<--subject-to {source}>", first.namespace)
        self.first = first

    def walk(self, walk: Walk) -> None:
        self.first.walk(walk)
        super().walk(walk)

    def run(self, traced: bool) -> Any:
        self.first.run(traced)
        return super().run(traced)

    def shared(self) -> set[str]:
        return self.first.shared().union(self.names, self.first.names)


def _comparisons(text: str) -> list[tuple[str, str, str]]:
    try:
        node = ast.parse(text.strip(), mode="eval").body
    except SyntaxError:
        node = None
    if not isinstance(node, ast.Compare) or not all(type(op) in _SIGNS for op in node.ops):
        raise DiffmagicError(
            f'--subject-to needs a comparison with <=, >= or ==, such as "w.sum() == 1", not {text}. '
            "For several, repeat the flag."
        )
    pairs = itertools.pairwise(map(ast.unparse, [node.left, *node.comparators]))
    return [(a, _SIGNS[type(op)], b) for (a, b), op in zip(pairs, node.ops, strict=True)]


class Constraints:
    """`sizes` are those of the entries: how far each moves when the parameters move by their own size."""

    def __init__(self, problem: Problem, texts: Sequence[str]) -> None:
        own, self._problem = problem.objective, problem
        self._parts = [part for text in texts for part in _comparisons(text)]
        source = ", ".join(f"({b}) - ({a})" if sign == ">=" else f"({a}) - ({b})" for a, sign, b in self._parts)
        self._objective = Objective(_After(own.cell, f"({source},)"), own.declared, own.device)
        self._objective.cell.finish, self._objective.skipped = self._joined, own.skipped
        self._latest: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
        try:
            values, slopes = self.at(problem.x0)
        except DiffmagicError:
            raise
        except Exception as error:
            raise DiffmagicError(f"--subject-to can't be worked out: {type(error).__name__}: {error}") from None
        if not (np.isfinite(values).all() and np.isfinite(slopes).all()):
            raise DiffmagicError("A constraint of --subject-to, or its slope, is not finite at the starting values.")
        self._owners = np.repeat(np.arange(len(self._parts)), self._counts)
        self.equal = np.array([sign == "==" for _, sign, _ in self._parts])[self._owners]
        self.sizes = np.maximum(abs(slopes) @ problem.scales, abs(values))
        self.sizes[self.sizes == 0] = 1

    def _joined(self, sides: Any) -> Any:
        found = [np.concatenate([np.ravel(as_result(block)) for block in blocks(side)]) for side in sides]
        self._counts = list(map(len, found))
        return np.concatenate(found)

    def at(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The entries, and their Jacobian."""
        if self._latest is None or not np.array_equal(x, self._latest[0]):
            self._problem.move(x)
            found = self._objective.gradients(as_jacobian=True)
            self._problem.keep_findings(found)
            values = np.asarray(device.to_host(found.value), float)
            values = np.where(np.isneginf(values), -1e30, values)  # an infinite limit
            self._latest = x.copy(), values, self._problem.layout.join(found, values.shape)
        return self._latest[1:]

    def excess(self, x: np.ndarray) -> np.ndarray:
        """How far each entry is from being met, in its own size."""
        values = self.at(x)[0] / self.sizes
        return np.where(self.equal, abs(values), np.maximum(values, 0))

    def active(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self.equal | (self.at(x)[0] > -CLOSE * self.sizes))

    def curvature(self, multipliers: np.ndarray) -> np.ndarray:
        """What the constraints add to the Hessian of the Lagrangian, over all the parameters."""
        cell = self._objective.cell
        cell.finish = lambda sides: np.sum(self._joined(sides) * multipliers)
        try:
            return self._objective.second()[0]
        finally:
            cell.finish = self._joined

    def described(self, x: np.ndarray, multipliers: np.ndarray) -> list[tuple[str, ...]]:
        """For each constraint: its text, its least slack and its largest multiplier."""
        slack, rows = np.where(self.active(x) & (self.excess(x) <= CLOSE), 0, -self.at(x)[0]), list[tuple[str, ...]]()
        for number, part in enumerate(self._parts):
            own = self._owners == number
            if own.any():
                least = slack[own][np.argmax(abs(slack[own]) if part[1] == "==" else -slack[own])]
                largest = multipliers[own][np.argmax(abs(multipliers[own]))]
                rows.append((" ".join(part), f"{least + 0.0:.4g}", f"{largest + 0.0:.4g}"))
        return rows

    def unmet(self, x: np.ndarray) -> list[Finding]:
        excess = self.excess(x)
        if not excess.size or excess.max() <= CLOSE:
            return []
        worst = int(np.argmax(excess))
        label = f"{' '.join(self._parts[self._owners[worst]])} is off by {abs(self.at(x)[0][worst]):.3g}"
        hint = "see whether the constraints and --bounds leave any room; if they do, start at values that meet them"
        names = tuple(self._problem.layout.spans)
        return [Finding("unconverged", "warning", names, "the constraints could not be met", hint, label)]
