"""Results as Matplotlib figures."""

import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from diffmagic.core import device
from diffmagic.results import Fit, Gradients

_MOST_PANELS, _MOST_BARS, _MOST_POINTS = 12, 30, 2000


def figure(result: Gradients | Fit) -> Any:
    drawn = _fit(result) if isinstance(result, Fit) else _gradients(result)
    plt.close(drawn)  # a notebook shows the returned figure, and would show an open one a second time
    return drawn


def _panels(count: int) -> tuple[Any, list[Any]]:
    columns = min(count, 3)
    rows = math.ceil(count / columns)
    drawn, axes = plt.subplots(rows, columns, figsize=(3.8 * columns, 2.8 * rows), layout="constrained", squeeze=False)
    for unused in axes.flat[count:]:
        unused.remove()
    return drawn, list(axes.flat[:count])


def _literal(text: str) -> str:
    return text.replace("$", r"\$")


def _gradients(result: Gradients) -> Any:
    found: dict[str, Any] = {name: g if g is None else np.asarray(device.to_host(g)) for name, g in result.items()}
    for name, g in list(found.items()):
        if np.iscomplexobj(g):
            found |= {f"{name}.real": np.real(found.pop(name)), f"{name}.imag": np.imag(g)}
    scalars = {name: g for name, g in found.items() if g is None or g.size == 1}
    arrays = [(name, g.squeeze()) for name, g in found.items() if g is not None and g.size > 1]
    drawn, axes = _panels(max(1, min(len(arrays) + bool(scalars), _MOST_PANELS)))
    if len(arrays) + bool(scalars) > _MOST_PANELS or len(scalars) > _MOST_BARS:
        drawn.suptitle(f"the first of {len(result)} parameters")
    if scalars:
        panel, names = axes.pop(0), list(scalars)[:_MOST_BARS]
        sizes = [0.0 if scalars[name] is None else scalars[name].item() for name in names]
        errors = [
            np.abs(device.to_host(result.stderr.get(name) if result.stderr.get(name) is not None else 0.0)).item()
            for name in names
        ]
        labels = [_literal(name + (" (nothing)" if scalars[name] is None else "")) for name in names]
        panel.barh(labels, sizes, xerr=errors if any(errors) else None, color=["C1" if s > 0 else "C0" for s in sizes])
        panel.invert_yaxis()
        panel.axvline(0, color="gray", linewidth=0.8)
        panel.set_xlabel("gradient")
    for panel, (name, g) in zip(axes, arrays, strict=False):
        panel.set_title(_literal(f"gradient for {name}"))
        if g.ndim > 1:
            _heat_map(panel, g.reshape(-1, g.shape[-1]))
        elif g.size <= _MOST_BARS:
            panel.bar(range(g.size), g, color=np.where(g > 0, "C1", "C0"))
        else:
            panel.plot(*_thinned(g))
        panel.locator_params(axis="x", integer=True)
    return drawn


def _thinned(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A long series as the least and the greatest entry of each stretch, so that no spike is lost."""
    if values.size <= _MOST_POINTS:
        return np.arange(values.size), values
    starts = np.linspace(0, values.size, _MOST_POINTS // 2, endpoint=False).astype(int)
    ends = [np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)]
    return np.repeat(starts, 2), np.column_stack(ends).ravel()


def _heat_map(panel: Any, values: np.ndarray, limit: float | None = None) -> None:
    limit = limit or np.max(abs(values), where=np.isfinite(values), initial=0) or 1
    image = panel.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
    panel.locator_params(integer=True)
    panel.figure.colorbar(image, ax=panel)


def _fit(result: Fit) -> Any:
    correlated = result.correlation is not None and len(result.correlation) > 1
    drawn, axes = _panels(1 + (result._residuals is not None) + correlated)
    history = np.asarray(result.history)
    axes[0].plot(history)
    axes[0].set(xlabel="step", ylabel="loss", yscale="log" if np.all(history > 0) else "linear")
    if result._residuals is not None:
        axes[1].plot(*_thinned(np.ravel(result._residuals)), ".")
        axes[1].axhline(0, color="gray", linewidth=0.8)
        axes[1].set(xlabel="entry", ylabel="residual")
    if correlated:
        _heat_map(axes[-1], result.correlation, 1)
        axes[-1].set_title("correlation")
        if len(result._labels) <= _MOST_PANELS:
            labels = list(map(_literal, result._labels))
            axes[-1].set_xticks(range(len(labels)), labels, rotation=45, ha="right")
            axes[-1].set_yticks(range(len(labels)), labels)
    return drawn
