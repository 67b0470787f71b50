"""`--check`: comparing gradients with finite differences of the untraced cell."""

from typing import Any

import numpy as np

from diffmagic.capture.state.assign import Assignment
from diffmagic.core import device
from diffmagic.core.forms import Value
from diffmagic.core.randomness import Tally
from diffmagic.model.findings import Finding, listed
from diffmagic.model.results import Gradients
from diffmagic.run.flattening import Flattening
from diffmagic.run.objective import Objective
from diffmagic.run.repeats import Start
from diffmagic.run.widely import Point, missed_slope

_MOST_ENTRIES = 6  # a larger leaf is checked along random directions
_DIRECTIONS = 3
_EXPLAINED = ("escaped", "nonfinite", "upstream", "jump", "chaotic")  # finite differences have nothing to add to these


def checked(objective: Objective, as_jacobian: bool) -> Gradients:
    """The gradients of a real run, with a finding for each that finite differences don't confirm."""
    with objective.exclusive():
        start, draws = Start(objective.cell), Tally.on_device
        objective.checking = True
        gradients = objective.gradients(real=True, as_jacobian=as_jacobian)
        if start.snapshot.iterators:
            findings = [
                _unrepeatable(
                    gradients, f"it reads a {type(start.snapshot.iterators[0]).__name__}, which can't be rewound"
                )
            ]
        else:
            drew, uses = Tally.on_device > draws, Tally.substituted
            with start.revisited():
                check = _Check(objective, start, gradients)
                again = check.loss({})
                if Tally.substituted > uses:  # the real run's numbers can't be drawn again, so check at others
                    check, drew = _Check(objective, start, objective.gradients(as_jacobian=as_jacobian)), True
                    check.gradients._details.checked = gradients._details.checked
                    start.rewind()
                findings = check.findings(again)
                findings += [] if drew else _on_host(objective, start, gradients, as_jacobian)
    return gradients._with(findings)


def _unrepeatable(gradients: Gradients, why: str) -> Finding:
    hint = "seed the generators that the cell creates, and keep clocks, files and iterators out of the loss"
    return Finding(
        "mismatch", "warning", tuple(gradients), "the cell isn't repeatable, so it can't be checked", hint, why
    )


class _Check:
    def __init__(self, objective: Objective, start: Start, gradients: Gradients) -> None:
        self.objective, self.start, self.gradients = objective, start, gradients
        self.value = np.asarray(device.to_host(gradients.value), float)
        kinds = [np.result_type(x) for x in (gradients.value, *gradients._details.values.values())]
        self.eps = max(np.finfo(kind if kind.kind in "fc" else float).eps for kind in kinds)

    def loss(self, values: dict[str, Any]) -> np.ndarray:
        assignment = Assignment(self.objective.cell, self.objective.parameters())
        try:
            assignment.set(values)
            return np.array(device.to_host(self.objective.untraced()), float)
        finally:
            assignment.undo()
            self.start.rewind()

    def findings(self, again: np.ndarray) -> list[Finding]:
        """`again` is the loss of a second run."""
        if again.shape != self.value.shape or not np.allclose(again, self.value, self.eps**0.6, 0, equal_nan=True):
            why = f"its value was {np.ravel(self.value)[0]:.9g}, and {np.ravel(again)[0]:.9g} in a second run"
            return [_unrepeatable(self.gradients, why)]
        found = []
        faults = [f for f in self.gradients.findings if f.severity == "warning"]
        known = {name for f in faults if f.kind in _EXPLAINED for name in f.params}
        doubted = {name for f in faults if f.kind in ("kink", "sampled") for name in f.params}
        for name, value in self.gradients._details.values.items():
            if (
                name not in known
                and self.gradients[name] is not None
                and np.size(value)
                and (fault := self.compare(name, value))
            ):
                hint = (
                    "if the loss has a jump or a corner at these values, check at others; if it calls a solver, "
                    "tighten the tolerances; otherwise put diffmagic.showgrad(...) around values to see where the "
                    "gradient goes astray, and look at custom rules and stop_gradient first"
                )
                found.append(
                    Finding("mismatch", "warning", (name,), f"the gradient for {name} is not confirmed", hint, fault)
                )
            elif name in doubted:
                self.gradients._details.checked.pop(name, None)
            elif name in self.gradients._details.checked:
                found += self.widely(name, value)
        return found

    def widely(self, name: str, value: Any) -> list[Finding]:
        """Along one direction, if the parameter moves a decision."""
        objective, deciding, layout = self.objective, self.gradients._details.deciding, Flattening({name: value})
        if (deciding is not None and name not in deciding) or np.result_type(value).kind not in "fc":
            return []
        x, rng = layout.join({name: value}), np.random.default_rng(0)
        way = np.where(x == 0, np.max(abs(x)) or 0.1, abs(x)) * (rng.uniform(0.5, 1.5, x.size) if x.size > 1 else 1)
        weights, shape = rng.uniform(1, 2, self.value.size) if self.value.size > 1 else np.ones(1), self.value.shape

        def look(at: float) -> Point | None:
            try:
                found = objective.gradients_at(objective.parameters(), layout.split(x + at * way), self.value.size > 1)
                slopes = np.ravel(layout.join(found, shape * (self.value.size > 1)) @ way)
                point = Point(at, float(weights @ np.ravel(device.to_host(found.value))), float(weights @ slopes))
            except Exception:
                return None
            finally:
                self.start.rewind()
            return point if np.isfinite(point).all() else None

        if (missed := missed_slope(look, self.eps)) is None:
            return []
        del self.gradients._details.checked[name]
        want, got = (slope / (way[0] if x.size == 1 else 1) for slope in missed)
        label = f"over a wide step the loss has a slope of {want:.3g}, where the gradient gives {got:.3g}"
        hint = (
            "a branch makes the loss jump, and the gradient is the slope between the jumps: for their trend add "
            "--estimator smooth; if the branch is an event in time, find its exact moment, as solve_ivp's events do"
        )
        return [Finding("jump", "warning", (name,), f"the gradient for {name} is incomplete", hint, label)]

    def compare(self, name: str, value: Any) -> str | None:
        layout = Flattening({name: value})
        x = layout.join({name: value})
        gradient = self.gradients._entries[name]
        leading = np.shape(gradient)[: np.ndim(gradient) - np.ndim(value)]
        slopes = layout.join(self.gradients, leading)
        rng, worst = np.random.default_rng(0), 0.0
        ways = np.eye(x.size) if x.size <= _MOST_ENTRIES else rng.standard_normal((_DIRECTIONS, x.size))
        for way in ways:
            got = np.reshape(slopes @ way, self.value.shape)
            size = np.max(abs(x * way)) / np.max(abs(way)) or 1.0
            best, seen = np.inf, None
            for step in self.eps ** (1 / 3) * np.array([size, max(size, 1.0), size / 100, size * 30]):
                try:
                    ahead, behind = (self.loss(layout.split(x + sign * step * way)) for sign in (1, -1))
                except Exception as error:
                    seen = seen or f"the cell fails at nearby values: {type(error).__name__}: {error}"
                    continue
                want = (ahead - behind) / (2 * step)
                rounding = 10 * self.eps * np.max(abs(self.value), initial=0) / step
                scale = max(np.max(abs(want), initial=0), np.max(abs(got), initial=0)) + rounding / self.eps**0.3
                difference = np.max(abs(got - want), initial=0) / scale if scale else 0.0
                if difference < best or (np.isnan(difference) and seen is None):
                    at = np.argmax(abs(got - want))
                    best, seen = (
                        min(best, difference),
                        f"a slope of {got.flat[at]:.6g}, where finite differences give {want.flat[at]:.6g}",
                    )
                if best < self.eps**0.3:
                    break
            else:
                return seen
            worst = max(worst, best)
        self.gradients._details.checked[name] = worst
        return None


def _on_host(objective: Objective, start: Start, gradients: Gradients, as_jacobian: bool) -> list[Finding]:
    """If the run used a GPU, compare it with one on the CPU."""
    if objective.device != "gpu" and device.module_of(*gradients._details.values.values()) is np:
        return []
    before, objective.device = objective.device, "cpu"
    try:
        start.rewind()
        host = objective.gradients(as_jacobian=as_jacobian)
    finally:
        objective.device = before

    def differs(a: Value, b: Value) -> bool:
        if a is None or b is None:
            return a is not b
        a, b = np.asarray(device.to_host(a)), np.asarray(device.to_host(b))
        return not np.allclose(a, b, 0, np.finfo(a.dtype).eps ** 0.4 * np.max(abs(b), initial=0), equal_nan=True)

    names = tuple(name for name in gradients if differs(gradients[name], host.get(name)))
    message = f"the gradient for {listed(names)} differs between the GPU and the CPU"
    hint = "look for a matrix that is singular or not positive definite"
    return [Finding("mismatch", "warning", names, message, hint)] if names else []
