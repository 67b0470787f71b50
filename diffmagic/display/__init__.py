"""Results as text, HTML and plots. Each result is described once as parts, which two renderers then draw."""

from typing import Any

from diffmagic.display import budgets, describe, fits, html, text  # noqa: F401  (budgets and fits register parts)
from diffmagic.model import results
from diffmagic.model.uncertainty import Uncertainty


def _render(result: Any, form: str) -> str:
    return (html if form == "html" else text).render(describe.parts(result))


def _draw(result: Any) -> Any:
    from diffmagic.display import bands, plots  # Matplotlib is slow to import

    return bands.figure(result) if isinstance(result, Uncertainty) else plots.figure(result)


results.render.register(results.Shown, _render)
results.draw.register(results.Shown, _draw)
