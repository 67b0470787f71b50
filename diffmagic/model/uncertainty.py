"""What `%%uncertainty` gives back, as plain data."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from diffmagic.model.findings import Finding
from diffmagic.model.results import Shown, draw


class Output(NamedTuple):
    """One number or array of a result. `span` is its place in the flattened result, and `index` a Series' labels."""

    name: str
    span: slice
    shape: tuple[int, ...]
    index: Any = None
    unit: Any = None

    def entry(self, at: int) -> str:
        """The name of an entry, counted from this output's first."""
        if self.index is not None:
            return f"{self.name}[{self.index[at]}]"
        return f"{self.name}[{', '.join(map(str, np.unravel_index(at, self.shape)))}]" if self.shape else self.name


class Sampled(NamedTuple):
    """The mean and the standard deviation of the flattened result over some random runs."""

    runs: int
    mean: np.ndarray
    deviation: np.ndarray


@dataclass
class Budget:
    """The flattened result with its errors, and where they come from."""

    outputs: list[Output]
    value: np.ndarray
    stderr: np.ndarray
    factor: np.ndarray  # times its transpose, the covariance
    shares: dict[str, np.ndarray]
    inputs: dict[str, tuple[Any, Any]]  # each one's value and standard uncertainty
    incomplete: Sequence[str] = ()  # the inputs whose effect is not all in the errors
    sampled: Sampled | None = None
    rerun: Sequence[str] = ()

    def pooled_shares(self, span: slice) -> dict[str, float]:
        """The shares of the summed variance of some entries. Those without a finite error are left out."""
        errors = self.stderr[span]
        known = np.isfinite(errors)
        if not known.any():
            return dict.fromkeys(self.shares, np.nan)
        weights = (errors[known] / errors[known].max()) ** 2 if errors[known].any() else np.ones(known.sum())
        return {name: float(share[span][known] @ weights / weights.sum()) for name, share in self.shares.items()}


@dataclass(repr=False, eq=False)
class Uncertainty(Shown):
    """The outcome of `%%uncertainty`.

    `value` and `stderr` have the result's structure. So has `shares[path]`, the fraction of the variance that comes
    from an input. With correlated inputs, `shares["correlations"]` is the rest, which may be negative. An input
    whose effect is not all in the errors has the share NaN.
    """

    value: Any
    stderr: Any
    shares: dict[str, Any]
    findings: tuple[Finding, ...]
    _budget: Budget

    @functools.cached_property
    def covariance(self) -> np.ndarray:
        """The matrix over the flattened result: its parts in order, each in C order. It is made at the first use."""
        factor, stderr = self._budget.factor, self._budget.stderr
        with np.errstate(all="ignore"):
            matrix: np.ndarray = factor @ factor.T
        unknown = np.flatnonzero(~np.isfinite(stderr))
        matrix[unknown, :] = matrix[:, unknown] = np.nan
        matrix[unknown, unknown] = stderr[unknown]
        return matrix

    def plot(self) -> Any:
        """Draw a band for each array, and the inputs' shares for each number. Returns the Matplotlib figure."""
        return draw(self)
