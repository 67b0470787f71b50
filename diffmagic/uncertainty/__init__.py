"""Carrying the uncertainties of a cell's inputs to its result."""

from diffmagic.uncertainty.inputs import Inputs, Request
from diffmagic.uncertainty.job import propagate

__all__ = ["Inputs", "Request", "propagate"]
