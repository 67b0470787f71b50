"""Results as Matplotlib figures."""

import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from diffmagic.core import device
from diffmagic.display import ranking
from diffmagic.display.blocks import drawn_axes, extremes, outline
from diffmagic.display.summary import number, shortened
from diffmagic.model.results import Fit, Gradients

_MOST_PANELS, _MOST_BARS, _MOST_POINTS = 12, 30, 2000
_MOST_CELLS = 80  # along a side of a heat map, so that each has a few pixels
_BARS_PER_ROW = 15
_NOT_FINITE = "#d43fd4"


def figure(result: Gradients | Fit) -> Any:
    drawn = _fit(result) if isinstance(result, Fit) else _gradients(result)
    plt.close(drawn)  # a notebook shows the returned figure, and would show an open one a second time
    return drawn


def _panels(count: int, first_rows: int = 1) -> tuple[Any, list[Any]]:
    """The first panel is `first_rows` high."""
    columns = min(count, 3)
    rows = max(first_rows, math.ceil((count - 1 + first_rows) / columns))
    drawn = plt.figure(figsize=(max(3.8 * columns, 5), 2.8 * rows), layout="constrained")
    grid = drawn.add_gridspec(rows, columns)
    free = [grid[i, j] for i in range(rows) for j in range(columns) if j or i >= first_rows]
    return drawn, [drawn.add_subplot(place) for place in [grid[:first_rows, 0], *free[: count - 1]]]


def _literal(text: str) -> str:
    return text.replace("$", r"\$")


def _gradients(result: Gradients) -> Any:
    sizes, warned = ranking.norms(result), ranking.flagged(result.findings)
    counts = {name: 1 if g is None else np.size(g) for name, g in result._entries.items()}
    scalars, left = ranking.choose([name for name in result if counts[name] == 1], _MOST_BARS, warned, sizes)
    room = _MOST_PANELS - bool(scalars)
    arrays, others = ranking.choose([name for name in result if counts[name] > 1], room, warned, sizes)
    marks = dict.fromkeys(ranking.largest(sizes), " (largest)")
    scales = ranking.least_scales(result, sizes, ranking.sensitivities(result, arrays))
    bars, pictures = _real_parts(result, scalars), _real_parts(result, arrays)
    drawn, axes = _panels(max(1, len(pictures) + bool(bars)), max(1, math.ceil(len(bars) / _BARS_PER_ROW)))
    if left := others + left:
        advice = f"To draw others, name them: %%grad {_literal(left[0])} --plot"
        drawn.suptitle(f"{len(left):,} more parameters are left out.\n{advice}", fontsize="medium")
    if bars:
        _scalars(axes.pop(0), result, bars, marks)
    for panel, (name, label, g) in zip(axes, pictures, strict=False):
        panel.set_title(_literal(f"gradient for {label}{marks.get(name, '')}"))
        if len(drawn_axes(g.shape)) > 1:
            _heat_map(panel, g, scales.get(name, 0))
            continue
        g = g.ravel()
        if g.size <= _MOST_BARS:
            panel.bar(range(g.size), np.where(np.isfinite(g), g, np.nan), color=np.where(g > 0, "C1", "C0"))
            _mark_not_finite(panel, g)
        else:
            _line(panel, g)
        if name in scales:
            panel.set_ylim(-scales[name], scales[name])
        panel.locator_params(axis="x", integer=True)
    return drawn


def _real_parts(result: Gradients, names: list[str]) -> list[tuple[str, str, Any]]:
    """The name, label and values of each thing to draw. A missing gradient has None."""
    found: list[tuple[str, str, Any]] = []
    for name in names:
        g: Any = None if result[name] is None else np.asarray(device.to_host(result[name]))
        parts = {".real": g.real, ".imag": g.imag} if np.iscomplexobj(g) else {"": g}
        found += [(name, shortened(name, 24) + suffix, part) for suffix, part in parts.items()]
    return found


def _scalars(panel: Any, result: Gradients, bars: list[tuple[str, str, Any]], marks: dict[str, str]) -> None:
    slopes = np.array([0.0 if g is None else g.item() for _, _, g in bars])
    finite = np.isfinite(slopes)
    reach = 1.2 * np.max(abs(slopes[finite]), initial=0) or 1
    errors = [0 if (e := result.stderr[name]) is None else np.abs(device.to_host(e)).item() for name, _, _ in bars]
    panel.barh(
        range(len(bars)),
        np.nan_to_num(slopes, nan=2 * reach, posinf=reach, neginf=-reach),
        left=np.where(np.isnan(slopes), -reach, 0),  # NaN has no sign, so its bar goes both ways
        xerr=errors if any(errors) else None,
        color=np.where(finite, np.where(slopes > 0, "C1", "C0"), _NOT_FINITE),
    )
    panel.set_yticks(range(len(bars)), [_literal(label + marks.get(name, "")) for name, label, _ in bars])
    numbers = ["nothing" if g is None else number(g, 3) for _, _, g in bars]  # a short bar looks like zero
    panel.secondary_yaxis("right").set_yticks(range(len(bars)), numbers)
    panel.set_ylim(len(bars) - 0.4, -0.6)
    panel.axvline(0, color="gray", linewidth=0.8)
    panel.set_xlabel("gradient")


def _line(panel: Any, values: np.ndarray) -> None:
    at = outline(values, _MOST_POINTS)
    panel.plot(at, values[at])
    _mark_not_finite(panel, values)


def _mark_not_finite(panel: Any, values: np.ndarray) -> None:
    """A line across the panel at each such entry, since Matplotlib would leave it out."""
    for label, found in {"inf": values == np.inf, "-inf": values == -np.inf, "NaN": np.isnan(values)}.items():
        at = outline(found, _MOST_POINTS)
        if (at := at[found[at]]).size:
            style = {"inf": "solid", "-inf": "dashed", "NaN": "dotted"}[label]
            panel.vlines(at, 0, 1, _NOT_FINITE, style, label=label, transform=panel.get_xaxis_transform())
            panel.legend(loc="upper right", fontsize="small")


def _heat_map(panel: Any, values: np.ndarray, least_scale: float) -> None:
    cells = extremes(values, _MOST_CELLS)
    limit = max(least_scale, np.max(abs(values), where=np.isfinite(values), initial=0)) or 1
    down, across = drawn_axes(values.shape)
    height, width = values.shape[down], values.shape[across]
    # The last block may be short, so the image reaches beyond the array.
    bottom, right = (n * math.ceil(whole / _MOST_CELLS) for n, whole in zip(cells.shape, (height, width), strict=True))
    image = panel.imshow(
        cells,
        cmap=plt.get_cmap("RdBu_r").with_extremes(bad=_NOT_FINITE),
        vmin=-limit,
        vmax=limit,
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, right - 0.5, bottom - 0.5, -0.5),
    )
    if 0 < len(odd := np.argwhere(~np.isfinite(cells))) <= _MOST_BARS:  # a few small cells are easily overlooked
        y, x = ((odd + 0.5) * (bottom, right) / cells.shape - 0.5).T
        panel.scatter(x, y, color=_NOT_FINITE, edgecolors="white", clip_on=False, zorder=3)
    panel.spines[:].set_position(("outward", 1))  # they would cover the outermost cells
    panel.locator_params(integer=True)
    if values.ndim > 2:
        panel.set(ylabel=f"axis {down}", xlabel=f"axis {across}")
    remarks = ["each block's extreme"] * (cells.size < values.size)
    remarks += ["magenta: not finite"] * (not np.isfinite(cells).all())
    panel.figure.colorbar(image, ax=panel, label="\n".join(remarks))


def _residuals(panel: Any, values: np.ndarray, noise: float | None) -> None:
    """Each as a dot. Where dots would merge, how many fall in each cell, with the rare ones darkest."""
    at = np.flatnonzero(np.isfinite(values))
    if at.size <= _MOST_POINTS:
        panel.plot(at, values[at], ".", markersize=6 if at.size <= 200 else 2)
    else:
        *_, mesh = panel.hist2d(at, values[at], bins=(60, 50), cmin=1, cmap="viridis", rasterized=True)
        panel.figure.colorbar(mesh, ax=panel, label="entries")
        panel.use_sticky_edges = False
        panel.autoscale()
    if noise and math.isfinite(noise):
        for width in (noise, 2 * noise):
            panel.axhspan(-width, width, color="gray", alpha=0.15, linewidth=0)
        panel.set_title("bands: 1 and 2 standard deviations", fontsize="medium")
    panel.axhline(0, color="gray", linewidth=0.8)
    panel.set(xlabel="entry", ylabel="residual / noise" if noise == 1 else "residual")


def _fit(result: Fit) -> Any:
    correlated = result.correlation is not None and len(result.correlation) > 1
    drawn, axes = _panels(1 + (result.residuals is not None) + correlated)
    history = np.asarray(result.history)
    _line(axes[0], history)
    axes[0].set(xlabel="step", ylabel="loss", yscale="linear" if np.any(history <= 0) else "log")
    if result._validation:
        axes[0].lines[0].set_label("training batch")
        axes[0].plot(*(np.transpose(result._validation) - [[1], [0]]), "o-", markersize=3, label="validation")
        axes[0].legend()
    if result.residuals is not None:
        _residuals(axes[1], np.ravel(result.residuals), result._noise)
    if correlated:
        _heat_map(axes[-1], result.correlation, 1)
        axes[-1].set_title("correlation")
        if len(result._labels) <= _MOST_PANELS:
            labels = list(map(_literal, result._labels))
            axes[-1].set_xticks(range(len(labels)), labels, rotation=45, ha="right")
            axes[-1].set_yticks(range(len(labels)), labels)
    return drawn
