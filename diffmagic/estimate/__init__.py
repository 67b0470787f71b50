"""Gradients of an expected or a smoothed loss, for cells that draw or decide."""

from diffmagic.estimate.exact import Exact
from diffmagic.estimate.jump import Jump
from diffmagic.estimate.score import Score
from diffmagic.estimate.smooth import Smooth

__all__ = ["Exact", "Jump", "Score", "Smooth"]
