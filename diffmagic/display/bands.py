"""The result of `%%uncertainty` as a Matplotlib figure: a band for an array, and bars for a number."""

import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.dates import ConciseDateFormatter

from diffmagic.display.blocks import drawn_axes, outline
from diffmagic.display.budgets import percent, to_its_error
from diffmagic.display.plots import _heat_map, _literal, _mark_not_finite, _panels
from diffmagic.display.summary import number, shortened
from diffmagic.model.uncertainty import Budget, Output, Uncertainty

_MOST_PANELS, _MOST_BARS, _MOST_POINTS = 12, 12, 2000


def figure(result: Uncertainty) -> Any:
    budget = result._budget
    outputs = [output for output in budget.outputs if math.prod(output.shape)]
    drawn, axes = _panels(min(len(outputs), _MOST_PANELS))
    for panel, output in zip(axes, outputs, strict=False):
        dimensions = len(drawn_axes(output.shape))
        (_bars if not dimensions else _band if dimensions == 1 else _map)(panel, budget, output)
    kinds = dict.fromkeys(finding.kind for finding in result.findings if finding.severity == "warning")
    remarks = [f"warnings: {', '.join(kinds)}"] if kinds else []
    remarks += [f"{len(outputs) - len(axes):,} more outputs are left out"] * (len(outputs) > len(axes))
    if remarks:
        drawn.suptitle("; ".join(remarks), fontsize="medium", color="C3")
    plt.close(drawn)  # a notebook shows the returned figure, and would show an open one a second time
    return drawn


def _bars(panel: Any, budget: Budget, output: Output) -> None:
    shares = budget.pooled_shares(output.span)
    bars = sorted(shares.items(), key=lambda bar: -np.nan_to_num(abs(bar[1]), nan=np.inf))
    if len(bars) > _MOST_BARS:
        rest = bars[_MOST_BARS - 1 :]
        bars[_MOST_BARS - 1 :] = [(f"{len(rest):,} others", sum(share for _, share in rest))]
    places, colours = range(len(bars)), ["C0" if name in budget.inputs else "gray" for name, _ in bars]
    panel.barh(places, np.nan_to_num([100 * share for _, share in bars]), color=colours)
    panel.set_yticks(places, [_literal(shortened(name, 24)) for name, _ in bars])
    panel.secondary_yaxis("right").set_yticks(places, [percent(share) for _, share in bars])
    panel.set_ylim(len(bars) - 0.4, -0.6)
    panel.axvline(0, color="gray", linewidth=0.8)
    value, error = budget.value[output.span.start], budget.stderr[output.span.start]
    title = f"{shortened(output.name, 24)} = {to_its_error(value, error)} ± {number(error, 3)}"
    panel.set(title=_literal(title), xlabel="share of the variance, %")


def _band(panel: Any, budget: Budget, output: Output) -> None:
    values, errors, index = budget.value[output.span], budget.stderr[output.span], output.index
    on_axis = index is not None and index.dtype.kind in "fiuM" and index.is_monotonic_increasing
    places = np.asarray(index) if on_axis else np.arange(values.size)
    known = np.where(np.isfinite(errors), errors, np.nan)
    panel.set(title=_literal(shortened(output.name, 40)), xlabel=_literal(str(getattr(index, "name", None) or "entry")))
    if values.size <= _MOST_BARS:
        panel.errorbar(places, values, known, fmt="o", capsize=3, label="± 1 std. error")
        if not on_axis:
            panel.set_xticks(places, [_literal(shortened(str(x), 12)) for x in (places if index is None else index)])
    else:
        at = np.unique(np.concatenate([outline(values + sign * known, _MOST_POINTS) for sign in (-2, 0, 2)]))
        for width, shade in (1, 0.4), (2, 0.18):
            low, high = (values - width * known)[at], (values + width * known)[at]
            label = f"± {width} std. error{'s' * (width > 1)}"
            panel.fill_between(places[at], low, high, color="C0", alpha=shade, linewidth=0, label=label)
        panel.plot(places[at], values[at], color="C0", linewidth=1)
        if places.dtype.kind != "M":
            panel.locator_params(axis="x", nbins=5)
    if places.dtype.kind == "M":
        panel.xaxis.set_major_formatter(ConciseDateFormatter(panel.xaxis.get_major_locator()))
    if not on_axis:
        _mark_not_finite(panel, errors)
    panel.legend(fontsize="small")


def _map(panel: Any, budget: Budget, output: Output) -> None:
    _heat_map(panel, budget.stderr[output.span].reshape(output.shape), 0)
    image = panel.images[0]  # an error has no sign, so it needs only half of that scale
    image.set(cmap=plt.get_cmap("Blues").with_extremes(bad=image.get_cmap().get_bad()), clim=(0, None))
    panel.set_title(_literal(f"std. error of {shortened(output.name, 24)}"))
