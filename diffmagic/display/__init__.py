"""Results as text, HTML and plots. Each result is described once as parts, which two renderers then draw."""

from typing import Any

from diffmagic.core import gpus
from diffmagic.core.nests import nested_items
from diffmagic.display import budgets, describe, fits, html, text  # noqa: F401  (budgets and fits register parts)
from diffmagic.model import results
from diffmagic.model.uncertainty import Uncertainty


def _on_its_gpu(result: Any) -> Any:
    parts = [result, *(part for part in vars(result).values() if isinstance(part, results.Gradients | results.Details))]
    return gpus.beside(*nested_items(list(map(vars, parts))))


def _render(result: Any, form: str) -> str:
    with _on_its_gpu(result):
        return (html if form == "html" else text).render(describe.parts(result))


def _draw(result: Any) -> Any:
    from diffmagic.display import bands, plots  # Matplotlib is slow to import

    with _on_its_gpu(result):
        return bands.figure(result) if isinstance(result, Uncertainty) else plots.figure(result)


results.render.register(results.Shown, _render)
results.draw.register(results.Shown, _draw)
