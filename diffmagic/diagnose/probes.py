"""Gathering what `--lines` and `showgrad` saw."""

from typing import Any

import numpy as np

from diffmagic.core import device
from diffmagic.core.forms import Kind
from diffmagic.core.tape import Step
from diffmagic.model.results import Probe


class Probes:
    """Told the gradient at each mark by a backward pass. A later pass replaces what an earlier one told."""

    def __init__(self, events: list[Step]) -> None:
        self._marks = [step for step in events if step.op.kind is Kind.MARK]
        self._last = {step.args[1]: step for step in self._marks}
        self._norms: dict[Step, Any] = {}
        self._gradients: dict[Step, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._marks)

    def __call__(self, mark: Step, gradient: Any) -> None:
        if gradient is not None:
            self._norms[mark] = np.sqrt(np.sum(abs(gradient) ** 2))
            if self._last[mark.args[1]] == mark:
                self._gradients[mark] = gradient

    def collected(self) -> dict[Any, Probe]:
        norms = dict(zip(self._norms, device.fetch(list(self._norms.values())), strict=True))
        probes: dict[Any, Probe] = {}
        for mark in self._marks:
            label, watched = mark.args[1], mark.parents[0]
            probe = probes.setdefault(label, Probe(str(label)))
            probe.value, probe.gradient = mark.options, self._gradients.get(mark)
            probe.norms.append(norms.get(mark))
            probe.constant = probe.constant and watched is None
        return probes
