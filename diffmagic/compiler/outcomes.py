"""A replay's numbers as `Gradients`, with what the eager run found; and whether the two agree."""

import math
from typing import Any

import numpy as np

from diffmagic.capture.state.parameters import Parameters
from diffmagic.core import device
from diffmagic.core.values import copied
from diffmagic.diagnose.analysis import squared_norms
from diffmagic.diagnose.careful import finite
from diffmagic.dispatch.whole import NotReplayable
from diffmagic.model.findings import merged
from diffmagic.model.results import Details, Gradients
from diffmagic.run.evaluate import finished


def require_plain(eager: Gradients) -> bool:
    """Refuses a run whose gradient needs a diagnosis each time. False if other values may do better."""
    if not finite([eager.value]) or any(finding.kind == "nonfinite" for finding in eager.findings):
        return False
    for finding in eager.findings:
        if finding.kind in ("escaped", "sampled", "kink") and finding.severity == "warning":
            raise NotReplayable(f"its gradient needs a diagnosis ({finding.kind})", finding._spans)
    return True


class Outcome:
    def __init__(self, eager: Gradients) -> None:
        self._findings = [finding for finding in eager.findings if finding.kind != "kink"]
        self._details, self._kind = eager._details, type(eager.value)

    def at(self, parameters: Parameters, values: dict[str, Any], value: Any, found: dict[str, Any]) -> Gradients | None:
        """None if these need a diagnosis."""
        size, *rest = squared_norms([value, *found.values()])
        sizes, known = dict(zip(found, rest, strict=True)), self._details
        findings = merged(self._findings, (), [name for name, size in sizes.items() if size]) if self._findings else []
        zero = {name for finding in findings if finding.kind == "zero" for name in finding.params}
        if not (math.isfinite(size) and all(math.isfinite(x) and (x or name in zero) for name, x in sizes.items())):
            return None
        values = {name: values[name] for name in known.values}
        entries = {name: _finished(found.get(name), leaf) for name, leaf in values.items()}
        if type(value) is not self._kind:  # --device has moved it
            value = device.transfer(value, device.MODULES.get(self._kind, np))
            value = value if self._kind in device.MODULES else self._kind(value[()])
        details = Details(values, parameters.tree, known.skipped, known.title, units=known.units)
        return Gradients(entries, copied(value), findings, details)


def _finished(g: Any, value: Any) -> Any:
    if type(value) is float and isinstance(g, float):
        return float(g)
    if type(g) is np.ndarray is type(value) and g.dtype.kind == "f" and g.dtype == value.dtype:
        return g if device.owner(g).nbytes == g.nbytes else g.copy("K")
    return finished(np.conj(g) if np.iscomplexobj(g) else g, value)


def nudged(values: dict[str, Any], eps: float) -> dict[str, Any]:
    """Each entry moved by a few roundings, up or down."""
    rng, moved = np.random.default_rng(0), dict(values)
    for name, value in values.items():
        if np.result_type(value).kind in "fc":
            factor = 1 + 4 * eps * rng.choice([-1.0, 1.0], np.shape(value))
            moved[name] = value * device.module_of(value).asarray(factor)
    return moved


def agree(got: Gradients, want: Gradients, eps: float, nearby: Gradients | None = None) -> bool:
    """Up to rounding. A gradient that cancels, as at an optimum, has the rounding of its terms.

    `nearby` is the replay at `nudged` values. It shows how much an ill-conditioned program magnifies roundings.
    """

    def size(x: Any) -> float:
        return 0.0 if x is None else float(np.max(np.abs(device.to_host(x)), initial=0))

    def apart(a: Any, b: Any) -> float:
        return size(np.multiply(device.to_host(a), 1.0) - device.to_host(b))

    def close(a: Any, b: Any, other: Any, terms: float) -> bool:
        if a is None or b is None:
            return a is b
        magnified = min(10 * apart(a, other), eps**0.25 * size(b))
        return apart(a, b) <= max(eps**0.4 * size(b), magnified) + eps**0.7 * (terms + 1)

    nearby = got if nearby is None else nearby
    loss, largest = size(want.value), max(map(size, want._entries.values()), default=0)
    return close(got.value, want.value, nearby.value, 0) and all(
        close(
            got._entries[name],
            want._entries[name],
            nearby._entries[name],
            largest + loss / (size(want._details.values[name]) or 1),
        )
        for name in want
    )
